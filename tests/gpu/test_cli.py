"""The command line with CUDA devices."""

import json
import pickle

import pytest
import torch

import fastmove
from fastmove.cli import doctor, main

from .. import cudasim


@pytest.fixture(autouse=True)
def brief(monkeypatch):
    monkeypatch.setattr(doctor, "_TIMING_SECONDS", 0)


@pytest.mark.parametrize("copy", ["batch", "loop", "torch"])
def test_doctor_tries_each_device(copy, tune, capsys):
    tune(copy=copy)
    assert main(["doctor", "--json"]) == 0
    report = json.loads(capsys.readouterr().out)
    assert report["copy_path"] == copy, report["copy_reason"]
    assert len(report["devices"]) == 1 + torch.cuda.device_count()
    for device in report["devices"][1:]:
        assert device["simulated"] == cudasim.is_active() == (device["speed"] is None)
    assert ("speed is not measured" in "\n".join(doctor.lines(report))) == cudasim.is_active()


@pytest.mark.parametrize("dump", [fastmove.save, fastmove.pickle.dump, pickle.dump])
def test_inspect_gives_the_saved_device_and_convert_the_cpu(dump, tmp_path, capsys):
    with open(tmp_path / "file", "wb") as file:
        dump({"weight": torch.ones(4).cuda()}, file)
    assert main(["inspect", "--json", str(tmp_path / "file")]) == 0
    assert json.loads(capsys.readouterr().out)["tensors"][0]["device"] == "cuda:0"
    assert main(["convert", str(tmp_path / "file"), str(tmp_path / "out.pt")]) == 0
    assert torch.equal(torch.load(tmp_path / "out.pt")["weight"], torch.ones(4))
