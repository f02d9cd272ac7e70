"""The checkpoints in a run's folder: which there are, and which is newest.

Each carries a header, and nothing else is kept about it. Only a header proves that it is ours.
"""

from __future__ import annotations

import contextlib
import math
import os
import re
from collections.abc import Iterable
from typing import Any, NamedTuple

from ..checkpoint import save
from ..errors import CorruptDataError, damaged
from ..files import leftovers
from ..files.names import is_url, shown
from ..files.places import Place
from ..files.reading import opened
from ..formats.dcp.reader import MARK, METADATA, OUTLINE
from ..formats.pickles import PickleReader
from ..formats.sniff import HEAD_BYTES, format_of
from ..formats.torchzip.reader import ZipReader
from ..reading.optimizer_state import RUN_KEY
from ..unpickling.opcodes.decoding import decode
from .header import RunHeader, read_header

_NAME = re.compile(r"step-(\d{8,})(?:-\d+)?(\.pt)?")
_SHARDED = re.compile(r"__\d+_\d+\.distcp|\.metadata|\.fastmove-.*\.tmp(\.keep)?")
MOST_RETRIES = 100

Identity = tuple[str, int]


class Entry(NamedTuple):
    """Something with the name of a checkpoint."""

    name: str
    step: int
    header: RunHeader | None
    problem: str = ""  # why it cannot be restored
    is_foreign: bool = False  # it is whole, and someone else's
    is_wreck: bool = False  # it began as a zip, and is too damaged to tell whose it is
    is_link: bool = False  # what it leads to may be restored, but is not the folder's to change

    @property
    def identity(self) -> Identity:
        """What tells one save from another. Headers will not do, because a loss may be NaN."""
        return self.name, self.serial

    @property
    def serial(self) -> int:
        return self.header.serial if self.header else 0

    @property
    def loss(self) -> float | None:
        return self.header.loss if self.header else None

    @property
    def is_finite(self) -> bool:
        """Whether it can be restored, and has finite parameters."""
        return bool(self.header and self.header.is_finite and not self.problem)

    @property
    def is_sound(self) -> bool:
        """Whether its loss is known to be finite too. Only then can it be the best."""
        return self.is_finite and self.loss is not None and math.isfinite(self.loss)

    @property
    def is_sharded(self) -> bool:
        return not self.name.endswith(".pt")


def name_for(step: int, is_sharded: bool, number: int | None = None) -> str:
    return f"step-{step:08d}{'' if number is None else f'-{number}'}{'' if is_sharded else '.pt'}"


def best_first(entries: Iterable[Entry]) -> list[Entry]:
    """The entries that can be the best, lowest loss first. They are given `in_order`."""
    return sorted((e for e in by_step(entries) if e.is_sound), key=lambda entry: entry.loss or 0)


def by_step(entries: Iterable[Entry]) -> list[Entry]:
    """For each step, the entry that `restore` would take. They are given `in_order`."""
    found: dict[int, Entry] = {}
    for entry in entries:
        if not entry.problem:
            found.setdefault(entry.step, entry)
    return list(found.values())


def outrun_error(place: Place) -> RuntimeError:
    return RuntimeError(
        f"a live run removes the checkpoints in {shown(place.path)} faster than they can be read. "
        "Give that run a larger keep, or let it save less often."
    )


class Folder:
    def __init__(self, place: Place) -> None:
        self.place = place
        self._known: dict[str, tuple[object, Entry]] = {}  # with the version of its file
        self._damaged: dict[Identity, str] = {}

    def entries(self) -> list[Entry]:
        """All that are there now, `in_order`.

        A live run may add one and remove another between the listing and the reading. So while
        something that was listed has gone, the folder is listed again.
        """
        versions = self.place.versions()
        for _ in range(MOST_RETRIES):
            known = {}
            for name, version in versions.items():
                seen, entry = self._known.get(name, (None, None))
                if entry is None or seen != version or entry.is_sharded:
                    entry = self.read(name)
                if entry:
                    known[name] = version, entry
            self._known = known
            whole = {name for name, (_, entry) in known.items() if not entry.problem}
            is_complete = whole and not any(map(_NAME.fullmatch, versions.keys() - whole))
            if is_complete or versions == (versions := self.place.versions()):
                return self.in_order(entry for _, entry in known.values())
        raise outrun_error(self.place)

    def in_order(self, entries: Iterable[Entry]) -> list[Entry]:
        """The entries, best to resume from first. That is the order of writing, backwards, except
        that steps which the run has left behind by going back to an earlier one come last."""
        found = [e._replace(problem=self._damaged.get(e.identity, e.problem)) for e in entries]
        found.sort(key=lambda e: (e.serial, e.step), reverse=True)
        current, left_behind, lowest = list[Entry](), list[Entry](), math.inf
        for entry in found:
            (current if entry.step < lowest else left_behind).append(entry)
            lowest = lowest if entry.problem else min(lowest, entry.step)
        return current + left_behind

    def read(self, name: str) -> Entry | None:
        """What has that name now. None if nothing has, or if it is no checkpoint's name."""
        if not (match := _NAME.fullmatch(name)):
            return None
        place = self.place / name
        entry = Entry(name, int(match[1]), None, is_link=place.is_link())
        title, file = shown(place.path), place / MARK if entry.is_sharded else place
        foreign = entry._replace(
            problem=f"{title} was not written by Checkpoints.", is_foreign=True
        )
        try:
            if (header := read_header(file)) is None:
                return entry._replace(problem=f"{title} needs a newer fastmove. Upgrade it.")
        except FileNotFoundError:
            if entry.is_sharded and os.path.isfile(place.path):  # Windows has no other error for it
                return foreign
            if entry.is_sharded and _has_our_keys(place):
                return entry._replace(problem=str(damaged(title, f"{MARK} is missing")))
            others = entry.is_sharded and any(n[0] != "." for n in place.versions())
            return foreign if others or entry.is_link else None
        except CorruptDataError as error:
            return entry._replace(problem=str(error), is_wreck=_began_as_a_zip(file))
        except PermissionError as error:
            return entry._replace(problem=f"{title} cannot be read: {error.strerror}.")
        except (NotADirectoryError, IsADirectoryError):
            return foreign
        except (OSError, MemoryError):  # these say nothing about the file
            raise
        except Exception:  # it has been read, and lacks a header or is no checkpoint of ours
            if _is_broken_pickle(file):
                return entry._replace(problem=str(damaged(title, "its first bytes are wrong")))
            return foreign
        if header.step != entry.step:  # a copy that somebody made
            return foreign
        problem = "" if header.is_finished else f"{title} was never finished."
        return entry._replace(header=header, problem=problem)

    def note_damage(self, entry: Entry, problem: str) -> None:
        """Remembers damage that the header does not show, so that a whole step is kept instead."""
        self._damaged[entry.identity] = problem

    def mark(self, entry: Entry, **changes: Any) -> Entry:
        """Writes a sharded checkpoint's header, with these changes."""
        assert entry.header
        header, file = entry.header._replace(**changes), self.place / entry.name / MARK
        save(
            {RUN_KEY: {"header": header.stored()}},
            file.path,
            fsync=True,
            storage_options=file.options,
        )
        return entry._replace(header=header)

    def remove(self, entry: Entry) -> None:
        place = self.place / entry.name
        if not entry.is_sharded:
            return place.remove()
        # The mark goes last, so that a removal that was cut off is finished by the next.
        for name in (*filter(_SHARDED.fullmatch, sorted(place.versions())), MARK):
            (place / name).remove()
        return place.remove_folder()

    def clear_unmarked(self) -> None:
        """Removes the folders of sharded saves that were killed while they wrote their mark."""
        for name in () if is_url(self.place.path) else os.listdir(self.place.path):
            place = self.place / name
            if _NAME.fullmatch(name) and os.path.isdir(place.path) and _has_only_leftovers(place):
                leftovers.sweep(place.path)
                place.remove_folder()


def _has_only_leftovers(folder: Place) -> bool:
    names = folder.versions()
    return bool(names) and all(name.startswith(".fastmove-") for name in names)


def _has_our_keys(folder: Place) -> bool:
    """Whether DCP's metadata shows that `Checkpoints` wrote it."""
    with contextlib.suppress(OSError), opened((folder / METADATA).path, folder.options) as source:
        return OUTLINE.encode() in bytes(source.read(source.measure()))
    return False


def _is_broken_pickle(file: Place) -> bool:
    """Whether the file only begins as a pickle, as almost any garbage may. Nothing in it is run."""
    with opened(file.path, file.options) as source:
        if format_of(source.read_at(0, HEAD_BYTES)) not in (None, PickleReader):
            return False
        size = source.measure()
        source.file.seek(0)
        with contextlib.suppress(EOFError, ValueError):
            return max(end for *_, end in decode(source.file, size)) != size
    return True


def _began_as_a_zip(file: Place) -> bool:
    """Whether the file starts as a zip does, or is empty or zeros, as a crash can leave it."""
    with contextlib.suppress(FileNotFoundError), opened(file.path, file.options) as source:
        head = source.read_at(0, 4).strip(b"\0")
        return not head or format_of(head) is ZipReader
    return False
