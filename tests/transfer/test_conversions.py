"""The engine rounds floats just as torch does."""

import io
import itertools

import pytest
import torch

import fastmove

from ..support import quiet

FLOATS = torch.float32, torch.float16, torch.bfloat16


def hard_values(dtype):
    """Every 16-bit value. For float32, each of those with what lies at and around the ties."""
    upper = torch.arange(-(1 << 15), 1 << 15, dtype=torch.int32)
    if dtype.itemsize == 2:
        return upper.short().view(dtype)
    ties = torch.tensor([0, 0x1000, 0x2000, 0x3000, 0x4000, 0x8000, 0xF000])
    lower = (ties[:, None] + torch.tensor([-1, 0, 1])).flatten() % 0x10000
    return (upper[:, None] << 16 | lower.int()).flatten().view(dtype)


def converted(tensor, dtype):
    fastmove.save(tensor, file := io.BytesIO())
    return fastmove.load(io.BytesIO(file.getvalue()), dtype=dtype)


@pytest.mark.parametrize(("source", "target"), [*itertools.permutations(FLOATS, 2)])
@pytest.mark.parametrize("chunk_bytes", [1001, 4 << 20])
def test_each_value_gets_torchs_bits(tune, source, target, chunk_bytes):
    tune(chunk_bytes=chunk_bytes)
    values = hard_values(source)
    with quiet():
        found, expected = converted(values, target), values.to(target)
    assert torch.equal(found.isnan(), is_nan := expected.isnan())
    assert torch.equal(found[~is_nan].view(torch.uint8), expected[~is_nan].view(torch.uint8))


@pytest.mark.parametrize(
    ("source", "target", "fits", "overflows"),
    [
        (torch.float32, torch.float16, 65519.996, 65520.0),
        (torch.float32, torch.bfloat16, 3.396e38, 3.3962e38),
        (torch.bfloat16, torch.float16, 65280.0, 65536.0),
    ],
)
def test_an_overflow_is_reported_from_the_first_value_on(source, target, fits, overflows):
    others = [0.0] * 40 + [float("inf"), -float("inf"), float("nan")]
    assert converted(torch.tensor([fits, *others], dtype=source), target)[0].isfinite()
    with pytest.warns(UserWarning, match="too large"):
        assert converted(torch.tensor([*others, -overflows], dtype=source), target)[-1].isinf()
