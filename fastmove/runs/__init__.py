"""`Checkpoints`: a training run that saves in the background and resumes by itself."""

from __future__ import annotations

import errno
import operator
import os
import pathlib
import pickle
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, SupportsFloat

import torch.distributed as dist

from ..errors import CorruptDataError, warn
from ..files.background import Outcome
from ..files.names import is_url, path_of, shown
from ..files.places import Place
from ..files.reading import opened
from ..files.saving import StorageOptions
from ..formats.refusal import check_globals
from ..formats.scan import scan
from ..formats.torchzip.reader import ZipReader
from ..into import fill_from
from ..loading import load_into
from ..overlap import Optimizers
from ..snapshots import save_async
from .folder import KEY, Entry, Folder, Header
from .preemption import Preemption
from .ranks import Ranks, is_distributed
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
        self._keep = None if keep is None else _at_least(1, "keep", keep)
        self._keep_best = _at_least(0, "keep_best", keep_best)
        self._place = Place(name if is_url(name) else os.path.abspath(name), storage_options)
        self._folder, self._serial = Folder(self._place), 0
        self._ranks, self._writers = Ranks(), Ranks()  # for the caller, and for the background
        self._pending: list[Outcome] = []
        self._process = os.getpid()
        self._signalled: list[bool] = []
        self._handlers: list[Preemption] = []
        self._is_checked = False
        self._latest: Header | None = None  # what was last saved or restored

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
        self._check_ranks()
        state, step = checked(state), _at_least(0, "step", step)
        value = None if loss is None else float(getattr(loss, "item", lambda: loss)())
        outcome = Outcome()
        outcome.set_running_or_notify_cancel()
        start = self._start_sharded if self._ranks.group else self._start_file
        writing, finish = start(state, step, value, overlap)

        def end(_: object) -> None:
            try:
                writing.result()
                finish()
            except BaseException as error:
                outcome.fail(self._place.path, error)
            else:
                outcome.set_result(None)

        writing.add_done_callback(end)  # on the writing thread, before any later save
        try:  # only now, so that an earlier failure does not cost this save too
            self._raise_unseen()
        finally:
            self._pending.append(outcome)
        return outcome

    def _check_ranks(self) -> None:
        if not self._ranks.group and is_distributed() and dist.get_world_size() > 1:
            raise RuntimeError(
                "this Checkpoints was made before the process group, so the ranks would overwrite "
                "each other's file. Make it on every rank, after init_process_group."
            )

    def _new_entry(self, step: int, loss: float | None) -> Entry:
        if loss is None and self._latest and self._latest.step == step:  # it may be the best
            loss = self._latest.loss
        entry = self._folder.new_entry(step, loss, bool(self._ranks.group), self._serial + 1)
        assert entry.header
        self._serial, self._latest = entry.header.serial, entry.header
        return entry

    def _start_file(
        self, state: State, step: int, loss: float | None, overlap: Optimizers
    ) -> tuple[Future[Any], Callable[[], object]]:
        entry, dicts = self._new_entry(step, loss), captured(state)
        assert entry.header
        dicts[KEY]["header"] = entry.header.stored()
        path, options = self._place / entry.name

        def finish() -> None:
            self._folder.prune(entry, self._keep, self._keep_best)
            self._warn_if_it_needs_trust(path)

        how: dict[str, Any] = {"fsync": True, "overlap": overlap, "storage_options": options}
        return save_async(dicts, path, checksum=True, **how), finish

    def _start_sharded(
        self, state: State, step: int, loss: float | None, overlap: Optimizers
    ) -> tuple[Future[Any], Callable[[], object]]:
        from . import sharded  # importing DCP takes a second

        self._block()  # the background has one process group
        tensors: dict[str, Any] = {}

        def prepare() -> tuple[int, float | None]:
            flat, outline = sharded.flattened(state, captured(state), self._ranks)
            tensors.update(flat)
            self._warn_if_it_needs_trust(outline)
            return step, loss

        steps, losses = zip(*self._ranks.each(prepare))
        if len(set(steps)) > 1:
            raise ValueError(f"the ranks are saving different steps: {list(steps)}.")
        given = [each for each in losses if each is not None]
        mean = sum(given) / len(given) if given else None
        entry = self._ranks.first(lambda: self._new_entry(step, mean))
        files = sharded.Files(self._place / entry.name)

        def commit() -> None:
            marked = self._folder.mark(entry, metadata_crc=files.metadata_crc)
            self._folder.prune(marked, self._keep, self._keep_best)

        writing = sharded.start(tensors, files, self._writers, overlap)
        return writing, lambda: self._writers.first(commit)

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
        self._check_ranks()
        state = checked(state)
        self.wait()
        entries = self._ranks.first(self._folder.entries)
        if len(set(self._ranks.each(lambda: step))) > 1:
            raise ValueError("the ranks are restoring different steps.")
        wanted = [entry for entry in entries if step in (None, entry.step)]
        if step is not None and not wanted:
            there = sorted({entry.step for entry in entries}) or "none"
            message = f"There is no checkpoint of step {step}. The steps are {there}"
            raise FileNotFoundError(errno.ENOENT, message, shown(self._place.path))
        problems = []
        for entry in wanted:
            problem = entry.problem or self._load(state, entry, weights_only)
            if problem:
                problems.append(problem)
                continue
            problems += [e.problem for e in wanted if not e.header and e.step > entry.step]
            for problem in dict.fromkeys(problems):
                warn(f"{problem} The run goes on from step {entry.step}.")
            self._latest = entry.header
            return entry.step
        if step is None and all(e.header and not e.header.is_finished for e in wanted):
            for problem in problems:  # an unfinished save never removes a whole one
                warn(f"{problem} The run starts from the beginning.")
            return None
        raise CorruptDataError(
            f"no checkpoint in {shown(self._place.path)} can be restored. To start afresh, move "
            "these away or use another folder:\n" + "\n".join(problems)
        )

    def _load(self, state: State, entry: Entry, weights_only: bool | None) -> str:
        """Says what is damaged, on any rank. Then the state is as it was."""
        assert entry.header
        place, crc = self._place / entry.name, entry.header.metadata_crc
        target, dicts = {**state, KEY: None}, {}
        is_direct = not (entry.is_sharded or self._ranks.group)

        def read() -> str:
            try:
                if is_direct:
                    how: Any = {"weights_only": weights_only, "storage_options": place.options}
                    load_into(target, place.path, **how)
                    return ""
                from . import sharded

                if entry.is_sharded:
                    dicts.update(sharded.read(state, place, crc, self._ranks, weights_only))
                else:
                    dicts.update(sharded.read_file(state, place, self._ranks, weights_only))
            except CorruptDataError as error:
                return str(error)
            return ""

        def apply() -> None:
            if not is_direct:
                fill_from(target, dicts, shown(place.path))
            extras: Any = target.pop(KEY)
            state.update(target)
            resume(state, extras)

        if problem := max(self._ranks.each(read)):
            self._folder.note_damage(entry, problem)
        else:
            self._ranks.each(apply)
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
        path = (
            self._place / next(names, f"step-{step:08d}" + ".pt" * (not self._ranks.group))
        ).path
        return path if is_url(path) else pathlib.Path(path)

    def wait(self) -> None:
        """Blocks until the pending saves are over, and raises any error that nobody has seen."""
        self._block()
        self._raise_unseen()

    def _block(self) -> None:
        if self._process != os.getpid():  # the parent's saves never end in a forked child
            self._process, self._pending = os.getpid(), []
        for outcome in self._pending[:]:
            Future.exception(outcome)  # through the base class, so that it stays unseen

    def _raise_unseen(self) -> None:
        self._pending = [each for each in self._pending if not each.done() or each.is_unseen()]
        for outcome in self._pending:
            if outcome.done() and outcome.is_unseen():
                outcome.result()

    @property
    def preempted(self) -> bool:
        """Whether SIGTERM has come inside the `with` block, to this or any other rank."""
        return self._ranks.any(bool(self._signalled))

    def __enter__(self) -> Checkpoints:
        self._handlers.append(Preemption(self._signalled))
        return self

    def __exit__(self, *exception: object) -> None:
        try:
            self.wait()
        finally:
            self._handlers.pop().undo()


def _at_least(least: int, name: str, value: Any) -> int:
    if (number := operator.index(value)) < least:
        raise ValueError(f"{name} is {number}. It has to be {least} or more.")
    return number
