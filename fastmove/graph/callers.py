"""Working out, from the call stack, who is asking for a reduce value.

`__reduce_ex__` is told nothing but a protocol, and `copy`, `torch.save` and multiprocessing call it
just as a pickler does.
"""

from __future__ import annotations

import pickle
import sys
from types import FrameType
from typing import Any, NamedTuple

# Under these a Relocatable gives what its class would give without the mixin.
_PLAIN_HOSTS = ("copy", "torch.serialization", "torch.package.package_exporter")
_PROCESS_HOSTS = ("multiprocessing.reduction", "multiprocess.reduction", ".loky.backend.reduction")
_PYTHON_SAVE = pickle._Pickler.save.__code__  # type: ignore[attr-defined]
_PYTHON_DUMP = pickle._Pickler.dump.__code__


class Anchor(NamedTuple):
    """One running call of a pickler's `dump`.

    It holds no frame, which would keep that call's locals alive. An id cannot mislead: whatever
    keeps a finished dump's scope alive, such as a traceback, keeps its frame too.
    """

    frame: int
    code: object
    instruction: int


def dump_frame(frame: FrameType | None) -> FrameType | None:
    """From the caller of a reduce method, the frame in which its pickler was started."""
    while frame is not None and frame.f_code is not _PYTHON_SAVE and _forwards(frame):
        frame = frame.f_back
    if frame is not None and frame.f_code is _PYTHON_SAVE:
        while frame.f_back is not None and frame.f_code is not _PYTHON_DUMP:
            frame = frame.f_back
    return frame


def _forwards(frame: FrameType) -> bool:
    code = frame.f_code
    names = ("__reduce_ex__", "__reduce__", "reducer_override", "_reduce_lent")
    return code.co_name in names and "__reduce_ex__" in code.co_names


def anchor_of(frame: FrameType | None) -> Anchor:
    return Anchor(id(frame), frame.f_code, frame.f_lasti) if frame else Anchor(0, None, 0)


class Caller(NamedTuple):
    kind: str  # "pickler", "own", "plain" or "process"
    pickle_module: Any


def identify(frame: FrameType | None) -> Caller:
    """Classifies the result of `dump_frame`."""
    if frame is not None and frame.f_code.co_name in ("__copy__", "__deepcopy__"):
        return Caller("plain", pickle)
    pickle_module: Any = pickle
    name = ""
    while frame is not None:
        name = str(frame.f_globals.get("__name__"))
        if name.endswith(("cloudpickle", "cloudpickle_fast")) and "Pickler" in frame.f_globals:
            pickle_module = sys.modules[name]
        elif name == "dill._dill":
            pickle_module = sys.modules["dill"]
        elif name != "pickle":
            break
        frame = frame.f_back
    if name.startswith("fastmove.graph."):
        return Caller("own", pickle_module)
    if name.endswith(_PROCESS_HOSTS):
        return Caller("process", pickle_module)
    return Caller("plain" if name in _PLAIN_HOSTS else "pickler", pickle_module)
