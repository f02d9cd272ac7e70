"""What `fastmove inspect` shows besides tensors, and `--select`."""

import argparse
import json
import pickle

import numpy as np
import pytest
import torch
from torch import nn

from fastmove.cli import main

from .test_cli import WRITERS, Net, saved


@pytest.mark.parametrize("writer", ["torch", "legacy", "record", "stock-0", "portable-5"])
def test_values_arrays_keys_and_globals(writer, run, put):
    state = {"model": Net(), "step": 7, "best": float("inf"), "args": argparse.Namespace(lr=0.1)}
    state |= {"done": True, "history": list(range(99)), "score": np.float64(0.5)}
    state |= {"more": {"array": np.ones((2, 3), "f4"), "column": torch.ones(10, 10)[:, 0]}}
    code, report = run("inspect", put(WRITERS[writer][0](state)))
    values = {row["name"]: row["value"] for row in report["values"]}
    assert code == 0 and values.pop("done") is True
    assert values == {"step": 7, "best": "inf", "args.lr": 0.1, "score": 0.5}
    array = {"name": "more.array", "dtype": "float32", "shape": [2, 3], "bytes": 24}
    assert report["arrays"] == [array] and report["unreached_bytes"] == 360
    assert [list(key.values()) for key in report["keys"]] == [["model", 3, 6144], ["more", 1, 424]]
    assert {"argparse.Namespace", f"{Net.__module__}.Net"} <= set(report["globals"])


def test_a_large_optimizer_stays_readable(put, capsys):
    parameters = [nn.Parameter(torch.ones(2)) for _ in range(300)]
    optimizer = torch.optim.Adam(parameters, lr=0.25)
    sum(parameters).sum().backward()
    optimizer.step()
    path = put(saved(torch.save, {"optimizer": optimizer.state_dict(), "note": "\x1b[2J"}))
    assert main(["inspect", path]) == 0
    lines = [" ".join(line.split()) for line in capsys.readouterr().out.splitlines()]
    assert len(lines) < 40 and r"note '\x1b[2J'" in lines
    assert "optimizer.state.*.exp_avg float32 300 tensors cpu 2.3 KiB" in lines
    assert "optimizer.param_groups.0.lr 0.25" in lines
    assert main(["inspect", path, "--json"]) == 0
    assert len(json.loads(capsys.readouterr().out)["tensors"]) == 900


@pytest.mark.parametrize(
    ("keys", "length"),
    [("a.b", 1), ("a b", 2), ("a.b.c", 3), ("a.0.1", 4), ("a 0 -1", 4), ("net.layer.weight", 32)],
)
def test_select(keys, length, run, put):
    inner = {"b": torch.ones(2), "b.c": torch.ones(3), 0: [None, torch.ones(4)]}
    path = put(pickle.dumps({"a": inner, "a.b": torch.ones(1), "net": Net()}))
    _, report = run("inspect", path, *(f"--select={key}" for key in keys.split()))
    assert [row["shape"][0] for row in report["tensors"]] == [length]


def test_a_missing_key_lists_what_is_there(run, put):
    code, report = run("inspect", put(pickle.dumps({"a": {"x.y": 1, 2: 3}})), "--select", "a.z")
    assert code == 2 and "no 'z' in a, which has: x.y, 2." in report["error"]
