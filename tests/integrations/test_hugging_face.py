"""Real runs on distilgpt2 that resume under `patch_torch`, against those that never stopped."""

import zipfile

import pytest
import torch

import fastmove

from ..support import assert_same

pytestmark = [pytest.mark.models, pytest.mark.filterwarnings("ignore")]


@pytest.fixture
def libraries():
    from bench import libraries

    return libraries


def is_ours(path):
    """torch names the zip's folder after the file."""
    with zipfile.ZipFile(path) as archive:
        return archive.namelist()[0].startswith("archive/")


@pytest.mark.parametrize("lora", [False, True], ids=["full", "lora"])
def test_trainer(libraries, tmp_path, lora):
    (straight := libraries.trainer(tmp_path / "straight", lora, 4, 100)).train()
    checkpoint = tmp_path / "first" / "checkpoint-3"
    with fastmove.patch_torch():
        libraries.trainer(checkpoint.parent, lora, 4, 3).train()
        (resumed := libraries.trainer(tmp_path / "second", lora, 4, 100)).train(str(checkpoint))
    assert_same(resumed.model.state_dict(), straight.model.state_dict())
    names = "optimizer.pt", "scheduler.pt", "rng_state.pth", "training_args.bin"
    assert all(is_ours(checkpoint / name) for name in names)
    assert torch.load(checkpoint / "optimizer.pt")["state"][0]["step"] == 3


def test_accelerate(libraries, tmp_path):
    (straight := libraries.Accelerated()).step()
    with fastmove.patch_torch():
        straight.accelerator.save_state(tmp_path)
        straight.step()
        (resumed := libraries.Accelerated()).accelerator.load_state(tmp_path)
        resumed.step()
    assert_same(resumed.model.state_dict(), straight.model.state_dict())
    assert is_ours(tmp_path / "optimizer.bin")
