"""Large arrays and bytes, which are spliced into the pickle as it is written."""

import copyreg
import io
import pickle
import tracemalloc
import zipfile

import cloudpickle
import dill
import numpy as np
import pytest
import torch

import fastmove
from fastmove import pickle as fast
from fastmove.pickling import graph

from ..support import python


class Inheriting(np.ndarray):
    pass


def noise(size=1 << 20):
    return np.random.default_rng(0).integers(0, 256, size, dtype=np.uint8)


def values():
    grid, frozen = noise().view("i4").reshape(512, 512), noise()
    frozen.flags.writeable = False
    padded = np.dtype([("a", "u1"), ("b", "i4")], align=True)
    found = {
        "c": grid,
        "fortran": grid.T,
        "gaps": grid[::-1, ::2],
        "permuted": grid.reshape(8, 64, 512).transpose(1, 0, 2),
        "broadcast": np.broadcast_to(grid[0], (300, 512)),
        "read-only": frozen,
        "big-endian": grid.astype(">i4"),
        "dates": noise().view("m8[s]"),
        "structured": noise().view(padded)[::2],
        "one item": noise().view("V1048576").reshape(()),
        "objects": np.arange(40_000).astype(object),
        "subclass": grid.T.view(Inheriting),
        "masked": np.ma.masked_less(grid, 0),
        "bytes": noise().tobytes(),
        "bytearray": bytearray(noise()),
        "text": "é" * 300_000,
        "as long as a stand-in": bytes(64 << 10),
    }
    return found | {"again": list(found.values()), "tensor": torch.arange(3)}


def facts(value):
    if not isinstance(value, np.ndarray):
        return type(value), value
    flags = value.flags.c_contiguous, value.flags.f_contiguous, value.flags.writeable
    contents = value.tolist() if value.dtype.hasobject or value.dtype.names else value.tobytes()
    return type(value), value.dtype, value.shape, flags, contents


def check(loaded, protocol, module=pickle):
    expected = module.loads(module.dumps(values(), protocol))
    assert loaded.pop("tensor").tolist() == [0, 1, 2]
    for (name, value), again in zip(loaded.items(), loaded["again"]):
        assert value is again and facts(value) == facts(expected[name]), name


@pytest.mark.parametrize("protocol", range(2, 6))
@pytest.mark.parametrize("module", [pickle, cloudpickle, dill])
def test_a_file_loads_as_stock_pickle_would(module, protocol, tmp_path):
    fastmove.save(values(), tmp_path / "sync", module, protocol)
    fastmove.save_async(values(), tmp_path / "async", module, protocol).result()
    assert (tmp_path / "sync").read_bytes() == (tmp_path / "async").read_bytes()
    assert zipfile.ZipFile(tmp_path / "sync").testzip() is None
    check(torch.load(tmp_path / "sync", weights_only=False), protocol, module)
    check(fastmove.load(tmp_path / "sync", weights_only=False), protocol, module)


@pytest.mark.parametrize("protocol", [4, 5])
@pytest.mark.parametrize("module", [pickle, dill])
def test_a_record_does_too(module, protocol):
    fast.dump(values(), file := io.BytesIO(), protocol, pickle_module=module)
    assert file.getvalue() == fast.dumps(values(), protocol, pickle_module=module)
    check(fast.loads(file.getvalue()), protocol, module)


@pytest.mark.parametrize("protocol", range(2, 6))
def test_a_snapshot_keeps_the_values_of_its_moment(protocol):
    live = values()
    with fastmove.Snapshot(live, pickle_protocol=protocol) as snapshot:
        for name in ("c", "dates", "structured"):
            live[name][...] = 0
        live["bytearray"][:] = b"resized"
        snapshot.restore()["c"][...] = 1
        check(snapshot.restore(), protocol)
        snapshot.save(file := io.BytesIO())
    check(torch.load(io.BytesIO(file.getvalue()), weights_only=False), protocol)


@pytest.mark.parametrize("load", [torch.load, fastmove.load])
def test_weights_only(load, tmp_path):
    data, array = noise().tobytes(), noise()
    fastmove.save([data, bytearray(data), data, array], tmp_path / "f")
    allowed = [array.__reduce__()[0], np.ndarray, np.dtype, type(array.dtype)]
    with torch.serialization.safe_globals(allowed):
        loaded = load(tmp_path / "f", weights_only=True)
    assert list(map(bytes, loaded)) == [data] * 4 and type(loaded[1]) is bytearray


@pytest.mark.parametrize("protocol", [2, 3, 5])
def test_the_data_is_not_copied(protocol, tmp_path):
    array = noise(8 << 20)
    obj = [array, array[::2], array.view(Inheriting), array.tobytes(), bytearray(array)]
    tracemalloc.start()
    try:
        fastmove.save(obj, tmp_path / "f", pickle_protocol=protocol)
        fastmove.save_async(obj, tmp_path / "f", pickle_protocol=protocol).result()  # pooled memory
        with open(tmp_path / "f", "wb") as file:
            fast.dump(obj[:4], file, max(protocol, 4))
        assert tracemalloc.get_traced_memory()[1] < 3 << 20
    finally:
        tracemalloc.stop()


def test_an_array_that_changes_its_length_as_text_fails_the_save(tmp_path):
    array = noise()
    with pytest.raises(RuntimeError, match=r"changed while it was being saved.*save_async"):
        fastmove.save(array, tmp_path / "f", progress=lambda *_: array.fill(0))
    assert not list(tmp_path.iterdir())


def test_too_much_for_the_protocol(monkeypatch):
    monkeypatch.setattr(graph, "_MAX_32", 1_200_000)
    for size in (1 << 20, 2 << 20):  # only as text, and in any form
        with pytest.raises((OverflowError, pickle.PicklingError), match="pickle_protocol=4"):
            fastmove.save(noise(size), io.BytesIO())
    assert fast.loads(fast.dumps(noise(2 << 20), 4)).tobytes() == noise(2 << 20).tobytes()


def test_other_reducers_come_first(monkeypatch):
    tagged = noise().view(Inheriting)
    tagged.tag = 1
    assert fast.loads(fast.dumps(tagged, pickle_module=dill)).tag == 1
    monkeypatch.setitem(copyreg.dispatch_table, np.ndarray, lambda _: (int, ()))
    assert fast.loads(fast.dumps(noise())) == 0


@pytest.mark.processes
def test_without_numpy():
    python(
        """
        import io, sys
        sys.modules["numpy"] = None
        import torch, fastmove
        data = bytes(range(256)) * 2000
        fastmove.save([data, range], file := io.BytesIO())
        assert torch.load(io.BytesIO(file.getvalue()), weights_only=False)[0] == data
        """,
        prelude=False,
    )
