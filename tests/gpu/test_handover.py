"""Shared snapshots and `broadcast` with GPU tensors."""

import contextlib
import gc
import pickle
from concurrent.futures import ThreadPoolExecutor
from multiprocessing.reduction import ForkingPickler

import pytest
import torch

import fastmove

from ..support import assert_same, mixed, python
from .support import LOOPBACK, WRITERS, assert_values, assign, busy, on_gpu, values


@pytest.mark.parametrize("copy", ["loop", "batch", "torch"])
def test_a_shared_snapshot_has_the_values_of_its_moment(tune, copy):
    tune(copy=copy)
    for size in (10, 200_000, 230_000):  # the last takes over a segment, and pins more of it
        state = {**mixed("cuda"), "host": torch.randn(99), "more": torch.randn(size).cuda()}
        expected = fastmove.pickle.loads(fastmove.pickle.dumps(state))
        snapshot = fastmove.snapshot(state, shared=True)
        state["t6"].copy_(torch.zeros(700_003))
        assert_same(pickle.loads(ForkingPickler.dumps(snapshot)).restore(), expected)
        assert_same(pickle.loads(pickle.dumps(snapshot)).restore(), expected)
        snapshot.close()


@pytest.mark.processes
def test_a_forked_receiver_restores_to_the_cpu():
    code = """
        import multiprocessing, pytest
        warnings.simplefilter("ignore")
        torch.set_num_threads(1)
        values, fork = torch.arange(300_000), multiprocessing.get_context("fork")

        def receive(inherited, queue):
            for snapshot in (inherited, queue.get()):
                with pytest.warns(fastmove.DeviceFallbackWarning):
                    assert torch.equal(snapshot.restore(), values)
                snapshot.restore_into(own := torch.zeros_like(values))
                assert torch.equal(own, values)

        tensor, queue = values.cuda(), fork.Queue()
        child = fork.Process(target=receive, args=(fastmove.snapshot(tensor, shared=True), queue))
        child.start()
        queue.put(fastmove.snapshot(tensor, shared=True))
        tensor.copy_(torch.zeros_like(values))
        child.join()
        assert child.exitcode == 0
    """
    python(code)


@contextlib.contextmanager
def spawned(target, *arguments):
    """Yields a pipe to the child. If that fails, receiving from it raises."""
    context = torch.multiprocessing.get_context("spawn")
    ours, theirs = context.Pipe()
    child = context.Process(target=target, args=(theirs, *arguments), daemon=True)
    child.start()
    theirs.close()
    try:
        yield ours
        child.join(60)
        assert child.exitcode == 0
    finally:
        child.kill(), child.join()


def act(pipe):
    target = on_gpu(values(0))
    for number in range(1, 4):
        with pipe.recv() as snapshot:
            assert_values(snapshot.restore(), values(number), "cuda")
            busy()
            snapshot.restore_into(target)
            assert_values(target, values(number))
            assert_values(on_gpu(snapshot.restore("cpu", share=True)), values(number))
        pipe.send(number)


@pytest.mark.processes
def test_shared_snapshots_reach_the_gpu_of_a_spawned_child():
    state, later = on_gpu(values(0)), on_gpu(values(9))
    with spawned(act) as pipe:
        for number in range(1, 4):  # the later ones use the same pinned segment again
            new = on_gpu(values(number))
            busy(100)
            assign(state, new)
            with fastmove.snapshot(state, shared=True) as snapshot:
                assign(state, later)
                pipe.send(snapshot)
                assert pipe.recv() == number


def receive_through_ipc(pipe, folder):
    state = pipe.recv()
    for name, write in WRITERS.items():
        assert_values(write(state, folder)(), values(1), "cuda", name)
    torch.save(values(2), folder / "new.pt")
    fastmove.load_into(state, folder / "new.pt")
    del state
    gc.collect()
    pipe.send("filled")


@pytest.mark.kernels
@pytest.mark.processes
def test_cuda_ipc_tensors_are_saved_and_loaded_into_by_their_receiver(tmp_path):
    try:
        ForkingPickler.dumps(torch.ones(1, device="cuda"))
    except RuntimeError as error:
        pytest.skip(f"CUDA IPC does not work here: {error}")
    state = WRITERS["dumps"](on_gpu(values(1)), tmp_path)()  # loaded tensors can be sent
    with spawned(receive_through_ipc, tmp_path) as pipe:
        pipe.send(state)
        assert pipe.recv() == "filled"
    assert_values(state, values(2))


RANK = """
    import pytest, threading, torch.distributed as dist
    from tests.support import assert_same, mixed
    warnings.simplefilter("ignore")
    rank, store, backend, choice = int(sys.argv[1]), *sys.argv[2:]
    own = torch.device("cuda", rank)
    options = {"device_id": own} if choice == "device_id" else {}
    if not options:
        torch.cuda.set_device(own)
    dist.init_process_group(
        backend, store=dist.FileStore(store, 2), rank=rank, world_size=2, **options
    )
    torch.default_generator.manual_seed(0)
    state = {**mixed(own), "host": torch.randn(400_000), "step": torch.tensor(3)}
    current = torch.cuda.current_device()
    assert_same(fastmove.broadcast(None if rank else state), state)
    with pytest.raises((pickle.PicklingError, TypeError)):
        fastmove.broadcast(threading.Lock())
    assert torch.cuda.current_device() == current
    assert not torch._C._cuda_hasPrimaryContext(1 - rank)
    dist.destroy_process_group()
"""


@pytest.mark.processes
@pytest.mark.two_devices
@pytest.mark.parametrize("backend", ["gloo", pytest.param("nccl", marks=pytest.mark.kernels)])
@pytest.mark.parametrize("choice", ["set_device", "device_id"])
def test_a_broadcast_lands_on_each_ranks_own_device(tmp_path, backend, choice):
    def run(rank):
        python(RANK, rank, tmp_path / "store", backend, choice, timeout=140, **LOOPBACK)

    with ThreadPoolExecutor(2) as ranks:
        list(ranks.map(run, range(2)))
