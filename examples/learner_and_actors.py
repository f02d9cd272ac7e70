"""A learner trains without pause, while two actors pick up each version of its weights.

Run it with `python examples/learner_and_actors.py`. It uses a GPU if there is one.
"""

from __future__ import annotations

import multiprocessing
import zlib
from multiprocessing.queues import Queue
from typing import Any

import torch
from torch import nn

import fastmove

STEPS = 20


def make_model() -> nn.Module:
    return nn.Sequential(nn.Linear(64, 256), nn.ReLU(), nn.Linear(256, 8))


def fingerprint(model: nn.Module) -> int:
    """It changes with any bit of any weight."""
    weights = torch.cat([weight.detach().cpu().flatten() for weight in model.parameters()])
    return zlib.crc32(bytes(weights.view(torch.uint8).tolist()))


def act(name: str, versions: Queue[Any]) -> None:
    model, seen = make_model(), 0
    for step, expected, snapshot in iter(versions.get, None):
        with snapshot:
            snapshot.restore_into(model)
        if fingerprint(model) != expected:
            raise SystemExit(f"{name}: the weights are not those of step {step}")
        seen += 1
    print(f"{name} picked up {seen} versions, each exactly one step's.", flush=True)


def learn() -> None:
    context = multiprocessing.get_context("spawn")
    queues = {name: context.Queue(maxsize=2) for name in ("Actor 1", "Actor 2")}
    actors = [context.Process(target=act, args=pair) for pair in queues.items()]
    for actor in actors:
        actor.start()

    device = "cuda" if torch.cuda.is_available() else "cpu"
    model = make_model().to(device)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for step in range(1, STEPS + 1):
        model(torch.randn(32, 64, device=device)).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()
        # A queue pickles later, on a thread. By then the weights have changed, unlike the snapshot.
        message = step, fingerprint(model), fastmove.snapshot(model.state_dict(), shared=True)
        for queue in queues.values():
            queue.put(message, timeout=120)

    for queue in queues.values():
        queue.put(None, timeout=120)
    for actor in actors:  # they fetch each snapshot from this process, which has to outlive that
        actor.join()
    raise SystemExit(any(actor.exitcode for actor in actors))


if __name__ == "__main__":
    learn()
