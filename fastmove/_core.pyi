"""The compiled engine. csrc/bindings.cpp has the contracts."""

from collections.abc import Callable, Sequence
from typing import Any

SOURCE_HASH: str
FILE_BITS: int | None
PRECISIONS: tuple[str, ...]

class Options:
    def __init__(
        self, chunk_bytes: int, threads: int, kernel: bool, huge: bool, direct: bool | None, /
    ) -> None: ...

class Crc32:
    def __init__(self, update: int, combine: int, /) -> None: ...

class Span:
    def __init__(self, address: int, size: int, owner: object, /) -> None: ...
    def __buffer__(self, flags: int, /) -> memoryview: ...
    @property
    def owner(self) -> object: ...

class Warming:
    def __init__(self, address: int, size: int, owner: object, options: Options, /) -> None: ...

class HeapWarming:
    def __init__(self, size: int, /) -> None: ...

class Lease:
    def __init__(self, size: int, options: Options, /) -> None: ...
    @property
    def address(self) -> int: ...

class Mapping:
    def __init__(self, descriptor: int, size: int, options: Options, /) -> None: ...
    @property
    def address(self) -> int: ...

class Capture:
    def __init__(
        self,
        addresses: Sequence[int],
        sizes: Sequence[int],
        devices: Sequence[int],
        offsets: Sequence[int],
        size: int,
        streams: dict[int, int],
        options: Options,
        deferred: int,
        into: Mapping | None,
        /,
    ) -> None: ...
    @property
    def address(self) -> int: ...
    def contiguous_from(self, offset: int, /) -> int: ...
    def pass_to_children(self) -> bool: ...
    def upload(
        self,
        addresses: Sequence[int],
        sizes: Sequence[int],
        devices: Sequence[int],
        offsets: Sequence[int],
        streams: dict[int, int],
        options: Options,
        /,
    ) -> None: ...
    def hold_back(self, streams: dict[int, int], /) -> None: ...
    def wait(self) -> None: ...

class Uploader:
    def __init__(self, options: Options, /) -> None: ...
    def push(self, device: int, stream: int, to: int, source: int, size: int, /) -> None: ...
    def finish(self) -> None: ...

_Unary = Callable[[Any], Any]

class _Bare:
    """The native path for bare tensors. csrc/bare has the contracts."""

    def describer(
        self,
        plain: type,
        dtypes: frozenset[Any],
        has_names: bool,
        has_mode: _Unary,
        known: dict[bytes, Any],
        shape_of: _Unary,
        signs: _Unary,
        /,
    ) -> _Unary: ...
    def row_adder(
        self,
        views: dict[Any, Any],
        numbers: dict[Any, int],
        tensor_views: list[int],
        tensor_storages: list[int],
        tensor_number: object,
        /,
    ) -> _Unary: ...
    def key_adder(
        self,
        precedents: dict[Any, Any],
        numbers: dict[Any, int],
        sizes: list[int],
        ids: dict[Any, Any],
        rebuild_tensor: object,
        rebuild_parameter: object,
        call_class: type,
        /,
    ) -> _Unary: ...
    def reducer(
        self,
        in_python: _Unary,
        rules: dict[type, Any],
        bare_rules: tuple[Any, ...],
        describe: _Unary,
        context: object,
        shortcut: _Unary | None,
        /,
    ) -> _Unary: ...
    def identifier(self, in_python: _Unary, cls: type, ids: dict[Any, Any], /) -> _Unary: ...
    def has_shim(self) -> bool: ...
    def allocate(
        self, views: list[int | None], sizes: list[int], locations: list[str], make: _Unary, /
    ) -> tuple[list[Any], list[int]]: ...

bare: _Bare | None  # None on the pure engine

def move(
    writing: bool,
    addresses: Sequence[int],
    sizes: Sequence[int],
    devices: Sequence[int],
    offsets: Sequence[int],
    streams: dict[int, int],
    medium: int | list[int] | Callable[[int, int, int], int] | None,
    base: int,
    length: int | None,
    gap_contents: int,
    seal_distance: int,
    crc: Crc32 | None,
    options: Options,
    progress: Callable[[int], object] | None,
    uncached: bool,
    is_private: bool,
    conversions: Sequence[int],
    /,
) -> list[int]: ...
def scan(pickle: bytes, is_legacy: bool, /) -> tuple[Any, ...]: ...
def only_for(types: tuple[type, ...], hook: Callable[[Any], Any], /) -> Callable[[Any], Any]: ...
def new_bytes(size: int, options: Options, /) -> tuple[bytes, int]: ...
def copy_out(storage: Any, fresh: bytes, /) -> None: ...
def copy_to(address: int, data: bytes, /) -> None: ...
def address_of(buffer: Any, /) -> int: ...
def any_pinned(addresses: Sequence[int], /) -> bool: ...
def driver_info() -> tuple[str, int]: ...
def copy_counts() -> tuple[int, int, int]: ...
def latest_refusal() -> str: ...
def empty_pool() -> None: ...
def pool_usage() -> tuple[int, int, int]: ...
