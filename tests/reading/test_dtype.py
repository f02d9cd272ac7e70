import io

import pytest
import safetensors.torch
import torch
from torch import nn
from torch.testing._internal.two_tensor import TwoTensor

import fastmove

from ..files_of import WRITERS, every_format, flipped, loaded
from ..support import Net, assert_same, quiet, shares
from ..test_load import saved

FLOATS = [torch.float16, torch.bfloat16, torch.float32, torch.float64, torch.float8_e4m3fn]
LIVE = torch.ones(2)


def equal_bits(a, b):
    return a.dtype == b.dtype and a.detach().double().equal(b.detach().double())


@every_format
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float64], ids=str)
@pytest.mark.parametrize("extra", [None, torch.strided], ids=["simple", "general"])
def test_floats_are_rounded_as_torch_does_and_stay_tied(kind, dtype, extra):
    base = torch.randn(1_100_003) * 100  # more than one buffer
    obj = {"base": base, "view": base[5:65].view(6, 10).T, "tie": base, "empty": torch.empty(0, 2)}
    obj |= {"half": base[:9].half(), "scalar": torch.tensor(0.1), "p": nn.Parameter(base[:3] + 1)}
    rest = [torch.arange(3), torch.ones(2, dtype=torch.cfloat), torch.ones(1).bool(), 0.1, extra]
    result, others = loaded(kind, [obj, rest], dtype=dtype)
    for key, tensor in obj.items():
        assert equal_bits(result[key], tensor.to(dtype) if tensor.dim() else tensor), key
        assert (type(result[key]), result[key].stride()) == (type(tensor), tensor.stride())
    assert result["tie"] is result["base"] and shares(result["view"], result["base"])
    assert result["p"].requires_grad and result["p"].is_leaf
    assert_same(others, rest)


@pytest.mark.parametrize("old", FLOATS, ids=str)
@pytest.mark.parametrize("new", FLOATS, ids=str)
def test_each_pair_of_dtypes(old, new, tmp_path):
    state = {"w": torch.randn(70).to(old), "n": torch.arange(3)}
    (tmp_path / "f").write_bytes(saved(state))
    files = safetensors.torch.save(state), saved(state | {"layout": torch.strided})
    results = [fastmove.load(io.BytesIO(data), dtype=new) for data in files]
    for result in (*results, fastmove.load(tmp_path / "f", dtype=new, mmap=True)):
        assert equal_bits(result["w"], state["w"].to(new)) and result["n"].dtype == torch.int64


@pytest.mark.parametrize("extra", [None, torch.strided], ids=["simple", "general"])
def test_the_old_dtype_is_never_allocated(extra, monkeypatch):
    from fastmove.tensors import table

    sizes, allocate = [], table.Allocation._allocate
    monkeypatch.setattr(
        table.Allocation, "_allocate", lambda self, s, d: sizes.extend(s) or allocate(self, s, d)
    )
    loaded("torch", [torch.ones(100), extra], dtype=torch.half)
    assert sizes == [200]


@pytest.mark.parametrize("kind", ["fastmove", "record"])
@pytest.mark.parametrize("extra", [None, torch.strided], ids=["simple", "general"])
def test_a_storage_that_is_seen_through_several_dtypes(kind, extra):
    base = torch.randn(8)
    obj = [base, base.view(torch.int32), base[2:], base.view(torch.half)[1::2], extra]
    whole, bits, part, halves, _ = loaded(kind, obj, dtype=torch.bfloat16)
    assert bits.equal(obj[1]) and shares(whole, part)
    for index, tensor in ((0, whole), (2, part), (3, halves)):
        assert equal_bits(tensor, obj[index].bfloat16())


@pytest.mark.parametrize("kind", ["protocol-5", "fastmove", "record"])
def test_special_tensors(kind):
    scales, dense = torch.rand(2).double() + 0.01, torch.randn(2, 2)
    with quiet():
        quantized = torch.quantize_per_channel(dense, scales, torch.zeros(2).long(), 0, torch.qint8)
        obj = [dense.to_sparse(), dense.to_sparse_csr(), TwoTensor(dense + 1, dense + 1)]
        obj += dense._neg_view(), dense.to("meta"), quantized
        file = io.BytesIO(WRITERS[kind](obj))
        *results, meta, kept = fastmove.load(file, weights_only=False, dtype=torch.half)
    for result, tensor in zip(results, obj):
        assert (type(result), result.layout) == (type(tensor), tensor.layout)
        assert equal_bits(result.to_dense(), tensor.to_dense().half())
    assert results[2].a.dtype == meta.dtype == torch.half
    assert kept.q_per_channel_scales().equal(scales)


class Linking:
    def __setstate__(self, state):
        self.own, self.live = state["own"], LIVE


@pytest.mark.parametrize("kind", ["protocol-5", "record", "portable"])
def test_whole_objects_are_converted_and_nothing_else(kind):
    linking = Linking()
    linking.own = torch.ones(1)
    net, linked = loaded(kind, [Net(), linking], dtype=torch.half)
    assert net.head.weight is net.embed.weight and net(torch.tensor([1])).dtype == torch.half
    assert linked.own.dtype == torch.half and LIVE.dtype == torch.float32


def test_with_select_placement_and_damage():
    obj = {"a": torch.randn(2_000_000), "b": torch.randn(99)}
    assert equal_bits(loaded("torch", obj, select="b", dtype=torch.half), obj["b"].half())
    meta = loaded("torch", obj, map_location="meta", dtype=torch.half)["a"]
    assert meta.is_meta and meta.dtype == torch.half
    with pytest.raises(fastmove.CorruptDataError, match="data/0 does not match"):
        fastmove.load(io.BytesIO(flipped(saved(obj), obj["a"])), dtype=torch.half)


@pytest.mark.parametrize(("dtype", "error"), [(torch.int8, ValueError), ("half", TypeError)])
def test_other_dtypes_are_refused(dtype, error):
    with pytest.raises(error, match="floating-point"):
        loaded("torch", 1, dtype=dtype)


@every_format
def test_of_tensors_with_no_dimensions_only_a_parameter_is_converted(kind):
    weight = torch.ones(3)
    saved = {"step": torch.tensor(1001.0), "scale": nn.Parameter(torch.tensor(2.0))}
    data = io.BytesIO(WRITERS[kind]({**saved, "weight": weight, "first": weight[0]}))
    found = fastmove.load(data, weights_only=False, dtype=torch.bfloat16)
    assert [tensor.dtype.itemsize for tensor in found.values()] == [4, 2, 2, 4]
    assert [tensor.sum() for tensor in found.values()] == [1001, 2, 3, 1]


@every_format
@pytest.mark.parametrize(
    "dtype", [torch.float16, torch.bfloat16, torch.float8_e5m2, torch.float8_e4m3fn]
)
def test_a_value_that_becomes_infinite_is_named(kind, dtype):
    mask = torch.tensor([1, torch.finfo(torch.float32).min])
    data = io.BytesIO(
        WRITERS[kind]({"odd": torch.tensor([torch.inf, torch.nan]), "layer": {"mask": mask}})
    )
    with pytest.warns(UserWarning, match=r"mask.*too large") as caught:
        fastmove.load(data, weights_only=False, dtype=dtype)
    assert len(caught) == 1 and "odd" not in str(caught[0].message)


@every_format
def test_a_sparse_tensor_that_overflows_is_named(kind):
    data = io.BytesIO(WRITERS[kind]({"adjacency": torch.tensor([0, 1e6]).to_sparse()}))
    with pytest.warns(UserWarning) as caught:
        fastmove.load(data, weights_only=False, dtype=torch.half)
    assert sum("too large" in str(each.message) for each in caught) == 1


def test_overflows_that_are_not_named_are_counted():
    torch.save([torch.tensor([1e6]) for _ in range(13)], file := io.BytesIO())
    with pytest.warns(UserWarning, match="and 3 more had"):
        fastmove.load(io.BytesIO(file.getvalue()), dtype=torch.half)


def live_view():
    return LIVE[1:], LIVE


class Link:
    def __reduce__(self):
        return live_view, ()


@every_format
def test_only_what_the_load_allocated_is_converted(kind):
    data = io.BytesIO(WRITERS[kind]({"link": Link(), "own": torch.ones(2)}))
    found = fastmove.load(data, weights_only=False, dtype=torch.bfloat16)
    assert [t.dtype.itemsize for t in (*found["link"], found["own"])] == [4, 4, 2]
