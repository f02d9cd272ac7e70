"""Fast, portable pickling of PyTorch objects."""

from . import _moved, pickle  # noqa: F401
from ._wire.marks import transient
from .checkpoint import save
from .errors import CorruptDataError, DeviceFallbackWarning
from .loading import load, load_into
from .module import Module, Relocatable, portable
from .patching import patch_torch
from .rules.schedulers import rebind
from .runs import Checkpoints
from .snapshots import Snapshot, save_async, snapshot
from .tensors.placement import map_location
from .transfer.engine import empty_cache

__version__ = "0.2.0"

__all__ = [
    "Checkpoints",
    "CorruptDataError",
    "DeviceFallbackWarning",
    "Module",
    "Relocatable",
    "Snapshot",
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
