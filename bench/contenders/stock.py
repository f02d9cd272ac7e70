"""torch.save's options, and imports of optional peers."""

from __future__ import annotations

import functools
import importlib
import warnings
from typing import Any

import torch
from torch.utils.serialization import config

from ..workloads import Workload
from .base import TENSORS_ONLY


def tuned_save(obj: Any, target: Any, *, crc: bool, pinned: bool) -> None:
    before = config.save.compute_crc32, config.save.use_pinned_memory_for_d2h
    config.save.compute_crc32, config.save.use_pinned_memory_for_d2h = crc, pinned
    try:
        torch.save(obj, target)
    finally:
        config.save.compute_crc32, config.save.use_pinned_memory_for_d2h = before


@functools.cache
def optional(module: str) -> Any:
    """The module or None. Importing here keeps the import out of a peer's first call."""
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            return importlib.import_module(module)
    except ImportError:
        return None


def obstacle(module: str, workload: Workload) -> str | None:
    """Why a peer that stores dicts of tensors cannot run."""
    if optional(module) is None:
        return "not installed"
    return None if workload.is_state_dict else TENSORS_ONLY
