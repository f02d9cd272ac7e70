"""A stream is read in one forward pass after its directory, and written by its own thread."""

import gzip
import io
import os
import tarfile
import threading
import zipfile

import fsspec.spec
import pytest
import torch
from torch import nn

import fastmove

from ..files_of import Counting
from ..support import assert_same
from ..test_load import rezip, saved


class Watched(io.RawIOBase):
    def __init__(self, data):
        self.inner, self.seeks, self.back, self.total = io.BytesIO(data), 0, 0, 0
        self.tell = self.inner.tell

    def seekable(self):
        return True

    def seek(self, *where):
        before, after = self.inner.tell(), self.inner.seek(*where)
        self.seeks, self.back = self.seeks + 1, self.back + (after < before)
        return after

    def readinto(self, buffer):
        self.total += (count := self.inner.readinto(buffer))
        return count


def layers():
    return nn.Sequential(*(nn.Linear(90, 90) for _ in range(250)))


LOADS = {
    "load": lambda file: fastmove.load(file),
    "dtype": lambda file: {
        k: v.float() for k, v in fastmove.load(file, dtype=torch.double).items()
    },
    "into": lambda file: (fastmove.load_into(m := layers(), file, atomic=False), m.state_dict())[1],
}


@pytest.mark.parametrize("save", [torch.save, fastmove.save])
@pytest.mark.parametrize("load", LOADS.values(), ids=LOADS)
def test_five_hundred_tensors_take_a_few_seeks(save, load):
    state = layers().state_dict()
    file = Watched(data := saved(state, save))
    assert_same(dict(load(file)), dict(state))
    assert file.seeks < 25 and file.back <= 5 and file.total < 1.01 * len(data)


def test_a_gzip_is_unpacked_twice():
    state = layers().state_dict()
    packed = Counting(gzip.compress(saved(state), 1))
    assert_same(fastmove.load(gzip.GzipFile(fileobj=packed)), state)
    assert packed.total < 2.1 * len(packed.getvalue())


def test_a_remote_file_is_fetched_once():
    data, fetched = saved([torch.zeros(250_000) for _ in range(40)]), []

    class Remote(fsspec.spec.AbstractBufferedFile):
        def _fetch_range(self, start, end):
            fetched.append(len(data[start:end]))
            return data[start:end]

    fastmove.load(Remote(fsspec.filesystem("memory"), "f", size=len(data), block_size=2 << 20))
    assert sum(fetched) < 1.1 * len(data)


def test_readinto_is_used_unless_a_wrapper_changes_read():
    class Direct(io.BytesIO):
        read, readinto = (
            io.BytesIO.read,
            lambda self, b: sizes.append(len(b)) or io.BytesIO.readinto(self, b),
        )

    class Inverted(io.BytesIO):
        def read(self, size=-1):
            return super().read(size).translate(table)

    sizes, table, tensor = [], bytes(range(256))[::-1], torch.randn(500_000)
    assert_same(fastmove.load(Direct(saved(tensor))), tensor)
    assert sum(sizes) >= tensor.nbytes
    assert_same(fastmove.load(Inverted(saved(tensor).translate(table))), tensor)


@pytest.mark.parametrize("load", LOADS.values(), ids=LOADS)
@pytest.mark.parametrize("method", [zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED])
def test_members_that_do_not_end_where_the_next_starts(load, method, tmp_path):
    """With gaps, and no checksums to show a wrong guess."""
    state, file = layers().state_dict(), io.BytesIO()
    with (
        zipfile.ZipFile(io.BytesIO(rezip(saved(state)))) as old,
        zipfile.ZipFile(file, "w", method) as new,
    ):
        for number, name in enumerate(old.namelist()):
            new.writestr(name, old.read(name))
            new.filelist[-1].CRC = 0
            new.start_dir += file.write(b"?" * (number % 7))
    (tmp_path / "f").write_bytes(file.getvalue())
    for source in (Watched(file.getvalue()), tmp_path / "f"):
        assert_same(dict(load(source)), dict(state))
    assert_same(fastmove.load(tmp_path / "f", mmap=True), state)


@pytest.mark.compiled
def test_other_threads_help_but_never_call_the_stream(tune):
    class Stream:
        def write(self, data):
            callers.add(threading.get_ident())
            counts.append(len(os.listdir("/proc/self/task")))
            parts.append(data)

    tune(threads=3)
    callers, counts, parts, obj = set(), [], [], [torch.randn(1_000_001) for _ in range(8)]
    fastmove.save(obj, Stream())
    assert callers == {threading.get_ident()} and max(counts) > counts[0]
    assert_same(fastmove.load(io.BytesIO(b"".join(parts))), obj)


def test_streams_that_only_seem_to_seek():
    class Pipe(io.BytesIO):
        seek = None

        def seekable(self):
            return False

    data, packed = saved(tensor := torch.randn(9)), io.BytesIO()
    assert_same(fastmove.load(gzip.GzipFile(fileobj=Pipe(gzip.compress(data)))), tensor)
    with tarfile.open(mode="w", fileobj=packed) as archive:
        member = tarfile.TarInfo("f")
        member.size = len(data)
        archive.addfile(member, io.BytesIO(data))
    with tarfile.open(mode="r|", fileobj=Pipe(packed.getvalue())) as archive:
        assert_same(fastmove.load(archive.extractfile(archive.next())), tensor)
