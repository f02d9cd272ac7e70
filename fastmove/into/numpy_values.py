"""NumPy's values, and Python's random generators, in a form that `weights_only` accepts.

A number is stored as Python's, an array as a tensor, and a generator as its state. A table beside
them says, by path, what each was. `torch.load` ignores the table, and still gives usable values.
"""

from __future__ import annotations

import contextlib
import copy
import dataclasses
import random
import sys
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from ..reading.optimizer_state import RUN_KEY
from ..reading.renaming import Renaming
from ..tensors.containers import ATOMS, Path, Search, all_items, without_data

Origins = dict[Path, tuple[Any, ...]]  # a kind, and what else it takes to rebuild the value

_BIT_GENERATORS = ("MT19937", "PCG64", "PCG64DXSM", "Philox", "SFC64")
_NUMBERS = "?bBhHiIlLqQefdFD"  # the types that torch has too, and that Python's hold exactly


def _numpy() -> Any:
    """NumPy, or None. It is optional, and no value can be its own before it is imported."""
    return sys.modules.get("numpy")


def is_array(value: Any) -> bool:
    return type(value) is getattr(_numpy(), "ndarray", None) and not value.dtype.hasobject


def is_generator(value: Any) -> bool:
    if type(value) is random.Random:
        return True
    is_numpys = type(value).__module__.startswith("numpy.random.")
    return is_numpys and type(_bits_of(value)).__name__ in _BIT_GENERATORS


def _bits_of(generator: Any) -> Any:
    """A Generator and a RandomState each draw from a bit generator."""
    return getattr(generator, "_bit_generator", generator)


def copy_generator(target: Any, source: Any) -> None:
    """Gives `target` the state of `source`, for two that `are_alike`."""
    if type(target) is random.Random:
        target.setstate(source.getstate())
    elif hasattr(target, "set_state"):  # a RandomState, which may hold half a pair of numbers
        target.set_state(source.get_state(legacy=False))
    else:  # with the seed sequence, from which `spawn` goes on
        _bits_of(target).__setstate__(copy.deepcopy(_bits_of(source).__getstate__()))


def are_alike(generator: Any, other: Any) -> bool:
    return type(generator) is type(other) and type(_bits_of(generator)) is type(_bits_of(other))


def as_lists(state: Any) -> Any:
    """A generator's state, without its arrays."""
    if isinstance(state, dict):
        return {key: as_lists(item) for key, item in state.items()}
    return state.tolist() if hasattr(state, "tolist") else state


def encoded(root: Any) -> tuple[Any, Origins]:
    """A copy with stand-ins, whose tensors share the arrays' memory, and the table for them."""
    scalar: Any = getattr(_numpy(), "generic", ())
    origins: Origins = {}
    done: dict[int, tuple[Any, tuple[Any, ...] | None]] = {}  # so that shared values stay so

    def is_scalar(value: Any) -> bool:
        return isinstance(value, scalar) and not value.dtype.hasobject

    def is_wanted(_: Sequence[Any], value: Any) -> bool:
        if isinstance(value, (dict, set)):
            kinds = set(map(type, value)) - ATOMS
            return bool(kinds) and any(issubclass(cls, scalar) for cls in kinds)
        return is_scalar(value) or is_array(value) or is_generator(value)

    def items_of(value: Any) -> list[tuple[Any, Any]] | None:
        return None if (items := all_items(value)) is None else without_data(items, number=int)

    def plain_key(key: Any) -> Any:
        """Python's number or text is equal to NumPy's, and finds the same entry."""
        return key.item() if is_scalar(key) and key.dtype.char in f"{_NUMBERS}U" else key

    def stand_in(path: Path, value: Any) -> tuple[Any, tuple[Any, ...] | None]:
        if isinstance(value, set):
            return type(value)(map(plain_key, value)), None
        if isinstance(value, dict):
            (rekeyed := copy.copy(value)).clear()
            for key, item in value.items():
                rekeyed[plain_key(key)] = below((*path, plain_key(key)), item)
            return rekeyed, None
        return _generator_state(value) if is_generator(value) else _number_or_tensor(value)

    def below(start: Path, part: Any) -> Any:
        def change(path: Path, value: Any) -> Any:
            new, origin = done.get(id(value)) or stand_in(start + path, value)
            done[id(value)] = new, origin
            if origin:
                origins[start + path] = origin
            return new

        return Search(part, is_wanted, items_of).replaced(change)

    return below((), root), origins


def _number_or_tensor(value: Any) -> tuple[Any, tuple[Any, ...]]:
    numpy, dtype = _numpy(), value.dtype
    description = numpy.lib.format.dtype_to_descr(dtype)
    kind = "array" if is_array(value) else "scalar"
    if kind == "scalar" and dtype.char in f"{_NUMBERS}U":
        return value.item(), ("number", description)
    array = numpy.asarray(value)
    if dtype.char in _NUMBERS and dtype.isnative and array.flags.writeable and array.flags.aligned:
        with contextlib.suppress(TypeError, ValueError):  # such as for a negative stride
            return torch.from_numpy(array), ("tensor",)
    data = numpy.frombuffer(array.tobytes(), numpy.uint8).copy()
    return torch.from_numpy(data), (kind, description, array.shape)


def _generator_state(generator: Any) -> tuple[Any, tuple[Any, ...]]:
    if type(generator) is random.Random:
        return generator.getstate(), ("Random",)
    if hasattr(generator, "get_state"):
        return as_lists(generator.get_state(legacy=False)), ("RandomState",)
    bits = _bits_of(generator)
    seeds = as_lists(getattr(getattr(bits, "seed_seq", None), "state", None))
    return as_lists(bits.state), ("BitGenerator" if bits is generator else "Generator", seeds)


@dataclasses.dataclass
class _Sealed:
    """A stand-in with its origin, as one value that a renaming does not enter."""

    value: Any
    origin: tuple[Any, ...]


def _stand_ins(root: Any, origins: Mapping[Path, Any]) -> Search:
    depths = set(map(len, origins))
    return Search(root, lambda keys, _: len(keys) in depths and (*keys,) in origins, all_items)


def renamed(saved: dict[Any, Any], renaming: Renaming) -> Any:
    """Renames a run's checkpoint, and brings its table of origins up to date."""
    if not (origins := saved[RUN_KEY].get("numpy")):
        return renaming.apply(saved)
    sealed = _stand_ins(saved, origins).replaced(lambda path, value: _Sealed(value, origins[path]))
    search = Search(renaming.apply(sealed), lambda _, value: type(value) is _Sealed)
    saved[RUN_KEY]["numpy"] = {path: each.origin for path, each in search}
    return search.replaced(lambda _, each: each.value)


def decoded(root: Any, origins: Mapping[Path, Any], fetch: Callable[[list[Any]], None]) -> Any:
    """Undoes `encoded`. `fetch` has to give the listed stand-ins their data, on the CPU."""
    if not origins:
        return root
    search, done = _stand_ins(root, origins), dict[int, Any]()
    fetch([value for _, value in search])

    def change(path: Path, value: Any) -> Any:
        if origins[path][0] == "number":  # Python shares small ones among all their users
            return _rebuilt(value, *origins[path])
        if id(value) not in done:
            done[id(value)] = _rebuilt(value, *origins[path])
        return done[id(value)]

    return search.replaced(change)


def _rebuilt(value: Any, kind: str, *details: Any) -> Any:
    if kind == "Random":
        (generator := random.Random()).setstate(value)
        return generator
    import numpy

    if kind == "tensor":
        return value.numpy()
    if kind == "number":
        return numpy.lib.format.descr_to_dtype(details[0]).type(value)
    if kind in ("array", "scalar"):
        dtype = numpy.lib.format.descr_to_dtype(details[0])
        if dtype.hasobject:  # it would take the bytes for pointers
            raise ValueError("the checkpoint describes an array of objects by its bytes")
        array = numpy.ndarray(details[1], dtype, value.numpy())
        return array if kind == "array" else array[()]
    classes = {name: getattr(numpy.random, name) for name in _BIT_GENERATORS}
    seeds = numpy.random.SeedSequence(**details[0]) if details and details[0] else None
    bits = classes[value["bit_generator"]](seeds)
    if kind == "RandomState":
        (legacy := numpy.random.RandomState(bits)).set_state(value)
        return legacy
    bits.state = value
    return numpy.random.Generator(bits) if kind == "Generator" else bits
