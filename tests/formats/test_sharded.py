import io
import json

import pytest
import safetensors.torch
import torch
from torch import nn

import fastmove
from fastmove.cli import main

from ..support import assert_same


def model():
    return nn.Sequential(nn.Linear(2, 3), nn.Linear(3, 4))


@pytest.fixture(params=["model.safetensors", "pytorch_model.bin"])
def sharded(request, tmp_path):
    stem, suffix = request.param.split(".")
    state = dict(model().state_dict())
    files = {key: f"{stem}-0000{2 - i % 2}-of-00002.{suffix}" for i, key in enumerate(state)}
    for file in set(files.values()):
        save = torch.save if suffix == "bin" else safetensors.torch.save_file
        save({key: state[key] for key in state if files[key] == file}, tmp_path / file)
    index = tmp_path / f"{request.param}.index.json"
    index.write_text(json.dumps({"metadata": {"note": " " * 999}, "weight_map": files}))
    (tmp_path / "config.json").write_text("{}")
    return state, index, files


def test_it_loads_as_one_state_dict(sharded):
    state, index, _ = sharded
    for path in (index, index.parent):
        assert_same(fastmove.load(path), state)
        assert_same(fastmove.load(path, mmap=True), state)
        assert_same(fastmove.load(path, dtype=torch.half), {k: v.half() for k, v in state.items()})
        fastmove.load_into(target := model(), path)
        assert_same(dict(target.state_dict()), state)


def test_select_opens_only_its_shard_and_a_missing_one_is_named(sharded):
    state, index, files = sharded
    (index.parent / files["0.weight"]).unlink()
    assert_same(fastmove.load(index, select="0.bias"), state["0.bias"])
    with pytest.raises(FileNotFoundError, match=rf"shard that is missing.*{files['0.weight']}"):
        fastmove.load(index)
    with pytest.raises(KeyError, match=r"'1\.bias'"):
        fastmove.load(index, select="x")


@pytest.mark.parametrize(
    ("change", "text"),
    [
        (lambda files: {"0.bias": files["0.weight"]}, "where it is not"),
        (lambda files: {"0.bias": "../other"}, "not a file in its folder"),
        (lambda files: {"0.bias": 3}, "not a whole index"),
    ],
)
def test_a_wrong_index(sharded, change, text):
    _, index, files = sharded
    index.write_text(json.dumps({"weight_map": files | change(files)}))
    with pytest.raises(fastmove.CorruptDataError, match=text):
        fastmove.load(index)


def test_an_index_is_needed_and_needs_its_folder(sharded):
    _, index, files = sharded
    with pytest.raises(fastmove.CorruptDataError, match="by its path"):
        fastmove.load(io.BytesIO(index.read_bytes()))
    index.unlink()
    (index.parent / files["0.bias"]).unlink()
    with pytest.raises(IsADirectoryError, match="Name the file"):
        fastmove.load(index.parent)


def test_a_folder_with_one_file(tmp_path):
    safetensors.torch.save_file({"w": torch.ones(2)}, tmp_path / "model.safetensors")
    torch.save(1, tmp_path / "training_args.bin")
    assert_same(fastmove.load(tmp_path), {"w": torch.ones(2)})


def test_the_command_line(sharded, capsys):
    state, index, files = sharded
    folder, output = str(index.parent), index.parent / "whole.pt"
    assert main(["convert", folder, str(output)]) == main(["verify", folder]) == 0
    assert_same(torch.load(output), state)
    assert main(["inspect", folder]) == 0 and "1.weight" in capsys.readouterr().out
    (index.parent / files["0.bias"]).unlink()
    assert main(["verify", folder]) == 2 and files["0.bias"] in capsys.readouterr().out
