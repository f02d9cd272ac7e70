"""Turning a signal into a flag, and keeping it from the workers that the loop depends on.

torchrun and Slurm signal every process of a job. A DataLoader's worker would die of that, and torch
would then raise in the loop before it could save. So a process that multiprocessing forks inside
the `with` block starts with the signal blocked, and a thread of its own looks at who sent it.
"""

from __future__ import annotations

import _thread
import mmap
import multiprocessing
import os
import signal
import sys
import threading
from collections.abc import Iterable
from types import FrameType
from typing import Any

import torch

from .. import _system
from ..errors import warn

_RECHECK_S = 0.1

_catching: list[Preemption] = []  # outermost first
_forking = threading.local()  # `blocked` has the signals that this thread blocked in order to fork
_withheld: set[int] = set()  # the signals that are blocked in this process because it is a worker


def checked_signals(signals: Iterable[int] | int) -> list[signal.Signals]:
    given = [signals] if isinstance(signals, int) else signals
    numbers = list(dict.fromkeys(map(signal.Signals, given)))
    for number in numbers:
        if number.name in ("SIGKILL", "SIGSTOP"):
            raise ValueError(f"{number.name} cannot be caught. Ask for another, such as SIGTERM.")
    return numbers


class Preemption:
    """Catches the signals from its making until `undo`, and puts the last one into `received`."""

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
    """Other forks are left alone: a program that they went on to run would keep the signal blocked,
    and would have no thread to receive it."""
    _forking.blocked = set()
    is_worker = sys._getframe(1).f_globals.get("__name__") == "multiprocessing.popen_fork"
    if _catching and is_worker and hasattr(signal, "sigtimedwait"):
        numbers = {number for each in _catching for number in each.earlier}
        _forking.blocked = numbers - signal.pthread_sigmask(signal.SIG_BLOCK, numbers)


def _in_parent() -> None:
    if _forking.blocked:
        signal.pthread_sigmask(signal.SIG_UNBLOCK, _forking.blocked)


def _in_child() -> None:
    for each in reversed(_catching):
        each.restore_handlers()
    if _withheld:  # a worker has forked, and its watching thread has stayed behind
        signal.pthread_sigmask(signal.SIG_UNBLOCK, _withheld)
        _withheld.clear()
    if _forking.blocked:
        _withheld.update(_forking.blocked)
        signal.signal(signal.SIGURG, lambda *_: None)  # which is ignored otherwise
        _thread.start_new_thread(_watch, (os.getppid(), _catching[0].has_ended))
    _catching.clear()


def _watch(parent: int, has_ended: mmap.mmap) -> None:
    """In a worker. A signal from the parent, as from `terminate()`, has its usual effect at once.
    One from anybody else has it when the parent has left the block, or has died."""
    postponed: set[int] = set()
    while True:
        arrived = (
            signal.sigtimedwait(_withheld, _RECHECK_S)
            if postponed
            else signal.sigwaitinfo(_withheld)
        )
        if arrived and (arrived.si_pid == parent or has_ended[0]):
            _deliver(arrived.si_signo)
        elif arrived:
            postponed.add(arrived.si_signo)
        # The parent's exit ends a daemon, which may be of use until then, and waits for any other.
        is_awaited = has_ended[0] and not multiprocessing.current_process().daemon
        while postponed and (is_awaited or os.getppid() != parent):
            _deliver(postponed.pop())


def _deliver(number: int) -> None:
    if number == signal.SIGTERM and torch.utils.data.get_worker_info():
        os._exit(0)  # as torch's handler does for the parent's signal. Else the parent would raise.
    signal.pthread_sigmask(signal.SIG_UNBLOCK, [number])
    signal.raise_signal(number)
    signal.pthread_sigmask(signal.SIG_BLOCK, [number])
    # A handler in Python runs on the main thread, which may be asleep.
    signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGURG)


_system.at_fork(before=_before_fork, after_in_parent=_in_parent, after_in_child=_in_child)
