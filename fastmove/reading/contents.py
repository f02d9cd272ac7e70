"""The options of a load, and what a reader makes of them before any data is read."""

from __future__ import annotations

import pickle
from collections.abc import Callable, Collection, Container, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch

from ..tensors.placement import Placement
from ..tensors.table import Allocation, Table
from ..transfer.engine import Pieces, Progress
from ..transfer.spans import Spans
from .deferred import Deferred
from .optimizer_state import optimizer_keys

Path = tuple[Any, ...]  # the keys and indices of `select`
OldDtypes = Mapping[int, torch.dtype]  # of the storages that are converted as they are read


@dataclass
class LoadOptions:
    placement: Placement
    weights_only: bool = False
    pickle_module: Any = pickle
    keywords: dict[str, Any] = field(default_factory=dict)  # for the unpickler
    buffers: Iterable[Any] | None = None  # out of band
    find_class: Callable[[str, str], Any] | None = None  # replaces the unpickler's own
    checksum: bool = True
    mmap: bool = False
    progress: Progress = None
    select: Path = ()
    dtype: torch.dtype | None = None
    later_dtype: torch.dtype | None = None  # that a second pass will convert to, after `rename`
    deferred: Deferred | None = None  # gets the storages that can be left in the file

    def follow(self, key: Any, keys: Collection[Any]) -> None:
        """Called as `select` takes one of a dict's keys, or a prefix of them. An optimizer's state
        keeps its dtype, but is recognised by the keys around it, which the selected part lacks. So
        if the key leads into such a state, this turns the conversion off."""
        if (self.dtype or self.later_dtype) and isinstance(key, str):
            spared = optimizer_keys(keys)
            cuts_state = key not in keys and ".state." in f".{key}."
            if key in spared or (cuts_state and any(k.startswith(f"{key}.") for k in spared)):
                self.dtype = self.later_dtype = None


class Contents(NamedTuple):
    """A saved object, or the selected part of one, before any of its data is read.

    A format that does not list its storages apart has an empty table, and `build` does it all.
    """

    build: Callable[[Allocation, OldDtypes], Any]  # makes the object around the filled storages
    unfollowed: Path  # the last keys of `select`, which only the built object can follow
    table: Table = Table()
    spans: Spans | None = None
    numbers: Sequence[int] = ()  # the span of each storage of the table
    takes_tensors: bool = True  # whether `build` takes the table's tensors, or only its storages
    fixed: Container[int] = ()  # the storages that `build` needs as stored, and at once
    read: Callable[[Pieces], None] | None = None  # for a format that has no `spans` to read from
    rows: Mapping[Any, int] | None = None  # in the table, if it is a flat dict of tensors
    is_all_new: bool = False  # `build` cannot link the object to tensors that exist already
