"""Gradient scalers."""

from __future__ import annotations

import copyreg
import pickle
from typing import Any

from torch.amp.grad_scaler import GradScaler, OptState

from ..._wire import marks
from ..._wire import training as wire
from ..context import SESSION, Context
from .objects import amend, overrides, state_of


def reduce_scaler(scaler: GradScaler, context: Context) -> Any:
    attributes = dict(vars(scaler))
    pending = attributes.get("_per_optimizer_states", {})
    if any(s["stage"] is not OptState.READY or s["found_inf_per_device"] for s in pending.values()):
        raise pickle.PicklingError(
            "a GradScaler cannot be saved between unscale_() or step() and update(). "
            "Call update() first"
        )
    if overrides(type(scaler), GradScaler, "__getstate__", "__reduce__"):
        reduced = context.usual(scaler)
    else:
        # Unlike torch's, this state keeps the scale as a tensor: reading it would stall the host.
        if pending:
            attributes["_per_optimizer_states"] = type(pending)(pending.default_factory)
        reduced = copyreg.__newobj__, (type(scaler),), attributes  # type: ignore[attr-defined]
    if isinstance(reduced, str):
        return reduced
    state = marks.blank_out(state_of(reduced), marks.marked(scaler))
    return amend(reduced, state, [(wire.settle_scaler, SESSION)] if scaler._enabled else [])
