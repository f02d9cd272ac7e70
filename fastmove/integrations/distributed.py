"""A stager for `torch.distributed.checkpoint.async_save`."""

from __future__ import annotations

import pickle
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import torch
from torch.distributed.checkpoint.staging import AsyncStager

from ..formats import keyed as graph
from ..formats.torchzip.split import TorchSplitter
from ..tensors.placement import Placement
from ..tensors.table import Contents, Table
from ..transfer.buffers import view_of
from ..transfer.hostcopy import Frozen

__all__ = ["SnapshotStager"]


class SnapshotStager(AsyncStager):
    """Pass one as `async_stager`. Training may change the state as soon as `async_save` returns.

    Each save has a snapshot of its own, which lives as long as the staged tensors do. So one
    stager serves any number of saves, and closing it is optional.
    """

    _synchronize_after_execute = False

    def stage(self, state_dict: dict[str, Any]) -> Future[dict[str, Any]]:
        """Captures the state now. The result is its copy on the CPU, once that is complete."""
        splitter = TorchSplitter(pickle.HIGHEST_PROTOCOL, pickle)
        pickled = splitter.graph(state_dict)
        staged = _Staged()
        executor = ThreadPoolExecutor(1, "fastmove-stage")
        executor.submit(staged.complete, pickled, Frozen(splitter.storages))
        executor.shutdown(wait=False)
        return staged


class _Staged(Future[dict[str, Any]]):
    """Gives the trainer's current GPU to the threads that handle the staged state.

    A new thread starts on GPU 0, and torch's file writer synchronises its thread's current stream
    even for CPU tensors. That would give every rank a context on rank 0's GPU.
    """

    def __init__(self) -> None:
        super().__init__()
        self._device = torch.cuda.current_device() if torch.cuda.is_initialized() else None

    def _select_device(self) -> None:
        if self._device is not None:
            torch.cuda.set_device(self._device)

    def complete(self, pickled: bytes, frozen: Frozen) -> None:
        try:
            self._select_device()
            self.set_result(_load_in_place(pickled, frozen))
        except BaseException as error:
            self.set_exception(error)

    def result(self, timeout: float | None = None) -> dict[str, Any]:
        self._select_device()  # this is the first thing that the writing thread calls
        return super().result(timeout)


def _load_in_place(pickled: bytes, frozen: Frozen) -> Any:
    """Rebuilds the state around the snapshot's own memory, which each storage keeps alive."""
    copies, lendable = frozen.pieces(), frozen.lendable()

    def borrow(number: int) -> torch.UntypedStorage:
        view = view_of(copies.addresses[number], copies.sizes[number], frozen)
        return torch.frombuffer(view, dtype=torch.uint8).untyped_storage()

    def store(keys: list[str], table: Table, placement: Placement) -> Contents:
        borrowed = {i: borrow(int(key)) for i, key in enumerate(keys) if int(key) in lendable}
        return Contents(table, placement, lambda p: frozen.fill(p, map(int, keys)), borrowed)

    return graph.load(pickled, "the staged state", store, Placement("cpu"), graph.Trust(False))
