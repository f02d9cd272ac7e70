"""Capturing one checkpoint on the caller's thread, and writing it in the background."""

from __future__ import annotations

import contextlib
import contextvars
import functools
import io
import pickle
import pickletools
import zipfile
from collections.abc import Callable

import torch

from ..checkpoint import Writer
from ..distributed.ranks import Ranks
from ..errors import warn
from ..snapshots.overlap import Optimizers
from ..unpickling.opcodes.scan import scan
from ..unpickling.trust import check_globals
from .capture import captured
from .folder import Entry, Folder
from .header import RunHeader
from .rotation import Rotation
from .snapshot import RunSnapshot
from .state import State

_UNRESTRICTED = {"POP", "POP_MARK", "LONG4"}  # the opcodes of protocol 2 that weights_only refuses


class Writing:
    """Each `capture_` method returns a function for the background thread, which writes the
    checkpoint and then removes the needless ones."""

    def __init__(self, folder: Folder, rotation: Rotation) -> None:
        self._folder, self._rotation = folder, rotation
        self._announced: set[str] = set()
        self.has_succeeded = True  # whether the last sharded write did

    def capture_file(
        self, state: State, header: RunHeader, overlap: Optimizers
    ) -> Callable[[], None]:
        snapshot = RunSnapshot(*captured(state, {"header": header.stored()}), 2, overlap)
        self._warn_if_it_needs_trust(snapshot._skeleton())

        def write() -> None:
            with snapshot:
                final = header._replace(is_finite=snapshot.has_finite_parameters())
                entry = self._rotation.begin(final, is_sharded=False)
                path, options = self._folder.place / entry.name
                writer = Writer(path, True, progress=False, fsync=True, storage_options=options)
                snapshot.write_with(final, header, writer)
            self._rotation.finish(entry)

        return functools.partial(contextvars.copy_context().run, write)  # with torch's settings

    def capture_sharded(
        self, state: State, header: RunHeader, overlap: Optimizers, ranks: Ranks, writers: Ranks
    ) -> Callable[[], None]:
        from . import sharded  # importing DCP takes a second

        folder, snapshots = self._folder, list[RunSnapshot]()
        device = torch.cuda.current_device() if torch.cuda.is_initialized() else None

        def capture() -> None:
            dicts, parameters = captured(state, {})
            tensors, outline = sharded.flattened(dicts, ranks.rank)
            with zipfile.ZipFile(io.BytesIO(outline)) as archive:
                self._warn_if_it_needs_trust(archive.read("archive/data.pkl"))
            snapshots.append(RunSnapshot(tensors, parameters, pickle.HIGHEST_PROTOCOL, overlap))

        def begin(is_finite: bool) -> Entry:
            entry = self._rotation.begin(header._replace(is_finite=is_finite), is_sharded=True)
            (folder.place / entry.name).make_folder()
            folder.mark(entry, is_finished=False)
            return entry

        def write() -> None:
            self.has_succeeded = False
            if device is not None:  # a thread starts on GPU 0, which is another rank's
                torch.cuda.set_device(device)
            with snapshots.pop() as snapshot:
                is_finite = all(writers.each(snapshot.has_finite_parameters))
                entry = writers.first(lambda: begin(is_finite))
                try:
                    crc = sharded.write(snapshot, folder.place / entry.name, writers)
                except Exception:
                    with contextlib.suppress(Exception):
                        writers.first(lambda: folder.remove(entry))
                    raise
            writers.first(lambda: self._rotation.finish(folder.mark(entry, metadata_crc=crc)))
            self.has_succeeded = True

        ranks.each(capture)
        return write

    def _warn_if_it_needs_trust(self, graph: bytes) -> None:
        """Warns at the first save that `weights_only` would refuse, not days later at a resume."""
        if (found := scan(graph)).simple:
            return
        try:
            check_globals(found.globals, "the checkpoint", False)
            if any(opcode.name in _UNRESTRICTED for opcode, *_ in pickletools.genops(graph)):
                raise pickle.UnpicklingError("It has a tuple inside itself, or a huge integer.")
        except pickle.UnpicklingError as error:
            if (cause := str(error).splitlines()[0]) not in self._announced:
                self._announced.add(cause)
                warn(f"restore() will need weights_only=False. {cause}")
