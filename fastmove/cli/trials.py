"""What the doctor runs on a device. Values are made and compared on the host."""

from __future__ import annotations

import io
import pickle
import statistics
import time
from collections.abc import Callable
from typing import Any

import torch

from .. import checkpoint
from .. import pickle as fast
from ..module import portable
from .text import Report

_SIZES = [1 << 10] * 128 + [1 << 16] * 64 + [1 << 20] * 4  # in floats: biases, layers, embeddings
_LEAST_ROUNDS = 3


def _through_checkpoint(obj: object) -> Any:
    file = io.BytesIO()
    checkpoint.save(obj, file)
    file.seek(0)
    return checkpoint.load(file)


def round_trip(device: str) -> None:
    """Raises unless values, devices and sharing survive each way of pickling."""
    generator = torch.Generator().manual_seed(0)
    values = [
        torch.rand(count, generator=generator) for count in (1, 1000, (2 << 20) + 1, *[99] * 16)
    ]
    values.append(values[1].to(torch.bfloat16))
    tensors = [value.to(device) for value in values]
    values.append(values[1][10:20])
    tensors.append(tensors[1][10:20])
    ways: dict[str, Callable[[Any], Any]] = {
        "fastmove.pickle": lambda obj: fast.loads(fast.dumps(obj)),
        "fastmove.portable": lambda obj: pickle.loads(pickle.dumps(portable(obj))),
        "fastmove.save": _through_checkpoint,
    }
    for name, way in ways.items():
        loaded = way(tensors)
        if [(t.device, t.dtype) for t in loaded] != [(t.device, t.dtype) for t in tensors]:
            raise RuntimeError(f"{name} changed a tensor's device or dtype")
        if not all(torch.equal(t.cpu(), value) for t, value in zip(loaded, values)):
            raise RuntimeError(f"{name} changed a tensor's values")
        if loaded[-1].untyped_storage().data_ptr() != loaded[1].data_ptr():
            raise RuntimeError(f"{name} separated a view from its base")


def speed(device: str, seconds: float) -> Report:
    """Median times. The two take turns, so that a busy machine slows both alike."""
    tensors = [torch.ones(count).to(device) for count in _SIZES]
    modules: list[tuple[str, Any]] = [("pickle", pickle), ("fastmove", fast)]
    times: dict[tuple[str, str], list[float]] = {}

    def timed(step: str, name: str, function: Callable[..., Any], *arguments: Any) -> Any:
        start = time.perf_counter()
        result = function(*arguments)
        if device != "cpu":
            getattr(torch, device.partition(":")[0]).synchronize(device)
        times.setdefault((step, name), []).append(time.perf_counter() - start)
        return result

    deadline, rounds = time.perf_counter() + seconds, 0
    while rounds <= _LEAST_ROUNDS or time.perf_counter() < deadline:
        for name, module in modules:
            data = timed("dumps", name, module.dumps, tensors, pickle.HIGHEST_PROTOCOL)
            timed("loads", name, module.loads, data)
            del data
        modules.reverse()
        rounds += 1
    result: Report = {"tensors": len(tensors), "bytes": sum(t.nbytes for t in tensors)}
    for (step, name), samples in times.items():  # the first round only warms up
        result.setdefault(step, {})[f"{name}_seconds"] = statistics.median(samples[1:])
    return result
