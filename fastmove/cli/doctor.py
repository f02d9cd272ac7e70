"""`fastmove doctor`."""

from __future__ import annotations

import platform
from collections.abc import Iterator

import torch

from .. import __version__
from ..transfer import engine, settings
from . import trials
from .text import Report, size, table

_SIMULATED = "Simulated CUDA device"
_ENGINES = {"compiled": "compiled", "pure": "pure Python, with one thread and torch's own copies"}
_TIMING_SECONDS = 2.0  # for all devices together


def report() -> Report:
    problem, version, _ = engine.driver_info()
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
    problem, _, has_batch = engine.driver_info()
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
    if not has_batch:
        return "loop", "the driver does not offer cuMemcpyBatchAsync, which came with CUDA 12.8"
    tried = f"of {counts.batches + counts.refused:,} calls of cuMemcpyBatchAsync"
    if not counts.batches:
        return "loop", f"the driver or the device took none {tried}"
    return "batch", f"the driver took {counts.batches:,} {tried}"


def _try_device(device: str, seconds: float) -> Report:
    result: Report = {"ok": True, "device": device, "name": "", "simulated": False, "speed": None}
    try:
        if device == "cpu":
            result["name"] = platform.machine()
        else:
            result["name"] = getattr(torch, device.partition(":")[0]).get_device_name(device)
        result["simulated"] = result["name"] == _SIMULATED
        trials.round_trip(device)
        if not result["simulated"]:
            result["speed"] = trials.speed(device, seconds)
    except Exception as error:  # whatever fails on a device is the diagnosis
        result.update(ok=False, error=f"{type(error).__name__}: {error}")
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
