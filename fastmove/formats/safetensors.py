"""The header of a safetensors file, which is read without that package."""

from __future__ import annotations

import json
import math

from ..errors import cut_short
from ..transfer.media import Source
from .listing.symbolic import Node
from .listing.tensors import Storage, Tensor, checked_shape

# torch's name and the bits in an element.
_DTYPES = {
    "BOOL": ("bool", 8),
    "BF16": ("bfloat16", 16),
    "C64": ("complex64", 64),
    "F8_E4M3": ("float8_e4m3fn", 8),
    "F8_E5M2": ("float8_e5m2", 8),
    "F8_E8M0": ("float8_e8m0fnu", 8),
    **{f"F{bits}": (f"float{bits}", bits) for bits in (16, 32, 64)},
    **{f"I{bits}": (f"int{bits}", bits) for bits in (8, 16, 32, 64)},
    **{f"U{bits}": (f"uint{bits}", bits) for bits in (8, 16, 32, 64)},
}


def listing(source: Source) -> Node:
    """Checks that the tensors fill the file exactly. Other dtypes keep the file's own names."""
    length = int.from_bytes(source.read(8), "little")
    if length > (remaining := source.measure() - 8):
        raise cut_short(source.name, "its header", length, remaining)
    root, spans = Node(), []
    try:
        header = json.loads(bytes(source.read(length)))
        header.pop("__metadata__", None)
        for name, entry in header.items():
            start, end = entry["data_offsets"]
            shape, storage = checked_shape(entry["shape"]), Storage(end - start, "cpu")
            dtype, bits = _DTYPES.get(entry["dtype"], (entry["dtype"].lower(), 0))
            if bits and math.prod(shape) * bits != 8 * storage.size:
                raise ValueError(f"the shape of {name} does not fit its {storage.size:,} bytes")
            root.pairs += name, Tensor(dtype, shape, storage.size, storage)
            spans.append((start, end, name))
    except (LookupError, TypeError, AttributeError, RecursionError, json.JSONDecodeError):
        raise ValueError("its header is malformed") from None
    position, remaining = 0, remaining - length
    for start, end, name in sorted(spans):
        if start != position:
            raise ValueError(f"{name} does not start where the tensor before it ends")
        if end > remaining:
            raise cut_short(source.name, name, end - start, remaining - start)
        position = end
    if position != remaining:
        raise ValueError(f"{remaining - position:,} bytes follow its last tensor")
    return root
