"""Planning the load of optimizers, schedulers and gradient scalers."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch
from torch.optim import Optimizer

from ..errors import warn
from ..reading.deferred import view_of
from .plan import Pair, Plan, Slot, Stage
from .writes import has_layout

# The state of torch's own optimizers that has one element for each of its parameter's.
_ELEMENTWISE = {
    *("acc_delta", "ax", "exp_avg", "exp_avg_sq", "exp_inf", "grad_avg", "max_exp_avg_sq"),
    *("momentum_buffer", "prev", "square_avg", "step_size", "sum", "variance"),
}


def is_optimizers_state(value: Any) -> bool:
    """Whether it has the form of torch's `Optimizer.state_dict()`."""
    return isinstance(value, dict) and "param_groups" in value and "state" in value


def plan_optimizer(plan: Plan, optimizer: Optimizer, given: Mapping[Any, Any], path: str) -> None:
    """State goes into the tensors that the optimizer has, or else to its parameter's device."""
    if not given.keys() >= {"state", "param_groups"}:
        plan.errors.append(plan.nothing_matches(path, given, ["state", "param_groups"]))
        return
    groups = given["param_groups"], optimizer.param_groups
    theirs, ours = ([len(group["params"]) for group in each] for each in groups)
    if theirs != ours:
        plan.errors.append(
            f"The parameter groups of {path[:-1] or 'the optimizer'} have {theirs} parameters in "
            f"the checkpoint, and {ours} in the target."
        )
        return
    is_torchs = type(optimizer).__module__.startswith("torch.optim.")
    states = dict(given["state"])
    for number, parameter in zip(*((p for g in each for p in g["params"]) for each in groups)):
        if type(states.get(number)) is not dict:
            continue
        state = states[number] = dict(states[number])
        for key, value in state.items():
            if is_torchs and key in _ELEMENTWISE and isinstance(value, torch.Tensor):
                plan.check_tensor(f"{path}state.{number}.{key}", parameter, value)
            if is_cast := key != "step" and parameter.is_floating_point():
                plan.moments.append(Slot(f"{path}state.{number}.{key}", parameter, value))
            if parameter.is_meta and plan.has_values(value):
                plan.slots.append(Slot(f"the parameter of {path}state.{number}", parameter))
            if not (stored := plan.deferred.behind(value)):
                plan.to_materialize.append((value, parameter.device))
                continue
            # torch leaves a step as it is, so one that was saved from the host stays there.
            is_on_host = key == "step" and stored.location == "cpu"
            device = torch.device("cpu") if is_on_host else parameter.device
            dtype = parameter.dtype if is_cast else value.dtype
            own = optimizer.state.get(parameter, {}).get(key)
            if (
                type(own) is type(value) is torch.Tensor
                and (own.dtype, own.device, own.shape) == (dtype, device, value.shape)
                and own.layout is torch.strided
                and has_layout(own, view_of(value))
            ):
                plan.pairs.append(Pair(own, state, key, device, is_replaced=True))
            else:
                plan.to_materialize.append((value, device))
    numbers = {number for group in groups[0] for number in group["params"]}
    rest = [value for k, value in states.items() if k not in numbers or type(value) is not dict]
    plan.to_materialize.append(
        ([rest, *(value for k, value in given.items() if k != "state")], None)
    )
    arranged = {**given, "state": states, "param_groups": list(map(_with_range, groups[0]))}
    plan.steps[Stage.OPTIMIZERS].append(lambda: optimizer.load_state_dict(arranged))


def _with_range(group: Mapping[str, Any]) -> Mapping[str, Any]:
    """The group with its parameters' numbers as a range, if they are consecutive. torch searches
    them once for each tensor, which in a list takes quadratic time."""
    numbers = group["params"]
    first = numbers[0] if numbers and type(numbers[0]) is int else 0
    run = range(first, first + len(numbers))
    return {**group, "params": run} if numbers == list(run) else group


def loads_in_torchs_way(optimizer: Optimizer) -> bool:
    method = getattr(optimizer.load_state_dict, "__func__", None)
    return (
        method is Optimizer.load_state_dict and not optimizer._optimizer_load_state_dict_pre_hooks
    )


def check_scheduler_or_scaler(plan: Plan, target: Any, given: Mapping[Any, Any], path: str) -> bool:
    """A scheduler or a scaler would take any state silently. Returns whether to load it."""
    wanted = target.state_dict()
    if isinstance(target, torch.amp.GradScaler) and bool(wanted) != bool(given):
        cause = "is disabled, as it is without its device" if given else "was saved while disabled"
        text = f"The gradient scaler {cause}, so its scale is not restored."
        if plan.strict:
            plan.errors.append(
                f"{text} Make it with the same `enabled` as the saved one (device='cpu' needs no "
                "GPU), or go on without it by passing strict=False."
            )
        else:
            warn(text)
        plan.note(path, wanted, given)
        return False
    if wanted and wanted.keys().isdisjoint(given):
        plan.errors.append(plan.nothing_matches(path, given, wanted))
    return True
