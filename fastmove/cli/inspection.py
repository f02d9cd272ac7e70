"""`fastmove inspect`."""

from __future__ import annotations

from collections.abc import Iterator

from ..formats.limits import BYTES_PER_BYTE, FREE_BYTES
from ..formats.listing.names import named
from ..formats.listing.tensors import Storage
from ..survey import surveying
from .text import Report, counted, size, table

_ROW_BYTES = 1000


def report(path: str) -> Report:
    numbers: dict[Storage, int] = {}
    with surveying(path) as survey:
        objects = survey.listings
        root = objects[0][0] if len(objects) == 1 else [root for root, _ in objects]
        room = FREE_BYTES + BYTES_PER_BYTE * survey.size
        rows = []
        for name, tensor in named(root, (t for _, tensors in objects for t in tensors)):
            room -= _ROW_BYTES + 16 * (len(name) + len(tensor.storage.device) + len(tensor.shape))
            if room < 0:
                raise ValueError("it lists far more tensors than its size can account for")
            rows.append(
                {
                    "name": name,
                    "dtype": tensor.dtype,
                    "shape": list(tensor.shape),
                    "device": tensor.storage.device,
                    "bytes": tensor.size,
                    "storage": numbers.setdefault(tensor.storage, len(numbers)),
                }
            )
    return {
        "format": survey.format,
        "file_bytes": survey.size,
        "storage_bytes": sum(storage.size for storage in numbers if storage.device != "meta"),
        "objects": len(objects),
        "tensors": rows,
    }


def lines(report: Report) -> Iterator[str]:
    several = f", {report['objects']:,} objects" if report["objects"] > 1 else ""
    yield f"{report['path']}: {report['format']}, {size(report['file_bytes'])}{several}"
    owners: dict[int, str] = {}
    rows = [["name", "dtype", "shape", "device", "size", "shares with"]]
    for tensor in report["tensors"]:
        name = tensor["name"] or "(unnamed)"
        facts = tensor["dtype"], str(tensor["shape"]), tensor["device"], size(tensor["bytes"])
        rows.append([name, *facts, owners.get(tensor["storage"], "")])
        owners.setdefault(tensor["storage"], name)
    if owners:
        yield from table(rows, right={4})
    yield (
        f"{counted(len(rows) - 1, 'tensor')} in {counted(len(owners), 'storage')}, "
        f"{size(report['storage_bytes'])}"
    )
