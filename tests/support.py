"""Shared by the tests, and importable in the processes that they start."""

import contextlib
import io
import os
import pickle
import subprocess
import sys
import textwrap
import warnings
from pathlib import Path

import pytest
import torch
from torch import nn

import fastmove

ROOT = Path(__file__).parents[1]
SAMPLES = ROOT / "tests" / "samples"
DTYPES = sorted({d for d in vars(torch).values() if isinstance(d, torch.dtype)}, key=str)
PLAIN_DTYPES = [dtype for dtype in DTYPES if not str(dtype).startswith("torch.q")]


class Box(fastmove.Relocatable):
    def __init__(self, value=None, **others):
        self.value = value
        vars(self).update(others)


class Net(fastmove.Module):
    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(8, 4)
        self.body = nn.Sequential(nn.Linear(4, 4), nn.LayerNorm(4))
        self.head = nn.Linear(4, 8, bias=False)
        self.head.weight = self.embed.weight

    def forward(self, tokens):
        return self.head(self.body(self.embed(tokens)))


def via_pickler_class(obj):
    file = io.BytesIO()
    fastmove.pickle.Pickler(file).dump(obj)
    return fastmove.pickle.Unpickler(io.BytesIO(file.getvalue())).load()


def via_checkpoint(obj):
    file = io.BytesIO()
    fastmove.save(obj, file)
    return fastmove.load(io.BytesIO(file.getvalue()), weights_only=False)


def via_snapshot(obj):
    with fastmove.snapshot(obj) as snapshot:
        return snapshot.restore()


ROUTES = {
    "record": lambda obj: fastmove.pickle.loads(fastmove.pickle.dumps(obj)),
    "mixin": lambda obj: pickle.loads(pickle.dumps(Box(obj))).value,
    "portable-5": lambda obj: pickle.loads(pickle.dumps(fastmove.portable(obj), 5)),
    "pickler": via_pickler_class,
    "checkpoint": via_checkpoint,
    "snapshot": via_snapshot,
}
every_route = pytest.mark.parametrize("trip", ROUTES.values(), ids=ROUTES)


# From 2.16 on torch refuses its legacy format under weights_only, and so fastmove does too.
LEGACY_NEEDS_TRUST = torch.__version__ >= "2.16"


@contextlib.contextmanager
def quiet():
    """For torch's own warnings about prototype and deprecated features."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        yield


def raw(tensor):
    """The bytes of a tensor's whole storage, read without a kernel."""
    return bytes(tensor.untyped_storage().cpu().tolist())


def assert_same(actual, expected):
    assert type(actual) is type(expected)
    if isinstance(expected, dict):
        assert list(actual) == list(expected)
        assert_same(list(actual.values()), list(expected.values()))
    elif isinstance(expected, (list, tuple)):
        assert len(actual) == len(expected)
        for pair in zip(actual, expected):
            assert_same(*pair)
    elif isinstance(expected, torch.Tensor):
        assert _facts(actual) == _facts(expected)
        assert expected.is_meta or torch.equal(_bytes(actual), _bytes(expected))
    else:
        assert actual == expected


def _facts(t):
    return (
        t.dtype,
        t.device,
        t.shape,
        t.stride(),
        t.storage_offset(),
        t.requires_grad,
        t.is_conj(),
        t.is_neg(),
    )


def _bytes(tensor):
    return torch.empty(0, dtype=torch.uint8).set_(tensor.untyped_storage().cpu())


def shares(a, b):
    return a.untyped_storage() is b.untyped_storage()


def python(code, *arguments, check=True, prelude=True, timeout=500, **environment):
    """Runs code in a new interpreter in which warnings are errors."""
    imports = (
        "import io, os, pickle, sys, warnings, torch, fastmove\nwarnings.simplefilter('error')\n"
    )
    result = subprocess.run(
        [sys.executable, "-c", imports * prelude + textwrap.dedent(code), *map(str, arguments)],
        cwd=ROOT,
        env={**os.environ, **environment},
        capture_output=True,
        text=True,
        timeout=timeout,
    )
    assert not check or result.returncode == 0, result.stdout + result.stderr
    return result


def mixed(device="cpu"):
    """A few megabytes in odd sizes, with a view, a tie and some Python data."""
    sizes = (1, 0, 63, 1000, 300_001, 7, 700_003)
    tensors = {f"t{i}": torch.randn(n).to(device) for i, n in enumerate(sizes)}
    return {**tensors, "view": tensors["t3"][10:20], "tie": tensors["t2"], "step": 3}
