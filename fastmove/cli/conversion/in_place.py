"""Converting a file onto itself, which may drop or change only what the command asks for."""

from __future__ import annotations

import os
import posixpath
from collections.abc import Iterator

from ...files.names import is_url, path_of, shown
from ...formats.legacy import LegacyReader
from ...formats.torchzip.reader import ZipReader
from ...reading.optimizer_state import RUN_KEY
from ..listing.key_paths import children
from ..listing.survey import Survey
from .tree import Omissions, TreeBuilder


def is_same_file(name: str, output: str) -> bool:
    name, output = _without_caches(name), _without_caches(output)
    if is_url(name) and is_url(output):
        return _object_at(name) == _object_at(output)
    return os.path.exists(name) and os.path.exists(output) and os.path.samefile(name, output)


def _without_caches(name: str) -> str:
    """The last link of a chain such as `simplecache::file://`, as a path if it is local."""
    if is_url(name):
        name = name[name.rfind(":", 0, name.index("://")) + 1 :]
    return path_of(name) or name


def _object_at(url: str) -> tuple[str, str]:
    """The back end and the path, which are the same however the URL spells them."""
    from fsspec.registry import known_implementations  # importing fsspec takes a while

    protocol, _, path = shown(url).partition("?")[0].partition("://")
    backend = known_implementations.get(protocol, {}).get("class", protocol)
    return backend, posixpath.normpath(path.removeprefix("***@").lstrip("/"))


def losses(
    survey: Survey, output_format: str, is_cut: bool, builder: TreeBuilder, omissions: Omissions
) -> Iterator[str]:
    """What would be gone for good. `is_cut` says that entries are selected, renamed or dropped."""
    for name, what in builder.simplified:
        yield f"{name or 'it'} is {what}, and in place all but its plain values would be lost"
    for name, _ in omissions.left_out:
        yield f"{name or 'a value'} would be left out, and in place that loses its data"
    if is_cut and RUN_KEY in children(survey.root):
        yield "it is a step of a run, and in place it would lose its header or no longer fit it"
    if output_format == "safetensors" != survey.format:
        yield f"it is a {survey.format} file, whose nesting and ties safetensors would lose"
    if len(survey.readers) > 1:
        yield "it holds several pickles, which in place would become one list"
    reader = survey.readers[0]
    if isinstance(reader, LegacyReader) and reader.end != survey.size:
        yield "more follows its first object, and in place that would be lost"
    if isinstance(reader, ZipReader):
        for name in reader.other_members():
            yield f"its zip also holds {name}, which in place would be lost"
