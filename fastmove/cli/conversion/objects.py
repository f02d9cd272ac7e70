"""What the symbols of a pickled object say about its attributes, and about a module's members."""

from __future__ import annotations

import sys
from collections.abc import Iterator
from typing import Any

from torch.nn import Module

from ..._compat import _torch
from ...pickling.rules.objects import overrides
from ...unpickling.opcodes.symbols import Global, Node, Set
from ..listing.key_paths import MEMBER_TABLES, is_step
from ..listing.values import array, maker_of, pairs

_DICTS = ("builtins.dict", "collections.OrderedDict")
_SETTERS = [f"fastmove._wire.objects.{name}" for name in ("set_state", "set_attributes", "run")]
_HARMLESS_HOOK = "torch.nn.utils.spectral_norm.SpectralNormStateDictHook"  # it notes a version
_TENSOR_KINDS = {
    "torch._utils._rebuild_sparse_tensor": "a sparse tensor",
    "torch._utils._rebuild_nested_tensor": "a nested tensor",
    "fastmove._wire.tensors.nested": "a nested tensor",
    "torch._utils._rebuild_wrapper_subclass": "a wrapper subclass of Tensor",
    "fastmove._wire.tensors.wrapper": "a wrapper subclass of Tensor",
    "torch.nn.parameter.UninitializedParameter": "an uninitialized tensor",
    "torch.nn.parameter.UninitializedBuffer": "an uninitialized tensor",
}


def is_dict(value: Any) -> bool:
    if type(value) is not Node:
        return False
    return value.maker == "collections.defaultdict" or (
        value.maker in _DICTS and not value.arguments
    )


def is_object(value: Any) -> bool:
    """False also for a tensor or an array, whose parts mean nothing by themselves."""
    return type(value) is Node and value.maker not in _TENSOR_KINDS and not array(value)


def described(value: Any) -> str:
    if array(value):
        return "a NumPy array"
    if isinstance(value, Node):
        return _TENSOR_KINDS.get(value.maker) or f"an object made by {value.maker}"
    return f"the global {value}" if type(value) is Global else "a value that torch.load refuses"


def set_members(value: Any, kind: str = "set") -> list[Any] | None:
    """The members of a `set` or a `frozenset` under any protocol. None for anything else."""
    if type(value) is Set and kind == "set":
        return value
    if type(value) is Node and maker_of(value) == f"builtins.{kind}":
        match value.arguments:
            case ():
                return value.items
            case (list(items),):
                return items
    return None


def states(node: Node) -> Iterator[Any]:
    """An object's states, out of fastmove's steps and out of a pair of attributes and slots."""
    for state in (each for own in node.states for each in _set_by_steps(own)):
        is_pair = type(state) is tuple and len(state) == 2
        yield from (part for part in (state if is_pair else [state]) if part is not None)


def _set_by_steps(state: Any, depth: int = 2) -> list[Any]:
    """The states that fastmove's steps would set, or the state itself if it is not made of steps.
    A step may run further ones. Setters come early, so only the first few steps are looked at."""
    if not (depth and type(state) is tuple and state and all(map(is_step, state[:8]))):
        return [state]
    given = (step[1] for step in state[:8] if step[0] in _SETTERS and len(step) == 2)
    return [each for value in given for each in _set_by_steps(value, depth - 1)]


def attributes(node: Node) -> dict[str, Any]:
    found = [state for state in states(node) if is_dict(state)]
    if node.maker == "torch.fx.graph_module.reduce_graph_module":
        found += node.arguments[:1]
    result = {key: value for state in found for key, value in pairs(state) if type(key) is str}
    if node.maker == f"{_torch.DYNAMO}.OptimizedModule" and node.arguments:
        result |= {table: Node() for table in MEMBER_TABLES}
        result["_modules"].pairs += "_orig_mod", node.arguments[0]
    return result


def is_module(found: dict[str, Any]) -> bool:
    """Judges an object by its attributes, since its class need not exist here."""
    return all(is_dict(found.get(table)) for table in MEMBER_TABLES)


def _torch_class(node: Node) -> Any:
    """A module's class, if it is one that torch has defined already. Nothing is imported."""
    home, _, name = node.maker.rpartition(".")
    cls = getattr(sys.modules.get(home), "__dict__", {}).get(name)
    return (
        cls
        if home.startswith("torch.") and isinstance(cls, type) and issubclass(cls, Module)
        else None
    )


def metadata(node: Node, found: dict[str, Any]) -> dict[str, int]:
    """A module's version belongs to its class, so the file does not have it."""
    version = found.get("_version", getattr(_torch_class(node), "_version", None))
    return {"version": version} if type(version) is int and abs(version) < 1 << 31 else {}


def has_own_state_dict(node: Node, found: dict[str, Any]) -> bool:
    """Whether code is known to take part in this module's `state_dict()`."""
    cls = _torch_class(node)
    if cls and overrides(cls, Module, "state_dict", "_save_to_state_dict", "get_extra_state"):
        return True
    if not all(map(is_dict, states(node))):
        return True
    hooks = (hook for _, hook in pairs(found.get("_state_dict_hooks")))
    return any(getattr(hook, "maker", "") != _HARMLESS_HOOK for hook in hooks)
