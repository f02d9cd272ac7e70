"""The objects that are measured."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch

from . import models
from .machine import has_real_gpu

Builder = Callable[[int, str], Any]


@dataclass
class Workload:
    name: str
    obj: Any
    device: str
    shrink: int = 1

    @property
    def title(self) -> str:
        return BUILDERS[self.name][0]

    @cached_property
    def tensors(self) -> list[torch.Tensor]:
        return list(tensors_in(self.obj))

    @cached_property
    def nbytes(self) -> int:
        return sum(tensor.nbytes for tensor in self.tensors)

    @cached_property
    def is_state_dict(self) -> bool:
        return isinstance(self.obj, dict) and all(map(torch.is_tensor, self.obj.values()))

    @property
    def on_gpu(self) -> bool:
        return self.device != "cpu"


def tensors_in(obj: Any) -> Iterator[torch.Tensor]:
    if isinstance(obj, torch.Tensor):
        yield obj
    elif isinstance(obj, torch.nn.Module | torch.optim.Optimizer):
        yield from tensors_in(obj.state_dict())
    elif isinstance(obj, dict):
        for value in obj.values():
            yield from tensors_in(value)


def _state(
    shapes: models.Shapes, device: str, dtype: torch.dtype = torch.float32
) -> dict[str, torch.Tensor]:
    maker = device if has_real_gpu() else "cpu"  # a simulated device runs no kernels
    return {
        name: torch.rand(shape, dtype=dtype, device=maker).to(device)
        for name, shape in shapes.items()
    }


def uniform(count: int, nbytes: int, device: str) -> dict[str, torch.Tensor]:
    return _state({f"t{i}": (nbytes // 4,) for i in range(count)}, device)


def _gpt2(shrink: int, device: str) -> Any:
    return _state(models.gpt2_shapes() if shrink == 1 else models.gpt2_shapes(8, 1, 99), device)


def _7b(shrink: int, device: str) -> Any:
    shapes = models.llama_shapes() if shrink == 1 else models.llama_shapes(8, 16, 1)
    return _state(shapes, device, torch.bfloat16)


def _mixed(shrink: int, device: str) -> Any:
    count = max(400 // shrink, 8)
    return _state({f"t{i}": (512 if i % 4 else 250_000,) for i in range(count)}, device)


def _resnet50(shrink: int, device: str) -> Any:
    return (models.resnet50() if shrink == 1 else models.resnet50(2, (1, 1))).to(device)


def _module(shrink: int, device: str) -> Any:
    layers = (torch.nn.Linear(32, 32) for _ in range(max(500 // shrink, 2)))
    return torch.nn.Sequential(*layers).to(device)


def _history(shrink: int, device: str) -> Any:
    rows = [{"step": i, "loss": 1 / (i + 1), "lr": 0.001} for i in range(30_000 // shrink)]
    return {"model": uniform(2, 4096, device), "history": rows}


BUILDERS: dict[str, tuple[str, Builder]] = {
    "gpt2": ("GPT-2 small", _gpt2),
    "mixed": ("400 mixed tensors", _mixed),
    "small": ("10,000 tensors of 4 KiB", lambda s, d: uniform(10_000 // s, 4096, d)),
    "resnet50": ("ResNet-50 as a module", _resnet50),
    "trainer": (
        "a trainer with Adam state",
        lambda s, d: models.trainer(*((512, 32) if s == 1 else (8, 2)), d),
    ),
    "one": ("one tensor of 4 KiB", lambda s, d: uniform(1, 4096, d)),
    "history": ("a history of 30,000 small dicts", _history),
    "2gb": ("64 tensors of 32 MiB", lambda s, d: uniform(64, (32 << 20) // s**2, d)),
    "7b": ("7B parameters in bf16", _7b),
    "module-1k": ("a module with 1,000 small tensors", _module),
    # Its heat makes its own objects.
    "sweep": ("tensors of one size", lambda s, d: {}),
    "512mib": ("one tensor of 512 MiB", lambda s, d: uniform(1, (512 << 20) // s, d)),
}


def build(name: str, shrink: int = 1, device: str = "cpu") -> Workload:
    torch.manual_seed(0)
    return Workload(name, BUILDERS[name][1](shrink, device), device, shrink)
