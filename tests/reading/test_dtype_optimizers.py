"""`dtype=` and `--dtype` leave an optimizer's state as it is, and convert the weights beside it."""

import io

import pytest
import safetensors.torch
import torch
from torch import nn

import fastmove
from fastmove.cli import main
from fastmove.tensors import table

from ..files_of import WRITERS, every_format, loaded
from ..support import assert_same

either_graph = pytest.mark.parametrize("extra", [None, torch.strided], ids=["simple", "general"])


def trained(cls=torch.optim.Adam, **settings):
    """With moments that are zero in float16."""
    model = nn.Linear(3, 2)
    optimizer = cls(model.parameters(), **settings)
    for parameter in model.parameters():
        parameter.grad = torch.full_like(parameter, 1e-9)
    optimizer.step()
    return model, optimizer


def checkpoint(extra=None):
    """As Lightning lays it out, with weights under a key that an optimizer has too."""
    model, adam = trained(lr=torch.tensor([1e-9]))
    _, sgd = trained(torch.optim.SGD, momentum=0.9)
    optimizers = [adam.state_dict(), {"inner": (sgd.state_dict(),)}]
    return {"state": model.state_dict(), "optimizer_states": optimizers, "extra": extra}


def converted(data, folder, *flags, suffix=".pt"):
    (folder / "in").write_bytes(data)
    output = folder / f"out{suffix}"
    assert main(["convert", str(folder / "in"), str(output), "--dtype", "half", *flags]) == 0
    return fastmove.load(output)


@every_format
@either_graph
def test_a_state_dict_at_any_depth(kind, extra, tmp_path):
    state = checkpoint(extra)
    for found in loaded(kind, state, dtype=torch.half), converted(WRITERS[kind](state), tmp_path):
        assert_same(found["optimizer_states"], state["optimizer_states"])
        assert found["state"]["weight"].dtype == torch.half


@every_format
@either_graph
def test_a_selected_part_of_it(kind, extra, tmp_path):
    state = part = checkpoint(extra)
    path = ("optimizer_states", 0, "state", 1, "exp_avg_sq")
    for depth, key in enumerate(path, 1):
        part = part[key]
        assert_same(loaded(kind, state, select=path[:depth], dtype=torch.half), part)
    data = WRITERS[kind](state)
    assert_same(converted(data, tmp_path, "--select", ".".join(map(str, path))), part)
    assert loaded(kind, state, select="state", dtype=torch.half)["bias"].dtype == torch.half
    assert converted(data, tmp_path, "--select", "state")["bias"].dtype == torch.half


class Settings(dict):
    def __getitem__(self, key):
        return super().__getitem__(key)


def test_a_path_that_only_the_built_object_can_follow():
    state = Settings(trained()[1].state_dict())
    assert_same(
        loaded("protocol-5", state, select=("state", 0), dtype=torch.half), state["state"][0]
    )


@every_format
def test_a_whole_optimizer(kind, tmp_path):
    model, optimizer = trained()
    data = WRITERS[kind]({"model": model, "optimizer": optimizer})
    found = fastmove.load(io.BytesIO(data), weights_only=False, dtype=torch.half)
    weight = found["model"].weight
    assert weight.dtype == torch.half and found["optimizer"].param_groups[0]["params"][0] is weight
    assert_same(found["optimizer"].state[weight], optimizer.state[model.weight])
    part = converted(data, tmp_path, "--select", "optimizer.state.#0")
    assert_same(part, optimizer.state[model.weight])
    found["optimizer"].load_state_dict(found["optimizer"].state_dict())
    assert found["optimizer"].state[weight]["exp_avg"].dtype == torch.half


@pytest.mark.parametrize("suffix", [".pt", ".safetensors"])
def test_a_flattened_state(suffix, tmp_path):
    flat = converted(WRITERS["torch"](checkpoint()), tmp_path, suffix=".safetensors")
    flat = {name: tensor.float() for name, tensor in flat.items() if "param_groups" not in name}
    flat["model.state.0.weight"] = torch.ones(2)
    data = WRITERS["torch"](flat) if suffix == ".pt" else safetensors.torch.save(flat)
    expected = {k: v if k.startswith("optimizer") else v.half() for k, v in flat.items()}
    name = "optimizer_states.0.state.0.exp_avg_sq"
    assert flat[name].all()
    assert fastmove.load(io.BytesIO(data), select=name, dtype=torch.half).equal(flat[name])
    for found in fastmove.load(io.BytesIO(data), dtype=torch.half), converted(data, tmp_path):
        torch.testing.assert_close(found, expected, rtol=0, atol=0)


def test_a_runs_checkpoint_stays_one(tmp_path):
    model, optimizer = trained()
    with fastmove.Checkpoints(tmp_path) as checkpoints:
        checkpoints.save({"model": model, "optimizer": optimizer}, 1, loss=0.5)
    path = str(checkpoints.path(1))
    found = fastmove.load(path, dtype=torch.half)
    assert found["model"]["weight"].dtype == torch.half
    assert_same(found["optimizer"], optimizer.state_dict())
    assert main(["convert", path, path, "--dtype", "half"]) == 0
    assert_same(fastmove.load(path)["optimizer"], optimizer.state_dict())
    for each in found, fastmove.load(path):
        assert each["_fastmove"]["gradients"]["model.weight"].equal(model.weight.grad)
    assert fastmove.Checkpoints(tmp_path).best() == 1


def test_a_part_of_a_shard(tmp_path):
    torch.save({"adam": (state := trained()[1].state_dict())}, tmp_path / "1.bin")
    (index := tmp_path / "index.json").write_text('{"weight_map": {"adam": "1.bin"}}')
    assert_same(fastmove.load(index, select=("adam", "state"), dtype=torch.half), state["state"])


@either_graph
def test_the_weights_beside_it_are_still_converted_as_they_are_read(extra, monkeypatch):
    sizes, allocate = [], table.Allocation._allocate
    monkeypatch.setattr(
        table.Allocation, "_allocate", lambda self, s, d: sizes.extend(s) or allocate(self, s, d)
    )
    optimizer = {"state": {0: {"sum": torch.ones(10)}}, "param_groups": []}
    loaded("torch", [torch.ones(100), optimizer, extra], dtype=torch.half)
    assert sizes == [200, 40]


def test_a_graph_too_long_to_outline_gives_the_same():
    model, optimizer = trained()
    state = {"model": model, "optimizer": optimizer, "notes": "x" * 100_000}
    found = fastmove.load(io.BytesIO(WRITERS["torch"](state)), weights_only=False, dtype=torch.half)
    assert_same(found["optimizer"].state[found["model"].weight], optimizer.state[model.weight])
    assert_same(found["model"].state_dict(), model.half().state_dict())


@every_format
@either_graph
def test_moments_that_are_saved_without_their_groups(kind, extra, tmp_path):
    optimizers = trained()[1], trained(torch.optim.SGD, momentum=0.9)[1]
    moments = [optimizer.state_dict()["state"] for optimizer in optimizers]
    state = {"model": {"step": torch.ones(2)}, "moments": moments, "extra": extra}
    for found in loaded(kind, state, dtype=torch.half), converted(WRITERS[kind](state), tmp_path):
        assert_same(found["moments"], moments)
        assert found["model"]["step"].dtype == torch.half
