"""What the storages and devices in one pickle share while any unpickler loads it."""

from __future__ import annotations

import contextlib
import sys
import traceback
from typing import Any, TypeVar

import torch

from .. import _torch
from ..errors import damaged
from ..tensors.placement import META, Placement, active_placement, placement_for
from ..transfer import buffers
from ..transfer.engine import CPU

T = TypeVar("T")


class Session:
    """Made once per pickle, through the pickler's memo."""

    def __init__(self) -> None:
        self.uploads = buffers.Uploads()
        self.announced: tuple[torch.UntypedStorage, object] | None = None
        self._placement = placement_for(None if active_placement() else _torchs_map_location())

    @property
    def placement(self) -> Placement:
        return active_placement() or self._placement


def _torchs_map_location() -> Any:
    """That of a stock torch.load that is running. One that has failed leaves its own behind."""
    where = _torch.serialization_state.map_location
    frames = () if where is None else traceback.walk_stack(sys._getframe())
    is_running = any(frame.f_globals.get("__name__") == _torch.SERIALIZATION for frame, _ in frames)
    return where if is_running else None


def announce(session: Session, location: str, size: int) -> int:
    """Gets the next storage's memory ready while the unpickler reads its bytes."""
    if session.placement.route(location).device == CPU:
        with contextlib.suppress(RuntimeError):  # a damaged size, which `storage` will report
            blank = torch.UntypedStorage(size, device=CPU)
            session.announced = blank, buffers.warming(blank.data_ptr(), size, blank)
    return size


def storage(
    session: Session, location: str, size: int, data: Any, crc: int | None
) -> torch.UntypedStorage:
    device, finish = session.placement.route(location)
    if device == META:
        return session.placement.note(torch.UntypedStorage(size, device=META))
    view = buffers.as_bytes_view(data)
    if view.nbytes != size:
        raise damaged("the pickle", f"a storage of {size:,} bytes came with {view.nbytes:,}")
    result = session.announced[0] if session.announced else None
    session.announced = None
    warm = result is not None and (result.nbytes(), result.device) == (size, device)
    if result is None or not warm:
        result = torch.UntypedStorage(size, device=device)
    check = crc is not None
    if session.uploads.fill(result, view, check, warm) != crc and check:
        raise damaged("the pickle", f"a storage of {size:,} bytes does not match its checksum")
    return session.placement.note(finish(result) if finish else result)


def device(session: Session, name: str, always: bool) -> torch.device:
    return session.placement.follow(name, always)


def finish(session: Session, value: T, *ignored: object) -> T:
    """Passes a value through once the uploads queued so far are complete."""
    session.uploads.finish()
    return value
