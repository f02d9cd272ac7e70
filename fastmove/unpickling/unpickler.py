"""Making an unpickler from a load's options."""

from __future__ import annotations

import functools
import io
from collections.abc import Callable
from typing import Any

from .._compat import _torch
from ..reading.contents import LoadOptions
from ..transfer.media import Source
from .limits import Limited

FindClass = Callable[[str, str], Any]


def unpickler_for(
    file: Any,
    options: LoadOptions,
    around: Callable[[FindClass, str, str], Any] | None = None,
    persistent_load: Callable[[Any], Any] | None = None,
    source: Source | None = None,
    **defaults: Any,
) -> Any:
    """An unpickler for a file or for bytes. `defaults` are keywords that the options may override.

    `around(find, module, name)` answers for each global, and may ask `find`. Under `weights_only`
    the unpickler is torch's restricted one instead, with limits set by the size of the `source`.
    """
    if isinstance(file, bytes):
        # The C unpickler is fast if it can peek.
        file = io.BufferedReader(io.BytesIO(file), 1 << 16)
    elif isinstance(file, memoryview):
        file = io.BufferedReader(_ViewFile(file), 1 << 16)
    keywords = {**defaults, **options.keywords}
    if options.weights_only:
        assert source is not None
        unpickler = _torch.RestrictedUnpickler(file, **keywords)
        unpickler.persistent_load = persistent_load
        return Limited(unpickler, source.measure(), source.name)
    unpickler = with_find_class_hooks(options.pickle_module.Unpickler)(file, **keywords)
    unpickler.hooks = around, options.find_class
    if persistent_load:
        unpickler.persistent_load = persistent_load
    return unpickler


class _ViewFile(io.RawIOBase):
    """A file over a memoryview, of which BytesIO would first copy the whole."""

    def __init__(self, view: memoryview) -> None:
        self._rest = view

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        part, self._rest = self._rest[: len(buffer)], self._rest[len(buffer) :]
        buffer[: len(part)] = part
        return len(part)


@functools.lru_cache(maxsize=16)
def with_find_class_hooks(base: Any) -> Any:
    """A subclass of an unpickler whose `find_class` obeys its attribute `hooks`. That is a pair of
    `around`, as for `unpickler_for`, and a replacement for the base's own. Either may be None."""

    def find_class(self: Any, module: str, name: str) -> Any:
        around, find = self.hooks
        find = find or functools.partial(base.find_class, self)
        return around(find, module, name) if around else find(module, name)

    return type("Unpickler", (base,), {"find_class": find_class})


def check_keywords(options: LoadOptions) -> None:
    """Raises for a misspelt argument of `load`. Those that it does not know go to the unpickler,
    which would refuse them, but not every file reaches one."""
    if not options.keywords:
        return
    cls = _torch.RestrictedUnpickler if options.weights_only else options.pickle_module.Unpickler
    try:
        cls(io.BytesIO(), **options.keywords)
    except TypeError as error:
        raise TypeError(
            f"load() passes {', '.join(options.keywords)} on to the unpickler, which says: "
            f"{error}. Check the spelling."
        ) from None
