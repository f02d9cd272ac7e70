"""What the link can do with the same bytes: no format, checksum or allocation."""

from __future__ import annotations

from functools import partial

import torch

from ..equality import check
from ..machine import has_real_gpu
from ..targets import PINNED_COPY, PINNED_LOOP
from ..workloads import Workload
from .base import Contender, Step


def pinned_loop(workload: Workload) -> Contender:
    """An asynchronous copy for each tensor, into pinned memory that already exists."""
    tensors = workload.tensors
    block = torch.zeros(workload.nbytes, dtype=torch.uint8, pin_memory=True)
    pieces = block.split([tensor.nbytes for tensor in tensors])
    rows = [piece.view(t.dtype).view(t.shape) for piece, t in zip(pieces, tensors)]

    def copy() -> None:
        for row, tensor in zip(rows, tensors):
            row.copy_(tensor, non_blocking=True)
        torch.cuda.current_stream().synchronize()

    return Contender(
        "limit",
        Step("snapshot", PINNED_LOOP, copy),
        (Step(None, PINNED_LOOP, lambda _: dict(zip(workload.obj, rows))),),
        partial(check, expected=workload.obj, device="cpu"),
    )


def pinned_copy(workload: Workload, out_job: str | None, back_job: str | None) -> Contender:
    """One copy over the link each way, between buffers that already exist."""
    pinned = torch.zeros(workload.nbytes, dtype=torch.uint8, pin_memory=True)
    maker = workload.device if has_real_gpu() else "cpu"
    source = torch.empty(workload.nbytes, dtype=torch.uint8, device=maker).random_()
    source = source.to(workload.device)
    target = torch.empty_like(source)
    return Contender(
        "limit",
        Step(out_job, PINNED_COPY, partial(pinned.copy_, source)),
        (Step(back_job, PINNED_COPY, target.copy_),),
        partial(check, expected=source),
    )
