"""Formats that another library reads: fastmove only checks them, and places the result."""

from __future__ import annotations

import io
from typing import Any

import torch

from ..errors import CorruptDataError, cut_short, damaged
from ..tensors.placement import Placement
from ..transfer.media import FileSource, Source
from .keyed import Trust
from .scan import Scan, scan
from .substitutes import DeviceMap, IdReader, follow_devices

_torch_load = torch.serialization.load  # `torch.load` itself may have been set to fastmove's


def through_torch(file: Any, source: Source, where: Any, trust: Trust) -> Any:
    source.seek(0)
    module = None if trust.weights_only else trust.pickle_module
    return _torch_load(
        file, where, module, weights_only=trust.weights_only, mmap=False, **trust.keywords
    )


def load_placed(file: Any, source: Source, placement: Placement, trust: Trust) -> Any:
    """Through torch, with fastmove's placement."""

    def place(storage: torch.UntypedStorage, location: str) -> torch.UntypedStorage:
        finish = placement.route(location).finish
        return finish(storage) if finish else storage

    where = place if callable(placement.where) else DeviceMap(placement)
    return follow_devices(through_torch(file, source, where, trust), placement)


def check_legacy(source: Source) -> list[bytes]:
    """Checks the sizes in torch's legacy format, and returns its five pickles. After those comes
    each storage with its count."""
    size, wanted = source.measure(), 1 << 16
    while True:
        source.seek(0)
        rest = bytes(source.read(wanted))
        start = len(rest)
        pickles: list[tuple[bytes, Scan]] = []
        while len(pickles) < 5 and (found := scan(rest)).end:
            pickles.append((rest[: found.end], found))
            rest = rest[found.end :]
        if len(pickles) == 5:
            break
        if wanted >= size:
            raise CorruptDataError(f"{source.name} is cut short or damaged before its data starts.")
        wanted *= 8
    _, found = pickles[3]  # the graph
    try:
        listed = set(IdReader(io.BytesIO(pickles[4][0])).load())
    except Exception:
        listed = set()
    if not listed.issuperset(found.keys):  # torch would return uninitialised memory
        raise damaged(source.name, "it has no data for one of its storages")
    needed, remaining = sum(found.table.sizes) + 8 * len(found.keys), size - start + len(rest)
    if needed > remaining:
        raise cut_short(source.name, "its data", needed, remaining)
    if (overrun := found.table.first_overrun()) is not None:
        raise damaged(
            source.name, f"a tensor reaches past the end of storage {found.keys[overrun]}"
        )
    return [pickled for pickled, _ in pickles]


def load_safetensors(source: Source, placement: Placement) -> dict[str, torch.Tensor]:
    try:
        import safetensors.torch
    except ImportError as error:
        raise ImportError(f"{source.name} needs safetensors: pip install safetensors") from error
    device = placement.device("cpu")
    try:
        if isinstance(source, FileSource) and not source.origin:
            tensors = safetensors.torch.load_file(f"/proc/self/fd/{source.descriptor}")
        else:
            tensors = safetensors.torch.load(bytes(source.read(source.measure())))
    except safetensors.SafetensorError as error:
        raise CorruptDataError(f"{source.name} is cut short or damaged: {error}") from None
    return {name: tensor.to(device) for name, tensor in tensors.items()}
