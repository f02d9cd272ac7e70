"""A stager for `torch.distributed.checkpoint.async_save`."""

from __future__ import annotations

import pickle
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import torch
from torch.distributed.checkpoint.staging import AsyncStager

from .. import Snapshot

__all__ = ["SnapshotStager"]


class SnapshotStager(AsyncStager):
    """Pass one as `async_stager`. Training may change the state as soon as `async_save` returns.

    Each save has a snapshot of its own, which lives as long as the staged tensors do. So one
    stager serves any number of saves, and closing it is optional.
    """

    _synchronize_after_execute = False

    def __init__(self, *, overlap: Any = None) -> None:
        """`overlap` is as for `fastmove.snapshot`."""
        self._overlap = overlap

    def stage(self, state_dict: dict[str, Any]) -> Future[dict[str, Any]]:
        """Captures the state now. The result is its copy on the CPU, once that is complete."""
        snapshot = Snapshot(state_dict, pickle, pickle.HIGHEST_PROTOCOL, overlap=self._overlap)
        staged = _Staged()
        executor = ThreadPoolExecutor(1, "fastmove-stage")
        executor.submit(staged.complete, snapshot)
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

    def complete(self, snapshot: Snapshot) -> None:
        try:
            self._select_device()
            self.set_result(snapshot._staged(with_children=True))
        except BaseException as error:
            self.set_exception(error)

    def result(self, timeout: float | None = None) -> dict[str, Any]:
        self._select_device()  # this is the first thing that the writing thread calls
        return super().result(timeout)
