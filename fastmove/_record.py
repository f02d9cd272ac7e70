"""The functions that a record names. Like those in `_wire`, they never change.

They live apart because they call the formats, which sit above the rest.
"""

from __future__ import annotations

from typing import Any

from .formats import record
from .transfer.media import MemorySource


def unpack(header: bytes, body: bytes, *buffers: Any) -> Any:
    """Opens a record for an unpickler that is not fastmove's."""
    return record.unpack(header, body, buffers, record.ReadOptions())


def loads(data: bytes) -> Any:
    """Opens a record that is stored whole inside another pickle."""
    return record.read(MemorySource(data, "the pickle"), record.ReadOptions())
