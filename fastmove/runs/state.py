"""The user's state: a dict of objects that are loaded in place, and of plain values."""

from __future__ import annotations

from collections.abc import MutableMapping, Sequence
from typing import Any, NamedTuple

import torch
from torch.nn import Module
from torch.optim import Optimizer
from torch.utils.data import DataLoader

from ..distributed.ranks import Ranks
from ..into.plan import Moves
from ..into.renames import by_unwrapped, target_keys, unwrapped
from ..into.targets import is_stateful, target_items
from ..into.ties import memory_of
from ..reading.optimizer_state import RUN_KEY
from ..reading.renaming import Rename
from ..tensors.containers import Path, Search, dotted

State = MutableMapping[Any, Any]


class RestoreCall(NamedTuple):
    """The arguments of `Checkpoints.restore`, and the ranks that are making the call."""

    state: State
    rename: Rename
    strict: bool
    weights_only: bool | None
    ranks: Ranks


def checked_state(state: Any) -> State:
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
    """The tensors of a state, its data loaders, and its objects that have a state dict.

    `moves` may still grow while the state is loaded, and `find` goes by what it holds by then.
    """

    def __init__(self, state: State, moves: Moves | None = None) -> None:
        def is_part(_: Sequence[Any], value: Any) -> bool:
            return type(value) not in (dict, list, tuple) and (
                isinstance(value, (torch.Tensor, DataLoader)) or is_stateful(value)
            )

        self.moves: Moves = {} if moves is None else moves
        self.all: dict[Path, Any] = dict(iter(Search(state, is_part, target_items)))
        self.loaders: dict[Path, Any] = self._of(DataLoader)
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
        held = set(map(id, self.parameters.values()))
        others = {
            dotted((*path, number)): parameter
            for path, optimizer in self.optimizers.items()
            for number, parameter in enumerate(stepped_by(optimizer))
            if id(parameter) not in held
        }
        self.only_stepped = set(others.values())
        if others:  # the state may hold them as a model's `state_dict()`, which has better names
            owners = {memory_of(parameter): parameter for parameter in others.values()}
            detached = ((name, tensor) for name, tensor in named if not tensor.requires_grad)
            self.parameters |= {name: owners.get(memory_of(t), t) for name, t in detached} | others
        self.names = {id(p): name for name, p in reversed(self.parameters.items())}  # the first

    def _of(self, cls: type) -> dict[Path, Any]:
        return {path: part for path, part in self.all.items() if isinstance(part, cls)}

    def distinct_parameters(self) -> dict[str, torch.Tensor]:
        return {name: p for name, p in self.parameters.items() if self.names[id(p)] == name}

    def find(self, names: Any) -> dict[str, torch.Tensor]:
        """The parameters that had these names when they were saved, as far as they are here."""
        renamed = target_keys(names := dict.fromkeys(names), self.parameters)
        found = ((name, self.parameters.get(renamed.get(name, name))) for name in names)
        stayed = {name: p for name, p in found if p is not None and p not in self.moves}
        saved = by_unwrapped(names) if self.moves else {}
        moved = {
            candidates[0]: parameter
            for parameter, keys in self.moves.items()
            for key in keys
            if len(candidates := [key] if key in names else saved.get(unwrapped(key), [])) == 1
        }
        return moved | stayed


def stepped_by(optimizer: Optimizer) -> list[torch.Tensor]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]
