"""Restoring any object's state, and the repairs that modules need afterwards."""

from __future__ import annotations

import importlib
import inspect
import operator
from collections.abc import Callable, Iterable
from typing import Any, TypeVar

import torch
from torch.nn.utils import parametrizations
from torch.utils.hooks import RemovableHandle

from .._compat import _torch
from ..errors import warn

T = TypeVar("T")


def same(value: T) -> T:
    return value


def blank(cls: type[T]) -> T:
    return cls.__new__(cls)


def named(module: str, name: str) -> Any:
    return operator.attrgetter(name)(importlib.import_module(module))


def blank_named(module: str, name: str) -> Any:
    return blank(named(module, name))


def run(obj: object, steps: Iterable[tuple[Any, ...]]) -> None:
    """A state setter: each step is a function of the object, then its other arguments."""
    for function, *arguments in steps:
        function(obj, *arguments)


def set_state(obj: Any, state: Any) -> None:
    """What an unpickler does with a state."""
    if hasattr(type(obj), "__setstate__"):
        obj.__setstate__(state)
        return
    attributes, slots = state if isinstance(state, tuple) else (state, None)
    if attributes:
        set_attributes(obj, attributes)
    for name, value in (slots or {}).items():
        setattr(obj, name, value)


def set_attributes(obj: object, attributes: dict[str, Any]) -> None:
    obj.__dict__.update(attributes)


def reserve_hook_ids(owner: object, highest: int) -> None:
    """Hook ids count from zero in each process, and a new hook replaces one with its id."""
    RemovableHandle.next_id = max(RemovableHandle.next_id, highest + 1)


def reparametrize(module: torch.nn.Module, names: Iterable[str]) -> None:
    _torch.inject_new_class(module)
    for name in names:
        _torch.inject_property(module, name)


def weight_norm_hook(name: str) -> Callable[..., None]:
    """The local function that weight_norm registers, taken from a throwaway module."""
    module = torch.nn.Module()
    module.register_parameter(name, torch.nn.Parameter(torch.ones(1, 1, device="cpu")))
    (hook,) = parametrizations.weight_norm(module, name)._load_state_dict_pre_hooks.values()
    return hook


def construct(cls: Callable[..., T], keywords: dict[str, Any]) -> T:
    """The settings of a compiled module, whose keywords another version of torch may not know.

    They decide how it is compiled and not what it computes, so it is loaded without those.
    """
    known = inspect.signature(cls).parameters
    for name, value in keywords.items():
        if name not in known and value is not None and value is not False:  # those mean "not set"
            warn(
                f"a compiled module was saved with the setting {name}, which torch "
                f"{torch.__version__} does not have, so it is loaded without it. To set it anew, "
                "call torch.compile on the module's _orig_mod."
            )
    return cls(**{name: value for name, value in keywords.items() if name in known})
