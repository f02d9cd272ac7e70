"""The examples of the README and the manual run, and its links and names are complete.

Each page's Python blocks run in order, in one namespace and an empty folder, as a reader would
paste them. `given` holds what the examples take for granted.
"""

import contextlib
import pickle
import queue
import re
import shlex
import threading
import warnings
from collections import OrderedDict

import pytest
import torch
import torch.distributed as dist
from torch import nn

import fastmove
from fastmove.cli import main

from .support import ROOT, SAMPLES

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]

# A text that only one block has, and why that block cannot run here.
NOT_RUN = {
    "s3://bucket": "it needs a bucket, which tests/files/test_urls.py has",
    "init_empty_weights": "it needs a download, and examples/pretrained.py runs the same lines",
}
# The warnings that a page's examples are meant to give.
EXPECTED_WARNINGS = {"state-rules.md": "lr_lambda"}


def blocks(page, language):
    """Each is preceded by enough empty lines that a traceback gives its line in the page."""
    text = page.read_text(encoding="utf-8")
    found = re.finditer(rf"^ *```{language}\n(.*?)^ *```", text, re.DOTALL | re.MULTILINE)
    return ["\n" * text.count("\n", 0, match.start(1)) + match[1] for match in found]


@pytest.fixture
def given(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    model = nn.Sequential(OrderedDict(body=nn.Linear(4, 4), head=nn.Linear(4, 1)))
    optimizer = torch.optim.SGD(model.parameters(), 0.01, momentum=0.9)
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 10)
    batch = torch.randn(2, 4)

    def train():
        model(batch).square().sum().backward()
        optimizer.step()
        optimizer.zero_grad()

    train()
    training = {"model": model, "optimizer": optimizer, "scheduler": scheduler}
    fastmove.save({**{key: x.state_dict() for key, x in training.items()}, "step": 1}, "run.pt")
    modules = {module.__name__: module for module in (fastmove, pickle, threading, torch, warnings)}
    others = {"batch": batch, "train": train, "steps": 100, "rank": 0, "queue": queue.Queue()}
    others["make_scheduler"] = lambda: torch.optim.lr_scheduler.StepLR(optimizer, 10)
    return {"__name__": __name__, **modules, **training, **others}


@contextlib.contextmanager
def process_group():
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    try:
        yield
    finally:
        dist.destroy_process_group()


@pytest.mark.filterwarnings("ignore:.*tensorboardX")  # Lightning's advice on loggers
@pytest.mark.parametrize("page", [p for p in PAGES if blocks(p, "python")], ids=lambda p: p.name)
def test_the_python_examples_run(page, given):
    runnable = [b for b in blocks(page, "python") if not any(text in b for text in NOT_RUN)]
    for package in re.findall(r"^(?:import|from) (lightning|skorch)\b", "".join(runnable), re.M):
        pytest.importorskip(package)
    with contextlib.ExitStack() as stack:
        if re.search(r"broadcast\(|torch\.distributed", "".join(runnable)):
            stack.enter_context(process_group())
        if warning := EXPECTED_WARNINGS.get(page.name):
            stack.enter_context(pytest.warns(match=warning))
        for block in runnable:
            exec(compile(block, page, "exec"), given)


@pytest.mark.parametrize("text", NOT_RUN)
def test_an_excuse_covers_one_block_of_valid_python(text):
    (block,) = [block for page in PAGES for block in blocks(page, "python") if text in block]
    compile(block, text, "exec")


def test_the_commands_run(given):
    """All but `doctor`, which takes seconds and has tests of its own."""
    block, _ = blocks(ROOT / "docs" / "command-line.md", "sh")  # tests/cli runs the export
    for line in block.strip().splitlines():
        if line != "fastmove doctor":
            assert main(shlex.split(line)[1:]) == 0, line
    assert fastmove.load("model.safetensors")["head.weight"].dtype == torch.bfloat16


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for link in re.findall(r"\]\((?!https?:)([^)]+)\)", page.read_text(encoding="utf-8")):
        name, _, anchor = link.partition("#")
        target = page.parent / name if name else page
        assert target.exists(), link
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(encoding="utf-8"), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", h).lower().replace(" ", "-") for h in headings]


def test_every_public_name_and_argument_is_mentioned():
    manual = "".join(page.read_text(encoding="utf-8") for page in PAGES)
    signatures = (SAMPLES / "signatures.txt").read_text()
    names = set(re.findall(r"(?<![\w=<'-])[a-z]\w*|(?<=--)\w+", signatures, re.IGNORECASE))
    # The manual refers to the documentation of pickle, torch and Lightning for their own names.
    inherited = {"fix_imports", "encoding", "errors", "clear_memo", "pickle_load_args"}
    inherited |= {"load_checkpoint", "remove_checkpoint", "save_checkpoint", "teardown"}
    inherited |= {"message", "details"}  # of an exception, which only fastmove constructs
    assert names - set(re.findall(r"\w+", manual)) <= {*inherited, "self"}
