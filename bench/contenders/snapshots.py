"""To a private copy in host memory, and back."""

from __future__ import annotations

import itertools
from functools import partial
from pathlib import Path
from typing import Any

import torch

import fastmove

from ..equality import check
from ..workloads import Workload
from . import limits
from .base import Contender, Step


def finished_snapshot(obj: Any) -> fastmove.Snapshot:
    snapshot = fastmove.snapshot(obj)
    snapshot.wait()
    return snapshot


def contenders(workload: Workload, directory: Path) -> list[Contender]:
    obj, same = workload.obj, partial(check, expected=workload.obj)

    def ours(write: Step, restore_job: str | None) -> Contender:
        restore = Step(restore_job, "fastmove", fastmove.Snapshot.restore)
        return Contender("ours", write, (restore,), same, discard=lambda s: s and s.close())

    return [
        ours(Step("snapshot", "fastmove", partial(finished_snapshot, obj)), "restore"),
        ours(Step("stall", "snapshot", partial(fastmove.snapshot, obj)), None),
        limits.pinned_loop(workload),
        limits.pinned_copy(workload, "snapshot", "restore"),
    ]


def run_stall(workload: Workload, directory: Path) -> list[Contender]:
    """How long `Checkpoints.save` blocks the loop, beside all of `torch.save`."""
    obj, path, steps = workload.obj, directory / "torch.pt", itertools.count()
    checkpoints, same = (
        fastmove.Checkpoints(directory / "run", keep=1),
        partial(check, expected=obj),
    )

    def restored(_: Any) -> Any:
        checkpoints.restore(state := dict.fromkeys(obj))
        return state

    ours = Step("checkpoint-stall", "fastmove", lambda: checkpoints.save(obj, next(steps)))
    stock_save = Step("checkpoint-stall", "torch", partial(torch.save, obj, path))
    return [
        Contender("ours", ours, (Step(None, "fastmove", restored),), same),
        Contender("peer", stock_save, (Step(None, "torch", lambda _: torch.load(path)),), same),
    ]
