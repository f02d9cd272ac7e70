import pytest
import torch

import fastmove
from fastmove import pickle as fast

from ..cudasim import counting, failing
from ..support import ROUTES, assert_same, every_route, mixed

pytestmark = pytest.mark.faults


@pytest.fixture(autouse=True)
def small_chunks(tune):
    tune(chunk_bytes=1 << 20, threads=2)


@every_route
@pytest.mark.parametrize(
    "function",
    ["cuMemcpy", "cuEventCreate", "cuEventRecord", "cuEventSynchronize", "cuStreamWaitEvent"],
)
def test_an_error_at_any_call_leaks_nothing_and_the_next_call_works(trip, function):
    obj = mixed("cuda")
    trip(obj)
    fastmove.empty_cache()
    with counting() as counts:
        for skip in range(100):
            try:
                with failing(function, 999, skip, 1):
                    loaded = trip(obj)
                break
            except RuntimeError as error:
                assert "CUDA_ERROR_UNKNOWN" in str(error)
        fastmove.empty_cache()
    assert 0 < skip < 99
    assert counts["pinned_bytes"] == counts["live_events"] == counts["live_streams"] == 0
    assert_same(loaded, obj)


@every_route
@pytest.mark.parametrize(
    ("function", "skip", "pageable"),
    [("cuMemHostRegister", 0, False), ("cuMemHost", 1, False), ("cuMemHost", 0, True)],
    ids=["driver-allocation", "smaller-ring", "pageable"],
)
def test_pinning_falls_back(trip, function, skip, pageable):
    obj = mixed("cuda")
    fastmove.empty_cache()
    with counting() as counts, failing(function, 2, skip):
        loaded = trip(obj)
    assert_same(loaded, obj)
    if trip is ROUTES["record"]:  # the others may need a second ring
        assert bool(counts["pageable_bytes"]) == pageable


def test_running_out_of_device_memory_is_an_error():
    data = fast.dumps(torch.ones(1 << 24))
    torch.cuda.empty_cache()
    with failing("cuMemAlloc", 2), pytest.raises(torch.OutOfMemoryError):
        fast.loads(data, map_location="cuda")
