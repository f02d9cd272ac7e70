"""`fastmove verify` on folders."""

import io
import os

import numpy as np
import pytest
import safetensors.torch
import torch

import fastmove

from .test_cli import MARK, Net, saved

GOOD = saved(torch.save, Net().state_dict())
POINTER = b"version https://git-lfs.github.com/spec/v1\n"


def others():
    np.savez(arrays := io.BytesIO(), np.ones(2))
    return {
        "README.md": b"Notes",
        "config.json": b"{}",
        "merges.txt": b"",
        "spiece.model": POINTER,
        "train.bin": b"\x80\0" * 99,
        "arrays.npz": arrays.getvalue(),
        "events.out.tfevents.1": b"\x18" + bytes(7) + b"{abc",
    }


@pytest.mark.parametrize("protocol", range(6))
def test_a_record_is_found_by_its_bytes_at_every_protocol(run, put, tmp_path, protocol):
    put(fastmove.pickle.dumps(torch.ones(4), protocol)[:-9], "cut")
    put(GOOD, "whole.pt")
    code, report = run("verify", tmp_path)
    assert (code, len(report["files"]), report["skipped"]) == (1, 2, [])


def test_checkpoints_are_found_in_order_and_the_rest_passed_over(run, put, tmp_path):
    (tmp_path / "b").mkdir()
    (tmp_path / "b/loop").symlink_to(tmp_path)
    (tmp_path / "link.bin").symlink_to(put(GOOD, "c.pt"))
    os.mkfifo(tmp_path / "pipe")
    put(GOOD, "b/last")
    put(safetensors.torch.save({"a": torch.ones(1)}), "a")
    for name, data in others().items():
        put(data, name)
    code, report = run("verify", tmp_path)
    names = [os.path.relpath(file["path"], tmp_path) for file in report["files"]]
    assert (code, names) == (0, ["a", "b/last", "c.pt", "link.bin"])
    assert len(report["skipped"]) == len(others()) + 1
    assert run("verify", tmp_path / "README.md")[0] == 1


BAD = {
    "empty.pt": b"",
    "empty.bin": b"",
    "pointer.safetensors": POINTER,
    "pointer.bin": POINTER,
    "pytorch_model.bin": bytes(99),
    "cut": GOOD[:200],
    "flipped": GOOD.replace(MARK, bytes(64), 1),
}


@pytest.mark.parametrize("name", BAD)
def test_a_bad_checkpoint_still_fails(name, run, put, tmp_path):
    put(GOOD, "z.pt")
    put(BAD[name], name)
    code, report = run("verify", tmp_path)
    assert code == 1 and [file["ok"] for file in report["files"]] == [False, True]


def test_a_folder_with_no_checkpoint_fails(run, put, tmp_path):
    put(b"{}", "config.json")
    code, report = run("verify", tmp_path)
    assert code == 2 and "no checkpoint" in report["files"][0]["error"]
