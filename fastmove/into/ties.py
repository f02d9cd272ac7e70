"""Where a tensor's memory lies, and tied weights: the very same memory under several names."""

from __future__ import annotations

import collections
import hashlib
from collections.abc import Hashable, Iterator, Mapping
from typing import Any

import torch

from ..reading.deferred import Deferred, Stored, view_of
from ..tensors.views import View, signs_of
from .plan import Plan, Slot

Extent = tuple[str, int, int]  # a device, an address and a size in bytes
STOCK_TYPES = frozenset((torch.Tensor, torch.nn.Parameter))


def is_plain(value: Any) -> bool:
    """Whether it is a dense tensor that is nothing more than a view of its own storage."""
    is_stock = type(value) in STOCK_TYPES or (
        isinstance(value, torch.Tensor)
        and type(value).__torch_dispatch__ is torch.Tensor.__torch_dispatch__
        and not torch.nn.parameter.is_lazy(value)
    )
    return is_stock and value.layout is torch.strided and not value.is_nested


def has_memory(tensor: torch.Tensor) -> bool:
    return is_plain(tensor) and not tensor.is_meta and tensor.numel() > 0


def bytes_spanned(tensor: torch.Tensor) -> int:
    if tensor.is_contiguous():
        return tensor.nbytes
    return View(tensor.dtype, tensor.shape, tensor.stride(), 0, 0).reach()


def extent_of(tensor: torch.Tensor) -> Extent:
    return str(tensor.device), tensor.data_ptr(), bytes_spanned(tensor)


def overlapping(extents: list[Extent]) -> Iterator[list[int]]:
    """The indices of the extents, in groups that share memory. Each group is in ascending order."""
    group: list[int] = []
    end = "", 0
    for index in sorted(range(len(extents)), key=extents.__getitem__):
        device, address, size = extents[index]
        if group and (device, address) >= end:
            yield sorted(group)
            group = []
        group.append(index)
        end = max(end, (device, address + size))
    if group:
        yield sorted(group)


def memory_of(tensor: torch.Tensor) -> Hashable:
    """A key that is equal for tied tensors. They need not be one object: `state_dict` detaches
    each, and accelerate's `init_empty_weights` wraps a Parameter anew whenever it is assigned."""
    if not is_plain(tensor) or not tensor.numel():
        return id(tensor)
    # A meta tensor has no address, but its storage has an identity.
    place = (
        (tensor.untyped_storage(), tensor.storage_offset()) if tensor.is_meta else tensor.data_ptr()
    )
    return tensor.device, place, tensor.dtype, tensor.shape, tensor.stride(), signs_of(tensor)


def tied_entries(wanted: Mapping[Any, Any], state: Mapping[Any, Any]) -> dict[Any, Any]:
    """Entries for the keys that the state lacks only because it has a tied weight once."""
    if wanted.keys() <= state.keys():
        return {}
    memory = {key: memory_of(own) for key, own in wanted.items() if isinstance(own, torch.Tensor)}
    written = {place: state[key] for key, place in memory.items() if key in state}
    lacking = ((key, place) for key, place in memory.items() if key not in state)
    return {key: written[place] for key, place in lacking if place in written}


def check_ties(plan: Plan, checksum: bool) -> None:
    """Refuses tied tensors whose entries differ: whichever came last would win silently."""
    groups: dict[Hashable, list[Slot]] = collections.defaultdict(list)
    for slot in plan.slots:
        if not slot.is_guess and is_plain(slot.entry) and plan.has_values(slot.entry):
            groups[memory_of(slot.tensor)].append(slot)
    for first, *others in groups.values():
        for other in others:
            if not _agree(plan.deferred, first, other, checksum):
                plan.errors.append(
                    f"{first.name} and {other.name} are tied in the target, and differ in the "
                    "checkpoint. Build the target without that tie (for transformers, with "
                    "tie_word_embeddings=False), or give one of them a tensor of its own."
                )


def _agree(deferred: Deferred, first: Slot, second: Slot, checksum: bool) -> bool:
    """Whether both entries would leave the same bytes in the target."""
    entries = first.entry, second.entry
    stored = [found for entry in entries if (found := deferred.behind(entry))]
    if memory_of(entries[0]) == memory_of(entries[1]):
        return True
    # Copies of one weight are the usual case, and those can be compared without holding them.
    is_alike = len(stored) == 2 and view_of(entries[0]) == view_of(entries[1])
    if is_alike and _digest(stored[0], checksum) == _digest(stored[1], checksum):
        return True
    values = [values_of(deferred, entry, checksum) for entry in entries]
    if values[0].is_quantized or values[1].is_quantized:
        return torch.equal(*(value.dequantize() for value in values))
    dense = (torch.empty(v.shape, dtype=first.tensor.dtype, device="cpu").copy_(v) for v in values)
    return torch.equal(*(value.view(-1).view(torch.uint8) for value in dense))


def _digest(stored: Stored, checksum: bool) -> bytes:
    digest = hashlib.sha256()
    for part in stored.spans.parts([stored.number], checksum):
        digest.update(part.data)
    return digest.digest()


def values_of(deferred: Deferred, entry: torch.Tensor, checksum: bool) -> torch.Tensor:
    stored = deferred.behind(entry)
    return (view_of(entry).over(stored.read(checksum)) if stored else entry).detach()
