"""`load_into` beside `load_state_dict`."""

import argparse
import gc
import io
import weakref

import numpy as np
import pytest
import safetensors.torch
import torch
from torch import nn
from torch.nn.utils import parametrizations, prune

import fastmove
from fastmove import CorruptDataError
from fastmove.reading.deferred import Deferred

from ..files_of import RESTRICTED, WRITERS, Counting, every_format, flipped
from ..support import Net, assert_same, quiet
from ..test_load import saved


def into(target, state, kind="torch", **keywords):
    file = io.BytesIO(WRITERS[kind](state))
    return fastmove.load_into(target, file, weights_only=kind in RESTRICTED, **keywords)


def made(make, seed):
    torch.default_generator.manual_seed(seed)
    module = make()
    for tensor in (*module.parameters(), *module.buffers()):
        if not nn.parameter.is_lazy(tensor) and tensor.is_floating_point() and not tensor.is_sparse:
            tensor.data.uniform_(0.5, 1)
    return module


def values(module):
    return saved(dict(module.state_dict()), fastmove.save)


def same_as_torch(make, state, kind="torch", **keywords):
    ours, theirs = made(make, 1), made(make, 1)
    tensors = [(t, t.data_ptr()) for t in ours.parameters() if not nn.parameter.is_lazy(t)]
    expected = theirs.load_state_dict(
        fastmove.pickle.loads(fastmove.pickle.dumps(state)), **keywords
    )
    assert tuple(into(ours, state, kind, **keywords)) == tuple(expected)
    assert values(ours) == values(theirs)
    assert {(t, t.data_ptr()) for t in ours.parameters()} >= set(tensors)
    assert getattr(ours, "seen", None) == getattr(theirs, "seen", None)
    return ours


@pytest.fixture
def staged(monkeypatch):
    """The bytes of placeholders that became tensors of their own."""
    sizes, fill = [], Deferred.materialize

    def counting(*arguments):
        swap = torch.utils.swap_tensors
        with monkeypatch.context() as patch:
            patch.setattr(
                torch.utils, "swap_tensors", lambda a, b: sizes.append(b.nbytes) or swap(a, b)
            )
            fill(*arguments)

    monkeypatch.setattr(Deferred, "materialize", counting)
    return sizes


def convolutional():
    return nn.Sequential(nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.ReLU(), nn.Conv2d(4, 2, 1))


class Extra(nn.Module):
    def __init__(self):
        super().__init__()
        self.inner, self.seen = nn.Linear(2, 2), None

    def get_extra_state(self):
        return {"scale": torch.full((2,), 3.0), "name": "x"}

    def set_extra_state(self, state):
        self.seen = state["scale"].tolist()
        nn.init.zeros_(self.inner.weight)  # before torch has loaded it


class Versioned(nn.Linear):
    _version = 3

    def _load_from_state_dict(self, state, prefix, metadata, *rest):
        self.seen = metadata.get("version")
        if prefix + "old" in state:
            state[prefix + "weight"] = state.pop(prefix + "old").T
        super()._load_from_state_dict(state, prefix, metadata, *rest)


def hooked():
    def double(module, state, prefix, *_):
        state[prefix + "bias"] = state[prefix + "bias"] * 2 + module.bias.detach()

    net = Net()
    net.body[0].register_load_state_dict_pre_hook(double)
    net.embed.register_load_state_dict_post_hook(lambda m, _: m.weight.data.zero_() is None or None)
    net.register_load_state_dict_post_hook(
        lambda m, _: vars(m).update(seen=m.body[1].bias.tolist())
    )
    return net


def flat():
    module, whole = nn.Module(), torch.zeros(10)
    module.a, module.b = nn.Parameter(whole[:6].view(2, 3)), nn.Parameter(whole[6:])
    return module


def overlapping():
    module = flat()
    module.register_buffer("both", torch.empty(0).set_(module.a.untyped_storage())[4:8])
    module.register_buffer("gaps", torch.zeros(6)[::2])
    return module


def odd():
    module = nn.Module()
    module.register_buffer("cache", torch.ones(2), persistent=False)
    module.register_buffer("mask", torch.rand(5) > 0.5)
    module.register_buffer("conjugate", torch.randn(3, dtype=torch.cfloat).conj())
    module.register_parameter("nothing", None)
    module.empty, module.scalar = nn.Parameter(torch.empty(0, 3)), nn.Parameter(torch.tensor(1.0))
    module.first = module.second = nn.Linear(2, 2)
    return module


def quantized():
    net = nn.Sequential(torch.ao.quantization.QuantStub(), nn.Linear(4, 4), nn.ReLU())
    net.qconfig = torch.ao.quantization.get_default_qconfig()
    torch.ao.quantization.prepare(net, inplace=True)(torch.randn(8, 4))
    return nn.Sequential(nn.Linear(4, 4), torch.ao.quantization.convert(net))


MODULES = {
    "tied": Net,
    "convolutional": convolutional,
    "lstm": lambda: nn.LSTM(3, 4, 2),
    "transformer": lambda: nn.TransformerEncoderLayer(4, 2, 8),
    "extra-state": Extra,
    "versioned": lambda: Versioned(2, 2),
    "hooked": hooked,
    "flat": flat,
    "overlapping": overlapping,
    "odd": odd,
    "weight-norm": lambda: nn.Sequential(parametrizations.weight_norm(nn.Linear(2, 3))),
    "spectral-norm": lambda: nn.utils.spectral_norm(nn.Linear(2, 3)),
    "pruned": lambda: prune.l1_unstructured(nn.Linear(3, 3), "weight", 0.5),
    "instance-norm": lambda: nn.InstanceNorm1d(3, affine=True, track_running_stats=True),
    "quantized": quantized,
    "no-state": nn.ReLU,
}


@every_format
@pytest.mark.parametrize("make", MODULES.values(), ids=MODULES)
def test_the_result_is_load_state_dicts(make, kind):
    with quiet():
        same_as_torch(make, made(make, 2).state_dict(), kind)


CHANGES = {
    "half": lambda m: m.half(),
    "double": lambda m: m.double(),
    "channels-last": lambda m: m.to(memory_format=torch.channels_last),
    "both": lambda m: m.to(torch.bfloat16, memory_format=torch.channels_last),
}


@pytest.mark.parametrize("change", CHANGES.values(), ids=CHANGES)
@pytest.mark.parametrize("atomic", [True, False])
def test_another_dtype_or_stride_is_never_staged_whole(change, atomic, staged):
    for saving, loading in ((change, lambda m: m), (lambda m: m, change)):
        state, ours, theirs = (
            saving(made(convolutional, 2)).state_dict(),
            *map(loading, (convolutional(), convolutional())),
        )
        into(ours, state, atomic=atomic)
        theirs.load_state_dict(state)
        assert_same(ours.state_dict(), theirs.state_dict())
    assert staged == []


def test_views_in_the_file(staged):
    whole = torch.randn(1_300_000)
    state = {"weight": whole[7 : 7 + 1_200_000].view(1000, 1200), "bias": whole[:1].expand(1000)}
    same_as_torch(lambda: nn.Linear(1200, 1000), state)
    same_as_torch(lambda: nn.Linear(1200, 1000).half(), state)
    assert staged == []


def test_only_what_other_code_can_see_is_staged(staged):
    state, held = Net().state_dict(), torch.arange(3.0)
    obj = {
        "model": state,
        "rng": np.arange(3),
        "args": argparse.Namespace(held=held),
        "best": held + 1,
    }
    target = {"model": Net(), "rng": None, "args": None, "best": None}
    fastmove.load_into(target, io.BytesIO(saved(obj)), weights_only=False)
    assert_same(target["model"].state_dict(), state)
    assert target["args"].held.equal(held) and target["best"].equal(held + 1) and staged == [12]


class Copying:
    def __init__(self, tensor):
        self.tensor = tensor.clone()

    def __reduce__(self):
        return Copying, (self.tensor,)


def test_code_in_the_file_never_gets_a_placeholder():
    copying, state = Copying(torch.ones(1)), nn.Linear(2, 2).state_dict()
    copying.tensor = state["bias"]
    target = {"model": nn.Linear(2, 2), "other": None}
    into(target, {"model": state, "other": copying}, "protocol-5")
    assert target["other"].tensor.equal(state["bias"]) and target["model"].bias.equal(state["bias"])


def test_lazy_modules_old_batch_norms_and_safetensors(staged):
    state = convolutional().state_dict()
    target = convolutional()
    fastmove.load_into(target, io.BytesIO(safetensors.torch.save(state)))
    assert_same(target.state_dict(), state)
    same_as_torch(convolutional, {k: v for k, v in state.items() if "tracked" not in k})
    assert staged == []
    del state["1.num_batches_tracked"]
    with pytest.raises(RuntimeError, match=r"Missing.*tracked"):
        into(target, state)
    same_as_torch(
        lambda: nn.Sequential(nn.LazyLinear(2)), nn.Sequential(nn.Linear(3, 2)).state_dict()
    )


@pytest.mark.parametrize("change", [lambda m: m, lambda m: m.double()])
def test_autograd_sees_the_change(change):
    layer = nn.Linear(2, 2)
    loss = layer(torch.ones(2, requires_grad=True)).sum()
    into(layer, change(nn.Linear(2, 2)).state_dict())
    with pytest.raises(RuntimeError, match="modified by an inplace"):
        loss.backward()


def test_a_state_that_was_once_assigned_keeps_the_parameters():
    state, layer = nn.Linear(2, 2).state_dict(), nn.Linear(2, 2).double()
    nn.Linear(2, 2).load_state_dict(state, assign=True)
    weight = layer.weight
    into(layer, state)
    assert layer.weight is weight and weight.equal(state["weight"].double())


class Wrapper(nn.Module):
    def __init__(self, module):
        super().__init__()
        self.module = module


def compiled(module):
    with quiet():
        return torch.compile(module, backend="eager")


def inside(net):
    net.body = compiled(net.body)
    return net


WRAPPINGS = [lambda m: m, Wrapper, compiled, lambda m: compiled(Wrapper(inside(m))), inside]


@pytest.mark.parametrize("saving", WRAPPINGS)
@pytest.mark.parametrize("loading", WRAPPINGS)
def test_wrappers_on_either_side(saving, loading):
    def make():
        net = Net()
        net.body.append(Versioned(2, 3))
        return net

    source, target = make(), make()
    expected, versioned = list(source.parameters()), target.body[2]
    state = saving(source).state_dict()
    assert into(loading(target), state) == ([], [])
    assert_same(list(target.parameters()), expected)
    assert versioned.seen == 3
    (key,) = (key for key in state if key.endswith("2.weight"))
    state[key.replace("weight", "old")] = state.pop(key).T + 1
    into(loading(target) if loading in (Wrapper, compiled) else target, state)
    assert versioned.weight.equal(expected[-2] + 1)


def test_a_submodule_that_is_called_module():
    def make():
        layer = nn.Linear(2, 2)
        layer.module = nn.Linear(2, 2)
        return layer

    source, target = make(), make()
    into(target, Wrapper(source).state_dict())
    assert_same(target.state_dict(), source.state_dict())
    with pytest.raises(RuntimeError, match=r"Missing key.*'module\.weight'"):
        into(target, nn.Linear(2, 2).state_dict())


def untouched(target, error, text, load):
    before = values(target)
    with pytest.raises(error, match=text):
        load()
    assert values(target) == before


@pytest.mark.parametrize(
    ("edit", "text"),
    [
        (lambda s: s.pop("body.1.bias"), r"Missing key.*'body\.1\.bias'"),
        (lambda s: s.update({"x\x1b": torch.ones(1)}), r"Unexpected key.*'x\\x1b'"),
        (lambda s: s.update({"body.1.bias": torch.ones(5)}), r"size mismatch for body\.1\.bias"),
        (lambda s: s.update({"body.1.bias": 3}), "a int in the checkpoint"),
    ],
)
def test_names_and_shapes_are_checked_first(edit, text):
    state, target = Net().state_dict(), Net()
    state["embed.weight"] = torch.randn(1000, 1000)[:8, :4]
    edit(state)
    file = Counting(saved(state))
    untouched(target, RuntimeError, text, lambda: fastmove.load_into(target, file, atomic=False))
    assert file.total < 200_000


def test_a_mismatch_that_only_a_hook_can_judge_is_rolled_back():
    make = lambda: nn.Sequential(nn.Linear(2, 2), Versioned(2, 3))  # noqa: E731
    state, target = make().state_dict(), make()
    state["1.old"] = state.pop("1.weight")
    untouched(target, RuntimeError, "size mismatch", lambda: into(target, state))


def test_strict_false_and_a_hook_that_forgives():
    state = Net().state_dict() | {"more": torch.ones(1), "body.9.bias": torch.ones(1)}
    del state["body.0.bias"]
    same_as_torch(Net, state, strict=False)

    def forgiving():
        net = Net()
        net.register_load_state_dict_post_hook(lambda _, keys: [*map(list.clear, keys)] and None)
        return net

    same_as_torch(forgiving, state)


@pytest.mark.parametrize("make", [Net, hooked, Extra])
@pytest.mark.parametrize("state", [{}, {"model": {"w": torch.ones(1)}}])
def test_loading_nothing_is_an_error(make, state):
    target = make()
    if make is hooked:
        target.body[0]._load_state_dict_pre_hooks.clear()
    untouched(target, RuntimeError, "Nothing.*select", lambda: into(target, state, strict=False))


def test_wrong_targets_name_the_cure():
    state = Net().state_dict()
    with pytest.raises(TypeError, match="file comes second"):
        fastmove.load_into("model.pt", io.BytesIO(saved(state)))
    with pytest.raises(RuntimeError, match=r"has a Net.*state_dict\(\)"):
        into(Net(), Net(), "record")


@pytest.mark.parametrize("change", [lambda m: m, *CHANGES.values()])
def test_a_damaged_file(change):
    state = made(convolutional, 2).state_dict()
    data, target = flipped(saved(state), state["0.weight"]), change(convolutional())
    load = lambda **keywords: fastmove.load_into(target, io.BytesIO(data), **keywords)  # noqa: E731
    untouched(target, CorruptDataError, r"match its checksum\.(?!.*overwritten)", load)
    with pytest.raises(CorruptDataError, match="partly overwritten"):
        load(atomic=False)
    assert load(checksum=False) == ([], [])


@pytest.mark.parametrize(("atomic", "times"), [(True, 2), (False, 1)])
def test_how_much_is_read(atomic, times):
    layer, calls = nn.Linear(2000, 1000), []
    file = Counting(saved({"model": layer.state_dict(), "other": torch.ones(1 << 20)}))
    fastmove.load_into(
        layer, file, select="model", atomic=atomic, progress=lambda *c: calls.append(c)
    )
    assert times <= file.total / layer.weight.nbytes < times + 0.02
    assert calls == sorted(calls) and calls[-1] == (len(file.getvalue()),) * 2


def test_a_tensor_and_a_dict_of_anything():
    tensor, kept = torch.zeros(3, 2).T, [nn.Parameter(torch.zeros(1))]
    into(tensor, torch.arange(6).view(2, 3))
    assert tensor.flatten().tolist() == list(range(6))
    target = {
        "t": tensor,
        "step": 0,
        "log": [torch.ones(1)],
        "deep": {"p": kept, "n": {}},
        "left": 1,
    }
    shared = torch.ones(2)
    state = {"more": 1, "deep": {"p": [torch.ones(1)], "n": {"a": shared[1:]}}, "step": 7}
    state |= {"t": torch.ones(2, 3), "log": [shared, shared]}
    with pytest.raises(RuntimeError, match=r"(?s)Missing.*'left'.*Unexpected.*'more'"):
        into(target, state)
    assert target["step"] == 0 and tensor.sum() == 15
    assert into(target, state, strict=False) == (["left"], ["more"])
    assert (
        target["t"] is tensor and target["deep"]["p"] is kept and tensor.sum() == 6 and kept[0] == 1
    )
    assert (
        target["step"] == 7 and target["log"][0] is target["log"][1] and target["log"][0].sum() == 2
    )
    assert target["deep"]["n"]["a"].data_ptr() == target["log"][0].data_ptr() + 4


@pytest.mark.parametrize(
    ("saving", "loading"), [(compiled, nn.Sequential), (nn.Sequential, compiled)]
)
def test_a_wrapper_of_ones_own_keeps_its_version(saving, loading):
    def make(wrap):
        outer = Versioned(2, 2)
        outer.module = compiled(nn.Linear(2, 2)) if wrap is compiled else nn.Linear(2, 2)
        return outer

    into(target := make(loading), make(saving).state_dict())
    assert target.seen == 3


def test_extra_state_and_packed_weights_are_rolled_back():
    with quiet():
        target, state = (
            nn.Sequential(Extra(), quantized()),
            nn.Sequential(Extra(), quantized()).state_dict(),
        )
        state["0._extra_state"]["scale"] += 1
        del state["1.1.1.scale"]
        untouched(target, KeyError, "scale", lambda: into(target, state))
    assert target[0].seen == [3, 3]


def test_a_new_head_with_hooks_costs_nothing(staged):
    target = nn.Sequential(nn.Linear(2, 2), nn.LazyLinear(3))
    keys = into(target, nn.Sequential(nn.Linear(2, 2)).state_dict(), strict=False)
    assert keys.missing_keys == ["1.weight", "1.bias"] and staged == []


def test_a_step_alone_is_no_load_and_a_generator_is_set():
    with pytest.raises(RuntimeError, match="Nothing would be loaded"):
        into({"model": Net(), "step": 0}, {"weights": Net().state_dict(), "step": 1}, strict=False)
    source, generator = torch.Generator().manual_seed(5), torch.Generator()
    into({"data": generator}, {"data": source.get_state()})
    assert torch.rand(1, generator=generator) == torch.rand(1, generator=source)


def test_a_legacy_stream_is_left_at_its_next_object():
    states = [nn.Linear(2, 2).state_dict() for _ in range(3)]
    file, layer = io.BytesIO(b"".join(map(WRITERS["legacy"], states))), nn.Linear(2, 2)
    assert_same(fastmove.load(file, select="weight", weights_only=False), states[0]["weight"])
    for state in states[1:]:
        fastmove.load_into(layer, file, weights_only=False)
        assert_same(layer.state_dict(), state)


def test_nothing_waits_for_the_garbage_collector():
    target = {"model": nn.Sequential(nn.Linear(2, 2), Versioned(2, 2)), "best": None}
    state = {"model": target["model"].state_dict(), "best": torch.ones(1)}
    gc.disable()
    try:
        into(target, state)
        references = [weakref.ref(value) for value in target.values()]
        del target
        assert [reference() for reference in references] == [None, None]
    finally:
        gc.enable()


@pytest.mark.compiled
def test_the_usual_case_needs_no_plan(tmp_path, monkeypatch):
    source, target = Net(), Net()
    fastmove.save({"model": source.state_dict(), "step": 1}, tmp_path / "f")
    monkeypatch.setattr("fastmove.into.filling.Plan", None)
    version = target.head.weight._version
    assert not any(fastmove.load_into(target, tmp_path / "f", select="model"))
    assert_same(target.state_dict(), source.state_dict())
    assert target.head.weight._version > version


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("step", [1, 2], ids=["dense", "with-gaps"])
@pytest.mark.parametrize("size", [0, 8])
def test_a_target_whose_storage_was_shrunk_is_refused(tmp_path, dtype, step, size):
    fastmove.save({"whole": torch.ones(3), "w": torch.ones(9999)}, tmp_path / "f")
    target = {"whole": torch.zeros(3), "w": torch.zeros(9999 * step, dtype=dtype)[::step]}
    target["w"].untyped_storage().resize_(size)
    with pytest.raises(RuntimeError, match="freed or shrunk"):
        fastmove.load_into(target, tmp_path / "f")
    assert not target["whole"].any()
