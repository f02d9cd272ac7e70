"""The usual case of `load_into`, which needs no plan.

The file is a flat dict of tensors, and the target has the same keys, dtypes and shapes, and no code
that would see the load. A plan would come to the same writes, but for a small tensor it takes far
longer than the read. Whatever is not plainly this case is left to the plan, with all errors.
"""

from __future__ import annotations

import collections
import operator
from typing import Any

import torch

from ..tensors.views import CONJUGATE, NEGATIVE, View
from ..transfer import engine
from ..transfer.engine import Pieces
from ..transfer.spans import Tally, counting_from
from ..unpickling.contents import Contents, LoadOptions
from .modules import plain_tensors_of
from .writes import halved, overwriting

_PLAIN = {torch.Tensor, torch.nn.Parameter}


def fill_straight(target: Any, contents: Contents, options: LoadOptions, atomic: bool) -> bool:
    """Fills the target in the usual case. In any other it reads nothing, and returns False."""
    rows, spans = contents.rows, contents.spans
    if not (rows and spans) or contents.unfollowed or "meta" in contents.table.locations:
        return False
    tensors: Any = plain_tensors_of(target) if isinstance(target, torch.nn.Module) else target
    if not (type(tensors) in (dict, collections.OrderedDict) and tensors.keys() == rows.keys()):
        return False
    own = list(map(tensors.__getitem__, rows))
    if not (places := _places(own, list(rows.values()), contents)):
        return False
    addresses, sizes, devices, numbers = map(list, zip(*places))
    progress = options.progress
    if atomic and options.checksum:  # a first pass finds any damage while the target is untouched
        checked = spans.verify(sorted(numbers), Tally(), halved(progress))
        progress = counting_from(halved(progress), checked) if checked else progress
    pieces = Pieces(addresses, sizes, devices)
    overwriting(own, lambda: spans.read(numbers, pieces, options.checksum, progress))
    return True


def _places(
    tensors: list[Any], rows: list[int], contents: Contents
) -> list[tuple[int, ...]] | None:
    """The address, size, device and span of each distinct tensor, if each is one whole span and
    overlaps no other. A tied pair counts once, if the file has it tied too."""
    table = contents.table
    if not _PLAIN.issuperset(map(type, tensors)):
        return None
    kinds = [_kind_of(view) for view in table.views]
    devices: dict[torch.device, int | None] = {}
    places = set()
    for tensor, row in zip(tensors, rows):
        storage, kind = table.tensor_storages[row], kinds[table.tensor_views[row]]
        if tensor.layout is not torch.strided or tensor.is_nested or not tensor.is_contiguous():
            return None
        if kind != (tensor.dtype, tensor.shape, table.sizes[storage]):
            return None
        if (device := tensor.device) not in devices:
            devices[device] = engine.ordinal(device)
        if devices[device] is None or tensor.is_inference() or tensor.is_conj() or tensor.is_neg():
            return None
        places.add((tensor.data_ptr(), kind[2], devices[device], contents.numbers[storage]))
    ordered: list[Any] = sorted(places)
    starts, ends = [place[0] for place in ordered], [place[0] + place[1] for place in ordered]
    is_apart = all(map(operator.le, ends, starts[1:]))
    return ordered if is_apart and len({place[3] for place in ordered}) == len(ordered) else None


def _kind_of(view: View) -> tuple[Any, ...]:
    """The dtype, shape and bytes of a view whose elements lie in order from its storage's start."""
    is_whole = view[:4] == View.contiguous(view.dtype, view.size)[:4] and view.reach()
    return (
        (view.dtype, view.size, view.reach())
        if is_whole and not view.flags & (CONJUGATE | NEGATIVE)
        else ()
    )
