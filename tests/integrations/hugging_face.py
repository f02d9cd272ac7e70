"""Short training runs with Hugging Face's Trainer and Accelerate, which the tests resume too."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import accelerate
import peft
import torch
import transformers

MODEL = "distilbert/distilgpt2"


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
