import gc
import threading

import cloudpickle
import pytest
import torch

import fastmove

from ..support import assert_same, mixed, python
from ..training import SCHEDULERS, Trainer


def test_a_snapshot_is_the_object_at_the_call_and_restores_many_times(tmp_path):
    trainer = Trainer(SCHEDULERS["OneCycleLR"])
    trainer.train(3)
    with fastmove.snapshot(trainer) as snapshot:
        future = fastmove.save_async(trainer, tmp_path / "async")
        expected = trainer.train(4)
        assert snapshot.restore().train(4) == snapshot.restore().train(4) == expected
        assert snapshot.restore("meta").model[0].weight.is_meta
        snapshot.save(tmp_path / "sync")
    assert future.result() is None
    assert (tmp_path / "sync").read_bytes() == (tmp_path / "async").read_bytes()
    assert torch.load(tmp_path / "async", weights_only=False).train(4) == expected
    with pytest.raises(ValueError, match="closed"):
        snapshot.restore()


def test_pickle_module():
    assert fastmove.snapshot(lambda: 4, pickle_module=cloudpickle).restore()() == 4


class Gate:
    """A progress callback that holds its save up, like a slow disk."""

    def __init__(self):
        self.opened = threading.Event()

    def __call__(self, done, total):
        assert self.opened.wait(60)


def test_saves_finish_in_order_and_a_slow_disk_holds_the_caller_back(tmp_path):
    gate, path, captured = Gate(), tmp_path / "f", []

    class Third:
        def __reduce__(self):
            captured.append(gate.opened.is_set())
            return str, ("third",)

    futures = [fastmove.save_async(mixed(), path, progress=gate), fastmove.save_async(2, path)]
    threading.Timer(0.2, gate.opened.set).start()
    futures.append(fastmove.save_async(Third(), path))
    assert captured == [True]
    assert fastmove.load(path, weights_only=False) == "third"


def test_a_blocking_save_comes_after_a_pending_one(tmp_path, monkeypatch):
    gate = Gate()
    monkeypatch.chdir(tmp_path)
    future = fastmove.save_async("old", "f", progress=gate)
    monkeypatch.chdir("/")
    threading.Timer(0.2, gate.opened.set).start()
    fastmove.save("new", tmp_path / "f")
    future.result()
    assert torch.load(tmp_path / "f") == "new"


def test_a_callback_may_save(tmp_path):
    gate, obj, done = Gate(), mixed(), threading.Event()
    first = fastmove.save_async(1, tmp_path / "f", progress=gate)
    fastmove.save_async(2, tmp_path / "f")
    first.add_done_callback(lambda _: (fastmove.save(obj, tmp_path / "f"), done.set()))
    gate.opened.set()
    assert done.wait(60)
    assert_same(torch.load(tmp_path / "f"), obj)


def test_an_error_reaches_the_future_and_the_next_save_works(tmp_path):
    with pytest.raises(TypeError, match="lock"):
        fastmove.save_async(threading.Lock(), tmp_path / "f")
    future = fastmove.save_async(1, tmp_path / "missing" / "f")
    assert isinstance(future.exception(), FileNotFoundError)
    del future
    gc.collect()  # no warning
    fastmove.save_async(1, tmp_path / "f").result()


def test_exit_waits_for_saves_and_warns_of_errors_nobody_saw(tmp_path):
    code = """
        import atexit, time
        warnings.simplefilter("always")
        os.chdir(sys.argv[1])
        fastmove.save_async(1, "missing/dropped")
        kept = fastmove.save_async(1, "missing/kept")
        fastmove.save_async(2, "slow", progress=lambda *_: time.sleep(0.3))
        atexit.register(fastmove.save_async, 3, "late")
    """
    errors = python(code, tmp_path).stderr
    assert "dropped in the background failed" in errors and "kept in the background" in errors
    assert (torch.load(tmp_path / "slow"), torch.load(tmp_path / "late")) == (2, 3)


def test_overlap_takes_optimizers_and_copies_cpu_tensors_at_once():
    trainer = Trainer(SCHEDULERS["StepLR"])
    snapshot = fastmove.snapshot(trainer, overlap=trainer.optimizer)
    assert trainer.train(3) == snapshot.restore().train(3)
    for wrong in (True, trainer.model, [trainer.optimizer, trainer.scheduler]):
        with pytest.raises(TypeError, match="one optimizer or several"):
            fastmove.snapshot(trainer, overlap=wrong)
