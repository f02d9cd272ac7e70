"""`compact=True`: only the bytes that the tensors can reach."""

import gc
import io
import pickle
import random
import types
import weakref
import zipfile
import zlib

import dill
import numpy as np
import pytest
import torch
from torch import nn

import fastmove
from fastmove import pickle as fast
from fastmove.tensors import compact

from ..support import python, quiet, shares


@pytest.fixture(autouse=True)
def torch_checks_the_offsets_that_it_computes(monkeypatch):
    monkeypatch.setenv("TORCH_SERIALIZATION_DEBUG", "1")


def saved(obj, **options):
    fastmove.save(obj, file := io.BytesIO(), compact=True, **options)
    return file.getvalue()


def via_torch(obj, **options):
    return torch.load(io.BytesIO(saved(obj, **options)), weights_only=False)


def via_snapshot(obj):
    with fastmove.snapshot(obj, compact=True) as snapshot:
        return snapshot.restore()


def via_buffers(obj):
    buffers = []
    data = fast.dumps(obj, 5, buffer_callback=buffers.append, compact=True)
    return fast.loads(data, buffers=buffers)


ROUTES = {
    "torch": via_torch,
    "checkpoint": lambda obj: fastmove.load(io.BytesIO(saved(obj)), weights_only=False),
    "snapshot": via_snapshot,
    "record": lambda obj: fast.loads(fast.dumps(obj, compact=True)),
    "buffers": via_buffers,
    "protocol-2": lambda obj: pickle.loads(fast.dumps(obj, 2, compact=True)),
}
every_route = pytest.mark.parametrize("trip", ROUTES.values(), ids=ROUTES)


def held(tensors):
    return sum(storage.nbytes() for storage in {t.untyped_storage() for t in tensors})


def addresses(tensor):
    """Of each byte of each element, in order."""
    width = tensor.element_size()
    at = np.array(tensor.untyped_storage().data_ptr() + tensor.storage_offset() * width)
    for n, step in zip((*tensor.shape, width), (*(s * width for s in tensor.stride()), 1)):
        at = at[..., None] + np.arange(n) * step
    return at.ravel().tolist()


def contents(tensor):
    """Read without a kernel."""
    storage = tensor.untyped_storage()
    data = torch.empty(0, dtype=torch.uint8).set_(storage.cpu())
    return data[[at - storage.data_ptr() for at in addresses(tensor)]].tolist()


def random_views(rng, device="cpu"):
    """Slices of one grid, which may start anywhere, and views with arbitrary strides."""
    size = 2048 + rng.randrange(8)
    storage = torch.randint(256, (size,), dtype=torch.uint8).to(device).untyped_storage()
    dtypes = rng.sample([torch.uint8, torch.int16, torch.int32, torch.int64], rng.choice([1, 1, 2]))
    grid, start, views = [rng.randint(1, 6) for _ in range(3)], rng.randrange(9), []
    while len(views) < 4 and (not views or rng.random() < 0.8):
        flat = torch.empty(0, dtype=rng.choice(dtypes), device=device).set_(storage)
        if rng.random() < 0.7:
            view = flat[start : start + np.prod(grid)].view(grid)
            for axis in (2, 1, 0):
                first = rng.randrange(grid[axis])
                cut = slice(first, first + rng.randint(1, 6), rng.randint(1, 3))
                view = view[(slice(None),) * axis + (rng.choice([first, cut, slice(None)]),)]
            views.append(view.permute(rng.sample(range(view.ndim), view.ndim)))
        else:
            shape = [rng.choice([0, 1, 2, 2, 3, 3, 4, 4]) for _ in range(rng.randrange(4))]
            strides = [rng.choice([0, 1, 2, 3, 6, 7, 12, 24]) for _ in shape]
            views.append(flat.as_strided(shape, strides, rng.randrange(30)))
    return views


def assert_same_bytes_and_sharing(loaded, views):
    pairs = set()
    for new, old in zip(loaded, views, strict=True):
        assert (new.dtype, new.shape, new.device) == (old.dtype, old.shape, old.device)
        assert contents(new) == contents(old)
        assert new.is_contiguous() or not old.is_contiguous()
        pairs |= set(zip(addresses(new), addresses(old)))
    assert len(pairs) == len({new for new, _ in pairs}) == len({old for _, old in pairs})


@every_route
def test_random_views_keep_their_values_and_share_just_what_they_did(trip):
    rng = random.Random(0)
    for views, loaded in zip(cases := [random_views(rng) for _ in range(500)], trip(cases)):
        assert_same_bytes_and_sharing(loaded, views)


CUTS = {
    "rows": lambda x: [x[3:19]],
    "far apart": lambda x: [x[0], x[-1], x[500, 7]],
    "a column": lambda x: [x[:, 5]],
    "interleaved": lambda x: [x[:, 5], x[:, 6], x[:, 900:910], x[::2, 0], x[1::2, 1]],
    "in a corner": lambda x: [x[1:, 0], x[0, 1:]],
    "transposed": lambda x: [x.T[10:20, ::3]],
    "a diagonal": lambda x: [x.diagonal()],
    "three axes": lambda x: [x.view(10, 100, 1000)[::2, 5:9, ::7]],
    "expanded": lambda x: [x[:, 5:6].expand(1000, 1000)],
    "windows": lambda x: [x[:, 5].unfold(0, 10, 2)],
    "overlapping": lambda x: [x[:, 4:8], x[:, 6:9], x[7, 5]],
    "dtypes": lambda x: [x[:, 2:4].view(torch.int64), x.view(torch.uint8)[:, 9:11]],
    "empty": lambda x: [x[500:500], x[:, 3:3]],
}


@every_route
@pytest.mark.parametrize("cut", CUTS.values(), ids=CUTS)
def test_views_take_their_own_size(trip, cut):
    views = cut(torch.arange(1_000_000, dtype=torch.int32).view(1000, 1000))
    loaded, marks = trip(views), torch.zeros(1000, 1000, dtype=torch.int32)
    assert all(map(torch.equal, loaded, views))
    for view in cut(marks):
        view.fill_(-1)
    assert held(loaded) == marks.view(torch.uint8).count_nonzero()


@pytest.mark.parametrize("load", [torch.load, fastmove.load])
@pytest.mark.parametrize("mmap", [False, True])
def test_the_file_is_small_and_needs_only_torch(load, mmap, tmp_path):
    x, path = torch.randn(1000, 1000), tmp_path / "f"
    views = [x[:16], nn.Parameter(x[20:, 3]), x[17].view(torch.uint8)[1:4], x[:0]]
    fastmove.save_async(views, path, compact=True).result()
    assert path.read_bytes() == saved(views) and b"fastmove" not in path.read_bytes()
    assert path.stat().st_size < 70_000 and zipfile.ZipFile(path).testzip() is None
    assert all(map(torch.equal, load(path, weights_only=True, mmap=mmap), views))


@pytest.mark.parametrize("protocol", range(6))
@pytest.mark.parametrize("module", [pickle, dill])
def test_every_protocol(protocol, module):
    x = torch.randn(2000, 100)
    obj = [*x[:, :2], np.ones(100_000), bytes(300_000), x[:, 9]]  # several frames
    data = fast.dumps(obj, protocol, pickle_module=module, compact=True)
    assert fast.loads(data, map_location="meta")[0].is_meta
    results = [fast.loads(data)]
    if protocol:
        results.append(via_torch(obj, pickle_module=module, pickle_protocol=protocol))
    for *rows, array, zeros, column in results:
        assert torch.equal(torch.stack(rows), x[:, :2]) and torch.equal(column, x[:, 9])
        assert array.all() and zeros == bytes(300_000) and held([*rows, column]) == 24_000


class Tagged(torch.Tensor):
    pass


@every_route
def test_kinds_of_tensor(trip):
    z = torch.randn(100, 100, dtype=torch.cfloat)
    x = torch.randn(100, 100)
    tagged, noted = x[:, 1].as_subclass(Tagged), nn.Parameter(x[:, 2])
    noted.other, noted.me = x[:, 3], noted
    views = [z[:, 0].conj(), z[:, 1].conj().imag, tagged, noted, x[:, 4].requires_grad_()]
    before = [(t.data_ptr(), t.stride(), t._version) for t in views]
    *loaded, tie, meta = trip([*views, noted, torch.empty(9, 9, device="meta")[:, 1]])
    assert [(t.data_ptr(), t.stride(), t._version) for t in views] == before
    for new, old in zip(loaded, views):
        facts = [(type(t), t.is_conj(), t.is_neg(), t.requires_grad) for t in (new, old)]
        assert facts[0] == facts[1] and torch.equal(new, old)
    assert tie is loaded[3] is tie.me and torch.equal(tie.other, x[:, 3])
    assert held([*loaded, tie.other]) == 800 + 5 * 400
    assert meta.is_meta and meta.shape == (9,)


@every_route
def test_sparse_quantized_and_nested(trip):
    x = torch.randn(100, 100)
    with quiet():
        sparse = torch.sparse_coo_tensor(torch.arange(100)[None], x[:, 3])
        quantized = torch.quantize_per_tensor(x, 0.1, 0, torch.qint8)[5:7, 1]
        nested = torch.nested.nested_tensor([x[:2], x[2:5]]).chunk(2, -1)[1]
        loaded = trip([sparse, quantized, nested])
    assert torch.equal(loaded[0].to_dense(), x[:, 3]) and held([loaded[0]._values()]) == 400
    assert torch.equal(loaded[1].dequantize(), quantized.dequantize())
    assert torch.equal(torch.cat(loaded[2].unbind()), x[:5, 50:])


@every_route
@pytest.mark.parametrize("typed", [False, True])
def test_a_bare_storage_stays_whole(trip, typed):
    x = torch.randn(100)
    with quiet():
        view, storage, other = trip([x[5::7], x.storage() if typed else x.untyped_storage(), x[1]])
    assert view.untyped_storage() is getattr(storage, "_untyped_storage", storage)
    assert held([view]) == 400 and shares(view, other) and torch.equal(view, x[5::7])


@every_route
def test_a_bare_storage_after_one_that_is_split(trip):
    x, y = torch.randn(100), torch.randn(9)
    first, last, storage, again = trip([x[:2], x[-2:], y.untyped_storage(), y[4]])
    assert torch.equal(first, x[:2]) and torch.equal(last, x[-2:]) and again == y[4]
    assert again.untyped_storage() is getattr(storage, "_untyped_storage", storage)


def test_nothing_keeps_the_storage_alive():
    x = torch.randn(9, 9)
    storage = weakref.ref(x.untyped_storage())
    gc.disable()
    try:
        with fastmove.snapshot([x[0], x[:, 3], torch.ones(2).untyped_storage()], compact=True):
            del x
            assert storage() is None
    finally:
        gc.enable()


@every_route
def test_views_that_fill_their_storage_stay_as_they_are(trip):
    views = torch.randn(8, 9).chunk(3, dim=1)
    loaded = trip(views)
    assert shares(loaded[0], loaded[2]) and loaded[2].stride() == (9, 1)


class Counting:
    def __init__(self, base):
        self.base, self.calls = base, 0

    def __getstate__(self):
        self.calls += 1
        return {"view": self.base[:, self.calls], "fresh": (self.base + self.calls)[0]}


@every_route
def test_getstate_runs_once(trip):
    obj = Counting(torch.randn(50, 50))
    loaded = trip(obj)
    assert obj.calls == 1 and held([loaded.view, loaded.fresh]) == 400
    assert torch.equal(loaded.view, obj.base[:, 1]) and torch.equal(loaded.fresh, obj.base[0] + 1)


class Shrinking(Counting):
    def __getstate__(self):
        self.base.untyped_storage().resize_(4)


@every_route
def test_a_storage_that_shrinks_meanwhile_is_refused(trip):
    x = torch.randn(100)
    with pytest.raises(pickle.PicklingError, match="shrunk while"):
        trip([x[50::2], Shrinking(x)])


@pytest.mark.parametrize("cut", [lambda x: x[::2], lambda x: x.T[::2], lambda x: x.T[1:]])
def test_the_work_for_each_slice_does_not_grow(cut, monkeypatch):
    calls, span = [], compact._Pattern.span
    monkeypatch.setattr(compact._Pattern, "span", lambda *both: calls.append(0) or span(*both))
    views = list(cut(torch.randn(2000, 2000)))
    fast.dumps(views, compact=True)
    assert len(views) <= len(calls) < 20 * len(views)


@pytest.mark.processes
def test_a_forked_child_can_gather():
    python(
        """
        import signal
        warnings.simplefilter("ignore")
        torch.set_num_threads(2)
        x = torch.randn(4, 200_000) + 1  # starts torch's threads
        if not os.fork():
            signal.alarm(60)
            loaded = fastmove.pickle.loads(fastmove.pickle.dumps(x[::2, ::3], compact=True))
            os._exit(loaded.tolist() != x[::2, ::3].tolist())
        assert os.wait()[1] == 0
        """
    )


def test_a_pickler_that_hides_its_output_is_refused():
    class Pickler(pickle.Pickler):
        def __init__(self, file, protocol):
            packing = types.SimpleNamespace(write=lambda data: file.write(zlib.compress(data)))
            super().__init__(packing, protocol)

    with pytest.raises(pickle.PicklingError, match="Use pickle, cloudpickle or dill"):
        saved([*torch.ones(99)], pickle_module=types.SimpleNamespace(Pickler=Pickler))


def test_torchs_own_writer_cannot():
    with pytest.raises(ValueError, match="legacy format"):
        saved(torch.ones(1), _use_new_zipfile_serialization=False)
