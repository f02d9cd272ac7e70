"""Optimizers, gradient scalers and learning-rate schedulers."""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NoReturn

import torch
from torch.optim.lr_scheduler import LRScheduler

from ..errors import warn
from ..tensors.containers import Search, all_items
from .session import Session


def track_steps(optimizer: torch.optim.Optimizer) -> None:
    """Wraps `step` as a scheduler's constructor does. Schedulers warn if the wrapper is gone."""
    if hasattr(optimizer.step, "_wrapped_by_lr_sched"):
        return
    reference, patched = weakref.ref(optimizer), vars(optimizer).get("step")

    @functools.wraps(type(optimizer).step)
    def step(*args: Any, **kwargs: Any) -> Any:
        live: Any = reference()
        live._opt_called = True
        return patched(*args, **kwargs) if patched else type(live).step(live, *args, **kwargs)

    vars(step)["_wrapped_by_lr_sched"] = True
    vars(optimizer)["step"] = step


def settle_capturable(optimizer: torch.optim.Optimizer) -> None:
    groups = [
        group
        for group in optimizer.param_groups
        if group.get("capturable") and any(parameter.is_cpu for parameter in group["params"])
    ]
    if not groups:
        return
    warn(
        f"{type(optimizer).__name__} was saved with capturable=True, which the CPU does not "
        "support, so it is loaded with capturable=False."
    )
    for group in (*groups, optimizer.defaults):
        group["capturable"] = False
        # The foreach path takes tensors as hyperparameters only when it is capturable.
        if group.get("foreach") and any(
            map(torch.is_tensor, (group["lr"], *group.get("betas", ())))
        ):
            group["foreach"] = False


def settle_scaler(scaler: torch.amp.GradScaler, session: Session) -> None:
    scale = vars(scaler).get("_scale")
    if scale is not None:
        scaler._device = scale.device.type
    else:
        scaler._device = session.placement.follow(str(scaler._device), always=True).type


class MissingFunction:
    """Stands for a function that a scheduler was saved without.

    The fingerprint keeps two schedules that differ only in that function from hashing alike.
    """

    # Out of __dict__, which LambdaLR.load_state_dict would copy onto a real function.
    __slots__ = ("__dict__", "attribute", "fingerprint")

    def __init__(self, attribute: str, fingerprint: str) -> None:
        self.attribute = attribute
        self.fingerprint = fingerprint

    def __call__(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise _incomplete(self.attribute)

    def __reduce__(self) -> tuple[Any, ...]:
        return MissingFunction, (self.attribute, self.fingerprint)

    def __repr__(self) -> str:
        return f"<function missing from {self.attribute}: see fastmove.rebind>"


def _incomplete(attribute: str) -> RuntimeError:
    keyword = KEYWORDS.get(attribute, attribute.lstrip("_"))
    return RuntimeError(
        f"this scheduler was saved without its {attribute}. "
        f"Call fastmove.rebind(scheduler, {keyword}=...) before stepping it."
    )


# Attributes of torch's schedulers that are not named after their constructor's keyword.
KEYWORDS = {"lr_lambdas": "lr_lambda", "_scale_fn_custom": "scale_fn"}


def search_members(value: Any, is_wanted: Callable[[Any], bool]) -> Search:
    """Among what a scheduler's attribute holds, directly or in plain dicts, lists and tuples."""
    return Search(value, lambda _, each: _items(each) is None and is_wanted(each), _items)


def _items(value: Any) -> Iterable[tuple[Any, Any]] | None:
    return all_items(value) if type(value) in (dict, list, tuple) else None


def members(value: Any) -> list[Any]:
    return search_members(value, lambda _: True).values


def family(scheduler: LRScheduler) -> Iterator[LRScheduler]:
    """A scheduler and all those nested in it."""
    found = [scheduler]
    for member in found:
        yield member
        for value in members(list(vars(member).values())):
            if isinstance(value, LRScheduler) and not any(value is other for other in found):
                found.append(value)


def missing_attributes(scheduler: LRScheduler) -> list[str]:
    return [
        name
        for name, value in vars(scheduler).items()
        if (name == "optimizer" and value is None)
        or any(isinstance(member, MissingFunction) for member in members(value))
    ]


class Guard:
    """Shadows a method of a scheduler that is incomplete.

    `step` changes counters before it calls any function, so it has to be stopped at the door.
    `state_dict` is shadowed only to keep the guards out of its result.
    """

    METHODS = ("step", "state_dict")

    def __init__(self, scheduler: LRScheduler, method: str) -> None:
        self.scheduler = scheduler
        self.method = method

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        scheduler = self.scheduler
        missing = [name for member in family(scheduler) for name in missing_attributes(member)]
        if missing and self.method == "step":
            raise _incomplete(missing[0])
        unguard(scheduler)
        try:
            return getattr(scheduler, self.method)(*args, **kwargs)
        finally:
            if missing:
                guard(scheduler)


def guard(scheduler: LRScheduler) -> None:
    vars(scheduler).update({method: Guard(scheduler, method) for method in Guard.METHODS})


def unguard(scheduler: LRScheduler) -> None:
    for method in Guard.METHODS:
        if isinstance(vars(scheduler).get(method), Guard):
            del vars(scheduler)[method]
