"""A drop-in for the standard `pickle` module: `from fastmove import pickle`.

As with the standard module, loading runs code from the data. Load only what you trust.
"""

from __future__ import annotations

import io
import operator
import pickle as _stock
import sys
from collections.abc import Callable, Iterable
from pickle import DEFAULT_PROTOCOL, HIGHEST_PROTOCOL, PickleBuffer, UnpicklingError
from typing import TYPE_CHECKING, Any

from . import _record
from ._compat import _torch
from ._wire import objects, session
from .errors import CorruptDataError
from .files.saving import giving_up
from .formats import sniff
from .formats.pickles import ran_out
from .formats.record import reader, writer
from .mixin.context import Handles, InlineContext, Ledger
from .mixin.dump import dump_inline
from .pickling.pickler import chosen_module, persistent_id_of, subclass
from .reading.contents import LoadOptions
from .tensors.placement import MapLocation, placement_for
from .transfer.media import Sink
from .unpickling.substitutes import Substitutes

if not TYPE_CHECKING:  # the constants and exceptions; the rest is redefined below
    from pickle import *  # noqa: F403
else:

    def __getattr__(name: str) -> Any: ...


__all__ = list(_stock.__all__)  # type: ignore[attr-defined]

# The Pickler class wraps its output in calls of these. They are none of the user's data, so a
# subclass's `find_class`, which may be a list of allowed names, is not asked about them.
_FRAMING: dict[tuple[str, str], Any] = {
    (f.__module__, f.__name__): f for f in (session.Session, session.finish, objects.same)
}
_FRAMING[session.__name__, "announce"] = lambda _, location, size: size  # and allocates nothing

_BufferCallback = Callable[[PickleBuffer], Any] | None


def _protocol(protocol: int | None, buffer_callback: _BufferCallback) -> int:
    protocol = DEFAULT_PROTOCOL if protocol is None else operator.index(protocol)
    if protocol > HIGHEST_PROTOCOL:
        raise ValueError(f"pickle protocol must be <= {HIGHEST_PROTOCOL}")
    if 0 <= protocol < 5 and buffer_callback is not None:
        raise ValueError("buffer_callback needs protocol >= 5")
    return HIGHEST_PROTOCOL if protocol < 0 else protocol


def dumps(
    obj: Any,
    protocol: int | None = None,
    *,
    fix_imports: bool = True,
    buffer_callback: _BufferCallback = None,
    pickle_module: Any = None,
    checksum: bool = True,
    compact: bool = False,
) -> bytes:
    """Like `pickle.dumps`. Stock `pickle.loads` opens the result wherever fastmove is installed.

    `pickle_module` may be cloudpickle or dill, to save lambdas and local classes by value.
    `compact` writes only the bytes that the tensors reach, so offsets and strides may change.
    """
    protocol = _protocol(protocol, buffer_callback)
    if protocol >= 4:
        return writer.dumps(
            obj, protocol, chosen_module(pickle_module), bool(checksum), buffer_callback, compact
        )
    file = io.BytesIO()
    dump(
        obj,
        file,
        protocol,
        fix_imports=fix_imports,
        pickle_module=pickle_module,
        checksum=checksum,
        compact=compact,
    )
    return file.getvalue()


def dump(
    obj: Any,
    file: Any,
    protocol: int | None = None,
    *,
    fix_imports: bool = True,
    buffer_callback: _BufferCallback = None,
    pickle_module: Any = None,
    checksum: bool = True,
    compact: bool = False,
) -> None:
    """Like `pickle.dump`. The tensors are streamed, so memory does not grow with the object."""
    protocol, module = _protocol(protocol, buffer_callback), chosen_module(pickle_module)
    give_up = giving_up(file)
    try:
        how = bool(checksum), buffer_callback, compact, fix_imports
        writer.dump(obj, Sink(file), protocol, module, *how)
    except BaseException:
        give_up()
        raise


def loads(
    data: Any,
    /,
    *,
    fix_imports: bool = True,
    encoding: str = "ASCII",
    errors: str = "strict",
    buffers: Iterable[Any] | None = None,
    map_location: MapLocation = None,
) -> Any:
    """Like `pickle.loads`, for fastmove's pickles and ordinary ones, on any machine.

    `map_location` means what it means to `torch.load`.
    """
    keywords = {"fix_imports": fix_imports, "encoding": encoding, "errors": errors}
    options = LoadOptions(placement_for(map_location), keywords=keywords, buffers=buffers)
    return sniff.pickle_in(data).load(options)


def load(
    file: Any,
    *,
    fix_imports: bool = True,
    encoding: str = "ASCII",
    errors: str = "strict",
    buffers: Iterable[Any] | None = None,
    map_location: MapLocation = None,
) -> Any:
    """Like `pickle.load`. It consumes exactly one pickle from a file, a pipe or a socket."""
    keywords = {"fix_imports": fix_imports, "encoding": encoding, "errors": errors}
    options = LoadOptions(placement_for(map_location), keywords=keywords, buffers=buffers)
    return sniff.next_pickle(file).load(options)


class Pickler(_stock.Pickler):
    """Like `pickle.Pickler`, with its memo and its hooks for subclasses.

    It writes an ordinary pickle with the storages inline, so `dump` is the faster of the two.
    """

    def __init__(
        self,
        file: Any,
        protocol: int | None = None,
        fix_imports: bool = True,
        buffer_callback: _BufferCallback = None,
        *,
        pickle_module: Any = None,
        checksum: bool = True,
    ) -> None:
        super().__init__(file, protocol, fix_imports=fix_imports, buffer_callback=buffer_callback)
        self.__settings = (
            _protocol(protocol, buffer_callback),
            chosen_module(pickle_module),
            checksum,
        )
        self.__written: Handles = {}
        self.__other = None
        if self.__settings[1] is not _stock:
            other = subclass(self.__settings[1].Pickler)
            self.__other = other(file, self.__settings[0], buffer_callback=buffer_callback)

    def dump(self, obj: Any, /) -> None:
        # torch.save takes the storages itself. If __init__ has not run, the base class says so.
        caller = sys._getframe().f_back
        in_torch = caller is not None and caller.f_globals.get("__name__") == _torch.SERIALIZATION
        if in_torch or "_Pickler__settings" not in vars(self):
            super().dump(obj)
            return
        context = InlineContext(*self.__settings, Ledger(self.__written))
        if self.__other is None:
            dump_inline(self, super().dump, obj, context)
            return
        if persistent_id := persistent_id_of(self):
            self.__other.persistent_id = persistent_id
        own = getattr(self, "reducer_override", None), getattr(self, "dispatch_table", None)
        dump_inline(self.__other, self.__other.dump, obj, context, *own)

    def clear_memo(self) -> None:
        super().clear_memo()
        self.__written.clear()
        if self.__other is not None:
            self.__other.clear_memo()


class Unpickler(_stock.Unpickler):
    """Like `pickle.Unpickler`. A subclass's `find_class` also governs what a record contains.

    It holds a whole record in memory, so `load` is the leaner of the two.
    """

    def __init__(
        self,
        file: Any,
        *,
        fix_imports: bool = True,
        encoding: str = "ASCII",
        errors: str = "strict",
        buffers: Iterable[Any] | None = None,
        map_location: MapLocation = None,
    ) -> None:
        self.__keywords: Any = {"fix_imports": fix_imports, "encoding": encoding, "errors": errors}
        self.__map_location = map_location
        super().__init__(file, buffers=buffers, **self.__keywords)

    def load(self) -> Any:
        """Runs the standard `load` with a temporary `find_class`, which gives this load's options
        to the functions that open records, and places the storages of ordinary pickles."""
        if "_Unpickler__keywords" not in vars(self):
            return super().load()  # which says that __init__ has not run
        options = LoadOptions(placement_for(self.__map_location), keywords=self.__keywords)
        substitutes, own = Substitutes(options.placement), self.find_class
        has_begun = False

        def find_class(module: str, name: str) -> Any:
            nonlocal has_begun
            has_begun = True
            if (module, name) == (_record.__name__, "unpack"):
                return lambda header, body, *rest: reader.unpack(header, body, rest, options)
            if (module, name) == (_record.__name__, "unwrap"):
                return lambda label, *parts: reader.unwrap(label, parts, options)
            if (module, name) == (_record.__name__, "loads"):
                return lambda data: reader.loads(data, options)
            if (module, name) in _FRAMING:
                return _FRAMING[module, name]
            return substitutes.find_class(own, module, name)

        if type(self).find_class is not _stock.Unpickler.find_class:
            options.find_class = find_class
        vars(self)["find_class"] = find_class
        try:
            return substitutes.run(super().load)
        except (UnpicklingError, EOFError) as error:
            is_truncated = type(error) is UnpicklingError and "truncated" in str(error)
            if is_truncated or (has_begun and ran_out(error)):
                raise CorruptDataError(f"the pickle is cut short: {error}") from None
            raise
        finally:
            del vars(self)["find_class"]
