"""`restore(rename=)`: what a checkpoint keeps by name under `RUN_KEY` follows the state."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

from ..into import numpy_values
from ..into.renames import by_unwrapped, unwrapped
from ..into.training import is_optimizers_state
from ..reading.optimizer_state import RUN_KEY
from ..reading.renaming import Rename, RenameError, Renaming
from ..tensors.containers import Search, dotted, object_items

_Follow = Callable[[str], str | None]  # from a saved name to the new one, or None if it is dropped

_BY_NAME = ("gradients", "requires_grad", "loaders", "optimizers")
_BY_POSITION = ("unreduced", "half_reduced", "half_reduced_layouts")  # in a module under FSDP2


def renamed(saved: dict[Any, Any], rule: Rename) -> dict[Any, Any]:
    """The checkpoint as if it had been saved under the new names. It needs no tensor's data."""
    if rule is None:
        return saved
    extras, renaming = saved[RUN_KEY], Renaming(rule)
    if "optimizers" not in extras:
        raise RenameError(
            "this checkpoint is from before parameters were saved by name, so their state could "
            "not follow rename. Restore it into the model that it was saved from, and save again."
        )
    saved = numpy_values.renamed(saved, renaming)
    follow = _follower(renaming)
    parameters = list(extras["requires_grad"])
    for kind in extras.keys() & _BY_POSITION:
        extras[kind] = _rekeyed(extras[kind], lambda name: _follow_module(name, parameters, follow))
    for kind in extras.keys() & _BY_NAME:
        extras[kind] = _rekeyed(extras[kind], follow)
    residents = extras.get("residents", {}).items()
    extras["residents"] = {device: new for device, name in residents if (new := follow(name))}
    extras["uncast"] = _rekeyed(extras["uncast"], lambda name: _follow_optimizer(name, follow))
    for record in extras["optimizers"].values():
        record["parameters"] = list(map(follow, record["parameters"]))
    _drop_moments(saved, extras)
    return saved


def _follower(renaming: Renaming) -> _Follow:
    """Returns what gives a saved name its new one. A parameter's name may have wrappers in it that
    its key in the state dict lacks."""
    by_name = by_unwrapped(renaming.paths)

    def follow(name: str) -> str | None:
        if name in renaming.paths:
            return renaming.paths[name]
        if len(keys := by_name.get(unwrapped(name), [])) == 1:
            return name if renaming.paths[keys[0]] == keys[0] else renaming.paths[keys[0]]
        return renaming.name_for(name)

    return follow


def _rekeyed(entries: Mapping[str, Any], follow: _Follow) -> dict[str, Any]:
    return {new: value for name, value in entries.items() if (new := follow(name)) is not None}


def _follow_optimizer(name: str, follow: _Follow) -> str | None:
    """Renames an optimizer's name that is followed by the number of one of its parameters."""
    optimizer, _, number = name.rpartition(".")
    return (new := follow(optimizer)) and f"{new}.{number}"


def _follow_module(name: str, parameters: list[str], follow: _Follow) -> str | None:
    """Renames a module's name that is followed by a number of FSDP2's. The number is a position in
    the module, so it holds only if all its parameters move together."""
    module, _, number = name.rpartition(".")
    start, homes = unwrapped(f"{module}."), set[str | None]()
    for parameter in parameters:
        if (old := unwrapped(parameter)).startswith(start):
            new = follow(parameter)
            homes.add(new and unwrapped(new).removesuffix(old[len(start) :]))
    if homes <= {start}:
        return name
    if len(homes) > 1:
        return f"{name}, whose parameters rename has changed"  # so it is reported as lost
    return (home := homes.pop()) and f"{home}{number}"


def _drop_moments(saved: dict[Any, Any], extras: dict[str, Any]) -> None:
    """Takes the state of the dropped parameters out of the optimizers, so that it is not read."""
    for path, own in Search(saved, lambda _, value: is_optimizers_state(value), object_items):
        if record := extras["optimizers"].get(dotted(path)):
            keys = [key for group in own["param_groups"] for key in group["params"]]
            for number, (key, name) in enumerate(zip(keys, record["parameters"])):
                if name is None:
                    own["state"].pop(key, None)
                    extras["uncast"].pop(dotted((*path, number)), None)
