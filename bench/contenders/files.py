"""To a file and back. Every write goes to a path that does not exist yet."""

from __future__ import annotations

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
from .loading import written_once


def contenders(workload: Workload, directory: Path) -> list[Contender]:
    obj, device, path = workload.obj, workload.device, directory / "checkpoint"
    safe = workload.is_state_dict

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
    safetensors = stock.optional("safetensors.torch")
    safetensors_loads = {
        "safetensors": lambda name: safetensors.load_file(name, device, backend="pread")
    }
    if workload.on_gpu:  # on the CPU, a mapped load would read nothing
        safetensors_loads["safetensors, mmap"] = lambda name: safetensors.load_file(name, device)
    found = [
        entry("ours", "fastmove", fastmove.save, {"fastmove": load}),
        entry("peer", "torch", torch.save, {"torch": partial(torch.load, weights_only=safe)}),
        entry(
            "peer",
            "safetensors",
            lambda obj, name: safetensors.save_file(obj, name),
            safetensors_loads,
            not_run=stock.obstacle("safetensors.torch", workload),
        ),
    ]
    if not workload.on_gpu:
        return found
    return [
        *found,
        Contender(
            "ours",
            Step("stall", "save_async", partial(fastmove.save_async, obj, path)),
            (Step(None, "load", lambda _: load(path)),),
            partial(check, expected=obj),
            settle=lambda future: future.result(),
            discard=lambda _: path.unlink(missing_ok=True),
        ),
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


def disk(workload: Workload, directory: Path) -> list[Contender]:
    """A save to a disk's page cache, where a GPU's other heats use tmpfs."""
    path = directory / "checkpoint"
    save = Step("save-disk", "fastmove", partial(fastmove.save, workload.obj, path))
    loads = (Step(None, "fastmove", lambda _: fastmove.load(path)),)
    same = partial(check, expected=workload.obj)
    return [Contender("ours", save, loads, same, discard=lambda _: path.unlink(missing_ok=True))]


def first(workload: Workload, directory: Path) -> list[Contender]:
    """`dumps` and `load`, which the runner also times as the first calls of new processes.

    Those find the file written, so nothing of fastmove's has run before their `load`.
    """
    obj, name, same = workload.obj, "fastmove", partial(check, expected=workload.obj)
    dumps = Step("first-dumps", name, partial(fastmove.pickle.dumps, obj))
    write = Step(None, name, written_once(directory / "first", partial(fastmove.save, obj)))
    return [
        Contender("ours", dumps, (Step(None, name, fastmove.pickle.loads),), same),
        Contender("ours", write, (Step("first-load", name, fastmove.load),), same),
    ]


def _prefetch_obstacle() -> str | None:
    module = stock.optional("safetensors")
    has_it = hasattr(module.safe_open, "prefetch")
    return None if has_it else f"safetensors {module.__version__} has no prefetching"


def _prefetched(name: str, device: str) -> Any:
    opened = stock.optional("safetensors").safe_open(name, "pt", device, backend="pread")
    with opened as file, file.prefetch() as loader:
        return dict(loader)


def _fastsafetensors(name: str, device: str) -> Any:
    with stock.optional("fastsafetensors").fastsafe_open(name, device=device, nogds=True) as file:
        return {key: file.get_tensor(key) for key in file.keys()}  # noqa: SIM118
