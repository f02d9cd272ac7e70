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


class Stock:
    def __init__(self, value: Any) -> None:
        self.value = value


class Relocatable(Stock, fastmove.Relocatable):
    pass


def _held(cls: type[torch.nn.Module], value: Any) -> Any:
    module = cls()
    module.value = value
    return module


def contenders(workload: Workload, directory: Path) -> list[Contender]:
    state, path = workload.obj, directory / "pickle"

    def dump(obj: Any, protocol: int) -> None:
        with open(path, "wb") as file:
            pickle.dump(obj, file, protocol)

    def load(_: object) -> Any:
        with open(path, "rb") as file:
            return pickle.load(file)

    def verify(loaded: Any) -> None:
        check(dict(item.value for item in loaded) if type(loaded) is list else loaded.value, state)

    def entry(name: str, obj: Any, protocol: int, write: Any, read: Any) -> Contender:
        out, back = ("dump", "load") if write is dump else ("dumps", "loads")
        return Contender(
            "ours" if name == "Module" else "peer",
            Step(f"{out}-{protocol}", name, partial(write, obj, protocol)),
            (Step(f"{back}-{protocol}", name, read),),
            verify,
            discard=lambda _: path.unlink(missing_ok=True),
        )

    ways = [(p, *calls) for p in (4, 5) for calls in ((pickle.dumps, pickle.loads), (dump, load))]
    if workload.name == "roots":
        objects = [[cls(item) for item in state.items()] for cls in (Relocatable, Stock)]
        ways = ways[:1]
    else:
        objects = [_held(cls, state) for cls in (fastmove.Module, torch.nn.Module)]
    return [entry(*side, *way) for way in ways for side in zip(("Module", "pickle"), objects)]
