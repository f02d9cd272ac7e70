"""What does not fit: values beyond a dtype's range, and containers that are very deep or shared."""

import tracemalloc

import pytest
import torch
from torch import nn

import fastmove
from fastmove.tensors.containers import Search


def hooked(model):
    model.register_load_state_dict_pre_hook(lambda *_: None)
    return model


@pytest.mark.parametrize("name", ["a.pt", "a.safetensors"])
@pytest.mark.parametrize("target", [lambda m: m, hooked, nn.Module.state_dict])
@pytest.mark.parametrize("is_transposed", [False, True])
def test_an_overflow_is_named(tmp_path, name, target, is_transposed):
    weight = torch.tensor([[7e4, 1], [2, 3]])
    saved = {"weight": weight.T if is_transposed else weight, "bias": torch.full((2,), torch.inf)}
    fastmove.save(saved, tmp_path / name)
    with pytest.warns(UserWarning, match="for 'weight' are too large"):
        fastmove.load_into(target(model := nn.Linear(2, 2).half()), tmp_path / name)
    assert model.weight.equal(saved["weight"].half())


@pytest.mark.parametrize("has_state", [False, True])
def test_an_overflow_of_a_moment_is_named(tmp_path, has_state):
    def stepped(weight, gradient):
        weight.grad = torch.full_like(weight, gradient) if gradient else None
        (optimizer := torch.optim.SGD([weight], momentum=0.9)).step()
        return optimizer

    fastmove.save(stepped(torch.ones(2), 7e4).state_dict(), tmp_path / "a.pt")
    with pytest.warns(UserWarning, match="momentum_buffer' are too large"):
        fastmove.load_into(stepped(torch.ones(2).half(), has_state), tmp_path / "a.pt")


def test_a_searchs_memory_is_linear_in_depth():
    nested = []
    for _ in range(depth := 4000):
        nested = [nested, ...]
    tracemalloc.start()
    try:
        search = Search(nested, lambda _, value: value is ...)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < 2000 * depth and next(iter(search))[0] == (*[0] * (depth - 1), 1)


def test_long_lists_of_shared_parts_are_gone_through_once():
    rows = [0.5] * 200
    for _ in range(50):
        rows = [rows] * 200
    assert [path for path, _ in Search([rows, ...], lambda _, value: value is ...)] == [(1,)]
