"""Saves that many threads write through a mapping of the new file."""

import contextlib
import errno
import io
import os
import platform
import shutil
import signal
import subprocess
import tempfile
from pathlib import Path

import pytest
import torch

import fastmove

from ..support import assert_same, python

pytestmark = [pytest.mark.compiled, pytest.mark.linux]

MIB = 1 << 20


@pytest.fixture(autouse=True)
def many_threads(tune):
    tune(threads=16, direct_io=False)


@pytest.fixture
def shm():
    with tempfile.TemporaryDirectory(dir="/dev/shm") as folder:
        yield Path(folder)


@contextlib.contextmanager
def mounted(folder, *arguments):
    folder.mkdir(exist_ok=True)
    if subprocess.run(["mount", *arguments, folder], capture_output=True).returncode:
        pytest.skip("needs the right to mount")
    try:
        yield folder
    finally:
        subprocess.run(["umount", "--lazy", folder], check=True)


def ext4(image, megabytes):
    if tuple(map(int, platform.release().split(".")[:2])) < (6, 16) or not shutil.which(
        "mkfs.ext4"
    ):
        pytest.skip("needs mkfs.ext4, and Linux 6.16 for huge pages on it")
    subprocess.run(["mkfs.ext4", "-q", "-b", "4096", image, f"{megabytes}M"], check=True)
    return "-o", "loop", image


def weights(megabytes=20):
    sizes = (megabytes * MIB // 4 + 3, 0, 1, 70_001, *range(900, 1300))
    return {f"t{i}": torch.randn(size) for i, size in enumerate(sizes)}


def bytes_through_write_calls(work):
    def count():
        return int(Path("/proc/self/io").read_text().split("wchar:")[1].split()[0])

    before = count()
    work()
    return count() - before


@pytest.mark.parametrize("name", ["f.pt", "f.safetensors"])
@pytest.mark.parametrize("chunk_bytes", [4099, 65_536, 4 * MIB])  # the first splits checksums
def test_it_writes_the_bytes_of_the_ordered_writer(shm, tune, name, chunk_bytes):
    state, path = weights(), shm / name
    tune(threads=16, chunk_bytes=chunk_bytes)
    assert bytes_through_write_calls(lambda: fastmove.save(state, path)) < MIB
    mapped = path.read_bytes()
    tune(threads=2)
    assert bytes_through_write_calls(lambda: fastmove.save(state, path)) > 20 * MIB
    assert path.read_bytes() == mapped
    assert_same(dict(sorted(fastmove.load(path).items())), dict(sorted(state.items())))


def test_a_file_that_others_may_have_open_gets_the_ordered_writer(shm):
    state = weights()
    with open(shm / "f", "w+b") as file:
        assert bytes_through_write_calls(lambda: fastmove.save(state, file)) > 20 * MIB
    fastmove.save(state, stream := io.BytesIO())
    assert (shm / "f").read_bytes() == stream.getvalue()


@pytest.mark.parametrize("kind", ["tmpfs", pytest.param("ext4", marks=pytest.mark.slow)])
def test_a_full_disk_is_an_error_and_leaves_the_old_file(tmp_path, kind):
    tmpfs = "-t", "tmpfs", "-o", "size=48m", "tmpfs"
    with mounted(tmp_path / "m", *(ext4(tmp_path / "disk", 64) if kind == "ext4" else tmpfs)) as m:
        old = weights()
        assert bytes_through_write_calls(lambda: fastmove.save(old, m / "f")) < MIB
        free = shutil.disk_usage(m).free
        with pytest.raises(OSError) as caught:
            fastmove.save(weights(60), m / "f")
        assert caught.value.errno == errno.ENOSPC
        assert_same(fastmove.load(m / "f"), old)
        assert shutil.disk_usage(m).free >= free - MIB and {*os.listdir(m)} <= {"f", "lost+found"}


def test_an_interrupt_leaves_the_old_file_and_no_mapping(shm, tune):
    def interrupt(done, total):
        if 0 < done < total:
            raise KeyboardInterrupt

    fastmove.save("old", shm / "f")
    tune(threads=16, chunk_bytes=256)  # so that it lasts until the engine reports
    with pytest.raises(KeyboardInterrupt):
        fastmove.save(weights(100), shm / "f", progress=interrupt)
    assert fastmove.load(shm / "f") == "old" and os.listdir(shm) == ["f"]
    assert str(shm) not in Path("/proc/self/maps").read_text()


@pytest.mark.processes
@pytest.mark.slow
def test_a_kill_leaves_the_old_file(shm):
    code = """
        def kill(done, total):
            if 0 < done < total and sys.argv[1] in open("/proc/self/maps").read():
                os.kill(os.getpid(), 9)
        warnings.simplefilter("ignore")
        fastmove.save(torch.ones(25 << 20), sys.argv[1] + "/f", progress=kill)
    """
    fastmove.save("old", shm / "f")
    settings = {"FASTMOVE_THREADS": "16", "FASTMOVE_CHUNK_BYTES": "256"}
    assert python(code, shm, check=False, **settings).returncode == -signal.SIGKILL
    assert fastmove.load(shm / "f") == "old" and os.listdir(shm) == ["f"]


@pytest.mark.slow
@pytest.mark.parametrize("fsync", [None, True])
def test_a_power_cut_leaves_a_whole_file(tmp_path, fsync):
    """A copy of a disk's image has only what has reached the disk."""
    old, new = weights(), weights()
    with mounted(tmp_path / "m", *ext4(tmp_path / "disk", 128)) as m:
        fastmove.save(old, m / "f", fsync=True)
        assert bytes_through_write_calls(lambda: fastmove.save(new, m / "f", fsync=fsync)) < MIB
        fastmove.save(0, m / "other", fsync=True)  # this commits the journal, with the renaming
        shutil.copy(tmp_path / "disk", tmp_path / "cut")
    with mounted(tmp_path / "m", "-o", "loop", tmp_path / "cut") as m:
        assert_same(fastmove.load(m / "f"), new)
