import io
import pickle
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from hypothesis import given, settings

import fastmove
from fastmove import pickle as fast

from ..graphs import assert_isomorphic, graphs
from ..mixin.test_mixin import every_pickler
from ..pickling.rules.test_tensors import Wrapper
from ..support import PLAIN_DTYPES, Box, Net, assert_same, every_route, mixed, quiet, shares

DEVICES = ["cpu", *(f"cuda:{i}" for i in range(min(2, torch.cuda.device_count())))]


@every_route
@pytest.mark.parametrize("copy", ["loop", "batch", "torch"])
def test_several_devices_in_one_object(trip, tune, copy):
    obj = [mixed(device) for device in DEVICES]
    for chunk_bytes in (50_000, 4 << 20):
        tune(copy=copy, chunk_bytes=chunk_bytes, threads=3)
        loaded = trip(obj)
        assert_same(loaded, obj)
        assert shares(loaded[1]["view"], loaded[1]["t3"])


@every_route
def test_every_dtype_and_sparse(trip):
    with quiet():
        tensors = [torch.randint(2, (64,), dtype=torch.uint8).cuda().view(d) for d in PLAIN_DTYPES]
        assert_same(trip(tensors), tensors)
        assert torch.equal(trip(torch.eye(3).to_sparse().cuda()).cpu().to_dense(), torch.eye(3))


@every_route
@settings(max_examples=40)
@given(nodes=graphs(DEVICES))
def test_random_graphs(trip, nodes):
    assert_isomorphic(trip(nodes), nodes)


@every_pickler
def test_other_picklers(dumps, loads):
    model = Net().cuda()
    data = dumps(model)
    assert_same(loads(data).state_dict(), model.state_dict())
    with fastmove.map_location("cpu"):
        assert_same(loads(data).state_dict(), model.cpu().state_dict())


def test_files_streams_and_out_of_band_buffers(tmp_path, tune):
    tune(chunk_bytes=100_000)
    obj, buffers = [mixed("cuda"), mixed()], []
    for file in (open(tmp_path / "f", "w+b"), io.BufferedRandom(io.BytesIO())):  # noqa: SIM115
        with file:
            fast.dump(obj, file)
            file.seek(0)
            assert_same(fast.load(file), obj)
    data = fast.dumps(obj, 5, buffer_callback=buffers.append)
    fastmove.empty_cache()
    fast.dumps(mixed("cuda"), 5, buffer_callback=[].append)  # must not reuse the memory above
    assert_same(fast.loads(data, buffers=buffers), obj)


def test_the_mixin_sends_device_storages_out_of_band():
    box, buffers = Box(torch.randn(5000).cuda()), []
    data = pickle.dumps(box, 5, buffer_callback=buffers.append)
    assert len(data) < 1000
    assert_same(pickle.loads(data, buffers=buffers).value, box.value)


def test_threads():
    def work(index):
        obj = mixed(DEVICES[index % len(DEVICES)])
        assert_same(fast.loads(fast.dumps(obj)), obj)
        assert_same(pickle.loads(pickle.dumps(Box(obj))).value, obj)

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(work, range(12)))


def test_map_location_moves_tensors_and_the_device_values_of_relocatables():
    device, tensor = torch.device("cuda:0"), torch.ones(2).cuda()
    obj = [
        Box(tensor, device=device, bare=torch.device("cuda")),
        torch.device("cuda:0"),
        Wrapper(tensor),
    ]
    data = fast.dumps(obj)
    for where in ("cpu", {"cuda:0": "cpu"}, lambda storage, location: storage):
        box, outside, wrapper = fast.loads(data, map_location=where)
        assert {box.value.device.type, box.device.type, box.bare.type, wrapper.device.type} == {
            "cpu"
        }
        assert outside == device
    assert fast.loads(fast.dumps([device, obj[0]]), map_location="cpu")[1].device.type == "cpu"
    assert fast.loads(data)[0].bare == torch.device("cuda")
    assert fast.loads(fast.dumps(torch.ones(1)), map_location="cuda").is_cuda
    assert fast.loads(pickle.dumps(tensor), map_location="cpu").is_cpu


@pytest.mark.two_devices
@pytest.mark.parametrize("dumps", [fast.dumps, pickle.dumps])
@pytest.mark.parametrize(
    ("where", "current", "expected"),
    [
        ("cuda:1", 0, "cuda:1"),
        ({"cuda:0": "cuda:1"}, 0, "cuda:1"),
        ("cuda:0", 1, "cuda:0"),
        ("cuda:1", 1, "cuda"),
        ({"cuda:1": "cpu"}, 1, "cuda"),
        (None, 1, "cuda"),
    ],
)
def test_a_device_with_no_index_follows_map_location(dumps, where, current, expected):
    data = dumps(Box(torch.device("cuda"), tensor=torch.ones(2).to("cuda:0")))
    with torch.cuda.device(current):
        assert fast.loads(data, map_location=where).value == torch.device(expected)
