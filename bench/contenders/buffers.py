"""The same bytes as a tensor, as a NumPy array and as `bytes`, through each way of saving."""

from __future__ import annotations

from functools import partial
from pathlib import Path
from typing import Any

import fastmove

from ..equality import check
from ..targets import BUFFER_JOBS
from ..workloads import Workload
from .base import Contender, Step


def contenders(workload: Workload, directory: Path) -> list[Contender]:
    (tensor,), path = workload.tensors, directory / "buffer"

    def dump(obj: Any, path: Path) -> None:
        with open(path, "wb") as file:
            fastmove.pickle.dump(obj, file)

    values = tensor, tensor.numpy().copy(), tensor.numpy().tobytes()
    return [
        Contender(
            "ours",
            Step(job, kind, partial(save, {"data": value}, path)),
            (Step(None, kind, lambda _: fastmove.load(path, weights_only=False)),),
            partial(check, expected={"data": value}),
            settle=lambda future: future and future.result(),
            discard=lambda _: path.unlink(missing_ok=True),
        )
        for job, save in zip(BUFFER_JOBS, (fastmove.save_async, fastmove.save, dump))
        for kind, value in zip(("tensor", "NumPy array", "bytes"), values)
    ]
