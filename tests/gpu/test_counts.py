"""What batching saves, in the simulator's counts."""

import os
import pickle
import types

import pytest
import torch
from torch import nn

import fastmove
from fastmove import pickle as fast
from fastmove.transfer import engine

from ..cudasim import counter, counting, failing
from ..support import Box, assert_same, shares

pytestmark = pytest.mark.counts


@pytest.fixture(autouse=True)
def many_threads(tune):
    tune(threads=16)


@pytest.mark.parametrize(("copy", "most_calls"), [("loop", 10_020), ("batch", 20)])
def test_ten_thousand_small_tensors(tune, copy, most_calls):
    tune(copy=copy)
    tensors = [row.cuda() for row in torch.randn(10_000, 1024)]
    fast.loads(fast.dumps(tensors))
    with counting() as stock:
        pickle.dumps(tensors)
    with counting() as out:
        data = fast.dumps(tensors)
    with counting() as back:
        loaded = fast.loads(data)
    assert stock["host_waits"] == stock["copy_calls"] == 10_000
    for counts in (out, back):
        assert 0 < counts["host_waits"] <= 50 and counts["copy_calls"] <= most_calls
        assert counts["pageable_bytes"] == counts["pinned_allocs"] == counts["device_syncs"] == 0
    assert_same(loaded[::97], tensors[::97])


@pytest.mark.parametrize(("protocol", "width"), [(4, 32), (5, 32), (5, 64)])
def test_a_module_under_plain_pickle(protocol, width):
    module = fastmove.Module()
    module.layers = nn.ModuleList(nn.Linear(width, width) for _ in range(500)).cuda()
    with counting() as out:
        data = pickle.dumps(module, protocol)
    with counting() as back:
        pickle.loads(data)
    assert 0 < out["host_waits"] <= 10 and 0 < back["host_waits"] <= 10
    assert out["pageable_bytes"] == back["pageable_bytes"] == 0


@pytest.mark.parametrize("stream", [False, True])
def test_chunks_stream_through_the_ring(monkeypatch, busy, stream):
    monkeypatch.setattr("fastmove.mixin.prefetch._SLICE_BYTES", 4 << 20)
    expected = [torch.randn(size) for size in (5000, (3 << 20) + 1, 300_000, 7, 600_000)]
    with torch.cuda.stream(torch.cuda.Stream() if stream else None):
        busy()
        tensors = [tensor.cuda() for tensor in expected]
        with counting() as out:
            data = pickle.dumps([Box(tensors), Box(tensors[2][5:])], 5)
        with counting() as back:
            first, second = pickle.loads(data)
    assert_same([tensor.cpu() for tensor in first.value], expected)
    assert first.value[1].is_cuda and shares(second.value, first.value[2])
    assert out["d2h_bytes"] == back["h2d_bytes"] == sum(t.nbytes for t in expected) + 1_200_000
    assert out["pageable_bytes"] == out["device_syncs"] == back["device_syncs"] == 0


def test_a_file_may_keep_views_of_a_device_storages_slices(monkeypatch):
    monkeypatch.setattr("fastmove.mixin.prefetch._SLICE_BYTES", 2 << 20)
    box, parts = Box([torch.randn(size).cuda() for size in (1_600_000, 300_000)]), []
    for keep in (parts.append, lambda data: parts.append(memoryview(data))):
        pickle.dump(box, types.SimpleNamespace(write=keep), 5)
        assert_same(pickle.loads(b"".join(parts)).value, box.value)
        parts.clear()


def test_slices_that_nobody_keeps_share_one_block(monkeypatch):
    monkeypatch.setattr("fastmove.mixin.prefetch._SLICE_BYTES", 2 << 20)
    small, large = (Box(torch.zeros(size << 20).cuda()) for size in (1, 8))
    fastmove.empty_cache()
    pickle.dumps(small, 5)
    pooled = engine.pool_usage()
    pickle.dumps(large, 5)
    assert engine.pool_usage() == pooled


@pytest.fixture
def small_windows(monkeypatch):
    monkeypatch.setattr("fastmove.mixin.prefetch._MOST_WINDOW_BYTES", 2 << 20)
    monkeypatch.setattr("fastmove.mixin.prefetch._SLICE_BYTES", 1 << 20)


def random_box(count, size):
    return Box([torch.randn(size // 4).cuda() for _ in range(count)])


@pytest.mark.parametrize(
    ("protocol", "count", "size"), [(4, 32, 1 << 19), (5, 32, 1 << 19), (5, 1, 16 << 20)]
)
def test_downloads_run_while_the_pickler_writes(small_windows, protocol, count, size):
    box, parts, queued = random_box(count, size), [], []
    fastmove.empty_cache()
    before, piece = counter("copy_calls"), min(size, 1 << 20)

    def write(data):
        parts.append(bytes(data))
        if len(parts[-1]) == piece:
            queued.append(counter("copy_calls") - before)

    with counting() as counts:
        pickle.dump(box, types.SimpleNamespace(write=write), protocol)
    window = (2 << 20) // size or 1  # in copies
    wanted = [min((i // window + 2) * window, len(queued)) for i in range(16 * (1 << 20) // piece)]
    assert queued == wanted  # at each write, this window and the next one
    assert counts["pinned_bytes"] <= 7 << 20 and counts["pageable_bytes"] == 0
    assert_same(pickle.loads(b"".join(parts)).value, box.value)


class Skipping(Box):
    def __getstate__(self):
        return {"value": self.value[::2] + self.value[1::2]}


@pytest.mark.parametrize("protocol", [4, 5])
def test_storages_that_are_passed_over_keep_no_pinned_memory(small_windows, protocol):
    box = Box(Skipping(random_box(32, 1 << 19).value))
    fastmove.empty_cache()
    with counting() as counts:
        data = pickle.dumps(box, protocol)
    assert counts["d2h_bytes"] == 16 << 20 and counts["pinned_bytes"] <= 7 << 20
    assert_same(pickle.loads(data).value.value, box.value.__getstate__()["value"])


@pytest.mark.parametrize("protocol", [4, 5])
@pytest.mark.parametrize("call", ["cuMemHostRegister", "cuMemHost"])
def test_a_forked_child_reads_what_a_file_has_kept(small_windows, protocol, call):
    box, parts = Box([*random_box(9, 1 << 19).value, torch.randn(700_000).cuda()]), []
    file = types.SimpleNamespace(write=parts.append)
    fastmove.empty_cache()
    pickle.dump(box, file, protocol)
    with failing(call, 2):  # so the others are the driver's own memory, or pageable
        pickle.dump(box, file, protocol)
    data = b"".join(parts)
    if not (child := os.fork()):
        os._exit(b"".join(parts) != data)
    assert os.waitpid(child, 0)[1] == 0
    for each in (data[: len(data) // 2], data[len(data) // 2 :]):
        assert_same(pickle.loads(each).value, box.value)


@pytest.mark.parametrize("protocol", [4, 5])
def test_a_download_that_fails_ahead_of_the_pickler_fails_the_dump(small_windows, protocol):
    box = random_box(12, 1 << 19)
    with failing("cuEventSynchronize", 999, skip=1), pytest.raises(RuntimeError, match="cuEvent"):
        pickle.dumps(box, protocol)
    assert_same(pickle.loads(pickle.dumps(box, protocol)).value, box.value)


def test_a_storage_that_is_freed_during_its_download_fails_the_dump(small_windows):
    box = random_box(8, 1 << 19)
    file = types.SimpleNamespace(write=lambda data: box.value[5].untyped_storage().resize_(8))
    with pytest.raises((RuntimeError, pickle.PicklingError), match=r"resized|shrunk"):
        pickle.dump(box, file, 5)


def test_pinned_memory_is_bounded_and_goes_back():
    fastmove.empty_cache()
    tensor = torch.empty(1 << 30, dtype=torch.uint8, device="cuda")
    with counting() as counts:
        fast.loads(fast.dumps(tensor))
    assert 0 < counts["pinned_bytes"] <= 256 << 20
    with counting() as released:
        fastmove.empty_cache()
    assert released["pinned_bytes"] == -counts["pinned_bytes"]
    del tensor
    torch.cuda.empty_cache()


class Drops(Box):
    def __getstate__(self):
        return {"value": self.value}


def test_prefetch_does_not_move_what_is_not_written():
    backbone = [torch.ones(1 << 18).cuda() for _ in range(4)]
    heads = [Box(torch.ones(1).cuda(), backbone=backbone) for _ in range(7)]
    heads.append(Drops(torch.ones(1).cuda(), cache=torch.ones(1 << 18).cuda()))
    heads.append(Box(Drops(torch.ones(1).cuda(), cache=torch.ones(1 << 23).cuda())))
    with counting() as counts:
        pickle.dumps(heads)
    assert counts["d2h_bytes"] == (4 << 20) + 9 * 4


class Reversed(Box):
    def __getstate__(self):
        return {"value": self.value[::-1]}


def test_prefetch_follows_a_reordered_state_and_stays_linear_over_many_roots():
    box = Box(Reversed([torch.ones(1).cuda() for _ in range(300)]))
    with counting() as counts:
        pickle.dumps(box)
    assert counts["host_waits"] <= 2
    siblings = []
    siblings += [Box(torch.ones(1).cuda(), siblings=siblings) for _ in range(500)]
    with counting() as counts:
        pickle.dumps(siblings)
    assert counts["d2h_bytes"] <= 500 * 4 * 20
