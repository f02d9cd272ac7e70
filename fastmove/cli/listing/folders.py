"""Finding the checkpoints in a folder, the damaged ones included."""

from __future__ import annotations

import contextlib
import itertools
import os
import re
import zipfile
from collections.abc import Callable, Collection, Iterable, Iterator

from ...files.names import is_url, path_of
from ...files.places import Place
from ...files.reading import is_distributed_folder
from ...formats.dcp.reader import MARK, METADATA
from ...formats.legacy import TarReader
from ...formats.not_checkpoints import is_promising
from ...formats.safetensors import SafetensorsReader
from ...formats.sniff import HEAD_BYTES, format_of
from ...formats.torchzip.reader import ZipReader

# These start like checkpoints, but have formats of their own.
_LOOKALIKES = (".joblib", ".pt2")
_TORCHS_MEMBER = re.compile(
    rb".{30}[^/]+/(data\.pkl|data/\d|byteorder|\.format_version)", re.DOTALL
)
_INDEX = re.compile(r"\.(safetensors|bin)(\.\w+)?\.index(\.\w+)?\.json($|\?)")
_NUMBERED = re.compile(r"(.*)-\d{5}-of-(\d{5,6})(\..*)")
_FAILED_DOWNLOAD = re.compile(
    rb"\Z|PK?\Z|PK\x03|version https://git-lfs|\s*<(!doctype|html|\?xml)", re.I
)


def files_below(path: str) -> Iterator[tuple[str, bool]] | None:
    """Each file in a folder, and whether it may be a checkpoint. None if the path is no folder.
    The files of a distributed checkpoint are given as one, by the name of their `.metadata`.
    A run's mark also comes by itself, since reading the checkpoint takes only its header."""
    if not is_url(path := path_of(path) or path):
        return _classify(_files_in(path), _is_checkpoint) if os.path.isdir(path) else None
    with contextlib.suppress(OSError, ImportError):  # reading it as a file will say why
        if (remote := Place(path, None).remote()) and remote.is_folder():
            # By name alone, since a look into each file would take a request.
            return _classify(remote.files(), lambda file: is_promising(file.partition("?")[0]))
    return None


def is_folder(path: str) -> bool:
    with contextlib.suppress(OSError, ImportError):  # reading it as a file will say why
        remote = Place(path, None).remote()
        return remote.is_folder() if remote else os.path.isdir(path)
    return False


def _classify(
    files: Iterable[str], is_checkpoint: Callable[[str], bool]
) -> Iterator[tuple[str, bool]]:
    distributed = set()
    for file in files:
        name = os.path.basename(file.partition("?")[0] if is_url(file) else file)
        if not is_distributed_folder([name]):
            yield file, is_checkpoint(file)
        elif (metadata := METADATA.join(file.rsplit(name, 1))) not in distributed:
            distributed.add(metadata)
            yield metadata, True
        if name == MARK:
            yield file, True


def _files_in(folder: str) -> Iterator[str]:
    """The files below a folder, depth first and by name. Links are followed, but no folder is
    entered twice. An unreadable folder is given as a file, so that reading it gives the error."""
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
    return bool(_INDEX.search(path))


def missing_shards(files: Collection[str]) -> Iterator[str]:
    """For each set of files that are numbered like `-00001-of-00003`, the first that it lacks."""
    sets = {match.groups() for match in map(_NUMBERED.fullmatch, files) if match}
    for stem, count, suffix in sorted(sets):
        first = int(f"{stem}-{0:05}-of-{count}{suffix}" not in files)  # some count from zero
        names = (f"{stem}-{n:05}-of-{count}{suffix}" for n in range(first, first + int(count)))
        yield from itertools.islice((name for name in names if name not in files), 1)


def _is_checkpoint(path: str) -> bool:
    """Judges a file by its name or its first bytes. What cannot be read may be one."""
    name = os.path.basename(path).lower()
    if is_promising(path) or os.path.isdir(path):
        return True
    if name.startswith("step-") and not os.path.exists(path):  # a link to a step that is gone
        return True
    if name.endswith(_LOOKALIKES) or not os.path.isfile(path):
        return False
    try:
        with open(path, "rb") as file:
            head = file.read(HEAD_BYTES)
    except OSError:
        return True
    if name.endswith(".bin") and _FAILED_DOWNLOAD.match(head):
        return True
    if (reader := format_of(head)) is ZipReader:
        return bool(_TORCHS_MEMBER.match(head)) or _has_graph(path)
    if reader is SafetensorsReader:  # TensorBoard's logs also begin with a length
        return head[8:].lstrip(b"{ \t\r\n").startswith(b'"')
    return reader not in (None, TarReader)  # a tar is nearly always something else


def _has_graph(path: str) -> bool:
    """Whether a zip has torch's pickle. If it was zipped again, that need not come first."""
    errors = zipfile.BadZipFile, OSError, ValueError, NotImplementedError
    with contextlib.suppress(*errors), zipfile.ZipFile(path) as archive:
        return any(re.fullmatch(r"[^/]+/data\.pkl", member) for member in archive.namelist())
    return False
