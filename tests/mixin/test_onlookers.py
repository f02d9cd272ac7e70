"""Whoever keeps a chunk, on either side, keeps its bytes."""

import contextlib
import io
import pickle
import sys

import cloudpickle
import dill
import pytest
import torch

from fastmove.mixin.chunks import CHUNK_BYTES

from ..support import Box, assert_same
from .test_chunks import PICKLERS, Keeping, peak_of

BUFFERS = (bytes, bytearray, pickle.PickleBuffer)


@pytest.fixture(scope="module")
def box():
    return Box([torch.randn(size) for size in (5000, CHUNK_BYTES // 2 + 9, 30_000)])


@contextlib.contextmanager
def watching(tool, look):
    """Calls `look` with the locals of every frame that runs, and with what else the tool shows."""

    def hook(frame, event, argument):
        look([*frame.f_locals.values(), argument])
        return hook

    if tool == "monitoring":
        if not (monitoring := getattr(sys, "monitoring", None)):
            pytest.skip("needs Python 3.12")
        monitoring.use_tool_id(4, "onlooker")
        monitoring.register_callback(4, monitoring.events.CALL, lambda *shown: look(shown))
        monitoring.set_events(4, monitoring.events.CALL)
        try:
            yield
        finally:
            monitoring.set_events(4, 0)
            monitoring.free_tool_id(4)
        return
    before = getattr(sys, f"get{tool}")()
    getattr(sys, f"set{tool}")(hook)
    try:
        yield
    finally:
        getattr(sys, f"set{tool}")(before)


every_tool = pytest.mark.parametrize("tool", ["profile", "trace", "monitoring"])


@every_tool
@pytest.mark.parametrize("cls", PICKLERS)
def test_a_tool_that_reads_locals_changes_nothing_that_a_file_keeps(box, cls, tool):
    plain, file = io.BytesIO(), Keeping(lambda data: data)
    cls(plain, 5).dump(box)
    with watching(tool, len):
        cls(file, 5).dump(box)
    assert b"".join(file.parts) == plain.getvalue()


@pytest.mark.parametrize("tool", ["profile", "trace"])
@pytest.mark.parametrize(
    ("dumps", "loads"), [(pickle.dumps, pickle.loads), (pickle._dumps, pickle._loads)]
)
def test_a_debugger_keeps_the_chunks_that_it_has_seen(box, dumps, loads, tool):
    seen = {}

    def look(values):
        seen.update((id(v), v) for v in values if type(v) is bytearray and len(v) > 1000)

    with watching(tool, look):
        data = dumps(box, 5)
        loaded = loads(data)
    assert data == dumps(box, 5) and seen and all(seen.values())
    assert_same(loaded.value, box.value)


@pytest.mark.parametrize("cls", [pickle.Pickler, pickle._Pickler])
def test_memory_stays_bounded_under_a_profiler(cls, tmp_path):
    large = Box(torch.zeros(3 * CHUNK_BYTES))
    with open(tmp_path / "box", "w+b") as file, watching("profile", len):
        assert peak_of(lambda: cls(file, 5).dump(large))[1] < 4 * CHUNK_BYTES
        file.seek(0)
        assert peak_of(lambda: pickle.load(file))[1] < 4 * CHUNK_BYTES


def set_aside(obj, cls, least, types, key_of, keep):
    """Dumps with a `persistent_id` that stores large buffers. Returns a function that loads."""
    store, file = {}, io.BytesIO()

    class Aside(cls):
        def persistent_id(self, value):
            if type(value) in types and memoryview(value).nbytes > least:
                store[key := key_of(store, value)] = keep(value)
                return key
            return None

    class Back(pickle.Unpickler):
        def persistent_load(self, key):
            return store[key]

    Aside(file, 5).dump(obj)
    return lambda: Back(io.BytesIO(file.getvalue())).load()


def by_id(store, value):
    return id(value)


def by_turn(store, value):
    return len(store)


def by_contents(store, value):
    return hash(bytes(value))


@pytest.mark.parametrize(
    "cls", [pickle.Pickler, pickle._Pickler, cloudpickle.Pickler, dill.Pickler]
)
@pytest.mark.parametrize("least", [0, 70_000])
@pytest.mark.parametrize(
    ("types", "key_of", "keep"),
    [
        ((bytes, bytearray), by_id, lambda value: value),
        ((bytes, bytearray), by_contents, lambda value: value),
        (BUFFERS, by_turn, lambda value: value),
        (BUFFERS, by_contents, bytearray),
        (BUFFERS, by_contents, memoryview),
    ],
)
def test_what_a_persistent_id_sets_aside_loads_twice(box, cls, least, types, key_of, keep):
    load = set_aside(box, cls, least, types, key_of, keep)
    for _ in range(2):
        assert_same(load().value, box.value)


def test_a_persistent_id_that_looks_just_like_a_memo_is_told_the_cure(box):
    load = set_aside(box, pickle.Pickler, 0, BUFFERS, by_id, lambda value: value)
    with pytest.raises(pickle.UnpicklingError, match="must keep its `raw"):
        load()


@pytest.mark.parametrize("cls", PICKLERS)
@pytest.mark.parametrize("keep", [lambda buffer: buffer, bytearray, memoryview])
@pytest.mark.parametrize("least", [1000, 70_000, float("inf")])
def test_a_callback_may_take_only_large_buffers_and_keep_the_others_too(box, cls, keep, least):
    file, taken, seen = io.BytesIO(), [], []

    def callback(buffer):
        seen.append((keep(buffer), bytes(buffer)) if least > 1e9 else (b"", b""))
        return buffer.raw().nbytes < least or taken.append(keep(buffer))

    cls(file, 5, buffer_callback=callback).dump(box)
    for _ in range(2):
        assert_same(pickle.loads(file.getvalue(), buffers=taken).value, box.value)
    assert all(bytes(kept) == contents for kept, contents in seen)
