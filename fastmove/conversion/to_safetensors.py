"""Writing a tree as safetensors: each tensor by itself, under its dotted path."""

from __future__ import annotations

import json
from typing import IO, Any

import torch

from ..formats.listing.names import label
from ..formats.safetensors import DTYPES, MAX_HEADER_BYTES
from .blocks import Block, converted
from .ledger import MAX_DEPTH, ConversionError, Ledger
from .storages import Storages
from .tree import GONE, Leaf

_CODES = {dtype: code for code, dtype in DTYPES.items()}
_NUMBERS = {int, float, bool}


class SafetensorsPlan:
    def __init__(
        self, tree: Any, dtype: torch.dtype | None, metadata: dict[str, str], ledger: Ledger
    ) -> None:
        self._dtype, self._ledger = dtype, ledger
        self._names: dict[str, Block] = {}
        self._collect(tree, "tensor" if isinstance(tree, Leaf) else "", 0)
        # The widest first, which aligns them all. Those of one storage are read in a row.
        storages = dict.fromkeys(block.storage for block in self._names.values())
        order = {storage: number for number, storage in enumerate(storages)}
        rows = sorted(
            self._names.items(), key=lambda r: (-r[1].dtype.itemsize, order[r[1].storage])
        )
        self.blocks = [block for _, block in rows]
        self.tensors = [(block.dtype, tuple(block.view.size)) for block in self.blocks]
        self.is_empty = not rows
        self._header = _header(rows, metadata)

    def _collect(self, value: Any, name: str, depth: int) -> bool:
        """Returns whether it met a tensor. What has none is named as a whole."""
        ledger = self._ledger
        ledger.spend(name)
        if isinstance(value, Leaf):
            self._add(value, name)
            return True
        if depth > MAX_DEPTH:
            raise ConversionError(f"it is nested over {MAX_DEPTH} deep. Pick a part with --select.")
        before, met = len(ledger.left_out), False
        if isinstance(value, (list, tuple)) and value and _NUMBERS.issuperset(map(type, value)):
            ledger.spend(entries=len(value) // 16)
        elif isinstance(value, (dict, list, tuple)):
            pairs = value.items() if isinstance(value, dict) else enumerate(value)
            for position, (key, child) in enumerate(pairs):
                step = label(key, position)
                met |= self._collect(child, f"{name}.{step}" if depth else step, depth + 1)
            if met or not (value and depth):
                return met
        del ledger.left_out[before:]
        if value is not GONE:
            ledger.leave(name, "not a tensor")
        return False

    def _add(self, leaf: Leaf, name: str) -> None:
        dtype = converted(leaf.view.dtype, self._dtype)
        if dtype not in _CODES or (_CODES[dtype] == "F4" and not leaf.view.size):
            self._ledger.leave(name, f"a tensor of {dtype}, which safetensors lacks")
        elif name in self._names or name == "__metadata__":
            raise ConversionError(
                f"two entries would both be named {name!r}. Pick one with --select, or write a .pt."
            )
        else:
            self._names[name] = Block(leaf.storage, leaf.view, dtype)

    def write(self, file: IO[bytes]) -> None:
        file.write(len(self._header).to_bytes(8, "little") + self._header)
        storages = Storages()
        for block in self.blocks:
            file.writelines(block.chunks(storages))


def _header(rows: list[tuple[str, Block]], metadata: dict[str, str]) -> bytes:
    header: dict[str, Any] = {"__metadata__": {**metadata, "format": "pt"}}
    at = 0
    for name, block in rows:
        code, shape = _CODES[block.dtype], list(block.view.size)
        if code == "F4":
            shape[-1] *= 2
        header[name] = {"dtype": code, "shape": shape, "data_offsets": [at, at + block.size]}
        at += block.size
    try:
        text = json.dumps(header, ensure_ascii=False, separators=(",", ":")).encode()
    except UnicodeEncodeError:
        raise ConversionError("one of its names is not valid Unicode. Write a .pt.") from None
    if len(text) > MAX_HEADER_BYTES - 8:
        raise ConversionError("its names do not fit in a safetensors header. Write a .pt.")
    return text + b" " * (-len(text) % 8)
