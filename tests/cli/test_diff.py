"""`fastmove diff` and `inspect --stats`, which stream every tensor's elements."""

import argparse
import json
import math
import pickle
import sys
import tracemalloc
import zipfile

import numpy as np
import pytest
import torch
from torch import nn

import fastmove
from fastmove.cli import elements, main

from ..formats.distributed import save_sharded
from ..formats.test_sharded import WRITERS

NAN, INF = math.nan, math.inf


def deflated(state, path):
    torch.save(state, plain := path.with_suffix(".plain"))
    with zipfile.ZipFile(plain) as old, zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as new:
        for name in old.namelist():
            new.writestr(name, old.read(name))


def packed(state):
    return {key: value.resolve_conj().contiguous().clone() for key, value in state.items()}


FORMATS = WRITERS | {
    "deflated": deflated,
    "safetensors": lambda state, path: WRITERS["safetensors"](packed(state), path),
    "rows": lambda state, path: save_sharded(packed(state), path),
    "columns": lambda state, path: save_sharded(packed(state), path, [(1, 2)]),
}


@pytest.fixture
def diff(run, tmp_path):
    def call(a, b, *flags, write=torch.save):
        write(a, tmp_path / "a")
        torch.save(b, tmp_path / "b")
        return run("diff", tmp_path / "a", tmp_path / "b", *flags)

    return call


def gaps(report):
    return {row["name"]: row["max_abs_diff"] for row in report["different"]}


def views():
    base = torch.arange(7 * 9 * 5.0).view(7, 9, 5)
    return {
        "whole": base,
        "permuted": base.permute(2, 0, 1),
        "gapped": base[1:, ::2, 1:4],
        "expanded": base[2, :, :1].expand(3, 9, 4),
        "windows": base.view(-1).unfold(0, 40, 7),
        "conjugate": torch.complex(base, -base)[3].t().conj(),
        "empty": base[:0],
        "number": base[1, 2, 3],
    }


@pytest.mark.parametrize("held_bytes", [100, 1 << 20])
@pytest.mark.parametrize("kind", FORMATS)
def test_formats_and_strides_do_not_matter(kind, held_bytes, diff, run, tmp_path, monkeypatch):
    monkeypatch.setattr(elements.ElementReader, "most_held_bytes", held_bytes)
    assert diff(views(), views(), write=FORMATS[kind])[0] == 0
    other = packed(views())
    assert run("diff", tmp_path / "b", tmp_path / "a")[0] == 0
    for gap, value in enumerate(other.values(), 1):
        value.view(-1)[-1:] += gap
    torch.save(other, tmp_path / "b")
    code, report = run("diff", tmp_path / "a", tmp_path / "b")
    assert code == 1
    assert gaps(report) == {key: gap for gap, key in enumerate(other, 1) if key != "empty"}
    rows = {row["name"]: row for row in run("inspect", tmp_path / "a", "--stats")[1]["tensors"]}
    assert rows.pop("empty")["mean"] is None
    for name, row in rows.items():
        values = views()[name].abs()
        expected = [values.min().item(), values.max().item(), values.mean().item(), 0]
        assert [row[key] for key in ("min", "max", "mean", "non_finite")] == pytest.approx(expected)


def test_the_other_byte_order(diff, monkeypatch):
    def write(state, path):
        with monkeypatch.context() as patch:
            patch.setattr(sys, "byteorder", "big")
            torch.save({"w": torch.from_numpy(state["w"].numpy().byteswap())}, path)

    assert diff(state := {"w": torch.randn(3, 4)}, state, write=write)[0] == 0


@pytest.mark.parametrize(
    ("dtype", "a", "b", "gap"),
    [
        (torch.float32, [NAN, INF, 0.0, 1], [-NAN, INF, -0.0, 1.5], 0.5),
        (torch.bfloat16, [NAN, 1], [1, 1], "inf"),
        (torch.float8_e4m3fn, [NAN, 1], [NAN, 2], 1),
        (torch.float8_e8m0fnu, [4, 1], [1, 1], 3),
        (torch.bool, [True, False], [True, True], 1),
        (torch.uint8, [0], [255], 255),
        (torch.uint16, [0], [65535], 65535),
        (torch.int64, [2**62 + 1], [2**62], 1),
        (torch.int64, [2**63 - 1], [-(2**63)], 2**64),
        (torch.uint64, [2**63], [2**63 - 1], 1),
        (torch.complex128, [complex(NAN, 1), 0], [complex(NAN, 1), 3 + 4j], 5),
    ],
)
def test_every_kind_of_number(dtype, a, b, gap, diff):
    a, b = ({"w": torch.tensor(values, dtype=dtype)} for values in (a, b))
    assert diff(a, a)[0] == 0
    assert gaps(diff(a, b)[1]) == {"w": gap}


@pytest.mark.parametrize("other", [torch.float32, torch.float64, torch.complex128])
@pytest.mark.parametrize(
    ("dtype", "integer", "real", "gap"),
    [
        (torch.int64, 2**53 + 1, 2.0**53, 1),
        (torch.int64, -(2**62) + 3, -(2.0**62), 3),
        (torch.int64, -1, -1 - 2.0**-23, 2.0**-23),
        (torch.int64, 2**62 + 1, NAN, "inf"),
        (torch.uint64, 2**64 - 1, 2.0**64, 1),
    ],
)
def test_an_integer_is_not_rounded_to_meet_a_float(dtype, integer, real, gap, other, diff):
    a, b = {"w": torch.tensor([integer], dtype=dtype)}, {"w": torch.tensor([real], dtype=other)}
    assert gaps(diff(a, b)[1]) == gaps(diff(b, a)[1]) == {"w": gap}


def test_names_dtypes_shapes_and_plain_values(diff, tmp_path, capsys):
    one, four = torch.ones(2), torch.ones(2, dtype=torch.uint8)
    a = {"m": {"w": one, "d": one, "s": one}, "epoch": 3, "loss": [NAN], "a\x1b[2J": one}
    b = {"m.w": one, "m.d": one.half(), "m.s": one[None], "epoch": 4, "loss": [NAN], "b": 1}
    a["f4"], b["f4"] = (x.view(torch.float4_e2m1fn_x2) for x in (four, four + 1))
    code, report = diff(a, b)
    assert (code, report["only_a"], report["only_b"]) == (1, ["a\x1b[2J"], ["b"])
    assert gaps(report) == {"m.d": 0, "m.s": None, "epoch": None, "f4": None}
    assert main(["diff", str(tmp_path / "a"), str(tmp_path / "b")]) == 1
    assert "\x1b" not in (text := capsys.readouterr().out) and "float16 [2]" in text
    assert list(gaps(diff(a, b, "--select", "m")[1])) == ["d", "s"]
    code, report = diff(a, {"x": 1}, "--select", "m")
    assert code == 2 and f"in {tmp_path / 'b'} there is no 'm'" in report["error"]


def test_paths_that_are_spelt_alike_are_both_compared(diff):
    assert diff({"a.b": 1, "a": {"b": 2}}, {"a.b": 0, "a": {"b": 2}})[0] == 1


@pytest.mark.filterwarnings("ignore:.*(quantize|[Ss]parse)")
@pytest.mark.parametrize(
    "make",
    [
        lambda n: np.full(3, n),
        lambda n: np.full(99_999, n),
        lambda n: bytes([n]) * (2 << 20),
        lambda n: argparse.Namespace(rate=n),
        lambda n: argparse.Namespace(w=torch.full([2], n)),
        lambda n: torch.quantize_per_tensor(torch.full([2], float(n)), n, 0, torch.qint8),
        lambda n: torch.quantize_per_tensor(torch.full([2], float(n)), 1, 0, torch.qint8),
        lambda n: torch.eye(2, 2 + n).to_sparse(),
        lambda n: torch.empty(n, device="meta"),
    ],
)
def test_what_convert_leaves_out_is_compared_too(make, diff):
    assert diff({"x": make(1)}, {"x": make(1)})[0] == 0
    assert list(gaps(diff({"x": make(1)}, {"x": make(2)})[1])) == ["x"]


@pytest.mark.parametrize("protocol", [2, 5])
@pytest.mark.parametrize("kind", [set, frozenset])
def test_the_order_of_a_set_inside_an_object_does_not_matter(kind, protocol, diff):
    def write(state, path):
        path.write_bytes(pickle.dumps(state, protocol))

    a, b, c = ({"x": argparse.Namespace(layers=kind(each))} for each in ([0, 8], [8, 0], [8, 1]))
    assert list(a["x"].layers) != list(b["x"].layers)
    assert diff(a, b, write=write)[0] == 0
    assert diff(a, c, write=write)[0] == 1
    assert diff(a, {"x": argparse.Namespace(layers=[0, 8])}, write=write)[0] == 1


def test_an_array_is_the_same_under_any_protocol(diff):
    state = {"x": np.arange(6).reshape(2, 3)}
    assert diff(state, state, write=lambda x, path: path.write_bytes(pickle.dumps(x, 5)))[0] == 0


def test_entries_whose_keys_are_objects_are_compared(diff):
    state = {range(1): torch.ones(1)}
    assert diff(state, state)[0] == 0
    assert list(gaps(diff(state, {range(1): torch.zeros(1)})[1])) == ["#0"]
    assert list(gaps(diff(state, {range(2): torch.ones(1)})[1])) == ["#0 (key)"]


def test_a_module_counts_as_its_state_dict(diff):
    (model := nn.Linear(2, 2)).register_buffer("cache", torch.ones(1), persistent=False)
    code, report = diff(model, model.state_dict())
    assert (code, [row["name"] for row in report["left_out"]]) == (0, ["cache"])


@pytest.mark.parametrize("write", [torch.save, WRITERS["record"]])
def test_equal_checksums_do_not_hide_damage(write, run, put, tmp_path):
    write({"w": torch.full([99], 65, dtype=torch.uint8)}, good := tmp_path / "good")
    bad = put(good.read_bytes().replace(b"A" * 99, b"B" * 99), "bad")
    for paths in ((good, bad), (bad, good), (bad, bad)):
        code, report = run("diff", *paths)
        assert code == 1 and report["error"].startswith(f"{bad} is damaged")


def test_memory_is_bounded_for_a_transposed_tensor(diff, run, tmp_path, monkeypatch):
    monkeypatch.setattr(elements.ElementReader, "most_held_bytes", 1 << 20)
    diff(value := torch.randn(1024, 2048).t(), value.contiguous())
    tracemalloc.start()
    try:
        assert run("diff", tmp_path / "a", tmp_path / "b")[0] == 0
        assert tracemalloc.get_traced_memory()[1] < value.nbytes
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize(
    ("value", "expected"),
    [
        (torch.tensor([NAN, -INF, 1, 2]), [1, 2, 1.5, 2]),
        (torch.tensor([NAN, 1]).to(torch.float8_e5m2), [1, 1, 1, 1]),
        (torch.tensor([NAN]).expand(1 << 40), [None, None, None, 1 << 40]),
        (torch.full([4], 1.5e308, dtype=torch.float64), [1.5e308, 1.5e308, 1.5e308, 0]),
        (torch.tensor([True, False]), [0, 1, 0.5, 0]),
        (torch.tensor([2**62 + 1, -(2**62) - 1]), [-(2**62) - 1, 2**62 + 1, 0, 0]),
        (torch.tensor([2**64 - 1, 0], dtype=torch.uint64), [0, 2**64 - 1, 2**63, 0]),
        (torch.empty(2, device="meta"), [None] * 4),
    ],
)
def test_stats(value, expected, run, tmp_path, capsys):
    torch.save({"w": value}, path := tmp_path / "a.pt")
    (row,) = run("inspect", path, "--stats")[1]["tensors"]
    assert [row[key] for key in ("min", "max", "mean", "non_finite")] == expected
    assert main(["inspect", str(path), "--stats"]) == 0
    assert "non_finite" in capsys.readouterr().out


@pytest.mark.parametrize("is_terminal", [True, False])
def test_progress_shows_on_a_terminal(is_terminal, tmp_path, capsys, monkeypatch):
    fastmove.save({"w": torch.ones(9)}, path := str(tmp_path / "a.pt"))
    monkeypatch.setattr(sys.stderr, "isatty", lambda: is_terminal)
    for command in (["diff", path, path], ["inspect", path, "--stats"]):
        main([*command, "--json"])
        out, err = capsys.readouterr()
        assert json.loads(out)["ok"] and ("100%" in err) == is_terminal


def test_keys_that_are_spelt_alike_are_not_paired_by_order(diff):
    x, y = torch.zeros(2), torch.ones(2)
    assert diff({1: x, "1": y}, {"1": y, 1: x})[0] == 0
    assert diff({1: x, "1": y}, {"1": x, 1: y})[0] == 1
