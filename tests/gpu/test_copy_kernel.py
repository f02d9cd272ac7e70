"""The kernel that FASTMOVE_COPY=batch selects, and the single copies that stand in for it."""

import json
import pickle

import pytest
import torch

import fastmove
from fastmove.transfer import settings
from fastmove.transfer.engine import CopyCounts

from ..cudasim import counting, failing
from ..support import ROUTES, Net, assert_same, every_route, python


@pytest.fixture(autouse=True)
def kernel(tune):
    tune(copy="batch")


def on_device(*sizes):
    return [torch.randint(256, (size,), dtype=torch.uint8).cuda() for size in sizes]


def counts_of(trip, obj):
    before = CopyCounts.since()
    assert_same(trip(obj), obj)
    return CopyCounts.since(before)


def test_it_is_no_default(tune):
    tune(copy=settings.from_environment({}).copy)
    assert counts_of(ROUTES["record"], on_device(*[400] * 50)) == CopyCounts(singles=100)


@pytest.mark.parametrize("copy", ["loop", "batch"])
def test_a_model_goes_through_dumps_loads_and_module(tune, copy):
    tune(copy=copy)
    model = Net().cuda()
    for module in (fastmove.pickle, pickle):
        before = CopyCounts.since()
        loaded = module.loads(module.dumps(model))
        assert bool(CopyCounts.since(before).batches) == (copy == "batch")
        assert_same(loaded.state_dict(), model.state_dict())
        assert loaded.head.weight is loaded.embed.weight


@every_route
@pytest.mark.parametrize("chunk_bytes", [10_007, 4 << 20])  # an odd border skews what follows
def test_any_size_and_alignment(trip, tune, chunk_bytes):
    tune(chunk_bytes=chunk_bytes)
    counts = counts_of(trip, on_device(*range(70), 4095, 4097, 70_001, 256 << 10, 300_000))
    assert counts.batches and not counts.refused


def test_a_storage_may_start_at_any_address():
    (whole,) = on_device(20_000)
    # A storage from DLPack starts where the view does.
    parts = [torch.from_dlpack(whole[i * 1001 :][: 900 + i]) for i in range(17)]
    assert len({part.untyped_storage().data_ptr() % 16 for part in parts}) == 16
    data = fastmove.pickle.dumps([part.detach() for part in parts])
    for loaded, part in zip(fastmove.pickle.loads(data), parts, strict=True):
        assert torch.equal(loaded.cpu(), part.cpu())


def test_a_chunk_is_one_launch_and_few_or_large_pieces_get_none():
    record = ROUTES["record"]
    assert counts_of(record, on_device(*[400] * 3000)) == CopyCounts(batches=2)
    assert counts_of(record, on_device(400, 400)) == CopyCounts(singles=4)
    assert counts_of(record, on_device(*[400_000] * 8)) == CopyCounts(singles=16)


@pytest.mark.parametrize(("count", "size", "singles"), [(12_000, 8, 0), (600, 260 << 10, 512)])
def test_a_snapshot_is_one_launch_and_cannot_fill_the_drivers_queue(count, size, singles):
    tensors = [row.cuda() for row in torch.randint(256, (count, size), dtype=torch.uint8)]
    before = CopyCounts.since()
    with fastmove.snapshot(tensors) as snapshot:
        counts = CopyCounts.since(before)
        assert all(map(torch.equal, snapshot.restore("cpu"), [t.cpu() for t in tensors]))
    assert counts == CopyCounts(batches=1, singles=singles)


@pytest.mark.faults
@every_route
@pytest.mark.parametrize(("lacks", "runs"), [("91", False), ("41", False), ("91,99", True)])
def test_a_device_is_asked_what_it_can_do(trip, monkeypatch, lacks, runs):
    monkeypatch.setenv("CUDASIM_LACKS", lacks)
    fastmove.empty_cache()
    counts = counts_of(trip, on_device(*[400] * 50))
    fastmove.empty_cache()
    assert (bool(counts.batches), bool(counts.refused)) == (runs, not runs)


@pytest.mark.faults
@every_route
def test_a_refused_launch_is_sent_one_by_one(trip):
    tensors = on_device(*[400] * 50)
    assert counts_of(trip, tensors).batches
    with failing("cuLaunchKernel", 1):
        counts = counts_of(trip, tensors)
    assert counts.refused and not counts.batches
    with counting() as later:
        assert counts_of(trip, tensors).batches
    assert later["module_loads"] == 0


@pytest.mark.faults
@pytest.mark.processes
@pytest.mark.parametrize(
    ("fault", "environment", "reason"),
    [
        ("cuModuleLoadData", {}, "CUDA_ERROR_UNSUPPORTED_PTX_VERSION"),
        ("none", {"CUDASIM_SKIPPED_THREADS": "1"}, "wrong values in its trial"),
        ("none", {"CUDASIM_LACKS": "91"}, "addresses of registered memory"),
        ("none", {"CUDASIM_DRIVER_VERSION": "12000"}, None),  # the oldest that the engine takes
    ],
)
def test_doctor_says_why_a_device_gets_single_copies(fault, environment, reason):
    code = """
        from fastmove.cli import doctor, main
        from tests import cudasim
        doctor._TIMING_SECONDS = 0
        with cudasim.failing(sys.argv[1], 222):
            sys.exit(main(["doctor", "--json"]))
    """
    report = json.loads(python(code, fault, FASTMOVE_COPY="batch", **environment).stdout)
    assert report["ok"] and report["copy_path"] == ("loop" if reason else "batch")
    assert (reason or "was launched") in report["copy_reason"]
