"""Finding the entries that have finite values beyond the range of the dtype that they get."""

from __future__ import annotations

from collections.abc import Iterable, Iterator

import torch

from ..reading.casts import copy_overflows, may_overflow
from .plan import Plan, Slot
from .ties import is_plain, values_of


def narrowed_slots(plan: Plan) -> list[Slot]:
    """The slots whose tensor has a dtype of smaller range than its entry."""
    slots = [slot for slot in plan.slots if _is_narrowed(plan, slot)]
    # A run keeps moments that were wider than their parameter, so only a converted one counts.
    converted = {slot.tensor for slot in slots}
    moments = (slot for slot in plan.moments if not plan.is_exact or slot.tensor in converted)
    return slots + [slot for slot in moments if _is_narrowed(plan, slot)]


def suspect_slots(plan: Plan) -> Iterator[Slot]:
    """The narrowed slots that still need a look after the writes. A write checks the floats that it
    converts, so those that passed are left out."""
    for slot in narrowed_slots(plan):
        stored = plan.deferred.behind(slot.entry)
        if not (stored and slot.are_floats()) or stored in plan.suspects:
            yield slot


def _is_narrowed(plan: Plan, slot: Slot) -> bool:
    own = slot.tensor.dtype
    if slot.is_guess or not plan.has_values(slot.entry) or (saved := slot.entry.dtype) == own:
        return False
    if slot.entry.is_quantized or slot.tensor.is_quantized or saved.is_complex or own.is_complex:
        return False
    if own.is_floating_point:
        return may_overflow(saved if saved.is_floating_point else torch.float64, own)
    return own != torch.bool and saved != torch.bool


def overflowing(plan: Plan, slots: Iterable[Slot], checksum: bool) -> list[str]:
    """The names of the slots that do overflow. An entry that is still in the file is read."""
    names = []
    for slot in slots:
        entry = slot.entry.to_local() if hasattr(slot.entry, "to_local") else slot.entry
        if is_plain(entry) and entry.numel():
            values = values_of(plan.deferred, entry, checksum).cpu().reshape(-1)
            names += [slot.name] * _overflows(values, slot.tensor.dtype)
    return names


def _overflows(values: torch.Tensor, dtype: torch.dtype) -> bool:
    if not (dtype.is_floating_point and values.is_floating_point()):
        values = values.double()
    if dtype.is_floating_point:
        return copy_overflows(values, torch.empty_like(values, dtype=dtype))
    limits = torch.iinfo(dtype)
    return not limits.min <= values.min().item() <= values.max().item() <= limits.max
