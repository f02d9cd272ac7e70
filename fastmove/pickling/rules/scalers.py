"""Gradient scalers."""

from __future__ import annotations

import copyreg
import pickle
from typing import Any

from torch.amp.grad_scaler import GradScaler, OptState

from ..._wire import training as wire
from .context import SESSION, Context
from .objects import amend, overrides, state_of
from .transients import without_marked


def reduce_scaler(scaler: GradScaler, context: Context) -> Any:
    attributes = dict(vars(scaler))
    pending = attributes.get("_per_optimizer_states", {})
    if any(s["stage"] is not OptState.READY or s["found_inf_per_device"] for s in pending.values()):
        raise pickle.PicklingError(
            "a GradScaler cannot be saved between unscale_() or step() and update(). "
            "Call update() first"
        )
    as_torch = context.for_torch and attributes.get("_device") == "cpu"  # it loses nothing there
    if as_torch or overrides(type(scaler), GradScaler, "__getstate__", "__reduce__"):
        reduced = context.stock_reduce(scaler)
    else:
        # Unlike torch's, this state keeps the scale as a tensor: reading it would stall the host.
        if pending:
            attributes["_per_optimizer_states"] = type(pending)(pending.default_factory)
        reduced = copyreg.__newobj__, (type(scaler),), attributes  # type: ignore[attr-defined]
    if isinstance(reduced, str):
        return reduced
    state = without_marked(scaler, state_of(reduced), context, reduced[1])
    follows = scaler._enabled and not as_torch
    return amend(reduced, state, [(wire.settle_scaler, SESSION)] if follows else [])
