"""To bytes and back."""

from __future__ import annotations

import io
import pickle
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch

import fastmove

from ..equality import check
from ..workloads import Workload
from . import limits, stock
from .base import Contender, Step


class MovesToCpu:
    """The usual recipe for a portable module."""

    def __init__(self, module: torch.nn.Module) -> None:
        self.module = module

    def __getstate__(self) -> dict[str, Any]:
        return {"module": self.module.to("cpu")}


def contenders(workload: Workload, directory: Path) -> list[Contender]:
    obj, device = workload.obj, workload.device

    def pair(
        role: Any, name: str, dumps: Callable, loads: Callable, reader: str = "", **rest: Any
    ) -> Contender:
        steps = Step("dumps", name, dumps), (Step("loads", reader or name, loads),)
        return Contender(role, *steps, partial(check, expected=obj), **rest)

    def torch_dumps(save: Callable) -> io.BytesIO:
        save(obj, file := io.BytesIO())
        return file

    def torch_loads(file: io.BytesIO, weights_only: bool) -> Any:
        file.seek(0)
        return torch.load(file, weights_only=weights_only)

    def safetensors_loads(data: bytes) -> Any:
        loaded = safetensors.load(data)
        return {k: v.to(device) for k, v in loaded.items()} if workload.on_gpu else loaded

    def moving_dumps() -> bytes:
        try:
            return pickle.dumps(MovesToCpu(obj), 5)
        finally:
            obj.to(device)

    found = [pair("ours", "fastmove", partial(fastmove.pickle.dumps, obj), fastmove.pickle.loads)]
    found += [
        pair("peer", f"pickle {protocol}", partial(pickle.dumps, obj, protocol), pickle.loads)
        for protocol in (4, 5)
    ]
    if not workload.tensors:
        return found
    safetensors = stock.optional("safetensors.torch")
    tuned = partial(stock.tuned_save, crc=False, pinned=workload.on_gpu)
    found += [
        pair(
            "peer",
            "torch",
            partial(torch_dumps, torch.save),
            partial(torch_loads, weights_only=workload.is_weights_only),
        ),
        pair(
            "peer",
            "torch, CRC off, pinned" if workload.on_gpu else "torch, CRC off",
            partial(torch_dumps, tuned),
            partial(torch_loads, weights_only=False),
            "torch, weights_only off",
        ),
        pair(
            "peer",
            "safetensors",
            lambda: safetensors.save(obj),
            safetensors_loads,
            not_run=stock.obstacle("safetensors.torch", workload),
        ),
    ]
    if not workload.on_gpu:
        return [*found, limits.host_copy(workload)]
    if isinstance(obj, torch.nn.Module):
        name = "to CPU in __getstate__"
        found.append(pair("peer", name, moving_dumps, lambda d: pickle.loads(d).module.to(device)))
    return [*found, limits.pinned_copy(workload, "dumps", "loads")]
