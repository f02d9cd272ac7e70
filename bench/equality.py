"""Checks a result against the object that it came from."""

from __future__ import annotations

import ctypes
from collections.abc import Mapping
from typing import Any

import torch

from .machine import has_real_gpu

_memcmp = ctypes.CDLL(None).memcmp
_memcmp.argtypes = ctypes.c_void_p, ctypes.c_void_p, ctypes.c_size_t


class WrongResultError(AssertionError):
    pass


def check(result: Any, expected: Any, device: str | None = None, where: str = "result") -> None:
    """Tensors must be copies, on `device` or else on the device of their originals."""
    if isinstance(expected, torch.Tensor):
        equal = isinstance(result, torch.Tensor) and _same_tensor(result, expected, device)
    elif isinstance(expected, torch.nn.Module | torch.optim.Optimizer):
        if equal := type(result) is type(expected):
            check(result.state_dict(), expected.state_dict(), device, where)
    elif isinstance(expected, Mapping):
        if equal := isinstance(result, Mapping) and result.keys() == expected.keys():
            for key, value in expected.items():
                check(result[key], value, device, f"{where}[{key!r}]")
    else:
        equal = result == expected
    if not equal:
        raise WrongResultError(f"{where} differs from the original")


def _same_tensor(result: torch.Tensor, expected: torch.Tensor, device: str | None) -> bool:
    place = torch.device(device) if device else expected.device
    if (result.dtype, result.shape, result.device) != (expected.dtype, expected.shape, place):
        return False
    if result.data_ptr() == expected.data_ptr():
        return False
    if expected.is_cuda and has_real_gpu():
        return torch.equal(result.to(expected.device), expected)
    result, expected = result.cpu().contiguous(), expected.cpu().contiguous()
    return not _memcmp(result.data_ptr(), expected.data_ptr(), expected.nbytes)
