"""Splitting an object with none of the state rules, so that the file holds what torch's would."""

from __future__ import annotations

import functools
from typing import Any, NoReturn

import torch

from ...pickling.graph import Graph
from ...rules import Rule
from ...rules.tensors import reduce_bare
from .split import TorchSplitter


class LeftToTorch(BaseException):
    """Not an Exception, so that the object's own code lets it through."""


def _leave_to_torch(*_: object) -> NoReturn:
    raise LeftToTorch


_RULES: dict[type, Rule] = {
    **dict.fromkeys(
        (torch.Tensor, torch.nn.Parameter),
        functools.partial(reduce_bare, otherwise=lambda *_: NotImplemented),
    ),
    # Only those get here for which there is no persistent id, such as one on the meta device.
    **dict.fromkeys((torch.TypedStorage, torch.UntypedStorage), _leave_to_torch),
}


class StockSplitter(TorchSplitter):
    """Raises LeftToTorch for what only torch can write, or refuse, in its own way."""

    def rule_for(self, cls: type) -> Rule | None:
        return _RULES.get(cls) or (self._large.reduce_array if self._large.takes(cls) else None)

    def explain(self, obj: object) -> NoReturn:
        raise LeftToTorch

    def graph(self, obj: object) -> Graph:
        graph = super().graph(obj)
        examples: dict[str, Any] = dict(zip(self.table.locations, self.storages))
        if any(torch.serialization.location_tag(s) != name for name, s in examples.items()):
            raise LeftToTorch
        return graph
