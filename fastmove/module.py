"""Batched, portable pickling under picklers other than fastmove's own."""

from __future__ import annotations

import sys
from typing import Any, SupportsIndex

import torch

from . import _record
from ._wire.objects import same
from .formats import envelope
from .graph.callers import dump_frame, identify
from .graph.context import Root
from .graph.scope import Scope, scope_at


class Relocatable(Root):
    """A mixin for any class that holds tensors.

    Under pickle, cloudpickle, dill and joblib, the tensors first reached through the outermost
    Relocatable leave their device in one batch, return in one, and load on any machine. Under
    `copy`, `torch.save` and multiprocessing the class behaves as it would without the mixin.
    """

    __slots__ = ()

    def __reduce_ex__(self, protocol: SupportsIndex) -> Any:
        frame = dump_frame(sys._getframe().f_back)
        if scope := scope_at(frame):
            return scope.reduce_entered(self)
        caller = identify(frame)
        if caller.kind != "pickler":
            return super().__reduce_ex__(protocol)
        return Scope(frame, int(protocol), caller.pickle_module).enclose(self)


class Module(Relocatable, torch.nn.Module):
    """A drop-in `torch.nn.Module` that pickles fast and loads on any machine."""


def portable(obj: Any) -> Any:
    """Wraps any object so that it pickles like a Relocatable. It unpickles as `obj` itself."""
    return _Portable(obj)


class _Portable(Root):
    def __init__(self, obj: object) -> None:
        self.obj = obj

    def __reduce_ex__(self, protocol: SupportsIndex) -> Any:
        frame = dump_frame(sys._getframe().f_back)
        caller = identify(frame)
        if scope_at(frame) or caller.kind in ("own", "plain"):
            return same, (self.obj,)
        scope = Scope(frame, int(protocol), caller.pickle_module)
        return scope.enclose_value(
            self.obj, lambda: (_record.loads, (envelope.dumps(self, 4, caller.pickle_module),))
        )
