"""Fitting what torch.distributed.checkpoint (DCP) has stored to its target.

DCP turns every key into text and leaves out empty dicts, because its own load goes by the target's
structure. A scheduler would take the milestone "3" without complaint, and never reach it. A file
that was converted from such a folder is no different, so this applies to every format.
"""

from __future__ import annotations

import collections
import functools
import re
from collections.abc import Mapping
from typing import Any

import torch
from torch.optim import Optimizer

from ..tensors.containers import Path, Search
from .renames import unwrapped

_INTEGER = re.compile(r"0|-?[1-9][0-9]{0,18}")


def with_integer_keys(saved: Any, target: Any) -> Any:
    """The saved state, with keys such as "3" as integers wherever the target has integers."""

    def rekeyed(path: Path, entry: dict[str, Any]) -> dict[Any, Any]:
        own = _state_of(functools.reduce(_item_of, path, target))
        if not (isinstance(own, Mapping) and own):
            return entry
        key_for = int if {int}.issuperset(map(type, own)) else str
        items = {key_for(k): with_integer_keys(v, own.get(key_for(k))) for k, v in entry.items()}
        return collections.Counter(items) if type(own) is collections.Counter else items

    return Search(saved, lambda _, value: _has_numerals_as_keys(value)).replaced(rekeyed)


def _has_numerals_as_keys(value: Any) -> bool:
    is_filled_dict = type(value) is dict and bool(value)
    return is_filled_dict and all(type(key) is str and _INTEGER.fullmatch(key) for key in value)


def _state_of(part: Any) -> Any:
    """An optimizer's has no keys before its first step, so `fitted_to` goes by the saved groups."""
    is_asked = hasattr(part, "load_state_dict") and not isinstance(part, (type, Optimizer))
    return part.state_dict() if is_asked and hasattr(part, "state_dict") else part


def _item_of(part: Any, key: Any) -> Any:
    state = _state_of(part)
    if isinstance(state, (list, tuple)):
        state = dict(enumerate(state))
    return state.get(key) if isinstance(state, Mapping) else None


def fitted_to(
    optimizer: Optimizer, given: Mapping[Any, Any], modules: list[torch.nn.Module]
) -> Mapping[Any, Any] | None:
    """An optimizer's state dict, with its state under the keys that its groups list.

    torch's `get_state_dict` lists parameters by name. If one of the target's modules has those
    names, the groups get the optimizer's order. None if they are not the optimizer's groups.
    """
    groups, states = given.get("param_groups"), given.get("state", {})
    if not (isinstance(groups, list) and isinstance(states, Mapping)):
        return given
    if not all(isinstance(group, Mapping) and "params" in group for group in groups):
        return given  # not in torch's form, so it is for the optimizer to judge
    keys = {str(key): key for group in groups for key in group["params"]}
    states = {keys.get(key, key): state for key, state in states.items()}
    stepped = [group["params"] for group in optimizer.param_groups]
    for module in modules if str in map(type, keys.values()) else ():
        named = {unwrapped(k): p for k, p in module.named_parameters(remove_duplicate=False)}
        names = {named.get(unwrapped(key)): key for key in keys}
        if names.keys() == {parameter for own in stepped for parameter in own}:
            ordered = [[names[parameter] for parameter in own] for own in stepped]
            if [*map(set, ordered)] != [set(group["params"]) for group in groups]:
                return None
            groups = [{**group, "params": own} for group, own in zip(groups, ordered)]
            break
    return {**given, "state": states, "param_groups": groups}
