"""`load_into` from stock torch.distributed.checkpoint, which stores every key as text."""

import collections
import warnings

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict

import fastmove
from fastmove.cli import main

from ..support import assert_same


@pytest.fixture(params=["folder", "converted"])
def stored(request, tmp_path):
    def store(state):
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # that there is no process group
            dcp.save(state, checkpoint_id=(folder := tmp_path / "dcp"), no_dist=True)
        if request.param == "folder":
            return folder
        assert main(["convert", str(folder), str(tmp_path / "a.pt")]) == 0
        return tmp_path / "a.pt"

    return store


def made(order="ab", steps=0, milestones=(3, 5), is_grouped=False):
    model = nn.ModuleDict({name: nn.Linear(4, 4) for name in order})
    groups = [{"params": layer.parameters()} for layer in model.values()]
    optimizer = torch.optim.AdamW(groups if is_grouped else model.parameters(), lr=0.1)
    scheduler = torch.optim.lr_scheduler.MultiStepLR(optimizer, milestones)
    for _ in range(steps):
        model.b(model.a(torch.ones(4))).sum().backward()
        optimizer.step(), scheduler.step()
    return {"model": model, "optimizer": optimizer, "scheduler": scheduler}


def moments(state):
    return {k: state["optimizer"].state[p] for k, p in sorted(state["model"].named_parameters())}


@pytest.mark.parametrize("steps", [0, 2])
def test_an_optimizer_and_a_scheduler_get_their_numbers_back(stored, steps):
    saved, target = made(steps=1), made(steps=steps, milestones=[4])
    fastmove.load_into(target, stored(saved))
    assert_same(moments(target), moments(saved))
    assert_same(target["scheduler"].milestones, collections.Counter([3, 5]))


def test_an_optimizer_with_no_state(stored):
    parameters = list(nn.Linear(2, 2).parameters())
    path = stored({"sgd": torch.optim.SGD(parameters, lr=0.5)})
    fastmove.load_into(optimizer := torch.optim.SGD(parameters, lr=1), path, select="sgd")
    assert optimizer.param_groups[0]["lr"] == 0.5


def test_containers_follow_the_targets_keys(stored):
    saved = {"layers": {0: {7: torch.ones(2)}}, "losses": {1: 0.5}, "names": {"1": 2}}
    target = {"layers": {0: {7: torch.zeros(2)}}, "losses": {0: 9.0}, "names": {"0": 0}}
    fastmove.load_into(target, stored(saved))
    assert_same(target, saved)


def by_name(state):
    return dict(zip(("model", "optimizer"), get_state_dict(state["model"], state["optimizer"])))


def test_state_that_was_saved_by_name_follows_the_names(stored):
    saved, target = made("ab", steps=1), made("ba")
    del target["scheduler"]
    fastmove.load_into(target, stored(by_name(saved)))
    assert_same(moments(target), moments(saved))


def test_groups_of_other_parameters_are_refused(stored):
    saved, target = made("ab", steps=1, is_grouped=True), made("ba", is_grouped=True)
    del target["scheduler"]
    with pytest.raises(RuntimeError, match="groups of optimizer hold other parameters"):
        fastmove.load_into(target, stored(by_name(saved)))
    assert not target["optimizer"].state
