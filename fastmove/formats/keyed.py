"""Unpickling a graph in torch's dialect, wherever the bytes of its storages are kept."""

from __future__ import annotations

import collections
import functools
import inspect
import io
import pickle
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Protocol

import torch
from torch import _weights_only_unpickler as restricted

from .._wire.tensors import typed_storage
from ..errors import damaged
from ..tensors.placement import Placement
from ..tensors.table import Contents, Table
from . import limits
from .scan import scan, storage_dtype
from .substitutes import Substitutes, follow_devices, placing_wrappers, substituting

_validate_sparse: Any = torch._utils._validate_loaded_sparse_tensors
_VALIDATION_TAKES_TRUST = "weights_only" in inspect.signature(_validate_sparse).parameters


class Store(Protocol):
    """Allocates and fills the storages with these keys."""

    def __call__(self, keys: list[str], table: Table, placement: Placement, /) -> Contents: ...


@dataclass
class Trust:
    weights_only: bool
    pickle_module: Any = pickle
    keywords: dict[str, Any] = field(default_factory=dict)  # for the unpickler

    def check_keywords(self) -> None:
        """Not every file reaches an unpickler, and a misspelt argument must not go unnoticed."""
        if self.keywords:
            module = restricted if self.weights_only else self.pickle_module
            try:
                module.Unpickler(io.BytesIO(), **self.keywords)
            except TypeError as error:
                raise TypeError(
                    f"load() passes {', '.join(self.keywords)} on to the unpickler, which says: "
                    f"{error}. Check the spelling."
                ) from None


def load(
    graph: bytes, name: str, store: Store, placement: Placement, trust: Trust, file_bytes: int = 0
) -> Any:
    """`file_bytes` sets the limits under `weights_only`."""
    found = scan(graph)
    table = found.table
    if (overrun := table.first_overrun()) is not None:
        raise damaged(name, f"a tensor reaches past the end of record data/{found.keys[overrun]}")
    plain = found.plain and found.globals <= restricted._get_allowed_globals().keys()
    if plain and trust.pickle_module is pickle:
        with placement:
            tensors = store(found.keys, table, placement).tensors()
        return _PlainUnpickler(graph, tensors).load()

    substitutes = Substitutes(placement, graph.__contains__)
    with placement:  # not yet with torch's per-thread state: `progress` may switch greenlets
        contents = store(found.keys, Table(table.sizes, table.locations), placement)
    storages = _Storages(name, store, placement)
    storages.ready = {key: contents.storage(i) for i, key in enumerate(found.keys)}
    del contents
    with substitutes.loading():
        unpickler = _unpickler(graph, trust, substitutes, name, file_bytes)
        unpickler.persistent_load = storages.load
        result = _run(unpickler, trust, name)
        _validate_sparse(
            **({"weights_only": trust.weights_only} if _VALIDATION_TAKES_TRUST else {})
        )
        storages.check_unchanged()
        if trust.weights_only and b"torch\ndevice\n" in graph:
            result = follow_devices(result, placement)
    return result


def rehearse(graph: bytes, name: str, file_bytes: int) -> None:
    """Checks the limits for a pickle that torch is going to load itself, on unfilled storages."""

    def blank(saved: Any) -> Any:
        if saved[0] != "storage":
            return saved[1]  # the legacy format gives a module's class with its source
        dtype = torch.uint8 if saved[1] is torch.UntypedStorage else saved[1].dtype
        size = min(saved[4] * torch._utils._element_size(dtype), file_bytes)
        return storages.setdefault(saved[2], typed_storage(torch.UntypedStorage(size), dtype))

    storages: dict[str, torch.TypedStorage] = {}
    unpickler = limits.Unpickler(io.BytesIO(graph), file_bytes, name, encoding="utf-8")
    unpickler.persistent_load = blank  # type: ignore[method-assign]
    unchecked = torch._utils._sparse_tensors_to_validate
    count = len(unchecked)
    try:
        with placing_wrappers(Placement("cpu")):
            unpickler.load()
    except limits.TooLargeError:
        raise
    except Exception:
        pass  # torch is about to report it
    finally:
        del unchecked[count:]


class _PlainUnpickler(pickle.Unpickler):
    """For a plain graph, whose tensors have been built already."""

    def __init__(self, graph: bytes, tensors: list[torch.Tensor]) -> None:
        super().__init__(io.BufferedReader(io.BytesIO(graph), 1 << 16))  # it can peek
        take = iter(tensors).__next__
        self._globals: dict[str, Callable[..., Any]] = {
            "OrderedDict": collections.OrderedDict,
            "_rebuild_parameter": lambda data, grad, _: torch.nn.Parameter(data, grad),
            "_rebuild_tensor_v2": lambda *_: take(),
            "_rebuild_tensor_v3": lambda *_: take(),
        }

    def find_class(self, module: str, name: str) -> Any:
        return self._globals.get(name)  # storage classes and dtypes have served their purpose

    persistent_load = staticmethod(len)  # type: ignore[assignment]


def _unpickler(
    graph: bytes, trust: Trust, substitutes: Substitutes, name: str, file_bytes: int
) -> Any:
    file = io.BufferedReader(io.BytesIO(graph), 1 << 16)
    keywords = {"encoding": "utf-8", **trust.keywords}
    if trust.weights_only:
        return limits.Unpickler(file, file_bytes, name, **keywords)

    unpickler = _for_checkpoints(trust.pickle_module.Unpickler)(file, **keywords)
    unpickler.substitutes = substitutes
    return unpickler


@functools.lru_cache(maxsize=16)
def _for_checkpoints(base: Any) -> Any:
    parent = substituting(base)

    def find_class(self: Any, module: str, name: str) -> Any:
        if module.startswith("torch") and name != "UntypedStorage" and storage_dtype(name):
            return torch.serialization.StorageType(name)  # the real classes warn when used
        return parent.find_class(
            self, "torch._tensor" if module == "torch.tensor" else module, name
        )

    return type("Unpickler", (parent,), {"find_class": find_class})


def _run(unpickler: Any, trust: Trust, name: str) -> Any:
    try:
        return unpickler.load()
    except pickle.UnpicklingError as error:
        if not trust.weights_only or type(error) is not pickle.UnpicklingError:
            raise
        raise pickle.UnpicklingError(
            f"Weights only load failed for {name}: {error}\nIf you trust the file, pass "
            "weights_only=False, which lets it run any code."
        ) from None
    except EOFError:
        raise damaged(name, "its pickle ends early") from None


class _Storages:
    """Answers persistent ids as torch does."""

    def __init__(self, name: str, store: Store, placement: Placement) -> None:
        self._name = name
        self._store = store
        self._placement = placement
        self.ready: dict[str, torch.UntypedStorage] = {}
        self._given: dict[str, tuple[torch.TypedStorage, int]] = {}

    def load(self, saved: Any) -> torch.TypedStorage:
        if type(saved) is not tuple or len(saved) != 5 or _text(saved[0]) != "storage":
            raise damaged(self._name, "its pickle refers to something other than a storage")
        _, kind, key, location, count = saved
        dtype = torch.uint8 if kind is torch.UntypedStorage else kind.dtype
        if type(key) is not str or type(count) is not int or type(location) not in (str, bytes):
            raise damaged(self._name, "its pickle describes a storage wrongly")
        if key in self._given and self._given[key][1]:  # empty ones may change their dtype
            return self._given[key][0]
        size = count * torch._utils._element_size(dtype)
        storage = self.ready.get(key)
        if storage is None or storage.nbytes() != size:  # one that the scan did not understand
            table = Table([size], [_text(location)])
            storage = self._store([key], table, self._placement).storage(0)
        self._given[key] = typed_storage(storage, dtype), storage.nbytes()
        return self._given[key][0]

    def check_unchanged(self) -> None:
        """A view that is too large grows a storage. torch's storages cannot grow, so it refuses."""
        for key, (typed, size) in self._given.items():
            if typed._untyped_storage.nbytes() > size:
                raise damaged(self._name, f"a tensor reaches past the end of record data/{key}")


def _text(value: object) -> str:
    return value.decode("ascii") if isinstance(value, bytes) else str(value)
