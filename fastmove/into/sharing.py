"""Targets that cannot take their entries as they stand.

A program may start with `best = model.state_dict()`, which shares the model's memory, or with
`best = torch.tensor(0)`, and later have a copy or a float there. Such a tensor stays the object
that it is, and gets memory of its own in the saved dtype. Only the target and the checkpoint decide
this, and never whether something else refers to a tensor.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch

from .plan import Plan, Slot
from .ties import extent_of, has_memory, is_plain, memory_of, overlapping


def plan_renewals(plan: Plan) -> dict[torch.Tensor, torch.dtype]:
    """The tensors that need new memory, each with its dtype. Any other whose dtype is not its
    entry's keeps it, as the program's choice, and goes into `plan.rounded` if that loses digits."""
    if not (plan.is_exact or any(slot.adapts for slot in plan.slots)):
        return {}
    first: dict[int, Slot] = {}  # for each object
    for slot in sorted(plan.slots, key=lambda slot: (slot.is_loose, not _is_trained(slot.tensor))):
        if _is_comparable(plan, slot):
            first.setdefault(id(slot.tensor), slot)
    slots = list(first.values())
    apart = {id(slot.tensor) for slot in _saved_apart(slots)}
    differing = [slot for slot in slots if slot.tensor.dtype != slot.entry.dtype]
    is_converted = any(_is_trained(slot.tensor) for slot in differing)  # as by model.half()
    # A loose tensor may be a converted model's `p.detach()`, which nothing about it shows. With
    # memory of its own it would no longer fill that model, nor follow its training. So a float
    # keeps its dtype, unless it is a lone number, such as a best loss.
    conversions = {
        (s.tensor.dtype, s.entry.dtype) for s in differing if s.is_loose and s.tensor.dim()
    }

    def keeps_dtype(slot: Slot) -> bool:
        if _is_trained(slot.tensor) or slot.is_view:
            return True
        is_converted_alike = (slot.tensor.dtype, slot.entry.dtype) in conversions
        return slot.are_floats() and (is_converted_alike if slot.is_loose else is_converted)

    renewed = {}
    for slot in slots:
        own, saved = slot.tensor.dtype, slot.entry.dtype
        dtype = own if own == saved or keeps_dtype(slot) else saved
        if (slot.adapts or plan.is_exact) and (dtype != own or id(slot.tensor) in apart):
            renewed[slot.tensor] = dtype
        is_wider = dtype.itemsize > saved.itemsize and torch.can_cast(saved, dtype)
        if dtype != saved and not is_wider:
            plan.rounded.append(slot.name)
    return renewed


def _is_trained(tensor: torch.Tensor) -> bool:
    return tensor.requires_grad or isinstance(tensor, torch.nn.Parameter)


def _is_comparable(plan: Plan, slot: Slot) -> bool:
    tensor, entry = slot.tensor, slot.entry
    return (
        not slot.is_guess
        and is_plain(tensor)
        and is_plain(entry)
        and plan.has_values(entry)
        and tensor.shape == entry.shape
        and not (tensor.is_meta or tensor.is_quantized or entry.is_quantized)
    )


def _saved_apart(slots: list[Slot]) -> Iterator[Slot]:
    """The slots whose tensor overlaps an earlier one, or itself, as its entry does not."""
    slots = [slot for slot in slots if has_memory(slot.tensor)]
    for first, *others in overlapping([extent_of(slot.tensor) for slot in slots]):
        yield from (slots[i] for i in others if not _lie_alike(slots[first], slots[i]))
    for slot in slots:
        if any(step == 0 and n > 1 for step, n in zip(slot.tensor.stride(), slot.tensor.shape)):
            yield slot


def _lie_alike(first: Slot, second: Slot) -> bool:
    """Whether the two lie to each other in the target as their entries do in the checkpoint."""
    if memory_of(first.tensor) == memory_of(second.tensor):
        return memory_of(first.entry) == memory_of(second.entry)
    if first.entry.untyped_storage() is not second.entry.untyped_storage():
        return False
    starts = [slot.entry.storage_offset() * slot.entry.element_size() for slot in (first, second)]
    saved = (starts[1] - starts[0]) / first.entry.element_size()
    own = (second.tensor.data_ptr() - first.tensor.data_ptr()) / first.tensor.element_size()
    return saved == own and all(s.tensor.stride() == s.entry.stride() for s in (first, second))


@contextlib.contextmanager
def renewed(dtypes: dict[torch.Tensor, torch.dtype]) -> Iterator[None]:
    """Gives each tensor new memory, and its old memory back if the block fails."""
    with contextlib.ExitStack() as undo:
        for tensor, dtype in dtypes.items():
            undo.callback(setattr, tensor, "data", tensor.data)
            tensor.data = torch.empty_like(tensor, dtype=dtype)
        yield
        undo.pop_all()


def fill_arrays(
    arrays: Sequence[tuple[Any, Any, Callable[[Any], None]]], slots: list[Slot]
) -> None:
    """Fills each NumPy array from its entry, after the tensors. One that overlaps a tensor or an
    earlier array, and has not got its values that way, is replaced."""
    tensors = [slot.tensor for slot in slots if arrays and has_memory(slot.tensor)]
    extents = [*map(extent_of, tensors), *(_extent_of_array(array) for array, _, _ in arrays)]
    for group in overlapping(extents):
        for index in (index for index in group if index >= len(tensors)):
            array, entry, put = arrays[index - len(tensors)]
            if index == group[0]:
                array[...] = entry
            elif array.tobytes() != entry.tobytes():
                put(entry)


def _extent_of_array(array: Any) -> tuple[str, int, int]:
    reaches = [(n - 1) * step for n, step in zip(array.shape, array.strides) if array.size]
    start = array.__array_interface__["data"][0] + sum(r for r in reaches if r < 0)
    return "cpu", start, sum(map(abs, reaches)) + array.itemsize
