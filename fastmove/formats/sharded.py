"""Hugging Face's sharded checkpoints: a JSON index that gives the file of each tensor."""

from __future__ import annotations

import dataclasses
import json
import os
import pathlib
from collections.abc import Callable
from typing import Any

from ..errors import CorruptDataError, damaged
from ..transfer.media import Source
from ..unpickling import steps
from ..unpickling.contents import Contents, LoadOptions
from ..unpickling.selection import no_key
from .reader import Reader

_MAX_INDEX_BYTES = 100_000_000


def weight_map(source: Source) -> dict[str, str] | None:
    """None if the source is other JSON."""
    data = bytes(source.read(_MAX_INDEX_BYTES))
    if b'"weight_map"' not in data:
        return None
    try:
        if (files := json.loads(data).get("weight_map")) is None:
            return None
        if all(type(name) is str for name in files.values()):
            return files
    except (ValueError, AttributeError, RecursionError):
        pass
    raise damaged(source.name, "it is not a whole index of shards")


def shard_beside(index: Source, file: str) -> Source:
    """Opens a file that an index names, which has to lie in its folder."""
    if index.beside is None:
        raise CorruptDataError(f"{index.name} is an index of shards. Load it by its path.")
    path = pathlib.PureWindowsPath(file)  # which knows the separators and roots of any system
    if path.anchor or os.pardir in path.parts or not (path.parts and file.isprintable()):
        raise damaged(index.name, f"it names {file!r}, which is not a file in its folder")
    return index.beside(file)


class ShardedReader(Reader):
    format = "shard index"
    can_map = True

    def __init__(
        self, source: Source, files: dict[str, str], reader_for: Callable[[Source], Reader]
    ) -> None:
        super().__init__(source)
        self._files, self._reader_for = files, reader_for
        self._shards: dict[str, Reader] = {}

    def _shard(self, file: str) -> Reader:
        if file in self._shards:
            return self._shards[file]
        try:
            return self._shards.setdefault(file, self._reader_for(shard_beside(self.source, file)))
        except FileNotFoundError as error:
            text = f"{self.name} needs a shard that is missing, {file}. Download or copy it"
            raise FileNotFoundError(error.errno, text, error.filename) from None

    def shards(self) -> dict[str, Reader]:
        return {file: self._shard(file) for file in sorted(set(self._files.values()))}

    def measure(self) -> int:
        return sum(reader.measure() for reader in self.shards().values())

    def contents(self, options: LoadOptions) -> Contents:
        # Each shard is a load of its own, which leaves this one nothing to convert.
        own, options.dtype = dataclasses.replace(options), None
        if not options.select:
            return Contents(lambda *_: self.joined(self._load_all(own)), ())
        if options.select[0] not in self._files:
            raise no_key(self.name, options.select, 0, self._files)
        reader = self._shard(self._files[options.select[0]])
        own.mmap = own.mmap and reader.can_map
        return Contents(lambda *_: reader.load(own), ())

    def _load_all(self, options: LoadOptions) -> dict[str, Any]:
        shards = self.shards()
        options.mmap = options.mmap and all(reader.can_map for reader in shards.values())
        own = [(reader, dataclasses.replace(options)) for reader in shards.values()]
        loads = [steps.Load(reader.contents(its), its, reader.name) for reader, its in own]
        return dict(zip(shards, steps.load_all(loads, options)))

    def joined(self, parts: dict[str, Any]) -> dict[str, Any]:
        """In the index's order. What a shard has beyond the index comes last."""
        for key, file in self._files.items():
            if not isinstance(parts[file], dict) or key not in parts[file]:
                raise damaged(self.name, f"it says that {key!r} is in {file}, where it is not")
        others = {k: v for part in parts.values() for k, v in part.items() if k not in self._files}
        return {key: parts[file][key] for key, file in self._files.items()} | others
