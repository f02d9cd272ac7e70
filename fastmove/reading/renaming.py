"""`rename=`, which gives the entries of nested dicts other keys, or drops them."""

from __future__ import annotations

import collections
import copy
from collections.abc import Callable, Mapping
from typing import Any

from ..errors import listed
from .optimizer_state import RUN_KEY

Rename = Mapping[str, str | None] | Callable[[str], str | None] | None

_DROPPED = object()
_MOST_DEPTH = 100  # a container below that is a value like any other
# A shared container is walked once for each path to it, and a small file can have more paths than
# could ever be walked. So repeated entries are limited to a free number, and more for each new one.
_FREE_REPEATS = 1 << 16
_REPEATS_PER_ENTRY = 63


class RenameError(ValueError):
    """The rule does not fit the names that there are."""


class Renaming:
    """One use of a rule, which is given each entry's dotted path.

    A function is given only those of values. A prefix may also match the path of a container, which
    is then renamed or dropped with all that is in it. A container that is left empty is dropped.
    """

    def __init__(self, rule: Any) -> None:
        pairs = rule.items() if isinstance(rule, Mapping) else ()
        is_text = all(isinstance(a, str) and isinstance(b, str | None) for a, b in pairs)
        if not (is_text and (isinstance(rule, Mapping) or callable(rule))):
            raise TypeError(
                f"rename is {rule!r}. Pass a dict from a prefix to its replacement or None, or a "
                "function from a name to a name or None."
            )
        self._function = None if isinstance(rule, Mapping) else rule
        self._prefixes = dict(sorted(pairs, key=lambda pair: -len(pair[0])))
        self._unused = set(self._prefixes)
        self._visited: set[int] = set()
        self._repeats_left = _FREE_REPEATS
        self._open: set[int] = set()  # the containers on the current path
        self._names: list[str] = []
        self.moves: dict[str, str | None] = {}  # of the values whose path has changed, or is gone
        self.paths: dict[str, str | None] = {}  # the same of all entries, containers included

    def apply(self, root: Any) -> Any:
        """The root with copies of the containers that change. Nothing is changed in place."""
        if not self._is_container(root):
            kind = type(root).__name__
            raise RenameError(f"rename needs a dict, and this is a {kind}. Pass select to get one.")
        result = self._rename_entries(root, "", "")
        if self._unused:
            raise RenameError(
                f"rename has {listed(sorted(self._unused))}, with which no name begins. After "
                f"select, the names are {listed(self._names)}."
            )
        return type(root)() if result is _DROPPED else result

    def _is_container(self, value: Any) -> bool:
        """Whether renaming looks inside a value. It does not for an empty dict other than the root,
        for a list of nothing but values, or where a cycle closes."""
        if id(value) in self._open or len(self._open) == _MOST_DEPTH:
            return False
        if type(value) in (list, tuple):
            return any(isinstance(item, (dict, list, tuple)) for item in value)
        return isinstance(value, dict) and bool(value or not self._open)

    def name_for(self, name: str, is_container: bool = False) -> str | None:
        """What the rule alone makes of a path."""
        if self._function:
            new = name if is_container else self._function(name)
            if not isinstance(new, str | None):
                raise TypeError(f"rename gave {new!r} for {name!r}. Return a name or None.")
            return new
        matching = [prefix for prefix in self._prefixes if name.startswith(prefix)]
        self._unused.difference_update(matching)
        if not matching:
            return name
        replacement = self._prefixes[matching[0]]
        return None if replacement is None else replacement + name[len(matching[0]) :]

    def _rename_entries(self, container: Any, old_start: str, new_start: str) -> Any:
        """The container with its entries renamed: itself if none changes, or `_DROPPED` if all are
        dropped. The starts are its path and a dot, before and after the renaming."""
        is_repeat = id(container) in self._visited
        self._visited.add(id(container))
        self._repeats_left += len(container) * (-1 if is_repeat else _REPEATS_PER_ENTRY)
        if self._repeats_left < 0:
            raise RenameError(
                f"{old_start[:-1]} is reached by too many paths. Select a part of it."
            )
        is_dict = isinstance(container, dict)
        before = list(container.items() if is_dict else enumerate(container))
        after: dict[Any, Any] = {}
        origins: dict[Any, Any] = {}
        self._open.add(id(container))
        for key, value in before:
            new_key = key
            if old_start or key != RUN_KEY:  # a run's own entry is not a part of the state
                new_key, value = self._rename_entry(key, value, old_start, new_start)
            if value is _DROPPED:
                continue
            if new_key in after:
                both = listed([f"{old_start}{origins[new_key]}", f"{old_start}{key}"])
                name = f"{new_start}{new_key}"
                raise RenameError(
                    f"rename gives the one name {name!r} to {both}. Drop one of them."
                )
            after[new_key], origins[new_key] = value, key
        self._open.remove(id(container))
        if before and not after:
            return _DROPPED
        if not is_dict and list(after) != list(range(len(before))):
            raise RenameError(
                f"rename cannot move or drop some items of the list {old_start[:-1]}."
            )
        if list(after) == [key for key, _ in before] and all(after[k] is v for k, v in before):
            return container
        return (
            _with_entries(container, after, origins) if is_dict else type(container)(after.values())
        )

    def _rename_entry(
        self, key: Any, value: Any, old_start: str, new_start: str
    ) -> tuple[Any, Any]:
        """The new key and value of one entry. The value is `_DROPPED` if the entry is."""
        old, is_container = f"{old_start}{key}", self._is_container(value)
        new = self.name_for(old, is_container)
        if is_container:  # even a dropped one is entered, since a longer prefix may keep a part
            new = f"{new_start}{key}" if new is None else new
            value = self._rename_entries(value, f"{old}.", f"{new}.")
        else:
            self._names.append(old)
            if new != old:
                self.moves[old] = new
        self.paths[old] = None if value is _DROPPED else new
        if new is None or value is _DROPPED:
            return key, _DROPPED
        if not new.startswith(new_start):
            raise RenameError(
                f"rename would move {old!r} out of its dict, as {new!r}. Pass select to take that "
                "dict by itself, or give its key without a dot to rename all of it."
            )
        return (key if new == f"{new_start}{key}" else new[len(new_start) :]), value


def _with_entries(
    original: dict[Any, Any], entries: dict[Any, Any], origins: dict[Any, Any]
) -> Any:
    """A copy of a dict with other entries, for whose keys `origins` has the old ones. A state dict
    keeps each module's version under the module's name, so those names are changed to match."""
    result = copy.copy(original)
    result.clear()
    result.update(entries)
    if isinstance(versions := getattr(original, "_metadata", None), dict):
        modules = {
            str(new).rpartition(".")[0]: str(old).rpartition(".")[0] for new, old in origins.items()
        }
        moved = {new: versions[old] for new, old in modules.items() if old in versions}
        result._metadata = collections.OrderedDict({**versions, **moved})  # type: ignore[attr-defined]
    return result
