"""`--select` by prefix, `--rename`, `--drop`, and the prefixes that an export drops."""

import numpy as np
import pytest
import torch
from torch import nn

import fastmove

ONE = torch.ones(1)


@pytest.fixture
def convert(run, tmp_path):
    def call(state, *flags, to="out.pt"):
        torch.save(state, tmp_path / "in.pt")
        code, report = run("convert", tmp_path / "in.pt", tmp_path / to, *flags)
        return code, report, fastmove.load(tmp_path / to) if code == 0 else None

    return call


def test_a_prefix_selects_entries_with_their_versions(convert, run, tmp_path):
    model = nn.ModuleDict({"body": nn.Sequential(nn.BatchNorm1d(2)), "body2": nn.Linear(1, 1)})
    _, _, part = convert({"state": model.state_dict()}, "--select", "state.body")
    expected = model.body.state_dict()
    assert list(part) == list(expected) and part._metadata == expected._metadata
    _, report = run("inspect", tmp_path / "in.pt", "--select", "state", "--select", "body2")
    assert [row["name"] for row in report["tensors"]] == ["weight", "bias"]
    assert run("inspect", tmp_path / "in.pt", "--select", "state.bod")[0] == 2


def test_a_whole_key_wins(convert):
    assert list(convert({"a.x": ONE, "a": {"y": ONE}}, "--select", "a")[2]) == ["y"]


@pytest.mark.parametrize("to", ["out.pt", "out.safetensors"])
def test_rename_and_drop(convert, to):
    state = {"net": {"a.w": ONE, "a.b.w": ONE * 2, "fc.w": ONE, "fc.keep": ONE * 3}}
    flags = "--select net --rename a.=x. --rename a.b.= --drop fc. --rename fc.keep=k"
    assert convert(state, *flags.split(), to=to)[2] == {"x.w": 1, "w": 2, "k": 3}


@pytest.mark.parametrize(
    ("flags", "text"),
    [
        ("--rename a=b", "one name"),
        ("--drop c", "no name begins"),
        ("--rename a", "OLD=NEW"),
        ("--rename a=c --drop a", "given twice"),
    ],
)
def test_a_rule_that_does_not_fit_is_refused(convert, tmp_path, flags, text):
    code, report, _ = convert({"a": ONE, "b": ONE}, *flags.split())
    assert code == 2 and text in report["error"] and not (tmp_path / "out.pt").exists()


def test_what_is_dropped_is_not_read(run, tmp_path):
    torch.save({"a": ONE, "b": torch.full([99], 65, dtype=torch.uint8)}, path := tmp_path / "a.pt")
    path.write_bytes(path.read_bytes().replace(b"A" * 99, b"B" * 99))
    assert run("convert", path, tmp_path / "b.pt")[0] == 1
    assert run("convert", path, tmp_path / "b.pt", "--drop", "b")[0] == 0


def test_in_place_only_what_is_dropped_is_lost(convert):
    state = {"w": ONE, "v": ONE, "rng": (inner := {"array": np.ones(2), "seed": 1})}
    assert convert(state, "--drop", "v", to="in.pt")[0] == 1
    assert convert(state, "--drop", "rng", to="in.pt")[2] == {"w": 1, "v": 1}
    assert convert(state, "--drop", "rng.array", to="in.pt")[2]["rng"] == {"seed": 1}
    assert convert(state | {"again": inner}, "--drop", "rng", to="in.pt")[0] == 1


@pytest.mark.parametrize(
    ("names", "flags", "expected", "said"),
    [
        ("_orig_mod.module.a module._orig_mod.b", "", "a b", "dropped"),
        ("x._orig_mod.a y.0._orig_mod.b", "", "x.a y.0.b", "dropped"),
        ("module.x.module.a module.x.b", "", "x.module.a x.b", "dropped"),
        ("module.a b", "", "module.a b", ""),
        ("x.module.a b", "", "x.module.a b", "--select x.module"),
        ("module.a n_averaged", "", "module.a n_averaged", "AveragedModel"),
        ("_orig_mod.a a", "", "_orig_mod.a a", "one name"),
        ("module.a", "--rename module.=module.", "module.a", ""),
        ("a", "--rename =_orig_mod.", "_orig_mod.a", ""),
        ("module.a.w module.b.w", "--rename module.a.=module.c.", "c.w b.w", "dropped"),
    ],
)
def test_an_export_drops_the_prefixes_of_wrappers(convert, names, flags, expected, said):
    state = {name: ONE * n for n, name in enumerate(names.split())}
    _, report, result = convert(state, *flags.split(), to="out.safetensors")
    assert result == {name: n for n, name in enumerate(expected.split())}
    assert [said in text for text in report["warnings"]] == [True] * bool(said)
    assert list(convert(state)[2]) == list(state)


def test_each_state_dict_loses_its_own_prefix(convert):
    state = {"g": {"module.w": ONE}, "d": {"_orig_mod.w": ONE}}
    assert set(convert(state, to="out.safetensors")[2]) == {"g.w", "d.w"}
