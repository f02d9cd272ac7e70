"""A mixin for skorch's `NeuralNet` and its subclasses."""

from __future__ import annotations

import copy
from typing import Any

import torch
from skorch import NeuralNet
from torch.overrides import TorchFunctionMode

from .. import Relocatable

__all__ = ["RelocatableNet"]

_HIDDEN = "cuda_dependent_attributes_"  # prefixes of what skorch moves to an inner pickle
_WITNESS = "__fastmove_device__"  # stored in pickles: it never changes


class RelocatableNet(Relocatable):
    """Goes before the net: `class Net(RelocatableNet, NeuralNetClassifier)`.

    The module and the optimizer are pickled with the rest of the net, so each is written once and
    callbacks stay linked to them. On loading, `device` names the device that the tensors went to.
    """

    # skorch sends a net to a worker as a copy. In shared memory, its fit would change this one.
    __fastmove_by_value__ = True

    def __init_subclass__(cls, **keywords: Any) -> None:
        super().__init_subclass__(**keywords)
        order = cls.__mro__
        if NeuralNet in order[: order.index(RelocatableNet)]:
            raise TypeError(f"RelocatableNet must come before the net in {cls.__name__}'s bases")

    def __getstate__(self) -> dict[str, Any]:
        # The other bases make the state from a twin, whose `_HIDDEN` is empty so that skorch moves
        # nothing to an inner pickle.
        twin = object.__new__(type(self))
        vars(twin).update(vars(self), **{_HIDDEN: []})
        state: Any = super(RelocatableNet, twin).__getstate__()  # type: ignore[misc]
        del state[_HIDDEN]
        if _HIDDEN in vars(self):
            state[_HIDDEN] = vars(self)[_HIDDEN]
        return {**state, _WITNESS: _witness(state)}

    def __setstate__(self, state: dict[str, Any]) -> None:
        state = dict(state)
        unset = _WITNESS in state and state["device"] is None
        witness = state.pop(_WITNESS, None)  # absent if the net was pickled without the mixin
        if witness is not None:
            state["device"] = _device_setting(state["device"], getattr(witness, "device", witness))
        # skorch would turn None, which tells it to leave tensors where they are, into the CPU.
        super().__setstate__({**state, "device": "cpu"} if unset else state)  # type: ignore[misc]
        if unset:
            vars(self)["device"] = None

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        state = self.__getstate__()
        twin = memo[id(self)] = object.__new__(type(self))
        with _CopyingOutputs():
            state = copy.deepcopy(state, memo)
        twin.__setstate__(state)
        return twin

    def __copy__(self) -> Any:
        """As in skorch, even a shallow copy has weights of its own."""
        return copy.deepcopy(self)


class _CopyingOutputs(TorchFunctionMode):
    """torch refuses to copy an output that a module has kept, which skorch's pickle accepted."""

    def __torch_function__(self, func: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch.Tensor.__deepcopy__ and not args[0].is_leaf:
            return args[0].detach().clone().requires_grad_()
        return func(*args, **(kwargs or {}))


def _witness(state: dict[str, Any]) -> torch.Tensor | torch.device | None:
    """What shows, once loaded, where the net's device went: a parameter on it, if there is one."""
    if state["device"] is None:
        return None
    device = torch.device(state["device"])
    modules = (value for value in state.values() if isinstance(value, torch.nn.Module))
    for module in (state.get("module_"), *modules):
        for parameter in module.parameters() if isinstance(module, torch.nn.Module) else ():
            place = parameter.device
            if place.type == device.type and device.index in (None, place.index):
                return parameter
    return device


def _device_setting(setting: Any, landed: torch.device) -> Any:
    """The setting as the user wrote it if that is still true, otherwise the new device."""
    device = torch.device("cuda", setting) if isinstance(setting, int) else torch.device(setting)
    if device.type == landed.type and device.index is None and landed.index is not None:
        device = torch.device(device.type, torch.get_device_module(device).current_device())
    if device == landed or device.type == landed.type == "cpu":
        return setting
    return landed if isinstance(setting, torch.device) else str(landed)
