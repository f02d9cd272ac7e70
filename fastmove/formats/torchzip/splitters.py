"""Splitting an object as `torch.save` does, into a graph that refers to storages by key.

torch's reader gives a storage the dtype with which it first meets it. So a view of another dtype is
written with `_rebuild_tensor_v3`, which names its own. The pickle meets the keys in ascending
order, as torch's layout demands.
"""

from __future__ import annotations

import pickle
from typing import Any, NoReturn

import torch

from ..._compat import _torch
from ..._wire import session
from ...pickling.blanks import Blanks, encoded
from ...pickling.graph import LARGE_BYTES, Graph
from ...pickling.rules import Rule
from ...pickling.rules.context import SESSION, Call, Description, Reduced
from ...pickling.rules.tensors import reduce_only_bare
from ...pickling.split import Splitter
from ...tensors.views import CONJUGATE, NEGATIVE, PARAMETER, REQUIRES_GRAD
from ...transfer import engine
from ...unpickling.opcodes.scan import STORAGE_CLASSES

CLASSES = {dtype: getattr(torch, name) for dtype, name in STORAGE_CLASSES.items()}

# ("storage", its class, key, location, count)
Id = tuple[str, type, str, str, int]


def identifier(key: str, dtype: torch.dtype | None, location: str, size: int) -> Id:
    if dtype is None or dtype not in CLASSES or size % dtype.itemsize:
        return "storage", torch.UntypedStorage, key, location, size
    return "storage", CLASSES[dtype], key, location, size // dtype.itemsize


def rebuilding(place: tuple[Any, ...], dtype: torch.dtype | None, flags: int) -> Reduced:
    """A tensor's reduce value in torch's own functions. `place` is its storage, offset, size and
    stride, and `dtype` is None if the storage's id gives the right one."""
    wants_grad = _has_own_grad(flags)
    bits = ("conj", CONJUGATE), ("neg", NEGATIVE)
    set_bits = {name: True for name, bit in bits if flags & bit}
    signs = [set_bits] if set_bits else []
    if dtype is None:
        return _as_parameter(_torch.rebuild_tensor_v2, (*place, wants_grad, None, *signs), flags)
    function, arguments = _torch.rebuild_tensor_v3, (*place, False, None, dtype, *signs)
    if wants_grad:  # this function fails if it is told itself
        state = {"requires_grad": True}
        return _torch.rebuild_from_type_v2, (function, torch.Tensor, arguments, state)
    return _as_parameter(function, arguments, flags)


def _has_own_grad(flags: int) -> bool:
    """A Parameter's data does not require a gradient. Only the Parameter around it does."""
    return flags & (REQUIRES_GRAD | PARAMETER) == REQUIRES_GRAD


def _as_parameter(function: Any, arguments: tuple[Any, ...], flags: int) -> Reduced:
    """Makes the result of the call a Parameter, if the flags say so."""
    if not flags & PARAMETER:
        return function, arguments
    return _torch.rebuild_parameter, (Call(function, *arguments), bool(flags & REQUIRES_GRAD), None)


class TorchSplitter(Splitter):
    """Tensors in dicts, lists and tuples name only torch's own functions."""

    for_torch = True

    def __init__(self, protocol: int, pickle_module: Any, compact: bool = False) -> None:
        super().__init__(protocol, pickle_module, compact)
        # torch's reader gives a key the dtype with which it first meets it.
        self._ids: dict[torch.UntypedStorage, Id] = {}
        self._sizes: list[int] = []
        self._locations: dict[torch.device, str] = {}
        self._shapes: list[tuple[int, tuple[int, ...], tuple[int, ...]]] = []
        # For a usual tensor: its storage's size, device and id, and its other arguments.
        self._precedents: dict[Description, tuple[int, torch.device, Id, tuple[Any, ...]]] = {}
        if engine.bare:
            known = self._precedents, self._numbers, self._sizes, self._ids
            functions = _torch.rebuild_tensor_v2, _torch.rebuild_parameter, Call
            self.shortcut = engine.bare.key_adder(*known, *functions)

    def graph(self, obj: object) -> Graph:
        ids, untyped, typed = self._ids, torch.UntypedStorage, torch.TypedStorage
        ready = {} if self._compact else ids

        def persistent_id(value: Any) -> object:
            cls = type(value)
            if cls is untyped:
                return ready.get(value) or self._id_of(value, None)
            if cls is typed:
                declared = self._id_of(value._untyped_storage, value.dtype)
                # Under another dtype its rule rewraps it.
                return declared if declared and declared[1] is CLASSES.get(value.dtype) else None
            return self._large.persistent_id(value) if len(value) >= LARGE_BYTES else None

        bare = engine.bare
        hook = bare.identifier(persistent_id, untyped, ready) if bare else persistent_id
        self.persistent_id = engine.only_for((untyped, typed, bytes, bytearray), hook)
        try:
            graph = self.split(obj)
        finally:
            del self.persistent_id  # a cycle would keep the storages alive
        if self.protocol == 0 and ids:
            raise ValueError(
                "pickle protocol 0 cannot refer to a storage, so the file could not be loaded. "
                "Leave pickle_protocol at 2."
            )
        if self._final_sizes != self._sizes:
            raise pickle.PicklingError("a storage was resized while the object was being pickled")
        return graph

    def _find_devices(self) -> list[torch.device]:
        devices = {location: device for device, location in self._locations.items()}
        return [devices[declared[3]] for declared in self._ids.values()]

    def _declare(self, storage: torch.UntypedStorage, dtype: torch.dtype | None) -> Id | None:
        """Gives a new storage its key. Returns its id, or None for a meta storage."""
        if storage in self._ids:
            return self._ids[storage]
        size, device = storage.nbytes(), storage.device
        location = self._locations.get(device) or self._locations.setdefault(device, str(device))
        if location == "meta":
            return None
        self._sizes.append(size)
        key = str(self.number(storage))
        declared = self._ids[storage] = identifier(key, dtype, location, size)
        return declared

    def _id_of(self, storage: torch.UntypedStorage, dtype: torch.dtype | None) -> Id | None:
        """The id of a storage that the object holds directly, and not only through a tensor."""
        return self._declare(storage, dtype)

    def _place(self, storage: torch.UntypedStorage, view: int) -> tuple[Any, ...]:
        """A tensor's storage, offset, size and stride."""
        return storage, *self._shapes[view]

    def storage(self, storage: torch.UntypedStorage) -> Reduced:
        """Only a meta storage, which has no record, gets here."""
        return session.storage, (SESSION, "meta", storage.nbytes(), None, None)

    def tensor(self, storage: torch.UntypedStorage, description: Description) -> Reduced:
        """The hot path: a tensor that differs from an earlier one only in its storage's key."""
        precedent = self._precedents.get(description)
        if precedent is None or storage in self._numbers:
            return self._any_tensor(storage, description)
        size, device, (tag, cls, _, location, count), rest = precedent
        if storage.nbytes() != size or storage.device != device:
            return self._any_tensor(storage, description)
        number = self._numbers[storage] = len(self._sizes)
        self._sizes.append(size)
        self._ids[storage] = tag, cls, str(number), location, count
        return _as_parameter(_torch.rebuild_tensor_v2, (storage, *rest), description[4])

    def _any_tensor(self, storage: torch.UntypedStorage, description: Description) -> Reduced:
        dtype, size, stride, offset, flags = description
        number = self.view_number(storage, description)
        if number == len(self._shapes):  # shared, so that the memo writes each shape once
            self._shapes.append((offset, tuple(size), stride))
        if (declared := self._declare(storage, dtype)) is None:
            arguments = dtype, *self._shapes[number][1:], _has_own_grad(flags)
            return _as_parameter(_torch.rebuild_meta_tensor_no_storage, arguments, flags)
        place, is_typed = self._place(storage, number), declared[1] is CLASSES.get(dtype)
        if is_typed and not (flags & (CONJUGATE | NEGATIVE) or self._compact):
            stored = self._sizes[self._numbers[storage]]
            if stored == storage.nbytes():  # which the view is known to fit in
                rest = *place[1:], _has_own_grad(flags), None
                self._precedents[description] = stored, storage.device, declared, rest
        return rebuilding(place, None if is_typed else dtype, flags)


_DTYPES = {cls: dtype for dtype, cls in CLASSES.items()}


def splitter_for(protocol: int, pickle_module: Any, compact: bool) -> TorchSplitter:
    return (_CompactSplitter if compact else TorchSplitter)(protocol, pickle_module, compact)


class _CompactSplitter(TorchSplitter):
    """Where a tensor lies depends on the tensors yet to come, and an object is pickled only once,
    since its `__getstate__` may have effects. So keys, offsets and strides are blanks at first."""

    def graph(self, obj: object) -> Graph:
        self._blanks = Blanks()
        # By the number of a box. torch computes offsets on the premise that it meets keys in order.
        self._keys: dict[int, int] = {}
        try:
            graph = super().graph(obj)
            self._blanks.fill(graph, self.protocol)
        finally:
            del self._blanks  # a cycle would keep the storages alive
        boxes = self.boxes or []
        self.boxes = [boxes[number] for number in self._keys]
        if len({box.storage for box in self.boxes}) != len(self._ids):
            raise pickle.PicklingError(
                "compact=True cannot find the tensors in what this pickle_module wrote. Use "
                "pickle, cloudpickle or dill."
            )
        return graph

    def _key(self, number: int) -> str:
        return str(self._keys.setdefault(number, len(self._keys)))

    def _id_of(self, storage: torch.UntypedStorage, dtype: torch.dtype | None) -> Id | None:
        if (declared := self._declare(storage, dtype)) is None:
            return None
        number = self.number(storage)
        self._bare.add(number)
        return *declared[:2], self._blanks.new(lambda: encoded(self._key(number))), *declared[3:]

    def _place(self, storage: torch.UntypedStorage, view: int) -> tuple[Any, ...]:
        row, (_, cls, _, location, _) = len(self.table.tensor_views), self._ids[storage]
        self.table.tensor_storages.append(self.number(storage))
        self.table.tensor_views.append(view)

        def box() -> bytes:
            """The id of the box that this tensor has come to lie in. A box keeps its storage's
            class, unless its size is no multiple of that dtype's."""
            number = self.table.tensor_storages[row]
            size = self.table.sizes[number]
            declared = identifier(self._key(number), _DTYPES.get(cls), location, size)
            return encoded(declared) + pickle.BINPERSID

        def field(name: str) -> str:
            return self._blanks.new(
                lambda: encoded(getattr(self.table.views[self.table.tensor_views[row]], name))
            )

        return self._blanks.new(box), field("offset"), self._shapes[view][1], field("stride")


class LeftToTorch(BaseException):
    """Not an Exception, so that the object's own code lets it through."""


def _leave_to_torch(*_: object) -> NoReturn:
    raise LeftToTorch


_RULES: dict[type, Rule] = {
    **dict.fromkeys((torch.Tensor, torch.nn.Parameter), reduce_only_bare),
    # Only those get here for which there is no persistent id, such as one on the meta device.
    **dict.fromkeys((torch.TypedStorage, torch.UntypedStorage), _leave_to_torch),
}


class StockSplitter(TorchSplitter):
    """Applies none of the state rules, so that the file holds what torch's would. Raises
    LeftToTorch for what only torch can write, or refuse, in its own way."""

    def rule_for(self, cls: type) -> Rule | None:
        return _RULES.get(cls) or (self._large.reduce_array if self._large.takes(cls) else None)

    def explain(self, obj: object) -> NoReturn:
        raise LeftToTorch

    def graph(self, obj: object) -> Graph:
        graph = super().graph(obj)
        examples: dict[str, Any] = dict(zip(self.table.locations, self.storages))
        if any(torch.serialization.location_tag(s) != name for name, s in examples.items()):
            raise LeftToTorch
        return graph
