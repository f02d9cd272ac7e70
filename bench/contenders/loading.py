"""Part of a file, a file in another dtype, and a file into a model that exists."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Callable, Iterator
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
from . import limits, stock
from .base import Contender, Step
from .files import touched

State = dict[str, torch.Tensor]

# The peers' mapped loads are trusting, as in the `load` row.
torch_load = partial(torch.load, map_location="cpu", weights_only=True)
torch_map = partial(torch.load, map_location="cpu", weights_only=False, mmap=True)


def written_once(path: Path, save: Callable[[str], object]) -> Callable[[], str]:
    """A write step for a file that is only read. It also brings the file back into the cache."""

    def write() -> str:
        if not path.exists():
            save(str(path))
        with open(path, "rb", buffering=0) as file, open(os.devnull, "wb") as nowhere:
            os.sendfile(nowhere.fileno(), file.fileno(), 0, path.stat().st_size)
        return str(path)

    return write


def _heat(
    job: str,
    workload: Workload,
    directory: Path,
    loads: dict[str, Callable[[str], Any]],
    verify: Callable[[Any], None],
    content: Callable[[], dict[str, Any]] | None = None,
    **rest: Any,
) -> list[Contender]:
    """fastmove and torch read the same file, which torch wrote. safetensors reads its own."""
    content = content or (lambda: workload.obj)
    safetensors, stem = stock.optional("safetensors.torch"), f"{workload.name}-{job}"
    zipped = written_once(directory / f"{stem}.pt", lambda name: torch.save(content(), name))
    flat = written_once(
        directory / f"{stem}.st", lambda n: safetensors.save_file(_flat(content()), n)
    )
    return [
        Contender(
            "ours" if name.startswith("fastmove") else "peer",
            Step(None, name, flat if "safetensors" in name else zipped),
            (Step(job, name, load),),
            verify,
            not_run="not installed" if "safetensors" in name and not safetensors else None,
            **rest,
        )
        for name, load in loads.items()
    ]


def _flat(tree: Any, prefix: str = "") -> State:
    if torch.is_tensor(tree):
        return {prefix[:-1]: tree}
    return {k: t for key, value in tree.items() for k, t in _flat(value, f"{prefix}{key}.").items()}


def _safe_open(name: str, device: str, backend: str) -> Any:
    return stock.optional("safetensors").safe_open(name, "pt", device, backend=backend)


def select(workload: Workload, directory: Path) -> list[Contender]:
    state, device = workload.obj, workload.device

    def checkpoint() -> dict[str, Any]:
        moments = {
            index: {name: torch.rand(tensor.shape) for name in ("exp_avg", "exp_avg_sq")}
            for index, tensor in enumerate(state.values())
        }
        return {"model": state, "optimizer": {"state": moments}}

    def by_torch(load: Callable, name: str) -> State:
        part = load(name)["model"]
        return {k: t.to(device) for k, t in part.items()} if workload.on_gpu else part

    def by_safetensors(backend: str, name: str) -> State:
        with _safe_open(name, device, backend) as file:
            keys = [key for key in file.offset_keys() if key.startswith("model.")]
            return {key.removeprefix("model."): file.get_tensor(key) for key in keys}

    loads = {
        "fastmove": partial(fastmove.load, select="model"),
        "torch": partial(by_torch, torch_load),
        "torch, mmap": lambda name: touched(by_torch(torch_map, name)),
        "safetensors": partial(by_safetensors, "pread"),
        "safetensors, mmap": lambda name: touched(by_safetensors("mmap", name)),
    }
    return _heat(
        "load-select", workload, directory, loads, partial(check, expected=state), checkpoint
    )


def dtype(workload: Workload, directory: Path) -> list[Contender]:
    device = workload.device
    maker = device if has_real_gpu() else "cpu"  # a simulated device runs no kernels

    def converted(tensor: torch.Tensor) -> torch.Tensor:
        return tensor.to(maker).bfloat16().to(device)

    def by_torch(load: Callable, name: str) -> State:
        state = load(name)
        return {key: converted(state.pop(key)) for key in list(state)}

    def by_safetensors(backend: str, name: str) -> State:
        with _safe_open(name, maker, backend) as file:
            return {key: converted(file.get_tensor(key)) for key in file.offset_keys()}

    loads = {
        "fastmove": partial(fastmove.load, dtype=torch.bfloat16),
        "torch": partial(by_torch, torch_load),
        "torch, mmap": partial(by_torch, torch_map),
        "safetensors": partial(by_safetensors, "pread"),
        "safetensors, mmap": partial(by_safetensors, "mmap"),
    }
    expected = cache(lambda: {key: converted(tensor) for key, tensor in workload.obj.items()})
    return _heat("load-dtype", workload, directory, loads, lambda result: check(result, expected()))


def into(workload: Workload, directory: Path) -> list[Contender]:
    model = models.shaped_like(workload.obj)
    tensors = model.state_dict()

    def one_by_one(name: str) -> None:
        with _safe_open(name, "cpu", "pread") as file:
            for key, tensor in model.state_dict().items():
                tensor.copy_(file.get_tensor(key))

    loads = {
        "fastmove": partial(fastmove.load_into, model),
        NOT_ATOMIC: partial(fastmove.load_into, model, atomic=False),
        "torch": lambda name: model.load_state_dict(torch.load(name)),
        "torch, mmap": lambda name: model.load_state_dict(torch_map(name)),
        "safetensors": one_by_one,
        "safetensors, mmap": lambda n: stock.optional("safetensors.torch").load_model(model, n),
    }
    found = _heat(
        "load-into",
        workload,
        directory,
        loads,
        lambda _: check(tensors, workload.obj),
        prepare=partial(_wipe, tensors),
    )
    if workload.on_gpu:
        return [*found, limits.pinned_copy(workload, None, "load-into")]
    return [*found, limits.raw_read_into(workload, directory / "raw", "load-into")]


def read_side(workload: Workload, directory: Path) -> list[Contender]:
    """Asking for less of a file, or for it in another way, against a plain load."""
    state, model = workload.obj, models.shaped_like(workload.obj)
    items, tensors = list(state.items()), model.state_dict()
    thirds = {f"part{i}": dict(items[i::3]) for i in range(3)}
    legacy = partial(torch.save, state, _use_new_zipfile_serialization=False)
    files = {
        "select-third": written_once(directory / "thirds", partial(fastmove.save, thirds)),
        "into-or-load": written_once(directory / "whole", partial(fastmove.save, state)),
        "load-legacy": written_once(directory / "legacy", legacy),
    }

    def filled(name: str) -> State:
        fastmove.load_into(model, name)
        return tensors

    return [
        Contender(
            "peer" if name == "torch" else "ours",
            Step(None, name, files[job]),
            (Step(job, name, load),),
            partial(check, expected=expected),
            prepare=partial(_wipe, tensors),
        )
        for job, name, load, expected in (
            ("select-third", "fastmove", partial(fastmove.load, select="part0"), thirds["part0"]),
            ("select-third", "the whole", fastmove.load, thirds),
            ("into-or-load", "fastmove", filled, state),
            ("into-or-load", "load", fastmove.load, state),
            ("load-legacy", "fastmove", fastmove.load, state),
            ("load-legacy", "torch", torch_load, state),
        )
    ]


def kept(workload: Workload, directory: Path) -> list[Contender]:
    """A new run restores the newest checkpoint of a folder that has one, or many."""
    state = {key: torch.empty_like(tensor) for key, tensor in workload.obj.items()}

    def fill(count: int, folder: str) -> None:
        with fastmove.Checkpoints(folder, keep=count) as checkpoints:
            for step in range(count):
                checkpoints.save({"model": workload.obj}, step).result()

    def restore(count: int, folder: str) -> State:
        with fastmove.Checkpoints(folder, keep=count) as checkpoints:
            check(checkpoints.restore({"model": state}), count - 1)
        return state

    @contextlib.contextmanager
    def filled() -> Iterator[None]:
        for count in (30, 1):
            fill(count, str(directory / str(count)))
        yield

    return [
        Contender(
            "ours",
            Step(None, f"{count} kept", partial(str, directory / str(count))),
            (Step("restore-kept", f"{count} kept", partial(restore, count)),),
            partial(check, expected=workload.obj),
            prepare=partial(_wipe, state),
            around=filled,
        )
        for count in (30, 1)
    ]


def _wipe(state: State) -> None:
    """Or a contender that loaded nothing would pass on the one before it."""
    for tensor in state.values():
        if tensor.is_cuda and not has_real_gpu():  # a simulated device runs no kernels
            tensor.copy_(torch.zeros(tensor.shape))
        else:
            tensor.zero_()
