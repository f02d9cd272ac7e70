"""Naming each tensor by the path that leads to it."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import Any

from .symbolic import Node
from .tensors import Tensor

_MAX_NAME = 1024  # or a deep graph's names would be quadratic in its size
_MEMBER_TABLES = ("_parameters", "_buffers", "_modules")

# A step in the path, if it takes one; the value; and whether that is an object's state.
_Edge = tuple[str | None, Any, bool]


def named(root: Any, tensors: Iterable[Tensor]) -> Iterator[tuple[str, Tensor]]:
    """A tensor gets a row for each reference to it, but a container is entered only once."""
    seen, listed = {id(root)}, set()
    # A name is joined only when its turn comes: a long list's would not fit in memory together.
    pending: list[tuple[str, str | None, Any, bool, bool]] = [("", None, root, False, True)]
    while pending:
        parent, last, value, is_state, enter = pending.pop()
        path = _joined(parent, last)
        if isinstance(value, Tensor):
            listed.add(value)
            yield path, value
        children = []
        for step, child, child_is_state in _edges(value, is_state) if enter else ():
            new = id(child) not in seen
            if isinstance(child, Tensor) or (new and isinstance(child, (Node, list, tuple))):
                seen.add(id(child))
                children.append((path, step, child, child_is_state, new))
        pending += reversed(children)
    # The rest, such as dict keys.
    yield from (("", tensor) for tensor in tensors if not (tensor in listed or tensor.is_dropped))


def _edges(value: Any, is_state: bool) -> Iterator[_Edge]:
    if isinstance(value, Node):
        for position, (key, child) in enumerate(zip(value.pairs[::2], value.pairs[1::2])):
            hidden = is_state and type(key) is str and key in _MEMBER_TABLES
            yield None if hidden else _label(key, position), child, False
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


def _label(key: Any, position: int) -> str:
    if isinstance(key, str) or (type(key) is int and abs(key) < 1 << 64):
        return str(key)
    return f"#{position}"


def _joined(path: str, step: str | None) -> str:
    name = path if step is None else f"{path}.{step}" if path else step
    half = _MAX_NAME // 2
    return name if len(name) <= _MAX_NAME else f"{name[: half - 3]}...{name[-half:]}"
