"""Matching keys that differ only by the names that wrappers such as DDP put into them."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Iterator
from typing import Any

_WRAPPERS = ("module", "_orig_mod", "_checkpoint_wrapped_module", "_fsdp_wrapped_module")


def bare(path: str) -> str:
    """For the path of a module, which is empty or ends with a dot, or else for a key."""
    *modules, last = path.split(".")
    return ".".join([*(name for name in modules if name not in _WRAPPERS), last])


def prefixes(key: str) -> Iterator[str]:
    """Shortest first. No module lies deeper than Python can recurse."""
    prefix = ""
    for name in key.split(".", 1000):
        yield prefix
        prefix += f"{name}."


def grouped(paths: Iterable[Any]) -> dict[str, list[str]]:
    groups: dict[str, list[str]] = {}
    for path in paths:
        if isinstance(path, str):
            groups.setdefault(bare(path), []).append(path)
    return groups


def renames(given: Collection[Any], wanted: Collection[Any]) -> dict[str, str]:
    """The given keys that should have another name, where only one name can be meant."""
    if all(key in wanted for key in given):
        return {}
    theirs, ours = grouped(given), grouped(wanted)
    found = {
        keys[0]: ours[name][0]
        for name, keys in theirs.items()
        if len(keys) == len(ours.get(name, ())) == 1
    }
    # A model may have a submodule called "module" itself. Then all keys have to fit, unwrapped.
    old, new = _unwrapped(theirs), _unwrapped(ours)
    if old.keys() == new.keys():
        found = {key: new[name] for name, key in old.items()}
    return {key: name for key, name in found.items() if key != name}


def _unwrapped(groups: dict[str, list[str]]) -> dict[str, str]:
    """Each key, by its name without any `_orig_mod` and the `module` that all start with."""
    keys = [key for group in groups.values() for key in group]
    paths = [[name for name in key.split(".") if name != "_orig_mod"] for key in keys]
    start = 0
    while paths and all(len(path) > start + 1 and path[start] == "module" for path in paths):
        start += 1
    return {".".join(path[start:]): key for path, key in zip(paths, keys)}
