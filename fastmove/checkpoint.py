"""`save` and `load`: torch's signatures, file format and trust model, on fastmove's engine."""

from __future__ import annotations

import contextlib
import io
import os
import pickle
from typing import Any

import torch
from torch.utils.serialization import config

from .errors import CorruptDataError, warn
from .files import background
from .files.progress import ProgressArgument, reporting
from .files.saving import Target, path_of
from .formats import keyed as graph
from .formats import legacy as foreign
from .formats import pickles, record
from .formats.keyed import Trust
from .formats.sniff import Format, sniff
from .formats.torchzip import reader as store
from .formats.torchzip.members import Records
from .formats.torchzip.split import TorchSplitter
from .formats.torchzip.writer import Archive, checked_alignment
from .pickling.pickler import chosen_module, unpickling_module
from .tensors.placement import MapLocation, Placement, placement_for
from .transfer import steady
from .transfer.engine import Pieces, Progress
from .transfer.media import Sink, Source, name_of, open_source

_torch_save = torch.serialization.save  # `torch.save` itself may have been set to the one below


def save(
    obj: object,
    f: Any,
    pickle_module: Any = pickle,
    pickle_protocol: int = 2,
    _use_new_zipfile_serialization: bool = True,
    _disable_byteorder_record: bool = False,
    *,
    checksum: bool | None = None,
    progress: ProgressArgument = False,
    fsync: bool = False,
) -> None:
    """Like `torch.save`. A path is replaced atomically: if this fails, the old file stays whole.

    `progress` is True for a bar, or a function of the bytes done and their total. `fsync` makes
    the file survive a power loss. `checksum` defaults to torch's `get_crc32_options()`.
    """
    module = chosen_module(pickle_module)
    writer = Writer(f, checksum, progress, fsync, not _disable_byteorder_record)
    wait_for_earlier_saves(f)
    if not _use_new_zipfile_serialization or torch.serialization._serialization_tls.skip_data:
        with writer.target.opened() as file:
            _torch_save(obj, file, module, pickle_protocol, _use_new_zipfile_serialization)
        return
    splitter = TorchSplitter(pickle_protocol, module)
    pickled = splitter.graph(obj)
    steady.holding(splitter.storages, lambda: writer.write(pickled, splitter.pieces()))


def wait_for_earlier_saves(target: object) -> None:
    if (path := path_of(target)) is not None:
        background.queue.wait_for(path)


class Writer:
    """One save's target and options, as they stand at its call. Another thread may do the writing,
    and would not see torch's settings for this one."""

    def __init__(
        self,
        f: Any,
        checksum: bool | None,
        progress: ProgressArgument,
        fsync: bool,
        byteorder: bool = True,
    ) -> None:
        self.target = Target(f, fsync)
        self._checksum = bool(config.save.compute_crc32 if checksum is None else checksum)
        self._progress = progress
        self._layout = checked_alignment(config.save.storage_alignment), byteorder

    def write(self, pickled: bytes, storages: Pieces) -> None:
        archive = Archive(pickled, storages, *self._layout)
        with (
            self.target.opened() as file,
            reporting(self._progress, archive.size, "saving") as report,
        ):
            archive.write(Sink(file), self._checksum, report)


def load(
    f: Any,
    map_location: MapLocation = None,
    pickle_module: Any = None,
    *,
    weights_only: bool | None = None,
    mmap: bool | None = None,
    checksum: bool = True,
    progress: ProgressArgument = False,
    **pickle_load_args: Any,
) -> Any:
    """Like `torch.load`, on any machine. The content decides the format, not the name.

    Damage raises CorruptDataError, but `mmap=True` and `checksum=False` skip the check of the
    tensors' data. `weights_only=False` lets the file run code: use it only on what you trust.
    """
    trust = _trust(weights_only, pickle_module, pickle_load_args)
    placement = placement_for(map_location)
    path = path_of(f)
    if mmap and path is None:
        raise ValueError("f must be a file path in order to use the mmap argument")
    if path is None and not hasattr(f, "read"):
        raise TypeError(f"cannot load from {type(f).__name__}: pass a path or a binary stream")
    wait_for_earlier_saves(f)
    with contextlib.nullcontext(f) if path is None else open(path, "rb") as file:
        name = name_of(file)
        if not (file.seekable() if hasattr(file, "seekable") else hasattr(file, "seek")):
            file = io.BytesIO(file.read())  # a zip's directory comes last
        source = open_source(file)
        source.name = name
        kind = sniff(source)
        if mmap and kind not in (Format.ZIP, Format.SAFETENSORS):
            raise RuntimeError(
                f"mmap=True needs torch's zip format, and {name} is a {kind.value} file"
            )
        with reporting(progress, source.measure() if progress else 0, "loading") as report:
            if kind is not Format.ZIP:
                return _load_other(kind, file, source, placement, trust, checksum, report)
            mapped = config.load.mmap if mmap is None else mmap
            return _load_zip(
                file, source, placement, trust, mapped and path is not None, checksum, report
            )


def _trust(weights_only: bool | None, pickle_module: Any, keywords: dict[str, Any]) -> Trust:
    """torch's rules, its environment variables included."""
    force, force_not = (
        os.environ.get(name, "").lower() in ("1", "y", "yes", "true")
        for name in ("TORCH_FORCE_WEIGHTS_ONLY_LOAD", "TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD")
    )
    if force and force_not:
        raise RuntimeError(
            "TORCH_FORCE_WEIGHTS_ONLY_LOAD and TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD are both set"
        )
    if weights_only is None and force_not:
        warn(
            "TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD is set, so the file is loaded with weights_only=False"
        )
        weights_only = False
    weights_only = force or (pickle_module is None if weights_only is None else weights_only)
    if weights_only and pickle_module is not None:
        raise RuntimeError("Can not safely load weights when explicit pickle_module is specified")
    trust = Trust(weights_only, unpickling_module(pickle_module), keywords)
    trust.check_keywords()
    return trust


def _load_zip(
    file: Any,
    source: Source,
    placement: Placement,
    trust: Trust,
    mapped: bool,
    checksum: bool,
    progress: Progress,
) -> Any:
    records = Records(source)
    if store.is_torchscript(records):
        fallback = None if torch.cuda.is_available() else "cpu"
        return foreign.through_torch(file, source, placement.where or fallback, trust)
    pickled = store.read_graph(records, checksum)
    for_torch = torch.serialization._serialization_tls.skip_data or torch._guards.active_fake_mode()
    swapped = store.needs_byte_swap(records)
    if trust.weights_only and (for_torch or swapped):
        graph.rehearse(pickled, source.name, source.measure())
    if for_torch:
        return foreign.through_torch(file, source, placement.where, trust)
    if swapped:
        for number in range(len(records.names) if checksum else 0):
            records.read(number)
        return foreign.load_placed(file, source, placement, trust)
    storages = store.ZipStore(records, mapped, checksum, progress)
    return graph.load(pickled, source.name, storages, placement, trust, source.measure())


def _load_other(
    kind: Format,
    file: Any,
    source: Source,
    placement: Placement,
    trust: Trust,
    checksum: bool,
    progress: Progress,
) -> Any:
    if kind is Format.SAFETENSORS:
        return foreign.load_safetensors(source, placement)
    if kind is Format.LEGACY:
        for pickled in foreign.check_legacy(source):
            if trust.weights_only:
                graph.rehearse(pickled, source.name, source.measure())
    if kind in (Format.LEGACY, Format.TAR):
        return foreign.load_placed(file, source, placement, trust)
    if trust.weights_only:
        raise pickle.UnpicklingError(
            f"{source.name} is a {kind.value}, not a torch checkpoint, and loading it can run any "
            "code. If you trust it, pass weights_only=False."
        )
    options = record.ReadOptions(None, None, trust.keywords, None, checksum, progress)
    with placement:
        if kind is Format.RECORD:
            return record.read(source, options)
        try:
            return pickles.load(file, options, trust.pickle_module)
        except EOFError:
            raise CorruptDataError(f"{source.name} is cut short: its pickle ends early.") from None
