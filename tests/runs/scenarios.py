"""Runs in several processes. test_processes.py calls each scenario with a folder."""

import collections
import contextlib
import errno
import functools
import gc
import itertools
import multiprocessing
import os
import runpy
import signal
import subprocess
import threading
import time

import numpy as np
import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.distributed.tensor import DTensor

import fastmove
from fastmove._compat import _system

from ..support import ROOT, quiet
from .jobs import forked, printed, through_kills


def whole(value):
    if isinstance(value, dict):
        return {key: whole(item) for key, item in value.items()}
    if isinstance(value, torch.Tensor):
        return (value.full_tensor() if isinstance(value, DTensor) else value).tolist()
    return value


def build(kind, seed=0):
    torch.manual_seed(seed)
    model = nn.Sequential(nn.Linear(4, 7), nn.BatchNorm1d(7), nn.Dropout(0.2), nn.Linear(7, 1))
    if kind == "fsdp":
        mesh = init_device_mesh("cpu", (dist.get_world_size(),))
        for part in (model[0], model):
            fully_shard(part, mesh=mesh)
    elif kind == "ddp":
        model = nn.parallel.DistributedDataParallel(model, broadcast_buffers=False)
    torch.manual_seed(seed + 100 + (dist.get_rank() if dist.is_initialized() else 0))
    return {"model": model, "optimizer": torch.optim.AdamW(model.parameters(), 0.01), "seen": 0}


def advance(state, steps, sync_always=False):
    model, optimizer = state["model"], state["optimizer"]
    for step in steps:
        syncs = sync_always or step % 3 == 0
        getattr(model, "set_requires_gradient_sync", bool)(syncs)
        with contextlib.nullcontext() if syncs else getattr(model, "no_sync", quiet)():
            model(torch.randn(8, 4)).square().mean().backward()
        if step % 3 == 0:
            optimizer.step()
            optimizer.zero_grad()
        state["seen"] += 8


def values(state):
    weights = whole(state["model"].state_dict())
    weights = {key.removeprefix("module."): value for key, value in weights.items()}
    return weights, whole(state["optimizer"].state_dict()["state"]), state["seen"]


def _survives(train, folder, count):
    expected = forked(lambda: printed(train, folder / "straight"), count)
    found = through_kills(train, folder / "killed", count)
    for ours, theirs in zip(found, expected, strict=True):
        assert "after step 0." in theirs and "after step 0." not in ours
        assert ours.splitlines()[-1] == theirs.splitlines()[-1] and "Done" in ours
    assert len([name for name in os.listdir(folder / "killed") if name[0] != "."]) == 3


def the_example_survives_kills(folder):
    _survives(runpy.run_path(str(ROOT / "examples" / "resume_training.py"))["train"], folder, None)


def fsdp_survives_kills(folder):
    from torchdata.stateful_dataloader import StatefulDataLoader

    def train(folder):
        state = build("fsdp")
        model, optimizer = state["model"], state["optimizer"]
        state["loader"] = loader = StatefulDataLoader(torch.randn(40, 4), 8, shuffle=True)
        state["scheduler"] = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda n: 0.98**n)
        state["scaler"] = scaler = torch.amp.GradScaler("cpu", growth_interval=5)
        with fastmove.Checkpoints(folder) as checkpoints:
            start = checkpoints.restore(state) or 0
            print(f"Starting after step {start}.")
            for step, x in zip(range(start + 1, 91), (x for _ in range(90) for x in loader)):
                model.set_requires_gradient_sync(step % 3 != 1)
                scaler.scale(model(x).square().mean()).backward()
                if step % 3 == 0:
                    scaler.step(optimizer)
                    scaler.update()
                    optimizer.zero_grad()
                    state["scheduler"].step()
                stopping = checkpoints.preempted
                if stopping or step % 4 == 0:
                    checkpoints.save(state, step)
                if stopping:
                    return print(f"Preempted after step {step}.")
        return print("Done", values(state))

    _survives(train, folder, 2)


def ranks_resume_inside_an_accumulation(folder):
    """With "apart", each rank has other weights under the same names, as in a pipeline."""

    def work():
        for kind in ("fsdp", "ddp", "apart"):
            seed = dist.get_rank() * (kind == "apart")
            with fastmove.Checkpoints(folder / kind) as checkpoints:
                advance(state := build(kind, seed), range(1, 6))
                checkpoints.save(state, 5, overlap=state["optimizer"])
                advance(state, range(6, 10))
                assert checkpoints.restore(other := build(kind, seed + 7)) == 5
                advance(other, range(6, 10))
                assert values(other) == values(state), kind
        metadata = dcp.FileSystemReader(folder / "ddp" / "step-00000005").read_metadata()
        weights = [key for key in metadata.state_dict_metadata if key.endswith("0.weight")]
        assert [key for key in weights if "gradients" not in key] == ["model.module.0.weight"]

    forked(work, 2)


def another_number_of_ranks_resumes(folder):
    def first():
        advance(state := build("fsdp"), range(1, 5), sync_always=True)
        with fastmove.Checkpoints(folder) as checkpoints:
            checkpoints.save(state, 4)
        return values(state), [whole(p.grad) for p in state["model"].parameters()]

    def later(kind):
        with pytest.warns(UserWarning, match="saved by 2 ranks"):
            assert fastmove.Checkpoints(folder).restore(state := build(kind, 7)) == 4
        found = values(state), [whole(p.grad) for p in state["model"].parameters()]
        advance(state, range(5, 7), sync_always=True)
        return found, torch.rand(1).item()

    saved = forked(first, 2)
    for kind, count in (("fsdp", 3), ("ddp", 1), ("plain", None)):
        results = forked(functools.partial(later, kind), count)
        assert [found for found, _ in results] == (saved * 2)[: count or 1]
        assert len({number for _, number in results}) == len(results)
    stock = {"model": {"0.weight": torch.zeros(7, 4)}}
    with quiet():
        dcp.load(stock, checkpoint_id=folder / "step-00000004")
    assert stock["model"]["0.weight"].tolist() == saved[0][0][0]["0.weight"]


def one_process_reads_what_a_mesh_wrote(folder):
    """With `Checkpoints` and with stock DCP. Two ranks then restore it, sharded another way."""
    from torch.distributed.tensor import Replicate, Shard, distribute_tensor

    layouts = {"a": (Shard(0), Shard(1)), "b": (Replicate(), Shard(1)), "c": (Shard(0), Shard(0))}
    wholes = {name: torch.randn(3, 5) for name in layouts}

    def write():
        mesh = init_device_mesh("cpu", (2, 2))
        weights = {k: distribute_tensor(wholes[k], mesh, how) for k, how in layouts.items()}
        dcp.save({"weights": weights, "rank": 0}, checkpoint_id=folder / "stock")
        with fastmove.Checkpoints(folder / "run") as checkpoints:
            checkpoints.save({"weights": weights, "rank": dist.get_rank()}, 1)

    def restore():
        mesh = init_device_mesh("cpu", (2,))
        weights = {
            k: distribute_tensor(torch.zeros(3, 5), mesh, [Shard(int(k == "a"))]) for k in wholes
        }
        with quiet():
            fastmove.Checkpoints(folder / "run").restore({"weights": weights, "rank": 0})
        assert all(weights[k].full_tensor().equal(wholes[k]) for k in wholes)

    forked(write, 4)
    for path in (folder / "stock", folder / "run" / "step-00000001"):
        found = fastmove.load(path)
        assert found["rank"] == 0 and {type(t) for t in found["weights"].values()} == {torch.Tensor}
        assert all(found["weights"][k].equal(wholes[k]) for k in wholes)
    forked(restore, 2)


def ranks_agree(folder):
    def refuse(*_):
        raise OSError(38, "Function not implemented")

    def work():
        os.replace = os.rename = refuse
        rank, state, history = dist.get_rank(), build("fsdp"), {}
        checkpoints = fastmove.Checkpoints(folder, keep=3, keep_best=1)
        with pytest.raises(ValueError, match="different steps"):
            checkpoints.save(state, rank)
        with quiet():
            for step, losses in enumerate([(0, 9), (3, 3), *[(8, 8)] * 4], 1):
                advance(state, [3])
                history[step] = values(state)
                checkpoints.save(state, step, loss=losses[rank])
            checkpoints.save(state, 6).result()
        assert checkpoints.steps() == [2, 4, 5, 6] and len(os.listdir(folder)) == 4
        dist.barrier()
        if rank:  # only this rank reads those bytes
            shard = checkpoints.path(6) / "__1_0.distcp"
            own = state["model"][0].weight.to_local().detach().numpy().tobytes()
            assert own in (data := shard.read_bytes())
            shard.write_bytes(data.replace(own, bytes(len(own))))
            (checkpoints.path(5) / ".metadata").unlink()
        dist.barrier()
        with pytest.warns(UserWarning, match="checksum|missing") as caught:
            assert checkpoints.restore(state) == 4
        assert len(caught) == 2 and values(state) == history[4]
        with pytest.raises(RuntimeError, match="Missing key"):
            checkpoints.restore({**state, **({"more": nn.ReLU()} if rank else {})}, 4)

    forked(work, 2)


def a_save_on_one_rank_alone_is_an_error(folder):
    """Whatever the others do meanwhile."""

    def work():
        rank, state = dist.get_rank(), {"w": torch.ones(2)}
        with fastmove.Checkpoints(folder) as checkpoints:
            with pytest.raises(
                RuntimeError, match=r"1 called save, 1 called preempted.*Every rank"
            ):
                checkpoints.preempted if rank else checkpoints.save(state, 1)
            checkpoints.save(state, 2).result()
            if rank == 0:  # and the other leaves the block
                with pytest.raises(RuntimeError, match="Every rank has to call it"):
                    checkpoints.save(state, 3)
        assert checkpoints.steps() == [2] and not checkpoints.preempted

    def with_the_other_busy():
        checkpoints = fastmove.Checkpoints(folder)
        if dist.get_rank() == 0:
            with pytest.raises(RuntimeError, match="Every rank has to call it"):
                checkpoints.save({"w": torch.ones(2)}, 3)
            (folder / "raised").touch()
        while not (folder / "raised").exists():
            time.sleep(0.05)

    forked(work, 2)
    forked(with_the_other_busy, 2, seconds=3)


def one_rank_alone_asks_about_the_steps(folder):
    def work():
        with fastmove.Checkpoints(folder) as checkpoints:
            checkpoints.save({"w": torch.ones(1)}, 1, loss=0.5)
        if dist.get_rank() == 0:
            with fastmove.Checkpoints(folder) as alone:
                assert (alone.steps(), alone.best(), alone.path(1).is_dir()) == ([1], 1, True)
        assert fastmove.Checkpoints(folder).restore({"w": torch.ones(1)}) == 1

    forked(work, 2, seconds=20)


def a_parameter_that_diverges_on_one_rank_counts_for_all(folder):
    def work():
        state = build("fsdp")
        with fastmove.Checkpoints(folder, keep=1) as checkpoints:
            checkpoints.save(state, 1, loss=2)
            if dist.get_rank():
                state["model"][0].weight.to_local().detach()[0, 0] = float("nan")
            checkpoints.save(state, 2, loss=1)
            checkpoints.save(state, 3, loss=0)
        assert (checkpoints.steps(), checkpoints.best()) == ([1, 3], 1)

    forked(work, 2)


def a_stalled_write_costs_only_its_own_save(folder, rank, nth):
    """That rank's nth sync takes longer than the group's timeout. The loop does not wait for it."""

    def work():
        sync, calls = _system.sync, itertools.count(1)

        def stalling(descriptor):
            time.sleep(5 * (dist.get_rank() == rank and next(calls) == nth))
            sync(descriptor)

        _system.sync, state = stalling, {"w": torch.full((9,), dist.get_rank())}
        with fastmove.Checkpoints(folder) as checkpoints:
            checkpoints.save(state, 1)
            with pytest.raises(RuntimeError, match="another rank"):  # the first save's error
                checkpoints.save(state, 2)
            checkpoints.save(state, 3).result()
            assert checkpoints.restore(state, 2) == 2 and state["w"][0] == dist.get_rank()
        assert sorted(os.listdir(folder)) == ["step-00000002", "step-00000003"]

    forked(work, 2, seconds=3)


def finished_runs_leave_nothing_open(folder):
    def work():
        counts = []
        for step in range(8):
            checkpoints = fastmove.Checkpoints(folder)
            with checkpoints if step % 2 else contextlib.nullcontext():
                checkpoints.save({"w": torch.ones(2)}, step).result()
            del checkpoints
            for thread in threading.enumerate():
                assert thread.name in ("MainThread", "fastmove-save")
                thread.name == "MainThread" or thread.join()
            gc.collect()
            counts.append(len(os.listdir("/proc/self/fd")))
        assert max(counts[1:]) == counts[1], counts

    forked(work, 2)


def a_failure_on_one_rank_leaves_the_folder_as_it_was(folder):
    def full(descriptor):
        raise OSError(errno.ENOSPC, "full")

    def work():
        with fastmove.Checkpoints(folder, keep=1) as checkpoints:
            checkpoints.save({"w": torch.ones(2)}, 1).result()
            with pytest.raises(ValueError, match="meta device"):
                checkpoints.save({"w": torch.ones(2, device=("cpu", "meta")[dist.get_rank()])}, 2)
            if dist.get_rank():
                _system.sync = full
            with pytest.raises(OSError, match="full"):
                checkpoints.save({"w": torch.ones(2)}, 2).result()
        assert os.listdir(folder) == ["step-00000001"]
        with pytest.raises(RuntimeError, match="call restore"):
            fastmove.Checkpoints(folder).save({"w": torch.ones(2)}, 0)

    forked(work, 2)


def a_signal_to_the_whole_job_ends_in_a_checkpoint(folder):
    class Slow(torch.utils.data.Dataset):
        def __len__(self):
            return 1000

        def __getitem__(self, index):
            if index == 4:  # from another process, while the loop waits for this batch
                subprocess.run(["sh", "-c", "sleep 0.3; kill -TERM 0; sleep 0.3"])
            return index

    def work(is_persistent):
        os.setpgrp()
        loader = torch.utils.data.DataLoader(
            Slow(), num_workers=2, persistent_workers=is_persistent, multiprocessing_context="fork"
        )
        with fastmove.Checkpoints(folder / str(is_persistent)) as checkpoints:
            (logger := multiprocessing.get_context("fork").Process(target=signal.pause)).start()
            for step, _ in enumerate(loader, 1):
                if checkpoints.preempted:
                    checkpoints.save({"step": step}, step)
                    break
            assert logger.is_alive()
        logger.join()  # as exit does
        workers = multiprocessing.active_children()
        for worker in workers:
            worker.terminate(), worker.join()
        return checkpoints.steps(), logger.exitcode, [worker.exitcode for worker in workers]

    assert forked(lambda: work(False)) == [([5], -signal.SIGTERM, [])]
    assert forked(lambda: work(True)) == [([5], -signal.SIGTERM, [0, 0])]


def a_run_is_live_until_it_is_killed(folder):
    def other(saved):
        checkpoints = fastmove.Checkpoints(folder)
        checkpoints.save({"w": 0}, 5).result()
        if not os.fork():  # a worker that outlives it
            time.sleep(3)
            os._exit(0)
        saved.set()
        signal.pause()

    def steps_after(step):
        with fastmove.Checkpoints(folder, keep=1) as checkpoints:
            checkpoints.restore(state := {"w": 0})
            checkpoints.save(state, step)
        return checkpoints.steps()

    context = multiprocessing.get_context("fork")
    (process := context.Process(target=other, args=(saved := context.Event(),))).start()
    saved.wait()
    assert steps_after(6) == [5, 6]
    process.kill(), os.waitpid(process.pid, 0)
    assert steps_after(7) == [7]


def each_rank_gets_its_own_state_beside_ddp(folder):
    def start(kind, seed):
        torch.manual_seed(seed)
        layers = (nn.Linear(4, 200), nn.Linear(200, 200), nn.Linear(200, 1))
        model = nn.parallel.DistributedDataParallel(nn.Sequential(*layers))
        optimizer = torch.optim.Adam(model.parameters())
        if "zero" in kind:
            optimizer = ZeroRedundancyOptimizer(model.parameters(), torch.optim.Adam, lr=0.01)
        state = {"model": model, "optimizer": optimizer.optim if "inner" in kind else optimizer}
        if kind == "zero":
            state["scheduler"] = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
        torch.manual_seed(seed + dist.get_rank() + 1)
        return state, optimizer

    def train(kind, state, optimizer):
        for _ in range(2):
            with state["model"].no_sync() if kind == "local" else contextlib.nullcontext():
                state["model"](torch.randn(8, 4)).square().mean().backward()
            optimizer.step(), optimizer.zero_grad()
            "scheduler" in state and state["scheduler"].step()
        return whole(state["model"].state_dict())

    def work():
        for kind in ("replicas", "zero", "inner zero", "local"):
            train(kind, *(first := start(kind, 0)))
            with fastmove.Checkpoints(folder / kind) as checkpoints:
                checkpoints.save(first[0], 1)
                expected = train(kind, *first)
                checkpoints.restore((second := start(kind, 7))[0])
            assert train(kind, *second) == expected, kind

    def alone():
        with quiet(), pytest.raises(RuntimeError, match="as many ranks as before"):
            fastmove.Checkpoints(folder / "zero").restore(start("zero", 0)[0])

    def copies(kind):
        size = sum(file.stat().st_size for file in (folder / kind).rglob("*.distcp"))
        return round(size / (3 * 4 * 200 * 230))  # of the weights with their two moments

    forked(work, 2), forked(alone, 1)
    assert [copies(kind) for kind in ("replicas", "zero", "local")] == [1, 1, 2]


def four_ddp_ranks_resume_exactly_if_the_buckets_stay(folder):
    """With more than two terms, a sum depends on where in a bucket its gradient lies. DDP lays the
    buckets out anew after each process's first step, unless it looks for unused parameters."""

    def start(seed, **how):
        state = build("plain", seed)
        model = nn.parallel.DistributedDataParallel(state["model"], broadcast_buffers=False, **how)
        return {**state, "model": model}

    def is_exact(name, **how):
        advance(state := start(0, **how), range(1, 7))
        with fastmove.Checkpoints(folder / name) as checkpoints:
            checkpoints.save(state, 6)
            advance(state, range(7, 13))
            checkpoints.restore(other := start(7, **how))
        advance(other, range(7, 13))
        return values(other) == values(state)

    work = lambda: (is_exact("default"), is_exact("fixed", find_unused_parameters=True))  # noqa: E731
    assert forked(work, 4) == [(False, True)] * 4


def sharded_moments_follow_their_parameters(folder):
    def start(names):
        model = nn.ModuleDict({name: nn.Linear(ord(name) - 94, 5) for name in names})
        fully_shard(model["a"], mesh=init_device_mesh("cpu", (2,)))
        return {"model": model, "optimizer": torch.optim.Adam(model.parameters(), foreach=False)}

    def moments(state):
        named = state["model"].named_parameters()
        return {name: whole(state["optimizer"].state[parameter]) for name, parameter in named}

    def work():
        state = start("ab")
        for layer in state["model"].values():
            layer(torch.randn(2, layer.in_features)).sum().backward()
        state["optimizer"].step()
        with fastmove.Checkpoints(folder) as checkpoints:
            checkpoints.save(state, 1)
            checkpoints.restore(other := start("ba"))
            assert moments(other) == moments(state)
            assert checkpoints.due(1000 * dist.get_rank()) and not checkpoints.due(1000)
            lacking = {"model": start("ba")["model"]} if dist.get_rank() else start("ab")
            before = whole(lacking["model"]["b"].weight)
            with pytest.raises(RuntimeError, match="changed nothing"):
                checkpoints.restore(lacking)
            assert whole(lacking["model"]["b"].weight) == before

    forked(work, 2)


def ranks_use_a_url(folder, **options):
    def work():
        advance(state := build("fsdp"), range(1, 5))
        with fastmove.Checkpoints("s3://bucket/ranks", keep=1, storage_options=options) as run:
            run.save(state, 1)
            run.save(state, 2)
            assert run.restore(other := build("fsdp", 7)) == 2 and run.steps() == [2]
        assert values(other) == values(state)

    forked(work, 2)


def sample_state(value):
    """Of samples/run-v1-adam and the later ones. Each has a file and a folder of two ranks."""
    model = nn.Linear(2, 2, bias=False)
    nn.init.constant_(model.weight, value)
    return {"model": model, "optimizer": torch.optim.Adam(model.parameters(), 0), "epoch": value}


def write_sample(folder, with_numpy=True):
    def work(step):
        state = sample_state(step)
        if with_numpy:
            state["numpy"] = [np.float32(step), np.arange(step), np.random.default_rng(step)]
        model = state["model"]
        if dist.is_initialized():
            model = state["model"] = nn.parallel.DistributedDataParallel(model)
        model(torch.ones(1, 2)).sum().backward()
        state["optimizer"].step()
        torch.manual_seed(step)
        with fastmove.Checkpoints(folder) as checkpoints:
            checkpoints.save(state, step, loss=step)

    forked(functools.partial(work, 1))
    forked(functools.partial(work, 2), 2)


def sharded_layers_follow_a_rename(folder):
    def state_of(names, seed):
        torch.manual_seed(seed)
        layers = {names[0]: nn.Linear(4, 7), names[1]: nn.Linear(7, 3)}
        model = nn.Sequential(collections.OrderedDict(layers))
        if dist.is_initialized():
            mesh = init_device_mesh("cpu", (dist.get_world_size(),))
            for part in (*model, model):
                fully_shard(part, mesh=mesh)
        return {"model": model, "optimizer": torch.optim.AdamW(model.parameters()), "seen": 0}

    def by_position(state):
        weights, *rest = values(state)
        return list(weights.values()), rest

    def save(where):
        advance(state := state_of("ab", 0), range(1, 5), sync_always=not dist.is_initialized())
        with fastmove.Checkpoints(where) as checkpoints:
            checkpoints.save(state, 4)
        return state

    def resume(where):
        swap = {"model.a.": "model.b.", "model.b.": "model.a."}
        assert fastmove.Checkpoints(where).restore(state := state_of("ba", 1), rename=swap) == 4
        return state

    def inside_an_accumulation():
        advance(saved := save(folder / "ranks"), range(5, 7))
        advance(fresh := resume(folder / "ranks"), range(5, 7))
        assert by_position(fresh) == by_position(saved)

    def from_one_file():
        with pytest.warns(UserWarning, match="saved by 1 ranks"):
            return by_position(resume(folder / "one"))

    forked(inside_an_accumulation, 2)
    (expected,) = forked(lambda: by_position(save(folder / "one")), None)
    assert list(forked(from_one_file, 2)) == [expected] * 2
