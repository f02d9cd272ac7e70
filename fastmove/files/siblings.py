"""The files beside an index of shards, of which only a few are open at a time."""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from typing import Any, cast

from ..errors import CorruptDataError
from ..transfer.media import Source

Opener = Callable[[str, contextlib.ExitStack], Source]  # the stack gets what is to be closed


def replaced(name: str) -> CorruptDataError:
    return CorruptDataError(
        f"{name} was replaced while it was being read, so what was read may be a mixture, also in "
        "a target that it went into. Load it again."
    )


class Siblings(contextlib.AbstractContextManager["Siblings"]):
    """Sources that are closed and reopened on demand, the least recently used first. A reader keeps
    its source for a whole load, and a model may have more shards than there are descriptors."""

    def __init__(self, opener: Opener, most_open: int) -> None:
        self._opener, self._most_open = opener, most_open
        self._open: dict[str, tuple[Source, contextlib.ExitStack]] = {}  # oldest first
        self._closed: dict[str, tuple[object, int, int]] = {}  # its version, and where it stood
        self._indexes: set[str] = set()  # stay open, since closing one would close its own shards

    def source(self, name: str) -> Source:
        """Call it once for a name. The source opens its file again whenever that is needed."""

        def current() -> Any:
            return self._opened(name)

        def beside(other: str) -> Source:
            self._indexes.add(name)
            return current().beside(other)

        file = _Proxy(lambda: current().file)
        return cast(Source, _Proxy(current, name=current().name, file=file, beside=beside))

    def _opened(self, name: str) -> Source:
        self._open[name] = self._open.pop(name) if name in self._open else self._open_anew(name)
        return self._open[name][0]

    def _open_anew(self, name: str) -> tuple[Source, contextlib.ExitStack]:
        closable = [other for other in self._open if other not in self._indexes]
        if len(closable) == self._most_open:
            source, files = self._open.pop(oldest := closable[0])
            with files:
                self._closed[oldest] = source.version, source.position, source.file.tell()
        with contextlib.ExitStack() as files:
            source = self._opener(name, files)
            if name in self._closed:
                version, source.position, offset = self._closed[name]
                if source.version != version:
                    raise replaced(source.name)
                source.file.seek(offset)
            return source, files.pop_all()

    def __exit__(self, *error: Any) -> None:
        everything = contextlib.ExitStack()
        while self._open:
            everything.push(self._open.popitem()[1][1])
        everything.__exit__(*error)


class _Proxy:
    """Asks for the object that it stands for whenever it is used, since that may be a new one."""

    def __init__(self, current: Callable[[], Any], **own: Any) -> None:
        self._current = current
        vars(self).update(own)

    def __getattr__(self, attribute: str) -> Any:
        return getattr(self._current(), attribute)
