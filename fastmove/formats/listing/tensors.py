"""Recognising the tensors and storages among a pickle's symbols."""

from __future__ import annotations

import io
import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import IO, Any, NamedTuple

import torch

from ...tensors.views import View, dtype_named
from ...transfer.checksum import crc32
from ..scan import StorageId
from ..spans import Spans, Tally
from .symbolic import OUT_OF_BAND, Blob, Global, Machine, Node

_MAX_DIMENSIONS = 256
_FREE_DIMENSIONS = 1 << 22  # of all tensors together, and one more for each byte of the pickle
_MAX_WRAPPERS = 4
_STOCK_HEAD_BYTES = 1024
_PACKED = (torch.quint4x2, torch.quint2x4)  # several elements in a byte
_WIRE = "fastmove._wire."


@dataclass(eq=False)
class Storage:
    size: int
    device: str
    span: tuple[Spans, int] | None = None  # where its bytes are, unless they lie in the pickle

    def __post_init__(self) -> None:
        if type(self.size) is not int or not 0 <= self.size < 1 << 63:
            raise ValueError("a storage has an impossible size")
        if type(self.device) is not str or len(self.device) > 256:
            raise ValueError("a storage has an impossible device")


class Tensor(Node):
    is_dropped = False

    def __init__(self, dtype: str, shape: Iterable[int], size: int, storage: Storage) -> None:
        super().__init__()
        self.dtype, self.shape, self.size, self.storage = dtype, tuple(shape), size, storage


@dataclass
class Inline:
    """The bytes of a storage that lie in the pickle itself."""

    data: Any
    size: int
    crc: int | None

    def chunks(self, step_bytes: int = 1 << 20) -> Iterable[bytes]:
        if isinstance(self.data, Blob):
            return self.data.chunks(step_bytes)
        return [self.data.encode("latin-1")]


class Listing(NamedTuple):
    root: Any
    tensors: list[Tensor]  # also those that no key path leads to


def checked_shape(shape: Any) -> tuple[int, ...]:
    if not (
        type(shape) in (tuple, list)
        and len(shape) <= _MAX_DIMENSIONS
        and all(type(n) is int and 0 <= n < 1 << 63 for n in shape)
        and math.prod(shape) < 1 << 63
    ):
        raise ValueError("a tensor has an impossible shape")
    return tuple(shape)


def viewing(storage: Storage | None, dtype: Any, shape: Any, stride: Any, offset: Any) -> Tensor:
    """Without a storage, the tensor is on the meta device."""
    if not isinstance(dtype, str) or len(stride) > _MAX_DIMENSIONS:
        raise ValueError("a tensor has an impossible dtype or stride")
    name = dtype.removeprefix("torch.")
    view = View.decode(name, checked_shape(shape), stride, offset, 0)
    storage = storage or Storage(view.reach(), "meta")
    if view.reach() > storage.size and view.dtype not in _PACKED:
        raise ValueError("a tensor reaches past the end of its storage")
    return Tensor(name, view.size, math.prod(view.size) * view.dtype.itemsize, storage)


def whole(storage: Storage, dtype: str = "uint8") -> Tensor:
    """A storage by itself is listed as one row of elements."""
    count = storage.size // dtype_named(dtype.removeprefix("torch.")).itemsize
    return viewing(storage, dtype, (count,), (1,), 0)


class Rebuilder(Machine):
    """Knows the functions with which torch and fastmove rebuild tensors, by name only."""

    def __init__(self, file: IO[bytes], end: int) -> None:
        super().__init__(file, end)
        self.tensors: list[Tensor] = []
        self.storages: list[Storage] = []  # those of a record's table
        self.keyed: dict[str, Storage] = {}
        self.inline: list[Inline] = []
        self.out_of_band = 0
        self._dimensions = 0
        self._claimed: dict[int, Tensor] = {}  # by the offset of their bytes

    def persistent(self, identifier: Any) -> Any:
        if type(identifier) is not tuple or len(identifier) < 5 or identifier[0] != "storage":
            return Node()
        saved = StorageId.parse(identifier[:5])  # the legacy format has a sixth item
        storage = self.keyed.setdefault(saved.key, Storage(saved.size, saved.location))
        return whole(storage, str(saved.dtype))

    def verify(self, tally: Tally) -> None:
        """Checks the storages that lie in the pickle itself."""
        tally.unchecked += self.out_of_band
        for inline in self.inline:
            crc = found = 0
            for chunk in inline.chunks():
                crc, found = crc32(chunk, crc), found + len(chunk)
            if found != inline.size:
                raise ValueError(f"a storage needs {inline.size:,} bytes and has {found:,}")
            if inline.crc not in (crc, None):
                raise ValueError(f"a storage of {found:,} bytes does not match its checksum")
            tally.checked += inline.crc is not None
            tally.unchecked += inline.crc is None

    def call(self, function: Any, arguments: tuple[Any, ...], depth: int = 0) -> Any:
        if depth > _MAX_WRAPPERS or type(arguments) is not tuple:
            raise ValueError("a tensor is wrapped in an impossible way")
        name = function.removeprefix(_WIRE) if type(function) is Global else ""
        match name:
            case "objects.same" | "torch.jit._pickle.restore_type_tag" | "torch.Size":
                return arguments[0]
            case "torch._utils._rebuild_parameter":
                return arguments[0]
            case "_codecs.encode" if type(arguments[0]) in (str, Blob):
                return arguments[0]
            case "session.announce":
                return arguments[2]
            case "session.finish":
                return arguments[1]
            case "torch._utils._rebuild_parameter_with_state":
                arguments[0].states.append(arguments[3])
                return arguments[0]
            case "torch._tensor._rebuild_from_type_v2" | "torch._tensor._rebuild_from_type":
                result = self.call(arguments[0], arguments[2], depth + 1)
                result.states.append(arguments[3])
                return result
            case "tensors.cast":
                return self.call(arguments[2], arguments[3:16], depth + 1)
            case "torch._utils._rebuild_sparse_tensor" | "tensors.sparse":
                return _sparse(arguments[1])
            case "tensors.tensor_number":
                return self.tensors[arguments[0]]
            case "tensors.storage_number":
                return whole(self.storages[arguments[0]])
            case "tensors.typed_storage":
                return whole(arguments[0].storage, arguments[1])
            case "session.storage":
                return self._own_storage(*arguments[1:6])
            case "torch.storage._load_from_bytes":
                return self._stock_storage(arguments[0])
        if (tensor := _tensor(name, arguments)) is None:
            return Node(arguments)
        self._dimensions += len(tensor.shape)
        if self._dimensions > _FREE_DIMENSIONS + self.end:
            raise ValueError("it describes far more tensors than its size can account for")
        self.tensors.append(tensor)
        return tensor

    def discard(self, value: Any) -> None:
        """A tensor whose attributes lead back to it is built twice, and the first one dropped."""
        if isinstance(value, Tensor):
            value.is_dropped = True

    def _own_storage(self, location: Any, size: Any, data: Any, crc: Any) -> Tensor:
        result = whole(Storage(size, location))
        if data is OUT_OF_BAND:
            self.out_of_band += 1
        elif size and location != "meta":
            return self._claim(Inline(data, size, crc), result)
        return result

    def _stock_storage(self, data: Any) -> Tensor:
        """Stock pickle writes a whole legacy torch file for each storage."""
        if isinstance(data, Blob) and data.offset in self._claimed:
            return self._claimed[data.offset]
        position = self.file.tell()
        head = next(iter(Inline(data, 0, None).chunks(4 * _STOCK_HEAD_BYTES)), b"")
        self.file.seek(position)
        file = io.BytesIO(head[:_STOCK_HEAD_BYTES])
        inner = _IdsOnly(file, _STOCK_HEAD_BYTES)
        result = [inner.run() for _ in range(5)][3]
        if result.storage.device == "meta":
            return result
        return self._claim(Inline(data, file.tell() + 8 + result.storage.size, None), result)

    def _claim(self, inline: Inline, storage: Tensor) -> Tensor:
        """Notes bytes for checking, once however many storages name them."""
        data = inline.data
        if type(data) not in (str, Blob):
            raise ValueError("a storage comes without its bytes")
        if type(data) is Blob and data.codec is None and data.size != inline.size:
            raise ValueError(f"a storage needs {inline.size:,} bytes and has {data.size:,}")
        if type(data) is str or self._claimed.setdefault(data.offset, storage) is storage:
            self.inline.append(inline)
        return storage


class _IdsOnly(Rebuilder):
    def call(self, function: Any, arguments: tuple[Any, ...], depth: int = 0) -> Any:
        return Node()


def _tensor(name: str, arguments: tuple[Any, ...]) -> Tensor | None:
    match name.removeprefix("torch._utils._rebuild_"):
        case "tensor" | "tensor_v2" | "tensor_v3" | "qtensor":
            typed, offset, shape, stride = arguments[:4]
            dtype = arguments[6] if name.endswith("v3") else typed.dtype
            tensor = viewing(typed.storage, dtype, shape, stride, offset)
            if name.endswith("qtensor") and len(arguments[4]) == 4:  # per channel
                tensor.pairs += "scales", arguments[4][1], "zero_points", arguments[4][2]
            return tensor
        case "meta_tensor_no_storage":
            return viewing(None, arguments[0], arguments[1], arguments[2], 0)
        case "tensors.view":
            dtype, shape, stride, offset, _ = arguments[1]
            return viewing(arguments[0].storage, dtype, shape, stride, offset)
        case "tensors.empty":
            return whole(Storage(0, arguments[1]), arguments[2])
    return None


def _sparse(parts: Any) -> Node:
    names = ["indices", "values"]
    if isinstance(parts[2], Tensor):
        names[:1] = "compressed_indices", "plain_indices"
    return Node(pairs=[value for pair in zip(names, parts) for value in pair])
