"""Fast, portable pickling of PyTorch objects."""

from typing import TYPE_CHECKING, Any

from . import _moved, pickle  # noqa: F401
from ._wire.marks import transient
from .broadcasting import broadcast
from .checkpoint import save
from .errors import CorruptDataError, DeviceFallbackWarning
from .loading import load, load_into
from .module import Module, Relocatable, portable
from .patching import patch_torch
from .rules.schedulers import rebind
from .snapshots import Snapshot, save_async, snapshot
from .tensors.placement import map_location
from .transfer.engine import empty_cache

if TYPE_CHECKING:
    from .runs import Checkpoints

__version__ = "0.3.0"

__all__ = [
    "Checkpoints",
    "CorruptDataError",
    "DeviceFallbackWarning",
    "Module",
    "Relocatable",
    "Snapshot",
    "broadcast",
    "empty_cache",
    "load",
    "load_into",
    "map_location",
    "patch_torch",
    "pickle",
    "portable",
    "rebind",
    "save",
    "save_async",
    "snapshot",
    "transient",
]


def __getattr__(name: str) -> Any:
    """`Checkpoints` is a tool of its own, and is imported on first use."""
    if name != "Checkpoints":
        raise AttributeError(f"module 'fastmove' has no attribute {name!r}")
    from .runs import Checkpoints

    return Checkpoints


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
