import errno
import io
import os
import pickle
import resource
import signal
import stat
import threading
import time
import zipfile

import pytest
import torch
from torch import nn
from torch._subclasses import FakeTensorMode
from torch.utils.serialization import config

import fastmove

from .support import PLAIN_DTYPES, Net, assert_same, mixed, python, quiet, shares


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.pt"


def test_stock_torch_opens_it_and_the_crcs_are_right(path, chunks):
    with quiet():
        obj = {"state": Net().state_dict(keep_vars=True), **mixed(), "where": torch.device("cpu")}
        obj["dtypes"] = [torch.ones(16, dtype=torch.uint8).view(dtype) for dtype in PLAIN_DTYPES]
    obj["retyped"] = obj["t3"].view(torch.int16)
    obj["conjugate"] = torch.randn(2, dtype=torch.complex64).conj()
    obj["needy"] = torch.ones(2).view(torch.float8_e5m2).requires_grad_()
    obj["t0"].note = {"a": torch.ones(1)}
    fastmove.save(obj, path)
    assert b"fastmove" not in path.read_bytes()
    with zipfile.ZipFile(path) as archive:
        assert archive.testzip() is None
    for mmap in (False, True):
        with quiet():
            loaded = torch.load(path, weights_only=True, mmap=mmap)
        assert_same(loaded, obj)
        assert shares(loaded["retyped"], loaded["view"]) and loaded["t0"].note["a"] == 1
        assert loaded["state"]._metadata == obj["state"]._metadata
    stream = io.BytesIO()
    fastmove.save(obj, stream)
    assert stream.getvalue() == path.read_bytes()


def test_special_tensors_and_plain_modules_need_no_fastmove(path):
    with quiet():
        obj = [torch.eye(2).to_sparse().requires_grad_(), torch.empty(2, device="meta")]
        obj += [torch.quantize_per_tensor(torch.ones(2), 0.5, 0, torch.qint8), nn.Linear(2, 2)]
        fastmove.save(obj, path)
        with torch.serialization.safe_globals([nn.Linear]):
            sparse, meta, quantized, module = torch.load(path, weights_only=True)
    assert sparse.requires_grad and meta.is_meta and quantized.dequantize().tolist() == [1, 1]
    assert_same(module.weight, obj[3].weight)


@pytest.mark.parametrize("alignment", [64, 4096])
def test_torch_can_compute_every_offset(path, monkeypatch, alignment):
    monkeypatch.setenv("TORCH_SERIALIZATION_DEBUG", "1")
    tensors = [torch.randint(255, (n,), dtype=torch.uint8) for n in (*range(200), 0, 5)]
    with config.patch(
        {"save.storage_alignment": alignment, "load.calculate_storage_offsets": True}
    ):
        fastmove.save(tensors, path)
        assert_same(torch.load(path, mmap=True), tensors)
    with FakeTensorMode():
        theirs = torch.load(path)
    offsets = [
        [t.untyped_storage()._checkpoint_offset for t in loaded]
        for loaded in (theirs, fastmove.load(path, map_location="meta"))
    ]
    assert offsets[0] == offsets[1] and not any(offset % alignment for offset in offsets[0])


def test_tensors_that_look_alike_keep_their_own_storages(path):
    short, long, tied = torch.rand(4), torch.rand(9), torch.rand(4)
    obj = [short, torch.rand(4), long[:4], torch.rand(4), tied.view(torch.int32), tied, tied[:]]
    obj += torch.rand(4), torch.rand(9)[:4], short[:], torch.rand(4, device="meta"), torch.rand(4)
    obj += [nn.Parameter(torch.rand(4), grad) for grad in (True, True, False, False)]
    fastmove.save(obj, path)
    for loaded in (torch.load(path), fastmove.load(path)):
        assert_same(loaded, obj)
        assert [t.untyped_storage().nbytes() for t in loaded[:4]] == [16, 16, 36, 16]
        assert shares(loaded[0], loaded[9]) and shares(loaded[4], loaded[6])


@pytest.mark.slow
def test_over_65535_records(path):
    tensors = [torch.tensor(n) for n in range(66_000)]
    fastmove.save(tensors, path)
    for load in (torch.load, fastmove.load):
        assert [int(tensor) for tensor in load(path)] == list(range(66_000))


@pytest.mark.slow
def test_over_four_gibibytes(path, monkeypatch):
    monkeypatch.setenv("TORCH_SERIALIZATION_DEBUG", "1")
    tensor = torch.empty((1 << 32) + 99, dtype=torch.uint8)
    tensor[-99:] = 7
    fastmove.save([tensor, *(torch.ones(n) for n in range(40))], path)
    try:
        with config.patch({"load.calculate_storage_offsets": True}):
            for loaded in (torch.load(path, mmap=True), fastmove.load(path)):
                assert loaded[0][-99:].sum() == 693
                assert [t.sum() for t in loaded[1:]] == list(range(40))
        with zipfile.ZipFile(path) as archive:
            assert archive.read("archive/data/2") == b"\0\0\x80\x3f"
    finally:
        path.unlink()


@pytest.mark.parametrize("unnamed", [True, False])
def test_a_failure_leaves_the_old_file_and_nothing_else(path, monkeypatch, unnamed):
    if not unnamed:
        monkeypatch.setattr(os, "O_TMPFILE", os.O_DIRECTORY)  # as on a file system without it
    fastmove.save(1, path)
    with pytest.raises(pickle.PicklingError):
        fastmove.save([torch.ones(2), threading.Lock()], path)
    with pytest.raises(ZeroDivisionError):
        fastmove.save(mixed(), path, progress=lambda done, total: 1 / (total - done))
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (2 << 20, limits[1]))  # a disk that fills up
    try:
        with pytest.raises(OSError, match=r"model\.pt") as caught:
            fastmove.save(mixed(), path)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert caught.value.errno == errno.EFBIG
    assert os.listdir(path.parent) == ["model.pt"] and torch.load(path) == 1


def test_kill_leaves_the_old_file(path):
    fastmove.save(1, path)
    code = """
        die = lambda done, total: done and os.kill(os.getpid(), 9)
        fastmove.save(torch.ones(1 << 22), sys.argv[1], progress=die)
    """
    assert python(code, path, check=False).returncode == -signal.SIGKILL
    assert torch.load(path) == 1


@pytest.mark.parametrize("load", [torch.load, fastmove.load])
def test_saving_over_a_mapped_file(path, load):
    obj = mixed()
    fastmove.save(obj, path)
    mapped = load(path, mmap=True)
    fastmove.save(mapped, path)
    fastmove.save(None, path)
    assert_same(mapped, obj)


def test_it_behaves_like_open(tmp_path, path):
    link, long = tmp_path / "latest", tmp_path / ("n" * 255)
    link.symlink_to(path.name)
    previous = os.umask(0o027)
    try:
        fastmove.save(1, link)
    finally:
        os.umask(previous)
    assert stat.S_IMODE(path.stat().st_mode) == 0o640
    path.chmod(0o604)
    fastmove.save(2, link, fsync=True)
    assert (
        link.is_symlink() and torch.load(path) == 2 and stat.S_IMODE(path.stat().st_mode) == 0o604
    )
    fastmove.save(3, os.fsencode(long))
    assert fastmove.load(long) == 3
    with pytest.raises(FileNotFoundError, match=r"missing/f'"):
        fastmove.save(1, tmp_path / "missing" / "f")
    for folder in (tmp_path, f"{tmp_path}/new/"):
        with pytest.raises(IsADirectoryError):
            fastmove.save(1, folder)
    with pytest.raises(TypeError, match="path or a binary stream"):
        fastmove.save(1, None)


def test_a_read_only_file_is_refused(tmp_path, path):
    fastmove.save(1, path)
    path.chmod(0o444)
    tmp_path.chmod(0o777)
    code = """
        import pytest
        os.chdir(sys.argv[1])
        os.geteuid() or os.seteuid(65534)
        with pytest.raises(PermissionError):
            fastmove.save(2, "model.pt")
    """
    python(code, tmp_path)
    assert torch.load(path) == 1


def test_a_named_pipe_is_written_not_replaced(path):
    os.mkfifo(path)
    obj = mixed()
    writer = threading.Thread(target=fastmove.save, args=(obj, path))
    writer.start()
    assert_same(fastmove.load(path), obj)
    writer.join()
    assert path.is_fifo()


@pytest.mark.linux
def test_fsync_reaches_the_file_and_its_folder(path, monkeypatch):
    kinds = []
    monkeypatch.setattr(os, "fsync", lambda fd: kinds.append(stat.S_IFMT(os.fstat(fd).st_mode)))
    fastmove.save(1, path)
    fastmove.save(1, path, fsync=True)
    assert kinds == [stat.S_IFREG, stat.S_IFDIR]


def patched_save(obj, path, **how):
    with fastmove.patch_torch():
        torch.save(obj, path, **how)


LEGACY = {"_use_new_zipfile_serialization": False}
REPLACING = {
    "save": fastmove.save,
    "legacy": lambda obj, path: fastmove.save(obj, path, **LEGACY),
    "async": lambda obj, path: fastmove.save_async(obj, path).result(),
    "snapshot": lambda obj, path: fastmove.snapshot(obj).save(path),
    "patched": patched_save,
    "patched legacy": lambda obj, path: patched_save(obj, path, **LEGACY),
}


@pytest.mark.parametrize("save", REPLACING.values(), ids=REPLACING)
def test_a_file_is_whole_and_synced_before_it_replaces_another(path, monkeypatch, save):
    synced = []  # the size of the new file, and what the name still leads to

    def note(descriptor):
        synced.append((os.fstat(descriptor).st_size, torch.load(path, weights_only=False)))

    monkeypatch.setattr(os, "fsync", note)
    save("old", path)
    assert synced == []
    save("new", path)
    assert synced == [(path.stat().st_size, "old")]
    fastmove.save("newer", path, fsync=False)
    assert len(synced) == 1


def test_a_file_that_appears_during_a_save_counts_as_replaced(path, monkeypatch):
    synced = []
    monkeypatch.setattr(os, "fsync", synced.append)
    fastmove.save(1, path, progress=lambda *_: path.write_bytes(b"another's"))
    assert len(synced) == 1


def test_a_place_that_cannot_sync_fails_only_a_save_that_asked_for_it(path, monkeypatch):
    def refuse(descriptor):
        raise OSError(errno.EINVAL, "Invalid argument")

    monkeypatch.setattr(os, "fsync", refuse)
    fastmove.save(1, path)
    fastmove.save(2, path)
    with pytest.raises(OSError, match="Invalid"):
        fastmove.save(3, path, fsync=True)
    assert fastmove.load(path) == 2


def test_one_thread_serves_all_background_saves(path):
    threads = set()

    def slowly(*_):
        threads.update(t for t in threading.enumerate() if t.name == "fastmove-save")
        time.sleep(0.005)

    release = threading.Event()
    fastmove.save_async(0, path, progress=lambda *_: release.wait())
    last = fastmove.save_async(1, path, progress=slowly)
    release.set()
    last.result()
    assert len(threads) == 1


class Slow(io.BytesIO):
    """Each large part takes longer than the engine waits between two reports."""

    def write(self, data):
        time.sleep(0.06 * (len(data) > 9999))
        return super().write(data)

    def read(self, size=-1):
        time.sleep(0.06 * (size > 99_999))
        return super().read(size)


def test_progress(tune, capsys):
    tune(chunk_bytes=1 << 20)
    file = Slow()
    for run in (
        lambda **k: fastmove.save(mixed(), file, **k),
        lambda **k: fastmove.load(file, **k),
    ):
        calls = []
        file.seek(0)
        run(progress=lambda *counts, calls=calls: calls.append(counts))
        total = calls[0][1]
        assert total > 4_000_000 and calls == sorted(calls)
        assert (calls[0], calls[-1]) == ((0, total), (total, total))
        assert len({done for done, _ in calls} - {0, total}) >= 2
        file.seek(0)
        run(progress=True)
        assert "100%" in capsys.readouterr().err


def test_lazy_state_dicts_and_fastmove_as_torchs_pickle_module(path):
    lazy = [nn.UninitializedParameter, nn.UninitializedBuffer]
    fastmove.save(nn.LazyBatchNorm1d(dtype=torch.float64).state_dict(), path)
    with torch.serialization.safe_globals(lazy):
        assert torch.load(path)["running_mean"].dtype == torch.float64
    torch.save([torch.ones(1)], path, pickle_module=fastmove.pickle)
    assert torch.load(path) == [1]
