"""Modules: hooks, parametrizations, quantization and compilation."""

from __future__ import annotations

import inspect
from typing import Any

import torch
from torch.nn import Module
from torch.optim import swa_utils

from ..._compat import _torch
from ..._wire import objects as wire
from . import fx
from .context import Call, Context, Reduced
from .objects import Step, amend, following, overrides, reserving_ids, state_of
from .transients import without_marked

_BASE_ATTRIBUTES = tuple(vars(Module()))
_HOOK_TABLES = tuple(name for name in _BASE_ATTRIBUTES if "_hooks" in name)
_AVERAGERS = tuple(f"get_{kind}_{many}avg_fn" for kind in ("ema", "swa") for many in ("", "multi_"))


def reduce_module(module: Module, context: Context) -> Any:
    """The rule for modules: the stock reduce value without the transient attributes, and with steps
    for what torch loses or refuses, such as hook ids, parametrizations and fx graphs."""
    attributes = module.__dict__
    after = reserving_ids(map(attributes.get, _HOOK_TABLES))
    before: list[Step] = []
    if _is_parametrized(module):
        reduced = _reduce_unparametrized(module, context)
        after.append((wire.reparametrize, list(attributes["_modules"]["parametrizations"])))
    elif _is_defined_in(module, "__reduce__", "torch.fx.") and fx.needs_saving(module, context):
        reduced, steps = fx.reduce_graph_module(module)
        after += steps
    else:
        reduced = context.stock_reduce(module)
    if isinstance(reduced, str):
        return reduced
    if context.inside_root:
        reduced = following(reduced)
    state = state_of(reduced)
    if type(state) is dict and isinstance(module, swa_utils.AveragedModel):
        state = state | {k: _averager(state[k]) for k in ("avg_fn", "multi_avg_fn") if k in state}
    if type(state) is not dict and _is_defined_in(module, "__getstate__", "torch.ao."):
        # Quantized convolutions save their own fields and forget that they are modules.
        rest = {k: v for k, v in attributes.items() if not isinstance(v, torch.ScriptObject)}
        before.append((wire.set_attributes, without_marked(module, rest, context)))
    else:
        state = without_marked(module, state, context, reduced[1])
    if state is None and after and _is_defined_in(module, "__reduce__", _torch.DYNAMO):
        # A compiled module is rebuilt around its original, without its own hooks.
        hooks = (*_HOOK_TABLES, "_is_full_backward_hook")
        before.append((wire.set_attributes, {name: attributes[name] for name in hooks}))
    if state is state_of(reduced) and not (before or after):
        return reduced
    return amend(reduced, state, after, before)


def is_ordinary(obj: object) -> bool:
    """Whether this is a module whose reduce value the rule would pass on as it is."""
    cls = type(obj)
    return (
        issubclass(cls, Module)
        and not issubclass(cls, swa_utils.AveragedModel)
        and not overrides(cls, Module, "__getstate__", "__reduce__")
        and not any(map(vars(obj).get, _HOOK_TABLES))
        and torch.device not in map(type, vars(obj).values())
    )


def _is_defined_in(module: Module, method: str, package: str) -> bool:
    return getattr(getattr(type(module), method), "__module__", "").startswith(package)


def _is_parametrized(module: Module) -> bool:
    return "parametrizations" in module.__dict__.get("_modules", ()) and _is_defined_in(
        module, "__getstate__", _torch.PARAMETRIZE
    )


def _reduce_unparametrized(module: Module, context: Context) -> Reduced:
    """Reduces a twin of the original class, which torch has replaced with one that refuses.

    On the twin nothing can evaluate a parametrization, which for spectral_norm changes it.
    """
    cls = type(module).__bases__[0]
    twin: Any = object.__new__(cls)
    twin.__dict__.update(module.__dict__)
    for base in cls.__mro__:
        for name, slot in vars(base).items():
            if inspect.ismemberdescriptor(slot) and hasattr(module, name):
                slot.__set__(twin, getattr(module, name))
    function, arguments, *rest = context.stock_reduce(twin)
    if function.__name__ == "__newobj__":  # a pickler insists that this gets the object's class
        function, arguments = wire.blank, (cls,)
    return function, arguments, *rest


def _averager(function: Any) -> Any:
    """For one of torch's EMA and SWA closures, the call that makes it. Others pass through."""
    inner = getattr(function, "__wrapped__", function)
    name = getattr(inner, "__qualname__", "").partition(".")[0]
    if name not in _AVERAGERS or not (inspect.isfunction(function) and inspect.isfunction(inner)):
        return function
    factory = getattr(swa_utils, name)
    model = factory()
    if (function.__code__, inner.__code__) != (model.__code__, inspect.unwrap(model).__code__):
        return function
    values = inspect.getclosurevars(inner).nonlocals
    return Call(factory, *(values[name] for name in inspect.signature(factory).parameters))


def reduce_wrapped_hook(wrapped: Any, context: Context) -> Reduced:
    hook = wrapped.hook
    if getattr(hook, "__qualname__", "") != _torch.WEIGHT_NORM_HOOK:
        return context.stock_reduce(wrapped)
    return wire.weight_norm_hook, (inspect.getclosurevars(hook).nonlocals["name"],)


def is_compile_context(cls: type) -> bool:
    """Recognises the class by its name, because importing torch._dynamo takes seconds."""
    return cls.__name__ == _torch.COMPILE_CONTEXT and cls.__module__ == _torch.DYNAMO


def reduce_compile_context(options: Any, context: Context) -> Reduced:
    """torch's own reduce value loses `fullgraph` and `dynamic`, so this calls the constructor.

    Its keywords are private, and change between versions of torch. So only those that were set are
    stored, and `construct` passes only those that the reader's torch knows.
    """
    attributes, keywords = vars(options), {}
    for name, parameter in inspect.signature(type(options)).parameters.items():
        value = attributes.get(f"_{name}", attributes.get(name, parameter.default))
        if value is parameter.default:
            continue
        # Without a required one the result could not be loaded, so there the dump has to fail.
        if parameter.default is parameter.empty or context.can_pickle(value, options):
            keywords[name] = value
    return wire.construct, (type(options), keywords)
