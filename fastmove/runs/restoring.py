"""Putting one checkpoint into a state. All ranks check all that they can before any changes it."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch.optim.lr_scheduler import LRScheduler

from ..errors import CorruptDataError, listed, remarking, warn
from ..files.names import shown
from ..files.places import Place
from ..into.filling import IncomingState
from ..into.plan import Keys
from ..into.training import is_optimizers_state
from ..loading import filling_from
from ..reading.casts import has_overflowed
from ..reading.contents import LoadOptions
from ..tensors.containers import Path, Search, dotted, object_items
from ..tensors.placement import placement_for
from . import gradients, loaders, optimizers, randomness
from .folder import Entry
from .renaming import renamed
from .state import RestoreCall, StateParts

_UNCHANGED = "restore() has changed nothing."
_CHANGED = "restore() has overwritten part of the state: restore again before you use it."
_TOO_LARGE = "The values of {} are too large for their parameter's dtype. Build it in a wider one"
# The settings of torch's schedulers that say how long a schedule, or a phase of it, lasts.
_HORIZONS = {
    *("T_max", "total_steps", "total_iters", "total_size", "T_0", "T_mult"),
    *("step_size", "milestones", "_milestones", "gamma"),
}


class _PassedOverError(Exception):
    """Undoes this rank's preparations when any rank has found damage."""


def restore(call: RestoreCall, place: Place, entry: Entry) -> str:
    """Returns "" once the checkpoint is restored. If any rank finds it damaged, returns what is
    wrong with it, and the state is as it was."""
    steps: list[Callable[[], None]] = []
    stack = contextlib.ExitStack()  # an error that leaves it undoes what `_prepare` has done

    def prepare() -> str:
        try:
            incoming = stack.enter_context(_opened(call, place, entry))
            incoming.is_renamed = call.rename is not None
            steps.append(_prepare(call, incoming, entry, stack))
        except CorruptDataError as error:
            return str(error)
        return ""

    with contextlib.suppress(_PassedOverError), stack:
        with remarking(_UNCHANGED):
            problem = max(call.ranks.each(prepare))
        if problem:
            raise _PassedOverError
        with remarking(_CHANGED):
            call.ranks.each(steps.pop())
    return problem


@contextlib.contextmanager
def _opened(call: RestoreCall, place: Place, entry: Entry) -> Iterator[IncomingState]:
    if not (entry.is_sharded or call.ranks.is_joint):
        with filling_from(place.path, call.weights_only, place.options) as incoming:
            incoming.saved = renamed(incoming.saved, call.rename)
            yield incoming
        return
    from . import sharded  # importing DCP takes a second

    dicts = sharded.read(call, place) if entry.is_sharded else sharded.read_file(call, place)
    yield IncomingState(dicts, shown(place.path), LoadOptions(placement_for()))


class _Pairing:
    """Which parameter gets which saved optimizer state and pending gradient.

    They are paired by name. But a module's load hook may give a parameter the entry of another
    name, which shows in `parts.moves` only once that module is loaded. So `check` has to follow
    each stage of the load.
    """

    def __init__(
        self, parts: StateParts, extras: Mapping[str, Any], strict: bool, saved: Any
    ) -> None:
        self._parts, self._extras, self._strict = parts, extras, strict
        self._in_wrappers = optimizers.unmatched_in_wrappers(parts, extras, saved)
        self._pair()

    def _pair(self) -> None:
        self.matches = optimizers.matches(self._parts, self._extras)
        self.unmatched = [name for match in self.matches.values() for name in match.unmatched]
        self.unmatched += self._in_wrappers
        self.put_back_gradients = gradients.plan(self._parts, self._extras, self.unmatched)

    def check(self) -> None:
        if self._parts.moves:
            self._pair()
        if self._strict and self.unmatched:
            raise RuntimeError(
                f"Only the checkpoint or only the state has {listed(self.unmatched)}. Restore into "
                "what was saved, or pass strict=False to go on without these."
            )


def _prepare(
    call: RestoreCall, incoming: IncomingState, entry: Entry, stack: contextlib.ExitStack
) -> Callable[[], None]:
    """Checks that the checkpoint fits and is whole. Returns what carries the restore out."""
    state, strict = call.state, call.strict
    parts = StateParts.for_restoring(state, extras := incoming.take_extras())
    for loader in parts.loaders.values():
        loaders.check_stateful(loader)
    pairing, late = _Pairing(parts, extras, strict, incoming.saved), optimizers.behind_hooks(parts)

    def arranged(path: Path, saved: Any) -> Any:
        return pairing.matches[path].arranged(saved, incoming.read)

    def arranged_late(path: Path, saved: Any) -> Any:
        pairing.check()
        return arranged(path, saved)

    def is_optimizers_entry(keys: Sequence[Any], value: Any) -> bool:
        return is_optimizers_state(value) and (*keys,) in parts.optimizers

    search = Search(incoming.saved, is_optimizers_entry, object_items)
    incoming.saved = search.replaced(lambda p, saved: saved if p in late else arranged(p, saved))
    incoming.read(extras)
    # A sharded checkpoint of version 1 does not say which of its tensors shared memory.
    is_exact = "numpy" in extras or not entry.is_sharded
    arrangers = {id(parts.optimizers[p]): functools.partial(arranged_late, p) for p in late}
    write = stack.enter_context(incoming.checked(state, strict, is_exact, parts.moves, arrangers))
    pairing.check()  # the modules that are on trial are loaded by now, and can still be put back
    narrowed = gradients.narrowed(parts, extras)
    for path, saved in search:
        narrowed |= pairing.matches[path].narrowed(arranged(path, saved))
    incoming.read([tensor for tensor, _ in narrowed.values()])
    too_large = [name for name, pair in narrowed.items() if _overflows(*pair)]
    if too_large and strict:
        raise RuntimeError(f"{_TOO_LARGE.format(listed(too_large))}, or pass strict=False.")
    horizons = _horizons(parts)

    def carry_out() -> None:
        keys = write()
        pairing.check()
        for match in pairing.matches.values():
            match.undo_casts()
        now = StateParts(state)  # the load may have replaced tensors
        now.moves = parts.moves
        pairing.put_back_gradients(now)
        loaders.put_back(now, extras)
        randomness.put_back(now, extras)
        _warn_of_passed_over(keys, pairing.unmatched)
        if too_large:
            warn(f"{_TOO_LARGE.format(listed(too_large))}. They have overflowed.")
        if changed := [name for name, own in _horizons(now).items() if horizons.get(name) != own]:
            warn(
                f"restore() has put back the old schedule, in which {listed(changed)} is not as "
                "this run built it. For a longer run, make the scheduler anew after restore(), and "
                "step it as often as the old one."
            )
        if incoming.rounded:
            warn(
                f"restore() has rounded {listed(incoming.rounded)} to the dtype that the model now "
                "has. To resume exactly, build the model in the dtype in which it was saved."
            )
        _warn_of_changed_flags(now, extras.get("requires_grad", {}))

    return carry_out


def _overflows(values: torch.Tensor, dtype: torch.dtype) -> bool:
    values = values.to_local() if hasattr(values, "to_local") else values
    values = values._values() if values.is_sparse else values
    return has_overflowed(values, values.to(dtype))


def _horizons(parts: StateParts) -> dict[str, Any]:
    """How long each of torch's schedules lasts, also inside another or Accelerate's wrapper."""
    pending = [
        (dotted(path), getattr(p, "__dict__", {}).get("scheduler", p))
        for path, p in parts.all.items()
    ]
    found: dict[str, Any] = {}
    for name, part in pending:
        if isinstance(part, LRScheduler):
            own = vars(part)
            found |= {f"{name}.{key}": value for key, value in own.items() if key in _HORIZONS}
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
