"""Loading a folder of torch.distributed.checkpoint, and comparing two files."""

from __future__ import annotations

import contextlib
import io
import warnings
from functools import cache, partial
from pathlib import Path
from typing import Any

import torch

import fastmove
from fastmove.cli import main

from ..equality import check
from ..workloads import Workload
from .base import Contender, Step
from .loading import blank_like, wipe, written_once


def folder(workload: Workload, directory: Path) -> list[Contender]:
    """`load` gives new tensors, so its rival allocates its own. `load_into` fills old ones."""
    import torch.distributed.checkpoint as dcp

    target = blank_like(workload.obj)

    @cache
    def write() -> Path:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # that there is no process group
            dcp.save(workload.obj, checkpoint_id=directory / "dcp", no_dist=True)
        return directory / "dcp"

    def by_dcp(path: Path, into: Any = None) -> dict[str, torch.Tensor]:
        into = into or {key: torch.empty_like(tensor) for key, tensor in target.items()}
        dcp.load(into, checkpoint_id=path, no_dist=True)
        return into

    def load_into(path: Path) -> dict[str, torch.Tensor]:
        fastmove.load_into(target, path)
        return target

    def entry(role: Any, job: str, name: str, load: Any, **rest: Any) -> Contender:
        steps = Step(None, name, write), (Step(job, name, load),)
        return Contender(role, *steps, partial(check, expected=workload.obj), **rest)

    blank = partial(wipe, target)
    return [
        entry("ours", "load-dcp", "fastmove", fastmove.load),
        entry("peer", "load-dcp", "dcp.load", by_dcp),
        entry("ours", "load-into-dcp", "fastmove", load_into, prepare=blank),
        entry("peer", "load-into-dcp", "dcp.load", partial(by_dcp, into=target), prepare=blank),
    ]


def diff(workload: Workload, directory: Path) -> list[Contender]:
    """The commands, in this process, on two equal files. Each must exit with 0."""
    save = partial(fastmove.save, workload.obj)
    writes = [written_once(directory / name, save) for name in ("a.pt", "b.pt")]

    def command(*arguments: str) -> int:
        with contextlib.redirect_stdout(io.StringIO()), contextlib.redirect_stderr(io.StringIO()):
            return main(list(arguments))

    ways = {
        "fastmove": lambda paths: command("diff", *paths),
        "verify of both": lambda paths: max(command("verify", path) for path in paths),
    }
    return [
        Contender(
            "ours",
            Step(None, name, lambda: [write() for write in writes]),
            (Step("diff", name, way),),
            partial(check, expected=0),
        )
        for name, way in ways.items()
    ]
