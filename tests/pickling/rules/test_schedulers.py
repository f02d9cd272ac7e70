import functools
import pickle

import cloudpickle
import dill
import pytest
import torch
from torch.optim import lr_scheduler as lr

import fastmove

from ...support import every_route
from ...training import SCHEDULERS, Trainer, decay


def make():
    return lambda step: 1 / (step + 2)


class Warmup(lr.LRScheduler):
    def __init__(self, optimizer, shape):
        self.curve = shape
        super().__init__(optimizer)

    def get_lr(self):
        return [base * self.curve(self.last_epoch) for base in self.base_lrs]


WITH_LAMBDAS = {
    "lambda": ("lr_lambda", lambda o: lr.LambdaLR(o, make())),
    "partial": ("lr_lambda", lambda o: lr.MultiplicativeLR(o, functools.partial(make()))),
    "cyclic": ("scale_fn", lambda o: lr.CyclicLR(o, 0.01, 0.1, 3, scale_fn=make())),
    "subclass": ("shape", lambda o: Warmup(o, make())),
    "sequential": (
        "lr_lambda",
        lambda o: lr.SequentialLR(o, [lr.LinearLR(o), lr.LambdaLR(o, make())], [5]),
    ),
    "chained": (
        "lr_lambda",
        lambda o: lr.ChainedScheduler([lr.StepLR(o, 1), lr.MultiplicativeLR(o, make())]),
    ),
}


@every_route
@pytest.mark.parametrize(("keyword", "schedule"), WITH_LAMBDAS.values(), ids=WITH_LAMBDAS)
def test_a_lambda_is_left_out_and_rebound(trip, keyword, schedule):
    trainer = Trainer(schedule)
    trainer.train(3)
    with pytest.warns(UserWarning, match=r"\.(lr_lambdas|_scale_fn_custom|curve) holds a lambda"):
        loaded = trip(trainer)
    loaded = trip(loaded)  # an incomplete scheduler can be saved again
    before = repr((loaded.scheduler.state_dict(), loaded.optimizer.param_groups))
    with pytest.raises(RuntimeError, match=r"fastmove\.rebind"):
        loaded.scheduler.step()
    assert repr((loaded.scheduler.state_dict(), loaded.optimizer.param_groups)) == before
    assert "Guard" not in before
    with pytest.raises(TypeError, match="no function called wrong"):
        fastmove.rebind(loaded.scheduler, wrong=make())
    fastmove.rebind(loaded.scheduler, **{keyword: make()})
    assert vars(loaded.scheduler).keys() == vars(trainer.scheduler).keys()
    assert loaded.train(6) == trainer.train(6)


@pytest.mark.parametrize("module", [cloudpickle, dill])
def test_cloudpickle_and_dill_save_lambdas_by_value(module):
    trainer = Trainer(WITH_LAMBDAS["sequential"][1])
    saved = module.dumps(trainer), fastmove.pickle.dumps(trainer, pickle_module=module)
    expected = trainer.train(8)
    assert module.loads(saved[0]).train(8) == pickle.loads(saved[1]).train(8) == expected


@every_route
def test_an_attribute_may_have_cycles_and_shared_parts(trip):
    trainer, shared = Trainer(lambda optimizer: lr.StepLR(optimizer, 1)), [0.5]
    for _ in range(50):
        shared = [shared, shared]
    trainer.scheduler.notes = notes = [shared]
    notes.append(notes)
    loaded = trip(trainer).scheduler.notes
    assert loaded[1] is loaded and loaded[0][0] is loaded[0][1]


def test_rebind_never_guesses_between_functions():
    groups = [{"params": [torch.ones(1)]} for _ in range(3)]
    functions = [lambda _: 0.5, decay, lambda _: 0.25]
    with pytest.warns(UserWarning):
        loaded = pickle.loads(
            fastmove.pickle.dumps(lr.LambdaLR(torch.optim.SGD(groups, 1), functions))
        )
    with pytest.raises(ValueError, match="different functions"):
        fastmove.rebind(loaded, lr_lambda=functions[0])
    with pytest.raises(ValueError, match="needs 3"):
        fastmove.rebind(loaded, lr_lambda=functions[:2])
    fastmove.rebind(loaded, lr_lambda=functions)
    loaded.optimizer.step()
    loaded.step()
    assert loaded.get_last_lr() == [0.5, 0.9, 0.25]


@every_route
@pytest.mark.parametrize(
    "name", ["StepLR", "SequentialLR", "ChainedScheduler", "ReduceLROnPlateau"]
)
def test_a_scheduler_can_travel_without_its_optimizer(trip, name):
    trainer = Trainer(SCHEDULERS[name])
    trainer.train(3)
    trainer.optimizer.ballast = torch.zeros(100_000)
    resumed = trip(trainer)
    assert resumed.scheduler.optimizer is resumed.optimizer
    fastmove.transient(trainer.scheduler, "optimizer")
    assert len(fastmove.pickle.dumps(trainer.scheduler)) < 3000
    assert "transient" not in repr(trainer.scheduler.state_dict())
    resumed.scheduler = trip(trainer.scheduler)
    with pytest.raises(RuntimeError, match=r"rebind\(scheduler, optimizer="):
        resumed.scheduler.step()
    fastmove.rebind(resumed.scheduler, optimizer=resumed.optimizer)
    assert resumed.train(6) == trainer.train(6)


def test_a_fresh_optimizer_joins_the_schedule_where_it_stands():
    trainer = Trainer(SCHEDULERS["ExponentialLR"])
    rate = trainer.train(3)[-1][1]
    fresh = torch.optim.SGD([torch.ones(1)], lr=7)
    fastmove.rebind(trainer.scheduler, optimizer=fresh)
    assert (fresh.param_groups[0]["lr"], fresh.param_groups[0]["initial_lr"]) == (rate, 0.05)
