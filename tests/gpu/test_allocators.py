"""Memory that is freed under a copy, that torch's allocator does not own, or that runs out."""

import contextlib
import ctypes
import gc
import types

import pytest
import torch

import fastmove

from ..cudasim import counting
from .support import (
    MAIN_WRITERS,
    MIB,
    WRITERS,
    assert_values,
    assign,
    busy,
    cloned,
    in_a_process,
    kernels,
    on_gpu,
    values,
    writers,
)
from .test_ordering import check_order, check_recycling


def check_freeing(write, folder, resizes):
    """The blocks belong to another stream, which may take them back at once, as under FSDP."""
    new, junk, home = on_gpu(values(2)), on_gpu(values(9)), torch.cuda.Stream()
    for _ in range(2):  # the second round finds the pools warm, so that nothing waits by accident
        with torch.cuda.stream(home):
            state = on_gpu(values(1))
        busy()
        assign(state, new)
        home.wait_stream(torch.cuda.current_stream())  # for our own work, and not for the copy
        read = write(state, folder)
        for name in state if resizes else ():
            state[name].untyped_storage().resize_(0)
        del state
        with torch.cuda.stream(home):
            taken = [cloned(junk) for _ in range(2)]
        home.synchronize()
        assert_values(read(), values(2))
        del taken


@writers("dumps", "module-5", "save_async", "snapshot", "shared", "checkpoints")
@pytest.mark.parametrize("resizes", [False, True])
def test_memory_may_be_freed_and_reused_straight_after_the_call(write, resizes, tmp_path):
    check_freeing(write, tmp_path, resizes)


@pytest.mark.parametrize("side", [False, True])
@pytest.mark.parametrize("overlap", [False, True])
@pytest.mark.parametrize(
    "resize",
    [lambda t, size: t.untyped_storage().resize_(size), torch.ops.inductor.resize_storage_bytes_],
    ids=["eager", "compiled"],
)
def test_a_storage_that_gets_its_own_block_back(side, overlap, resize):
    gc.collect()  # so that no block which fits better is freed meanwhile
    stream = torch.cuda.Stream() if side else torch.cuda.current_stream()
    twos = torch.full((1000,), 2.0).pin_memory()
    with torch.cuda.stream(stream):
        weight = torch.ones(1000).cuda()
    address = weight.data_ptr()
    stream.synchronize()
    busy()
    optimizer = torch.optim.SGD([weight]) if overlap else None
    with fastmove.snapshot(weight, overlap=optimizer) as snapshot:
        with torch.cuda.stream(stream):
            resize(weight, 0), resize(weight, 4000)
            assert weight.data_ptr() == address
            weight.data.copy_(twos, non_blocking=True)
        stream.synchronize()
        assert snapshot.restore("cpu").sum() == 1000 and weight.cpu().sum() == 2000


@pytest.mark.counts
def test_resizing_another_storage_does_not_wait():
    saved, other = torch.ones(1000).cuda(), torch.ones(1000).cuda()
    snapshot = fastmove.snapshot(saved)
    with counting() as counts:
        other.untyped_storage().resize_(0)
    assert counts["host_waits"] == 0 and snapshot.restore("cpu").sum() == 1000


def test_a_storage_that_an_extension_frees_fails_the_snapshot(tmp_path):
    tensor = torch.ones(1000).cuda()
    snapshot, finished = fastmove.snapshot(tensor), fastmove.snapshot(tensor)
    finished.wait()
    torch._C.StorageBase.resize_(tensor.untyped_storage(), 0)
    for use in (snapshot.wait, snapshot.restore, lambda: snapshot.save(tmp_path / "f")):
        with pytest.raises(RuntimeError, match="freed a storage while a snapshot was copying it"):
            use()
    assert finished.restore("cpu").sum() == 1000 and not list(tmp_path.iterdir())


@writers("save_async", "snapshot", "shared", "checkpoints")
def test_a_saved_block_is_free_as_soon_as_it_is_dropped(write, tmp_path):
    """A block that `record_stream` has marked stays active until an event has passed."""
    gc.collect()
    torch.cuda.empty_cache()
    before = torch.cuda.memory_stats().get("active.all.current", 0)
    state = on_gpu(values(1))
    read = write(state, tmp_path)
    with fastmove.map_location("cpu"):
        assert_values(read(), values(1))
    del state, read
    assert torch.cuda.memory_stats()["active.all.current"] <= before


@contextlib.contextmanager
def foreign(state):
    """A copy in memory that comes straight from the driver, as CuPy's does."""
    driver, addresses, tensors = ctypes.CDLL("libcuda.so.1"), [], {}
    on_gpu(state)  # which gives this thread a context
    for name, tensor in state.items():
        addresses.append(address := ctypes.c_uint64())
        assert driver.cuMemAlloc_v2(ctypes.byref(address), ctypes.c_size_t(tensor.nbytes)) == 0
        facts = {"shape": tuple(tensor.shape), "typestr": "<f4", "data": (address.value, False)}
        array = types.SimpleNamespace(__cuda_array_interface__={**facts, "version": 2})
        tensors[name] = torch.as_tensor(array, device="cuda").copy_(tensor)
        assert tensors[name].data_ptr() == address.value
    yield tensors
    for address in addresses:
        driver.cuMemFree_v2(address)


def test_foreign_memory(tmp_path):
    with foreign(values(1)) as state:
        for name, write in WRITERS.items():
            assert_values(write(state, tmp_path)(), values(1), "cuda", name)
        addresses = [tensor.data_ptr() for tensor in state.values()]
        torch.save(values(2), tmp_path / "f")
        fastmove.load_into(state, tmp_path / "f")
        assert_values(state, values(2))
        assert [tensor.data_ptr() for tensor in state.values()] == addresses


def use_the_allocator(folder):
    test_foreign_memory(folder)
    for resizes in (False, True):
        check_freeing(WRITERS["snapshot"], folder, resizes)
    # The small ones cross the borders between the allocator's mappings, and the large span some.
    expected = values(1, [60_001] * 100 + [7_000_001])
    state = on_gpu(expected)
    for name in MAIN_WRITERS:
        check_order(WRITERS[name], folder)
        check_recycling(WRITERS[name], folder)
        with torch.cuda.stream(torch.cuda.Stream()):
            assert_values(WRITERS[name](state, folder)(), expected, "cuda", name)
    fastmove.save(state, folder / "f")
    fastmove.load_into(target := {k: torch.empty_like(v) for k, v in state.items()}, folder / "f")
    assert_values(target, expected)
    busy()
    snapshot = fastmove.snapshot(state)
    for tensor in state.values():
        tensor.untyped_storage().resize_(0)
    torch.cuda.empty_cache()
    assert_values(snapshot.restore(), expected)


@pytest.mark.processes
@pytest.mark.parametrize(
    "setting",
    [
        "PYTORCH_CUDA_ALLOC_CONF=backend:native",
        "PYTORCH_NO_CUDA_MEMORY_CACHING=1",
        pytest.param("PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True", marks=kernels),
        pytest.param("PYTORCH_CUDA_ALLOC_CONF=backend:cudaMallocAsync", marks=kernels),
    ],
)
def test_each_allocator(setting, tmp_path, monkeypatch):
    monkeypatch.delenv("PYTORCH_ALLOC_CONF", raising=False)
    monkeypatch.setenv(*setting.split("="))
    in_a_process(use_the_allocator, tmp_path)


@contextlib.contextmanager
def full_gpu():
    """This process may have 64 MiB more, and all of that is taken. Yields the ballast."""
    gc.collect(), torch.cuda.empty_cache()
    total, ballast = torch.cuda.get_device_properties(0).total_memory, []
    torch.cuda.set_per_process_memory_fraction((torch.cuda.memory_reserved() + 64 * MIB) / total)
    try:
        for size in (16 * MIB, MIB):
            with pytest.raises(torch.OutOfMemoryError):
                for _ in range(1000):
                    ballast.append(torch.empty(size, dtype=torch.uint8, device="cuda"))
        yield ballast
    finally:
        ballast.clear()
        torch.cuda.set_per_process_memory_fraction(1.0)


@pytest.mark.slow
def test_a_full_gpu_can_be_saved_and_loaded_into(tmp_path):
    expected, other = (values(seed, [4 * MIB] + [1000] * 5) for seed in (1, 2))
    state, halves = on_gpu(expected), {name: t.bfloat16() for name, t in other.items()}
    torch.save(halves, tmp_path / "half.pt")
    torch.save(other, tmp_path / "f")
    with full_gpu():
        reads = {name: write(state, tmp_path) for name, write in WRITERS.items()}
        snapshot = fastmove.snapshot(state)
        fastmove.load_into(state, tmp_path / "half.pt")
        assert_values(state, {name: tensor.float() for name, tensor in halves.items()})
        fastmove.load_into(state, tmp_path / "f")
        assert_values(state, other)
        snapshot.restore_into(state)
        assert_values(state, expected)
    for name, read in reads.items():
        assert_values(read(), expected, "cuda", name)


@pytest.mark.slow
@writers("dumps", "module-4", "module-5", "save", "safetensors", "snapshot")
def test_running_out_in_a_load_leaks_nothing_and_the_next_load_works(write, tmp_path):
    expected = values(1, [4 * MIB] * 6 + [1000] * 5)
    read = write(state := on_gpu(expected), tmp_path)
    with full_gpu() as ballast:
        del ballast[:2]  # so that the load fails part of the way through
        before = torch.cuda.memory_allocated()
        with pytest.raises(torch.OutOfMemoryError):
            read()
        gc.collect()
        assert torch.cuda.memory_allocated() <= before
    assert_values(read(), state, "cuda")
