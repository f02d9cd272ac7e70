"""Applying the rules under someone else's pickler, while it saves one root.

A root's `__reduce_ex__` changes nothing outside its reduce value. That value carries steps, and it
is the pickler that takes them, by saving them in order:

1. *Opening.* It is shown the ledger that was last used from the same anchor. If its memo does not
   have that one, it gets a new one. Then the scope starts to answer for the classes that it lends.
2. The root's state.
3. *Closing*, after which the loaded pickle waits for its uploads.

If the dump fails in between, the pickler frees the reduce value, and with it a token on which the
scope's life hangs. Should something keep the token, the scope stays open for later dumps from that
anchor. They are then written with the rules, and still with their own values: see stream.py.
"""

from __future__ import annotations

import functools
import pickle
import threading
import weakref
from collections.abc import Callable
from types import FrameType
from typing import Any

from .._wire import marks, objects, session
from ..errors import warn
from . import loans
from .callers import Anchor, anchor_of
from .carriers import Carrier, Opening
from .context import SESSION, Call, Later, Reduced, Root
from .rules import BASIC_TYPES, Rule, modules
from .rules.objects import amend, state_of
from .stream import HOLDERS, Ledger, StreamContext
from .walk import ATOMS, walk

_ledgers: dict[Anchor, weakref.ref[Ledger]] = {}


def scope_at(frame: FrameType | None) -> Scope | None:
    """The open scope of the dump that made this call."""
    return loans.borrowers.get(anchor_of(frame)) if loans.borrowers else None


class Scope(StreamContext):
    inside_root = True

    def __init__(self, protocol: int, pickle_module: Any) -> None:
        super().__init__(protocol, pickle_module, True, Ledger())
        self.root_id = 0
        self._was_reached = False
        self._rules: dict[type, Rule | None] = {}
        self._settled: set[type] = set()
        self._entered: object = None
        self._anchor: Anchor | None = None  # while it is open
        self._outer: Scope | None = None
        self._token: Callable[[], object] = lambda: None
        self._contents: object = None  # to be walked on opening

    def enter_root(self, reduced: Reduced) -> Reduced:
        return reduced

    def rule_for(self, cls: type) -> Rule | None:
        if cls not in self._rules:
            self._rules[cls] = super().rule_for(cls)
        return self._rules[cls]

    def reduce(self, obj: object) -> Any:
        rule = self.rule_for(type(obj))
        return rule(obj, self) if rule else self.usual(obj)

    def reduce_entered(self, root: Root) -> Any:
        """For the mixin's `__reduce_ex__`. A subclass's own is running already, if it has one."""
        self._entered = root
        try:
            return self.reduce(root)
        finally:
            self._entered = None

    def _ask(self, obj: Any) -> Any:
        # Also for a twin that a rule has made of the root.
        if self._entered is not None and isinstance(obj, Root):
            return super(Root, obj).__reduce_ex__(self.protocol)  # type: ignore[misc]
        return super()._ask(obj)

    def discover(self, root: object) -> list[Any]:
        found = [] if self._anchor is None else super().discover(root)
        for obj in found:
            if (cls := type(obj)) in self._settled:
                continue
            if self.rule_for(cls) is None or self._reaches_mixin(cls):
                self._settled.add(cls)
            elif self._needs_entry(obj):
                self._settled.add(cls)
                loans.lend(cls)
        return found

    @staticmethod
    def _reaches_mixin(cls: type) -> bool:
        return Root in cls.__mro__ and not loans.ignores_protocol(cls)

    def _needs_entry(self, obj: object) -> bool:
        if marks.marked(obj):
            return True
        cls = type(obj)
        return loans.ignores_protocol(cls) and (
            self.has_user_code(cls) or not modules.is_ordinary(obj)
        )

    def enclose(self, root: Root, is_wrapped: bool) -> Any:
        """The root's reduce value, with the steps in it.

        `is_wrapped` says that the class's own `__reduce_ex__` gets it first. That may look at it
        or edit it, so it keeps its usual shape wherever it can.
        """
        reduced = self.reduce_entered(root)
        if isinstance(reduced, str):
            return reduced
        reduced, hook_id = _without_hook_step(reduced)
        function, arguments, state = *reduced[:2], state_of(reduced)
        # Items come as iterators, which cannot be looked into.
        items = [None if part is None else list(part) for part in reduced[3:5]]
        reduced = *reduced[:3], *(None if i is None else iter(i) for i in items), *reduced[5:]
        by_value = self.pickle_module is not pickle  # then even a class may hold tensors
        opens_early = by_value or any(items) or not all(map(_is_trivial, arguments))
        if state is None:
            if not opens_early:
                return reduced
            reduced = amend(reduced, None, [(objects.same,)])
        self.root_id, self._contents = id(root), (arguments, items, reduced[2])
        carrier = Carrier.of(reduced[2], self, hook_id, is_wrapped)
        if opens_early:  # the function is the first thing that a pickler saves
            function = Opening(function, self)
        if is_wrapped:
            weakref.finalize(self._token(), self._warn_if_dropped, type(root)).atexit = False
        return function, arguments, carrier, *reduced[3:]

    def enclose_value(self, value: object, by_value: Callable[[], Reduced]) -> Reduced:
        """Unpickles as `value`. A pickler that sees no loans gets `by_value()` instead."""
        self._contents = value
        chosen = Later(lambda: (objects.same, (value,)) if self._anchor else by_value())
        return self.around(chosen, self.new_token(), None)

    def new_token(self) -> object:
        token = set[None]()  # a pickler saves a set without running any Python
        self._token = weakref.ref(token)
        return token

    def around(self, value: object, token: object, hook_id: int | None) -> Reduced:
        """Unpickles as `value`, which is saved inside the scope."""
        closing = Later(functools.partial(self._close, hook_id))
        return session.finish, (Opening(SESSION, self), value, closing, token)

    def opening(self, frame: FrameType | None, then: object) -> Reduced:
        """Unpickles as `then`. Every new pickler takes the same steps, so the bytes repeat."""
        if self._was_reached or self._token() is None:
            return objects.same, (then,)
        self._was_reached = True
        anchor = anchor_of(frame)
        shown = _ledgers.get(anchor, lambda: None)() or self.ledger
        times = shown.times_reduced

        def check_ledger() -> Reduced:
            if shown.times_reduced == times == 1:
                return self._open(anchor, shown, then)
            ledger, probe = Ledger(), loans.Probe()
            _ledgers[anchor] = weakref.ref(ledger, functools.partial(_ledgers.pop, anchor))

            def check_probe() -> Reduced:
                ledger.sees_loans = probe.sees_loans
                return self._open(anchor, ledger, then)

            return ledger, (Call(probe, Later(check_probe)),)

        return shown, (Later(check_ledger),)

    def _open(self, anchor: Anchor, ledger: Ledger, then: object) -> Reduced:
        self.ledger = ledger
        contents, self._contents = self._contents, None
        if ledger.sees_loans:
            self._anchor, self._outer = anchor, loans.borrowers.get(anchor)
            ledger.prefetcher.discard()
            for cls in BASIC_TYPES:
                loans.lend(cls)
            self.discover(contents)
            self._token = weakref.ref(self._token(), functools.partial(loans.borrowers.pop, anchor))
            loans.borrowers[anchor] = self
        elif self.root_id:
            self.warn(
                "this pickler has a dispatch_table of its own, so a Relocatable is written as "
                "torch would. Use fastmove.pickle.Pickler, or wrap it in fastmove.portable()."
            )
        return objects.same, (then,)

    def _close(self, hook_id: int | None) -> Reduced:
        self.close()
        return (tuple, ()) if hook_id is None else (objects.reserve_hook_ids, (None, hook_id))

    def close(self) -> None:
        anchor, outer = self._anchor, self._outer
        self._anchor, self._outer, self._token = None, None, lambda: None
        self.ledger.prefetcher.discard()
        if anchor is not None and loans.borrowers.get(anchor) is self:
            if outer is not None and outer._token() is not None:
                loans.borrowers[anchor] = outer
            else:
                del loans.borrowers[anchor]

    def _warn_if_dropped(self, cls: type) -> None:
        if self._was_reached or any(key[0] == threading.get_ident() for key in [*loans.borrowers]):
            return
        if any(issubclass(type(obj), HOLDERS) for obj in walk(self._contents, {})):
            warn(
                f"{cls.__name__}.__reduce_ex__ did not pass on the state that it got from super(), "
                "so its tensors are written as torch would. Edit that state in place instead."
            )


def _is_trivial(argument: object) -> bool:
    return type(argument) in ATOMS or isinstance(argument, type)


def _without_hook_step(reduced: Reduced) -> tuple[Reduced, int | None]:
    """Takes out the one step that is common, so that a module with hooks needs no state setter."""
    if len(reduced) == 6 and reduced[5] is objects.run:
        functions, values = [step[0] for step in reduced[2]], [step[-1] for step in reduced[2]]
        if functions == [objects.set_state, objects.reserve_hook_ids]:
            return (*reduced[:2], values[0], *reduced[3:5]), values[1]
    return reduced, None
