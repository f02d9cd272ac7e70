"""Fast, portable pickling of PyTorch objects."""

from . import pickle
from ._wire.marks import transient
from .checkpoint import load, save
from .errors import CorruptDataError, DeviceFallbackWarning
from .graph.rules.schedulers import rebind
from .module import Module, Relocatable, portable
from .snapshots import Snapshot, save_async, snapshot
from .transfer.engine import empty_cache
from .transfer.placement import map_location

__version__ = "0.1.0"

__all__ = [
    "CorruptDataError",
    "DeviceFallbackWarning",
    "Module",
    "Relocatable",
    "Snapshot",
    "empty_cache",
    "load",
    "map_location",
    "pickle",
    "portable",
    "rebind",
    "save",
    "save_async",
    "snapshot",
    "transient",
]
