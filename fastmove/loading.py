"""`load`: torch's signature and trust model, on fastmove's engine."""

from __future__ import annotations

import os
from typing import Any

from torch.utils.serialization import config

from .errors import CorruptDataError, warn
from .files.progress import ProgressArgument, reporting
from .files.reading import opened
from .files.saving import path_of
from .formats.base import LoadOptions
from .formats.pickles import PickleReader
from .formats.sniff import reader_for
from .formats.unpickler import check_keywords
from .pickling.pickler import unpickling_module
from .tensors.placement import MapLocation, placement_for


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
    weights_only = _is_restricted(weights_only, pickle_module)
    placement, module = placement_for(map_location), unpickling_module(pickle_module)
    options = LoadOptions(placement, weights_only, module, pickle_load_args, checksum=checksum)
    check_keywords(options)
    is_path = path_of(f) is not None
    if mmap and not is_path:
        raise ValueError("f must be a file path in order to use the mmap argument")
    with opened(f) as source:
        reader = reader_for(source)
        if mmap and not reader.can_map:
            raise RuntimeError(
                f"mmap=True needs torch's zip format, and {source.name} is a {reader.format} file"
            )
        options.mmap = bool(
            is_path and reader.can_map and (config.load.mmap if mmap is None else mmap)
        )
        with reporting(
            progress, source.measure() if progress else 0, "loading"
        ) as options.progress:
            try:
                return reader.load(options)
            except EOFError:
                if not isinstance(reader, PickleReader):  # then it came from the object's own code
                    raise
                message = f"{source.name} is cut short: its pickle ends early."
                raise CorruptDataError(message) from None


def _is_restricted(weights_only: bool | None, pickle_module: Any) -> bool:
    """torch's rules for `weights_only`, its environment variables included."""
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
    return weights_only
