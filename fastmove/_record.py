"""The functions that a record names. Like those in `_wire`, they never change.

They live apart because they call the formats, which sit above the rest.
"""

from __future__ import annotations

from typing import Any

from .formats.record import reader
from .reading.contents import LoadOptions
from .tensors.placement import placement_for


def unpack(header: bytes, body: bytes, *buffers: Any) -> Any:
    """Opens a record for an unpickler that is not fastmove's."""
    return reader.unpack(header, body, buffers, LoadOptions(placement_for()))


def unwrap(label: str, *parts: Any) -> Any:
    """The same for the envelope in which protocols 0 to 3 have a record."""
    return reader.unwrap(label, parts, LoadOptions(placement_for()))


def loads(data: bytes) -> Any:
    """Opens a record that is stored whole inside another pickle."""
    return reader.loads(data, LoadOptions(placement_for()))
