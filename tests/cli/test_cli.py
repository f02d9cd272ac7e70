"""The command line, mostly through main() in this process."""

import io
import json
import os
import pickle
import random
import subprocess
import sys
import tracemalloc
import warnings
import zipfile

import pytest
import safetensors.torch
import torch
from torch import nn

import fastmove
from fastmove import pickle as fast
from fastmove.cli import doctor, main

MARK = b"\x42" * 64


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(16, 32, bias=False)
        self.head = nn.Linear(16, 32, bias=False)
        self.head.weight = self.layer.weight
        self.register_buffer("mark", torch.full((4096,), 0x42, dtype=torch.uint8))

    def forward(self, x):
        return self.layer(x)


class MixedNet(fastmove.Relocatable, Net):
    pass


def saved(save, obj, **keywords):
    file = io.BytesIO()
    save(obj, file, **keywords)
    return file.getvalue()


def deflated(obj):
    file = io.BytesIO()
    with (
        zipfile.ZipFile(io.BytesIO(saved(torch.save, obj))) as old,
        zipfile.ZipFile(file, "w", zipfile.ZIP_DEFLATED) as new,
    ):
        for name in old.namelist():
            new.writestr(name, old.read(name))
    return file.getvalue()


# How to write an object, the format, and the checksums.
WRITERS = {
    "torch": (lambda o: saved(torch.save, o), "torch zip", "all"),
    "save": (lambda o: saved(fastmove.save, o), "torch zip", "all"),
    "deflated": (deflated, "torch zip", "all"),
    "save-unchecked": (lambda o: saved(fastmove.save, o, checksum=False), "torch zip", "none"),
    "legacy": (
        lambda o: saved(torch.save, o, _use_new_zipfile_serialization=False),
        "torch legacy",
        "none",
    ),
    "record": (fast.dumps, "fastmove record", "all"),
    "record-unchecked": (lambda o: fast.dumps(o, checksum=False), "fastmove record", "none"),
    **{f"stock-{p}": (lambda o, p=p: pickle.dumps(o, p), "pickle", "none") for p in (0, 2, 5)},
    **{
        f"portable-{p}": (lambda o, p=p: pickle.dumps(fastmove.portable(o), p), "pickle", "all")
        for p in (0, 2, 4, 5)
    },
}


@pytest.fixture
def listed(run, put):
    def rows(data):
        code, report = run("inspect", put(data))
        assert code == 0, report
        return {row.pop("name"): row for row in report["tensors"]}

    return rows


@pytest.mark.parametrize("writer", WRITERS)
def test_each_format_is_listed_and_verified(writer, run, put, listed):
    write, kind, checksums = WRITERS[writer]
    data = write({"model": Net(), "more": [torch.zeros(2, 3, dtype=torch.bfloat16)]})
    rows = listed(data)
    assert set(rows) == {"model.layer.weight", "model.head.weight", "model.mark", "more.0"}
    assert rows["model.layer.weight"] == rows["model.head.weight"]
    expected = {"dtype": "bfloat16", "shape": [2, 3], "device": "cpu", "bytes": 12, "storage": 2}
    assert rows["more.0"] == expected
    assert run("inspect", put(data))[1]["storage_bytes"] == 2048 + 4096 + 12
    code, report = run("verify", put(data))
    assert (code, report["files"][0]["format"]) == (0, kind)
    assert report["files"][0]["checksums"] == checksums
    if checksums == "all" and MARK in data:
        flipped = put(data.replace(MARK, b"\x43" + MARK[1:], 1))
        assert run("inspect", flipped)[0] == 0  # which does not read the data
        code, report = run("verify", flipped)
        assert code == 1 and "checksum" in report["files"][0]["error"]
    for length in (1, 30, len(data) // 2, len(data) - 1):
        assert run("verify", put(data[:length]))[0] == run("inspect", put(data[:length]))[0] == 1


@pytest.mark.parametrize("writer", ["torch", "save", "record", "portable-4"])
@pytest.mark.filterwarnings("ignore")
def test_unusual_tensors_and_training_state(writer, listed):
    model, base = MixedNet(), torch.arange(10.0)
    optimizer = torch.optim.Adam(model.parameters())
    model(torch.ones(16)).sum().backward()
    optimizer.step()
    model.layer.weight.note = torch.ones(1)
    obj = {
        "model": model,
        "optimizer": optimizer,
        "scheduler": torch.optim.lr_scheduler.StepLR(optimizer, 1),
        "views": (base, base[2:4]),
        "sparse": torch.eye(3).to_sparse(),
        "meta": torch.empty(5, device="meta"),
        "new": torch.zeros(3, dtype=torch.uint16),
        "lazy": nn.UninitializedParameter(),
        "empty": torch.empty(0, 3),
    }
    if writer == "torch":
        del obj["lazy"]
    rows = listed(WRITERS[writer][0](obj))
    assert rows["views.0"]["storage"] == rows["views.1"]["storage"]
    assert rows["sparse.values"]["shape"] == [3]
    assert (rows["meta"]["device"], rows["new"]["dtype"]) == ("meta", "uint16")
    assert {"optimizer.state.#0.exp_avg", "model.layer.weight.note", "empty"} <= set(rows)
    assert "" not in rows


def test_mixin_under_stock_pickle(listed, run, put):
    data = pickle.dumps({"model": MixedNet()})
    assert set(listed(data)) == {"model.layer.weight", "model.head.weight", "model.mark"}
    mixed = put(pickle.dumps([MixedNet(), torch.ones(3)]))
    assert run("verify", mixed)[1]["files"][0]["checksums"] == "some"


def test_several_objects_in_one_file(listed, run, put):
    data = fast.dumps({"a": torch.ones(3)}) + pickle.dumps([torch.ones(2)]) + fast.dumps(Net())
    assert {"0.a", "1.0", "2.layer.weight"} <= set(listed(data))
    assert run("verify", put(data))[0] == 0
    assert run("verify", put(data.replace(MARK, bytes(64), 1)))[0] == 1
    assert run("verify", put(data.replace(b"unpack", b"unpock", 1)))[0] == 1


def test_out_of_band_data_is_reported_as_unchecked(run, put):
    data = fast.dumps(Net(), 5, buffer_callback=[].append)
    assert run("verify", put(data))[1]["files"][0]["checksums"] == "some"


@pytest.mark.skipif(not hasattr(torch.jit, "trace"), reason="this torch has no TorchScript")
def test_torchscript(listed, run, put):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        data = saved(torch.jit.save, torch.jit.trace(Net(), torch.ones(16)))
        offset = torch.ones(7)
        constant = saved(torch.jit.save, torch.jit.trace(lambda x: x + offset, torch.ones(7)))
    assert {"layer.weight", "mark"} <= set(listed(data))
    assert listed(constant)["CONSTANTS.0"]["shape"] == [7]
    assert run("verify", put(data))[1]["files"][0]["format"] == "torchscript"
    assert run("verify", put(data.replace(MARK, bytes(64), 1)))[0] == 1


def test_safetensors(listed, run, put, capsys):
    data = safetensors.torch.save({"a.b": torch.ones(2, 3).half()}, {"note": "x"})
    assert listed(data)["a.b"]["dtype"] == "float16"
    assert main(["verify", put(data)]) == 0
    assert "no checksums" in capsys.readouterr().out
    for bad in (data[:-1], data + b"x", data.replace(b"[2,3]", b"[2,4]"), data[:20]):
        assert run("verify", put(bad))[0] == 1


def test_nothing_is_imported_or_run(run, put, tmp_path, monkeypatch):
    (tmp_path / "named_by_a_file.py").write_text("")
    monkeypatch.syspath_prepend(tmp_path)
    made = tmp_path / "made"
    path = put(b"cnamed_by_a_file\nx\n0cos\nmkdir\n(V%s\ntR." % bytes(made))
    assert run("inspect", path)[0] == run("verify", path)[0] == 0
    assert run("convert", path, tmp_path / "out.pt")[0] == 1
    assert not made.exists() and "named_by_a_file" not in sys.modules


@pytest.mark.parametrize(
    ("body", "code"),
    [
        (b"]q\0h\0a.", 0),
        (b"})" + b"\x85" * 9_000 + b"Ns.", 0),
        (b"})" + b"2\x86" * 200 + b"Ns.", 0),
        (b"Nr\xff\xff\xff\xff.", 0),
        (b"\x8e" + b"\xff" * 8 + b".", 1),
        (b"\x95" + b"\xff" * 8 + b"N.", 1),
        (b"\x8c\1a" + b"2\x93" * 200 + b".", 1),
        (b"h\7.", 1),
        (b"ctorch._utils\n_rebuild_tensor_v2\n)R.", 1),
    ],
    ids=["cycle", "deep", "exponential", "memo", "length", "frame", "name", "get", "call"],
)
def test_awkward_pickles(body, code, run, put):
    path = put(b"\x80\4" + body)
    assert run("inspect", path)[0] == code
    assert run("convert", path, path + ".pt")[0] == 1


@pytest.mark.parametrize(
    "writer", ["save-unchecked", "legacy", "record-unchecked", "stock-2", "portable-4", "deflated"]
)
def test_random_damage_gives_no_traceback(writer, run, put, tmp_path):
    data, choose = WRITERS[writer][0]({"a": nn.Parameter(torch.ones(2, 2))}), random.Random(0)
    for _ in range(150):
        bad = bytearray(data)
        bad[choose.randrange(len(bad))] = choose.randrange(256)
        assert run(choose.choice(["inspect", "verify"]), put(bad))[0] in (0, 1)
        output = tmp_path / choose.choice(["out.pt", "out.safetensors"])
        assert run("convert", put(bad), output)[0] in (0, 1)


@pytest.mark.parametrize(
    "writer", ["save", "deflated", "legacy", "record", "stock-2", "portable-5"]
)
def test_memory_is_bounded(writer, run, put):
    path = put(WRITERS[writer][0]([torch.zeros(24 << 20, dtype=torch.uint8)]))
    tracemalloc.start()
    try:
        assert run("inspect", path)[0] == run("verify", path)[0] == 0
        assert tracemalloc.get_traced_memory()[1] < 8 << 20
    finally:
        tracemalloc.stop()


def test_names_are_escaped(put, capsys):
    name = "a\x1b[2J\u202e\n\x9b"
    data = safetensors.torch.save({name: torch.ones(1)})
    for content in (data, data[:-1]):
        for command in ("inspect", "verify"):
            main([command, put(content, "b\x07")])
            text = "".join(capsys.readouterr())
            assert text.replace("\n", "").isprintable() and r"b\x07" in text
    assert r"a\x1b[2J\u202e\n\x9b" in text


def test_verify_goes_on_and_returns_the_worst(run, put, tmp_path):
    good, bad = put(fast.dumps(1), "good"), put(b"<html>", "bad")
    assert run("verify", bad, good)[0] == 1
    os.mkfifo(tmp_path / "pipe")
    code, report = run("verify", tmp_path / "absent", tmp_path / "pipe", bad, good)
    assert code == 2 and [file["ok"] for file in report["files"]] == [False, False, False, True]


@pytest.mark.parametrize("line", ["--json", "inspect --json", "--json what", "inspect no --json"])
def test_usage_errors_as_json(line, capsys):
    assert main(line.split()) == 2
    assert json.loads(capsys.readouterr().out)["error"]


def test_doctor(run, monkeypatch):
    monkeypatch.setattr(doctor, "_TIMING_SECONDS", 0)
    code, report = run("doctor")
    assert code == 0 and report["devices"][0]["speed"]["loads"]["fastmove_seconds"] > 0
    assert "round trip ok" in "\n".join(doctor.lines(report))
    monkeypatch.setattr(doctor, "_through_checkpoint", lambda tensors: [t * 2 for t in tensors])
    code, report = run("doctor")
    assert code == 1 and "fastmove.save changed" in report["devices"][0]["error"]


@pytest.mark.processes
def test_module_is_quiet_on_a_closed_pipe(put):
    reading, writing = os.pipe()
    os.close(reading)
    command = [sys.executable, "-m", "fastmove", "inspect", put(fast.dumps(Net()))]
    result = subprocess.run(command, stdout=writing, stderr=subprocess.PIPE, check=False)
    os.close(writing)
    assert (result.returncode, result.stderr) == (141, b"")


def test_a_tensor_in_a_cycle_has_no_row_without_a_name(listed):
    tensor, file = torch.ones(2), io.BytesIO()
    tensor.holders = [tensor]
    fastmove.save({"w": tensor}, file)
    assert "" not in listed(file.getvalue())
