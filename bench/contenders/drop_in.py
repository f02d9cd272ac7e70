"""A fastmove.Module under plain pickle, against the same nn.Module and against its bytes alone."""

from __future__ import annotations

import pickle
from functools import partial
from pathlib import Path
from typing import Any

import torch

import fastmove

from ..equality import check
from ..plans import DROP_IN, DROP_IN_JOBS
from ..workloads import Workload
from .base import Contender, Step

DUMPS, DUMP, LOADS = DROP_IN_JOBS


class Stock:
    def __init__(self, value: Any) -> None:
        self.value = value


class Relocatable(Stock, fastmove.Relocatable):
    pass


def held(cls: type[torch.nn.Module], value: Any) -> Any:
    module = cls()
    module.value = value
    return module


def _contents(loaded: Any) -> Any:
    return dict(item.value for item in loaded) if type(loaded) is list else loaded.value


def contenders(workload: Workload, directory: Path) -> list[Contender]:
    if workload.name not in DROP_IN or workload.on_gpu:
        return []
    state, path = workload.obj, directory / "pickle"

    def dump(obj: Any) -> None:
        with open(path, "wb") as file:
            pickle.dump(obj, file)

    def entries(role: Any, name: str, obj: Any, expected: Any) -> list[Contender]:
        def verify(loaded: Any) -> None:
            check(_contents(loaded), expected)

        writes = Step(DUMPS, name, partial(pickle.dumps, obj)), Step(DUMP, name, partial(dump, obj))
        from_file = Step(None, name, lambda _: pickle.loads(path.read_bytes()))
        return [
            Contender(role, writes[0], (Step(LOADS, name, pickle.loads),), verify),
            Contender(role, writes[1], (from_file,), verify, discard=lambda _: path.unlink(True)),
        ]

    if workload.name == "roots":
        ours, stock = ([cls(item) for item in state.items()] for cls in (Relocatable, Stock))
        return [
            entries("ours", "Module", ours, state)[0],
            entries("peer", "pickle", stock, state)[0],
        ]
    raw = {name: tensor.numpy().tobytes() for name, tensor in state.items()}
    return [
        *entries("ours", "Module", held(fastmove.Module, state), state),
        *entries("peer", "pickle", held(torch.nn.Module, state), state),
        *entries("limit", "pickle of bytes", held(torch.nn.Module, raw), raw),
    ]
