"""Splitting an object into a pickled graph and a table of the storages that it refers to."""

from __future__ import annotations

import pickle
import types
from typing import Any, NoReturn

import torch

from .._wire.tensors import storage_number, tensor_number
from ..tensors.compact import compacted
from ..tensors.table import Table
from ..tensors.views import View
from ..transfer import boxes, engine
from ..transfer.engine import Pieces, outgoing
from .explain import raise_explained
from .graph import Graph
from .large import LargeValues
from .pickler import RuleContext, dump
from .rules import Rule
from .rules.context import Description, Reduced
from .rules.tensors import check_reach


class Splitter(RuleContext):
    """Numbers each storage once. The graph calls for tensors by their row in the table.

    With `compact`, `split` ends by rewriting the table, whose storages are then the `boxes`.
    """

    def __init__(self, protocol: int, pickle_module: Any, compact: bool = False) -> None:
        super().__init__(protocol, pickle_module)
        self.table = Table()
        self.boxes: list[boxes.Box] | None = None
        self._compact = compact
        self._bare: set[int] = set()  # the storages that the graph holds as such
        self._large = LargeValues(protocol, pickle_module)
        self._numbers: dict[torch.UntypedStorage, int] = {}
        self._devices: list[torch.device] = []
        self._views: dict[Description, tuple[int, int]] = {}  # number and reach
        if engine.bare:
            columns = self.table.tensor_views, self.table.tensor_storages
            self.shortcut = engine.bare.row_adder(
                self._views, self._numbers, *columns, tensor_number
            )

    @property
    def storages(self) -> list[torch.UntypedStorage]:
        return list(self._numbers)

    def rule_for(self, cls: type) -> Rule | None:
        if cls is types.FunctionType:  # it has none, and every dump of a tensor meets one
            return None
        return super().rule_for(cls) or (
            self._large.reduce_array if self._large.takes(cls) else None
        )

    def split(self, obj: object, **keywords: Any) -> Graph:
        graph = Graph()
        try:
            dump(obj, graph, self, **keywords)
        except Exception:
            self.explain(obj)
        # Only now: a __getstate__ may have resized a storage that was met earlier.
        self.table.sizes = self._final_sizes = list(map(torch.UntypedStorage.nbytes, self._numbers))
        self._devices = self._find_devices()
        names = {device: str(device) for device in set(self._devices)}
        self.table.locations = list(map(names.__getitem__, self._devices))
        if self._compact:
            if self.table.first_overrun() is not None:
                raise pickle.PicklingError(
                    "a storage was shrunk while the object was being pickled"
                )
            self.table, self.boxes = compacted(self.table, self._bare)
        return self._large.splice(graph if self.protocol >= 4 else graph.coalesced())

    def _find_devices(self) -> list[torch.device]:
        return engine.devices_of(self._numbers)

    def explain(self, obj: object) -> NoReturn:
        """Raises in place of the error that is being handled."""
        raise_explained(obj, self)

    def pieces(self) -> Pieces:
        if self.boxes is not None:
            return boxes.outgoing(self.storages, self.boxes)
        return outgoing(self.storages, self._devices, self.table.sizes)

    def number(self, storage: torch.UntypedStorage) -> int:
        return self._numbers.setdefault(storage, len(self._numbers))

    def view_number(self, storage: torch.UntypedStorage, description: Description) -> int:
        known = self._views.get(description)
        if known is None:
            view = View(*description)
            known = self._views[description] = len(self._views), view.reach()
            self.table.views.append(view)
        if known[1] > storage.nbytes():
            check_reach(storage, description)
        return known[0]

    def tensor(self, storage: torch.UntypedStorage, description: Description) -> Reduced:
        numbers, views = self._numbers, self.table.tensor_views
        known = self._views.get(description)
        fits = known is not None and known[1] <= storage.nbytes()
        views.append(known[0] if known and fits else self.view_number(storage, description))
        self.table.tensor_storages.append(numbers.setdefault(storage, len(numbers)))
        return tensor_number, (len(views) - 1,)

    def storage(self, storage: torch.UntypedStorage) -> Reduced:
        self._bare.add(self.number(storage))
        return storage_number, (self.number(storage),)
