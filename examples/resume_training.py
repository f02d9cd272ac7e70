"""A run that can be killed at any moment, and ends with the same weights when it is started again.

    python examples/resume_training.py runs/a

It needs `pip install torchdata`, for a loader that remembers its position.
"""

import hashlib
import sys
import tempfile

import torch
from torch import nn
from torchdata.stateful_dataloader import StatefulDataLoader

import fastmove

STEPS, ACCUMULATED, SAVE_EVERY = 200, 3, 4  # so most saves fall inside an accumulation


def train(folder: str) -> None:
    torch.manual_seed(0)
    inputs = torch.randn(104, 16)
    data = torch.utils.data.TensorDataset(inputs, inputs.sum(1, keepdim=True))
    loader = StatefulDataLoader(data, batch_size=8, shuffle=True)
    model = nn.Sequential(nn.Linear(16, 64), nn.Dropout(0.2), nn.ReLU(), nn.Linear(64, 1))
    optimizer = torch.optim.AdamW(model.parameters(), 0.01)
    scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda n: 0.98**n)
    scaler = torch.amp.GradScaler("cpu", growth_interval=5)
    state = {
        "model": model,
        "optimizer": optimizer,
        "scheduler": scheduler,
        "scaler": scaler,
        "loader": loader,
    }

    with fastmove.Checkpoints(folder, keep=3) as checkpoints:
        start = checkpoints.restore(state) or 0
        print(f"Starting after step {start}.", flush=True)
        batches = (batch for _ in range(STEPS) for batch in loader)
        for step, (x, y) in zip(range(start + 1, STEPS + 1), batches):
            scaler.scale((model(x) - y).square().mean() / ACCUMULATED).backward()
            if step % ACCUMULATED == 0:
                scaler.step(optimizer)
                scaler.update()
                optimizer.zero_grad()
                scheduler.step()
            stopping = checkpoints.preempted
            if stopping or step % SAVE_EVERY == 0:
                checkpoints.save(state, step)
            if stopping:
                print(f"Preempted after step {step}.")
                return

    weights = repr([parameter.tolist() for parameter in model.parameters()])
    print(f"Done. The weights' hash is {hashlib.sha256(weights.encode()).hexdigest()[:16]}.")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        train(sys.argv[1] if len(sys.argv) > 1 else scratch)
