"""`Checkpoints`: a training run that saves in the background and resumes by itself."""

from __future__ import annotations

import errno
import math
import operator
import os
import pathlib
import signal
import time
from collections.abc import Callable, Iterable
from concurrent.futures import Future
from typing import Any, SupportsFloat

import torch.distributed as dist

from ..errors import CorruptDataError, warn
from ..files import background
from ..files.background import Outcome
from ..files.names import identity_of, is_url, path_of, shown
from ..files.places import Place
from ..files.saving import StorageOptions
from ..overlap import Optimizers
from . import restoring
from .folder import Folder, name_for
from .header import RunHeader
from .preemption import Preemption, checked_signals
from .ranks import Ranks, is_distributed
from .rotation import Rotation
from .state import checked
from .writing import Writing


class Checkpoints:
    """The checkpoints of one run, in a folder or under a URL.

    It keeps the newest `keep`, or all for None, and the `keep_best` with the lowest loss.
    `signals` are those that set `preempted`. Under torch.distributed every rank has to make it, and
    to call `save`, `restore`, `due` and `preempted` in the same order.
    """

    __module__ = "fastmove"

    def __init__(
        self,
        folder: str | os.PathLike[str],
        *,
        keep: int | None = 3,
        keep_best: int = 0,
        signals: Iterable[int] = (signal.SIGTERM,),
        storage_options: StorageOptions = None,
    ) -> None:
        if (name := path_of(folder)) is None:
            raise TypeError(f"folder is a {type(folder).__name__}. Pass a path or a URL.")
        self._place = Place(name if is_url(name) else os.path.abspath(name), storage_options)
        self._folder = Folder(self._place)
        keep = None if keep is None else _at_least(1, "keep", keep)
        self._rotation = Rotation(self._folder, keep, _at_least(0, "keep_best", keep_best))
        self._writing = Writing(self._folder, self._rotation)
        self._signals = checked_signals(signals)
        self._is_joint = is_distributed()
        self._groups: tuple[Ranks, Ranks] | None = None
        self._pending: dict[Outcome, int] = {}  # with the step of each
        self._process = os.getpid()
        self._signalled: list[int] = []
        self._handlers: list[Preemption] = []
        self._saved_at = time.monotonic()
        self._latest: RunHeader | None = None  # what was last saved with success, or restored
        self._connect()

    def _connect(self) -> tuple[Ranks, Ranks]:
        """The ranks for the caller and for the background, made anew after a `with` block."""
        self._groups = self._groups or (Ranks(self._is_joint), Ranks(self._is_joint))
        return self._groups

    def save(
        self,
        state: Any,
        step: int,
        *,
        loss: SupportsFloat | None = None,
        overlap: Optimizers = None,
    ) -> Future[None]:
        """Captures the state now, and writes it durably in the background.

        `state` is a dict of models, optimizers and whatever else `load_into` takes. The random
        states and any pending gradients go with it. `overlap` is as for `snapshot`.
        """
        ranks = self._meet("save")
        state, step = checked(state), _at_least(0, "step", step)
        value = None if loss is None else float(getattr(loss, "item", lambda: loss)())
        # Under torch.distributed each pending save would hold a rank's whole state.
        if self._is_joint or step in (*self._pending.values(), self._latest and self._latest.step):
            self._block()
        header = self._admit(step, value, ranks)

        def capture() -> Callable[[], None]:
            if self._is_joint:
                write = self._writing.capture_sharded(state, header, overlap, *self._connect())
            else:
                write = self._writing.capture_file(state, header, overlap)

            def write_and_note() -> None:
                write()
                self._latest = header

            return write_and_note

        path = identity_of((self._place / name_for(step, self._is_joint)).path)
        outcome = background.queue.submit(path, capture, can_cancel=False)
        self._saved_at = time.monotonic()
        try:  # only now, so that an earlier failure does not cost this save too
            self._raise_unseen()
        finally:
            self._pending[outcome] = step
        return outcome

    def _meet(self, call: str) -> Ranks:
        if not self._is_joint and is_distributed() and dist.get_world_size() > 1:
            raise RuntimeError(
                "this Checkpoints was made before the process group, so the ranks would overwrite "
                "each other's file. Make it on every rank, after init_process_group: every rank "
                f"has to call {call}."
            )
        ranks, _ = self._connect()
        ranks.meet(call)
        return ranks

    def _admit(self, step: int, loss: float | None, ranks: Ranks) -> RunHeader:
        steps, losses = zip(*ranks.each(lambda: (step, loss)))
        if len(set(steps)) > 1:
            raise ValueError(f"the ranks are saving different steps: {list(steps)}.")
        if given := [each for each in losses if each is not None]:
            loss = sum(given) / len(given)
        elif self._latest and self._latest.step == step:  # it may be the best
            loss = self._latest.loss
        return ranks.first(lambda: self._rotation.admit(step, loss))

    def restore(
        self,
        state: Any,
        step: int | None = None,
        *,
        strict: bool = True,
        weights_only: bool | None = None,
    ) -> int | None:
        """Loads the newest whole checkpoint, or that of `step`, into the state's own objects.

        Returns its step, or None if nothing was ever saved. Without `strict`, what only one side
        has is passed over, with a warning. `weights_only` is as for `load`.
        """
        ranks = self._meet("restore")
        state = checked(state)
        self.wait()
        entries = ranks.first(self._folder.entries)
        if len(set(ranks.each(lambda: step))) > 1:
            raise ValueError("the ranks are restoring different steps.")
        wanted = [entry for entry in entries if step in (None, entry.step)]
        if step is not None and not wanted:
            there = sorted({entry.step for entry in entries}) or "none"
            message = f"There is no checkpoint of step {step}. The steps are {there}"
            raise FileNotFoundError(errno.ENOENT, message, shown(self._place.path))
        problems = []
        for entry in wanted:
            how = self._place / entry.name, entry, ranks, strict, weights_only
            if problem := entry.problem or restoring.restore(state, *how):
                if not entry.problem:
                    self._folder.note_damage(entry, problem)
                problems.append(problem)
                continue
            problems += [e.problem for e in wanted if not e.header and e.step > entry.step]
            for problem in dict.fromkeys(problems):
                warn(f"{problem} The run goes on from step {entry.step}.")
            self._latest = entry.header
            self._rotation.note_restore(entries, is_restored=True)
            return entry.step
        was_never_saved = (e.is_foreign or (e.header and not e.header.is_finished) for e in wanted)
        if step is None and all(was_never_saved):
            self._rotation.note_restore(entries, is_restored=False)
            for problem in problems:  # an unfinished save never removes a whole one
                warn(f"{problem} The run starts from the beginning.")
            return None
        raise CorruptDataError(
            f"no checkpoint in {shown(self._place.path)} can be restored. To start afresh, move "
            "these away or use another folder:\n" + "\n".join(problems)
        )

    def steps(self) -> list[int]:
        """Those that have a finished checkpoint, in ascending order. Pending saves end first."""
        self._block()
        return sorted({entry.step for entry in self._folder.entries() if not entry.problem})

    def best(self) -> int | None:
        """The kept step with the lowest loss, or None if none has a finite one."""
        self._block()
        losses = {e.step: e.loss for e in reversed(self._folder.entries()) if not e.problem}
        finite = [(x, step) for step, x in losses.items() if x is not None and math.isfinite(x)]
        return min(reversed(finite), key=lambda pair: pair[0])[1] if finite else None

    def due(self, seconds: float) -> bool:
        """Whether that long has passed since the last save, or since this was made. All ranks get
        the same answer."""
        return self._connect()[0].meet("due", time.monotonic() - self._saved_at >= seconds)

    def path(self, step: int) -> pathlib.Path | str:
        """Of a step's file, or under torch.distributed its folder, whether or not it exists."""
        step = _at_least(0, "step", step)
        self._block()
        names = (e.name for e in self._folder.entries() if e.step == step and not e.problem)
        path = (self._place / next(names, name_for(step, self._is_joint))).path
        return path if is_url(path) else pathlib.Path(path)

    def wait(self) -> None:
        """Blocks until the pending saves are over, and raises any error that nobody has seen."""
        self._block()
        self._raise_unseen()

    def _block(self) -> None:
        if self._process != os.getpid():  # the parent's saves never end in a forked child
            self._process, self._pending = os.getpid(), {}
        for outcome, step in list(self._pending.items()):
            # In a future's callback this is the writing thread, and the queue lets it do the work.
            background.queue.wait_for((self._place / name_for(step, self._is_joint)).path)
            Future.exception(outcome)  # through the base class, so that it stays unseen

    def _raise_unseen(self) -> None:
        self._pending = {o: s for o, s in self._pending.items() if not o.done() or o.is_unseen()}
        for outcome in self._pending:
            if outcome.done() and outcome.is_unseen():
                outcome.result()

    @property
    def preempted(self) -> bool:
        """Whether a signal has come inside the `with` block, to this or any other rank."""
        return self._connect()[0].meet("preempted", bool(self._signalled))

    def __enter__(self) -> Checkpoints:
        self._handlers.append(Preemption(self._signals, self._signalled))
        return self

    def __exit__(self, *exception: object) -> None:
        try:
            self.wait()
        finally:
            self._handlers.pop().undo()
            if not self._handlers and all(outcome.done() for outcome in self._pending):
                self._finish()

    def _finish(self) -> None:
        self._rotation.release()
        groups, self._groups = self._groups or (), None
        for ranks in groups:
            ranks.close()


def _at_least(least: int, name: str, value: Any) -> int:
    if (number := operator.index(value)) < least:
        raise ValueError(f"{name} is {number}. It has to be {least} or more.")
    return number
