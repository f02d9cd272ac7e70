"""Naming the files that are no checkpoints, and what opens them."""

from __future__ import annotations

import contextlib
import os
import pickletools
import re

from ..errors import CorruptDataError
from ..transfer.media import Source
from ..unpickling.opcodes.symbols import Machine

# joblib writes an array's bytes after this object, in the middle of the pickle.
JOBLIB_ARRAY = "joblib.numpy_pickle.NumpyArrayWrapper"
JOBLIB = "a joblib file with NumPy arrays, which lie outside its pickle. Open it with joblib.load."

_UNPACK = "Unpack it first, or if joblib wrote it, open it with joblib.load."
_BY_MAGIC: dict[bytes | tuple[bytes, ...], str] = {
    b"version https://git-lfs": "a Git LFS pointer. Fetch the real file with `git lfs pull`.",
    b"\x1f\x8b": f"a gzip file. {_UNPACK}",
    b"BZh": f"a bzip2 file. {_UNPACK}",
    b"\xfd7zXZ": f"an xz file. {_UNPACK}",
    b"]\0\0": f"an lzma file. {_UNPACK}",
    b"\x04\x22\x4d\x18": f"an lz4 file. {_UNPACK}",
    (b"x\x01", b"x^", b"x\x9c", b"x\xda"): f"a zlib stream. {_UNPACK}",
    b"ZF0x": "a compressed joblib file. Open it with joblib.load.",
    b"\x28\xb5\x2f\xfd": "a zstd file. Unpack it first.",
    b"\x93NUMPY": "a NumPy array. Open it with numpy.load.",
    b"\x89HDF": "an HDF5 file. Open it with h5py.",
    b"GGUF": "a GGUF file. Open it with gguf.",
    b"PK\5\6": "an empty zip.",
    (b"\xff\xfe", b"\xfe\xff"): "text in UTF-16. Open it with an editor.",
}
_TEXTS = {
    ".json": ("JSON", "json.load"),
    ".jsonl": ("JSON lines", "json.loads, line by line"),
    ".yaml": ("YAML", "yaml.safe_load"),
    ".yml": ("YAML", "yaml.safe_load"),
    ".toml": ("TOML", "tomllib.load"),
}
# A name that promises a checkpoint. Many other things end in .bin.
_PROMISING = re.compile(
    r"\.(pt|pth|ckpt|safetensors|pkl|pickle|(pt|pth|ckpt)\.tar)$"
    r"|(model|weights|checkpoint|ckpt|optimizer|scheduler|training_args).*\.bin$"
)
_CONTROL = re.compile(rb"[\x00-\x08\x0e-\x1a\x1c-\x1f]")
_SERVER_ERROR = re.compile(rb'\{\s*"(error|errors|detail|message)"|<(!doctype|html|\?xml)', re.I)
_OLD_PICKLE_STARTS = b"()]}cdlILFNSVXUKMJG"  # before protocol 2


def is_promising(path: str) -> bool:
    return bool(_PROMISING.search(os.path.basename(path).lower()))


def not_a_checkpoint(name: str, what: str) -> CorruptDataError:
    return CorruptDataError(f"{name} is not a checkpoint. It is {what}")


def by_magic(head: bytes) -> str | None:
    return next((what for magic, what in _BY_MAGIC.items() if head.startswith(magic)), None)


def as_text(head: bytes) -> bytes:
    return head.removeprefix(b"\xef\xbb\xbf").lstrip()


def empty(name: str) -> CorruptDataError:
    is_other = _suffix(name) and not _promises_checkpoint(name)
    cause = "It is not a checkpoint." if is_other else "Its writer or its download failed."
    return CorruptDataError(f"{name} is empty. {cause}")


def described(source: Source, head: bytes) -> str | None:
    """What a source is that begins as none of the formats do. None if it may be an old pickle."""
    if what := by_magic(head):
        return what
    may_be_pickle = head[:1] in _OLD_PICKLE_STARTS
    if _CONTROL.search(head):
        return None if may_be_pickle else f"of no known format: it starts with {head[:16]!r}."
    if may_be_pickle and _is_text_pickle(source, head):
        return None
    text, suffix = as_text(head), _suffix(source.name)
    by_start = {b"{": _TEXTS[".json"], b"<": ("an HTML or XML page", "a browser")}
    kind, opener = _TEXTS.get(suffix) or by_start.get(text[:1], ("text", "an editor"))
    if not suffix and _SERVER_ERROR.match(text):
        return f"{kind}, probably a server's error. Download it again."
    if _promises_checkpoint(source.name):
        return f"{kind}, despite its name. If that is a server's error, download it again."
    return f"{kind}. Open it with {opener}."


def _suffix(name: str) -> str:
    return os.path.splitext(name.partition("?")[0])[1].lower()


def _promises_checkpoint(name: str) -> bool:
    return is_promising(name.partition("?")[0]) or _suffix(name) == ".bin"


def _is_text_pickle(source: Source, head: bytes) -> bool:
    """Protocol 0 is text too, and most letters are opcodes. But nearly every such pickle soon
    numbers a value, which prose does not. The rest are read through."""
    with contextlib.suppress(ValueError):
        if any(opcode.name == "PUT" for opcode, _, _ in pickletools.genops(head)):
            return True
    start = source.file.tell()
    machine = Machine(source.file, start + source.measure())
    try:
        machine.run()
        if source.file.tell() < machine.end:  # "N." is a whole pickle, but "N.B." is not two
            machine.run()
    except (ValueError, EOFError):
        return False
    finally:
        source.file.seek(start)
    return True
