import io
import json
import os
import pickle
import threading

import fsspec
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
    assert_same(fastmove.load(index, select="0.bias", progress=max), state["0.bias"])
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


def write_weights(folder, name, value):
    """An index gets a shard, which is named as Hugging Face names it."""
    if name.endswith(".json"):
        stem, *words = name.split(".")
        kind = "bin" if "bin" in words else "safetensors"
        variant = [word for word in words if word not in (kind, "index", "json")]
        shard = f"{'.'.join([stem, *variant])}-00001-of-00001.{kind}"
        (folder / name).write_text(json.dumps({"weight_map": {"w": shard}}))
        name = shard
    save = torch.save if name.endswith(".bin") else safetensors.torch.save_file
    save({"w": torch.tensor(value)}, folder / name)


VARIANTS = [
    *("non_ema.safetensors", "fp16.bin", "safetensors.index.fp16.json", "bin.index.fp16.json"),
    "safetensors.fp16.index.json",
]


@pytest.mark.parametrize("variant", VARIANTS)
@pytest.mark.parametrize("stem", ["pytorch_model", "diffusion_pytorch_model"])
@pytest.mark.parametrize("plain", ["bin", "safetensors", "bin.index.json"])
def test_a_lone_variant_opens_and_the_plain_file_wins(tmp_path, stem, variant, plain):
    write_weights(tmp_path, f"{stem}.{variant}", 1)
    assert fastmove.load(tmp_path)["w"] == 1
    write_weights(tmp_path, f"{stem}.{plain}", 2)
    assert fastmove.load(tmp_path)["w"] == 2


@pytest.mark.parametrize(
    "names",
    [
        ("unet_model.non_ema.safetensors", "unet_model.fp16.bin"),
        ("model.safetensors.index.fp16.json", "model.non_ema.safetensors"),
        ("model.fp16.safetensors", "model-00001-of-00002.safetensors"),
        ("model.fp16.safetensors", "vae.safetensors"),
        ("v1.safetensors", "v1.5.safetensors"),
    ],
)
def test_a_folder_that_leaves_a_choice_is_refused(tmp_path, names):
    for name in names:
        write_weights(tmp_path, name, 1)
    with pytest.raises(IsADirectoryError, match="Name the file"):
        fastmove.load(tmp_path)


def test_the_command_line(sharded, capsys):
    state, index, files = sharded
    folder, output = str(index.parent), index.parent / "whole.pt"
    assert main(["convert", folder, str(output)]) == main(["verify", folder]) == 0
    assert_same(torch.load(output), state)
    assert main(["inspect", folder]) == 0 and "1.weight" in capsys.readouterr().out
    (index.parent / files["0.bias"]).unlink()
    assert main(["verify", folder]) == 2 and files["0.bias"] in capsys.readouterr().out


WRITERS = {
    "safetensors": safetensors.torch.save_file,
    "zip": torch.save,
    "legacy": lambda obj, path: torch.save(obj, path, _use_new_zipfile_serialization=False),
    "record": lambda obj, path: path.write_bytes(fastmove.pickle.dumps(obj)),
    "pickle": lambda obj, path: path.write_bytes(pickle.dumps(obj)),
}


def many_shards(folder, count, write):
    """Each has two tensors, whose keys lie far apart in the index."""
    state = {f"{kind}{i}": torch.randn(3) for kind in "ab" for i in range(count)}
    for i in range(count):
        write({key: state[key] for key in (f"a{i}", f"b{i}")}, folder / f"{i}.part")
    index = {"weight_map": {key: f"{key[1:]}.part" for key in state}}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))
    return state


@pytest.mark.linux
@pytest.mark.parametrize("kind", WRITERS)
def test_more_shards_than_descriptors(tmp_path, kind):
    import resource

    state, out = many_shards(tmp_path, 60, WRITERS[kind]), tmp_path / "out.pt"
    target = {key: torch.zeros(3) for key in state}
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (len(os.listdir("/proc/self/fd")) + 20, limits[1]))
    try:
        assert_same(fastmove.load(tmp_path, weights_only=False), state)
        assert_same(fastmove.load(tmp_path, weights_only=False, mmap=True, progress=max), state)
        fastmove.load_into(target, tmp_path, weights_only=False)
        index = str(tmp_path / "model.safetensors.index.json")
        assert main(["inspect", index]) == main(["verify", index]) == 0
        assert main(["convert", index, str(out)]) == 0
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)
    assert_same(target, state)
    assert_same(dict(torch.load(out)), state)


def test_shards_behind_a_url_are_not_all_held(tmp_path):
    state, threads = many_shards(tmp_path, 40, torch.save), []
    fsspec.filesystem("memory").put(str(tmp_path), url := f"memory://{tmp_path.name}", True)
    before = threading.active_count()
    loaded = fastmove.load(url, progress=lambda *_: threads.append(threading.active_count()))
    assert_same(loaded, state)
    assert min(threads) - before < 30  # an open one has a thread or more


def test_a_shard_that_is_replaced_while_it_is_closed(tmp_path):
    many_shards(tmp_path, 10, safetensors.torch.save_file)

    def replace(done, total):
        safetensors.torch.save_file({"a8": torch.ones(3), "b8": torch.ones(3)}, tmp_path / "new")
        os.replace(tmp_path / "new", tmp_path / "8.part")

    with pytest.raises(fastmove.CorruptDataError, match=r"8\.part was replaced"):
        fastmove.load(tmp_path, progress=replace)


@pytest.mark.parametrize(
    "name", [".", "", "../x.bin", "..\\x.bin", "C:x.bin", "/x.bin", "a/../../x"]
)
def test_an_index_may_name_only_files_in_its_folder(tmp_path, name):
    (tmp_path / "pytorch_model.bin.index.json").write_text(json.dumps({"weight_map": {"w": name}}))
    with pytest.raises(fastmove.CorruptDataError, match="not a file in its folder"):
        fastmove.load(tmp_path)


def test_text_from_a_file_is_escaped_in_an_error():
    header = json.dumps(
        {"ä\x1b[2J": {"dtype": "F32", "shape": [2], "data_offsets": [0, 4]}}
    ).encode()
    with pytest.raises(fastmove.CorruptDataError, match=r"ä\\x1b\[2J"):
        fastmove.load(io.BytesIO(len(header).to_bytes(8, "little") + header + bytes(4)))


def test_an_index_may_list_a_weight_that_no_shard_holds(sharded, capsys):
    state, index, files = sharded
    index.write_text(json.dumps({"weight_map": files | {"2.weight": files["0.bias"]}}))
    assert_same(fastmove.load(index), state)
    for device in ("meta", "cpu"):
        target = model().append(nn.Linear(1, 1, bias=False)).to(device)
        with pytest.raises(RuntimeError, match=r"index lists '2\.weight', which no shard holds"):
            fastmove.load_into(target, index)
    assert fastmove.load_into(target, index, strict=False) == (["2.weight"], [])
    for command in ("verify", "inspect"):
        assert main([command, str(index.parent)]) == 0
        assert "'2.weight', which no shard holds" in capsys.readouterr().out


def test_the_index_is_checked_under_a_prefix_too(sharded):
    _, index, files = sharded
    index.write_text(json.dumps({"weight_map": files | {"0.scale": files["0.bias"]}}))
    (layer := model()[0]).register_buffer("scale", torch.ones(1))
    with pytest.raises(RuntimeError, match=r"index lists '0\.scale', which no shard holds"):
        fastmove.load_into(layer, index, select="0")
    swapped = {"0.weight": files["0.bias"], "0.bias": files["0.weight"]}
    index.write_text(json.dumps({"weight_map": files | swapped}))
    with pytest.raises(fastmove.CorruptDataError, match="where it is not"):
        fastmove.load(index, select="0")


def test_a_shard_that_is_a_copy_of_another_is_damage(sharded):
    _, index, files = sharded
    (index.parent / files["0.bias"]).write_bytes((index.parent / files["0.weight"]).read_bytes())
    with pytest.raises(fastmove.CorruptDataError, match="where it is not"):
        fastmove.load(index)


def test_a_key_that_the_index_lacks_can_be_selected(sharded):
    state, index, files = sharded
    del files["0.bias"]
    index.write_text(json.dumps({"weight_map": files}))
    assert_same(fastmove.load(index, select="0.bias"), state["0.bias"])


def test_verify_finds_that_a_shard_is_gone_without_an_index(sharded, capsys):
    _, index, files = sharded
    index.unlink()
    (index.parent / files["0.bias"]).unlink()
    assert main(["verify", str(index.parent)]) == 2 and files["0.bias"] in capsys.readouterr().out


def test_verify_follows_a_variants_index_to_shards_of_any_name(tmp_path):
    many_shards(tmp_path, 2, torch.save)
    (tmp_path / "model.safetensors.index.json").rename(tmp_path / "model.bin.index.fp16.json")
    assert main(["verify", str(tmp_path)]) == 0
    (tmp_path / "0.part").write_bytes(bytes(99))
    assert main(["verify", str(tmp_path)]) == 1


@pytest.mark.parametrize("space", [b" ", b"\r\n\t", b" " * 999])
def test_a_safetensors_header_may_start_with_white_space(space):
    header = space + b'{"a":{"dtype":"U8","shape":[1],"data_offsets":[0,1]}}'
    assert fastmove.load(io.BytesIO(len(header).to_bytes(8, "little") + header + b"\7")) == {"a": 7}


def test_a_prefix_is_gathered_from_its_shards(sharded):
    state, index, _ = sharded
    assert_same(fastmove.load(index, select=("1", "bias")), state["1.bias"])
    fastmove.load_into(layer := nn.Linear(3, 4), index, select="1")
    assert_same([layer.weight.data, layer.bias.data], [state["1.weight"], state["1.bias"]])
    assert set(fastmove.load(index, select="1", rename={"bias": "b"})) == {"weight", "b"}
