"""The Python machine for opcodes, against the standard library's reading of the same pickles."""

import collections
import io
import pickle
import pickletools

import pytest

from fastmove.unpickling.opcodes.decoding import decode, read_one_pickle
from fastmove.unpickling.opcodes.outline import Outline

VALUE = [-1, 300, 2**40, 2**3000, 1.5, "é\n.", "x" * 5000, b"." * 5000, {1}, collections.deque([2])]
PICKLES = [pickle.dumps(VALUE, protocol) for protocol in range(6)]


@pytest.mark.parametrize("data", PICKLES, ids=range(6))
def test_opcodes_end_where_pickletools_starts_the_next(data):
    names, starts = zip(*((opcode.name, at) for opcode, _, at in pickletools.genops(data)))
    found = [(opcode.name, end) for opcode, _, end in decode(io.BytesIO(data), len(data))]
    assert found == list(zip(names, [*starts[1:], len(data)]))


@pytest.mark.parametrize("data", PICKLES, ids=range(6))
def test_a_cut_pickle_is_never_taken_for_whole(data):
    for size in [*range(60), *range(60, len(data), 97)]:
        with pytest.raises(EOFError):
            list(decode(io.BytesIO(data[:size]), size))
        assert read_one_pickle(io.BytesIO(data[:size])) == data[:size]


def test_pickles_are_read_one_at_a_time():
    file = io.BytesIO(b"".join(PICKLES))
    assert [read_one_pickle(file) for _ in range(7)] == [*PICKLES, b""]


def test_a_claimed_length_is_not_allocated(tmp_path):
    data = pickle.BINBYTES8 + (1 << 62).to_bytes(8, "little") + b"short"
    (tmp_path / "f").write_bytes(data)
    with open(tmp_path / "f", "rb") as file:
        assert read_one_pickle(file) == data


class Plain:
    pass


class WithKeywords:
    def __getnewargs_ex__(self):
        return (), {"a": 1}


@pytest.mark.parametrize(("cls", "kind"), [(Plain, "NEWOBJ"), (WithKeywords, "NEWOBJ_EX")])
def test_an_outline_names_the_class_of_a_new_object(cls, kind):
    outline = Outline.of(pickle.dumps(cls(), 4))
    assert outline.kind(outline.root) == kind
    assert outline.callee(outline.root) == (__name__, cls.__name__)
