"""Agreement among the ranks of a job, of which there may be only one."""

from __future__ import annotations

import contextlib
import datetime
import os
import pickle
import weakref
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import torch
import torch.distributed as dist

T = TypeVar("T")

# The calls that every rank has to make.
_CALLS = ("save", "restore", "due", "preempted")
_EVERY_RANK = (
    "Every rank has to call it, so do not put it under `if rank == 0`. Checkpoints decides by "
    "itself what each rank writes."
)
_STALLED = "has stalled for longer than the group's timeout, or ended."


def is_distributed() -> bool:
    return dist.is_available() and dist.is_initialized()


def gathered(group: Any, value: Any) -> list[Any]:
    values: list[Any] = [None] * dist.get_world_size(group)
    dist.all_gather_object(values, value, group)
    return values


def share_outcome(
    gather: Callable[[Any], list[Any]], result: Any = None, error: Exception | None = None
) -> list[Any]:
    """Every rank's result. If any has an error, all raise: each its own, or else the first."""
    outcomes = gather((dist.get_rank(), result, None if error is None else _sendable(error)))
    try:
        if error is not None:
            raise error
        for rank, _, error in outcomes:
            if error is not None:
                raise error from RuntimeError(f"this happened on rank {rank}")
        return [result for _, result, _ in outcomes]
    finally:  # the traceback leads back here, and that cycle would keep all that was allocated
        del error, outcomes


def _sendable(error: Exception) -> Exception:
    """The error, or a stand-in if it would not survive the way to another process."""
    try:
        return pickle.loads(pickle.dumps(error))
    except Exception:
        return RuntimeError(repr(error))


class Ranks:
    """The ranks of a job, with a gloo group of their own, which neither waits for a GPU nor gets
    between the collectives of training. `meet`, `each` and `first` are collective calls.

    Making one needs no other rank. The group is made at the first meeting, and anew after any
    failure, because one timeout leaves a gloo group unusable for good.
    """

    def __init__(self, is_joint: bool) -> None:
        self.is_joint = is_joint
        self.rank, self.count = (dist.get_rank(), dist.get_world_size()) if is_joint else (0, 1)
        self.group: Any = None

    def _connect(self, call: str) -> None:
        try:
            self.group = dist.new_group(backend="gloo", timeout=_default_timeout())
        except RuntimeError as error:
            raise RuntimeError(
                f"the ranks could not connect for {call}. {_EVERY_RANK} If all did call it: it "
                "uses a gloo group of its own, also beside NCCL. Set GLOO_SOCKET_IFNAME to the "
                "network interface on which the hosts reach each other."
            ) from error
        self._destroy = weakref.finalize(self, _destroy, self.group, os.getpid())
        self._destroy.atexit = False

    def close(self) -> None:
        """Destroys the group. A rank that is still waiting for this one then gets an error."""
        if self.group:
            self.group = None
            self._destroy()

    def meet(self, call: str, flag: bool = False) -> bool:
        """Checks that all ranks are making this call. Returns whether any has set the flag.

        Every call starts with this one kind of message, because gloo aborts the process if
        collectives of different sizes meet. It may make a group, so only the caller's thread meets.
        """
        if not self.is_joint:
            return flag
        if not self.group:
            self._connect(call)
        counts = torch.tensor([flag, *(call == each for each in _CALLS)], device="cpu").int()
        with self.communicating(f"did not come to {call} in time, or has ended. {_EVERY_RANK}"):
            dist.all_reduce(counts, group=self.group)
        flags, *callers = counts.tolist()
        if self.count not in callers:
            found = ", ".join(f"{n} called {each}" for each, n in zip(_CALLS, callers) if n)
            raise RuntimeError(f"the ranks disagree: {found}. {_EVERY_RANK}")
        return bool(flags)

    def each(self, work: Callable[[], T]) -> list[T]:
        """Every rank's result. If it fails on any of them, all raise."""
        if not self.is_joint:
            return [work()]
        try:
            result = work()
        except Exception as error:
            return share_outcome(self._gathered, error=error)
        return share_outcome(self._gathered, result)

    def first(self, work: Callable[[], T]) -> T:
        """Only rank 0 does the work, and all get its result."""
        results: list[Any] = self.each(work if self.rank == 0 else lambda: None)
        return results[0]

    def _gathered(self, value: Any) -> list[Any]:
        with self.communicating() as group:
            return gathered(group, value)

    @contextlib.contextmanager
    def communicating(self, problem: str = _STALLED) -> Iterator[Any]:
        """Yields the group. If the block fails, closes it and says what another rank has done."""
        try:
            if not self.group:  # to torch, None would mean the group that training uses
                raise RuntimeError("the ranks have lost their connection")
            yield self.group
        except RuntimeError as error:
            self.close()
            raise RuntimeError(f"another rank {problem}") from error


def _default_timeout() -> datetime.timedelta | None:
    """What `init_process_group` was given, which a new group does not inherit."""
    world: Any = dist.group.WORLD
    options = getattr(world._get_backend(world._device_types[0]), "options", None)
    return options._timeout if options else None  # another vendor's back end may have none


def _destroy(group: Any, process: int) -> None:
    if os.getpid() == process:
        with contextlib.suppress(ValueError):  # it has gone with the default group
            dist.destroy_process_group(group)
