"""safetensors: a JSON header, and then each tensor's bytes with nothing between them."""

from __future__ import annotations

import json
import math
from typing import Any, NamedTuple

import torch

from ..errors import CorruptDataError, cut_short, damaged
from ..reading.contents import Contents, LoadOptions
from ..reading.optimizer_state import optimizer_keys
from ..reading.selection import follow_prefixes
from ..tensors.table import Allocation, Table
from ..tensors.views import View, checked_shape
from ..transfer.media import Source
from ..transfer.spans import Spans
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


class TensorKind(NamedTuple):
    """What the header says of a tensor, but for its name and place."""

    dtype: str
    shape: tuple[int, ...]

    def fits(self, size: int) -> bool:
        """Whether the tensor has this many bytes. Any size will do for an unknown dtype."""
        if self.dtype not in DTYPES:
            return True
        whole = math.prod(self.shape) * DTYPES[self.dtype].itemsize
        return whole == size * (2 if self.dtype == "F4" else 1)

    def torch_shape(self) -> tuple[int, ...] | None:
        """The shape in torch's elements, or None if torch cannot hold the tensor."""
        shape, is_paired = self.shape, self.dtype == "F4"
        is_odd = is_paired and (not shape or shape[-1] % 2)
        if self.dtype not in DTYPES or is_odd or math.prod(filter(None, shape)) >= 1 << 63:
            return None
        return (*shape[:-1], shape[-1] // 2) if is_paired else shape

    def view(self, name: str, file: str) -> View:
        if (shape := self.torch_shape()) is None:
            raise CorruptDataError(
                f"{name} in {file} is {self.dtype} of shape {list(self.shape)}, which torch "
                "cannot hold. Pass select to load the other tensors."
            )
        return View.contiguous(DTYPES[self.dtype], shape)


def _parse(text: bytes) -> tuple[dict[str, Any], list[TensorKind]]:
    """The header, with each tensor as its start, its end and the number of its kind.

    Entries shrink to that during the parse. Three containers for each would set off the garbage
    collector, whose full pass takes longer than the load.
    """
    kinds: list[TensorKind] = []
    numbers: dict[tuple[str, str, int], int] = {}

    def shrink(fields: dict[str, Any]) -> Any:
        if type(offsets := fields.get("data_offsets")) is not list:
            return fields
        (start, end), dtype, shape = offsets, fields["dtype"], fields["shape"]
        if not (type(start) is type(end) is int and type(dtype) is str and start <= end):
            raise TypeError
        key = dtype, repr(shape), end - start  # as text, so that 1.0 does not pass for 1
        if (number := numbers.setdefault(key, len(kinds))) == len(kinds):
            kinds.append(TensorKind(dtype, checked_shape(shape)))
        return start, end, number

    return json.loads(text, object_hook=shrink), kinds


class SafetensorsReader(Reader):
    """Each span is one tensor, with its name in `names` and its kind's number in `kind_numbers`."""

    format = "safetensors"
    can_map = True

    def __init__(self, source: Source) -> None:
        """Checks that the tensors fill the file exactly."""
        super().__init__(source)
        length = int.from_bytes(source.read(8), "little")
        if length > (remaining := source.measure() - 8):
            raise cut_short(self.name, "its header", length, remaining)
        try:
            header, self.kinds = _parse(bytes(source.read(length)))
            notes = header.pop("__metadata__", None) or {}
            self.metadata = {key: text for key, text in notes.items() if type(text) is str}
            if not {tuple}.issuperset(map(type, header.values())):
                raise TypeError
        except (LookupError, TypeError, AttributeError, RecursionError, json.JSONDecodeError):
            raise damaged(self.name, "its header is malformed") from None
        except ValueError as error:
            raise damaged(self.name, str(error)) from None
        names = sorted(header, key=header.__getitem__)
        offsets, sizes, numbers = list[int](), list[int](), list[int]()
        position, remaining, checked = 0, remaining - length, set()
        for name in names:
            start, end, number = header[name]
            if number not in checked and not self.kinds[number].fits(end - start):
                misfit = f"the shape of {name} does not fit its {end - start:,} bytes"
                raise damaged(self.name, misfit)
            if start != position:
                raise damaged(self.name, f"{name} does not start where the tensor before it ends")
            if end > remaining:
                raise cut_short(self.name, name, end - start, remaining - start)
            checked.add(number)
            offsets.append(8 + length + start)
            sizes.append(end - start)
            numbers.append(number)
            position = end
        if position != remaining:
            raise damaged(self.name, "its last tensor does not end the file")
        self.names, self.kind_numbers, kinds = names, numbers, self.kinds
        self.spans = Spans(source, offsets, sizes, names.__getitem__)
        self.spans.alignment = lambda n: DTYPES[kinds[numbers[n]].dtype].itemsize

    def contents(self, options: LoadOptions) -> Contents:
        names, numbers, depth = self.names, list(range(len(self.names))), 0
        if options.select:
            part, depth = follow_prefixes(dict(zip(names, numbers)), options, self.name)
            names = [options.select[depth]] if depth < len(options.select) else list(part)
            numbers = [part[name] for name in names]
        is_one = depth < len(options.select)
        examples = {self.kind_numbers[number]: self.names[number] for number in numbers}
        views = {kind: number for number, kind in enumerate(examples)}
        table = Table(
            [self.spans.sizes[number] for number in numbers],
            ["cpu"] * len(numbers),
            [self.kinds[kind].view(name, self.name) for kind, name in examples.items()],
            list(range(len(numbers))),
            [views[self.kind_numbers[number]] for number in numbers],
        )

        def build(allocation: Allocation, _: object) -> Any:
            tensors = allocation.tensors()
            return tensors[0] if is_one else dict(zip(names, tensors))

        rows = None if is_one else dict(zip(names, range(len(names))))
        fixed = {rows[name] for name in optimizer_keys(names)} if rows and options.dtype else ()
        where = table, self.spans, numbers
        return Contents(build, options.select[depth + 1 :], *where, fixed=fixed, rows=rows)

    def finish(self) -> None:
        self.source.seek(self.source.measure())
