"""Going through nested containers, which may have cycles and shared parts, in linear time.

Each function takes an `Opener`, which gives a container's keys and items, and None for a leaf. A
container is entered once, under the first path that leads to it.
"""

from __future__ import annotations

import collections
import copy
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

from ..rules.context import ATOMS

Path = tuple[Any, ...]
Opener = Callable[[Any], Iterable[tuple[Any, Any]] | None]

_COPIED_AS_THEY_ARE = (dict, collections.OrderedDict, list)


def dotted(path: Path) -> str:
    return ".".join(map(str, path))


def all_items(value: Any) -> Iterable[tuple[Any, Any]] | None:
    """Opens the containers that a shallow copy is known to duplicate."""
    if isinstance(value, dict):
        return value.items()
    return enumerate(value) if type(value) in (list, tuple) else None


def without_atoms(items: Iterable[tuple[Any, Any]] | None) -> list[tuple[Any, Any]] | None:
    """Leaves out numbers and text, of which a container may hold millions."""
    return None if items is None else [pair for pair in items if type(pair[1]) not in ATOMS]


def object_items(value: Any) -> list[tuple[Any, Any]] | None:
    return without_atoms(all_items(value))


class Search:
    """Finds the wanted values below a root, and the containers that lead to any."""

    def __init__(
        self, root: Any, is_wanted: Callable[[Path, Any], bool], opener: Opener = object_items
    ) -> None:
        self._top = [root]  # so that the root, too, is an item of something
        self._found: list[tuple[Any, Any, Path, Any]] = []  # container, key, path, value
        self._entered: dict[int, Any] = {id(self._top): self._top}
        self._places: dict[int, list[tuple[Any, Any]]] = {}  # each container's, as container, key
        stack: list[tuple[Any, Path | None, Iterator[Any]]] = [(self._top, None, iter([(0, root)]))]
        while stack:
            container, start, items = stack[-1]
            for key, value in items:
                path = () if start is None else (*start, key)
                if is_wanted(path, value):
                    self._found.append((container, key, path, value))
                elif id(value) in self._places:
                    self._places[id(value)].append((container, key))
                elif (inner := opener(value)) is not None:
                    self._entered[id(value)], self._places[id(value)] = value, [(container, key)]
                    stack.append((value, path, iter(inner)))
                    break
            else:
                stack.pop()

    def __iter__(self) -> Iterator[tuple[Path, Any]]:
        return ((path, value) for _, _, path, value in self._found)

    def holders(
        self, is_meant: Callable[[Any], bool] = lambda _: True, through: type = object
    ) -> dict[int, Any]:
        """By their id, the containers that lead to a wanted value which is meant, through only
        containers of that class."""
        holders: dict[int, Any] = {}
        waiting = [container for container, _, _, value in self._found if is_meant(value)]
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
        for container, key, path, value in self._found:
            changes[id(container)][key] = change(path, value)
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


def _shallow_copy(container: Any, as_builtin: bool) -> Any:
    if as_builtin and type(container) not in _COPIED_AS_THEY_ARE:
        return dict(container) if isinstance(container, Mapping) else list(container)
    return copy.copy(container)  # with a state dict's versions
