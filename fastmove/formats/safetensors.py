"""safetensors: a JSON header, and then each tensor's bytes with nothing between them."""

from __future__ import annotations

import json
import math
from typing import Any, NamedTuple

import torch

from ..errors import CorruptDataError, cut_short, damaged
from ..tensors.table import Allocation, Table
from ..tensors.views import View, checked_shape
from ..transfer.media import Source
from ..transfer.spans import Spans
from ..unpickling.contents import Contents, LoadOptions
from ..unpickling.optimizer_state import optimizer_keys
from ..unpickling.selection import no_key
from .reader import Reader

MAX_HEADER_BYTES = 100_000_000
DTYPES: dict[str, torch.dtype] = {
    "BOOL": torch.bool,
    "BF16": torch.bfloat16,
    "C64": torch.complex64,
    "F4": torch.float4_e2m1fn_x2,  # the file counts its halves, and torch their pairs
    "F8_E4M3": torch.float8_e4m3fn,
    "F8_E4M3FNUZ": torch.float8_e4m3fnuz,
    "F8_E5M2": torch.float8_e5m2,
    "F8_E5M2FNUZ": torch.float8_e5m2fnuz,
    "F8_E8M0": torch.float8_e8m0fnu,
    **{f"F{bits}": getattr(torch, f"float{bits}") for bits in (16, 32, 64)},
    **{f"I{bits}": getattr(torch, f"int{bits}") for bits in (8, 16, 32, 64)},
    **{f"U{bits}": getattr(torch, f"uint{bits}") for bits in (8, 16, 32, 64)},
}


class HeaderEntry(NamedTuple):
    start: int
    end: int
    name: str
    dtype: str
    shape: tuple[int, ...]

    @staticmethod
    def parse(name: str, fields: Any) -> HeaderEntry:
        (start, end), dtype = fields["data_offsets"], fields["dtype"]
        shape = checked_shape(fields["shape"])
        if [*map(type, (start, end, dtype))] != [int, int, str] or end < start:
            raise TypeError
        if dtype in DTYPES and math.prod(shape) * DTYPES[dtype].itemsize != (end - start) * (
            2 if dtype == "F4" else 1
        ):
            raise ValueError(f"the shape of {name} does not fit its {end - start:,} bytes")
        return HeaderEntry(start, end, name, dtype, shape)

    def torch_shape(self) -> tuple[int, ...] | None:
        """The shape in torch's elements, or None if torch cannot hold the tensor."""
        shape, is_paired = self.shape, self.dtype == "F4"
        is_odd = is_paired and (not shape or shape[-1] % 2)
        if self.dtype not in DTYPES or is_odd or math.prod(filter(None, shape)) >= 1 << 63:
            return None
        return (*shape[:-1], shape[-1] // 2) if is_paired else shape

    def view(self, file: str) -> View:
        if (shape := self.torch_shape()) is None:
            raise CorruptDataError(
                f"{self.name} in {file} is {self.dtype} of shape {list(self.shape)}, which torch "
                "cannot hold. Pass select to load the other tensors."
            )
        return View.contiguous(DTYPES[self.dtype], shape)


class SafetensorsReader(Reader):
    format = "safetensors"
    can_map = True

    def __init__(self, source: Source) -> None:
        """Checks that the tensors fill the file exactly."""
        super().__init__(source)
        length = int.from_bytes(source.read(8), "little")
        if length > (remaining := source.measure() - 8):
            raise cut_short(self.name, "its header", length, remaining)
        try:
            header = json.loads(bytes(source.read(length)))
            notes = header.pop("__metadata__", None) or {}
            self.metadata = {key: text for key, text in notes.items() if type(text) is str}
            self.entries = entries = sorted(HeaderEntry.parse(*pair) for pair in header.items())
        except (LookupError, TypeError, AttributeError, RecursionError, json.JSONDecodeError):
            raise damaged(self.name, "its header is malformed") from None
        except ValueError as error:
            raise damaged(self.name, str(error)) from None
        position, remaining = 0, remaining - length
        for start, end, name, *_ in entries:
            if start != position:
                raise damaged(self.name, f"{name} does not start where the tensor before it ends")
            if end > remaining:
                raise cut_short(self.name, name, end - start, remaining - start)
            position = end
        if position != remaining:
            raise damaged(self.name, "its last tensor does not end the file")
        offsets, sizes = [8 + length + e.start for e in entries], [e.end - e.start for e in entries]
        self.spans = Spans(source, offsets, sizes, lambda n: entries[n].name)
        self.spans.alignment = lambda n: DTYPES[entries[n].dtype].itemsize

    def contents(self, options: LoadOptions) -> Contents:
        names = [entry.name for entry in self.entries]
        if options.select and options.select[0] not in names:
            raise no_key(self.name, options.select, 0, names)
        if options.select:
            options.follow(options.select[0], names)
        numbers = [names.index(options.select[0])] if options.select else range(len(names))
        entries = [self.entries[number] for number in numbers]
        kinds = {(entry.dtype, entry.shape): entry for entry in entries}
        views = {kind: number for number, kind in enumerate(kinds)}
        table = Table(
            [entry.end - entry.start for entry in entries],
            ["cpu"] * len(entries),
            [entry.view(self.name) for entry in kinds.values()],
            list(range(len(entries))),
            [views[entry.dtype, entry.shape] for entry in entries],
        )

        def build(allocation: Allocation, _: object) -> Any:
            tensors = allocation.tensors()
            return tensors[0] if options.select else dict(zip(names, tensors))

        rows = None if options.select else dict(zip(names, numbers))
        fixed = {rows[name] for name in optimizer_keys(names)} if rows and options.dtype else ()
        where = table, self.spans, numbers
        return Contents(build, options.select[1:], *where, fixed=fixed, rows=rows)

    def finish(self) -> None:
        self.source.seek(self.source.measure())
