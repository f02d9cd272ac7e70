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

from ..reading.contents import Contents, LoadOptions
from ..tensors.views import CONJUGATE, NEGATIVE, View, signs_of
from ..transfer import engine
from ..transfer.engine import Pieces
from ..transfer.spans import Tally, counting_from
from .modules import plain_tensors_of
from .ties import STOCK_TYPES
from .writes import halved, overwriting


def fill_straight(target: Any, contents: Contents, options: LoadOptions, atomic: bool) -> bool:
    """Fills the target in the usual case. In any other it reads nothing, and returns False."""
    rows, spans = contents.rows, contents.spans
    if not (rows and spans) or contents.unfollowed or "meta" in contents.table.locations:
        return False
    tensors: Any = plain_tensors_of(target) if isinstance(target, torch.nn.Module) else target
    if not (type(tensors) in (dict, collections.OrderedDict) and tensors.keys() == rows.keys()):
        return False
    own = list(map(tensors.__getitem__, rows))
    if not (found := _places(own, list(rows.values()), contents)):
        return False
    numbers, pieces = found
    progress = options.progress
    if atomic and options.checksum:  # a first pass finds any damage while the target is untouched
        checked = spans.verify(sorted(numbers), Tally(), halved(progress))
        progress = counting_from(halved(progress), checked) if checked else progress
    overwriting(own, lambda: spans.read(numbers, pieces, options.checksum, progress))
    return True


def _places(
    tensors: list[Any], rows: list[int], contents: Contents
) -> tuple[list[int], Pieces] | None:
    """The span and the memory of each distinct tensor, if each is one whole span and overlaps no
    other. A tied pair counts once, if the file has it tied too."""
    table = contents.table
    if not STOCK_TYPES.issuperset(map(type, tensors)):
        return None
    kinds = [_whole_layout(view) for view in table.views]
    ordinals: dict[torch.device, Any] = {}
    places: dict[int, tuple[int, int]] = {}  # by storage, its address and device
    for tensor, row in zip(tensors, rows):
        storage, kind = table.tensor_storages[row], kinds[table.tensor_views[row]]
        if tensor.layout is not torch.strided or tensor.is_nested or not tensor.is_contiguous():
            return None
        if kind != (tensor.dtype, tensor.shape, table.sizes[storage]):
            return None
        if (device := tensor.device) not in ordinals:
            ordinals[device] = engine.ordinal(device)
        if ordinals[device] is None or tensor.is_inference() or signs_of(tensor):
            return None
        place = tensor.data_ptr(), ordinals[device]
        if places.setdefault(storage, place) != place:
            return None
    addresses, devices = (list(map(operator.itemgetter(i), places.values())) for i in (0, 1))
    sizes = [table.sizes[storage] for storage in places]
    starts, ends = sorted(addresses), sorted(map(operator.add, addresses, sizes))
    if not all(map(operator.le, ends, starts[1:])):
        return None
    return [contents.numbers[storage] for storage in places], Pieces(addresses, sizes, devices)


def _whole_layout(view: View) -> tuple[Any, ...]:
    """The dtype, shape and bytes of a view whose elements lie in order from its storage's start."""
    is_whole = view[:4] == View.contiguous(view.dtype, view.size)[:4] and view.reach()
    return (
        (view.dtype, view.size, view.reach())
        if is_whole and not view.flags & (CONJUGATE | NEGATIVE)
        else ()
    )
