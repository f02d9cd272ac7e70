"""torchdata's `StatefulDataLoader`, which takes its state only when it next makes an iterator.

Inside an epoch that has to wait for the loop's own `iter`, because `set_epoch` comes first and
decides the order. The run that was saved made no iterator then, so whatever this one draws, from
the global generators or the loader's own, is taken back.
"""

from __future__ import annotations

import functools
from collections.abc import Mapping
from typing import Any

import torch

from ..into.containers import dotted
from ..into.targets import is_stateful
from . import randomness
from .state import StateParts


def state_of(loader: Any) -> Any:
    """Its own `state_dict` would make an iterator if it has none, too early for `set_epoch`."""
    if not is_stateful(_unwrapped(loader)):
        raise TypeError(
            "the state has a plain DataLoader, which cannot say how far it has come. Use "
            "torchdata.stateful_dataloader.StatefulDataLoader (`pip install torchdata`; under "
            "Accelerate, use_stateful_dataloader=True), or leave the loader out of the state."
        )
    if _is_torchdatas(loader) and loader._iterator is None:
        return loader.next_iter_state or {}
    return loader.state_dict()


def captured(parts: StateParts) -> dict[str, Any]:
    records = {
        dotted(path): {
            "generators": [generator.get_state() for generator in _generators(loader)],
            "is_unused": loader._iterator is None and not loader.next_iter_state,
        }
        for path, part in parts.loaders.items()
        if _is_torchdatas(loader := _unwrapped(part))
    }
    return {"loaders": records} if records else {}


def put_back(parts: StateParts, extras: Mapping[str, Any]) -> None:
    """After `load_state_dict`, and before the global random states are put back."""
    for path, part in parts.loaders.items():
        if not _is_torchdatas(loader := _unwrapped(part)):
            continue
        record = extras.get("loaders", {}).get(dotted(path), {})
        states = record.get("generators", [])
        generators = _generators(loader) if len(states) == len(_generators(loader)) else []
        for generator, state in zip(generators, states):
            generator.set_state(state.cpu())
        if record.get("is_unused") or not loader.next_iter_state:
            loader.next_iter_state = None  # an empty state leaves that of an earlier restore
            vars(loader).pop("_get_iterator", None)
            continue
        loader._get_iterator = functools.partial(_resumed_iterator, loader, generators)
        if loader.next_iter_state.get("_iterator_finished"):
            # Between epochs it cannot wait: a sampler's saved state would undo the next
            # `set_epoch`, and one that is a generator would start that epoch at its saved position.
            loader.state_dict()


def _resumed_iterator(loader: Any, generators: list[torch.Generator]) -> Any:
    del loader._get_iterator  # which uncovers the method
    states = [generator.get_state() for generator in generators]
    with randomness.undrawn():
        iterator = loader._get_iterator()
        if iterator._finished:
            next(iterator._sampler_iter, None)
    for generator, state in zip(generators, states):
        generator.set_state(state)
    return iterator


def _unwrapped(loader: Any) -> Any:
    return vars(loader).get("base_dataloader", loader)  # of Accelerate's


def _is_torchdatas(loader: Any) -> bool:
    return "next_iter_state" in vars(loader)


def _generators(loader: Any) -> list[torch.Generator]:
    owners = loader, loader.sampler, getattr(loader.batch_sampler, "sampler", None)
    found = (getattr(owner, "generator", None) for owner in owners)
    return list(dict.fromkeys(each for each in found if isinstance(each, torch.Generator)))
