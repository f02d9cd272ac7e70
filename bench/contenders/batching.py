"""The case for batching: five ways to gather device tensors in one pageable buffer.

Each step adds one idea to the one before. Buffers and addresses are prepared outside the timing.
"""

from __future__ import annotations

import ctypes
from collections.abc import Callable
from functools import partial
from itertools import product
from pathlib import Path

import torch

from fastmove.transfer import engine

from ..equality import check
from ..workloads import Workload, uniform
from .base import Contender, Step

CUDA_13 = 13000
STREAM_ORDER = 1  # CU_MEMCPY_SRC_ACCESS_ORDER_STREAM


def _batch_function() -> Callable[..., int] | None:
    """cuMemcpyBatchAsync with CUDA 13's signature, if the driver has it."""
    driver, address = ctypes.CDLL("libcuda.so.1"), ctypes.c_void_p()
    if engine.driver_info()[1] >= CUDA_13:
        flags = ctypes.c_uint64(0)
        driver.cuGetProcAddress_v2(
            b"cuMemcpyBatchAsync", ctypes.byref(address), CUDA_13, flags, None
        )
    p, n = ctypes.c_void_p, ctypes.c_size_t
    return address.value and ctypes.CFUNCTYPE(ctypes.c_int, p, p, p, n, p, p, n, p)(address.value)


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
    stream, batch_function = torch.cuda.Stream(), _batch_function()

    column = ctypes.c_uint64 * len(sources)
    columns = [column(*(t.data_ptr() for t in side)) for side in (pinned_rows, sources)]
    sizes = column(*(source.nbytes for source in sources))
    attributes, first_index = (ctypes.c_int * 6)(STREAM_ORDER), (ctypes.c_size_t * 1)(0)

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

    def batch() -> None:
        arguments = *columns, sizes, len(sources), attributes, first_index, 1, stream.cuda_stream
        if error := batch_function(*arguments):
            raise RuntimeError(f"cuMemcpyBatchAsync returned {error}")
        stream.synchronize()
        pageable.copy_(pinned)

    def ring() -> None:
        engine.move(pieces, None, pageable.data_ptr(), writing=True, checksum=False)

    steps = {
        "1 blocking": blocking,
        "2 pinned": partial(through_pinned, False),
        "3 async": partial(through_pinned, True),
        "4 batch": batch,
        "5 ring": ring,
    }
    return [
        Contender(
            "ours" if call is ring else "peer",
            Step(job, name, call),
            (Step(None, "result", lambda _: pageable),),
            partial(check, expected=expected),
            discard=lambda _: (pageable.zero_(), pinned.zero_()),
            not_run="needs a CUDA 13 driver" if call is batch and not batch_function else None,
        )
        for name, call in steps.items()
    ]
