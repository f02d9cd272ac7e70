"""`Checkpoints` removes and replaces only what it has reason to."""

import collections
import errno
import math
import os
import pickle
import threading

import pytest
import torch
from fsspec.implementations.memory import MemoryFileSystem
from torch import nn

import fastmove
from fastmove import Checkpoints
from fastmove._compat import _system

from ..support import quiet
from .test_checkpoints import saving, tiny


@pytest.mark.parametrize("keep", [1, 2, None])
def test_a_run_that_has_not_restored_cannot_push_out_later_steps(folder, keep):
    saving(folder, 100_000)
    with pytest.raises(RuntimeError, match=r"step 100000.*restore\(\).*another folder"):
        saving(folder, 10, keep=keep)
    assert Checkpoints(folder).restore(tiny()) == 100_000


def test_nor_can_it_replace_the_last_step_until_it_has_restored(tmp_path):
    folder = tmp_path
    saving(folder, 100)
    with Checkpoints(folder) as checkpoints:
        with pytest.raises(RuntimeError, match="has step 100"):
            checkpoints.save(tiny(-1), 100)
        assert checkpoints.restore(state := tiny()) == 100 and state["w"][0] == 100
        checkpoints.save(tiny(-1), 100)
    assert fastmove.load(checkpoints.path(100))["w"][0] == -1


def test_the_end_of_each_line_that_was_left_stays_until_it_is_passed(folder):
    saving(folder, 100, 400, 500, keep=None)
    assert saving(folder, 110, 200, 300, after=100, keep=2).steps() == [200, 300, 500]
    assert saving(folder, 210, 220, after=200, keep=1).steps() == [220, 300, 500]
    assert saving(folder, 310, after=220, keep=1).steps() == [310, 500]
    assert Checkpoints(folder).restore(tiny()) == 310
    assert saving(folder, 510, after=310, keep=1).steps() == [510]


def test_a_run_that_has_not_restored_cannot_go_back_after_a_save_that_was_ahead(folder):
    saving(folder, 100)
    with pytest.raises(RuntimeError, match="has step 100"):
        saving(folder, 200, 10)
    assert Checkpoints(folder).steps() == [100, 200]


def test_a_restore_that_failed_does_not_count(tmp_path):
    saving(tmp_path, 100)
    checkpoints = Checkpoints(tmp_path)
    with pytest.raises(RuntimeError, match="mismatch"):
        checkpoints.restore({"w": torch.ones(1)})
    with pytest.raises(RuntimeError, match="has step 100"):
        checkpoints.save(tiny(), 1)


def test_a_run_may_go_back_among_its_own_steps(folder):
    assert saving(folder, 10, 20, 5, keep=2).restore(tiny()) == 5


@pytest.mark.parametrize("restores", ["before", "after", "never"])
def test_a_live_runs_checkpoints_are_neither_removed_nor_replaced(folder, restores):
    with Checkpoints(folder, keep=1) as first, Checkpoints(folder, keep=1) as second:
        assert restores != "before" or second.restore(tiny()) is None
        first.save(tiny(1), 5).result()
        theirs = first.path(5)
        assert restores != "after" or second.restore(tiny()) == 5
        second.save(tiny(2), 5), second.save(tiny(2), 6)
        assert second.steps() == [5, 6] and fastmove.load(theirs)["w"][0] == 1
        first.save(tiny(1), 7)
        assert first.steps() == [6, 7]
    assert saving(folder, 8, keep=1).steps() == [8]


def test_a_run_on_another_host_shows_by_what_it_saves(folder):
    saving(folder, 1)
    with Checkpoints(folder, keep=1) as checkpoints:
        checkpoints.restore(tiny())
        saving(folder, 2)  # it holds no claim that we could see
        checkpoints.save(tiny(), 3)
    assert checkpoints.steps() == [1, 2, 3]


@pytest.mark.parametrize("bad", [math.nan, math.inf, -math.inf])
def test_the_last_finite_loss_outlives_a_divergence(folder, bad):
    options = {"keep": 1, "keep_best": 0}
    assert saving(folder, (1, 2.0), (2, 3.0), (3, bad), (4, bad), **options).steps() == [2, 4]
    assert saving(folder, 5, 6, **options).steps() == [2, 6]
    assert saving(folder, (7, 4.0), **options).steps() == [7]


@pytest.mark.parametrize("wrap", [lambda m: m, lambda m: [m.weight.data], lambda m: {"w": m.bias}])
def test_a_state_without_data_is_refused(tmp_path, wrap):
    with (
        saving(tmp_path, 1, keep=1) as checkpoints,
        pytest.raises(ValueError, match=r"model.*meta"),
    ):
        checkpoints.save({"model": wrap(nn.Linear(1, 1, device="meta"))}, 2)
    assert checkpoints.steps() == [1]


@pytest.mark.parametrize("stage", ["capture", "write"])
def test_a_failed_save_does_not_cost_the_best_its_loss(tmp_path, monkeypatch, stage):
    def full(descriptor):
        raise OSError(errno.ENOSPC, "full")

    with Checkpoints(tmp_path, keep=1, keep_best=1) as checkpoints:
        checkpoints.save(tiny(), 1, loss=0.1).result()
        with monkeypatch.context() as patch, pytest.raises((TypeError, OSError)):
            patch.setattr(_system, "sync", full)
            checkpoints.save({"w": threading.Lock() if stage == "capture" else 0}, 2).result()
        checkpoints.save(tiny(), 1)
        checkpoints.save(tiny(), 2, loss=1.0)
    assert checkpoints.steps() == [1, 2]


def script(path):
    with quiet():
        torch.jit.trace(nn.Linear(1, 1), torch.ones(1)).save(path)


FOREIGN = {
    "pickle": lambda path: path.write_bytes(pickle.dumps({"a": 1})),
    "tensor": lambda path: torch.save(torch.ones(2), path),
    "odd header": lambda path: torch.save({"_fastmove": {"header": {"version": "x"}}}, path),
    "folder": lambda path: path.mkdir(),
    "dangling link": lambda path: path.symlink_to("nowhere"),
    **({"script": script} if torch.__version__ < "2.16" else {}),
}


@pytest.mark.parametrize("make", FOREIGN.values(), ids=FOREIGN)
def test_a_foreign_file_changes_nothing(tmp_path, make):
    make(path := tmp_path / "step-00000005.pt")
    before = path.lstat().st_ino
    with quiet():
        assert Checkpoints(tmp_path).restore(tiny()) is None
    assert saving(tmp_path, 1, 5, keep=1).restore(state := tiny()) == 5 and state["w"][0] == 5
    assert saving(tmp_path, 10, keep=1).steps() == [10] and path.lstat().st_ino == before


def test_a_file_that_has_taken_a_checkpoints_place_stays(tmp_path):
    with Checkpoints(tmp_path, keep=1) as checkpoints:
        checkpoints.save(tiny(), 1)
        torch.save("mine", path := checkpoints.path(1))
        checkpoints.save(tiny(), 2)
    assert torch.load(path) == "mine"


@pytest.mark.parametrize("is_sharded", [False, True])
def test_a_link_to_another_runs_checkpoint_is_restored_and_left_alone(tmp_path, join, is_sharded):
    if is_sharded:
        join()
    theirs = saving(tmp_path / "theirs", 5).path(5)
    (tmp_path / "ours").mkdir()
    (tmp_path / "ours" / theirs.name).symlink_to(theirs)
    with Checkpoints(tmp_path / "ours", keep=1) as checkpoints:
        assert checkpoints.restore(tiny()) == 5
        checkpoints.save(tiny(-1), 5), checkpoints.save(tiny(-1), 6)
    assert Checkpoints(theirs.parent).restore(state := tiny()) == 5 and state["w"][0] == 5


@pytest.mark.parametrize("is_sharded", [False, True])
@pytest.mark.parametrize("is_url", [False, True])
def test_a_save_makes_no_more_calls_with_more_kept(tmp_path, monkeypatch, join, is_url, is_sharded):
    def count(owner, name):
        def counted(*args, **kwargs):
            calls[name] += 1
            return original(*args, **kwargs)

        original = getattr(owner, name)
        patch.setattr(owner, name, counted)

    if is_sharded:
        join()
    found = []
    for keep in (2, 8):
        folder = f"memory://{tmp_path.name}/{keep}" if is_url else tmp_path / str(keep)
        with saving(folder, *range(keep), keep=keep) as checkpoints:
            checkpoints.save(tiny(), 10).result()
            calls = collections.Counter()
            with monkeypatch.context() as patch:
                for name in ("info", "ls", "cat_file") if is_url else ("stat", "open"):
                    count(MemoryFileSystem if is_url else os, name)
                checkpoints.save(tiny(), 11).result()
        found.append(calls)
    MemoryFileSystem.store.clear()
    assert found[0] == found[1] and found[0].total()


def test_a_step_that_is_saved_again_after_diverging_keeps_its_finite_file(tmp_path):
    with saving(tmp_path, (5, 1.0), keep=1) as checkpoints:
        finite = checkpoints.path(5)
        checkpoints.save(tiny(math.nan), 5, loss=math.nan)
    assert torch.load(finite)["w"][0] == 5


def test_a_callback_may_ask_for_the_steps(tmp_path):
    release, seen = threading.Event(), []
    fastmove.save_async(0, tmp_path / "other", progress=lambda *_: release.wait())
    with Checkpoints(tmp_path) as checkpoints:
        saved = checkpoints.save(tiny(), 1)
        saved.add_done_callback(lambda _: (queued.wait(), seen.append(checkpoints.steps())))
        queued = threading.Event()
        release.set()
        checkpoints.save(tiny(), 2)
        queued.set()
    fastmove.save_async(0, tmp_path / "other").result()
    assert seen == [[1, 2]]
