"""`Checkpoints`: a training run that saves in the background and resumes by itself."""

from __future__ import annotations

import contextlib
import errno
import operator
import os
import pathlib
import signal
import time
from collections.abc import Callable, Iterable
from concurrent.futures import Future
from typing import Any, SupportsFloat

import torch.distributed as dist

from ..distributed.ranks import Ranks, is_distributed
from ..errors import CorruptDataError, warn
from ..files import background
from ..files.background import Outcome
from ..files.names import identity_of, is_url, path_of, shown
from ..files.places import Place
from ..files.saving import StorageOptions
from ..reading.renaming import Rename
from ..snapshots.overlap import Optimizers
from . import restoring
from .folder import MOST_RETRIES, Entry, Folder, best_first, by_step, name_for, outrun_error
from .header import RunHeader
from .preemption import Preemption, checked_signals
from .rotation import Rotation
from .state import RestoreCall, checked_state
from .writing import Writing

_TURN_S = 0.5


class _RotatedError(Exception):
    """A live run has saved since its folder was listed."""


class Checkpoints:
    """The checkpoints of one run, in a folder or under a URL.

    It keeps the newest `keep`, or all for None, and the `keep_best` with the lowest loss.
    `signals` are those that set `preempted`. Under torch.distributed every rank has to call `save`,
    `restore`, `due` and `preempted` in the same order. One rank alone may use the rest.
    """

    __module__ = "fastmove"

    def __init__(
        self,
        folder: str | os.PathLike[str],
        *,
        keep: int | None = 3,
        keep_best: int = 1,
        signals: Iterable[int] = (signal.SIGTERM,),
        storage_options: StorageOptions = None,
    ) -> None:
        if (name := path_of(folder)) is None:
            raise TypeError(f"folder is a {type(folder).__name__}. Pass a path or a URL.")
        self._place = Place(name if is_url(name) else os.path.abspath(name), storage_options)
        self._folder = Folder(self._place)
        keep = None if keep is None else _at_least(1, "keep", keep)
        self._rotation = Rotation(self._folder, keep, _at_least(0, "keep_best", keep_best))
        self._signals = checked_signals(signals)
        self._is_joint = is_distributed()
        # For the caller's thread, and for the background.
        self._ranks, self._writers = Ranks(self._is_joint), Ranks(self._is_joint)
        self._writing = Writing(self._folder, self._rotation)
        self._pending: dict[Outcome, int] = {}  # with the step of each
        self._process = os.getpid()
        self._signalled: list[int] = []
        self._handlers: list[Preemption] = []
        self._saved_at = time.monotonic()
        self._latest: RunHeader | None = None  # what was last saved with success, or restored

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
        state, step = checked_state(state), _at_least(0, "step", step)
        value = None if loss is None else float(getattr(loss, "item", lambda: loss)())
        if self._is_joint:
            self._connect_writers()
        elif step in (*self._pending.values(), self._latest and self._latest.step):
            self._await_pending()
        header = self._admit(step, value, ranks)

        def capture() -> Callable[[], None]:
            if self._is_joint:
                write = self._writing.capture_sharded(state, header, overlap, ranks, self._writers)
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
        """Checks that all ranks are making this call, and waits for their pending saves."""
        if not self._is_joint and is_distributed() and dist.get_world_size() > 1:
            raise RuntimeError(
                "this Checkpoints was made before the process group, so the ranks would overwrite "
                "each other's file. Make it on every rank, after init_process_group: every rank "
                f"has to call {call}."
            )
        # Each pending save holds a rank's whole state, so they end first. The ranks wait in short
        # turns: one whose storage has stalled would otherwise let the others' meeting time out.
        while self._ranks.meet(call, self._is_joint and not self._await_pending(_TURN_S)):
            pass
        return self._ranks

    def _connect_writers(self) -> None:
        """Connects the background threads' group: at first, and again after a save that failed on
        any rank, whose messages may still be under way."""
        if self._ranks.meet("save", not (self._writers.group and self._writing.has_succeeded)):
            self._writers.close()
            self._writers.meet("save")

    def _admit(self, step: int, loss: float | None, ranks: Ranks) -> RunHeader:
        """The header of the new checkpoint, with the mean of the ranks' losses."""
        steps, losses = zip(*ranks.each(lambda: (step, loss)))
        if len(set(steps)) > 1:
            raise ValueError(f"the ranks are saving different steps: {list(steps)}.")
        if given := [each for each in losses if each is not None]:
            loss = sum(given) / len(given)
        elif self._latest and self._latest.step == step:  # keep its loss: it may be the best
            loss = self._latest.loss
        return ranks.first(lambda: self._rotation.admit(step, loss))

    def restore(
        self,
        state: Any,
        step: int | None = None,
        *,
        rename: Rename = None,
        strict: bool = True,
        weights_only: bool | None = None,
    ) -> int | None:
        """Loads the newest whole checkpoint, or that of `step`, into the state's own objects.

        Returns its step, or None if nothing was ever saved. Without `strict`, what only one side
        has is passed over, with a warning. `rename` and `weights_only` are as for `load`, and a
        parameter's optimizer state and gradient follow its new name.
        """
        ranks = self._meet("restore")
        call = RestoreCall(checked_state(state), rename, strict, weights_only, ranks)
        self.wait()
        if len(set(ranks.each(lambda: step))) > 1:
            raise ValueError("the ranks are restoring different steps.")
        for _ in range(MOST_RETRIES):
            with contextlib.suppress(_RotatedError):
                return self._restore(call, step)
        raise outrun_error(self._place)

    def _restore(self, call: RestoreCall, step: int | None) -> int | None:
        """Tries the checkpoints of one listing of the folder, the newest first."""
        ranks = self._ranks
        entries = ranks.first(self._folder.entries)

        def start_over_if_rotated() -> None:
            """What seems missing or damaged may be what a live run has since removed."""
            listed = {entry.identity for entry in entries if not entry.problem}
            now = ranks.first(self._folder.entries)
            if any(not (entry.problem or entry.identity in listed) for entry in now):
                raise _RotatedError

        wanted = [entry for entry in entries if step in (None, entry.step)]
        if step is not None and not wanted:
            there = sorted({entry.step for entry in entries}) or "none"
            message = f"There is no checkpoint of step {step!r}. The steps are {there}"
            raise FileNotFoundError(errno.ENOENT, message, shown(self._place.path))
        problems = []
        for index, entry in enumerate(wanted):
            try:
                problem = entry.problem or restoring.restore(call, self._place / entry.name, entry)
            except (OSError, CorruptDataError):
                start_over_if_rotated()
                raise
            if problem:
                if not entry.problem:
                    start_over_if_rotated()
                    self._folder.note_damage(entry, problem)
                problems.append(problem)
                continue
            problems += [e.problem for e in wanted if not e.header and e.step > entry.step]
            for problem in dict.fromkeys(problems):
                warn(f"{problem} The run goes on from step {entry.step}.")
            self._latest = entry.header
            self._rotation.note_restore(entries, is_restored=True)
            if step is None and not entry.is_finite:
                _warn_of_divergence(entry, older=entries[index + 1 :])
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
        """The steps with a finished checkpoint, in ascending order. Pending saves end first."""
        self._await_pending()
        return sorted({entry.step for entry in self._folder.entries() if not entry.problem})

    def best(self) -> int | None:
        """The kept step with the lowest loss, of those whose parameters are all finite.

        None only if there are no steps, because `restore` takes None to mean the newest.
        """
        self._await_pending()
        entries = self._folder.entries()
        for entry in entries:
            if not (entry.header or entry.is_foreign):
                warn(f"{entry.problem} So best() cannot take step {entry.step} into account.")
        if best := best_first(entries):
            return best[0].step
        if by_step(entries):
            raise ValueError(
                f"no step in {shown(self._place.path)} has a finite loss and finite parameters, so "
                "none is the best. Pass loss= to save(), or choose one of steps()."
            )
        return None

    def due(self, seconds: float) -> bool:
        """Whether that long has passed since the last save, or since this was made. All ranks get
        the same answer."""
        return self._ranks.meet("due", time.monotonic() - self._saved_at >= seconds)

    def path(self, step: int) -> pathlib.Path | str:
        """A step's file, or under torch.distributed its folder, whether or not it exists."""
        step = _at_least(0, "step", step)
        self._await_pending()
        names = (e.name for e in self._folder.entries() if e.step == step and not e.problem)
        path = (self._place / next(names, name_for(step, self._is_joint))).path
        return path if is_url(path) else pathlib.Path(path)

    def wait(self) -> None:
        """Blocks until the pending saves are over, and raises any error that nobody has seen."""
        self._await_pending()
        self._raise_unseen()

    def _await_pending(self, timeout: float | None = None) -> bool:
        """Returns whether the pending saves are over. Their errors stay unseen."""
        if self._process != os.getpid():  # the parent's saves never end in a forked child
            self._process, self._pending = os.getpid(), {}
        outcomes = list(self._pending)
        for outcome in outcomes:
            background.queue.wait_until_done(outcome, timeout)
        return all(outcome.done() for outcome in outcomes)

    def _raise_unseen(self) -> None:
        self._pending = {o: s for o, s in self._pending.items() if not o.done() or o.is_unseen()}
        for outcome in self._pending:
            if outcome.done() and outcome.is_unseen():
                outcome.result()

    @property
    def preempted(self) -> bool:
        """Whether a signal has come inside the `with` block, to this or any other rank."""
        return self._ranks.meet("preempted", bool(self._signalled))

    def __getstate__(self) -> dict[str, Any]:
        """A copy has only the settings. Pending saves and the claim on the folder stay here."""
        return _settings(vars(self))

    def __setstate__(self, state: dict[str, Any]) -> None:
        """fastmove 0.2.0 pickled all the attributes."""
        Checkpoints.__init__(self, **(_settings(state) if "_place" in state else state))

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
        self._ranks.close()
        self._writers.close()


def _settings(attributes: dict[str, Any]) -> dict[str, Any]:
    """The arguments that a `Checkpoints` with these attributes was made with."""
    (folder, options), rotation = attributes["_place"], attributes["_rotation"]
    kept = {"keep": rotation._keep, "keep_best": rotation._keep_best}
    return {"folder": folder, **kept, "signals": attributes["_signals"], "storage_options": options}


def _warn_of_divergence(restored: Entry, older: list[Entry]) -> None:
    """Says nothing if no finite step is kept, because some models hold infinities on purpose."""
    if finite := next((entry for entry in older if entry.is_finite), None):
        cure = f"call restore(state, {finite.step})"
        if finite not in by_step([restored, *older]):  # that call takes the step's latest save
            cure = f"move the other saves of that step away from {finite.name}, and {cure}"
        warn(
            f"restore() has loaded step {restored.step}, whose parameters are not all finite. Step "
            f"{finite.step} is the last with finite ones. To go on from there, {cure}."
        )


def _at_least(least: int, name: str, value: Any) -> int:
    if (number := operator.index(value)) < least:
        raise ValueError(f"{name} is {number}. It has to be {least} or more.")
    return number
