"""`compact=True` on a device, without a kernel."""

import random

import pytest
import torch
from torch import nn

import fastmove
from fastmove.transfer import boxes

from ..cudasim import counting
from ..tensors.test_compact import assert_same_bytes_and_sharing, every_route, held, random_views
from .test_overlap import Counting


def on_host(tensor):
    storage = tensor.untyped_storage().cpu()
    place = tensor.storage_offset(), tensor.shape, tensor.stride()
    return torch.empty(0, dtype=tensor.dtype).set_(storage, *place)


@every_route
@pytest.mark.parametrize("copy", ["loop", "batch", "torch"])
def test_random_views(trip, copy, tune, monkeypatch):
    tune(copy=copy)
    monkeypatch.setattr(boxes, "_WINDOW_BYTES", 64)
    monkeypatch.setattr(boxes, "_RUN_BYTES", 16)
    rng = random.Random(1)
    for views, loaded in zip(cases := [random_views(rng, "cuda") for _ in range(100)], trip(cases)):
        assert_same_bytes_and_sharing(loaded, views)


@pytest.mark.counts
@every_route
@pytest.mark.parametrize(
    ("cut", "crossing"),
    [
        (lambda x: [x[3:19], x[500], x[-1, :5]], 68_020),
        (lambda x: [x[:, 100:300], x[::2, 600:900]], 1_400_000),
        (lambda x: list(x[100:200].T[::2]), 400_000 - 4),  # their rows, once for all the columns
    ],
)
def test_what_leaves_the_device(trip, cut, crossing):
    x = torch.randn(1000, 1000)
    views = cut(x.cuda())
    with counting() as counts:
        loaded = trip(views)
    assert counts["d2h_bytes"] == crossing
    assert held(loaded) == sum(view.nbytes for view in views)
    assert all(t.is_cuda and torch.equal(on_host(t), old) for t, old in zip(loaded, cut(x)))


@pytest.mark.counts
def test_a_snapshot_of_rows_does_not_wait():
    x = torch.randn(1000, 1000).cuda()
    fastmove.snapshot(x[:9], compact=True).wait()
    with counting() as counts:
        snapshot = fastmove.snapshot([x[:4], x[500:504]], compact=True)
    assert counts["host_waits"] == 0
    snapshot.close()


def test_with_overlap(busy):
    parameter = nn.Parameter(torch.zeros(1000).cuda())
    optimizer, data = Counting([parameter]), parameter.detach()
    busy()
    views = [data[:10], data[100:110], data[500::50]]
    with fastmove.snapshot(views, overlap=optimizer, compact=True) as snapshot:
        optimizer.step()
        assert parameter.cpu().eq(1).all()
        loaded = snapshot.restore("cpu")
    assert held(loaded) == 120 and not torch.cat(loaded).any()


@pytest.mark.parametrize("is_async", [False, True])
def test_views_on_a_device_are_saved_as_safetensors(is_async, tmp_path):
    def views(base):
        return {"base": base, "row": base[2], "turned": base.t(), "column": base[:, 3]}

    values, path = torch.randn(20, 30), tmp_path / "model.safetensors"
    if is_async:
        fastmove.save_async(views(values.cuda()), path).result()
    else:
        fastmove.save(views(values.cuda()), path)
    torch.testing.assert_close(fastmove.load(path), views(values), rtol=0, atol=0)
