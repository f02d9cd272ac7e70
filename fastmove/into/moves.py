"""Seeing which entry each parameter gets from a module whose own code may rename the entries.

An optimizer's state has to follow the weights. Names prove nothing here, because a hook may give
one layer the name that another had. So each module gets a last hook that looks at what reaches it.
"""

from __future__ import annotations

import collections
import contextlib
import functools
from collections.abc import Hashable, Iterator, Mapping
from typing import Any

import torch
from torch.nn import Module

from .plan import Moves
from .renames import unwrapped
from .ties import is_plain, memory_of


@contextlib.contextmanager
def noting_moves(
    moves: Moves | None, root: Module, wanted: Mapping[str, Any], state: dict[str, Any], path: str
) -> Iterator[None]:
    """Adds to `moves` the parameters that the block fills from another key than their own. The
    block loads `state` into `root`, whose own state dict is `wanted`."""
    if moves is None:
        yield
        return
    state = dict(state)  # as it is before any hook has run
    keys_of = collections.defaultdict(list)  # by the id of an entry
    for key, entry in state.items():
        keys_of[id(entry)].append(key)
    sources: dict[torch.Tensor, list[str]] = {}
    # A parameter stays unseen if it gets nothing or a hook's new tensor, or its module fills it.
    unseen = dict.fromkeys(root.parameters())

    def look(module: Module, entries: Mapping[str, Any], prefix: str, *_: Any) -> None:
        for name, parameter in module._parameters.items():
            entry = entries.get(prefix + name)
            if parameter is None or (entry is None and parameter.requires_grad):
                continue
            if entry is None or id(entry) in keys_of:
                sources.setdefault(parameter, []).extend(keys_of.get(id(entry), ()))
                unseen.pop(parameter, None)

    with contextlib.ExitStack() as hooks:
        for module in root.modules():
            hook = functools.partial(look, module)
            # Through the class, because a scripted module refuses the method.
            hooks.enter_context(Module._register_load_state_dict_pre_hook(module, hook))
        yield

    own_keys = _keys_by_memory(wanted)

    def has_moved(parameter: torch.Tensor) -> bool:
        return set(own_keys.get(memory_of(parameter), ())).isdisjoint(sources[parameter])

    # An unseen parameter's source can be told only by its values. Two entries may be equal, so if
    # anything has moved, the match must be the only one in the state. A parameter that no state
    # dict shows, such as FSDP's flat one, goes by its name.
    compared = [p for p in unseen if p.requires_grad and is_plain(p) and memory_of(p) in own_keys]
    for parameter in compared:
        sources[parameter] = _equal_to(parameter, state, own_keys[memory_of(parameter)])
    others = (p for p, keys in sources.items() if keys and memory_of(p) in own_keys)
    if any(map(has_moved, (*compared, *others))):
        for parameter in compared:
            keys = _equal_to(parameter, state, list(state))
            sources[parameter] = keys if len({memory_of(state[k]) for k in keys}) == 1 else []
    moves |= {p: [path + key for key in keys] for p, keys in sources.items() if has_moved(p)}


def may_change_keys(module: Module) -> bool:
    """Whether code of the module's own decides under which keys its parameters are saved."""
    return any(
        each._state_dict_hooks
        or type(each).state_dict is not Module.state_dict
        or type(each)._save_to_state_dict is not Module._save_to_state_dict
        for each in module.modules()
    )


def changed_keys(module: Module, weights: Any, path: str) -> Moves:
    """The parameters that `weights`, the module's state dict, has only under other names."""
    own_keys = _keys_by_memory(weights) if isinstance(weights, Mapping) else {}
    found = {p: (name, own_keys.get(memory_of(p))) for name, p in module.named_parameters()}
    return {
        parameter: [path + key for key in keys]
        for parameter, (name, keys) in found.items()
        if keys and unwrapped(name) not in map(unwrapped, keys)
    }


def _keys_by_memory(weights: Mapping[Any, Any]) -> dict[Hashable, list[str]]:
    found: dict[Hashable, list[str]] = {}
    for key, tensor in weights.items():
        if isinstance(key, str) and isinstance(tensor, torch.Tensor):
            found.setdefault(memory_of(tensor), []).append(key)
    return found


def _equal_to(parameter: torch.Tensor, state: Mapping[str, Any], keys: list[str]) -> list[str]:
    """The keys whose entries have the values that the parameter has got."""
    own = parameter.detach().cpu()
    alike = (key for key in keys if is_plain(state.get(key)) and state[key].shape == own.shape)
    return [key for key in alike if own.equal(state[key].detach().cpu().to(own.dtype))]
