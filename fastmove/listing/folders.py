"""Finding the checkpoints in a folder, the damaged ones included."""

from __future__ import annotations

import contextlib
import os
import re
import zipfile
from collections.abc import Iterator

from ..formats.not_checkpoints import is_promising

# These start like checkpoints, but have formats of their own.
_LOOKALIKES = (".joblib", ".pt2")
_CHECKPOINT_START = re.compile(
    rb"\x80[\x02-\x05]"  # a pickle, a record, or torch's legacy format
    rb"|L119547037146038801333356"  # the legacy format before protocol 2
    rb'|.{4}\0{4}\{\s*"'  # safetensors
    rb"|PK\x03\x04.{26}[^/]+/(data\.pkl|data/\d|byteorder|\.format_version)",
    re.DOTALL,
)
_FAILED_DOWNLOAD = re.compile(
    rb"\Z|PK?\Z|PK\x03|version https://git-lfs|\s*<(!doctype|html|\?xml)", re.I
)


def files_in(folder: str) -> Iterator[str]:
    """Depth first, by name. Links are followed, but no folder is entered twice. One that cannot
    be read is given as if it were a file, so that reading it gives the error."""
    pending, seen = [folder], set()
    while pending:
        path = pending.pop()
        try:
            names, found = os.listdir(path), os.stat(path)
        except OSError:
            yield path
            continue
        if (found.st_dev, found.st_ino) not in seen:
            seen.add((found.st_dev, found.st_ino))
            pending += (os.path.join(path, name) for name in sorted(names, reverse=True))


def is_index(path: str) -> bool:
    return path.endswith((".safetensors.index.json", ".bin.index.json"))


def is_checkpoint(path: str) -> bool:
    """Whether its name or its first bytes say so. What cannot be read may be one."""
    name = os.path.basename(path).lower()
    if is_promising(path) or os.path.isdir(path):
        return True
    if name.endswith(_LOOKALIKES) or not os.path.isfile(path):
        return False
    try:
        with open(path, "rb") as file:
            head = file.read(512)
    except OSError:
        return True
    if _CHECKPOINT_START.match(head) or (name.endswith(".bin") and _FAILED_DOWNLOAD.match(head)):
        return True
    if head.startswith(b"PK\x03\x04"):  # zipped again, with its members in any order
        errors = zipfile.BadZipFile, OSError, ValueError, NotImplementedError
        with contextlib.suppress(*errors), zipfile.ZipFile(path) as archive:
            return any(re.fullmatch(r"[^/]+/data\.pkl", member) for member in archive.namelist())
    return False
