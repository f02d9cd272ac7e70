"""Following a path that was typed, in which a dot may be part of a key or lie between two."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from .names import children, joined

_LISTED_KEYS = 40


class MissingKeyError(Exception):
    pass


def select(root: Any, paths: Sequence[str]) -> Any:
    """Each path goes on from where the one before it ends."""
    name = ""
    for path in paths:
        root, name = _follow(root, name, path), joined(name, path)
    return root


def _follow(root: Any, name: str, path: str) -> Any:
    """Tries the longest key first, and the shorter ones if that leads nowhere."""
    pending, tried = [(root, 0)], set()
    furthest: tuple[int, list[str]] = -1, []
    while pending:
        value, start = pending.pop()
        if start > len(path):
            return value
        if (id(value), start) in tried:
            continue
        tried.add((id(value), start))
        found = children(value)
        furthest = max(furthest, (start, list(found)), key=lambda each: each[0])
        if isinstance(value, (list, tuple)):
            found |= {str(i - len(value)): item for i, item in enumerate(value)}
        for stop in range(start, len(path) + 1):
            if path[stop : stop + 1] in (".", "") and path[start:stop] in found:
                pending.append((found[path[start:stop]], stop + 1))
    start, keys = furthest
    where, rest = joined(name, path[: start - 1]) if start else name, path[start:]
    keys.sort(key=lambda key: (not key.startswith(rest), key.startswith("_")))
    more = f" and {len(keys) - _LISTED_KEYS:,} more" if len(keys) > _LISTED_KEYS else ""
    has = ", ".join(keys[:_LISTED_KEYS]) + more if keys else "no keys"
    raise MissingKeyError(f"there is no {rest!r} in {where or 'the file'}, which has: {has}.")
