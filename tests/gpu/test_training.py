"""Real training loops beside saves, and resumed from them, alone and under a process group."""

import functools
import pickle
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn

import fastmove
from fastmove.integrations.distributed import SnapshotStager

from .support import (
    assert_values,
    batch,
    busy,
    check_saves_beside_training,
    cloned,
    descend,
    deterministic,
    gpt2,
    in_a_process,
    mlp,
    noisy,
    process_group,
    rehearsed,
    state_of,
    values,
)

pytestmark = [noisy, rehearsed]


def amp_step(model, optimizer, scaler, loss_of):
    device = next(model.parameters()).device.type
    with torch.autocast(device):
        loss = loss_of(model)
    scaler.scale(loss).backward()
    scaler.step(optimizer)
    scaler.update()
    optimizer.zero_grad()


def language_loss(model):
    """Without the library's loss and masks, which make the host wait."""
    tokens = torch.randint(0, 128, (4, 32), device=model.device)
    logits = model(tokens).logits.float()
    return nn.functional.cross_entropy(logits[:, :-1].flatten(0, 1), tokens[:, 1:].flatten())


@pytest.mark.parametrize("kind", ["fused", "foreach", "capturable"])
def test_gpt2_with_amp_and_overlap(device, kind, tmp_path):
    model = gpt2(device, 0, 768 if device == "cuda" else 64)
    options = {kind: device == "cuda" or kind != "capturable"}
    optimizer = torch.optim.AdamW(model.parameters(), 1e-4, **options)
    scaler = torch.amp.GradScaler(device, init_scale=128.0)
    step = functools.partial(amp_step, model, optimizer, scaler, language_loss)
    check_saves_beside_training(tmp_path, model, optimizer, step)


def test_channels_last_with_amp_and_overlap_keeps_its_batch_norms(device, tmp_path):
    """Forward changes the running statistics, which `overlap` does not cover."""
    layers = nn.Conv2d(3, 64, 3), nn.BatchNorm2d(64), nn.AdaptiveAvgPool2d(1), nn.Flatten()
    model = nn.Sequential(*layers, nn.Linear(64, 10)).to(device, memory_format=torch.channels_last)
    optimizer = torch.optim.Adam(model.parameters(), 1e-3, fused=device == "cuda")
    scaler = torch.amp.GradScaler(device, init_scale=16.0)

    def loss_of(model):
        x = torch.randn(8, 3, 16, 16, device=device).contiguous(memory_format=torch.channels_last)
        return nn.functional.cross_entropy(model(x), torch.arange(8, device=device))

    step = functools.partial(amp_step, model, optimizer, scaler, loss_of)
    check_saves_beside_training(tmp_path, model, optimizer, step)
    twin = fastmove.pickle.loads(fastmove.pickle.dumps(model))
    assert [p.stride() for p in twin.parameters()] == [p.stride() for p in model.parameters()]


def test_overlap_with_compiled_adamw(device, tmp_path):
    model, x = mlp(device, 0), batch(device, 0)
    optimizer = torch.optim.AdamW(model.parameters(), 1e-3)
    compiled = torch.compile(lambda: optimizer.step(), backend="eager")

    def step():
        model(x).square().mean().backward()
        compiled()
        optimizer.zero_grad()

    try:
        check_saves_beside_training(tmp_path, model, optimizer, step)
    finally:
        torch.compiler.reset()


def test_checkpoints_resume_gpt2_bit_for_bit_with_dropout_and_a_scaler(device, tmp_path):
    def run(seed, folder, saves_at=None):
        model = gpt2(device, seed)
        optimizer = torch.optim.AdamW(model.parameters(), 1e-3, fused=True)
        scaler = torch.amp.GradScaler(device, init_scale=128.0, growth_interval=2)
        scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 10)
        state = {"model": model, "optimizer": optimizer, "scaler": scaler, "scheduler": scheduler}
        with fastmove.Checkpoints(tmp_path / folder, signals=()) as checkpoints:
            restored = checkpoints.restore(state) or 0
            for step in range(restored + 1, 8):
                amp_step(model, optimizer, scaler, language_loss)
                scheduler.step()
                if step == saves_at:
                    busy()
                    checkpoints.save(state, step, overlap=optimizer)
        return restored, {name: part.state_dict() for name, part in state.items()}

    with deterministic():
        _, expected = run(0, "plain")
        assert_values(run(0, "saved", saves_at=3), (0, expected))
        assert_values(run(123, "saved"), (3, expected))


def train_without_a_gpu(folder):
    assert not torch.cuda.is_available()
    expected = torch.load(folder / "expected.pt", "cpu")
    for name in ("dumps", "portable", "save"):
        model, optimizer, scaler = fastmove.load(folder / name, weights_only=False)
        assert_values(model.state_dict(), expected["model"], "cpu", name)
        assert_values(optimizer.state_dict()["state"], expected["optimizer"]["state"], "cpu", name)
        scaler.scale(model(torch.ones(4, 64)).square().mean()).backward()
        scaler.step(optimizer), scaler.update()
        assert not torch.equal(model[0].weight, expected["model"]["0.weight"]), name


@pytest.mark.processes
def test_a_process_without_a_gpu_goes_on_with_fused_adamw_and_a_scaler(device, tmp_path):
    model, scaler = mlp(device, 0), torch.amp.GradScaler(device, init_scale=128.0)
    optimizer = torch.optim.AdamW(model.parameters(), 1e-3, fused=True, capturable=device == "cuda")
    parts = model, optimizer, scaler
    for _ in range(2):
        amp_step(*parts, lambda model: model(batch(device, 0)).float().square().mean())
    (tmp_path / "dumps").write_bytes(fastmove.pickle.dumps(parts))
    (tmp_path / "portable").write_bytes(pickle.dumps(fastmove.portable(parts), 5))
    fastmove.save_async(parts, tmp_path / "save").result()
    torch.save(state_of(model, optimizer), tmp_path / "expected.pt")
    in_a_process(train_without_a_gpu, tmp_path, CUDA_VISIBLE_DEVICES="")


def check_resuming(folder, device, wrap, rank=0):
    def run(seed, saves):
        model = wrap(mlp(device, seed + rank, dropout=0.2))
        optimizer = torch.optim.AdamW(model.parameters(), 1e-3, fused=True)
        state = {"model": model, "optimizer": optimizer}
        with fastmove.Checkpoints(folder) as checkpoints:
            assert checkpoints.restore(state) == (None if saves else 3)
            for step in range(1 if saves else 4, 7):
                descend(optimizer, model(batch(device, 100 * rank + step)))
                if step == 3:
                    busy(100)
                    checkpoints.save(state, step, overlap=optimizer)
        return cloned(state_of(model, optimizer))

    with deterministic():
        expected = run(0, True)
        assert_values(run(50, False), expected)


def check_staging(folder, device, model):
    import torch.distributed.checkpoint as dcp

    gloo = torch.distributed.new_group(backend="gloo")
    optimizer = torch.optim.AdamW(model.parameters(), 1e-2)
    for number, overlap in enumerate([None, optimizer]):
        descend(optimizer, model(batch(device, 0)))
        busy(150)
        expected, path = cloned(state := model.state_dict()), folder / f"dcp{number}"
        stager = SnapshotStager(overlap=overlap)
        saving = dcp.async_save(state, checkpoint_id=path, process_group=gloo, async_stager=stager)
        descend(optimizer, model(batch(device, 1)))
        saving.upload_completion.result()
        loaded = {name: torch.zeros_like(tensor) for name, tensor in expected.items()}
        dcp.load(loaded, checkpoint_id=path)
        assert_values(loaded, expected)


def be_the_only_rank(folder, device):
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    def shard(model):
        for module in (model[0], model[3], model):
            fully_shard(module, mesh=mesh)
        return model

    torch.cuda.set_device(0)
    with process_group(folder, "nccl" if device == "cuda" else "gloo") as dist:
        state = {name: tensor.to(device) for name, tensor in values(1).items()}
        busy()
        assert fastmove.broadcast(both := [state, values(2)]) is both
        assert_values(both, [values(1), values(2)])
        with pytest.raises((pickle.PicklingError, TypeError)):
            fastmove.broadcast(threading.Lock())
        dist.all_reduce(torch.ones(1, device=device))  # the group is still usable
        check_resuming(folder / "ddp", device, nn.parallel.DistributedDataParallel)
        mesh = init_device_mesh(device, (1,))
        check_resuming(folder / "fsdp", device, shard)
        check_staging(folder, device, shard(mlp(device, 0)))


@pytest.mark.processes
def test_one_nccl_rank_broadcasts_and_resumes_ddp_and_fsdp(device, tmp_path):
    in_a_process(be_the_only_rank, tmp_path, device)


def be_one_of_two_ranks(folder, device, rank):
    with process_group(folder, "gloo", rank, 2):
        state = {name: tensor.to(device) for name, tensor in values(1).items()}
        busy(100)
        state = cloned(state)
        assert_values(fastmove.broadcast(state if rank == 1 else None, src=1), values(1), device)
        check_resuming(folder / "run", device, nn.parallel.DistributedDataParallel, rank)


@pytest.mark.processes
def test_two_gloo_ranks_on_one_device_broadcast_and_resume(device, tmp_path):
    run = functools.partial(in_a_process, be_one_of_two_ranks, tmp_path, device)
    with ThreadPoolExecutor(2) as ranks:
        list(ranks.map(run, range(2)))
