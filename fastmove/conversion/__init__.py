"""Rewriting a file as safetensors or as torch's zip. Nothing that it names is run."""

from __future__ import annotations

import os
import shutil
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from ..files.names import is_url, path_of
from ..files.saving import Target
from ..formats.limits import BYTES_PER_BYTE, FREE_BYTES
from ..formats.listing.names import walk
from ..formats.listing.selection import select
from ..formats.listing.tensors import Storage, Tensor
from ..survey import surveying
from .blocks import can_convert
from .ledger import ConversionError, Ledger
from .read_back import read_back
from .to_safetensors import SafetensorsPlan
from .to_zip import ZipPlan
from .tree import Builder

__all__ = ["ConversionError", "Outcome", "convert", "dtype_for", "format_for"]

_ZIP_SUFFIXES = (".pt", ".pth", ".bin", ".ckpt", ".pth.tar", ".zip")
_SHORT_DTYPES = {f"{p}{n}": f"float{n}" for p in ("f", "fp") for n in (16, 32, 64)}
_SHORT_DTYPES["bf16"] = "bfloat16"


class Outcome(NamedTuple):
    format: str  # of the input
    tensors: int
    data_bytes: int
    left_out: list[tuple[str, str]]  # a name, and what it was
    warnings: list[str]


def format_for(path: str) -> str:
    name = (path.partition("?")[0] if is_url(path) else path).lower()
    if name.endswith(".safetensors"):
        return "safetensors"
    if name.endswith(_ZIP_SUFFIXES):
        return "torch zip"
    raise ValueError(f"{path} must end in .safetensors, or for a zip in {', '.join(_ZIP_SUFFIXES)}")


def dtype_for(text: str) -> torch.dtype:
    name = text.lower().removeprefix("torch.")
    dtype = vars(torch).get(_SHORT_DTYPES.get(name, name))
    if not (isinstance(dtype, torch.dtype) and can_convert(dtype)):
        raise ValueError(f"{text} is not a floating-point dtype, such as float32, half or bf16")
    return dtype


def convert(
    path: str, output: str, keys: Sequence[str], dtype: torch.dtype | None, compact: bool
) -> Outcome:
    with surveying(path) as survey:
        if survey.format == "torchscript":
            raise ConversionError(
                "it is TorchScript, in which only the code tells parameters from attributes. "
                "Open it with torch.jit.load, and save its state_dict()."
            )
        room = FREE_BYTES + BYTES_PER_BYTE * survey.size
        ledger, metadata = Ledger(room), {} if keys else survey.metadata()
        selected = select(survey.root, keys)
        tree = Builder(ledger).build(selected)
        plan: SafetensorsPlan | ZipPlan
        if format_for(output) == "safetensors":
            plan = SafetensorsPlan(tree, dtype, metadata, ledger)
        else:
            plan = ZipPlan(tree, dtype, compact, metadata, ledger)
        if plan.is_empty:
            raise ledger.nothing_left()
        if ledger.left_out and _is_same_file(path, output):
            _refuse_to_lose_data(selected, {block.storage for block in plan.blocks})
        size = sum(block.size for block in plan.blocks)
        # A few bytes can describe an expanded tensor that would fill any disk.
        folder = "" if is_url(output) else os.path.dirname(path_of(output) or output)
        if size > room and size > shutil.disk_usage(folder or ".").free:
            raise ConversionError(f"its tensors need {size:,} bytes, more than the disk has free.")
        with Target(output, fsync=None).opened(size) as out, read_back(out, plan.tensors) as file:
            plan.write(file)
    warnings = [
        f"{name or 'The file'} is an optimizer's state. It is rounded too, with its steps, "
        "and may not resume. Pass --select to take only the weights."
        for name in (ledger.optimizers if dtype and dtype.itemsize < 4 else ())
    ]
    return Outcome(survey.format, len(plan.tensors), size, ledger.left_out, warnings)


def _is_same_file(path: str, output: str) -> bool:
    if is_url(path) or is_url(output):
        return path == output
    path, output = path_of(path) or path, path_of(output) or output
    return os.path.exists(output) and os.path.samefile(path, output)


def _refuse_to_lose_data(selected: Any, written: set[Storage]) -> None:
    """In place, the data of a tensor that is left out would be gone for good."""
    for place, value in walk(selected):
        if not isinstance(value, Tensor) or value.storage in written:
            continue
        if value.storage.size and (value.storage.span or value.storage.inline):
            raise ConversionError(
                f"{place.name or 'a tensor'} would be left out, and in place that loses its data. "
                "Write to another path."
            )
