"""Builds SmolLM2-135M and whisper-tiny without weights, and fills them from their own folders.

It needs transformers and accelerate, and downloads the models.
"""

import torch
from accelerate import init_empty_weights
from huggingface_hub import snapshot_download
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForSpeechSeq2Seq

import fastmove

TOKENS = torch.tensor([[504, 2365, 6354, 16438]])
SOUND = torch.randn(1, 80, 3000, generator=torch.Generator().manual_seed(0))
MODELS = {
    "HuggingFaceTB/SmolLM2-135M": (AutoModelForCausalLM, {"input_ids": TOKENS}),
    "openai/whisper-tiny": (
        AutoModelForSpeechSeq2Seq,
        {"input_features": SOUND, "decoder_input_ids": TOKENS},
    ),
}

for name, (kind, inputs) in MODELS.items():
    folder = snapshot_download(name, allow_patterns=["*config.json", "model.safetensors"])
    with init_empty_weights():
        model = kind.from_config(AutoConfig.from_pretrained(folder)).eval()
    fastmove.load_into(model, folder)

    expected = kind.from_pretrained(folder)
    for parameter in expected.parameters():  # out of the mapped file: alignment affects rounding
        parameter.data = parameter.data.clone()
    with torch.no_grad():
        assert torch.equal(model(**inputs).logits, expected(**inputs).logits)
    assert model.get_output_embeddings().weight is model.get_input_embeddings().weight
    print(f"{name} gives the same logits as with from_pretrained, and its embedding is tied.")
