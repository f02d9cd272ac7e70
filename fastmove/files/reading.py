"""Opening what is to be loaded, which is a path, a URL, a model's folder or a stream."""

from __future__ import annotations

import contextlib
import errno
import fnmatch
import io
import os
import re
from collections.abc import Iterator
from typing import Any

from .._compat import _system
from ..errors import CorruptDataError, damaged, listed
from ..formats.dcp.reader import MARK, METADATA
from ..transfer.media import Source, name_of, open_source
from ..transfer.spans import FILES_PER_JOB
from . import background
from .forks import open_own
from .names import folder_of, is_url, joined, path_of, shown
from .saving import StorageOptions
from .siblings import Siblings, replaced

# In the order in which Hugging Face's libraries prefer them.
_IN_A_FOLDER = (
    *("model.safetensors", "model.safetensors.index.json"),
    *("pytorch_model.bin", "pytorch_model.bin.index.json"),
    *("*.safetensors*.index*.json", "*.bin*.index*.json", "*.safetensors"),
    *("*_model.bin", "*_model[.-]*.bin"),
)
_MOST_OPEN_URLS = 4  # each may hold what it has fetched ahead
_SHARD = re.compile(r"-\d+-of-\d+")
_FORMAT_WORDS = ("safetensors", "bin", "index", "json")


@contextlib.contextmanager
def opened(f: Any, storage_options: StorageOptions = None, whole: bool = False) -> Iterator[Source]:
    """A source that can seek. Pending saves to a path finish first. `whole` is a hint that all of
    it will be read."""
    path = path_of(f)
    if path is None and not hasattr(f, "read"):
        raise TypeError(f"cannot load from {type(f).__name__}: pass a path or a binary stream")
    if path is None:
        yield _source(f)
        return
    with contextlib.ExitStack() as files:
        yield (
            _open_url(path, storage_options, files, whole)
            if is_url(path)
            else _open_path(path, files)
        )


def _open_path(path: str, files: contextlib.ExitStack) -> Source:
    def open_beside(name: str, files: contextlib.ExitStack) -> Source:
        return _open_path(os.path.join(os.path.dirname(path), name), files)

    background.queue.wait_for(path)
    if os.path.isdir(path):
        return _open_path(os.path.join(path, _checkpoint_in(path, os.listdir(path))), files)
    file = files.enter_context(open_own(path, "rb"))
    source = _source(file)
    source.version = _version(file)
    if _system.IS_WINDOWS:
        files.enter_context(_unless_overwritten(file, source))
    source.beside = files.enter_context(Siblings(open_beside, FILES_PER_JOB)).source
    return source


def _version(file: Any) -> object:
    facts = os.fstat(file.fileno())
    return facts.st_ino, facts.st_size, facts.st_mtime_ns


@contextlib.contextmanager
def _unless_overwritten(file: Any, source: Source) -> Iterator[None]:
    """Windows renames nothing over a file that is open, so a save during this load has had to
    overwrite the very file that is being read. Not every format has checksums to show that."""
    yield
    if _version(file) != source.version:
        raise replaced(source.name)


def _open_url(
    url: str, options: StorageOptions, files: contextlib.ExitStack, whole: bool
) -> Source:
    from .remote import Remote  # importing fsspec takes a while

    def open_beside(name: str, files: contextlib.ExitStack) -> Source:
        return _open_url(joined(folder_of(url), name), options, files, False)

    background.queue.wait_for(url)
    remote = Remote(url, options)
    if remote.is_folder():
        name = _checkpoint_in(remote.name, remote.names())
        return _open_url(joined(url, name), options, files, whole)
    source = _source(files.enter_context(remote.reading(whole)))
    source.version = remote.version()
    source.beside = files.enter_context(Siblings(open_beside, _MOST_OPEN_URLS)).source
    return source


def _source(file: Any) -> Source:
    name = shown(name_of(file))
    if not _can_seek(file):
        file = io.BytesIO(file.read())  # a zip's directory comes last
    source = open_source(file)
    source.name = name
    return source


def _can_seek(file: Any) -> bool:
    if type(file).__module__ == "gzip":  # it always says yes
        file = getattr(file, "fileobj", file)
    try:
        return bool(file.seekable() if hasattr(file, "seekable") else hasattr(file, "seek"))
    except AttributeError:  # a member of a tar that is itself a stream
        return False


def is_distributed_folder(names: list[str]) -> bool:
    """Whether a folder with these files is of torch.distributed.checkpoint, whole or not."""
    return METADATA in names or MARK in names or any(name.endswith(".distcp") for name in names)


def _checkpoint_in(folder: str, names: list[str]) -> str:
    try:
        return _weights_in(folder, names)
    except IsADirectoryError:
        if not is_distributed_folder(names):
            raise
    if METADATA not in names and f"__0{METADATA}" in names:
        raise CorruptDataError(
            f"{shown(folder)} was saved with use_collectives=False, so each rank has a checkpoint "
            "of its own. Read it with dcp.load on as many ranks, and save it without that option."
        )
    if METADATA not in names:
        cause = f"{METADATA} is missing, which a distributed save writes last"
        raise damaged(shown(folder), cause)
    return METADATA


def _weights_in(folder: str, names: list[str]) -> str:
    """The name of the weights in a Hugging Face folder. A variant, such as `fp16` or `non_ema`, has
    other values than the plain file, so it is taken only if the folder offers nothing else."""
    names = sorted(name for name in names if not name.startswith("."))
    by_preference = [fnmatch.filter(names, pattern) for pattern in _IN_A_FOLDER]
    titles = {name: _title(name) for group in by_preference for name in group}
    plain = {title for title in titles.values() if len(title) == 1}
    titles = {name: t for name, t in titles.items() if t in plain or t[:1] not in plain}
    groups = ([name for name in group if name in titles] for group in by_preference)
    found = next(filter(None, groups), [])
    if found and titles[found[0]] not in plain and len(set(titles.values())) > 1:
        found = list(titles)
    if len(found) == 1 and not _SHARD.search(found[0]):  # a shard needs its index
        return found[0]
    has = f"has {listed(found)} and no index for them all" if found else "has no model's weights"
    raise IsADirectoryError(errno.EISDIR, f"The folder {has}. Name the file to load", folder)


def _title(name: str) -> tuple[str, ...]:
    """A file's stem and its variant, if any: `model.safetensors.index.fp16.json` and its shards
    all give `("model", "fp16")`. A dot between digits belongs to a version number."""
    stem, *words = re.split(r"(?<!\d)\.|\.(?!\d)", _SHARD.sub("", name))
    return stem, *(word for word in words if word not in _FORMAT_WORDS)
