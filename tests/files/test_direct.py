"""Direct I/O, seen by what it leaves in the page cache."""

import ctypes
import fcntl
import io
import mmap
import os
import resource

import pytest
import torch

import fastmove
from fastmove.transfer import cores, media

from ..support import assert_same, mixed

LARGE = [torch.arange(2_500_001.0) + i for i in range(4)]


def cached_share(path):
    with open(path, "rb") as file, mmap.mmap(file.fileno(), 0, mmap.MAP_PRIVATE) as mapping:
        pages = ctypes.create_string_buffer(-(-len(mapping) // mmap.PAGESIZE))
        address = ctypes.addressof(ctypes.c_char.from_buffer(mapping))
        assert not ctypes.CDLL(None).mincore(ctypes.c_void_p(address), len(mapping), pages)
    return sum(byte & 1 for byte in pages.raw) / len(pages.raw)


def evict(path):
    with open(path, "rb") as file:
        os.fsync(file.fileno())
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


@pytest.fixture
def path(tmp_path, tune):
    tune(direct_io=None)
    with open("/proc/mounts") as file:
        mounts = [line.split()[1:3] for line in file]
    kind = max((m for m in mounts if tmp_path.is_relative_to(m[0])), key=lambda m: len(m[0]))[1]
    torch.save(LARGE, tmp_path / "f")
    evict(tmp_path / "f")
    if kind not in ("ext4", "xfs", "overlay") or cached_share(tmp_path / "f") > 0.1:
        pytest.skip("needs a disk")
    return tmp_path / "f"


@pytest.mark.parametrize(("setting", "is_cached"), [(None, False), (True, False), (False, True)])
@pytest.mark.compiled
def test_a_cold_file_and_a_durable_save(path, tune, setting, is_cached):
    tune(direct_io=setting)
    assert_same(fastmove.load(path), LARGE)
    assert (cached_share(path) > 0.5) == is_cached
    fastmove.save(LARGE, path, fsync=True)
    assert (cached_share(path) > 0.5) == is_cached
    assert_same(torch.load(path), LARGE)


@pytest.mark.parametrize(("setting", "is_cached"), [(None, True), (True, False)])
@pytest.mark.compiled
def test_the_second_reader_of_a_cold_file_caches_it(path, tune, setting, is_cached):
    tune(direct_io=setting)
    for _ in range(2):
        evict(path)  # which also forgets that it was ever read
        fastmove.load(path)
        assert cached_share(path) < 0.5
        assert_same(fastmove.load(path), LARGE)
        assert (cached_share(path) > 0.5) == is_cached


def test_a_cached_file_is_read_from_the_cache(path):
    def read_from_disk():
        return resource.getrusage(resource.RUSAGE_SELF).ru_inblock * 512

    fastmove.save(LARGE, path, fsync=False)
    before = read_from_disk()
    assert_same(fastmove.load(path), LARGE)
    assert cached_share(path) > 0.9 and read_from_disk() - before < 10e6


@pytest.mark.compiled
def test_a_file_too_large_for_the_cache(path, monkeypatch):
    monkeypatch.setattr(cores, "memory_bytes", lambda: 50e6)
    monkeypatch.setattr(media, "_STEP_BYTES", 1 << 20)
    fastmove.save(LARGE, path, fsync=False)
    assert cached_share(path) < 0.5


@pytest.mark.parametrize("chunk_bytes", [1000, 8192, 4 << 20])
@pytest.mark.parametrize("save", [fastmove.save, fastmove.pickle.dump])
def test_the_bytes_do_not_change(tmp_path, tune, chunk_bytes, save):
    obj = [mixed(), [torch.randn(n) for n in range(1000, 1040)]]
    save(obj, expected := io.BytesIO())
    tune(direct_io=True, chunk_bytes=chunk_bytes, threads=3)
    with open(tmp_path / "f", "w+b") as file:
        file.write(b"odd")
        save(obj, file)
        file.seek(3)
        assert_same(fastmove.load(file, weights_only=False), obj)
        assert not fcntl.fcntl(file, fcntl.F_GETFL) & os.O_DIRECT
    assert (tmp_path / "f").read_bytes()[3:] == expected.getvalue()
