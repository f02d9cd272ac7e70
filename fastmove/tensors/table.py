"""The storages and bare tensors of one object, allocated and filled in bulk."""

from __future__ import annotations

from collections.abc import Container, Mapping
from dataclasses import dataclass, field, replace

import torch

from ..transfer import engine
from ..transfer.engine import HOST, Pieces
from .placement import META, Placement
from .views import PARAMETER, View

_MANY = 256
_FEW = 16  # storages, for which a path for many would cost more than it saves
# Larger storages are allocated in Python, which unlike the extension lets other threads run. Its
# cost is small beside that of their copy.
_NATIVE_BYTES = 1 << 20

_Allocated = tuple[list[torch.Tensor], list[int]]  # the owner and the address of each storage


@dataclass
class Table:
    """The storages and bare tensors of an object. It has columns, because a row of Python objects
    for each tensor would cost as much as its copy."""

    # Per storage.
    sizes: list[int] = field(default_factory=list)
    locations: list[str] = field(default_factory=list)
    # Distinct views.
    views: list[View] = field(default_factory=list)
    # Per tensor.
    tensor_storages: list[int] = field(default_factory=list)
    tensor_views: list[int] = field(default_factory=list)

    def first_overrun(self) -> int | None:
        """A storage that one of its tensors does not fit in."""
        reaches, sizes = [view.reach() for view in self.views], self.sizes
        if max(reaches, default=0) <= min(sizes, default=0):
            return None
        pairs = zip(self.tensor_storages, self.tensor_views)
        return next((storage for storage, view in pairs if reaches[view] > sizes[storage]), None)

    def is_one_to_one(self) -> bool:
        """Whether each tensor has the storage of its own number, as in most state dicts."""
        return self.tensor_storages == list(range(len(self.sizes)))

    def whole_views(self) -> list[int | None]:
        """For each storage, a view of one of its tensors that takes up all of it, if any does."""
        whole = [view.reach() if view.offset == 0 else -1 for view in self.views]
        is_regular = len(self.sizes) > _FEW and self.is_one_to_one()
        if is_regular and list(map(whole.__getitem__, self.tensor_views)) == self.sizes:
            return list(self.tensor_views)
        found: list[int | None] = [None] * len(self.sizes)
        for storage, view in zip(self.tensor_storages, self.tensor_views):
            if whole[view] == self.sizes[storage]:
                found[storage] = view
        return found

    def with_only(self, storages: Container[int]) -> Table:
        """A copy of the table with all other storages on the meta device, which takes no memory."""
        locations = [at if i in storages else "meta" for i, at in enumerate(self.locations)]
        return replace(self, locations=locations)


class Allocation:
    """Memory on their devices for a table's storages. Fill `destinations`, then call `finish`.

    There is one destination for each storage. Those bound for the meta device are empty, and so
    are the `borrowed` ones, which are host storages that already have their bytes.
    """

    def __init__(
        self,
        table: Table,
        placement: Placement,
        borrowed: Mapping[int, torch.UntypedStorage] | None = None,
    ) -> None:
        self._table = table
        borrowed = borrowed or {}
        routes = {name: placement.route(name) for name in dict.fromkeys(table.locations)}
        devices = {name: route.device for name, route in routes.items()}
        self._owner_views = table.whole_views()  # the view that each storage's owner already has
        sizes = table.sizes
        if borrowed:
            sizes = [0 if index in borrowed else size for index, size in enumerate(sizes)]
            for index in borrowed:
                self._owner_views[index] = None
        is_many = len(sizes) >= _MANY and set(devices.values()) == {engine.CPU}
        warming = engine.warm_heap(sizes) if is_many else None
        allocate = self._allocate_natively if len(sizes) > _FEW else self._allocate
        self._owners, addresses = allocate(sizes, devices)
        del warming
        for index, storage_bytes in borrowed.items():
            addresses[index] = self._owners[index].set_(storage_bytes).data_ptr()

        ordinals = {name: engine.ordinal(device) for name, device in devices.items()}
        numbers = {name: HOST if number is None else number for name, number in ordinals.items()}
        if META in devices.values():
            sizes = [0 if owner.is_meta else size for owner, size in zip(self._owners, sizes)]
        self.destinations = Pieces(
            addresses, sizes, list(map(numbers.__getitem__, table.locations))
        )
        self._routes = routes
        self._moved: dict[int, torch.UntypedStorage] = {}

    def finish(self) -> None:
        """Moves on those storages that could only be filled on the host."""
        if any(route.finish for route in self._routes.values()):
            for index, name in enumerate(self._table.locations):
                if finish := self._routes[name].finish:
                    self._moved[index] = finish(self._owners[index].untyped_storage())
                    self._owners[index], self._owner_views[index] = _GONE, None

    def _allocate(self, sizes: list[int], devices: dict[str, torch.device]) -> _Allocated:
        """One ordinary tensor per storage. Most are the very tensor that the object wants."""
        owners = []
        models: dict[tuple[int | None, str], torch.Tensor] = {}
        empty_like = torch.empty_like  # twice as fast as any call that parses a shape
        for size, key in zip(sizes, zip(self._owner_views, self._table.locations)):
            if key in models:
                owners.append(empty_like(models[key]))
                continue
            shape, device = key[0], devices[key[1]]
            owners.append(owner := self._new_owner(shape, size, device))
            # On the meta device, empty_like runs in Python.
            if shape is not None and size and owner.is_contiguous() and device != META:
                models[key] = owner
        return owners, [owner.data_ptr() for owner in owners]

    def _allocate_natively(self, sizes: list[int], devices: dict[str, torch.device]) -> _Allocated:
        """Like `_allocate`, but only the first tensor of each kind is made in Python. The extension
        makes the others, and gives a Parameter its class at once."""
        # Its calls would pass by a torch function mode, such as the one behind a default device.
        if not engine.allocate_tensors or torch.overrides.has_torch_function((_GONE,)):
            return self._allocate(sizes, devices)
        shapes, views, locations = self._owner_views, self._table.views, self._table.locations

        def make(index: int) -> tuple[torch.Tensor, type | None]:
            shape, size, device = shapes[index], sizes[index], devices[locations[index]]
            owner = self._new_owner(shape, size, device)
            if type(owner) is not torch.Tensor or device == META or not 0 < size <= _NATIVE_BYTES:
                return owner, None
            if shape is None:
                return owner, torch.Tensor
            if not views[shape].has_usual_strides():
                return owner, None
            return owner, torch.nn.Parameter if views[shape].flags & PARAMETER else torch.Tensor

        return engine.allocate_tensors(shapes, sizes, locations, make)

    def _new_owner(self, shape: int | None, size: int, device: torch.device) -> torch.Tensor:
        view = View(torch.uint8, (size,), (1,), 0, 0) if shape is None else self._table.views[shape]
        owner = torch.empty_strided(view.size, view.stride, dtype=view.dtype, device=device)
        found = owner.untyped_storage().device  # a fake tensor only claims its device
        if (owner.dtype, found.type) != (view.dtype, device.type):
            raise RuntimeError(
                f"a torch mode has allocated {owner.dtype} on {found}, where the load needs "
                f"{view.dtype} on {device}. Load outside of that mode."
            )
        return owner

    def storage(self, index: int) -> torch.UntypedStorage:
        moved = self._moved.get(index)
        return self._owners[index].untyped_storage() if moved is None else moved

    def tensors(self) -> list[torch.Tensor]:
        """Builds every tensor. Call it once."""
        tensors = []
        views, shapes, owners = self._table.views, self._owner_views, self._owners
        is_plain = len(owners) > _FEW and not any(view.flags for view in views)
        if is_plain and shapes == self._table.tensor_views and self._table.is_one_to_one():
            return list(owners)
        for storage, index in zip(self._table.tensor_storages, self._table.tensor_views):
            view = views[index]
            if shapes[storage] == index:
                shapes[storage] = None
                tensors.append(view.with_flags(owners[storage]) if view.flags else owners[storage])
            else:
                tensors.append(view.over(self.storage(storage)))
        return tensors


_GONE = torch.empty(0, device="meta")  # in place of a host copy that is no longer needed
