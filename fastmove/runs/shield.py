"""Keeping a job's signal from a worker, until its parent has saved.

torchrun and Slurm signal every process of a job. A DataLoader's worker would die of that, and torch
would then raise in the loop before it could save. So the worker catches the signal. One from the
parent, as from `terminate()`, has its usual effect at once. One from anybody else has it when the
parent has left the block, or has died.

Blocking the signal would not do: any library may unblock it, and programs inherit the mask. But a
handler is not told the sender, so the parent's `os.kill` notes what it sends in shared memory.
"""

from __future__ import annotations

import _thread
import ctypes
import functools
import itertools
import mmap
import multiprocessing
import os
import signal
import threading
import time
from collections.abc import Iterable
from types import FrameType
from typing import Any

import torch

from .._compat import _torch

_RECHECK_S = 0.1
_NOTE_BYTES, _NOTES = 16, 4096

_postponements: list[int] = []  # each signal that this process has put off


def _note(pid: int, number: int) -> bytes:
    return b"<%10d %3d>" % (pid, number)


@functools.cache
def note_kills() -> mmap.mmap:
    """Wraps the parent's `os.kill`. Returns shared memory with the latest signals that it sent."""
    notes, count, kill = mmap.mmap(-1, _NOTES * _NOTE_BYTES), itertools.count(), os.kill
    parent = os.getpid()

    @functools.wraps(kill)
    def noting(pid: int, number: int, /) -> None:
        if os.getpid() == parent and len(note := _note(pid, number)) == _NOTE_BYTES:
            start = next(count) % _NOTES * _NOTE_BYTES
            notes[start : start + _NOTE_BYTES] = note
        kill(pid, number)

    noting.__module__ = "os"  # where pickle finds it
    os.kill = noting
    return notes


@functools.cache
def prolong_pause() -> None:
    """Makes `signal.pause` go on waiting after a postponed signal, as Python's other waits do. It
    is replaced in the parent, because a worker's target may be `signal.pause` itself."""
    pause = signal.pause

    @functools.wraps(pause)
    def pausing() -> None:
        count = None
        while count != len(_postponements):
            count = len(_postponements)
            pause()

    pausing.__module__ = "signal"  # where pickle finds it
    signal.pause = pausing


class Shield:
    """A new worker's handler of the signals, which stays in front of any that the worker sets."""

    def __init__(self, numbers: Iterable[int], notes: mmap.mmap, has_ended: mmap.mmap) -> None:
        self._notes, self._has_ended, self._parent = notes, has_ended, os.getppid()
        self._postponed: set[int] = set()
        self._due: set[int] = set()  # postponed ones that are on their way to the main thread
        self._set, self._get = signal.signal, signal.getsignal
        self._set_torchs = _torch.look_up("set_worker_handlers")
        self._behind: dict[int, Any] = {number: self._get(number) for number in numbers}
        self._install()
        signal.signal, signal.getsignal = self._set_handler, self._get_handler  # type: ignore[assignment]
        _torch.replace("set_worker_handlers", self._set_torchs_handlers)
        _thread.start_new_thread(self._watch, ())

    def remove(self) -> None:
        """Undoes the shield in a child of the worker, which has no watching thread."""
        signal.signal, signal.getsignal = self._set, self._get
        _torch.replace("set_worker_handlers", self._set_torchs)
        while self._behind:
            number, handler = self._behind.popitem()
            current: object = self._get(number)
            if current is self:
                self._set(number, handler)

    def _install(self) -> None:
        for number, handler in self._behind.items():
            self._set(number, handler if handler == signal.SIG_IGN else self)

    def _get_handler(self, number: int) -> Any:
        handler: object = self._get(number)
        return self._behind[number] if handler is self else handler

    def _set_handler(self, number: int, handler: Any) -> Any:
        earlier = self._get_handler(number)
        if number in self._behind and (callable(handler) or handler == signal.SIG_DFL):
            self._set(number, self)
            self._behind[number] = handler
        else:
            self._set(number, handler)
        return earlier

    def _set_torchs_handlers(self) -> None:
        """A DataLoader's worker starts by setting torch's handlers, which would replace ours."""
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, self._behind)
        self._set_torchs()
        if signal.SIGTERM in self._behind:
            self._behind[signal.SIGTERM] = signal.SIG_DFL
        self._install()
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)

    def _find_note(self, number: int) -> int:
        return self._notes.find(_note(os.getpid(), number), 0)

    def _is_awaited(self, number: int) -> bool:
        """Whether a run of the worker's own has to hear of the signal, in order to save."""
        return getattr(self._behind[number], "is_preemption", False)

    def __call__(self, number: int, frame: FrameType | None) -> None:
        if (start := self._find_note(number)) >= 0:
            self._notes[start] = 0
        elif not (number in self._due or self._has_ended[0] or self._is_awaited(number)):
            self._postponed.add(number)
            _postponements.append(number)
            return
        self._due.discard(number)
        if callable(handler := self._behind[number]):
            handler(number, frame)
        else:
            _die_of(number)

    def _watch(self) -> None:
        """Delivers the postponed signals once they are due. Also ends a worker whose main thread is
        stuck in native code, and so runs no handler."""
        while True:
            time.sleep(_RECHECK_S)
            # The parent's exit ends a daemon, which may be of use until then, and awaits any other.
            is_awaited = self._has_ended[0] and not multiprocessing.current_process().daemon
            is_over = is_awaited or os.getppid() != self._parent
            for number in self._behind:
                is_due = is_over and number in self._postponed
                is_fatal = self._get_handler(number) == signal.SIG_DFL
                if is_fatal and (is_due or self._find_note(number) >= 0):
                    _die_of(number)
                elif is_due:
                    self._due.add(number)
                    signal.pthread_kill(threading.main_thread().ident or 0, number)
                if is_due:
                    self._postponed.discard(number)


def _die_of(number: int) -> None:
    if number == signal.SIGTERM and torch.utils.data.get_worker_info():
        os._exit(0)  # as torch's handler does for the parent's signal. Else the parent would raise.
    ctypes.pythonapi.PyOS_setsig(int(number), None)  # unlike `signal.signal`, on any thread
    signal.pthread_sigmask(signal.SIG_UNBLOCK, [number])
    signal.raise_signal(number)
