"""Host memory beyond the object, for the largest workload, with a new process for each call."""

from __future__ import annotations

import zlib
from functools import partial
from pathlib import Path
from typing import Any

import fastmove

from . import children, machine, workloads
from .equality import WrongResultError

WORKLOAD = "5gb"
PAIRS = ("pickle.dump", "pickle.load"), ("save", "load")


def run(shrink: int, directory: Path) -> list[dict[str, Any]]:
    found, path = [], directory / "footprint"
    # Shrunk figures mean nothing, so they are not worth four imports of torch.
    isolated = partial(children.call, measure) if shrink == 1 else measure
    for pair in PAIRS:
        results = [isolated(call, shrink, path) for call in pair]
        path.unlink()
        if len({result.pop("digest") for result in results}) > 1:
            raise WrongResultError(f"{pair[1]}: result differs from the original")
        found += results
    return found


def measure(call: str, shrink: int, path: Path) -> dict[str, Any]:
    loading = call.endswith("load")
    state = None if loading else workloads.build(WORKLOAD, shrink).obj
    before = machine.reset_peak() or machine.resident_bytes()
    if call == "save":
        fastmove.save(state, path)
    elif call == "load":
        state = fastmove.load(path)
    elif call == "pickle.dump":
        with open(path, "wb") as file:
            fastmove.pickle.dump(state, file)
    else:
        with open(path, "rb") as file:
            state = fastmove.pickle.load(file)
    grown = machine.resident_bytes("VmHWM") - before
    nbytes = sum(tensor.nbytes for tensor in state.values())
    return {
        "call": call,
        "object_bytes": nbytes,
        "beyond_object_bytes": max(grown - (nbytes if loading else 0), 0),
        "digest": tuple((k, t.shape, zlib.crc32(t.numpy())) for k, t in state.items()),
    }
