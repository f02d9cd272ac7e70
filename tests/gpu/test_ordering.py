"""A write sees what was queued before it, and a loaded tensor is safe on any stream."""

import io
import pickle
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import fastmove

from ..files.test_interrupts import ROOTS, SWEPT, sweep_a_dump, unraisable
from ..support import Box, every_route
from .support import (
    MAIN_WRITERS,
    WRITERS,
    assert_values,
    assign,
    busy,
    deterministic,
    kernels,
    on_gpu,
    values,
    writers,
)


class Merges(torch.nn.Module):
    def __getstate__(self):
        self.weight.data.copy_(torch.full((4,), 5.0))
        return super().__getstate__()


class Reads(Box):
    def __setstate__(self, state):
        self.seen = state["value"].cpu().tolist()


@pytest.fixture(params=["default", "side"])
def stream(request):
    chosen = torch.cuda.Stream() if request.param == "side" else torch.cuda.default_stream()
    with torch.cuda.stream(chosen):
        yield


@every_route
def test_a_write_sees_queued_work(trip, stream):
    tensors, ones = [torch.zeros(1000).cuda() for _ in range(3)], torch.ones(1000).pin_memory()
    busy()
    for tensor in tensors:
        tensor.copy_(ones, non_blocking=True)
    assert [tensor.cpu().sum() for tensor in trip(tensors)] == [1000] * 3


def check_order(write, folder):
    old, new, later, state = (on_gpu(values(seed)) for seed in (1, 2, 3, 1))
    other = torch.cuda.Stream()
    # The second round finds the pools warm, so that nothing waits by accident.
    for stream in (other, torch.cuda.current_stream()):
        assign(state, old)
        busy()
        assign(state, new)
        read = write(state, folder)
        stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream):
            assign(state, later)
        stream.synchronize()
        assert_values(read(), values(2), "cuda")


@writers()
def test_a_write_sees_earlier_work_and_no_later_work(write, stream, tmp_path):
    check_order(write, tmp_path)


@pytest.mark.slow
def test_four_threads_with_their_own_streams(tmp_path):
    def work(_):
        with torch.cuda.stream(torch.cuda.Stream()):
            for name in WRITERS.keys() - {"patch_torch"}:
                check_order(WRITERS[name], tmp_path)

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(work, range(4)))


@writers()
def test_a_write_sees_a_pending_copy_into_a_pinned_tensor(write, stream, tmp_path):
    pinned, ones = torch.zeros(1000).pin_memory(), torch.ones(1000).cuda()
    busy()
    pinned.copy_(ones, non_blocking=True)
    assert write({"pinned": pinned}, tmp_path)()["pinned"].sum() == 1000


@every_route
def test_a_loaded_tensor_is_safe_on_any_stream(trip, stream):
    host = torch.randn(1000)
    loaded = trip([host.cuda(), host.cuda()])
    with torch.cuda.stream(torch.cuda.Stream()):
        assert all(torch.equal(tensor.cpu(), host) for tensor in loaded)


def test_an_unpickler_that_stays_alive_has_finished_its_uploads():
    unpickler = pickle.Unpickler(io.BytesIO(pickle.dumps(Box(torch.arange(9.0).cuda()))))
    loaded = unpickler.load()
    with torch.cuda.stream(torch.cuda.Stream()):
        assert loaded.value.cpu().sum() == 36


def test_a_load_waits_for_work_on_a_recycled_block(stream):
    data = fastmove.pickle.dumps(torch.ones(1000).cuda())
    old, zeros = torch.ones(1000).cuda(), torch.zeros(1000).pin_memory()
    busy()
    old.copy_(zeros, non_blocking=True)
    address = old.data_ptr()
    del old
    loaded = [fastmove.pickle.loads(data) for _ in range(8)]
    assert address in [tensor.data_ptr() for tensor in loaded]
    assert all(tensor.cpu().sum() == 1000 for tensor in loaded)


def check_recycling(write, folder):
    read, seen, junk = write(on_gpu(values(1)), folder), on_gpu(values(0)), on_gpu(values(9))
    assert_values(read(), values(1))
    dying = on_gpu(values(5))
    busy()
    assign(seen, dying)  # still to be read,
    assign(dying, junk)  # and still to be written, when the load takes the blocks
    del dying
    loaded = read()
    assert_values([seen, loaded], [values(5), values(1)])


@writers()
def test_a_load_into_blocks_that_queued_work_still_uses(write, tmp_path):
    check_recycling(write, tmp_path)


@kernels
@writers(*MAIN_WRITERS)
def test_a_load_comes_after_the_fill_of_a_deterministic_allocation(write, stream, tmp_path):
    with deterministic():
        check_recycling(write, tmp_path)


@every_route
def test_setstate_can_read_values(trip):
    assert trip(Reads(torch.arange(3.0).cuda())).seen == [0, 1, 2]


@every_route
def test_a_getstate_that_changes_a_tensor_is_not_missed(trip):
    module = Merges()
    module.weight = torch.nn.Parameter(torch.zeros(4).cuda())
    assert trip([torch.ones(1).cuda(), module])[1].weight.cpu().tolist() == [5] * 4


@unraisable
@pytest.mark.parametrize("root", ROOTS)
@pytest.mark.parametrize("name", SWEPT)
def test_what_a_failed_dump_copied_ahead_is_never_used(name, root):
    sweep_a_dump(name, root, "cuda", 30)


class Refills:
    """Changes a tensor from code that no rule gets to run."""

    def __init__(self, tensor):
        self.tensor = tensor

    def __reduce_ex__(self, protocol):
        self.tensor.copy_(torch.full((4,), 5.0))
        return list, ([self.tensor],)


@every_route
def test_a_reduce_ex_that_changes_a_tensor_is_not_missed(trip):
    assert trip([torch.ones(1).cuda(), Refills(torch.zeros(4).cuda())])[1][0].cpu().sum() == 20
