"""Turning a signal into a flag, and shielding the workers that are forked meanwhile."""

from __future__ import annotations

import mmap
import signal
import sys
import threading
from collections.abc import Iterable
from types import FrameType
from typing import Any

from .._compat import _system
from ..errors import warn
from .shield import Shield, note_kills, prolong_pause

_catching: list[Preemption] = []  # outermost first
_forking = threading.local()  # `blocked` has the signals that this thread blocked in order to fork
_shields: list[Shield] = []  # this process's own, if it is a worker


def checked_signals(signals: Iterable[int] | int) -> list[signal.Signals]:
    given = [signals] if isinstance(signals, int) else signals
    numbers = list(dict.fromkeys(map(signal.Signals, given)))
    for number in numbers:
        if number.name in ("SIGKILL", "SIGSTOP"):
            raise ValueError(f"{number.name} cannot be caught. Ask for another, such as SIGTERM.")
    return numbers


class Preemption:
    """Catches the signals from its making until `undo`, and puts the last one into `received`."""

    is_preemption = True  # a `Shield` lets signals through to it

    def __init__(self, numbers: Iterable[int], received: list[int]) -> None:
        self._received = received
        self.earlier: dict[int, Any] = {}  # the handler of each
        self.has_ended = mmap.mmap(-1, 1)  # one byte, which forked children see change
        for number in numbers:
            if threading.current_thread() is not threading.main_thread():
                warn("only the main thread can catch a signal, so `preempted` will stay False.")
                break
            self.earlier[number] = signal.getsignal(number) or signal.SIG_DFL
            signal.signal(number, self)
        if self.earlier and hasattr(signal, "pause"):
            prolong_pause()
        _catching.append(self)

    def __call__(self, number: int, frame: FrameType | None) -> None:
        self._received[:] = [number]
        earlier = self.earlier[number]
        if callable(earlier) and earlier is not signal.default_int_handler:  # which would raise
            earlier(number, frame)

    def undo(self) -> None:
        if self in _catching:  # in a forked child it no longer is
            _catching.remove(self)
            self.has_ended[0] = 1
            self.restore_handlers()

    def restore_handlers(self) -> None:
        for number, earlier in self.earlier.items():
            current: object = signal.getsignal(number)
            if current is self:  # a later handler stays
                signal.signal(number, earlier)


def _before_fork() -> None:
    """Blocks the caught signals until a worker has its shield. Only multiprocessing's forks count
    as workers."""
    _forking.blocked = set()
    is_worker = sys._getframe(1).f_globals.get("__name__") == "multiprocessing.popen_fork"
    if is_worker and (numbers := {number for each in _catching for number in each.earlier}):
        note_kills()
        _forking.blocked = numbers - signal.pthread_sigmask(signal.SIG_BLOCK, numbers)


def _unblock() -> None:
    if _forking.blocked:
        signal.pthread_sigmask(signal.SIG_UNBLOCK, _forking.blocked)


def _in_child() -> None:
    for each in reversed(_catching):
        each.restore_handlers()
    while _shields:
        _shields.pop().remove()
    if _forking.blocked:
        _shields.append(Shield(_forking.blocked, note_kills(), _catching[0].has_ended))
    note_kills.cache_clear()
    _catching.clear()
    _unblock()


_system.at_fork(before=_before_fork, after_in_parent=_unblock, after_in_child=_in_child)
