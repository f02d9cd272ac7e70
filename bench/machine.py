"""What the suite runs on, and how much memory the process holds."""

from __future__ import annotations

import contextlib
import ctypes
import dataclasses
import datetime
import functools
import importlib.metadata
import mmap
import os
import platform
import re
import tempfile
from pathlib import Path
from typing import Any

import torch

import fastmove
from fastmove.transfer import engine, settings

PACKAGES = ("torch", "numpy", "safetensors", "fastsafetensors", "zlib-ng")


has_gpu = torch.cuda.is_available


@functools.cache
def has_real_gpu() -> bool:
    return not hasattr(ctypes.CDLL(None), "cudasim_counter") and torch.cuda.is_available()


def _field(path: str, pattern: str) -> str | None:
    text = Path(path).read_text() if Path(path).exists() else ""
    return found[1] if (found := re.search(pattern, text, re.MULTILINE)) else None


def resident_bytes(field: str = "VmRSS") -> int:
    return int(_field("/proc/self/status", rf"^{field}:\s*(\d+)") or 0) << 10


def read_bytes() -> int | None:
    """What system calls have read so far, cached or not. Mapped pages do not count."""
    return int(count) if (count := _field("/proc/self/io", r"^rchar: (\d+)")) else None


def _trim_heap() -> None:
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)


def _forget_huge_page_advice() -> None:
    """Advice outlives the allocation that it was given for, and would speed up the next caller."""
    if _huge_pages() != "madvise":
        return
    madvise = ctypes.CDLL(None).madvise
    madvise.argtypes = ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int
    maps = Path("/proc/self/maps").read_text()
    for start, end in re.findall(r"^(\w+)-(\w+) .*\[heap\]$", maps, re.MULTILINE):
        madvise(int(start, 16), int(end, 16) - int(start, 16), mmap.MADV_NOHUGEPAGE)


def _huge_pages() -> str | None:
    return _field("/sys/kernel/mm/transparent_hugepage/enabled", r"\[(\w+)\]")


def level_memory(nbytes: int) -> None:
    """Touches free memory, and leaves the heap's pages as they are.

    A virtual machine hands free pages back to its host within seconds. Whoever meets those first
    takes several times as long, for a reason that has nothing to do with its own code.
    """
    _forget_huge_page_advice()
    size = min(3 * nbytes, nbytes + (1 << 30))
    with mmap.mmap(-1, size, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS) as pages:
        with contextlib.suppress(OSError):
            pages.madvise(mmap.MADV_HUGEPAGE)
        pages[:: mmap.PAGESIZE] = bytes(-(-size // mmap.PAGESIZE))


def reset_peak() -> int | None:
    """Restarts VmHWM and returns the resident bytes, or None if the kernel does not allow it."""
    _trim_heap()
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
        "huge_pages": _huge_pages(),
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


def circumstances(directory: Path | None) -> dict[str, Any]:
    """What may differ between the parts of one report."""
    return {
        "date": datetime.date.today().isoformat(),
        "file_system": file_system(directory or Path(tempfile.gettempdir())),
        "tuning": {**dataclasses.asdict(settings.current), "engine": engine.NAME},
    }
