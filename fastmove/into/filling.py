"""Loading into live objects: plan and check, read what others must see, write, and then let each
object's own `load_state_dict` finish."""

from __future__ import annotations

import contextlib
import copy
import dataclasses
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch

from ..errors import listed, remarking, warn
from ..formats.reader import Reader
from ..reading import steps
from ..reading.contents import LoadOptions
from ..reading.deferred import Deferred
from ..reading.optimizer_state import RUN_KEY
from ..reading.renaming import Rename, Renaming
from ..transfer.engine import CPU, Progress
from ..transfer.spans import counting_from
from . import numpy_values
from .meta import allocated, check_meta
from .modules import live_state_dict
from .nested import plan_any
from .overflows import narrowed_slots, overflowing, suspect_slots
from .plan import Arrangers, Keys, Moves, Plan, Trial
from .sharing import plan_renewals, renewed
from .straight import fill_straight
from .targets import check_target
from .text_keys import with_integer_keys
from .ties import check_ties
from .writes import Write, changing, choose_writes, halved, overwriting, verify_all, write_all

_TOO_LARGE = "The checkpoint's values for {} are too large for the dtype that the target has there."
_WIDER = "Build the target in a dtype with a wider range"
_REORDERED = (
    "rename puts the parameters in another order, and an optimizer's state goes by position, so it "
    "would reach the wrong ones. Leave the optimizer out, or use Checkpoints.restore(rename=)."
)


def fill(
    target: Any,
    reader: Reader,
    options: LoadOptions,
    strict: bool,
    atomic: bool,
    rename: Rename = None,
    keywords: tuple[str, ...] = ("select", "rename"),
) -> Keys:
    """Loads what the reader holds into the target. `keywords` are as for a `Plan`."""
    check_target(target)
    options = dataclasses.replace(options, deferred=Deferred())
    contents = reader.contents(options)
    rows = contents.rows
    if rows and rename is not None:
        rows = Renaming(rename).apply(rows)
    if fill_straight(target, contents._replace(rows=rows), options, atomic):
        return Keys([], [])
    incoming = IncomingState(
        steps.load(contents, options, reader.name), reader.name, options, atomic, keywords
    )
    is_run = type(incoming.saved) is dict and type(incoming.saved.get(RUN_KEY)) is dict
    if rename is not None:
        saved, renaming = incoming.saved, Renaming(rename)
        incoming.saved = numpy_values.renamed(saved, renaming) if is_run else renaming.apply(saved)
        incoming.is_renamed = True
    if is_run and not (isinstance(target, dict) and RUN_KEY in target):
        incoming.take_extras()
    incoming.saved = with_integer_keys(incoming.saved, target)
    warning = reader.warning()
    with (
        remarking(f"Note that {warning}", RuntimeError if warning else ()),
        incoming.checked(target, strict) as write,
    ):
        return write()


@dataclasses.dataclass
class IncomingState:
    """A saved state on its way into a target. Its tensors may still be in the file."""

    saved: Any
    name: str
    options: LoadOptions  # its `deferred` knows where in the file
    atomic: bool = False
    keywords: tuple[str, ...] = ("rename",)  # as for a `Plan`
    is_renamed: bool = False
    rounded: Sequence[str] = ()  # once checked: the tensors that are too narrow for their entries

    @property
    def deferred(self) -> Deferred:
        return self.options.deferred or Deferred()

    def take_extras(self) -> dict[str, Any]:
        """Takes what a run keeps under `RUN_KEY` out of the state, and rebuilds NumPy's values."""
        extras: dict[str, Any] = self.saved.pop(RUN_KEY)
        origins = extras.get("numpy", {})
        self.saved = numpy_values.decoded(self.saved, origins, lambda ours: self.read(ours, CPU))
        return extras

    def read(self, value: Any, device: torch.device | None = None) -> None:
        """Gives the placeholders in a value their data now."""
        self.deferred.materialize([(value, device)], self.options.placement, self.options.checksum)

    @contextlib.contextmanager
    def checked(
        self,
        target: Any,
        strict: bool,
        is_exact: bool = False,
        moves: Moves | None = None,
        arrangers: Arrangers | None = None,
    ) -> Iterator[Callable[[], Keys]]:
        """Does all of the load that can be undone, and yields a function for the rest. If the block
        fails before calling that, the target is as it was. The arguments are as for a `Plan`."""

        def planned(fresh: set[torch.Tensor]) -> Plan:
            plan = Plan(self.deferred, strict, is_exact, fresh, moves, arrangers or {})
            plan.select, plan.is_renamed = self.options.select, self.is_renamed
            plan.keywords, plan.target = self.keywords, target
            # Steps and trials refer to the plan, a cycle that would keep state and target alive.
            stack.callback(plan.steps.clear)
            stack.callback(plan.trials.clear)
            plan_any(plan, target, self.saved)
            is_by_position = arrangers is None  # a run matches its optimizers' state by name
            if is_by_position and any(each.tensor in plan.displaced for each in plan.moments):
                plan.errors.append(_REORDERED)
            return plan

        def refuse(errors: Sequence[str]) -> None:
            if errors:
                head = f"Error(s) in loading {self.name} into {type(target).__name__}:"
                raise RuntimeError("\n\t".join([head, *errors]))

        with contextlib.ExitStack() as stack:
            check_meta(plan := planned(set()))
            refuse(plan.errors)
            stack.enter_context(renewed(plan_renewals(plan)))
            self.rounded = plan.rounded
            check_ties(plan, self.options.checksum)
            refuse(plan.errors)
            # A plan depends on where tensors are: an optimizer's state follows its parameters.
            if fresh := stack.enter_context(allocated(plan, self.options.placement)):
                refuse((plan := planned(fresh)).errors)
            if is_exact and strict:  # worth an extra read, so that a refusal changes nothing
                names = overflowing(plan, narrowed_slots(plan), self.options.checksum)
                cure = f"{_WIDER}, or pass strict=False to let them overflow."
                refuse(names and [f"{_TOO_LARGE.format(listed(names))} {cure}"])
            writes, progress = self._read_ahead(plan)
            stack.enter_context(_loading_on_trial(plan.trials, plan.fresh))
            yield lambda: _carry_out(plan, writes, self.options.checksum, progress)

    def _read_ahead(self, plan: Plan) -> tuple[list[Write], Progress]:
        """Reads all that overwrites nothing. Returns the writes that remain, and their progress."""
        writes = choose_writes(plan)
        checksum, progress = self.options.checksum, self.options.progress
        plan.deferred.materialize(plan.to_materialize, self.options.placement, checksum)
        # Memory that was just allocated has nothing to lose, so it is filled first, in one pass.
        fresh = [write for write in writes if write.tensor in plan.fresh]
        writes = [write for write in writes if write.tensor not in plan.fresh]
        write = functools.partial(write_all, plan, fresh, checksum, progress)
        progress = counting_from(progress, changing([each.tensor for each in fresh], write))
        if self.atomic and checksum and (checked := verify_all(writes, halved(progress))):
            progress = counting_from(halved(progress), checked)
        return writes, progress


def _carry_out(plan: Plan, writes: list[Write], checksum: bool, progress: Progress) -> Keys:
    tensors = [write.tensor for write in writes]
    overwriting(tensors, lambda: write_all(plan, writes, checksum, progress))
    is_checked = plan.is_exact and plan.strict  # then an overflow has already been refused
    names = [] if is_checked else overflowing(plan, suspect_slots(plan), checksum)
    for stage in sorted(plan.steps):
        for step in plan.steps[stage]:
            step()
    if names:
        warn(f"{_TOO_LARGE.format(listed(names))} They have overflowed. {_WIDER}.")
    return plan.keys


@contextlib.contextmanager
def _loading_on_trial(trials: list[Trial], fresh: set[torch.Tensor]) -> Iterator[None]:
    """Loads the modules that may yet refuse, and puts them back if that or the block fails."""
    tensors = {t for module, _, _ in trials for t in (*module.parameters(), *module.buffers())}
    # Extra state and packed weights can only be put back by the module itself.
    uncopied = {id(tensor): tensor for tensor in tensors}  # as deepcopy's memo
    parts = [part for trial in trials for part in trial.custom]
    states = copy.deepcopy(list(map(live_state_dict, parts)), dict(uncopied))
    values = {
        tensor: tensor.detach().to("cpu", copy=True)
        for tensor in tensors - fresh
        if not (torch.nn.parameter.is_lazy(tensor) or tensor.is_meta)
    }
    try:
        for trial in trials:
            trial.load()
        yield
    except BaseException:
        for part, state in zip(parts, states):
            if not uncopied.keys() >= set(map(id, state.values())):
                part.load_state_dict(state)
        for tensor, value in values.items():
            if tensor.shape == value.shape:  # a hook may have resized it
                tensor.detach().copy_(value)
        raise
