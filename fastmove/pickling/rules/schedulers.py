"""Learning-rate schedulers: saving them without their lambdas, and giving those back."""

from __future__ import annotations

import functools
import inspect
import types
from collections.abc import Callable
from typing import Any

import torch
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from ..._wire import marks
from ..._wire import training as wire
from ..._wire.training import Guard, MissingFunction, family, members, missing_attributes
from .context import Context
from .fingerprint import fingerprint
from .objects import Step, amend, state_of
from .transients import blank_out, without_marked


def reduce_scheduler(scheduler: LRScheduler, context: Context) -> Any:
    """The rule for schedulers: a function that cannot be pickled becomes a placeholder, with a
    warning. A scheduler that lacks a function or its optimizer loads with a guard, until
    `rebind`."""
    reduced = context.stock_reduce(scheduler)
    if isinstance(reduced, str):
        return reduced
    relatives = list(family(scheduler))
    if "optimizer" in marks.marked(scheduler):
        context.without_optimizer.update(map(id, relatives))

    def names(member: LRScheduler) -> tuple[str, ...]:
        extra = ("optimizer",) if id(member) in context.without_optimizer else ()
        return marks.marked(member) + extra

    def is_lost(value: object) -> bool:
        return _is_function(value) and not context.can_pickle(value, scheduler)

    def is_incomplete(member: LRScheduler) -> bool:
        attributes = blank_out(vars(member), names(member))
        values = members(list(attributes.values()))
        return attributes.get("optimizer", ...) is None or any(
            isinstance(value, MissingFunction) or is_lost(value) for value in values
        )

    state = without_marked(scheduler, state_of(reduced), context, reduced[1], names(scheduler))
    if isinstance(state, dict):
        state = {name: value for name, value in state.items() if not isinstance(value, Guard)}
        for name, value in state.items():
            if any(map(is_lost, members(value))):
                state[name] = _replace(value, is_lost, functools.partial(_placeholder, name))
                context.warn(
                    f"{type(scheduler).__name__}.{name} holds a lambda or a local function, which "
                    "is left out. Give it back with fastmove.rebind() after loading. To save it, "
                    "define it at module level, or pickle with cloudpickle or dill."
                )
    steps: list[Step] = [(wire.guard,)] if any(map(is_incomplete, relatives)) else []
    if marks.aside and scheduler in marks.aside:
        steps.append((marks.transient, *marks.aside[scheduler]))
    return amend(reduced, state, steps)


def _is_function(value: object) -> bool:
    return isinstance(value, (types.FunctionType, functools.partial))


def _placeholder(attribute: str, function: object) -> MissingFunction:
    return MissingFunction(attribute, fingerprint(function))


def _replace(value: Any, matches: Callable[[Any], bool], replacement: Callable[[Any], Any]) -> Any:
    return wire.search_members(value, matches).replaced(lambda _, member: replacement(member))


def rebind(scheduler: LRScheduler, *, optimizer: Optimizer | None = None, **functions: Any) -> None:
    """Gives a loaded scheduler the functions that it was saved without, or another optimizer.

    Functions go by their constructor's keywords, such as `lr_lambda` or `scale_fn`, and reach
    nested schedulers too. Where several of those lack different functions under one keyword, pass
    a list with an entry for each. If anything is refused, nothing changes.
    """
    if not isinstance(scheduler, LRScheduler):
        raise TypeError(f"rebind() takes a scheduler, not {type(scheduler).__name__}")
    relatives = list(family(scheduler))
    changes = [c for name, given in functions.items() for c in _changes(relatives, name, given)]
    if optimizer is not None:
        _attach(relatives, optimizer)
    for member, attribute, value in changes:
        setattr(member, attribute, value)
    for member in relatives:
        if not any(map(missing_attributes, family(member))):
            wire.unguard(member)


def _attribute_for(member: LRScheduler, keyword: str) -> str | None:
    """The attribute that holds the function, present or missing, passed under this keyword."""
    for name, value in vars(member).items():
        named = keyword in (name, wire.KEYWORDS.get(name), name.lstrip("_"), name.strip("_")[:-1])
        if named and not isinstance(value, Guard) and any(map(callable, members(value))):
            return name
    missing = [name for name in missing_attributes(member) if name != "optimizer"]
    parameter = inspect.signature(type(member)).parameters.get(keyword)
    return missing[0] if parameter is not None and len(missing) == 1 else None


def _changes(relatives: list[LRScheduler], keyword: str, given: Any) -> list[tuple[Any, str, Any]]:
    if not members(given) or not all(map(callable, members(given))):
        raise TypeError(f"{keyword} must be a function, or a list of functions")
    holders = [(m, name) for m in relatives if (name := _attribute_for(m, keyword))]
    targets = [(m, name) for m, name in holders if name in missing_attributes(m)] or holders
    if not targets:
        lacking = {name for member in relatives for name in missing_attributes(member)}
        keywords = sorted(wire.KEYWORDS.get(name, name.lstrip("_")) for name in lacking)
        raise TypeError(
            f"{type(relatives[0]).__name__} has no function called {keyword}. "
            f"It lacks: {', '.join(keywords) or 'nothing'}."
        )
    per_target = [given] * len(targets)
    if len(targets) > 1 and isinstance(given, (list, tuple)) and len(given) == len(targets):
        per_target = list(given)
    elif len(targets) > 1 and len({_identity(getattr(*target)) for target in targets}) > 1:
        raise ValueError(
            f"{len(targets)} nested schedulers had different functions as {keyword}. "
            "Pass a list with an entry for each, in order."
        )
    return [
        (member, name, _filled(getattr(member, name), function, keyword))
        for (member, name), function in zip(targets, per_target)
    ]


def _identity(value: Any) -> tuple[object, ...]:
    return tuple(getattr(member, "fingerprint", id(member)) for member in members(value))


def _filled(current: Any, given: Any, keyword: str) -> Any:
    if not callable(given):
        if len(members(given)) != len(members(current)):
            raise ValueError(
                f"{keyword} has {len(members(given))} functions, and the scheduler needs "
                f"{len(members(current))}. Pass one for each parameter group."
            )
        if callable(current):
            return members(given)[0]
        return type(current)(given)
    missing = [member for member in members(current) if isinstance(member, MissingFunction)]
    if len({member.fingerprint for member in missing}) > 1:
        raise ValueError(
            f"the scheduler had different functions as {keyword}. Pass a list with all of them."
        )
    return _replace(current, lambda m: m in missing if missing else callable(m), lambda _: given)


def _attach(relatives: list[LRScheduler], optimizer: Optimizer) -> None:
    if not isinstance(optimizer, Optimizer):
        raise TypeError(f"optimizer must be a torch optimizer, not {type(optimizer).__name__}")
    groups = optimizer.param_groups
    rates = vars(relatives[0]).get("_last_lr", [group["lr"] for group in groups])
    if len(rates) != len(groups):
        raise ValueError(
            f"the scheduler drives {len(rates)} parameter groups and the optimizer has "
            f"{len(groups)}. Pass an optimizer with the same groups."
        )
    for member in relatives:
        member.optimizer = optimizer
    wire.track_steps(optimizer)
    # A new optimizer joins the schedule where it stands. One with restored state is there already.
    initial = next((m.base_lrs for m in relatives if "base_lrs" in vars(m)), None)
    for index, group in enumerate(groups):
        if "initial_lr" in group or initial is None:
            continue
        group["initial_lr"] = initial[index]
        if torch.is_tensor(group["lr"]):
            group["lr"].fill_(rates[index])
        else:
            group["lr"] = float(rates[index])
