"""Loading with torch itself, for the files and the modes that fastmove leaves to it."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import inspect
import types
from typing import Any

import torch
from torch.serialization import default_restore_location

from .._compat import _torch
from .._wire.tensors import typed_storage
from ..reading.contents import Contents, LoadOptions
from ..tensors.placement import Placement
from ..transfer.media import Source
from ..unpickling.limits import TooLargeError
from ..unpickling.opcodes.scan import StorageId
from ..unpickling.substitutes import DeviceMap, Substitutes
from ..unpickling.unpickler import unpickler_for, with_find_class_hooks

_torch_load = torch.serialization.load  # `torch.load` itself may have been set to fastmove's


def skips_data() -> bool:
    """Whether the caller is in one of torch's modes in which a load reads no data."""
    return bool(_torch.active_fake_mode() or _torch.serialization_state.skip_data)


def load(source: Source, where: Any, options: LoadOptions) -> Any:
    source.seek(0)
    safe = options.weights_only
    module = None if safe else options.pickle_module
    return _torch_load(
        source.file, where, module, weights_only=safe, mmap=False, **options.keywords
    )


def whole(source: Source, where: Any, options: LoadOptions) -> Contents:
    """Contents that torch.load builds in one step, with `where` as its `map_location`."""
    return Contents(lambda *_: load(source, where, options), options.select)


def placed(source: Source, options: LoadOptions, graph: bytes | None = None) -> Contents:
    """As `whole`, with fastmove's placement and substitutes."""
    placement, substitutes = options.placement, Substitutes(options.placement, graph)
    if not options.weights_only:
        own = options.pickle_module
        module = types.SimpleNamespace(__name__=__name__, load=getattr(own, "load", None))
        hooks = {"hooks": (substitutes.find_class, None)}
        module.Unpickler = type("Unpickler", (with_find_class_hooks(own.Unpickler),), hooks)
        options = dataclasses.replace(options, pickle_module=module)

    def place(storage: torch.UntypedStorage, location: str) -> torch.UntypedStorage:
        device, finish = placement.route(location)
        storage = finish(storage) if finish else default_restore_location(storage, str(device))
        return placement.note(storage)

    # A trusted load converts only the storages that `place` has noted.
    will_convert = options.dtype or options.later_dtype
    where = place if callable(placement.where) or will_convert else DeviceMap(placement)
    run = functools.partial(load, source, where, options)
    return Contents(lambda *_: substitutes.run(run, options.weights_only), options.select)


def check_limits(graph: bytes, source: Source, options: LoadOptions) -> None:
    """Raises if an untrusted graph would take too much memory. torch.load sets no limits itself, so
    the graph first runs under ours, on unfilled storages."""
    if not options.weights_only:
        return
    storages: dict[str, torch.TypedStorage] = {}

    def unfilled(identifier: Any) -> Any:
        saved = StorageId.parse(identifier[:5])
        storage = torch.UntypedStorage(min(saved.size, source.measure()))
        return storages.setdefault(saved.key, typed_storage(storage, saved.dtype))

    options = dataclasses.replace(options, keywords={})
    try:
        unpickler = unpickler_for(graph, options, None, unfilled, source, encoding="utf-8")
        Substitutes(Placement("cpu"), graph).run(unpickler.load, weights_only=True)
    except TooLargeError:
        raise
    except Exception:
        pass  # torch is about to report it
    finally:
        with contextlib.suppress(Exception):  # only to empty torch's list
            check_sparse_tensors(graph, True)


def check_sparse_tensors(graph: bytes, weights_only: bool) -> None:
    """Checks the sparse tensors that torch's rebuilding functions have listed for the loader."""
    if b"sparse" in graph:
        check = _torch.check_sparse_tensors
        takes_trust = "weights_only" in inspect.signature(check).parameters
        check(**({"weights_only": weights_only} if takes_trust else {}))
