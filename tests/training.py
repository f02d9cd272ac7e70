"""A small trainer, with every scheduler that torch has."""

import functools

import torch
from torch import nn
from torch.optim import lr_scheduler as lr
from torch.optim.swa_utils import SWALR

import fastmove


def decay(step, rate=0.9):
    return rate**step


class Counting:
    def __init__(self):
        self.calls = 0

    def __call__(self, step):
        self.calls += 1
        return 1 - 0.01 * self.calls


SCHEDULERS = {
    "LambdaLR": lambda o: lr.LambdaLR(o, decay),
    "LambdaLR-partial": lambda o: lr.LambdaLR(o, functools.partial(decay, rate=0.8)),
    "MultiplicativeLR": lambda o: lr.MultiplicativeLR(o, Counting()),
    "StepLR": lambda o: lr.StepLR(o, 2),
    "MultiStepLR": lambda o: lr.MultiStepLR(o, [2, 6]),
    "ConstantLR": lambda o: lr.ConstantLR(o),
    "LinearLR": lambda o: lr.LinearLR(o),
    "ExponentialLR": lambda o: lr.ExponentialLR(o, 0.9),
    "PolynomialLR": lambda o: lr.PolynomialLR(o, 9),
    "CosineAnnealingLR": lambda o: lr.CosineAnnealingLR(o, 6),
    "CosineAnnealingWarmRestarts": lambda o: lr.CosineAnnealingWarmRestarts(o, 3, 2),
    "CyclicLR": lambda o: lr.CyclicLR(o, 0.01, 0.1, 3, mode="exp_range", gamma=0.9),
    "OneCycleLR": lambda o: lr.OneCycleLR(o, 0.1, 20),
    "ReduceLROnPlateau": lambda o: lr.ReduceLROnPlateau(o, patience=0),
    "SequentialLR": lambda o: lr.SequentialLR(o, [lr.LinearLR(o), lr.LambdaLR(o, decay)], [6]),
    "ChainedScheduler": lambda o: lr.ChainedScheduler([lr.ConstantLR(o), lr.StepLR(o, 2)]),
    "SWALR": lambda o: SWALR(o, 0.05, anneal_epochs=6),
}


class Trainer(fastmove.Relocatable):
    def __init__(self, schedule):
        self.model = nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Linear(8, 1))
        self.optimizer = torch.optim.AdamW(self.model.parameters(), lr=0.05)
        self.scheduler = schedule(self.optimizer)
        self.scaler = torch.amp.GradScaler("cpu", growth_interval=3)
        self.data = torch.Generator().manual_seed(1)
        self.device = torch.device("cpu")

    def train(self, steps):
        history = []
        for _ in range(steps):
            batch = torch.randn(16, 4, generator=self.data).to(self.device)
            loss = (self.model(batch) - batch.sum(1, keepdim=True)).square().mean()
            self.optimizer.zero_grad()
            self.scaler.scale(loss).backward()
            self.scaler.step(self.optimizer)
            self.scaler.update()
            plateau = isinstance(self.scheduler, lr.ReduceLROnPlateau)
            self.scheduler.step(*[loss.item()] * plateau)
            rate = self.optimizer.param_groups[0]["lr"]
            history.append((loss.item(), rate, self.scaler.get_scale()))
        return history
