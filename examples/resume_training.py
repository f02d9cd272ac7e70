"""Saves a whole trainer in the background, mid-run, and resumes it bit for bit."""

import tempfile
from pathlib import Path

import torch

import fastmove


class Trainer(fastmove.Relocatable):
    def __init__(self) -> None:
        self.model = torch.nn.Linear(8, 1)
        self.optimizer = torch.optim.AdamW(self.model.parameters())
        self.scheduler = torch.optim.lr_scheduler.OneCycleLR(self.optimizer, 0.1, total_steps=20)
        self.data = torch.Generator().manual_seed(0)

    def step(self) -> float:
        batch = torch.randn(32, 8, generator=self.data)
        loss = (self.model(batch) - batch.sum(1, keepdim=True)).square().mean()
        self.optimizer.zero_grad()
        loss.backward()
        self.optimizer.step()
        self.scheduler.step()
        return loss.item()


def main() -> None:
    trainer = Trainer()
    for _ in range(10):
        trainer.step()
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "trainer.pt"
        saving = fastmove.save_async(trainer, path)
        losses = [trainer.step() for _ in range(9)]  # training goes on meanwhile
        saving.result()
        resumed = fastmove.load(path, weights_only=False)
    assert [resumed.step() for _ in range(9)] == losses
    print(f"The resumed run matches, down to its last loss of {losses[-1]:.6f}.")


if __name__ == "__main__":
    main()
