"""What two gloo ranks do. They meet through a file, and talk over loopback."""

import copy
import datetime
import os
import pickle
import threading

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import get_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor

import fastmove
from fastmove.integrations.distributed import SnapshotStager

from ..support import assert_same


class HeldWriter(dcp.FileSystemWriter):
    """Writes no data until `gate` is set."""

    def __init__(self, path):
        super().__init__(path)
        self.gate = threading.Event()

    def write_data(self, plan, planner):
        assert self.gate.wait(60)
        return super().write_data(plan, planner)


def join(rank, folder):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.set_num_threads(1)
    store = dist.FileStore(str(folder / "store"), 2)
    timeout = datetime.timedelta(seconds=120)
    dist.init_process_group("gloo", store=store, rank=rank, world_size=2, timeout=timeout)


def main(rank, folder, trainer, handed):
    join(rank, folder)
    results = {
        "spawn": train_with_ddp(trainer, handed),
        "broadcast": broadcast(rank, trainer),
        "module": train_sharded_module(folder / f"shard{rank}"),
        "sharded": save_sharded(folder / "sharded"),
    }
    fastmove.save(results, folder / f"rank{rank}.pt")
    dist.barrier()
    dist.destroy_process_group()


def train_with_ddp(trainer, handed):
    model, trainer.optimizer, trainer.scheduler, trainer.scaler = handed
    assert not any(parameter.is_shared() for parameter in model.parameters())
    trainer.model = torch.nn.parallel.DistributedDataParallel(model)
    history = trainer.train(3)
    trainer.model = model
    return history


def broadcast(rank, trainer):
    objects = [fastmove.portable((trainer.optimizer, trainer)) if rank == 0 else None]
    dist.broadcast_object_list(objects)
    if rank == 1:
        optimizer, trainer = objects[0]
        assert optimizer is trainer.optimizer
    return trainer.train(3)


class Layers(torch.nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.first, self.second = torch.nn.Linear(4, 7), torch.nn.Linear(7, 1)

    def forward(self, batch):
        return self.second(self.first(batch).tanh())


class Policy(fastmove.Module, Layers):
    pass


def train_sharded_module(path):
    """The losses under FSDP2: of the plain class, of ours, and of ours after each restoring."""
    mesh = init_device_mesh("cpu", (2,))

    def start(cls):
        model = cls()
        for part in (model.first, model):
            fully_shard(part, mesh=mesh)
        return model, torch.optim.Adam(model.parameters(), 0.1)

    def train(model, optimizer, steps):
        losses = []
        for step in steps:
            batch = torch.randn(
                8, 4, generator=torch.Generator().manual_seed(step + dist.get_rank())
            )
            optimizer.zero_grad()
            (loss := model(batch).square().mean()).backward()
            optimizer.step()
            losses.append(loss.item())
        return losses

    model, optimizer = start(Policy)
    before = train(model, optimizer, range(3))
    state = model.state_dict(), optimizer.state_dict()
    fastmove.save(state, path)
    copies = fastmove.load(path), pickle.loads(pickle.dumps(fastmove.portable(state)))
    runs = [train(*start(Layers), range(6)), before + train(model, optimizer, range(3, 6))]
    for saved in copies:
        model, optimizer = start(Policy)
        model.load_state_dict(saved[0])
        optimizer.load_state_dict(saved[1])
        runs.append(before + train(model, optimizer, range(3, 6)))
    return runs


def save_sharded(path):
    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Linear(4, 7), torch.nn.Linear(7, 1))  # uneven shards
    fully_shard(model, mesh=init_device_mesh("cpu", (2,)))
    optimizer = torch.optim.Adam(model.parameters(), 0.1)

    def step():
        optimizer.zero_grad()
        model(torch.randn(8, 4)).square().mean().backward()
        optimizer.step()

    def state():
        return dict(zip(("model", "optimizer"), get_state_dict(model, optimizer)))

    def whole(value):
        if isinstance(value, dict):
            return {key: whole(item) for key, item in value.items()}
        return value.full_tensor().clone() if isinstance(value, DTensor) else copy.deepcopy(value)

    step()
    expected, writer = whole(state()), HeldWriter(path)
    assert isinstance(state()["model"]["0.weight"], DTensor)
    # A group of its own, because training goes on using the default one.
    saving = dcp.async_save(
        state(),
        storage_writer=writer,
        process_group=dist.new_group(backend="gloo"),
        async_stager=SnapshotStager(),
    )
    for _ in range(3):
        step()
    assert not torch.equal(whole(state())["model"]["0.weight"], expected["model"]["0.weight"])
    writer.gate.set()
    saving.upload_completion.result()
    loaded = state()
    dcp.load(loaded, checkpoint_id=path)
    assert_same(whole(loaded), expected)
    return expected["model"]
