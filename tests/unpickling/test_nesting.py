"""Nesting past the limit is refused, and below it memory is linear in depth."""

import io
import os
import sys

import pytest
import torch

import fastmove
from fastmove.cli import main
from fastmove.unpickling import limits
from fastmove.unpickling.opcodes.decoding import MAX_DEPTH

from ..fuzz.properties import saved, unzipped, zipped
from ..support import python

# Each gives the opcodes of a value with so many levels.
SHAPES = {
    "tuples": lambda n: b"N" + b"\x85" * n,
    "marked tuples": lambda n: b"(" * n + b"N" + b"t" * n,
    "lists": lambda n: b"]" * n + b"N" + b"a" * n,
    "dicts": lambda n: b"}(N" * n + b"N" + b"u" * n,
    "key": lambda n: b"}N" + b"\x85" * (n - 1) + b"Ns",
    "through the memo": lambda n: b"](Nq\0" + b"h\0\x85q\0" * (n - 1) + b"e",
    "after a gap in the memo": lambda n: b"}q\x09N" + b"\x85" * (n - 1) + b"Ns",
}


def as_zip(body, **members):
    return zipped({"data.pkl": b"\x80\2" + body + b".", "version": "3\n", **members})


def as_legacy(body):
    data = saved(None, _use_new_zipfile_serialization=False)
    return data.replace(b"\x80\2N.", b"\x80\2" + body + b".")


@pytest.mark.parametrize("shape", SHAPES.values(), ids=SHAPES)
def test_the_limit_is_exact(shape):
    assert fastmove.load(io.BytesIO(as_zip(shape(MAX_DEPTH))))
    with pytest.raises(fastmove.CorruptDataError, match="nested more than 10,000 deep"):
        fastmove.load(io.BytesIO(as_zip(shape(MAX_DEPTH + 1))))


FILES = {"zip": as_zip, "legacy": as_legacy, "swapped": lambda body: as_zip(body, byteorder="big")}


@pytest.mark.parametrize("write", FILES.values(), ids=FILES)
def test_every_reader_refuses_it(write, tmp_path, capsys):
    (path := tmp_path / "deep.pt").write_bytes(write(SHAPES["key"](2 * MAX_DEPTH)))
    for options in {}, {"weights_only": False}, {"select": "a"}, {"dtype": torch.half}:
        with pytest.raises(fastmove.CorruptDataError, match=r"deep\.pt: its values are nested"):
            fastmove.load(path, **options)
    with pytest.raises(fastmove.CorruptDataError, match="nested"):
        fastmove.load_into({"a": torch.ones(1)}, path)
    for command, *rest in ["inspect"], ["verify"], ["convert", f"{path}.pt"]:
        assert main([command, str(path), *rest]) == 1
        assert "nested more than" in "".join(capsys.readouterr())


def test_a_long_chain_of_links_to_earlier_values_is_no_nesting():
    chain = [{}]
    for _ in range(MAX_DEPTH + 1):
        chain.append({"before": chain[-1]})
    found = fastmove.load(io.BytesIO(saved(chain)))
    assert found[-1]["before"] is found[-2]


@pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")
@pytest.mark.parametrize("pure", ["", pytest.param("1", marks=pytest.mark.slow)])
def test_under_a_cap_on_memory_and_time(pure, tmp_path):
    """Wide at the bottom, so that a path for each value would take gigabytes."""
    tensor = torch.tensor([1e6])
    members = unzipped(saved([[[] for _ in range(20_000)], tensor]))
    depth, bottom = MAX_DEPTH - 20, members["data.pkl"][2:-1]
    graph = b"\x80\2" + b"]" * depth + bottom + b"a" * depth + b"."
    (tmp_path / "below").write_bytes(zipped(members | {"data.pkl": graph}))
    weight = b"X\1\0\0\0w" + unzipped(saved(tensor))["data.pkl"][2:-1]
    graph = b"\x80\2}(X\3\0\0\0log" + graph[2:-1] + weight + b"u."
    (tmp_path / "below-run").write_bytes(zipped(members | {"data.pkl": graph}))
    (tmp_path / "past").write_bytes(as_zip(SHAPES["key"](500_000)))
    code = """
        import pytest, resource
        from fastmove.cli import main
        torch.set_num_threads(1)
        below, past = (f"{sys.argv[1]}/{name}" for name in ("below", "past"))
        size = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
        resource.setrlimit(resource.RLIMIT_AS, (size + (600 << 20),) * 2)
        with pytest.raises(fastmove.CorruptDataError, match="nested"):
            fastmove.load(past)
        assert len(fastmove.load(below, select=(0, 0))) == 1
        with pytest.warns(UserWarning, match="too large"):
            fastmove.load(below, dtype=torch.half)
        target = {"log": [], "w": torch.zeros(1)}
        fastmove.load_into(target, below + "-run")
        assert target["w"].item() == 1e6 and len(target["log"]) == 1
        assert main(["inspect", below]) == main(["verify", below]) == 0
        assert main(["convert", below, below + ".pt", "--dtype", "half"]) == 1
    """
    done = python(
        code, tmp_path, timeout=120, FASTMOVE_PURE=pure or os.environ.get("FASTMOVE_PURE", "")
    )
    assert "nested more than 100 deep" in done.stderr


DOUBLING = b"Nq\0" + b"h\0\x86q\0" * 27  # a tuple of two of the one before, again and again
HASHED = {
    "key": b"}" + DOUBLING + b"Ns",
    "one of several keys": b"}(NN" + DOUBLING + b"Nu",
    "in a set": b"c__builtin__\nset\n]" + DOUBLING + b"a\x85R",
    "wide": b"}((" + b"N" * 9000 + b"tq\0" + b"h\0" * 9000 + b"tNs",
}


@pytest.mark.parametrize("body", HASHED.values(), ids=HASHED)
def test_a_key_that_repeats_its_tuples_is_refused_before_it_is_hashed(body, monkeypatch):
    monkeypatch.setattr(limits, "MEMORY", limits.Allowance(1 << 20, 100))
    with pytest.raises(fastmove.CorruptDataError, match="out of all proportion"):
        fastmove.load(io.BytesIO(as_zip(body)))


def test_repeated_tuples_load_as_values_and_as_modest_keys():
    assert fastmove.load(io.BytesIO(as_zip(b"}N" + DOUBLING + b"s")))
    key = (("a", 1), ("b", 2))
    assert fastmove.load(io.BytesIO(saved(value := [{key: n} for n in range(1000)]))) == value
