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
from . import limits, stock
from .base import Contender, Step

STAGER = "torch.distributed.checkpoint._state_dict_stager"


def contenders(workload: Workload, directory: Path) -> list[Contender]:
    obj, device, on_gpu = workload.obj, workload.device, workload.on_gpu
    same = partial(check, expected=obj)

    def finished_snapshot() -> Any:
        snapshot = fastmove.snapshot(obj)
        snapshot.wait()
        return snapshot

    def waited(result: Any, non_blocking: bool) -> Any:
        if non_blocking:
            torch.cuda.current_stream().synchronize()
        return result

    def moved(state: Any, to: str, non_blocking: bool) -> Any:
        copies = {k: v.to(to, non_blocking=non_blocking, copy=True) for k, v in state.items()}
        return waited(copies, non_blocking)

    def loop(name: str, non_blocking: bool) -> Contender:
        back = Step("restore", name, partial(moved, to=device, non_blocking=non_blocking))
        out = Step("snapshot", name, partial(moved, obj, "cpu", non_blocking))
        return Contender("peer", out, (back,), same)

    def ours(write: Step, restore_job: str | None) -> Contender:
        restore = Step(restore_job, "fastmove", lambda snapshot: snapshot.restore())
        return Contender("ours", write, (restore,), same, discard=lambda s: s and s.close())

    module = stock.optional(STAGER)
    stager = module and module.StateDictStager(pin_memory=on_gpu)
    found = [
        ours(Step("snapshot", "fastmove", finished_snapshot), "restore"),
        loop(".to() loop", False),
        Contender(
            "peer",
            Step("snapshot", "DCP stager", lambda: waited(stager.stage(obj, on_gpu), on_gpu)),
            (Step(None, "staged", lambda staged: staged),),
            partial(same, device="cpu"),
            not_run=None if module else "not in this build of torch",
        ),
    ]
    if not on_gpu:
        return found
    return [
        *found,
        ours(Step("stall", "snapshot", partial(fastmove.snapshot, obj)), None),
        loop(".to() loop, non-blocking", True),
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
