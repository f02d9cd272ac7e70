"""A run with a `StatefulDataLoader` resumes with the same batches and random numbers."""

import random

import pytest
import torch
from torch.utils.data import DataLoader, DistributedSampler, RandomSampler

from fastmove import Checkpoints

stateful = pytest.importorskip("torchdata.stateful_dataloader")
StatefulDistributedSampler = stateful.sampler.StatefulDistributedSampler

pytestmark = pytest.mark.filterwarnings(
    "ignore:.*set_vital", "ignore:This DataLoader will create", "ignore:.*use of fork"
)

DATA = list(range(6))


class RemembersItsEpoch(StatefulDistributedSampler):
    def state_dict(self):
        return {**super().state_dict(), "epoch": self.epoch}

    def load_state_dict(self, state):
        super().load_state_dict(state)
        self.epoch = state["epoch"]


ORDERS = {
    "set_epoch": lambda: {"sampler": DistributedSampler(DATA, 1, 0)},
    "stateful": lambda: {"sampler": StatefulDistributedSampler(DATA, 1, 0)},
    "own epoch": lambda: {"sampler": RemembersItsEpoch(DATA, 1, 0)},
    "shuffle": lambda: {"shuffle": True},
    "generator": lambda: {
        "shuffle": True,
        "generator": torch.Generator().manual_seed(torch.initial_seed()),
    },
}
WORKERS = {"num_workers": 2, "multiprocessing_context": "fork"}


def run(folder, order, workers, stop=None, seed=0, saves_again=False, prepare=None):
    """Each moment at which a loop could save is a cut. Returns what it saw up to the cut `stop`."""
    torch.manual_seed(seed), random.seed(seed)
    loader = stateful.StatefulDataLoader(DATA, 2, **ORDERS[order](), **workers)
    loader = prepare(loader) if prepare else loader
    state, seen = {"loader": loader, "epoch": 1}, []

    def moments():
        yield
        for epoch in range(state["epoch"], 4):
            getattr(loader.sampler, "set_epoch", int)(epoch)
            for batch in loader:
                seen.append((batch.tolist(), torch.rand(()).item(), random.random()))
                yield
            state["epoch"] += 1
            yield

    with Checkpoints(folder) as checkpoints:
        if checkpoints.restore(state) is not None and saves_again:
            checkpoints.save(state, 99)
            checkpoints.restore(state)
        for cut, _ in enumerate(moments()):
            if cut == stop:
                checkpoints.save(state, cut)
                break
    return seen


@pytest.mark.parametrize("order", ORDERS)
@pytest.mark.parametrize(
    "workers",
    [
        {},
        pytest.param(WORKERS, marks=pytest.mark.slow),
        pytest.param({**WORKERS, "persistent_workers": True}, marks=pytest.mark.slow),
    ],
    ids=["alone", "workers", "persistent"],
)
def test_every_cut_resumes_as_the_whole_run_goes_on(tmp_path, order, workers):
    whole = run(tmp_path / "whole", order, workers)
    assert whole[0][0] + whole[1][0] != whole[3][0] + whole[4][0]
    for cut in range(9):
        before = run(folder := tmp_path / str(cut), order, workers, cut)
        assert before + run(folder, order, workers, seed=1, saves_again=cut % 3 == 1) == whole, cut


@pytest.mark.parametrize("order", ["set_epoch", "shuffle", "generator"])
def test_accelerates_wrapper_resumes_at_every_cut(tmp_path, order):
    accelerate = pytest.importorskip("accelerate")

    def prepare(loader):
        accelerate.state.GradientState._reset_state()
        plain = DataLoader(DATA, 2, **ORDERS[order]())
        how = {"use_stateful_dataloader": True, "use_seedable_sampler": True}
        return accelerate.data_loader.prepare_data_loader(plain, **how, data_seed=0)

    try:
        whole = run(tmp_path / "whole", order, {}, prepare=prepare)
        for cut in range(10):
            before = run(folder := tmp_path / str(cut), order, {}, cut, prepare=prepare)
            after = run(folder, order, {}, seed=1, saves_again=cut % 2, prepare=prepare)
            assert before + after == whole, cut
    finally:
        accelerate.state.AcceleratorState._reset_state(True)
        accelerate.state.GradientState._reset_state()


def test_a_sampler_that_forgets_its_order_is_named(tmp_path):
    state = {"loader": stateful.StatefulDataLoader(DATA, sampler=RandomSampler(DATA))}
    next(iter(state["loader"]))
    with Checkpoints(tmp_path) as checkpoints, pytest.warns(match="loader keeps no state"):
        checkpoints.save(state, 1), checkpoints.restore(state)


def test_workers_start_only_after_set_epoch(tmp_path):
    before = run(tmp_path / "cut", "set_epoch", WORKERS, 6)
    after = run(tmp_path / "cut", "set_epoch", WORKERS)
    assert before + after == run(tmp_path / "whole", "set_epoch", {})


def test_a_return_to_the_start_forgets_the_position_of_an_earlier_restore(tmp_path):
    state = {"loader": stateful.StatefulDataLoader(DATA)}
    with Checkpoints(tmp_path) as checkpoints:
        checkpoints.save(state, 0)
        next(iter(state["loader"]))
        checkpoints.save(state, 1)
        checkpoints.restore(state, 1), checkpoints.restore(state, 0)
    assert list(state["loader"]) == DATA


def test_a_plain_loader_is_answered_with_the_one_that_works(tmp_path):
    with pytest.raises(TypeError, match="StatefulDataLoader"):
        Checkpoints(tmp_path).save({"data": [DataLoader(DATA)]}, 1)
    Checkpoints(tmp_path).save({"data": {"epoch": 1}}, 1).result()
    with pytest.raises(TypeError, match="StatefulDataLoader"):
        Checkpoints(tmp_path).restore(state := {"data": DataLoader(DATA)})
    assert type(state["data"]) is DataLoader
