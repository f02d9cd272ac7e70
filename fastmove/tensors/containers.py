"""Going through nested containers, with their cycles and shared parts, in linear time and memory.

A search takes an `Opener`, which gives a container's keys and items, and None for a leaf. A
container is entered once, under the first path that leads to it.
"""

from __future__ import annotations

import collections
import copy
import gc
import itertools
import numbers
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

ATOMS = frozenset((type(None), bool, int, float, complex, str, bytes, bytearray))

Path = tuple[Any, ...]
Opener = Callable[[Any], Iterable[tuple[Any, Any]] | None]

_COPIED_AS_THEY_ARE = (dict, collections.OrderedDict, list)
_BUILTINS = frozenset((dict, collections.OrderedDict, list, tuple, set))
_RUN_ITEMS = 16  # that `without_data` judges together
_MOST_PER_ITEM = 64  # values below an item, on average, which keeps cycles and shared parts cheap


def dotted(path: Path) -> str:
    return ".".join(map(str, path))


def all_items(value: Any) -> Iterable[tuple[Any, Any]] | None:
    """Opens the containers that a shallow copy is known to duplicate."""
    if isinstance(value, dict):
        return value.items()
    return enumerate(value) if type(value) in (list, tuple) else None


def object_items(value: Any) -> list[tuple[Any, Any]] | None:
    """Leaves out numbers and text, of which a container may hold millions."""
    items = all_items(value)
    return None if items is None else [pair for pair in items if type(pair[1]) not in ATOMS]


def without_data(
    items: Iterable[tuple[Any, Any]], number: type = numbers.Number
) -> list[tuple[Any, Any]]:
    """Leaves out numbers and text, and long runs of containers that hold nothing else, such as the
    rows of a history. Entering each of those would take longer than pickling it. In a row, a
    subclass of `number`, such as a NumPy float, counts as data too."""
    kept, rest = list[tuple[Any, Any]](), iter(items)
    while run := list(itertools.islice(rest, _RUN_ITEMS)):
        if len(run) < _RUN_ITEMS or not _are_data([value for _, value in run], number):
            kept += [pair for pair in run if type(pair[1]) not in ATOMS]
    return kept


def _are_data(values: list[Any], number: type) -> bool:
    budget = _MOST_PER_ITEM * len(values)
    while not (kinds := set(map(type, values))) <= ATOMS:
        if not all(issubclass(kind, number) for kind in kinds - ATOMS - _BUILTINS):
            return False
        values = [value for value in values if type(value) in _BUILTINS]
        if (budget := budget - sum(map(len, values))) < 0:
            return False
        values = gc.get_referents(*values)  # their items, and any keys that are not plain text
    return True


def _items_without_data(value: Any) -> list[tuple[Any, Any]] | None:
    return None if (items := all_items(value)) is None else without_data(items)


class Search:
    """Finds the wanted values below a root, and the containers that lead to any.

    `is_wanted` gets a value's keys, in a list that the search goes on to change, and the value. The
    default opener will not do if a container of nothing but numbers and text may be wanted.
    """

    def __init__(
        self,
        root: Any,
        is_wanted: Callable[[Sequence[Any], Any], bool],
        opener: Opener = _items_without_data,
    ) -> None:
        self._top = [root]  # so that the root, too, is an item of something
        # The wanted values and their places, as columns: tuples would set off the collector.
        self.containers, self.keys, self.values = list[Any](), list[Any](), list[Any]()
        self._places: dict[int, list[tuple[Any, Any]]] = {}  # each container's, as container, key
        self._entered: list[Any] = []  # so that no other takes the id of one
        stack: list[tuple[Any, Iterator[Any]]] = [(self._top, iter([(0, root)]))]
        keys: list[Any] = []
        while stack:
            container, items = stack[-1]
            for key, value in items:
                if keys:
                    keys[-1] = key
                if is_wanted(keys, value):
                    self.containers.append(container)
                    self.keys.append(key)
                    self.values.append(value)
                elif id(value) in self._places:
                    self._places[id(value)].append((container, key))
                elif (inner := opener(value)) is not None:
                    self._places[id(value)] = [(container, key)]
                    self._entered.append(value)
                    if inner:
                        stack.append((value, iter(inner)))
                        keys.append(None)
                        break
            else:
                del stack[-1], keys[-1:]

    def _path(self, container: Any, key: Any) -> Path:
        keys = []
        while container is not self._top:
            keys.append(key)
            container, key = self._places[id(container)][0]
        return tuple(reversed(keys))

    def __iter__(self) -> Iterator[tuple[Path, Any]]:
        return zip(map(self._path, self.containers, self.keys), self.values)

    def holders(
        self, is_meant: Callable[[Any], bool] = lambda _: True, through: type = object
    ) -> dict[int, Any]:
        """The containers above the wanted values for which `is_meant` holds, by their ids. The way
        up from a value ends at the first container that is not of the class `through`."""
        holders: dict[int, Any] = {}
        waiting = list(itertools.compress(self.containers, map(is_meant, self.values)))
        while waiting:
            if id(container := waiting.pop()) not in holders and isinstance(container, through):
                holders[id(container)] = container
                waiting += (outer for outer, _ in self._places.get(id(container), ()))
        return holders

    def replaced(self, change: Callable[[Path, Any], Any], as_builtins: bool = False) -> Any:
        """The root with each wanted value changed. The containers that lead to one are copied,
        `as_builtins` into a dict, a list or a tuple. All others are shared with the original."""
        holders = self.holders()
        changes: dict[int, dict[Any, Any]] = {number: {} for number in holders}
        inner: dict[int, dict[Any, int]] = {number: {} for number in holders}
        for container, key, value in zip(self.containers, self.keys, self.values):
            changes[id(container)][key] = change(self._path(container, key), value)
        for number in holders:
            for outer, key in self._places.get(number, ()):
                inner[id(outer)][key] = number
        copies = {
            number: _shallow_copy(container, as_builtins)
            for number, container in holders.items()
            if not isinstance(container, tuple)
        }

        # It gets itself as an argument, because a closure that named itself would be a reference
        # cycle, and keep all the tensors alive until the next collection.
        def new_items(number: int, again: Any) -> dict[Any, Any]:
            for each in inner[number].values():
                if each not in copies:  # a tuple. A cycle always passes through something else.
                    items = again(each, again)
                    copies[each] = tuple(items.get(*pair) for pair in enumerate(holders[each]))
            return changes[number] | {key: copies[each] for key, each in inner[number].items()}

        for number, container in list(copies.items()):
            for key, item in new_items(number, new_items).items():
                container[key] = item
        return copies.get(id(self._top), self._top)[0]


def instances_in(root: Any, cls: type, opener: Opener = _items_without_data) -> list[Any]:
    return Search(root, lambda _, value: isinstance(value, cls), opener).values


def _shallow_copy(container: Any, as_builtin: bool) -> Any:
    if as_builtin and type(container) not in _COPIED_AS_THEY_ARE:
        return dict(container) if isinstance(container, Mapping) else list(container)
    return copy.copy(container)  # with a state dict's versions
