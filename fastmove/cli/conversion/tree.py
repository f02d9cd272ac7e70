"""From a listing to real containers and values, with a `Leaf` in place of each tensor."""

from __future__ import annotations

import codecs
import collections
import math
from dataclasses import dataclass
from typing import Any

import torch

from ...pickling.rules.context import Call
from ...reading.dtypes import can_convert
from ...reading.optimizer_state import optimizer_keys
from ...tensors.views import CONJUGATE, PARAMETER, REQUIRES_GRAD, View
from ...unpickling.limits import Budget
from ...unpickling.opcodes.symbols import Node
from ..listing.key_paths import MEMBER_TABLES, joined, label, walk
from ..listing.lister import Size, Storage, Tensor
from ..listing.values import UNKNOWN, array, atom, pairs, text_entries
from . import objects

GONE = object()
MAX_DEPTH = 100
_MAX_KEY_ITEMS = 64
_ENTRY_BYTES = 200


class ConversionError(Exception):
    """The file is sound, but cannot be converted as asked."""


class Omissions:
    """What a conversion leaves out, and how much it may still build."""

    def __init__(self, room_bytes: int) -> None:
        self.left_out: list[tuple[str, str]] = []
        refusal = "it has far more names than its size can account for. Pick a part with --select."
        self._budget = Budget(room_bytes, lambda: ConversionError(refusal))

    def spend(self, name: str = "", entries: int = 1) -> None:
        """What is shared gets a name for each path to it, and paths can double at each level."""
        self._budget.spend(entries * _ENTRY_BYTES + len(name))

    def leave(self, name: str, what: str) -> Any:
        """Returns GONE, to stand in for the value."""
        self.spend(name + what)
        self.left_out.append((name, what))
        return GONE

    def nothing_left(self) -> ConversionError:
        some = "".join(f" {name or 'It'} is {what}." for name, what in self.left_out[:5])
        return ConversionError(
            f"it has no tensor that can be converted.{some} `fastmove inspect` shows what it "
            "holds, and --select reaches into objects."
        )


@dataclass(eq=False)
class Leaf:
    """A tensor of the input, and the dtype that it gets in the output."""

    name: str
    storage: Storage
    view: View
    dtype: torch.dtype


class TreeBuilder:
    """Builds the value of a symbol, or gives GONE for one that is left out. That loses its entry in
    a dict, and becomes None in a list or a tuple."""

    def __init__(self, omissions: Omissions, dtype: torch.dtype | None, whole: Any) -> None:
        """`whole` is the file's root, of which only a part may be built."""
        self._omissions, self._dtype = omissions, dtype
        self._leave = omissions.leave
        self._optimizer_state = _optimizer_state(whole) if dtype else set()
        self.simplified: list[tuple[str, str]] = []  # what has lost its class, and what it was
        self.shared: set[str] = set()  # for each value with several names, the first
        self._built: dict[int, tuple[Any, str]] = {}  # each value and its first name, by symbol id
        self._open: set[int] = set()  # the symbols that are being built
        self._used: set[int] = set()  # the modules and tensors that are accounted for
        self._aside: list[tuple[str, Any, str]] = []  # see `build`

    def build(self, root: Any) -> Any:
        """A module's plain attribute is often just another way to its parameters. So those that
        were set aside count as left out only if they lead to data that the tree lacks."""
        tree = self._value(root, "")
        seen = set(self._used)
        for name, value, what in self._aside:
            inside = (each for _, each in walk(value, seen))
            found = (each for each in inside if isinstance(each, Tensor) or array(each))
            if isinstance(value, Tensor) or [each for each in found if id(each) not in self._used]:
                self._leave(name, what)
        return tree

    def _enter(self, value: Any, name: str) -> bool:
        self._omissions.spend(name)
        if id(value) in self._open:
            self._leave(name, "a reference to what contains it")
        elif len(self._open) >= MAX_DEPTH:
            self._leave(name, f"nested more than {MAX_DEPTH} deep")
        else:
            self._open.add(id(value))
            return True
        return False

    def _value(self, value: Any, name: str) -> Any:
        if value is None or type(value) in (bool, float, str):
            return value
        if id(value) in self._built:
            result, first_name = self._built[id(value)]
            self.shared.add(first_name)
            return result
        result = self._atom(value, name)
        if type(result) is bytes and not result:  # pickle would name a function that torch refuses
            result = Call(codecs.encode, "", "latin1")
        if result is UNKNOWN:
            if not self._enter(value, name):
                return GONE
            result = self._compound(value, name)
            self._open.remove(id(value))
        if result is not GONE and type(value) is not int:
            self._built[id(value)] = result, name
        return result

    def _atom(self, symbol: Any, name: str, max_bytes: float = math.inf) -> Any:
        result = atom(symbol, max_bytes)
        if result is not UNKNOWN and type(symbol) is Node and symbol.maker.startswith("numpy."):
            self.simplified.append((name, "a NumPy scalar"))
        return result

    def _key(self, symbol: Any, name: str) -> Any:
        """A plain value or a short tuple of them, which is quick to hash. Otherwise GONE."""
        is_tuple = type(symbol) is tuple and len(symbol) <= _MAX_KEY_ITEMS
        parts = [self._atom(part, name, 1 << 16) for part in (symbol if is_tuple else [symbol])]
        if any(p is UNKNOWN or type(p) is bytearray or (type(p) is bytes and not p) for p in parts):
            return GONE
        return tuple(parts) if is_tuple else parts[0]

    def _compound(self, value: Any, name: str) -> Any:
        if isinstance(value, Tensor):
            return self._tensor(value, name, detach=False)
        if (members := objects.set_members(value)) is not None:
            self._omissions.spend(entries=len(members))
            keys = [self._key(member, name) for member in members]
            return self._leave(name, "a set of objects") if GONE in keys else set(keys)
        if type(value) is Size and all(type(n) is int and abs(n) < 1 << 63 for n in value):
            return torch.Size(value)
        if isinstance(value, (list, tuple)):
            items = (self._value(item, joined(name, str(i))) for i, item in enumerate(value))
            kept = [None if item is GONE else item for item in items]
            return kept if isinstance(value, list) else tuple(kept)
        if not objects.is_object(value):
            return self._leave(name, objects.described(value))
        if value.maker == "collections.Counter" and len(value.arguments) == 1:
            return collections.Counter(self._dict(pairs(value.arguments[0]), name))
        found = self._attributes(value)
        if objects.is_module(found):
            state: Any = collections.OrderedDict()
            state._metadata = collections.OrderedDict()
            self._module(value, found, state, name, "")
            self.simplified.append((name, "a whole module"))
            return state
        if objects.is_dict(value) or value.pairs:
            return self._mapping(value, found, name)
        if len(self._open) == 1 and found and not value.items:  # it is all that was asked for
            self._leave(name, f"the class {value.maker}, whose attributes are kept as a dict")
            return self._dict(found.items(), name)
        return self._leave(name, objects.described(value))

    def _attributes(self, node: Node) -> dict[str, Any]:
        found = objects.attributes(node)
        self._omissions.spend(entries=len(found) // 8)
        return found

    def _mapping(self, node: Node, found: dict[str, Any], name: str) -> Any:
        result: Any = self._dict(pairs(node), name)
        if not objects.is_dict(node):
            self._leave(name, f"the class {node.maker}, whose items are kept as a dict")
        elif node.maker == "collections.defaultdict":
            self.simplified.append((name, "a defaultdict"))
        if node.maker == "collections.OrderedDict" or "_metadata" in found:
            result = collections.OrderedDict(result)
        for key, value in found.items():
            if key != "_metadata":
                if key not in result:
                    self._leave(joined(name, key), "an attribute of a dict")
            elif (kept := self._value(value, joined(name, key))) is not GONE:
                result._metadata = kept
        return result

    def _dict(self, entries: Any, name: str) -> dict[Any, Any]:
        result = {}
        for position, (symbol, value) in enumerate(entries):
            path = joined(name, label(symbol, position))
            self._omissions.spend(entries=1)
            if (key := self._key(symbol, path)) is GONE:
                self._leave(path, "an entry whose key is an object")
            elif (kept := self._value(value, path)) is not GONE:
                result[key] = kept
        return result

    def _tensor(self, tensor: Any, name: str, detach: bool) -> Any:
        """A `Leaf`, or GONE. `detach` is for a module's member, as a state dict holds it."""
        if not isinstance(tensor, Tensor):
            return self._leave(name, objects.described(tensor))
        self._used.add(id(tensor))
        if what := obstacle(tensor):
            return self._leave(name, what)
        view = tensor.view()
        if tensor.maker != "torch.Tensor":
            self._leave(name, f"the class {tensor.maker}, whose data is kept as a plain tensor")
        for key, value in self._attributes(tensor).items():
            if key == "requires_grad":
                view = view._replace(flags=view.flags | REQUIRES_GRAD * (value is True))
            elif detach:
                self._aside.append((joined(name, key), value, "an attribute of a tensor"))
            else:
                self._leave(joined(name, key), "an attribute of a tensor")
        # A lone number that is no Parameter is a counter, such as an optimizer's step.
        converts = can_convert(view.dtype) and (view.size or view.flags & PARAMETER)
        is_kept = tensor in self._optimizer_state and not view.flags & (PARAMETER | REQUIRES_GRAD)
        dtype = self._dtype if self._dtype and converts and not is_kept else view.dtype
        if detach:
            view = view._replace(flags=view.flags & ~(PARAMETER | REQUIRES_GRAD))
        return Leaf(name, tensor.storage, view, dtype)

    def _module(self, node: Node, found: dict[str, Any], state: Any, base: str, path: str) -> None:
        """Does what `Module.state_dict` does. `base` names the outermost module in the file."""
        self._used.add(id(node))
        name, prefix = (joined(base, path), f"{path}.") if path else (base, "")
        state._metadata[path] = objects.metadata(node, found)
        if objects.has_own_state_dict(node, found):
            self._leave(name, "whatever this module's own code adds to its state dict or renames")
        transient = objects.set_members(found.get("_non_persistent_buffers_set")) or ()
        transient_names = {key for key in transient if type(key) is str}
        for table in MEMBER_TABLES:
            for position, (key, value) in enumerate(pairs(found[table])):
                own = joined(name, label(key, position))
                self._omissions.spend(prefix + own)
                if value is None:
                    continue
                if type(key) is not str:
                    self._leave(own, "an entry whose key is an object")
                elif table == "_modules":
                    self._submodule(value, state, base, prefix + key)
                elif table == "_buffers" and key in transient_names:
                    self._leave(own, "a non-persistent buffer")
                elif (leaf := self._tensor(value, own, detach=True)) is not GONE:
                    state[prefix + key] = leaf
        for key, value in found.items():
            if key not in MEMBER_TABLES and isinstance(value, (Node, list, tuple)):
                self._aside.append((joined(name, key), value, "a plain attribute of a module"))

    def _submodule(self, value: Any, state: Any, base: str, path: str) -> None:
        found = self._attributes(value) if objects.is_object(value) else {}
        if not objects.is_module(found):
            self._leave(joined(base, path), objects.described(value))
        elif self._enter(value, joined(base, path)):
            self._module(value, found, state, base, path)
            self._open.remove(id(value))


def _optimizer_state(root: Any) -> set[Tensor]:
    parts = []
    for _, value in walk(root):
        entries = text_entries(value)
        parts += [entries[key] for key in optimizer_keys(entries)]
    return {value for _, value in walk(parts) if isinstance(value, Tensor)}


def obstacle(tensor: Tensor) -> str:
    """What the tensor is, if its value cannot be had from the file."""
    storage = tensor.storage
    if tensor.oddity:
        return tensor.oddity
    if storage.device == "meta":
        return "a meta tensor, which has no data"
    if storage.size and not (storage.span or storage.inline):
        return "a tensor whose data was sent out of band"
    if not isinstance(vars(torch).get(tensor.dtype), torch.dtype) or tensor.dtype.startswith("q"):
        return f"a tensor of dtype {tensor.dtype}"
    if tensor.flags & CONJUGATE and not tensor.view().dtype.is_complex:
        return "a tensor with an impossible flag"
    if not all(map(objects.is_dict, objects.states(tensor))):
        return f"a {tensor.maker} that restores its own state"
    return ""
