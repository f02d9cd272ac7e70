"""The commands on a run's folder, and the manual's way from one to `from_pretrained`."""

import contextlib
import math
import os
import shlex

import pytest
import torch
from torch import nn
from torch.optim.swa_utils import AveragedModel

import fastmove
from fastmove.cli import main

from ..support import ROOT, python
from ..test_manual import blocks, process_group


@pytest.fixture(params=["single", "distributed"])
def is_distributed(request, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with process_group() if request.param == "distributed" else contextlib.nullcontext():
        yield request.param == "distributed"


def save_steps(losses):
    with fastmove.Checkpoints("run", keep=None) as checkpoints:
        for step, loss in enumerate(losses, 1):
            checkpoints.save({"model": nn.Linear(2, 2)}, step, loss=loss)
        return [checkpoints.path(step) for step in checkpoints.steps()]


def test_a_runs_steps_are_listed(is_distributed, run, capsys):
    paths = save_steps([2.0, 1.0, math.nan, 0.5])
    assert paths[0].is_dir() == is_distributed
    os.truncate(next(paths[3].glob("*.distcp")) if is_distributed else paths[3], 99)
    code, report = run("inspect", "run")
    assert (code, report["newest"], report["best"]) == (0, 3, 2)
    assert [row["loss"] for row in report["steps"][:3]] == [2, 1, "nan"]
    assert [bool(row["problem"]) for row in report["steps"]] == [False, False, False, True]
    files = paths[0].iterdir() if is_distributed else paths[:1]
    assert report["steps"][0]["bytes"] == sum(file.stat().st_size for file in files)
    main(["inspect", "run"])
    rows = capsys.readouterr().out.splitlines()[2:]
    assert rows[1].endswith("best") and rows[2].endswith("newest") and "unusable" in rows[3]
    assert "name a step" in run("inspect", "run", "--stats")[1]["error"]
    assert run("verify", "run")[0] == 1


@pytest.mark.processes
def test_listing_a_run_imports_no_dcp(is_distributed, tmp_path):
    save_steps([1.0])
    code = """
        import sys
        from fastmove.cli import main
        assert main(["inspect", sys.argv[1]]) == 0
        assert "torch.distributed.checkpoint" not in sys.modules
    """
    python(code, str(tmp_path / "run"), prelude=False)


def test_a_step_cannot_be_renamed_in_place(run, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (step,) = save_steps([1.0])
    assert run("convert", step, step, "--rename", "model=net")[0] == 1


def test_the_manuals_export_opens_with_from_pretrained(is_distributed):
    transformers = pytest.importorskip("transformers")
    sizes = {"vocab_size": 16, "n_positions": 8, "n_embd": 8, "n_layer": 1, "n_head": 2}
    config = transformers.GPT2Config(**sizes, bos_token_id=0, eos_token_id=0)
    model = transformers.GPT2LMHeadModel(config).eval()
    assert model.lm_head.weight is model.transformer.wte.weight
    ema = AveragedModel(model)
    nn.init.normal_(model.lm_head.weight)
    wrapped = nn.parallel.DistributedDataParallel(model) if is_distributed else model
    with fastmove.Checkpoints("run") as checkpoints:
        compiled = torch.compile(wrapped, backend="eager")
        checkpoints.save({"model": compiled, "ema": ema}, 800, loss=1.0)
    for line in blocks(ROOT / "docs" / "command-line.md", "sh")[1].strip().splitlines():
        program, *arguments = shlex.split(line.replace(".pt", "") if is_distributed else line)
        for folder in arguments if program == "mkdir" else ():
            os.mkdir(folder)
        assert program == "mkdir" or main(arguments) == 0, line
    tokens = torch.arange(8)[None]
    for folder, source in (("best", model), ("ema", ema)):
        model.config.save_pretrained(folder)
        opened = transformers.AutoModelForCausalLM.from_pretrained(folder)
        torch.testing.assert_close(opened(tokens).logits, source(tokens).logits)
