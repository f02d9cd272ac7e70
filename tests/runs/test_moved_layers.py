"""Optimizer state follows the weights wherever a module's own code puts them, or is refused."""

import pytest
import torch
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper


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
