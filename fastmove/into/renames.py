"""Matching keys that differ only by the names that wrappers such as DDP put into them."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Iterator
from typing import Any

_WRAPPERS = ("module", "_orig_mod", "_checkpoint_wrapped_module", "_fsdp_wrapped_module")


def unwrapped(path: str) -> str:
    """A key, or a module's path that is empty or ends with a dot, without the wrappers' names."""
    *modules, last = path.split(".")
    return ".".join([*(name for name in modules if name not in _WRAPPERS), last])


def prefixes(key: str) -> Iterator[str]:
    """The paths of the modules above a key, shortest first: `a.b` gives "" and `a.`. A file may
    hold a key with a million dots, but no module lies deeper than Python can recurse."""
    prefix = ""
    for name in key.split(".", 1000):
        yield prefix
        prefix += f"{name}."


def by_unwrapped(paths: Iterable[Any]) -> dict[str, list[str]]:
    groups: dict[str, list[str]] = {}
    for path in paths:
        if isinstance(path, str):
            groups.setdefault(unwrapped(path), []).append(path)
    return groups


def target_keys(given: Collection[Any], wanted: Collection[Any]) -> dict[str, str]:
    """For each given key that the target has under other wrappers, the target's key. A key that
    could mean several is left out."""
    if all(key in wanted for key in given):
        return {}
    theirs, ours = by_unwrapped(given), by_unwrapped(wanted)
    found = {
        keys[0]: ours[name][0]
        for name, keys in theirs.items()
        if len(keys) == len(ours.get(name, ())) == 1
    }
    # A model may have a submodule called "module" itself. Then all keys have to fit, unwrapped.
    old, new = _by_inner_name(theirs), _by_inner_name(ours)
    if old.keys() == new.keys():
        found = {key: new[name] for name, key in old.items()}
    return {key: name for key, name in found.items() if key != name}


def _by_inner_name(groups: dict[str, list[str]]) -> dict[str, str]:
    """Each key, by its name without any `_orig_mod` and the `module` that all start with."""
    keys = [key for group in groups.values() for key in group]
    paths = [[name for name in key.split(".") if name != "_orig_mod"] for key in keys]
    start = 0
    while paths and all(len(path) > start + 1 and path[start] == "module" for path in paths):
        start += 1
    return {".".join(path[start:]): key for path, key in zip(paths, keys)}
