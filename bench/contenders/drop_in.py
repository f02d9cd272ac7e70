"""A fastmove.Module under plain pickle, against the same nn.Module. A job ends in its protocol."""

from __future__ import annotations

import pickle
from functools import partial
from pathlib import Path
from typing import Any

import torch

import fastmove

from ..equality import check
from ..workloads import Workload
from .base import Contender, Step


def dump_to(path: Path, obj: Any, protocol: int, library: Any = pickle) -> Path:
    with open(path, "wb") as file:
        library.dump(obj, file, protocol)
    return path


def load_from(path: Path, library: Any = pickle) -> Any:
    with open(path, "rb") as file:
        return library.load(file)


def _held(cls: type[torch.nn.Module], value: Any) -> Any:
    module = cls()
    module.value = value
    return module


def contenders(workload: Workload, directory: Path) -> list[Contender]:
    state, path = workload.obj, directory / "pickle"
    ours, stock = (_held(cls, state) for cls in (fastmove.Module, torch.nn.Module))

    def verify(loaded: Any) -> None:
        check(loaded.value, state)

    found = [
        Contender(
            role,
            Step(f"dumps-{protocol}", name, partial(pickle.dumps, obj, protocol)),
            (Step(f"loads-{protocol}", name, pickle.loads),),
            verify,
        )
        for protocol in (4, 5)
        for role, name, obj in (("ours", "Module", ours), ("peer", "pickle", stock))
    ]
    if workload.name != "gpt2":
        return found
    # With a file, for the targets on its peak memory.
    dump = Step("dump-5", "Module", partial(dump_to, path, ours, 5))
    loads = (Step("load-5", "Module", load_from),)
    return [*found, Contender("ours", dump, loads, verify, discard=lambda _: path.unlink(True))]
