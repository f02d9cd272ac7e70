"""Past the page cache: to the disk and back, and from an object store."""

from __future__ import annotations

import contextlib
import http.client
import importlib.util
import io
import os
from collections.abc import Callable, Iterator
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
from ..plans import COLD, FROM_S3, FSYNC, ON_DISK, ON_S3
from ..workloads import Workload
from . import limits
from .base import Contender, Step
from .loading import torch_load

URL = "s3://bucket/checkpoint.pt"
DELAY_S = 0.03
S3_MODULES = ("moto", "flask", "flask_cors", "s3fs")

fastmove_load = partial(fastmove.load, weights_only=True)


def sync(path: Path, evict: bool = False) -> None:
    with open(path, "rb") as file:
        os.fsync(file.fileno())
        if evict:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def disk(workload: Workload, directory: Path) -> list[Contender]:
    """Each reads the file that it has just written, and deletes it before the next one writes."""
    if workload.name not in ON_DISK or workload.on_gpu:
        return []
    obj, path, obstacle = workload.obj, directory / "durable", direct_io_obstacle(directory)
    same, raw = partial(check, expected=obj), limits.DirectFile(workload.nbytes)

    def torch_save(path: Path) -> None:
        torch.save(obj, path)
        sync(path)

    return [
        Contender(
            role,
            Step(FSYNC, name, partial(save, path)),
            (Step(COLD, name, lambda _, load=load: load(path)),),
            verify,
            settle=lambda _: sync(path, evict=True),
            discard=lambda _: path.unlink(missing_ok=True),
            not_run=obstacle and f"no {COLD} or {FSYNC}: {obstacle}",
        )
        for role, name, save, load, verify in (
            ("ours", "fastmove", partial(fastmove.save, obj, fsync=True), fastmove_load, same),
            ("peer", "torch", torch_save, torch_load, same),
            ("limit", "raw O_DIRECT", raw.write, raw.read, raw.check),
        )
    ]


def s3(workload: Workload, directory: Path) -> list[Contender]:
    """All read the same object, which torch wrote."""
    if workload.name not in ON_S3 or workload.on_gpu:
        return []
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
            (Step(FROM_S3, name, load),),
            verify,
            around=uploaded,
            not_run=f"no {FROM_S3} without {missing}" if missing else None,
        )

    same = partial(check, expected=workload.obj)
    return [
        entry("ours", "fastmove", lambda o: fastmove_load(URL, storage_options=o), same),
        entry("peer", "torch", by_torch, same),
        entry("limit", "one GET", get, lambda body: check(body, held["data"])),
    ]
