"""The global random states: Python's, NumPy's, torch's and those of the devices in use."""

from __future__ import annotations

import contextlib
import importlib.util
import random
import sys
from collections.abc import Iterator, Mapping
from typing import Any

import torch

from .._compat import _torch
from ..errors import warn
from ..into.numpy_values import as_lists
from .state import StateParts

_HOST = ("python", "cpu", "numpy")


def captured(parts: StateParts) -> dict[str, Any]:
    """The states of the host, of devices with parameters, and of GPUs that have a context."""
    residents = _residents(parts)
    devices = set(map(torch.device, residents))
    if torch.cuda.is_initialized():
        indices = filter(_torch.has_context, range(torch.cuda.device_count()))
        devices |= {torch.device("cuda", index) for index in indices}
    states = _host_states()
    for device in devices:
        states[str(device)] = torch.get_device_module(device).get_rng_state(device)
    return {"random": states, "residents": residents}


def _host_states() -> dict[str, Any]:
    states: dict[str, Any] = {"python": random.getstate(), "cpu": torch.get_rng_state()}
    if numpy_random := sys.modules.get("numpy.random"):  # or else nobody has seeded it
        states["numpy"] = as_lists(numpy_random.get_state(legacy=False))
    return states


@contextlib.contextmanager
def preserving_host_states() -> Iterator[None]:
    """Takes back what the block draws on the host."""
    states = _host_states()
    try:
        yield
    finally:
        _set_host_states(states)


def _residents(parts: StateParts) -> dict[str, str]:
    """For each device that has parameters, the name of one. Where that parameter is at the restore
    shows which device takes over the random state."""
    first = {parameter.device: name for name, parameter in reversed(parts.parameters.items())}
    return {str(d): name for d, name in first.items() if d.type not in ("cpu", "meta")}


def _set_host_states(states: Mapping[str, Any]) -> None:
    if "python" in states:
        random.setstate(states["python"])
    if "cpu" in states:
        torch.set_rng_state(states["cpu"].cpu())
    if "numpy" in states and importlib.util.find_spec("numpy"):
        importlib.import_module("numpy.random").set_state(states["numpy"])


def put_back(parts: StateParts, extras: Mapping[str, Any]) -> None:
    _set_host_states(states := extras["random"])
    saved = [name for name in states if name not in _HOST]
    moves = _device_moves(parts, saved, extras.get("residents"))
    for name in sorted(saved, key=moves.__contains__):  # a state that moves is set last, to win
        _set_device_state(moves.get(name, name), states[name].cpu())


def _device_moves(
    parts: StateParts, saved: list[str], residents: Mapping[str, str] | None
) -> dict[str, str]:
    """For each saved device, the one of its kind on which its parameters now are."""
    if residents is None:  # version 1, in which only a single device leaves no doubt
        now = list(_residents(parts))
        moves = dict(zip(saved, now)) if len(saved) == len(now) == 1 else {}
    else:
        found = parts.find(list(residents.values()))
        moves = {old: str(found[name].device) for old, name in residents.items() if name in found}
    return {old: new for old, new in moves.items() if old.split(":")[0] == new.split(":")[0]}


def _set_device_state(name: str, state: torch.Tensor) -> None:
    kind, _, index = name.partition(":")
    module: Any = getattr(torch, kind, None)
    if not (module and module.is_available() and int(index or 0) < module.device_count()):
        warn(f"{name} does not exist here, so its random state is not restored.")
        return
    # Until it is initialised torch only queues the call, and lets an earlier `manual_seed` win.
    getattr(module, "init", int)()
    module.set_rng_state(state, torch.device(name))
