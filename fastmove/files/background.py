"""The one thread that writes files in the background, in the order of the calls."""

from __future__ import annotations

import collections
import os
import threading
import traceback
import weakref
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass

from ..errors import warn

MAX_PENDING = 2


class _Future(Future[None]):
    """Warns, when it is freed or at exit, of an error that nobody has asked for."""

    unseen: weakref.finalize[..., _Future] | None = None

    def result(self, timeout: float | None = None) -> None:
        self.exception(timeout)
        return super().result(timeout)

    def exception(self, timeout: float | None = None) -> BaseException | None:
        error = super().exception(timeout)
        if self.unseen:
            self.unseen.detach()
        return error


@dataclass(eq=False)
class _Job:
    path: str
    future: _Future
    write: Callable[[], None] | None = None  # None while the object is being captured


class _Queue:
    def __init__(self) -> None:
        self._changed = threading.Condition()
        self._jobs: collections.deque[_Job] = collections.deque()
        self._worker: threading.Thread | None = None

    def submit(self, path: str, capture: Callable[[], Callable[[], None]]) -> Future[None]:
        """Waits for room, then calls `capture`, whose result does the writing."""
        job = _Job(os.path.realpath(path), _Future())
        with self._changed:
            self._wait_until(lambda: len(self._jobs) < MAX_PENDING)
            self._jobs.append(job)
        try:
            write = capture()
        except BaseException:
            self._remove(job)
            raise
        with self._changed:
            job.write = write
            self._changed.notify_all()
            if self._worker is not None:
                return job.future
            # Not a daemon, so exit waits for it. Once exit has begun, nothing would.
            if threading.main_thread().is_alive():
                worker = threading.Thread(target=self._work, name="fastmove-save", daemon=False)
                try:
                    worker.start()
                    self._worker = worker
                    return job.future
                except RuntimeError:
                    pass
            self._worker = threading.current_thread()
        self._work()
        return job.future

    def wait_for(self, path: str) -> None:
        """Returns once the saves to this path that have been asked for are over."""
        if not self._jobs:
            return
        path = os.path.realpath(path)
        with self._changed:
            earlier = [job for job in self._jobs if job.path == path]
            self._wait_until(lambda: not any(job in self._jobs for job in earlier))

    def _wait_until(self, condition: Callable[[], bool]) -> None:
        while not condition():
            # A future's callback runs on the worker, which cannot wait for itself.
            if threading.current_thread() is self._worker and self._jobs[0].write:
                self._run(self._jobs[0])
            else:
                self._changed.wait()

    def _work(self) -> None:
        while True:
            with self._changed:
                self._changed.wait_for(lambda: not self._jobs or self._jobs[0].write)
                if not self._jobs:
                    self._worker = None
                    return
            self._run(self._jobs[0])

    def _run(self, job: _Job) -> None:
        future, error = job.future, None
        started = future.set_running_or_notify_cancel()
        try:
            if started and job.write:
                job.write()
        except BaseException as caught:
            error = caught
            traceback.clear_frames(error.__traceback__)  # they hold the snapshot
            message = f"saving {job.path} in the background failed: {error!r}"
            future.unseen = weakref.finalize(future, warn, message, RuntimeWarning)
        job.write = None
        self._remove(job)
        if error is not None:
            future.set_exception(error)
        elif started:
            future.set_result(None)
        del job, future, error  # the traceback holds this frame

    def _remove(self, job: _Job) -> None:
        with self._changed:
            self._jobs.remove(job)
            self._changed.notify_all()


queue = _Queue()
os.register_at_fork(after_in_child=queue.__init__)  # type: ignore[misc]
