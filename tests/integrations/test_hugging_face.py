"""Real models: runs that resume under `patch_torch`, and `load_into` beside `from_pretrained`."""

import runpy
import zipfile

import pytest
import torch

import fastmove

from ..support import ROOT, assert_same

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


def test_models_without_weights_give_the_outputs_of_from_pretrained(capsys):
    runpy.run_path(str(ROOT / "examples" / "pretrained.py"), run_name="__main__")
    assert capsys.readouterr().out.count("the same logits") == 2


def test_the_advice_for_gpt2s_own_file_works():
    from accelerate import init_empty_weights
    from huggingface_hub import hf_hub_download
    from transformers import GPT2LMHeadModel

    file = hf_hub_download("openai-community/gpt2", "model.safetensors")
    expected = GPT2LMHeadModel.from_pretrained("openai-community/gpt2")
    with init_empty_weights():
        model = GPT2LMHeadModel(expected.config)
    with pytest.raises(RuntimeError, match=r"(?s)model\.transformer.*tie_weights.*strict=False"):
        fastmove.load_into(model, file)
    fastmove.load_into(model.transformer, file, strict=False)
    model.tie_weights()
    torch.testing.assert_close(model.state_dict(), expected.state_dict(), rtol=0, atol=0)
