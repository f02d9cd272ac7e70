"""What earlier releases and stock torch wrote from a GPU still opens, here too."""

import pickle

import pytest
import torch

import fastmove

from .support import LEGACY_NEEDS_TRUST, SAMPLES, quiet, shares

DEVICE = torch.device("cuda:0" if torch.cuda.is_available() else "cpu")


def check_state(state):
    assert state["weight"].tolist() == torch.arange(12.0).reshape(3, 4).tolist()
    assert shares(state["weight"], state["row"]) and state["row"].tolist() == [4, 5, 6, 7]
    assert (state["weight"].device, state["step"]) == (DEVICE, 7)


@pytest.mark.parametrize("name", ["record-v1.pkl", "mixin-v1.pkl", "checkpoint-v1.pt"])
def test_whole_objects(name):
    with quiet():
        boxes = [fastmove.load(SAMPLES / name, weights_only=False)]
        if name.endswith(".pkl"):
            boxes.append(pickle.loads((SAMPLES / name).read_bytes()))
        for box in boxes:
            check_state(box.value)
            assert (box.value["device"], box.secret, box.tagged.slot) == (DEVICE, None, 5)
            assert box.trainer.scheduler.last_epoch == 2 and len(box.trainer.train(1)) == 1
            assert box.plain(torch.ones(2)).shape == (2,) and box.conv.state_dict()
            assert box.sparse.to_dense().trace() == 2 and box.nested.unbind()[0].sum() == 2
            assert box.wrapper.inner == 1 and torch.nn.parameter.is_lazy(box.lazy)
            with pytest.raises(RuntimeError, match="rebind"):
                box.schedule.step()


@pytest.mark.parametrize("name", ["state-dict-v1.pt", "stock.pt", "stock-legacy.pt"])
def test_state_dicts(name):
    with quiet():
        state = fastmove.load(
            SAMPLES / name, weights_only=not (LEGACY_NEEDS_TRUST and "legacy" in name)
        )
    check_state(state)
    assert state["device"] == DEVICE


def test_a_stock_pickle_of_cuda_tensors():
    with quiet():
        state = fastmove.pickle.loads((SAMPLES / "stock.pkl").read_bytes())
    assert state["row"].tolist() == [4, 5, 6, 7]  # stock pickle has not kept the sharing
    assert state["device"] == state["weight"].device == DEVICE


@pytest.mark.parametrize("loads", [pickle.loads, fastmove.pickle.loads])
def test_a_scopes_steps(loads):
    with quiet():
        model, box = loads((SAMPLES / "mixin-steps.pkl").read_bytes())
    check_state(model.state)
    assert shares(box.value, model.state["weight"]) and len(model._forward_hooks) == 1
    assert (model.traced(total := torch.ones(1)), total) == (-3, 3)
