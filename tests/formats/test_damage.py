"""Records that are cut, changed or from the future."""

import io
import pickle

import pytest
import torch

from fastmove import CorruptDataError
from fastmove import pickle as fast
from fastmove.formats.record import layout
from fastmove.transfer.checksum import crc32

from ..support import Box

DATA = fast.dumps({"a": torch.arange(16.0), "b": [torch.ones(16, dtype=torch.int32), "text"]})
HEADER = layout.Header.parse(DATA[3 + len(layout.SIGNATURE) : layout.BODY_START - 9], "")


class Trickle:
    """A stream that cannot peek or seek."""

    def __init__(self, data):
        file = io.BytesIO(data)
        self.read, self.readline = (lambda size: file.read(min(size, 7))), file.readline


@pytest.fixture(params=["bytes", "file", "stream"])
def load(request, tmp_path):
    def from_file(data):
        (tmp_path / "f").write_bytes(data)
        with open(tmp_path / "f", "rb") as file:
            return fast.load(file)

    loaders = {"bytes": fast.loads, "file": from_file, "stream": lambda d: fast.load(Trickle(d))}
    return loaders[request.param]


def test_every_cut(load):
    for size in range(1, len(DATA)):
        with pytest.raises(CorruptDataError, match="cut short"):
            load(DATA[:size])


def test_every_flipped_bit(load, request):
    start = layout.BODY_START + HEADER.table_bytes + HEADER.graph_bytes
    padding = range(start, start + -start % 64)
    for position in set(range(len(DATA))) - set(padding):
        for bit in range(8):
            changed = bytearray(DATA)
            changed[position] ^= 1 << bit
            # Without a look ahead, a stream that starts wrong is not known to be a record.
            blind = position == 0 and "stream" in request.node.name
            with pytest.raises((CorruptDataError, ValueError) if blind else CorruptDataError):
                load(bytes(changed))


def test_plain_loads_checks_too():
    for data in (DATA, pickle.dumps(Box(torch.arange(16.0)))):
        with pytest.raises(CorruptDataError, match="checksum"):
            pickle.loads(data.replace(b"\0\0\xa0\x40", b"\0\0\xa1\x40"))


def forged(table=None, **fields):
    """DATA with other contents and valid checksums."""
    body = DATA[layout.BODY_START :]
    if table:
        old = body[: HEADER.table_bytes]
        new = old.replace(*table)
        assert new != old
        body = new + body[len(old) :]
        fields.update(table_bytes=len(new), table_crc=crc32(new))
    return HEADER._replace(**fields).opening() + body


def test_a_newer_version_says_to_upgrade(load):
    with pytest.raises(CorruptDataError, match=r"version 2.*Upgrade fastmove"):
        load(forged(version=2))


@pytest.mark.parametrize(
    "changes",
    [
        {"data_bytes": 1 << 50},
        {"graph_bytes": 1 << 50},
        {"table_bytes": (1 << 32) - 1},
        {"table": (b"[64,64]", b"[64,1000000000000000]")},
        {"table": (b"[64,64]", b"[64,-64]")},
        {"table": (b"[16],[1]", b"[17],[1]")},
        {"table": (b"[16],[1]", b"[16],[-1]")},
        {"table": (b"[0,1],[0,1]", b"[0,2],[0,1]")},
        {"table": (b"[[", b"{[")},
    ],
    ids=str,
)
def test_sizes_are_checked_before_allocating(load, changes, monkeypatch):
    monkeypatch.delattr(torch, "empty_strided")
    with pytest.raises(CorruptDataError):
        load(forged(**changes))


@pytest.mark.parametrize("position", [1000, 3 << 20, -1000])
def test_a_long_graph_is_checked_throughout(load, position):
    obj = [bytes(range(256)) * (24 << 10), torch.arange(3)]
    data = bytearray(fast.dumps(obj))
    assert load(bytes(data))[0] == obj[0]
    data[position] ^= 1
    with pytest.raises(CorruptDataError, match="its graph does not match"):
        load(bytes(data))
