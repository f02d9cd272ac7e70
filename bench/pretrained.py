"""Times `load_into` on a model that was built without weights, beside `from_pretrained`.

    ./dev run python -m bench.pretrained

It downloads SmolLM2-135M and whisper-tiny. `from_pretrained` maps its file and reads nothing until
a weight is used, so each call ends by touching every page of the weights.
"""

from __future__ import annotations

import mmap
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
import transformers
from accelerate import init_empty_weights
from huggingface_hub import snapshot_download

import fastmove

from .contenders.base import Contender, Step
from .contenders.storage import sync
from .equality import WrongResultError
from .measure import race
from .plans import PLANS

MODELS = {
    "HuggingFaceTB/SmolLM2-135M": transformers.AutoModelForCausalLM,
    "openai/whisper-tiny": transformers.AutoModelForSpeechSeq2Seq,
}


def _filled(kind: Any, folder: str) -> torch.nn.Module:
    with init_empty_weights():
        model = kind.from_config(transformers.AutoConfig.from_pretrained(folder))
    fastmove.load_into(model, folder)
    return model


def _touched(load: Callable[[], torch.nn.Module], _: object) -> torch.nn.Module:
    for weight in (model := load()).parameters():
        weight.detach().view(-1)[:: mmap.PAGESIZE // weight.element_size()].sum()
    return model


def _contenders(kind: Any, folder: str, file: Path) -> Iterator[Contender]:
    # Copied, since the kernel does not drop the pages of a file that is mapped.
    expected = {k: v.clone() for k, v in kind.from_pretrained(folder).state_dict().items()}

    def check(model: torch.nn.Module) -> None:
        if not all(torch.equal(v, expected[k]) for k, v in model.state_dict().items()):
            raise WrongResultError("the weights differ from from_pretrained's")

    loads = {"from_pretrained": kind.from_pretrained, "load_into": partial(_filled, kind)}
    caches = {"cold": partial(sync, file, evict=True), "warm": lambda: len(file.read_bytes())}
    for job, prepare in caches.items():
        for name, load in loads.items():
            read = Step(job, name, partial(_touched, partial(load, folder)))
            yield Contender("ours", Step(None, name, prepare), (read,), check)


def main() -> None:
    transformers.logging.disable_progress_bar()
    rows = ["| Model | File | Cache | `from_pretrained` | `load_into` |", "| --- " * 5 + "|"]
    for name, kind in MODELS.items():
        folder = snapshot_download(name, allow_patterns=["*config.json", "model.safetensors"])
        size = (file := Path(folder, "model.safetensors")).stat().st_size
        _filled(kind, folder)  # so that no imports count towards the peak
        plan = replace(PLANS["full"], rounds=7)
        for job, entries in race(list(_contenders(kind, folder, file)), plan, False, size).items():
            cells = (
                f"{entry['median_s'] * 1000:,.0f} ms, {entry['host_peak_bytes'] / 1e6:,.0f} MB"
                for entry in entries
            )
            rows.append(f"| {name} | {size / 1e6:,.0f} MB | {job} | {' | '.join(cells)} |")
    print(*rows, sep="\n")


if __name__ == "__main__":
    main()
