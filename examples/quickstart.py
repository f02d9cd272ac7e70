"""The three one-line changes, on a GPU if there is one. Needs no download."""

import pickle as stock_pickle
import tempfile
import timeit
from pathlib import Path

import torch
from torch import nn

import fastmove
from fastmove import pickle  # was: import pickle


class Policy(fastmove.Module):  # was: nn.Module
    def __init__(self) -> None:
        super().__init__()
        self.layers = nn.Sequential(*(nn.Linear(1024, 1024) for _ in range(24)))

    def forward(self, observation: torch.Tensor) -> torch.Tensor:
        return self.layers(observation)


def main() -> None:
    device = "cuda" if torch.cuda.is_available() else "cpu"
    policy = Policy().to(device)
    state = policy.state_dict()

    with fastmove.map_location("cpu"):
        copies = [stock_pickle.loads(stock_pickle.dumps(policy)).state_dict()]
    copies.append(pickle.loads(pickle.dumps(state), map_location="cpu"))
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "policy.pt"
        fastmove.save(state, path)  # was: torch.save
        copies += fastmove.load(path, "cpu"), torch.load(path, "cpu")
    for copy in copies:
        assert all(torch.equal(copy[name], tensor.cpu()) for name, tensor in state.items())

    size = sum(tensor.nbytes for tensor in state.values())
    print(f"{size / 1e6:.0f} MB on {device} came back unchanged. One round trip takes:")
    for name, module in (("pickle", stock_pickle), ("fastmove.pickle", pickle)):
        seconds = min(timeit.repeat(lambda m=module: m.loads(m.dumps(state)), number=1, repeat=3))
        print(f"  {name:16} {seconds * 1e3:6.1f} ms")


if __name__ == "__main__":
    main()
