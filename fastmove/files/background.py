"""Writing files in the background, one at a time, in the order of the calls.

A KeyboardInterrupt or a signal handler can arrive between any two steps of a caller. So callers
hold no lock that anyone else needs for long, and hand a job over in one call that cannot be split.
A thread of our own, which gets no signals, does the rest.

Every wait is made in short turns, and looks again after each. A handler that runs in the middle of
one can take its wake-up, and that may then cost a turn, but never the rest of the process's life.
"""

from __future__ import annotations

import _thread
import collections
import contextlib
import itertools
import multiprocessing.util
import sys
import threading
import time
import traceback
from collections.abc import Callable
from concurrent import futures
from concurrent.futures import Future
from queue import SimpleQueue
from typing import Any

from .._compat import _system
from ..errors import warn
from .names import identity_of, shown

MAX_PENDING = 2
_RECHECK_S = 0.05
_NAME = "fastmove-save"

_failures = itertools.count(1)


class Outcome(Future[None]):
    """Warns, when it is freed or at exit, of an error that nobody has asked for."""

    _warning: Any = None  # a finalizer, which asking for the error cancels

    def fail(self, path: str, error: BaseException) -> None:
        # Numbered, because Python shows a warning with the same text only once.
        message = f"saving {shown(path)} in the background failed: {error!r}"
        message += f" (failure {next(_failures)})"
        if multiprocessing.util.is_exiting():
            warn(message, RuntimeWarning)
        else:  # unlike weakref's finalizers, these also run when a worker process exits
            arguments = message, RuntimeWarning
            self._warning = multiprocessing.util.Finalize(self, warn, arguments, exitpriority=0)
        self.set_exception(error)

    def is_unseen(self) -> bool:
        """Whether it has failed without anybody having asked."""
        return bool(self._warning and self._warning.still_active())

    def result(self, timeout: float | None = None) -> None:
        self.exception(timeout)
        return super().result(0)

    def exception(self, timeout: float | None = None) -> BaseException | None:
        queue.wait_until_done(self, timeout)
        error = super().exception(0)
        if self._warning:
            self._warning.cancel()
        return error


class _Job:
    def __init__(self, path: str) -> None:
        self.path = path
        self.caller = threading.get_ident()
        self.capturing = threading.Lock()  # a `with` block frees it whatever happens
        self.queued = False  # from the hand-over until its file is complete
        # Held until then, and each waiter passes it on. Not a SimpleQueue: up to Python 3.12, its
        # `get` blocks for ever if it is woken in vain after its time has passed.
        self.unwritten = threading.Lock()
        self.unwritten.acquire()
        self.work: tuple[Callable[[], None], Outcome] | None = None

    def can_be_awaited(self) -> bool:
        """Whether it is pending, and can end while this thread waits. One that this thread is
        capturing cannot: the code that asks is then a handler, which has interrupted it."""
        return (self.capturing.locked() and self.caller != threading.get_ident()) or self.queued


class _Queue:
    def __init__(self) -> None:
        self._jobs: list[_Job] = []  # in the order of the calls
        self._captured: collections.deque[_Job] = collections.deque()
        self._writing = threading.RLock()
        self._writer: int | None = None  # the thread that holds that lock
        self._current: Outcome | None = None  # that of the job which the writer has in hand
        self._at_exit: object = None
        self._is_mid_write = False  # the writer is in a job's own work, not in a callback
        self._has_thread = False  # one that will still take what is added to `_captured`
        self._thread_lock = threading.Lock()  # guards that flag. Only our own threads take it.

    def submit(
        self, path: str, capture: Callable[[], Callable[[], None]], can_cancel: bool = True
    ) -> Outcome:
        """Waits for room, then calls `capture`, whose result does the writing."""
        job, future = _Job(path), Outcome()
        if not self._at_exit:  # only now, because a worker process starts by forgetting these
            self._at_exit = multiprocessing.util.Finalize(None, self._end, exitpriority=1)
        if not can_cancel:
            future.set_running_or_notify_cancel()
        with job.capturing:
            self._jobs.append(job)
            jobs = self._pending()
            self._await(jobs[: jobs.index(job)], MAX_PENDING - 1)
            job.work = capture(), future
            if not self._hand_over(job):
                self._work()
        return future

    def wait_for(self, path: str | None) -> None:
        """Returns once the saves to this path that have been asked for are over."""
        if self._is_mid_write and self._writer == threading.get_ident():
            return  # a write can neither wait for itself nor let a later one go first
        if path is not None and (jobs := self._pending()):
            path = identity_of(path)
            self._await([job for job in jobs if job.path == path], 0)

    def wait_for_all(self) -> None:
        self._await(self._pending(), 0)

    def wait_until_done(self, future: Future[None], timeout: float | None = None) -> None:
        """Waits for a future that the background thread will end. Its error stays unseen."""
        deadline = time.monotonic() + (float("inf") if timeout is None else timeout)
        while not future.done() and (left := deadline - time.monotonic()) > 0:
            if self._writer != threading.get_ident():
                self._let_writer_pass()
                with contextlib.suppress(futures.TimeoutError, futures.CancelledError):
                    Future.exception(future, min(left, _RECHECK_S))
            elif self._captured and not self._is_mid_write:
                self._run(self._captured.popleft())
            else:
                raise RuntimeError(
                    "a callback of a background save is waiting for a save that cannot end before "
                    "the callback does. Use add_done_callback on that save instead."
                )

    def _let_writer_pass(self) -> None:
        """Releases the current future's lock for a turn, if this thread holds it. It does when a
        signal handler has interrupted a method of that future, and the writer needs it to go on."""
        condition: Any = (future := self._current) and future._condition
        if condition and condition._is_owned():
            condition.wait(_RECHECK_S)

    def _end(self) -> None:
        """At exit. The main process has by now waited for the background thread, unless that was
        interrupted. A worker process is yet to, and would run none of our code afterwards."""
        try:
            if multiprocessing.parent_process():
                self.wait_for_all()
        finally:
            for job in self._pending():
                lost = f"the process ended before {shown(job.path)} was saved in the background"
                print(f"fastmove: {lost}, so that save is lost.", file=sys.stderr, flush=True)

    def _pending(self) -> list[_Job]:
        for job in self._jobs[:]:
            if not (job.capturing.locked() or job.queued):
                with contextlib.suppress(ValueError):
                    self._jobs.remove(job)
        return self._jobs[:]

    def _await(self, jobs: list[_Job], allowed: int) -> None:
        """Returns once no more than `allowed` of these jobs are pending."""
        while len(jobs := [job for job in jobs if job.can_be_awaited()]) > allowed:
            if self._writer != threading.get_ident():
                self._let_writer_pass()
                if jobs[0].unwritten.acquire(timeout=_RECHECK_S):
                    jobs[0].unwritten.release()
            elif self._captured:  # a callback runs on the writer, which cannot wait for itself
                self._run(self._captured.popleft())
            else:
                return

    def _hand_over(self, job: _Job) -> bool:
        """Queues the job. Returns whether the background thread will run it."""
        outcome: SimpleQueue[bool] = SimpleQueue()

        # An interrupt inside `Thread.start` or `is_alive` leaves that Thread broken. So they are
        # called from a bare thread, which gets no signals and starts in one step.
        def start() -> None:
            with self._thread_lock:
                self._enqueue(job)
                # Not a daemon, so exit waits for it. Once exit has begun, nothing would.
                if not self._has_thread and threading.main_thread().is_alive():
                    thread = threading.Thread(target=self._serve, name=_NAME, daemon=False)
                    with contextlib.suppress(RuntimeError):
                        thread.start()
                        self._has_thread = True
                outcome.put(self._has_thread)

        try:
            _thread.start_new_thread(start, ())
        except RuntimeError:
            self._enqueue(job)
            return False
        return outcome.get()

    def _enqueue(self, job: _Job) -> None:
        job.queued = True
        self._captured.append(job)

    def _serve(self) -> None:
        """The one background thread. It ends when it is idle, or exit would wait for ever."""
        while True:
            try:
                self._work()
            except BaseException:  # from a future's callback, which must not strand later saves
                traceback.print_exc()
            with self._thread_lock:
                if not self._captured:
                    self._has_thread = False
                    return

    def _work(self) -> None:
        with self._writing:
            previous, self._writer = self._writer, threading.get_ident()
            try:
                while self._captured:
                    self._run(self._captured.popleft())
            finally:
                self._writer = previous

    def _run(self, job: _Job) -> None:
        assert job.work
        (write, future), job.work, error = job.work, None, None
        self._current = future
        started = future.running() or future.set_running_or_notify_cancel()
        was_mid_write, self._is_mid_write = self._is_mid_write, True
        try:
            if started:
                write()
        except BaseException as caught:
            error = caught
            traceback.clear_frames(error.__traceback__)  # they hold the snapshot
        del write
        self._is_mid_write = was_mid_write
        job.queued = False
        job.unwritten.release()
        if error is not None:
            future.fail(job.path, error)
        elif started:
            future.set_result(None)
        self._current = None
        del future, error  # the traceback holds this frame


queue = _Queue()
_system.at_fork(after_in_child=queue.__init__)  # type: ignore[misc]
