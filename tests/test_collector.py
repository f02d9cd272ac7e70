"""A full pass of the garbage collector takes longer than a call on 10,000 small tensors. It is set
off by the number of tracked objects that outlive the young passes, so a call must keep few."""

import gc

import pytest
import torch

import fastmove
from fastmove.transfer import engine

COUNT = 3000

pytestmark = pytest.mark.skipif(not engine.bare, reason="the pure engine makes more objects")


def most_tracked(call):
    """The new objects that the collector still tracks after a pass, at their peak."""
    counts = [0]

    def count(phase, _):
        if phase == "stop":
            counts.append(len(gc.get_objects()))

    gc.freeze()
    gc.callbacks.append(count)
    try:
        call()
    finally:
        gc.callbacks.remove(count)
        gc.unfreeze()
    return max(counts)


@pytest.mark.parametrize("name", ["state.pt", "state.safetensors"])
def test_a_call_keeps_no_tracked_object_for_a_tensor_but_the_tensor(tmp_path, name):
    state, path = {f"t{i}": torch.ones(4) for i in range(COUNT)}, tmp_path / name
    fastmove.save(state, path)
    assert most_tracked(lambda: fastmove.save(state, path)) < COUNT / 2
    assert most_tracked(lambda: fastmove.load_into(state, path)) < COUNT / 2
    assert most_tracked(lambda: fastmove.load(path)) < COUNT * 1.5
