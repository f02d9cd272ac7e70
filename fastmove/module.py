"""Batched, portable pickling under picklers other than fastmove's own."""

from __future__ import annotations

import functools
import sys
from typing import Any, SupportsIndex

import torch

from . import _record
from ._wire.objects import same
from .formats.record.writer import dumps
from .mixin.callers import Kind, anchor_of, identify, identify_beyond_wrappers
from .mixin.scope import Scope, scope_at
from .pickling.rules.context import Root


class Relocatable(Root):
    """A mixin for any class that holds tensors.

    Under pickle, cloudpickle, dill and joblib, the tensors first reached through the outermost
    Relocatable leave their device in one batch, return in one, and load on any machine. Under
    `copy`, `torch.save` and multiprocessing the class behaves as it would without the mixin,
    unless it sets `__fastmove_by_value__ = True`: then other processes get copies of its tensors.
    """

    def __reduce_ex__(self, protocol: SupportsIndex) -> Any:
        frame = sys._getframe().f_back
        is_wrapped = type(self).__reduce_ex__ is not _UNWRAPPED
        caller, anchor = (
            identify_beyond_wrappers(self, frame) if is_wrapped else (None, anchor_of(frame))
        )
        # A root inside another joins its scope. But a failed dump can leave its scope open, so
        # if that scope's own root comes again, this is taken for a new dump.
        if (scope := scope_at(anchor)) and scope.root_id != id(self):
            return scope.reduce_entered(self)
        caller = caller or identify(frame)
        if caller.kind is Kind.PROCESS and getattr(type(self), "__fastmove_by_value__", False):
            return _by_value(self, caller.pickle_module)
        if caller.kind is not Kind.PICKLER:
            return super().__reduce_ex__(protocol)
        return Scope(int(protocol), caller.pickle_module, anchor).enclose(self, is_wrapped)


_UNWRAPPED = Relocatable.__reduce_ex__


class Module(Relocatable, torch.nn.Module):
    """A drop-in `torch.nn.Module` that pickles fast and loads on any machine."""


def portable(obj: Any) -> Any:
    """Wraps any object so that it pickles like a Relocatable. It unpickles as `obj` itself."""
    return _Portable(obj)


class _Portable(Root):
    def __init__(self, obj: object) -> None:
        self.obj = obj

    def __reduce_ex__(self, protocol: SupportsIndex) -> Any:
        frame = sys._getframe().f_back
        anchor, caller = anchor_of(frame), identify(frame)
        if caller.kind is Kind.OTHER or scope_at(anchor):
            return same, (self.obj,)
        by_value = functools.partial(_by_value, self, caller.pickle_module)
        if caller.kind is Kind.PROCESS:
            return by_value()
        return Scope(int(protocol), caller.pickle_module, anchor).enclose_value(self.obj, by_value)


def _by_value(obj: object, pickle_module: Any) -> tuple[Any, ...]:
    """A reduce value that holds a whole record, which shares nothing with the rest."""
    return _record.loads, (dumps(obj, 4, pickle_module),)
