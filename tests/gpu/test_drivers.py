"""What differs between drivers and machines, and the pinned memory of snapshots."""

import json

import pytest
import torch

import fastmove
from fastmove.cli import main
from fastmove.integrations.distributed import SnapshotStager
from fastmove.transfer.engine import CopyCounts, driver_info

from ..cudasim import counting, failing
from ..support import ROUTES, assert_same, every_route


def small_tensors():
    return [row.cuda() for row in torch.randn(50, 100)]


@pytest.fixture
def empty_pool():
    fastmove.empty_cache()
    yield
    fastmove.empty_cache()


@pytest.mark.faults
@every_route
@pytest.mark.parametrize(("lacks", "batches"), [("91", False), ("41", False), ("91,99", True)])
def test_a_device_is_asked_what_it_can_do(trip, monkeypatch, empty_pool, lacks, batches):
    monkeypatch.setenv("CUDASIM_LACKS", lacks)
    tensors = small_tensors()
    with counting() as counts:
        loaded = trip(tensors)
    assert_same(loaded, tensors)
    assert bool(counts["batch_calls"]) == (batches and driver_info()[2])


@pytest.mark.faults
def test_doctor_names_the_path_that_ran(capsys):
    with failing("cuMemcpyBatch", 1):
        assert main(["doctor", "--json"]) == 0
    report = json.loads(capsys.readouterr().out)
    assert report["copy_path"] == "loop" and report["copy_calls"]["batches"] == 0
    assert bool(report["copy_calls"]["refused"]) == driver_info()[2]


def test_only_many_small_pieces_are_batched():
    for tensors, tried in (
        (small_tensors(), driver_info()[2]),
        (small_tensors()[:2], False),
        ([torch.ones(100_000).cuda() for _ in range(8)], False),
    ):
        before = CopyCounts.since()
        assert_same(ROUTES["record"](tensors), tensors)
        counts = CopyCounts.since(before)
        assert bool(counts.batches + counts.refused) == tried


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


def test_a_block_from_another_stream_is_not_reused_under_a_snapshot(busy):
    side, twos = torch.cuda.Stream(), torch.full((1000,), 2.0).pin_memory()
    with torch.cuda.stream(side):
        gathered = torch.ones(1000).cuda()
    side.synchronize()
    busy()
    snapshot = fastmove.snapshot(gathered)
    gathered.untyped_storage().resize_(0)
    with torch.cuda.stream(side):
        others = [twos.to("cuda", non_blocking=True) for _ in range(4)]
    side.synchronize()
    assert snapshot.restore("cpu").sum() == 1000 and others[0].cpu().sum() == 2000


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
