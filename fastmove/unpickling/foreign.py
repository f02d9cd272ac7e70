"""Globals that another system, another version or a distributed job wrote. For trusted loads."""

from __future__ import annotations

import os
import pathlib
import re
import sys
from collections.abc import Callable
from typing import Any

from .ddp_unwrap import Unwrapper

# Where a module's contents were before Python 3.13 and NumPy 2.
_OLDER_MODULES = {
    r"pathlib\._local": "pathlib",
    r"numpy\._core(\..+)?": r"numpy.core\1",
    r"numpy\.(rec|char|exceptions)": "numpy",
}
# The class of path that this system cannot make, and the one that has its value without its I/O.
_ALIEN_PATH, _PURE_PATH = (
    (pathlib.PosixPath, pathlib.PurePosixPath)
    if os.name == "nt"
    else (pathlib.WindowsPath, pathlib.PureWindowsPath)
)
_SHORT_BYTES = 1 << 16


def is_plainly_native(data: bytes | memoryview) -> bool:
    """Whether a short pickle can do without `Foreign`. For a long one, looking would cost more."""
    if len(data) > _SHORT_BYTES:
        return False
    data, has_numpy_2 = bytes(data), "numpy._core.numeric" in sys.modules
    # A subclass of DistributedDataParallel may have any name, but it has this attribute.
    is_foreign = b"pathlib" in data or b"find_unused_parameters" in data
    return not is_foreign and (has_numpy_2 or b"numpy." not in data)


class Foreign(Unwrapper):
    """Adapts one load to a pickle from elsewhere. Its result has to pass through `finished`."""

    def find_class(self, find: Callable[[str, str], Any], module: str, name: str) -> Any:
        """Every name is looked up through `find`, so any restrictions of the caller's hold."""
        try:
            found = find(module, name)
        except ModuleNotFoundError:
            if (older := _older_module(module)) is None:
                raise
            found = find(older, name)
        return _PURE_PATH if found is _ALIEN_PATH else self.class_for(found)


def _older_module(module: str) -> str | None:
    for pattern, older in _OLDER_MODULES.items():
        if match := re.fullmatch(pattern, module):
            return match.expand(older)
    return None
