"""A rule maps an object to a reduce value. One set serves every pickler."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from ..._compat import _torch
from ..._wire.marks import may_be_marked
from . import devices, distributions, modules, objects, optimizers, scalers, schedulers, tensors
from .context import Context, Root

Rule = Callable[[Any, Context], Any]

_EXACT: dict[type, Rule] = {
    torch.Tensor: tensors.reduce_bare,
    torch.nn.Parameter: tensors.reduce_bare,
    torch.UntypedStorage: tensors.reduce_storage,
    torch.TypedStorage: tensors.reduce_typed_storage,
    torch.device: devices.reduce_device,
    torch.Generator: devices.reduce_generator,
    _torch.WrappedHook: modules.reduce_wrapped_hook,
}
_INHERITED: dict[type, Rule] = {
    torch.Tensor: tensors.reduce_any,
    torch.nn.Module: modules.reduce_module,
    torch.optim.Optimizer: optimizers.reduce_optimizer,
    torch.optim.lr_scheduler.LRScheduler: schedulers.reduce_scheduler,
    torch.amp.GradScaler: scalers.reduce_scaler,
    _torch.InverseTransform: distributions.reduce_inverse,
}

# Types that may come out of any __getstate__ unannounced.
BASIC_TYPES = tuple(_EXACT)


def rule_for(cls: type) -> Rule | None:
    if cls in _EXACT:
        return _EXACT[cls]
    rule = next((_INHERITED[base] for base in cls.__mro__ if base in _INHERITED), None)
    if Root in cls.__mro__:
        return objects.inside_root(rule or objects.reduce_object)
    if rule is None and modules.is_compile_context(cls):
        return modules.reduce_compile_context
    if rule is None and may_be_marked(cls):
        return objects.reduce_object
    return rule
