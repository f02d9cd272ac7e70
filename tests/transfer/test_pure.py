"""The pure engine against the compiled one, and the choice between them."""

import ast
import io
import os
import pickle
import pickletools
import random
import shutil
import subprocess
import sys
import tempfile

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import fastmove
from fastmove.transfer import pure
from fastmove.transfer.extension import core
from fastmove.unpickling.opcodes import pure_scan

from ..fuzz import properties
from ..support import ROOT, SAMPLES, Box, assert_same, mixed, python

pytestmark = pytest.mark.compiled

ELSEWHERE = os.pathsep.join([str(ROOT), str(ROOT / "tests" / "elsewhere")])


def test_it_has_all_of_the_interface_that_needs_no_driver():
    stub = ast.parse((ROOT / "fastmove" / "_core.pyi").read_text())
    names = {node.name for node in stub.body if hasattr(node, "name")}
    assert names - set(dir(pure)) == {
        "Capture",
        "Crc32",
        "Mapping",
        "Uploader",
        "_Bare",
        "any_pinned",
    }


def moved(engine, kind, writing, rows, chunk_bytes, seal_distance, checksum):
    """All that one transfer leaves behind: its result, the medium's bytes and the pieces'."""
    generator, offsets, length = random.Random(0), [], 0
    for gap, size in rows:
        offsets.append(length + gap)
        length += gap + size + (seal_distance + 4 if seal_distance >= 0 else 0)
    pieces = [bytearray(generator.randbytes(size)) for _, size in rows]
    gaps, held = generator.randbytes(length), bytearray(generator.randbytes(3 + length))

    def stream(offset, address, size):
        view = memoryview(core.Span(address, size, None))
        if writing:
            held[offset : offset + size] = view
        else:
            view[:] = held[offset : offset + size]
        return size

    with tempfile.TemporaryFile(buffering=0) as file:
        file.write(held)
        medium = {"memory": None, "file": file.fileno(), "stream": stream}[kind]
        crcs = engine.move(
            writing,
            list(map(engine.address_of, pieces)),
            list(map(len, pieces)),
            [-1] * len(rows),
            offsets,
            {},
            medium,
            3 + (engine.address_of(held) if kind == "memory" else 0),
            length,
            engine.address_of(gaps) if writing and seal_distance else 0,
            seal_distance if writing else -1,
            engine.crc() if checksum else None,
            engine.Options(chunk_bytes, 2, True, False, False),
            None,
            False,
            False,
            [],
        )
        position = file.tell()
        file.seek(0)
        return crcs, held, pieces, position, file.read()


@given(
    st.sampled_from(["memory", "file", "stream"]),
    st.booleans(),
    st.lists(st.tuples(st.integers(0, 100), st.integers(0, 300)), max_size=6),
    st.sampled_from([64, 100, 1 << 20]),
    st.sampled_from([-1, 0, 4]),
    st.booleans(),
)
def test_both_move_the_same_bytes(kind, writing, rows, chunk_bytes, seal_distance, checksum):
    case = kind, writing, rows, chunk_bytes, seal_distance, checksum
    assert moved(pure, *case) == moved(core, *case)


def test_both_scanners_find_the_same_in_mutated_pickles():
    seeds = [
        properties.unzipped(properties.saved(obj, pickle_protocol=protocol))["data.pkl"]
        for obj in properties.objects()
        for protocol in (1, 2, 4)
    ]
    generator, whole = random.Random(0), 0
    for graph in seeds + [properties.mutated(seed, generator) for seed in seeds * 1000]:
        end, simple, _, *found = core.scan(graph, False)
        own_end, own_simple, _, *own = pure_scan.scan(graph)
        if not (end and own_end):  # one may have stopped sooner, at a different damage
            assert all(a[: len(b)] == b[: len(a)] for a, b in zip(found, own)), graph
            if end:  # the C++ scanner leaves some damage to the unpickler
                with pytest.raises((ValueError, IndexError)):
                    pickletools.dis(graph, io.StringIO())
            elif own_end:  # and does not follow a POP that takes a mark, as in protocol 0
                assert pickle.POP in graph
            continue
        compared = -2 if simple else None  # a simple one's tensors are listed by their calls
        assert (own_end, own_simple, own[:compared]) == (end, False, found[:compared]), graph
        whole += 1
    assert 1000 < whole < 8000


def written():
    torch.manual_seed(0)
    state, file = mixed(), io.BytesIO()
    fastmove.save(state, file)
    return state, [fastmove.pickle.dumps(state), pickle.dumps(Box(state)), file.getvalue()]


def check_files(folder):
    state, own = written()
    record, inline, archive = files = [(folder / str(i)).read_bytes() for i in range(3)]
    assert files == own
    assert_same(fastmove.pickle.loads(record), state)
    assert_same(pickle.loads(inline).value, state)
    assert_same(fastmove.load(folder / "2"), state)
    for data in files:
        damaged = bytearray(data)
        damaged[len(data) // 2] ^= 1
        with pytest.raises(fastmove.CorruptDataError, match="checksum"):
            fastmove.load(io.BytesIO(damaged), weights_only=data is archive)


def write_files(folder):
    state, files = written()
    for i, data in enumerate(files[:2]):
        (folder / str(i)).write_bytes(data)
    fastmove.save(state, folder / "2")


def test_each_reads_what_the_other_wrote_and_writes_the_same_bytes(tmp_path):
    write_files(tmp_path)
    code = """
        from pathlib import Path
        from tests.transfer import test_pure
        assert test_pure.core is test_pure.pure and "fastmove._core" not in sys.modules
        assert not (fastmove._compat._system.fcntl or fastmove._compat._system.unnamed_file_flags())
        test_pure.check_files(folder := Path(sys.argv[1]))
        (folder / "pure").mkdir()
        test_pure.write_files(folder / "pure")
    """
    python(code, tmp_path, FASTMOVE_PURE="1", PYTHONPATH=ELSEWHERE)
    check_files(tmp_path / "pure")


@pytest.mark.slow
def test_a_missing_extension_is_an_error_unless_the_build_is_pure(tmp_path):
    shutil.copytree(ROOT / "fastmove", tmp_path / "fastmove", ignore=shutil.ignore_patterns("*.so"))
    # An editable install would otherwise find the checkout's extension.
    code = "import sys; sys.modules['fastmove._core'] = None; from fastmove.cli import main; "
    code += f"main(['verify', {str(SAMPLES / 'record-v1.pkl')!r}]); main(['doctor'])"

    def run():
        command = [sys.executable, "-c", code]
        return subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)

    assert "ImportError: fastmove's extension is not built" in run().stderr
    (tmp_path / "fastmove" / "transfer" / "PURE").touch()
    output = run().stdout
    assert output.startswith("ok") and "pure Python" in output and "round trip ok" in output
