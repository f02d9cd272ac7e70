"""A tensor as a view of a storage: describing one, and building one."""

from __future__ import annotations

import itertools
import math
import operator
import pickle
from typing import Any, NamedTuple

import torch

from .._compat import _torch

# Stored in pickles: the values never change.
REQUIRES_GRAD = 1
CONJUGATE = 2
NEGATIVE = 4
PARAMETER = 8

MAX_DIMENSIONS = 256


class View(NamedTuple):
    dtype: torch.dtype
    size: tuple[int, ...]
    stride: tuple[int, ...]
    offset: int
    flags: int

    def reach(self) -> int:
        """The bytes of storage that it needs."""
        if 0 in self.size:
            return 0
        last = self.offset + sum((n - 1) * step for n, step in zip(self.size, self.stride))
        return (last + 1) * self.dtype.itemsize

    def encode(self) -> tuple[Any, ...]:
        """The view as plain values, in new tuples so that no pickler's memo has met them."""
        name = str(self.dtype).removeprefix("torch.")
        return name, (*self.size,), (*self.stride,), self.offset, self.flags

    @staticmethod
    def decode(dtype: str, size: Any, stride: Any, offset: int, flags: int) -> View:
        numbers = (*size, *stride, offset, flags)
        if len(size) != len(stride) or not all(type(n) is int and 0 <= n < 2**63 for n in numbers):
            raise ValueError("a tensor has an impossible shape")
        own = dtype_named(dtype)
        has_gradient = own.is_floating_point or own.is_complex
        if (flags & CONJUGATE and not own.is_complex) or (
            flags & REQUIRES_GRAD and not has_gradient
        ):
            raise ValueError(f"a tensor of {own} has a flag that it cannot have")
        return View(own, tuple(size), tuple(stride), offset, flags)

    @staticmethod
    def contiguous(dtype: torch.dtype, size: tuple[int, ...]) -> View:
        steps = itertools.accumulate((max(n, 1) for n in size[:0:-1]), operator.mul, initial=1)
        return View(dtype, size, tuple(steps)[::-1] if size else (), 0, 0)

    def has_usual_strides(self) -> bool:
        """Whether the strides are `torch.empty`'s. Contiguity allows others on axes of length
        one."""
        step = 1
        for n, own in zip(self.size[::-1], self.stride[::-1]):
            if own != step:
                return False
            step *= n
        return True

    def over(self, storage: torch.UntypedStorage) -> torch.Tensor:
        tensor = torch.empty(0, dtype=self.dtype, device=storage.device)
        return self.with_flags(tensor.set_(storage, self.offset, self.size, self.stride))

    def with_flags(self, tensor: torch.Tensor) -> torch.Tensor:
        """Applies the flags to a fresh tensor."""
        flags = self.flags
        if flags & CONJUGATE:
            _torch.set_conj(tensor, True)
        if flags & NEGATIVE:
            _torch.set_neg(tensor, True)
        if flags & PARAMETER and type(tensor) is not torch.nn.Parameter:
            return _torch.make_subclass(torch.nn.Parameter, tensor, bool(flags & REQUIRES_GRAD))
        if flags & REQUIRES_GRAD:
            tensor.requires_grad = True
        return tensor


def shape_of(tensor: torch.Tensor) -> tuple[int, ...]:
    """The shape as ints. Inside `torch.jit.trace`, `tensor.shape` holds tensors of the trace."""
    if torch.jit.is_tracing():  # type: ignore[attr-defined]
        return tuple(torch.ops.aten.size.default(tensor))
    return tensor.shape


def signs_of(tensor: torch.Tensor) -> int:
    """The flags that torch has set on a tensor in place of conjugating or negating its elements.

    It asks as stock pickle does, because `is_conj` and `is_neg` give up the GIL. A busy thread then
    keeps it for milliseconds, and a daemon thread that wants it back at exit aborts the process.
    """
    signs = _torch.signs(tensor)
    return CONJUGATE * ("conj" in signs) | NEGATIVE * ("neg" in signs)


def dtype_named(name: str) -> torch.dtype:
    dtype = vars(torch).get(name)
    if not isinstance(dtype, torch.dtype):
        raise pickle.UnpicklingError(
            f"torch {torch.__version__} has no dtype {name!r}. Upgrade torch."
        )
    return dtype


def checked_shape(shape: Any) -> tuple[int, ...]:
    """A shape from a file as a tuple. Raises ValueError if no tensor could have it."""
    if not (
        isinstance(shape, (tuple, list))
        and len(shape) <= MAX_DIMENSIONS
        and all(type(n) is int and 0 <= n < 1 << 63 for n in shape)
        and math.prod(shape) < 1 << 63
    ):
        raise ValueError("a tensor has an impossible shape")
    return tuple(shape)
