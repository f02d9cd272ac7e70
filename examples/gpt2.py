"""Pickles GPT-2 on a GPU, and gets its logits in a process that has none.

It needs transformers, and downloads the model. Without a GPU, run it on simulated devices:

    python -m tests.cudasim python examples/gpt2.py
"""

import os
import pickle
import subprocess
import sys
import tempfile
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM

import fastmove

TOKENS = torch.tensor([[464, 2068, 7586, 21831]])


class Agent(fastmove.Module):
    def __init__(self, model: torch.nn.Module) -> None:
        super().__init__()
        self.model = model


def write(folder: Path) -> None:
    model = AutoModelForCausalLM.from_pretrained("openai-community/gpt2").eval()
    for parameter in model.parameters():  # out of the mapped file: alignment affects rounding
        parameter.data = parameter.data.clone()
    fastmove.save(model(TOKENS).logits.detach(), folder / "logits.pt")
    model.cuda()
    with open(folder / "model.pkl", "wb") as file:
        fastmove.pickle.dump(model, file)
    with open(folder / "agent.pkl", "wb") as file:
        pickle.dump(Agent(model), file)


def read(folder: Path) -> None:
    assert not torch.cuda.is_available()
    with open(folder / "model.pkl", "rb") as first, open(folder / "agent.pkl", "rb") as second:
        models = fastmove.pickle.load(first), pickle.load(second).model
    for model in models:
        assert model.lm_head.weight is model.transformer.wte.weight
        assert torch.equal(model(TOKENS).logits, fastmove.load(folder / "logits.pt"))
    print("With no GPU, both copies give the original's logits, and the embedding is still tied.")


def main() -> None:
    if len(sys.argv) > 1:
        read(Path(sys.argv[1]))
        return
    if not torch.cuda.is_available():
        sys.exit(__doc__)
    with tempfile.TemporaryDirectory() as folder:
        write(Path(folder))
        no_gpu = {**os.environ, "CUDA_VISIBLE_DEVICES": ""}
        subprocess.run([sys.executable, __file__, folder], env=no_gpu, check=True)


if __name__ == "__main__":
    main()
