"""Hugging Face's sharded checkpoints: a JSON index that gives the file of each tensor."""

from __future__ import annotations

import contextlib
import dataclasses
import json
import os
import pathlib
from collections.abc import Callable
from typing import Any

from ..errors import CorruptDataError, damaged, listed
from ..reading import steps
from ..reading.contents import Contents, LoadOptions
from ..reading.selection import follow_prefixes
from ..transfer.media import Source
from .reader import Reader

_MAX_INDEX_BYTES = 100_000_000


def weight_map(source: Source) -> dict[str, str] | None:
    """The file of each name in an index, or None if the source is other JSON."""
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
        self.absent: list[str] = []  # once joined: what the index lists and no shard holds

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

    def warning(self) -> str:
        if not self.absent:
            return ""
        return (
            f"the index lists {listed(self.absent)}, which no shard holds. Unless that is a "
            "tied weight, download or copy the folder again."
        )

    def measure(self) -> int:
        size = 0
        for file in sorted(set(self._files.values())):
            with contextlib.suppress(FileNotFoundError):  # `select` may not need this shard
                size += self._shard(file).measure()
        return size

    def contents(self, options: LoadOptions) -> Contents:
        files, error = self._shards_selected(options)
        # Each shard is a load of its own, which leaves this one nothing to convert.
        own, options.dtype = dataclasses.replace(options), None
        if not options.select:
            return Contents(lambda *_: self.joined(self._load_all(own)), ())
        return Contents(lambda *_: self._load_part(own, files, error), ())

    def _shards_selected(self, options: LoadOptions) -> tuple[set[str], KeyError]:
        """The shards that the index gives for `select`, and the error to raise if none holds the
        part. Only the whole index shows whether the part is an optimizer's state, so this is also
        where `options.follow` is called."""
        try:
            files, depth = follow_prefixes(self._files, options, self.name)
        except KeyError as error:
            return set(), error
        is_whole = depth < len(options.select)
        return {files[options.select[depth]]} if is_whole else set(files.values()), KeyError()

    def _load_part(self, options: LoadOptions, wanted: set[str], error: KeyError) -> Any:
        """Lets each `wanted` shard follow `select` by itself, and joins the results. If the index
        lacks the key, none is wanted, and all the shards that exist are tried."""
        path, parts = ".".join(map(str, options.select)), {}
        for file in sorted(wanted or set(self._files.values())):
            try:
                reader = self._shard(file)
                mmap = options.mmap and reader.can_map
                parts[file] = reader.load(dataclasses.replace(options, mmap=mmap))
            except FileNotFoundError:
                if wanted:
                    raise
            except KeyError as own:
                error = own if wanted else error
        if not parts:
            raise error
        is_prefix = wanted and path not in self._files
        if (is_prefix or len(parts) > 1) and all(isinstance(p, dict) for p in parts.values()):
            return self.joined({file: {} for file in wanted} | parts, f"{path}.")
        return parts[max(parts)]

    def _load_all(self, options: LoadOptions) -> dict[str, Any]:
        shards = self.shards()
        options.mmap = options.mmap and all(reader.can_map for reader in shards.values())
        own = [(reader, dataclasses.replace(options)) for reader in shards.values()]
        loads = [steps.Load(reader.contents(its), its, reader.name) for reader, its in own]
        return dict(zip(shards, steps.load_all(loads, options)))

    def joined(self, parts: dict[str, Any], start: str = "") -> dict[str, Any]:
        """The shards' dicts as one, in the index's order, with what the index does not list last.
        `start` is the prefix that `select` has cut off the names in the parts.

        An index may list a tied weight that was left out. But a weight in another shard than the
        listed one, or a shard with only others than its own, means that files were mixed up.
        """
        files = {k[len(start) :]: file for k, file in self._files.items() if k.startswith(start)}
        dicts = {file: part for file, part in parts.items() if isinstance(part, dict)}
        held = {key: value for part in dicts.values() for key, value in part.items()}
        found = {key: file for key, file in files.items() if key in dicts.get(file, ())}
        fitting = {*found.values(), *(file for file, part in dicts.items() if not part)}
        self.absent = [start + key for key in files if key not in found]
        for name in self.absent:
            if (file := self._files[name]) not in fitting or name[len(start) :] in held:
                raise damaged(self.name, f"it says that {name!r} is in {file}, where it is not")
        others = {key: value for key, value in held.items() if key not in found}
        return {key: dicts[file][key] for key, file in found.items()} | others
