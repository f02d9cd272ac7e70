import errno
import os
import pickle
import random
import shutil
import struct
import types

import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import fastmove
from fastmove import Checkpoints
from fastmove._compat import _system

from ..support import SAMPLES, assert_same


def fresh(seed=0):
    torch.manual_seed(seed), random.seed(seed), np.random.seed(seed)
    model = nn.Sequential(nn.Linear(4, 4), nn.Dropout(0.5), nn.Linear(4, 1))
    loose = nn.Parameter(torch.ones(1))
    optimizer = torch.optim.Adam([*model.parameters(), loose])
    return {"nets": [model, loose], "optimizer": optimizer, "noise": torch.Generator(), "epoch": 0}


def advance(state, steps):
    losses, optimizer = [], state["optimizer"]
    for step in steps:
        batch = torch.randn(3, 4, generator=state["noise"]) + random.gauss(0, 1) + np.random.randn()
        loss = state["nets"][0](batch).sum() * optimizer.param_groups[0]["params"][-1].sum()
        loss.backward()
        if step % 3 == 0:
            optimizer.step()
            optimizer.zero_grad()
        state["epoch"] += 1
        losses.append((state["epoch"], loss.item()))
    return losses


def tiny(value=0.0):
    return {"w": torch.full((64,), float(value))}


def saving(folder, *steps, after=None, **options):
    with Checkpoints(folder, **options) as checkpoints:
        if after is not None:
            checkpoints.restore(tiny(), after)
        for step in steps:
            step, loss = step if isinstance(step, tuple) else (step, None)
            checkpoints.save(tiny(step), step, loss=loss)
    return checkpoints


def damage_data(path):
    data = path.read_bytes()
    weights = torch.load(path)["w"].numpy().tobytes()
    path.write_bytes(data.replace(weights, weights[:-1] + b"\1"))


def cut(path):
    path.write_bytes(path.read_bytes()[:500])


@pytest.mark.parametrize("at", [0, 1, 3, 5])
def test_a_cut_anywhere_in_an_accumulation_resumes_exactly(folder, at):
    with Checkpoints(folder) as checkpoints:
        assert checkpoints.restore(state := fresh()) is None and checkpoints.steps() == []
        advance(state, range(1, at + 1))
        checkpoints.save(state, at)
        expected = advance(state, range(at + 1, 11))
    for target in (state, fresh(9)):  # the first has gradients of its own
        assert Checkpoints(folder).restore(target) == at
        assert advance(target, range(at + 1, 11)) == expected


def test_torch_opens_it_with_its_defaults(tmp_path):
    advance(state := fresh(), range(1, 5))
    (checkpoints := Checkpoints(tmp_path)).save(state, 4, loss=torch.ones(1, requires_grad=True))
    assert_same(torch.load(checkpoints.path(4))["nets"][0], state["nets"][0].state_dict())


def test_it_keeps_the_newest_and_the_best_across_restarts(folder):
    options = {"keep": 2, "keep_best": 2}
    saving(folder, (1, 5.0), (2, 1.0), (3, float("nan")), (4, 2.0), (5, 9.0), **options)
    assert saving(folder, (6, 3.0), 7, (8, 4.0), **options).steps() == [2, 4, 7, 8]
    assert saving(folder, (9, 0.5), 10, 11, **options).steps() == [2, 9, 10, 11]


def test_saves_after_going_back_win_over_the_stale_ones(folder):
    assert saving(folder, 10, 20, 30).restore(state := tiny(), 10) == 10 and state["w"][0] == 10
    assert saving(folder, 11, after=10).restore(state) == 11
    assert saving(folder, 12, after=11).steps() == [10, 11, 12, 30]
    with pytest.raises(FileNotFoundError, match=r"\[10, 11, 12, 30\]"):
        Checkpoints(folder).restore(state, 20)


def test_files_of_others_stay(tmp_path):
    checkpoints = saving(tmp_path, 1)
    shutil.copy(checkpoints.path(1), tmp_path / "best.pt")
    shutil.copy(checkpoints.path(1), checkpoints.path(0))
    torch.save(tiny(-1), checkpoints.path(2))
    (tmp_path / "step-00000003").mkdir()
    (tmp_path / "step-00000003" / "notes").touch()
    others = set(os.listdir(tmp_path)) - {checkpoints.path(1).name}
    saving(tmp_path, 2, 4, keep=1)
    assert saving(tmp_path, 5, keep=1).steps() == [5]
    assert set(os.listdir(tmp_path)) == others | {"step-00000005.pt"}
    assert torch.load(tmp_path / "step-00000002.pt")["w"][0] == -1


@pytest.mark.parametrize("harm", [damage_data, cut, lambda path: path.write_bytes(b"")])
def test_damage_is_passed_over_and_never_starts_from_nothing(tmp_path, harm):
    paths = list(map(saving(tmp_path, 1, 2).path, (1, 2)))
    harm(paths[1])
    checkpoints = Checkpoints(tmp_path, keep=2)
    with pytest.warns(UserWarning, match="step-00000002.*goes on from step 1"):
        assert checkpoints.restore(state := tiny()) == 1 and state["w"][0] == 1
    with pytest.raises(fastmove.CorruptDataError):
        checkpoints.restore(state, 2)
    checkpoints.save(tiny(3), 3)
    assert checkpoints.steps() == [1, 3]
    harm(checkpoints.path(3)), harm(paths[0])
    with pytest.raises(fastmove.CorruptDataError, match="no checkpoint in"):
        Checkpoints(tmp_path).restore(state := tiny(7))
    assert_same(state, tiny(7))


@pytest.mark.parametrize("state", [{"w": torch.ones(3)}, {**tiny(), "more": 1}, {"v": 1}, {}])
def test_a_state_that_does_not_match_raises(tmp_path, state):
    with pytest.raises(RuntimeError, match=r"mismatch|key|Nothing"):
        saving(tmp_path, 1, 2).restore(state)


def test_a_failed_save_removes_nothing_and_is_raised_once(tmp_path, monkeypatch):
    def full(descriptor):
        raise OSError(errno.ENOSPC, "full")

    saving(tmp_path, 1)
    monkeypatch.setattr(_system, "sync", full)
    with pytest.raises(OSError, match="full"):
        saving(tmp_path, 2, keep=1)
    with Checkpoints(tmp_path, keep=1) as checkpoints:
        checkpoints.save(tiny(), 3)
        assert checkpoints.steps() == [1]
        monkeypatch.undo()
        with pytest.raises(OSError, match="full"):
            checkpoints.save(tiny(), 4)
    assert checkpoints.steps() == [4]


def test_best_is_the_kept_step_with_the_lowest_loss(folder):
    assert Checkpoints(folder).best() is None
    with pytest.raises(ValueError, match="Pass loss="):
        saving(folder, 1, (2, float("nan"))).best()
    checkpoints = saving(folder, (3, 2.0), (4, -float("inf")), (5, 1.0), (6, 3.0), 7, keep=4)
    assert checkpoints.best() == 5
    assert saving(folder, 8, 9, keep=4).best() == 5
    assert saving(folder, 10, keep=5, keep_best=0).steps() == [6, 7, 8, 9, 10]


def test_due_counts_from_the_start_and_then_from_the_last_save(tmp_path, monkeypatch):
    now = [100.0]
    monkeypatch.setattr(
        "fastmove.runs.checkpoints.time", types.SimpleNamespace(monotonic=lambda: now[0])
    )
    with Checkpoints(tmp_path) as checkpoints:
        now[0] += 60
        assert checkpoints.due(60) and not checkpoints.due(61)
        checkpoints.save(tiny(), 1)
        now[0] += 5
        assert checkpoints.due(5) and not checkpoints.due(6)


def test_a_header_is_read_without_going_through_the_pickle(tmp_path, monkeypatch):
    saving(tmp_path, 1, (2, 0.5))
    monkeypatch.delattr(fastmove.runs.header, "load")
    assert Checkpoints(tmp_path).best() == 2


def test_a_damaged_header_is_not_believed(tmp_path):
    path = saving(tmp_path, (1, 1.0), (2, 3.0)).path(2)
    path.write_bytes(path.read_bytes().replace(struct.pack(">d", 3), struct.pack(">d", 0.5)))
    assert Checkpoints(tmp_path).steps() == [1]


@pytest.mark.parametrize("options", [{"keep": 0}, {"keep_best": -1}])
def test_bad_counts_are_refused(tmp_path, options):
    with pytest.raises(ValueError, match="or more"):
        Checkpoints(tmp_path, **options)


@pytest.mark.filterwarnings("ignore:.*saved by 2 ranks")
@pytest.mark.parametrize("step", [1, 2], ids=["file", "sharded"])
def test_the_stored_samples(step):
    state = {"model": (model := nn.Linear(2, 2, bias=False)), "epoch": 0}
    assert Checkpoints(SAMPLES / "run-v1").restore(state, step) == step
    assert model.weight.eq(step).all() and model.weight.grad.eq(1).all()
    assert state["epoch"] == torch.initial_seed() == step


@pytest.mark.filterwarnings("ignore:.*saved by 2 ranks")
@pytest.mark.parametrize("step", [1, 2], ids=["file", "sharded"])
@pytest.mark.parametrize("name", ["run-v1-adam", "run-v2", "run-v3"])
def test_the_stored_samples_with_an_optimizer(name, step):
    model, more = nn.Linear(2, 2, bias=False), {} if "v1" in name else {"numpy": None}
    state = {"model": model, "optimizer": torch.optim.SGD(model.parameters()), "epoch": 0, **more}
    with pytest.raises(RuntimeError, match="optimizer is SGD"):
        Checkpoints(SAMPLES / name).restore(state, step)
    state["optimizer"] = optimizer = torch.optim.Adam(model.parameters())
    assert Checkpoints(SAMPLES / name).restore(state, step) == state["epoch"] == step
    assert model.weight.eq(step).all() and optimizer.state[model.weight]["exp_avg"].eq(0.1).all()
    if more:
        number, array, generator = state["numpy"]
        assert (type(number), array.tolist()) == (np.float32, list(range(step)))
        assert generator.random() == np.random.default_rng(step).random()


def test_a_save_waits_for_the_streams_on_which_fsdp_reduces(tmp_path, join, monkeypatch):
    join()
    model, awaited = fully_shard(nn.Linear(4, 3), mesh=init_device_mesh("cpu", (1,))), []
    model(torch.randn(2, 4)).sum().backward()
    monkeypatch.setattr(torch.cpu.Stream, "wait_stream", lambda _, other: awaited.append(other))
    Checkpoints(tmp_path).save(model, 1).result()
    streams = model._get_fsdp_state()._comm_ctx
    assert awaited == [streams.reduce_scatter_stream, streams.all_reduce_stream]


@pytest.mark.parametrize("is_sharded", [False, True])
def test_an_optimizers_state_keeps_its_own_dtype(tmp_path, join, is_sharded):
    def made():
        model = nn.Linear(300, 300, bias=False, dtype=torch.bfloat16)
        return model.weight, {"model": model, "optimizers": [torch.optim.SGD(model.parameters())]}

    if is_sharded:
        join()
    weight, state = made()
    own = {"master": torch.rand(300, 300), "count": torch.tensor(1001)}
    state["optimizers"][0].state[weight] = own
    Checkpoints(tmp_path).save(state, 1).result()
    assert sum(f.stat().st_size for f in tmp_path.rglob("*")) < 300 * 300 * 8  # written once
    weight, state = made()
    Checkpoints(tmp_path).restore(state)
    assert_same(state["optimizers"][0].state[weight], own)


def test_one_that_was_made_before_the_process_group_refuses(tmp_path, join, monkeypatch):
    checkpoints = saving(tmp_path, 1)
    join()
    monkeypatch.setattr(dist, "get_world_size", lambda: 2)
    for call in (checkpoints.save, checkpoints.restore):
        with pytest.raises(RuntimeError, match="after init_process_group"):
            call(tiny(), 1)


def test_a_side_group_that_cannot_connect_names_the_setting(tmp_path, join, monkeypatch):
    join()
    checkpoints = Checkpoints(tmp_path)
    with monkeypatch.context() as patch, pytest.raises(RuntimeError, match="GLOO_SOCKET_IFNAME"):
        patch.setenv("GLOO_SOCKET_IFNAME", "no-such-one")
        checkpoints.save(tiny(), 1)
    checkpoints.save(tiny(), 1).result()


def test_saving_a_step_again_keeps_its_loss(tmp_path):
    checkpoints = saving(tmp_path, (1, 2.0), (2, 1.0), 2, 3, keep=1, keep_best=1)
    assert checkpoints.steps() == [2, 3]
    checkpoints.save(state := tiny(), checkpoints.restore(state, 2))
    checkpoints.save(state, 4, loss=3.0)
    assert checkpoints.steps() == [2, 4]


def test_the_file_of_a_single_process_resumes_under_fsdp(tmp_path, join):
    def made(wrap):
        wrap(model := nn.Linear(4, 3))
        return {"model": model, "optimizer": torch.optim.Adam(model.parameters())}

    def train(state, steps):
        for step in steps:
            state["model"](torch.randn(2, 4)).square().sum().backward()
            if step % 2 == 0:
                state["optimizer"].step(), state["optimizer"].zero_grad()
        return state["model"].weight

    train(state := made(id), [1, 2, 3])
    Checkpoints(tmp_path).save(state, 3).result()
    expected = train(state, [4])
    join()
    state = made(lambda model: fully_shard(model, mesh=init_device_mesh("cpu", (1,))))
    with torch.no_grad():  # which leaves the parameters gathered
        state["model"](torch.ones(1, 4))
    assert Checkpoints(tmp_path).restore(state) == 3
    assert train(state, [4]).full_tensor().equal(expected)


def test_a_cut_before_hsdps_all_reduce_resumes_exactly(tmp_path, join):
    def made():
        mesh = init_device_mesh("cpu", (1, 1), mesh_dim_names=("replicate", "shard"))
        return fully_shard(nn.Linear(4, 3), mesh=mesh)

    def gradient(model, all_reduce):
        model.set_requires_all_reduce(all_reduce)
        model(torch.randn(2, 4)).sum().backward()
        return model.weight.grad

    join()
    assert gradient(model := made(), False) is None
    Checkpoints(tmp_path).save(model, 1).result()
    expected = gradient(model, True)
    Checkpoints(tmp_path).restore(model := made())
    assert gradient(model, True).equal(expected)


def test_a_shard_of_another_step_is_damage(tmp_path, join):
    join()
    with Checkpoints(tmp_path) as checkpoints:
        for step in (1, 2):
            checkpoints.save({"weight": torch.full((4,), step)}, step)
    first, second = (checkpoints.path(step) / "__0_0.distcp" for step in (1, 2))
    assert first.stat().st_size == second.stat().st_size
    second.write_bytes(first.read_bytes())
    with pytest.raises(fastmove.CorruptDataError, match=r"__0_0.distcp .* may be another step's"):
        fastmove.load(second.parent)
    with pytest.warns(UserWarning, match="goes on from step 1"):
        assert Checkpoints(tmp_path).restore({"weight": torch.zeros(4).long()}) == 1


def test_it_is_pickled_as_its_settings(tmp_path):
    with Checkpoints(tmp_path, keep=1) as checkpoints:
        checkpoints.save(state := {"weight": torch.ones(1)}, 1)
    with pickle.loads(pickle.dumps(checkpoints)) as copied:
        copied.save(state, copied.restore(state) + 1)
    assert copied.steps() == [2]


def test_one_that_an_earlier_release_has_pickled():
    """As `Checkpoints("memory://run", keep=5, keep_best=2)`, after a restore."""
    old = pickle.loads((SAMPLES / "checkpoints-0.2.pkl").read_bytes())
    assert pickle.dumps(old) == pickle.dumps(Checkpoints("memory://run", keep=5, keep_best=2))
