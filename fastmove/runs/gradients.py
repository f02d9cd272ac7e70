"""Pending gradients, so that a save may fall inside an accumulation."""

from __future__ import annotations

import sys
from collections.abc import Callable, Mapping
from typing import Any

import torch

from ..into.renames import target_keys
from ..reading.casts import may_overflow
from ..tensors.containers import dotted
from .state import StateParts

_LAYOUT = "_partial_reduce_output_layout"  # with which torch 2.16 describes half-reduced gradients


def captured(parts: StateParts) -> dict[str, Any]:
    groups, records = _find_fsdp(parts)
    _await_fsdp(groups)
    kinds: dict[str, dict[str, Any]] = {
        "gradients": {name: p.grad for name, p in parts.distinct_parameters().items()},
        "unreduced": {name: _pending_in(record) for name, record in records.items()},
        "half_reduced_layouts": {name: _layout_of(group) for name, group in groups.items()},
        "half_reduced": {name: group._partial_reduce_output for name, group in groups.items()},
    }
    return {
        kind: {name: grad for name, grad in grads.items() if grad is not None}
        for kind, grads in kinds.items()
    }


def plan(
    parts: StateParts, extras: Mapping[str, Any], lost: list[str]
) -> Callable[[StateParts], None]:
    """Returns a function that puts the saved gradients back. It takes the state's parts as they are
    after the load, which may replace tensors.

    Gradients that have no place in the state are added to `lost`.
    """
    groups, records = _find_fsdp(parts)
    # A tensor outside of any module may be missing now, and arrive with the load.
    inside = tuple(f"{dotted(path)}." for path in (*parts.modules, *parts.optimizers))
    placed = parts.find(extras["gradients"])
    strays = (name for name in extras["gradients"] if name not in placed)
    lost += (f"the pending gradient of {name}" for name in strays if name.startswith(inside))
    unreduced = _matched(extras["unreduced"], records, lost)
    sums = _matched(extras.get("half_reduced", {}), groups, lost)
    layouts = _matched(extras.get("half_reduced_layouts", {}), groups, [])
    for name in [name for name in sums if hasattr(groups.get(name), _LAYOUT) != (name in layouts)]:
        lost.append(
            f"the half-reduced gradients of {name}, which another version of torch laid out"
        )
        del sums[name]
    names = {id(record): name for name, record in records.items()}

    def put_back(now: StateParts) -> None:
        _await_fsdp(groups)
        owners = now.find(saved := extras["gradients"])
        gradients = {id(owners[name]): grad for name, grad in saved.items() if name in owners}
        for parameter in now.parameters.values():
            if (grad := gradients.get(id(parameter))) is not None:
                grad = grad.to(parameter.device, _grad_dtype(parameter))
            parameter.grad = grad
        for name, group in groups.items():
            _put_back_unreduced(group, [unreduced.get(names[id(r)]) for r in group.fsdp_params])
            group._partial_reduce_output = sums[name].to(group.device) if name in sums else None
            if hasattr(group, _LAYOUT):
                places = layouts.get(name, {}).items()
                setattr(group, _LAYOUT, {group.fsdp_params[i]: place for i, place in places})

    return put_back


def narrowed(parts: StateParts, extras: Mapping[str, Any]) -> dict[str, Any]:
    """The saved gradients that may overflow, each with the dtype that it will get."""
    saved = extras["gradients"]
    return {
        f"{name}.grad": (saved[name], dtype)
        for name, parameter in parts.find(saved).items()
        if (dtype := _grad_dtype(parameter)) and may_overflow(saved[name].dtype, dtype)
    }


def _grad_dtype(parameter: torch.Tensor) -> torch.dtype | None:
    """The dtype of the parameter's gradient. None means any."""
    return getattr(parameter, "grad_dtype", parameter.dtype)


def _put_back_unreduced(group: Any, gradients: list[torch.Tensor | None]) -> None:
    """Up to torch 2.14 FSDP2 has an attribute for unreduced gradients. In 2.16 they are the `grad`
    of the gathered parameters, which exist only once they have been gathered."""
    kinds = (getattr(type(each), "unsharded_accumulated_grad", None) for each in group.fsdp_params)
    is_in_grad = any(isinstance(kind, property) for kind in kinds)
    if is_in_grad and any(grad is not None for grad in gradients):
        group.lazy_init()
        group.unshard()
        group.wait_for_unshard()
    for record, grad in zip(group.fsdp_params, gradients):
        grad = None if grad is None else grad.to(record.device)
        if hasattr(record, "_unsharded_param"):
            record._unsharded_param.grad = grad if is_in_grad else None
        if not is_in_grad:
            record.unsharded_accumulated_grad = grad
    if is_in_grad:
        group.reshard()


def _matched(
    given: Mapping[str, Any], wanted: Mapping[str, Any], lost: list[str]
) -> dict[str, Any]:
    names = target_keys(given, wanted)
    found = {names.get(name, name): value for name, value in given.items()}
    lost += (f"the pending gradient of {name}" for name in found if name not in wanted)
    return found


def _find_fsdp(parts: StateParts) -> tuple[dict[str, Any], dict[str, Any]]:
    """FSDP2's groups of parameters, and its record of each parameter, by module name and number.

    While reduction is switched off, pending gradients are in these and not in `grad`: in the
    records under `set_requires_gradient_sync(False)`, and half reduced in the groups under HSDP's
    `set_requires_all_reduce(False)`.
    """
    groups: dict[str, Any] = {}
    records: dict[str, Any] = {}
    if not (fsdp := sys.modules.get("torch.distributed.fsdp")):
        return groups, records
    for path, part in parts.modules.items():
        for name, module in part.named_modules(prefix=dotted(path)):
            if isinstance(module, fsdp.FSDPModule):
                state = module._get_fsdp_state()
                own = getattr(state, "_fsdp_param_groups", None) or [state._fsdp_param_group]
                own = [group for group in own if group]
                groups |= {f"{name}.{number}": group for number, group in enumerate(own)}
                inner = (record for group in own for record in group.fsdp_params)
                records |= {f"{name}.{number}": record for number, record in enumerate(inner)}
    return groups, records


def _await_fsdp(groups: Mapping[str, Any]) -> None:
    """FSDP2 reduces gradients on streams of its own. After `set_is_last_backward(False)`, backward
    returns without having made the current stream wait for those."""
    for group in groups.values():
        for name in ("reduce_scatter_stream", "all_reduce_stream"):
            if stream := getattr(group.comm_ctx, name, None):  # made by the first forward
                group.device_handle.current_stream().wait_stream(stream)
        for record in group.fsdp_params:
            if record.grad_offload_event is not None:  # its gradient is on the way to the host
                record.grad_offload_event.synchronize()


def _pending_in(record: Any) -> torch.Tensor | None:
    if record.unsharded_accumulated_grad is not None:
        return record.unsharded_accumulated_grad
    return getattr(getattr(record, "_unsharded_param", None), "grad", None)


def _layout_of(group: Any) -> dict[int, Any] | None:
    """Where each parameter lies in the half-reduced gradient, by its position in the group."""
    layout = getattr(group, _LAYOUT, None) or {}
    return {group.fsdp_params.index(record): place for record, place in layout.items()} or None
