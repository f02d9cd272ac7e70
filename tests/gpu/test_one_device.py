"""What matters most, by values alone, so that it runs on a machine with one real GPU."""

import contextlib
import ctypes

import pytest
import torch

from .. import cudasim
from ..support import assert_same, every_route, python


@contextlib.contextmanager
def capturing(tensor):
    if not cudasim.is_active():
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            tensor.add_(1)
            yield
        graph.replay()
        tensor.sub_(1)  # so the capture has come through unharmed
        return
    side, driver = torch.cuda.Stream(), ctypes.CDLL("libcuda.so.1")
    handle = ctypes.c_void_p(side.cuda_stream)
    assert driver.cuStreamBeginCapture_v2(handle, 0) == 0
    try:
        with torch.cuda.stream(side):
            yield
    finally:
        driver.cuStreamEndCapture(handle, None)


@every_route
def test_a_capturing_stream_is_refused_and_works_afterwards(trip):
    tensor = torch.ones(4).cuda()
    with capturing(tensor), pytest.raises(RuntimeError, match="capturing a CUDA graph"):
        trip(tensor)
    assert trip(tensor).cpu().tolist() == [1] * 4


@pytest.mark.processes  # slow, and alike under every driver
@every_route
def test_ten_thousand_tensors(trip):
    values = torch.randn(10_000, 16)
    loaded = trip([row.cuda() for row in values])
    assert torch.equal(torch.stack([tensor.cpu() for tensor in loaded]), values)


@every_route
@pytest.mark.parametrize("threads", [1, 4])
def test_a_ring_that_wraps_many_times(trip, tune, threads):
    tune(chunk_bytes=40_000, threads=threads)
    tensors = [torch.randn(size).cuda() for size in (1_000_003, *range(9000, 9060))]
    assert_same(trip(tensors), tensors)


@pytest.mark.processes
def test_fork_and_exit():
    code = """
        import threading, time
        from fastmove.integrations.distributed import SnapshotStager
        from tests.support import ROUTES
        warnings.simplefilter("ignore")
        torch.set_num_threads(1)
        values = torch.arange(300_000)
        tensor = values.cuda()
        staged = SnapshotStager().stage({"t": tensor}).result()["t"]
        snapshot = fastmove.snapshot(tensor)
        if os.fork() == 0:
            fine = torch.equal(staged, values)
            fine &= all(torch.equal(trip(staged), values) for trip in ROUTES.values())
            del staged
            fastmove.empty_cache()
            for use in (snapshot.wait, lambda: fastmove.pickle.dumps(tensor)):
                try:
                    use()
                    fine = False
                except RuntimeError as error:
                    fine &= "fork" in str(error)
            os._exit(not fine)
        assert os.wait()[1] == 0
        del staged
        assert all(torch.equal(trip(tensor).cpu(), values) for trip in ROUTES.values())
        class Stuck:  # so that exit finds a daemon thread in the middle of a transfer
            inside = threading.Event()
            def write(self, data):
                while len(data) > 9999:
                    self.inside.set(), time.sleep(0.001)
        threading.Thread(target=fastmove.pickle.dump, args=(tensor, Stuck()), daemon=True).start()
        Stuck.inside.wait()
        assert torch.equal(snapshot.restore("cpu"), values)
    """
    python(code)
