"""Pickles GPT-2 on a GPU in a loop in which one dump fails, and loads each without a GPU.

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

EPOCHS = 4
TOKENS = torch.tensor([[464, 2068, 7586, 21831]])


class Agent(fastmove.Module):
    def __init__(self, model: torch.nn.Module) -> None:
        super().__init__()
        self.model = model


def write(folder: Path) -> None:
    model = AutoModelForCausalLM.from_pretrained("openai-community/gpt2").eval()
    for parameter in model.parameters():  # out of the mapped file: alignment affects rounding
        parameter.data = parameter.data.clone()
    scale = model.transformer.ln_f.weight
    scales = [scale.detach() * (1 + epoch) for epoch in range(EPOCHS)]  # in place of training
    logits = []
    for values in scales:
        scale.data.copy_(values)
        logits.append(model(TOKENS).logits.detach())
    fastmove.save(logits, folder / "logits.pt")

    agent, errors = Agent(model).cuda(), []
    for epoch, values in enumerate(scales):
        scale.data.copy_(values)
        try:
            with open("/dev/full" if epoch == 1 else folder / f"{epoch}.pkl", "wb") as file:
                pickle.dump(agent, file)
        except OSError as error:
            errors.append(error)
            print(f"Epoch {epoch} was not saved: {error}", flush=True)
    with open(folder / "model.pkl", "wb") as file:
        fastmove.pickle.dump(model, file)


def read(folder: Path) -> None:
    assert not torch.cuda.is_available()
    logits = fastmove.load(folder / "logits.pt")

    def check(model: torch.nn.Module, epoch: int) -> None:
        assert model.lm_head.weight is model.transformer.wte.weight
        assert torch.equal(model(TOKENS).logits, logits[epoch])

    for epoch in (0, *range(2, EPOCHS)):
        with open(folder / f"{epoch}.pkl", "rb") as file:
            check(pickle.load(file).model, epoch)
    with open(folder / "model.pkl", "rb") as file:
        check(fastmove.pickle.load(file), EPOCHS - 1)
    print("With no GPU, each copy gives its own epoch's logits, and the embedding is still tied.")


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
