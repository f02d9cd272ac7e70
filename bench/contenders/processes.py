"""A model's weights into another process, and to another rank."""

from __future__ import annotations

import contextlib
import multiprocessing
import os
import zlib
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

import fastmove

from .. import models, workloads
from ..equality import check
from ..plans import EACH, SHARING
from ..workloads import Workload
from .base import Contender, Step

_held: dict[str, Any] = {}  # in the other process: its state, and a model of that shape


def digest(state: dict[str, torch.Tensor]) -> dict[str, int]:
    return {key: zlib.crc32(tensor.numpy()) for key, tensor in state.items()}


def _set_up(name: str, shrink: int) -> None:
    _held["state"] = workloads.build(name, shrink).obj
    _held["model"] = models.shaped_like(_held["state"])


def _take(weights: Any) -> None:
    if isinstance(weights, fastmove.Snapshot):
        weights.restore_into(_held["model"])
    else:
        _held["model"].load_state_dict(weights)


def _digest_and_wipe() -> dict[str, int]:
    found = digest(state := _held["model"].state_dict())
    for tensor in state.values():
        tensor.zero_()
    return found


@contextlib.contextmanager
def _other_process(workload: Workload, pools: list[ProcessPoolExecutor]) -> Iterator[None]:
    with ProcessPoolExecutor(1, multiprocessing.get_context("forkserver")) as pool:
        pool.submit(_set_up, workload.name, workload.shrink).result()
        pools[:] = [pool]
        yield


def hand_over(workload: Workload, directory: Path) -> list[Contender]:
    """From the call until the other process's model has the weights."""
    state, pools = workload.obj, list[ProcessPoolExecutor]()
    around, expected = partial(_other_process, workload, pools), digest(state)
    ways = {
        "fastmove": partial(fastmove.snapshot, state, shared=True),
        SHARING: lambda: {key: tensor.clone() for key, tensor in state.items()},
    }

    def hand(capture: Callable[[], Any]) -> None:
        pools[0].submit(_take, capture()).result()

    return [
        Contender(
            "ours" if name == "fastmove" else "peer",
            Step("hand-over", name, partial(hand, capture)),
            (Step(None, name, lambda _: pools[0].submit(_digest_and_wipe).result()),),
            lambda found: check(sorted(found.items()), sorted(expected.items())),
            around=around,
        )
        for name, capture in ways.items()
    ]


def _join(store: str, rank: int) -> None:
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    dist.init_process_group("gloo", init_method=f"file://{store}", rank=rank, world_size=2)


def _each(state: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    """The receiver is told the shapes for nothing, and only has to allocate."""
    if dist.get_rank() == 0:
        state = {key: torch.empty_like(tensor) for key, tensor in state.items()}
    for tensor in state.values():
        dist.broadcast(tensor, 1)
    return state


def _whole(state: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    return fastmove.broadcast(state if dist.get_rank() == 1 else None, 1)


def _send(way: Callable[[Any], Any]) -> None:
    way(_held["state"])


def broadcast(workload: Workload, directory: Path) -> list[Contender]:
    """On two gloo ranks. This process receives, so the peak memory is the receiver's."""
    pools, store = list[ProcessPoolExecutor](), str(directory / "store")

    @contextlib.contextmanager
    def ranks() -> Iterator[None]:
        with _other_process(workload, pools):
            joining = pools[0].submit(_join, store, 1)
            _join(store, 0), joining.result()
            yield
            pools[0].submit(dist.destroy_process_group).result(), dist.destroy_process_group()

    def receive(way: Callable[[Any], Any], _: object) -> Any:
        sending = pools[0].submit(_send, way)
        received = way(workload.obj)
        sending.result()
        return received

    return [
        Contender(
            "ours" if name == "fastmove" else "peer",
            Step(None, name, lambda: None),
            (Step("broadcast", name, partial(receive, way)),),
            partial(check, expected=workload.obj),
            around=ranks,
        )
        for name, way in (("fastmove", _whole), (EACH, _each))
    ]
