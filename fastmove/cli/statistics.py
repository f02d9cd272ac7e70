"""`fastmove inspect --stats`."""

from __future__ import annotations

import math
from collections.abc import Sequence

import torch

from ..files.names import shown
from ..tensors.compact import box_of
from ..tensors.views import View
from .conversion.tree import obstacle
from .elements import (
    WIDENED_ELEMENTS,
    ElementReader,
    in_stored_order,
    is_integer,
    is_numeric,
    progress,
)
from .listing.lister import Storage, Tensor
from .text import Report

KEYS = ("min", "max", "mean", "non_finite")
_SIGN_BIT = -(1 << 63)


def of_tensors(tensors: Sequence[Tensor], path: str) -> list[Report]:
    """The `KEYS` of each tensor, or None for each if it cannot be read. Ties are read once."""
    places = {t: (t.storage, t.view()) for t in tensors if not obstacle(t)}
    wanted = dict.fromkeys(place for place in places.values() if is_numeric(place[1].dtype))
    total = sum(box_of(0, *in_stored_order([view])).size for _, view in wanted)
    with progress(total, "inspect") as advance:
        reader = ElementReader(shown(path), advance)
        found = {place: _of_view(reader, *place) for place in wanted}
    known = {tensor: found[place] for tensor, place in places.items() if place in found}
    return [known.get(tensor) or dict.fromkeys(KEYS) for tensor in tensors]


def _of_view(reader: ElementReader, storage: Storage, view: View) -> Report:
    """The min, max and mean are of the finite values, and for complex ones of their magnitudes."""
    (stored,) = in_stored_order([view])
    count, finite = math.prod(stored.size), 0
    least, most, partial_mean = math.inf, -math.inf, 0.0
    for data in reader.elements(storage, stored):
        for values in torch.frombuffer(data, dtype=view.dtype).split(WIDENED_ELEMENTS):
            wide = values.to(torch.complex128).abs() if values.is_complex() else values.double()
            low, high = _extremes(values if is_integer(view.dtype) else wide)
            if not (math.isfinite(low) and math.isfinite(high)):
                if not len(wide := wide[wide.isfinite()]):
                    continue
                low, high = _extremes(wide)
            least, most, finite = min(least, low), max(most, high), finite + len(wide)
            total = wide.sum().item()
            partial_mean += total / count if math.isfinite(total) else (wide / count).sum().item()
    non_finite = (count - finite) * math.prod(view.size) // max(count, 1)
    if not finite:
        return dict(zip(KEYS, (None, None, None, non_finite)))
    mean = float(min(max(partial_mean * (count / finite), least), most))  # rounding may overflow
    return dict(zip(KEYS, (least, most, mean, non_finite)))


def _extremes(values: torch.Tensor) -> tuple[float, float]:
    """Exact for integers. torch cannot order unsigned ones, so those are shifted to signed."""
    if values.dtype is torch.uint64:
        low, high = _extremes(values.view(torch.int64) ^ _SIGN_BIT)
        return low - _SIGN_BIT, high - _SIGN_BIT
    found = (values if values.is_floating_point() else values.long()).aminmax()
    return found.min.item(), found.max.item()
