"""`fastmove convert`: rewriting a file as safetensors or as torch's zip, without running it.

The file's listing becomes a tree of plain containers (`tree`), which is laid out in the new format
(`plans`). Then the data is streamed (`blocks`), and the result is read back before it replaces OUT.
"""

from __future__ import annotations

import collections
import contextlib
import os
import pickle
import shutil
import tempfile
from collections.abc import Iterator, Sequence
from typing import IO

import torch

from ...files.names import is_url, path_of, shown
from ...files.saving import Target
from ...reading.casts import overflow_message
from ...reading.dtypes import can_convert
from ...transfer.media import Sink, open_source
from ...unpickling.limits import MEMORY
from ..listing.key_paths import select, walk
from ..listing.lister import Tensor
from ..listing.survey import Survey, surveying
from ..text import Report, by_reason, counted, size, warning_lines
from .blocks import Block
from .in_place import is_same_file, losses
from .plans import SafetensorsPlan, ZipPlan
from .prefixes import Prefixes, renamed
from .tree import ConversionError, Leaf, Omissions, TreeBuilder
from .wrappers import asks_for_wrapper

_COPY_BYTES = 4 << 20
_ZIP_SUFFIXES = (".pt", ".pth", ".bin", ".ckpt", ".pth.tar", ".zip")
_SHORT_DTYPES = {f"{p}{n}": f"float{n}" for p in ("f", "fp") for n in (16, 32, 64)}
_SHORT_DTYPES["bf16"] = "bfloat16"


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
    path: str,
    output: str,
    keys: Sequence[str],
    prefixes: Prefixes,
    dtype: torch.dtype | None,
    compact: bool,
) -> Report:
    """Returns the report that `--json` prints."""
    with contextlib.ExitStack() as reading:
        survey = reading.enter_context(surveying(path))
        if survey.format == "torchscript":
            raise ConversionError(
                "it is TorchScript, in which only the code tells parameters from attributes. "
                "Open it with torch.jit.load, and save its state_dict()."
            )
        room = MEMORY.limit(survey.size)
        omissions, metadata = Omissions(room), survey.metadata()
        selected, builder = select(survey.root, keys), TreeBuilder(omissions, dtype, survey.root)
        tree = builder.build(selected)
        if prefixes:
            tree = renamed(tree, prefixes, builder, omissions)
        plan: SafetensorsPlan | ZipPlan
        if format_for(output) == "safetensors":
            unwraps = not any(asks_for_wrapper(old, new) for old, new in prefixes.items() if new)
            plan = SafetensorsPlan(tree, metadata, omissions, unwraps)
        else:
            if metadata.items() - {("format", "pt")}:
                omissions.leave("__metadata__", "the metadata of a safetensors file")
            plan = ZipPlan(tree, compact, omissions)
        if plan.is_empty:
            raise omissions.nothing_left()
        names = path, survey.readers[0].name  # these differ for a folder, and behind a cache
        if is_in_place := any(is_same_file(name, output) for name in names):
            is_cut = selected is not survey.root or bool(prefixes)
            for loss in losses(survey, format_for(output), is_cut, builder, omissions):
                raise ConversionError(f"{loss}. Write to another path.")
        if any(is_same_file(name, output) for name in survey.other_files()):
            raise ConversionError("the output is one of its shards. Write to another path.")
        total = sum(block.size for block in plan.blocks)
        # A few bytes can describe an expanded tensor that would fill any disk.
        folder = "" if is_url(output) else os.path.dirname(path_of(output) or output)
        if total > room and total > shutil.disk_usage(folder or ".").free:
            raise ConversionError(f"its tensors need {total:,} bytes, more than the disk has free.")
        with Target(output, fsync=None).opened(total) as out:
            with _read_back(out, plan.leaves) as file:
                plan.write(Sink(file))
            overflow = _overflow_in(plan.blocks, dtype)
            if overflow and is_in_place:
                raise ConversionError(f"nothing was replaced, because in the result {overflow}")
            reading.close()  # OUT may be IN, and Windows cannot replace a file that is open
    return {
        "format": survey.format,
        "output": shown(output),
        "output_format": format_for(output),
        "tensors": len(plan.leaves),
        "storage_bytes": total,
        "left_out": [{"name": name, "reason": what} for name, what in omissions.left_out],
        "warnings": [*survey.warnings(), *plan.warnings, *filter(None, [overflow])],
    }


def lines(report: Report) -> Iterator[str]:
    written = f"{counted(report['tensors'], 'tensor')}, {size(report['storage_bytes'])}"
    yield f"{report['output']}: {report['output_format']}, {written}"
    yield from warning_lines(report)
    yield from by_reason("left out", report["left_out"])


def _overflow_in(blocks: Sequence[Block], dtype: torch.dtype | None) -> str | None:
    spoilt = [block for block in blocks if block.has_overflowed]
    names = [name or "the tensor" for block in spoilt for name in block.names]
    return overflow_message(names, len(names), dtype) if dtype and names else None


@contextlib.contextmanager
def _read_back(output: IO[bytes], expected: list[Leaf]) -> Iterator[IO[bytes]]:
    """Gives the file to write, and then raises unless it is sound and holds the expected tensors.

    An upload or a pipe cannot be read back, so it gets a copy of a temporary file that has passed.
    """
    if output.readable() and output.seekable():
        yield output
        _check_written(output, expected)
        return
    with tempfile.TemporaryFile() as temporary:
        yield temporary
        _check_written(temporary, expected)
        temporary.seek(0)
        shutil.copyfileobj(temporary, output, _COPY_BYTES)


def _check_written(file: IO[bytes], expected: list[Leaf]) -> None:
    file.flush()
    file.seek(0)
    try:
        survey = Survey(open_source(file))
        survey.listing.verify()
        found = (value.view() for _, value in walk(survey.root) if isinstance(value, Tensor))
        kinds = collections.Counter((view.dtype, tuple(view.size)) for view in found)
        if kinds != collections.Counter((leaf.dtype, leaf.view.size) for leaf in expected):
            raise ValueError("its tensors have other dtypes or shapes than they should")
    except (EOFError, ValueError, pickle.UnpicklingError) as error:
        raise ConversionError(
            "what was written does not read back, so nothing was replaced. Unless the disk is at "
            f"fault, this is a bug in fastmove: please report it. Reading it said: {error}"
        ) from None
    file.seek(0, os.SEEK_END)
