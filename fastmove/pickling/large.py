"""Keeping large arrays and bytes away from a pickler, which would copy them up to five times.

The pickler gets a stand-in for each: a `bytes` just long enough to end the frame and be passed to
`write` alone. Afterwards the real data takes that part's place in the graph.
"""

from __future__ import annotations

import functools
import os
import pickle
import re
import sys
from typing import Any

from .graph import FRAME_BYTES, LARGE_BYTES, Graph, Stepped, opening
from .rules.context import Call

_OPENING_BYTES = 5
# Another pickler might buffer its output, or have its own way with arrays.
_KNOWN_MODULES = ("pickle", "cloudpickle", "dill")


class LargeValues:
    """The large arrays and bytes of one dump, and their stand-ins."""

    def __init__(self, protocol: int, pickle_module: Any) -> None:
        self._protocol, self._module = protocol, pickle_module
        self._applies = protocol >= 2 and getattr(pickle_module, "__name__", "") in _KNOWN_MODULES
        self._data: dict[bytes, Any] = {}  # by the start of its stand-in
        self._met: dict[int, tuple[object, object]] = {}  # by id: the value, and what stands for it

    @functools.cached_property
    def _token(self) -> bytes:
        """No data has it, and it never reaches the output."""
        return os.urandom(16).hex().encode()

    def _stand_in(self, data: Any, size: int) -> bytes:
        opening(size, self._protocol)  # raises now, if the protocol has no room for it
        name = self._token + b"%016d" % len(self._data)
        self._data[name] = data
        return name.ljust(FRAME_BYTES)

    def takes(self, cls: type) -> bool:
        """Whether NumPy's own code would reduce its instances."""
        array: Any = getattr(sys.modules.get("numpy"), "ndarray", None)
        if not (self._applies and array and issubclass(cls, array)):
            return False
        inherits = cls.__reduce__ is array.__reduce__ and cls.__reduce_ex__ is array.__reduce_ex__
        return cls is array or (inherits and self._module is pickle)

    def reduce_array(self, value: Any, context: object) -> Any:
        """NumPy's reduce value, with a stand-in for the bytes."""
        numpy = sys.modules["numpy"]
        is_exact = type(value) is numpy.ndarray
        array = value if is_exact else numpy.ndarray.view(value, numpy.ndarray)
        dtype = array.dtype
        if array.nbytes < LARGE_BYTES or dtype.hasobject or dtype.kind not in "biufcmMSUV":
            return NotImplemented
        if self._protocol >= 5 and is_exact and dtype.kind not in "mM":
            by_stride = array.transpose(numpy.argsort(array.strides)[::-1])
            if by_stride.flags.c_contiguous:  # NumPy gives the pickler a buffer
                return NotImplemented
        function, (_, *arguments), (version, *_) = numpy.empty(0).__reduce__()
        data = (array.T if array.flags.fnc else array).view(f"V{dtype.itemsize}")
        flat = memoryview(data.reshape(-1).view("u1")) if data.flags.c_contiguous else data
        state = version, array.shape, dtype, array.flags.fnc, self._stand_in(flat, array.nbytes)
        return function, (type(value), *arguments), state

    def persistent_id(self, value: bytes | bytearray) -> tuple[object, int] | None:
        """Swaps a `bytes` or bytearray for its stand-in, since no other hook sees these types.

        The id is a pair: the stand-in, which keeps its identity through the memo, and a number by
        which `splice` finds and removes the rest of the id. Later protocols need none: they pass
        these types to `write` uncopied, but for a bytearray in protocol 4.
        """
        is_bytes = type(value) is bytes
        if not self._applies or self._protocol > (2 if is_bytes else 3):
            return None
        if id(value) not in self._met:
            stand_in = self._stand_in(value if is_bytes else memoryview(value), len(value))
            self._met[id(value)] = value, stand_in if is_bytes else Call(bytearray, stand_in)
        return self._met[id(value)][1], int(self._token, 16)

    def splice(self, graph: Graph) -> Graph:
        """The graph with the real data, and an opcode with its length, in each stand-in's place."""
        if not self._data:
            return graph
        spliced = Graph()
        for part in self._without_ids(graph) if self._met else graph:
            may_stand_in = type(part) is bytes and len(part) == FRAME_BYTES
            data = self._data.pop(part[:48], None) if may_stand_in else None
            if data is None:
                spliced.append(part)
                continue
            spliced[-1] = spliced[-1][:-_OPENING_BYTES]
            if self._protocol == 2:
                spliced.append(Stepped(data, is_text=True))
            else:
                is_flat = type(data) is memoryview
                spliced += opening(data.nbytes, self._protocol), data if is_flat else Stepped(data)
        if self._data:
            raise AssertionError("the pickler has not written a stand-in by itself")
        return spliced

    def _without_ids(self, graph: Graph) -> list[bytes]:
        number = pickle.dumps(int(self._token, 16), 2)[2:-1]
        # Then come TUPLE2, a PUT that may as well stay, and BINPERSID.
        ending = re.compile(re.escape(number) + rb"\x86(q.|r....)Q", re.DOTALL)
        return [ending.sub(rb"\1", part) for part in graph]
