"""The snapshot that a checkpoint is written from, which can tell whether the run has diverged."""

from __future__ import annotations

import pickle
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import torch

from ..checkpoint import Writer
from ..pickling.graph import Graph
from ..snapshots import Snapshot
from ..snapshots.overlap import Optimizers
from ..transfer.buffers import memory_at
from .header import RunHeader

_STEP_ELEMENTS = 1 << 20


class RunSnapshot(Snapshot):
    """A snapshot that notes where the parameters lie. Looking at their values is left to the
    background thread, which has the host copy, so that the training loop waits for no device."""

    def __init__(
        self, obj: object, parameters: Iterable[torch.Tensor], protocol: int, overlap: Optimizers
    ) -> None:
        self._live = list(_floats_in(parameters))
        self._views: set[tuple[int, torch.dtype, tuple[Any, ...]]] = set()
        super().__init__(obj, pickle, protocol, overlap=overlap)

    def _note(self, storages: Sequence[torch.UntypedStorage]) -> None:
        numbers = {storage: number for number, storage in enumerate(storages)}
        while self._live:
            tensor = self._live.pop()
            if (number := numbers.get(tensor.untyped_storage())) is not None:
                layout = tensor.shape, tensor.stride(), tensor.storage_offset()
                self._views.add((number, tensor.dtype, layout))

    def has_finite_parameters(self) -> bool:
        pieces = self._complete()[1].pieces()
        for number, dtype, layout in self._views:
            memory = memory_at(pieces.addresses[number], pieces.sizes[number])
            flat = torch.frombuffer(memory, dtype=dtype, count=len(memory) // dtype.itemsize)
            if not _is_finite(flat.as_strided(*layout)):
                return False
        return True

    def write_with(self, header: RunHeader, captured: RunHeader, writer: Writer) -> None:
        """Saves it with `header` in place of the one that was captured."""
        graph, copy = self._complete()
        writer.write(Graph([header.replacing(captured, graph[0]), *graph[1:]]), copy.pieces())


def _floats_in(tensors: Iterable[Any]) -> Iterator[torch.Tensor]:
    """The dense tensors that can hold a NaN, be they inside a wrapper such as a DTensor."""
    for tensor in tensors:
        if hasattr(tensor, "__tensor_flatten__"):
            yield from _floats_in(getattr(tensor, name) for name in tensor.__tensor_flatten__()[0])
        elif isinstance(tensor, torch.Tensor) and not torch.nn.parameter.is_lazy(tensor):
            is_float = tensor.is_floating_point() or tensor.is_complex()
            is_dense = tensor.layout == torch.strided and not tensor.is_nested
            if is_float and is_dense and tensor.numel() and tensor.dtype != torch.float4_e2m1fn_x2:
                yield tensor


def _is_finite(tensor: torch.Tensor) -> bool:
    if tensor.dtype.itemsize == 1:  # torch can do little with float8 but convert it
        return all(_is_finite(part.float()) for part in tensor.flatten().split(_STEP_ELEMENTS))
    # Unlike isfinite, this needs no memory. A NaN anywhere is in both.
    least, greatest = torch.aminmax(torch.view_as_real(tensor) if tensor.is_complex() else tensor)
    return float("-inf") < least.item() and greatest.item() < float("inf")
