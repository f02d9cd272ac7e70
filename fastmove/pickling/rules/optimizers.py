"""Optimizers: everything that they hold, not only the three fields that torch saves."""

from __future__ import annotations

from typing import Any

from torch.optim import Optimizer

from ..._wire import marks
from ..._wire import training as wire
from ..._wire.objects import blank_named
from .context import Context
from .objects import amend, overrides, reserving_ids, state_of
from .transients import blank_out, slots_of, without_marked


def reduce_optimizer(optimizer: Optimizer, context: Context) -> Any:
    """The rule for optimizers: adds the attributes and hooks that torch drops. A scheduler's
    wrapper around `step` cannot be pickled, so it is left out and made again on loading."""
    reduced = context.stock_reduce(optimizer)
    if isinstance(reduced, str):
        return reduced
    cls = type(optimizer)
    if getattr(context.pickle_module, "__name__", "") == "dill" and cls.__module__.startswith(
        "torch.optim."
    ):
        # torch.optim deletes the names of its submodules, so dill would copy the class, and fail.
        reduced = (blank_named, (cls.__module__, cls.__qualname__), *reduced[2:])
    state = state_of(reduced)
    attributes = blank_out(dict(vars(optimizer)), marks.marked(optimizer))
    steps = reserving_ids(value for name, value in attributes.items() if _is_hooks(name))

    step = attributes.get("step")
    tracked = hasattr(step, "_wrapped_by_lr_sched")
    if tracked:
        steps.append((wire.track_steps,))
    if any(group.get("capturable") for group in attributes.get("param_groups") or ()):
        steps.append((wire.settle_capturable,))

    state = without_marked(optimizer, state, context, reduced[1])
    if isinstance(state, dict):
        if _is_scheduler_wrapper(step, optimizer):
            del attributes["step"]
            state = {name: value for name, value in state.items() if value is not step}
        if not overrides(type(optimizer), Optimizer, "__getstate__", "__reduce__"):
            state = {**state, **_extras(optimizer, attributes, state, context)}
            slots = blank_out(slots_of(optimizer), marks.marked(optimizer))
            steps += [(setattr, *slot) for slot in _extras(optimizer, slots, {}, context).items()]
        elif tracked and "_opt_called" in attributes:
            steps.append((setattr, "_opt_called", True))
    return amend(reduced, state, steps)


def _is_hooks(name: str) -> bool:
    return name.startswith("_optimizer_") and name.endswith("_hooks")


def _is_scheduler_wrapper(step: Any, optimizer: Optimizer) -> bool:
    """Whether `step` is a scheduler's wrapper, and not a user's that functools.wraps made alike."""
    return (
        hasattr(step, "_wrapped_by_lr_sched")
        and getattr(step, "__wrapped__", None) is type(optimizer).step
    )


def _extras(
    optimizer: Optimizer, attributes: dict[str, Any], saved: dict[str, Any], context: Context
) -> dict[str, Any]:
    """What stock pickling drops. It never failed a dump there, so it only warns here."""

    def keep(value: object, name: str) -> bool:
        if context.can_pickle(value, optimizer):
            return True
        context.warn(
            f"{type(optimizer).__name__}.{name} cannot be pickled and is left out. Set it again "
            "after loading, and mark it with fastmove.transient() to silence this warning."
        )
        return False

    extras = {}
    for name, value in attributes.items():
        if name in saved or (_is_hooks(name) and value is None):  # torch makes an empty table
            continue
        if _is_hooks(name):
            kept = {key: hook for key, hook in value.items() if keep(hook, f"{name}[{key}]")}
            # The table itself if possible: a saved handle refers to it.
            extras[name] = value if len(kept) == len(value) else type(value)(kept)
        elif keep(value, name):
            extras[name] = value
    return extras
