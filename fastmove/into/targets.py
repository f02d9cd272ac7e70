"""The kinds of object that are loaded in place, and planning the load of each."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Mapping, MutableMapping
from typing import Any

import torch
from torch.optim.lr_scheduler import LRScheduler

from ..tensors.containers import Search, instances_in, without_data
from .modules import plan_module
from .numpy_values import is_array, is_generator
from .plan import Pair, Plan, Slot, Stage
from .text_keys import fitted_to
from .training import check_scheduler_or_scaler, loads_in_torchs_way, plan_optimizer


def check_target(target: object) -> None:
    is_known = isinstance(target, (torch.Tensor, MutableMapping)) or is_owner(target)
    if not (
        is_known or Search(target, lambda p, v: bool(p) and is_target(v), target_items).holders()
    ):
        raise TypeError(
            f"cannot load into a {type(target).__name__}. Pass something with state_dict and "
            "load_state_dict, a tensor, or a dict of these; the file comes second."
        )


def is_stateful(value: object) -> bool:
    has_methods = hasattr(value, "state_dict") and hasattr(value, "load_state_dict")
    return has_methods and not isinstance(value, type)


def is_owner(value: object) -> bool:
    """Whether others depend on this very object, so that it can never be replaced."""
    return isinstance(value, (torch.nn.Parameter, torch.Generator)) or is_stateful(value)


def is_target(value: object) -> bool:
    return type(value) not in (dict, list, tuple) and (
        isinstance(value, torch.Tensor) or is_owner(value) or is_array(value) or is_generator(value)
    )


def target_items(value: Any) -> list[tuple[Any, Any]] | None:
    """Opens the containers in which targets are looked for. A named tuple of plain tensors is a
    value like any other."""
    if type(value) not in (dict, list, tuple) and is_stateful(value):
        return None
    if isinstance(value, (dict, MutableMapping)):
        return without_data(value.items())
    is_sequence = isinstance(value, (list, tuple))
    if type(value) in (list, tuple) or (is_sequence and any(map(is_owner, value))):
        return without_data(enumerate(value))
    return None


def plan_object(plan: Plan, target: Any, given: Any, path: str) -> None:
    """Plans a generator, or an object with a state dict. `path` ends with a dot."""
    is_training = isinstance(target, (LRScheduler, torch.amp.GradScaler))
    is_optimizer = isinstance(target, torch.optim.Optimizer) and loads_in_torchs_way(target)
    is_module = isinstance(target, torch.nn.Module)
    is_foreign = isinstance(given, Mapping) and id(target) not in plan.arrangers  # not a run's
    if isinstance(target, torch.optim.Optimizer) and is_foreign:
        modules = instances_in(plan.target, torch.nn.Module, target_items)
        if (given := fitted_to(target, given, modules)) is None:
            plan.errors.append(
                f"The parameter groups of {path[:-1]} hold other parameters than in the "
                "checkpoint. Group them as they were, or leave the optimizer out."
            )
            return
    if isinstance(target, torch.Generator):
        _plan_generator(plan, target, given, path[:-1] or "the generator")
    elif (is_module or is_optimizer or is_training) and not isinstance(given, Mapping):
        plan.refuse_as_state_dict(given, path)
    elif id(target) in plan.arrangers:
        arrange = plan.arrangers[id(target)]
        plan.to_materialize.append((given, None))
        plan.steps[Stage.OPTIMIZERS].append(lambda: _load_other(plan, target, arrange(given), path))
    elif is_module:
        plan_module(plan, target, given, path)
    elif is_optimizer:
        plan_optimizer(plan, target, given, path)
    elif not is_training or check_scheduler_or_scaler(plan, target, given, path):
        plan.to_materialize.append((given, None))
        plan.steps[Stage.OBJECTS].append(functools.partial(_load_other, plan, target, given, path))


def _load_other(plan: Plan, target: Any, given: Any, path: str) -> None:
    takes_strict = (
        not plan.strict and "strict" in inspect.signature(target.load_state_dict).parameters
    )
    result = target.load_state_dict(given, **({"strict": False} if takes_strict else {}))
    plan.note(path, *(getattr(result, name, ()) for name in plan.keys._fields))


def plan_tensor(plan: Plan, slot: Slot) -> None:
    name, tensor, given = slot.name, slot.tensor, slot.entry
    plan.check_tensor(name, tensor, given)
    plan.slots.append(slot)
    state = {name: given}
    plan.pairs.append(Pair(tensor, state, name))
    plan.steps[Stage.WEIGHTS].append(functools.partial(_copy_entry, tensor, state, name))


def _copy_entry(tensor: torch.Tensor, state: dict[str, Any], name: str) -> None:
    if state[name] is not tensor:  # or else its bytes have gone straight in
        with torch.no_grad():
            tensor.copy_(state[name] if tensor.dim() else state[name].reshape(()))


def _plan_generator(plan: Plan, generator: torch.Generator, given: Any, name: str) -> None:
    state = given.get_state() if isinstance(given, torch.Generator) else given
    plan.check_tensor(name, generator.get_state(), state)
    plan.to_materialize.append((state, torch.device("cpu")))
    plan.steps[Stage.OBJECTS].append(lambda: generator.set_state(state.cpu()))
