"""Fast, portable pickling of PyTorch objects."""

from typing import TYPE_CHECKING, Any

from . import pickle
from ._compat import _moved  # noqa: F401
from ._wire.marks import transient
from .checkpoint import save
from .distributed.broadcasting import broadcast
from .errors import CorruptDataError, DeviceFallbackWarning
from .integrations.patching import patch_torch
from .loading import load, load_into
from .module import Module, Relocatable, portable
from .pickling.rules.schedulers import rebind
from .snapshots import Snapshot, save_async, snapshot
from .tensors.placement import map_location
from .transfer.engine import empty_cache

if TYPE_CHECKING:
    from .runs.checkpoints import Checkpoints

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
    from .runs.checkpoints import Checkpoints

    return Checkpoints


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
