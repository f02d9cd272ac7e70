"""A write sees what was queued before it, and a loaded tensor is safe on any stream."""

import io
import pickle

import pytest
import torch

import fastmove

from ..files.test_interrupts import ROOTS, SWEPT, sweep_a_dump, unraisable
from ..support import Box, every_route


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
def test_a_write_sees_queued_work(trip, stream, busy):
    tensors, ones = [torch.zeros(1000).cuda() for _ in range(3)], torch.ones(1000).pin_memory()
    busy()
    for tensor in tensors:
        tensor.copy_(ones, non_blocking=True)
    assert [tensor.cpu().sum() for tensor in trip(tensors)] == [1000] * 3


@every_route
def test_a_write_sees_a_pending_copy_into_a_pinned_tensor(trip, stream, busy):
    pinned, ones = torch.zeros(1000).pin_memory(), torch.ones(1000).cuda()
    busy()
    pinned.copy_(ones, non_blocking=True)
    assert trip(pinned).sum() == 1000


@every_route
def test_a_loaded_tensor_is_safe_on_any_stream(trip, stream):
    values = torch.randn(1000)
    loaded = trip([values.cuda(), values.cuda()])
    with torch.cuda.stream(torch.cuda.Stream()):
        assert all(torch.equal(tensor.cpu(), values) for tensor in loaded)


def test_an_unpickler_that_stays_alive_has_finished_its_uploads():
    unpickler = pickle.Unpickler(io.BytesIO(pickle.dumps(Box(torch.arange(9.0).cuda()))))
    loaded = unpickler.load()
    with torch.cuda.stream(torch.cuda.Stream()):
        assert loaded.value.cpu().sum() == 36


def test_a_load_waits_for_work_on_a_recycled_block(stream, busy):
    data = fastmove.pickle.dumps(torch.ones(1000).cuda())
    old, zeros = torch.ones(1000).cuda(), torch.zeros(1000).pin_memory()
    busy()
    old.copy_(zeros, non_blocking=True)
    address = old.data_ptr()
    del old
    loaded = [fastmove.pickle.loads(data) for _ in range(8)]
    assert address in [tensor.data_ptr() for tensor in loaded]
    assert all(tensor.cpu().sum() == 1000 for tensor in loaded)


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
