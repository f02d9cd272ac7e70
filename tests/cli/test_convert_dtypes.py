"""Every dtype of both formats, against safetensors' and torch's own readers, and the read-back."""

import json
import os

import fsspec
import pytest
import safetensors.torch
import torch

import fastmove
from fastmove.cli.conversion import blocks, plans
from fastmove.formats import safetensors_writer
from fastmove.formats.safetensors import DTYPES

from ..support import PLAIN_DTYPES, quiet

FORMATS = {
    ".pt": (torch.save, torch.load),
    ".safetensors": (safetensors.torch.save_file, safetensors.torch.load_file),
}
SHAPES = [(3, 4), (5,), (2, 1, 3), (0, 2), ()]
both_outputs = pytest.mark.parametrize("suffix", FORMATS)


def filled(dtype, shape):
    """Any bits at all, so that NaNs with payloads are among them."""
    size = torch.Size(shape).numel() * dtype.itemsize
    data = torch.randint(0, 2 if dtype is torch.bool else 256, (size,), dtype=torch.uint8)
    return torch.empty(0, dtype=dtype).set_(data.untyped_storage(), 0, shape)


def facts(tensor):
    start = tensor.storage_offset() * tensor.itemsize
    data = torch.empty(0, dtype=torch.uint8).set_(tensor.untyped_storage())
    return tensor.dtype, tensor.shape, data[start : start + tensor.nbytes].tolist()


def facts_of(state):
    return {name: facts(tensor) for name, tensor in state.items()}


def round_trips(suffix, path, tensor):
    """Whether the format's own library can write and read this tensor."""
    save, load = FORMATS[suffix]
    try:
        save({"x": tensor}, path)
        return facts(load(path)["x"]) == facts(tensor)
    except Exception:
        return False


@pytest.fixture(scope="module")
def states(tmp_path_factory):
    """For each format, a tensor of each dtype and shape that its own library takes."""
    torch.manual_seed(0)
    path = tmp_path_factory.mktemp("trials") / "trial"
    with quiet():
        every = {f"{d} {shape}": filled(d, shape) for d in PLAIN_DTYPES for shape in SHAPES}
        return {
            suffix: {k: v for k, v in every.items() if round_trips(suffix, path, v)}
            for suffix in FORMATS
        }


def test_the_table_has_every_dtype_that_safetensors_takes(states):
    assert {tensor.dtype for tensor in states[".safetensors"].values()} == {*DTYPES.values()}
    assert {tensor.dtype for tensor in states[".pt"].values()} > {*DTYPES.values()}


@pytest.mark.filterwarnings("ignore:.*ComplexHalf")
@pytest.mark.parametrize("source", FORMATS)
@both_outputs
@pytest.mark.parametrize("flags", [[], ["--compact"]], ids=["", "compact"])
def test_every_dtype_converts(source, suffix, flags, states, run, tmp_path):
    """Within one format, that is in place."""
    state, path, output = states[source], tmp_path / f"f{source}", tmp_path / f"f{suffix}"
    FORMATS[source][0](state, path)
    code, report = run("convert", path, output, *flags)
    assert code == 0, report
    kept = {name: tensor for name, tensor in state.items() if name in states[suffix]}
    assert {row["name"] for row in report["left_out"]} == state.keys() - kept.keys()
    assert facts_of(FORMATS[suffix][1](output)) == facts_of(kept)


@pytest.mark.filterwarnings("ignore:.*ComplexHalf")
@both_outputs
def test_every_dtype_loads_and_is_listed(suffix, states, run, tmp_path):
    state, path = states[suffix], tmp_path / f"f{suffix}"
    FORMATS[suffix][0](state, path)
    assert facts_of(fastmove.load(path)) == facts_of(state)
    rows = run("inspect", path)[1]["tensors"]
    assert {r["name"]: (f"torch.{r['dtype']}", r["shape"], r["bytes"]) for r in rows} == {
        name: (str(tensor.dtype), list(tensor.shape), tensor.nbytes)
        for name, tensor in state.items()
    }


@pytest.mark.parametrize("source", FORMATS)
@both_outputs
def test_rounding_changes_the_floats_that_torch_can_convert(source, suffix, states, run, tmp_path):
    state, output = states[".safetensors"], tmp_path / f"out{suffix}"
    FORMATS[source][0](state, tmp_path / "in")
    assert run("convert", tmp_path / "in", output, "--dtype", "fp64")[0] == 0
    result = FORMATS[suffix][1](output)
    for name, tensor in state.items():
        if tensor.ndim and tensor.is_floating_point() and tensor.dtype != torch.float4_e2m1fn_x2:
            exactly = {"rtol": 0, "atol": 0, "equal_nan": True}
            torch.testing.assert_close(result[name], tensor.double(), **exactly)
        else:
            assert facts(result[name]) == facts(tensor)


@pytest.mark.parametrize(
    ("dtype", "shape"), [("F6_E2M3", [4]), ("F6_E3M2", [4]), ("F4", [2, 3]), ("FLOAT32", [4])]
)
def test_what_torch_cannot_hold_is_left_out_but_not_in_place(dtype, shape, run, put, tmp_path):
    odd = {"dtype": dtype, "shape": shape, "data_offsets": [0, 3]}
    header = json.dumps({"odd": odd, "z": {"dtype": "U8", "shape": [1], "data_offsets": [3, 4]}})
    data = len(header).to_bytes(8, "little") + header.encode() + b"\1\2\3\4"
    path, output = put(data, "in.safetensors"), tmp_path / "out.safetensors"
    listed = run("inspect", path)[1]["tensors"][0]
    assert (listed["dtype"], listed["shape"], listed["bytes"]) == (dtype.lower(), shape, 3)
    code, report = run("convert", path, output)
    assert code == 0 and [row["name"] for row in report["left_out"]] == ["odd"]
    assert safetensors.torch.load_file(output)["z"].tolist() == [4]
    code, report = run("convert", path, path)
    assert code == 1 and "odd would be left out" in report["error"]
    assert (tmp_path / "in.safetensors").read_bytes() == data


@pytest.mark.parametrize("protocol", [2, 5])
@pytest.mark.parametrize(
    "value",
    [torch.eye(2).to_sparse(), torch.ones(2).numpy(), [0] * 20 + [{"a": torch.ones(2).numpy()}]],
    ids=["sparse", "array", "nested array"],
)
def test_what_is_left_out_is_not_lost_in_place(value, protocol, run, tmp_path):
    path = tmp_path / "f.pt"
    torch.save({"value": value, "z": torch.ones(1)}, path, pickle_protocol=protocol)
    before = path.read_bytes()
    code, report = run("convert", path, path)
    assert code == 1 and "another path" in report["error"] and path.read_bytes() == before


def write_too_little(monkeypatch):
    monkeypatch.setattr(blocks.Block, "chunks", lambda *_: [b"\0"])


def write_another_dtype(monkeypatch):
    monkeypatch.setitem(safetensors_writer._CODES, torch.float32, "I32")
    monkeypatch.setitem(plans.CLASSES, torch.float32, torch.IntStorage)


@both_outputs
@pytest.mark.parametrize("is_remote", [False, True])
@pytest.mark.parametrize("spoil", [write_too_little, write_another_dtype])
def test_a_wrong_result_replaces_nothing(suffix, is_remote, spoil, run, tmp_path, monkeypatch):
    FORMATS[suffix][0]({"a": torch.ones(3)}, path := tmp_path / f"f{suffix}")
    output = f"memory://{path}" if is_remote else str(path)
    assert run("convert", path, output)[0] == 0
    assert fastmove.load(output)["a"].tolist() == [1, 1, 1]
    filesystem, name = fsspec.url_to_fs(output)
    before = filesystem.cat_file(name)
    spoil(monkeypatch)
    code, report = run("convert", output, output)
    assert code == 1 and "does not read back" in report["error"]
    assert filesystem.cat_file(name) == before and os.listdir(tmp_path) == [path.name]
