import pytest
import torch

import fastmove

from ..cudasim import counting
from ..support import assert_same, mixed
from . import support


@pytest.mark.parametrize("side", [False, True])
def test_later_work_is_ordered_after_the_copy(tmp_path, busy, side):
    tensors = [torch.zeros(1000).cuda() for _ in range(3)]
    ones, twos = torch.ones(1000).pin_memory(), torch.full((1000,), 2.0).pin_memory()
    with torch.cuda.stream(torch.cuda.Stream() if side else None):
        busy()
        for tensor in tensors:
            tensor.copy_(ones, non_blocking=True)
        snapshot = fastmove.snapshot(tensors)
        for tensor in tensors:
            tensor.copy_(twos, non_blocking=True)
        assert tensors[-1].cpu().sum() == 2000
        future = fastmove.save_async(tensors, tmp_path / "f")
        tensors[0].copy_(ones, non_blocking=True)
        assert tensors[0].cpu().sum() == 1000
    future.result()
    assert [t.sum() for t in snapshot.restore("cpu")] == [1000] * 3
    assert [t.sum() for t in torch.load(tmp_path / "f", "cpu")] == [2000] * 3


def test_a_snapshot_outlives_its_tensors_and_restores_anywhere():
    obj = mixed()
    snapshot = fastmove.snapshot({name: obj[name].cuda() for name in ("t3", "t4")})
    torch.cuda.empty_cache()
    for device in ("cpu", *(f"cuda:{i}" for i in range(min(2, torch.cuda.device_count())))):
        assert_same(snapshot.restore(device)["t4"], obj["t4"].to(device))


@pytest.mark.kernels
def test_a_snapshot_of_a_few_hundred_tensors_returns_before_the_queued_work_ends():
    """With thousands the driver's queue fills, and the call waits for room."""
    state = [torch.full((1 << 18,), float(i), device="cuda") for i in range(300)]
    fastmove.snapshot(state).wait()
    support.busy(2000)
    (ended := torch.cuda.Event()).record()
    with fastmove.snapshot(state) as snapshot:
        assert not ended.query()
        assert_same(snapshot.restore(), state)


@pytest.mark.counts
def test_a_warm_snapshot_neither_waits_nor_pins():
    state = {str(i): torch.ones(i * 701 + 1).cuda() for i in range(200)}
    size = sum(tensor.nbytes for tensor in state.values())
    fastmove.empty_cache()
    with counting() as cold:
        fastmove.snapshot(state).close()
    with counting() as warm:
        snapshot = fastmove.snapshot(state)
    assert size <= cold["pinned_bytes"] <= size * 1.05
    assert warm["host_waits"] == warm["pinned_allocs"] == warm["device_syncs"] == 0
    with counting() as in_use:
        fastmove.empty_cache()
    with counting() as closed:
        snapshot.close()
        fastmove.empty_cache()
    assert (in_use["pinned_bytes"], closed["pinned_bytes"]) == (0, -cold["pinned_bytes"])


@pytest.mark.counts
@pytest.mark.parametrize("extra", [None, {1}], ids=["plain", "general"])
def test_stock_checkpoints_get_the_batched_upload(tmp_path, tune, extra):
    tune(copy="batch")
    obj = [[torch.randn(256).cuda() for _ in range(1000)], extra]
    torch.save(obj, tmp_path / "f")
    fastmove.load(tmp_path / "f")  # the kernel checks itself on first use
    with counting() as counts:
        loaded = fastmove.load(tmp_path / "f")
    assert counts["host_waits"] <= 2 and counts["copy_calls"] <= 2 and not counts["pageable_bytes"]
    assert_same(loaded, obj)
    assert_same(fastmove.load(tmp_path / "f", mmap=True), obj)
