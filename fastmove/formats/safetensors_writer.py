"""Writing safetensors. The format has no ties, views or flags: each name gets its own values."""

from __future__ import annotations

import itertools
import json
import math
from collections.abc import Iterator, Mapping
from typing import Any

import torch

from .. import _torch
from ..pickling.walk import walk
from ..tensors.compact import box_of
from ..tensors.views import CONJUGATE, NEGATIVE, View, shape_of
from ..transfer import boxes, buffers, engine
from ..transfer.media import Sink
from ..transfer.spans import counting_from
from .safetensors import DTYPES, MAX_HEADER_BYTES

_CODES = {dtype: code for code, dtype in DTYPES.items()}


def can_hold(view: View) -> bool:
    """Packed 4-bit pairs are counted along the last dimension, so they need one."""
    return view.dtype in _CODES and bool(view.size or _CODES[view.dtype] != "F4")


def lay_out(views: Mapping[str, View], metadata: Mapping[str, str]) -> tuple[bytes, list[str]]:
    """The header, and the names in the order of their data: widest first, which aligns them all."""
    if "__metadata__" in views:
        raise ValueError("safetensors keeps the name '__metadata__' for itself")
    names = sorted(views, key=lambda name: -views[name].dtype.itemsize)
    header: dict[str, Any] = {"__metadata__": {"format": "pt", **metadata}}
    end = 0
    for name in names:
        dtype, shape = views[name].dtype, list(views[name].size)
        start, end = end, end + math.prod(shape) * dtype.itemsize
        if _CODES[dtype] == "F4":
            shape[-1] *= 2
        header[name] = {"dtype": _CODES[dtype], "shape": shape, "data_offsets": [start, end]}
    try:
        text = json.dumps(header, ensure_ascii=False, separators=(",", ":")).encode()
    except UnicodeEncodeError:
        raise ValueError("a name is not valid Unicode, as safetensors needs it to be") from None
    if len(text) > MAX_HEADER_BYTES - 8:
        raise ValueError("the names do not fit in a safetensors header")
    text += b" " * (-len(text) % 8)
    return len(text).to_bytes(8, "little") + text, names


def resolve_signs(data: memoryview, dtype: torch.dtype, flags: int) -> None:
    """torch conjugates and negates by setting a flag. This does it to the elements themselves."""
    if flags & CONJUGATE:
        torch.frombuffer(data, dtype=dtype).conj_physical_()
    if flags & NEGATIVE:
        torch.frombuffer(data, dtype=dtype).neg_()


def _view_of(tensor: torch.Tensor) -> View:
    flags = CONJUGATE * tensor.is_conj() | NEGATIVE * tensor.is_neg()
    offset = int(tensor.storage_offset())
    return View(tensor.dtype, tuple(shape_of(tensor)), tensor.stride(), offset, flags)


def _obstacle(value: Any) -> str:
    """What the value is, unless it is a tensor that safetensors can hold."""
    if not isinstance(value, torch.Tensor) or torch.nn.parameter.is_lazy(value):
        return f"of type {type(value).__name__}"
    if type(value).__torch_dispatch__ != torch.Tensor.__torch_dispatch__:
        return f"a {type(value).__name__}, which wraps other tensors"
    if value.is_nested or value.layout is not torch.strided:
        return "a nested tensor" if value.is_nested else f"a tensor of layout {value.layout}"
    if value.is_meta:
        return "a meta tensor, which has no data"
    return "" if can_hold(_view_of(value)) else f"a tensor of {value.dtype}"


def _refusal(state: Any, reason: str) -> ValueError:
    cure = "Save a model's state_dict(), or use a name that ends in .pt, which holds anything."
    classes = {base.__name__ for cls in set(map(type, walk(state, {}))) for base in cls.__mro__}
    if classes & {"DTensor", "ShardedTensor"}:  # any format would get only this rank's rows
        cure = (
            "Each rank holds only its part of a sharded tensor. On every rank, gather a flat dict "
            "with full_tensor() for each DTensor, or with torch's get_model_state_dict(model, "
            "options=StateDictOptions(full_state_dict=True)), and save that on one rank. To keep "
            "the shards, use fastmove.Checkpoints."
        )
    return ValueError(
        f"cannot save as safetensors, which holds one flat dict of dense tensors: {reason}. {cure}"
    )


class SafetensorsFile:
    """A flat dict of live tensors, checked and laid out."""

    def __init__(self, state: Any) -> None:
        if not isinstance(state, Mapping):
            raise _refusal(state, f"the object is of type {type(state).__name__}")
        with _torch.without_subclasses():
            for name, value in state.items():
                if not isinstance(name, str):
                    raise _refusal(state, f"the key {name!r} is not a string")
                if what := _obstacle(value):
                    raise _refusal(state, f"{name!r} is {what}")
            views = {name: _view_of(tensor) for name, tensor in state.items()}
            try:
                self._header, self._names = lay_out(views, {})
            except ValueError as error:
                raise _refusal(state, str(error)) from None
            self.storages = [state[name].untyped_storage() for name in self._names]
        self._views = [views[name] for name in self._names]
        self._boxes = list(itertools.starmap(box_of, enumerate(self._views)))
        self.size = len(self._header) + sum(box.size for box in self._boxes)

    def plain_tensors(self) -> dict[str, torch.Tensor]:
        """On the same memory, without the classes and attributes that the file does not keep."""
        return dict(zip(self._names, map(View.over, self._views, self.storages)))

    def write(self, sink: Sink, progress: engine.Progress) -> None:
        """Tensors that lie in memory as they will in the file go through the engine together."""
        sink.write(self._header)
        done = len(self._header)
        is_ready = [not (box.axes or view.flags) for box, view in zip(self._boxes, self._views)]
        for are_ready, run in itertools.groupby(self._boxes, lambda box: is_ready[box.storage]):
            if are_ready:
                pieces = self._ranges(list(run))
                *pieces.offsets, length = itertools.accumulate(pieces.sizes, initial=0)
                sink.move(pieces, length, checksum=False, progress=counting_from(progress, done))
                done += length
                continue
            for step in itertools.chain.from_iterable(map(self._rearranged, run)):
                sink.write(step)
                done += len(step)
                if progress:
                    progress(done)

    def _ranges(self, run: list[boxes.Box]) -> engine.Pieces:
        """The memory from the start of each box to its end."""
        ranges = [boxes.Box(i, box.start, box.end - box.start) for i, box in enumerate(run)]
        return boxes.outgoing([self.storages[box.storage] for box in run], ranges)

    def _rearranged(self, box: boxes.Box) -> Iterator[bytes]:
        """A tensor's values in steps, made from a host copy so that no device runs a kernel."""
        if not box.size:
            return
        view, copy = self._views[box.storage], buffers.scratch(box.end - box.start)
        engine.copy(self._ranges([box]), [buffers.address_of(copy)], outward=True, checksum=False)
        for step in boxes.packed(box, copy):
            resolve_signs(step, view.dtype, view.flags)
            yield bytes(step)  # the buffer is reused, and an unknown `write` may keep its argument
