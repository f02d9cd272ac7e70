"""A quick, seeded run of the fuzzers' properties, and the inputs that once broke them.

tests/fuzz/parsers.py and tests/fuzz/scan_fuzzer.cpp say how to start the long runs.
"""

import io
import random
import struct

import pytest
import torch

import fastmove
from tests.fuzz import properties
from tests.fuzz.properties import saved, unzipped, zipped
from tests.support import LEGACY_NEEDS_TRUST

ROUNDS = {"zip": 2000, "legacy": 1500, "header": 3000, "table": 3000}
ROUNDS |= dict.fromkeys(("graph0", "graph1", "graph2"), 1000)


@pytest.mark.parametrize("name", ROUNDS)
def test_mutated_input(name):
    if name == "legacy" and LEGACY_NEEDS_TRUST:
        pytest.skip("this torch would have to run the mutated pickles' code")
    check, seeds = properties.Targets().all[name]
    assert all(map(check, seeds))
    generator = random.Random(0)
    inputs = (properties.mutated(generator.choice(seeds), generator) for _ in range(ROUNDS[name]))
    assert 0 < sum(map(check, inputs)) < ROUNDS[name]


def test_the_fuzzer_notices_when_a_good_file_is_refused(monkeypatch):
    def refuse(*arguments, **keywords):
        raise fastmove.CorruptDataError("for no reason")

    monkeypatch.setattr(fastmove, "load", refuse)
    with pytest.raises(AssertionError, match="only torch loads it"):
        properties.check_file(saved(1))


def refuses(data):
    with pytest.raises(fastmove.CorruptDataError):
        fastmove.load(io.BytesIO(data))


def storage_id(key, count, kind=b"ctorch\nByteStorage\n"):
    storage, key, cpu = (b"X" + struct.pack("<I", len(t)) + t for t in (b"storage", key, b"cpu"))
    return b"(" + storage + kind + key + cpu + b"J" + struct.pack("<i", count) + b"tQ"


def checkpoint(body, key="0", size=1):
    graph = b"\x80\x02" + body + b"."
    return zipped({"version": b"3", "data.pkl": graph, f"data/{key}": bytes(size)})


def test_keys_that_decode_alike_do_not_allocate_a_record_many_times():
    ids = b"".join(storage_id(bytes([byte]), 1000) for byte in range(0x80, 0xC0))
    refuses(checkpoint(b"(" + ids + b"t", "\ufffd", 1000))


def test_a_repeated_storage_is_checked_like_the_first():
    assert not properties.check_file(
        checkpoint(storage_id(b"0", 1) + storage_id(b"0", 1, b"]") + b"\x86")
    )


def test_a_key_must_be_text():
    refuses(checkpoint(storage_id(b"0", 1).replace(b"X\1\0\0\0000", b"K\0")))


def test_shared_tuples_beside_a_device_are_visited_once():
    shared = (torch.device("cuda", 99),)
    for _ in range(16):
        shared = (shared, shared)
    left, right = fastmove.load(io.BytesIO(saved(shared)), "cpu")
    same = left is right
    assert same
    for _ in range(16):
        left = left[0]
    assert left == torch.device("cpu")


def test_deep_nesting_beside_a_device_loads():
    body = b"ctorch\ndevice\nX\3\0\0\0cpu\x85R" + b"\x85" * 3000
    assert type(fastmove.load(io.BytesIO(checkpoint(body)))) is tuple


def test_records_that_only_torch_needs_are_checked():
    records = unzipped(saved(1))
    refuses(zipped({**records, ".data/serialization_id": b"\xb0"}))
    refuses(zipped(records).replace(b".format_version", b".form\xe1t_version"))


def test_a_legacy_storage_without_data_is_refused():
    data = properties.legacy_files()[0]
    refuses(data.replace(b"]q\0X\3\0\0\000123q\1a.", b"]."))


def test_a_legacy_file_may_spell_an_int_as_python_2_does():
    data = properties.legacy_files()[1].replace(b"\x8a\6\0\0\0\0\0\1", b"I1099511627776\n")
    assert fastmove.load(io.BytesIO(data), weights_only=False)[2] == 2**40
