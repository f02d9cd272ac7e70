"""Chooses the engine: the compiled one, or its substitute in Python where that was asked for."""

from __future__ import annotations

import os
import sys
from pathlib import Path
from typing import TYPE_CHECKING

__all__ = ["core"]


def _wants_pure() -> bool:
    """Whether to use the Python engine: on request, off Linux, or in a pure build, where setup.py
    leaves a file called PURE. A missing extension is an error, and never a reason to fall back."""
    text = os.environ.get("FASTMOVE_PURE", "").strip() or "0"
    if text not in ("0", "1"):
        raise ValueError(f"FASTMOVE_PURE is {text!r}. Set it to 0 or 1.")
    return text == "1" or sys.platform != "linux" or Path(__file__).with_name("PURE").exists()


if TYPE_CHECKING or not _wants_pure():
    from . import compiled as core
else:
    from . import pure as core
