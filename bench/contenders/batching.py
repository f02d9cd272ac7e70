"""The case for batching: five ways to gather device tensors in one pageable buffer.

The first three are loops of torch's copies, and the last two are fastmove's engine on each of its
copy paths. Buffers and addresses are prepared outside the timing.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch

import fastmove
from fastmove.transfer import engine, settings

from ..equality import check
from ..workloads import Workload, uniform
from .base import Contender, Step

# Counts and sizes, from tensors that batching is for to those that do not need it.
SWEEP = ((10_000, 4 << 10), (1000, 64 << 10), (100, 1 << 20))


def _on_path(path: str, function: Callable[..., Any]) -> Callable[..., Any]:
    """The function, as with FASTMOVE_COPY set to `path`."""
    default = settings.current
    chosen = dataclasses.replace(default, copy=path)

    def call(*arguments: Any) -> Any:
        settings.current = chosen
        try:
            return function(*arguments)
        finally:
            settings.current = default

    return call


def copy_paths(workload: Workload, directory: Path) -> list[Contender]:
    """A heat of its own, so that a CUDA error on one path costs no other figure."""

    def entry(path: str) -> Contender:
        name, dumps = f"FASTMOVE_COPY={path}", partial(fastmove.pickle.dumps, workload.obj)
        write = Step("tune-dumps", name, _on_path(path, dumps))
        read = Step("tune-loads", name, _on_path(path, fastmove.pickle.loads))
        return Contender("ours", write, (read,), partial(check, expected=workload.obj))

    return [entry("loop"), entry("batch")]


def contenders(workload: Workload, directory: Path) -> list[Contender]:
    return [
        contender
        for count, nbytes in (SWEEP if workload.shrink == 1 else [(10, 4 << 10)])
        for contender in _ways(
            f"copy {count:,} of {nbytes / 1024:,g} KiB",
            list(uniform(count, nbytes, workload.device).values()),
        )
    ]


def _ways(job: str, sources: list[torch.Tensor]) -> list[Contender]:
    expected = torch.stack([source.cpu() for source in sources])
    pageable = torch.zeros_like(expected)
    pinned = torch.zeros(expected.shape, pin_memory=True)
    pageable_rows, pinned_rows = pageable.unbind(), pinned.unbind()

    pieces = engine.outgoing([source.untyped_storage() for source in sources])
    pieces.offsets = [row.data_ptr() - pageable.data_ptr() for row in pageable_rows]

    def blocking() -> None:
        for row, source in zip(pageable_rows, sources):
            row.copy_(source)

    def through_pinned(non_blocking: bool) -> None:
        for row, source in zip(pinned_rows, sources):
            row.copy_(source, non_blocking)
        torch.cuda.current_stream().synchronize()
        pageable.copy_(pinned)

    def ring() -> None:
        engine.move(pieces, None, pageable.data_ptr(), writing=True, checksum=False)

    steps = {
        "1 blocking": blocking,
        "2 pinned": partial(through_pinned, False),
        "3 async": partial(through_pinned, True),
        "4 ring, loop": _on_path("loop", ring),
        "5 ring, batch": _on_path("batch", ring),
    }
    return [
        Contender(
            "ours" if "ring" in name else "peer",
            Step(job, name, call),
            (Step(None, "result", lambda _: pageable),),
            partial(check, expected=expected),
            discard=lambda _: (pageable.zero_(), pinned.zero_()),
        )
        for name, call in steps.items()
    ]
