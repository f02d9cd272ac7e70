"""Forked children, such as a DataLoader's workers, in which any CUDA call fails."""

import gc
import multiprocessing
import pickle

import pytest
import torch

import fastmove

from ..support import python
from .support import (
    MAIN_WRITERS,
    WRITERS,
    Holder,
    assert_values,
    assign,
    busy,
    has_kernels,
    in_a_process,
    on_gpu,
    values,
    writer_held,
)

pytestmark = pytest.mark.processes

TABLE = torch.arange(512 * 64.0).reshape(512, 64)


def through_a_loader(data):
    options = {"num_workers": 2, "multiprocessing_context": "fork", "timeout": 60}
    loader = torch.utils.data.DataLoader(data, 64, pin_memory=has_kernels(), **options)
    return torch.cat([rows.to("cuda", non_blocking=True).cpu() for rows in loader])


def status_of_a_fork(work):
    def child():
        torch.set_num_threads(1)
        work()

    process = multiprocessing.get_context("fork").Process(target=child)
    process.start()
    process.join(60)
    process.kill(), process.join()
    return process.exitcode


def load_beside_a_queued_save(folder):
    with writer_held(folder):
        future = fastmove.save_async(on_gpu(values(1)), folder / "f")
        assert_values(through_a_loader(TABLE), TABLE)
    future.result()
    assert_values(torch.load(folder / "f"), values(1))


@pytest.mark.parametrize("setting", [{}, {"PYTORCH_NO_CUDA_MEMORY_CACHING": "1"}], ids=str)
def test_workers_survive_a_queued_save_of_temporary_tensors(tmp_path, setting):
    """Only the queue holds the tensors at the fork. With no cache, to free one is a CUDA call."""
    in_a_process(load_beside_a_queued_save, tmp_path, **setting)


def load_beside_checkpoints(folder):
    data = fastmove.snapshot(TABLE.cuda()).restore("cpu", share=True)  # in pinned memory
    state = on_gpu(values(0))
    with fastmove.Checkpoints(folder / "run", keep=None) as checkpoints:
        for epoch in (1, 2):
            new = on_gpu(values(epoch))
            busy(200)
            assign(state, new)
            checkpoints.save({"state": state}, epoch)
            assert_values(through_a_loader(data), TABLE)
            assert_values(WRITERS["dumps"](state, folder)(), values(epoch))
    for epoch in (1, 2):
        assert_values(torch.load(checkpoints.path(epoch))["state"], values(epoch))


def test_workers_read_a_snapshots_memory_while_checkpoints_are_written(tmp_path):
    in_a_process(load_beside_checkpoints, tmp_path)


def collect_in_a_child(folder):
    data = fastmove.pickle.dumps(on_gpu(values(1)))

    def work_on_the_cpu():
        assert_values(loaded := fastmove.pickle.loads(data), values(1), "cpu")
        for name in MAIN_WRITERS:
            assert_values(WRITERS[name](loaded, folder)(), values(1), "cpu", name)

    assert status_of_a_fork(work_on_the_cpu) == 0
    gc.disable()
    for name, write in WRITERS.items():
        old = Holder(on_gpu(values(2)))
        old.cycle = [old]
        assert_values(write(old.state_dict(), folder)(), values(2), "cuda", name)
        del old
        assert status_of_a_fork(gc.collect) == 0, name
        gc.collect()
    assert_values(pickle.loads(data), values(1), "cuda")


def test_a_child_works_on_the_cpu_and_may_collect_a_model_that_was_saved(tmp_path):
    in_a_process(collect_in_a_child, tmp_path)


def test_work_on_the_cpu_starts_no_cuda_so_that_a_child_can(tmp_path):
    torch.save(torch.arange(3.0).cuda(), tmp_path / "gpu.pt")
    code = """
        import ctypes, os, pickle, sys, torch

        def driver_state():  # an error until cuInit, and then whether there is a context
            flags, active = ctypes.c_uint(), ctypes.c_int()
            ask = ctypes.CDLL("libcuda.so.1").cuDevicePrimaryCtxGetState
            return ask(0, ctypes.byref(flags), ctypes.byref(active)), active.value

        first = driver_state()
        import fastmove
        os.chdir(sys.argv[1])
        tensors = {"a": torch.arange(3e6), "b": torch.ones(3)}
        fastmove.pickle.loads(fastmove.pickle.dumps(tensors))
        pickle.loads(pickle.dumps(fastmove.portable(tensors), 5))
        for name in ("a.pt", "a.safetensors"):
            fastmove.save(tensors, name), fastmove.save_async(tensors, name).result()
            fastmove.load(name), fastmove.load_into(tensors, name)
        fastmove.snapshot(tensors, shared=True).restore()
        with fastmove.Checkpoints("run") as checkpoints:
            checkpoints.save({"t": tensors}, 1), checkpoints.restore({"t": tensors})
        assert fastmove.load("gpu.pt", map_location="cpu").tolist() == [0, 1, 2]
        fastmove.empty_cache()
        assert driver_state() == first and not torch.cuda.is_initialized()
        if first[0]:  # unless importing torch has started the driver
            if not os.fork():
                torch.set_num_threads(1)
                loaded = fastmove.load("gpu.pt")
                os._exit(not (loaded.is_cuda and loaded.tolist() == [0, 1, 2]))
            assert os.wait()[1] == 0
    """
    python(code, tmp_path, prelude=False)
