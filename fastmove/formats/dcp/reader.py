"""Reading the object that a distributed checkpoint holds, with its tensors whole.

`Checkpoints` adds keys of its own to such a folder, which runs/sharded.py describes.
"""

from __future__ import annotations

import dataclasses
import functools
import itertools
import json
import operator
import pickle
from collections.abc import Callable
from typing import Any

import torch

from ...errors import CorruptDataError, damaged
from ...reading.contents import Contents, LoadOptions
from ...reading.deferred import view_of
from ...reading.dtypes import tensors_and_optimizer_state
from ...reading.optimizer_state import RUN_KEY
from ...reading.selection import indexed
from ...tensors.placement import Placement
from ...tensors.views import View
from ...transfer.checksum import crc32
from ...transfer.media import Source
from ...unpickling.holes import Hole, contents_for
from ..reader import Reader
from ..sharded import shard_beside
from ..torchzip.reader import ZipReader
from .items import Items, zip_in
from .metadata import Item, SavedTensor, items_of, parse
from .spans import GatheredSpans

METADATA = ".metadata"
MARK = "fastmove.pt"  # holds a run's header
OUTLINE, COPIES = f"{RUN_KEY}.outline.", f"{RUN_KEY}.copies."  # each followed by a rank
STAMP = f"{RUN_KEY}.stamp."  # followed by a random text, which is also its value

_MOST_GAPS = 1 << 16  # in lists. DCP leaves out an empty dict, so some are to be expected.

# For each hole, which is an empty tensor in the place of a saved one: itself, a key and a location.
_Holes = dict[int, tuple[torch.Tensor, str, str]]


class DcpReader(Reader):
    format = "distributed checkpoint"

    def __init__(self, source: Source) -> None:
        """The source is the folder's `.metadata`."""
        super().__init__(source)
        data = bytes(source.read(source.measure()))
        self.entries, self._paths, self.unused = parse(data, self.name)
        stamps = {k: entry for k, entry in self.entries.items() if k.startswith(STAMP)}
        self.items = Items(source, {k.removeprefix(STAMP): items_of(e) for k, e in stamps.items()})
        self.spans = GatheredSpans(source, self.items)
        # Only `Checkpoints` writes outlines, so this is zero for any other folder.
        self.ranks = sum(key.startswith(OUTLINE) for key in self.entries)
        if self.ranks:
            self._check_mark(crc32(data))

    def _check_mark(self, crc: int) -> None:
        try:
            mark = ZipReader(shard_beside(self.source, MARK))
            header = mark.load(LoadOptions(Placement("cpu"), True, select=(RUN_KEY, "header")))
            is_finished, expected = header["is_finished"], header["metadata_crc"]
        except (FileNotFoundError, LookupError, TypeError):
            raise damaged(self.name, f"the {MARK} beside it is missing, or has no header") from None
        if not is_finished:
            raise CorruptDataError(f"{mark.name} says that this checkpoint was never finished.")
        if crc != expected:
            raise damaged(self.name, "it does not match its checksum")

    def measure(self) -> int:
        return sum(item.length for entry in self.entries.values() for item in items_of(entry))

    def tensor(self, key: Any) -> SavedTensor:
        if not isinstance(saved := self.entries.get(key), SavedTensor):
            raise damaged(self.name, f"it lacks the tensor {key}")
        return saved

    def _bytes(self, key: str) -> bytes:
        number = self.spans.add(key, self.tensor(key))
        return b"".join(bytes(part.data) for part in self.spans.parts([number], checksum=True))

    def outline(self, rank: int) -> bytes:
        """In a run's step, the zip of that rank's `state`, `holes` by their paths, and `views`."""
        return self._bytes(f"{OUTLINE}{rank}")

    def copies(self, rank: int) -> dict[str, str]:
        """A run writes equal tensors once. This maps a rank's keys to those that were written."""
        key = f"{COPIES}{rank}"
        return json.loads(self._bytes(key)) if key in self.entries else {}

    def nested(self, leaf_for: Callable[[str, SavedTensor | Item], Any]) -> dict[str, Any]:
        """The entries in the dicts and lists in which DCP found them."""
        root: dict[str, Any] = {}
        containers: dict[tuple[Any, ...], Any] = {(): root}
        gaps = 0

        def put(path: tuple[Any, ...], value: Any) -> None:
            nonlocal gaps
            container: Any = containers[path[:-1]]
            step = path[-1]
            if (
                isinstance(step, str) != isinstance(container, dict)
                or container is None
                or path in containers
            ):
                raise damaged(self.name, f"the place of {key} is another value's too")
            if type(step) is int:
                if step < 0 or (gaps := gaps + max(step - len(container), 0)) > _MOST_GAPS:
                    raise damaged(self.name, f"{key} has an impossible index")
                container.extend([None] * (step + 1 - len(container)))
            container[step], containers[path] = value, value if len(path) < len(whole) else None

        for key, entry in self.entries.items():
            whole = self._paths[key]
            for depth in range(1, len(whole)):
                if whole[:depth] not in containers:
                    put(whole[:depth], {} if type(whole[depth]) is str else [])
            put(whole, leaf_for(key, entry))
        return root

    def contents(self, options: LoadOptions) -> Contents:
        inner = dataclasses.replace(
            options, select=(), dtype=None, deferred=None, progress=None, mmap=False
        )
        root, holes = (self._run_state if self.ranks else self._plain_state)(options.select, inner)
        part, depth = root, 0
        while depth < len(options.select) and id(part) not in holes:  # which has no elements yet
            part, depth = indexed(part, options, range(depth, depth + 1), self.name), depth + 1
        tensors, optimizer_state = tensors_and_optimizer_state(part)
        own, numbers = list[Hole](), dict[str, int]()
        for standin, key, location in (holes[id(t)] for t in tensors if id(t) in holes):
            saved = self.tensor(key)
            if key not in numbers:
                numbers[key] = self.spans.add(key, saved)
            view = View.contiguous(saved.dtype, saved.shape)._replace(flags=view_of(standin).flags)
            own.append(Hole(standin, numbers[key], location, view))
        self.spans.locate(list(numbers.values()))  # so that no more is allocated than shards hold
        row_of = {id(hole.standin): row for row, hole in enumerate(own)}
        is_flat = isinstance(part, dict) and all(id(value) in row_of for value in part.values())
        rows = {key: row_of[id(hole)] for key, hole in part.items()} if is_flat else None
        kept = optimizer_state if options.dtype else ()
        contents = contents_for(part, self.spans, own, kept)
        return contents._replace(unfollowed=options.select[depth:], rows=rows)

    def _plain_state(self, select: tuple[Any, ...], options: LoadOptions) -> tuple[Any, _Holes]:
        """What stock DCP has saved, with a hole for each tensor. Values that `select` cannot lead
        to are left unread."""
        holes: _Holes = {}
        wanted = "".join(f"{key}." for key in itertools.takewhile(_is_text, select))

        def leaf_for(key: str, entry: SavedTensor | Item) -> Any:
            if isinstance(entry, Item):
                is_wanted = f"{key}.".startswith(wanted) or wanted.startswith(f"{key}.")
                return self.items.reader(entry).load(options) if is_wanted else None
            hole = torch.empty(0, device="meta")
            holes[id(hole)] = hole, key, "cpu"
            return hole

        return self.nested(leaf_for), holes

    def _run_state(self, select: tuple[Any, ...], options: LoadOptions) -> tuple[Any, _Holes]:
        """The state that rank 0 of a run has saved, with a hole for each tensor."""

        def load(*path: Any) -> Any:
            return zip_in(self.outline(0), self.name).load(
                dataclasses.replace(options, select=path)
            )

        refusal = None
        try:
            outline = load()
        except pickle.UnpicklingError as error:  # only the selected part has to be allowed
            if not select:
                raise
            refusal = error
            outline = {"state": {select[0]: load("state", select[0])}, "holes": load("holes")}
        holes: _Holes = {}
        try:
            for path, (key, location) in outline["holes"].items():
                if path[0] in outline["state"]:
                    hole = functools.reduce(operator.getitem, path, outline["state"])
                    holes[id(hole)] = hole, key, location
        except (LookupError, TypeError, ValueError, AttributeError):
            raise damaged(self.name, "its outline is malformed") from None
        # The holes are listed by their paths in the whole, which a part may have under other keys.
        tensors = tensors_and_optimizer_state(outline["state"])[0] if refusal else ()
        if refusal and any(t.shape == (0,) and id(t) not in holes for t in tensors):
            raise refusal
        return outline["state"], holes


def _is_text(key: object) -> bool:
    return type(key) is str
