"""One process with no group reads a folder of torch.distributed.checkpoint."""

import argparse
import dataclasses
import json
import os
import pickle
import shutil

import fsspec
import pytest
import torch
from torch import nn
from torch.distributed.checkpoint.metadata import ChunkStorageMetadata, MetadataIndex

import fastmove
from fastmove.cli import main
from fastmove.formats.dcp.spans import GatheredSpans

from ..support import SAMPLES, assert_same
from .distributed import save_sharded

MESHES = {
    "one rank": ((None, 1),),
    "rows": ((0, 3),),
    "columns": ((1, 2),),
    "last": ((2, 3),),
    "rows and columns": ((0, 2), (1, 3)),
    "rows twice": ((0, 2), (0, 2)),
    "replicas": ((None, 2), (0, 2)),
    "more ranks than rows": ((0, 9),),
}


def state():
    torch.manual_seed(0)
    model = {
        "w": torch.randn(7, 5),
        "conv": torch.randn(4, 3, 5).bfloat16(),
        "bias": torch.randn(2),
        "mask": torch.rand(3, 4) > 0.5,
        "wave": torch.randn(3, 2, dtype=torch.complex128),
        "none": torch.ones(0, 3),
        "count": torch.tensor(4),
    }
    optimizer = {"state": {"w": {"exp_avg": torch.full((7, 5), 1e-9)}}, "param_groups": [{"lr": 1}]}
    return {"model": model, "optimizer": optimizer, "list": [torch.ones(3), 5], "pair": (1, "a")}


def by_key(value):
    """DCP keeps no order."""
    if isinstance(value, dict):
        return {key: by_key(value[key]) for key in sorted(value)}
    return [by_key(item) for item in value] if isinstance(value, list) else value


def assert_alike(found, expected):
    assert_same(by_key(found), by_key(expected))


@pytest.fixture(scope="module", params=MESHES.values(), ids=MESHES)
def any_folder(request, tmp_path_factory):
    return save_sharded(state(), tmp_path_factory.mktemp("dcp"), request.param)


@pytest.fixture
def folder(tmp_path):
    return save_sharded(state(), tmp_path / "dcp")


def test_it_comes_back_whole_plain_and_nested(any_folder, chunks):
    assert_alike(fastmove.load(any_folder), state())
    assert_alike(fastmove.load(any_folder / ".metadata", select=("list", -1)), 5)
    assert fastmove.load(any_folder, "meta", select=("model", "w")).shape == (7, 5)


@pytest.mark.parametrize("dtype", [torch.half, torch.float64])
def test_dtype_spares_the_optimizer(any_folder, dtype):
    found, expected = fastmove.load(any_folder, dtype=dtype), state()
    assert_alike(found["optimizer"], expected["optimizer"])
    for key in ("w", "conv", "bias"):
        assert_same(found["model"][key], expected["model"][key].to(dtype))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_load_into(any_folder, dtype):
    expected, seen = state()["model"], []
    expected["w"] = expected["w"].to(dtype)
    target = {key: torch.zeros_like(value) for key, value in expected.items()}
    fastmove.load_into(target, any_folder, select="model", progress=lambda *each: seen.append(each))
    assert_same(target, expected)
    assert seen == sorted(seen) and seen[-1][0] == seen[-1][1]


def test_every_command(any_folder, tmp_path, capsys):
    assert main(["inspect", "--json", str(any_folder), "--select", "model"]) == 0
    shapes = {row["name"]: row["shape"] for row in json.loads(capsys.readouterr().out)["tensors"]}
    assert shapes == {key: list(value.shape) for key, value in state()["model"].items()}
    assert main(["verify", "--json", str(any_folder)]) == 0
    report = json.loads(capsys.readouterr().out)
    assert [file["checksums"] for file in report["files"]] == ["all"] and not report["skipped"]
    assert main(["convert", str(any_folder), str(tmp_path / "a.pt")]) == 0
    assert_alike(torch.load(tmp_path / "a.pt"), state())


def test_shards_that_are_not_in_row_major_order(tmp_path):
    saved = {"t": torch.randn(4, 6).t(), "c": torch.randn(3, 2, dtype=torch.complex64).conj()}
    found = fastmove.load(save_sharded(saved, tmp_path, MESHES["one rank"]))
    assert all(found[key].is_contiguous() and torch.equal(found[key], saved[key]) for key in saved)


@pytest.mark.compiled  # the pure scan vouches for no item, so each is loaded by itself
def test_rows_are_read_straight_into_place(folder, monkeypatch):
    monkeypatch.delattr(GatheredSpans, "_gather")
    assert_alike(fastmove.load(folder), state())


def test_an_overflow_is_named(tmp_path):
    for mesh in ("rows", "columns"):
        save_sharded({"big": torch.full((4, 4), 1e9)}, tmp_path / mesh, MESHES[mesh])
        with pytest.warns(UserWarning, match="big.*too large"):
            fastmove.load(tmp_path / mesh, dtype=torch.half)


def test_at_a_url(folder):
    fsspec.filesystem("memory").put(str(folder), url := f"memory://{folder.parent.name}", True)
    assert_alike(fastmove.load(url), state())
    assert main(["verify", url]) == 0
    fsspec.filesystem("memory").rm(f"{url}/.metadata")
    assert main(["verify", url]) != 0
    fsspec.filesystem("memory").rm(url, True)


def test_select_reads_and_judges_only_its_part(tmp_path):
    spoilt = torch.full((4, 4), 7.0)
    save_sharded({"a": torch.ones(4), "b": spoilt, "args": argparse.Namespace(x=1)}, tmp_path)
    for shard in tmp_path.glob("*.distcp"):
        shard.write_bytes(shard.read_bytes().replace(spoilt[0].numpy().tobytes(), bytes(16)))
    assert fastmove.load(tmp_path, select="a").tolist() == [1] * 4
    assert fastmove.load(tmp_path, select="args", weights_only=False).x == 1
    with pytest.raises(pickle.UnpicklingError, match="Namespace"):
        fastmove.load(tmp_path, select="args")
    with pytest.raises(fastmove.CorruptDataError, match=r"distcp.* does not match"):
        fastmove.load(tmp_path, select="b")


def editing_metadata(edit):
    def harm(folder):
        metadata = pickle.loads((folder / ".metadata").read_bytes())
        edit(metadata, metadata.state_dict_metadata["model.w"].chunks)
        (folder / ".metadata").write_bytes(pickle.dumps(metadata))

    return harm


def moving_item(**changes):
    def edit(metadata, _):
        index = MetadataIndex("model.w", (4, 0))
        metadata.storage_data[index] = dataclasses.replace(metadata.storage_data[index], **changes)

    return editing_metadata(edit)


def overlapping(metadata, chunks):
    """It leaves a hole of the same size."""
    chunks[1] = ChunkStorageMetadata(torch.Size((3, 0)), chunks[1].sizes)
    items = metadata.storage_data
    items[MetadataIndex("model.w", (3, 0))] = items[MetadataIndex("model.w", (4, 0))]


def editing_shard(edit):
    def harm(folder):
        (folder / "__1_0.distcp").write_bytes(edit((folder / "__1_0.distcp").read_bytes()))

    return harm


def last_rows():
    return state()["model"]["w"][4:].numpy().tobytes()


def outside(folder):
    shutil.copy(folder / "__1_0.distcp", folder.parent / "theirs.distcp")
    moving_item(relative_path="../theirs.distcp")(folder)


HARMS = {
    "missing": (lambda folder: (folder / "__1_0.distcp").unlink(), "__1_0.distcp is missing"),
    "zeroed": (editing_shard(lambda data: bytes(len(data))), "__1_0.distcp"),
    "cut": (editing_shard(lambda data: data[:200]), "__1_0.distcp is cut short"),
    "flipped": (editing_shard(lambda d: d.replace(last_rows(), last_rows()[::-1])), "__1_0.distcp"),
    "strides": (editing_shard(lambda d: d.replace(b"K\5K\1\x86", b"K\1K\3\x86")), "__1_0.distcp"),
    "hole": (editing_metadata(lambda _, chunks: chunks.pop()), "model.w.*__0_0.distcp.*hole"),
    "overlap": (editing_metadata(overlapping), "model.w.*__1_0.distcp.*overlap"),
    "same bytes": (moving_item(relative_path="__0_0.distcp"), "overlap in __0_0.distcp"),
    "outside": (outside, "theirs.distcp', which is not a file in its folder"),
    "no metadata": (lambda folder: (folder / ".metadata").unlink(), ".metadata is missing"),
    "empty metadata": (lambda folder: (folder / ".metadata").write_bytes(b""), ".metadata"),
}


@pytest.mark.parametrize(("harm", "message"), HARMS.values(), ids=HARMS)
def test_damage_names_the_file_and_leaves_the_target_untouched(folder, harm, message, capsys):
    harm(folder)
    target = {key: torch.zeros_like(value) for key, value in state()["model"].items()}
    with pytest.raises(fastmove.CorruptDataError, match=message):
        fastmove.load_into(target, folder, select="model")
    assert not any(value.any() for value in target.values())
    with pytest.raises(fastmove.CorruptDataError, match=message):
        fastmove.load(folder)
    assert main(["verify", str(folder.parent)]) == main(["verify", str(folder)]) == 1
    assert main(["convert", str(folder), str(folder / "a.pt")]) == 1


def test_any_flip_in_the_metadata_is_refused_or_gives_tensors_that_were_saved(tmp_path):
    save_sharded({"w": (saved := torch.arange(12.0).view(4, 3))}, tmp_path)
    whole = (path := tmp_path / ".metadata").read_bytes()
    for at in range(len(whole)):
        path.write_bytes(whole[:at] + bytes([whole[at] ^ 1]) + whole[at + 1 :])
        try:
            found = fastmove.load(tmp_path)
        except fastmove.CorruptDataError:
            continue
        assert all(torch.equal(value, saved) for value in found.values()), at


def test_any_flip_in_an_item_like_an_earlier_one_is_refused_or_harmless(tmp_path):
    saved = {"a": torch.zeros(2, 3), "b": torch.ones(3, 2), "c": torch.arange(6.0).view(2, 3)}
    save_sharded(saved, tmp_path, ((None, 1),))
    whole = (path := next(tmp_path.glob("*.distcp"))).read_bytes()
    refused = 0
    for at in range(len(whole) * 2 // 3, len(whole)):
        path.write_bytes(whole[:at] + bytes([whole[at] ^ 1]) + whole[at + 1 :])
        try:
            assert_alike(fastmove.load(tmp_path), saved)
        except fastmove.CorruptDataError:
            refused += 1
    assert refused > saved["c"].nbytes


def test_a_shard_is_not_taken_for_the_checkpoint(folder, capsys):
    shard = folder / "__0_0.distcp"
    with pytest.raises(fastmove.CorruptDataError, match=r"one shard .* Name its folder"):
        fastmove.load(shard)
    assert main(["verify", str(shard)]) == 1


def test_a_folder_that_the_ranks_wrote_apart_is_not_called_damaged(folder):
    (folder / ".metadata").rename(folder / "__0.metadata")
    with pytest.raises(fastmove.CorruptDataError, match="saved with use_collectives=False"):
        fastmove.load(folder)


def test_convert_spares_a_steps_header(tmp_path):
    shutil.copytree(SAMPLES / "run-v3" / "step-00000002", step := tmp_path / "step")
    assert main(["convert", str(step), str(step / "fastmove.pt"), "--select", "model"]) == 1
    assert main(["verify", str(step)]) == 0


class Running:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (str(self.path),)


@pytest.mark.parametrize("weights_only", [True, False])
def test_the_metadata_runs_no_code(folder, weights_only):
    editing_metadata(lambda m, _: setattr(m, "storage_meta", Running(folder / "ran")))(folder)
    assert_alike(fastmove.load(folder, weights_only=weights_only), state())
    (folder / ".metadata").write_bytes(pickle.dumps(Running(folder / "ran")))
    with pytest.raises(fastmove.CorruptDataError, match="not the metadata"):
        fastmove.load(folder, weights_only=weights_only)
    assert not (folder / "ran").exists()


@pytest.mark.parametrize("run", ["run-v1", "run-v1-adam", "run-v2", "run-v3"])
def test_a_step_that_two_ranks_wrote(run, tmp_path):
    step = SAMPLES / run / "step-00000002"
    assert fastmove.load(step, select="epoch") == 2
    fastmove.load_into(model := nn.Linear(2, 2, bias=False), step, select="model")
    assert model.weight.eq(2).all()
    assert main(["verify", str(step.parent)]) == 0
    assert main(["convert", str(step), str(tmp_path / "a.pt"), "--select", "model"]) == 0
    assert [value.tolist() for value in torch.load(tmp_path / "a.pt").values()] == [[[2, 2]] * 2]


@pytest.mark.parametrize("name", [".metadata", "fastmove.pt", "__0_0.distcp", "__1_0.distcp"])
def test_verify_passes_over_no_part_of_a_run(tmp_path, name):
    run = shutil.copytree(SAMPLES / "run-v3", tmp_path / "run")
    (path := run / "step-00000002" / name).write_bytes(bytes(path.stat().st_size))
    assert main(["verify", str(run)]) == 1
    path.unlink()
    assert main(["verify", str(run)]) == 1


def test_verify_looks_at_an_empty_tensor_too(tmp_path):
    save_sharded({"empty": torch.ones(0)}, tmp_path, [(None, 1)])
    assert main(["verify", str(tmp_path)]) == 0
    shard = tmp_path / "__0_0.distcp"
    shard.write_bytes(shard.read_bytes()[:-9])
    assert main(["verify", str(tmp_path)]) == 1
