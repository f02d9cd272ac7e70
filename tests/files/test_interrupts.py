"""Failures, interrupts, signal handlers and other threads in the middle of a save."""

import contextlib
import errno
import functools
import gc
import os
import pickle
import signal
import threading
import time
import weakref

import pytest
import torch
from torch import nn

import fastmove

from ..interrupting import Interrupting, raising
from ..mixin.test_mixin import PICKLERS
from ..support import ROUTES, Box, python


class Built(Box):
    def __reduce__(self):
        return Built, (self.value,)


class Keeping(Box):
    """Keeps the reduce value, and so the token of a dump that has failed."""

    kept = ()

    def __reduce_ex__(self, protocol):
        reduced = super().__reduce_ex__(protocol)
        Keeping.kept += (reduced,)
        return reduced

    def __reduce__(self):
        return Keeping, (self.value,)


ROOTS = {"state": Box, "arguments": Built, "kept": Keeping, "portable": fastmove.portable}
SWEPT = ("pickle-2", "pickle-5", "cloudpickle", "dill", "joblib")


def sweep_a_dump(name, root, device, count):
    """Fails a dump at points spread over it, keeps the error, and dumps again from that line."""
    (dumps, loads), root = PICKLERS[name], ROOTS[root]
    tensors, errors, value = [torch.zeros(300).to(device) for _ in range(2)], [], 0.0
    for _ in range(2):
        with Interrupting() as whole:
            dumps(root([*tensors, tensors[0][1:]]))
    points = range(1, whole.points, whole.points // count + 1)
    for number, point in enumerate(points):
        failing = Interrupting(point, raising((KeyboardInterrupt, OSError)[number % 2]))
        later = (root, list) if number % 3 else (list, root)
        for wrap, guard in ((root, failing), *((wrap, contextlib.nullcontext()) for wrap in later)):
            value += 1
            for tensor in tensors:
                tensor.copy_(torch.full((300,), value))
            obj = wrap([*tensors, tensors[0][1:]])
            try:
                with guard:
                    data = dumps(obj)
            except BaseException as error:
                assert guard is failing, point
                errors.append(error)
                continue
            loaded = loads(data)
            assert [t.cpu()[-1] for t in getattr(loaded, "value", loaded)] == [value] * 3, point
            if guard is not failing and root is not Keeping:
                assert (b"_load_from_bytes" in data) == (wrap is list), point
    assert len(errors) > len(points) * (0.5 if root is Keeping else 0.8)
    errors.clear()
    Keeping.kept = ()
    gc.collect()


# An error that is raised in a generator which is being closed has nowhere to go.
unraisable = pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")


@unraisable
@pytest.mark.parametrize("root", ROOTS)
@pytest.mark.parametrize("name", SWEPT)
def test_a_failure_at_any_point_leaves_later_dumps_right(name, root):
    sweep_a_dump(name, root, "cpu", 2000 if name == "pickle-5" and root != "kept" else 60)


class Refusing:
    def __reduce__(self):
        raise ValueError("no")


@pytest.mark.parametrize("bad", [Refusing, threading.Lock, lambda: lambda: 0])
@pytest.mark.parametrize("route", [*ROUTES, "dill", "cloudpickle", "async", "old protocol"])
def test_a_failed_dump_keeps_no_tensor_alive(route, bad, tmp_path):
    others = {
        "dill": lambda obj: PICKLERS["dill"][0](Box([obj, Refusing()])),
        "cloudpickle": lambda obj: PICKLERS["cloudpickle"][0](Box([obj, Refusing()])),
        "async": lambda obj: fastmove.save_async(obj, tmp_path / "f"),
        "old protocol": lambda obj: fastmove.pickle.dumps(obj, 2),
    }
    module = nn.Linear(2, 2)
    references = weakref.ref(module.weight), weakref.ref(module.weight.untyped_storage())
    gc.disable()
    try:
        with contextlib.suppress(Exception):
            {**ROUTES, **others}[route]([module, bad()])
            pytest.fail("it was saved")
        del module
        assert [reference() for reference in references] == [None, None]
    finally:
        gc.enable()


def test_a_failed_write_keeps_no_tensor_alive():
    stock = [functools.partial(pickle.dump, protocol=protocol) for protocol in (4, 5)]
    gc.disable()
    try:
        for save in (fastmove.save, fastmove.pickle.dump, *stock):
            box = Box(torch.ones(100_000))
            reference = weakref.ref(box.value.untyped_storage())
            with open("/dev/full", "wb", buffering=0) as file:
                try:  # not pytest.raises, which would keep the traceback
                    save(box, file)
                except OSError as error:
                    assert error.errno == errno.ENOSPC
                else:
                    pytest.fail("the write did not fail")
            del box
            assert reference() is None
    finally:
        gc.enable()


def points_of(call, count):
    call()
    with Interrupting() as whole:
        result = call()
    if result is not None:
        result.result()
    return range(1, whole.points + 1, whole.points // count + 1)


@unraisable
@pytest.mark.filterwarnings("ignore::ResourceWarning")
@pytest.mark.parametrize("save", [fastmove.save_async, fastmove.save])
@pytest.mark.slow
def test_an_interrupt_anywhere_leaves_saving_and_sharing_usable(tmp_path, save):
    path, tensor, errors = tmp_path / "f", torch.zeros(4), []
    for point in points_of(
        functools.partial(save, tensor, path), 1000 if save is fastmove.save_async else 300
    ):
        try:
            with Interrupting(point, raising(KeyboardInterrupt)):
                save(tensor, path)
        except KeyboardInterrupt as error:
            errors.append(error)
        tensor.share_memory_()
        tensor = torch.full((4,), point)
        fastmove.save_async(tensor, path)
        assert fastmove.load(path)[0] == point
    assert len(errors) > 100
    errors.clear()
    gc.collect()


def awaited(obj, path):
    fastmove.save_async(obj, path).result(60)


class Marker:
    """Tells a handler that the save has taken its turn."""

    reached = False

    def __reduce__(self):
        Marker.reached = True
        return set, ()


@pytest.mark.parametrize("inner", [fastmove.save, awaited])
@pytest.mark.parametrize("outer", [fastmove.save_async, fastmove.save])
@pytest.mark.slow
def test_a_handler_may_save_at_any_point_and_its_file_wins(tmp_path, outer, inner):
    path, tensor, won = tmp_path / "f", torch.zeros(4), []

    def handler():
        won.append(Marker.reached)
        inner(["handler", tensor], path)

    for point in points_of(lambda: outer([Marker(), tensor], path), 250):
        Marker.reached, count = False, len(won)
        with Interrupting(point, handler):
            future = outer([Marker(), tensor], path)
        assert future is None or future.result(60) is None
        assert won[count:] != [True] or fastmove.load(path)[0] == "handler", point
        assert os.listdir(tmp_path) == ["f"]
    assert sum(won) > 50


def test_sigterm_while_save_async_captures(tmp_path):
    class Preempted:
        def __reduce__(self):
            signal.raise_signal(signal.SIGTERM)
            return str, ("interrupted",)

    def handler(*_):
        for name in "abc":  # more than the queue has room for
            fastmove.save_async(name, tmp_path / name)
        with pytest.raises(TypeError):
            fastmove.save(threading.Lock(), tmp_path / "failed")
        fastmove.save("handler", tmp_path / "f")

    previous = signal.signal(signal.SIGTERM, handler)
    try:
        for name in ("failed", "f"):
            fastmove.save_async(Preempted(), tmp_path / name).result(60)
    finally:
        signal.signal(signal.SIGTERM, previous)
    loaded = [fastmove.load(tmp_path / name, weights_only=False) for name in ("f", "failed", "c")]
    assert loaded == ["handler", "interrupted", "c"]


def test_each_failed_background_save_is_reported(tmp_path):
    code = """
        import atexit, multiprocessing
        warnings.simplefilter("default")
        os.chdir(sys.argv[1])
        kept = []
        def fail(name):
            for _ in range(2):
                fastmove.save_async(1, f"missing/{name}")
                kept.append(fastmove.save_async(1, f"missing/{name}"))
        worker = multiprocessing.get_context("fork").Process(target=fail, args=("child",))
        worker.start(), worker.join()
        fail("main")
        atexit.register(fail, "late")
    """
    errors = python(code, tmp_path).stderr
    assert [errors.count(f"{x} in the background failed") for x in ("child", "main", "late")] == [
        4
    ] * 3


def test_a_progress_callback_may_switch_greenlets(tmp_path, tune):
    greenlet = pytest.importorskip("greenlet")
    tune(threads=4)
    state, main, switches = (
        [torch.full((4 << 20,), n) for n in range(16)],
        greenlet.getcurrent(),
        [],
    )

    def progress(done, total):
        if 0 < done < total:
            switches.append(done)
            main.switch()

    def work():
        while len(switches) < 4:
            fastmove.save(state, tmp_path / "f", progress=progress)
            assert all(map(torch.equal, state, fastmove.load(tmp_path / "f", progress=progress)))

    def overwrite_the_stack(depth):
        return list(map(overwrite_the_stack, [depth - 1])) if depth else time.sleep(0.02)

    worker = greenlet.greenlet(work)
    while not worker.dead:
        worker.switch()
        overwrite_the_stack(200)
