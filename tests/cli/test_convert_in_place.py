"""`convert` onto its own input loses nothing, and a safetensors file keeps its tag."""

import collections
import io
import os
import pickle
import zipfile

import fsspec
import numpy as np
import pytest
import safetensors.torch
import torch
from torch import nn

import fastmove

from ..test_load import saved

ONE = {"w": torch.ones(2)}
WITH_CLASS = saved(ONE | {"settings": {"activation": nn.GELU}})
FLAX = safetensors.torch.save(ONE, {"format": "flax"})


def with_notes():
    with zipfile.ZipFile(file := io.BytesIO(saved(ONE, fastmove.save)), "a") as archive:
        archive.writestr("archive/notes.txt", "keep")
    return file.getvalue()


LOSSES = {
    "settings.activation": WITH_CLASS,
    "steps.1": saved(ONE | {"steps": [1, print]}),
    "defaultdict": saved(ONE | {"log": collections.defaultdict(list)}),
    "best is a NumPy scalar": saved(ONE | {"best": np.float32(0.5)}),
    "NumPy scalar": saved(ONE | {"classes": {np.int64(3): "cat"}}),
    "several pickles": pickle.dumps(ONE) * 2,
    "more follows": saved(ONE, _use_new_zipfile_serialization=False) * 2,
    "notes.txt": with_notes(),
    "__metadata__": FLAX,
}


@pytest.mark.parametrize("cause", LOSSES)
def test_what_would_be_lost_is_named(cause, run, put, tmp_path):
    path = put(LOSSES[cause], "a.pt")
    code, report = run("convert", path, path)
    assert code == 1 and cause in report["error"] and "another path" in report["error"]
    assert (tmp_path / "a.pt").read_bytes() == LOSSES[cause]
    assert run("convert", path, tmp_path / "b.pt")[0] == 0


@pytest.mark.parametrize("zipped", [True, False])
def test_a_file_that_loses_nothing_is_replaced(zipped, run, put):
    path = put(saved(ONE, _use_new_zipfile_serialization=zipped), "a.pt")
    assert run("convert", path, path, "--dtype", "half")[0] == 0
    assert torch.load(path)["w"].dtype == torch.half


def test_a_zip_under_the_other_formats_name_is_not_flattened(run, put):
    path = put(saved({"model": ONE}), "a.safetensors")
    assert "nesting" in run("convert", path, path)[1]["error"]


@pytest.mark.parametrize(
    "name", ["./a.pt", "link.pt", "hard.pt", "file://{}/a.pt", "simplecache::file://{}/a.pt"]
)
def test_another_name_for_the_file(name, run, put, tmp_path, monkeypatch):
    path, other = put(WITH_CLASS, "a.pt"), name.format(tmp_path)
    monkeypatch.chdir(tmp_path)
    os.symlink(path, "link.pt")
    os.link(path, "hard.pt")
    for pair in (path, other), (other, path):
        assert "another path" in run("convert", *pair)[1]["error"]
    assert (tmp_path / "a.pt").read_bytes() == WITH_CLASS


@pytest.mark.parametrize("name", ["memory:///{}/a.pt", "simplecache::memory://{}/a.pt"])
def test_another_url_for_the_object(name, run, tmp_path):
    memory, url = fsspec.filesystem("memory"), f"memory://{tmp_path.name}/a.pt"
    memory.pipe_file(url, WITH_CLASS)
    assert "another path" in run("convert", url, name.format(tmp_path.name))[1]["error"]
    assert memory.cat_file(url) == WITH_CLASS
    assert run("convert", url, f"{url}.pt")[0] == 0


def test_a_step_of_a_run_keeps_its_header(run, tmp_path):
    with fastmove.Checkpoints(tmp_path) as checkpoints:
        checkpoints.save({"model": nn.Linear(2, 2)}, 1, loss=0.1)
    path = checkpoints.path(1)
    assert "header" in run("convert", path, path, "--select", "model")[1]["error"]
    assert fastmove.Checkpoints(tmp_path).best() == 1


@pytest.mark.parametrize("flags", [[], ["--select", "w"]], ids=["whole", "part"])
@pytest.mark.parametrize("output", ["a.safetensors", "b.safetensors"])
def test_another_frameworks_tag_stays(flags, output, run, put, tmp_path):
    assert run("convert", put(FLAX, "a.safetensors"), tmp_path / output, *flags)[0] == 0
    with safetensors.safe_open(tmp_path / output, "pt") as file:
        assert file.metadata() == {"format": "flax"}
