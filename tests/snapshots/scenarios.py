"""`broadcast` on gloo ranks. runs/test_processes.py plays each of these."""

import gc
import threading
import weakref

import pytest
import torch
import torch.distributed as dist

import fastmove
from fastmove.distributed import broadcasting

from ..runs.jobs import forked
from ..support import Net, assert_same, mixed, shares


def everything():
    torch.manual_seed(0)
    model = Net()
    optimizer = torch.optim.Adam(model.parameters())
    model(torch.arange(8)).sum().backward()
    optimizer.step()
    small = [torch.randn(n % 700).to(torch.bfloat16) for n in range(300)]
    return model, optimizer, {**mixed(), "small": small, "meta": torch.empty(3, device="meta")}


def an_object_arrives_whole(folder, count):
    def work():
        for bucket in (16 << 20, 70_001):
            broadcasting._BUCKET_BYTES, broadcasting._LARGE_BYTES = bucket, bucket // 32
            own, src = everything(), count - 1
            found = fastmove.broadcast(own if dist.get_rank() == src else None, src)
            assert (found is own) == (dist.get_rank() == src)
            model, optimizer, state = found
            assert_same(model.state_dict(), own[0].state_dict())
            assert_same(optimizer.state_dict(), own[1].state_dict())
            assert_same(state, own[2])
            assert model.head.weight is model.embed.weight and model.embed.weight in optimizer.state
            assert shares(state["view"], state["t3"]) and state["tie"] is state["t2"]
        assert fastmove.broadcast(None) is None

    forked(work, count)


def a_subgroup_uses_global_ranks_and_each_rank_its_own_map_location(folder):
    def work():
        rank, group = dist.get_rank(), dist.new_group([1, 2, 3])
        if rank == 0:
            with pytest.raises(ValueError, match="members"):
                fastmove.broadcast(None, 2, group=group)
            return
        torch.manual_seed(0)
        state = mixed()
        found = fastmove.broadcast(state, 2, group=group, map_location=(None, "meta")[rank == 3])
        assert found["t6"].is_meta if rank == 3 else found["t6"].equal(state["t6"])

    forked(work, 4)


class Unbuildable:
    def __reduce__(self):
        return int, ("no number",)


def an_error_reaches_every_rank_and_leaves_the_group_usable(folder):
    def exhausted(*_, **__):
        raise torch.OutOfMemoryError("no room")

    def work():
        with pytest.raises(TypeError, match="cannot pickle"):
            fastmove.broadcast([torch.ones(2), threading.Lock()])
        gc.disable()  # what a failed broadcast holds has to go at once, for the next attempt
        held = weakref.ref(tensor := torch.ones(2))
        with pytest.raises(ValueError, match="no number"):
            fastmove.broadcast([tensor, Unbuildable()])
        del tensor
        assert held() is None
        failing = [(2, broadcasting, "Allocation"), (0, broadcasting.engine, "move")]
        for rank, owner, name in failing:
            with pytest.MonkeyPatch.context() as patch, pytest.raises(torch.OutOfMemoryError):
                if dist.get_rank() == rank:
                    patch.setattr(owner, name, exhausted)
                fastmove.broadcast(mixed())
        assert fastmove.broadcast(torch.full((2,), dist.get_rank()), 1).tolist() == [1, 1]

    forked(work, 3)
