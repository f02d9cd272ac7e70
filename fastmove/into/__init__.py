"""Loading into live objects: plan and check, read what others must see, write, and then let each
object's own `load_state_dict` finish."""

from __future__ import annotations

import contextlib
import copy
import dataclasses
from collections.abc import Iterator

import torch

from ..errors import CorruptDataError
from ..formats.base import LoadOptions, Reader
from ..formats.deferred import Deferred
from ..formats.spans import Tally, resumed
from ..tensors.placement import placement_for
from ..transfer.engine import Progress
from .meta import allocated, check_meta
from .plan import Keys, Plan, Trial
from .targets import check_target, plan_any
from .ties import check_ties
from .writes import Write, by_file, choose_writes, write_all

__all__ = ["Keys", "fill", "fill_from"]

_PARTLY = "The target is partly overwritten: load another checkpoint into it before you use it."


def fill(target: object, reader: Reader, options: LoadOptions, strict: bool, atomic: bool) -> Keys:
    check_target(target)
    plan = Plan(Deferred(), strict)
    state = reader.load_part(dataclasses.replace(options, deferred=plan.deferred))
    return _fill(plan, target, state, reader.name, options, atomic)


def fill_from(target: object, state: object, name: str) -> Keys:
    """From a state that is already in memory."""
    return _fill(Plan(Deferred(), True), target, state, name, LoadOptions(placement_for()), False)


def _fill(
    plan: Plan, target: object, state: object, name: str, options: LoadOptions, atomic: bool
) -> Keys:
    with _planned(plan, target, state):
        check_meta(plan)
        if not plan.errors:
            check_ties(plan, options.checksum)
        _refuse(plan, target, name)
        with allocated(plan, options.placement) as fresh:
            if not fresh:
                return _carry_out(plan, options, atomic)
            # A plan depends on where tensors are: an optimizer's state follows its parameters.
            with _planned(Plan(plan.deferred, plan.strict, fresh), target, state) as final:
                _refuse(final, target, name)
                return _carry_out(final, options, atomic)


@contextlib.contextmanager
def _planned(plan: Plan, target: object, state: object) -> Iterator[Plan]:
    try:
        plan_any(plan, target, state, "")
        yield plan
    finally:  # these refer to the plan, and that cycle would keep the state and the target alive
        plan.steps.clear()
        plan.trials.clear()


def _refuse(plan: Plan, target: object, name: str) -> None:
    if plan.errors:
        head = f"Error(s) in loading {name} into {type(target).__name__}:"
        raise RuntimeError("\n\t".join([head, *plan.errors]))


def _carry_out(plan: Plan, options: LoadOptions, atomic: bool) -> Keys:
    writes = choose_writes(plan)
    plan.deferred.fill(plan.wishes, options)
    # Memory that was just allocated has nothing to lose, so it is filled first, in one pass.
    fresh = [write for write in writes if write.tensor in plan.fresh]
    writes = [write for write in writes if write.tensor not in plan.fresh]
    progress = options.progress
    progress = report = resumed(progress, write_all(fresh, options.checksum, progress))
    if atomic and options.checksum:
        halved = report and (lambda done: report(done // 2))
        if checked := _verify(writes, halved):
            progress = resumed(halved, checked)
    _run_trials(plan.trials, plan.fresh)
    try:
        write_all(writes, options.checksum, progress)
    except CorruptDataError as error:
        raise CorruptDataError(f"{error} {_PARTLY}") from None
    except OSError as error:
        raise OSError(error.errno, f"{error.strerror or error}. {_PARTLY}") from error
    for turn in sorted(plan.steps):
        for step in plan.steps[turn]:
            step()
    return plan.keys


def _verify(writes: list[Write], progress: Progress) -> int:
    done = 0
    for spans, own in by_file(writes).items():
        numbers = sorted({write.stored.number for write in own})
        done += spans.verify(numbers, Tally(), resumed(progress, done))
    return done


def _run_trials(trials: list[Trial], fresh: set[torch.Tensor]) -> None:
    tensors = {t for module, _, _ in trials for t in (*module.parameters(), *module.buffers())}
    # Extra state and packed weights can only be put back by the module itself.
    as_they_are = {id(tensor): tensor for tensor in tensors}
    parts = [part for trial in trials for part in trial.custom]
    states = copy.deepcopy([part.state_dict(keep_vars=True) for part in parts], dict(as_they_are))
    values = {
        tensor: tensor.detach().to("cpu", copy=True)
        for tensor in tensors - fresh
        if not (torch.nn.parameter.is_lazy(tensor) or tensor.is_meta)
    }
    try:
        for trial in trials:
            trial.load()
    except BaseException:
        for part, state in zip(parts, states):
            if not as_they_are.keys() >= set(map(id, state.values())):
                part.load_state_dict(state)
        for tensor, value in values.items():
            if tensor.shape == value.shape:  # a hook may have resized it
                tensor.detach().copy_(value)
        raise
