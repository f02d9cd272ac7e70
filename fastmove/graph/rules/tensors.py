"""Tensors, parameters and storages."""

from __future__ import annotations

import pickle
from typing import Any

import torch
from torch import Tensor
from torch.nn import Parameter
from torch.nn.parameter import UninitializedTensorMixin  # type: ignore[attr-defined]

from ..._wire import marks
from ..._wire import tensors as wire
from ...transfer.views import CONJUGATE, NEGATIVE, PARAMETER, REQUIRES_GRAD, View
from ..context import SESSION, Context, Description, Reduced
from ..walk import may_lead_back
from .objects import amend, overrides, slots_of, state_of

_REAL_DTYPES = frozenset(
    dtype
    for name, dtype in vars(torch).items()
    if isinstance(dtype, torch.dtype) and not (dtype.is_complex or name.startswith("q"))
)
_STOCK_REDUCERS = (Tensor, Parameter, UninitializedTensorMixin, object)
# What their constructors restore, so that a lazy module's state dict needs no fastmove.
_LAZY_STATE: dict[type, set[str]] = {
    torch.nn.UninitializedParameter: set(),
    torch.nn.UninitializedBuffer: {"persistent", "_is_buffer"},
}
_HAS_NAMES = hasattr(Tensor, "has_names")


def reduce_storage(storage: torch.UntypedStorage, context: Context) -> Reduced:
    return context.storage(storage)


def reduce_typed_storage(storage: torch.TypedStorage, context: Context) -> Reduced:
    # Wrappers come and go, but the untyped storage keeps its identity, and so its sharing.
    return wire.typed_storage, (context.handle(storage._untyped_storage), storage.dtype)


def check_reach(storage: torch.UntypedStorage, description: Description) -> None:
    needed = View(*description).reach()
    if needed > storage.nbytes():
        raise pickle.PicklingError(
            f"the tensor needs {needed:,} bytes and its storage has {storage.nbytes():,}. "
            "The storage was freed or shrunk, as sharded training does: gather it first"
        )


def reduce_plain(tensor: Any, context: Context) -> Reduced:
    """The hot path: an exact Tensor or Parameter, dense and with nothing attached.

    Each question put to torch costs as much as copying a kilobyte, so it asks as few as it can.
    """
    dtype = tensor.dtype
    if (
        dtype not in _REAL_DTYPES
        or tensor.__dict__
        or tensor._backward_hooks
        or tensor._post_accumulate_grad_hooks
        or not (tensor.is_cpu or tensor.is_cuda)
        or tensor.is_neg()
        or (_HAS_NAMES and tensor.has_names())
    ):
        return reduce_any(tensor, context)
    flags = tensor.requires_grad * REQUIRES_GRAD | (type(tensor) is not Tensor) * PARAMETER
    try:
        storage = tensor.untyped_storage()  # sparse tensors have none
        description = dtype, tensor.shape, tensor.stride(), tensor.storage_offset(), flags
    except RuntimeError:  # and nested ones have no shape
        storage = None
    return reduce_any(tensor, context) if storage is None else context.tensor(storage, description)


def reduce_any(tensor: Tensor, context: Context) -> Any:
    cls = type(tensor)
    if _has_own_reduce(cls) or overrides(cls, Tensor, "__torch_dispatch__"):
        return _reduce_own_way(tensor, context)
    state = marks.blank_out(_state(tensor), marks.marked(tensor))
    if (
        context.for_torch
        and cls in _LAZY_STATE
        and _LAZY_STATE[cls] == set(state)
        and not tensor.is_cuda
    ):
        persistent = [state["persistent"]] if state else []
        return cls, (tensor.requires_grad, tensor.device, tensor.dtype, *persistent)
    with torch._C.DisableTorchFunctionSubclass():
        _warn_of_hooks(tensor, context)
        requires_grad = tensor.requires_grad
        if cls in (Tensor, Parameter) and _is_view(tensor):
            flags = PARAMETER * (cls is Parameter) | REQUIRES_GRAD * requires_grad
            reduced = _reduce_view(tensor, flags, context)
        else:
            reduced = _reduce_cast(tensor, requires_grad, context)
    return _with_attributes(reduced, tensor, state, context)


def _is_view(tensor: Any) -> bool:
    """Whether a storage, a shape and flags say all there is to say."""
    return (
        tensor.layout is torch.strided
        and not (tensor.is_quantized or tensor.is_nested or (_HAS_NAMES and tensor.has_names()))
        and (tensor.is_cpu or tensor.is_cuda or tensor.device.type in ("meta", "mps", "xpu"))
    )


def _reduce_view(tensor: Any, flags: int, context: Context) -> Reduced:
    if tensor.is_conj():
        flags |= CONJUGATE
    if tensor.is_neg():
        flags |= NEGATIVE
    description = tensor.dtype, tensor.shape, tensor.stride(), tensor.storage_offset(), flags
    return context.tensor(tensor.untyped_storage(), description)


def _reduce_cast(tensor: Tensor, requires_grad: bool, context: Context) -> Reduced:
    """Builds the bare data, then gives it its class."""
    cls = type(tensor)
    data = tensor.detach()
    if isinstance(tensor, UninitializedTensorMixin):
        function, arguments = wire.empty, (SESSION, str(data.device), data.dtype)
    elif _is_view(data):
        function, arguments = _reduce_view(data, 0, context)
    else:
        function, arguments = _reduce_special(data, context)
    if cls is Tensor and not requires_grad:
        return function, arguments
    if context.for_torch and not issubclass(cls, Parameter):
        state = {"requires_grad": True} if requires_grad else {}
        if not overrides(cls, Tensor, "__setstate__"):
            return torch._tensor._rebuild_from_type_v2, (function, cls, arguments, state)
    if context.for_torch and cls is Parameter:
        return torch._utils._rebuild_parameter, (data, requires_grad, None)
    return wire.cast, (cls, requires_grad, function, *arguments)


def _reduce_special(data: Tensor, context: Context) -> Reduced:
    """Sparse, quantized and nested tensors: torch takes them apart into plain ones."""
    function, arguments = data._reduce_ex_internal(context.protocol)
    if context.for_torch:
        return function, arguments
    if function is torch._utils._rebuild_sparse_tensor:
        return wire.sparse, arguments
    if function is torch._utils._rebuild_nested_tensor:
        return wire.nested, (arguments[0], *(shape.tolist() for shape in arguments[1:]))
    return function, arguments


def _reduce_own_way(tensor: Tensor, context: Context) -> Any:
    """Subclasses that pickle themselves, and wrappers whose data are their attributes."""
    own = _has_own_reduce(type(tensor))
    if not own:
        reduced: Any = Tensor.__reduce_ex__(tensor, context.protocol)
    elif _definer(type(tensor), "__reduce_ex__") in _STOCK_REDUCERS:
        reduced = tensor.__reduce__()  # Tensor.__reduce_ex__ would never call it
    else:
        reduced = context.usual(tensor)
    if isinstance(reduced, str):
        return reduced
    names = marks.marked(tensor)
    if reduced[0] is not torch._tensor._rebuild_from_type_v2 or len(reduced) > 2:
        return amend(reduced, marks.blank_out(state_of(reduced), names))
    function, cls, arguments, state = reduced[1]
    state = marks.blank_out(state, names)
    if function is torch._utils._rebuild_wrapper_subclass:
        _, dtype, size, strides, offset, layout, device, requires_grad = arguments
        if not context.for_torch or may_lead_back(state, tensor):
            options = {"dtype": dtype, "strides": strides, "storage_offset": offset}
            options |= {"layout": layout, "requires_grad": requires_grad}
            bare = wire.wrapper, (SESSION, str(device), cls, size, options)
            return _with_attributes(bare, tensor, state, context)
        # As a name it is placed once, by torch's function, and not as a device value too.
        arguments = (*arguments[:6], str(device), requires_grad)
    elif not overrides(cls, Tensor, "__setstate__") and may_lead_back(state, tensor):
        return reduced[0], (function, cls, arguments, {}), state, None, None, wire.set_attributes
    return reduced[0], (function, cls, arguments, state)


def _with_attributes(reduced: Reduced, tensor: Tensor, state: Any, context: Context) -> Reduced:
    if not state:
        return reduced
    function, arguments = reduced
    # torch passes the state as an argument, which cannot work if it leads back to the tensor.
    if context.for_torch and function is not wire.cast and not may_lead_back(state, tensor):
        if function is torch._utils._rebuild_parameter:
            return torch._utils._rebuild_parameter_with_state, (*arguments, state)
        if function is not torch._tensor._rebuild_from_type_v2:
            return torch._tensor._rebuild_from_type_v2, (function, Tensor, arguments, state)
        if isinstance(state, dict):
            return function, (*arguments[:3], {**arguments[3], **state})
    return function, arguments, state, None, None, wire.set_attributes


def _state(tensor: Tensor) -> Any:
    if overrides(type(tensor), Tensor, "__getstate__"):
        return tensor.__getstate__()
    slots = slots_of(tensor)
    return (tensor.__dict__, slots) if slots else tensor.__dict__


def _definer(cls: type, method: str) -> type:
    """The class that defines a method, passing over the mixin's, which only forwards."""
    definers = (base for base in cls.__mro__ if method in vars(base))
    return next(base for base in definers if not base.__module__.startswith("fastmove."))


def _has_own_reduce(cls: type) -> bool:
    return any(_definer(cls, m) not in _STOCK_REDUCERS for m in ("__reduce_ex__", "__reduce__"))


def _warn_of_hooks(tensor: Tensor, context: Context) -> None:
    for hooks in (tensor._backward_hooks, tensor._post_accumulate_grad_hooks):
        for hook in hooks.values() if hooks else ():
            if not hasattr(hook, "__torch_unserializable__"):
                context.warn(
                    f"the gradient hook {getattr(hook, '__qualname__', type(hook).__name__)} of a "
                    "tensor is not saved. Register it again after loading, and decorate it with "
                    "torch.utils.hooks.unserializable_hook to silence this warning."
                )
