import pickle
import threading

import cloudpickle
import dill
import pytest
import torch

import fastmove

from ..support import Box, Net
from ..training import SCHEDULERS, Trainer


class Refuses:
    def __getstate__(self):
        raise KeyError("no")


def failure(obj, **keywords):
    with pytest.raises(pickle.PicklingError) as caught:
        fastmove.pickle.dumps(obj, **keywords)
    return caught.value


@pytest.mark.parametrize("protocol", [2, 4])
def test_the_error_gives_the_path_and_the_cure(protocol):
    trainer = Trainer(SCHEDULERS["StepLR"])
    trainer.model = Net()
    trainer.model.body[0].weight._hook = threading.Lock()
    message = str(failure(trainer, protocol=protocol))
    assert message.startswith("cannot pickle trainer.model.body[0].weight._hook (_thread.lock)")
    assert "fastmove.transient()" in message


@pytest.mark.parametrize("culprit", [threading.Lock(), lambda: 1, Refuses(), (n for n in ())])
def test_a_handler_for_stock_pickles_error_still_catches_it(culprit):
    with pytest.raises(Exception) as stock:
        pickle.dumps(culprit)
    error = failure({"a": [torch.ones(1), culprit]})
    assert isinstance(error, stock.type)
    assert "obj['a'][1]" in str(error)
    copied = pickle.loads(pickle.dumps(error))
    assert (type(copied), str(copied)) == (type(error), str(error))


@pytest.mark.parametrize("module", [cloudpickle, dill])
def test_what_the_pickle_module_can_save_is_not_blamed(module):
    box = Box(lambda: 1, bad=(n for n in ()))
    assert "cannot pickle box.bad " in str(failure(box, pickle_module=module))


def test_success_pickles_each_object_once():
    calls = []

    class Counted:
        def __reduce__(self):
            calls.append(1)
            return int, ()

    fastmove.pickle.dumps([Counted()])
    assert calls == [1]
