"""`Checkpoints`: a training run that saves in the background and resumes by itself."""

from __future__ import annotations

import contextlib
import contextvars
import errno
import functools
import operator
import os
import pathlib
import pickle
import signal
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, SupportsFloat

import torch
import torch.distributed as dist

from ..errors import CorruptDataError, warn
from ..files import background
from ..files.background import Outcome
from ..files.names import identity_of, is_url, path_of, shown
from ..files.places import Place
from ..files.reading import opened
from ..files.saving import StorageOptions
from ..formats.refusal import check_globals
from ..formats.scan import scan
from ..formats.torchzip.reader import ZipReader
from ..into import fill_from
from ..loading import load_into
from ..overlap import Optimizers
from ..snapshots import Snapshot
from .folder import KEY, Entry, Folder, Header, name_for
from .preemption import Preemption
from .ranks import Ranks, is_distributed
from .rotation import Rotation
from .state import State, captured, checked, resume


class Checkpoints:
    """The checkpoints of one run, in a folder or under a URL.

    It keeps the newest `keep`, or all for None, and the `keep_best` with the lowest loss.
    Under torch.distributed every rank has to make it, and to call `save`, `restore` and
    `preempted` in the same order.
    """

    __module__ = "fastmove"

    def __init__(
        self,
        folder: str | os.PathLike[str],
        *,
        keep: int | None = 3,
        keep_best: int = 0,
        storage_options: StorageOptions = None,
    ) -> None:
        if (name := path_of(folder)) is None:
            raise TypeError(f"folder is a {type(folder).__name__}. Pass a path or a URL.")
        self._place = Place(name if is_url(name) else os.path.abspath(name), storage_options)
        self._folder = Folder(self._place)
        keep = None if keep is None else _at_least(1, "keep", keep)
        self._rotation = Rotation(self._folder, keep, _at_least(0, "keep_best", keep_best))
        self._is_joint = is_distributed()
        self._groups: tuple[Ranks, Ranks] | None = None
        self._pending: dict[Outcome, int] = {}  # with the step of each
        self._process = os.getpid()
        self._signalled: list[int] = []
        self._handlers: list[Preemption] = []
        self._is_checked = False
        self._latest: Header | None = None  # what was last saved with success, or restored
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
        capture = self._capture_sharded if self._is_joint else self._capture_file
        path = identity_of((self._place / name_for(step, self._is_joint)).path)
        outcome = background.queue.submit(
            path, lambda: capture(state, header, overlap), can_cancel=False
        )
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

    def _admit(self, step: int, loss: float | None, ranks: Ranks) -> Header:
        steps, losses = zip(*ranks.each(lambda: (step, loss)))
        if len(set(steps)) > 1:
            raise ValueError(f"the ranks are saving different steps: {list(steps)}.")
        if given := [each for each in losses if each is not None]:
            loss = sum(given) / len(given)
        elif self._latest and self._latest.step == step:  # it may be the best
            loss = self._latest.loss
        return ranks.first(lambda: self._rotation.admit(step, loss))

    def _capture_file(
        self, state: State, header: Header, overlap: Optimizers
    ) -> Callable[[], None]:
        dicts = captured(state)
        dicts[KEY]["header"] = header.stored()
        snapshot = Snapshot(dicts, overlap=overlap)

        def write() -> None:
            with snapshot:
                entry = self._rotation.begin(header, is_sharded=False)
                path, options = self._place / entry.name
                snapshot.save(path, checksum=True, fsync=True, storage_options=options)
            self._latest = header
            self._rotation.finish(entry)
            self._warn_if_it_needs_trust(path)

        return functools.partial(contextvars.copy_context().run, write)  # with torch's settings

    def _capture_sharded(
        self, state: State, header: Header, overlap: Optimizers
    ) -> Callable[[], None]:
        from . import sharded  # importing DCP takes a second

        ranks, writers = self._connect()
        snapshots: list[Snapshot] = []
        device = torch.cuda.current_device() if torch.cuda.is_initialized() else None

        def capture() -> None:
            tensors, outline = sharded.flattened(state, captured(state), ranks)
            self._warn_if_it_needs_trust(outline)
            snapshots.append(Snapshot(tensors, pickle, pickle.HIGHEST_PROTOCOL, overlap=overlap))

        def begin() -> Entry:
            entry = self._rotation.begin(header, is_sharded=True)
            (self._place / entry.name).make_folder()
            self._folder.mark(entry, is_finished=False)
            return entry

        def write() -> None:
            if device is not None:  # a thread starts on GPU 0, which is another rank's
                torch.cuda.set_device(device)
            with snapshots.pop() as snapshot:
                entry = writers.first(begin)
                try:
                    crc = sharded.write(snapshot, self._place / entry.name, writers)
                except Exception:
                    with contextlib.suppress(Exception):
                        writers.first(lambda: self._folder.remove(entry))
                    raise
            writers.first(lambda: self._rotation.finish(self._folder.mark(entry, metadata_crc=crc)))
            self._latest = header

        ranks.each(capture)
        return write

    def _warn_if_it_needs_trust(self, f: Any) -> None:
        """At a run's first save, and not days later when it has to resume."""
        if self._is_checked:
            return
        self._is_checked = True
        try:
            with opened(f, self._place.options) as source:
                (reader := ZipReader(source)).read_graph(checksum=False)
            check_globals(scan(reader.graph).globals, "the checkpoint", False)
        except pickle.UnpicklingError as error:
            warn(f"restore() will need weights_only=False. {str(error).splitlines()[0]}")

    def restore(
        self, state: Any, step: int | None = None, *, weights_only: bool | None = None
    ) -> int | None:
        """Loads the newest whole checkpoint, or that of `step`, into the state's own objects.

        Returns its step, or None if nothing was ever saved. `weights_only` is as for `load`.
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
            problem = entry.problem or self._load(state, entry, weights_only, ranks)
            if problem:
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

    def _load(self, state: State, entry: Entry, weights_only: bool | None, ranks: Ranks) -> str:
        """Says what is damaged, on any rank. Then the state is as it was."""
        assert entry.header
        place, crc = self._place / entry.name, entry.header.metadata_crc
        target, dicts = {**state, KEY: None}, {}
        is_direct = not (entry.is_sharded or self._is_joint)

        def read() -> str:
            try:
                if is_direct:
                    how: Any = {"weights_only": weights_only, "storage_options": place.options}
                    load_into(target, place.path, **how)
                    return ""
                from . import sharded

                if entry.is_sharded:
                    dicts.update(sharded.read(state, place, crc, ranks, weights_only))
                else:
                    dicts.update(sharded.read_file(state, place, ranks, weights_only))
            except CorruptDataError as error:
                return str(error)
            return ""

        def apply() -> None:
            if not is_direct:
                fill_from(target, dicts, shown(place.path))
            extras: Any = target.pop(KEY)
            state.update(target)
            resume(state, extras)

        if problem := max(ranks.each(read)):
            self._folder.note_damage(entry, problem)
        else:
            ranks.each(apply)
        return problem

    def steps(self) -> list[int]:
        """Those that have a finished checkpoint, in ascending order. Pending saves end first."""
        self._block()
        return sorted({entry.step for entry in self._folder.entries() if not entry.problem})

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
        """Whether SIGTERM has come inside the `with` block, to this or any other rank."""
        return self._connect()[0].meet("preempted", bool(self._signalled))

    def __enter__(self) -> Checkpoints:
        self._handlers.append(Preemption([signal.SIGTERM], self._signalled))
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
