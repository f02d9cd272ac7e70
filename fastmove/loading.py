"""`load` and `load_into`: torch's signature and trust model, on fastmove's engine."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterator
from typing import Any

import torch
from torch.utils.serialization import config

from .errors import CorruptDataError, warn
from .files.names import is_url, path_of
from .files.progress import ProgressArgument, reporting
from .files.reading import opened
from .files.saving import StorageOptions
from .formats.pickles import PickleReader
from .formats.reader import Reader
from .formats.sniff import reader_for
from .into.filling import IncomingState, fill
from .into.plan import Keys
from .pickling.pickler import unpickling_module
from .reading.contents import LoadOptions
from .reading.deferred import Deferred
from .reading.dtypes import checked_dtype
from .reading.renaming import Rename, Renaming
from .reading.selection import path_for
from .tensors.placement import MapLocation, placement_for
from .unpickling.opcodes.decoding import TooDeepError
from .unpickling.survivors import load_renamed
from .unpickling.unpickler import check_keywords


def load(
    f: Any,
    map_location: MapLocation = None,
    pickle_module: Any = None,
    *,
    weights_only: bool | None = None,
    mmap: bool | None = None,
    checksum: bool = True,
    progress: ProgressArgument = False,
    select: Any = None,
    rename: Rename = None,
    dtype: torch.dtype | None = None,
    storage_options: StorageOptions = None,
    **pickle_load_args: Any,
) -> Any:
    """Like `torch.load`, on any machine. The content decides the format, not the name.

    `select` is a key, or a tuple of keys and indices: only that part is read, built and judged.
    A key that a dict lacks is taken as a prefix of its keys. `rename` then applies to each entry's
    dotted path: it is a dict from a prefix to its replacement, or a function from a name to a name,
    and None drops the entry unread. Floating-point tensors arrive in `dtype`, if it is given. `f`
    may be a URL, for whose fsspec back end `storage_options` are.

    Damage raises CorruptDataError, but `mmap=True` and `checksum=False` skip the check of the
    tensors' data. `weights_only=False` lets the file run code: use it only on what you trust.
    """
    weights_only = _is_restricted(weights_only, pickle_module)
    placement, module = placement_for(map_location), unpickling_module(pickle_module)
    options = LoadOptions(placement, weights_only, module, pickle_load_args, checksum=checksum)
    options.select, options.dtype = path_for(select), checked_dtype(dtype)
    check_keywords(options)
    options.buffers = pickle_load_args.pop("buffers", None)
    is_path = (path := path_of(f)) is not None and not is_url(path)
    if mmap and not is_path:
        raise ValueError("f must be a file path in order to use the mmap argument")
    renaming = None if rename is None else Renaming(rename)
    with _reading(f, options, progress, storage_options, rename) as reader:
        if mmap and not reader.can_map:
            raise RuntimeError(
                f"mmap=True needs torch's zip format, and {reader.name} is a {reader.format} file"
            )
        options.mmap = bool(
            is_path and reader.can_map and (config.load.mmap if mmap is None else mmap)
        )
        return load_renamed(reader.load, options, renaming) if renaming else reader.load(options)


def load_into(
    target: Any,
    f: Any,
    *,
    map_location: MapLocation = None,
    select: Any = None,
    rename: Rename = None,
    strict: bool = True,
    atomic: bool = True,
    weights_only: bool | None = None,
    checksum: bool = True,
    progress: ProgressArgument = False,
    storage_options: StorageOptions = None,
) -> Keys:
    """Like `target.load_state_dict(load(f, select=select, rename=rename))`, with the bytes going
    straight into the target's own tensors. Returns `missing_keys` and `unexpected_keys`.

    A target has `state_dict` and `load_state_dict`, or is a tensor, or is a dict of targets and of
    other values, which are replaced. A mismatch leaves it untouched, and with `atomic` so does a
    damaged file, which is read twice for that.

    Tensors on the meta device are allocated in their own dtype, where `load` with this
    `map_location` would put the file's. All others stay where they are.
    """
    placement = placement_for(map_location)
    options = LoadOptions(placement, _is_restricted(weights_only, None), checksum=checksum)
    options.select = path_for(select)
    with _reading(f, options, progress, storage_options, rename) as reader:
        return fill(target, reader, options, strict, atomic, rename)


@contextlib.contextmanager
def filling_from(
    f: Any, weights_only: bool | None, storage_options: StorageOptions
) -> Iterator[IncomingState]:
    """The first half of `load_into`, for a caller that has to see the saved state."""
    options = LoadOptions(placement_for(), _is_restricted(weights_only, None), deferred=Deferred())
    with _reading(f, options, False, storage_options) as reader:
        yield IncomingState(reader.load(options), reader.name, options, atomic=True)


@contextlib.contextmanager
def _reading(
    f: Any,
    options: LoadOptions,
    progress: ProgressArgument,
    storage_options: StorageOptions,
    rename: Rename = None,
) -> Iterator[Reader]:
    whole = not options.select and rename is None and str(options.placement.where) != "meta"
    with opened(f, storage_options, whole) as source, _naming(source.name):
        reader = reader_for(source)
        total = reader.measure() if progress else 0
        with reporting(progress, total, "loading") as options.progress:
            try:
                yield reader
                reader.finish()
            except EOFError:
                if not isinstance(reader, PickleReader):  # then it came from the object's own code
                    raise
                message = f"{source.name} is cut short: its pickle ends early."
                raise CorruptDataError(message) from None


@contextlib.contextmanager
def _naming(name: str) -> Iterator[None]:
    try:
        yield
    except TooDeepError as error:
        raise CorruptDataError(f"{name}: {error}") from None
    except UnicodeDecodeError as error:
        error.reason += f'. If Python 2 wrote {name}, pass encoding="latin1" to fastmove.load'
        raise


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
