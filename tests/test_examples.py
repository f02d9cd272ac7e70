"""The examples, and real weights. Tests marked `models` download them."""

import os
import re
import subprocess
import sys

import pytest
import torch
from torch.nn.parallel import DistributedDataParallel

import fastmove

from . import cudasim
from .support import ROOT, assert_same, quiet


def run(name, *arguments, environment=os.environ):
    path = os.pathsep.join(filter(None, (str(ROOT), environment.get("PYTHONPATH"))))
    environment = {**environment, "PYTHONPATH": path}
    command = [sys.executable, ROOT / "examples" / name, *arguments]
    result = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    return result.stdout


@pytest.mark.slow
def test_quickstart():
    assert "came back unchanged" in run("quickstart.py")


@pytest.mark.slow
def test_learner_and_actors():
    assert run("learner_and_actors.py").count("picked up 20 versions") == 2


@pytest.mark.slow
def test_resume_training():
    pytest.importorskip("torchdata")
    assert "Done" in run("resume_training.py")


@pytest.mark.models
def test_gpt2():
    environment = os.environ if torch.cuda.is_available() else cudasim.environment()
    output = run("gpt2.py", "--rounds", "1", environment=environment)
    assert "Epoch 1 was not saved" in output and "still tied" in output
    assert re.search(r"fastmove.save over a file +\d+ ms", output)


@pytest.mark.models
@pytest.mark.parametrize("name", ["openai-community/gpt2", "microsoft/resnet-50"])
def test_real_weights_go_both_ways(tmp_path, name):
    with quiet():
        from transformers import AutoModel

        state = AutoModel.from_pretrained(name).state_dict()
    for save, load in ((fastmove.save, torch.load), (torch.save, fastmove.load)):
        save(state, tmp_path / "weights.pt")
        assert_same(load(tmp_path / "weights.pt", weights_only=True), state)
        (tmp_path / "weights.pt").unlink()


@pytest.mark.models
@pytest.mark.parametrize("name", ["openai-community/gpt2", "microsoft/resnet-50"])
def test_real_weights_go_into_compiled_and_distributed_models(tmp_path, name):
    with quiet():
        from transformers import AutoModel

        source = AutoModel.from_pretrained(name)
        target = AutoModel.from_config(source.config)
        source.save_pretrained(tmp_path / "shards", max_shard_size="40MB")
        store = torch.distributed.HashStore()
        torch.distributed.init_process_group("gloo", store=store, rank=0, world_size=1)
        try:
            wrapped = [torch.compile(DistributedDataParallel(m)) for m in (source, target)]
        finally:
            torch.distributed.destroy_process_group()
    torch.save({"model": wrapped[0].state_dict(), "config": source.config}, tmp_path / "run.pt")
    for model, path, select in ((target, "run.pt", "model"), (wrapped[1], "shards", None)):
        for parameter in target.parameters():
            parameter.data.zero_()
        assert fastmove.load_into(model, tmp_path / path, select=select) == ([], [])
        for ours, theirs in zip(*(m.state_dict().values() for m in (target, source)), strict=True):
            assert ours.equal(theirs)
    halved = fastmove.load(tmp_path / "run.pt", select="model", dtype=torch.bfloat16)
    for ours, theirs in zip(halved.values(), source.bfloat16().state_dict().values(), strict=True):
        assert ours.dtype == theirs.dtype and ours.equal(theirs)
