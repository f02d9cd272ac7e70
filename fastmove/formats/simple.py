"""Running a graph that the scan has found simple, on the fast standard unpickler."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import torch

from .. import _torch
from ..tensors.placement import Placement
from .base import LoadOptions
from .unpickler import unpickler_for


def _allowed(module: str, name: str) -> Any:
    module = "builtins" if module == "__builtin__" else module  # as protocol 2 spells it
    return _torch.allowed_globals().get(f"{module}.{name}")


def allows(names: Iterable[str]) -> bool:
    """Whether torch itself allows all of a scan's globals."""
    found = (_allowed(*name.split("\n")) for name in names)
    return bool(_torch.allowed_globals) and all(each is not None for each in found)


def load(graph: bytes, tensors: Iterable[torch.Tensor], placement: Placement) -> Any:
    """Each call that would rebuild a tensor gets the next of those that were built in bulk."""
    take = iter(tensors).__next__

    def device(*parts: object) -> torch.device:
        return placement.follow(":".join(map(str, parts)), always=False)

    own: dict[str, Any] = {
        "_rebuild_parameter": lambda data, grad, _: torch.nn.Parameter(data, grad),
        "_rebuild_tensor_v2": lambda *_: take(),
        "_rebuild_tensor_v3": lambda *_: take(),
        "device": device,
    }

    def find_class(module: str, name: str) -> Any:
        return own.get(name) or _allowed(module, name)

    options = LoadOptions(placement, find_class=find_class)
    return unpickler_for(graph, options, persistent_load=len).load()
