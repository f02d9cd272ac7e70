"""Gradients and moments that a narrower model cannot hold are refused, or warned of."""

import pytest
import torch
from torch import nn

HOLDERS = {
    "module": lambda model: {"model": model},
    "state dict": lambda model: {"model": model.state_dict()},
    "optimizer alone": lambda _: {},
}


@pytest.mark.filterwarnings("ignore:.*has rounded")
@pytest.mark.parametrize("strict", [True, False])
@pytest.mark.parametrize("holder", HOLDERS)
@pytest.mark.parametrize("name", ["grad", "exp_avg_sq"])
def test_an_overflow_is_never_silent(run, name, holder, strict):
    def start(dtype):
        model = nn.Linear(2, 2, bias=False, dtype=dtype)
        optimizer = torch.optim.Adam(model.parameters())
        return model.weight, {**HOLDERS[holder](model), "optimizer": optimizer}

    (weight, old), (narrow, new) = start(torch.float32), start(torch.half)
    weight.grad = torch.full_like(weight, 1e5)
    if name != "grad":
        old["optimizer"].step(), old["optimizer"].zero_grad()
    before = narrow.clone()
    expected = pytest.raises(RuntimeError, match=name) if strict else pytest.warns(match=name)
    with expected:
        run(old, new, strict=strict)
    assert not strict or (narrow.equal(before) and narrow.grad is None)


def test_a_gradient_that_float8_would_clip_is_refused(run):
    old, new = nn.Linear(2, 2), nn.Linear(2, 2).to(torch.float8_e4m3fn)
    old.weight.grad = torch.full_like(old.weight, 1e4)
    with pytest.raises(RuntimeError, match=r"weight\.grad.* too large"):
        run({"model": old}, {"model": new})


def test_moments_that_fit_arrive_after_they_have_been_looked_at(run):
    weights = [torch.ones(2, dtype=each, requires_grad=True) for each in (torch.float, torch.half)]
    old, new = (torch.optim.SGD([weight], momentum=0.5) for weight in weights)
    weights[0].grad = torch.tensor([3.0, 5.0])
    old.step()
    run({"optimizer": old}, {"optimizer": new})
    assert new.state[weights[1]]["momentum_buffer"].tolist() == weights[1].grad.tolist() == [3, 5]
