"""`fastmove doctor`: trials on each device, whose values are made and compared on the host."""

from __future__ import annotations

import io
import pickle
import platform
import statistics
import time
from collections.abc import Callable, Iterator
from typing import Any

import torch

from .. import __version__, checkpoint
from .. import pickle as fast
from ..module import portable
from ..transfer import engine, settings
from .text import Report, size, table

_SIZES = [1 << 10] * 128 + [1 << 16] * 64 + [1 << 20] * 4  # in floats: biases, layers, embeddings
_LEAST_ROUNDS = 3
_SIMULATED = "Simulated CUDA device"
_ENGINES = {"compiled": "compiled", "pure": "pure Python, with one thread and torch's own copies"}
_TIMING_SECONDS = 2.0  # for all devices together


def report() -> Report:
    problem, version = engine.driver_info()
    devices = ["cpu"]
    for kind in ("cuda", "xpu"):
        module = getattr(torch, kind)
        count = module.device_count() if module.is_available() else 0
        devices += [f"{kind}:{index}" for index in range(count)]
    before = engine.CopyCounts.since()
    results = [_try_device(device, _TIMING_SECONDS / len(devices)) for device in devices]
    counts = engine.CopyCounts.since(before)
    path, reason = _copy_path(counts)
    return {
        "ok": all(result["ok"] for result in results),
        "fastmove": __version__,
        "python": platform.python_version(),
        "torch": str(torch.__version__),
        "engine": engine.NAME,
        "driver": None if problem else f"{version // 1000}.{version % 1000 // 10}",
        "threads": min(settings.current.threads, engine.MAX_THREADS),
        "copy_path": path,
        "copy_reason": reason,
        "copy_calls": counts._asdict(),
        "devices": results,
    }


def _copy_path(counts: engine.CopyCounts) -> tuple[str, str]:
    """The path that the trials really took, and why."""
    problem, _ = engine.driver_info()
    if not torch.cuda.is_available():
        if torch.xpu.is_available():
            return "torch", "the engine drives only CUDA devices"
        if not (torch.version.cuda or torch.version.hip):
            return "host", "this build of torch has no CUDA"
        return "host", "torch finds no CUDA device" + (f" ({problem})" if problem else "")
    if torch.version.hip:
        return "torch", "this is a ROCm build of torch"
    if settings.current.copy != "torch" and problem:
        return "torch", f"the CUDA driver cannot be used directly ({problem})"
    if settings.current.copy != "batch":
        return settings.current.copy, f"FASTMOVE_COPY is {settings.current.copy}"
    if not counts.refused:
        return "batch", f"the kernel was launched {counts.batches:,} times"
    tried = f"{counts.refused:,} of {counts.batches + counts.refused:,} launches"
    path = "batch" if counts.batches else "loop"
    return path, f"single copies stood in for {tried} of the kernel: {engine.latest_refusal()}"


def _try_device(device: str, seconds: float) -> Report:
    result: Report = {"ok": True, "device": device, "name": "", "simulated": False, "speed": None}
    try:
        if device == "cpu":
            result["name"] = platform.machine()
        else:
            result["name"] = getattr(torch, device.partition(":")[0]).get_device_name(device)
        result["simulated"] = result["name"] == _SIMULATED
        round_trip(device)
        if not result["simulated"]:
            result["speed"] = speed_of(device, seconds)
    except Exception as error:  # whatever fails on a device is the diagnosis
        result.update(ok=False, error=f"{type(error).__name__}: {error}")
    return result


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


def speed_of(device: str, seconds: float) -> Report:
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


def lines(report: Report) -> Iterator[str]:
    yield from table(
        [
            *([key, str(report[key])] for key in ("fastmove", "python", "torch")),
            ["engine", _ENGINES[report["engine"]]],
            ["threads", str(report["threads"])],
            ["driver", f"CUDA {report['driver']}" if report["driver"] else "none"],
            ["copy path", f"{report['copy_path']}, because {report['copy_reason']}"],
        ]
    )
    for device in report["devices"]:
        yield ""
        verdict = "round trip ok" if device["ok"] else f"FAILED: {device['error']}"
        yield f"{device['device']} ({device['name']}): {verdict}"
        if device["simulated"]:
            yield "  simulated, so its speed is not measured"
        if speed := device["speed"]:
            rows = [[f"  {speed['tensors']} tensors, {size(speed['bytes'])}", "pickle", "fastmove"]]
            rows[0].append("speed-up")
            for step in ("dumps", "loads"):
                stock, own = speed[step]["pickle_seconds"], speed[step]["fastmove_seconds"]
                times = (f"{seconds * 1000:.1f} ms" for seconds in (stock, own))
                rows.append([f"  {step}", *times, f"{stock / own:.1f}x"])
            yield from table(rows, right={1, 2, 3})
