"""Writing safetensors. The format has no ties, views or flags: each name gets its own values."""

from __future__ import annotations

import functools
import itertools
import json
import math
from collections.abc import Iterator, Mapping
from typing import Any

import torch

from .._compat import _torch
from ..pickling.rules.tensors import describe
from ..pickling.walk import walk
from ..tensors.compact import box_of
from ..tensors.views import CONJUGATE, NEGATIVE, View, shape_of, signs_of
from ..transfer import boxes, buffers, engine
from ..transfer.media import Sink
from ..transfer.spans import counting_from
from .safetensors import DTYPES, MAX_HEADER_BYTES

_CODES = {dtype: code for code, dtype in DTYPES.items()}
_PLAIN = torch.Tensor, torch.nn.Parameter


def can_hold(view: View) -> bool:
    """Whether the format has a view's dtype. Packed 4-bit pairs also need a last dimension."""
    return view.dtype in _CODES and bool(view.size or _CODES[view.dtype] != "F4")


def lay_out(views: Mapping[str, View], metadata: Mapping[str, str]) -> tuple[bytes, list[str]]:
    """The header, and the names in the order of their data: widest first, which aligns them all."""
    if "__metadata__" in views:
        raise ValueError("safetensors keeps the name '__metadata__' for itself")
    names = sorted(views, key=lambda name: -views[name].dtype.itemsize)
    encode = json.JSONEncoder(ensure_ascii=False, separators=(",", ":")).encode

    @functools.cache
    def fields_and_size(view: View) -> tuple[str, int]:
        code, shape = _CODES[view.dtype], list(view.size)
        if code == "F4":
            shape[-1] *= 2
        size = math.prod(view.size) * view.dtype.itemsize
        return f'"dtype":"{code}","shape":{encode(shape)}', size

    # As text at once: containers for each tensor would set off the garbage collector.
    entries, end = ['"__metadata__":' + encode({"format": "pt", **metadata})], 0
    for name in names:
        fields, size = fields_and_size(views[name])
        entries.append(f'{encode(name)}:{{{fields},"data_offsets":[{end},{end + size}]}}')
        end += size
    try:
        text = ("{" + ",".join(entries) + "}").encode()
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
    offset = int(tensor.storage_offset())
    return View(tensor.dtype, tuple(shape_of(tensor)), tensor.stride(), offset, signs_of(tensor))


def _obstacle(value: Any) -> str:
    """Describes a value that cannot be saved, for an error. Empty for a dense tensor with data."""
    if not isinstance(value, torch.Tensor) or torch.nn.parameter.is_lazy(value):
        return f"of type {type(value).__name__}"
    if type(value).__torch_dispatch__ != torch.Tensor.__torch_dispatch__:
        return f"a {type(value).__name__}, which wraps other tensors"
    if value.is_nested or value.layout is not torch.strided:
        return "a nested tensor" if value.is_nested else f"a tensor of layout {value.layout}"
    return "a meta tensor, which has no data" if value.is_meta else ""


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
        views, storages = dict[str, View](), dict[str, torch.UntypedStorage]()
        # Tensors that are alike share one view and one box.
        view_for = functools.cache(lambda description: View(*description)._replace(flags=0))
        holds, box_for = functools.cache(can_hold), functools.cache(functools.partial(box_of, 0))
        with _torch.without_subclasses():
            for name, value in state.items():
                if not isinstance(name, str):
                    raise _refusal(state, f"the key {name!r} is not a string")
                if bare := type(value) in _PLAIN and describe(value):
                    storages[name], view = bare[0], view_for(bare[1])
                elif what := _obstacle(value):
                    raise _refusal(state, f"{name!r} is {what}")
                else:
                    storages[name], view = value.untyped_storage(), _view_of(value)
                if not holds(view):
                    raise _refusal(state, f"{name!r} is a tensor of {view.dtype}")
                views[name] = view
        try:
            self._header, self._names = lay_out(views, {})
        except ValueError as error:
            raise _refusal(state, str(error)) from None
        self.storages = [storages[name] for name in self._names]
        self._views = [views[name] for name in self._names]
        self._boxes = list(map(box_for, self._views))
        self.size = len(self._header) + sum(box.size for box in self._boxes)

    def plain_tensors(self) -> dict[str, torch.Tensor]:
        """The tensors on the same memory, without the classes and attributes that a file drops."""
        return dict(zip(self._names, map(View.over, self._views, self.storages)))

    def write(self, sink: Sink, progress: engine.Progress) -> None:
        """Tensors that lie in memory as they will in the file go through the engine together."""
        sink.write(self._header)
        done = len(self._header)
        is_ready = [not (box.axes or view.flags) for box, view in zip(self._boxes, self._views)]
        for are_ready, run in itertools.groupby(range(len(is_ready)), is_ready.__getitem__):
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

    def _ranges(self, run: list[int]) -> engine.Pieces:
        """The memory from the start of each of these tensors to its end."""
        storages = [self.storages[i] for i in run]
        whole = engine.outgoing(storages)
        return boxes.narrowed(whole, [self._boxes[i] for i in run], storages)

    def _rearranged(self, index: int) -> Iterator[bytes]:
        """A tensor's values in steps, made from a host copy so that no device runs a kernel."""
        if not (box := self._boxes[index]).size:
            return
        view, copy = self._views[index], buffers.scratch(box.end - box.start)
        source = self._ranges([index])
        engine.copy(source, [buffers.address_of(copy)], outward=True, checksum=False)
        for step in boxes.packed(box, copy):
            resolve_signs(step, view.dtype, view.flags)
            yield bytes(step)  # the buffer is reused, and an unknown `write` may keep its argument
