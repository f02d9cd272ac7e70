"""Agreement among the ranks of a job, of which there may be only one."""

from __future__ import annotations

import pickle
from collections.abc import Callable
from typing import Any, TypeVar

import torch
import torch.distributed as dist

T = TypeVar("T")


def is_distributed() -> bool:
    return dist.is_available() and dist.is_initialized()


class Ranks:
    """Making one, and each of its methods, is a collective call. It has a gloo group of its own,
    so that it neither waits for a GPU nor gets between the collectives of training."""

    def __init__(self) -> None:
        self.group: Any = dist.new_group(backend="gloo") if is_distributed() else None
        self.rank, self.count = (dist.get_rank(), dist.get_world_size()) if self.group else (0, 1)

    def any(self, flag: bool) -> bool:
        if not self.group:
            return flag
        count = torch.tensor(int(flag), device="cpu")
        dist.all_reduce(count, group=self.group)
        return bool(count)

    def each(self, work: Callable[[], T]) -> list[T]:
        """Every rank's result. If it fails on any of them, all raise."""
        if not self.group:
            return [work()]
        try:
            result = work()
        except Exception as error:
            self._gathered(None, _sendable(error))
            raise
        outcomes = self._gathered(result, None)
        for rank, (_, failure) in enumerate(outcomes):
            if failure is not None:
                raise failure from RuntimeError(f"this happened on rank {rank}")
        return [result for result, _ in outcomes]

    def first(self, work: Callable[[], T]) -> T:
        """Only rank 0 does the work, and all get its result."""
        results: list[Any] = self.each(work if self.rank == 0 else lambda: None)
        return results[0]

    def _gathered(self, *outcome: Any) -> list[Any]:
        outcomes: list[Any] = [None] * self.count
        dist.all_gather_object(outcomes, outcome, self.group)
        return outcomes


def _sendable(error: Exception) -> Exception:
    try:
        return pickle.loads(pickle.dumps(error))
    except Exception:
        return RuntimeError(repr(error))
