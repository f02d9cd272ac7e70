"""Reading a converted file back before it replaces anything, since OUT may be the only copy."""

from __future__ import annotations

import collections
import contextlib
import os
import pickle
import shutil
import tempfile
from collections.abc import Iterable, Iterator
from typing import IO

import torch

from ..formats.listing.names import walk
from ..formats.listing.tensors import Tensor
from ..survey import Survey
from ..transfer.media import open_source
from .ledger import ConversionError

TensorKind = tuple[torch.dtype, tuple[int, ...]]  # a dtype and a shape
_COPY_BYTES = 4 << 20


@contextlib.contextmanager
def read_back(output: IO[bytes], expected: Iterable[TensorKind]) -> Iterator[IO[bytes]]:
    """Gives the file to write, and then raises unless it is sound and holds the expected tensors.

    An upload or a pipe cannot be read back, so it gets a copy of a temporary file that has passed.
    """
    if output.readable() and output.seekable():
        yield output
        _check(output, expected)
        return
    with tempfile.TemporaryFile() as temporary:
        yield temporary
        _check(temporary, expected)
        temporary.seek(0)
        shutil.copyfileobj(temporary, output, _COPY_BYTES)


def _check(file: IO[bytes], expected: Iterable[TensorKind]) -> None:
    file.flush()
    file.seek(0)
    try:
        survey = Survey(open_source(file))
        survey.verify()
        found = (value.view() for _, value in walk(survey.root) if isinstance(value, Tensor))
        kinds = collections.Counter((view.dtype, tuple(view.size)) for view in found)
        if kinds != collections.Counter(expected):
            raise ValueError("its tensors have other dtypes or shapes than they should")
    except (EOFError, ValueError, pickle.UnpicklingError) as error:
        raise ConversionError(
            "what was written does not read back, so nothing was replaced. Unless the disk is at "
            f"fault, this is a bug in fastmove: please report it. Reading it said: {error}"
        ) from None
    file.seek(0, os.SEEK_END)
