"""Ordinary pickles, whoever wrote them. Those that fastmove writes inline are among them."""

from __future__ import annotations

import io
import pickle
from collections.abc import Callable
from typing import Any

from ..errors import CorruptDataError, cut_short, damaged
from ..reading.contents import Contents, LoadOptions
from ..transfer.media import Source
from ..unpickling.cutting import cut_to_selection
from ..unpickling.opcodes.decoding import read_one_pickle
from ..unpickling.substitutes import Substitutes
from ..unpickling.unpickler import unpickler_for
from . import not_checkpoints
from .reader import Reader, require_trust
from .record.layout import OPENING_BYTES, may_be_record, resembles_record
from .torchzip.layout import LOCAL_MAGIC


class PickleReader(Reader):
    """Hands the source's file to an unpickler, which takes exactly one pickle from it."""

    format = "pickle"

    def __init__(self, source: Source, head: bytes, data: memoryview | None = None) -> None:
        """`head` is how the data begins. `data` is all of it, if it is in memory."""
        super().__init__(source)
        self._head, self._data = head, data

    def contents(self, options: LoadOptions) -> Contents:
        require_trust(self, options)
        # A shorter head may end inside the name of another of fastmove's functions.
        if len(self._head) >= OPENING_BYTES - 3 and resembles_record(self._head):
            self.check_head()
        file, unfollowed = self.source.file, options.select
        if unfollowed:
            file, unfollowed = cut_to_selection(read_one_pickle(file), options, self.name)
        return Contents(lambda *_: self._unpickle(file, options), unfollowed)

    def _unpickle(self, file: Any, options: LoadOptions) -> Any:
        substitutes = Substitutes(options.placement, self._data)

        def find_class(find: Callable[[str, str], Any], module: str, name: str) -> Any:
            if f"{module}.{name}" == not_checkpoints.JOBLIB_ARRAY:
                raise not_checkpoints.not_a_checkpoint(self.name, not_checkpoints.JOBLIB)
            return substitutes.find_class(find, module, name)

        unpickler = unpickler_for(file, options, find_class, buffers=options.buffers)
        try:
            return substitutes.run(unpickler.load)
        except Exception as error:
            head = file.seen if isinstance(file, Replay) else self._head
            raise _diagnosed(error, head, self.name) from error.__cause__

    def check_head(self) -> None:
        """Raises if the first bytes alone show that this is no ordinary pickle. A record with a
        damaged signature may still be a well-formed one, so an unpickler might not notice."""
        no_error = Exception()
        if (error := _diagnosed(no_error, self._head, self.name)) is not no_error:
            raise error


class Replay:
    """A file with its first bytes put back."""

    def __init__(self, file: Any, head: bytes) -> None:
        self._file = file
        self._head = io.BytesIO(head)
        self.seen = b""

    def _note(self, data: bytes) -> bytes:
        if len(self.seen) < OPENING_BYTES:
            self.seen += data[: OPENING_BYTES - len(self.seen)]
        return data

    def read(self, size: int) -> bytes:
        parts = [self._head.read(size)]
        size -= len(parts[0])
        while size and (part := self._file.read(size)):
            parts.append(part)
            size -= len(part)
        return self._note(b"".join(filter(None, parts)))

    def readline(self) -> bytes:
        line = self._head.readline()
        return self._note(line if line.endswith(b"\n") else line + self._file.readline())


def ran_out(error: Exception) -> bool:
    """Whether an unpickler has found no next opcode, which it reports like the end of a file."""
    return type(error) is EOFError and str(error) == "Ran out of input"


def _diagnosed(error: Exception, head: bytes, name: str) -> Exception:
    """The error to raise for an unpickler's, given how the data began. It may be the same one."""
    if head and len(head) < OPENING_BYTES and may_be_record(head):
        return cut_short(name, "its header", OPENING_BYTES, len(head))
    if head.startswith(LOCAL_MAGIC):
        return CorruptDataError(f"{name} is a zip, not a pickle. Open it with fastmove.load.")
    if len(head) >= OPENING_BYTES // 2 and resembles_record(head):
        return damaged(name, "its first bytes are not quite those of a fastmove record")
    # CPython's own tests want the EOFError after a lone opcode.
    if type(error) is pickle.UnpicklingError or (len(head) > 1 and ran_out(error)):
        if what := not_checkpoints.by_magic(head):
            return CorruptDataError(f"{name} is not a pickle. It is {what}")
        return CorruptDataError(f"{name} is cut short, damaged or not a pickle: {error}")
    return error
