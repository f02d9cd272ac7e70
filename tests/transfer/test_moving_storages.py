"""Storages whose memory is swapped or freed while they are being saved."""

import io
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import fastmove

from ..support import python


@pytest.mark.slow
def test_saving_what_was_just_put_on_a_queue():
    """The queue's thread moves each storage into shared memory, and frees its old block."""
    code = """
        import torch.multiprocessing as mp
        from tests.support import ROUTES
        warnings.simplefilter("ignore")
        torch.set_num_threads(1)
        for name, trip in [*ROUTES.items()] * 2:
            for count, size in ((200, 10_000), (30, 250_000)):
                if not (child := os.fork()):
                    state = [torch.full((size,), i + 1.0) for i in range(count)]
                    (queue := mp.Queue()).put(state)
                    results = trip(state), trip(state), queue.get()
                    os._exit(any((t != i + 1).any() for r in results for i, t in enumerate(r)))
                assert os.waitpid(child, 0)[1] == 0, name
    """
    python(code)


def test_sharing_waits_for_every_save_that_reads_the_storage():
    tensor, shared = torch.ones(1000), []
    sharer = threading.Thread(target=tensor.share_memory_)

    def progress(done, total):
        if not done:
            fastmove.save(tensor, io.BytesIO())
            sharer.start()
            sharer.join(0.2)
        shared.append(tensor.is_shared())

    fastmove.save(tensor, io.BytesIO(), progress=progress)
    sharer.join()
    assert not any(shared) and tensor.is_shared() and tensor.sum() == 1000
    assert not torch.storage._share_memory_map


def test_sharing_outlasts_any_number_of_overlapping_saves():
    tensor = torch.ones(1000)

    def begin_save():
        inside, leave = threading.Event(), threading.Event()
        progress = lambda *_: (inside.set(), leave.wait())  # noqa: E731
        pool.submit(fastmove.save, tensor, io.BytesIO(), progress=progress)
        assert inside.wait(60)
        return leave

    with ThreadPoolExecutor(8) as pool:
        leave = begin_save()
        share = pool.submit(tensor.share_memory_)
        for _ in range(sys.getrecursionlimit() // 2):
            previous, leave = leave, begin_save()
            previous.set()
            time.sleep(0.001)  # for the share to meet the next save
        was_shared = tensor.is_shared()
        leave.set()
    assert share.result().is_shared() and not was_shared and tensor.sum() == 1000


@pytest.mark.parametrize(
    ("change", "text"),
    [
        (torch.Tensor.share_memory_, "shared memory from a callback"),
        (lambda tensor: tensor.untyped_storage().resize_(0), "moved or resized"),
        (lambda tensor: tensor.resize_(9999), "moved or resized"),
    ],
)
def test_a_move_that_cannot_wait_fails_the_save(tmp_path, change, text):
    tensor = torch.ones(1000)
    fastmove.save("old", tmp_path / "f")
    with pytest.raises(RuntimeError, match=text):
        fastmove.save(tensor, tmp_path / "f", progress=lambda *_: change(tensor))
    assert fastmove.load(tmp_path / "f") == "old"


def test_a_move_during_the_transfer_leaves_no_whole_file():
    tensor = torch.ones(100_000)

    class Moving(io.BytesIO):
        def write(self, data):
            if len(data) > 100_000:
                tensor.resize_(2 * tensor.numel())
            return super().write(data)

    for save in (fastmove.save, fastmove.pickle.dump):
        tensor = torch.ones(100_000)
        with pytest.raises(RuntimeError, match="moved or resized"):
            save(tensor, file := Moving())
        with pytest.raises(fastmove.CorruptDataError, match="cut short"):
            fastmove.load(io.BytesIO(file.getvalue()), weights_only=False)


def test_buffers_that_alias_a_moved_storage_are_refused():
    tensor, buffers = torch.ones(1000), []
    data = fastmove.pickle.dumps(tensor, 5, buffer_callback=buffers.append)
    tensor.share_memory_()
    with pytest.raises(fastmove.pickle.UnpicklingError, match="moved to shared memory"):
        fastmove.pickle.loads(data, buffers=buffers)
    fastmove.save(tensor, io.BytesIO(), progress=lambda *_: tensor.share_memory_())  # it stays put


def test_a_buffer_callback_that_frees_the_storage_fails_the_dump():
    tensor = torch.ones(10_000_000)

    def in_band(buffer):
        tensor.untyped_storage().resize_(0)
        return True

    with pytest.raises(RuntimeError, match="moved or resized"):
        fastmove.pickle.dumps(tensor, 5, buffer_callback=in_band)


def test_a_storage_that_shrinks_while_a_dump_waits_for_a_share_is_not_read():
    code = """
        import pytest

        class Share:
            def __enter__(self):
                storage.resize_(4)

            def __exit__(self, *exception):
                pass

        for keywords in ({}, {"buffer_callback": [].append}):
            storage = (tensor := torch.ones(30_000_000)).untyped_storage()
            torch.storage._share_memory_map[storage._cdata] = Share()
            with pytest.raises(RuntimeError, match="moved or resized"):
                fastmove.pickle.dumps(tensor, 5, **keywords)
            torch.storage._share_memory_map.clear()
    """
    python(code)


def test_the_first_save_installs_the_gate_and_waits_for_a_share_in_flight():
    code = """
        import threading, torch.storage
        stock = torch.storage._share_memory_map
        assert type(stock) is dict
        tensor, events, has_begun = torch.ones(9), [], threading.Event()
        may_end = threading.Event()

        @torch.storage._share_memory_lock_protected
        def share(storage):
            has_begun.set()
            may_end.wait()
            events.append("shared")

        def save():
            fastmove.save(tensor, io.BytesIO())
            events.append("saved")

        (sharer := threading.Thread(target=share, args=[tensor.untyped_storage()])).start()
        has_begun.wait()
        (saver := threading.Thread(target=save)).start()
        while torch.storage._share_memory_map is stock and saver.is_alive():
            saver.join(0.01)
        saver.join(0.1)
        may_end.set()
        sharer.join(), saver.join()
        assert events == ["shared", "saved"]
        assert not torch.storage._share_memory_map
    """
    python(code)
