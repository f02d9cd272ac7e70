"""The structure of real models, with random weights. Nothing is downloaded or evaluated."""

from __future__ import annotations

import torch
from torch import nn

Shapes = dict[str, tuple[int, ...]]


def gpt2_shapes(width: int = 768, layers: int = 12, vocabulary: int = 50257) -> Shapes:
    shapes: Shapes = {"wte.weight": (vocabulary, width), "wpe.weight": (1024, width)}
    block = {
        "ln_1": (width,),
        "attn.c_attn": (width, 3 * width),
        "attn.c_proj": (width, width),
        "ln_2": (width,),
        "mlp.c_fc": (width, 4 * width),
        "mlp.c_proj": (4 * width, width),
    }
    parts = {f"h.{i}.{name}": shape for i in range(layers) for name, shape in block.items()}
    for name, shape in {**parts, "ln_f": (width,)}.items():
        shapes[f"{name}.weight"], shapes[f"{name}.bias"] = shape, shape[-1:]
    return shapes


def llama_shapes(width: int = 4096, hidden: int = 11008, layers: int = 32) -> Shapes:
    shapes: Shapes = {"embed": (32000, width), "norm": (width,), "head": (32000, width)}
    for i in range(layers):
        shapes |= {f"{i}.{name}": (width, width) for name in "qkvo"}
        shapes |= {f"{i}.{name}": (hidden, width) for name in ("gate", "up")}
        shapes |= {f"{i}.down": (width, hidden), f"{i}.ln1": (width,), f"{i}.ln2": (width,)}
    return shapes


def shaped_like(state: dict[str, torch.Tensor]) -> nn.Module:
    """A tree of modules with these keys, shapes and devices. Its values are not initialised."""
    root = nn.Module()
    for key, tensor in state.items():
        module, (*path, leaf) = root, key.split(".")
        for name in path:
            if not hasattr(module, name):
                module.add_module(name, nn.Module())
            module = getattr(module, name)
        module.register_parameter(leaf, nn.Parameter(torch.empty_like(tensor)))
    return root


def _convolution(inputs: int, outputs: int, size: int) -> list[nn.Module]:
    return [nn.Conv2d(inputs, outputs, size, bias=False), nn.BatchNorm2d(outputs)]


def resnet50(width: int = 64, depths: tuple[int, ...] = (3, 4, 6, 3)) -> nn.Module:
    """ResNet-50's tree of modules, parameters and buffers: 320 tensors."""
    layers, inputs = [*_convolution(3, width, 7), nn.ReLU(), nn.MaxPool2d(3)], width
    for stage, depth in enumerate(depths):
        inner, blocks = width << stage, []
        for index in range(depth):
            block = [
                *_convolution(inputs, inner, 1),
                *_convolution(inner, inner, 3),
                *_convolution(inner, 4 * inner, 1),
                nn.ReLU(),
            ]
            if index == 0:
                block.append(nn.Sequential(*_convolution(inputs, 4 * inner, 1)))
            blocks.append(nn.Sequential(*block))
            inputs = 4 * inner
        layers.append(nn.Sequential(*blocks))
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Linear(inputs, 1000))


def trainer(width: int, depth: int, device: str) -> dict[str, object]:
    model = nn.Sequential(*(nn.Linear(width, width) for _ in range(depth))).to(device)
    optimizer = torch.optim.Adam(model.parameters())
    # Set directly, because simulated devices cannot run `step()`.
    for parameter in model.parameters():
        moments = {k: torch.rand(parameter.shape).to(device) for k in ("exp_avg", "exp_avg_sq")}
        optimizer.state[parameter] = {"step": torch.tensor(100.0), **moments}
    return {"model": model, "optimizer": optimizer, "epoch": 3}
