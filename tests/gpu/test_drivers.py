"""How threads wait, and the pinned memory of snapshots."""

import pytest
import torch

import fastmove
from fastmove.integrations.distributed import SnapshotStager

from ..cudasim import counting, failing
from ..support import ROUTES, assert_same


@pytest.fixture
def empty_pool():
    fastmove.empty_cache()
    yield
    fastmove.empty_cache()


@pytest.mark.counts
def test_no_thread_spins_behind_the_callers_work(tune):
    tune(threads=8, chunk_bytes=1 << 20)
    tensor, ones = torch.zeros(4 << 20).cuda(), torch.ones(4 << 20).pin_memory()
    with counting() as counts:
        tensor.copy_(ones, non_blocking=True)
        data = fastmove.pickle.dumps(tensor)
        tensor.copy_(ones, non_blocking=True)
        loaded = fastmove.pickle.loads(data)
    assert counts["spun_behind"] == 0 and loaded.cpu().min() == 1


@pytest.mark.counts
def test_a_growing_state_is_pinned_once(empty_pool):
    state = [torch.randn(4 << 20).cuda()]
    with counting() as counts:
        for _ in range(20):
            state.append(torch.randn(21_000).cuda())
            with fastmove.snapshot(state) as snapshot:
                assert torch.equal(snapshot.restore("cpu")[-1], state[-1].cpu())
    assert counts["pinned_allocs"] <= 5
    assert counts["pinned_bytes"] <= 1.05 * sum(tensor.nbytes for tensor in state)
    assert_same(ROUTES["snapshot"](state), state)


@pytest.mark.counts
def test_a_block_of_over_two_gigabytes_is_registered_in_slabs(empty_pool):
    tensor, mark = torch.empty(2_001_000_000, dtype=torch.uint8, device="cuda"), torch.arange(8)
    tensor[(1 << 30) - 4 :][:8].copy_(mark.to(torch.uint8))
    with counting() as counts, failing("cuMemHostAlloc", 2):
        snapshot = fastmove.snapshot(tensor)
    assert counts["pinned_allocs"] == 2 and counts["host_waits"] == 0
    assert snapshot.restore("cpu")[(1 << 30) - 4 :][:8].tolist() == mark.tolist()
    snapshot.close()
    del tensor
    torch.cuda.empty_cache()


@pytest.mark.counts
@pytest.mark.parametrize("size", [16_000, 1 << 18, 300_001])
def test_a_small_state_is_pinned_once(empty_pool, size):
    tensor = torch.ones(size).cuda()
    with counting() as counts:
        for _ in range(3):
            fastmove.snapshot(tensor).close()
    assert counts["pinned_allocs"] == 1


def test_a_staged_tensor_across_two_slabs_goes_back_to_the_device(empty_pool):
    fastmove.snapshot(torch.ones(4 << 20).cuda()).close()
    values = torch.randn(4_600_000)
    staged = SnapshotStager().stage({"t": values.cuda()}).result()["t"]
    assert torch.equal(staged.cuda().cpu(), values)
