"""What `diff` compares: a file's values by their dotted names, however it nests them."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from ..pickling.rules.context import Call
from ..unpickling.limits import MEMORY
from ..unpickling.opcodes.symbols import Blob
from .conversion.tree import GONE, MAX_DEPTH, ConversionError, Leaf, Omissions, TreeBuilder
from .listing.key_paths import MissingKeyError, label, select
from .listing.survey import Survey, blaming

_MAX_VALUE_BYTES = 1 << 20
_NUMBERS = {int, float, bool}


@dataclass(eq=False)
class Opaque:
    """What is neither a plain value nor a plain tensor, and so stays a symbol."""

    symbol: Any


class _Builder(TreeBuilder):
    """Keeps the entries that a conversion would leave out, and leaves long bytes in the file."""

    def _value(self, value: Any, name: str) -> Any:
        if type(value) is Blob and value.size > _MAX_VALUE_BYTES:
            return Opaque(value)
        before = len(self._omissions.left_out)
        if (result := super()._value(value, name)) is GONE:
            del self._omissions.left_out[before:]
            return Opaque(value)
        return b"" if isinstance(result, Call) else result

    def _dict(self, entries: Any, name: str) -> dict[Any, Any]:
        """A key that is an object, such as an Enum, is compared as an entry beside its value."""
        named = []
        for position, (key, value) in enumerate(entries):
            if self._key(key, name) is GONE:
                named.append((f"{label(key, position)} (key)", key))
                key = label(key, position)
            named.append((key, value))
        return super()._dict(named, name)


class Entries:
    """Each value is a `Leaf`, an `Opaque`, a plain value or a list of numbers. A module has those
    of its state dict, and `omissions` names its other data."""

    def __init__(self, survey: Survey, keys: Sequence[str]) -> None:
        self.name = survey.readers[0].name
        self.values: dict[str, Any] = {}
        self.omissions = Omissions(MEMORY.limit(survey.size))
        try:
            selected = select(survey.root, keys)
        except MissingKeyError as error:
            raise MissingKeyError(f"in {self.name} {error}") from None
        with blaming(self.name):
            tree = _Builder(self.omissions, None, survey.root).build(selected)
        self._add(tree, "tensor" if isinstance(tree, Leaf) else "", 0)

    def _add(self, value: Any, name: str, depth: int) -> None:
        self.omissions.spend(name)
        if depth > MAX_DEPTH:
            raise ConversionError(f"{self.name} is nested too deeply. Pick a part with --select.")
        if isinstance(value, (list, tuple)) and value and _NUMBERS.issuperset(map(type, value)):
            self.omissions.spend(entries=len(value) // 16)
            value = list(value)
        elif isinstance(value, (dict, list, tuple)):
            for key, child in value.items() if isinstance(value, dict) else enumerate(value):
                is_alike = isinstance(value, dict) and type(key) is not str and str(key) in value
                key = f"{key} ({type(key).__name__})" if is_alike else key  # as are 1 and "1"
                self._add(child, f"{name}.{key}" if depth else str(key), depth + 1)
            return
        while name in self.values:  # two paths are spelt alike
            self.omissions.spend(name := f"{name}'")
        self.values[name] = value
