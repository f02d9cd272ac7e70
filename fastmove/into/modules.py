"""Planning the load of a module.

A module that loads in torch's own way only copies each entry into its tensor, so those bytes can go
straight there. One with hooks or methods of its own, and all below it, gets real tensors instead.
"""

from __future__ import annotations

import collections
import functools
import inspect
from collections.abc import Collection, Mapping
from typing import Any

import torch
from torch.nn import Module

from .advice import advice
from .meta import meta_tensors, no_values_message
from .moves import noting_moves
from .plan import Pair, Plan, Slot, Stage, Trial, mismatch
from .renames import by_unwrapped, prefixes, target_keys, unwrapped
from .ties import memory_of, tied_entries

_COUNTER = "num_batches_tracked"  # which BatchNorm has had since its version 2


class _ModuleTensors:
    """A module's tensors and paths, in the order in which torch loads them."""

    def __init__(self, root: Module) -> None:
        self.modules: dict[str, Module] = {}  # by their prefix
        self.tensors: dict[str, torch.Tensor] = {}  # of the modules that load in torch's way
        self.custom: dict[str, Module] = {}  # the outermost modules with loading code of their own
        self.vacant: set[str] = set()  # children that are None, whose keys torch passes over
        self._enter(root, "", _overrides(root, "load_state_dict"))
        everything = live_state_dict(root) if self.custom else {}
        self.others = {key: value for key, value in everything.items() if self.is_custom(key)}

    def _enter(self, module: Module, prefix: str, is_custom: bool) -> None:
        self.modules[prefix] = module
        if is_custom := is_custom or _has_custom_load(module, prefix):
            if not self.is_custom(prefix):
                self.custom[prefix] = module
        else:
            for name, tensor in (*module._parameters.items(), *module._buffers.items()):
                if tensor is not None and name not in module._non_persistent_buffers_set:
                    self.tensors[prefix + name] = tensor
        for name, child in module._modules.items():
            if child is None:
                self.vacant.add(f"{prefix}{name}.")
            else:
                self._enter(child, f"{prefix}{name}.", is_custom)

    def is_custom(self, key: str) -> bool:
        return bool(self.custom) and not self.custom.keys().isdisjoint(prefixes(key))


def live_state_dict(module: Module) -> dict[str, Any]:
    """With the parameters themselves, unless an override of the method cannot be asked for them."""
    try:
        inspect.signature(module.state_dict).bind(keep_vars=True)
    except TypeError:
        return module.state_dict()
    return module.state_dict(keep_vars=True)


def _overrides(module: Module, method: str, *bases: type) -> bool:
    own = getattr(getattr(module, method), "__func__", None)
    return own is not getattr(Module, method) and all(own is not getattr(b, method) for b in bases)


def _has_custom_load(module: Module, prefix: str) -> bool:
    return bool(
        module._load_state_dict_pre_hooks
        or (prefix and module._load_state_dict_post_hooks)  # the root's run last, as they should
        or _overrides(module, "_load_from_state_dict", torch.nn.BatchNorm1d)
        or getattr(type(module), "set_extra_state", Module.set_extra_state)
        is not Module.set_extra_state
    )


def may_move_entries(module: Module) -> bool:
    """Whether the module's own code sees the state dict, and so may give an entry another key."""
    has_custom = any(_has_custom_load(part, name) for name, part in module.named_modules())
    return has_custom or _overrides(module, "load_state_dict")


def plain_tensors_of(module: Module) -> dict[str, torch.Tensor] | None:
    """The module's tensors by key, or None if a load has more to do than overwrite them."""
    members = _ModuleTensors(module)
    if members.custom or module._load_state_dict_post_hooks:
        return None
    has_meta = any(next(meta_tensors(each), None) for each in members.modules.values())
    return None if has_meta else members.tensors


def plan_module(plan: Plan, module: Module, given: Mapping[Any, Any], path: str) -> None:
    """Adds the load of one module to the plan. `path` leads to it, and ends with a dot.

    Keys and shapes are checked here, as far as no custom code could change the outcome. If the
    module has such code and its keys do not simply fit, only running it can tell. The load is then
    *unsure*, and becomes a `Trial` that can be rolled back.
    """
    members = _ModuleTensors(module)
    wanted = members.tensors | members.others
    state = _rekeyed(given, wanted, members)
    state.update(tied_entries(wanted, state))
    if plan.is_renamed:
        ours = [k for k, v in wanted.items() if k in state and isinstance(v, torch.nn.Parameter)]
        theirs = filter(set(ours).__contains__, state)
        plan.displaced.update(wanted[key] for key, other in zip(ours, theirs) if key != other)
    custom = {key: value for key, value in state.items() if members.is_custom(key)}
    missing = [k for k in members.tensors if k not in state and not _is_optional(k, state, members)]
    extra = (key for key in state if key not in members.tensors and key not in custom)
    unexpected = [key for key in extra if members.vacant.isdisjoint(prefixes(key))]
    odd = [key for key in given if not isinstance(key, str)]
    plan.note(path, [], odd)
    plan.refuse_names(path, [], odd)

    # Hooks may rename keys and forgive missing ones, so a mismatch that they can see is not final.
    used = {prefix for key in custom for prefix in prefixes(key)} & members.custom.keys()
    due = {
        k: v for k, v in members.others.items() if plan.strict or not used.isdisjoint(prefixes(k))
    }
    is_unsure = custom.keys() != due.keys() or any(
        mismatch(key, tensor, custom[key])
        for key, tensor in due.items()
        if isinstance(tensor, torch.Tensor)
    )
    errors_before = len(plan.errors)
    if any(each._load_state_dict_post_hooks for each in members.modules.values()):
        is_unsure |= bool(missing or unexpected)
    elif not (custom or wanted.keys() & state.keys()) and (wanted or given):
        plan.errors.append(plan.nothing_matches(path, given, wanted))
    else:
        plan.refuse_names(path, missing, unexpected)
    for key, tensor in members.tensors.items():
        if key in state:
            plan.check_tensor(path + key, tensor, state[key])
    advise = functools.partial(advice, plan, module, wanted, given, path)
    if len(plan.errors) > errors_before:
        plan.errors += advise()
    _add_slots(plan, members, wanted, state, path, is_unsure)

    plan.to_materialize.append((custom, None))
    for each in members.custom.values():
        plan.pairs += map(Pair, (*each.parameters(), *each.buffers()))
    present = [key for key in members.tensors if key in state]
    if is_unsure:
        plan.to_materialize.append(([state[key] for key in present], torch.device("cpu")))
    plan.pairs += (Pair(members.tensors[key], None if is_unsure else state, key) for key in present)

    def load() -> None:
        # torch would only copy each tensor onto itself, and sift all keys anew for each child.
        is_plain = not (members.custom or module._load_state_dict_post_hooks)
        is_filled = all(state.get(key) is tensor for key, tensor in wanted.items())
        if is_plain and is_filled and len(state) == len(wanted):
            return
        keywords = {} if plan.strict else {"strict": False}  # an override may not take it
        try:
            with noting_moves(plan.moves if members.custom else None, module, wanted, state, path):
                result: Any = module.load_state_dict(state, **keywords)
        except RuntimeError as error:
            if type(error) is not RuntimeError or not (lines := advise()):
                raise
            raise RuntimeError("\n\t".join([str(error), *lines])) from error
        left, unused = (getattr(result, name, ()) for name in plan.keys._fields)
        if (left and wanted.keys() <= set(left)) or (unused and state.keys() <= set(unused)):
            lines = [plan.nothing_matches(path, given, wanted), *advise()]
            raise RuntimeError("\n\t".join(lines))
        _check_filled(plan, wanted, state.keys() - set(left), path)
        plan.note(path, left, unused)

    if is_unsure:
        plan.trials.append(Trial(module, list(members.custom.values()), load))
    else:
        plan.steps[Stage.WEIGHTS].append(load)


def _add_slots(
    plan: Plan,
    members: _ModuleTensors,
    wanted: dict[str, Any],
    state: Any,
    path: str,
    is_unsure: bool,
) -> None:
    # A hook may find a meta tensor's entry under another name. Any entry then tells the device,
    # and `_check_filled` looks afterwards at whether the hook did find one.
    stand_in = next(filter(plan.has_values, state.values()), None) if is_unsure else None
    for key, tensor in wanted.items():
        if key in state and isinstance(tensor, torch.Tensor):
            plan.slots.append(Slot(path + key, tensor, state[key]))
    for prefix, module in members.modules.items():
        plan.modules.append(module)
        for name, tensor in meta_tensors(module):
            if (key := prefix + name) not in state or key not in wanted:
                entry = stand_in if key in members.others else None
                plan.slots.append(Slot(path + key, tensor, entry, is_guess=True))


def _check_filled(plan: Plan, wanted: dict[str, Any], loaded: set[str], path: str) -> None:
    """Refuses a tensor that came from the meta device and was never written, so holds garbage."""
    fresh = {k: v for k, v in wanted.items() if isinstance(v, torch.Tensor) and v in plan.fresh}
    if not fresh.keys() <= loaded:
        filled = {memory_of(own) for key, own in fresh.items() if key in loaded or own._version}
        if names := [path + key for key, own in fresh.items() if memory_of(own) not in filled]:
            raise RuntimeError(no_values_message(names))


def _is_optional(key: str, state: Any, members: _ModuleTensors) -> bool:
    """Whether the key is a BatchNorm's counter, and the state is from before it had one."""
    prefix = key.removesuffix(_COUNTER)
    owner = members.modules.get(prefix)
    is_norm = owner is not None and _overrides(owner, "_load_from_state_dict")
    return is_norm and (state._metadata.get(prefix[:-1], {}).get("version") or 0) < 2


def _rekeyed(given: Mapping[Any, Any], wanted: dict[str, Any], members: _ModuleTensors) -> Any:
    """A copy of the state, with the target's names for its keys and for its modules' versions."""
    names = target_keys(given, wanted)
    metadata = dict(getattr(given, "_metadata", None) or {})
    ours = by_unwrapped(members.modules if names or members.custom else ())
    if names:
        metadata = _move_versions(
            metadata, {key: names.get(key, key) for key in given}, wanted, ours
        )
    for key in given if members.custom else ():
        if isinstance(key, str) and key not in names and key not in wanted:
            names[key] = _key_for_hook(key, ours, members)
    if len({names.get(key, key) for key in given}) < len(given):
        names = {}
    state: Any = collections.OrderedDict(
        (names.get(key, key), value) for key, value in given.items() if isinstance(key, str)
    )
    # torch leaves this flag in a state that it has loaded with assign=True, and then obeys it.
    flag = "assign_to_params_buffers"
    state._metadata = {
        name: {k: v for k, v in facts.items() if k != flag} for name, facts in metadata.items()
    }
    return state


def _move_versions(
    metadata: dict[str, Any],
    names: dict[Any, Any],
    wanted: dict[str, Any],
    ours: dict[str, list[str]],
) -> dict[str, Any]:
    """A state dict's `_metadata`, which has each module's version, under the target's paths.

    A module with tensors follows their keys. The others go by their unwrapped path, which a wrapper
    shares with what it wraps. So those are paired from the inside, skipping `torch.compile`'s.
    """

    def inner_first(paths: Collection[str]) -> list[str]:
        return sorted((p for p in paths if f"{p}_orig_mod." not in paths), key=len, reverse=True)

    theirs = by_unwrapped(f"{name}." if name else "" for name in metadata)
    origins = {
        new[:-1]: old[:-1]
        for name, paths in ours.items()
        for new, old in zip(inner_first(paths), inner_first(theirs.get(name, ())))
    }
    owners = ((new, old) for old, new in names.items() if new in wanted)
    origins |= {new.rpartition(".")[0]: old.rpartition(".")[0] for new, old in owners}
    return {new: metadata[old] for new, old in origins.items() if old in metadata}


def _key_for_hook(key: str, paths: dict[str, list[str]], members: _ModuleTensors) -> str:
    """A key that the target lacks may be an older name, which its module's hook knows. The hook
    sees only keys under the module's path, so this gives the key the wrappers of that path."""
    for prefix in reversed(list(prefixes(key))):
        if (found := paths.get(unwrapped(prefix))) is not None:
            is_chain = all(found[-1].startswith(path) for path in found)
            is_meant = is_chain and members.is_custom(found[-1]) and not members.is_custom(key)
            return found[-1] + key[len(prefix) :] if is_meant else key
    return key
