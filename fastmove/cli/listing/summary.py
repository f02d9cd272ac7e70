"""What `inspect` says about a listing, as JSON's types."""

from __future__ import annotations

import collections
import math
from collections.abc import Iterable
from typing import Any

from ...tensors.compact import compacted_size
from ...unpickling.limits import Budget
from .key_paths import Trail, walk
from .lister import Storage, Tensor
from .values import UNKNOWN, Array, array, atom

_ROW_BYTES = 1000
_MAX_TEXT = 200
_MAX_DEPTH = 8  # of a value that is shown
_MAX_VALUES = 1000  # at each depth, so that an optimizer's do not crowd out the step


class Summary:
    def __init__(self, root: Any, all_tensors: Iterable[Tensor], room_bytes: int) -> None:
        refusal = "it lists far more tensors than its size can account for"
        self._budget = Budget(room_bytes, lambda: ValueError(refusal))
        self._tensor_rows: list[dict[str, Any]] = []
        self.tensors: list[Tensor] = []  # one for each row
        self._array_rows: list[dict[str, Any]] = []
        self._value_rows: list[dict[str, Any]] = []
        self._depths = collections.Counter[int]()
        self._numbers: dict[Storage, int] = {}  # in the order of their first rows
        self._viewers: dict[Storage, set[Tensor]] = collections.defaultdict(set)
        self._keys: dict[str | None, list[Any]] = collections.defaultdict(list)
        self._seen_arrays: set[int] = set()
        for place, value in walk(root):
            if isinstance(value, Tensor):
                self._add_tensor(place, value)
            elif found := array(value):
                if id(value) not in self._seen_arrays:
                    self._seen_arrays.add(id(value))
                    self._add_array(place, found)
            elif not place.is_inner and place.depth <= _MAX_DEPTH:
                self._add_value(place, value)
        listed = set(self.tensors)
        for tensor in all_tensors:  # no path leads to some, such as a dict's keys
            if not (tensor in listed or tensor.is_dropped):
                self._add_tensor(Trail(), tensor)

    def _spend(self, characters: int) -> None:
        self._budget.spend(_ROW_BYTES + 16 * characters)

    def _add_tensor(self, place: Trail, tensor: Tensor) -> None:
        storage = tensor.storage
        self._spend(len(place.name) + len(storage.device) + len(tensor.shape))
        self._keys[place.top].append(storage)
        self._viewers[storage].add(tensor)
        self.tensors.append(tensor)
        self._tensor_rows.append(
            {
                "name": place.name,
                "dtype": tensor.dtype,
                "shape": list(tensor.shape),
                "device": storage.device,
                "bytes": tensor.size,
                "storage": self._numbers.setdefault(storage, len(self._numbers)),
            }
        )

    def _add_array(self, place: Trail, found: Array) -> None:
        self._spend(len(place.name) + len(found.shape))
        self._keys[place.top].append(found)
        self._array_rows.append({"name": place.name, **found._asdict(), "shape": list(found.shape)})

    def _add_value(self, place: Trail, value: Any) -> None:
        if self._depths[place.depth] < _MAX_VALUES and (small := as_json(value)) is not UNKNOWN:
            self._depths[place.depth] += 1
            self._value_rows.append({"name": place.name, "value": small})

    def report(self) -> dict[str, Any]:
        real = [storage for storage in self._numbers if storage.device != "meta"]
        return {
            "storage_bytes": sum(storage.size for storage in real),
            "unreached_bytes": sum(_unreached(each, self._viewers[each]) for each in real),
            "tensors": self._tensor_rows,
            "arrays": self._array_rows,
            "values": self._value_rows,
            "keys": [_key(name, held) for name, held in self._keys.items() if name is not None],
        }


def _key(name: str, held: list[Any]) -> dict[str, Any]:
    storages = [each for each in held if isinstance(each, Storage)]
    size = sum(storage.size for storage in set(storages) if storage.device != "meta")
    size += sum(each.bytes for each in held if isinstance(each, Array))
    return {"name": name, "tensors": len(storages), "bytes": size}


def _unreached(storage: Storage, tensors: set[Tensor]) -> int:
    if any(tensor.size == storage.size and tensor.stride is None for tensor in tensors):
        return 0  # as in safetensors, whose dtype torch may lack
    return storage.size - compacted_size(storage.size, (tensor.view() for tensor in tensors))


def as_json(symbol: Any) -> Any:
    """What JSON lacks, such as infinity or a device, becomes text."""
    value = atom(symbol, _MAX_TEXT)
    if value is UNKNOWN or value is None or isinstance(value, int):
        return value
    if isinstance(value, float) and math.isfinite(value):
        return value
    text = str(value)
    return text if len(text) <= _MAX_TEXT else UNKNOWN
