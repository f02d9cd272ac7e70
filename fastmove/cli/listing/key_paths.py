"""Naming what a pickle holds by the path that leads to it, and following such a path.

A path has keys, indices and attributes. `#3` is the fourth entry of a dict whose key is neither a
string nor an integer. Keys may contain dots, so the longest that leads somewhere wins, and a string
wins over an integer that is spelt like it. A path that no whole keys spell may end in a prefix.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from ...unpickling.opcodes.symbols import Global, Node
from .lister import Tensor
from .values import pairs, text_entries

_SHORT_LIST = 8  # the most items in a list whose plain values are of interest
MEMBER_TABLES = ("_parameters", "_buffers", "_modules")
_LISTED_KEYS = 40
_MAX_NAME = 1024  # or a deep graph's names would be quadratic in its size

# A step in the path, if it takes one; the value; and whether that is an object's state.
_Edge = tuple[str | None, Any, bool]


class Trail(NamedTuple):
    name: str = ""
    top: str | None = None  # the first step
    depth: int = 0  # the number of steps
    is_inner: bool = False  # part of the workings of a module, a tensor or a call


def walk(root: Any, seen: set[int] | None = None) -> Iterator[tuple[Trail, Any]]:
    """Each value below the root with its path, depth first. A tensor comes once for each reference
    to it. A container is entered only once, and never if its id is in `seen`. Plain values are
    passed over where they are of no interest: in a long list, or where `Trail.is_inner`."""
    seen = set() if seen is None else seen
    # A name is joined only when its turn comes: a long list's would not fit in memory together.
    pending: list[tuple[Trail, _Edge, bool]] = [
        (Trail(), (None, root, False), id(root) not in seen)
    ]
    seen.add(id(root))
    while pending:
        place, (last, value, is_state), enter = pending.pop()
        if last is not None:
            top = last if place.top is None else place.top
            is_inner = place.is_inner or last == "_metadata"
            place = Trail(joined(place.name, last), top, place.depth + 1, is_inner)
        yield place, value
        if not (enter and isinstance(value, (Node, list, tuple))):
            continue
        inner = place._replace(is_inner=True)
        if isinstance(value, Tensor) or (is_state and text_entries(value).keys() & MEMBER_TABLES):
            place = inner
        is_brief = isinstance(value, Node) or (len(value) <= _SHORT_LIST and not is_state)
        children = []
        for edge in _edges(value, is_state):
            child = edge[1]
            parent = inner if isinstance(value, Node) and child is value.arguments else place
            new = isinstance(child, (Node, list, tuple)) and id(child) not in seen
            if new:
                seen.add(id(child))
            if new or isinstance(child, Tensor) or (is_brief and not parent.is_inner):
                children.append((parent, edge, new))
        pending += reversed(children)


def children(value: Any) -> dict[str, Any]:
    """The values one step away, by that step. A string wins over an integer spelt like it."""
    found = text_entries(value)
    pending, seen = [(value, False)], {id(value)}
    for parent, is_state in pending:
        is_hidden = is_state and is_step(parent)
        for step, child, child_is_state in _edges(parent, is_state):
            if step is None and id(child) not in seen:
                seen.add(id(child))
                pending.append((child, child_is_state))
            elif step is not None and not is_hidden:
                found.setdefault(step, child)
    return found


def _edges(value: Any, is_state: bool) -> Iterator[_Edge]:
    """A state, a call's arguments and a module's tables take no step, so that a path reads as it
    would in Python: `layer.weight`, and not `_modules.layer._parameters.weight`."""
    if isinstance(value, Node):
        for position, (key, child) in enumerate(pairs(value)):
            hidden = is_state and type(key) is str and key in MEMBER_TABLES
            yield None if hidden else label(key, position), child, False
        yield from ((str(i), child, False) for i, child in enumerate(value.items))
        yield from ((None, state, True) for state in value.states)
        yield None, value.arguments, False
    elif isinstance(value, (list, tuple)):
        for position, child in enumerate(value):
            # A state may be a pair of dicts, or fastmove's steps with a dict among them.
            wraps = is_state and type(value) is tuple and _holds_attributes(child)
            yield None if wraps else str(position), child, wraps


def _holds_attributes(value: Any) -> bool:
    return type(value) is tuple or (type(value) is Node and not value.states)


def is_step(value: Any) -> bool:
    """fastmove restores some states by steps, each a tuple of a function and its arguments."""
    return type(value) is tuple and bool(value) and type(value[0]) is Global


def label(key: Any, position: int) -> str:
    if isinstance(key, str) or (type(key) is int and abs(key) < 1 << 64):
        return str(key)
    return f"#{position}"


def joined(path: str, step: str) -> str:
    name = f"{path}.{step}" if path else step
    half = _MAX_NAME // 2
    return name if len(name) <= _MAX_NAME else f"{name[: half - 3]}...{name[-half:]}"


class MissingKeyError(Exception):
    """A path leads nowhere."""


def select(root: Any, paths: Sequence[str]) -> Any:
    """Follows paths that were typed, in which a dot may be part of a key or lie between two. Each
    goes on from where the one before it ends."""
    name = ""
    for path in paths:
        root, name = _follow(root, name, path), joined(name, path)
    return root


def _entries_below(value: Any, prefix: str) -> Node | None:
    """The entries of a dict whose keys begin with a prefix and a dot, with that cut off. A state
    dict has the version of each module in `_metadata`, which follows."""
    if type(value) is not Node or not (part := _strip_prefix(value, f"{prefix}.")).pairs:
        return None
    if type(versions := children(Node(states=value.states)).get("_metadata")) is Node:
        own = _strip_prefix(versions, f"{prefix}.")
        own.pairs[:0] = ("", version) if (version := children(versions).get(prefix)) else ()
        part.maker = own.maker = "collections.OrderedDict"
        part.states.append(Node(pairs=["_metadata", own]))
    return part


def _strip_prefix(node: Node, start: str) -> Node:
    part = Node()
    for key, value in pairs(node):
        if type(key) is str and key.startswith(start):
            part.pairs += key[len(start) :], value
    return part


def _follow(root: Any, name: str, path: str) -> Any:
    """The value at a path below `root`, which is called `name`. Tries the longest key first, and
    backs up if that leads nowhere. The error lists the keys at the furthest point reached."""
    pending, tried = [(root, 0)], set()
    furthest: tuple[int, list[str]] = -1, []
    by_prefix = None
    while pending:
        value, start = pending.pop()
        if start > len(path):
            return value
        if (id(value), start) in tried:
            continue
        tried.add((id(value), start))
        found = children(value)
        by_prefix = by_prefix or _entries_below(value, path[start:].removesuffix("."))
        furthest = max(furthest, (start, list(found)), key=lambda each: each[0])
        if isinstance(value, (list, tuple)):
            found |= {str(i - len(value)): item for i, item in enumerate(value)}
        for stop in range(start, len(path) + 1):
            if path[stop : stop + 1] in (".", "") and path[start:stop] in found:
                pending.append((found[path[start:stop]], stop + 1))
    if by_prefix:
        return by_prefix
    start, keys = furthest
    where, rest = joined(name, path[: start - 1]) if start else name, path[start:]
    keys.sort(key=lambda key: (not key.startswith(rest), key.startswith("_")))
    more = f" and {len(keys) - _LISTED_KEYS:,} more" if len(keys) > _LISTED_KEYS else ""
    has = ", ".join(keys[:_LISTED_KEYS]) + more if keys else "no keys"
    raise MissingKeyError(f"there is no {rest!r} in {where or 'the file'}, which has: {has}.")
