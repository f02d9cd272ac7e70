"""Reading torch's zip."""

from __future__ import annotations

import sys
from typing import Any

import torch

from ...errors import CorruptDataError, damaged
from ...reading.contents import Contents, LoadOptions, OldDtypes
from ...tensors.placement import META
from ...tensors.table import Allocation
from ...transfer.media import Source
from ...transfer.spans import Tally
from ...unpickling.limits import check_opcodes
from .. import through_torch
from ..keyed import KeyedReader
from .members import Members

_NEWEST_VERSION = 10  # of torch's own container
_SMALL = {
    *("version", ".data/version", ".data/serialization_id"),
    *(".format_version", ".storage_alignment", "byteorder"),
}


class ZipReader(KeyedReader):
    format = "torch zip"
    can_map = True

    def __init__(self, source: Source) -> None:
        super().__init__(source)
        members = Members(source)
        self.numbers, self.spans = members.numbers, members.spans
        self.is_script = "constants.pkl" in self.numbers
        if self.is_script:
            self.format = "torchscript"

    def contents(self, options: LoadOptions) -> Contents:
        if self.is_script:
            fallback = None if torch.cuda.is_available() else "cpu"
            contents = through_torch.whole(
                self.source, options.placement.where or fallback, options
            )
            return contents._replace(is_all_new=True)
        self.read_graph(options.checksum)
        for_torch, swapped = through_torch.skips_data(), self.needs_byte_swap()
        if not (for_torch or swapped):
            contents = super().contents(options)
            routes = map(options.placement.route, set(contents.table.locations))
            is_meta = options.deferred is None and any(route.device == META for route in routes)
            return self._with_offsets(contents) if is_meta else contents
        self.scanned()
        through_torch.check_limits(self.graph, self.source, options)
        if for_torch:
            return through_torch.whole(self.source, options.placement.where, options)
        if options.checksum:
            self.spans.verify(range(len(self.spans.sizes)), Tally())
        return through_torch.placed(self.source, options, self.graph)

    def _with_offsets(self, contents: Contents) -> Contents:
        """As in torch, a storage that goes to the meta device knows where its bytes are."""

        def build(allocation: Allocation, old_dtypes: OldDtypes) -> Any:
            self.spans.locate(contents.numbers)
            for index, number in enumerate(contents.numbers):
                if (storage := allocation.storage(index)).device == META:
                    storage._checkpoint_offset = self.spans.offsets[number]  # type: ignore[attr-defined]
            return contents.build(allocation, old_dtypes)

        return contents._replace(build=build)

    def span_of(self, key: str) -> int | None:
        return self.numbers.get("data/" + key)

    def other_members(self) -> list[str]:
        """The names of the members that are no part of torch's format."""
        names = self.numbers.keys() - {"data.pkl", *_SMALL}
        return sorted(name for name in names if name and not name.startswith("data/"))

    def read_graph(self, checksum: bool) -> None:
        """Reads `data.pkl`, after the checks that torch makes of the other small members."""
        names = sorted(self.numbers.keys() & {"data.pkl", *_SMALL}, key=self.numbers.__getitem__)
        self._small = {name: self.member(name, checksum) for name in names}  # in one pass
        version = self._small.get(".data/version") or self._small.get("version")
        if "data.pkl" not in self.numbers or version is None:
            raise CorruptDataError(
                f"{self.name} is a zip but not a torch checkpoint: it lacks data.pkl or version."
            )
        alignment = self._small.get(".storage_alignment", b"0")
        if not (version.strip().isdigit() and int(version) > 0 and alignment.isdigit()):
            raise damaged(self.name, "its version or its alignment is not a number")
        if int(version) > _NEWEST_VERSION:
            raise CorruptDataError(f"{self.name} has zip version {int(version)}. Upgrade fastmove.")
        if self._small.get("byteorder") not in (None, b"little", b"big"):
            raise damaged(self.name, "its byte order is neither little nor big")
        for name in (".data/serialization_id", ".format_version"):
            if not self._small.get(name, b"").isascii():
                raise damaged(self.name, f"record {name} is not text")
        self.graph = self._small.pop("data.pkl")

    def member(self, name: str, checksum: bool) -> bytes:
        number = self.numbers[name]
        if name in _SMALL and not 0 < self.spans.sizes[number] <= 64:
            raise damaged(self.name, f"record {name} has {self.spans.sizes[number]:,} bytes")
        data = self.spans.contents(number, checksum)
        check_opcodes(data, self.source.measure(), self.name)
        return data

    def needs_byte_swap(self) -> bool:
        order = self._small.get("byteorder")
        if order is None:
            default = torch.serialization.get_default_load_endianness()
            order = (default.name.lower() if default else "little").encode()
        return order not in (sys.byteorder.encode(), b"native")
