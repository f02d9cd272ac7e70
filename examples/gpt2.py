"""Saves GPT-2 from a GPU in three ways, loads each without a GPU, and times the CPU path.

The ways are plain pickle, in a loop in which one dump fails; `fastmove.pickle`; and `fastmove.save`
over the model's own earlier file.

It needs transformers, and downloads the model. Without a GPU, run it on simulated devices:

    python -m tests.cudasim python examples/gpt2.py
"""

import argparse
import os
import pickle
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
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
        if epoch in (0, EPOCHS - 1):
            fastmove.save(agent, folder / "latest.pt")
    with open(folder / "agent.pkl", "wb") as file:
        fastmove.pickle.dump(agent, file)


def read(folder: Path) -> Agent:
    assert not torch.cuda.is_available()
    logits = fastmove.load(folder / "logits.pt")

    def check(agent: Agent, epoch: int) -> None:
        model = agent.model
        assert model.lm_head.weight is model.transformer.wte.weight
        assert torch.equal(model(TOKENS).logits, logits[epoch])

    for epoch in (0, *range(2, EPOCHS)):
        with open(folder / f"{epoch}.pkl", "rb") as file:
            check(pickle.load(file), epoch)
    with open(folder / "agent.pkl", "rb") as file:
        check(fastmove.pickle.load(file), EPOCHS - 1)
    check(agent := fastmove.load(folder / "latest.pt", weights_only=False), EPOCHS - 1)
    print("With no GPU, each copy gives its own epoch's logits, and the embedding is still tied.")
    return agent


def milliseconds(job: Callable[[], object]) -> float:
    start = time.perf_counter()
    job()
    return (time.perf_counter() - start) * 1000


def time_on_cpu(agent: Agent, folder: Path, rounds: int) -> None:
    """Stock pickle and torch get the inner model, which has no mixin."""
    model, ours, theirs = agent.model, folder / "latest.pt", folder / "stock.pt"
    stock, mixed, record = pickle.dumps(model), pickle.dumps(agent), fastmove.pickle.dumps(agent)

    def save_with_torch() -> None:
        torch.save(model, folder / "stock.tmp")
        os.replace(folder / "stock.tmp", theirs)

    save_with_torch()  # so that each timed save replaces a file
    jobs = {
        "pickle.dumps, stock": lambda: pickle.dumps(model),
        "pickle.dumps, in a fastmove.Module": lambda: pickle.dumps(agent),
        "fastmove.pickle.dumps": lambda: fastmove.pickle.dumps(agent),
        "pickle.loads, stock": lambda: pickle.loads(stock),
        "pickle.loads, in a fastmove.Module": lambda: pickle.loads(mixed),
        "fastmove.pickle.loads": lambda: fastmove.pickle.loads(record),
        "torch.save and os.replace over a file": save_with_torch,
        "fastmove.save over a file": lambda: fastmove.save(agent, ours),
        "torch.load": lambda: torch.load(theirs, weights_only=False),
        "fastmove.load": lambda: fastmove.load(ours, weights_only=False),
    }
    # In turns, so that a busy moment of the machine does not fall on one job alone.
    times = [[milliseconds(job) for job in jobs.values()] for _ in range(rounds)]
    print(f"On the CPU, {len(record) / 2**20:.0f} MiB, the median of {rounds}:")
    for name, samples in zip(jobs, zip(*times)):
        print(f"  {name:<40}{statistics.median(samples):6.0f} ms")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--rounds", type=int, default=5, help="how often to time each job")
    parser.add_argument("--read", type=Path, help=argparse.SUPPRESS)  # for the second process
    arguments = parser.parse_args()
    if arguments.read:
        time_on_cpu(read(arguments.read), arguments.read, arguments.rounds)
        return
    if not torch.cuda.is_available():
        sys.exit(__doc__)
    with tempfile.TemporaryDirectory() as folder:
        write(Path(folder))
        no_gpu = {**os.environ, "CUDA_VISIBLE_DEVICES": ""}
        command = [sys.executable, __file__, "--read", folder, "--rounds", str(arguments.rounds)]
        subprocess.run(command, env=no_gpu, check=True)


if __name__ == "__main__":
    main()
