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


def contenders(workload: Workload, directory: Path) -> list[Contender]:
    obj, device = workload.obj, workload.device

    def pair(
        role: Any, name: str, dumps: Callable, loads: Callable, reader: str = "", **rest: Any
    ) -> Contender:
        steps = Step("dumps", name, dumps), (Step("loads", reader or name, loads),)
        return Contender(role, *steps, partial(check, expected=obj), **rest)

    def torch_dumps() -> io.BytesIO:
        stock.tuned_save(obj, file := io.BytesIO(), crc=False, pinned=workload.on_gpu)
        return file

    def torch_loads(file: io.BytesIO) -> Any:
        file.seek(0)
        return torch.load(file, weights_only=False)

    def safetensors_loads(data: bytes) -> Any:
        loaded = safetensors.load(data)
        return {k: v.to(device) for k, v in loaded.items()} if workload.on_gpu else loaded

    found = [pair("ours", "fastmove", partial(fastmove.pickle.dumps, obj), fastmove.pickle.loads)]
    found.append(pair("peer", "pickle 5", partial(pickle.dumps, obj, 5), pickle.loads))
    safetensors = stock.optional("safetensors.torch")
    found += [
        pair(
            "peer",
            "torch, CRC off, pinned" if workload.on_gpu else "torch, CRC off",
            torch_dumps,
            torch_loads,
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
        return found
    return [*found, limits.pinned_copy(workload, "dumps", "loads")]
