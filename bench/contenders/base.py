"""A contender writes an object and reads it back, so one comparison checks both calls."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any, Literal

from ..plans import STOCK

TENSORS_ONLY = "stores only a dict of tensors"


@dataclass(frozen=True)
class Step:
    """One call. `job` is its row; a step without one runs only to check the result."""

    job: str | None
    name: str
    call: Callable[..., Any]


def _nothing(*written: Any) -> None:
    pass


@dataclass(frozen=True)
class Contender:
    role: Literal["ours", "peer", "limit"]
    write: Step
    reads: tuple[Step, ...]  # each is called with what `write` returned
    check: Callable[[Any], None]
    prepare: Callable[[], object] = _nothing  # untimed, before the write
    settle: Callable[[Any], object] = _nothing  # untimed, between the write and the reads
    discard: Callable[[Any], object] = _nothing  # untimed, after the reads
    around: Callable[[], AbstractContextManager] = nullcontext  # once for all who share it
    not_run: str | None = None

    @property
    def is_central(self) -> bool:
        """Whether it is ours or stock, and so on one side of the ratios that users see."""
        return self.role == "ours" or self.write.name in STOCK

    @property
    def steps(self) -> tuple[Step, ...]:
        return self.write, *self.reads
