"""The settings, each varied by itself around its default."""

from __future__ import annotations

import dataclasses
import os
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import fastmove
from fastmove.transfer import settings

from ..equality import check
from ..workloads import Workload
from .base import Contender, Step


def with_setting(field: str, value: object, function: Callable[..., Any]) -> Callable[..., Any]:
    default = settings.current
    chosen = dataclasses.replace(default, **{field: value})

    def call(*arguments: Any) -> Any:
        settings.current = chosen
        try:
            return function(*arguments)
        finally:
            settings.current = default

    return call


def _contender(workload: Workload, field: str, value: object) -> Contender:
    name, dumps = f"FASTMOVE_{field.upper()}={value}", partial(fastmove.pickle.dumps, workload.obj)
    write = Step("tune-dumps", name, with_setting(field, value, dumps))
    read = Step("tune-loads", name, with_setting(field, value, fastmove.pickle.loads))
    return Contender("ours", write, (read,), partial(check, expected=workload.obj))


def contenders(workload: Workload, directory: Path) -> list[Contender]:
    cores = len(os.sched_getaffinity(0))
    choices = {
        "chunk_bytes": [megabytes << 20 for megabytes in (1, 2, 4, 8, 16)],
        "threads": [count for count in (1, 2, 4, 8, 16, 32) if count <= cores],
    }
    return [_contender(workload, field, value) for field in choices for value in choices[field]]


def copy_paths(workload: Workload, directory: Path) -> list[Contender]:
    """A heat of its own, so that a CUDA error on one path costs no other figure."""
    return [_contender(workload, "copy", path) for path in ("loop", "batch")]
