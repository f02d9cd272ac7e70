"""What the storages and devices in one pickle share while any unpickler loads it."""

from __future__ import annotations

import pickle
import sys
import traceback
from typing import Any, TypeVar

import torch

from .._compat import _torch
from ..errors import damaged
from ..tensors.placement import META, Placement, active_placement, placement_for
from ..transfer import buffers
from ..transfer.checksum import crc32
from ..transfer.engine import CPU

T = TypeVar("T")

# The references to a chunk that nobody else holds, so that `fill` may empty it: one in `box`, one
# in the memo, and two each in the arguments of `fill` and in the unpickler's tuple of them.
_CHUNK_REFERENCES = 6


class Session:
    """Made once per pickle, through the pickler's memo."""

    def __init__(self) -> None:
        self.uploads = buffers.Uploads()
        self._placement = placement_for(None if active_placement() else _torchs_map_location())

    @property
    def placement(self) -> Placement:
        return active_placement() or self._placement


def _torchs_map_location() -> Any:
    """The `map_location` of a stock torch.load that is running. torch keeps it in a thread's state
    and leaves it there if the load fails, so it counts only while torch.load is on the stack."""
    where = _torch.serialization_state.map_location
    frames = () if where is None else traceback.walk_stack(sys._getframe())
    is_running = any(frame.f_globals.get("__name__") == _torch.SERIALIZATION for frame, _ in frames)
    return where if is_running else None


def announce(session: Session, location: str, size: int) -> int:
    """Stands for a storage's size in pickles of earlier releases."""
    return size


def storage(
    session: Session, location: str, size: int, data: Any, crc: int | None
) -> torch.UntypedStorage:
    placement = session.placement
    device, finish = placement.route(location)
    if device == META:
        return placement.note(torch.UntypedStorage(size, device=META))
    view = data if type(data) is bytes else buffers.as_bytes_view(data)
    if len(view) != size:
        raise damaged("the pickle", f"a storage of {size:,} bytes came with {len(view):,}")
    result = torch.UntypedStorage(size, device=device)
    if size >= buffers.HUGE_PAGE_BYTES:
        buffers.warming(result, in_background=False)
    check = crc is not None
    if session.uploads.fill(result, view, check) != crc and check:
        raise damaged("the pickle", f"a storage of {size:,} bytes does not match its checksum")
    return placement.note(finish(result) if finish else result)


class Filling:
    """A storage whose bytes come in chunks."""

    def __init__(self, session: Session, location: str, size: int) -> None:
        self.session, self.size = session, size
        self.filled_bytes = self.crc = 0
        device, self.finish = session.placement.route(location)
        self.storage: torch.UntypedStorage | None = torch.UntypedStorage(size, device=device)
        self.warming = buffers.warming(self.storage, in_background=True)

    def add(self, chunk: Any) -> None:
        at, target = self.filled_bytes, self.storage
        try:
            view = buffers.as_bytes_view(chunk)
        except TypeError:
            raise damaged("the pickle", "a storage comes without its bytes") from None
        except ValueError:
            raise pickle.UnpicklingError(
                "a storage's chunk is a PickleBuffer that has been released. A persistent_id that "
                "sets one aside must keep its `raw()`, or a copy."
            ) from None
        if target is None or at + len(view) > self.size:
            raise damaged("the pickle", f"a chunk does not fit its storage of {self.size:,} bytes")
        if target.device != META:
            self.session.uploads.fill(target, view, checksum=False, at=at)
        self.filled_bytes, self.crc = at + len(view), crc32(view, self.crc)


def fill(filling: Filling, *arguments: Any) -> None:
    """Adds a chunk, the first of the arguments, and empties it if only the memo keeps it.

    The last argument is True if the chunk is a part of the pickle itself. Any other chunk may have
    come from `buffers` or `persistent_load`, whose hold on it looks just like a memo's.
    """
    box = [arguments[0]]
    filling.add(box[0])
    is_unpicklers = arguments[-1] is True and type(box[0]) is bytearray
    if is_unpicklers and buffers.references(box) == _CHUNK_REFERENCES:
        buffers.free(box[0])


def filled(filling: Filling, *steps: object) -> torch.UntypedStorage:
    """The complete storage. `steps` are the results of `fill`, and last the CRC or None."""
    result, size, found = filling.storage, filling.size, filling.filled_bytes
    filling.storage = filling.warming = None  # the memo keeps `filling`
    if result is None or found != size:
        raise damaged("the pickle", f"a storage of {size:,} bytes came with {found:,}")
    if steps[-1] not in (filling.crc, None):
        raise damaged("the pickle", f"a storage of {size:,} bytes does not match its checksum")
    return filling.session.placement.note(filling.finish(result) if filling.finish else result)


def shared(
    session: Session, earlier: torch.UntypedStorage, later: torch.UntypedStorage
) -> torch.UntypedStorage:
    """Two writings of one storage become one again, unless it had changed in between."""
    session.uploads.finish()
    if (earlier.device, earlier.nbytes()) != (later.device, later.nbytes()):
        return later
    if later.device == META:
        return earlier
    a, b = (torch.empty(0, dtype=torch.uint8, device=CPU).set_(s.cpu()) for s in (earlier, later))
    return earlier if torch.equal(a, b) else later


def device(session: Session, name: str, always: bool) -> torch.device:
    return session.placement.follow(name, always)


def finish(session: Session, value: T, *ignored: object) -> T:
    """Passes a value through once the uploads queued so far are complete."""
    session.uploads.finish()
    return value
