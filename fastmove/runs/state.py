"""What a run needs in order to go on: state dicts, pending gradients and random states."""

from __future__ import annotations

import functools
import importlib.util
import operator
import random
import sys
from collections.abc import Iterator, Mapping, MutableMapping
from typing import Any

import torch
from torch.nn import Module
from torch.optim import Optimizer

from .. import _torch
from ..errors import warn
from ..into.names import renames
from ..into.targets import holds_targets, is_stateful
from .folder import KEY

State = MutableMapping[Any, Any]
Path = tuple[Any, ...]


def checked(state: Any) -> State:
    if is_stateful(state):
        return {"state": state}
    if not isinstance(state, MutableMapping):
        raise TypeError(
            f'the state is a {type(state).__name__}. Pass a dict, such as {{"model": model}}.'
        )
    if KEY in state:
        raise ValueError(f"the key {KEY!r} is fastmove's own. Give that part another name.")
    return state


def state_dicts(value: Any) -> Any:
    """What `load_into` takes back."""
    if is_stateful(value):
        return value.state_dict()
    if isinstance(value, torch.Generator):
        return value.get_state()
    if isinstance(value, torch.Tensor) or not holds_targets(value):
        return value
    if isinstance(value, Mapping):
        return {key: state_dicts(item) for key, item in value.items()}
    return [state_dicts(item) for item in value]


def parts(value: Any, path: Path = ()) -> Iterator[tuple[Path, Any]]:
    """The objects that are loaded in place."""
    if is_stateful(value) or isinstance(value, torch.Tensor):
        yield path, value
    elif isinstance(value, (Mapping, list, tuple)) and holds_targets(value):
        for key, item in value.items() if isinstance(value, Mapping) else enumerate(value):
            yield from parts(item, (*path, key))


def dotted(path: Path) -> str:
    return ".".join(map(str, path))


def parameters(state: State) -> dict[str, torch.Tensor]:
    """By name. Those that only an optimizer holds have their number in it."""
    found: dict[str, torch.Tensor] = {}
    for path, part in parts(state):
        if isinstance(part, Module):
            found.update(part.named_parameters(dotted(path)))
        elif isinstance(part, torch.Tensor) and part.is_leaf:
            found[dotted(path)] = part
    named = set(found.values())
    for path, part in parts(state):
        for number, parameter in enumerate(stepped_by(part)):
            if parameter not in named:
                found[dotted((*path, number))] = parameter
    return found


def stepped_by(part: Any) -> list[torch.Tensor]:
    groups = part.param_groups if isinstance(part, Optimizer) else ()
    return [parameter for group in groups for parameter in group["params"]]


def _fsdp_groups(state: State) -> Iterator[tuple[str, list[Any]]]:
    """FSDP2's groups of parameters, by the name of their module."""
    if not (fsdp := sys.modules.get("torch.distributed.fsdp")):
        return
    for path, part in parts(state):
        modules = part.named_modules(prefix=dotted(path)) if isinstance(part, Module) else ()
        for name, module in modules:
            if isinstance(module, fsdp.FSDPModule):
                own = module._get_fsdp_state()
                groups = getattr(own, "_fsdp_param_groups", None) or [own._fsdp_param_group]
                yield name, [group for group in groups if group]


def _unreduced(state: State) -> dict[str, Any]:
    """FSDP2's records of its parameters. Under `set_requires_gradient_sync(False)` the pending
    gradients are there, and not in `grad`."""
    return {
        f"{name}.{number}": record
        for name, groups in _fsdp_groups(state)
        for number, record in enumerate(each for group in groups for each in group.fsdp_params)
    }


def _half_reduced(state: State) -> dict[str, Any]:
    """The groups themselves, which hold them under HSDP's `set_requires_all_reduce(False)`."""
    return {
        f"{name}.{number}": group
        for name, groups in _fsdp_groups(state)
        for number, group in enumerate(groups)
    }


def _pending_in(record: Any) -> torch.Tensor | None:
    if record.unsharded_accumulated_grad is not None:
        return record.unsharded_accumulated_grad
    return getattr(getattr(record, "_unsharded_param", None), "grad", None)


def _uncast(state: State, dicts: dict[Any, Any]) -> dict[str, dict[Any, torch.Tensor]]:
    """What `Optimizer.load_state_dict` will round to its parameter's dtype, such as float32 moments
    of bfloat16 weights. They are the very tensors of `dicts`, and so are written once."""
    found: dict[str, dict[Any, torch.Tensor]] = {}
    for path, part in parts(state):
        saved = functools.reduce(operator.getitem, path, dicts)
        states = saved.get("state") if isinstance(saved, dict) else None
        for number, parameter in enumerate(stepped_by(part) if isinstance(states, dict) else ()):
            own = states.get(number) if states else None
            for key, value in own.items() if isinstance(own, dict) else ():
                if key != "step" and _differ_in_dtype(value, parameter):
                    found.setdefault(dotted((*path, number)), {})[key] = value
    return found


def _differ_in_dtype(value: Any, tensor: torch.Tensor) -> bool:
    return isinstance(value, torch.Tensor) and value.dtype != tensor.dtype


def _undo_casts(state: State, uncast: Mapping[str, Any]) -> None:
    for path, part in parts(state):
        for number, parameter in enumerate(stepped_by(part)):
            for key, value in uncast.get(dotted((*path, number)), {}).items():
                own = part.state.get(parameter, {})
                if _differ_in_dtype(own.get(key), value) and own[key].shape == value.shape:
                    own[key] = value.to(own[key].device)


def captured(state: State) -> dict[Any, Any]:
    """The tensors are the live ones."""
    dicts = {key: state_dicts(value) for key, value in state.items()}
    _refuse_without_data(dicts)
    named = parameters(state)
    pending = {name: _pending_in(record) for name, record in _unreduced(state).items()}
    sums = {name: group._partial_reduce_output for name, group in _half_reduced(state).items()}
    dicts[KEY] = {
        "gradients": {name: p.grad for name, p in named.items() if p.grad is not None},
        "unreduced": {name: grad for name, grad in pending.items() if grad is not None},
        "half_reduced": {name: grad for name, grad in sums.items() if grad is not None},
        "uncast": _uncast(state, dicts),
        # Last, because asking a data loader for its state can draw a seed.
        "random": _random_states({p.device for p in named.values()}),
    }
    return dicts


def _refuse_without_data(dicts: dict[Any, Any]) -> None:
    waiting: list[tuple[Path, Any]] = [((), dicts)]
    seen = set()
    while waiting:
        path, value = waiting.pop()
        if isinstance(value, torch.Tensor) and value.is_meta:
            raise ValueError(
                f"{dotted(path)} is on the meta device and has no data, so this checkpoint could "
                "not be restored. If the weights are offloaded, gather them before saving."
            )
        if isinstance(value, (Mapping, list, tuple)) and id(value) not in seen:
            seen.add(id(value))
            items = value.items() if isinstance(value, Mapping) else enumerate(value)
            waiting += (((*path, key), item) for key, item in items)


def resume(state: State, extras: Mapping[str, Any]) -> None:
    """Call it once the state dicts are loaded, with what was captured under `KEY`."""
    _undo_casts(state, extras.get("uncast", {}))
    named, records = parameters(state), _unreduced(state)
    gradients = _matched(extras["gradients"], named)
    for name, parameter in named.items():
        grad = gradients.get(name)
        dtype = getattr(parameter, "grad_dtype", parameter.dtype) if grad is not None else None
        parameter.grad = None if grad is None else grad.to(parameter.device, dtype)
    unreduced = _matched(extras["unreduced"], records)
    for name, record in records.items():
        if hasattr(record, "_unsharded_param"):
            record._unsharded_param.grad = None
        grad = unreduced.get(name)
        record.unsharded_accumulated_grad = None if grad is None else grad.to(record.device)
    groups = _half_reduced(state)
    sums = _matched(extras.get("half_reduced", {}), groups)
    for name, group in groups.items():
        group._partial_reduce_output = sums[name].to(group.device) if name in sums else None
    for _, part in parts(state):
        # torchdata's loader takes its state only when it is next used, and draws a seed then.
        if isinstance(part, torch.utils.data.DataLoader):
            part.state_dict()  # type: ignore[attr-defined]
    _set_random_states(extras["random"])


def _matched(given: Mapping[str, Any], wanted: Mapping[str, Any]) -> dict[str, Any]:
    names = renames(given, wanted)
    found = {names.get(name, name): value for name, value in given.items()}
    if lost := found.keys() - wanted.keys():
        raise RuntimeError(
            f"the checkpoint has a pending gradient for {min(lost)}, and the state has no place "
            "for it. Restore into what was saved, or load the weights alone with load_into."
        )
    return found


def _random_states(devices: set[torch.device]) -> dict[str, Any]:
    """Of the devices with parameters, and of the GPUs that already have a context."""
    if torch.cuda.is_initialized():
        indices = filter(_torch.has_context, range(torch.cuda.device_count()))
        devices |= {torch.device("cuda", index) for index in indices}
    states: dict[str, Any] = {"python": random.getstate(), "cpu": torch.get_rng_state()}
    if numpy_random := sys.modules.get("numpy.random"):  # or else nobody has seeded it
        states["numpy"] = _without_arrays(numpy_random.get_state(legacy=False))
    for device in devices:
        if device.type not in ("cpu", "meta"):
            states[str(device)] = torch.get_device_module(device).get_rng_state(device)
    return states


def _without_arrays(value: Any) -> Any:
    """`weights_only` refuses them."""
    if isinstance(value, dict):
        return {key: _without_arrays(item) for key, item in value.items()}
    return value.tolist() if hasattr(value, "tolist") else value


def _set_random_states(states: Mapping[str, Any]) -> None:
    for name, state in states.items():
        if name == "python":
            random.setstate(state)
        elif name == "cpu":
            torch.set_rng_state(state.cpu())
        elif name == "numpy":
            if importlib.util.find_spec("numpy"):
                importlib.import_module("numpy.random").set_state(state)
        else:
            _set_device_state(name, state.cpu())


def _set_device_state(name: str, state: torch.Tensor) -> None:
    kind, _, index = name.partition(":")
    module: Any = getattr(torch, kind, None)
    if not (module and module.is_available() and int(index or 0) < module.device_count()):
        warn(f"{name} does not exist here, so its random state is not restored.")
        return
    # Otherwise torch puts this off, and then lets an earlier `manual_seed` win.
    getattr(module, "init", int)()
    module.set_rng_state(state, torch.device(name))
