import collections
import gzip
import io
import json
import os
import pickle
import struct
import sys
import zipfile

import pytest
import safetensors.torch
import torch

import fastmove
from fastmove import CorruptDataError
from fastmove._compat import _torch
from fastmove.formats.torchzip import members
from fastmove.unpickling import limits

from .support import LEGACY_NEEDS_TRUST, Net, assert_same, mixed, quiet, shares


def saved(obj, save=torch.save, **keywords):
    file = io.BytesIO()
    save(obj, file, **keywords)
    return file.getvalue()


def rezip(data, method=zipfile.ZIP_STORED, edit=lambda name, contents: contents):
    result = io.BytesIO()
    with zipfile.ZipFile(io.BytesIO(data)) as old, zipfile.ZipFile(result, "w", method) as new:
        new.comment = b"x" * 999
        for name in sorted(old.namelist(), reverse=True):
            if (contents := edit(name.partition("/")[2], old.read(name))) is not None:
                new.writestr(name, contents)
    return result.getvalue()


def with_graph(graph, obj=None):
    data = saved(torch.ones(4) if obj is None else obj)
    edit = graph if callable(graph) else lambda _: graph
    return rezip(data, edit=lambda name, old: edit(old) if name == "data.pkl" else old)


def without_crcs(obj):
    with torch.utils.serialization.config.patch({"save.compute_crc32": False}):
        return saved(obj)


@pytest.fixture
def load(tmp_path):
    def from_path(data, **keywords):
        (tmp_path / "named.safetensors").write_bytes(data)
        return fastmove.load(tmp_path / "named.safetensors", **keywords)

    return from_path


ZIPS = {
    "torch": saved,
    "fastmove": lambda obj: saved(obj, fastmove.save),
    "unchecked": lambda obj: saved(obj, fastmove.save, checksum=False),
    "zero-crcs": without_crcs,
    "stored": lambda obj: rezip(saved(obj)),
    "deflated": lambda obj: rezip(saved(obj), zipfile.ZIP_DEFLATED),
}
CHECKPOINTS = {**ZIPS, "legacy": lambda obj: saved(obj, _use_new_zipfile_serialization=False)}


@pytest.mark.parametrize("write", CHECKPOINTS.values(), ids=CHECKPOINTS)
@pytest.mark.parametrize("extra", [None, {1, 2}], ids=["plain", "general"])
def test_checkpoints_from_any_writer(load, write, extra, chunks):
    obj = {**mixed(), "state": Net().state_dict(keep_vars=True), "extra": extra}
    data = write(obj)
    stream = gzip.GzipFile(fileobj=io.BytesIO(gzip.compress(data, 0)))
    safe = not (LEGACY_NEEDS_TRUST and write is CHECKPOINTS["legacy"])
    for loaded in (
        load(data, weights_only=safe),
        *(fastmove.load(f, weights_only=safe) for f in (io.BytesIO(data), stream)),
    ):
        assert_same(loaded, obj)
        assert shares(loaded["view"], loaded["t3"]) and loaded["tie"] is loaded["t2"]


@pytest.mark.parametrize("write", ZIPS.values(), ids=ZIPS)
def test_mmap(load, write):
    obj = mixed()
    assert_same(load(write(obj), mmap=True), obj)


def test_mmap_maps_the_file(load, tmp_path):
    loaded = load(saved(torch.ones(9)), mmap=True)
    with open("/proc/self/maps") as maps:
        ranges = [line.split()[0].split("-") for line in maps if str(tmp_path) in line]
    assert any(int(low, 16) <= loaded.data_ptr() < int(high, 16) for low, high in ranges)


@pytest.mark.parametrize(
    "dumps", [pickle.dumps, fastmove.pickle.dumps, lambda o: pickle.dumps(o, 0)]
)
def test_pickles_need_trust(load, dumps):
    obj = {"a": torch.ones(2)}
    with pytest.raises(pickle.UnpicklingError, match="weights_only=False"):
        load(dumps(obj))
    assert_same(load(dumps(obj), weights_only=False), obj)
    with pytest.raises(CorruptDataError):
        load(dumps(obj)[:-1], weights_only=False)


def test_safetensors(load):
    tensors = {"a": torch.randn(3)}
    assert_same(load(safetensors.torch.save(tensors)), tensors)


@pytest.mark.skipif(not hasattr(torch.jit, "trace"), reason="this torch has no TorchScript")
def test_safetensors_maps_tensors_that_are_aligned_only_to_their_elements(load, tmp_path):
    loaded = load(safetensors.torch.save({"a": torch.ones(3), "w": torch.ones(9)}), mmap=True)
    assert loaded["w"].data_ptr() - loaded["a"].data_ptr() == 12


@pytest.mark.parametrize(
    ("shape", "size", "text"), [([2, 3], 2, "does not fit"), ([2, 3], 3, "cannot hold")]
)
def test_safetensors_halves_come_in_pairs(load, shape, size, text):
    header = json.dumps({"w": {"dtype": "F4", "shape": shape, "data_offsets": [0, size]}}).encode()
    with pytest.raises(CorruptDataError, match=text):
        load(len(header).to_bytes(8, "little") + header + bytes(size))


class Ending:
    def __reduce__(self):
        return pickle.loads, (b"",)


def test_an_objects_own_eof_error_is_no_damage(load):
    with pytest.raises(EOFError):
        load(fastmove.pickle.dumps(Ending()), weights_only=False)


@pytest.mark.skipif(not hasattr(torch.jit, "trace"), reason="this torch has no TorchScript")
def test_torchscript(load):
    with quiet():
        script = saved(torch.jit.trace(torch.nn.Linear(2, 2), torch.ones(2)), torch.jit.save)
        assert isinstance(load(script, weights_only=False), torch.jit.ScriptModule)
        with pytest.raises(RuntimeError, match="TorchScript"):
            load(script)


def test_the_other_byte_order(load):
    swapped = {"byteorder": b"big", "data/0": struct.pack(">2f", 1, 2)}
    assert sys.byteorder == "little"
    assert load(rezip(saved(torch.zeros(2)), edit=swapped.get)).tolist() == [1, 2]


class Custom:
    pass


TENSOR = b"ctorch._utils\n_rebuild_tensor_v2\n"
REFUSED = {
    "class": saved(Custom()),
    "function": saved(os.getcwd),
    "protocol-4": saved(torch.ones(1), pickle_protocol=4),
    "build-on-function": with_graph(b"\x80\x02" + TENSOR + b"}X\1\0\0\0aK\1sb."),
    "item-of-tensor": with_graph(lambda graph: graph[:-1] + b"K\0K\5s."),
    "append-to-dict": with_graph(b"\x80\x02}K\1a."),
    "build-on-dict": with_graph(b"\x80\x02}}b."),
    "call-a-string": with_graph(b"\x80\x02X\1\0\0\0a)R."),
    "pop": with_graph(b"\x80\x02NN0."),
    "foreign-storage": with_graph(lambda graph: graph.replace(b"ctorch\nFloat", b"cos\nFloat")),
    "past-the-end": with_graph(lambda graph: graph.replace(b"K\x04\x85", b"K\x05\x85")),
    "no-version": rezip(saved(1), edit=lambda name, old: None if name == "version" else old),
}


@pytest.mark.parametrize("data", REFUSED.values(), ids=REFUSED)
def test_weights_only_refuses_what_torch_refuses(load, data):
    with quiet():
        with pytest.raises((pickle.UnpicklingError, RuntimeError)):
            torch.load(io.BytesIO(data), weights_only=True)
        with pytest.raises(pickle.UnpicklingError):
            load(data)


def test_safe_globals_and_torchs_switches(load, monkeypatch):
    with torch.serialization.safe_globals([Custom]):
        assert type(load(REFUSED["class"])) is Custom
    assert type(load(REFUSED["class"], pickle_module=pickle)) is Custom
    with pytest.raises(RuntimeError, match="pickle_module"):
        load(REFUSED["class"], pickle_module=pickle, weights_only=True)
    monkeypatch.setenv("TORCH_FORCE_WEIGHTS_ONLY_LOAD", "1")
    with pytest.raises(pickle.UnpicklingError, match="Custom"):
        load(REFUSED["class"], weights_only=False)


@pytest.mark.compiled
def test_a_state_dict_takes_the_fast_path(load, monkeypatch):
    state = collections.OrderedDict(Net().state_dict(), step=1 << 70, rate=(0.5, None, True))
    monkeypatch.setattr(_torch, "RestrictedUnpickler", None)
    for write in ZIPS.values():
        assert_same(load(write(state)), state)


@pytest.mark.compiled
def test_plain_values_stay_on_the_fast_path(load, monkeypatch):
    tags = {"a", (1, b"b")}
    values = [tags, tags, set(), collections.Counter("aab"), b"\xff" * 999, bytearray(b"xy"), 1j]
    values += torch.Size([2, 3]), torch.bfloat16, torch.per_tensor_affine, torch.device("cpu", 0)
    monkeypatch.setattr(limits.Limited, "load", None)
    for write in ZIPS.values():
        loaded, weight = load(write([values, torch.ones(2)]))
        assert loaded == values and [*map(type, loaded)] == [*map(type, values)]
        assert loaded[0] is loaded[1] and weight.tolist() == [1, 1]
    with pytest.warns(UserWarning, match="cuda:99"):
        assert load(ZIPS["torch"]([torch.device("cuda:99")])) != [torch.device("cuda:99")]


def test_torchs_rebuilding_function_stays_itself_as_a_value(load):
    tensor = torch.ones(2, requires_grad=True)
    for function in (len, torch._utils._rebuild_tensor_v2):
        loaded = load(ZIPS["torch"]([tensor, function]), weights_only=False)
        assert loaded[1] is function
        assert_same(loaded[0], tensor)


@pytest.mark.parametrize("name", ["torch", "fastmove", "stored"])
def test_a_flipped_bit_names_its_record(load, name):
    data = ZIPS[name]({"first": torch.ones(9), "second": torch.full((9,), 5.0)})
    flipped = data.replace(b"\0\0\xa0\x40", b"\0\0\xa1\x40", 1)
    with pytest.raises(CorruptDataError, match="record data/1 does not match"):
        load(flipped)
    assert load(flipped, checksum=False)["second"][0] == load(flipped, mmap=True)["second"][0] != 5
    with pytest.raises(CorruptDataError, match=r"record data\.pkl"):
        load(data.replace(b"first", b"firsu"), mmap=True)


@pytest.mark.parametrize("name", ["torch", "legacy"])
def test_every_cut(name):
    data = CHECKPOINTS[name]([torch.ones(3)])
    for size in range(16, len(data)):
        with pytest.raises(CorruptDataError, match="cut short"):
            fastmove.load(io.BytesIO(data[:size]))


@pytest.mark.parametrize(
    ("data", "text"),
    [
        (b"", "is empty"),
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 9\n", "Git LFS pointer"),
        (b"\n<!DOCTYPE html><title>404</title>", "HTML"),
        (gzip.compress(saved(1)), "gzip"),
        (b'{"error": "denied"}', "JSON"),
        (bytes(600), "no known format"),
        (rezip(saved(1), edit=lambda name, old: old if name == "version" else None), "not a torch"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
@pytest.mark.parametrize("weights_only", [True, False])
def test_other_files_are_named(load, data, text, weights_only):
    with pytest.raises(CorruptDataError, match=text):
        load(data, weights_only=weights_only)


@pytest.mark.parametrize("obj", [torch.ones(4), [torch.ones(4), {1}]], ids=["plain", "general"])
@pytest.mark.parametrize("field", [b"K\x04t", b"K\x04\x85", b"K\x01\x85", b"K\x00K"])
def test_sizes_are_checked_before_allocating(load, monkeypatch, obj, field):
    huge = b"\x8a\x06" + (1 << 40).to_bytes(6, "little") + field[2:]
    data = with_graph(lambda graph: graph.replace(field, huge), obj)
    for name in ("empty", "empty_strided"):
        monkeypatch.delattr(torch, name)
    with pytest.raises(CorruptDataError, match="data/0"):
        load(data)


def test_limits(load, monkeypatch):
    data = saved(1)
    at = data.rindex(b"PK\6\6") + 24
    with pytest.raises(CorruptDataError, match="limits are"):
        load(data[:at] + struct.pack("<QQ", 1 << 40, 1 << 40) + data[at + 16 :])
    monkeypatch.setattr(members, "UNPACKED_BYTES", limits.UNPACKED_BYTES._replace(free=0))
    with pytest.raises(CorruptDataError, match="would unpack"):
        load(ZIPS["deflated"](torch.zeros(1 << 20)))


def test_many_small_tensors_are_separate_ordinary_allocations(load):
    state = [torch.full((1000,), i) for i in range(600)]
    loaded = load(saved(state))
    loaded[0].resize_(5000)
    assert_same(loaded[1:], state[1:])
    assert len({tensor.untyped_storage().data_ptr() for tensor in loaded}) == 600
