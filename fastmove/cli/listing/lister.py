"""Recognising the tensors and storages among a pickle's symbols."""

from __future__ import annotations

import io
import itertools
import math
import struct
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from typing import IO, Any

import torch

from ...errors import text_ids
from ...tensors.views import (
    CONJUGATE,
    MAX_DIMENSIONS,
    NEGATIVE,
    PARAMETER,
    REQUIRES_GRAD,
    View,
    checked_shape,
    dtype_named,
)
from ...transfer.checksum import crc32
from ...transfer.spans import Spans, Tally
from ...unpickling.limits import COPIED_ITEMS, Budget
from ...unpickling.opcodes.scan import TEXT_ID, StorageId, storage_dtype
from ...unpickling.opcodes.symbols import OUT_OF_BAND, Blob, Global, Latin, Machine, Node, made_by

_MAX_WRAPPERS = 4
_STOCK_HEAD_BYTES = 1024
_PACKED = (torch.quint4x2, torch.quint2x4)  # several elements in a byte
_WIRE = "fastmove._wire."
_PARAMETER = "torch.nn.parameter.Parameter"
# Up to torch 0.3 a pickled storage was a call of its class with a list of its elements.
_LISTED_STORAGES = {
    f"{package}.{kind}Storage": (device, code)
    for package, device in (("torch", "cpu"), ("torch.cuda", "cuda"))
    for kind, code in zip("Byte Char Short Int Long Half Float Double".split(), "Bbhiqefd")  # noqa: SIM905
}


@dataclass(eq=False)
class Storage:
    size: int
    device: str
    span: tuple[Spans, int] | None = None  # where its bytes are, unless they lie in the pickle
    inline: Inline | None = None  # with neither, they are not in the file
    is_swapped: bool = False  # whether they have the other byte order

    def __post_init__(self) -> None:
        if type(self.size) is not int or not 0 <= self.size < 1 << 63:
            raise ValueError("a storage has an impossible size")
        if type(self.device) is not str or len(self.device) > 256:
            raise ValueError("a storage has an impossible device")


class Tensor(Node):
    """The symbol of a tensor. Its `size` is in bytes, and its `states` hold its attributes."""

    is_dropped = False  # see `Lister.discard`
    stride: tuple[int, ...] | None = None  # None if it is contiguous
    offset = 0
    flags = 0  # those of a View
    oddity = ""  # what it is, if a view of its storage does not give its value

    def __init__(self, dtype: str, shape: Iterable[int], size: int, storage: Storage) -> None:
        super().__init__(maker="torch.Tensor")
        self.dtype, self.shape, self.size, self.storage = dtype, tuple(shape), size, storage

    def view(self) -> View:
        view = View.contiguous(dtype_named(self.dtype), self.shape)
        return view._replace(
            stride=self.stride or view.stride, offset=self.offset, flags=self.flags
        )


class Size(tuple[Any, ...]):
    """A `torch.Size`."""


@dataclass
class Inline:
    """The bytes of a storage that lie in the pickle itself."""

    data: Any  # a Blob, a list of them, or Latin
    size: int
    crc: int | None
    start: int = 0  # what comes before is a header

    def chunks(self, step_bytes: int = 1 << 20) -> Iterable[bytes]:
        if type(self.data) is list:
            return (chunk for blob in self.data for chunk in blob.chunks(step_bytes))
        if isinstance(self.data, Blob):
            return self.data.chunks(step_bytes)
        return [self.data.encode("latin-1")]

    def checked(self) -> Iterator[bytes]:
        """The storage's own bytes. Damage raises ValueError after the last of them."""
        crc = found = 0
        for chunk in self.chunks():
            yield chunk[max(self.start - found, 0) :]
            crc, found = crc32(chunk, crc), found + len(chunk)
        if found != self.size:
            raise ValueError(f"a storage needs {self.size:,} bytes and has {found:,}")
        if self.crc not in (crc, None):
            raise ValueError(f"a storage of {found:,} bytes does not match its checksum")


@dataclass(eq=False)
class _ChunkedStorage:
    """A storage whose bytes come in chunks."""

    storage: Storage
    blobs: list[Blob]


def viewing(
    storage: Storage | None, dtype: Any, shape: Any, stride: Any, offset: Any, flags: Any = 0
) -> Tensor:
    """A tensor that is checked to lie within its storage. Without one, it is a meta tensor."""
    if not isinstance(dtype, str) or len(stride) > MAX_DIMENSIONS:
        raise ValueError("a tensor has an impossible dtype or stride")
    name = dtype.removeprefix("torch.")
    view = View.decode(name, checked_shape(shape), stride, offset, flags)
    storage = storage or Storage(view.reach(), "meta")
    if view.reach() > storage.size and view.dtype not in _PACKED:
        raise ValueError("a tensor reaches past the end of its storage")
    tensor = Tensor(name, view.size, math.prod(view.size) * view.dtype.itemsize, storage)
    tensor.stride, tensor.offset, tensor.flags = view.stride, offset, flags
    return tensor


def whole(storage: Storage, dtype: str = "uint8") -> Tensor:
    """A storage by itself is listed as one row of elements."""
    count = storage.size // dtype_named(dtype.removeprefix("torch.")).itemsize
    tensor = viewing(storage, dtype, (count,), (1,), 0)
    tensor.oddity = "a bare storage"
    return tensor


class Lister(Machine):
    """Knows the functions with which torch and fastmove rebuild tensors, by name only."""

    def __init__(self, file: IO[bytes], end: int) -> None:
        super().__init__(file, end)
        self.tensors: list[Tensor] = []
        self.storages: list[Storage] = []  # those of a record's table
        self.keyed: dict[str, Storage] = {}
        self.inline: list[Inline] = []
        self.out_of_band = 0
        self._copies = Budget(
            COPIED_ITEMS.limit(end),
            lambda: ValueError("it describes far more tensors than its size can account for"),
        )
        self._last_chunk = -1  # the offset of the latest chunk
        self._compared: set[Storage] = set()
        self._claimed: dict[int, Tensor] = {}  # inline storages, by the offset of their bytes

    def persistent(self, identifier: Any) -> Any:
        if type(identifier) is tuple and len(identifier) == 4 and identifier[0] == "module":
            return identifier[1]  # the legacy format saves a module's class with its source
        if type(identifier) is str and identifier.startswith(TEXT_ID):
            raise text_ids("the file")
        if type(identifier) is not tuple or len(identifier) < 5 or identifier[0] != "storage":
            return made_by(None)
        saved = StorageId.parse(identifier[:5])  # the legacy format has a sixth item
        storage = self.keyed.setdefault(saved.key, Storage(saved.size, saved.location))
        typed = whole(storage, str(saved.dtype))
        if len(identifier) > 5 and identifier[5]:  # before torch 0.4, a storage could be a view
            _, offset, count = identifier[5]
            typed = viewing(storage, typed.dtype, (count,), (1,), offset)
        return typed

    def verify(self, tally: Tally) -> None:
        """Checks the storages that lie in the pickle itself."""
        tally.unchecked += self.out_of_band
        for inline in self.inline:
            for _ in inline.checked():
                pass
            tally.checked += inline.crc is not None
            tally.unchecked += inline.crc is None

    def call(self, function: Any, arguments: tuple[Any, ...], depth: int = 0) -> Any:
        """The symbol for a call's result. `depth` counts the calls that are wrapped around it."""
        if depth > _MAX_WRAPPERS or type(arguments) is not tuple:
            raise ValueError("a tensor is wrapped in an impossible way")
        name = function.removeprefix(_WIRE) if type(function) is Global else ""
        match name:
            case "objects.same" | "torch.jit._pickle.restore_type_tag":
                return arguments[0]
            case "torch.Size":
                return Size(self._count_copy(arguments[0]))
            case "collections.OrderedDict" if arguments and type(arguments[0]) is list:  # Python 2
                pairs = [
                    item for key, value in self._count_copy(arguments[0]) for item in (key, value)
                ]
                return Node(pairs=pairs, maker=name)
            case (
                "objects.blank"
                | "graphs.blank"
                | "copy_reg._reconstructor"
                | "copyreg._reconstructor"
            ):
                return made_by(arguments[0], arguments)
            case "torch._utils._rebuild_parameter":
                return _set_class(arguments[0], _PARAMETER, arguments[1])
            case "torch.nn.parameter.Parameter" if len(arguments) == 2:  # torch 0.4
                return _set_class(arguments[0], _PARAMETER, arguments[1])
            case "_codecs.encode" if type(arguments[0]) is str:
                return Latin(self._count_copy(arguments[0]))
            case "_codecs.encode" if type(arguments[0]) is Blob:
                return replace(arguments[0], kind=bytes)
            case "session.announce":
                return arguments[2]
            case "session.finish":
                return arguments[1]
            case "torch._utils._rebuild_parameter_with_state":
                arguments[0].states.append(arguments[3])
                return _set_class(arguments[0], _PARAMETER, arguments[1])
            case "torch._tensor._rebuild_from_type_v2" | "torch._tensor._rebuild_from_type":
                result = self.call(arguments[0], arguments[2], depth + 1)
                result.states.append(arguments[3])
                return _set_class(result, arguments[1], False)
            case "tensors.cast":
                return _set_class(
                    self.call(arguments[2], arguments[3:16], depth + 1), *arguments[:2]
                )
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
            case "session.Filling":
                return _ChunkedStorage(Storage(arguments[2], arguments[1]), [])
            case "session.fill":
                return self._add_chunk(*arguments[:2])
            case "session.filled":
                return self._chunked_storage(arguments[0], arguments[-1])
            case "session.shared":
                return self._shared_storage(*arguments[1:3])
            case "torch.storage._load_from_bytes":
                return self._stock_storage(arguments[0])
            case _ if name in _LISTED_STORAGES and [*map(type, arguments)] == [list]:
                return self._listed_storage(name, arguments[0])
        if (tensor := _rebuilt_tensor(name, arguments)) is None:
            return made_by(function, arguments)
        self._count_copy(tensor.shape)
        self.tensors.append(tensor)
        return tensor

    def _count_copy(self, items: Any) -> Any:
        """Counts what a call copies, since the memo can give it the same argument many times."""
        self._copies.spend(len(items))
        return items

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

    def _add_chunk(self, filling: _ChunkedStorage, chunk: Any) -> None:
        """No chunk counts twice, or a small file could describe any amount of data."""
        if type(chunk) is not Blob or chunk.kind is not bytearray:
            raise ValueError("a storage comes without its bytes")
        if chunk.offset <= self._last_chunk or filling.storage.inline:
            raise ValueError("a storage has a chunk that is out of place")
        self._last_chunk = chunk.offset
        filling.blobs.append(chunk)

    def _chunked_storage(self, filling: _ChunkedStorage, crc: Any) -> Tensor:
        storage = filling.storage
        if storage.inline is None:
            if (found := sum(blob.size for blob in filling.blobs)) != storage.size:
                raise ValueError(f"a storage needs {storage.size:,} bytes and has {found:,}")
            storage.inline = Inline(filling.blobs, storage.size, crc)
            self.inline.append(storage.inline)
        return whole(storage)

    def _shared_storage(self, earlier: Tensor, later: Tensor) -> Tensor:
        """Two writings of a storage count as one if they have the same bytes, as on loading."""
        first, second = earlier.storage.inline, later.storage.inline
        if not (first and second) or later.storage in self._compared:
            return later
        self._compared.add(later.storage)
        position = self.file.tell()
        is_same = all(a == b for a, b in itertools.zip_longest(first.chunks(), second.chunks()))
        self.file.seek(position)
        return earlier if is_same else later

    def _stock_storage(self, data: Any) -> Tensor:
        """Stock pickle writes a whole legacy torch file for each storage. That is five pickles, of
        which the fourth is the storage's id, then a count in 8 bytes, and then the data."""
        if isinstance(data, Blob) and data.offset in self._claimed:
            return self._claimed[data.offset]
        position = self.file.tell()
        head = next(iter(Inline(data, 0, None).chunks(4 * _STOCK_HEAD_BYTES)), b"")
        self.file.seek(position)
        file = io.BytesIO(head[:_STOCK_HEAD_BYTES])
        inner = _IdsOnly(file, _STOCK_HEAD_BYTES)
        result = [inner.run() for _ in range(5)][3]
        self.globals |= inner.globals
        if result.storage.device == "meta":
            return result
        start = file.tell() + 8
        return self._claim(Inline(data, start + result.storage.size, None, start), result)

    def _listed_storage(self, name: str, elements: list[Any]) -> Tensor:
        device, code = _LISTED_STORAGES[name]
        try:
            data = struct.pack(f"={len(elements)}{code}", *self._count_copy(elements))
        except (struct.error, OverflowError):
            raise ValueError("a storage has an element that is not of its type") from None
        result = whole(Storage(len(data), device), str(storage_dtype(name.rpartition(".")[2])))
        return self._claim(Inline(Latin(data.decode("latin-1")), len(data), None), result)

    def _claim(self, inline: Inline, storage: Tensor) -> Tensor:
        """Notes bytes for checking, once however many storages name them."""
        data = inline.data
        if type(data) not in (Latin, Blob):
            raise ValueError("a storage comes without its bytes")
        if type(data) is Blob and data.codec is None and data.size != inline.size:
            raise ValueError(f"a storage needs {inline.size:,} bytes and has {data.size:,}")
        if type(data) is Latin or self._claimed.setdefault(data.offset, storage) is storage:
            self.inline.append(inline)
        storage.storage.inline = inline
        return storage


class _IdsOnly(Lister):
    """For a file inside a pickle. It follows no calls, so files cannot nest without end."""

    def call(self, function: Any, arguments: tuple[Any, ...], depth: int = 0) -> Any:
        return Node()


def _rebuilt_tensor(name: str, arguments: tuple[Any, ...]) -> Tensor | None:
    """The tensor that a call makes from a storage. None if the function is not of that kind."""
    match name.removeprefix("torch._utils._rebuild_"):
        case "tensor" | "tensor_v2" | "tensor_v3" | "qtensor":
            typed, offset, shape, stride = arguments[:4]
            if name.endswith("_rebuild_tensor") and not (shape or typed.storage.size):
                shape, stride = (0,), (1,)  # up to torch 0.3 an empty tensor had no dimensions
            dtype = arguments[6] if name.endswith("v3") else typed.dtype
            tensor = viewing(typed.storage, dtype, shape, stride, typed.offset + offset)
            if name.endswith("qtensor"):
                tensor.oddity = "a quantized tensor"
                if len(arguments[4]) == 4:  # per channel
                    tensor.pairs += "scales", arguments[4][1], "zero_points", arguments[4][2]
                else:
                    tensor.arguments = arguments[4]  # its scale and zero point
            elif len(arguments) > 4:
                _set_flags(tensor, arguments[4], *arguments[7 if name.endswith("v3") else 6 :][:1])
            return tensor
        case "meta_tensor_no_storage":
            return viewing(None, arguments[0], arguments[1], arguments[2], 0)
        case "tensors.view":
            return viewing(arguments[0].storage, *arguments[1])
        case "tensors.empty":
            tensor = whole(Storage(0, arguments[1]), arguments[2])
            tensor.oddity = "an uninitialized tensor"
            return tensor
    return None


def _set_flags(tensor: Tensor, requires_grad: Any, bits: Any = None) -> None:
    tensor.flags = REQUIRES_GRAD * (requires_grad is True)
    pairs = bits.pairs[:6] if bits else []
    for bit, is_set in zip(pairs[::2], pairs[1::2]):
        if bit not in ("conj", "neg"):
            tensor.oddity = "a tensor with an unknown flag"
        elif is_set:
            tensor.flags |= CONJUGATE if bit == "conj" else NEGATIVE


def _set_class(value: Any, cls: Any, requires_grad: Any) -> Any:
    if isinstance(value, Tensor):
        value.flags |= REQUIRES_GRAD * (requires_grad is True) | PARAMETER * (cls == _PARAMETER)
        if cls != _PARAMETER:
            value.maker = made_by(cls).maker
    return value


def _sparse(parts: Any) -> Node:
    names = ["indices", "values"]
    if isinstance(parts[2], Tensor):
        names[:1] = "compressed_indices", "plain_indices"
    return Node(
        arguments=tuple(part for part in parts[:5] if isinstance(part, tuple)),  # its shape
        pairs=[value for pair in zip(names, parts) for value in pair],
        maker="torch._utils._rebuild_sparse_tensor",
    )
