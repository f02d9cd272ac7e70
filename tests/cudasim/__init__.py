"""Simulated CUDA devices: building the library, running on it and reading its counters."""

import contextlib
import ctypes
import functools
import hashlib
import importlib.metadata
import os
import subprocess
from pathlib import Path

HERE = Path(__file__).parent
KERNEL = HERE.parents[1] / "csrc/cuda/copy_rows.cu"
COUNTERS = (
    *("copy_calls", "launches", "host_waits", "device_syncs", "d2h_bytes", "h2d_bytes"),
    *("pageable_bytes", "pinned_allocs", "pinned_bytes", "live_streams", "live_events"),
    *("spun_behind", "module_loads"),
)


def include_flags():
    """Where pip put the CUDA headers."""
    flags = []
    for package, header in (("nvidia-cuda-runtime", "cuda.h"), ("nvidia-cuda-crt", "crt")):
        files = importlib.metadata.files(package)
        path = next(Path(file.locate()) for file in files if header in file.parts)
        flags += ["-isystem", str(next(p for p in path.parents if p.name == "include"))]
    return flags


@functools.cache
def library():
    sources = sorted(HERE.glob("*.cpp"))
    included = *sorted(HERE.glob("*.h")), KERNEL, KERNEL.with_name("row.h")
    digest = hashlib.sha256(b"".join(p.read_bytes() for p in [*sources, *included]))
    built = HERE.parents[1] / "build" / f"cudasim-{digest.hexdigest()[:12]}" / "libcuda.so.1"
    if not built.exists():
        built.parent.mkdir(parents=True, exist_ok=True)
        partial = built.with_name(f"{os.getpid()}.so")
        flags = "-std=c++17 -O2 -Wall -Wextra -Werror -shared -fPIC -pthread -fno-strict-aliasing"
        flags += " -fsanitize=alignment -fsanitize-undefined-trap-on-error"  # as a device faults
        link = "-Wl,-soname,libcuda.so.1,-Bsymbolic,-z,defs"
        command = ["g++", *flags.split(), link, *include_flags(), *sources, "-o", partial]
        subprocess.run(command, check=True)
        partial.replace(built)
    return built


def environment(**settings):
    """This process's environment, on simulated devices."""
    preload = ":".join(filter(None, (os.environ.get("LD_PRELOAD"), str(library()))))
    inherited = {k: v for k, v in os.environ.items() if k != "CUDA_VISIBLE_DEVICES"}
    return {**inherited, "LD_PRELOAD": preload, **settings}


def is_active():
    return hasattr(ctypes.CDLL(None), "cudasim_counter")


def counter(name):
    function = ctypes.CDLL(None).cudasim_counter
    function.restype = ctypes.c_int64
    return function(name.encode())


@contextlib.contextmanager
def counting():
    """Yields a dict that, after the block, holds how much each counter grew."""
    before = {name: counter(name) for name in COUNTERS}
    grown = {}
    yield grown
    grown.update({name: counter(name) - before[name] for name in COUNTERS})


@contextlib.contextmanager
def failing(prefix, error, skip=0, times=-1):
    fail = ctypes.CDLL(None).cudasim_fail
    fail(prefix.encode(), error, skip, times)
    try:
        yield
    finally:
        fail(b"", 0, 0, 0)


@contextlib.contextmanager
def free_link():
    """Skips the copies between a device and pinned memory, which on a GPU take none of the host's
    time. A stopwatch then shows the host's share. Values are wrong, so check them outside it."""
    set_free = ctypes.CDLL(None).cudasim_free_link
    set_free(1)
    try:
        yield
    finally:
        set_free(0)
