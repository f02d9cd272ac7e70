"""What a training step loses to a snapshot that is taken just before it.

`step` is the time until the stream has finished the step. The step is a kernel that sleeps for
longer than the copy takes, then `optimizer.step()`.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch

import fastmove

from ..equality import check
from ..machine import has_real_gpu
from ..workloads import Workload
from . import limits
from .base import Contender, Step

CYCLES_PER_BYTE = 0.3  # at 2 GHz, as long as a copy at under 7 GB/s


def contenders(workload: Workload, directory: Path) -> list[Contender]:
    state = workload.obj
    optimizer = torch.optim.SGD(list(state.values()))  # with no gradients, it changes nothing

    def step(take: Callable[[], Any]) -> Any:
        snapshot = take()
        if has_real_gpu():
            torch.cuda._sleep(int(workload.nbytes * CYCLES_PER_BYTE))
        optimizer.step()
        torch.cuda.current_stream().synchronize()
        return snapshot

    def entry(name: str, take: Callable[[], Any]) -> Contender:
        return Contender(
            "ours" if name != "no snapshot" else "limit",
            Step("step", name, partial(step, take)),
            (Step(None, "restore", lambda snapshot: snapshot and snapshot.restore()),),
            lambda result: None if name == "no snapshot" else check(result, state),
            discard=lambda snapshot: snapshot and snapshot.close(),
        )

    takers = {
        "no snapshot": lambda: None,
        "snapshot": partial(fastmove.snapshot, state),
        "snapshot, overlap": partial(fastmove.snapshot, state, overlap=optimizer),
    }
    found = [entry(name, take) for name, take in takers.items()]
    return [*found, limits.pinned_copy(workload, "step", None)]
