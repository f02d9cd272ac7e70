"""The runs of data in the output, each made from a view of one storage of the input."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass

import torch

from ..formats.listing.tensors import Storage
from ..tensors.views import CONJUGATE, NEGATIVE, View
from .storages import Chunk, Storages, collected, regrouped

STEP_ELEMENTS = 1 << 19
# For copying elements as they are, since some dtypes have no kernel for that.
_CARRIERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64, 16: torch.complex128}


def can_convert(dtype: torch.dtype) -> bool:
    return dtype.is_floating_point and dtype != torch.float4_e2m1fn_x2


def converted(own: torch.dtype, wanted: torch.dtype | None) -> torch.dtype:
    return wanted if wanted and can_convert(own) else own


@dataclass(eq=False)
class Block:
    """A view's values in row-major order, as `dtype`."""

    storage: Storage
    view: View
    dtype: torch.dtype

    @property
    def size(self) -> int:
        return math.prod(self.view.size) * self.dtype.itemsize

    def chunks(self, storages: Storages) -> Iterator[Chunk]:
        if not self.size:
            return
        view, width = self.view, self.view.dtype.itemsize
        start, stop = view.offset * width, view.reach()
        chunks = storages.read(self.storage, start, stop)
        step_bytes = min(stop - start, STEP_ELEMENTS * width)
        if self.storage.is_swapped:
            chunks = (_swapped(run, view.dtype) for run in regrouped(chunks, step_bytes))
        view = view._replace(flags=view.flags & (CONJUGATE | NEGATIVE))
        is_copy = view.dtype == self.dtype and not view.flags
        own, dtype = (_CARRIERS[width],) * 2 if is_copy else (view.dtype, self.dtype)
        if not _is_contiguous(view):
            data = torch.frombuffer(collected(chunks, stop - start), dtype=own)
            pieces = _pieces(view.with_flags(data.as_strided(view.size, view.stride)))
        elif is_copy:
            yield from chunks
            return
        else:
            runs = regrouped(chunks, step_bytes)
            pieces = (view.with_flags(torch.frombuffer(run, dtype=own)) for run in runs)
        buffer = memoryview(bytearray(min(self.size, STEP_ELEMENTS * dtype.itemsize)))
        for piece in pieces:
            run = buffer[: piece.numel() * dtype.itemsize]
            torch.frombuffer(run, dtype=dtype).view(piece.shape).copy_(piece.resolve_neg())
            yield run


def _is_contiguous(view: View) -> bool:
    dense = View.contiguous(view.dtype, view.size).stride
    return all(n == 1 or own == step for n, own, step in zip(view.size, view.stride, dense))


def _pieces(tensor: torch.Tensor) -> Iterator[torch.Tensor]:
    """Small views that make up the tensor in row-major order."""
    rows = STEP_ELEMENTS // (tensor.numel() // len(tensor))
    for at in range(0, len(tensor), rows or 1):
        yield from [tensor[at : at + rows]] if rows else _pieces(tensor[at])


def _swapped(run: memoryview, dtype: torch.dtype) -> memoryview:
    numbers = torch.frombuffer(run, dtype=torch.uint8).view(-1, dtype.itemsize >> dtype.is_complex)
    numbers.copy_(numbers.flip(1))
    return run
