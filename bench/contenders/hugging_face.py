"""Real models, which are downloaded: filling one, and the checkpoints of a training run."""

from __future__ import annotations

import contextlib
import mmap
import shutil
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch

import fastmove

from ..equality import check
from ..workloads import Workload, download
from .base import Contender, Step
from .storage import sync


def pretrained(workload: Workload, directory: Path) -> list[Contender]:
    """`load_into` on a model that was built without weights. `from_pretrained` maps its file and
    reads nothing until a weight is used, so each call ends by touching every page."""
    import transformers
    from accelerate import init_empty_weights

    kind, folder = download(workload.name)
    file = Path(folder, "model.safetensors")

    def filled(folder: str) -> torch.nn.Module:
        with init_empty_weights():
            model = kind.from_config(transformers.AutoConfig.from_pretrained(folder))
        fastmove.load_into(model, folder)
        return model

    def touched(load: Callable[[str], torch.nn.Module], _: object) -> torch.nn.Module:
        for weight in (model := load(folder)).parameters():
            weight.detach().view(-1)[:: mmap.PAGESIZE // weight.element_size()].sum()
        return model

    filled(folder)  # so that no imports count towards the peak
    caches = {"cold": partial(sync, file, evict=True), "warm": lambda: len(file.read_bytes())}
    return [
        Contender(
            "ours",  # both, so that each gets all the rounds
            Step(None, name, prepare),
            (Step(f"pretrained-{cache}", name, partial(touched, load)),),
            lambda model: check(model.state_dict(), workload.obj),
        )
        for cache, prepare in caches.items()
        for name, load in (("load_into", filled), ("from_pretrained", kind.from_pretrained))
    ]


def checkpoints(workload: Workload, directory: Path) -> list[Contender]:
    """One checkpoint of the Trainer and of Accelerate, with and without `patch_torch`."""
    from .. import libraries

    folder = directory / "run"
    (trainer := libraries.trainer(folder, False, 1, 100)).train()
    (other := libraries.Accelerated()).step()

    def entry(job: str, save: Callable[[], object], optimizer: Any, name: str) -> Contender:
        def write() -> None:
            with contextlib.nullcontext() if name == "torch" else fastmove.patch_torch():
                save()

        return Contender(
            "peer" if name == "torch" else "ours",
            Step(job, name, write),
            (Step(None, name, lambda _: torch.load(next(folder.rglob("optimizer.*")), mmap=True)),),
            lambda loaded: check(loaded["state"], optimizer.state_dict()["state"]),
            prepare=lambda: shutil.rmtree(folder, ignore_errors=True),
        )

    runs = (
        ("Trainer", partial(trainer._save_checkpoint, trainer.model, None), trainer.optimizer),
        ("Accelerate", partial(other.accelerator.save_state, str(folder)), other.optimizer),
    )
    return [entry(*run, name) for run in runs for name in ("patch_torch", "torch")]
