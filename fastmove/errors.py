"""The package's exceptions and warnings."""

from __future__ import annotations

import contextlib
import itertools
import os
import pickle
import re
import reprlib
import sys
import warnings
from collections.abc import Collection, Iterator
from types import FrameType
from typing import Any

_PACKAGE = os.path.dirname(__file__) + os.sep
_LISTED_KEYS = 50
_brief = reprlib.Repr()
_brief.maxstring = 200


class CorruptDataError(pickle.UnpicklingError):
    """The data is cut short, damaged, or not what it should be."""

    __module__ = "fastmove"

    def __init__(self, message: str = "", *details: object) -> None:
        """The message may quote the file, whose text must not control the terminal."""
        super().__init__(re.sub(r"[^\n -~]", _escaped, str(message)), *details)


def _escaped(match: re.Match[str]) -> str:
    return match[0] if match[0].isprintable() else ascii(match[0])[1:-1]


class DeviceFallbackWarning(UserWarning):
    """Something was loaded onto another device, because its own does not exist here."""

    __module__ = "fastmove"


def listed(keys: Collection[Any]) -> str:
    shown = ", ".join(map(_brief.repr, itertools.islice(keys, _LISTED_KEYS)))
    return shown + (f" and {len(keys) - _LISTED_KEYS:,} more" if len(keys) > _LISTED_KEYS else "")


def cut_short(name: str, part: str, needed: int, remaining: int) -> CorruptDataError:
    return CorruptDataError(
        f"{name} is cut short: {part} needs {needed:,} bytes and {max(remaining, 0):,} remain. "
        "Check that it was written and copied completely."
    )


def damaged(name: str, cause: str) -> CorruptDataError:
    return CorruptDataError(f"{name} is damaged: {cause}. Restore it from another copy.")


def damaged_or_edited(name: str, part: str) -> CorruptDataError:
    """For data that a load can map, and so a program can change without its checksum."""
    return CorruptDataError(
        f"{damaged(name, f'{part} does not match its checksum')} If it was edited in place through "
        "mmap, which does not update checksums, fastmove.load opens it with checksum=False."
    )


def text_ids(name: str) -> CorruptDataError:
    return CorruptDataError(
        f"{name} was saved with pickle_protocol=0, at which torch refers to its tensors' data in a "
        "way that torch.load cannot read either. Save it again without that argument."
    )


@contextlib.contextmanager
def remarking(remark: str, kinds: Any = Exception) -> Iterator[None]:
    """Adds to the message of an error of these kinds, and keeps its class."""
    try:
        yield
    except Warning:  # an error only by the user's filter
        raise
    except kinds as error:
        if isinstance(error, OSError):
            error.strerror = f"{error.strerror or error}. {remark}"
            error.args = (error.errno, error.strerror) if error.errno else (error.strerror,)
        elif isinstance(text := error.args[0] if error.args else "", str):
            error.args = (f"{text}\n{remark}", *error.args[1:])
        raise


def warn(message: str, category: type[Warning] = UserWarning) -> None:
    """Warns at the nearest line outside this package."""
    frame: FrameType | None = sys._getframe()
    level = 1
    while frame is not None and frame.f_code.co_filename.startswith(_PACKAGE):
        frame = frame.f_back
        level += 1
    warnings.warn(message, category, stacklevel=level)
