"""Keeping what an untrusted pickle can cost in proportion to the size of its file."""

from __future__ import annotations

import _codecs
import collections
import functools
import io
import itertools
import math
import pickle
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import torch

from .._compat import _torch
from ..errors import CorruptDataError
from .opcodes.decoding import COUNTED, OPCODES, decode


class Allowance(NamedTuple):
    """How much of something a file may ask for: a part that is free, and more for each byte."""

    free: int
    per_byte: int

    def limit(self, file_bytes: int) -> int:
        return self.free + self.per_byte * file_bytes


MEMORY = Allowance(128 << 20, 100)  # bytes for a pickle's calls, or for its listing
UNPACKED_OPCODES = Allowance(1 << 20, 16)  # in a compressed pickle
UNPACKED_BYTES = Allowance(256 << 20, 100)  # of a compressed file
COPIED_ITEMS = Allowance(1 << 22, 1)  # such as dimensions, by the calls that a listing follows


class Budget:
    """What is left of a limit. Spending more raises what `refusal` returns."""

    def __init__(self, limit: int, refusal: Callable[[], Exception]) -> None:
        self._left, self._refusal = limit, refusal

    def spend(self, amount: int) -> None:
        self._left -= amount
        if self._left < 0:
            raise self._refusal()


_ITEM_BYTES = 100  # an entry of a set or a dict
_ROW_BYTES = 1000  # each tensor that iterating over a tensor makes
_WIDEST_BYTES = 16  # what one character or element can become
_ACTIONS = frozenset((pickle.REDUCE, pickle.NEWOBJ, pickle.BUILD, pickle.SETITEM, pickle.SETITEMS))
# The bytes after each opcode, and whether they give the length of more. Lines are read apart.
_ARGUMENTS = {code: (opcode.width, opcode.layout == COUNTED) for code, opcode in OPCODES.items()}
_VIEWS = "tensor tensor_v2 tensor_v3 parameter meta_tensor_no_storage wrapper_subclass"


def check_opcodes(graph: bytes, file_bytes: int, name: str) -> None:
    """Refuses a pickle with far more opcodes than its file has bytes. Deflate packs a thousand
    opcodes into a byte, and each of them can make an object."""
    limit = UNPACKED_OPCODES.limit(file_bytes)
    if len(graph) <= limit:
        return
    try:
        opcodes = decode(io.BytesIO(graph), len(graph))
        if next(itertools.islice(opcodes, limit, None), None) is None:
            return
    except (EOFError, ValueError):
        pass  # a more lenient unpickler might go on
    raise CorruptDataError(
        f"{name} has {file_bytes:,} bytes, and its pickle unpacks to over {limit:,} opcodes. "
        "If you trust it, zip it again without compression."
    )


class TooLargeError(CorruptDataError):
    pass


class Limited:
    """torch's restricted unpickler, with a budget for memory.

    That unpickler allows calls such as `bytearray(2**40)`, so each call is charged before it runs.
    What a call costs depends on the results of earlier ones, so only torch's live stack can tell.
    Its loop has no hook, so its `read` is replaced, and the charge is made as an opcode is read.
    """

    def __init__(self, unpickler: Any, file_bytes: int, name: str) -> None:
        self._unpickler = unpickler
        limit = MEMORY.limit(file_bytes)
        self._charge = Budget(
            limit,
            lambda: TooLargeError(
                f"{name} asks for over {limit:,} bytes beyond its tensors, which is out of all "
                "proportion to its size. If you trust it, pass weights_only=False."
            ),
        ).spend

    def load(self) -> Any:
        _check_the_hook()
        return self._load()

    def _load(self) -> Any:
        unpickler = self._unpickler
        read = unpickler.read
        argument_bytes, is_length = 0, False

        def read_and_charge(size: int) -> bytes:
            """torch reads opcodes and arguments alike, so the latter are counted off."""
            nonlocal argument_bytes, is_length
            data = read(size)
            if argument_bytes or size != 1:
                argument_bytes = max(argument_bytes - size, 0)
                if is_length:
                    argument_bytes, is_length = int.from_bytes(data, "little"), False
            elif data not in _ACTIONS:
                argument_bytes, is_length = _ARGUMENTS.get(data, (0, False))
            elif data in (pickle.SETITEM, pickle.SETITEMS):
                self._charge_hashes(unpickler.stack[-2 if data == pickle.SETITEM else 0 :: 2])
            elif len(unpickler.stack) > 1:
                charge = self._charge_build if data == pickle.BUILD else self._charge_call
                charge(*unpickler.stack[-2:])
            return data

        unpickler.read = read_and_charge
        try:
            return unpickler.load()
        finally:
            unpickler.read = read

    def _charge_hashes(self, keys: Iterable[Any]) -> None:
        """Charges for the time that hashing takes. A tuple does not cache its hash, so a small
        pickle can nest one shared tuple in a key until hashing it takes for ever."""
        pending = [key for key in keys if isinstance(key, tuple)]
        while pending:
            self._charge(_WIDEST_BYTES * len(key := pending.pop()))
            pending += (item for item in key if isinstance(item, tuple))

    def _charge_build(self, obj: Any, state: Any) -> None:
        self._charge_state(state)
        cls = type(obj)
        # What the `__setstate__` of a class that the user has allowed does is the user's to judge.
        if id(cls) in _torchs_own() or not hasattr(cls, "__setstate__"):
            parts = state if type(state) is tuple and not torch.is_tensor(obj) else [state]
            for part in parts:
                if isinstance(part, (list, torch.Tensor)):  # taken apart as pairs, or as arguments
                    self._charge_copy(part, keeps_tensors_whole=False)

    def _charge_state(self, state: Any) -> None:
        for part in state[:2] if type(state) is tuple else [state]:
            if isinstance(part, dict):
                self._charge(_ITEM_BYTES * len(part))

    def _charge_call(self, function: Any, arguments: Any) -> None:
        """Charges for the most that a call can allocate. The calls that ordinary files make are
        known, and any other is taken to copy all of its arguments."""
        if type(arguments) is not tuple:  # torch unpacks any iterable, even a tensor
            if callable(function):
                self._charge_copy(arguments, keeps_tensors_whole=False)
            arguments = tuple(arguments) if type(arguments) is list else ()
        if not arguments or (key := id(function)) in _view_makers() or key not in _torchs_own():
            return
        if function is _torch.rebuild_from_type_v2 and len(arguments) == 4:
            self._charge(_ITEM_BYTES)
            self._charge_state(arguments[3])
            self._charge_call(arguments[0], arguments[2])
        elif function is _torch.rebuild_parameter_with_state:
            self._charge_state(arguments[-1])
        elif (function is bytearray and type(arguments[0]) is bytes) or (
            function is _codecs.encode and _is_latin(arguments)
        ):
            self._charge(len(arguments[0]))
        elif function in (set, collections.Counter) and type(arguments[0]) in (list, dict):
            self._charge(_ITEM_BYTES * len(arguments[0]))  # the items stay as they are
            self._charge_hashes(arguments[0])
        elif function is collections.OrderedDict and _are_pairs(arguments[0]):
            self._charge(_ITEM_BYTES * len(arguments[0]))
            self._charge_hashes(key for key, _ in arguments[0])
        else:
            if isinstance(function, type) and function is not complex:  # numbers may be a shape
                shape = arguments[0] if type(arguments[0]) is torch.Size else arguments[:64]
                self._charge(_WIDEST_BYTES * math.prod(abs(n) for n in shape if type(n) is int))
            self._charge_copy(arguments, getattr(function, "__module__", "") == "torch._utils")

    def _charge_copy(self, value: Any, keeps_tensors_whole: bool) -> None:
        """Charges for a deep copy. torch's rebuilding functions at most copy a tensor as it is.
        Any other callable may iterate over it, which makes an object of each element."""
        pending = [value]
        while pending:
            value = pending.pop()
            if isinstance(value, (list, tuple, set, dict)):
                self._charge(_ITEM_BYTES * len(value))
                pending += value
            elif isinstance(value, (str, bytes, bytearray)):
                self._charge(_WIDEST_BYTES * len(value))
            elif isinstance(value, torch.Tensor):
                with _torch.without_subclasses():
                    each = value.element_size() if keeps_tensors_whole else _ROW_BYTES
                    rows = 0 if keeps_tensors_whole or not value.dim() else value.size(0)
                    self._charge(each * max(value.numel(), rows))
            elif isinstance(value, torch.TypedStorage):
                each = 1 if keeps_tensors_whole else _ITEM_BYTES
                self._charge(each * value._untyped_storage.nbytes())


@functools.cache
def _check_the_hook() -> None:
    """If a new torch read its opcodes in another way, nothing would be charged, and no load would
    show it. So the first load runs a harmless call, which has to be charged."""
    harmless = b"\x80\x02cbuiltins\nbytearray\nK\x07\x85R."  # bytearray(7)
    limited, charges = Limited(_torch.RestrictedUnpickler(io.BytesIO(harmless)), 0, ""), list[int]()
    limited._charge = lambda amount: charges.append(amount)
    limited._load()
    if not any(charges):
        raise RuntimeError(
            f"fastmove cannot limit what an untrusted file costs on torch {torch.__version__}. "
            "Upgrade fastmove, or pass weights_only=False if you trust the file."
        )


def _is_latin(arguments: tuple[Any, ...]) -> bool:
    """Whether these are the arguments of `encode` with which protocol 2 writes bytes."""
    return [*map(type, arguments)] == [str, str] and arguments[1] == "latin1"


def _are_pairs(items: Any) -> bool:
    """Whether these are an OrderedDict's items as Python 2 wrote them, in its one argument."""
    return type(items) is list and all(type(i) in (list, tuple) and len(i) == 2 for i in items)


@functools.cache
def _view_makers() -> set[int]:
    """The ids of the callables that only make a view, and so cost nothing."""
    views = [torch.nn.Parameter, *(getattr(_torch, f"rebuild_{name}") for name in _VIEWS.split())]
    return set(map(id, views))


@functools.cache
def _torchs_own() -> set[int]:
    """The ids of the globals that torch itself allows. Those that the user adds are not charged."""
    return set(map(id, _torch.allowed_globals().values()))
