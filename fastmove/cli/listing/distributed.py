"""The symbols of a distributed checkpoint, whose tensors are listed whole."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable
from typing import Any

from ...formats.dcp.items import zip_in
from ...formats.dcp.metadata import Item, SavedTensor
from ...formats.dcp.reader import DcpReader
from ...formats.torchzip.reader import ZipReader
from ...unpickling.opcodes.symbols import Node
from .lister import Storage, Tensor
from .values import pairs


def root_of(reader: DcpReader, list_zip: Callable[[ZipReader], Any]) -> Any:
    """The symbol of the checkpoint's object. `list_zip` gives that of a zip inside it.

    A plain folder's nesting comes from its keys. A run's comes from its outline: rank 0's state,
    with a placeholder for each tensor in the shards, and in `holes` the path and key of each.
    Every tensor gets a span, even one that belongs to another rank and so is not below the root.
    """
    storages = {}
    for key, saved in reader.entries.items():
        if isinstance(saved, SavedTensor):
            number = reader.spans.add(key, saved)
            storages[key] = Storage(reader.spans.sizes[number], "cpu", (reader.spans, number))
    reader.spans.locate(range(len(reader.spans.sizes)))
    for item in sorted(reader.unused):
        reader.items.check(item)

    def fill(tensor: Tensor, key: str) -> Tensor:
        saved = reader.tensor(key)
        tensor.dtype, tensor.shape = str(saved.dtype).removeprefix("torch."), saved.shape
        tensor.storage, tensor.size, tensor.stride = storages[key], storages[key].size, None
        return tensor

    def leaf_for(key: str, entry: SavedTensor | Item) -> Any:
        if isinstance(entry, Item):
            return list_zip(reader.items.reader(entry))
        return fill(Tensor("", (), 0, storages[key]), key)

    if not reader.ranks:
        leaves = {key: leaf_for(key, entry) for key, entry in reader.entries.items()}
        return _as_symbols(reader.nested(lambda key, _: leaves[key]), set(map(id, leaves.values())))
    for entry in reader.entries.values():
        if isinstance(entry, Item):  # nothing leads to it, but it is to be verified
            list_zip(reader.items.reader(entry))
    outline = list_zip(zip_in(reader.outline(0), reader.name))
    entries_of = functools.cache(lambda node: {_hashable(key): each for key, each in pairs(node)})

    def follow(*path: Any) -> Any:
        value = outline
        for key in path:
            value = entries_of(value)[_hashable(key)] if isinstance(value, Node) else value[key]
        return value

    with contextlib.suppress(LookupError, TypeError, AttributeError):
        holes = follow("holes").pairs
        for path, (key, location) in zip(holes[::2], holes[1::2]):
            fill(follow("state", *path), key).storage.device = str(location)
        return follow("state")
    raise ValueError("its outline is malformed")


def _hashable(key: Any) -> Any:
    """Only a plain key is hashed. Any other is a symbol, and matches only itself."""
    return key if key is None or isinstance(key, (str, int, float)) else (id(key),)


def _as_symbols(value: Any, leaves: set[int]) -> Any:
    """Turns the dicts that `nested` has made into nodes. `leaves` has the ids of all else."""
    if id(value) in leaves or value is None:
        return value
    if type(value) is list:
        return [_as_symbols(item, leaves) for item in value]
    return Node(pairs=[part for key in value for part in (key, _as_symbols(value[key], leaves))])
