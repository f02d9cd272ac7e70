"""Each pass over the data is one job of the engine's, and takes no detour."""

import json

import pytest
import torch

import fastmove
from fastmove.transfer import engine

from ..cudasim import counting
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
