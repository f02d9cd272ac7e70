"""Fast, portable pickling of PyTorch objects."""

from . import pickle
from ._wire.marks import transient
from .errors import CorruptDataError, DeviceFallbackWarning
from .graph.rules.schedulers import rebind
from .module import Module, Relocatable, portable
from .transfer.engine import empty_cache
from .transfer.placement import map_location

__version__ = "0.1.0"

__all__ = [
    "CorruptDataError",
    "DeviceFallbackWarning",
    "Module",
    "Relocatable",
    "empty_cache",
    "map_location",
    "pickle",
    "portable",
    "rebind",
    "transient",
]
