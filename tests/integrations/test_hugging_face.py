"""Real models: runs that resume under `patch_torch`, and `load_into` beside `from_pretrained`."""

import runpy
import zipfile

import pytest
import torch

import fastmove

from ..into.advised import advised
from ..support import ROOT, assert_same

pytestmark = [pytest.mark.models, pytest.mark.filterwarnings("ignore")]


@pytest.fixture
def libraries():
    from . import hugging_face

    return hugging_face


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


@pytest.mark.parametrize(
    ("name", "kind"),
    [
        ("openai-community/gpt2", "GPT2LMHeadModel"),
        ("google-bert/bert-base-uncased", "BertForMaskedLM"),
        ("google-bert/bert-base-uncased", "BertModel"),
    ],
)
def test_a_file_from_the_hub_loads_as_its_error_advises(name, kind):
    import transformers
    from huggingface_hub import hf_hub_download

    file = hf_hub_download(name, "model.safetensors")
    expected = getattr(transformers, kind).from_pretrained(name)
    model = type(expected)(expected.config)
    assert not fastmove.load_into(model, file, **advised(model, file)).missing_keys
    torch.testing.assert_close(model.state_dict(), expected.state_dict(), rtol=0, atol=0)


def test_pefts_adapter_file_loads_as_its_error_advises(tmp_path):
    import peft

    def adapted():
        torch.manual_seed(0)
        config = peft.LoraConfig(target_modules=["0"], init_lora_weights=False)
        return peft.get_peft_model(torch.nn.Sequential(torch.nn.Linear(4, 4)), config)

    source, model, file = adapted(), adapted(), tmp_path / "adapter_model.safetensors"
    for parameter in source.parameters():
        parameter.data += parameter.requires_grad
    source.save_pretrained(tmp_path)
    assert not fastmove.load_into(model, file, **advised(model, file)).unexpected_keys
    assert_same(model.state_dict(), source.state_dict())


def test_fused_experts_are_left_to_from_pretrained(tmp_path):
    from transformers import MixtralConfig, MixtralForCausalLM

    sizes = {"hidden_size": 32, "intermediate_size": 8, "num_hidden_layers": 2, "vocab_size": 8}
    (model := MixtralForCausalLM(MixtralConfig(**sizes))).save_pretrained(tmp_path)
    with pytest.raises(RuntimeError, match="use from_pretrained") as caught:
        fastmove.load_into(model, tmp_path)
    assert "strict=False" not in str(caught.value)
