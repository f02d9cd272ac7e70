"""DCP's `.metadata`, which says where each part of each tensor lies.

It is a pickle of DCP's own classes. Every class and function that it names gets an inert stand-in,
so nothing is imported or run, and what a custom planner has added is passed over.
"""

from __future__ import annotations

import collections
import io
import itertools
import math
import pickle
from typing import Any, NamedTuple

import torch

from ...errors import CorruptDataError, damaged, listed
from ...tensors.views import checked_shape
from ...unpickling.opcodes.scan import scan

_MOST_KEYS = 100  # in a path. A deeper value stays under its dotted key.
_MOST_SPLIT_AXES = 8  # checking that the chunks fit together takes 2 to this power for each


class Item(NamedTuple):
    """A run of a shard's bytes, which `torch.save` has written."""

    file: str
    offset: int
    length: int


class Region(NamedTuple):
    """A block of a tensor's elements."""

    starts: tuple[int, ...]
    sizes: tuple[int, ...]


class SavedTensor(NamedTuple):
    dtype: torch.dtype
    shape: tuple[int, ...]
    chunks: dict[Region, Item]  # they fill it exactly, and none is empty

    @property
    def whole(self) -> Region:
        return Region((0,) * len(self.shape), self.shape)


class Metadata(NamedTuple):
    entries: dict[str, SavedTensor | Item]  # an item is any other value
    paths: dict[str, tuple[str | int, ...]]  # of each key, in the nesting that was saved
    unused: set[Item]  # such as a tensor's empty parts, which only `verify` looks at


class _Inert:
    state: Any = None

    def __init__(self, *arguments: Any) -> None:
        pass

    def __setstate__(self, state: Any) -> None:
        self.state = state

    def _ignore(self, *contents: Any) -> None:
        pass

    __setitem__ = append = extend = _ignore  # for a container's subclass


class _MetadataUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if (module, name) == ("torch", "Size"):
            return lambda sizes: sizes
        if (module, name) == ("collections", "OrderedDict"):
            return dict
        dtype = vars(torch).get(name) if module == "torch" else None
        return dtype if isinstance(dtype, torch.dtype) else _Inert


def parse(data: bytes, name: str) -> Metadata:
    """Reads the `.metadata` of this name, and checks all of its structure. No shard is opened."""
    try:
        if not scan(data).end:  # which bounds its nesting and its memo too
            raise ValueError("its pickle is cut short or malformed")
        metadata = _converted(_MetadataUnpickler(io.BytesIO(data)).load().state, name)
    except CorruptDataError:
        raise
    except ValueError as error:
        raise damaged(name, str(error)) from None
    except Exception:  # a damaged pickle fails in many ways, and no code but ours has run
        raise damaged(name, "it is not the metadata of a distributed checkpoint") from None
    _check_items_are_apart(metadata, name)
    return metadata


def _converted(fields: dict[str, Any], name: str) -> Metadata:
    items: dict[str, dict[Any, Item]] = collections.defaultdict(dict)
    for index, place in fields["storage_data"].items():
        if place.state.get("transform_descriptors"):
            raise CorruptDataError(
                f"the shards of {name} were written through an extension, such as ZStandard, "
                "which fastmove cannot undo. Load them with dcp.load, and save them without it."
            )
        item = Item(*(place.state[field] for field in ("relative_path", "offset", "length")))
        if [*map(type, item)] != [str, int, int] or min(item.offset, item.length) < 0:
            raise TypeError
        starts = index.state.get("offset")
        items[index.state["fqn"]][None if starts is None else checked_shape(starts)] = item
    entries: dict[str, SavedTensor | Item] = {}
    for key, entry in fields["state_dict_metadata"].items():
        if type(key) is not str:
            raise TypeError
        if not entry.state and None not in items[key]:
            raise ValueError(f"no shard holds {key}")
        entries[key] = _tensor(key, entry.state, items[key]) if entry.state else items[key][None]
    nesting = fields.get("planner_data")
    paths = {key: nesting.get(key) if type(nesting) is dict else None for key in entries}
    unused = {item for own in items.values() for item in own.values()}
    for entry in entries.values():
        unused.difference_update(entry.chunks.values() if type(entry) is SavedTensor else [entry])
    return Metadata(entries, {key: _path(key, path) for key, path in paths.items()}, unused)


def _path(key: str, path: Any) -> tuple[str | int, ...]:
    """Only DCP's default planner stores paths. Another may store anything."""
    is_path = (
        type(path) is tuple
        and 0 < len(path) <= _MOST_KEYS
        and {str, int}.issuperset(map(type, path))
    )
    return path if is_path and ".".join(map(str, path)) == key else (key,)


def _tensor(key: str, fields: dict[str, Any], items: dict[Any, Item]) -> SavedTensor:
    dtype, shape = fields["properties"].state[0], checked_shape(fields["size"])
    chunks: dict[Region, Item] = {}  # so replicas count once
    for chunk in fields["chunks"]:
        region = Region(checked_shape(chunk.state["offsets"]), checked_shape(chunk.state["sizes"]))
        if not (len(region.starts) == len(region.sizes) == len(shape)):
            raise ValueError(f"a part of {key} has the wrong number of dimensions")
        if count := math.prod(region.sizes):
            if (item := items.get(region.starts)) is None:
                raise ValueError(f"no shard holds the part of {key} at {list(region.starts)}")
            if item.length < count * dtype.itemsize:
                raise ValueError(f"{item.file} has too few bytes for its part of {key}")
            chunks[region] = item
    saved = SavedTensor(dtype, shape, chunks)
    if not _is_filled(saved):
        missing = math.prod(shape) - sum(math.prod(region.sizes) for region in chunks)
        fault = "leave a hole" if missing > 0 else "overlap, or lie outside it"
        files = listed(sorted({item.file for item in chunks.values()}))
        raise ValueError(f"the parts of {key}{f' in {files}' if files else ''} {fault}")
    return saved


def _is_filled(saved: SavedTensor) -> bool:
    """Whether each element is in exactly one chunk, in a time that is linear in their number.

    Give each corner of a block a sign, which changes along every edge. The signs at and before an
    element then add up to 1 inside the block, and to 0 outside. So chunks fill a block exactly if,
    and only if, their corners add up to its own.
    """
    whole, chunks = saved.whole, saved.chunks
    if 0 in saved.shape or len(chunks) <= 1:
        return list(chunks) == ([] if 0 in saved.shape else [whole])
    ranges = list(zip(*whole))
    axes = [i for i, own in enumerate(ranges) if any((s[i], n[i]) != own for s, n in chunks)]
    if len(axes) > _MOST_SPLIT_AXES:
        raise ValueError(f"a tensor is split along more than {_MOST_SPLIT_AXES} dimensions")
    corners = collections.Counter[tuple[int, ...]]()
    for (starts, sizes), sign in [(whole, -1), *zip(chunks, itertools.repeat(1))]:
        for ends in itertools.product((0, 1), repeat=len(axes)):
            corner = tuple(starts[i] + end * sizes[i] for i, end in zip(axes, ends))
            corners[corner] += sign * (-1) ** sum(ends)
    return not any(corners.values())


def items_of(entry: SavedTensor | Item) -> list[Item]:
    return [entry] if isinstance(entry, Item) else list(entry.chunks.values())


def _check_items_are_apart(metadata: Metadata, name: str) -> None:
    """Refuses items that share bytes, by which a small folder could claim any amount of memory."""
    items = sorted(item for entry in metadata.entries.values() for item in items_of(entry))
    for first, second in itertools.pairwise(items):
        if first.file == second.file and first.offset + first.length > second.offset:
            raise damaged(name, f"two of its parts overlap in {first.file}, at {second.offset:,}")
