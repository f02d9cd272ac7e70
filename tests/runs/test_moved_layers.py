"""Optimizer state follows the weights wherever a module's own code puts them, or is refused."""

import weakref

import pytest
import torch
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict


def layers(names, kind=nn.ModuleDict):
    """A capital letter is a wider layer."""
    return kind({name.lower(): nn.Linear(2, 2 + name.isupper()) for name in names})


def training(model, steps=1):
    """Each parameter has a moment and a pending gradient of its own."""
    optimizer = torch.optim.Adam(model.parameters())
    for _ in range(steps):
        for number, parameter in enumerate(model.parameters(), 1):
            parameter.grad = torch.full_like(parameter, number)
        optimizer.step()
    return {"model": model, "optimizer": optimizer}


def by_weight(state, model=None):
    own = state["optimizer"].state
    parameters = (model or state["model"]).parameters()
    return {str(p.tolist()): (own[p]["exp_avg"].tolist(), p.grad.tolist()) for p in parameters}


def moving(names, change=lambda tensor: tensor):
    def hook(module, weights, prefix, *_):
        old = {key[len(prefix) :]: weights.pop(key) for key in list(weights)}
        weights.update({f"{prefix}{names[k[0]]}{k[1:]}": change(v) for k, v in old.items()})

    return hook


@pytest.mark.parametrize("change", [lambda tensor: tensor, torch.clone], ids=["same", "copied"])
@pytest.mark.parametrize(
    ("now", "names"), [("bCd", "bcd"), ("cBa", "cba"), ("aBc", "cba"), ("zYx", "xyz")]
)
@pytest.mark.parametrize("steps", [0, 1])
def test_moments_and_gradients_follow_a_hook(run, now, names, change, steps):
    saved, fresh = training(layers("aBc")), training(layers(now), steps)
    fresh["model"].register_load_state_dict_pre_hook(moving(dict(zip("abc", names)), change))
    assert by_weight(run(saved, fresh)) == by_weight(saved)


def test_equal_weights_are_told_apart(run):
    saved, fresh = training(layers("ab")), training(layers("ab"), 0)
    for parameter in saved["model"].parameters():
        nn.init.zeros_(parameter)
    fresh["model"].register_load_state_dict_pre_hook(moving({"a": "b", "b": "a"}))
    run(saved, fresh)
    old, new = saved["model"]["a"].bias, fresh["model"]["b"].bias
    assert fresh["optimizer"].state[new]["exp_avg"].equal(saved["optimizer"].state[old]["exp_avg"])


def test_they_follow_a_method_of_an_inner_module(run):
    class Swapping(nn.ModuleDict):
        def _load_from_state_dict(self, *arguments):
            moving({"a": "b", "b": "a"})(self, *arguments)
            super()._load_from_state_dict(*arguments)

    saved = training(nn.Sequential(layers("ab")))
    fresh = training(nn.Sequential(layers("ab", Swapping)), 0)
    assert by_weight(run(saved, fresh)) == by_weight(saved)


@pytest.mark.parametrize("now", ["ab", "xy"])
def test_weights_that_cannot_be_traced_are_refused(run, now):
    fresh = training(layers(now), 0)
    fresh["model"].register_load_state_dict_pre_hook(moving(dict(zip("ba", now)), torch.neg))
    with pytest.raises(RuntimeError, match=r"state of model\.a\.weight") as caught:
        run(training(layers("ab")), fresh)
    assert not fresh["optimizer"].state and ("changed nothing" in str(caught.value)) == (
        now == "xy"
    )


def test_a_new_layer_does_not_get_the_moments_of_the_one_that_had_its_name(run):
    saved, fresh = training(layers("ab")), training(layers("abc"), 0)
    fresh["model"].register_load_state_dict_pre_hook(moving({"a": "b", "b": "c"}))
    with pytest.warns(UserWarning, match=r"state of model\.a\.weight"):
        run(saved, fresh, strict=False)
    assert fresh["model"].pop("a").weight not in fresh["optimizer"].state
    assert by_weight(fresh) == by_weight(saved)


@pytest.mark.parametrize("side", [0, 1])
def test_activation_checkpointing_may_come_and_go(run, side):
    models = layers("ab"), layers("ba")
    for name in "ab":
        models[side][name] = checkpoint_wrapper(models[side][name])
    saved = training(models[0])
    assert by_weight(run(saved, training(models[1], 0))) == by_weight(saved)


def test_a_models_state_dict_names_the_parameters(run):
    models = layers("ab"), layers("ba")
    saved, fresh = ({**training(model), "model": model.state_dict()} for model in models)
    assert by_weight(run(saved, fresh), models[1]) == by_weight(saved, models[0])


def test_an_optimizers_state_dict_is_not_the_optimizer(run):
    saved, fresh = (training(layers("a"), steps)["optimizer"].state_dict() for steps in (1, 0))
    with pytest.warns(UserWarning, match=r"all\.0 is an optimizer's .* itself is untouched"):
        run({"all": [saved]}, {"all": [fresh]})


def saving_as(model, names):
    model.register_state_dict_post_hook(moving(names))
    return model


def mirrored(model):
    """It has "a" and "b" under each other's keys, when it saves and when it loads."""
    model.register_load_state_dict_pre_hook(moving({"a": "b", "b": "a"}))
    return saving_as(model, {"a": "b", "b": "a"})


@pytest.mark.parametrize(
    ("old", "new"),
    [
        (lambda: saving_as(layers("bc"), {"b": "a", "c": "b"}), lambda: layers("ab")),
        (lambda: mirrored(layers("ab")), lambda: layers("ab")),
        (lambda: mirrored(layers("ab")), lambda: mirrored(layers("ab"))),
        (lambda: layers("ab"), lambda: mirrored(layers("ab"))),
        (lambda: layers("ab"), lambda: saving_as(layers("ab"), {"a": "b", "b": "a"})),
    ],
    ids=["renumbered", "saved", "both", "loaded", "only for later saves"],
)
def test_they_follow_the_keys_of_a_save_hook(run, old, new):
    saved = training(old())
    assert by_weight(run(saved, training(new(), 0))) == by_weight(saved)


class Settings(dict):
    __getattr__ = dict.__getitem__


class Trainer:
    def __init__(self, names, steps=1):
        self.parts = training(layers(names), steps)
        self.not_to_be_asked = [Settings(), weakref.proxy(set()), self]

    def state_dict(self):
        return {key: part.state_dict() for key, part in self.parts.items()}

    def load_state_dict(self, saved):
        for key, part in self.parts.items():
            part.load_state_dict(saved[key])


class ModelOnly(Trainer):
    def state_dict(self):
        return self.parts["model"].state_dict()

    def load_state_dict(self, saved):
        self.parts["model"].load_state_dict(saved)


class Agent(nn.Module):
    def __init__(self, names, steps=1):
        super().__init__()
        self.parts = training(layers(names), steps)
        self.model = self.parts["model"]

    state_dict, load_state_dict = Trainer.state_dict, Trainer.load_state_dict


class ByName(Trainer):
    def state_dict(self):
        return dict(enumerate(get_state_dict(*self.parts.values())))

    def load_state_dict(self, saved):
        set_state_dict(*self.parts.values(), model_state_dict=saved[0], optim_state_dict=saved[1])


@pytest.mark.parametrize("kind", [Trainer, Agent])
def test_a_trainer_resumes_with_its_moments_and_gradients(run, kind):
    saved = kind("ab")
    assert by_weight(run({"it": saved}, {"it": kind("ab", 0)})["it"].parts) == by_weight(
        saved.parts
    )


@pytest.mark.parametrize("strict", [True, False])
@pytest.mark.parametrize("kind", [Trainer, Agent])
def test_an_optimizer_inside_a_trainer_cannot_change_its_order(run, kind, strict):
    fresh = kind("ba", 0)
    with pytest.raises(RuntimeError, match=r"it\.parts\.optimizer has .* another order"):
        run({"it": kind("ab")}, {"it": fresh}, strict=strict)
    assert not fresh.parts["optimizer"].state


def test_a_trainer_that_saves_by_name_can(run):
    saved, fresh = ByName("ab"), ByName("ba")
    assert by_weight(run({"it": saved}, {"it": fresh})["it"].parts) == by_weight(saved.parts)


def test_a_model_inside_another_object_names_the_parameters(run):
    saved, fresh = ModelOnly("ab"), ModelOnly("ba", 0)
    run(*({"it": each, "optimizer": each.parts["optimizer"]} for each in (saved, fresh)))
    assert by_weight(fresh.parts) == by_weight(saved.parts)
