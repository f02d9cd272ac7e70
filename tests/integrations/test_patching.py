"""Under `patch_torch`, against torch by itself."""

import contextlib
import copy
import functools
import io
import pickle
import tempfile
import threading
from concurrent.futures import ThreadPoolExecutor
from multiprocessing.reduction import ForkingPickler

import numpy as np
import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch import nn

import fastmove
from fastmove.transfer import engine

from ..fuzz.properties import saved, unzipped
from ..support import SAMPLES, Net, assert_same, mixed, quiet

SAVE, LOAD = torch.save, torch.load
DTYPES = torch.bool, torch.bfloat16, torch.uint16, torch.float8_e4m3fn, torch.cfloat


@pytest.fixture(autouse=True)
def undone():
    yield
    assert (torch.save, torch.load) == (SAVE, LOAD)
    assert (torch.serialization.save, torch.serialization.load) == (SAVE, LOAD)


@pytest.fixture
def moves(monkeypatch):
    """For each use of the engine, whether it wrote."""
    calls, move = [], engine.move
    monkeypatch.setattr(
        engine, "move", lambda *a, **k: (calls.append(k["writing"]), move(*a, **k))[1]
    )
    return calls


class Tagged(nn.Parameter):
    pass


def hooked():
    module = nn.Linear(2, 2)
    module.register_forward_hook(print)
    return module


def scheduler():
    return torch.optim.lr_scheduler.StepLR(torch.optim.SGD([nn.Parameter(torch.ones(1))]), 1)


def with_attribute():
    tensor = nn.Parameter(torch.ones(2))
    tensor.note = "kept"
    return tensor


OBJECTS = {
    "views": mixed,
    "dtypes": lambda: [torch.zeros(16, dtype=torch.uint8).view(d) for d in DTYPES],
    "module": lambda: nn.Linear(2, 2),
    "drop-in": Net,
    "hooks": hooked,
    "scheduler": scheduler,
    "subclass": lambda: Tagged(torch.ones(2)),
    "attribute": with_attribute,
    "special": lambda: [torch.eye(2).to_sparse(), torch.ones(2, dtype=torch.cfloat).conj()],
    "quantized": lambda: torch.quantize_per_tensor(torch.ones(2), 0.5, 0, torch.qint8),
    "meta": lambda: [torch.ones(2, device="meta"), torch.UntypedStorage(4, device="meta")],
    "storages": lambda: [torch.ones(2).storage(), torch.ones(2).untyped_storage()],
    "values": lambda: [torch.device("cuda:3"), torch.Generator(), np.arange(100_000), {1}],
    "parametrized": lambda: nn.utils.parametrizations.weight_norm(nn.Linear(2, 2)),
    "unpicklable": lambda: [torch.ones(1), threading.Lock()],
}


def outcome(work):
    try:
        return work()
    except Exception as error:
        return type(error)


@pytest.mark.parametrize("name", OBJECTS)
def test_a_file_holds_and_needs_what_torchs_own_does(name):
    def contents(data, weights_only):
        """Saved again by torch alone and without a memo, equal objects give equal bytes."""
        loaded = torch.load(io.BytesIO(data), weights_only=weights_only)
        members = unzipped(saved(loaded, pickle_module=WithoutMemo))
        return {key: value for key, value in members.items() if key[0] != "."}

    def facts(data):
        if isinstance(data, type):
            return data
        assert b"fastmove" not in data
        return [outcome(functools.partial(contents, data, flag)) for flag in (True, False)]

    with quiet():
        obj = OBJECTS[name]()
        theirs = outcome(lambda: saved(obj))
        with fastmove.patch_torch():
            ours = outcome(lambda: saved(obj, torch.save))
            read_under_it = facts(theirs)
        assert facts(ours) == facts(theirs) == read_under_it
        assert name in ("meta", "parametrized", "unpicklable") or type(facts(ours)[1]) is dict


class WithoutMemo:
    class Pickler(pickle.Pickler):
        def dump(self, obj):
            self.fast = True
            super().dump(obj)


def test_it_nests_and_ends_in_any_order(moves):
    first, second = fastmove.patch_torch(), fastmove.patch_torch()
    kept = torch.save
    first.undo(), first.undo()
    torch.load(io.BytesIO(saved(torch.ones(1), torch.serialization.save)))
    assert moves[0] and not moves[-1]
    second.undo(), moves.clear()
    assert LOAD(io.BytesIO(saved(torch.ones(1), kept))) == 1 and not moves


def test_somebody_elses_wrapper_sees_each_call_and_stays(monkeypatch):
    calls = []
    with monkeypatch.context() as patches:
        patches.setattr(torch, "load", wrapper := lambda *a: (calls.append(1), LOAD(*a))[1])
        with fastmove.patch_torch():
            assert torch.load(io.BytesIO(saved(5))) == 5 and calls
        assert torch.load is wrapper
        with fastmove.patch_torch():
            torch.load = later = functools.partial(torch.load)
        assert torch.load is later


def test_threads_patch_and_undo_at_once():
    def work(number):
        with fastmove.patch_torch():
            assert torch.save is not SAVE
            return torch.load(io.BytesIO(saved(torch.tensor(number), torch.save))).item()

    with ThreadPoolExecutor(8) as pool:
        assert list(pool.map(work, range(200))) == list(range(200))


def test_what_is_built_on_torch_save_works(tmp_path):
    state = mixed()
    with fastmove.patch_torch(), quiet():
        assert_same(pickle.loads(pickle.dumps(state["t3"])), state["t3"])
        assert_same(pickle.loads(ForkingPickler.dumps(state["t2"])), state["t2"])
        assert_same(copy.deepcopy(state), state)
        assert pickle.loads(pickle.dumps(torch.save)) is torch.save
        dcp.save({"w": state["t4"], "n": [1, "a"]}, checkpoint_id=tmp_path)
        dcp.load(loaded := {"w": torch.zeros_like(state["t4"]), "n": None}, checkpoint_id=tmp_path)
    assert_same(loaded, {"w": state["t4"], "n": [1, "a"]})


CALLS = {
    "no folder": lambda path: torch.save(1, path / "f"),
    "no file": lambda path: torch.load(path),
    "a folder": lambda path: torch.load(path.parent),
    "a missing device": lambda path: torch.load(SAMPLES / "stock.pt", {"cuda:0": "cuda:99"}),
    "our keyword": lambda path: torch.save(1, path, fsync=True),
    "our other keyword": lambda path: (SAVE([1], path), torch.load(path, select=0)),
    "keywords": lambda path: (torch.save(obj=1, f=path), torch.load(f=path, mmap=True)),
    "legacy": lambda path: (
        torch.save(1, path, _use_new_zipfile_serialization=False),
        path.read_bytes(),
        torch.load(path, weights_only=False),
    ),
    "a pickle": lambda path: torch.load(io.BytesIO(pickle.dumps(1)), weights_only=False),
    "no stream": lambda path: torch.save(1, 5),
}


@pytest.mark.parametrize("name", CALLS)
def test_a_call_ends_as_it_does_without_it(tmp_path, name):
    theirs = outcome(lambda: CALLS[name](tmp_path / "a"))
    with fastmove.patch_torch():
        assert outcome(lambda: CALLS[name](tmp_path / "b")) == theirs


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine without a GPU")
def test_a_missing_device_stays_torchs_error():
    with fastmove.patch_torch(), pytest.raises(RuntimeError, match="CUDA"):
        torch.load(SAMPLES / "stock.pt")


def test_whoever_has_the_file_open_sees_each_save():
    with fastmove.patch_torch(), tempfile.NamedTemporaryFile(buffering=0) as file:
        for number in range(2):
            torch.save(number, file.name)
            file.seek(0)
            assert torch.load(file) == number


def test_a_failed_save_keeps_the_old_file_and_damage_is_seen(tmp_path):
    with fastmove.patch_torch():
        torch.save(weights := torch.full((99,), 7.0), path := tmp_path / "f")
        with contextlib.suppress(TypeError):
            torch.save([weights, threading.Lock()], path)
        assert_same(torch.load(path), weights)
        path.write_bytes(path.read_bytes().replace(weights[:9].numpy().tobytes(), bytes(36), 1))
        with pytest.raises(RuntimeError, match="checksum") as caught:
            torch.load(path)
    assert isinstance(caught.value, fastmove.CorruptDataError)


@pytest.mark.linux  # Windows cannot rename over an open file
def test_a_file_that_is_being_loaded_is_still_replaced_atomically(tmp_path):
    def save_meanwhile(storage, location):
        with ThreadPoolExecutor(1) as pool:
            pool.submit(torch.save, 2, path).result()
        inodes.append(path.stat().st_ino)
        return storage

    with fastmove.patch_torch():
        torch.save(torch.ones(1), path := tmp_path / "f")
        inodes = [path.stat().st_ino]
        assert torch.load(path, save_meanwhile) == 1 and torch.load(path) == 2
    assert inodes[0] != inodes[1]
