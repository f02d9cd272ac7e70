"""Models on the meta device, tied weights, and keys under a prefix."""

import io

import pytest
import safetensors.torch
import torch
from accelerate import init_empty_weights
from torch import nn

import fastmove
from fastmove import CorruptDataError

from ..files_of import Counting, every_format, flipped
from ..support import assert_same, quiet
from ..test_load import saved
from .advised import advised
from .test_modules import MODULES, Versioned, into, made, staged, untouched, values  # noqa: F401


def on_meta():
    return torch.device("meta")


without_weights = pytest.mark.parametrize("empty", [on_meta, init_empty_weights])


class Language(nn.Module):
    def __init__(self, tied=True):
        super().__init__()
        self.embedding, self.head = nn.Embedding(4, 2), nn.Linear(2, 4, bias=False)
        if tied:
            self.head.weight = self.embedding.weight


def built(make, empty=on_meta):
    with empty():
        return make()


def is_all_meta(module):
    return all(parameter.is_meta for parameter in module.parameters())


@every_format
@pytest.mark.parametrize(
    "name", ["tied", "convolutional", "lstm", "transformer", "versioned", "flat", "weight-norm"]
)
def test_a_meta_model_is_filled_and_keeps_its_parameters(name, kind):
    source, target = made(MODULES[name], 2), built(MODULES[name])
    parameters = list(map(id, target.parameters()))
    assert into(target, source.state_dict(), kind) == ([], [])
    assert values(target) == values(source)
    assert list(map(id, target.parameters())) == parameters


def test_a_filled_rnn_and_a_filled_spectral_norm_run():
    for make in (lambda: nn.GRU(2, 3), lambda: nn.utils.spectral_norm(nn.Linear(2, 3))):
        source, target = make(), built(make)
        into(target, source.state_dict())
        assert_same(target(torch.ones(1, 2))[0].data, source(torch.ones(1, 2))[0].data)


@without_weights
def test_a_filled_rnn_is_flattened_once_it_has_its_values(empty, tmp_path, monkeypatch):
    """Only cuDNN does anything in that call, and tests/gpu checks the result."""
    source, flattened = nn.Sequential(nn.LSTM(2, 3)), []
    targets = [built(lambda: nn.Sequential(nn.LSTM(2, 3)), empty) for _ in range(2)]
    monkeypatch.setattr(nn.LSTM, "flatten_parameters", lambda rnn: flattened.append(values(rnn)))
    into(targets[0], source.state_dict())
    with fastmove.Checkpoints(tmp_path, signals=()) as checkpoints:
        checkpoints.save({"model": source}, 1)
        checkpoints.restore({"model": targets[1]})
    into(targets[0], source.state_dict())  # which must leave it where a CUDA graph has seen it
    assert flattened == [values(source[0])] * 2


@without_weights
@pytest.mark.parametrize("written", ["embedding.weight", "head.weight"])
def test_a_tie_that_was_written_once_is_kept(empty, written):
    weight = torch.randn(4, 2)
    for target in (built(Language, empty), Language()):
        file = io.BytesIO(safetensors.torch.save({written: weight}))
        assert fastmove.load_into(target, file) == ([], [])
        assert target.head.weight is target.embedding.weight and target.head.weight.equal(weight)
    state = Language().state_dict()
    assert into(state, {written: weight}) == ([], []) and state["head.weight"].equal(weight)


def test_one_pass_in_the_targets_dtype_with_class_attributes_and_hooks(staged):  # noqa: F811
    class Marked(nn.Parameter):
        pass

    source, target, seen = nn.Linear(1000, 500), built(lambda: nn.Linear(1000, 500).double()), []
    weight = target.weight = Marked(target.weight.data)
    weight.note = "kept"
    weight.register_hook(lambda _: seen.append("gradient"))
    weight.register_post_accumulate_grad_hook(lambda _: seen.append("accumulated"))
    target.bias.requires_grad_(False)
    with torch.inference_mode():
        fastmove.load_into(target, file := Counting(saved(source.state_dict())))
    assert file.total < 1.1 * source.weight.nbytes and staged == []
    assert target.weight is weight and type(weight) is Marked and weight.note == "kept"
    assert weight.equal(source.weight.double()) and not target.bias.requires_grad
    target(torch.ones(1000).double()).sum().backward()
    assert seen == ["gradient", "accumulated"] and weight.grad.eq(1).all()


def test_an_optimizer_of_a_meta_model_follows_it():
    def start():
        model = nn.Linear(2, 2)
        return {"optimizer": torch.optim.Adam(model.parameters()), "model": model}

    def step(state):
        state["optimizer"].zero_grad()
        state["model"](torch.ones(2)).square().sum().backward()
        state["optimizer"].step()

    source, target = start(), built(start)
    step(source)
    state = {key: value.state_dict() for key, value in source.items()}
    with pytest.raises(RuntimeError, match="meta device"):
        into(target["optimizer"], state["optimizer"])
    into(target, state)
    step(source), step(target)
    assert values(target["model"]) == values(source["model"])


@pytest.mark.parametrize("strict", [True, False])
@pytest.mark.parametrize(
    "add",
    [
        lambda module: module.register_buffer("table", torch.arange(3.0), persistent=False),
        lambda module: setattr(module, "table", torch.arange(3.0)),
    ],
)
def test_a_meta_tensor_that_the_file_lacks_is_named_with_a_cure(add, strict):
    def make():
        add((model := Language()).head)
        return model

    source, target = make(), built(make)
    with pytest.raises(RuntimeError, match=r"'head\.table'.*init_empty_weights") as caught:
        into(target, source.state_dict(), strict=strict)
    assert is_all_meta(target) and "to_empty" not in str(caught.value)
    into(target := built(make, init_empty_weights), source.state_dict(), strict=strict)
    assert values(target) == values(source) and target.head.table.tolist() == [0, 1, 2]


@pytest.mark.parametrize("layer", [nn.Linear, Versioned])
def test_no_garbage_is_left_in_what_strict_false_passes_over(layer):
    target = built(lambda: layer(2, 2))
    with pytest.raises(RuntimeError, match="no values for 'bias'"):
        into(target, {"weight": torch.ones(2, 2)}, strict=False)
    assert is_all_meta(target)


def test_a_hook_may_fill_a_meta_tensor_from_another_key():
    target, old = built(lambda: Versioned(2, 3)), torch.randn(2, 3)
    into(target, {"old": old, "bias": torch.ones(3)})
    assert target.weight.equal(old.T)


@without_weights
def test_a_damaged_file_leaves_a_meta_model_as_it_was(empty):
    state = made(MODULES["convolutional"], 2).state_dict()
    target = built(MODULES["convolutional"], empty)
    for key in ("3.weight", "1.running_var"):
        with pytest.raises(CorruptDataError):
            fastmove.load_into(target, io.BytesIO(flipped(saved(state), state[key])))
        assert is_all_meta(target)
        assert target[1].running_mean.is_meta or not target[1].running_mean.any()


def test_a_lazy_meta_parameter_is_refused():
    with quiet(), pytest.raises(RuntimeError, match="Only dense tensors"):
        into(nn.LazyLinear(2, device="meta"), nn.Linear(2, 2).state_dict())


@every_format
def test_two_different_weights_for_one_tie_change_nothing(kind):
    state, target = Language(tied=False).state_dict(), Language()
    text = r"embedding\.weight and head\.weight are tied"
    untouched(target, RuntimeError, text, lambda: into(target, state, kind))
    parts = {name: {"weight": state[f"{name}.weight"]} for name in ("embedding", "head")}
    untouched(target, RuntimeError, text, lambda: into(dict(target.named_children()), parts, kind))
    for empty in (on_meta, init_empty_weights):
        with pytest.raises(RuntimeError, match=text):
            into(target := built(Language, empty), state, kind)
        assert is_all_meta(target)


@pytest.mark.parametrize("copy", [torch.clone, torch.Tensor.double, lambda w: w.T.contiguous().T])
def test_equal_weights_that_are_stored_twice_load(copy):
    weight, target = torch.randn(4, 2), Language()
    weight[0, 0] = torch.nan
    into(target, {"embedding.weight": weight, "head.weight": copy(weight)})
    torch.testing.assert_close(target.head.weight.data, weight, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("layer", [nn.Linear, Versioned])
@pytest.mark.parametrize("strict", [True, False])
def test_the_error_names_the_argument_for_a_prefix(layer, strict, tmp_path):
    def nested():
        return nn.ModuleDict({"body": nn.Sequential(nn.ReLU(), layer(2, 2))})

    for model, source in ((nested(), layer(2, 2)), (layer(2, 2), nested())):
        torch.save(source.state_dict(), file := tmp_path / "a.pt")
        assert fastmove.load_into(model, file, **advised(model, file, strict=strict)) == ([], [])
        assert_same(list(model.parameters()), list(source.parameters()))


def test_strict_false_is_advised_only_if_nothing_would_be_missing():
    state = nn.LayerNorm(2).state_dict() | {"gamma": torch.ones(2)}
    with pytest.raises(RuntimeError, match=r"(?s)strict=False.*'gamma'"):
        into(nn.LayerNorm(2), state)
    del state["weight"]
    with pytest.raises(RuntimeError, match="other names") as caught:
        into(nn.LayerNorm(2), state)
    assert "strict=False" not in str(caught.value)
