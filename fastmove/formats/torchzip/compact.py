"""Splitting an object for a compact zip.

Where a tensor lies depends on the tensors yet to come, and an object is pickled only once, since
its `__getstate__` may have effects. So keys, offsets and strides are blanks until the end.
"""

from __future__ import annotations

import pickle
from typing import Any

import torch

from ...pickling.blanks import Blanks, encoded
from ...pickling.graph import Graph
from .split import CLASSES, Id, TorchSplitter, identifier

_DTYPES = {cls: dtype for dtype, cls in CLASSES.items()}


def splitter_for(protocol: int, pickle_module: Any, compact: bool) -> TorchSplitter:
    return (_CompactSplitter if compact else TorchSplitter)(protocol, pickle_module, compact)


class _CompactSplitter(TorchSplitter):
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
            """It has its storage's class, which its size suits if it has a tensor of that dtype."""
            number = self.table.tensor_storages[row]
            size = self.table.sizes[number]
            declared = identifier(self._key(number), _DTYPES.get(cls), location, size)
            return encoded(declared) + pickle.BINPERSID

        def field(name: str) -> str:
            return self._blanks.new(
                lambda: encoded(getattr(self.table.views[self.table.tensor_views[row]], name))
            )

        return self._blanks.new(box), field("offset"), self._shapes[view][1], field("stride")
