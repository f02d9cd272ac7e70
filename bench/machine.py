"""What the suite runs on, and how much memory the process holds."""

from __future__ import annotations

import ctypes
import dataclasses
import functools
import importlib.metadata
import os
import platform
import re
from pathlib import Path
from typing import Any

import torch

import fastmove
from fastmove.transfer import settings

PACKAGES = ("torch", "numpy", "safetensors", "tensorizer", "fastsafetensors", "zlib-ng")
THREADS = min(len(os.sched_getaffinity(0)), 16)


@functools.cache
def has_real_gpu() -> bool:
    return not hasattr(ctypes.CDLL(None), "cudasim_counter") and torch.cuda.is_available()


def _field(path: str, pattern: str) -> str | None:
    text = Path(path).read_text() if Path(path).exists() else ""
    return found[1] if (found := re.search(pattern, text, re.MULTILINE)) else None


def resident_bytes(field: str = "VmRSS") -> int:
    return int(_field("/proc/self/status", rf"^{field}:\s*(\d+)") or 0) << 10


def reset_peak() -> int | None:
    """Restarts VmHWM and returns the resident bytes, or None if the kernel does not allow it."""
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)
    try:
        Path("/proc/self/clear_refs").write_text("5")
    except OSError:
        return None
    return resident_bytes()


def file_system(directory: Path) -> str:
    mounts = [line.split()[1:3] for line in Path("/proc/mounts").read_text().splitlines()]
    above = [mount for mount in mounts if directory.resolve().is_relative_to(mount[0])]
    return max(reversed(above), key=lambda mount: len(mount[0]))[1] if above else "unknown"


def hardware() -> dict[str, Any]:
    return {
        "cpu": _field("/proc/cpuinfo", r"^model name\s*: (.*)") or platform.machine(),
        "cores": len(os.sched_getaffinity(0)),
        "memory_bytes": os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGESIZE"),
        "huge_pages": _field("/sys/kernel/mm/transparent_hugepage/enabled", r"\[(\w+)\]"),
        "kernel": platform.release(),
        "gpu": torch.cuda.get_device_name() if has_real_gpu() else None,
    }


def versions() -> dict[str, str | None]:
    found = {"python": platform.python_version(), "fastmove": fastmove.__version__}
    for package in PACKAGES:
        try:
            found[package] = importlib.metadata.version(package)
        except importlib.metadata.PackageNotFoundError:
            found[package] = None
    return {**found, "cuda": torch.version.cuda}


def tuning() -> dict[str, Any]:
    return dataclasses.asdict(settings.current)
