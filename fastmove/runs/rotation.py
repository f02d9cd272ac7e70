"""Which checkpoints one run may replace or remove, and when it does.

A run *owns* what it has written, and what earlier runs that have ended left in the folder. It lists
the folder at its first save. After that a save looks only at the names that it touches.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator

from ..errors import warn
from ..files.names import shown
from .claims import Claim
from .folder import Entry, Folder, Identity, best_first, by_step, name_for
from .header import RunHeader


class Rotation:
    """`admit` is for the caller's thread, and `begin` and `finish` for the background. The rest
    needs the pending saves to be over."""

    def __init__(self, folder: Folder, keep: int | None, keep_best: int) -> None:
        self._folder, self._keep, self._keep_best = folder, keep, keep_best
        self._claim: Claim | None = None
        self._owned: dict[str, Entry] = {}  # by name
        self._written: set[Identity] = set()
        self._seen: set[Identity] | None = None  # all that was there at the last restore
        self._has_restored = False
        self._is_heir = False  # whether it owns what earlier runs have left
        self._highest_step = -1  # of what others had written before the first save
        self._serial = 0
        self._has_diverged = False  # whether the last loss that was given is NaN or infinite

    def note_restore(self, entries: list[Entry], is_restored: bool) -> None:
        self._seen = {entry.identity for entry in entries}
        self._has_restored |= is_restored
        self._count_on_from(entries)

    def admit(self, step: int, loss: float | None) -> RunHeader:
        """The header for a new checkpoint, unless that would push out one of another run's."""
        is_first = not self._claim
        if is_first:
            self._take_over()
        if step <= self._highest_step and not self._has_restored:
            try:
                self._refuse_if_behind(step)
            except RuntimeError:
                if is_first:  # the folder is not this run's after all
                    self.release()
                raise
        self._serial += 1
        return RunHeader(step, self._serial, loss)

    def _take_over(self) -> None:
        """Claims the folder, and inherits its checkpoints unless another run seems to be live."""
        entries = self._folder.entries()
        self._folder.place.make_folder()
        self._claim = Claim(self._folder.place.path)
        others = [e for e in entries if e.header and e.identity not in self._written]
        # No lock shows a run on another host, but what it has saved since our restore does.
        has_news = self._seen is not None and any(e.identity not in self._seen for e in others)
        self._is_heir = self._claim.is_alone and not has_news
        self._owned = {e.name: e for e in entries if e.identity in self._written}
        if self._is_heir:
            self._owned |= {entry.name: entry for entry in others if not entry.is_link}
            self._folder.clear_unmarked()
        self._highest_step = max((entry.step for entry in others), default=-1)
        self._count_on_from(entries)
        losses = (e.loss for e in entries if e.loss is not None and not e.problem)
        self._has_diverged = _is_diverged(next(losses, None))

    def _count_on_from(self, entries: list[Entry]) -> None:
        self._serial = max([self._serial, *(entry.serial for entry in entries)])

    def _refuse_if_behind(self, step: int) -> None:
        entries = self._folder.entries()
        others = (e for e in entries if not e.problem and e.identity not in self._written)
        highest = max((entry.step for entry in others), default=-1)
        # A live run's checkpoint of the same step is not replaced: ours gets a longer name.
        if highest > step or (highest == step and self._is_heir):
            raise RuntimeError(
                f"{shown(self._folder.place.path)} has step {highest} of an earlier run, which a "
                f"save of step {step} would push out. To go on with that run, call restore() "
                "first. To start afresh, use another folder or move its checkpoints away."
            )

    def release(self) -> None:
        """The run has ended. If it saves again, it takes the folder over anew."""
        if self._claim:
            self._claim.release()
        self._claim = None

    def begin(self, header: RunHeader, is_sharded: bool) -> Entry:
        """Chooses the name. A file takes that of its step's last one, which stays until it is
        replaced. What cannot be replaced, or is not this run's, makes the name longer."""
        name, number = name_for(header.step, is_sharded), header.serial
        while (taken := self._folder.read(name)) and not self._make_way(
            taken, Entry(name, header.step, header)
        ):
            name, number = name_for(header.step, is_sharded, number), number + 1
        entry = Entry(name, header.step, header)
        if is_sharded:  # so that the next save clears it away if this one cannot
            self._owned[name] = entry._replace(problem="unfinished")
        return entry

    def _make_way(self, taken: Entry, new: Entry) -> bool:
        """Whether `new` may have the name of `taken`. Removes an unfinished save of our own."""
        if taken.header is None:
            return taken.is_wreck and not (taken.is_sharded or taken.is_link)
        is_worse = taken.is_finite > new.is_finite or (taken.is_sound and _is_diverged(new.loss))
        if is_worse or not self._owns(taken):
            return False
        if taken.is_sharded and not taken.header.is_finished:
            self._folder.remove(self._owned.pop(taken.name))
            return True
        return not taken.is_sharded

    def _owns(self, found: Entry) -> bool:
        owned = self._owned.get(found.name)
        return owned is not None and owned.identity == found.identity and not found.is_link

    def finish(self, written: Entry) -> None:
        """Removes what is no longer needed. Call it once `written` is safely there."""
        self._owned[written.name] = written
        self._written.add(written.identity)
        if written.loss is not None:
            self._has_diverged = _is_diverged(written.loss)
        entries: Iterable[Entry] = self._owned.values()
        if self._keep is None:  # then only an earlier save of this step can have become needless
            entries = (e for e in entries if e.step == written.step or e.problem)
        entries = self._folder.in_order(entries)
        kept = self._kept(entries)
        for entry in entries:
            if entry not in kept:
                self._remove(entry)

    def _kept(self, entries: list[Entry]) -> set[Entry]:
        whole = by_step(entries)
        finite = [entry for entry in entries if entry.is_finite]
        sound = [entry for entry in finite if entry.is_sound and self._has_diverged]
        best = best_first(entries)[: self._keep_best]
        return {*whole[: self._keep], *best, *finite[:1], *sound[:1], *_line_ends(whole)}

    def _remove(self, entry: Entry) -> None:
        try:
            found = self._folder.read(entry.name)  # somebody may have put another file there
            if found and self._owns(found):
                self._folder.remove(found)
        except OSError as error:
            warn(f"cannot remove the old checkpoint {entry.name}, so it stays: {error}")
        else:
            del self._owned[entry.name]


def _line_ends(entries: list[Entry]) -> Iterator[Entry]:
    """The entries with a higher step than all that were written after them: the newest, and the end
    of each line that the run has left by going back. Such an end may be the finished run."""
    highest = -1
    for entry in sorted(entries, key=lambda entry: entry.serial, reverse=True):
        if entry.step > highest:
            highest = entry.step
            yield entry


def _is_diverged(loss: float | None) -> bool:
    return loss is not None and not math.isfinite(loss)
