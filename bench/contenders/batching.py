"""The case for batching: five ways to gather device tensors in one pageable buffer.

The first three are loops of torch's copies, and the last two are fastmove's engine on each of its
copy paths. Buffers and addresses are prepared outside the timing.
"""

from __future__ import annotations

from functools import partial
from itertools import product
from pathlib import Path

import torch

from fastmove.transfer import engine

from ..equality import check
from ..workloads import Workload, uniform
from .base import Contender, Step
from .tuning import with_setting


def contenders(workload: Workload, directory: Path) -> list[Contender]:
    is_small = workload.shrink > 1
    counts = (1, 10) if is_small else (1, 10, 100, 1000, 10_000)
    sizes = (4 << 10,) if is_small else (256, 4 << 10, 64 << 10, 1 << 20, 16 << 20)
    return [
        contender
        for nbytes, count in product(sizes, counts)
        if nbytes * count <= 256 << 20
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
        "4 ring, loop": with_setting("copy", "loop", ring),
        "5 ring, batch": with_setting("copy", "batch", ring),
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
