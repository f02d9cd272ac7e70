"""What batching saves, in the simulator's counts."""

import pickle
import types

import pytest
import torch
from torch import nn

import fastmove
from fastmove import pickle as fast
from fastmove.transfer import engine

from ..cudasim import counting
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
