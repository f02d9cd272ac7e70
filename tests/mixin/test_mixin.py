"""Relocatable and portable() under picklers that are not fastmove's."""

import collections
import copy
import copyreg
import functools
import gc
import io
import pickle
import threading
import types
from multiprocessing.reduction import ForkingPickler

import cloudpickle
import dill
import joblib
import pytest
import torch
from torch import nn

import fastmove
from fastmove.mixin import registry
from fastmove.pickling.rules.fingerprint import fingerprint

from ..support import Box, Net, assert_same, shares


def joblib_dumps(obj):
    file = io.BytesIO()
    joblib.dump(obj, file)
    return file.getvalue()


PICKLERS = {
    **{
        f"pickle-{p}": (functools.partial(pickle.dumps, protocol=p), pickle.loads)
        for p in (0, 2, 5)
    },
    "python-pickle": (pickle._dumps, pickle._loads),
    "cloudpickle": (cloudpickle.dumps, pickle.loads),
    "dill": (dill.dumps, dill.loads),
    "joblib": (joblib_dumps, lambda data: joblib.load(io.BytesIO(data))),
}
every_pickler = pytest.mark.parametrize(("dumps", "loads"), PICKLERS.values(), ids=PICKLERS)


class Descent(torch.optim.SGD):
    """By itself dill cannot pickle torch's own optimizer classes."""


class WithState(fastmove.Module):
    def __init__(self):
        super().__init__()
        self.weight, self.cache = nn.Parameter(torch.ones(2)), threading.Lock()

    def __getstate__(self):
        return [{k: v for k, v in vars(self).items() if k != "cache"}, self.weight * 2]

    def __setstate__(self, state):
        super().__setstate__(state[0])
        self.cache = state[1].tolist()


class WithReduce(Box):
    def __reduce__(self):
        return WithReduce, (self.value + 1,)


class WithReduceEx(Box):
    def __reduce_ex__(self, protocol):
        reduced = super().__reduce_ex__(protocol)
        reduced[2]["edited"] = reduced[2].get("edited", 0) + 1
        return (*reduced,)


class Mapping(fastmove.Relocatable, collections.OrderedDict):
    pass


class Slotted(fastmove.Relocatable):
    __slots__ = ("value",)


class Copying(Box):
    def __getstate__(self):
        return {"copy": copy.deepcopy(self.value), "inner": pickle.dumps(self.value)}


@pytest.fixture(autouse=True)
def no_scope_stays_open():
    yield
    assert not registry.open_scopes


@every_pickler
@pytest.mark.parametrize("wrap", [lambda m, o: (m, o), lambda m, o: fastmove.portable((m, o))])
def test_an_optimizer_still_steps_the_models_parameters(dumps, loads, wrap):
    model = Net()
    model.me = [model]
    loaded, optimizer = loads(dumps(wrap(model, Descent(model.parameters(), lr=1))))
    assert_same(loaded.state_dict(), model.state_dict())
    assert loaded.head.weight is loaded.embed.weight and loaded.me[0] is loaded
    loaded(torch.tensor([1])).sum().backward()
    optimizer.step()
    assert not torch.equal(loaded.head.weight, model.head.weight)


@every_pickler
def test_views_share_across_roots(dumps, loads):
    base = torch.randn(5000).view(torch.uint16)
    a, b, c = loads(dumps([Box(base), Box(Box(base[9:])), fastmove.portable(base[:4])]))
    assert shares(a.value, b.value.value) and shares(a.value, c)


@every_pickler
def test_a_subclasss_own_methods_are_honoured(dumps, loads):
    for wrap, unwrap in ((lambda x: x, lambda x: x), (Box, lambda box: box.value)):
        assert unwrap(loads(dumps(wrap(WithState())))).cache == [2, 2]
        assert unwrap(loads(dumps(wrap(WithReduce(torch.ones(1)))))).value == 2
    loaded = loads(dumps(WithReduceEx(torch.ones(2).view(torch.uint16))))
    assert loaded.edited == 1 and loaded.value.dtype == torch.uint16


def test_containers_and_slots():
    slotted, tensor = Slotted(), torch.ones(2).view(torch.uint16)
    slotted.value = tensor
    mapping, loaded, empty = pickle.loads(pickle.dumps([Mapping(a=tensor), slotted, Slotted()]))
    assert mapping["a"] is loaded.value and type(mapping) is Mapping and type(empty) is Slotted


def test_the_mixin_adds_no_attribute_and_leaves_to_alone():
    class Custom(fastmove.Module):
        def to(self, *args):
            self.device = "mine"
            return super().to(*args)

    pythons = {"__slots__", "__slotnames__", "__annotate_func__", "__annotations_cache__"}
    assert set(dir(fastmove.Module())) - set(dir(nn.Module())) <= pythons
    loaded = pickle.loads(cloudpickle.dumps(Custom().to(torch.float64)))
    assert loaded.device == "mine"
    assert vars(loaded).keys() == {*vars(nn.Module()), "device"}


def scheduled():
    return torch.optim.lr_scheduler.LambdaLR(torch.optim.SGD(Net().parameters()), lambda _: 0.5)


def test_copy_torch_save_and_multiprocessing_see_no_rules():
    box, file = Box(scheduled()), io.BytesIO()
    assert copy.copy(box).value is box.value
    assert copy.deepcopy(box).value.lr_lambdas == box.value.lr_lambdas
    for save in (functools.partial(torch.save, f=io.BytesIO()), ForkingPickler.dumps):
        with pytest.raises((AttributeError, pickle.PicklingError), match="local"):
            save(box)
    for module in (pickle, dill):
        torch.save(Net(), file, pickle_module=module)
    assert b"_wire" not in file.getvalue()
    tensor = torch.ones(2)
    ForkingPickler.loads(ForkingPickler.dumps(Box(tensor))).value.add_(1)
    assert tensor.tolist() == [2, 2]


def test_rules_do_not_leak_into_a_copy_made_while_pickling():
    loaded = pickle.loads(pickle.dumps(Box(Copying(torch.ones(2))))).value
    assert loaded.copy.tolist() == [1, 1]
    assert b"fastmove" not in loaded.inner


def test_portable_travels_by_value_through_multiprocessing():
    tensor = torch.ones(2)
    loaded = ForkingPickler.loads(ForkingPickler.dumps(fastmove.portable([tensor, tensor[:1]])))
    assert shares(*loaded) and not tensor.is_shared() and not loaded[0].is_shared()


@every_pickler
def test_a_failed_or_unfinished_dump_leaves_no_scope(dumps, loads):
    box = Box(torch.zeros(2), bad=(n for n in ()))
    with pytest.raises(TypeError) as failure:
        dumps(box)
    held = box.__reduce_ex__(4)
    assert b"fastmove" not in dumps(torch.ones(1))
    box.bad = None
    box.value += 1
    assert loads(dumps(box)).value.tolist() == [1, 1]
    del held
    failure.value.__traceback__ = None
    del failure
    gc.collect()


def test_hashes_are_repeatable_and_tell_dropped_lambdas_apart():
    def digest(factor):
        optimizer = torch.optim.SGD([nn.Parameter(torch.ones(1))])
        scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: factor**step)
        with pytest.warns(UserWarning, match="lr_lambdas"):
            return joblib.hash(Box(scheduler))

    assert digest(0.5) == digest(0.5) != digest(0.6)


def test_out_of_band_transports_may_hand_back_read_only_buffers():
    model, buffers = Box(torch.randn(4000), function=lambda: 1), []
    data = cloudpickle.dumps(model, protocol=5, buffer_callback=buffers.append)
    frozen = [memoryview(bytes(buffer)) for buffer in buffers]
    loaded = pickle.loads(data, buffers=frozen)
    assert len(data) < 2000
    assert_same(loaded.value, model.value)
    loaded.value.zero_()
    assert frozen[0] == buffers[0].raw()


@pytest.mark.parametrize("protocol", [4, 5])
@pytest.mark.parametrize("cls", [pickle.Pickler, pickle._Pickler, fastmove.pickle.Pickler])
def test_a_pickler_that_is_used_again_writes_the_new_values(cls, protocol):
    tensor, file = torch.zeros(500), io.BytesIO()
    pickler = cls(file, protocol)
    for value in (0, 1, 1, 2):
        tensor.data.fill_(value)
        pickler.dump(fastmove.portable(tensor.detach()))
    unpickler = pickle.Unpickler(io.BufferedReader(io.BytesIO(file.getvalue())))
    assert [unpickler.load()[0] for _ in range(4)] == [0, 1, 1, 2]


def test_a_private_dispatch_table_is_warned_of():
    pickler = pickle.Pickler(io.BytesIO())
    pickler.dispatch_table = copyreg.dispatch_table.copy()
    with pytest.warns(UserWarning, match="dispatch_table"):
        pickler.dump(Net())


def test_a_deepcopy_built_on_reduce_ex():
    class Own(Net):
        def __deepcopy__(self, memo):
            return copy._reconstruct(self, memo, *self.__reduce_ex__(4))

    model = Own()
    model.register_forward_hook(print)
    assert_same(copy.deepcopy(model).state_dict(), model.state_dict())


def test_the_fingerprint_covers_the_settings_that_a_lambda_reads():
    def digest(*milestones):
        config = types.SimpleNamespace(schedule=types.SimpleNamespace(milestones=list(milestones)))
        return fingerprint(lambda step: sum(step > m for m in config.schedule.milestones))

    assert digest(1, 2) == digest(1, 2) != digest(1, 3)
