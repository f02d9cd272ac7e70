"""What to tell a user whose checkpoint has other keys than the module."""

from __future__ import annotations

import collections
from collections.abc import Collection, Mapping
from typing import Any

from ..unpickling.selection import listed
from .renames import prefixes
from .ties import tied_entries


def advice(wanted: Mapping[str, Any], state: Mapping[str, Any], path: str) -> list[str]:
    """A way that loads all of the module, or of one submodule. It is never `strict=False` while
    keys are missing, since that would leave their weights as they were built."""
    lines, matches = [], len(wanted.keys() & state.keys())
    (ours, ours_count), (theirs, theirs_count) = _prefix(wanted, state), _prefix(state, wanted)
    if ours_count > max(matches, theirs_count):
        lines.append(
            f"The checkpoint's keys match the target's under the prefix {ours!r}. Load into that "
            f"submodule: {path[:-1] or 'model'}{_attribute(ours[:-1])}."
        )
        inner = {key[len(ours) :]: own for key, own in wanted.items() if key.startswith(ours)}
        reached = set(map(id, inner.values()))
        if left := [key for key, own in wanted.items() if id(own) not in reached]:
            lines.append(
                f"That does not load {listed(left)}. Tie again afterwards any that is a tied "
                "weight (for transformers, with tie_weights())."
            )
        wanted = inner
    elif theirs_count > matches:
        parent = path[:-1] or "model"
        for name in reversed(theirs[:-1].split(".")):
            parent = f"torch.nn.ModuleDict({{{name!r}: {parent}}})"
        lines.append(
            f"The target's keys match the checkpoint's under the prefix {theirs!r}. Load into a "
            f"module that has the target as that submodule, such as {parent}."
        )
        wanted = {theirs + key: own for key, own in wanted.items()}
    elif not matches:
        return []
    found = state.keys() | tied_entries(wanted, state).keys()
    missing = [key for key in wanted if key not in found]
    unexpected = [key for key in state if key not in wanted]
    if missing and unexpected:
        lines.append(
            f"If the checkpoint has {listed(missing)} under other names, rename them in "
            "state = fastmove.load(f), and save that to load from."
        )
    elif missing and lines:
        lines.append(f"Even so, the checkpoint lacks {listed(missing)}.")
    elif unexpected:
        lines.append(
            f"No key is {'then ' if lines else ''}missing, so pass strict=False if the model does "
            f"not need {listed(unexpected)}."
        )
    return lines


def _prefix(longer: Collection[str], shorter: Collection[str]) -> tuple[str, int]:
    """The prefix that turns the most `shorter` keys into `longer` ones, and how many."""
    counts = collections.Counter(
        prefix for key in longer for prefix in prefixes(key) if key[len(prefix) :] in shorter
    )
    del counts[""]
    return counts.most_common(1)[0] if counts else ("", 0)


def _attribute(name: str) -> str:
    is_spellable = all(part.isidentifier() for part in name.split("."))
    return f".{name}" if is_spellable else f".get_submodule({name!r})"
