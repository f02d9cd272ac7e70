"""Planning the load of each kind of target."""

from __future__ import annotations

import functools
import inspect
import operator
from collections.abc import Mapping, MutableMapping
from typing import Any

import torch
from torch.optim.lr_scheduler import LRScheduler

from .modules import plan_module
from .names import renames
from .plan import Pair, Plan, Slot, nothing_matches
from .ties import tied_entries
from .training import can_take, loads_in_torchs_way, plan_optimizer


def check_target(target: object) -> None:
    if not (isinstance(target, (torch.Tensor, MutableMapping)) or holds_targets(target)):
        raise TypeError(
            f"cannot load into a {type(target).__name__}. Pass something with state_dict and "
            "load_state_dict, a tensor, or a dict of these; the file comes second."
        )


def is_stateful(value: object) -> bool:
    has_methods = hasattr(value, "state_dict") and hasattr(value, "load_state_dict")
    return has_methods and not isinstance(value, type)


def holds_targets(value: Any, in_list: bool = False) -> bool:
    """Whether it is loaded in place. A list of plain tensors, such as of losses, is replaced."""
    if isinstance(value, torch.Tensor):
        return not in_list or isinstance(value, torch.nn.Parameter)
    if is_stateful(value) or isinstance(value, torch.Generator):
        return True
    if isinstance(value, MutableMapping):
        return any(holds_targets(item, in_list) for item in value.values())
    return isinstance(value, (list, tuple)) and any(holds_targets(item, True) for item in value)


def plan_any(plan: Plan, target: Any, given: Any, path: str) -> None:
    """`path` leads to the target from the outermost one, and ends with a dot."""
    is_training = isinstance(target, (LRScheduler, torch.amp.GradScaler))
    is_optimizer = isinstance(target, torch.optim.Optimizer) and loads_in_torchs_way(target)
    is_module = isinstance(target, torch.nn.Module)
    is_container = not is_stateful(target)
    if isinstance(target, torch.Tensor):
        _plan_tensor(plan, target, given, path[:-1] or "the tensor")
    elif isinstance(target, torch.Generator):
        _plan_generator(plan, target, given, path[:-1] or "the generator")
    elif is_container and isinstance(target, (list, tuple)) and isinstance(given, (list, tuple)):
        _plan_items(plan, target, dict(enumerate(target)), dict(enumerate(given)), path)
    elif (is_container or is_module or is_optimizer or is_training) and not isinstance(
        given, Mapping
    ):
        cure = (
            "Save its state_dict(), or run `fastmove convert`"
            if is_stateful(given)
            else "Check `select`"
        )
        plan.errors.append(
            f"The checkpoint has a {type(given).__name__} for {path[:-1] or 'the target'}, and not "
            f"a state dict. {cure}."
        )
    elif is_container:
        wanted = target if isinstance(target, Mapping) else dict(enumerate(target))
        _plan_items(plan, target, wanted, given, path)
    elif is_module:
        plan_module(plan, target, given, path)
    elif is_optimizer:
        plan_optimizer(plan, target, given, path)
    elif not is_training or can_take(plan, target, given, path):
        plan.wishes.append((given, None))
        plan.steps[2].append(functools.partial(_load_other, plan, target, given, path))


def _load_other(plan: Plan, target: Any, given: Any, path: str) -> None:
    takes_strict = (
        not plan.strict and "strict" in inspect.signature(target.load_state_dict).parameters
    )
    result = target.load_state_dict(given, **({"strict": False} if takes_strict else {}))
    plan.note(path, *(getattr(result, name, ()) for name in plan.keys._fields))


def _plan_tensor(plan: Plan, tensor: torch.Tensor, given: Any, name: str) -> None:
    plan.check_tensor(name, tensor, given)
    plan.slots.append(Slot(name, tensor, given))
    state = {name: given}
    plan.pairs.append(Pair(tensor, state, name))

    @torch.no_grad()
    def copy() -> None:
        tensor.copy_(state[name] if tensor.dim() else state[name].reshape(()))

    plan.steps[0].append(copy)


def _plan_generator(plan: Plan, generator: torch.Generator, given: Any, name: str) -> None:
    state = given.get_state() if isinstance(given, torch.Generator) else given
    plan.check_tensor(name, generator.get_state(), state)
    plan.wishes.append((state, torch.device("cpu")))
    plan.steps[2].append(lambda: generator.set_state(state.cpu()))


def _plan_items(
    plan: Plan, target: Any, wanted: Mapping[Any, Any], given: Mapping[Any, Any], path: str
) -> None:
    names = renames(given, wanted)
    state = {names.get(key, key): value for key, value in given.items()}
    state |= tied_entries(wanted, state)
    missing = [key for key in wanted if key not in state]
    unexpected = [key for key in state if key not in wanted]
    targets = {key for key, own in wanted.items() if holds_targets(own)}
    needed = (not path and targets) or wanted.keys()  # a step that matches is not yet a load
    if state.keys().isdisjoint(needed) and (wanted or given):
        plan.errors.append(nothing_matches(path, given, wanted))
        return
    plan.note(path, missing, unexpected)
    plan.refuse_names(path, missing, unexpected)
    for key, own in wanted.items():
        if key in state and key in targets:
            plan_any(plan, own, state[key], f"{path}{key}.")
        elif key in state and not isinstance(target, tuple):
            plan.wishes.append((state[key], None))
            plan.steps[3].append(functools.partial(operator.setitem, target, key, state[key]))
        elif key in state:
            plan.errors.append(f"{path}{key} cannot be replaced in a tuple. Use a list or a dict.")
