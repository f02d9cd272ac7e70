"""The error of a failed dump, which a worker process may pickle for its parent."""

from __future__ import annotations

import functools
import pickle
from typing import Any


def explained(original: Any, message: str) -> Exception:
    """A PicklingError that a handler for the original error still catches."""
    try:
        error = BaseException.__new__(_blend(original))
    except TypeError:
        error = pickle.PicklingError()
    error.args = (message,)
    return error


@functools.lru_cache(maxsize=64)
def _blend(original: type[Exception]) -> type[Exception]:
    if issubclass(original, pickle.PicklingError):
        return original
    if issubclass(pickle.PicklingError, original):
        return pickle.PicklingError
    methods = {
        "__module__": "pickle",
        "__str__": BaseException.__str__,
        "__reduce__": lambda self: (explained, (original, str(self))),  # for worker processes
    }
    return type("PicklingError", (original, pickle.PicklingError), methods)
