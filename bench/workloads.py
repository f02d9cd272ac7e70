"""The objects that are measured."""

from __future__ import annotations

import random
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch

from . import models
from .equality import check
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
        if isinstance(self.obj, Series):
            return self.obj.count * self.obj.tensor_bytes
        return sum(tensor.nbytes for tensor in self.tensors)

    @cached_property
    def is_state_dict(self) -> bool:
        return isinstance(self.obj, dict) and all(map(torch.is_tensor, self.obj.values()))

    @property
    def is_weights_only(self) -> bool:
        return self.is_state_dict or self.name == "extras"

    @property
    def on_gpu(self) -> bool:
        return self.device != "cpu"


class Series:
    """A dict of tensors that is too large to keep: each is made anew from its number."""

    def __init__(self, count: int, tensor_bytes: int) -> None:
        self.count, self.tensor_bytes = count, tensor_bytes
        self.base = torch.rand(tensor_bytes // 4)

    def items(self) -> Iterator[tuple[str, torch.Tensor]]:
        return ((f"t{i}", self.base + i) for i in range(self.count))

    def check(self, state: dict[str, torch.Tensor]) -> None:
        check(list(state), [f"t{i}" for i in range(self.count)])
        expected = torch.empty_like(self.base)
        for i, tensor in enumerate(state.values()):
            check(tensor, torch.add(self.base, i, out=expected))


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


def _plain(shrink: int, device: str) -> Any:
    draw = random.Random(0).random
    return [{"id": i, "name": f"row {draw()}", "x": draw()} for i in range(25_000 // shrink)]


def _extras(shrink: int, device: str) -> Any:
    rows = _plain(shrink * 5 // 3, device)
    state = uniform(max(100 // shrink, 2), 4096, device)
    return {"model": state, "history": rows, "tags": {"best"}, "device": torch.device("cpu")}


def _history(shrink: int, device: str) -> Any:
    rows = [{"step": i, "loss": 1 / (i + 1), "lr": 0.001} for i in range(30_000 // shrink)]
    return {"model": uniform(2, 4096, device), "history": rows}


def download(name: str) -> tuple[Any, str]:
    """A real model's class and folder."""
    import transformers
    from huggingface_hub import snapshot_download

    transformers.logging.disable_progress_bar()
    repository, kind = {
        "smollm2": ("HuggingFaceTB/SmolLM2-135M", transformers.AutoModelForCausalLM),
        "whisper": ("openai/whisper-tiny", transformers.AutoModelForSpeechSeq2Seq),
    }[name]
    return kind, snapshot_download(repository, allow_patterns=["*config.json", "model.safetensors"])


def _pretrained(name: str) -> Any:
    """Copied, since the kernel does not drop the pages of a file that is mapped."""
    kind, folder = download(name)
    return {key: value.clone() for key, value in kind.from_pretrained(folder).state_dict().items()}


BUILDERS: dict[str, tuple[str, Builder]] = {
    "gpt2": ("GPT-2 small", _gpt2),
    "mixed": ("400 mixed tensors", _mixed),
    "small": ("10,000 tensors of 4 KiB", lambda s, d: uniform(10_000 // s, 4096, d)),
    "few": ("400 tensors of 4 KiB", lambda s, d: uniform(max(400 // s, 2), 4096, d)),
    "roots": ("10,000 Relocatables of one tensor", lambda s, d: uniform(10_000 // s, 4096, d)),
    "resnet50": ("ResNet-50 as a module", _resnet50),
    "trainer": (
        "a trainer with Adam state",
        lambda s, d: models.trainer(*((512, 32) if s == 1 else (8, 2)), d),
    ),
    "one": ("one tensor of 4 KiB", lambda s, d: uniform(1, 4096, d)),
    "extras": ("100 small tensors beside 1 MB of plain data", _extras),
    "history": ("a history of 30,000 small dicts", _history),
    "plain": ("25,000 dicts, no tensors", _plain),
    "plain-bytes": (
        "16 MB of bytes, no tensors",
        lambda s, d: [random.Random(0).randbytes(16_000_000 // s)],
    ),
    "buffers": ("100 MiB in one piece", lambda s, d: uniform(1, (100 << 20) // s, d)),
    "5gb": ("100 tensors of 50 MB", lambda s, d: Series(100, 50_000_000 // s)),
    "100k": ("100,000 tensors of 4 KiB", lambda s, d: Series(100_000 // s, 4096)),
    "7b": ("7B parameters in bf16", _7b),
    "module-1k": ("a module with 1,000 small tensors", _module),
    "smollm2": ("SmolLM2-135M", lambda s, d: _pretrained("smollm2")),
    "whisper": ("whisper-tiny", lambda s, d: _pretrained("whisper")),
    # The heats of these two make their own objects.
    "distilgpt2": ("distilgpt2 with Adam state", lambda s, d: {}),
    "sweep": ("tensors of one size", lambda s, d: {}),
    "1gib": ("one tensor of 1 GiB", lambda s, d: uniform(1, (1 << 30) // s, d)),
}


def build(name: str, shrink: int = 1, device: str = "cpu") -> Workload:
    torch.manual_seed(0)
    return Workload(name, BUILDERS[name][1](shrink, device), device, shrink)
