"""Times the checkpoints of Hugging Face's Trainer and Accelerate, with and without `patch_torch`.

    ./dev run python -m bench.libraries

It downloads distilgpt2. tests/integrations/test_hugging_face.py resumes the same runs.
"""

from __future__ import annotations

import contextlib
import functools
import os
import random
import shutil
import statistics
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from timeit import default_timer
from typing import Any

import accelerate
import peft
import torch
import transformers

import fastmove

MODEL = "distilbert/distilgpt2"
ROUNDS = 7


def model(lora: bool = False) -> Any:
    transformers.set_seed(0)
    net = transformers.AutoModelForCausalLM.from_pretrained(MODEL).train()
    config = peft.LoraConfig(task_type="CAUSAL_LM", fan_in_fan_out=True, lora_dropout=0.1)
    return peft.get_peft_model(net, config) if lora else net


def trainer(folder: Path, lora: bool, steps: int, save_steps: int) -> transformers.Trainer:
    rows = torch.randint(50_000, (16, 16), generator=torch.Generator().manual_seed(0))
    arguments = transformers.TrainingArguments(
        str(folder),
        max_steps=steps,
        save_steps=save_steps,
        per_device_train_batch_size=2,
        use_cpu=True,
        report_to=[],
        disable_tqdm=True,
    )
    data = [{"input_ids": row, "labels": row} for row in rows]
    return transformers.Trainer(model(lora), arguments, train_dataset=data)


class Accelerated:
    def __init__(self) -> None:
        self.accelerator, net = accelerate.Accelerator(cpu=True), model()
        optimizer = torch.optim.AdamW(net.parameters(), 1e-4)
        scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 0.9**step)
        prepared = self.accelerator.prepare(net, optimizer, scheduler)
        self.model, self.optimizer, self.scheduler = prepared

    def step(self) -> None:
        rows = torch.randint(50_000, (2, 16))
        self.accelerator.backward(self.model(rows, labels=rows).loss)
        self.optimizer.step()
        self.scheduler.step()
        self.optimizer.zero_grad()


def _cases(folder: Path) -> Iterator[tuple[str, Callable[[], object]]]:
    for lora in (False, True):
        (run := trainer(folder, lora, 1, 100)).train()
        save = functools.partial(run._save_checkpoint, run.model, None)
        yield "Trainer, LoRA" if lora else "Trainer, full", save
    (other := Accelerated()).step()
    yield "Accelerate", functools.partial(other.accelerator.save_state, str(folder))


def main() -> None:
    order, rows = random.Random(0), []
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch, "run")
        for name, save in _cases(folder):
            seconds: dict[bool, list[float]] = {False: [], True: []}
            for patched in (p for _ in range(1 + ROUNDS) for p in order.sample([False, True], 2)):
                shutil.rmtree(folder, ignore_errors=True)
                os.sync()
                with fastmove.patch_torch() if patched else contextlib.nullcontext():
                    start = default_timer()
                    save()
                    seconds[patched].append(default_timer() - start)
            stock, ours = (1000 * statistics.median(times[1:]) for times in seconds.values())
            size = sum(path.stat().st_size for path in folder.rglob("*")) / 1e6
            rows.append(f"| {name} | {size:,.0f} MB | {stock:,.0f} ms | {ours:,.0f} ms |")
    print("| Checkpoint | Size | torch | `patch_torch()` |", "| --- " * 4 + "|", *rows, sep="\n")


if __name__ == "__main__":
    main()
