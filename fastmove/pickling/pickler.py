"""Applying the rules through `reducer_override`, on the pickler of any pickle module."""

from __future__ import annotations

import copyreg
import functools
import inspect
import pickle
import types
import weakref
from collections.abc import Callable
from typing import Any

import torch

from ..tensors.containers import ATOMS
from ..transfer import engine
from .rules import Rule, rule_for, tensors
from .rules.context import Context, Described, Description, Reduced
from .rules.tensors import BARE_RULES, check_reach

Override = Callable[[Any], Any]

# Entries in copyreg's table that fastmove has made, and that so express no wish of the user's.
INERT_REDUCERS: list[Override] = []
# Up to Python 3.12 the C pickler keeps the hook in a slot, which a subclass's method hides.
_SLOT: Any = vars(pickle.Pickler).get("persistent_id")


def override_for(context: RuleContext, fallback: Override | None, table: Any = None) -> Override:
    """A `reducer_override` that declines quickly, and never acts over a user's own reducer."""
    reducers = copyreg.dispatch_table if table is None else table  # type: ignore[attr-defined]
    rules: dict[type, Rule | None] = {}

    def reducer_override(obj: Any) -> Any:
        cls = type(obj)
        try:
            rule = rules[cls]
        except KeyError:
            taken = cls in reducers and reducers[cls] not in INERT_REDUCERS
            rule = rules[cls] = None if taken else context.rule_for(cls)
        if rule is not None:
            return rule(obj, context)
        return fallback(obj) if fallback else NotImplemented

    if not engine.bare:
        return reducer_override
    how = BARE_RULES, tensors.describe, context, context.shortcut
    return engine.bare.reducer(reducer_override, rules, *how)


def chosen_module(pickle_module: Any) -> Any:
    """Checks a `pickle_module` argument."""
    if pickle_module is None or getattr(pickle_module, "__name__", "") == "fastmove.pickle":
        return pickle
    if not hasattr(pickle_module, "Pickler"):
        raise TypeError(
            "pickle_module must be a module with a Pickler, such as cloudpickle or dill"
        )
    return pickle_module


def unpickling_module(pickle_module: Any) -> Any:
    """The module that reads for this one. cloudpickle and its like have only a Pickler."""
    if pickle_module is None or hasattr(pickle_module, "Pickler"):
        chosen = chosen_module(pickle_module)
        return chosen if hasattr(chosen, "Unpickler") else pickle
    return pickle_module


@functools.lru_cache(maxsize=16)
def subclass(base: Any) -> Any:
    """A subclass of a pickler class whose instances take attributes, as the C pickler's do not."""
    return type("Pickler", (base,), {"__module__": __name__})


def dump(obj: object, file: Any, context: RuleContext, base: Any = None, **keywords: Any) -> None:
    """Pickles with the rules. `base` replaces the pickler class of the context's module."""
    pickler = subclass(base or context.pickle_module.Pickler)(file, context.protocol, **keywords)
    rules = override_for(context, getattr(pickler, "reducer_override", None))
    run_with(pickler, lambda: pickler.dump(obj), rules, context.persistent_id)


def run_with(
    pickler: Any, run: Callable[[], None], override: Override, persistent_id: Override | None
) -> None:
    """Gives a pickler these hooks for one run. They must not stay: they refer back to it, and that
    cycle would keep the tensors in its memo alive."""
    before = dict(vars(pickler))
    own_id = persistent_id and persistent_id_of(pickler)
    try:
        pickler.reducer_override = override
        if persistent_id:
            _set_persistent_id(pickler, persistent_id)
        run()
    finally:
        if own_id:
            _set_persistent_id(pickler, own_id)
        for name in ("reducer_override", "persistent_id"):
            vars(pickler).pop(name, None)
            if name in before:
                vars(pickler)[name] = before[name]


def persistent_id_of(pickler: Any) -> Override | None:
    """The user's hook, if there is one, in a form that does not keep its pickler alive."""
    hook = getattr(pickler, "persistent_id", None)
    if getattr(hook, "__self__", None) is not pickler:
        return hook
    if not inspect.ismethod(hook) or hook.__func__ is pickle._Pickler.persistent_id:
        return None
    method: Any = weakref.WeakMethod(hook)
    return lambda value: method()(value)


def _set_persistent_id(pickler: Any, hook: Override) -> None:
    if inspect.isgetsetdescriptor(_SLOT) and isinstance(pickler, pickle.Pickler):
        _SLOT.__set__(pickler, hook)
    else:
        pickler.persistent_id = hook


class Discard:
    def write(self, data: object) -> None:
        pass


class RuleContext(Context):
    """The base of the real contexts: it knows the rules, and can try a value out."""

    persistent_id: Callable[[Any], Any] | None = None
    # The usual case of `tensor`, in the extension. It returns None for any other.
    shortcut: Callable[[Described], Reduced | None] | None = None

    def rule_for(self, cls: type) -> Rule | None:
        return rule_for(cls)

    def can_pickle(self, value: object, owner: object) -> bool:
        if type(value) in ATOMS:
            return True
        try:
            dump(value, Discard(), _TrialContext(self.protocol, self.pickle_module, owner))
        except Exception:
            return False
        return True


class DryContext(RuleContext):
    """Goes through the motions without touching a tensor's data or warning."""

    def tensor(self, storage: torch.UntypedStorage, description: Description) -> Reduced:
        check_reach(storage, description)
        return int, ()

    def storage(self, storage: torch.UntypedStorage) -> Reduced:
        return int, ()

    def warn(self, message: str) -> None:
        pass


class _TrialContext(DryContext):
    def __init__(self, protocol: int, pickle_module: Any, owner: object) -> None:
        super().__init__(protocol, pickle_module)
        self._owner = owner

    def rule_for(self, cls: type) -> Rule | None:
        rule = rule_for(cls)
        if cls is types.MethodType and self.pickle_module is pickle:
            return _reduce_method
        if cls is not type(self._owner):
            return rule
        return lambda obj, _: (int, ()) if obj is self._owner or not rule else rule(obj, self)

    def can_pickle(self, value: object, owner: object) -> bool:
        return False  # what may be left out cannot fail the trial, and may lead back here


def _reduce_method(method: types.MethodType, context: Context) -> Reduced:
    """Stock pickle saves a method by name, even one that the loaded object will not have."""
    holder = method.__self__
    getattr(holder if isinstance(holder, type) else type(holder), method.__func__.__name__)
    return context.stock_reduce(method)
