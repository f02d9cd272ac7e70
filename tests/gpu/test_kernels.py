"""What needs kernels, which simulated devices do not run. Most also runs on the CPU, so that the
tests themselves are known to work."""

import copy

import pytest
import torch
from torch import nn

import fastmove

from ..support import assert_same, every_route, python

kernels = pytest.mark.kernels
every_device = pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=kernels)])


def start(device, fused=False):
    model = nn.Sequential(nn.Linear(64, 512), nn.BatchNorm1d(512), nn.Linear(512, 1)).to(device)
    optimizer = torch.optim.Adam(model.parameters(), 0.01, fused=fused)
    return model, optimizer, torch.amp.GradScaler(device)


def train(model, optimizer, scaler, steps):
    device = next(model.parameters()).device
    for step in steps:
        batch = torch.randn(32, 64, generator=torch.Generator().manual_seed(step)).to(device)
        optimizer.zero_grad()
        scaler.scale(model(batch).square().mean()).backward()
        scaler.step(optimizer)
        scaler.update()
    return copy.deepcopy(model.state_dict())


@every_device
@every_route
def test_training_goes_on_alike(trip, device):
    parts = start(device)
    train(*parts, range(2))
    assert_same(train(*trip(parts), range(2, 4)), train(*parts, range(2, 4)))


@every_device
@pytest.mark.parametrize("fused", [False, True])
def test_training_beside_a_snapshot(device, fused, tmp_path):
    parts = start(device, fused)
    expected = train(*parts, range(2))
    snapshot = fastmove.snapshot(parts, overlap=parts[1])
    future = fastmove.save_async(parts[0].state_dict(), tmp_path / "f", overlap=parts[1])
    later = train(*parts, range(2, 4))
    future.result()
    assert_same(fastmove.load(tmp_path / "f"), expected)
    assert_same(train(*snapshot.restore(), range(2, 4)), later)


@every_device
@every_route
@pytest.mark.parametrize("cls", [nn.LSTM, nn.GRU])
def test_an_rnn_keeps_its_flat_weights(trip, device, cls):
    """cuDNN warns, which is an error here, if the weights are no longer one block."""
    rnn, batch = cls(8, 16, 2, bidirectional=True).to(device), torch.randn(5, 3, 8).to(device)
    assert torch.equal(trip(rnn)(batch)[0], rnn(batch)[0])


@pytest.mark.processes
@every_device
def test_a_group_of_one_rank(device, tmp_path):
    code = """
        warnings.simplefilter("ignore")
        import torch.distributed as dist
        from tests.gpu.test_kernels import assert_same, start, train
        device, path = sys.argv[1:]
        backend = "nccl" if device == "cuda" else "gloo"
        dist.init_process_group(backend, store=dist.HashStore(), rank=0, world_size=1)
        model, optimizer, scaler = start(device)
        parallel = torch.nn.parallel.DistributedDataParallel(model)
        expected = train(parallel, optimizer, scaler, range(2))
        future = fastmove.save_async(parallel.state_dict(), path, overlap=optimizer)
        train(parallel, optimizer, scaler, range(2, 4))
        future.result()
        assert_same(fastmove.load(path), expected)
        dist.broadcast_object_list([fastmove.portable(model)])
        dist.destroy_process_group()
    """
    loopback = {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo"}
    python(code, device, tmp_path / "f", timeout=100, **loopback)


@pytest.mark.processes
@pytest.mark.parametrize(
    "allocator",
    [
        "backend:native",
        pytest.param("expandable_segments:True", marks=kernels),
        pytest.param("backend:cudaMallocAsync", marks=kernels),
    ],
)
def test_each_allocator(allocator):
    code = """
        from tests import cudasim
        from tests.support import ROUTES, assert_same
        sizes = (*range(1, 200), 6_000_000, 9_000_001)  # the large ones span several mappings
        tensors = [torch.randn(size).cuda() for size in sizes]
        for trip in ROUTES.values():
            assert_same(trip(tensors), tensors)
        expected = [tensor.cpu() for tensor in tensors]
        cudasim.is_active() or torch.cuda._sleep(200_000_000)
        snapshot = fastmove.snapshot(tensors)
        for tensor in tensors:
            tensor.untyped_storage().resize_(0)
        torch.cuda.empty_cache()
        assert_same(snapshot.restore("cpu"), expected)
    """
    python(code, timeout=100, PYTORCH_CUDA_ALLOC_CONF=allocator)
