"""An object as the bytes of each format, and a stream that counts what is read from it."""

import io
import pickle
import zipfile

import pytest
import torch

import fastmove

from .support import LEGACY_NEEDS_TRUST
from .test_load import rezip, saved


def pickled_inline(obj):
    fastmove.pickle.Pickler(file := io.BytesIO(), 2).dump(obj)
    return file.getvalue()


RESTRICTED = {
    "torch": saved,
    "fastmove": lambda obj: saved(obj, fastmove.save),
    "deflated": lambda obj: rezip(saved(obj), zipfile.ZIP_DEFLATED),
}
TRUSTED = {
    "protocol-5": lambda obj: saved(obj, pickle_protocol=5),
    "record": fastmove.pickle.dumps,
    "envelope": lambda obj: fastmove.pickle.dumps(obj, 2),
    "inline": pickled_inline,
    "portable": lambda obj: pickle.dumps(fastmove.portable(obj)),
}
(TRUSTED if LEGACY_NEEDS_TRUST else RESTRICTED)["legacy"] = lambda obj: saved(
    obj, _use_new_zipfile_serialization=False
)
WRITERS = RESTRICTED | TRUSTED
every_format = pytest.mark.parametrize("kind", WRITERS)


def loaded(kind, obj, **keywords):
    return fastmove.load(
        io.BytesIO(WRITERS[kind](obj)), weights_only=kind in RESTRICTED, **keywords
    )


class Counting(io.BytesIO):
    total = 0

    def read(self, size=-1):
        data = super().read(size)
        self.total += len(data)
        return data


def flipped(data, tensor):
    """The file with one bit of this tensor's data changed."""
    at = data.index(bytes(tensor.detach().flatten()[-16:].view(torch.uint8).tolist()))
    return data[:at] + bytes([data[at] ^ 1]) + data[at + 1 :]
