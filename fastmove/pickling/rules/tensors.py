"""Tensors, parameters and storages."""

from __future__ import annotations

import inspect
import pickle
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import Parameter
from torch.nn.parameter import UninitializedTensorMixin  # type: ignore[attr-defined]
from torch.overrides import has_torch_function_unary

from ..._compat import _torch
from ..._wire import tensors as wire
from ...tensors.views import PARAMETER, REQUIRES_GRAD, View, shape_of, signs_of
from ...transfer import engine
from .context import SESSION, Context, Described, Description, Reduced
from .objects import amend, overrides, state_of
from .transients import slots_of, without_marked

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


def describe_in_python(tensor: Any) -> Described | None:
    """The storage and view of an exact Tensor or Parameter, if it is bare: dense, with no
    attributes. csrc/bare/reduce.cpp has the same function.

    Each question put to torch costs as much as copying a kilobyte, so it asks as few as it can.
    """
    dtype = tensor.dtype
    if (
        dtype not in _REAL_DTYPES
        or tensor.__dict__
        or tensor._backward_hooks
        or tensor._post_accumulate_grad_hooks
        or not (tensor.is_cpu or tensor.is_cuda)
        or _torch.signs(tensor)
        or (_HAS_NAMES and tensor.has_names())
    ):
        return None
    flags = tensor.requires_grad * REQUIRES_GRAD | (type(tensor) is not Tensor) * PARAMETER
    try:
        storage = tensor.untyped_storage()  # sparse tensors have none
        return storage, (dtype, shape_of(tensor), tensor.stride(), tensor.storage_offset(), flags)
    except RuntimeError:  # and nested ones have no shape
        return None


describe: Callable[[Any], Described | None] = describe_in_python
if engine.bare:
    describe = engine.bare.describer(
        Tensor, _REAL_DTYPES, _HAS_NAMES, has_torch_function_unary, {}, shape_of, _torch.signs
    )


def reduce_bare(tensor: Tensor, context: Context) -> Any:
    """The rule for an exact Tensor or Parameter, most of which are bare."""
    described = describe(tensor)
    return context.tensor(*described) if described else reduce_any(tensor, context)


def reduce_only_bare(tensor: Tensor, context: Context) -> Any:
    """Like `reduce_bare`, but leaves a tensor that is not bare to torch."""
    described = describe(tensor)
    return context.tensor(*described) if described else NotImplemented


BARE_RULES = reduce_bare, reduce_only_bare


def reduce_any(tensor: Tensor, context: Context) -> Any:
    """The rule for a tensor that is not bare: its data, then its class, then its attributes. For a
    file that stock torch should open, it uses torch's rebuild functions wherever they are exact."""
    cls = type(tensor)
    if _has_own_reduce(cls) or overrides(cls, Tensor, "__torch_dispatch__"):
        return _reduce_own_way(tensor, context)
    state = without_marked(tensor, _state(tensor), context)
    is_stock_lazy = cls in _LAZY_STATE and _LAZY_STATE[cls] == set(state or ())
    if context.for_torch and is_stock_lazy and not tensor.is_cuda:
        persistent = [state["persistent"]] if state else []
        return cls, (tensor.requires_grad, tensor.device, tensor.dtype, *persistent)
    with _torch.without_subclasses():
        _warn_of_hooks(tensor, context)
        requires_grad = tensor.requires_grad
    # torch passes the state as an argument, which cannot work if it leads back to the tensor.
    as_torch = context.for_torch and not context.meets_again(tensor)
    as_torch = as_torch and _torch_can_rebuild(cls, state, requires_grad)
    with _torch.without_subclasses():
        if cls in (Tensor, Parameter) and _is_view(tensor):
            flags = PARAMETER * (cls is Parameter) | REQUIRES_GRAD * requires_grad
            reduced = _reduce_view(tensor, flags, context)
        else:
            reduced = _reduce_cast(tensor, requires_grad, as_torch, context)
    return _with_arguments(reduced, state) if as_torch else _with_setter(reduced, state)


def _is_view(tensor: Any) -> bool:
    """Whether a storage, a shape and flags say all there is to say."""
    return (
        tensor.layout is torch.strided
        and not (tensor.is_quantized or tensor.is_nested or (_HAS_NAMES and tensor.has_names()))
        and (tensor.is_cpu or tensor.is_cuda or tensor.device.type in ("meta", "mps", "xpu"))
    )


def _reduce_view(tensor: Any, flags: int, context: Context) -> Reduced:
    flags |= signs_of(tensor)
    description = tensor.dtype, shape_of(tensor), tensor.stride(), tensor.storage_offset(), flags
    return context.tensor(tensor.untyped_storage(), description)


def _reduce_cast(tensor: Tensor, requires_grad: bool, as_torch: bool, context: Context) -> Reduced:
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
    if as_torch and cls is Parameter:
        return _torch.rebuild_parameter, (data, requires_grad, None)
    if as_torch:
        return _torch.rebuild_from_type_v2, (function, cls, arguments, _flag(requires_grad))
    return wire.cast, (cls, requires_grad, function, *arguments)


def _reduce_special(data: Tensor, context: Context) -> Reduced:
    """Sparse, quantized and nested tensors: torch takes them apart into bare ones."""
    function, arguments = _torch.reduce_ex_internal(data, context.protocol)
    if context.for_torch:
        return function, arguments
    if function is _torch.rebuild_sparse_tensor:
        return wire.sparse, arguments
    if function is _torch.rebuild_nested_tensor:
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
        reduced = context.stock_reduce(tensor)
    if isinstance(reduced, str):
        return reduced
    if reduced[0] is not _torch.rebuild_from_type_v2 or len(reduced) > 2:
        return amend(reduced, without_marked(tensor, state_of(reduced), context, reduced[1]))
    function, cls, arguments, state = reduced[1]
    if function in (_torch.rebuild_tensor_v2, _torch.rebuild_tensor_v3) and _has_no_memory(tensor):
        function, place = _torch.rebuild_wrapper_subclass, (*arguments[2:4], arguments[1])
        arguments = cls, tensor.dtype, *place, tensor.layout, tensor.device, tensor.requires_grad
    state = without_marked(tensor, state, context)
    in_cycle = context.meets_again(tensor)
    if function is _torch.rebuild_wrapper_subclass:
        _, dtype, size, strides, offset, layout, device, requires_grad = arguments
        if in_cycle or not context.for_torch:
            options = {"dtype": dtype, "strides": strides, "storage_offset": offset}
            options |= {"layout": layout, "requires_grad": requires_grad}
            return _with_setter((wire.wrapper, (SESSION, str(device), cls, size, options)), state)
        # As a name it is placed once, by torch's function, and not as a device value too.
        arguments = (*arguments[:6], str(device), requires_grad)
    elif in_cycle and not overrides(cls, Tensor, "__setstate__"):
        return _with_setter((reduced[0], (function, cls, arguments, {})), state)
    return reduced[0], (function, cls, arguments, state)


def _has_no_memory(tensor: Tensor) -> bool:
    """torch knows a wrapper by its null address, and so misses one with a storage offset, such as
    a gradient under FSDP2."""
    offset = tensor.storage_offset() * tensor.element_size()
    return bool(offset) and tensor.data_ptr() == offset


def _with_setter(reduced: Reduced, state: Any) -> Reduced:
    """Adds the state, to be set once the tensor exists. Its dicts are copied, because in a cycle
    the originals are in the memo already, and are still being filled when the state is set."""
    if state is None:
        return reduced
    parts = state if type(state) is tuple else [state]
    parts = [dict(part) if type(part) is dict else part for part in parts]
    state = tuple(parts) if type(state) is tuple else parts[0]
    return *reduced, state, None, None, wire.set_attributes


def _with_arguments(reduced: Reduced, state: Any) -> Reduced:
    """The form that torch writes, which its restricted unpickler accepts."""
    if state is None:
        return reduced
    function, arguments = reduced
    if function is _torch.rebuild_parameter:
        return _torch.rebuild_parameter_with_state, (*arguments, state)
    if function is _torch.rebuild_from_type_v2:
        return function, (*arguments[:3], _followed_by(state, arguments[3]))
    return _torch.rebuild_from_type_v2, (function, Tensor, arguments, state)


def _flag(requires_grad: bool) -> dict[str, bool]:
    """Set as an attribute, because torch would otherwise rebuild a subclass as a non-leaf."""
    return {"requires_grad": True} if requires_grad else {}


def _followed_by(state: Any, more: dict[str, Any]) -> Any:
    """The state with `more` set last: a subclass's `__torch_function__` may need the rest first."""
    if not more:
        return state
    if type(state) is tuple:
        return state[0], {**(state[1] or {}), **more}
    return {**(state or {}), **more}


def _torch_can_rebuild(cls: type[Tensor], state: Any, requires_grad: bool) -> bool:
    """Whether torch's functions give back this class and state. They set it with `setattr`."""
    if cls is not Parameter and issubclass(cls, Parameter):
        return False
    if overrides(cls, Tensor, "__setstate__"):
        return state is not None and not requires_grad
    parts = state if type(state) is tuple else [state]
    if any(inspect.isdatadescriptor(getattr(cls, str(name), None)) for name in parts[0] or ()):
        return False  # a property would get the value, or refuse it
    if cls is Parameter or (cls is Tensor and state is None):
        return True
    try:
        trial = _torch.make_subclass(cls, torch.empty(0, device="cpu"))
        _torch.set_obj_state(trial, _followed_by(state, _flag(requires_grad)))
    except Exception:
        return False
    with _torch.without_subclasses():
        return trial.requires_grad == requires_grad


def _state(tensor: Tensor) -> Any:
    """The tensor's attributes, or what its `__getstate__` gives. None if there are none."""
    cls = type(tensor)
    if not overrides(cls, Tensor, "__getstate__"):
        slots = slots_of(tensor)
        return (tensor.__dict__, slots) if slots else tensor.__dict__ or None
    state: Any = tensor.__getstate__()
    parts = state if type(state) is tuple and len(state) == 2 else [state]
    if not overrides(cls, Tensor, "__setstate__") and not all(
        part is None or isinstance(part, dict) for part in parts
    ):
        raise pickle.PicklingError(
            f"{cls.__name__}.__getstate__ returns no dict, so the tensor could not be loaded. "
            "Give the class a __setstate__"
        )
    return state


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
