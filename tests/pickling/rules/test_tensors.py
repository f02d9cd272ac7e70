import gc
import pickle
import threading
import weakref

import cloudpickle
import pytest
import torch
from torch import nn

import fastmove

from ...support import PLAIN_DTYPES, assert_same, every_route, quiet, shares


class Tagged(nn.Parameter):
    __slots__ = ("slot",)

    def __new__(cls, data, tag):
        return super().__new__(cls, data)


class Scaled(torch.Tensor):
    pass


class Wrapper(torch.Tensor):
    def __new__(cls, inner):
        wrapper = torch.Tensor._make_wrapper_subclass(cls, inner.shape, device=inner.device)
        wrapper.inner = inner
        return wrapper

    @classmethod
    def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
        raise NotImplementedError(func)


class OwnState(torch.Tensor):
    def __getstate__(self):
        return "note:" + self.note

    def __setstate__(self, state):
        self.note = state


@every_route
def test_every_dtype(trip):
    with quiet():
        tensors = [torch.randint(2, (64,), dtype=torch.uint8).view(d) for d in PLAIN_DTYPES]
        assert_same(trip(tensors), tensors)


@every_route
def test_shapes_and_views(trip, chunks):
    base, numbers = torch.randn(6, 50), torch.randn(5, dtype=torch.complex64)
    tensors = [base[2:], base, base.t(), base[::2, 3::7], base[1].expand(4, 50), base[3, 3]]
    tensors += [base.view(torch.int16), numbers.conj(), numbers.conj().imag, numbers]
    tensors += [torch.empty(0), torch.empty(3, 0, 2), torch.tensor(1.5, requires_grad=True)]
    tensors += [torch.randn(2, 3, 4, 5).to(memory_format=torch.channels_last), base.detach()]
    loaded = trip(tensors)
    assert_same(loaded, tensors)
    assert all(shares(tensor, loaded[0]) for tensor in (*loaded[:7], loaded[-1]))
    assert loaded[-1] is not loaded[1]


@every_route
def test_storages_are_ordinary_separate_and_resizable(trip):
    a, b = trip([torch.ones(4), torch.ones(4)])
    assert not shares(a, b)
    assert a._base is None
    assert a.untyped_storage().nbytes() == 16
    assert a.resize_(1000)[:4].tolist() == b.tolist()


@every_route
def test_bare_storages_keep_their_sharing(trip):
    tensor = torch.arange(4.0)
    storage, typed, loaded = trip([tensor.untyped_storage(), tensor._typed_storage(), tensor])
    assert typed.dtype == torch.float32
    assert typed._untyped_storage is loaded.untyped_storage()
    assert getattr(storage, "_untyped_storage", storage) is loaded.untyped_storage()


@every_route
@pytest.mark.parametrize("layout", ["coo", "csr", "csc", "bsr", "bsc"])
def test_sparse(trip, layout):
    dense = torch.eye(4)
    with quiet():
        sparse = dense.to_sparse(
            layout=getattr(torch, f"sparse_{layout}"), blocksize=(2, 2) if "b" in layout else None
        )
        loaded, needy, parameter = trip(
            [sparse, sparse.clone().requires_grad_(), nn.Parameter(sparse)]
        )
    assert loaded.layout == sparse.layout
    assert torch.equal(loaded.to_dense(), dense)
    assert needy.requires_grad and needy.is_leaf and not loaded.requires_grad
    assert type(parameter) is nn.Parameter
    reference = weakref.ref(loaded)
    del loaded
    assert reference() is None


@every_route
def test_quantized_nested_and_meta(trip):
    with quiet():
        values, parts = torch.randn(3, 4), [torch.ones(2, 3), torch.zeros(1, 3)]
        scales, zeros = torch.tensor([0.1, 0.2, 0.3]), torch.tensor([0, 1, 2])
        kinds = torch.qint8, torch.quint8, torch.qint32, torch.quint4x2, torch.quint2x4
        quantized = [torch.quantize_per_tensor(values, 0.1, 1, dtype) for dtype in kinds]
        quantized.append(torch.quantize_per_channel(values, scales, zeros, 0, torch.qint8))
        for loaded, tensor in zip(trip(quantized), quantized):
            assert (loaded.dtype, loaded.qscheme()) == (tensor.dtype, tensor.qscheme())
            assert torch.equal(loaded.dequantize(), tensor.dequantize())
        for layout in (torch.strided, torch.jagged):
            loaded = trip(torch.nested.nested_tensor(parts, layout=layout))
            assert [t.tolist() for t in loaded.unbind()] == [t.tolist() for t in parts]
    meta = trip(nn.Parameter(torch.empty(1 << 20, 1 << 10, device="meta").t()))
    assert (type(meta), meta.is_meta, meta.stride()) == (nn.Parameter, True, (1, 1 << 10))


@every_route
def test_subclasses_and_attributes(trip):
    parameter, scaled = Tagged(torch.ones(2), "a"), torch.ones(2).as_subclass(Scaled)
    plain, own = nn.Parameter(torch.ones(2)), torch.ones(2).as_subclass(OwnState)
    parameter.slot, parameter.extra, own.note = torch.arange(3), "x", "hello"
    scaled.factor = plain.factor = parameter.slot
    a, b, c, d, e = trip([parameter, scaled, plain, own, Wrapper(parameter.slot)])
    assert [type(t) for t in (a, b, c, d, e)] == [Tagged, Scaled, nn.Parameter, OwnState, Wrapper]
    assert (a.extra, a.slot.tolist(), a.requires_grad) == ("x", [0, 1, 2], True)
    assert a.slot is b.factor is c.factor is e.inner
    assert d.note == "note:hello"


@every_route
@pytest.mark.parametrize("order", ["omp", "mop", "pom", "pmo"])
def test_cycles_in_any_order(trip, order):
    module = nn.Linear(2, 2)
    module.weight.owner, module.weight.me = module, module.weight
    parts = {"m": module, "o": torch.optim.Adam(module.parameters()), "p": module.weight}
    loaded = dict(zip(order, trip([parts[key] for key in order])))
    assert vars(loaded["p"]).keys() == {"owner", "me"}
    assert loaded["p"].owner is loaded["m"]
    assert loaded["p"].me is loaded["m"].weight is loaded["o"].param_groups[0]["params"][0]


@every_route
def test_transient_attribute_of_one_tensor(trip):
    parameter = nn.Parameter(torch.ones(2))
    parameter.lock, parameter.kept = threading.Lock(), 1
    fastmove.transient(parameter, "lock")
    loaded = trip(parameter)
    assert (loaded.lock, loaded.kept) == (None, 1)
    assert parameter.lock is not None
    loaded.lock = threading.Lock()
    assert trip(loaded).lock is None


@every_route
def test_lazy_parameters_keep_dtype_and_device(trip):
    parameter, buffer = trip(
        [nn.UninitializedParameter(dtype=torch.float64), nn.UninitializedBuffer(device="meta")]
    )
    assert (type(parameter), parameter.dtype) == (nn.UninitializedParameter, torch.float64)
    assert (type(buffer), buffer.device.type) == (nn.UninitializedBuffer, "meta")


@every_route
@pytest.mark.parametrize("register", ["register_hook", "register_post_accumulate_grad_hook"])
def test_gradient_hooks_warn_and_gradients_are_not_saved(trip, register):
    parameter = nn.Parameter(torch.ones(2))
    parameter.grad = torch.ones(2)
    getattr(parameter, register)(lambda _: None)
    with pytest.warns(UserWarning, match="gradient hook"):
        assert trip(parameter).grad is None


@every_route
def test_generator_continues(trip):
    generator = torch.Generator().manual_seed(5)
    torch.rand(3, generator=generator)
    assert torch.equal(torch.rand(3, generator=trip(generator)), torch.rand(3, generator=generator))


@every_route
def test_freed_storage_is_refused_when_writing(trip):
    tensor = torch.ones(8)
    tensor.untyped_storage().resize_(0)
    with pytest.raises(pickle.PicklingError, match="freed or shrunk"):
        trip({"weight": tensor})


@every_route
def test_nothing_is_kept_alive(trip):
    gc.disable()
    try:
        tensor = torch.ones(300)
        references = weakref.ref(tensor), weakref.ref(trip(tensor))
        del tensor
        assert [reference() for reference in references] == [None, None]
    finally:
        gc.enable()


@every_route
def test_a_wrapper_in_a_cycle(trip):
    wrapper = Wrapper(torch.ones(2))
    wrapper.owner = [wrapper]
    loaded = trip(wrapper)
    assert loaded.owner[0] is loaded and loaded.inner.sum() == 2


def test_a_cycle_through_a_closure():
    module = nn.Linear(2, 2)
    module.weight.owner = lambda: module
    weight, loaded = fastmove.snapshot([module.weight, module], pickle_module=cloudpickle).restore()
    assert weight.owner() is loaded


@every_route
def test_a_wrapper_with_a_storage_offset(trip):
    from torch.testing._internal.two_tensor import TwoTensor

    loaded = trip(TwoTensor(torch.arange(4.0)[1:], torch.arange(4.0, 8.0)[1:]))
    assert (loaded.a.tolist(), loaded.b.tolist()) == ([1, 2, 3], [5, 6, 7])
    assert type(loaded) is TwoTensor and loaded.storage_offset() == 1


@pytest.mark.filterwarnings("ignore:Sparse")
@pytest.mark.parametrize("layout", [torch.sparse_coo, torch.sparse_csr])
def test_the_default_device_does_not_move_a_sparse_tensor(layout):
    data = fastmove.pickle.dumps(torch.eye(2).to_sparse(layout=layout))
    with torch.device("meta"):
        loaded = fastmove.pickle.loads(data)
    assert torch.equal(loaded.to_dense(), torch.eye(2))
