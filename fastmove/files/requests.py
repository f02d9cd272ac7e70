"""Calling an fsspec back end. Its errors become OSErrors that show no credential."""

from __future__ import annotations

import errno
import os
import random
import re
import time
from collections.abc import Callable, Iterator, Mapping
from typing import Any, TypeVar

from .names import shown

T = TypeVar("T")

_SECRET = re.compile("key|secret|token|pass|cred|auth|sas|sign|connection|header", re.I)
_ERRNO_OF_STATUS = {401: errno.EACCES, 403: errno.EACCES, 404: errno.ENOENT, 410: errno.ENOENT}
_PASSING_STATUSES = {408, 429, 500, 502, 503, 504}
_PAUSES_S = (0.25, 0.5, 1, 2, 4)
_LONGEST_PAUSE_S = 60  # that a server may ask for


class Requests:
    """Makes the calls for one URL."""

    def __init__(self, url: str, options: Mapping[str, Any]) -> None:
        self.name = shown(url)
        query = url.partition("?")[2]
        self._secrets = [*_secrets(options, False), query, *re.findall("=([^&]+)", query)]

    def __call__(self, function: Callable[..., T], *args: Any, **kwargs: Any) -> T:
        try:
            return function(*args, **kwargs)
        except Exception as caught:
            error = self._explained(_real_cause(caught))
        try:
            raise error  # outside the handler, so that the back end's error is not chained to it
        finally:
            del error  # a cycle would keep the file system, and a zip is finished when that goes

    def patiently(self, function: Callable[..., T], *args: Any, **kwargs: Any) -> T:
        """Calls a function, and retries while the server is busy. It must change nothing."""

        def attempts() -> T:
            for pause in _PAUSES_S:
                try:
                    return function(*args, **kwargs)
                except Exception as error:
                    status, headers = _response(_real_cause(error))
                    if status not in _PASSING_STATUSES:
                        raise
                asked = headers.get("Retry-After", "")
                wait = min(int(asked), _LONGEST_PAUSE_S) if asked.isdecimal() else pause
                # Apart from each other, and without a draw from the program's seeded generator.
                time.sleep(wait * random.SystemRandom().uniform(1, 1.25))
            return function(*args, **kwargs)

        return self(attempts)

    def _explained(self, error: BaseException) -> Exception:
        text = shown(str(getattr(error, "strerror", None) or error))
        for secret in self._secrets:
            text = text.replace(secret, "***") if len(secret) > 3 else text
        if isinstance(error, ImportError):
            return ImportError(f"{self.name} needs a package that is not installed. {text}")
        if text.startswith("Protocol not known"):
            cure = "Install the fsspec back end that has it, or check the spelling."
            return ImportError(f"cannot open {self.name}. {text}. {cure}")
        if status := _response(error)[0]:
            code = _ERRNO_OF_STATUS.get(status, errno.EIO)
            return OSError(code, f"HTTP status {status} ({text})", self.name)
        for kind, code in ((FileNotFoundError, errno.ENOENT), (PermissionError, errno.EACCES)):
            if isinstance(error, kind):
                return OSError(code, f"{os.strerror(code)} ({text})", self.name)
        code = error.errno if isinstance(error, OSError) and error.errno else errno.EIO
        return OSError(code, f"{type(error).__name__}: {text}", self.name)


def _real_cause(error: BaseException) -> BaseException:
    """fsspec's HTTP back end reports a missing file whatever has gone wrong in aiohttp."""
    cause = error.__cause__
    if isinstance(error, FileNotFoundError) and cause is not None:
        is_aiohttp = type(cause).__module__.startswith("aiohttp")
        return cause if is_aiohttp or type(cause).__name__ == "TimeoutError" else error
    return error


def _response(error: BaseException) -> tuple[int | None, Mapping[str, str]]:
    """The HTTP status and headers in an error of aiohttp, requests or httpx."""
    response = getattr(error, "response", error)
    status = getattr(response, "status_code", None) or getattr(response, "status", None)
    if isinstance(status, int) and 400 <= status < 600:
        return status, getattr(response, "headers", None) or {}
    return None, {}


def _secrets(value: Any, is_secret: bool) -> Iterator[str]:
    if isinstance(value, Mapping):
        for key, item in value.items():
            yield from _secrets(item, is_secret or bool(_SECRET.search(str(key))))
    elif is_secret and isinstance(value, str):
        yield value
