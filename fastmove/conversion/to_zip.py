"""Writing a tree as torch's zip, which names only what `weights_only=True` allows."""

from __future__ import annotations

import collections
import io
import pickle
import struct
import sys
import zipfile
from collections.abc import Iterable
from typing import IO, Any

import torch

from .. import _torch
from ..formats.scan import STORAGE_CLASSES
from ..formats.torchzip.layout import LOCAL
from ..rules.context import Call
from ..tensors.views import CONJUGATE, NEGATIVE, PARAMETER, REQUIRES_GRAD, View
from .blocks import Block, converted
from .layout import lay_out
from .ledger import ConversionError, Ledger
from .storages import Chunk, Storages
from .tree import GONE, Leaf

_ALIGNMENT = 64
_ZIP64_FROM_BYTES = 1 << 30
_ZIP64_FIELD_BYTES = 20


class ZipPlan:
    def __init__(
        self,
        tree: Any,
        dtype: torch.dtype | None,
        compact: bool,
        metadata: dict[str, str],
        ledger: Ledger,
    ) -> None:
        if metadata.keys() - {"format"}:
            ledger.leave("__metadata__", "the metadata of a safetensors file")
        leaves = _leaves(tree)
        self._tree, self._places = tree, lay_out(leaves, dtype, compact)
        self.blocks = list(dict.fromkeys(block for block, _ in self._places.values()))
        self.tensors = [(converted(v.view.dtype, dtype), tuple(v.view.size)) for v in leaves]
        # Plain values alone are worth writing, unless they are only what remains.
        self.is_empty = not leaves and (bool(ledger.left_out) or tree in (GONE, None, {}, [], ()))

    def write(self, file: IO[bytes]) -> None:
        graph, storages = io.BytesIO(), Storages()
        try:
            _Pickler(graph, self._places, self.blocks).dump(self._tree)
        except RecursionError:
            raise ConversionError("it is nested too deeply. Pick a part with --select.") from None
        with zipfile.ZipFile(file, "w") as archive:
            _add(archive, "data.pkl", graph.tell(), [graph.getvalue()])
            _add(archive, "byteorder", 0, [sys.byteorder.encode()])
            for key, block in enumerate(self.blocks):
                _add(archive, f"data/{key}", block.size, block.chunks(storages))
            _add(archive, "version", 0, [b"3\n"])


def _leaves(tree: Any) -> list[Leaf]:
    """One for each reference, in containers that are entered once."""
    found, pending, seen = [], [tree], set()
    while pending:
        value = pending.pop()
        if isinstance(value, Leaf):
            found.append(value)
        elif isinstance(value, (dict, list, tuple)) and id(value) not in seen:
            seen.add(id(value))
            pending.append(getattr(value, "_metadata", None))
            pending += reversed(value.values() if isinstance(value, dict) else value)
    return found


def _add(archive: zipfile.ZipFile, name: str, size: int, chunks: Iterable[Chunk]) -> None:
    """A stored member, whose data is aligned so that it can be mapped."""
    assert archive.fp
    member, is_large = zipfile.ZipInfo(f"archive/{name}"), size >= _ZIP64_FROM_BYTES
    header_bytes = LOCAL.size + len(member.filename) + 4 + is_large * _ZIP64_FIELD_BYTES
    padding = -(archive.fp.tell() + header_bytes) % _ALIGNMENT
    member.extra = struct.pack("<2sH", b"FB", padding) + bytes(padding)
    with archive.open(member, "w", force_zip64=is_large) as file:
        file.writelines(chunks)


class _Pickler(pickle.Pickler):
    def __init__(
        self, file: IO[bytes], places: dict[Leaf, tuple[Block, View]], blocks: list[Block]
    ) -> None:
        super().__init__(file, 2)
        self._places = places
        self._keys = {block: str(key) for key, block in enumerate(blocks)}

    def persistent_id(self, value: Any) -> Any:
        if type(value) is not Block:
            return None
        if value.dtype not in STORAGE_CLASSES:
            return "storage", torch.UntypedStorage, self._keys[value], "cpu", value.size
        cls, count = STORAGE_CLASSES[value.dtype], value.size // value.dtype.itemsize
        return "storage", getattr(torch, cls), self._keys[value], "cpu", count

    def reducer_override(self, value: Any) -> Any:
        if type(value) is not Leaf:
            return NotImplemented
        block, view = self._places[value]
        function, requires_grad = _torch.rebuild_tensor_v2, bool(view.flags & REQUIRES_GRAD)
        arguments = [block, view.offset, view.size, view.stride, False, collections.OrderedDict()]
        if view.dtype != block.dtype or view.dtype not in STORAGE_CLASSES:
            function = _torch.rebuild_tensor_v3
            arguments.append(view.dtype)
        if view.flags & (CONJUGATE | NEGATIVE):
            bits = ("conj", CONJUGATE), ("neg", NEGATIVE)
            arguments.append({name: True for name, bit in bits if view.flags & bit})
        if view.flags & PARAMETER:
            return _torch.rebuild_parameter, (Call(function, *arguments), requires_grad, None)
        if requires_grad:  # the newer function fails if it is told itself
            state = {"requires_grad": True}
            return _torch.rebuild_from_type_v2, (function, torch.Tensor, tuple(arguments), state)
        return function, tuple(arguments)
