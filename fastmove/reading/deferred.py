"""Storages that a load leaves in the file, until it is known where their bytes should go.

Meanwhile their tensors are *placeholders* on the meta device, so that no code can read a value that
is not there. A storage is deferred only if nothing but torch's own builders gets to see it.
"""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any, NamedTuple

import torch

from ..pickling.walk import walk
from ..tensors.placement import Placement
from ..tensors.table import Allocation, Table
from ..tensors.views import PARAMETER, REQUIRES_GRAD, View, signs_of
from ..transfer.engine import CPU, HOST, Pieces
from ..transfer.spans import Read, Spans, read_all


class Stored(NamedTuple):
    """Where in a file a deferred storage's bytes are, and the device that it was saved from."""

    spans: Spans
    number: int
    location: str

    def read(self, checksum: bool) -> torch.UntypedStorage:
        """A copy on the host."""
        storage = torch.UntypedStorage(self.spans.sizes[self.number], device=CPU)
        pieces = Pieces([storage.data_ptr()], [storage.nbytes()], [HOST])
        self.spans.read([self.number], pieces, checksum)
        return storage


def view_of(tensor: torch.Tensor) -> View:
    flags = REQUIRES_GRAD * tensor.requires_grad | PARAMETER * (type(tensor) is not torch.Tensor)
    shape = tuple(tensor.shape), tensor.stride(), int(tensor.storage_offset())
    return View(tensor.dtype, *shape, flags | signs_of(tensor))


class Deferred(dict[torch.UntypedStorage, Stored]):
    """The storages that are still in the file, by the meta storage that stands for each."""

    def behind(self, value: Any) -> Stored | None:
        """Where a placeholder's bytes are. None for anything else."""
        is_bare = type(value) in (torch.Tensor, torch.nn.Parameter) and value.is_meta
        return (
            self.get(value.untyped_storage()) if is_bare and value.layout is torch.strided else None
        )

    def storage_of(self, value: Any) -> torch.UntypedStorage | None:
        """The deferred storage of a placeholder or of a typed storage. None for anything else."""
        if type(value) is torch.TypedStorage:
            return value._untyped_storage if value._untyped_storage in self else None
        return value.untyped_storage() if self.behind(value) else None

    def materialize(
        self,
        to_materialize: Iterable[tuple[Any, torch.device | None]],
        placement: Placement,
        checksum: bool,
    ) -> None:
        """Turns the placeholders in each value into real tensors, on the given device or else
        where `load` would put them. A shared storage goes to the first device that is asked for."""
        holders: list[tuple[Any, torch.UntypedStorage]] = []
        batches: dict[Spans, dict[torch.UntypedStorage, str]] = {}
        for value, device in to_materialize:
            for obj in [value] if type(value) is torch.Tensor else walk(value, {}):
                if (storage := self.storage_of(obj)) is not None:
                    spans, _, location = self[storage]
                    if storage not in batches.setdefault(spans, {}):
                        batches[spans][storage] = str(device or placement.device(location))
                    holders.append((obj, storage))
        real, as_named = {}, Placement(None)
        allocations, reads = [], []
        for spans, locations in batches.items():
            numbers = [self[storage].number for storage in locations]
            sizes = [spans.sizes[number] for number in numbers]
            allocations.append(Allocation(Table(sizes, list(locations.values())), as_named))
            reads.append(Read(spans, numbers, allocations[-1].destinations))
        read_all(reads, checksum)
        for allocation, locations in zip(allocations, batches.values()):
            allocation.finish()
            real.update({storage: allocation.storage(i) for i, storage in enumerate(locations)})
        for obj, storage in holders:
            if type(obj) is torch.TypedStorage:
                obj._untyped_storage = real[storage]
            elif obj.is_meta:  # it may have been asked for twice
                torch.utils.swap_tensors(obj, view_of(obj).over(real[storage]))
