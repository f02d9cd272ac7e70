"""The three one-line changes against stock, on a GPU if there is one. Needs no download."""

import pickle
import statistics
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import nn

import fastmove


class StockPolicy(nn.Module):
    def __init__(self, layers: nn.Module) -> None:
        super().__init__()
        self.layers = layers


class Policy(fastmove.Module):  # was: nn.Module
    def __init__(self, layers: nn.Module) -> None:
        super().__init__()
        self.layers = layers


def usual_time(trip: Callable[[], Any], expected: dict[str, torch.Tensor]) -> float:
    """The median in a loop, without the first trip, which has to grow the heap."""
    seconds = []
    for _ in range(4):
        start = time.perf_counter()
        copy = trip()
        seconds.append(time.perf_counter() - start)
        for name, tensor in expected.items():
            assert copy[name].device == tensor.device and copy[name].cpu().equal(tensor.cpu())
        del copy
    return statistics.median(seconds[1:])


def main() -> None:
    device = "cuda" if torch.cuda.is_available() else "cpu"
    layers = nn.Sequential(*(nn.Linear(1024, 1024) for _ in range(24))).to(device)
    state = layers.state_dict()

    def as_module(cls: type[nn.Module]) -> Any:
        return pickle.loads(pickle.dumps(cls(layers), protocol=5)).layers.state_dict()

    def as_bytes(module: Any) -> Any:
        return module.loads(module.dumps(state))

    def as_file(module: Any) -> Any:
        with tempfile.TemporaryDirectory() as folder:
            module.save(state, Path(folder) / "policy.pt")
            return module.load(Path(folder) / "policy.pt")

    print(f"{'One round trip, after this change':36}{'stock':>10}{'fastmove':>11}")
    for change, trip, sides in (
        ("class Policy(fastmove.Module)", as_module, (StockPolicy, Policy)),
        ("from fastmove import pickle", as_bytes, (pickle, fastmove.pickle)),
        ("fastmove.save, fastmove.load", as_file, (torch, fastmove)),
    ):
        old, new = (usual_time(lambda t=trip, s=side: t(s), state) for side in sides)
        print(f"  {change:34}{old * 1e3:7.0f} ms{new * 1e3:8.0f} ms{old / new:7.1f}x")
    size = sum(tensor.nbytes for tensor in state.values())
    print(f"Each time, {size / 1e6:.0f} MB on {device} came back unchanged.")
    print("The first line is plain pickle with protocol=5, where fastmove.Module gains most.")


if __name__ == "__main__":
    main()
