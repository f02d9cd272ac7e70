"""Recognising an optimizer's state, which `dtype=` and `--dtype` leave as it is.

Its moments are too small for float16, and rounding them spoils the steps after a resume. The rule
goes by keys alone, so it serves a loaded object, a pickle's outline and a listing alike.
"""

from __future__ import annotations

from collections.abc import Collection
from typing import Any

RUN_KEY = "_fastmove"  # of a run's checkpoint, with pending gradients and more optimizer state
_ENTRIES = ("state", "param_groups")
# The state that torch's optimizers keep for a parameter includes one of these.
_TELLTALES = (".step", ".exp_avg", ".momentum_buffer")
# Of one parameter's state that is saved without the groups. A model's buffer may be called `step`.
_MOMENTS = ("exp_avg", "momentum_buffer", "square_avg")


def optimizer_keys(keys: Collection[Any]) -> set[str]:
    """Of a dict's keys or an object's attributes, those that hold an optimizer's state.

    Every tensor below them is kept, except one that is trained: a whole optimizer refers to the
    model's weights there. A flattened state, as in safetensors, has names like `state.0.exp_avg`.
    """
    names = [key for key in keys if type(key) is str]
    if ("step" in names or len(names) == 1) and any(each in names for each in _MOMENTS):
        return {*names}
    found = {*_ENTRIES} if all(entry in names for entry in _ENTRIES) else set()
    if RUN_KEY in names:
        found.add(RUN_KEY)
    owners = {name.rpartition(".")[0] for name in names if name.endswith(_TELLTALES)}
    owners = {owner for owner in owners if ".state." in f".{owner}"}
    return found | {name for name in names if owners and name.rpartition(".")[0] in owners}


def may_hold_optimizer(graph: bytes) -> bool:
    """False if a pickle's text rules out an optimizer's state, which spares most the search."""
    return any(word.encode() in graph for word in ("param_groups", "state.", RUN_KEY, *_MOMENTS))
