"""`fastmove convert`, against what torch makes of the same objects."""

import argparse
import collections
import io
import os
import pickle
import random
import sys
import tracemalloc
import zipfile

import numpy as np
import pytest
import safetensors.torch
import torch
from torch import nn
from torch.nn.utils import parametrizations

import fastmove
from fastmove.cli import main
from fastmove.transfer import boxes
from fastmove.unpickling.limits import MEMORY

from ..pickling.rules.test_tensors import Wrapper
from ..support import PLAIN_DTYPES, SAMPLES, assert_same, quiet, shares
from .test_cli import MARK, WRITERS, MixedNet, Net, saved

every_writer = pytest.mark.parametrize("writer", WRITERS)
both_outputs = pytest.mark.parametrize("suffix", [".pt", ".safetensors"])


@pytest.fixture
def convert(run, put, tmp_path):
    """Gives what stock readers make of the output, and the reason for each name left out."""

    def call(data, suffix, *flags):
        output = tmp_path / f"out{suffix}"
        code, report = run("convert", put(data), output, *flags)
        assert code == 0, report
        if suffix == ".pt":
            result = torch.load(output)
        else:
            result = {k: v.clone() for k, v in safetensors.torch.load_file(output).items()}
        return result, {row["name"]: row["reason"] for row in report["left_out"]}

    return call


def assert_equal(actual, expected):
    torch.testing.assert_close(dict(actual), dict(expected), rtol=0, atol=0)


def views():
    base, waves = torch.randn(6, 50), torch.randn(9, dtype=torch.complex64)
    return {
        "base": base,
        "tie": base,
        "row": base[2],
        "turned": base.t(),
        "column": base[:, 3],
        "expanded": base[1, :4].expand(3, 4),
        "scalar": base[1, 1],
        "empty": base[:0],
        "conj": waves.conj(),
        "conj-strided": waves.conj()[::2],
        "neg": torch._neg_view(torch.randn(20)),
        "counts": torch.arange(9)[2:],
    }


@every_writer
@both_outputs
@pytest.mark.parametrize("flags", ["", "--compact --dtype bf16"])
def test_views(writer, suffix, flags, convert, monkeypatch):
    monkeypatch.setattr(boxes, "STEP_BYTES", 64)
    state = views()
    result, left = convert(WRITERS[writer][0](state), suffix, *flags.split())
    if flags:
        state = {
            k: v.bfloat16() if v.is_floating_point() and v.ndim else v for k, v in state.items()
        }
    assert_equal(result, state)
    assert left == {}
    if suffix == ".pt" and not writer.startswith("stock"):  # which has already parted them
        result["base"].zero_()
        assert not any(result[k].any() for k in ("tie", "row", "turned", "column", "expanded"))


@every_writer
def test_a_training_checkpoint_keeps_its_values(writer, convert):
    model = nn.Sequential(nn.Linear(2, 2), nn.BatchNorm1d(2))
    optimizer = torch.optim.Adam(model.parameters())
    scheduler = torch.optim.lr_scheduler.MultiStepLR(optimizer, [3, 5])
    model(torch.randn(4, 2)).sum().backward()
    optimizer.step()
    plain = [True, None, -(1 << 70), 0.1, float("inf"), "é\\\n" * 900, b"", b"\xff" * 2000, b"a"]
    plain += [1j, {1, "a"}, bytearray(b"x"), torch.Size([2]), torch.int8, torch.device("cpu", 0)]
    state = {"model": model.state_dict(), "optimizer": optimizer.state_dict(), (1, "a"): plain}
    state |= {"scheduler": scheduler.state_dict(), "weight": model[0].weight}
    state["leaf"] = torch.ones(2, requires_grad=True)
    others = {"args": argparse.Namespace(a=1), "list": [np.ones(2), 2], "best": np.float32(0.5)}
    result, left = convert(WRITERS[writer][0](state | others), ".pt")
    assert_same(result, state | {"list": [None, 2], "best": 0.5})
    assert result["model"]._metadata == state["model"]._metadata
    assert left.keys() == {"args", "list.0"}
    optimizer.load_state_dict(result["optimizer"])
    result, left = convert(WRITERS[writer][0](state), ".safetensors")
    assert "optimizer.state.3.exp_avg" in result
    assert left.keys() == {"optimizer.param_groups", "scheduler", "#2"}


def awkward_module():
    model = Net()
    model.norm = model.again = nn.BatchNorm1d(2)
    model.rnn, model.scale = nn.GRU(2, 2), torch.ones(1)
    model.register_buffer("cache", torch.ones(1), persistent=False)
    model.register_module("absent", None)
    return model


@every_writer
@both_outputs
def test_a_module_whose_class_is_gone_gives_its_state_dict(writer, suffix, convert, monkeypatch):
    model = awkward_module()
    data = WRITERS[writer][0](model)
    monkeypatch.delattr(sys.modules[Net.__module__], "Net")
    result, left = convert(data, suffix)
    assert_equal(result, model.state_dict())
    assert left.keys() == {"cache", "scale"}
    if suffix == ".pt":
        assert list(result) == list(model.state_dict())
        assert result._metadata == {**model.state_dict()._metadata, "": {}}
        assert shares(result["layer.weight"], result["head.weight"])
        assert type(result["layer.weight"]) is torch.Tensor
    model.load_state_dict(result, strict=True)


def hooked():
    model = MixedNet()
    model.register_forward_hook(print)
    return model


SPECIAL_MODULES = {
    "parametrized": lambda: nn.Sequential(parametrizations.spectral_norm(nn.Linear(2, 2))),
    "compiled": lambda: nn.Sequential(torch.compile(nn.Linear(2, 2), backend="eager")),
    "traced": lambda: torch.fx.symbolic_trace(nn.Sequential(nn.Linear(2, 2))),
    "hooked": hooked,
}


@pytest.mark.parametrize("kind", SPECIAL_MODULES)
@pytest.mark.parametrize("writer", ["save", "record", "portable-2", "portable-5"])
def test_special_modules(kind, writer, convert):
    with quiet():
        model = SPECIAL_MODULES[kind]()
    result, left = convert(WRITERS[writer][0]({"model": model}), ".pt", "--select", "model")
    assert_equal(result, model.state_dict())
    assert left == {}


def test_a_module_that_makes_its_own_state_dict_is_named(convert):
    with quiet():
        model = nn.Sequential(nn.Linear(1, 1), torch.ao.nn.quantized.Conv2d(1, 1, 1), nn.ReLU())
        model[2].register_state_dict_post_hook(Hook())
        data = fastmove.pickle.dumps(model)
    assert convert(data, ".pt")[1].keys() == {"1", "2"}


class Hook:
    def __call__(self, *arguments):
        pass


@pytest.mark.parametrize("writer", ["torch", "save", "record", "stock-5", "portable-4"])
@both_outputs
def test_what_cannot_be_converted_is_named(writer, suffix, convert):
    with quiet():
        odd = {
            "quantized": torch.quantize_per_tensor(torch.ones(2), 0.1, 0, torch.qint8),
            "sparse": torch.eye(2).to_sparse(),
            "meta": torch.empty(2, device="meta"),
            "nested": torch.nested.nested_tensor([torch.ones(2)]),
            "wrapper": Wrapper(torch.ones(1)),
            "uninitialized": nn.UninitializedParameter(),
        }
        data = WRITERS[writer][0]({"good": torch.ones(2), **odd})
    result, left = convert(data, suffix)
    assert list(result) == ["good"] and left.keys() == odd.keys()
    assert all(kind in reason for kind, reason in left.items())


def test_out_of_band_data_is_not_made_up(run, put, tmp_path):
    data = fastmove.pickle.dumps(torch.ones(1 << 16), 5, buffer_callback=[].append)
    code, report = run("convert", put(data), tmp_path / "out.pt")
    assert code == 1 and "out of band" in report["error"]


@both_outputs
def test_every_dtype(suffix, convert):
    with quiet():
        data = torch.randint(0, 2, (4, 32), dtype=torch.uint8)
        state = {str(dtype): data.view(dtype)[::2] for dtype in PLAIN_DTYPES}
        result, left = convert(saved(fastmove.save, state), suffix)
    assert {*result, *left} == {*state} and "torch.float8_e5m2" in result
    assert bool(left) == (suffix != ".pt")
    for name, tensor in result.items():
        assert tensor.dtype == state[name].dtype and tensor.view(torch.uint8).equal(data[::2])
    assert suffix != ".pt" or shares(result["torch.int8"], result["torch.float32"])


@both_outputs
def test_the_other_byte_order(suffix, convert):
    state = {"a": torch.randn(3, 4).t(), "b": torch.randn(3, dtype=torch.cfloat)}
    file = io.BytesIO()
    with (
        zipfile.ZipFile(io.BytesIO(saved(torch.save, state))) as old,
        zipfile.ZipFile(file, "w") as new,
    ):
        for name in old.namelist():
            data = b"big" if name.endswith("byteorder") else old.read(name)
            is_data = "/data/" in name
            new.writestr(name, np.frombuffer(data, "i4").byteswap().tobytes() if is_data else data)
    assert_equal(convert(file.getvalue(), suffix)[0], state)


def test_a_negated_view_becomes_a_dtype_that_cannot_negate(convert):
    data = saved(torch.save, torch._neg_view(torch.ones(1)))
    assert convert(data, ".safetensors", "--dtype", "float8_e5m2")[0]["tensor"].item() == -1


def test_compact_and_mmap(convert, tmp_path):
    base, grid = torch.arange(10_000.0), torch.randn(100, 100)
    state = {"a": base[5:15], "b": base[10:20], "c": base[-3:], "x": grid[:, 1], "y": grid[:, 2]}
    state["wide"] = torch.randn(100)[:2].expand(500, 2)
    result, _ = convert(saved(torch.save, state), ".pt", "--compact")
    assert [t.untyped_storage().nbytes() // 4 for t in result.values()] == [15, 15, 3, 100, 100, 2]
    assert shares(result["a"], result["b"])
    mapped = torch.load(tmp_path / "out.pt", mmap=True)
    assert_equal(mapped, state)
    assert all(t.untyped_storage().data_ptr() % 64 == 0 for t in mapped.values())


def test_random_views_keep_their_values_and_their_overlaps(convert, monkeypatch):
    monkeypatch.setattr(boxes, "STEP_BYTES", 16)
    choose = random.Random(0)
    for _ in range(100):
        base, state = torch.arange(1.0, 129), {}
        for name in "abc"[: choose.randint(1, 3)]:
            shape = [choose.randint(0, 3) for _ in range(choose.randint(0, 3))]
            stride = [choose.choice([0, 1, 2, 3, 16]) for _ in shape]
            state[name] = base.as_strided(shape, stride, choose.randrange(12))
        data = saved(torch.save, state)
        assert_equal(convert(data, ".safetensors")[0], state)
        result, _ = convert(data, ".pt", "--compact")
        assert_equal(result, state)
        state["a"].fill_(0), result["a"].fill_(0)
        assert_equal(result, state)


def test_a_checkpoint_from_python_2(convert):
    """Its OrderedDict takes a list, its text has no encoding, and a storage may be a view."""
    data = WRITERS["legacy"][0](torch.arange(4.0)[:2])
    start = data.index(b"ctorch._utils")
    end = data.index(b".\x80\2]", start)
    tensor = data[start:end].replace(b"K\4Nt", b"K\4U\1vK\1K\3\x87t")
    graph = b"ccollections\nOrderedDict\n]](U\2\xc3\xa9" + tensor + b"ea\x85R"
    assert convert(data[:start] + graph + data[end:], ".pt")[0]["é"].tolist() == [1, 2]


@pytest.mark.parametrize("name", ["stock.pt", "stock.pkl", "stock-legacy.pt", "state-dict-v1.pt"])
def test_files_from_a_gpu(name, convert):
    result, _ = convert((SAMPLES / name).read_bytes(), ".pt")
    assert result["row"].tolist() == [4, 5, 6, 7] and result["step"] == 7


@pytest.mark.parametrize("name", ["record-v1.pkl", "mixin-v1.pkl", "checkpoint-v1.pt"])
def test_a_path_enters_objects(name, convert):
    result, _ = convert((SAMPLES / name).read_bytes(), ".safetensors", "--select", "plain.0")
    assert result.keys() == parametrizations.weight_norm(nn.Linear(2, 2)).state_dict().keys()
    result, left = convert((SAMPLES / name).read_bytes(), ".pt")
    assert result["value"]["row"].tolist() == [4, 5, 6, 7] and {"trainer", "conv"} <= left.keys()


def test_safetensors_keeps_its_metadata(convert, tmp_path):
    data = safetensors.torch.save({"a": torch.ones(2)}, {"rank": "4"})
    assert convert(data, ".safetensors", "--dtype", "half")[0]["a"].dtype == torch.half
    with safetensors.safe_open(tmp_path / "out.safetensors", "pt") as file:
        assert file.metadata() == {"rank": "4", "format": "pt"}
    assert convert(data, ".pt")[1].keys() == {"__metadata__"}


def test_transformers_opens_it(convert, tmp_path):
    transformers = pytest.importorskip("transformers")
    with quiet():
        config = transformers.GPT2Config(vocab_size=9, n_embd=4, n_layer=1, n_head=1)
        model = transformers.GPT2LMHeadModel(config)
        config.save_pretrained(tmp_path)
        convert(saved(torch.save, model), ".safetensors")
        os.rename(tmp_path / "out.safetensors", tmp_path / "model.safetensors")
        assert_equal(type(model).from_pretrained(tmp_path).state_dict(), model.state_dict())


@pytest.mark.parametrize("writer", ["torch", "record", "portable-2", "portable-5"])
@both_outputs
def test_damage_leaves_the_old_output(writer, suffix, run, put, tmp_path):
    data = WRITERS[writer][0]({"end": Net().mark[-8:]})  # the damage is outside the view
    output = put(b"old", f"out{suffix}")
    code, report = run("convert", put(data.replace(MARK, b"C" * 64, 1)), output, "--compact")
    assert code == 1 and "checksum" in report["error"]
    assert (tmp_path / output).read_bytes() == b"old" and len(os.listdir(tmp_path)) == 2


def test_in_place(put, capsys):
    path = put(saved(torch.save, {"model": {"a": torch.ones(3)}, "\x1b": print}), "a.pt")
    assert main(["convert", path, f"{path}.pt"]) == 0
    assert main(["convert", path, path, "--dtype", "torch.float64", "--select", "model"]) == 0
    assert_equal(torch.load(path), {"a": torch.ones(3).double()})
    assert "left out, the global __builtin__.print:\n  \\x1b\n" in capsys.readouterr().out


def test_in_place_no_object_is_left_out(put, capsys):
    path = put(saved(torch.save, {"a": torch.ones(3), "args": argparse.Namespace(lr=1)}), "a.pt")
    assert main(["convert", path, path]) == 1 and "args would be left" in capsys.readouterr().err
    assert torch.load(path, weights_only=False)["args"].lr == 1


@pytest.mark.parametrize(
    "obj, options, cause",
    [
        (nn.Linear(2, 2), [], "whole module"),
        ({"model": nn.Linear(2, 2)}, [], "model is a whole module"),
        ({"w": torch.tensor([1e6])}, ["--dtype", "fp16"], "too large"),
        ({"w": torch.ones(2), "mean": np.ones(2)}, [], "mean would be left out"),
    ],
)
@pytest.mark.parametrize("by_folder", [False, True])
def test_in_place_nothing_is_lost(obj, options, cause, by_folder, run, put, tmp_path):
    path = put(data := saved(torch.save, obj), "pytorch_model.bin")
    code, report = run("convert", tmp_path if by_folder else path, path, *options)
    assert code == 1 and cause in report["error"]
    assert [file.read_bytes() for file in tmp_path.iterdir()] == [data]


def test_a_shard_is_not_overwritten_and_its_metadata_is_kept(run, put, tmp_path):
    shard = put(data := safetensors.torch.save({"a": torch.ones(1)}, {"k": "v"}), "1.safetensors")
    put(b'{"weight_map": {"a": "1.safetensors"}}', "model.safetensors.index.json")
    code, report = run("convert", tmp_path, shard, "--dtype", "bf16")
    assert code == 1 and "one of its shards" in report["error"]
    assert (tmp_path / "1.safetensors").read_bytes() == data
    assert run("convert", tmp_path, tmp_path / "out.safetensors")[0] == 0
    with safetensors.safe_open(tmp_path / "out.safetensors", "pt") as file:
        assert file.metadata()["k"] == "v"


def test_a_modules_arrays_are_named(run, put, tmp_path):
    (module := nn.Linear(2, 2)).statistics = {"mean": np.ones(2)}
    _, report = run("convert", put(saved(torch.save, module)), tmp_path / "out.pt")
    assert [row["name"] for row in report["left_out"]] == ["statistics"]


def doubling(value, wrap):
    for _ in range(60):
        value = wrap(value)
    return value


ONE = torch.ones(1)


@pytest.mark.parametrize(
    ("obj", "line", "code", "words"),
    [
        ({"a.b": ONE, "a": {"b": ONE}}, "o.safetensors", 1, "'a.b'"),
        ({"__metadata__": ONE}, "o.safetensors", 1, "'__metadata__'"),
        ({"step": 1}, "o.safetensors", 1, "no tensor"),
        ({"step": 1, "x": np.ones(1)}, "o.pt", 1, "x is a NumPy array"),
        ({}, "o.pt", 1, "no tensor"),
        (ONE.expand(1 << 55), "o.safetensors", 1, "disk"),
        (doubling(ONE, lambda x: [x, x]), "o.safetensors", 1, "--select"),
        (doubling(nn.Linear(1, 1), lambda x: nn.Sequential(x, x)), "o.pt", 1, "--select"),
        ({"a": ONE}, "o.pt --select b", 2, "which has: a."),
        (ONE, "o.npz", 2, ".safetensors"),
        (ONE, "o.pt --dtype int8", 2, "floating-point"),
        (ONE, "absent/o.pt", 2, "absent/o.pt"),
    ],
    ids=lambda value: value if type(value) is str else "",
)
def test_refusals(obj, line, code, words, run, put, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("fastmove.cli.conversion.convert.MEMORY", MEMORY._replace(free=1 << 20))
    found, report = run("convert", put(pickle.dumps(obj)), *line.split())
    assert found == code and words in report["error"]
    assert os.listdir() == ["file"]


def test_cycles_and_sharing_in_a_zip(convert):
    state = collections.OrderedDict(tree=doubling(ONE, lambda x: [x, x]))
    state["self"] = state
    result, left = convert(pickle.dumps(state), ".pt")
    assert result["tree"][0] is result["tree"][1] and left.keys() == {"self"}


@pytest.mark.parametrize("writer", ["save", "legacy", "record", "stock-2", "portable-5"])
@both_outputs
def test_memory_is_bounded(writer, suffix, run, put, tmp_path):
    flat = torch.zeros(6 << 20)
    path = put(WRITERS[writer][0]([flat[: 3 << 20], flat[3 << 20 :]]))
    tracemalloc.start()
    try:
        assert run("convert", path, tmp_path / f"out{suffix}", "--dtype", "half")[0] == 0
        assert tracemalloc.get_traced_memory()[1] < 10 << 20
    finally:
        tracemalloc.stop()


def test_views_across_the_chunks_of_an_inline_storage(convert):
    flat = torch.arange(700_000.0)  # three chunks
    views = {"a": flat[:10], "b": flat[200_000:600_000], "c": flat[262_144:524_288], "d": flat[-5:]}
    result, _ = convert(WRITERS["portable-5"][0](views), ".safetensors")
    assert_equal({name: result[name] for name in views}, views)


@both_outputs
def test_a_lone_number_is_rounded_only_if_it_is_a_parameter(suffix, convert):
    model = nn.Module()
    model.scale = nn.Parameter(torch.tensor(0.5))
    state = {"step": torch.tensor(301.0), "own": nn.Parameter(torch.tensor(0.5)), "model": model}
    result, _ = convert(saved(torch.save, state), suffix, "--dtype", "bf16")
    scale = result["model"]["scale"] if suffix == ".pt" else result["model.scale"]
    assert result["step"].item() == 301
    assert result["own"].dtype == scale.dtype == torch.bfloat16


@both_outputs
def test_an_overflow_is_warned_of_by_name(suffix, run, put, tmp_path):
    state = {"huge": torch.tensor([1.0, 1e6]), "masked": torch.tensor([1.0, -torch.inf])}
    path, output = put(saved(torch.save, state)), tmp_path / f"out{suffix}"
    (warning,) = run("convert", path, output, "--dtype", "half")[1]["warnings"]
    assert "huge" in warning and "masked" not in warning
    assert run("convert", path, output, "--dtype", "bf16")[1]["warnings"] == []


def test_compact_keeps_what_save_keeps_and_inspect_foretells(convert, run, put):
    matrix = torch.randn(100, 100)
    state = {"a": matrix[:, 4:8], "b": matrix[:, 6:9]}
    result, _ = convert(saved(torch.save, state), ".pt", "--compact")
    assert_equal(result, state)
    assert result["a"].untyped_storage().nbytes() == 2000 and shares(result["a"], result["b"])
    assert run("inspect", put(saved(torch.save, state)))[1]["unreached_bytes"] == 38_000
