"""What Ray and Dask do: cloudpickle at protocol 5, with buffers that may come back read-only."""

import mmap
import pickle
import tempfile

import pytest
import torch

import fastmove

from ..support import Net, assert_same
from ..training import SCHEDULERS, Trainer

cloudpickle = pytest.importorskip("cloudpickle")


def read_only_map(data):
    """Like an object store's memory, and unaligned. Writing to it would kill the process."""
    with tempfile.TemporaryFile() as file:
        file.write(b"\0" + data)
        file.flush()
        return memoryview(mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ))[1:]


def send(obj, receive=read_only_map):
    buffers = []
    header = cloudpickle.dumps(obj, 5, buffer_callback=buffers.append)
    return header, [receive(bytes(buffer.raw())) for buffer in buffers]


@pytest.mark.parametrize("receive", [bytes, bytearray, read_only_map])
def test_a_received_trainer_trains_and_leaves_the_buffers_alone(receive):
    trainer = Trainer(SCHEDULERS["StepLR"])
    # Wide, because tiny storages stay in the pickle itself.
    trainer.model = torch.nn.Sequential(torch.nn.Linear(4, 512), torch.nn.Linear(512, 1))
    trainer.optimizer = torch.optim.Adam(trainer.model.parameters())
    trainer.scheduler = SCHEDULERS["StepLR"](trainer.optimizer)
    trainer.train(2)
    header, buffers = send(trainer, receive)
    sent = list(map(bytes, buffers))
    first, second = (pickle.loads(header, buffers=buffers) for _ in range(2))
    assert sent and first.train(3) == second.train(3) == trainer.train(3)
    assert list(map(bytes, buffers)) == sent


def test_data_travels_out_of_band_once_and_outlives_its_buffers():
    model = Net()
    model.register_buffer("table", torch.randn(100_000))
    optimizer = torch.optim.SGD(model.parameters())
    header, buffers = send(fastmove.portable((optimizer, model, model.table[5:])), bytearray)
    assert len(header) < 20_000 and 400_000 <= sum(map(len, buffers)) < 401_000
    optimizer, loaded, view = pickle.loads(header, buffers=buffers)
    for buffer in buffers:
        buffer[:] = bytes(len(buffer))
    assert_same(loaded.state_dict(), model.state_dict())
    assert optimizer.param_groups[0]["params"][0] is loaded.head.weight is loaded.embed.weight
    assert view.untyped_storage() is loaded.table.untyped_storage()


def test_local_classes_and_lambdas_travel_too():
    class Local(fastmove.Module):
        pass

    model = Local()
    model.trainer = Trainer(lambda o: torch.optim.lr_scheduler.LambdaLR(o, lambda n: 0.5**n))
    header, buffers = send(model)
    assert pickle.loads(header, buffers=buffers).trainer.train(3) == model.trainer.train(3)


@pytest.mark.parametrize("in_band", [True, False])
def test_a_tensor_may_change_while_the_pickler_holds_its_buffer(in_band):
    tensor, buffers = torch.zeros(100_000), []

    def train_on(buffer):
        tensor.add_(buffer.raw().nbytes == tensor.nbytes)
        return in_band or buffers.append(buffer)

    header = cloudpickle.dumps(fastmove.portable(tensor), 5, buffer_callback=train_on)
    loaded = pickle.loads(header, buffers=[bytes(buffer.raw()) for buffer in buffers])
    assert tensor.all() and not loaded.any()
