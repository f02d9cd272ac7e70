"""`dump` and `dumps` at protocols 0 to 3."""

import io
import pickle
import pickletools

import numpy
import pytest
import torch

import fastmove
from fastmove import CorruptDataError
from fastmove import pickle as fast
from fastmove.formats.record import envelope

from .formats.test_damage import Trickle
from .support import Box, assert_same, mixed

pytestmark = pytest.mark.parametrize("protocol", range(4))
STATE = {"w": torch.arange(6.0).reshape(2, 3), "step": 5}
LOADERS = {"bytes": fast.loads, "stream": lambda data: fast.load(Trickle(data))}


def unpickled(data):
    return fast.Unpickler(io.BytesIO(data)).load()


@pytest.fixture
def short_slices(monkeypatch):
    monkeypatch.setattr(envelope, "_SLICE_BYTES", 150)


@pytest.mark.parametrize("compact", [False, True])
def test_only_the_protocols_opcodes_are_used(protocol, compact):
    data = fast.dumps(STATE, protocol, compact=compact)
    assert max(opcode.proto for opcode, _, _ in pickletools.genops(data)) == protocol
    assert protocol or data.isascii()


@pytest.mark.parametrize("load", [*LOADERS.values(), pickle.loads, pickle._loads, unpickled])
def test_every_loader_joins_the_slices(protocol, load):
    state, array = {**mixed(), "large": torch.randn(300_000)}, numpy.arange(50_000)
    box, found = load(fast.dumps((Box(state), array), protocol))
    assert_same(box.value, state)
    assert (found == array).all()


@pytest.mark.parametrize("load", [*LOADERS.values(), unpickled])
def test_every_cut(protocol, load, short_slices):
    data = fast.dumps(STATE, protocol)
    for size in range(3 if load is unpickled else 1, len(data)):
        with pytest.raises(CorruptDataError, match="cut short"):
            load(data[:size])


@pytest.mark.parametrize("load", LOADERS.values(), ids=LOADERS)
def test_every_flipped_bit(protocol, load, short_slices):
    data = fast.dumps(STATE, protocol)
    for position in range(len(data)):
        masks = [1 << bit for bit in range(8)] + [0xFF, data[position] ^ ord(".") or 1]
        for mask in masks if position < 32 else [masks[position % 10]]:
            changed = bytearray(data)
            changed[position] ^= mask
            # Without a look ahead, a stream that starts wrong is not known to be ours.
            blind = position < 3 and load is not fast.loads
            with pytest.raises((CorruptDataError, ValueError) if blind else CorruptDataError):
                load(bytes(changed))


@pytest.mark.parametrize("obj", [STATE, numpy.arange(9.0), fastmove.snapshot(1)], ids=type)
def test_plain_loads_checks_too(protocol, obj):
    data = bytearray(fast.dumps(obj, protocol))
    data[-40] = ord("A") if data[-40] != ord("A") else ord("B")
    with pytest.raises(CorruptDataError, match="checksum"):
        pickle.loads(data)


@pytest.mark.parametrize("load", [fast.loads, pickle.loads])
def test_a_newer_version_says_to_upgrade(protocol, load, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(envelope, "_VERSION", 2)
        data = fast.dumps(STATE, protocol)
    with pytest.raises(CorruptDataError, match=r"version 2.*Upgrade fastmove"):
        load(data)


@pytest.mark.parametrize("buffering", [0, -1])
def test_several_in_a_file(protocol, buffering, tmp_path):
    with open(tmp_path / "f", "w+b", buffering) as file:
        for obj in (STATE, None, STATE):
            fast.dump(obj, file, protocol)
        file.seek(0)
        assert_same([fast.load(file) for _ in range(3)], [STATE, None, STATE])
        with pytest.raises(EOFError):
            fast.load(file)


def test_a_part_can_be_selected(protocol):
    file = io.BytesIO(fast.dumps({"a": torch.ones(2), "b": STATE}, protocol))
    assert_same(fastmove.load(file, select="b", weights_only=False), STATE)


@pytest.mark.parametrize("fix_imports", [True, False])
def test_plain_values_are_written_as_pickle_writes_them(protocol, fix_imports):
    obj, how = {"steps": range(3), "torch": b"x" * 300_000}, {"fix_imports": fix_imports}
    assert fast.dumps(obj, protocol, **how) == pickle.dumps(obj, protocol, **how)
