"""Tensors, storages and generators."""

from __future__ import annotations

import functools
from collections.abc import Callable
from contextvars import ContextVar
from typing import Any

import torch

from .._compat import _torch
from ..errors import damaged, warn
from ..tensors.table import Allocation
from ..tensors.views import View
from .session import Session

# What the graph of the record being loaded refers to by number.
numbered: ContextVar[tuple[list[torch.Tensor], Allocation]] = ContextVar("fastmove.numbered")


def tensor_number(index: int) -> torch.Tensor:
    return numbered.get()[0][index]


def storage_number(index: int) -> torch.UntypedStorage:
    return numbered.get()[1].storage(index)


def view(storage: Any, description: tuple[Any, ...]) -> torch.Tensor:
    storage = _untyped(storage)
    decoded, reach = _decoded(*description)
    if reach > storage.nbytes():
        raise damaged("the pickle", "a tensor reaches past the end of its storage")
    return decoded.over(storage)


@functools.lru_cache(maxsize=1024)
def _decoded(*description: Any) -> tuple[View, int]:
    """A model has many tensors of each shape."""
    decoded = View.decode(*description)
    return decoded, decoded.reach()


def _untyped(storage: Any) -> torch.UntypedStorage:
    return getattr(storage, "_untyped_storage", storage)  # a checkpoint's storages are typed


def typed_storage(storage: Any, dtype: torch.dtype) -> torch.TypedStorage:
    return torch.TypedStorage(wrap_storage=_untyped(storage), dtype=dtype, _internal=True)


def cast(
    cls: type[torch.Tensor], requires_grad: bool, build: Callable[..., torch.Tensor], *args: Any
) -> torch.Tensor:
    """The tensor that `build` returns, as a leaf of class `cls`, without running its `__new__`."""
    tensor = build(*args)
    if cls is torch.Tensor:
        return tensor.requires_grad_(requires_grad)
    return _torch.make_subclass(cls, tensor, requires_grad)


def sparse(layout: torch.layout, parts: tuple[Any, ...]) -> torch.Tensor:
    """Unlike torch's function, it does not keep the tensor alive in a list of those to check."""
    # Without a device, these would move the parts to torch's default one.
    how = {"device": parts[0].device, "check_invariants": False}
    if layout == torch.sparse_coo:
        *arguments, coalesced = parts
        return torch.sparse_coo_tensor(*arguments, is_coalesced=coalesced, **how)
    return torch.sparse_compressed_tensor(*parts, layout=layout, **how)


def nested(buffer: torch.Tensor, *shapes: list[Any]) -> torch.Tensor:
    """The shapes are lists because they belong on the CPU wherever the tensors go."""
    columns = (torch.tensor(shape, dtype=torch.int64, device="cpu") for shape in shapes)
    return _torch.nested_view_from_buffer(buffer, *columns).detach()


def wrapper(
    session: Session, location: str, cls: type[torch.Tensor], size: Any, options: dict[str, Any]
) -> torch.Tensor:
    device = session.placement.device(location)
    return _torch.make_wrapper_subclass(cls, size, device=device, **options)


def empty(session: Session, location: str, dtype: torch.dtype) -> torch.Tensor:
    return torch.empty(0, dtype=dtype, device=session.placement.device(location))


def set_attributes(tensor: torch.Tensor, state: Any) -> None:
    if type(tensor).__setstate__ is not torch.Tensor.__setstate__:
        tensor.__setstate__(state)
        return
    attributes, slots = state if isinstance(state, tuple) else (state, None)
    tensor.__dict__.update(attributes or {})
    for name, value in (slots or {}).items():
        setattr(tensor, name, value)


def generator(session: Session, name: str, seed: int, state: bytes) -> torch.Generator:
    result = torch.Generator(session.placement.follow(name, always=True))
    if result.device.type == name.partition(":")[0]:
        return result.set_state(torch.tensor(list(state), dtype=torch.uint8, device="cpu"))
    warn(
        f"a torch.Generator from {name} is loaded onto {result.device}, where its stream of random "
        f"numbers cannot continue. It starts again from its seed, {seed}."
    )
    return result.manual_seed(seed)
