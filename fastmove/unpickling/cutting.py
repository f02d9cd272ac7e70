"""Following `select` through a pickle as far as it shows, so that the rest is never built."""

from __future__ import annotations

import collections
import pkgutil
from typing import Any

import torch

from ..reading.contents import LoadOptions, Path
from ..reading.selection import follow_prefixes, no_index, no_key
from .opcodes.outline import UNKNOWN, Outline, Value

# What fastmove's own pickles wrap a value in, and which argument that value is.
_WRAPPERS: dict[tuple[str, ...], int] = {
    ("fastmove._wire.objects", "same"): 0,
    ("fastmove._wire.session", "finish"): 1,
}
# A dict's subclass that overrides one of these may hold other items than its pickle lists.
_ITEM_METHODS = {
    *("__new__", "__init__", "__reduce__", "__reduce_ex__", "__setstate__"),
    *("__setitem__", "__getitem__", "__missing__"),
}
_PLAIN_BASES = (dict, collections.OrderedDict, object)


def cut_to_selection(graph: bytes, options: LoadOptions, name: str) -> tuple[bytes, Path]:
    """Follows the keys of `select` for as long as the opcodes show where they lead. Returns a
    pickle of the part that was reached, and the keys that are left for the built object."""
    path = options.select
    # Out-of-band buffers are taken in turn, so a part would get those of the values before it.
    if options.buffers is not None or (outline := Outline.of(graph)) is None:
        return graph, path
    part, depth, places = outline.root, 0, None
    while depth < len(path) and (value := _unwrapped(outline, part)) is not None:
        if _may_change_items(outline.callee(value), options.weights_only):
            break
        if (found := _follow_key(outline, value, options, depth, name)) is None:
            break
        if isinstance(found, list):
            part, places = value, found
            break
        part, depth = found
    try:
        if places:  # the prefix stays among the keys left, to be cut off the built dict's names
            return outline.cut_entries(part, places), path[depth:]
        return (outline.cut([part]) if depth else graph), path[depth:]
    except KeyError:  # the cut needs a value from the memo, and this pickler left it out
        return graph, path


def _unwrapped(outline: Outline, value: Value) -> Value | None:
    """The value inside any of fastmove's `_WRAPPERS`, or None if such a call is malformed."""
    while (position := _WRAPPERS.get(outline.callee(value))) is not None:
        arguments = outline.parts[value][1]
        if "TUPLE" not in outline.kind(arguments):
            return None
        if len(outline.parts.get(arguments, ())) <= position:
            return None
        value = outline.parts[arguments][position]  # made before the call, so the loop ends
    return value


def _may_change_items(callee: tuple[str, ...], is_restricted: bool) -> bool:
    """Whether the class or function that makes a value may change what its keys lead to. One that
    is missing here or not allowed cannot run, so the stored items are then all that can be had."""
    if len(callee) != 2 or callee == ("collections", "OrderedDict"):
        return False
    if is_restricted:
        allowed = torch.serialization.get_safe_globals()
        named = (each if isinstance(each, tuple) else (each, _name_of(each)) for each in allowed)
        made_by = next((each for each, name in named if name == ".".join(callee)), None)
    else:
        try:
            made_by = pkgutil.resolve_name(":".join(callee))
        except (ImportError, AttributeError, ValueError):
            return False
    bases = getattr(made_by, "__mro__", None)
    if bases is None:  # a function may return anything
        return made_by is not None
    return any(_ITEM_METHODS & vars(cls).keys() for cls in bases if cls not in _PLAIN_BASES)


def _name_of(allowed: Any) -> str:
    return f"{allowed.__module__}.{allowed.__qualname__}"


def _follow_key(
    outline: Outline, value: Value, options: LoadOptions, depth: int, name: str
) -> tuple[Value, int] | list[int] | None:
    """Follows the key of `select` at `depth` into a container. Returns the member, with the depth
    of the next key. If `select` ends in a prefix, returns the places of the dict's entries under
    it instead. Returns None if only the built object can say where the key leads."""
    path, key = options.select, options.select[depth]
    kind, parts, added = outline.kind(value), outline.parts.get(value, ()), outline.pairs.get(value)
    if ("TUPLE" in kind or "LIST" in kind) and not added:
        items = [*parts, *outline.items.get(value, ())]
        if isinstance(key, int) and -len(items) <= key < len(items):
            return items[key], depth + 1
        if isinstance(key, (int, str)):
            raise no_index(name, path, depth, items)
        return None
    if not (added or "DICT" in kind):
        return None
    keys, values = outline.entries(value)
    if key in keys:
        options.follow(key, keys)
        return values[-1 - keys[::-1].index(key)], depth + 1  # the last one wins
    if UNKNOWN in keys:  # such as an enum's member, which may equal a text
        return None
    if not any(type(each) is str and each.startswith(f"{key}.") for each in keys):
        raise no_key(name, path, depth, keys)
    texts = {each: place for place, each in enumerate(keys) if type(each) is str}
    places, depth = follow_prefixes(texts, options, name, depth)
    return (values[places[path[depth]]], depth + 1) if depth < len(path) else [*places.values()]
