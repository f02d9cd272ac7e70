"""The last checkpoint with finite parameters stays, whatever the loss says."""

import math
import warnings

import pytest
import torch
from torch import nn

from fastmove import Checkpoints


def state_with(value, dtype=torch.float32):
    """The value is the last of a parameter with gaps, whose storage has a NaN outside it."""
    data = torch.zeros(3, 4, dtype=torch.complex64 if dtype.is_complex else torch.float32)
    data[0, 1], data[2, 2] = math.nan, value
    model = nn.Linear(2, 2)
    model.odd = nn.Parameter(data.to(dtype)[:, ::2], requires_grad=False)
    model.register_buffer("mask", torch.full((2,), -math.inf))
    return {"model": model, "lowest": torch.tensor(math.inf)}


def run(folder, *saves, dtype=torch.float32, **options):
    with Checkpoints(folder, **{"keep": 1, **options}) as checkpoints:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", ".*not all finite")
            checkpoints.restore(state_with(0, dtype))
        for step, value, loss in saves:
            checkpoints.save(state_with(value, dtype), step, loss=loss)
    return checkpoints


@pytest.mark.parametrize("is_sharded", [False, True])
@pytest.mark.parametrize("bad", [math.nan, math.inf, -math.inf])
def test_it_stays_across_restarts_and_without_losses(tmp_path, join, is_sharded, bad):
    if is_sharded:
        join()
    assert run(tmp_path, (1, 1, None), (2, 1, None), (3, bad, None)).steps() == [2, 3]
    assert run(tmp_path, (4, bad, None), (5, bad, None)).steps() == [2, 5]
    assert run(tmp_path, (6, 1, None)).steps() == [6]


@pytest.mark.parametrize("dtype", [torch.half, torch.bfloat16, torch.float8_e5m2, torch.complex64])
def test_only_it_can_be_the_best(tmp_path, dtype):
    saves = (1, 9, 0.9), (2, 9, 0.8), (3, math.nan, 0.7), (4, math.nan, 0.6)
    checkpoints = run(tmp_path, *saves, dtype=dtype)
    assert (checkpoints.best(), checkpoints.steps()) == (2, [2, 4])


@pytest.mark.parametrize("is_sharded", [False, True])
def test_restoring_a_diverged_newest_step_names_it(tmp_path, join, is_sharded):
    if is_sharded:
        join()
    checkpoints = run(tmp_path, (1, 1, None), (2, 1, None), (3, math.nan, None), keep=3)
    with pytest.warns(match=r"step 3, .* not all finite.*there, call restore\(state, 2\)"):
        assert checkpoints.restore(state := state_with(0)) == 3
    assert state["model"].odd.isnan().any()
    assert [checkpoints.restore(state, step) for step in (3, 2)] == [3, 2]  # with no warning


def test_the_warning_gives_its_file_if_its_step_was_saved_again(tmp_path):
    checkpoints = run(tmp_path, (5, 1, None), (5, math.nan, None))
    with pytest.warns(match=r"away from step-00000005\.pt"):
        checkpoints.restore(state_with(0))


def test_a_model_that_was_never_finite_is_restored_without_a_warning(tmp_path):
    assert run(tmp_path, (1, -math.inf, None), (2, -math.inf, None)).restore(state_with(0)) == 2


def test_no_step_is_the_best_if_all_have_diverged(tmp_path):
    with pytest.raises(ValueError, match="finite parameters"):
        run(tmp_path, (1, math.nan, 0.5)).best()


@pytest.mark.parametrize("keep", [1, None])
def test_saving_its_step_again_does_not_replace_it(tmp_path, keep):
    finite = run(tmp_path, (5, 1, None)).path(5)
    run(tmp_path, (5, math.nan, None), keep=keep)
    assert torch.load(finite)["model"]["odd"].isfinite().all()


def test_the_header_that_says_so_is_whole(tmp_path, monkeypatch):
    path = run(tmp_path, (1, math.nan, 0.5)).path(1)
    assert torch.load(path)["_fastmove"]["header"]["is_finite"] is False
    monkeypatch.delattr("fastmove.runs.header.load")  # so its own checksum has to hold
    assert Checkpoints(tmp_path).steps() == [1]


class Wrapper:
    def __init__(self, model):
        self.model = model

    def state_dict(self):
        return {"weights": self.model.state_dict()}

    def load_state_dict(self, saved):
        self.model.load_state_dict(saved["weights"])


class Holder(Wrapper):
    def __init__(self, model):
        self.networks = {"generator": [Wrapper(model)]}

    model = property(lambda self: self.networks["generator"][0].model)


def saving_copies(model):
    model.register_state_dict_post_hook(
        lambda _, saved, *__: saved.update({key: t.bfloat16() for key, t in saved.items()})
    )
    return model


@pytest.mark.parametrize("wrap", [Wrapper, Holder, saving_copies])
def test_parameters_count_however_their_owner_saves_them(tmp_path, wrap):
    with Checkpoints(tmp_path, keep=1) as checkpoints:
        for step, value in enumerate([0, 0, math.nan, math.nan]):
            checkpoints.save({"app": wrap(state_with(value)["model"])}, step)
        assert checkpoints.steps() == [1, 3]
