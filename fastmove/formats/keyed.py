"""Graphs as `torch.save` pickles them, which refer to each storage by a key."""

from __future__ import annotations

import abc
import contextlib
import functools
import pickle
from collections.abc import Callable, Container, Sequence
from typing import Any

import torch

from .._compat import _torch
from .._wire.tensors import typed_storage
from ..errors import damaged, text_ids
from ..reading import steps
from ..reading.contents import Contents, LoadOptions, OldDtypes
from ..reading.optimizer_state import may_hold_optimizer, optimizer_keys
from ..tensors.table import Allocation, Table
from ..transfer.spans import Spans
from ..unpickling import simple
from ..unpickling.cutting import cut_to_selection
from ..unpickling.opcodes.decoding import check_depth
from ..unpickling.opcodes.outline import Outline, Value
from ..unpickling.opcodes.scan import TEXT_ID, Scan, StorageId, scan, storage_dtype
from ..unpickling.substitutes import Substitutes
from ..unpickling.trust import PROTOCOL, SELECT, TRUST, check_globals, is_restrictable
from ..unpickling.unpickler import unpickler_for
from . import through_torch
from .reader import Reader

_RENAMED = {"torch.tensor": "torch._tensor"}
# These make a tensor from others, such as a quantized one from its scales, whose dtype must stay.
_BUILT_FROM_OTHERS = (b"_rebuild_qtensor", b"_rebuild_wrapper_subclass", b"fastmove._wire.tensors")
# Outlining a byte of a graph takes about as long as converting so many bytes of loaded tensors.
_OUTLINE_COST = 500
_SHORT_GRAPH_BYTES = 64 << 10
_BUILDERS = {
    ("torch._utils", "_rebuild_tensor"),
    ("torch._utils", "_rebuild_tensor_v2"),
    ("torch._utils", "_rebuild_tensor_v3"),
    ("torch._utils", "_rebuild_parameter"),
    ("collections", "OrderedDict"),
}


class KeyedReader(Reader):
    """Reads such a graph. A subclass sets `graph` and `spans`, and gives the span of each key."""

    graph: bytes
    spans: Spans

    @abc.abstractmethod
    def span_of(self, key: str) -> int | None: ...

    def scanned(self) -> Scan:
        """The scan of the graph. Raises if the graph is nested too deeply."""
        if not (found := scan(self.graph)).end:  # an unpickler may get further than the scan did
            check_depth(self.graph)
        return found

    def contents(self, options: LoadOptions) -> Contents:
        """Picks the quickest way to build the object.

        A graph that is not simple is first cut to the selected part, which may be simple. A simple
        graph runs on the standard unpickler: ahead of the read if that depends on where its tensors
        lie in the object, and otherwise after it. Any other graph goes to `_build`.
        """
        graph, found, unfollowed = self.graph, self.scanned(), options.select
        if unfollowed and not simple.can_run(found, options):
            graph, unfollowed = cut_to_selection(graph, options, self.name)
            found = found if graph is self.graph else scan(graph)
        seeks_optimizer = options.dtype is not None and may_hold_optimizer(graph)
        needs_holes = unfollowed or options.deferred is not None or seeks_optimizer
        if needs_holes and simple.can_run(found, options):
            part = simple.Selection(graph, found.table, options, unfollowed, self.name)
            numbers = self._checked_spans([found.keys[i] for i in part.storages], part.table)
            where = part.table, self.spans, numbers
            kept = part.optimizer_storages() if seeks_optimizer else ()
            return Contents(part.build, part.unfollowed, *where, fixed=kept, rows=part.rows())
        if options.weights_only:
            check_globals(found.globals, self.name, is_selected=graph is not self.graph)
            if not is_restrictable(graph):  # torch will refuse it, so list no storages to read
                found = Scan(found.end)
        where = found.table, self.spans, self._checked_spans(found.keys, found.table)
        if simple.can_run(found, options):
            return Contents(simple.builder(graph, options.placement), unfollowed, *where)
        build = functools.partial(self._build, graph, found, options)
        fixed = _fixed_storages(graph, found, options)
        return Contents(build, unfollowed, *where, takes_tensors=False, fixed=fixed)

    def _checked_spans(self, keys: Sequence[str], table: Table) -> list[int]:
        if (overrun := table.first_overrun()) is not None:
            raise self._overrun(keys[overrun])
        return self.spans_of(keys, table.sizes)

    def _build(
        self,
        graph: bytes,
        found: Scan,
        options: LoadOptions,
        allocation: Allocation,
        old: OldDtypes,
    ) -> Any:
        """Runs a graph that is not simple, on torch's unpickler or the caller's."""
        indices = {key: index for index, key in enumerate(found.keys)}
        given: dict[str, tuple[torch.TypedStorage, int]] = {}  # with the size that each had

        def storage_for(identifier: Any) -> torch.TypedStorage:
            if type(identifier) is str and identifier.startswith(TEXT_ID):
                raise text_ids(self.name)
            try:
                saved = StorageId.parse(identifier)
            except ValueError as error:
                raise damaged(self.name, str(error)) from None
            if saved.key in given and given[saved.key][1]:  # empty ones may change their dtype
                return given[saved.key][0]
            index, dtype = indices.get(saved.key), saved.dtype
            if index is None or found.table.sizes[index] != saved.size:  # the scan lost track of it
                table = Table([saved.size], [saved.location])
                numbers = self.spans_of([saved.key], table.sizes)
                storage = steps.read_late(table, self.spans, numbers, options).storage(0)
            else:
                storage = allocation.storage(index)
                if options.dtype and old.get(index) == dtype:
                    dtype = options.dtype
            given[saved.key] = typed_storage(storage, dtype), storage.nbytes()
            return given[saved.key][0]

        def find_class(find: Callable[[str, str], Any], module: str, name: str) -> Any:
            if module.startswith("torch") and name != "UntypedStorage" and storage_dtype(name):
                return torch.serialization.StorageType(name)  # the real classes warn when used
            value = substitutes.find_class(find, _RENAMED.get(module, module), name)
            if value is _torch.rebuild_tensor_v2 and found.only_calls_rebuild:
                return value if through_torch.skips_data() else _rebuild_tensor
            return value

        def load() -> Any:
            persistent_load = functools.partial(self.persistent_load, storage_for, options)
            how = options, find_class, persistent_load, self.source
            result = self._run(unpickler_for(graph, *how, encoding="utf-8"), options)
            through_torch.check_sparse_tensors(graph, options.weights_only)
            # torch.load refuses a view that is too large, because its storages cannot grow. Ours
            # can, and a view that made one do so would show memory that was never filled.
            for key, (typed, size) in given.items():
                if typed._untyped_storage.nbytes() > size:
                    raise self._overrun(key)
            return result

        # torch's thread-local state is set only after the read: `progress` may switch greenlets.
        substitutes = Substitutes(options.placement, graph)
        return substitutes.run(load, options.weights_only)

    def persistent_load(
        self, storage_for: Callable[[Any], Any], options: LoadOptions, identifier: Any
    ) -> Any:
        return storage_for(identifier)

    def _run(self, unpickler: Any, options: LoadOptions) -> Any:
        try:
            return unpickler.load()
        except pickle.UnpicklingError as error:
            if not options.weights_only or type(error) is not pickle.UnpicklingError:
                raise
            cure = SELECT if is_restrictable(self.graph) else PROTOCOL
            message = f"Weights only load failed for {self.name}: {error}\n{cure}\n{TRUST}"
            raise pickle.UnpicklingError(message) from None
        except EOFError:
            raise damaged(self.name, "its pickle ends early") from None

    def spans_of(self, keys: Sequence[str], sizes: Sequence[int]) -> list[int]:
        """The span behind each key, which must have the size that the graph gives it."""
        numbers: list[Any] = list(map(self.span_of, keys))
        own_sizes = self.spans.sizes
        if None in numbers or list(map(own_sizes.__getitem__, numbers)) != sizes:
            for key, number, size in zip(keys, numbers, sizes):
                if number is None:
                    raise damaged(self.name, f"record data/{key} is missing")
                if own_sizes[number] != size:
                    has = f"needs {size:,} bytes and has {own_sizes[number]:,}"
                    raise damaged(self.name, f"{self.spans.label(number)} {has}")
        if len(set(numbers)) != len(numbers):  # keys that are not UTF-8 may decode alike
            raise damaged(self.name, "two of its storages name the same record")
        return numbers

    def _overrun(self, key: str) -> Exception:
        return damaged(self.name, f"a tensor reaches past the end of record data/{key}")


def _fixed_storages(graph: bytes, found: Scan, options: LoadOptions) -> Container[int]:
    """`Contents.fixed` for a graph that is not simple: the storages that cannot be left in the file
    or, with `dtype`, cannot be converted as they are read."""
    if options.dtype is None:
        return () if options.deferred is None else _storages_reached(graph, found, _other_calls)
    if any(word in graph for word in _BUILT_FROM_OTHERS):
        return range(len(found.keys))
    pairs = zip(found.table.tensor_storages, found.table.tensor_views)
    typed = {storage for storage, view in pairs if view in found.typed_views}
    if not may_hold_optimizer(graph):
        return typed
    if len(graph) > max(_SHORT_GRAPH_BYTES, sum(found.table.sizes) // _OUTLINE_COST):
        return range(len(found.keys))  # converting the built object gives the same result sooner
    return typed | _storages_reached(graph, found, _optimizer_state)


def _storages_reached(
    graph: bytes, found: Scan, pick: Callable[[Outline], list[Value]]
) -> set[int]:
    """The storages that some of a graph's values reach, or all if that cannot be told."""
    keys = set(found.keys)
    if outline := Outline.of(graph):
        if not (values := pick(outline)):  # a cut of nothing is no pickle
            return set()
        with contextlib.suppress(KeyError):
            if (part := scan(outline.cut(values))).end:
                keys = set(part.keys)
    return {number for number, key in enumerate(found.keys) if key in keys}


def _optimizer_state(outline: Outline) -> list[Value]:
    dicts = (dict(zip(*outline.entries(value))) for value in outline.pairs)
    return [each[key] for each in dicts for key in optimizer_keys(each)]


def _rebuild_tensor(*arguments: Any) -> Any:
    """torch's function, without the search for a fake mode that takes most of its time."""
    if len(arguments) != 6 or arguments[5]:
        return _torch.rebuild_tensor_v2(*arguments)
    storage, offset, size, stride, requires_grad, _ = arguments
    untyped = storage._untyped_storage
    tensor = torch.empty(0, dtype=storage.dtype, device=untyped.device)
    tensor.set_(untyped, offset, size, stride).requires_grad = requires_grad
    return tensor


def _other_calls(outline: Outline) -> list[Value]:
    """The calls of anything but torch's builders, which need the data that they can reach."""
    return [call for call in outline.calls if outline.callee(call) not in _BUILDERS]
