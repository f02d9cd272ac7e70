"""Values in a pickle that are known only once all of it has been written."""

from __future__ import annotations

import functools
import os
import pickle
import re
import struct
from collections.abc import Callable
from typing import Any

from .graph import Graph

_FRAME = re.compile(rb"\A(\x80.)?\x95.{8}", re.DOTALL)  # PROTO may come first


class Blanks:
    """Placeholders in a pickle. The pickler saves a unique string for each, and `fill` then
    replaces that string's opcode with the opcodes of the real value."""

    def __init__(self) -> None:
        self._token = os.urandom(16).hex()
        self._fillings: list[Callable[[], bytes]] = []

    def new(self, filling: Callable[[], bytes]) -> str:
        """`filling` gives the opcodes. Fillings are called in the order of the pickle."""
        self._fillings.append(filling)
        return f"{self._token}{len(self._fillings) - 1:016}"

    def fill(self, graph: Graph, protocol: int) -> None:
        blank = re.compile(rb"(?:X0\0\0\0|\x8c0)%s(\d{16})" % self._token.encode())
        for i, part in enumerate(graph):
            # A pickler in Python writes a frame's header by itself, and then a view of the frame.
            is_framed = type(graph[i - 1]) is bytes and bool(_FRAME.fullmatch(graph[i - 1]))
            part = bytes(part) if is_framed else part
            if type(part) is not bytes or self._token.encode() not in part:
                continue
            graph[i] = blank.sub(lambda match: self._fillings[int(match[1])](), part)
            if protocol >= 4:  # the frame's length is now wrong, and opcodes need no frame
                at = i - is_framed
                graph[at] = _FRAME.sub(rb"\1", graph[at])


@functools.lru_cache(maxsize=256)
def encoded(value: int | str | type | tuple[Any, ...]) -> bytes:
    """Opcodes that leave the memo alone, and that torch's restricted unpickler knows."""
    if isinstance(value, tuple):
        return pickle.MARK + b"".join(map(encoded, value)) + pickle.TUPLE
    if isinstance(value, type):
        return pickle.GLOBAL + f"{value.__module__}\n{value.__name__}\n".encode()
    if isinstance(value, str):
        return pickle.BINUNICODE + struct.pack("<I", len(value.encode())) + value.encode()
    return pickle.dumps(value, 2)[2:-1]
