import dataclasses
import functools
import pickle
import threading

import pytest
import torch
from torch import nn
from torch.nn.utils import parametrizations, parametrize, prune
from torch.optim import swa_utils
from torch.utils.hooks import RemovableHandle

import fastmove

from ...support import Box, Net, assert_same, every_route, quiet


class Layer(fastmove.Module, nn.Linear):
    pass


class Cached(Net):
    pass


class Plain:
    pass


fastmove.transient(Cached, "lock", "shard")


def double(module, inputs, output):
    return output * 2


def first(output):
    return output[0] if isinstance(output, tuple) else output


MODULES = {
    "weight_norm": lambda: parametrizations.weight_norm(nn.Linear(4, 4)),
    "spectral_norm": lambda: parametrizations.spectral_norm(nn.Linear(4, 4)),
    "orthogonal": lambda: parametrizations.orthogonal(nn.Linear(4, 4)),
    "relocatable": lambda: parametrizations.weight_norm(Layer(4, 4)),
    "old_weight_norm": lambda: nn.utils.weight_norm(nn.Linear(4, 4)),
    "pruned": lambda: prune.l1_unstructured(nn.Linear(4, 4), "weight", 0.5),
    "lstm": lambda: nn.LSTM(4, 4, 2),
    "normed_gru": lambda: parametrizations.spectral_norm(nn.GRU(4, 4), "weight_hh_l0"),
    "lazy": lambda: nn.LazyLinear(4),
}


@every_route
@pytest.mark.parametrize("make", MODULES.values(), ids=MODULES)
def test_modules_round_trip(trip, make):
    with quiet():
        module = make()
    loaded, batch = trip(module), torch.randn(3, 4)
    assert type(loaded).__name__ == type(module).__name__
    outputs = []
    for each in (loaded, module):
        torch.manual_seed(1)
        outputs.append(first(each(batch)))
        outputs[-1].sum().backward()
    assert torch.equal(*outputs)
    assert_same([p.grad for p in loaded.parameters()], [p.grad for p in module.parameters()])


def test_a_parametrized_root_keeps_its_compatibility_hook_and_can_be_undone():
    loaded = pickle.loads(pickle.dumps(MODULES["relocatable"]()))
    old = {"weight_g": torch.ones(4, 1), "weight_v": torch.eye(4), "bias": torch.zeros(4)}
    loaded.load_state_dict(old)
    parametrize.remove_parametrizations(loaded, "weight")
    assert type(loaded) is Layer and torch.equal(loaded.weight, torch.eye(4))


@every_route
def test_a_new_hook_does_not_replace_a_loaded_one(trip, monkeypatch):
    monkeypatch.setattr(RemovableHandle, "next_id", 0)
    module = MODULES["pruned"]()
    RemovableHandle.next_id = 0  # as in a new process
    loaded = trip(module)
    loaded.register_forward_pre_hook(lambda *_: None)
    assert prune.is_pruned(loaded)


@every_route
def test_quantized_modules(trip):
    with quiet():
        quantized = torch.ao.nn.quantized
        conv, linear = quantized.Conv2d(2, 2, 1), quantized.Linear(3, 3)
        weight = torch.quantize_per_tensor(torch.randn(2, 2, 1, 1), 0.1, 0, torch.qint8)
        conv.set_weight_bias(weight, torch.ones(2))
        model = nn.Sequential(conv, linear).eval()
        batch = torch.quantize_per_tensor(torch.randn(1, 2, 3, 3), 0.1, 64, torch.quint8)
        loaded = trip(model)
        assert torch.equal(loaded(batch).int_repr(), model(batch).int_repr())
        assert list(loaded.state_dict()) == list(model.state_dict())


@every_route
def test_compiled_modules_keep_their_options_and_hooks(trip):
    with quiet():
        module = torch.compile(Net(), backend="eager", fullgraph=True, dynamic=True)
        module.register_forward_hook(double)
        loaded, original = trip([module, module._orig_mod])
        assert loaded._orig_mod is original
        assert loaded.dynamo_ctx._dynamic is True
        assert torch.equal(loaded(torch.tensor([1, 2])), module(torch.tensor([1, 2])))


def test_a_compiled_module_is_stored_without_the_settings_that_it_leaves_alone():
    with quiet():
        data = fastmove.pickle.dumps(torch.compile(nn.ReLU(), backend="eager"))
    assert b"backend_ctx_ctor" in data
    assert [
        name for name in (b"fullgraph", b"dynamic_shapes", b"shapes_spec") if name in data
    ] == []


def test_a_compile_setting_that_this_torch_lacks_is_dropped_with_a_warning():
    with quiet():
        module = torch.compile(nn.ReLU(), backend="eager", dynamic=True)
        data = pickle.dumps(fastmove.portable(module), 2)
    assert data.count(b"first_ctx") == 1
    with pytest.warns(UserWarning, match="the setting later_ctx"):
        loaded = pickle.loads(data.replace(b"first_ctx", b"later_ctx"))
    assert loaded.dynamo_ctx._dynamic is True


@every_route
def test_a_backend_that_cannot_be_pickled_fails_the_dump_and_not_the_load(trip):
    with quiet():
        module = torch.compile(nn.ReLU(), backend=lambda graph, inputs: graph.forward)
        with pytest.raises((pickle.PicklingError, AttributeError), match="lambda"):
            trip(module)


@every_route
def test_transient_on_classes_modules_and_other_objects(trip):
    model, plain = Cached(), Plain()
    box = Box(model, handle=threading.Lock())
    model.lock = model.body.lock = plain.lock = threading.Lock()
    model.register_buffer("shard", torch.ones(9))
    for owner, name in ((model.body, "lock"), (box, "handle"), (plain, "lock")):
        fastmove.transient(owner, name)
    loaded, other = trip([box, plain])
    net = loaded.value
    assert [loaded.handle, net.lock, net.shard, net.body.lock, other.lock] == [None] * 5
    assert model.shard.sum() == 9
    with pytest.raises(TypeError, match="cannot hold a mark"):
        fastmove.transient([], "x")


@dataclasses.dataclass(slots=True, frozen=True)
class HostCopy(fastmove.Relocatable):
    kept: int
    lock: object


class Versioned(Box):
    def __getstate__(self):
        return {"version": 1, "state": vars(self)}

    def __setstate__(self, state):
        vars(self).update(state["state"])


@every_route
def test_transient_under_a_rearranged_state(trip):
    fastmove.transient(HostCopy, "lock")
    fastmove.transient(Versioned, "lock")
    frozen, versioned = trip([HostCopy(1, threading.Lock()), Versioned(2, lock=threading.Lock())])
    assert (frozen.kept, frozen.lock, versioned.value, versioned.lock) == (1, None, 2, None)


@every_route
@pytest.mark.parametrize(
    "keywords",
    [
        {"avg_fn": swa_utils.get_ema_avg_fn(0.9)},
        {"multi_avg_fn": swa_utils.get_ema_multi_avg_fn(0.8)},
        {"avg_fn": swa_utils.get_swa_avg_fn()},
        {"multi_avg_fn": swa_utils.get_swa_multi_avg_fn()},
    ],
)
def test_an_averaged_model_goes_on_averaging(trip, keywords):
    averaged = swa_utils.AveragedModel(nn.Linear(2, 2), **keywords)
    averaged.update_parameters(nn.Linear(2, 2))
    loaded, update = trip(averaged), nn.Linear(2, 2)
    for model in (averaged, loaded):
        model.update_parameters(update)
    assert_same(loaded.state_dict(), averaged.state_dict())


@pytest.mark.parametrize("unwrap", [False, True])
def test_a_wrapper_around_an_average_is_not_mistaken_for_it(unwrap):
    average = swa_utils.get_ema_avg_fn(0.9)
    doubled = functools.wraps(average.__wrapped__ if unwrap else average)(
        lambda *arguments: 2 * average(*arguments)
    )
    with pytest.raises(pickle.PicklingError, match="avg_fn"):
        fastmove.pickle.dumps(swa_utils.AveragedModel(nn.Linear(2, 2), avg_fn=doubled))
