"""To a file and back. Every write goes to a path that does not exist yet."""

from __future__ import annotations

import ctypes
import mmap
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch

import fastmove

from ..equality import check
from ..machine import THREADS
from ..workloads import Workload, tensors_in
from . import limits, stock
from .base import Contender, Step


def touched(loaded: Any) -> Any:
    """Reads a byte of every page, so that a mapped file is charged for its page faults."""
    for tensor in tensors_in(loaded):
        if not tensor.is_cpu:
            continue
        if tensor.nbytes <= 16 * mmap.PAGESIZE:  # a torch call would cost more than the faults
            start = tensor.data_ptr()
            for address in range(start, start + tensor.nbytes, mmap.PAGESIZE):
                ctypes.string_at(address, 1)
        else:
            tensor.detach().reshape(-1)[:: mmap.PAGESIZE // tensor.element_size()].clone()
    return loaded


def contenders(workload: Workload, directory: Path) -> list[Contender]:
    obj, device, path = workload.obj, workload.device, directory / "checkpoint"
    safe = workload.is_weights_only

    def entry(
        role: Any, name: str, save: Callable, loads: dict[str, Callable], **rest: Any
    ) -> Contender:
        return Contender(
            role,
            Step("save", name, partial(save, obj, str(path))),
            tuple(
                Step("load", k, lambda _, load=load: load(str(path))) for k, load in loads.items()
            ),
            partial(check, expected=obj),
            discard=lambda _: path.unlink(missing_ok=True),
            **rest,
        )

    load = partial(fastmove.load, weights_only=safe)
    loads = {"fastmove": load, "fastmove, mmap": lambda name: touched(load(name, mmap=True))}
    trusting = partial(torch.load, weights_only=False)
    safetensors = stock.optional("safetensors.torch")
    safetensors_loads = {
        "safetensors": lambda name: safetensors.load_file(name, device, backend="pread"),
        "safetensors, mmap": lambda name: touched(safetensors.load_file(name, device)),
    }
    found = [
        entry("ours", "fastmove", fastmove.save, loads),
        Contender(
            "ours",
            Step("stall", "save_async", partial(fastmove.save_async, obj, path)),
            (Step(None, "load", lambda _: load(path)),),
            partial(check, expected=obj),
            settle=lambda future: future.result(),
            discard=lambda _: path.unlink(missing_ok=True),
        ),
        entry("peer", "torch", torch.save, {"torch": partial(torch.load, weights_only=safe)}),
        entry(
            "peer",
            "torch, CRC off, pinned" if workload.on_gpu else "torch, CRC off",
            partial(stock.tuned_save, crc=False, pinned=workload.on_gpu),
            {
                "torch, weights_only off": trusting,
                "torch, mmap": lambda name: touched(trusting(name, mmap=True)),
            },
        ),
        entry(
            "peer",
            "safetensors",
            lambda obj, name: safetensors.save_file(obj, name),
            safetensors_loads,
            not_run=stock.obstacle("safetensors.torch", workload),
        ),
        entry(
            "peer",
            "tensorizer",
            _tensorizer_save,
            {"tensorizer": partial(_tensorizer_load, device=device)},
            not_run=stock.obstacle("tensorizer", workload),
        ),
    ]
    if not workload.on_gpu:
        return found + [limits.raw_file(workload, path, n) for n in sorted({1, THREADS})]
    return [
        *found,
        Contender(
            "peer",
            Step(None, "safetensors", lambda: safetensors.save_file(obj, str(path))),
            (Step("load", "fastsafetensors", lambda _: _fastsafetensors(str(path), device)),),
            partial(check, expected=obj),
            discard=lambda _: path.unlink(missing_ok=True),
            not_run=stock.obstacle("fastsafetensors", workload),
        ),
        Contender(
            "peer",
            Step(None, "safetensors", lambda: safetensors.save_file(obj, str(path))),
            (Step("load", "safetensors, prefetch", lambda _: _prefetched(str(path), device)),),
            partial(check, expected=obj),
            discard=lambda _: path.unlink(missing_ok=True),
            not_run=stock.obstacle("safetensors.torch", workload) or _prefetch_obstacle(),
        ),
        limits.pinned_copy(workload, "save", "load"),
    ]


def _prefetch_obstacle() -> str | None:
    module = stock.optional("safetensors")
    has_it = hasattr(module.safe_open, "prefetch")
    return None if has_it else f"safetensors {module.__version__} has no prefetching"


def _prefetched(name: str, device: str) -> Any:
    opened = stock.optional("safetensors").safe_open(name, "pt", device, backend="pread")
    with opened as file, file.prefetch() as loader:
        return dict(loader)


def _tensorizer_save(obj: Any, name: str) -> None:
    serializer = stock.optional("tensorizer").TensorSerializer(name)
    try:
        serializer.write_state_dict(obj)
    finally:
        serializer.close()


def _tensorizer_load(name: str, device: str) -> Any:
    with stock.optional("tensorizer").TensorDeserializer(name, device=device) as file:
        return dict(file)


def _fastsafetensors(name: str, device: str) -> Any:
    with stock.optional("fastsafetensors").fastsafe_open(name, device=device, nogds=True) as file:
        return {key: file.get_tensor(key) for key in file.keys()}  # noqa: SIM118
