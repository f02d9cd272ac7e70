"""The manual's recipes, run as they are printed, on the cases that they are for."""

import warnings

import pytest
import torch
from torch import nn
from torch.optim import lr_scheduler as schedules

from fastmove import Checkpoints

from ..support import ROOT
from ..test_manual import blocks
from .conftest import resumed


def follow(text, **names):
    """Runs the one recipe that has this text, and returns the names that it leaves."""
    (block,) = (b for b in blocks(ROOT / "docs" / "resuming.md", "python") if text in b)
    exec(block, names := {"warnings": warnings, **names})
    return names


SCHEDULES = {
    "one cycle": lambda o, rate, steps: schedules.OneCycleLR(o, rate, total_steps=steps),
    "cosine": lambda o, _, steps: schedules.CosineAnnealingLR(o, steps),
    "sequential": lambda o, _, steps: schedules.SequentialLR(
        o, [schedules.LinearLR(o, 0.1, total_iters=4), schedules.CosineAnnealingLR(o, steps)], [4]
    ),
}


@pytest.mark.parametrize("cut", [2, 6])
@pytest.mark.parametrize(("old_rate", "old_steps"), [(0.1, 20), (1e-4, 8)], ids=["rate", "longer"])
@pytest.mark.parametrize("kind", SCHEDULES)
def test_a_new_schedule_takes_over(tmp_path, kind, old_rate, old_steps, cut):
    def start(rate, steps):
        optimizer = torch.optim.Adam(nn.Linear(1, 1).parameters(), rate)
        return {"optimizer": optimizer, "scheduler": SCHEDULES[kind](optimizer, rate, steps)}

    def rates(state, count):
        seen = []
        for _ in range(count):
            seen.append(state["optimizer"].param_groups[0]["lr"])
            state["optimizer"].step(), state["scheduler"].step()
        return seen

    rates(old := start(old_rate, old_steps), cut)
    with Checkpoints(tmp_path) as checkpoints:
        checkpoints.save(old, cut)
        optimizer = (state := start(1e-4, 20))["optimizer"]
        names = {"checkpoints": checkpoints, "state": state, "optimizer": optimizer}
        follow("initial_lr", **names, make_scheduler=lambda: SCHEDULES[kind](optimizer, 1e-4, 20))
    assert rates(state, 18 - cut) == rates(start(1e-4, 20), 18)[cut:]


PHASED = {
    "step": lambda o, _, steps: schedules.StepLR(o, steps // 2),
    "steps": lambda o, _, steps: schedules.MultiStepLR(o, [steps // 2, steps - 1]),
    "exponential": lambda o, _, steps: schedules.ExponentialLR(o, 0.01 ** (1 / steps)),
    "restarts": lambda o, _, steps: schedules.CosineAnnealingWarmRestarts(o, steps),
    "cyclic": lambda o, rate, steps: schedules.CyclicLR(o, 0, rate, steps),
    "switch": lambda o, _, steps: schedules.SequentialLR(
        o, [schedules.ConstantLR(o), schedules.ExponentialLR(o, 0.9)], [steps]
    ),
}


@pytest.mark.parametrize("kind", SCHEDULES | PHASED)
def test_a_longer_run_hears_that_the_old_schedule_is_back(tmp_path, kind):
    def start(steps):
        optimizer = torch.optim.Adam(nn.Linear(1, 1).parameters())
        return {
            "optimizer": optimizer,
            "scheduler": (SCHEDULES | PHASED)[kind](optimizer, 0.1, steps),
        }

    with warnings.catch_warnings():
        warnings.simplefilter("error")
        resumed(tmp_path / "same", start(8), start(8))
    with pytest.warns(UserWarning, match=r"old schedule, in which .?scheduler\."):
        resumed(tmp_path / "longer", start(8), start(20))


def test_an_adapter_resumes_with_the_statistics_of_frozen_layers(tmp_path):
    def start():
        torch.manual_seed(0)
        base = nn.Sequential(nn.Linear(2, 2), nn.BatchNorm1d(2)).requires_grad_(False)
        model = nn.Sequential(base, nn.Linear(2, 2))
        return follow("frozen", model=model, optimizer=torch.optim.Adam(model.parameters()))

    old, new = start(), start()
    old["model"](torch.randn(4, 2)).square().sum().backward()
    old["optimizer"].step()
    resumed(tmp_path, old["state"], new["state"])
    assert "0.0.weight" not in old["adapter"]
    torch.testing.assert_close(new["model"].state_dict(), old["model"].state_dict(), atol=0, rtol=0)


def test_accelerates_accumulation_resumes_at_every_batch(tmp_path):
    accelerate = pytest.importorskip("accelerate")

    def run(folder, last):
        torch.manual_seed(0)
        accelerator = accelerate.Accelerator(cpu=True, gradient_accumulation_steps=3)
        model = nn.Linear(2, 1)
        model, optimizer = accelerator.prepare(model, torch.optim.Adam(model.parameters()))
        state = {"model": model, "optimizer": optimizer}
        follow("accelerator.step", state=state, accelerator=accelerator)
        with Checkpoints(folder) as checkpoints:
            for _ in range(checkpoints.restore(state) or 0, last):
                with accelerator.accumulate(model):
                    accelerator.backward(model(torch.randn(2)).square().sum())
                    optimizer.step(), optimizer.zero_grad()
            checkpoints.save(state, last)
        return model.weight.tolist()

    try:
        whole = run(tmp_path / "whole", 9)
        for cut in (3, 4, 5):
            assert run(tmp_path / str(cut), cut) != run(tmp_path / str(cut), 9) == whole
    finally:
        accelerate.state.AcceleratorState._reset_state(True)
        accelerate.state.GradientState._reset_state()
