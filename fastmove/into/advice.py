"""The arguments that would make a checkpoint fit a module, for the error that says it does not.

Each guess is tried on the names before it is given. Layers that look alike are never paired.
"""

from __future__ import annotations

import collections
import functools
import re
from collections.abc import Collection, Mapping
from typing import Any

import torch

from ..errors import listed
from ..reading.renaming import RenameError, Renaming
from ..reading.selection import entries_under
from .plan import Plan, mismatch
from .renames import prefixes, unwrapped
from .ties import tied_entries

_Entries = dict[str, Any]
_Prefixes = dict[str, str | None]

_OLD_ENDINGS = {".gamma": ".weight", ".beta": ".bias"}
_ADAPTER = re.compile(r"(\.lora_\w+)\.(\w+)\.weight$")  # peft's file leaves out the adapter's name
_MOST_NEW_LAYERS = 4  # with more shapes that differ, it is another model
_CONVERTED = (
    "Where transformers fuses or splits tensors as it loads, as for Mixtral's experts, no renaming "
    "fits: use from_pretrained."
)


def advice(
    plan: Plan, module: torch.nn.Module, wanted: _Entries, given: Mapping[Any, Any], path: str
) -> list[str]:
    """Lines for the error. `wanted` is the module's state dict, and `given` the checkpoint's.
    `path` leads to the module, and ends with a dot."""
    if "rename" not in plan.keywords:
        return []
    wanted = {unwrapped(key): own for key, own in wanted.items()}
    select, state = ((), _by_name(given)) if path else _best_part(given, wanted)
    arguments = []
    if select:
        whole = (*plan.select, *select)
        arguments.append(f"select={whole if len(whole) > 1 else whole[0]!r}")
    rule, text = _rule_for(state, wanted, path)
    if rule:
        arguments.append(f"rename={text}")
        state = Renaming(rule).apply(state)
    found = {unwrapped(key): value for key, value in state.items()}
    found |= tied_entries(wanted, found)
    missing = [key for key in wanted if key not in found]
    unexpected = [key for key in state if unwrapped(key) not in wanted]
    if len(missing) == len(wanted):
        return []

    # What is left over in the very part that lacks something may be those weights, in another form.
    is_doubtful = not _top_names(missing).isdisjoint(_top_names(unexpected))
    lines = []
    if missing and unexpected and (is_doubtful or not arguments):
        lines.append(f"If the checkpoint has {listed(missing)} under other names, pass rename.")
        if any(hasattr(each, "from_pretrained") for each in module.modules()):
            lines.append(_CONVERTED)
    elif (missing and arguments) or unexpected:
        arguments.append("strict=False")
        lines += [f"That leaves {listed(missing)} as the target has them."] if missing else []
        lines += [f"That passes over {listed(unexpected)}."] if unexpected else []
    if not arguments:
        return lines
    if rule and plan.is_renamed:
        lines.insert(0, "These are the names after your own rename, so combine the two.")
    return [f"To load what fits, pass {', '.join(arguments)}", *lines]


def _by_name(state: Mapping[Any, Any]) -> _Entries:
    """The entries with text keys. Only names and shapes matter, so any but a tensor is None."""
    entries = ((key, value) for key, value in state.items() if isinstance(key, str))
    return {key: value if isinstance(value, torch.Tensor) else None for key, value in entries}


def _top_names(keys: Collection[str]) -> set[str]:
    return {unwrapped(key).partition(".")[0] for key in keys}


def _best_part(given: Mapping[Any, Any], wanted: _Entries) -> tuple[tuple[Any, ...], _Entries]:
    """The `select` under which the most keys match, and that part. The first of equals wins."""
    dicts = {(): given} | {(k,): v for k, v in given.items() if isinstance(v, Mapping)}
    parts: dict[tuple[Any, ...], _Entries] = {}
    for keys, each in dicts.items():
        state = _by_name(each)
        if keys and all(value is None for value in state.values()):
            continue
        parts[keys] = state
        if prefix := _best_prefix(state, wanted)[0][:-1]:
            parts[(*keys, prefix)] = entries_under(state, prefix)

    def fit(keys: tuple[Any, ...]) -> int:
        inside = _best_prefix(wanted, set(map(unwrapped, parts[keys])))[1]
        matches = sum(unwrapped(key) in wanted for key in parts[keys])
        return max(matches, inside if parts[keys] and len(keys) < 2 else 0)

    return (best := max(parts, key=fit)), parts[best]


def _best_prefix(longer: Collection[str], shorter: Collection[str]) -> tuple[str, int]:
    """The prefix that turns the most of the unwrapped `shorter` keys into `longer` ones, and how
    many. The prefix is empty unless it does better than none."""
    counts = collections.Counter({"": 0})
    counts.update(p for key in longer for p in prefixes(key) if unwrapped(key[len(p) :]) in shorter)
    return counts.most_common(1)[0]


def _rule_for(state: _Entries, wanted: _Entries, path: str) -> tuple[Any, str]:
    """A `rename` for the module's own entries, and the code of one for the whole checkpoint."""
    if endings := _endings(state, wanted):
        text = "lambda name: name" + "".join(f".replace({a!r}, {b!r})" for a, b in endings.items())
        pairs = endings.items()
        return lambda name: functools.reduce(lambda s, pair: s.replace(*pair), pairs, name), text
    rule = _shift(state, wanted) or _moved_layers(state, wanted)
    try:
        renaming = Renaming(rule)
        renaming.apply(state)
    except RenameError:
        return None, ""
    rule |= _new_layers(state, wanted, renaming.moves)
    return rule, repr({path + a: None if b is None else path + b for a, b in rule.items()})


def _endings(state: _Entries, wanted: _Entries) -> dict[str, str]:
    """The well-known changes to the end of a name that would make a stray key fit."""
    adapters = [found.groups() for found in map(_ADAPTER.search, wanted) if found]
    known = dict(_OLD_ENDINGS)
    if len({name for _, name in adapters}) == 1:
        known |= {f"{kind}.weight": f"{kind}.{name}.weight" for kind, name in adapters}
    strays = [key for key in map(unwrapped, state) if key not in wanted]
    return {
        old: new
        for old, new in known.items()
        if any(key.endswith(old) and key.replace(old, new) in wanted for key in strays)
    }


def _shift(state: _Entries, wanted: _Entries) -> _Prefixes:
    """The rule for a checkpoint of a submodule, or of a module that has the target as one."""
    ours, ours_count = _best_prefix(wanted, set(map(unwrapped, state)))
    theirs, theirs_count = _best_prefix(state, wanted)
    if ours and ours_count >= theirs_count:
        return {"": ours}
    return {"": None, theirs: ""} if theirs else {}


def _moved_layers(state: _Entries, wanted: _Entries) -> _Prefixes:
    """Pairs a layer that only the checkpoint has with the one of the same keys and shapes that only
    the target has, if there is no second like either."""
    theirs = _layers(state, {key for key in state if unwrapped(key) in wanted})
    ours = _layers(wanted, wanted.keys() & map(unwrapped, state))
    rule: _Prefixes = {}
    for shapes, (old, *others) in theirs.items():  # outer layers come first
        if not others and len(ours.get(shapes, ())) == 1 and not old.startswith(tuple(rule)):
            rule[old] = ours[shapes][0]
    return rule


def _layers(entries: _Entries, matched: set[str]) -> dict[frozenset[Any], list[str]]:
    """The prefixes under which no key is matched, by the keys and shapes below each."""
    taken = {prefix for key in matched for prefix in prefixes(key)}
    below = collections.defaultdict(set)
    for key, value in entries.items():
        shape = None if torch.nn.parameter.is_lazy(value) else getattr(value, "shape", None)
        for prefix in prefixes(key):
            if prefix not in taken:
                below[prefix].add((key[len(prefix) :], shape))
    layers = collections.defaultdict(list)
    for prefix in sorted(below, key=len):
        layers[frozenset(below[prefix])].append(prefix)
    return layers


def _new_layers(state: _Entries, wanted: _Entries, moves: Mapping[str, str | None]) -> _Prefixes:
    """Drops the entries of another shape, each by its layer if all of that differs."""
    owns = {key: wanted.get(unwrapped(moves.get(key, key) or "")) for key in state}
    misfits = [
        key
        for key, own in owns.items()
        if isinstance(own, torch.Tensor) and mismatch(key, own, state[key])
    ]
    taken = {prefix for key in state.keys() - set(misfits) for prefix in prefixes(key)}
    layers = {key: key[: key.rfind(".") + 1] for key in misfits}
    rule: _Prefixes = {key if layer in taken else layer: None for key, layer in layers.items()}
    return rule if len(rule) <= _MOST_NEW_LAYERS else {}
