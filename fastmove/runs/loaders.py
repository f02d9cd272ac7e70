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
from torch.utils.data import RandomSampler, SubsetRandomSampler, WeightedRandomSampler

from ..errors import warn
from ..into.targets import is_stateful
from ..tensors.containers import dotted
from . import randomness
from .state import StateParts

_FORGETFUL = (RandomSampler, SubsetRandomSampler, WeightedRandomSampler)


def check_stateful(loader: Any) -> None:
    if not is_stateful(_inner_loader(loader)):
        raise TypeError(
            "the state has a plain DataLoader, which cannot say how far it has come. Use "
            "torchdata.stateful_dataloader.StatefulDataLoader (`pip install torchdata`; under "
            "Accelerate, use_stateful_dataloader=True), or leave the loader out of the state."
        )


def state_of(loader: Any) -> Any:
    """The loader's state. Its `state_dict` would make an iterator, too early for `set_epoch`."""
    check_stateful(loader)
    if _is_torchdatas(loader) and loader._iterator is None:
        return loader.next_iter_state or {}
    if _is_at_last_batch(loader):
        return {**loader.state_dict(), "_iterator_finished": False}
    return loader.state_dict()


def captured(parts: StateParts) -> dict[str, Any]:
    records = {
        dotted(path): {
            "generators": [generator.get_state() for generator in _generators(loader)],
            "is_unused": loader._iterator is None and not loader.next_iter_state,
            # Accelerate's gives this count to `set_epoch`, and adds no epoch that is empty.
            "epoch": None if part is loader else part.iteration + _is_at_last_batch(part),
        }
        for path, part in parts.loaders.items()
        if _is_torchdatas(loader := _inner_loader(part))
    }
    return {"loaders": records} if records else {}


def put_back(parts: StateParts, extras: Mapping[str, Any]) -> None:
    """Makes each loader resume at its next `iter`. Call it after `load_state_dict`, and before the
    global random states are put back."""
    for path, part in parts.loaders.items():
        if not _is_torchdatas(loader := _inner_loader(part)):
            continue
        record = extras.get("loaders", {}).get(dotted(path), {})
        states = record.get("generators", [])
        generators = _generators(loader) if len(states) == len(_generators(loader)) else []
        for generator, state in zip(generators, states):
            generator.set_state(state.cpu())
        if part is not loader and loader.next_iter_state:
            part.dl_state_dict = loader.next_iter_state  # what its `state_dict` returns
            part.iteration = record.get("epoch") or 0
        if record.get("is_unused") or not loader.next_iter_state:
            loader.next_iter_state = None  # an empty state leaves that of an earlier restore
            vars(loader).pop("_get_iterator", None)
            continue
        loader._get_iterator = functools.partial(_resumed_iterator, loader, generators)
        if loader.next_iter_state.get("_iterator_finished"):
            # Between epochs it cannot wait: a sampler's saved state would undo the next
            # `set_epoch`, and one that is a generator would start that epoch at its saved position.
            loader.state_dict()
        elif any(type(each) in _FORGETFUL for each in _samplers(loader)):
            warn(
                f"the sampler of {dotted(path)} keeps no state, so the rest of this epoch comes in "
                "another order. Use the loader's own shuffle=True, or under Accelerate "
                "use_seedable_sampler=True."
            )


def _resumed_iterator(loader: Any, generators: list[torch.Generator]) -> Any:
    del loader._get_iterator  # which uncovers the method
    states = [generator.get_state() for generator in generators]
    with randomness.preserving_host_states():
        iterator = loader._get_iterator()
        if iterator._finished:
            next(iterator._sampler_iter, None)
    for generator, state in zip(generators, states):
        generator.set_state(state)
    return iterator


def _inner_loader(loader: Any) -> Any:
    return vars(loader).get("base_dataloader", loader)  # which Accelerate's wrapper has


def _is_at_last_batch(loader: Any) -> bool:
    """Whether a loader of Accelerate's has just given an epoch's last batch. It reads one ahead, so
    its state says too early that the epoch is over, and the resumed loop would go through it again.
    The kind that dispatches batches cannot resume there."""
    if type(loader).__name__ != "DataLoaderShard" or not vars(loader).get("end_of_dataloader"):
        return False
    return any(each is loader for each in loader.gradient_state.dataloader_references)


def _is_torchdatas(loader: Any) -> bool:
    return "next_iter_state" in vars(loader)


def _samplers(loader: Any) -> tuple[Any, Any]:
    return loader.sampler, getattr(loader.batch_sampler, "sampler", None)


def _generators(loader: Any) -> list[torch.Generator]:
    found = (getattr(owner, "generator", None) for owner in (loader, *_samplers(loader)))
    return list(dict.fromkeys(each for each in found if isinstance(each, torch.Generator)))
