"""The arguments that an error suggests make the checkpoint fit."""

import pytest
import torch
from torch import nn

import fastmove

from ..support import assert_same
from .advised import advised


def net(head="fc", classes=3):
    body = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2))
    return nn.ModuleDict({"body": body, head: nn.Linear(2, classes)})


def inside(name, module):
    return nn.ModuleDict({name: module})


@pytest.fixture
def file(tmp_path):
    return tmp_path / "a.pt"


@pytest.mark.parametrize("is_nested", [False, True])
@pytest.mark.parametrize(
    ("source", "target"),
    [
        (net, lambda: inside("model", net())),
        (lambda: inside("model", net()), net),
        (lambda: inside("a", net()), lambda: inside("b", net())),
        (net, lambda: net("head")),
        (lambda: inside("module", net()), lambda: inside("model", net())),
    ],
)
def test_other_names(file, source, target, is_nested):
    source, model = source(), target()
    torch.save({"net": source.state_dict()} if is_nested else source.state_dict(), file)
    target = {"net": model} if is_nested else model
    assert fastmove.load_into(target, file, **advised(target, file)) == ([], [])
    assert_same(list(model.parameters()), list(source.parameters()))


def test_a_new_head(file):
    torch.save((source := net()).state_dict(), file)
    how = advised(model := net(classes=5), file)
    assert how == {"rename": {"fc.": None}, "strict": False}
    assert fastmove.load_into(model, file, **how) == (["fc.weight", "fc.bias"], [])
    assert_same(model.body.state_dict(), source.body.state_dict())


@pytest.mark.parametrize("given", [{}, {"select": "state_dict"}])
def test_a_part_of_a_training_checkpoint(file, given):
    torch.save({"epoch": 1, "state_dict": inside("model", source := net()).state_dict()}, file)
    assert (how := advised(model := net(), file, **given)) == {"select": ("state_dict", "model")}
    fastmove.load_into(model, file, **how)
    assert_same(model.state_dict(), source.state_dict())


def test_layers_that_look_alike_are_not_guessed(file):
    source, model = (nn.ModuleDict({n: nn.Linear(2, 2) for n in each}) for each in ("abc", "axy"))
    torch.save(source.state_dict(), file)
    with pytest.raises(RuntimeError, match="other names") as caught:
        fastmove.load_into(model, file)
    assert "rename=" not in str(caught.value) and "strict=False" not in str(caught.value)


@pytest.mark.parametrize(
    "saved", [{"net": net().state_dict()}, net("head").state_dict(), net(classes=5).state_dict(), 1]
)
def test_a_snapshot_suggests_no_argument_that_it_lacks(saved):
    with fastmove.snapshot(saved) as snapshot, pytest.raises(RuntimeError) as caught:
        snapshot.restore_into(net())
    assert "select" not in str(caught.value)
    assert "rename" not in str(caught.value)


def test_restore_suggests_rename_but_not_select(tmp_path):
    with fastmove.Checkpoints(tmp_path) as checkpoints:
        checkpoints.save({"model": inside("a", net())}, 1)
    with pytest.raises(RuntimeError, match="rename=") as caught:
        fastmove.Checkpoints(tmp_path).restore({"model": net()})
    assert "select" not in str(caught.value)
