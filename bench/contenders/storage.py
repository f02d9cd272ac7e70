"""Past the page cache: to the disk and back, and from an object store."""

from __future__ import annotations

import contextlib
import http.client
import importlib.util
import io
import multiprocessing
import os
import zlib
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

import fsspec
import torch

import fastmove
from tests.s3 import serving

from ..equality import check
from ..machine import direct_io_obstacle
from ..workloads import Series, Workload
from . import growth, limits
from .base import Contender, Step
from .loading import torch_load, written_once

URL = "s3://bucket/checkpoint.pt"
DELAY_S = 0.03
READERS = 4
S3_MODULES = ("moto", "flask", "flask_cors", "s3fs")

fastmove_load = partial(fastmove.load, weights_only=True)


def sync(path: Path, evict: bool = False) -> None:
    with open(path, "rb") as file:
        os.fsync(file.fileno())
        if evict:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def disk(workload: Workload, directory: Path) -> list[Contender]:
    """Each reads the file that it has just written, and deletes it before the next one writes."""
    obj, path, jobs = workload.obj, directory / "durable", ("save-fsync", "load-cold")
    obstacle, raw = direct_io_obstacle(directory), limits.DirectFile(workload.nbytes)

    def entry(role: Any, name: str, save: Callable, load: Callable, verify: Callable) -> Contender:
        return Contender(
            role,
            Step(jobs[0], name, partial(save, path)),
            (Step(jobs[1], name, lambda _: load(path)),),
            verify,
            discard=lambda _: path.unlink(missing_ok=True),
        )

    def torch_save(path: Path) -> None:
        torch.save(obj, path)
        sync(path)

    def evicting(contender: Contender) -> Contender:
        def settle(written: object) -> None:
            contender.settle(written)
            sync(path, evict=True)

        return replace(contender, settle=settle, not_run=obstacle)

    if isinstance(obj, Series):
        calls = lambda state: fastmove.save(state, path, fsync=True), lambda _: fastmove_load(path)
        found = [growth.transient(obj, "fastmove", jobs, *calls, path)]
    else:
        same = partial(check, expected=obj)
        found = [
            entry("ours", "fastmove", partial(fastmove.save, obj, fsync=True), fastmove_load, same),
            entry("peer", "torch", torch_save, torch_load, same),
        ]
    found.append(entry("limit", "raw O_DIRECT", raw.write, raw.read, raw.check))
    return list(map(evicting, found))


def overwrite(workload: Workload, directory: Path) -> list[Contender]:
    """A save over a file that is already on the disk. Plain torch.save is not safe there."""
    obj, path = workload.obj, directory / "old"

    def prepare() -> None:
        path.unlink(missing_ok=True)
        fastmove.save({"old": obj}, path, fsync=True)

    def torch_safely(obj: Any, path: Path) -> None:
        torch.save(obj, temporary := path.with_name("new"))
        sync(temporary)
        temporary.replace(path)

    return [
        Contender(
            "peer" if name.startswith("torch") else "ours",
            Step("save-over", name, partial(save, obj, path)),
            (Step(None, name, lambda _: fastmove_load(path)),),
            partial(check, expected=obj),
            prepare=prepare,
        )
        for name, save in (
            ("fastmove", fastmove.save),
            ("fastmove, fsync off", partial(fastmove.save, fsync=False)),
            ("torch", torch.save),
            ("torch, synced and renamed", torch_safely),
        )
    ]


_in_reader: dict[str, Any] = {}  # what a reader's process has loaded, until it is asked for it


def _load_and_keep(load: Callable, path: str) -> None:
    _in_reader.update(load(path))


def digest(state: dict[str, torch.Tensor]) -> dict[str, int]:
    return {key: zlib.crc32(tensor.numpy()) for key, tensor in state.items()}


def _digest_and_drop() -> dict[str, int]:
    found = digest(_in_reader)
    _in_reader.clear()
    return found


def readers(workload: Workload, directory: Path) -> list[Contender]:
    """One cold file, loaded several times: in turn by one process, or at once by several."""
    pools: list[ProcessPoolExecutor] = []
    written = written_once(directory / "shared", partial(torch.save, workload.obj))

    @contextlib.contextmanager
    def processes() -> Iterator[None]:
        context = multiprocessing.get_context("forkserver")
        with contextlib.ExitStack() as stack:
            pools[:] = (
                stack.enter_context(ProcessPoolExecutor(1, context)) for _ in range(READERS)
            )
            in_each(_digest_and_drop)  # starts them, and has them import torch
            yield

    def in_each(*call: Any) -> list:
        return [future.result() for future in [pool.submit(*call) for pool in pools]]

    def again(load: Callable, path: str) -> Any:
        for _ in range(READERS - 1):
            load(path)
        return load(path)

    def check_all(_: object) -> None:
        check(in_each(_digest_and_drop), [digest(workload.obj)] * READERS)

    def together(load: Callable, path: str) -> None:
        in_each(_load_and_keep, load, path)

    return [
        Contender(
            "peer" if name == "torch" else "ours",
            Step(None, name, written),
            (Step(job, name, partial(way, load)),),
            verify,
            settle=lambda path: sync(path, evict=True),
            around=around,
            not_run=direct_io_obstacle(directory),
        )
        for job, way, verify, around in (
            (
                "load-cold-again",
                again,
                partial(check, expected=workload.obj),
                contextlib.nullcontext,
            ),
            ("load-cold-together", together, check_all, processes),
        )
        for name, load in (("fastmove", fastmove_load), ("torch", torch_load))
    ]


def s3(workload: Workload, directory: Path) -> list[Contender]:
    """All read the same object, which torch wrote."""
    missing = ", ".join(name for name in S3_MODULES if not importlib.util.find_spec(name))
    held: dict[str, Any] = {}

    @contextlib.contextmanager
    def uploaded() -> Iterator[None]:
        torch.save(workload.obj, buffer := io.BytesIO())
        with serving(DELAY_S, cheap_ranges=True) as options:
            store = fsspec.filesystem("s3", **options)
            held.update(options=options, data=buffer.getvalue(), link=urlsplit(store.url(URL)))
            store.pipe_file(URL, held["data"])
            yield
        held.clear()

    def by_torch(options: dict[str, str]) -> Any:
        with fsspec.open(URL, **options) as file:
            return torch_load(file)

    def get(_: object) -> bytes:
        link = held["link"]
        with contextlib.closing(http.client.HTTPConnection(link.netloc)) as connection:
            connection.request("GET", f"{link.path}?{link.query}")
            return connection.getresponse().read()

    def entry(role: Any, name: str, load: Callable, verify: Callable) -> Contender:
        return Contender(
            role,
            Step(None, name, lambda: held["options"]),
            (Step("load-s3", name, load),),
            verify,
            around=uploaded,
            not_run=f"no load-s3 without {missing}" if missing else None,
        )

    same = partial(check, expected=workload.obj)
    return [
        entry("ours", "fastmove", lambda o: fastmove_load(URL, storage_options=o), same),
        entry("peer", "torch", by_torch, same),
        entry("limit", "one GET", get, lambda body: check(body, held["data"])),
    ]
