"""Turning SIGTERM into a flag."""

from __future__ import annotations

import os
import signal
import threading
from types import FrameType

from ..errors import warn


class Preemption:
    """Catches the signal from its making until `undo`."""

    def __init__(self, flag: list[bool]) -> None:
        self._flag, self._process = flag, os.getpid()
        self._earlier = signal.getsignal(signal.SIGTERM) or signal.SIG_DFL
        if threading.current_thread() is threading.main_thread():
            signal.signal(signal.SIGTERM, self)
        else:
            warn("only the main thread can catch SIGTERM, so `preempted` will stay False.")

    def __call__(self, number: int, frame: FrameType | None) -> None:
        if os.getpid() != self._process:  # a forked worker, which `terminate` has to end
            signal.signal(number, self._earlier)
            signal.raise_signal(number)
            return
        self._flag[:] = [True]
        if callable(self._earlier):
            self._earlier(number, frame)

    def undo(self) -> None:
        current: object = signal.getsignal(signal.SIGTERM)
        if current is self:  # a later handler stays
            signal.signal(signal.SIGTERM, self._earlier)
