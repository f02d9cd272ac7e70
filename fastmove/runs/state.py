"""The user's state: a dict of objects that are loaded in place, and of plain values."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, MutableMapping, Sequence
from typing import Any, NamedTuple

import torch
from torch.nn import Module
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler
from torch.utils.data import DataLoader

from ..distributed.ranks import Ranks
from ..into.modules import may_move_entries
from ..into.moves import changed_keys, may_change_keys
from ..into.plan import Moves
from ..into.renames import by_unwrapped, target_keys, unwrapped
from ..into.targets import is_stateful, target_items
from ..into.ties import memory_of
from ..reading.optimizer_state import RUN_KEY
from ..reading.renaming import Rename
from ..tensors.containers import Path, Search, all_items, dotted

State = MutableMapping[Any, Any]

_CLOSED = (torch.Tensor, DataLoader, Optimizer, LRScheduler)  # whose attributes are of no interest
_MOST_HELD = 256  # a longer container among an object's attributes is data, such as a replay buffer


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

    `moves` has the keys of the parameters that are not saved or loaded under their own names. It
    may still grow while the state is loaded, and `find` goes by what it holds by then.
    """

    def __init__(self, state: State, weights_of: Callable[[Module], Any] = lambda _: None) -> None:
        """`weights_of` gives a module's state dict. It is asked only where the keys may be odd."""

        def is_part(_: Sequence[Any], value: Any) -> bool:
            return type(value) not in (dict, list, tuple) and (
                isinstance(value, (torch.Tensor, DataLoader)) or is_stateful(value)
            )

        self.all: dict[Path, Any] = dict(iter(Search(state, is_part, target_items)))
        self.loaders: dict[Path, Any] = self._of(DataLoader)
        self.modules: dict[Path, Module] = self._of(Module)
        self.optimizers: dict[Path, Optimizer] = self._of(Optimizer)
        # What objects such as a trainer hold, and put into their own state dicts as they see fit.
        self.wrapped = {p + q: each for p, part in self.all.items() for q, each in _held_by(part)}
        direct = set(map(id, self.optimizers.values()))
        self.wrapped_optimizers: dict[Path, Optimizer] = {
            path: each
            for path, each in self.wrapped.items()
            if isinstance(each, Optimizer) and id(each) not in direct
        }
        self.moves: Moves = {}
        for path, module in self.modules.items():
            if may_change_keys(module):
                self.moves |= changed_keys(module, weights_of(module), f"{dotted(path)}.")
        self._name_parameters()

    @staticmethod
    def for_restoring(state: State, extras: Mapping[str, Any]) -> StateParts:
        """Only a module with loading code of its own can take its parameters from other keys. Up to
        version 2 a checkpoint has their names, whatever their keys were."""
        if "named_by_key" not in extras:
            return StateParts(state)
        return StateParts(state, lambda module: may_move_entries(module) and module.state_dict())

    def _name_parameters(self) -> None:
        """Finds all that may have a gradient, under every name that it has. One that only an
        optimizer holds is named by its number there."""
        named = _named_parameters(self.all)
        self.parameters = dict(named)
        self.clashes = [n for n, p in named if p.requires_grad and self.parameters[n] is not p]
        held = set(map(id, self.parameters.values()))
        others = {
            dotted((*path, number)): parameter
            for path, optimizer in (self.optimizers | self.wrapped_optimizers).items()
            for number, parameter in enumerate(stepped_by(optimizer))
            if id(parameter) not in held
        }
        self.only_stepped = set(others.values())
        if others:  # a model's `state_dict()`, or a trainer's attributes, have better names
            owners = {memory_of(parameter): parameter for parameter in others.values()}
            detached = ((name, tensor) for name, tensor in named if not tensor.requires_grad)
            self.parameters |= {name: owners.get(memory_of(t), t) for name, t in detached}
            wrapped = _named_parameters(self.wrapped)
            self.parameters |= {name: p for name, p in wrapped if p in self.only_stepped} | others
        self.names = {id(p): name for name, p in reversed(self.parameters.items())}  # the first
        self.names |= {id(parameter): keys[0] for parameter, keys in self.moves.items() if keys}

    def _of(self, cls: type) -> dict[Path, Any]:
        return {path: part for path, part in self.all.items() if isinstance(part, cls)}

    def distinct_parameters(self) -> dict[str, torch.Tensor]:
        return {self.names[id(parameter)]: parameter for parameter in self.parameters.values()}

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


def _held_by(part: Any) -> Iterable[tuple[Path, Any]]:
    """The modules, optimizers and trained tensors among a part's attributes, and below those. It
    goes by classes, because asking an arbitrary object, such as a proxy, runs its code."""

    def is_wanted(keys: Sequence[Any], value: Any) -> bool:
        is_trained = issubclass(type(value), torch.Tensor) and value.requires_grad
        return bool(keys) and (is_trained or issubclass(type(value), (Module, Optimizer)))

    def items(value: Any) -> Iterable[tuple[Any, Any]] | None:
        if value is part or hasattr(type(value), "load_state_dict"):
            own = {} if issubclass(type(value), _CLOSED) else getattr(value, "__dict__", {})
            return [pair for pair in own.items() if pair[0] not in ("_modules", "_parameters")]
        is_short = issubclass(type(value), (dict, list, tuple)) and len(value) <= _MOST_HELD
        return all_items(value) if is_short else None

    return Search(part, is_wanted, items) if is_stateful(part) else ()


def _named_parameters(parts: dict[Path, Any]) -> list[tuple[str, torch.Tensor]]:
    """The parameters of the modules among these, and then the tensors that are leaves."""
    named: list[tuple[str, torch.Tensor]] = []
    for path, part in parts.items():
        if isinstance(part, Module):
            named += part.named_parameters(dotted(path), remove_duplicate=False)
    leaves = ((p, t) for p, t in parts.items() if isinstance(t, torch.Tensor) and t.is_leaf)
    return named + [(dotted(path), tensor) for path, tensor in leaves]


def stepped_by(optimizer: Optimizer) -> list[torch.Tensor]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]
