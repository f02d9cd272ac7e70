"""Optimizers, scalers, and whole trainers."""

import pickle
import threading

import pytest
import torch
from torch import nn
from torch.optim import lr_scheduler as lr

import fastmove

from ...support import every_route, python
from ...training import SCHEDULERS, Trainer


def test_every_scheduler_of_torch_is_covered():
    assert set(lr.__all__) - {"LRScheduler"} <= set(SCHEDULERS)


@pytest.mark.slow
def test_trainers_resume_bit_for_bit_in_a_new_process(tmp_path):
    cases = []
    for name, schedule in SCHEDULERS.items():
        for steps in (0, 4):
            trainer = Trainer(schedule)
            trainer.train(steps)
            saved = fastmove.pickle.dumps(trainer), pickle.dumps(trainer)
            cases.append((name, *saved, trainer.train(8)))
    (tmp_path / "cases").write_bytes(pickle.dumps(cases))
    code = """
        import pathlib
        for name, record, plain, expected in pickle.loads(pathlib.Path(sys.argv[1]).read_bytes()):
            assert fastmove.pickle.loads(record).train(8) == expected, name
            assert pickle.loads(plain).train(8) == expected, name
    """
    python(code, tmp_path / "cases")


class Extended(torch.optim.SGD):
    __slots__ = ("shadow",)

    def __init__(self):
        super().__init__([nn.Parameter(torch.ones(2))])
        self.shadow, self.calls = torch.arange(2), []


class Minimal(Extended):
    def __getstate__(self):
        return {**super().__getstate__(), "calls": ["own"]}


def note_call(optimizer, *_):
    optimizer.calls.append("hook")


@every_route
def test_lbfgs_steps_after_loading(trip):
    def step(optimizer):
        (parameter,) = optimizer.param_groups[0]["params"]

        def closure():
            optimizer.zero_grad()
            loss = (parameter - 3).pow(4).sum()
            loss.backward()
            return loss

        optimizer.step(closure)
        return parameter.tolist()

    optimizer = torch.optim.LBFGS([nn.Parameter(torch.randn(3))], max_iter=2)
    step(optimizer)
    assert step(trip(optimizer)) == step(optimizer)


@every_route
def test_optimizer_attributes_and_hooks_survive(trip):
    optimizer = Extended()
    optimizer.handle = optimizer.register_step_post_hook(note_call)
    loaded = trip(optimizer)
    loaded.step()
    loaded.handle.remove()
    loaded.step()
    assert (loaded.shadow.tolist(), loaded.calls) == ([0, 1], ["hook"])
    assert trip(
        torch.optim.AdamW([nn.Parameter(torch.ones(1))], fused=True)
    )._step_supports_amp_scaling


@every_route
def test_a_subclasss_own_getstate_wins(trip):
    optimizer = Minimal()
    loaded = trip(lr.StepLR(optimizer, 1))
    assert loaded.optimizer.calls == ["own"] and not hasattr(loaded.optimizer, "shadow")
    loaded.optimizer.step()
    loaded.step()  # no warning that step() was overridden


@every_route
def test_unpicklable_extras_are_dropped_with_a_warning(trip):
    optimizer = Extended()
    optimizer.lock = threading.Lock()
    optimizer.register_step_pre_hook(lambda *_: None)
    optimizer.register_step_pre_hook(note_call)
    with pytest.warns(UserWarning, match=r"Extended\.(lock|_optimizer_step_pre_hooks)") as caught:
        loaded = trip(optimizer)
    assert len(caught) == 2 and len(optimizer._optimizer_step_pre_hooks) == 2
    assert list(loaded._optimizer_step_pre_hooks.values()) == [note_call]


@every_route
@pytest.mark.parametrize("enabled", [True, False])
@pytest.mark.parametrize("used", [True, False])
def test_scaler_state_survives(trip, enabled, used):
    trainer = Trainer(SCHEDULERS["StepLR"])
    trainer.scaler = torch.amp.GradScaler("cpu", 128.0, 4.0, 0.25, 3, enabled)
    trainer.train(4 * used)
    loaded = trip(trainer)
    assert loaded.scaler.state_dict() == trainer.scaler.state_dict()
    assert loaded.train(4) == trainer.train(4)


@every_route
@pytest.mark.parametrize("stage", ["unscale_", "step"])
def test_a_scaler_in_mid_step_says_to_update(trip, stage):
    trainer = Trainer(SCHEDULERS["StepLR"])
    trainer.scaler.scale(trainer.model(torch.randn(2, 4)).sum()).backward()
    getattr(trainer.scaler, stage)(trainer.optimizer)
    with pytest.raises(pickle.PicklingError, match=r"Call update\(\) first"):
        trip(trainer)
