"""Giving an optimizer's state back to the parameters that it came from.

torch's state dict knows a parameter only by its position, and does not say which algorithm it is
of. So a checkpoint keeps each optimizer's kind, and the names of its parameters in the state.
"""

from __future__ import annotations

import itertools
import sys
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch.optim import Optimizer

from ..into.modules import may_move_entries
from ..into.training import is_optimizers_state
from ..reading.casts import may_overflow
from ..tensors.containers import Path, Search, dotted, object_items
from .state import StateParts, stepped_by

# Settings that each belong to some algorithms. In version 1 nothing else shows the kind.
_TELLING = {"alpha", "betas", "etas", "history_size", "lambd", "lr_decay", "momentum", "rho"}
_WITHOUT = "or leave it out of the state and pass strict=False"


def is_zero(part: Any) -> bool:
    package = sys.modules.get("torch.distributed.optim")
    return isinstance(part, getattr(package, "ZeroRedundancyOptimizer", ()))


def zero_shard(zero: Any) -> dict[str, Any]:
    """This rank's part of ZeRO's state, in the form that its `load_state_dict` takes. Its own
    `state_dict` needs all the parts gathered on one rank, and gives them as they were then."""
    if not hasattr(zero, "optim"):
        raise ValueError(
            "a ZeroRedundancyOptimizer with overlap_with_ddp=True has no state that could be "
            "restored before training starts. Make it with overlap_with_ddp=False."
        )
    parameters, states = stepped_by(zero), zero.optim.state
    own = {n: states[parameters[n]] for n in _shard_of(zero) if parameters[n] in states}
    return {"state": own, "param_groups": Optimizer.state_dict(zero)["param_groups"]}


def _shard_of(zero: Any) -> list[int]:
    """The positions of the parameters that this rank steps."""
    own = set(stepped_by(zero.optim))
    return [number for number, parameter in enumerate(stepped_by(zero)) if parameter in own]


def _kind_of(optimizer: Optimizer) -> str:
    """The name of the algorithm's class, also inside a wrapper such as ZeRO's or Accelerate's."""
    for name in ("optim", "optimizer"):
        if isinstance(inner := vars(optimizer).get(name), Optimizer):
            return _kind_of(inner)
    return type(optimizer).__name__


def captured(parts: StateParts) -> dict[str, Any]:
    described: dict[str, Any] = {}
    uncast: dict[str, dict[Any, torch.Tensor]] = {}
    for path, optimizer in (parts.optimizers | parts.wrapped_optimizers).items():
        parameters = stepped_by(optimizer)
        described[dotted(path)] = {
            "kind": _kind_of(optimizer),
            "parameters": [parts.names[id(parameter)] for parameter in parameters],
            "shard": None,
        }
        if path not in parts.optimizers:
            continue
        if is_zero(optimizer):
            described[dotted(path)]["shard"] = _shard_of(optimizer)
        # `load_state_dict` will round these to their parameter's dtype, as it does float32 moments
        # of bfloat16 weights. They are the very tensors of the state dict, and so are written once.
        for number, parameter in enumerate(parameters):
            own = optimizer.state.get(parameter)
            for key, value in own.items() if isinstance(own, dict) else ():
                if key != "step" and _differ_in_dtype(value, parameter):
                    uncast.setdefault(dotted((*path, number)), {})[key] = value
    return {"optimizers": described, "uncast": uncast}


def _differ_in_dtype(value: Any, tensor: torch.Tensor) -> bool:
    return isinstance(value, torch.Tensor) and value.dtype != tensor.dtype


class Match:
    """How one optimizer's parameters correspond to those of the saved one.

    `sources` has, for each of its positions that has one, the saved position. `unmatched` names the
    parameters that only one side has.
    """

    def __init__(self, parts: StateParts, path: Path, extras: Mapping[str, Any]) -> None:
        self.path, self._parts = path, parts
        self.optimizer = (parts.wrapped_optimizers | parts.optimizers)[path]
        self._record = extras.get("optimizers", {}).get(dotted(path))
        self._uncast = extras.get("uncast", {})
        self._parameters = stepped_by(self.optimizer)
        self.sources = {number: number for number in range(len(self._parameters))}
        self.unmatched: list[str] = []
        if self._record:
            self._follow_names(self._record["parameters"])
        is_whole = not self.unmatched and not (self._record and None in self._record["parameters"])
        self.is_as_saved = is_whole and all(a == b for a, b in self.sources.items())

    def _follow_names(self, names: list[str | None]) -> None:
        """Sets `sources` and `unmatched`. A saved name is None if `rename` has dropped it."""
        found = self._parts.find(filter(None, names))
        saved: dict[int, list[int]] = {}  # a list, because torch tolerates a parameter given twice
        for number, name in reversed(list(enumerate(names))):
            if name and name in found:
                saved.setdefault(id(found[name]), []).append(number)
        self.sources = {
            number: saved[id(parameter)].pop()
            for number, parameter in enumerate(self._parameters)
            if saved.get(id(parameter))
        }
        ours = [number for number in range(len(self._parameters)) if number not in self.sources]
        theirs = sorted(set(range(len(names))) - set(self.sources.values()))
        lacking = [self._parts.names[id(self._parameters[number])] for number in ours]
        for name in (*lacking, *filter(None, (names[number] for number in theirs))):
            self.unmatched.append(f"the state of {name} in {dotted(self.path)}")

    def arranged(self, saved: Any, read: Callable[[Any], None]) -> Any:
        """The saved state dict, with the positions that the parameters have now. `read` gives the
        placeholders in a value their data."""
        if not is_optimizers_state(saved):
            return saved  # not in torch's form, so it is for the optimizer to judge
        self._check_kind(saved["param_groups"])
        if self.is_as_saved:
            both = saved["param_groups"], self.optimizer.param_groups
            theirs, ours = ([len(group["params"]) for group in each] for each in both)
            if theirs != ours:
                raise self._refusal(f"has groups of {ours} parameters, and was saved with {theirs}")
            return saved
        if _kind_of(self.optimizer) == "LBFGS":
            raise self._refusal("is an LBFGS, whose history depends on the order of the parameters")
        keys = [key for group in saved["param_groups"] for key in group["params"]]
        states = saved["state"]
        moved = {n: states[keys[old]] for n, old in self.sources.items() if keys[old] in states}
        others = {key: states[key] for key in states.keys() - set(keys)}
        read(saved["param_groups"])  # settings are compared, and a rate may be a tensor
        groups = self._groups(saved["param_groups"])
        return {**saved, "state": dict(sorted(moved.items())) | others, "param_groups": groups}

    def _check_kind(self, groups: list[dict[str, Any]]) -> None:
        kind = _kind_of(self.optimizer)
        if self._record:
            old = self._record["kind"]
        else:
            own = self.optimizer.param_groups
            is_same = not groups or _TELLING & groups[0].keys() == _TELLING & own[0].keys()
            old = kind if is_same else "another kind of optimizer"
        if old != kind:
            raise RuntimeError(
                f"{dotted(self.path)} is {kind}, and the checkpoint has the state of {old}. Make "
                f"the same kind, {_WITHOUT}."
            )
        if shard := self._record and self._record["shard"]:
            stepped = _shard_of(self.optimizer) if is_zero(self.optimizer) else self.sources
            if not {self.sources[n] for n in stepped if n in self.sources} <= set(shard):
                raise RuntimeError(
                    f"{dotted(self.path)} was saved in ZeRO's shards, which are now divided in "
                    f"another way. Resume under ZeRO with as many ranks as before, {_WITHOUT}."
                )

    def _groups(self, saved: list[dict[str, Any]]) -> list[dict[str, Any]]:
        """Each group takes the settings of the saved group that its parameters were in."""
        homes = [index for index, group in enumerate(saved) for _ in group["params"]]
        numbers, groups = itertools.count(), []
        for index, own in enumerate(self.optimizer.param_groups):
            positions = [next(numbers) for _ in own["params"]]
            origins = {homes[self.sources[n]] for n in positions if n in self.sources}
            origin = origins.pop() if len(origins) == 1 else index
            settings = _settings(saved[origin] if origin < len(saved) else own)
            is_moved = origin != index and (
                index >= len(saved) or settings != _settings(saved[index])
            )
            if is_moved and self._is_scheduled():
                raise self._refusal("has its groups in another order than its scheduler saved")
            names = {key: own[key] for key in own.keys() & {"param_names"}}
            groups.append({**settings, **names, "params": positions})
        return groups

    def _is_scheduled(self) -> bool:
        parts = self._parts.all.values()
        return any(getattr(part, "optimizer", None) is self.optimizer for part in parts)

    def _refusal(self, cause: str) -> RuntimeError:
        cure = f"Give it the parameters in the order that they had, {_WITHOUT}"
        return RuntimeError(f"{dotted(self.path)} {cause}. {cure}.")

    def narrowed(self, arranged: Any) -> dict[str, Any]:
        """The moments that may overflow, each with the dtype that it will get. Only parameters that
        the optimizer alone holds count, because the load checks those that it fills."""
        found = {}
        keys = [key for group in arranged["param_groups"] for key in group["params"]]
        for number, source in self.sources.items():
            if (parameter := self._parameters[number]) not in self._parts.only_stepped:
                continue
            uncast = self._uncast.get(dotted((*self.path, source)), {})
            own = arranged["state"].get(keys[number])
            for key, value in own.items() if isinstance(own, dict) else ():
                is_cast = key != "step" and key not in uncast and _differ_in_dtype(value, parameter)
                if is_cast and may_overflow(value.dtype, parameter.dtype):
                    found[dotted((*self.path, "state", number, key))] = value, parameter.dtype
        return found

    def undo_casts(self) -> None:
        """Puts back the moments that `load_state_dict` has rounded to their parameter's dtype."""
        for number, source in self.sources.items():
            for key, value in self._uncast.get(dotted((*self.path, source)), {}).items():
                own = self.optimizer.state.get(self._parameters[number], {})
                if _differ_in_dtype(own.get(key), value) and own[key].shape == value.shape:
                    own[key] = value.to(own[key].device)


def _settings(group: Mapping[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in group.items() if key not in ("params", "param_names")}


def matches(parts: StateParts, extras: Mapping[str, Any]) -> dict[Path, Match]:
    return {path: Match(parts, path, extras) for path in parts.optimizers}


def unmatched_in_wrappers(parts: StateParts, extras: Mapping[str, Any], saved: Any) -> list[str]:
    """Checks the optimizers that another object loads, and whose state so cannot be rearranged.
    State that is saved by name, as DCP's `get_state_dict` gives it, needs no check."""

    def is_by_position(_: Any, value: Any) -> bool:
        groups = value["param_groups"] if is_optimizers_state(value) else ()
        return any(type(key) is int for group in groups for key in group.get("params", ()))

    unmatched = []
    found = Search(saved, is_by_position, object_items) if parts.wrapped_optimizers else ()
    owners = {path[:depth] for path, _ in found for depth in range(len(path) + 1)} & {*parts.all}
    for path in parts.wrapped_optimizers:
        if any(path[: len(owner)] == owner for owner in owners):
            match = Match(parts, path, extras)
            if any(now != old for now, old in match.sources.items()):
                raise RuntimeError(
                    f"{dotted(path)} has its parameters in another order than they were saved in, "
                    "and its owner loads their state by position. Give it the old order. An "
                    "optimizer that is an item of the state itself can change its order."
                )
            unmatched += match.unmatched
    return unmatched


def behind_hooks(parts: StateParts) -> set[Path]:
    """The optimizers that can be matched for good only once their modules have been loaded."""
    modules = filter(may_move_entries, parts.modules.values() if parts.optimizers else ())
    movable = {parameter for module in modules for parameter in module.parameters()}
    return {p for p, each in parts.optimizers.items() if not movable.isdisjoint(stepped_by(each))}
