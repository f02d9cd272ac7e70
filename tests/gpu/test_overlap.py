"""`overlap=optimizer`: only step() waits for the copy of what only step() changes."""

import pytest
import torch
from torch import nn
from torch.optim.optimizer import _global_optimizer_pre_hooks, register_optimizer_step_pre_hook

import fastmove
from fastmove.transfer.hostcopy import HostCopy

from ..cudasim import counting
from ..pickling.rules.test_tensors import Wrapper

VALUES = [torch.full((1000,), float(n)).pin_memory() for n in range(4)]


def assign(tensor, value):
    tensor.detach().copy_(VALUES[value], non_blocking=True)


class Counting(torch.optim.Optimizer):
    """Sets its parameters and their state to the number of steps, without a kernel."""

    def __init__(self, parameters):
        super().__init__(parameters, {})
        self.steps = 0
        for parameter in self.param_groups[0]["params"]:
            self.state[parameter]["moment"] = torch.zeros(1000).to(parameter.device)

    def step(self):
        self.steps += 1
        for parameter, state in self.state.items():
            assign(parameter, self.steps), assign(state["moment"], self.steps)


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = (nn.Parameter(torch.zeros(1000).cuda()) for _ in "12")
        self.register_buffer("mean", torch.zeros(1000).cuda())


@pytest.fixture(autouse=True)
def no_hook_is_left():
    yield
    assert not _global_optimizer_pre_hooks


def state_of(model, *optimizers):
    return {"model": model.state_dict(), "optimizers": [o.state_dict() for o in optimizers]}


def values(state):
    moments = [s["moment"] for o in state["optimizers"] for s in o["state"].values()]
    return {value for t in (*state["model"].values(), *moments) for value in t.cpu().tolist()}


@pytest.mark.parametrize("side", [False, True])
@pytest.mark.parametrize("background", [False, True])
def test_each_optimizer_waits_on_its_own_stream(tmp_path, busy, side, background):
    model = Model()
    optimizers = Counting([model.first]), Counting([model.second])
    streams = [torch.cuda.Stream() if side else torch.cuda.current_stream() for _ in optimizers]
    busy()
    if background:
        future = fastmove.save_async(
            state_of(model, *optimizers), tmp_path / "f", overlap=optimizers
        )
    else:
        snapshot = fastmove.snapshot(state_of(model, *optimizers), overlap=iter(optimizers))
    assign(model.mean, 3)
    torch.cuda.current_stream().synchronize()
    for optimizer, stream in zip(optimizers, streams):
        with torch.cuda.stream(stream):
            optimizer.step(), optimizer.step()
        stream.synchronize()
    assert not _global_optimizer_pre_hooks and model.second.cpu()[0] == 2
    if background:
        future.result()
    assert values(torch.load(tmp_path / "f") if background else snapshot.restore()) == {0}


@pytest.mark.counts
def test_forward_does_not_wait_and_nor_does_the_host():
    model = Model()
    optimizer = Counting(model.parameters())
    fastmove.snapshot(state_of(model, optimizer)).close()
    with counting() as counts:
        snapshot = fastmove.snapshot(state_of(model, optimizer), overlap=optimizer)
        assign(model.first.data, 3)  # behind the version counter's back
        assign(model.mean, 3)
    model.mean.cpu()
    with counting() as stepping:
        optimizer.step()
    assert counts["host_waits"] == stepping["host_waits"] == counts["device_syncs"] == 0
    saved = snapshot.restore("cpu")["model"]
    assert (saved["first"][0], saved["second"][0], saved["mean"][0]) == (3, 0, 0)


@pytest.mark.counts
def test_a_removed_wait_is_caught(monkeypatch):
    monkeypatch.setattr(HostCopy, "hold_back", lambda self: None)
    model = Model()
    optimizer = Counting(model.parameters())
    snapshot = fastmove.snapshot(state_of(model, optimizer), overlap=optimizer)
    optimizer.step()
    torch.cuda.current_stream().synchronize()
    assert values(snapshot.restore()) == {0, 1}


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")
def test_a_compiled_step_waits_without_tracing_the_hook_or_compiling_again(monkeypatch):
    class Traced(Counting):
        """One graph holds all of its step, until the hook comes."""

        def step(self):
            for parameter in self.param_groups[0]["params"]:
                parameter.detach().copy_(source)

    def watched(copy):
        traced.append(torch.compiler.is_compiling())
        hold_back(copy)

    hold_back, traced = HostCopy.hold_back, []
    monkeypatch.setattr(HostCopy, "hold_back", watched)
    model, source = Model(), torch.zeros(1000).cuda()
    optimizer = Traced(model.parameters())
    step = torch.compile(lambda: optimizer.step(), backend="eager")
    try:
        step()
        for number in range(3):
            assign(source, number + 1)
            with (
                fastmove.snapshot(model.state_dict(), overlap=optimizer) as snapshot,
                torch.compiler.set_stance("fail_on_recompile" if number else "default"),
            ):
                step()
                assert model.first.cpu()[0] == number + 1
                assert snapshot.restore("cpu")["first"][0] == number
    finally:
        torch.compiler.reset()
    assert traced == [False] * 3


@pytest.mark.parametrize("skipped", [False, True])
def test_through_a_scaler_with_the_whole_objects_saved(skipped):
    model, scaler, host = Model(), torch.amp.GradScaler("cpu"), nn.Parameter(torch.ones(1000))
    optimizer = Counting([*model.parameters(), host])
    snapshots = [fastmove.snapshot((model, optimizer), overlap=optimizer) for _ in "12"]
    scaler.scale(host.sum() * (torch.inf if skipped else 1)).backward()
    scaler.step(optimizer), scaler.update(), optimizer.step()
    assert model.first.cpu()[0] == 2 - skipped
    for snapshot in snapshots:
        saved, saved_optimizer = snapshot.restore()
        assert saved.first.cpu()[0] == 0 and not saved_optimizer._optimizer_step_pre_hooks


@pytest.mark.parametrize("stepped", [False, True])
@pytest.mark.parametrize(
    ("tensor", "name"),
    [
        (lambda model, optimizer: model.second, r"obj\['model'\]\['second'\]"),
        (lambda model, optimizer: optimizer.state[model.first]["moment"], r".*\[0\]\['moment'\]"),
    ],
)
def test_a_broken_promise_fails_the_snapshot_and_names_the_tensor(tmp_path, stepped, tensor, name):
    model = Model()
    optimizer = Counting(model.parameters())
    snapshot = fastmove.snapshot(state_of(model, optimizer), overlap=optimizer)
    assign(tensor(model, optimizer), 3)
    if stepped:
        optimizer.step()
    for use in (snapshot.wait, snapshot.restore, lambda: snapshot.save(tmp_path / "f")):
        with pytest.raises(RuntimeError, match=f"{name} was changed outside step"):
            use()
    assert not list(tmp_path.iterdir())


def test_a_storage_that_also_holds_a_buffer_is_held_as_usual():
    flat, model = torch.zeros(2000).cuda(), Model()
    model.first.data, model.mean = flat[:1000], flat[1000:]
    snapshot = fastmove.snapshot(state_of(model), overlap=Counting(model.parameters()))
    assign(model.mean, 3)
    model.mean.cpu()
    assert values(snapshot.restore()) == {0}


def test_the_hook_goes_with_its_snapshot_and_disturbs_no_other():
    model, calls = Model(), []
    optimizer = Counting(model.parameters())
    fastmove.snapshot(model, overlap=optimizer).close()
    assert not _global_optimizer_pre_hooks
    with register_optimizer_step_pre_hook(lambda *_: calls.append("before")):
        snapshot = fastmove.snapshot(model, overlap=optimizer)
        with register_optimizer_step_pre_hook(lambda *_: calls.append("after")):
            optimizer.step()
            snapshot.close()
            assert calls == ["before", "after"] and len(_global_optimizer_pre_hooks) == 2


def test_a_snapshot_from_inside_a_step_is_held_as_usual():
    model, taken = Model(), []
    optimizer = Counting(model.parameters())

    def take(*_):
        taken.append(fastmove.snapshot(state_of(model, optimizer), overlap=optimizer))

    optimizer.register_step_pre_hook(take)
    optimizer.step()
    assert model.first.cpu()[0] == 1 and values(taken[0].restore()) == {0}


def test_two_optimizers_over_one_flat_buffer():
    flat, model = torch.zeros(2000).cuda(), Model()
    model.first, model.second = nn.Parameter(flat[:1000]), nn.Parameter(flat[1000:])
    optimizers = Counting([model.first]), Counting([model.second])
    snapshot = fastmove.snapshot(state_of(model, *optimizers), overlap=optimizers)
    for optimizer in optimizers:
        optimizer.step()
    assert flat.cpu().sum() == 2000 and values(snapshot.restore()) == {0}


class Shard(Wrapper):
    def __tensor_flatten__(self):
        return ["inner"], None


def test_a_wrapper_counts_its_own_versions():
    shard = Shard(torch.zeros(1000).cuda())
    snapshot = fastmove.snapshot({"shard": shard}, overlap=Counting([shard]))
    torch.autograd.graph.increment_version(shard)
    with pytest.raises(RuntimeError, match=r"obj\['shard'\].* was changed"):
        snapshot.wait()
