"""What a name stands for, a local path or a URL, and how to show it."""

from __future__ import annotations

import os
import re

_URL = re.compile(r"[A-Za-z][\w+.-]+(::[A-Za-z][\w+.-]+)*://")
_USER = re.compile(
    r"(?<=://)(?:[^/:@]*:(?!\d+[/?]).*|[^/]*)@", re.DOTALL
)  # a password may have a /
_QUERY = re.compile(r"(://.*?\?).*", re.DOTALL)


def path_of(target: object) -> str | None:
    """A local path or a URL, or None for a stream."""
    if not isinstance(target, (str, bytes, os.PathLike)):
        return None
    name = os.fsdecode(target)
    if name.startswith(("file://", "local://")) and is_url(name):
        path = name.partition("://")[2]
        has_drive = path.startswith("/") and os.path.splitdrive(path[1:])[0].endswith(":")
        return path[1:] if has_drive else os.path.expanduser(path)  # as in file:///C:/runs
    return name


def is_url(name: str) -> bool:
    """Whether a name is a URL. One that leads into a local folder, such as "s3:", is not."""
    return "://" in name and bool(_URL.match(name)) and not os.path.isdir(os.path.dirname(name))


def identity_of(name: str) -> str:
    """A key that is equal for all names of one file, as far as that can be told."""
    return name if is_url(name) else os.path.realpath(name)


def joined(folder: str, name: str) -> str:
    """A name in a URL's folder. A query, such as a token for all of it, stays at the end."""
    path, mark, query = _split_query(folder)
    return f"{path.rstrip('/')}/{name}{mark}{query}"


def folder_of(url: str) -> str:
    path, mark, query = _split_query(url)
    return f"{path.rpartition('/')[0]}{mark}{query}"


def _split_query(url: str) -> tuple[str, str, str]:
    """Only HTTP has queries: in an object store's key, a question mark is a part of the name."""
    return url.partition("?") if re.search("https?://", url) else (url, "", "")


def shown(text: str) -> str:
    """The text with any URL's user, password and query hidden. A query may hold a token."""
    return _QUERY.sub(r"\1***", _USER.sub("***@", text)) if "://" in text else text
