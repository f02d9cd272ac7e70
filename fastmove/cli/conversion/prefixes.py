"""`--rename` and `--drop`, for a tree and for what was left out of it."""

from __future__ import annotations

import copy
from collections.abc import Mapping
from typing import Any

from ...into.renames import prefixes as parents_of
from ...reading.renaming import Renaming
from .tree import GONE, Omissions, TreeBuilder

Prefixes = Mapping[str, str | None]  # to a replacement, or to None for what is dropped


def renamed(tree: Any, prefixes: Prefixes, builder: TreeBuilder, omissions: Omissions) -> Any:
    """The tree with its new names. What could not be converted is no loss if it is dropped anyway,
    so it is struck from the omissions. That is not so inside a container with several names, whose
    omissions are recorded under the first alone."""
    names = {name for name, _ in (*omissions.left_out, *builder.simplified)}
    dropped = {name for name in names if Renaming(prefixes).name_for(name) is None}
    if isinstance(tree, dict):  # a prefix that drops only such names has matched something
        tree = copy.copy(tree)
        tree.update({name: GONE for name in dropped if name not in tree})
    shared = {f"{name}." for name in builder.shared}
    struck = {name for name in dropped if shared.isdisjoint(parents_of(f"{name}."))}
    omissions.left_out = [row for row in omissions.left_out if row[0] not in struck]
    builder.simplified = [row for row in builder.simplified if row[0] not in struck]
    return Renaming(prefixes).apply(tree)
