"""The checkpoints in a run's folder: which there are, which is newest, and which may go.

Each carries a header, and nothing else is kept about it. Only a header proves that it is ours.
"""

from __future__ import annotations

import math
import pickle
import re
from typing import Any, NamedTuple

from ..checkpoint import save
from ..errors import CorruptDataError, warn
from ..files.names import shown
from ..files.places import Place
from ..loading import load

KEY = "_fastmove"  # in a checkpoint, beside the keys of the state
MARK = "fastmove.pt"  # holds the header in a sharded checkpoint, which is a folder
METADATA = ".metadata"
_VERSION = 1
_NAME = re.compile(r"step-(\d{8,})(?:-\d+)?(\.pt)?")
_SHARDED = re.compile(r"__\d+_\d+\.distcp|\.metadata|\.fastmove-.*\.tmp(\.keep)?")


class Header(NamedTuple):
    step: int
    serial: int  # counts the folder's saves, because steps can go back and clocks can too
    loss: float | None = None
    is_finished: bool = True
    metadata_crc: int | None = None

    def stored(self) -> dict[str, Any]:
        return {"version": _VERSION, **self._asdict()}


class Entry(NamedTuple):
    """Something with the name of a checkpoint."""

    name: str
    step: int
    header: Header | None
    problem: str = ""  # why it cannot be restored
    is_foreign: bool = False  # it is whole, and someone else's

    @property
    def is_sharded(self) -> bool:
        return not self.name.endswith(".pt")


class Folder:
    def __init__(self, place: Place) -> None:
        self.place = place
        # Reading a file's header takes as long as going through its pickle.
        self._known: dict[str, tuple[object, Entry]] = {}
        self._damaged: dict[tuple[str, Header | None], str] = {}

    def entries(self, written: Entry | None = None) -> list[Entry]:
        """Best to resume from first. That is the last one written, unless the run has since gone
        back to an earlier step: what it has left behind comes after all the others."""
        known = {}
        for name, version in self.place.versions().items():
            if not (match := _NAME.fullmatch(name)):
                continue
            seen, entry = self._known.get(name, (None, None))
            if written and name == written.name:
                entry = written
            elif entry is None or seen != version or entry.is_sharded:
                entry = self._read(Entry(name, int(match[1]), None))
            if entry:
                known[name] = version, entry
        self._known = known
        found = [
            e._replace(problem=self._damaged.get((e.name, e.header), e.problem))
            for _, e in known.values()
        ]
        found.sort(key=lambda e: (e.header.serial if e.header else 0, e.step), reverse=True)
        current, left_behind, lowest = list[Entry](), list[Entry](), math.inf
        for entry in found:
            (current if entry.step < lowest else left_behind).append(entry)
            lowest = lowest if entry.problem else min(lowest, entry.step)
        return current + left_behind

    def _read(self, entry: Entry) -> Entry | None:
        """None if it is not there after all."""
        place = self.place / entry.name
        name, file = shown(place.path), place / MARK if entry.is_sharded else place
        foreign = entry._replace(problem=f"{name} was not written by Checkpoints.", is_foreign=True)
        try:
            stored = load(file.path, select=(KEY, "header"), storage_options=place.options)
            if stored.pop("version") > _VERSION:
                return foreign._replace(problem=f"{name} needs a newer fastmove. Upgrade it.")
            header = Header(**stored)
        except FileNotFoundError:
            others = entry.is_sharded and any(n[0] != "." for n in place.versions())
            return foreign if others else None
        except CorruptDataError as error:
            return entry._replace(problem=str(error))
        except (NotADirectoryError, IsADirectoryError, LookupError, TypeError, AttributeError):
            return foreign
        except pickle.UnpicklingError:
            return foreign
        if header.step != entry.step:  # a copy that somebody made
            return foreign
        problem = "" if header.is_finished else f"{name} was never finished."
        return entry._replace(header=header, problem=problem)

    def note_damage(self, entry: Entry, problem: str) -> None:
        """So that it does not take the place of a whole one."""
        self._damaged[entry.name, entry.header] = problem

    def new_entry(self, step: int, loss: float | None, is_sharded: bool, least: int) -> Entry:
        """A file can take the name of its step's last one, which stays until it is replaced."""
        self.place.make_folder()
        entries = self.entries()
        serial = max([least, *(e.header.serial + 1 for e in entries if e.header)])
        stem, suffix = f"step-{step:08d}", "" if is_sharded else ".pt"
        taken = next((e for e in entries if e.name == stem + suffix), None)
        if taken and taken.header and not taken.header.is_finished:
            self._remove(taken)
        elif taken and (taken.is_foreign or is_sharded):
            stem += f"-{serial}"
        entry = Entry(stem + suffix, step, Header(step, serial, loss))
        if is_sharded:
            (self.place / entry.name).make_folder()
            self.mark(entry, is_finished=False)
        return entry

    def mark(self, entry: Entry, **changes: Any) -> Entry:
        assert entry.header
        header, file = entry.header._replace(**changes), self.place / entry.name / MARK
        save(
            {KEY: {"header": header.stored()}}, file.path, fsync=True, storage_options=file.options
        )
        return entry._replace(header=header)

    def prune(self, written: Entry, keep: int | None, keep_best: int) -> None:
        """Call it once `written` is safely there."""
        assert written.header
        last = written.header.serial
        own = [(e, e.header) for e in self.entries(written) if e.header and e.header.serial <= last]
        whole: dict[int, tuple[Entry, Header]] = {}
        for entry, header in own:
            if not entry.problem:
                whole.setdefault(entry.step, (entry, header))
        losses = {e: h.loss for e, h in whole.values() if h.loss is not None and h.loss < math.inf}
        kept = {e for e, _ in list(whole.values())[:keep]}
        kept.update(sorted(losses, key=losses.__getitem__)[:keep_best])
        for entry, _ in own:
            try:
                if entry not in kept:
                    self._remove(entry)
            except OSError as error:
                warn(f"cannot remove the old checkpoint {entry.name}, so it stays: {error}")

    def _remove(self, entry: Entry) -> None:
        place = self.place / entry.name
        if not entry.is_sharded:
            return place.remove()
        # The mark goes last, so that a removal that was cut off is finished by the next.
        for name in (*filter(_SHARDED.fullmatch, sorted(place.versions())), MARK):
            (place / name).remove()
        return place.remove_folder()
