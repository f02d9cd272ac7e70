"""Values that are tied to a device without being tensors."""

from __future__ import annotations

import torch

from ..._wire import session, tensors
from .context import SESSION, Call, Context, Reduced


def reduce_device(device: torch.device, context: Context) -> Reduced:
    # A checkpoint of dicts, lists and tuples has to open where fastmove is not installed.
    if device.type in ("cpu", "meta") or (context.for_torch and not context.inside_root):
        return context.stock_reduce(device)
    return session.device, (SESSION, str(device), context.inside_root)


def reduce_generator(generator: torch.Generator, context: Context) -> Reduced:
    if context.for_torch and generator.device.type == "cpu":
        function, arguments, (seed, offset, values) = context.stock_reduce(generator)
        # Not as a storage, which map_location would move.
        return function, arguments, (seed, offset, Call(torch.ByteTensor, values.tolist()))
    # As bytes, because the state belongs on the CPU wherever the tensors go.
    state = bytes(generator.get_state().tolist())
    return tensors.generator, (SESSION, str(generator.device), generator.initial_seed(), state)
