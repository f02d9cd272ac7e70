"""Names that stored pickles may hold, from modules that have since moved."""

from __future__ import annotations

import sys
import types

import torch

from .._wire.errors import explained
from ..distributed.ranks import Ranks
from ..loading import load
from ..pickling.rules.schedulers import rebind
from ..tensors.placement import map_location

_MODULES: dict[str, dict[str, object]] = {
    "formats.stock": {"_FollowingDevice": torch.device},
    "graph": {},
    "graph.explain": {"explained": explained},
    "graph.rules": {},
    "graph.rules.schedulers": {"rebind": rebind},
    "runs.ranks": {"Ranks": Ranks},
    "transfer.placement": {"map_location": map_location},
}

for _name, _contents in _MODULES.items():
    _module = sys.modules[f"fastmove.{_name}"] = types.ModuleType(f"fastmove.{_name}")
    vars(_module).update(_contents, __path__=[])

# New pickles then name what can never move.
rebind.__module__ = map_location.__module__ = "fastmove"
load.__module__ = "fastmove.checkpoint"
