"""A small file cannot take much memory."""

import _codecs
import collections
import dataclasses
import io
import pickle
import zipfile

import pytest
import torch

import fastmove
from fastmove._compat import _torch
from fastmove.unpickling import limits

from ..support import LEGACY_NEEDS_TRUST, assert_same, python


class Calling:
    def __init__(self, function, *arguments):
        self.reduced = function, arguments

    def __reduce__(self):
        return self.reduced


def doubled(times):
    return Calling(_codecs.encode, doubled(times - 1), "hex") if times else b"ab"


def nested(depth):
    return [nested(depth - 1)] * 100 if depth else 1.0


def repeated(function, value, *rest):
    """The pickle has the value once, and each call copies it."""
    return [Calling(function, value, *rest) for _ in range(1000)]


VAST = torch.ones(1).expand(1 << 30)
GREEDY = {
    "bytearray": Calling(bytearray, 1 << 30),
    "indirect": Calling(torch._tensor._rebuild_from_type_v2, bytearray, bytearray, (1 << 30,), {}),
    "codec": doubled(30),
    "rows": Calling(set, VAST),
    "repeated set": repeated(set, list(range(20_000))),
    "repeated Counter": repeated(collections.Counter, dict.fromkeys(range(20_000), 1)),
    "repeated pairs": repeated(collections.OrderedDict, [[n, 1] for n in range(20_000)]),
    "tensors as pairs": Calling(collections.OrderedDict, [VAST]),
    "repeated bytes": repeated(_codecs.encode, "x" * 250_000, "latin1"),
    "repeated bytearray": repeated(bytearray, bytes(250_000)),
    "nested lists": Calling(torch.FloatTensor, nested(5)),
    "copy": Calling(
        torch._utils._rebuild_device_tensor_from_cpu_tensor, VAST, torch.int8, "cpu", False
    ),
}


@pytest.mark.parametrize("obj", GREEDY.values(), ids=GREEDY)
@pytest.mark.parametrize("zipped", [True, False])
def test_calls_that_torch_allows_cannot_take_it(obj, zipped):
    if not zipped and LEGACY_NEEDS_TRUST:
        pytest.skip("torch refuses the format")
    torch.save(obj, file := io.BytesIO(), _use_new_zipfile_serialization=zipped)
    assert len(file.getvalue()) < 300_000
    with pytest.raises(fastmove.CorruptDataError, match="out of all proportion"):
        fastmove.load(io.BytesIO(file.getvalue()))


def deflated(path, graph, records=()):
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, data in (("version", "3\n"), ("data.pkl", graph), *records):
            archive.writestr(f"a/{name}", data)


def test_ordinary_data_is_far_from_the_limits(tmp_path):
    obj = [bytes(30 << 20), bytearray(9), set(range(9999)), [0] * 500_000, torch.Size([1 << 40])]
    deflated(tmp_path / "f", pickle.dumps(obj, 2))
    assert_same(fastmove.load(tmp_path / "f"), obj)


@dataclasses.dataclass(slots=True, frozen=True)
class Holder:
    tensor: torch.Tensor


def test_a_tensor_is_charged_only_where_it_is_taken_apart():
    big = torch.zeros(1 << 20)
    for count in range(70, 135):  # so that its memo index is each opcode that calls
        obj = [*map(str, range(count)), big, 98, "b", {big}, Holder(big), torch.device("cpu")]
        fastmove.save(obj, file := io.BytesIO())
        with torch.serialization.safe_globals([Holder]):
            assert len(fastmove.load(io.BytesIO(file.getvalue()))) == len(obj)


def test_a_state_dict_as_python_2_pickled_it_is_not_charged_for_its_tensors():
    state = torch.nn.Linear(1000, 1000).state_dict()
    torch.save(Calling(collections.OrderedDict, [*map(list, state.items())]), file := io.BytesIO())
    assert_same(dict(fastmove.load(io.BytesIO(file.getvalue()))), dict(state))


@pytest.mark.slow
def test_deflated_pickles_cannot_take_it(tmp_path):
    start, wide = b"\x80\x02", b"(" + b"K\x01" * 250 + b"l"
    meta = b"ctorch._utils\n_rebuild_meta_tensor_no_storage\nq\x00(ctorch\nint8\n"
    meta += wide * 2 + b"\x89tq\x01"
    key = b"X\xe8\x03\0\0" + b"k" * 1000
    graphs = {
        "opcodes": start + b"\x8f" * (15 << 20) + b".",
        "objects": start + b"(" + b"}" * 1_000_000 + b"l.",
        "names": start + b"}" + key + b"(" + meta + b"Rq\x02" + b"h\x02" * 900_000 + b"ls.",
        "shapes": start + b"(" + meta + b"R" + b"h\x00h\x01R" * 300_000 + b"l.",
    }
    for name, graph in graphs.items():
        deflated(tmp_path / name, graph)
        assert (tmp_path / name).stat().st_size < 300_000
    code = """
        import contextlib, pathlib, resource
        from fastmove.cli import main
        peak = lambda: resource.getrusage(resource.RUSAGE_SELF).ru_maxrss >> 10
        before = peak()
        for path in pathlib.Path(sys.argv[1]).iterdir():
            if path.name != "shapes":  # torch itself is slow to build so many
                with contextlib.suppress(pickle.UnpicklingError):
                    fastmove.load(path)
            assert main(["inspect", str(path)]) == (path.name != "objects"), path
            assert peak() - before < 500, path
        assert main(["verify", f"{sys.argv[1]}/opcodes"]) == 1
    """
    assert "zip it again without compression" in python(code, tmp_path).stdout


def test_a_torch_that_reads_past_the_hook_is_refused(monkeypatch):
    class Slurping(_torch.RestrictedUnpickler):
        def load(self):
            whole = io.BytesIO(self.read(1 << 20))
            self.read, self.readline = whole.read, whole.readline
            return super().load()

    torch.save(Calling(bytearray, 7), file := io.BytesIO())
    monkeypatch.setattr(_torch, "RestrictedUnpickler", Slurping)
    limits._check_the_hook.cache_clear()
    with pytest.raises(RuntimeError, match="cannot limit what an untrusted file costs"):
        fastmove.load(io.BytesIO(file.getvalue()))
