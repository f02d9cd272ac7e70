"""What the machine can do with the same number of bytes: no format, checksum or tensors."""

from __future__ import annotations

import mmap
import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import torch

from ..equality import WrongResultError, check
from ..machine import THREADS, has_real_gpu
from ..workloads import Workload
from .base import Contender, Step

HUGE_PAGE_BYTES = 2 << 20
SLICE_BYTES = 2 * HUGE_PAGE_BYTES
DIRECT_THREADS = 4
Slices = list[tuple[int, np.ndarray]]

_pool = ThreadPoolExecutor(THREADS)


def _slices(buffers: list[np.ndarray]) -> Slices:
    found, offset = [], 0
    for buffer in buffers:
        starts = range(0, len(buffer), SLICE_BYTES)
        found += [(offset + start, buffer[start : start + SLICE_BYTES]) for start in starts]
        offset += len(buffer)
    return found


def _source(workload: Workload) -> Slices:
    """The workload's bytes, joined beforehand unless every tensor is large."""
    buffers = [t.detach().reshape(-1).view(torch.uint8).numpy() for t in workload.tensors]
    return _slices(buffers if min(map(len, buffers)) > SLICE_BYTES else [np.concatenate(buffers)])


def _fresh(nbytes: int) -> np.ndarray:
    # The kernel aligns a mapping to huge pages only if its length is a multiple of one.
    length = nbytes + -nbytes % HUGE_PAGE_BYTES if nbytes > HUGE_PAGE_BYTES else nbytes
    pages = mmap.mmap(-1, length, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    if Path("/sys/kernel/mm/transparent_hugepage").exists():
        pages.madvise(mmap.MADV_HUGEPAGE)
    return np.frombuffer(pages, np.uint8, nbytes)


def _each(work: Callable[[int, np.ndarray], object], slices: Slices, threads: int) -> None:
    run = _pool.map if threads > 1 and len(slices) > 1 else map
    list(run(work, *zip(*slices)))


def _compare(result: np.ndarray, source: Slices) -> None:
    if not all(np.array_equal(result[at : at + len(part)], part) for at, part in source):
        raise WrongResultError("the copy differs from the original")


def host_copy(workload: Workload) -> Contender:
    source, name = _source(workload), "threaded copy"

    def copy(slices: Slices) -> np.ndarray:
        target = _fresh(workload.nbytes)
        _each(lambda at, part: np.copyto(target[at : at + len(part)], part), slices, THREADS)
        return target

    back = Step("loads", name, lambda written: copy(_slices([written])))
    out = Step("dumps", name, partial(copy, source))
    return Contender("limit", out, (back,), partial(_compare, source=source))


def _read(path: Path, target: np.ndarray, threads: int) -> np.ndarray:
    with open(path, "rb", buffering=0) as file:
        _each(lambda at, part: os.preadv(file.fileno(), [part], at), _slices([target]), threads)
    return target


def raw_file(workload: Workload, path: Path, threads: int) -> Contender:
    source, name = _source(workload), "raw file" if threads == 1 else "raw file, threaded"

    def write() -> None:
        with open(path, "wb", buffering=0) as file:
            os.posix_fallocate(file.fileno(), 0, workload.nbytes)
            _each(lambda at, part: os.pwrite(file.fileno(), part, at), source, threads)

    return Contender(
        "limit",
        Step("save", name, write),
        (Step("load", name, lambda _: _read(path, _fresh(workload.nbytes), threads)),),
        partial(_compare, source=source),
        discard=lambda _: path.unlink(missing_ok=True),
    )


def raw_read_into(workload: Workload, path: Path, job: str) -> Contender:
    """Into memory that is already faulted in, as a model's is."""
    raw, target = raw_file(workload, path, THREADS), _fresh(workload.nbytes)
    read = Step(job, "raw read", lambda _: _read(path, target, THREADS))
    write = replace(raw.write, job=None)
    return replace(raw, write=write, reads=(read,), settle=lambda _: target.fill(0))


class DirectFile:
    """O_DIRECT, with one block of random bytes for each thread, which it uses again and again.

    Each block starts and ends with a stamp of its offset, to check a read that keeps nothing.
    """

    def __init__(self, nbytes: int) -> None:
        self.nbytes = nbytes + -nbytes % mmap.PAGESIZE
        self.offsets = range(0, self.nbytes, SLICE_BYTES)
        self.buffers = (
            _fresh(DIRECT_THREADS * SLICE_BYTES).view(np.int64).reshape(DIRECT_THREADS, -1)
        )
        self.buffers[:] = np.random.default_rng(0).integers(1 << 63, size=self.buffers.shape)

    def _blocks(self, work: Callable[[int, np.ndarray], object]) -> None:
        offsets = iter(self.offsets)

        def drain(buffer: np.ndarray) -> None:
            for at in offsets:
                work(at, buffer[: (self.nbytes - at) // buffer.itemsize])

        with ThreadPoolExecutor(DIRECT_THREADS) as pool:
            list(pool.map(drain, self.buffers))

    def write(self, path: Path) -> None:
        def put(at: int, block: np.ndarray) -> None:
            block[0] = block[-1] = ~at
            os.pwrite(file.fileno(), block, at)

        with open(path, "wb", buffering=0, opener=_open_direct) as file:
            os.posix_fallocate(file.fileno(), 0, self.nbytes)
            self._blocks(put)
            os.fsync(file.fileno())

    def read(self, path: Path) -> dict[int, tuple[int, int]]:
        def get(at: int, block: np.ndarray) -> None:
            os.preadv(file.fileno(), [block], at)
            stamps[at] = block[0], block[-1]

        stamps: dict[int, tuple[int, int]] = {}
        with open(path, "rb", buffering=0, opener=_open_direct) as file:
            self._blocks(get)
        return stamps

    def check(self, stamps: dict[int, tuple[int, int]]) -> None:
        check(stamps, {at: (~at, ~at) for at in self.offsets})


def _open_direct(path: str, flags: int) -> int:
    return os.open(path, flags | os.O_DIRECT, 0o666)


def pinned_copy(workload: Workload, out_job: str | None, back_job: str | None) -> Contender:
    """One copy over the link each way, between buffers that already exist."""
    pinned = torch.zeros(workload.nbytes, dtype=torch.uint8, pin_memory=True)
    maker = workload.device if has_real_gpu() else "cpu"
    source = torch.empty(workload.nbytes, dtype=torch.uint8, device=maker).random_()
    source = source.to(workload.device)
    target = torch.empty_like(source)
    return Contender(
        "limit",
        Step(out_job, "one pinned copy", partial(pinned.copy_, source)),
        (Step(back_job, "one pinned copy", target.copy_),),
        partial(check, expected=source),
    )
