"""Each pass over the data is one job of the engine's, and takes no detour."""

import json

import pytest
import torch
import torch.distributed as dist

import fastmove
from fastmove.transfer import engine

from ..cudasim import counting
from ..formats.distributed import save_sharded
from ..support import assert_same

pytestmark = pytest.mark.counts


@pytest.fixture
def jobs(monkeypatch, tune):
    """The bytes of each of the engine's jobs that has moved more than some headers."""

    def move(pieces, *arguments, **how):
        sizes.extend([sum(pieces.sizes)] * (sum(pieces.sizes) > 100_000))
        return original(pieces, *arguments, **how)

    tune(threads=4)
    sizes, original = [], engine.move
    monkeypatch.setattr(engine, "move", move)
    return sizes


def weights():
    return {f"t{i}": torch.randn(size) for i, size in enumerate([2_500_000, 7, 1_200_001] * 2)}


@pytest.fixture(params=["a.pt", "a.safetensors", "shards of zips", "shards of safetensors"])
def stored(request, tmp_path):
    """A path, its weights, and whether it has checksums."""
    state, name = weights(), request.param
    if name.startswith("a."):
        fastmove.save(state, tmp_path / name)
        return tmp_path / name, state, name == "a.pt"
    files = {
        key: f"{i // 2}.{'bin' if 'zips' in name else 'safetensors'}" for i, key in enumerate(state)
    }
    for file in set(files.values()):
        fastmove.save({key: state[key] for key in state if files[key] == file}, tmp_path / file)
    (path := tmp_path / "model.index.json").write_text(json.dumps({"weight_map": files}))
    return path, state, "zips" in name


@pytest.mark.parametrize("dtype", [None, torch.bfloat16])
def test_load(stored, jobs, dtype):
    path, state, _ = stored
    with counting() as counts:
        loaded = fastmove.load(path, "cuda", dtype=dtype)
    assert len(jobs) == 1 and counts["pageable_bytes"] == 0
    assert_same(
        {key: loaded[key] for key in state}, {k: v.to(dtype).cuda() for k, v in state.items()}
    )


@pytest.mark.parametrize("dtype", [torch.float32, torch.half])
def test_load_into(stored, jobs, dtype):
    path, state, has_checksums = stored
    target = {key: torch.zeros_like(value, dtype=dtype).cuda() for key, value in state.items()}
    with counting() as counts:
        fastmove.load_into(target, path)
    assert len(jobs) == 1 + has_checksums and counts["pageable_bytes"] == 0
    assert_same(target, {key: value.to(dtype).cuda() for key, value in state.items()})


def test_a_snapshot_is_uploaded_from_where_it_lies(jobs):
    state = {key: value.cuda() for key, value in weights().items()} | {"host": torch.ones(3)}
    target = {key: torch.zeros(value.shape).to(value.device) for key, value in state.items()}
    fastmove.empty_cache()
    with fastmove.snapshot(state) as snapshot, counting() as counts:
        restored = snapshot.restore()
        snapshot.restore_into(target)
        assert snapshot.restore("cuda")["host"].is_cuda
    assert not jobs and counts["pinned_bytes"] <= 4 << 20  # a slot, for the host's tensor
    assert_same(restored, state), assert_same(target, state)


@pytest.mark.parametrize("dim", [0, 1], ids=["rows", "columns"])
def test_a_distributed_folder(tmp_path, jobs, dim):
    state = {f"t{i}": torch.randn(100, 100) for i in range(60)}
    save_sharded(state, tmp_path, [(dim, 3)])
    with counting() as counts:
        loaded = fastmove.load(tmp_path, "cuda")
    assert len(jobs) == 1 and counts["pageable_bytes"] == 0 and counts["host_waits"] <= 5
    assert all(loaded[key].is_cuda and loaded[key].cpu().equal(state[key]) for key in state)


def test_a_distributed_restore_waits_once_and_uses_no_pageable_memory(tmp_path, jobs):
    values = torch.randn(200, 1000)
    target = {"rows": [torch.zeros(1000).cuda() for _ in values]}
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    try:
        with fastmove.Checkpoints(tmp_path) as checkpoints:
            checkpoints.save({"rows": [row.cuda() for row in values]}, 1).result()
            jobs.clear()
            with counting() as counts:
                checkpoints.restore(target)
    finally:
        dist.destroy_process_group()
    assert counts["pageable_bytes"] == 0 and counts["host_waits"] <= 5
    assert len(jobs) == 1 and torch.stack([t.cpu() for t in target["rows"]]).equal(values)
