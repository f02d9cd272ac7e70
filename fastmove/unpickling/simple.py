"""Running a graph that the scan has found simple, on the fast standard unpickler."""

from __future__ import annotations

import pickle
from collections.abc import Callable, Iterable
from itertools import chain, repeat
from typing import Any

import torch

from .._compat import _torch
from ..reading.contents import LoadOptions, Path
from ..reading.optimizer_state import optimizer_keys
from ..reading.selection import indexed
from ..tensors.containers import ATOMS, Search, without_data
from ..tensors.placement import Placement
from ..tensors.table import Allocation, Table
from ..tensors.views import PARAMETER, REQUIRES_GRAD
from .opcodes.scan import Scan, storage_dtype
from .unpickler import unpickler_for


def _allowed_global(module: str, name: str) -> Any:
    module = "builtins" if module == "__builtin__" else module  # as protocol 2 spells it
    return _torch.allowed_globals().get(f"{module}.{name}")


def can_run(found: Scan, options: LoadOptions) -> bool:
    """Whether the graph is simple, and torch itself allows all of its globals."""
    is_simple = found.simple and options.pickle_module is pickle
    return is_simple and all(
        _allowed_global(*name.split("\n")) is not None for name in found.globals
    )


def _run(
    graph: bytes,
    tensors: Iterable[Any],
    parameter: Callable[[Any, bool, Any], Any],
    device: Callable[[str], Any],
) -> Any:
    """Unpickles the graph around tensors that exist already.

    The scan has listed the calls that rebuild a tensor in their order, so each of those just takes
    the next of `tensors`. `parameter` and `device` stand in for torch's makers of these.
    """
    take = iter(tensors).__next__
    own: dict[str, Any] = {
        "_rebuild_parameter": parameter,
        "_rebuild_tensor_v2": lambda *_: take(),
        "_rebuild_tensor_v3": lambda *_: take(),
        "device": lambda *parts: device(":".join(map(str, parts))),
    }

    def find_class(module: str, name: str) -> Any:
        # A storage class comes back as its name. The memo keeps each storage's id, a tuple, which
        # the garbage collector tracks if it holds a class. Thousands of those set off a full pass.
        return name if storage_dtype(name) else own.get(name) or _allowed_global(module, name)

    options = LoadOptions(Placement(None), find_class=find_class)
    # Only the calls in `own` get a storage, and they ignore it. So any cheap value will do for one.
    return unpickler_for(graph, options, persistent_load=len).load()


def builder(graph: bytes, placement: Placement) -> Callable[[Allocation, object], Any]:
    """The `Contents.build` of a whole simple graph."""

    def parameter(data: torch.Tensor, requires_grad: bool, _: object) -> torch.Tensor:
        return torch.nn.Parameter(data, requires_grad)

    def device(name: str) -> torch.device:
        return placement.follow(name, always=False)

    return lambda allocation, _: _run(graph, allocation.tensors(), parameter, device)


# A hole stands for a tensor or a device until the part is built. It is a plain object, because no
# simple graph can make one itself, and the garbage collector does not track one.
_Hole = object
_UNASSIGNABLE = object()  # the key of a place that cannot be assigned to, such as a tuple's item


class Selection:
    """What `select` leads to in a simple graph. No code of the file's can run, so nothing has to
    be cut out: all of it is unpickled with holes for its tensors, and then indexed.

    `table` has only what the part reaches, and `storages` their numbers in the whole table.
    """

    def __init__(
        self, graph: bytes, table: Table, options: LoadOptions, keys: Path, name: str
    ) -> None:
        """`keys` are those of `select` that are still to be followed."""
        self._graph, self._options, self._name = graph, options, name
        self._count, flags = len(table.tensor_storages), dict[Any, int]()

        # What each hole stands for: a row of the whole table, or the name of a device.
        meanings: dict[_Hole, Any] = {_Hole(): row for row in range(self._count)}
        self._meanings = meanings

        def parameter(hole: _Hole, requires_grad: bool, _: object) -> _Hole:
            flags[meanings[hole]] = PARAMETER | REQUIRES_GRAD * requires_grad
            return hole

        def device(name: str) -> _Hole:
            meanings[hole := _Hole()] = name
            return hole

        whole = _run(graph, list(meanings), parameter, device)
        self._start = self._depth = len(options.select) - len(keys)
        for key in keys:
            if type(whole) is _Hole or _has_device(key):  # these need the real tensor or device
                break
            whole = indexed(whole, options, range(self._depth, self._depth + 1), name)
            self._depth += 1
        self._top, self.unfollowed = [whole], options.select[self._depth :]
        self._found = _holes_in(self._top)
        holes = set(map(meanings.__getitem__, self._found.values))
        self._rows = sorted(hole for hole in holes if isinstance(hole, int))
        self._devices = [hole for hole in holes if isinstance(hole, str)]
        self.storages = list(dict.fromkeys(table.tensor_storages[row] for row in self._rows))
        self.table = _table_of_rows(table, self._rows, self.storages, flags)

    def rows(self) -> dict[Any, int] | None:
        """If the part is a flat dict of tensors, their rows in `table`."""
        (part,), places = self._top, {row: place for place, row in enumerate(self._rows)}
        if (
            not isinstance(part, dict)
            or self._devices
            or {*map(type, dict.values(part))} != {_Hole}
        ):
            return None
        return {key: places[self._meanings[hole]] for key, hole in dict.items(part)}

    def optimizer_storages(self) -> set[int]:
        """The numbers of the storages in `table` on which an optimizer's state lies."""
        dicts = (each for each in self._found.holders().values() if isinstance(each, dict))
        state = [each[key] for each in dicts for key in optimizer_keys(each)]
        holes = set(map(self._meanings.__getitem__, _holes_in(state).values))
        return {at for row, at in zip(self._rows, self.table.tensor_storages) if row in holes}

    def build(self, allocation: Allocation, _: object) -> Any:
        """The part, with the allocated tensors and the placed devices in its holes."""
        placement = self._options.placement
        values: dict[Any, Any] = dict(zip(self._rows, allocation.tensors()))
        values |= {name: placement.follow(name, always=False) for name in self._devices}
        found = self._found
        if any(key is _UNASSIGNABLE for key in found.keys):
            # A hole in a tuple, a set or a key cannot be filled, so the graph runs again.
            tensors = map(values.get, range(self._count))
            whole = _run(self._graph, tensors, lambda data, *_: data, values.get)
            return indexed(whole, self._options, range(self._start, self._depth), self._name)
        for container, key, hole in zip(found.containers, found.keys, found.values):
            container[key] = values[self._meanings[hole]]
        return self._top[0]


def _has_device(key: Any) -> bool:
    return any(map(_has_device, key)) if isinstance(key, tuple) else type(key) is torch.device


def _holes_in(top: list[Any]) -> Search:
    return Search(top, lambda _, value: type(value) is _Hole, _parts_of)


def _parts_of(value: Any) -> Iterable[tuple[Any, Any]] | None:
    """Opens a container for a `Search`: its items, and a dict's keys and attributes too."""
    if isinstance(value, dict):
        keys = () if ATOMS.issuperset(map(type, value)) else value
        attributes = getattr(value, "__dict__", None)  # such as a state dict's versions
        return chain(dict.items(value), zip(repeat(_UNASSIGNABLE), (*keys, attributes)))
    if isinstance(value, list):
        return without_data(enumerate(value))
    return zip(repeat(_UNASSIGNABLE), value) if isinstance(value, (tuple, set)) else None


def _table_of_rows(
    table: Table, rows: list[int], storages: list[int], flags: dict[Any, int]
) -> Table:
    """A table of only these tensors and their storages. `flags` replace a tensor's own."""
    is_whole = len(rows) == len(table.tensor_storages) and storages == [*range(len(table.sizes))]
    if is_whole and not flags:
        return table
    places = {storage: place for place, storage in enumerate(storages)}
    views: dict[tuple[int, int | None], int] = {}
    kinds = ((table.tensor_views[row], flags.get(row)) for row in rows)
    tensor_views = [views.setdefault(kind, len(views)) for kind in kinds]
    return Table(
        [table.sizes[storage] for storage in storages],
        [table.locations[storage] for storage in storages],
        [table.views[v] if own is None else table.views[v]._replace(flags=own) for v, own in views],
        [places[table.tensor_storages[row]] for row in rows],
        tensor_views,
    )
