"""Part of a file, a file in another dtype, and a file into a model that exists."""

from __future__ import annotations

import os
from collections.abc import Callable
from functools import cache, partial
from pathlib import Path
from typing import Any

import torch

import fastmove

from .. import models
from ..equality import check
from ..machine import has_real_gpu
from ..targets import NOT_ATOMIC
from ..workloads import Workload
from .base import Contender, Step

State = dict[str, torch.Tensor]


def written_once(path: Path, save: Callable[[str], object]) -> Callable[[], str]:
    """A write step for a file that is only read. It also brings the file back into the cache."""

    def write() -> str:
        if not path.exists():
            save(str(path))
        with open(path, "rb", buffering=0) as file, open(os.devnull, "wb") as nowhere:
            os.sendfile(nowhere.fileno(), file.fileno(), 0, path.stat().st_size)
        return str(path)

    return write


def wipe(state: State) -> None:
    """Or a contender that loaded nothing would pass on the one before it."""
    for tensor in state.values():
        if tensor.is_cuda and not has_real_gpu():  # a simulated device runs no kernels
            tensor.copy_(torch.zeros(tensor.shape))
        else:
            tensor.zero_()


def blank_like(state: State) -> State:
    wipe(blank := {key: torch.empty_like(tensor) for key, tensor in state.items()})
    return blank


def as_bfloat16(tensor: torch.Tensor, device: str) -> torch.Tensor:
    return tensor.cpu().bfloat16().to(device)  # a simulated device runs no kernels


def _reader(
    job: str, name: str, write: Callable, load: Callable, verify: Callable, **rest: Any
) -> Contender:
    role = "peer" if name == "torch" else "ours"
    return Contender(role, Step(None, name, write), (Step(job, name, load),), verify, **rest)


def select(workload: Workload, directory: Path) -> list[Contender]:
    """The weights, from a file of torch's that also has Adam's state."""
    state = workload.obj

    def save(name: str) -> None:
        moments = {
            index: {key: tensor.clone() for key in ("exp_avg", "exp_avg_sq")}
            for index, tensor in enumerate(state.values())
        }
        torch.save({"model": state, "optimizer": {"state": moments}}, name)

    write, load = written_once(directory / "run.pt", save), partial(fastmove.load, select="model")
    return [_reader("load-select", "fastmove", write, load, partial(check, expected=state))]


def dtype(workload: Workload, directory: Path) -> list[Contender]:
    write = written_once(directory / "whole.pt", partial(torch.save, workload.obj))
    load = partial(fastmove.load, dtype=torch.bfloat16)
    halved = {key: as_bfloat16(tensor, workload.device) for key, tensor in workload.obj.items()}
    return [_reader("load-dtype", "fastmove", write, load, partial(check, expected=halved))]


def into(workload: Workload, directory: Path) -> list[Contender]:
    """fastmove and torch read the same file, which torch wrote. A run reads its own."""
    model = models.shaped_like(workload.obj)
    tensors = model.state_dict()
    file = written_once(directory / "into.pt", partial(torch.save, workload.obj))

    @cache
    def run() -> fastmove.Checkpoints:
        source = models.shaped_like(workload.obj)
        source.load_state_dict(workload.obj)
        with fastmove.Checkpoints(directory / "run") as checkpoints:
            checkpoints.save({"model": source}, 0).result()
        return fastmove.Checkpoints(directory / "run")

    ways = [
        ("fastmove", file, partial(fastmove.load_into, model)),
        (NOT_ATOMIC, file, partial(fastmove.load_into, model, atomic=False)),
        ("torch", file, lambda name: model.load_state_dict(torch.load(name))),
    ]
    if workload.name == "2gb":
        ways[2] = "Checkpoints.restore", run, lambda saved: saved.restore({"model": model})

    def verify(_: object) -> None:
        check(tensors, workload.obj)

    return [_reader("load-into", *way, verify, prepare=partial(wipe, tensors)) for way in ways]
