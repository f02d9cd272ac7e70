"""A load with `rename`: the object is built with placeholders, and those that survive are read."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Callable
from typing import Any

from ..pickling.walk import walk
from ..reading import steps
from ..reading.contents import LoadOptions
from ..reading.deferred import Deferred, view_of
from ..reading.dtypes import tensors_and_optimizer_state
from ..reading.renaming import Renaming
from ..transfer.spans import Spans, counting_from
from .holes import Hole, contents_for


def load_renamed(
    load: Callable[[LoadOptions], Any], options: LoadOptions, renaming: Renaming
) -> Any:
    """Calls a reader's `load` for placeholders, renames the result, and then reads what is left in
    it. The saved names, not the new ones, say what is an optimizer's state and keeps its dtype."""
    deferred, done = Deferred(), 0

    def count(now: int) -> None:
        nonlocal done
        done = now
        if options.progress:
            options.progress(now)

    first = dataclasses.replace(
        options, dtype=None, later_dtype=options.dtype, deferred=deferred, progress=count
    )
    with steps.noting_storages(options) if options.dtype else contextlib.nullcontext():
        saved = load(first)
        renamed = renaming.apply(saved)
        progress = counting_from(options.progress, done)
        # The first pass has cleared `later_dtype` if `select` led into an optimizer's state.
        rest = dataclasses.replace(options, select=(), dtype=first.later_dtype, progress=progress)
        kept = tensors_and_optimizer_state(saved)[1] if rest.dtype else ()
        files = _holes_in(renamed, deferred).items()
        steps.load_parts(saved, [contents_for(saved, *file, kept) for file in files], rest)
    return renamed


def _holes_in(root: Any, deferred: Deferred) -> dict[Spans, list[Hole]]:
    files: dict[Spans, list[Hole]] = {}
    for standin in walk(root, {}):
        if (storage := deferred.storage_of(standin)) is not None:
            spans, number, location = deferred[storage]
            view = view_of(standin) if deferred.behind(standin) else None
            files.setdefault(spans, []).append(Hole(standin, number, location, view))
    for holes in files.values():
        holes.sort(key=lambda hole: hole.number)  # so that each file is read forward
    return files
