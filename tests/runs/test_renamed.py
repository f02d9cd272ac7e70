"""`restore(rename=)`, from a file and from a distributed folder."""

import numpy as np
import pytest
import torch
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

import fastmove

from ..files_of import flipped
from .test_moved_layers import by_weight, layers, training

SWAP = {"model.a.": "model.b.", "model.b.": "model.a."}


@pytest.mark.parametrize(
    ("now", "rule"),
    [
        ("ab", SWAP),
        ("xb", {"model.a.": "model.x."}),
        ("bx", lambda name: name.replace("model.a.", "model.x.")),
    ],
)
@pytest.mark.parametrize("is_wrapped", [False, True])
def test_moments_and_gradients_follow(run, now, rule, is_wrapped):
    model = layers("ab")
    if is_wrapped:
        model["a"] = checkpoint_wrapper(model["a"])
    saved, fresh = training(model), training(layers(now), 0)
    assert by_weight(run(saved, fresh, rename=rule)) == by_weight(saved)
    assert fresh["model"]["b" if rule is SWAP else "x"].weight.equal(model["a"].weight)


def test_whole_parts_and_numpy_values_follow(run):
    saved, fresh = training(layers("ab")), training(layers("ba"), 0)
    saved |= {"counts": np.arange(3), "rng": np.random.default_rng(1), "old": np.ones(2)}
    state = {"net": fresh["model"], "adam": fresh["optimizer"], "n": None, "r": None}
    rule = {"model": "net", "optimizer": "adam", "counts": "n", "rng": "r", "old": None}
    run(saved, state, rename=rule)
    assert by_weight(fresh) == by_weight(saved)
    assert type(state["n"]) is np.ndarray and state["n"].tolist() == [0, 1, 2]
    assert state["r"].random() == saved["rng"].random()


@pytest.mark.parametrize("dropped", "ab")
def test_a_dropped_layer_takes_its_state_along(run, dropped):
    saved, fresh = training(layers("ab")), training(layers("ab".replace(dropped, "")), 0)
    run(saved, fresh, rename={f"model.{dropped}.": None})
    del saved["model"][dropped]
    assert by_weight(fresh) == by_weight(saved)


def test_nothing_of_a_dropped_layer_is_read(tmp_path):
    saved, fresh = training(layers("ab")), training(layers("a"), 0)
    weight = saved["model"]["b"].weight
    parts = weight, weight.grad.normal_(), saved["optimizer"].state[weight]["exp_avg"].normal_()
    with fastmove.Checkpoints(tmp_path) as checkpoints:
        checkpoints.save(saved, 1)
    (file,) = tmp_path.glob("*.pt")
    for tensor in parts:
        file.write_bytes(flipped(file.read_bytes(), tensor))
    assert fastmove.Checkpoints(tmp_path).restore(fresh, rename={"model.b.": None}) == 1
    assert fresh["model"]["a"].weight.equal(saved["model"]["a"].weight)


def test_requires_grad_follows(run):
    saved, fresh = ({"model": layers("ab")} for _ in range(2))
    saved["model"]["a"].requires_grad_(False)
    fresh["model"]["a"].requires_grad_(False)
    with pytest.warns(UserWarning, match=r"requires_grad .*model\.b\.weight"):
        run(saved, fresh, rename=SWAP)


def test_a_refusal_changes_nothing(run):
    fresh = training(layers("ab"), 0)
    before = fresh["model"]["b"].weight.clone()
    with pytest.raises(ValueError, match=r"(?s)one name.*changed nothing"):
        run(training(layers("ab")), fresh, rename={"model.a.": "model.b."})
    assert torch.equal(fresh["model"]["b"].weight, before)
