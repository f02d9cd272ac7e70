"""Giving memory to the tensors of a target that was built on the meta device.

Each tensor stays the object that it was, and only its contents are exchanged. So ties, optimizers
and attributes go on holding, and a failed load can exchange them back.
"""

from __future__ import annotations

import collections
import contextlib
from collections.abc import Hashable, Iterable, Iterator
from typing import Any

import torch
from torch.nn import Module

from .._compat import _torch
from ..errors import listed
from ..reading.deferred import view_of
from ..tensors.containers import ATOMS
from ..tensors.placement import Placement
from .plan import Plan
from .ties import is_plain, memory_of

_BOOKKEEPING = {*ATOMS, dict, collections.OrderedDict, set}


def meta_tensors(module: Module) -> Iterator[tuple[str, torch.Tensor]]:
    """A module's own tensors on the meta device, also attributes that no state dict has."""
    # A hook such as weight_norm's computes its attribute anew before each forward pass.
    attributes = {} if module._forward_pre_hooks else vars(module)
    if _BOOKKEEPING.issuperset(map(type, attributes.values())):  # the quick way for most modules
        attributes = {}
    for name, value in (*module._parameters.items(), *module._buffers.items(), *attributes.items()):
        if type(value) in _BOOKKEEPING:
            continue
        for item in value if isinstance(value, (list, tuple)) else [value]:
            if type(item) not in ATOMS and isinstance(item, torch.Tensor) and item.is_meta:
                yield name, item


def no_values_message(names: Iterable[str]) -> str:
    return (
        f"The checkpoint has no values for {listed(dict.fromkeys(names))}, which the target has on "
        "the meta device. Build a buffer or an attribute with its values: accelerate's "
        'init_empty_weights(), in place of torch.device("meta"), puts only parameters there. '
        "Build a new layer, such as another head, outside of either. Tie a tied weight again "
        "before the load (for transformers, with tie_weights())."
    )


def check_meta(plan: Plan) -> None:
    """New memory holds garbage, so each tensor that gets some must be sure to be filled."""
    if plan.errors and all(slot.entry is None for slot in plan.slots):
        return  # no key matches, and that is the cause to name
    slots = [slot for slot in plan.slots if slot.tensor.is_meta]
    held = {memory_of(slot.tensor) for slot in slots if slot.entry is not None}
    if names := [slot.name for slot in slots if memory_of(slot.tensor) not in held]:
        plan.errors.append(no_values_message(names))
    if names := [s.name for s in slots if plan.has_values(s.entry) and not is_plain(s.tensor)]:
        plan.errors.append(
            f"Only dense tensors can be allocated from the meta device, and not {listed(names)}, "
            "which may be lazy, sparse or sharded. Build them on a real device."
        )


@contextlib.contextmanager
def allocated(plan: Plan, placement: Placement) -> Iterator[set[torch.Tensor]]:
    """The target's meta tensors, with memory where `load` would put their entries. They share it
    as they shared their meta storages, and lose it again if the block fails."""
    slots = [slot for slot in plan.slots if slot.tensor.is_meta and is_plain(slot.tensor)]
    storages: dict[torch.UntypedStorage, torch.UntypedStorage] = {}
    for _, tensor, entry, *_ in slots:
        if plan.has_values(entry) and (old := tensor.untyped_storage()) not in storages:
            stored = plan.deferred.behind(entry)
            device = placement.device(stored.location) if stored else entry.device
            memory = torch.empty(old.nbytes(), dtype=torch.uint8, device=device)
            storages[old] = memory.untyped_storage()
    tensors = {slot.tensor for slot in slots if slot.tensor.untyped_storage() in storages}
    with contextlib.ExitStack() as undo:
        for tensor in tensors:
            with torch.inference_mode(False):  # where tensors would not count their changes
                contents = view_of(tensor).over(storages[tensor.untyped_storage()]).data
                contents.requires_grad_(tensor.requires_grad)  # `data` above reset its version
            _exchange(tensor, contents)
            undo.callback(_exchange, tensor, contents)
        yield tensors
        undo.pop_all()
    if not tensors:
        return
    _tie_again(plan.modules, tensors)
    for module in plan.modules:
        # cuDNN wants one block. An RNN sees to that only when its weights become other objects.
        if isinstance(module, torch.nn.RNNBase) and not tensors.isdisjoint(module.parameters()):
            module.flatten_parameters()


def _exchange(tensor: Any, contents: torch.Tensor) -> None:
    """Swaps what the two hold. `torch.utils.swap_tensors` would also swap class and attributes, and
    refuses an RNN's weights for their weak references."""
    _torch.swap_contents(tensor, contents)
    for name in ("_backward_hooks", "_post_accumulate_grad_hooks"):
        if hooks := getattr(tensor, name):
            setattr(tensor, name, hooks)  # which registers them with the new contents


def _tie_again(modules: list[Module], tensors: set[torch.Tensor]) -> None:
    """`init_empty_weights` makes two Parameters of a tied one. Training needs them to be one."""
    first: dict[Hashable, torch.nn.Parameter] = {}
    for module in modules:
        for name, own in list(module._parameters.items()):
            if own is not None and own in tensors:
                tied = first.setdefault((memory_of(own), type(own), own.requires_grad), own)
                if tied is not own:
                    module._parameters[name] = tied
