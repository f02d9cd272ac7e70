"""Shared snapshots and `broadcast` with GPU tensors."""

import pickle
from concurrent.futures import ThreadPoolExecutor
from multiprocessing.reduction import ForkingPickler

import pytest
import torch

import fastmove

from ..support import assert_same, mixed, python


@pytest.mark.parametrize("copy", ["batch", "torch"])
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


RANK = """
    import torch.distributed as dist
    from tests.support import assert_same, mixed
    warnings.simplefilter("ignore")
    rank, backend = int(sys.argv[1]), sys.argv[3]
    torch.cuda.set_device(rank)
    dist.init_process_group(backend, store=dist.FileStore(sys.argv[2], 2), rank=rank, world_size=2)
    torch.default_generator.manual_seed(0)
    state = {**mixed("cuda"), "host": torch.randn(400_000), "step": torch.tensor(3)}
    assert_same(fastmove.broadcast(None if rank else state), state)
    assert not torch._C._cuda_hasPrimaryContext(1 - rank)
    dist.destroy_process_group()
"""


@pytest.mark.processes
@pytest.mark.two_devices
@pytest.mark.parametrize("backend", ["gloo", pytest.param("nccl", marks=pytest.mark.kernels)])
def test_a_broadcast_lands_on_each_ranks_own_device(tmp_path, backend):
    def run(rank):
        python(RANK, rank, tmp_path / "store", backend, GLOO_SOCKET_IFNAME="lo", timeout=140)

    with ThreadPoolExecutor(2) as ranks:
        list(ranks.map(run, range(2)))
