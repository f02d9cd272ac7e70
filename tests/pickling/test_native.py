"""The native path for bare tensors, held to the Python path."""

import contextlib
import gc
import io
import pickle
import random
import warnings
import weakref

import pytest
import torch
from torch import nn
from torch._subclasses import FakeTensorMode
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

import fastmove
from fastmove.pickling.rules import tensors as rules
from fastmove.tensors.placement import Placement
from fastmove.tensors.table import Allocation, Table
from fastmove.tensors.views import PARAMETER, REQUIRES_GRAD, View
from fastmove.transfer import engine

from ..support import Box, quiet

pytestmark = pytest.mark.skipif(not engine.bare, reason="the pure engine has only the Python path")
allocates = pytest.mark.skipif(not engine.allocate_tensors, reason="needs torch 2.14")

DEVICES = ["cpu", *(f"cuda:{index}" for index in range(torch.cuda.device_count()))]
DTYPES = [torch.float32, torch.bfloat16, torch.int64, torch.bool, torch.uint16, torch.complex64]
SHAPES = [(), (0,), (4,), (1, 4), (2, 3), (2, 1, 3)]


@contextlib.contextmanager
def in_python():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(engine, "bare", None)
        patch.setattr(engine, "allocate_tensors", None)
        patch.setattr(rules, "describe", rules.describe_in_python)
        yield


def generated(seed):
    """Tensors of few kinds, so that most repeat an earlier one in all but one respect."""
    rng = random.Random(seed)
    kinds = [(rng.choice(DTYPES), rng.choice(SHAPES)) for _ in range(3)]
    kinds.append((torch.float32, (2, 3)))
    found = []
    for _ in range(150):
        dtype, shape = rng.choice(kinds)
        count, spare = torch.Size(shape).numel(), rng.choice([0, 0, 0, 0, 1, 2])
        flat = torch.randint(100, (count + spare,)).to(dtype).to(rng.choice(DEVICES))
        tensor = flat[rng.randint(0, spare) :][:count].view(shape).detach()
        match rng.randrange(24):
            case 0 if found:
                tensor = rng.choice(found)
            case 1 | 2:
                found.append(tensor.detach())  # the same view of the same storage
            case 3 if len(shape) > 1:
                tensor = tensor.transpose(0, 1)
            case 4:
                tensor.note = seed
            case 5 if dtype is torch.float32:
                tensor = tensor._neg_view()
            case 6:
                tensor = tensor.conj()
            case 7 if dtype.is_floating_point:
                tensor.requires_grad_()
            case 8 | 9 | 10 | 11:
                tensor = nn.Parameter(tensor, dtype.is_floating_point and rng.random() < 0.5)
            case 12:
                tensor = tensor.to("meta")
            case 13:
                with torch.inference_mode():
                    tensor = tensor.clone()
            case 14:
                tensor = torch.eye(2).to_sparse()
        found.append(tensor)
    return found


def facts(tensors):
    """All that there is to see of them, with which are the same and which share memory."""
    objects, storages, rows = {}, {}, []
    for t in tensors:
        row = [type(t), t.dtype, t.device, t.shape, t.requires_grad, t.is_leaf, t.is_inference()]
        row += vars(t), objects.setdefault(id(t), len(objects))
        if not t.is_sparse:
            storage = t.untyped_storage()
            row += t.stride(), t.storage_offset(), t.is_conj(), t.is_neg(), storage.nbytes()
            row += storage.resizable(), storages.setdefault(storage, len(storages))
            row.append(None if t.is_meta else storage.cpu().tolist())
        rows.append(row)
    return rows


def saved(obj, **options):
    fastmove.save(obj, file := io.BytesIO(), **options)
    return file.getvalue()


def snapshotted(obj):
    fastmove.snapshot(obj).save(file := io.BytesIO())
    return file.getvalue()


WRITERS = {
    "dumps": fastmove.pickle.dumps,
    "compact dumps": lambda obj: fastmove.pickle.dumps(obj, compact=True),
    "envelope": lambda obj: fastmove.pickle.dumps(obj, 2),
    "mixin": lambda obj: pickle.dumps(Box(obj)),
    "save": saved,
    "compact save": lambda obj: saved(obj, compact=True),
    "snapshot": snapshotted,
}
each_writer = pytest.mark.parametrize("write", WRITERS.values(), ids=WRITERS)


def loaded(data):
    with quiet():
        return fastmove.load(io.BytesIO(data), weights_only=False)


@each_writer
@pytest.mark.parametrize("seed", range(4))
def test_both_paths_write_the_same_bytes(write, seed):
    obj = generated(seed)
    with in_python():
        expected = write(obj)
    assert write(obj) == expected


@allocates
@pytest.mark.parametrize("mode", [contextlib.nullcontext, torch.inference_mode])
@pytest.mark.parametrize("write", [fastmove.pickle.dumps, saved])
@pytest.mark.parametrize("seed", range(4))
def test_both_paths_load_the_same_tensors(write, seed, mode):
    data = write(generated(seed))
    with mode():
        with in_python():
            expected = loaded(data)
        actual = loaded(data)
    assert facts(actual) == facts(expected)


def test_a_tensor_is_described_as_it_is_now():
    tensor = torch.ones(2, 3)
    changes = [
        tensor.t_,
        lambda: tensor.as_strided_((2,), (2,), 1),
        lambda: tensor.as_strided_((2,), (2,), 0),
        lambda: setattr(tensor, "data", torch.ones(2, 3, dtype=torch.float64)),
        tensor.requires_grad_,
        lambda: setattr(tensor, "note", 1),
    ]
    for change in changes:
        assert rules.describe(tensor) == rules.describe_in_python(tensor) != None  # noqa: E711
        change()
    with quiet():
        nested = torch.nested.nested_tensor([torch.ones(2), torch.ones(3)])
    for other in (tensor, nested, torch.ones(2, 3).to_mkldnn(), torch.ones(2, 3, device="meta")):
        assert rules.describe(other) is None


def test_the_extension_takes_all_but_the_first_of_a_kind(monkeypatch):
    asked = []
    real = rules.describe
    # Only a rule in Python looks the function up after the dump has begun.
    first = type("First", (), {"__reduce__": lambda _: spy() or (int, ())})

    def spy():
        monkeypatch.setattr(rules, "describe", lambda t: asked.append(t) or real(t))

    fastmove.pickle.dumps([first(), *(torch.ones(2) for _ in range(40))])
    assert len(asked) == 1


def test_torch_has_the_calls_from_2_14_on():
    assert engine.allocate_tensors or torch.__version__ < "2.14"


@each_writer
def test_a_shrunk_storage_is_refused_after_others_of_its_kind(write):
    obj = [torch.ones(4) for _ in range(5)]
    obj[-1].untyped_storage().resize_(8)
    with pytest.raises(pickle.PicklingError, match="freed or shrunk"):
        write(obj)


@each_writer
@pytest.mark.parametrize("register", ["register_hook", "register_post_accumulate_grad_hook"])
def test_a_hook_warns_after_others_of_its_kind(write, register):
    obj = [nn.Parameter(torch.ones(4)) for _ in range(5)]
    getattr(obj[-1], register)(print)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        write(obj)
    assert ["gradient hook print" in str(each.message) for each in caught] == [True]


@each_writer
def test_nothing_outlives_a_dump_without_the_collector(write):
    obj = [kind(torch.ones(4)) for kind in (nn.Parameter, torch.clone) for _ in range(4)]
    storages = [weakref.ref(tensor.untyped_storage()) for tensor in obj]
    gc.disable()
    try:
        write(obj)
        del obj
        assert [storage() for storage in storages] == [None] * 8
    finally:
        gc.enable()


class Calls(TorchFunctionMode):
    def __init__(self):
        super().__init__()
        self.seen = []

    def __torch_function__(self, function, types, args=(), kwargs=None):
        self.seen.append(function)
        return function(*args, **kwargs or {})


def test_a_function_mode_sees_the_same_calls():
    obj = [kind(torch.ones(4)) for kind in (nn.Parameter, torch.clone) for _ in range(20)]
    with in_python(), Calls() as expected:
        fastmove.pickle.loads(fastmove.pickle.dumps(obj))
    with Calls() as actual:
        fastmove.pickle.loads(fastmove.pickle.dumps(obj))
    assert actual.seen == expected.seen


def unfilled(flags=0, device="cpu"):
    view = View(torch.float32, (2, 3), (3, 1), 0, flags)
    table = Table([24] * 40, [device] * 40, [view], list(range(40)), [0] * 40)
    return Allocation(table, Placement(None)).tensors()


@allocates
@pytest.mark.parametrize("device", DEVICES)
def test_python_allocates_only_the_first_of_a_kind(monkeypatch, device):
    made, real = [], torch.empty_strided
    monkeypatch.setattr(torch, "empty_strided", lambda *a, **k: made.append(a) or real(*a, **k))
    monkeypatch.delattr(torch, "empty_like")
    tensors = unfilled(PARAMETER, device)
    assert len(made) == 1
    assert {(type(t), str(t.device)) for t in tensors} == {(nn.Parameter, device)}


@pytest.mark.parametrize("flags", [0, PARAMETER | REQUIRES_GRAD])
def test_a_dispatch_mode_sees_each_allocation(flags):
    addresses = set()

    class Watching(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            result = function(*args, **kwargs or {})
            addresses.add(result.data_ptr())
            return result

    with Watching():
        tensors = unfilled(flags)
    assert addresses >= {tensor.data_ptr() for tensor in tensors}
    assert {type(t) for t in tensors} == {nn.Parameter if flags else torch.Tensor}


def test_a_failed_allocation_raises_torchs_error():
    class Full(TorchDispatchMode):
        left = 5

        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            self.left -= 1
            if self.left < 0:
                raise torch.OutOfMemoryError("full")
            return function(*args, **kwargs or {})

    with Full(), pytest.raises(torch.OutOfMemoryError, match="full"):
        unfilled()


def test_deterministic_mode_fills_each_allocation():
    torch._C._set_deterministic_algorithms(True)  # the public function imports the compiler
    try:
        assert torch.stack(unfilled()).isnan().all()
    finally:
        torch._C._set_deterministic_algorithms(False)


def test_a_default_device_or_dtype_changes_nothing():
    torch.set_default_dtype(torch.float64)
    try:
        tensors = unfilled()
        with torch.device("meta"):
            tensors += unfilled()
    finally:
        torch.set_default_dtype(torch.float32)
    assert {(t.device.type, t.dtype) for t in tensors} == {("cpu", torch.float32)}


@pytest.mark.parametrize("write", [fastmove.pickle.dumps, saved])
def test_a_mode_that_allocates_another_dtype_is_refused(write):
    class Halving(TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            halved = {
                k: torch.bfloat16 if v is torch.float32 else v for k, v in (kwargs or {}).items()
            }
            return function(*args, **halved)

    data = write([torch.ones(8192) for _ in range(40)])
    with Halving(), pytest.raises(RuntimeError, match="outside of that mode"):
        loaded(data)


def test_a_fake_mode_is_refused_by_name():
    data = fastmove.pickle.dumps(torch.ones(3))
    with FakeTensorMode(), pytest.raises(RuntimeError, match="outside of that mode"):
        fastmove.pickle.loads(data)


@pytest.mark.skipif(not hasattr(torch.jit, "trace"), reason="this torch has no TorchScript")
@pytest.mark.parametrize("write", [*WRITERS, "safetensors"])
def test_a_dump_inside_a_trace_loads_and_so_do_later_ones(write, tmp_path):
    weight, dumps = torch.randn(3, 11 + len(write)), []
    state = {"p": nn.Parameter(weight.clone()), "t": weight, "column": weight.clone()[:, 1]}
    state["complex"] = torch.complex(weight, weight).conj()

    def forward(x):
        if write == "safetensors":
            fastmove.save(state, path := tmp_path / "f.safetensors")
        dumps.append(path.read_bytes() if write == "safetensors" else WRITERS[write](state))
        return x * 2

    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        torch.jit.trace(forward, torch.ones(2), check_trace=False)
    forward(torch.ones(2))
    for found in map(loaded, dumps):
        found = found.value if write == "mixin" else found
        assert all(torch.equal(found[key], tensor) for key, tensor in state.items())
