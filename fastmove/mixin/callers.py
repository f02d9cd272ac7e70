"""Working out, from the call stack, who is asking for a reduce value.

`__reduce_ex__` is told nothing but a protocol, and `copy`, `torch.save` and multiprocessing call it
just as a pickler does. The C pickler has no frame of its own, so whoever is not recognised is taken
to be one. These are guesses: they decide how an object is written, never what its values are.

- Who is calling shows in the module names of the frames above. If that is wrong, the object is
  written as without the mixin, or the caller gets a reduce value with inert steps in it.
- pickle gives a reducer no way to tell one dump from the next, so a dump is known by its *anchor*:
  its thread, and the id and instruction of the calling frame. A later dump from the same line can
  be mistaken for it. That dump is then written with the rules too, but with its own values.
"""

from __future__ import annotations

import enum
import pickle
import sys
import threading
import traceback
from types import FrameType
from typing import Any, NamedTuple

from .._compat import _torch


class Kind(enum.Enum):
    PICKLER = "someone else's pickler, under which the mixin applies the rules"
    PROCESS = "multiprocessing, which shares tensors instead of copying them"
    OTHER = "fastmove's own picklers, torch.save, copy, and writers of other formats than pickle"


class Caller(NamedTuple):
    kind: Kind
    pickle_module: Any = pickle


_PICKLER = Caller(Kind.PICKLER)
_OTHER_HOSTS = (
    "copy",
    _torch.SERIALIZATION,
    _torch.PACKAGE_EXPORTER,
    "yaml.representer",
    "ruamel.yaml.representer",
    "jsonpickle.pickler",
)
_PROCESS_HOSTS = (
    "multiprocessing.reduction",
    "multiprocess.reduction",
    _torch.QUEUE,
    "loky.backend.reduction",
)
_OWN_PICKLERS = (
    "fastmove.pickle",
    "fastmove.pickling.",
    "fastmove.formats.",
    "fastmove.mixin.context",
)
_PYTHON_SAVE = pickle._Pickler.save.__code__  # type: ignore[attr-defined]
_PYTHON_DUMP = pickle._Pickler.dump.__code__
_MOST_WRAPPERS = 24

# One running call of a pickler's `dump`: its thread, and the id and instruction of its frame. The
# next turn of a loop has the same anchor, so an anchor alone never identifies a dump.
Anchor = tuple[int, int, int]


def anchor_of(frame: FrameType | None) -> Anchor:
    """The running dump's anchor. `frame` called a reduce method, or is None in a thread that C code
    started."""
    if frame is not None and frame.f_code is _PYTHON_SAVE:
        frame = _dump_frame(frame)
    thread = threading.get_ident()
    return (thread, id(frame), frame.f_lasti) if frame else (thread, 0, 0)


def is_running(anchor: Anchor) -> bool:
    """Whether this thread is still inside the call that has this anchor."""
    frames = (frame for frame, _ in traceback.walk_stack(sys._getframe()))
    return anchor == anchor_of(None) or anchor in map(anchor_of, frames)


def _dump_frame(frame: FrameType) -> FrameType:
    """The frame of the Python pickler's `dump`, given that of one of its nested `save` calls."""
    while frame.f_back is not None and frame.f_code is not _PYTHON_DUMP:
        frame = frame.f_back
    return frame


def identify(frame: FrameType | None) -> Caller:
    """Classifies the frame that called a reduce method."""
    if frame is None:
        return _PICKLER
    return _known_host(frame) or _PICKLER


def identify_beyond_wrappers(obj: object, frame: FrameType | None) -> tuple[Caller, Anchor]:
    """`identify` and `anchor_of`, where the class has a `__reduce_ex__` around the mixin's.

    Decorators and helpers can have any name, but they all have the object as an argument. Reading
    a frame's arguments keeps its locals alive, so it is done only below a frame that would decide.
    """
    outermost = getattr(type(obj).__reduce_ex__, "__code__", None)
    between: list[FrameType] = []
    for _ in range(_MOST_WRAPPERS):
        if frame is None:
            break
        if host := _known_host(frame):
            if all(_has_argument(f, obj) for f in between):
                return host, anchor_of(frame)
            break
        code = frame.f_code
        if (code is outermost or code.co_name == "__reduce_ex__") and _has_argument(frame, obj):
            between = []  # all below was part of the object's own method
        else:
            between.append(frame)
        frame = frame.f_back
    return _PICKLER, anchor_of(between[0] if between else None)


def python_pickler() -> Any:
    """The pickler that is running this step, or None for the C pickler, which has no frame."""
    frame: FrameType | None = sys._getframe()
    while frame is not None and str(frame.f_globals.get("__name__")).startswith("fastmove."):
        frame = frame.f_back
    return frame.f_locals["self"] if frame and frame.f_code is _PYTHON_SAVE else None


def _has_argument(frame: FrameType, obj: object) -> bool:
    code, values = frame.f_code, frame.f_locals
    given = [values.get(name) for name in code.co_varnames[: code.co_argcount + 1]]
    given += [item for value in given if type(value) is tuple for item in value[:2]]  # *args
    return any(value is obj for value in given)


def _known_host(frame: FrameType) -> Caller | None:
    """Looks through the layers of a pickler for the library, if any, that started it."""
    found = _PICKLER if frame.f_code is _PYTHON_SAVE else None
    layer: FrameType | None = _dump_frame(frame) if found else frame
    while layer is not None:
        name = str(layer.f_globals.get("__name__"))
        pickle_module = found.pickle_module if found else pickle
        if name.endswith(_PROCESS_HOSTS):
            return Caller(Kind.PROCESS, pickle_module)
        if name in _OTHER_HOSTS or name.startswith(_OWN_PICKLERS):
            return Caller(Kind.OTHER, pickle_module)
        if name.endswith(("cloudpickle", "cloudpickle_fast")) and "Pickler" in layer.f_globals:
            found = Caller(Kind.PICKLER, sys.modules[name])
        elif name == "dill._dill":
            found = Caller(Kind.PICKLER, sys.modules["dill"])
        elif name != "pickle" and layer.f_code.co_name != "dump":
            break
        layer = layer.f_back
    return found
