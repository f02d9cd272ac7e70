"""Following `select` through dicts and built objects. `unpickling/cutting.py` goes first."""

from __future__ import annotations

import collections
from collections.abc import Collection, Mapping, Sequence
from typing import Any

from ..errors import listed
from .contents import LoadOptions, Path


def path_for(select: Any) -> Path:
    if isinstance(select, (list, set, dict)):
        raise TypeError(
            f"select is a {type(select).__name__}. Pass one key, or a tuple of keys and indices "
            "that leads to one part."
        )
    return () if select is None else select if type(select) is tuple else (select,)


def follow_prefixes(
    entries: Mapping[str, Any], options: LoadOptions, name: str, start: int = 0
) -> tuple[Mapping[str, Any], int]:
    """Follows the keys of `select` from `start` on, for as long as they are prefixes in one dict.
    Returns the entries that are left and the depth reached, where any next key is a whole one."""
    path = options.select
    for depth in range(start, len(path)):
        options.follow(key := path[depth], entries)
        if isinstance(key, str) and key in entries:
            return entries, depth
        if not (part := entries_under(entries, key)):
            raise no_key(name, path, depth, entries)
        entries = part
    return entries, len(path)


def entries_under(entries: Mapping[Any, Any], prefix: Any) -> dict[str, Any]:
    """The entries whose keys begin with the prefix and a dot, without that beginning. A state dict
    keeps each module's version under the module's name, so those names are shortened too."""
    if not isinstance(prefix, str):
        return {}
    part = _shortened(entries, f"{prefix}.")
    if isinstance(entries, collections.OrderedDict):
        part = collections.OrderedDict(part)
        if isinstance(versions := getattr(entries, "_metadata", None), dict):
            own = {"": versions[prefix]} if prefix in versions else {}
            vars(part)["_metadata"] = collections.OrderedDict(
                own | _shortened(versions, f"{prefix}.")
            )
    return part


def _shortened(entries: Mapping[Any, Any], start: str) -> dict[str, Any]:
    keys = (key for key in entries if isinstance(key, str) and key.startswith(start))
    return {key[len(start) :]: entries[key] for key in keys}


def indexed(value: Any, options: LoadOptions, depths: range, name: str) -> Any:
    """Follows the keys of `select` at these depths."""
    path = options.select
    for depth in depths:
        if isinstance(value, Mapping):
            options.follow(key := path[depth], value)
            if isinstance(key, str) and key not in value and (part := entries_under(value, key)):
                value = part
                continue
        try:
            value = value[path[depth]]
        except (LookupError, TypeError):
            if isinstance(value, (list, tuple)):
                raise no_index(name, path, depth, value) from None
            if hasattr(value, "keys"):
                raise no_key(name, path, depth, list(value.keys())) from None
            raise _missing(name, path, depth, f"is a {type(value).__name__}") from None
    return value


def no_key(name: str, path: Path, depth: int, keys: Collection[Any]) -> KeyError:
    return _missing(name, path, depth, f"has the keys {listed(keys)}" if keys else "is empty")


def no_index(name: str, path: Path, depth: int, items: Sequence[Any]) -> KeyError:
    there = f"has the indices 0 to {len(items) - 1}" if items else "is empty"
    return _missing(name, path, depth, there)


def _missing(name: str, path: Path, depth: int, there: str) -> KeyError:
    where = name + "".join(f"[{key!r}]" for key in path[:depth])
    dotted = isinstance(path[depth], str) and "." in path[depth] and len(path) == 1
    cure = " To go through several keys, pass them as a tuple." if dotted else ""
    if str(path[depth]).endswith("."):
        cure = " Pass a prefix without its last dot."
    return KeyError(f"{path[depth]!r} is not in {where}, which {there}.{cure}")
