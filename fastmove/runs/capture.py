"""What a checkpoint holds: the state dicts, and under `RUN_KEY` all else that the run needs."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import torch
from torch.nn import Module
from torch.utils.data import DataLoader

from ..into import numpy_values
from ..into.targets import is_stateful, is_target, target_items
from ..reading.optimizer_state import RUN_KEY
from ..tensors.containers import Path, Search, dotted
from . import gradients, loaders, optimizers, randomness
from .state import State, StateParts


def state_dicts(value: Any, taken: dict[int, Any] | None = None) -> Any:
    """The value with each object replaced by its state dict, whose tensors are the live ones. Adds
    each to `taken`, by its object's id."""
    taken = {} if taken is None else taken

    def state_of(_: Path, target: Any) -> Any:
        if id(target) not in taken:
            taken[id(target)] = _state_of(target)
        return taken[id(target)]

    search = Search(value, lambda _, x: is_target(x) or isinstance(x, DataLoader), target_items)
    return search.replaced(state_of, as_builtins=True)


def _state_of(target: Any) -> Any:
    if optimizers.is_zero(target):
        return optimizers.zero_shard(target)
    if isinstance(target, DataLoader):
        return loaders.state_of(target)
    if is_stateful(target):
        return target.state_dict()
    return target.get_state() if isinstance(target, torch.Generator) else target


def _checked_parameters(parts: StateParts, taken: dict[int, Any]) -> Iterator[Any]:
    """The tensors to check for divergence. A module may save copies of its parameters."""
    leaves = parts.distinct_parameters().values()
    yield from (p for p in leaves if p.requires_grad or isinstance(p, torch.nn.Parameter))
    for each in parts.wrapped.values():
        yield from each.parameters() if isinstance(each, Module) else ()
    for module in parts.modules.values():
        if isinstance(saved := taken[id(module)], dict):
            yield from (saved.get(name) for name, _ in module.named_parameters())


def captured(state: State, first: dict[str, Any]) -> tuple[dict[Any, Any], list[torch.Tensor]]:
    """What is to be saved, and the live parameters, without buffers and other plain tensors.

    `first` goes at the very start, where a reader finds it without going through the rest.
    """
    dicts = state_dicts(state, taken := dict[int, Any]())
    dicts = dicts if type(dicts) is dict and dicts is not state else dict(dicts)
    for path, _ in Search(dicts, lambda _, each: isinstance(each, torch.Tensor) and each.is_meta):
        raise ValueError(
            f"{dotted(path)} is on the meta device and has no data, so this checkpoint could not "
            "be restored. If the weights are offloaded, gather them before saving."
        )
    dicts, origins = numpy_values.encoded(dicts)
    # Only now, because FSDP2 puts its shards back when it is asked for its state.
    parts = StateParts(state, lambda module: taken[id(module)])
    if parts.clashes:  # gradients and optimizer state find their parameters by name
        raise ValueError(f"two tensors of the state are called {parts.clashes[0]}. Rename one.")
    extras = {
        **first,
        **gradients.captured(parts),
        **optimizers.captured(parts),
        "requires_grad": {name: p.requires_grad for name, p in parts.distinct_parameters().items()},
        "numpy": origins,
        "named_by_key": True,
        **loaders.captured(parts),
        **randomness.captured(parts),
    }
    entries = {RUN_KEY: extras, **dicts}
    dicts.clear()  # it stays the same dict, because a value may lead back to it
    dicts.update(entries)
    return dicts, list(_checked_parameters(parts, taken))
