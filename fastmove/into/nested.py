"""Planning the load of dicts, lists and tuples, whose items are filled in place or else replaced.

A container is *firm* if it leads to a Parameter, a generator of torch's or an object with a state
dict, or through dicts alone to any tensor. The checkpoint has to fit it. Any other, such as a list
of losses, takes on the checkpoint's keys or length, and only its items that fit are filled.
"""

from __future__ import annotations

import copy
import functools
import operator
from collections.abc import Callable, Mapping, MutableMapping
from typing import Any, NamedTuple

import torch

from ..errors import warn
from ..tensors.containers import Search, dotted, object_items
from . import numpy_values
from .plan import Plan, Slot, Stage
from .renames import target_keys
from .sharing import fill_arrays
from .targets import is_owner, is_stateful, is_target, plan_object, plan_tensor, target_items
from .ties import is_plain, memory_of, tied_entries
from .training import is_optimizers_state

Put = Callable[[Any], None]  # replaces one item of a container

_OPTIMIZER_UNTOUCHED = (
    "{} is an optimizer's state_dict(). That dict is loaded, but the optimizer itself is untouched "
    "and does not resume. Pass the optimizer in its place."
)


class _Loose(NamedTuple):
    """A tensor that is an item of a container, and not of a module."""

    slot: Slot
    put: Put


def plan_any(plan: Plan, target: Any, given: Any) -> None:
    if isinstance(target, torch.Tensor):
        plan_tensor(plan, Slot("the tensor", target, given))
    elif target_items(target) is None:
        plan_object(plan, target, given, "")
    else:
        _Walk(plan, target).plan_root(target, given)
        for path, _ in Search(target, lambda _, value: is_optimizers_state(value), target_items):
            text = _OPTIMIZER_UNTOUCHED.format(dotted(path) or "The target")
            plan.steps[Stage.CONTAINERS].append(functools.partial(warn, text))


class _Walk:
    """Plans a container and all below it. Objects are known by their id, because shared parts and
    cycles have to come out of the load as they were saved."""

    def __init__(self, plan: Plan, root: Any) -> None:
        self._plan = plan
        search = Search(root, lambda _, value: is_target(value), target_items)
        self._holders, self._with_owners = search.holders(), search.holders(is_owner)
        self._firm = self._with_owners | search.holders(torch.is_tensor, through=Mapping)
        state_dicts = (each for each in self._holders.values() if hasattr(each, "_metadata"))
        self._of_modules = {id(item) for each in state_dicts for item in each.values()}
        self._entries: dict[int, Any] = {}  # what each object of the target is filled from
        self._filled: dict[int, Any] = {}  # the reverse, by the id of the entry
        self._puts: dict[tuple[int, int], list[Put]] = {}  # all places of an object and its entry
        self._loose: list[_Loose] = []
        self._arrays: list[tuple[Any, Any, Put]] = []
        self._replaced: list[tuple[Any, Put]] = []

    def plan_root(self, root: Any, given: Any) -> None:
        def refuse(_: Any) -> None:
            raise TypeError("an item of the target cannot be replaced in a tuple. Use a list.")

        plan = self._plan
        try:
            self._plan_container(root, given, "", refuse, True)
        except RecursionError:
            raise RecursionError(
                "the target's containers are nested too deeply to be filled in place. Flatten "
                "them, or raise the limit with sys.setrecursionlimit."
            ) from None
        self._plan_loose_tensors()
        plan.to_materialize.append(([entry for entry, _ in self._replaced], None))
        plan.to_materialize.append(([entry for _, entry, _ in self._arrays], torch.device("cpu")))
        plan.steps[Stage.ITEMS] += (
            self._replace,
            functools.partial(fill_arrays, self._arrays, plan.slots),
        )
        if isinstance(root, tuple) and not all(map(is_target, root)) and self._replaced:
            plan.errors.append("Plain values cannot be replaced in a tuple. Use a list or a dict.")

    def _plan_item(self, own: Any, entry: Any, name: str, put: Put, is_firm: bool) -> None:
        """Plans to fill `own` from `entry` in place, or else to replace it through `put`. `is_firm`
        is said of the container that holds it."""
        plan = self._plan
        if isinstance(own, torch.Tensor):
            if (is_firm and not self._gives_way(own, entry)) or self._can_fill(own, entry):
                adapts = plan.is_exact or not is_firm
                is_view = own._base is not None or id(own) in self._of_modules
                slot = Slot(name, own, entry, is_loose=True, adapts=adapts, is_view=is_view)
                return self._loose.append(_Loose(slot, put))
        elif is_stateful(own):
            return plan_object(plan, own, entry, f"{name}.")
        elif (id(own), id(entry)) in self._puts:  # a shared part, or a cycle
            return self._puts[id(own), id(entry)].append(put)
        elif isinstance(own, torch.Generator):
            puts = self._puts[id(own), id(entry)] = [put]
            if self._entries.setdefault(id(own), entry) is not entry and plan.is_exact:
                own = torch.Generator(own.device)  # one in the target, but saved as two
                plan.steps[Stage.ITEMS].append(functools.partial(_put_all, puts, own))
            return plan_object(plan, own, entry, f"{name}.")
        elif is_firm and id(own) in self._firm:
            return self._plan_container(own, entry, f"{name}.", put, True)
        elif self._is_like_container(own, entry):
            return self._plan_container(own, entry, f"{name}.", put, False)
        elif id(own) not in self._entries and self._plan_numpy(own, entry, put):
            return None
        return self._replaced.append((entry, put))

    def _gives_way(self, tensor: torch.Tensor, entry: Any) -> bool:
        """Whether a run's tensor is replaced although its container is firm. A best loss may start
        as a tensor and be saved as a float, or come from inference mode and so be read-only."""
        if not self._plan.is_exact or is_owner(tensor) or (tensor.requires_grad and tensor.is_leaf):
            return False
        is_read_only = tensor.is_inference() and not torch.is_inference_mode_enabled()
        return is_read_only or not isinstance(entry, torch.Tensor)

    def _can_fill(self, tensor: torch.Tensor, entry: Any) -> bool:
        is_alike = is_plain(tensor) and is_plain(entry) and tensor.shape == entry.shape
        is_writable = tensor.is_leaf and not (tensor.is_meta or tensor.is_inference())
        return is_alike and is_writable and self._plan.has_values(entry)

    def _plan_numpy(self, own: Any, entry: Any, put: Put) -> bool:
        """Plans to fill an array or a random generator. Returns whether it can take the entry."""
        puts = [put]
        if numpy_values.is_array(own) and numpy_values.is_array(entry):
            if not own.flags.writeable or (own.dtype, own.shape) != (entry.dtype, entry.shape):
                return False
            self._arrays.append((own, entry, functools.partial(_put_all, puts)))
        elif numpy_values.is_generator(own) and numpy_values.are_alike(own, entry):
            self._plan.steps[Stage.OBJECTS].append(
                functools.partial(numpy_values.copy_generator, own, entry)
            )
        else:
            return False
        self._entries[id(own)], self._filled[id(entry)] = entry, own
        self._puts[id(own), id(entry)] = puts
        return True

    def _is_like_container(self, own: Any, entry: Any) -> bool:
        if isinstance(own, dict) and type(own) is not dict and type(entry) is dict:
            return self._plan.is_exact  # a checkpoint has a defaultdict of tensors as a plain dict
        return id(own) in self._holders and type(own) is type(entry)

    def _plan_container(self, own: Any, entry: Any, path: str, put: Put, is_firm: bool) -> None:
        """Plans the items in a scratch dict, which a last step copies into the container. `path`
        leads to the container, and ends with a dot."""
        plan, is_mapping = self._plan, isinstance(own, Mapping)
        if not isinstance(entry, Mapping if is_mapping else (Mapping, list, tuple)):
            return plan.refuse_as_state_dict(entry, path)
        puts = self._puts[id(own), id(entry)] = [put]
        is_taken = self._entries.setdefault(id(own), entry) is not entry  # it was saved as two
        if is_taken and (plan.is_exact or not is_firm) and isinstance(own, (dict, list)):
            own = copy.copy(own)
            plan.steps[Stage.ITEMS].append(functools.partial(_put_all, puts, own))
        if not isinstance(own, tuple):
            self._filled[id(entry)] = own
        wanted = _by_key(own)
        given = self._matched(wanted, _by_key(entry), path) if is_firm else _by_key(entry)
        items = dict(wanted) if is_firm else {key: wanted.get(key) for key in given}
        for key in filter(given.__contains__, list(items)):
            put_item = functools.partial(operator.setitem, items, key)
            self._plan_item(items[key], given[key], f"{path}{key}", put_item, is_firm)
        return plan.steps[Stage.CONTAINERS].append(
            functools.partial(_update, own, wanted, items, puts)
        )

    def _matched(self, wanted: dict[Any, Any], given: dict[Any, Any], path: str) -> dict[Any, Any]:
        """The entries under the target's keys, with what does not match noted in the plan."""
        plan, names = self._plan, target_keys(given, wanted)
        state = {names.get(key, key): value for key, value in given.items()}
        if not plan.is_exact:  # a run's checkpoint has every key
            state |= tied_entries(wanted, state)
        needed: Any = wanted
        if not path:  # a plain value that matches, such as the step, does not make a load
            firm = (k for k, own in wanted.items() if id(own) in self._firm or is_target(own))
            needed = list(firm) or wanted
        if state.keys().isdisjoint(needed) and (wanted or given):
            plan.errors.append(plan.nothing_matches(path, given, wanted))
            return {}
        missing = [key for key in wanted if key not in state]
        unexpected = [key for key in state if key not in wanted]
        plan.note(path, missing, unexpected)
        plan.refuse_names(path, missing, unexpected)
        return state

    def _plan_loose_tensors(self) -> None:
        """One tensor cannot take two entries, and a module's claim to it comes first. So this runs
        after all modules are planned, and replaces a loose tensor that is already taken."""
        entries = {id(slot.tensor): slot.entry for slot in self._plan.slots if not slot.is_guess}
        for slot, put in self._loose:
            first = entries.setdefault(id(slot.tensor), slot.entry)
            is_second = first is not slot.entry and is_plain(first) and is_plain(slot.entry)
            if is_second and slot.adapts and memory_of(first) != memory_of(slot.entry):
                self._replaced.append((slot.entry, put))
            else:
                plan_tensor(self._plan, slot)

    def _replace(self) -> None:
        """Puts in the replaced items. Where one refers to an entry that was filled in place, it
        gets the target's object instead, so that what was shared stays shared."""
        entries = [entry for entry, _ in self._replaced]
        search = Search(entries, lambda _, value: id(value) in self._filled, object_items)
        values = search.replaced(lambda _, entry: self._filled[id(entry)])
        for value, (_, put) in zip(values, self._replaced):
            put(value)


def _by_key(container: Any) -> dict[Any, Any]:
    return dict(container.items() if isinstance(container, Mapping) else enumerate(container))


def _update(container: Any, old: dict[Any, Any], new: dict[Any, Any], puts: list[Put]) -> None:
    """Gives a container its new items. A tuple is built anew, in all its places."""
    if list(old) == list(new) and all(map(operator.is_, old.values(), new.values())):
        return
    if isinstance(container, MutableMapping):
        if list(old) != list(new):
            container.clear()
            old = {}
        for key, item in new.items():
            if key not in old or old[key] is not item:
                container[key] = item
    elif isinstance(container, list):
        container[:] = new.values()
    else:
        _put_all(puts, getattr(container, "_make", tuple)(new.values()))


def _put_all(puts: list[Put], value: Any) -> None:
    for put in puts:
        put(value)
