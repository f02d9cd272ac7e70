import itertools

import pytest
import torch
from torch import nn

import fastmove

from ..support import assert_same
from ..training import SCHEDULERS, Trainer
from .test_modules import into, staged, values  # noqa: F401

PARTS = ("model", "optimizer", "scheduler", "scaler")


def parts(trainer, order=PARTS):
    return {name: getattr(trainer, name) for name in order}


def states(trainer):
    return {name: part.state_dict() for name, part in parts(trainer).items()}


def resumes(schedule, warm, order):
    first, second = Trainer(schedule), Trainer(schedule)
    second.train(warm)
    first.train(5)
    into(parts(second, order), states(first), "protocol-5")
    second.data.set_state(first.data.get_state())
    assert second.train(6) == first.train(6)
    assert_same(second.optimizer.state_dict()["state"], first.optimizer.state_dict()["state"])


@pytest.mark.parametrize("name", [name for name in SCHEDULERS if "partial" not in name])
@pytest.mark.parametrize("warm", [0, 2], ids=["new", "running"])
def test_a_run_resumes_bit_for_bit(name, warm):
    resumes(SCHEDULERS[name], warm, PARTS)


@pytest.mark.parametrize("order", list(itertools.permutations(PARTS)))
def test_in_any_order(order):
    resumes(SCHEDULERS["OneCycleLR"], 1, order)


OPTIMIZERS = [
    cls
    for name, cls in vars(torch.optim).items()
    if isinstance(cls, type) and name not in ("Optimizer", "SparseAdam")
]


def stepped(cls, steps, dtype=torch.float32):
    layer = nn.Linear(3, 2, bias=False, dtype=dtype)
    optimizer = cls(layer.parameters(), **({"momentum": 0.9} if cls is torch.optim.SGD else {}))

    def closure():
        optimizer.zero_grad()
        loss = (layer.weight - 1).pow(4).sum()
        loss.backward()
        return loss

    for _ in range(steps):
        optimizer.step(closure)
    return optimizer


@pytest.mark.parametrize("cls", OPTIMIZERS)
@pytest.mark.parametrize("warm", [0, 1], ids=["new", "running"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
def test_each_optimizer_gets_what_load_state_dict_gives_it(cls, warm, dtype):
    state = stepped(cls, 2).state_dict()
    ours, theirs = stepped(cls, warm, dtype), stepped(cls, warm, dtype)
    into(ours, state)
    theirs.load_state_dict(state)
    assert_same(ours.state_dict(), theirs.state_dict())


def test_a_running_optimizer_keeps_its_memory(staged):  # noqa: F811
    optimizer = stepped(torch.optim.Adam, 1)
    before = [dict(state) for state in optimizer.state.values()]
    into(optimizer, stepped(torch.optim.Adam, 3).state_dict())
    (after,) = optimizer.state.values()
    assert all(after[key] is tensor for key, tensor in before[0].items()) and after["step"] == 3
    assert staged == []


def test_state_that_shares_memory_in_the_optimizer_is_replaced():
    optimizer, state = stepped(torch.optim.Adam, 1), stepped(torch.optim.Adam, 3).state_dict()
    (own,) = optimizer.state.values()
    own["exp_avg_sq"] = own["exp_avg"]
    into(optimizer, state)
    assert_same(optimizer.state_dict(), state)


def test_an_optimizers_hook_sees_real_tensors():
    optimizer, seen = stepped(torch.optim.Adam, 1), []
    optimizer.register_load_state_dict_pre_hook(
        lambda own, state: seen.extend(
            s["step"].item() for s in (*own.state.values(), state["state"][0])
        )
    )
    into(optimizer, stepped(torch.optim.Adam, 3).state_dict())
    assert seen == [1, 3]


@pytest.mark.parametrize(
    ("edit", "text"),
    [
        (lambda s: s["optimizer"]["param_groups"][0]["params"].pop(), r"\[5\] parameters"),
        (lambda s: s["optimizer"]["state"][0].update(exp_avg=torch.ones(1)), r"state\.0\.exp_avg"),
        (lambda s: s.update(optimizer=s["model"]), "Nothing would be loaded for optimizer"),
        (lambda s: s.update(scheduler=s["scaler"]), "Nothing would be loaded for scheduler"),
        (lambda s: s.update(scheduler=None), "a NoneType for scheduler"),
        (lambda s: s.update(scaler={}), "saved while disabled"),
    ],
)
def test_a_mismatch_anywhere_changes_nothing(edit, text):
    first, second = Trainer(SCHEDULERS["StepLR"]), Trainer(SCHEDULERS["StepLR"])
    first.train(1)
    edit(state := states(first))
    before = values(second.model)
    with pytest.raises(RuntimeError, match=text):
        into(parts(second), state)
    assert values(second.model) == before and not second.optimizer.state


def test_a_disabled_scaler_says_so():
    target = {"scaler": torch.amp.GradScaler("cpu", enabled=False), "step": 0}
    state = {"scaler": torch.amp.GradScaler("cpu").state_dict(), "step": 1}
    with pytest.raises(RuntimeError, match=r"is disabled.*strict=False"):
        into(target, state)
    with pytest.warns(UserWarning, match="is disabled"):
        assert "scaler.scale" in into(target, state, strict=False).unexpected_keys


class Average:
    """It keeps the tensors that it is given."""

    def state_dict(self):
        return vars(self)

    def load_state_dict(self, state):
        vars(self).update(state)


def test_other_objects_and_lists_of_targets():
    layers, state = [nn.Linear(1, 1), Average()], nn.Linear(1, 1).state_dict()
    into({"all": layers}, {"all": [state, state]})
    assert layers[0].bias.equal(state["bias"]) and layers[1].bias.equal(state["bias"])
    assert layers[1].bias.data_ptr() != layers[0].bias.data_ptr()


def test_a_run_goes_back_to_a_snapshot_any_number_of_times():
    trainer = Trainer(SCHEDULERS["CosineAnnealingLR"])
    trainer.train(3)
    weight, runs = trainer.model[0].weight, []
    with fastmove.snapshot(states(trainer) | {"data": trainer.data.get_state()}) as snapshot:
        for _ in range(3):
            runs.append(trainer.train(4))
            target = parts(trainer) | {"data": None}
            assert snapshot.restore_into(target) == ([], [])
            trainer.data.set_state(target["data"])
        assert snapshot.restore_into({"model": trainer.model}, strict=False).unexpected_keys
    assert runs[0] == runs[1] == runs[2] and trainer.model[0].weight is weight
    with pytest.raises(ValueError, match="closed"):
        snapshot.restore_into(target)
