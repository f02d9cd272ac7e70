"""Telling what a file is from its first bytes."""

from __future__ import annotations

import enum
import pickle

from ..errors import CorruptDataError
from ..transfer.media import Source
from .pickles import is_record
from .torchzip.layout import LOCAL_MAGIC

_LEGACY_MAGIC = pickle.LONG1 + b"\x0a" + 0x1950A86A20F9469CFC6C.to_bytes(10, "little")
_UNPACK = "Unpack it first."
_IMPOSTORS = {
    b"version https://git-lfs": "a Git LFS pointer. Fetch the real file with `git lfs pull`.",
    b"\x1f\x8b": f"a gzip file. {_UNPACK}",
    b"BZh": f"a bzip2 file. {_UNPACK}",
    b"\xfd7zXZ": f"an xz file. {_UNPACK}",
    b"\x28\xb5\x2f\xfd": f"a zstd file. {_UNPACK}",
    b"\x93NUMPY": "a NumPy array. Open it with numpy.load.",
    b"\x89HDF": "an HDF5 file. Open it with h5py.",
    b"GGUF": "a GGUF file. Open it with gguf.",
    b"PK\5\6": "an empty zip.",
}


class Format(enum.Enum):
    ZIP = "torch zip"
    LEGACY = "torch legacy"
    TAR = "torch tar"
    SAFETENSORS = "safetensors"
    RECORD = "fastmove record"
    PICKLE = "pickle"


def sniff(source: Source) -> Format:
    """Leaves the source at its start. Raises for what is known to be no checkpoint."""
    head = bytes(source.read(512))
    source.seek(0)
    if not head:
        raise CorruptDataError(f"{source.name} is empty. Its writer or its download failed.")
    if LOCAL_MAGIC.startswith(head[:4]):
        return Format.ZIP
    if is_record(head):
        return Format.RECORD
    if head[8:9] == b"{" and 2 <= int.from_bytes(head[:8], "little") <= 100_000_000:
        return Format.SAFETENSORS
    if head[:1] == pickle.PROTO:
        return Format.LEGACY if head.find(_LEGACY_MAGIC, 0, 24) in (2, 11) else Format.PICKLE
    if head[257:262] == b"ustar":
        return Format.TAR
    what = next((text for magic, text in _IMPOSTORS.items() if head.startswith(magic)), None)
    text = head.removeprefix(b"\xef\xbb\xbf").lstrip()
    if text.startswith(b"<"):
        what = "an HTML or XML page, probably a server's error. Download it again."
    elif text.startswith(b"{"):
        what = "JSON, probably a server's error. Download it again."
    elif what is None and head[:1] not in b"()]}cdlILFNSVXUKMJG":  # how older pickles start
        what = f"of no known format: it starts with {head[:16]!r}."
    if what:
        raise CorruptDataError(f"{source.name} is not a checkpoint. It is {what}")
    return Format.PICKLE
