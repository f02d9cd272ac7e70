"""A shard's reader outlives its descriptor, and still reads the right bytes."""

import json
import os

import safetensors.torch
import torch

import fastmove

from ..support import assert_same


def indexes_of_indexes(folder, write):
    """More of them than there are files open at a time."""
    state = {f"w{i}": torch.full((3,), float(i)) for i in range(7)}
    for key, tensor in state.items():
        write({key: tensor}, folder / f"{key}.part")
        (folder / f"{key}.json").write_text(json.dumps({"weight_map": {key: f"{key}.part"}}))
    index = folder / "top.json"
    index.write_text(json.dumps({"weight_map": {key: f"{key}.json" for key in state}}))
    return index, state


def test_a_shard_of_an_inner_index_goes_on_where_it_stood(tmp_path):
    index, state = indexes_of_indexes(
        tmp_path, lambda obj, path: path.write_bytes(fastmove.pickle.dumps(obj))
    )
    assert_same(fastmove.load(index, weights_only=False, progress=max), state)


def test_a_shard_of_an_inner_index_is_not_mixed_with_its_replacement(tmp_path):
    index, state = indexes_of_indexes(tmp_path, safetensors.torch.save_file)

    def replace(done, total):
        safetensors.torch.save_file({"w1": torch.zeros(3)}, tmp_path / "new", {"a": "longer"})
        os.replace(tmp_path / "new", tmp_path / "w1.part")

    assert_same(fastmove.load(index, progress=replace), state)
