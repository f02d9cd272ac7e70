"""Refusing, before any data is read, the globals that `weights_only` does not allow."""

from __future__ import annotations

import io
import pickle
import sys
from collections.abc import Iterable

from .._compat import _torch

TRUST = "If you trust the file, pass weights_only=False, which lets it run any code."
SELECT = (
    'To load only a part that does not need that, name it with select, as in select="model". '
    "`fastmove inspect` lists the parts."
)
PROTOCOL = "weights_only needs a file that was saved with pickle_protocol=2."
_LISTED = 200


def is_restrictable(graph: bytes) -> bool:
    """Whether torch's restricted unpickler knows most opcodes of the graph's protocol."""
    return graph.startswith((b"\x80\x02", b"\x80\x03"))


def check_globals(names: Iterable[str], file: str, is_selected: bool) -> None:
    """Raises one error for all the names that torch's restricted unpickler refuses. Each name is a
    module, a newline and a name in that module."""
    allowed, refused, remarks = _torch.allowed_globals(), dict[str, str](), dict[str, None]()
    for stored in names:
        if stored.replace("\n", ".") in allowed:
            continue
        lines = f"{stored}\n".encode()
        try:
            _torch.RestrictedUnpickler(io.BytesIO(pickle.GLOBAL + lines + pickle.STOP)).load()
        except pickle.UnpicklingError as error:
            module, name = _torch.read_global(io.BytesIO(lines).readline)  # not Python 2's names
            refused[f"{module}.{name}"] = module
            if "safe_globals" not in str(error):  # it is blocked, or allowed by an import
                remarks[_printable(str(error).rstrip("."))] = None
    if not refused:
        return
    listing = ", ".join(map(_printable, list(refused)[:_LISTED]))
    more = f" and {len(refused) - _LISTED:,} more" if len(refused) > _LISTED else ""
    part = "the selected part" if is_selected else "it"
    text = [
        f"Weights only load failed for {file}: {part} names globals that are not allowed: "
        f"{listing}{more}.",
        SELECT,
        *(f"{remark}." for remark in list(remarks)[:_LISTED]),
    ]
    is_code = all(part.isidentifier() and part.isascii() for n in refused for part in n.split("."))
    if is_code and not (remarks or more):
        text += "If you trust those names, allow them first:", f"    {_code_to_allow(refused)}"
    raise pickle.UnpicklingError("\n".join([*text, TRUST]))


def _printable(text: str) -> str:
    return text[:300] if text.isprintable() else ascii(text[:300])


def _code_to_allow(modules: dict[str, str]) -> str:
    """Code that allows the names, given the module of each. Nothing is imported to work it out."""
    entries, imports = [], {"torch"}
    for stored, module in modules.items():
        name = stored.removeprefix(f"{module}.")
        for old, new in (("numpy.core.", "numpy._core."), ("numpy._core.", "numpy.core.")):
            if module.startswith(old) and _numpy_core() == new:
                module = module.replace(old, new, 1)
        imports.add(module)
        # torch goes by an object's own name, unless it is given the stored one.
        found = getattr(sys.modules.get(module), "__dict__", {}).get(name)
        own = f"{getattr(found, '__module__', '')}.{getattr(found, '__qualname__', '')}"
        entries.append(stored if own == stored else f"({module}.{name}, {stored!r})")
    if "numpy.dtype" in modules:  # each dtype's own class is asked about too
        entries.append("*(type(numpy.dtype(code)) for code in numpy.typecodes['All'])")
    allow = f"torch.serialization.add_safe_globals([{', '.join(entries)}])"
    return f"import {', '.join(sorted(imports))}; {allow}"


def _numpy_core() -> str:
    version = getattr(sys.modules.get("numpy"), "__version__", "2")
    return "numpy.core." if version.startswith("1.") else "numpy._core."
