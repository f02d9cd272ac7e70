"""The user's state: a dict of objects that are loaded in place, and of plain values."""

from __future__ import annotations

from collections.abc import MutableMapping
from typing import Any

import torch
from torch.nn import Module
from torch.optim import Optimizer

from ..into import RUN_KEY
from ..into.containers import Path, Search, dotted
from ..into.renames import renames
from ..into.targets import is_stateful, target_items

State = MutableMapping[Any, Any]


def checked(state: Any) -> State:
    if is_stateful(state):
        return {"state": state}
    if not isinstance(state, MutableMapping):
        raise TypeError(
            f'the state is a {type(state).__name__}. Pass a dict, such as {{"model": model}}.'
        )
    if RUN_KEY in state:
        raise ValueError(f"the key {RUN_KEY!r} is fastmove's own. Give that part another name.")
    return state


class StateParts:
    """The tensors of a state, and its objects that have a state dict."""

    def __init__(self, state: State) -> None:
        def is_part(_: Path, value: Any) -> bool:
            return isinstance(value, torch.Tensor) or is_stateful(value)

        self.all: dict[Path, Any] = dict(iter(Search(state, is_part, target_items)))
        self.modules: dict[Path, Module] = self._of(Module)
        self.optimizers: dict[Path, Optimizer] = self._of(Optimizer)
        # All that may have a gradient, under every name that it has. One that only an optimizer
        # holds is named by its number there.
        named: list[tuple[str, torch.Tensor]] = []
        for path, module in self.modules.items():
            named += module.named_parameters(dotted(path), remove_duplicate=False)
        named += ((dotted(path), t) for path, t in self._of(torch.Tensor).items() if t.is_leaf)
        self.parameters = dict(named)
        self.clashes = [n for n, p in named if p.requires_grad and self.parameters[n] is not p]
        self.names = {id(p): name for name, p in reversed(self.parameters.items())}  # the first
        for path, optimizer in self.optimizers.items():
            for number, parameter in enumerate(stepped_by(optimizer)):
                if id(parameter) not in self.names:
                    name = self.names[id(parameter)] = dotted((*path, number))
                    self.parameters[name] = parameter

    def _of(self, cls: type) -> dict[Path, Any]:
        return {path: part for path, part in self.all.items() if isinstance(part, cls)}

    def distinct_parameters(self) -> dict[str, torch.Tensor]:
        return {name: p for name, p in self.parameters.items() if self.names[id(p)] == name}

    def find(self, names: Any) -> dict[str, torch.Tensor]:
        """The parameters that had these names when they were saved, as far as they are here."""
        renamed = renames(names, self.parameters)
        found = ((name, self.parameters.get(renamed.get(name, name))) for name in names)
        return {name: parameter for name, parameter in found if parameter is not None}


def stepped_by(optimizer: Optimizer) -> list[torch.Tensor]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]
