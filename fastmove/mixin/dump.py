"""One inline dump on a pickler of our own, whose hooks see only the user's objects."""

from __future__ import annotations

import functools
import types
from collections.abc import Callable
from typing import Any

from .._wire import session
from ..pickling.explain import raise_explained
from ..pickling.pickler import Override, override_for, persistent_id_of, run_with
from ..pickling.rules.context import SESSION, Call, Extent, Later
from ..tensors.views import View
from .context import HOLDERS, Handle, InlineContext, Ledger, Viewer

_OUR_CLASSES = frozenset((Call, Later, Handle, Ledger, Viewer))


def dump_inline(
    pickler: Any,
    dump: Callable[[Any], None],
    obj: object,
    context: InlineContext,
    override: Override | None = None,
    table: Any = None,
) -> None:
    """Calls `dump` with the rules installed on the pickler, behind the user's hooks.

    An object goes to the first that takes it: `override`, the pickler's own `reducer_override`,
    `table`, the rules. `override` and `table` come from a `fastmove.pickle.Pickler` that delegates
    to another module's pickler.
    """
    rules = override_for(context, None, getattr(pickler, "dispatch_table", None))
    persistent_id = persistent_id_of(pickler)
    curtain = _Curtain()

    def by_table(value: object) -> Any:
        return table[type(value)](value) if type(value) in table else NotImplemented

    hooks = [override] if override else []
    hooks += [pickler.reducer_override] if hasattr(pickler, "reducer_override") else []
    hooks += [by_table] if table else []

    def chained(value: object) -> Any:
        for hook in () if curtain.hides(value) else hooks:
            if (reduced := hook(value)) is not NotImplemented:
                return reduced
        if type(value) in _OUR_CLASSES and value is not wrapper:
            return curtain.extent.cover(value.__reduce_ex__(context.protocol))  # type: ignore[arg-type]
        reduced = rules(value)
        is_bare = type(reduced) is tuple and len(reduced) == 2 and type(reduced[0]) is Viewer
        return curtain.extent.cover(reduced) if is_bare else reduced

    def filtered(value: object) -> Any:
        return None if curtain.hides(value) else persistent_id(value)  # type: ignore[misc]

    wrapper = Call(session.finish, SESSION, obj)
    # With hooks that a second run would not have, the search for a culprit could blame wrongly.
    is_hooked = "reducer_override" in vars(pickler) or override or table or persistent_id
    try:
        # Data without tensors is written exactly as the standard module writes it.
        context.awaits_uploads = any(issubclass(type(x), HOLDERS) for x in context.discover(obj))
        run_with(
            pickler,
            functools.partial(dump, wrapper if context.awaits_uploads else obj),
            chained if hooks or persistent_id else rules,
            filtered if persistent_id else None,
        )
    except Exception:
        if type(pickler).__module__.startswith("fastmove.") and not is_hooked:
            raise_explained(obj, context)
        raise
    finally:
        context.ledger.forget()


class _Curtain:
    """Tells what the rules add to a pickle from what the user has given.

    The user's `persistent_id` is called for every object that is saved, down to the strings that
    name a function, and must see only their own. So when one of ours goes by, the curtain notes
    which parts of it the pickler will save next, and hides those too.
    """

    def __init__(self) -> None:
        self.extent = Extent()  # of a reduce value with nothing of the user's in it
        self._due: list[object] = []  # the parts of what was just hidden, the next one last
        self._described: set[int] = set()  # a pickler enters each tuple only once
        self._after_handle = False

    def hides(self, value: Any) -> bool:
        if self.extent:
            return True
        if self._due and type(value) is type(self._due[-1]) and value == self._due[-1]:
            self._due.pop()
            return True
        ours, self._due = _is_ours(value), []
        if ours and hasattr(value, "__qualname__"):  # from protocol 4 on, its names follow
            self._due = [value.__qualname__, value.__module__]
        elif self._after_handle and type(value) is tuple and len(value) == len(View._fields):
            ours = True  # the description of a view, in a tensor that has more to it
            if id(value) not in self._described:
                self._described.add(id(value))
                dtype, size, stride, *numbers = value
                self._due = [dtype, size, *size, stride, *stride, *numbers][::-1]
        self._after_handle = type(value) is Handle
        return ours


def _is_ours(value: Any, depth: int = 2) -> bool:
    """Whether a rule has added this to the pickle: a function, or the tuple of its arguments."""
    cls = type(value)
    if cls is tuple:
        return depth > 0 and any(_is_ours(item, depth - 1) for item in value)
    if cls is types.FunctionType or cls is type:
        return str(value.__module__).startswith("fastmove._wire.")
    return cls in _OUR_CLASSES
