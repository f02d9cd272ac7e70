"""fx graph modules.

torch saves only their source, and traces it again on loading. That turns `x *= 3` into `x * 3`,
runs whatever does not depend on an input just once, and forgets hooks. Where any of it could
matter, the graph is saved node by node.
"""

from __future__ import annotations

import operator
from typing import Any

import torch
from torch import fx

from ..._compat import _torch
from ..._wire import graphs as wire
from ..._wire.objects import named
from ...tensors.containers import ATOMS
from .context import Call, Context, Reduced
from .objects import Step

_CHANGES_IN_PLACE = {
    getattr(operator, name)
    for name in operator.__all__
    if name in ("setitem", "delitem") or (name[0] == "i" and name[1:] in operator.__all__)
} | {operator.iand, operator.ior}


def needs_saving(module: Any, context: Context) -> bool:
    if _survives_tracing(module):
        return False
    if context.can_pickle((_base_class(module), _steps(module)), module):
        return True
    context.warn(
        f"the graph of {type(module).__name__} holds something that cannot be pickled, so it is "
        "saved as source and traced again, as in torch. That loses in-place operators and hooks."
    )
    return False


def _survives_tracing(module: Any) -> bool:
    hooks = (value for name, value in vars(module).items() if name.endswith("_hooks"))
    if any(hooks) or module.meta or _base_class(module).__module__.partition(".")[0] != "torch":
        return False
    traced: set[fx.Node] = set()
    parameters = dict(module.named_parameters(remove_duplicate=False))
    for node in module.graph.nodes:
        if node.op == "get_attr":
            if node.target in parameters:
                traced.add(node)
            elif isinstance(vars(module).get(node.target), torch.Tensor):
                return False  # it would become a buffer
            continue
        if node.op in ("call_function", "call_method") and traced.isdisjoint(node.all_input_nodes):
            return False
        if node.op == "call_method" and node.args[0] not in traced:
            return False
        if node.op == "call_function" and not _is_recorded(node.target):
            return False
        traced.add(node)
    return True


def _is_recorded(function: Any) -> bool:
    """Whether a tracer notes a call of it as it is. It would follow other functions inside."""
    package = str(getattr(function, "__module__", "")).partition(".")[0]
    recorded = function is getattr or package in ("torch", "_operator")
    return recorded and function not in _CHANGES_IN_PLACE


def reduce_graph_module(module: Any) -> tuple[Reduced, list[Step]]:
    state = {k: v for k, v in module.__getstate__().items() if k != "_graph"}
    return (wire.blank, (_base_class(module), type(module).__name__), state), _steps(module)


def _base_class(module: Any) -> type:
    """Each graph module has a class of its own, made on the fly."""
    return next(c for c in type(module).__mro__ if not c.__qualname__.endswith("GraphModuleImpl"))


def _steps(module: Any) -> list[Step]:
    rows = [
        (
            node.name,
            node.op,
            _by_name(node.target),
            *fx.map_arg((node.args, node.kwargs), lambda used: wire.NodeName(used.name)),
            node.type,
            {key: value for key, value in node.meta.items() if type(value) in ATOMS},
        )
        for node in module.graph.nodes
    ]
    return [(wire.set_graph, rows, module.graph._codegen)]


def _by_name(target: Any) -> Any:
    """Many of torch's functions and all of its operators cannot be pickled as they are."""
    if isinstance(target, str) or not str(getattr(target, "__module__", "")).startswith("torch"):
        return target
    name_of = _torch.qualified_name
    try:
        package, _, path = name_of(target).partition(".")
        return Call(named, package, path) if named(package, path) is target else target
    except (AttributeError, ImportError, RuntimeError):
        return target
