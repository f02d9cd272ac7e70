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


def contenders(workload: Workload, directory: Path) -> list[Contender]:
    default, cores = settings.current, len(os.sched_getaffinity(0))
    choices: dict[str, Any] = {
        "chunk_bytes": [megabytes << 20 for megabytes in (1, 2, 4, 8, 16)],
        "threads": [count for count in (1, 2, 4, 8, 16, 32) if count <= cores],
        "copy": ["batch", "loop"],
    }

    def entry(field: str, value: object) -> Contender:
        name, chosen = (
            f"FASTMOVE_{field.upper()}={value}",
            dataclasses.replace(default, **{field: value}),
        )

        def tuned(function: Callable[[Any], Any], argument: Any) -> Any:
            settings.current = chosen
            try:
                return function(argument)
            finally:
                settings.current = default

        write = Step("tune-dumps", name, partial(tuned, fastmove.pickle.dumps, workload.obj))
        read = Step("tune-loads", name, partial(tuned, fastmove.pickle.loads))
        return Contender("ours", write, (read,), partial(check, expected=workload.obj))

    return [entry(field, value) for field, values in choices.items() for value in values]
