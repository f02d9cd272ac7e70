"""The host's share of the GPU path, each call beside its limit, for the simulator's free link.

Values that cross a free link are wrong. So a contender here times either a write or a read, and a
read gets what an untimed write made with the link working.
"""

from __future__ import annotations

import pickle
from collections.abc import Callable
from functools import cache, partial
from pathlib import Path
from typing import Any

import torch

import fastmove

from ..equality import check
from ..targets import PICKLER
from ..workloads import Workload
from .base import Contender, Step
from .drop_in import dump_to, load_from
from .loading import as_bfloat16, blank_like
from .snapshots import finished_snapshot


def _writer(
    job: str, name: str, write: Callable, read: Callable, expected: Any, **rest: Any
) -> Contender:
    steps = Step(job, name, write), (Step(None, name, read),)
    return Contender("ours", *steps, partial(check, expected=expected), **rest)


def _reader(job: str, name: str, write: Callable, read: Callable, expected: Any) -> Contender:
    steps = Step(None, name, cache(write)), (Step(job, name, read),)
    return Contender("ours", *steps, partial(check, expected=expected))


def _holding(cls: type[torch.nn.Module], workload: Workload) -> torch.nn.Module:
    module = cls()
    for index, tensor in enumerate(workload.tensors):
        module.register_parameter(f"t{index}", torch.nn.Parameter(tensor))
    return module


def module(workload: Workload, directory: Path) -> list[Contender]:
    """A Module under plain pickle. A job ends in its protocol."""
    sides: dict[str, tuple[Any, Any]] = {"Module": (pickle, _holding(fastmove.Module, workload))}
    if workload.name == "small":
        sides["fastmove.pickle"] = fastmove.pickle, _holding(torch.nn.Module, workload)
    else:
        sides[PICKLER] = pickle, [tensor.cpu().numpy().tobytes() for tensor in workload.tensors]
    path = directory / "pickle"

    def entry(job: str, name: str) -> Contender:
        (library, obj), (call, protocol) = sides[name], job.split("-")
        if call == "dump":
            dump = partial(dump_to, path, obj, int(protocol), library)
            load = partial(load_from, library=library)
            return _writer(job, name, dump, load, obj, discard=lambda _: path.unlink(True))
        kind = _writer if call == "dumps" else _reader
        return kind(job, name, partial(library.dumps, obj, int(protocol)), library.loads, obj)

    jobs = {
        "gpt2": "dumps-4 dumps-5 dump-5",
        "mixed": "dump-4 dump-5 loads-4 loads-5",
        "small": "dumps-4 dumps-5 dump-4 dump-5 loads-4 loads-5",
    }
    return [entry(job, name) for job in jobs[workload.name].split() for name in sides]


def _saved(state: Any, path: Path) -> Path:
    fastmove.save(state, path)
    return path


def load(workload: Workload, directory: Path) -> list[Contender]:
    state, target = workload.obj, blank_like(workload.obj)
    write = cache(partial(_saved, state, directory / "state.pt"))

    def load_into(path: Path) -> Any:
        fastmove.load_into(target, path)
        return target

    halved = {key: as_bfloat16(tensor, workload.device) for key, tensor in state.items()}
    return [
        _reader("load", "load", write, fastmove.load, state),
        _reader("load", "load_into", write, load_into, state),
        _reader(
            "load", "load(dtype=)", write, partial(fastmove.load, dtype=torch.bfloat16), halved
        ),
    ]


def safetensors(workload: Workload, directory: Path) -> list[Contender]:
    """fastmove's own calls on a safetensors file and on a zip."""
    state, read = workload.obj, partial(fastmove.load, map_location=workload.device)
    found = []
    for name, suffix in (("safetensors", "safetensors"), ("zip", "pt")):
        new, kept = (partial(_saved, state, directory / f"{s}.{suffix}") for s in ("new", "kept"))
        found += [
            _writer("format-save", name, new, read, state, discard=lambda p: p and p.unlink()),
            _reader("format-load", name, kept, read, state),
        ]
    return found


def snapshot(workload: Workload, directory: Path) -> list[Contender]:
    state, restore = workload.obj, fastmove.Snapshot.restore
    take, dumps = partial(finished_snapshot, state), partial(fastmove.pickle.dumps, state)
    return [
        _writer("snapshot", "snapshot", take, restore, state, discard=lambda s: s and s.close()),
        _writer("snapshot", "dumps", dumps, fastmove.pickle.loads, state),
    ]


def restore(workload: Workload, directory: Path) -> list[Contender]:
    state = workload.obj
    take, dumps = partial(finished_snapshot, state), partial(fastmove.pickle.dumps, state)
    return [
        _reader("restore", "restore", take, fastmove.Snapshot.restore, state),
        _reader("restore", "loads", dumps, fastmove.pickle.loads, state),
    ]
