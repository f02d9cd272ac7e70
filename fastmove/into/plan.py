"""All that a load into a target will do, collected before anything is changed."""

from __future__ import annotations

import collections
import enum
from collections.abc import Callable, Iterable, Mapping, MutableMapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch

from ..errors import listed
from ..reading.deferred import Deferred, Stored

# For a parameter that a module's own code did not load from its own key: the full names of the
# entries that it got instead. There are none if that is not known.
Moves = dict[torch.Tensor, list[str]]
# By an optimizer's id, a function from its saved entry to the state dict that it is to load. It is
# called after the modules are loaded, when their moves are known.
Arrangers = Mapping[int, Callable[[Any], Any]]


class Stage(enum.IntEnum):
    """The order of the steps that follow the writes."""

    WEIGHTS = enum.auto()  # modules and tensors
    OPTIMIZERS = enum.auto()  # which look at their parameters
    OBJECTS = enum.auto()  # all others that are loaded in place
    ITEMS = enum.auto()  # that are replaced
    CONTAINERS = enum.auto()  # which take those


class Keys(NamedTuple):
    missing_keys: list[Any]
    unexpected_keys: list[Any]

    def __repr__(self) -> str:
        if not any(self):
            return "<All keys matched successfully>"
        return f"Keys(missing_keys={self.missing_keys}, unexpected_keys={self.unexpected_keys})"


class Pair(NamedTuple):
    """A tensor of the target, and the entry of a state that is meant for it, if that is known.

    If the bytes go straight in, the entry becomes the tensor itself, which `load_state_dict` then
    copies onto itself at no cost. Otherwise the entry is read onto `device`.
    """

    tensor: torch.Tensor
    state: MutableMapping[Any, Any] | None = None
    key: Any = None
    device: torch.device = torch.device("cpu")
    is_replaced: bool = False  # `load_state_dict` puts the entry in its place, and does not copy


class Slot(NamedTuple):
    """A tensor of the target by its full name, and the checkpoint's entry for it, if any."""

    name: str
    tensor: torch.Tensor
    entry: Any = None
    is_guess: bool = False  # the entry only stands in for one that a hook may find
    is_loose: bool = False  # it is an item of a container, and not of a module
    adapts: bool = False  # it may take the entry's dtype, and come apart from what it overlaps
    is_view: bool = False  # it is loose, and known to be another tensor's memory

    def are_floats(self) -> bool:
        return self.tensor.is_floating_point() and self.entry.is_floating_point()


class Trial(NamedTuple):
    """A module whose own code may yet refuse the state."""

    module: torch.nn.Module
    custom: list[torch.nn.Module]  # the parts of it that have such code
    load: Callable[[], object]


@dataclass
class Plan:
    deferred: Deferred
    strict: bool
    is_exact: bool = False  # all tensors adapt to their entries, as when a run is restored
    fresh: set[torch.Tensor] = field(default_factory=set)  # were on the meta device until now
    moves: Moves | None = None  # if it is given, each module adds to it when it is loaded
    arrangers: Arrangers = field(default_factory=dict)
    target: Any = None
    keywords: tuple[str, ...] = ()  # which of `select` and `rename` an error may suggest
    select: tuple[Any, ...] = ()  # the caller's, which advice has to add to
    is_renamed: bool = False  # whether the caller passed `rename`
    # The parameters that, after `rename`, have another position than their entries.
    displaced: set[torch.Tensor] = field(default_factory=set)
    errors: list[str] = field(default_factory=list)
    rounded: list[str] = field(default_factory=list)  # tensors too narrow for their entries
    suspects: set[Stored] = field(default_factory=set)  # whose writes may have overflowed
    keys: Keys = field(default_factory=lambda: Keys([], []))
    # All tensors that have an entry or are on the meta device, to be checked against each other.
    slots: list[Slot] = field(default_factory=list)
    moments: list[Slot] = field(default_factory=list)  # optimizer state, by its parameter
    modules: list[torch.nn.Module] = field(default_factory=list)  # at any depth
    pairs: list[Pair] = field(default_factory=list)  # in the order in which they are written
    # Values that others get to see, and so must be real: on a device, or as `load` gives them.
    to_materialize: list[tuple[Any, torch.device | None]] = field(default_factory=list)
    trials: list[Trial] = field(default_factory=list)  # they go first, and can be rolled back
    steps: dict[Stage, list[Callable[[], object]]] = field(
        default_factory=lambda: collections.defaultdict(list)
    )

    def note(self, path: str, missing: Iterable[Any], unexpected: Iterable[Any]) -> None:
        for keys, more in zip(self.keys, (missing, unexpected)):
            keys += (f"{path}{key}" if path else key for key in more)

    def refuse_names(self, path: str, missing: list[Any], unexpected: list[Any]) -> None:
        for kind, keys in (("Missing", missing), ("Unexpected", unexpected)):
            if keys and self.strict:
                names = [f"{path}{key}" if path else key for key in keys]
                self.errors.append(f"{kind} key(s) in state_dict: {listed(names)}.")

    def refuse_as_state_dict(self, entry: Any, path: str) -> None:
        cure = " Check `select`." if "select" in self.keywords else ""
        if hasattr(entry, "state_dict"):
            cure = " Save its state_dict(), or run `fastmove convert`."
        self.errors.append(
            f"The checkpoint has a {type(entry).__name__} for {path[:-1] or 'the target'}, and not "
            f"a state dict.{cure}"
        )

    def nothing_matches(self, path: str, given: Any, wanted: Any) -> str:
        where = f" for {path[:-1]}" if path else ""
        cure = " To load from a part of it, pass select." if "select" in self.keywords else ""
        return (
            f"Nothing would be loaded{where}. The checkpoint has {listed(given) or 'no keys'}, and "
            f"the target has {listed(wanted) or 'none'}.{cure}"
        )

    def check_tensor(self, name: str, tensor: torch.Tensor, value: Any) -> None:
        if error := mismatch(name, tensor, value):
            self.errors.append(error)

    def has_values(self, entry: Any) -> bool:
        """False for a tensor that was on the meta device when it was saved."""
        return isinstance(entry, torch.Tensor) and bool(
            not entry.is_meta or self.deferred.behind(entry)
        )


def mismatch(name: str, tensor: torch.Tensor, value: Any) -> str | None:
    if not torch.overrides.is_tensor_like(value):
        return f"{name} is a tensor in the target, and a {type(value).__name__} in the checkpoint."
    if torch.nn.parameter.is_lazy(tensor) or torch.nn.parameter.is_lazy(value):
        return None
    if value.shape == tensor.shape or (value.shape, tensor.shape) == ((1,), ()):  # as in torch 0.3
        return None
    return (
        f"size mismatch for {name}: its shape is {list(value.shape)} in the checkpoint, and "
        f"{list(tensor.shape)} in the target."
    )
