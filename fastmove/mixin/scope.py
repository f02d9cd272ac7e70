"""Applying the rules under someone else's pickler, while it saves one root.

A root's `__reduce_ex__` changes nothing outside its reduce value. That value carries steps, and it
is the pickler that takes them, by saving them in order:

1. *Opening.* It is shown the ledger that was last used from the same anchor. If its memo does not
   have that one, it gets a new one. Then the scope starts to answer copyreg's entries.
2. The root's state.
3. *Closing*, after which the loaded pickle waits for its uploads.

If the dump fails in between, the pickler frees the reduce value, and with it a token on which the
scope's life hangs. Should something keep the token, the scope stays open for later dumps from that
anchor. They are then written with the rules, and still with their own values: see context.py.
"""

from __future__ import annotations

import functools
import pickle
import weakref
from collections.abc import Callable
from types import FrameType
from typing import Any

from .._wire import marks, objects, session
from ..errors import warn
from ..pickling.rules import BASIC_TYPES, modules
from ..pickling.rules.context import SESSION, Call, Later, Parts, Reduced, Root, with_token
from ..pickling.rules.objects import amend, state_of
from ..tensors.containers import ATOMS
from . import registry
from .callers import Anchor, anchor_of, is_running
from .carriers import LOOKALIKES, Carrier, Opening, carrier_for
from .context import HOLDERS, InlineContext, Ledger

_ledgers: dict[Anchor, weakref.ref[Ledger]] = {}
_DROPPED = "did not pass on the state that it got from super()"
_TRIVIAL = ATOMS | {type}


def scope_at(anchor: Anchor) -> Scope | None:
    """The open scope of the dump that is running there."""
    return registry.open_scopes.get(anchor)


def _last_ledger(anchor: Anchor) -> Ledger | None:
    reference = _ledgers.get(anchor)
    return reference() if reference else None


class Scope(InlineContext):
    """The context for one root, from its `__reduce_ex__` until the pickler has saved its state."""

    inside_root = True
    root_id = 0
    _hook_id = -1  # the highest id among the roots' hooks, which the closing reserves
    _entered: object = None
    _contents: object = None  # to be walked on opening
    _token: Callable[[], object] | None = None
    was_reached = False
    _anchor: Anchor | None = None  # while it is open
    _outer: Scope | None = None

    def __init__(self, protocol: int, pickle_module: Any, anchor: Anchor) -> None:
        """Until the scope opens, its ledger may be another pickler's. Only what that has worked out
        about classes is used, which holds for any pickler."""
        super().__init__(protocol, pickle_module, True, _last_ledger(anchor) or Ledger())
        self._asked_at = anchor

    def enter_root(self, reduced: Reduced) -> Reduced:
        return reduced

    def reduce(self, obj: object) -> Any:
        rule = self.rule_for(type(obj))
        return rule(obj, self) if rule else self.stock_reduce(obj)

    def reduce_entered(self, root: Root) -> Any:
        """Applies a root's rule from inside the mixin's `__reduce_ex__`. Asking the root for its
        stock reduce value would recurse, so meanwhile `_ask` goes to the classes after the
        mixin."""
        self._entered = root
        try:
            reduced = self.reduce(root)
        finally:
            self._entered = None
        return reduced if isinstance(reduced, str) else self._without_hook_step(reduced)

    def _without_hook_step(self, reduced: Reduced) -> Reduced:
        """A module with hooks gets a state setter, only to reserve their ids after loading. A
        class's own `__reduce_ex__` would not expect a setter, so the closing does that instead."""
        if len(reduced) == len(Parts._fields) and (parts := Parts(*reduced)).setter is objects.run:
            steps = parts.state
            if [step[0] for step in steps] == [objects.set_state, objects.reserve_hook_ids]:
                self._hook_id = max(self._hook_id, steps[1][1])
                return parts._replace(state=steps[0][1])[:-1]
        return reduced

    def _ask(self, obj: Any) -> Any:
        if self._entered is not None and isinstance(obj, Root):  # or a twin that a rule has made
            return super(Root, obj).__reduce_ex__(self.protocol)  # type: ignore[misc]
        return super()._ask(obj)

    def discover(self, root: object) -> list[Any]:
        """Finds the new objects, once the scope is open. Classes that need a rule get an entry in
        copyreg's table, since someone else's pickler has no other way to reach one."""
        found = [] if self._anchor is None else super().discover(root)
        settled = self._classes.settled
        for obj in found:
            if (cls := type(obj)) in settled:
                continue
            reaches_mixin = Root in cls.__mro__ and not registry.ignores_protocol(cls)
            if reaches_mixin or self.rule_for(cls) is None:
                settled.add(cls)
            elif self._needs_entry(obj):
                registry.register(cls)
                settled.add(cls)
        return found

    def _needs_entry(self, obj: object) -> bool:
        cls = type(obj)
        if marks.marked(obj):
            return True
        return registry.ignores_protocol(cls) and (
            self.has_user_code(cls) or not modules.is_ordinary(obj)
        )

    def enclose(self, root: Root, is_wrapped: bool) -> Any:
        """The root's reduce value, with the steps in it.

        `is_wrapped` says that the class's own `__reduce_ex__` gets it first. That may look at it
        or edit it, so it keeps its stock shape wherever it can.
        """
        reduced = self.reduce_entered(root)
        if isinstance(reduced, str):
            return reduced
        parts, items = Parts(*reduced), None
        function, arguments = parts.function, parts.arguments
        if parts.items is not None or parts.pairs is not None:  # iterators cannot be looked into
            items = [None if part is None else list(part) for part in (parts.items, parts.pairs)]
            listed, paired = (None if part is None else iter(part) for part in items)
            reduced = parts._replace(items=listed, pairs=paired)[: len(reduced)]
        # Under cloudpickle and dill even the class may hold tensors.
        opens_early = items or self.pickle_module is not pickle or not _are_trivial(arguments)
        if type(state_of(reduced)) in ATOMS and not opens_early:
            return reduced
        if state_of(reduced) is None:  # the steps travel as the state, so they need one
            if not hasattr(root, "__setstate__"):
                reduced = amend(reduced, {})
            elif not is_wrapped:
                reduced = amend(reduced, None, [(objects.same,)])
        if is_wrapped and type(state_of(reduced)) not in LOOKALIKES:
            self.awaits_uploads, self._contents = False, (arguments, items, state_of(reduced))
            if not isinstance(root, HOLDERS):  # a tensor's own data is portable as it is
                self._warn_of_no_scope(type(root), "gets a state from super() that is no dict")
            return reduced
        self.root_id, self._contents = id(root), reduced[2]
        if opens_early:  # the function is the first thing that a pickler saves
            function, self._contents = Opening(function, self), (arguments, items, reduced[2])
        carrier = self._carrier(reduced[2])
        if is_wrapped:
            check = weakref.finalize(carrier.token, self._warn_of_no_scope, type(root), _DROPPED)
            check.atexit = False
        reduced = function, arguments, carrier, *reduced[3:]
        # A traceback that holds the carrier would keep its token, and so the scope, alive.
        if opens_early and not is_wrapped:
            return with_token(reduced, vars(carrier).pop("token"))
        return reduced

    def enclose_value(self, value: object, by_value: Callable[[], Reduced]) -> Reduced:
        """Unpickles as `value`. A pickler that does not read copyreg gets `by_value()`."""
        self._contents = value
        chosen = Later(lambda: (objects.same, (value,)) if self._anchor else by_value())
        return objects.same, (self._carrier(chosen),)

    def _carrier(self, state: object) -> Carrier:
        carrier = carrier_for(state, self)
        self._token = weakref.ref(carrier.token)
        return carrier

    def around(self, value: object, token: object, frame: Any) -> Reduced:
        """Unpickles as `value`, which is saved inside the scope."""
        opening = self.opening(frame, SESSION)
        closing = Later(self._close)
        return session.finish, (Call(opening[0], *opening[1]), value, closing, token)

    def opening(self, frame: FrameType | None, then: object) -> Reduced:
        """A reduce value that opens the scope when it is saved, and unpickles as `then`.

        The pickler is first shown the anchor's last ledger, to see whether its memo has it. If
        there is none it gets a throwaway one, so the bytes do not depend on what other picklers
        have done.
        """
        if self.was_reached or not (self._token and self._token() is not None):
            return objects.same, (then,)
        self.was_reached = True
        anchor = anchor_of(frame)
        shown = _last_ledger(anchor) or Ledger()
        return shown, (Later(self._check_ledger, anchor, shown, shown.times_reduced, then),)

    def _check_ledger(self, anchor: Anchor, shown: Ledger, times: int, then: object) -> Reduced:
        """The pickler has just saved `shown`. If it did not reduce it, it had it in its memo, and
        so the ledger is its own. Any other gets a new ledger, and a probe."""
        if shown.times_reduced == times == 1:
            return self._open(anchor, shown, then)
        ledger, probe = Ledger(), registry.Probe()
        _ledgers[anchor] = weakref.ref(ledger, functools.partial(_ledgers.pop, anchor))
        for cls in BASIC_TYPES:
            registry.register(cls)
        return ledger, (Call(probe, Later(self._check_probe, anchor, ledger, probe, then)),)

    def _check_probe(self, anchor: Anchor, ledger: Ledger, probe: Any, then: object) -> Reduced:
        ledger.reads_copyreg = probe.reads_copyreg
        return self._open(anchor, ledger, then)

    def _open(self, anchor: Anchor, ledger: Ledger, then: object) -> Reduced:
        self.use(ledger)
        contents, self._contents = self._contents, None
        if ledger.reads_copyreg and self._token:
            self._anchor, self._outer = anchor, registry.open_scopes.get(anchor)
            ledger.prefetcher.discard()
            self.discover(contents)
            self._token = weakref.ref(
                self._token(), functools.partial(registry.open_scopes.pop, anchor)
            )
            registry.open_scopes[anchor] = self
        elif self.root_id:
            self.warn(
                "this pickler has a dispatch_table of its own, so a Relocatable is written as "
                "torch would. Use fastmove.pickle.Pickler, or wrap it in fastmove.portable()."
            )
        return objects.same, (then,)

    def _close(self) -> Reduced:
        anchor, outer = self._anchor, self._outer
        self.ledger.prefetcher.discard()
        if anchor is not None and registry.open_scopes.get(anchor) is self:
            if outer is not None and outer._token and outer._token() is not None:
                registry.open_scopes[anchor] = outer
            else:
                del registry.open_scopes[anchor]
        self._anchor = self._outer = self._token = None  # last: until here the token may close it
        if self._hook_id >= 0:
            return objects.reserve_hook_ids, (None, self._hook_id)
        return tuple, ()

    def _warn_of_no_scope(self, cls: type, cause: str) -> None:
        """Warns if a class's own `__reduce_ex__` has kept the scope from opening. A state that
        outlives the call that asked for it was not dropped, only kept by something other than a
        pickler."""
        is_lost = not self.was_reached and is_running(self._asked_at)
        if is_lost and _may_hold_tensors(self._contents):
            warn(
                f"{cls.__name__}.__reduce_ex__ {cause}, so its tensors are written as torch would. "
                "Give the state as a dict, and edit it in place."
            )


def _may_hold_tensors(value: Any, depth: int = 3) -> bool:
    """False only if a shallow look rules tensors out. A full search would be repeated by every root
    over all the data that the roots share."""
    if type(value) not in LOOKALIKES:
        return not (type(value) in ATOMS or isinstance(value, type))
    items = value.values() if isinstance(value, dict) else value
    return len(items) > 64 or any(not depth or _may_hold_tensors(v, depth - 1) for v in items)


def _are_trivial(arguments: tuple[Any, ...]) -> bool:
    return _TRIVIAL.issuperset(map(type, arguments)) or all(
        type(argument) in ATOMS or isinstance(argument, type) for argument in arguments
    )
