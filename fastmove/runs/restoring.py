"""Putting one checkpoint into a state. All ranks check all that they can before any changes it."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch.optim.lr_scheduler import LRScheduler

from ..distributed.ranks import Ranks
from ..errors import CorruptDataError, listed, remarking, warn
from ..files.names import shown
from ..files.places import Place
from ..into.filling import IncomingState, Keys
from ..into.training import is_optimizers_state
from ..loading import filling_from
from ..reading.contents import LoadOptions
from ..reading.renaming import Rename
from ..tensors.containers import Path, Search, dotted, object_items
from ..tensors.placement import placement_for
from . import gradients, loaders, optimizers, randomness
from .folder import Entry
from .renaming import renamed
from .state import State, StateParts

_UNCHANGED = "restore() has changed nothing."
_CHANGED = "restore() has overwritten part of the state: restore again before you use it."
_TOO_LARGE = "The values of {} are too large for their parameter's dtype. Build it in a wider one"
_HORIZONS = ("T_max", "total_steps", "total_iters")


class _PassedOverError(Exception):
    """Damage that was found before anything changed, so that an older checkpoint may be tried."""


def restore(
    state: State,
    place: Place,
    entry: Entry,
    ranks: Ranks,
    rename: Rename,
    strict: bool,
    weights_only: bool | None,
) -> str:
    """Says what is damaged, on any rank. Then the state is as it was."""
    steps: list[Callable[[], None]] = []
    stack = contextlib.ExitStack()  # an error that leaves it undoes what `_prepared` has done

    def prepare() -> str:
        try:
            filling = stack.enter_context(_opened(state, place, entry, ranks, rename, weights_only))
            filling.is_renamed = rename is not None
            steps.append(_prepared(state, filling, entry, strict, stack))
        except CorruptDataError as error:
            return str(error)
        return ""

    try:
        with stack:
            with remarking(_UNCHANGED):
                problem = max(ranks.each(prepare))
            if problem:
                raise _PassedOverError(problem)
            with remarking(_CHANGED):
                ranks.each(steps.pop())
    except _PassedOverError as error:
        return str(error)
    return ""


@contextlib.contextmanager
def _opened(
    state: State,
    place: Place,
    entry: Entry,
    ranks: Ranks,
    rename: Rename,
    weights_only: bool | None,
) -> Iterator[IncomingState]:
    if not (entry.is_sharded or ranks.is_joint):
        with filling_from(place.path, weights_only, place.options) as filling:
            filling.saved = renamed(filling.saved, rename)
            yield filling
        return
    from . import sharded  # importing DCP takes a second

    if entry.is_sharded:
        dicts = sharded.read(state, place, ranks, rename, weights_only)
    else:
        dicts = sharded.read_file(state, place, ranks, rename, weights_only)
    yield IncomingState(dicts, shown(place.path), LoadOptions(placement_for()))


def _prepared(
    state: State, filling: IncomingState, entry: Entry, strict: bool, stack: contextlib.ExitStack
) -> Callable[[], None]:
    """Checks that the checkpoint fits and is whole. Returns what carries the restore out."""
    extras, parts = filling.take_extras(), StateParts(state)
    late = optimizers.behind_hooks(parts)

    def arranged(path: Path, saved: Any) -> Any:
        return optimizers.Match(parts, path, extras).arranged(saved)

    def unmatched() -> tuple[list[str], Callable[[StateParts], None]]:
        """What only one side has, as far as is known by now, and what puts the gradients back."""
        names = [name for match in optimizers.matches(parts, extras) for name in match.unmatched]
        put_back_gradients = gradients.plan(parts, extras, names)
        if strict and names:
            raise RuntimeError(
                f"Only the checkpoint or only the state has {listed(names)}. Restore into what was "
                "saved, or pass strict=False to go on without these."
            )
        return names, put_back_gradients

    def arranged_late(path: Path, saved: Any) -> Any:
        unmatched()
        return arranged(path, saved)

    def is_optimizers_entry(keys: Sequence[Any], value: Any) -> bool:
        return is_optimizers_state(value) and (*keys,) in parts.optimizers

    search = Search(filling.saved, is_optimizers_entry, object_items)
    filling.saved = search.replaced(lambda p, saved: saved if p in late else arranged(p, saved))
    filling.read(extras)
    # A sharded checkpoint of version 1 does not say which of its tensors shared memory.
    is_exact = "numpy" in extras or not entry.is_sharded
    arrangers = {id(parts.optimizers[p]): functools.partial(arranged_late, p) for p in late}
    write = stack.enter_context(filling.checked(state, strict, is_exact, parts.moves, arrangers))
    # A module whose keys differ from the checkpoint's is loaded by now, and can yet be put back.
    unmatched()
    narrowed = gradients.narrowed(parts, extras)
    for path, saved in search:
        match = optimizers.Match(parts, path, extras)
        narrowed |= match.narrowed(match.arranged(saved))
    filling.read([tensor for tensor, _ in narrowed.values()])
    too_large = [name for name, pair in narrowed.items() if _overflows(*pair)]
    if too_large and strict:
        raise RuntimeError(f"{_TOO_LARGE.format(listed(too_large))}, or pass strict=False.")
    horizons = _horizons(parts)

    def carry_out() -> None:
        keys = write()
        passed_over, put_back_gradients = unmatched()
        for match in optimizers.matches(parts, extras):
            match.undo_casts()
        put_back_gradients(now := StateParts(state, parts.moves))
        loaders.put_back(now, extras)
        randomness.put_back(now, extras)
        _warn_of_passed_over(keys, passed_over)
        if too_large:
            warn(f"{_TOO_LARGE.format(listed(too_large))}. They have overflowed.")
        if changed := [name for name, own in _horizons(now).items() if horizons.get(name) != own]:
            warn(
                f"restore() has put back the old schedule, in which {listed(changed)} is not as "
                "this run built it. For a longer run, make the scheduler anew after restore(), and "
                "step it as often as the old one."
            )
        if filling.rounded:
            warn(
                f"restore() has rounded {listed(filling.rounded)} to the dtype that the model now "
                "has. To resume exactly, build the model in the dtype in which it was saved."
            )
        _warn_of_changed_flags(now, extras.get("requires_grad", {}))

    return carry_out


def _overflows(values: torch.Tensor, dtype: torch.dtype) -> bool:
    values = values.to_local() if hasattr(values, "to_local") else values
    values = values._values() if values.is_sparse else values
    return bool((values.isfinite() & ~values.to(dtype).isfinite()).any())


def _horizons(parts: StateParts) -> dict[str, Any]:
    """How long each of torch's schedules lasts, also inside another or Accelerate's wrapper."""
    pending = [
        (dotted(path), getattr(p, "__dict__", {}).get("scheduler", p))
        for path, p in parts.all.items()
    ]
    found: dict[str, int] = {}
    for name, part in pending:
        if isinstance(part, LRScheduler):
            own = vars(part)
            found |= {f"{name}.{key}": own[key] for key in _HORIZONS if type(own.get(key)) is int}
            pending += [(f"{name}.{n}", each) for n, each in enumerate(own.get("_schedulers", ()))]
    return found


def _warn_of_passed_over(keys: Keys, unmatched: list[str]) -> None:
    kinds = {
        "Not in the checkpoint": keys.missing_keys,
        "Not in the state": keys.unexpected_keys,
        "On one side only": unmatched,
    }
    if lines := [f"{kind}: {listed(names)}." for kind, names in kinds.items() if names]:
        warn(" ".join(["restore() has passed over what only one side has.", *lines]))


def _warn_of_changed_flags(parts: StateParts, flags: Mapping[str, bool]) -> None:
    found = parts.find(flags).items()
    trained = (pair for pair in found if isinstance(pair[1], torch.nn.Parameter))
    if changed := [name for name, parameter in trained if parameter.requires_grad != flags[name]]:
        warn(
            f"requires_grad is not as it was saved for {listed(changed)}, and restore() leaves it "
            "so. If the run froze or thawed these on its way, do that again."
        )
