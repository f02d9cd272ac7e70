"""torch.distributions."""

from __future__ import annotations

from typing import Any

from .context import Context
from .objects import amend, state_of
from .transients import without_marked


def reduce_inverse(inverse: Any, context: Context) -> Any:
    """torch drops `_inv` as a cache, which it is in every transform but an inverted one."""
    reduced = context.stock_reduce(inverse)
    if isinstance(reduced, str) or type(state := state_of(reduced)) is not dict:
        return reduced
    return amend(reduced, without_marked(inverse, {**state, "_inv": inverse._inv}, context))
