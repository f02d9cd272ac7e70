"""Wherever `torch.save` works, `save` does."""

import errno
import os
import shutil
import signal
import subprocess
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch

import fastmove
from fastmove.files import leftovers

from ..support import assert_same, mixed, python


@pytest.mark.processes
@pytest.mark.parametrize("direct", ["auto", "1"])
@pytest.mark.slow
def test_a_mount_that_takes_writes_only_in_order(tmp_path, direct):
    shim, source = tmp_path / "mount.so", Path(__file__).with_name("mount.c")
    subprocess.run(["gcc", "-shared", "-fPIC", "-o", shim, source, "-ldl"], check=True)
    (tmp_path / "mount").mkdir()
    code = """
        state, path = [torch.full((999_999,), i) for i in range(6)], sys.argv[1]
        def dump():
            with open(path, "wb") as file:
                fastmove.pickle.dump(state, file)
        for save in (
            lambda: fastmove.save(state, path),
            lambda: fastmove.save_async(state, path, fsync=True).result(),
            dump,
        ):
            save()
            assert all(map(torch.equal, fastmove.load(path, weights_only=False), state))
        with open(path, "r+b", 0) as file:
            try: file.write(b"x")
            except OSError: pass
            else: sys.exit("the mount takes any write")
    """
    settings = {"LD_PRELOAD": str(shim), "FASTMOVE_THREADS": "4", "FASTMOVE_DIRECT_IO": direct}
    python(code, tmp_path / "mount" / "f", **settings)


@pytest.fixture
def place(tmp_path, monkeypatch):
    """A file in a folder that refuses what `refuse` is given. It returns the file's path."""
    folder, scratch, real_open = tmp_path / "mount", tmp_path / "scratch", os.open
    folder.mkdir(), scratch.mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(scratch))

    def failing(code):
        def fail(*args, **kwargs):
            raise OSError(code, os.strerror(code))

        return fail

    def refuse(*rules):
        def guarded(path, flags, *args, **kwargs):
            is_nameless = flags & os.O_TMPFILE == os.O_TMPFILE
            if str(path).startswith(str(folder)) and flags & (os.O_WRONLY | os.O_RDWR):
                is_new = is_nameless or not os.path.exists(path)
                if is_nameless and "tmpfile" in rules:
                    failing(errno.EOPNOTSUPP)()
                if ("create" in rules and is_new) or (
                    "keep" in rules and not (is_new or flags & os.O_TRUNC)
                ):
                    failing(errno.EPERM)()
            return real_open(path, flags, *args, **kwargs)

        monkeypatch.setattr(os, "open", guarded)
        for rule, name, code in (
            ("rename", "replace", errno.ENOSYS),
            ("bound", "replace", errno.EBUSY),
            ("link", "link", errno.EPERM),
        ):
            if rule in rules:
                monkeypatch.setattr(os, name, failing(code))
        if "scratch" in rules:
            scratch.rmdir()
        return folder / "f"

    torch.save("old", folder / "f")
    return refuse


def left(path):
    return [p.name for p in path.parents[1].rglob("*") if p.is_file()]


OVERWRITTEN = ["rename", "bound", "tmpfile rename keep", "create", "create keep scratch"]


@pytest.mark.parametrize("rules", OVERWRITTEN)
@pytest.mark.parametrize("fsync", [False, True])
def test_without_renaming_it_overwrites_and_warns_once(place, rules, fsync):
    path, obj = place(*rules.split()), mixed()
    with pytest.warns(UserWarning, match="saved by overwriting"):
        fastmove.save([obj, torch.ones(999)], path, fsync=fsync)
    fastmove.save_async(obj, path, fsync=fsync).result()
    assert_same(torch.load(path), obj)
    assert left(path) == ["f"]


@pytest.mark.parametrize("rules", ["keep", "link", "tmpfile", "tmpfile rename"])
def test_no_warning_where_nothing_is_at_risk(place, rules):
    path = place(*rules.split())
    if "rename" in rules:
        path.unlink()
    fastmove.save(obj := mixed(), path)
    assert_same(torch.load(path), obj)
    assert left(path) == ["f"]


@pytest.mark.parametrize("rules", OVERWRITTEN[:-1])
def test_the_old_file_is_touched_only_once_the_new_one_is_complete(place, rules):
    def progress(done, total):
        if done == total:
            raise KeyboardInterrupt

    path = place(*rules.split())
    with pytest.raises(KeyboardInterrupt):
        fastmove.save(mixed(), path, progress=progress)
    assert torch.load(path) == "old" and left(path) == ["f"]


def test_a_failed_overwrite_keeps_the_new_file_and_names_it(place, monkeypatch):
    def full(*arguments):
        raise OSError(errno.ENOSPC, "No space left on device")

    path, copy = place("tmpfile", "rename"), shutil.copyfileobj
    monkeypatch.setattr(shutil, "copyfileobj", full)
    with pytest.raises(OSError, match=r"No space.*complete new file") as caught:
        fastmove.save("new", path)
    (kept,) = path.parent.glob(".fastmove*.tmp")
    assert str(kept) in str(caught.value)
    monkeypatch.setattr(shutil, "copyfileobj", copy)
    monkeypatch.setattr(leftovers, "_is_dead", lambda *_: True)
    monkeypatch.setattr(leftovers, "_SHARE", 0)
    leftovers._next_sweep.clear()
    fastmove.save("other", path.with_name("g"))
    assert torch.load(kept) == "new"
    with pytest.warns(UserWarning, match="overwriting"):
        fastmove.save("newer", path)
    assert sorted(left(path)) == ["f", "g"]


@pytest.mark.parametrize("first", ["earlier", "later"])
def test_two_threads_that_overwrite_one_file(place, monkeypatch, first):
    """The first to copy stops halfway, until the other's save is over."""
    path, copy, begun = place("rename"), shutil.copyfileobj, threading.Event()
    halfway, over = threading.Event(), threading.Event()

    def pausing(source, target, size):
        if not halfway.is_set():
            target.write(source.read(1 << 20))
            halfway.set()
            assert over.wait(60)
        copy(source, target, size)

    def save(name):
        def progress(done, total):
            begun.set()
            assert name == first or halfway.wait(60)

        fastmove.save([name, torch.randn(900_000)], path, progress=progress)
        if name != first:
            over.set()

    monkeypatch.setattr(shutil, "copyfileobj", pausing)
    monkeypatch.setattr("fastmove.files.atomic.warn", lambda text: None)
    with ThreadPoolExecutor(2) as pool:
        earlier = pool.submit(save, "earlier")
        assert begun.wait(60)
        pool.submit(save, "later").result(), earlier.result()
    assert fastmove.load(path)[0] == "later" and left(path) == ["f"]


def test_a_handler_that_saves_during_an_overwrite_wins(place, monkeypatch):
    path, copy = place("rename"), shutil.copyfileobj

    def interrupted(source, target, size):
        monkeypatch.setattr(shutil, "copyfileobj", copy)
        target.write(source.read(1 << 20))
        fastmove.save("later", path)
        copy(source, target, size)

    monkeypatch.setattr(shutil, "copyfileobj", interrupted)
    with pytest.warns(UserWarning, match="overwriting"):
        fastmove.save(mixed(), path, fsync=True)
    assert torch.load(path) == "later" and left(path) == ["f"] and path.stat().st_size < 2000


def stopped_writer(path):
    child = os.fork()
    if not child:
        try:
            fastmove.save(1, path, progress=lambda *_: os.kill(os.getpid(), signal.SIGSTOP))
        finally:
            os._exit(1)
    os.waitpid(child, os.WUNTRACED)
    return child


@pytest.mark.filterwarnings("ignore:.*fork")
@pytest.mark.linux
def test_a_save_removes_only_the_leftovers_of_dead_writers(place, monkeypatch):
    path = place("tmpfile")
    monkeypatch.setattr(leftovers, "_SHARE", 0)
    live, dead = stopped_writer(path), stopped_writer(path)
    try:
        os.kill(dead, signal.SIGKILL), os.waitpid(dead, 0)
        (writing,) = path.parent.glob(f".fastmove-*-{live}-*")
        others = [f".fastmove-{'a' * 12}-{dead}-{c * 16}.tmp" for c in "01"] + [".fastmove-x.tmp"]
        for name in others:
            path.with_name(name).touch()
        for old in (writing, *map(path.with_name, others[1:])):
            os.utime(old, (0, time.time() - 2 * 24 * 3600))
        fastmove.save(2, path)
        kept = {"f", writing.name, others[0], others[2]}
        assert set(left(path)) == kept
        monkeypatch.setattr(leftovers, "_host", lambda pid: "b" * 12)  # its lock still shows
        fastmove.save(2, path)
        assert set(left(path)) == kept
    finally:
        os.kill(live, signal.SIGKILL), os.waitpid(live, 0)


@pytest.mark.filterwarnings("ignore:.*fork")
@pytest.mark.parametrize("rules", ["", "tmpfile"])
@pytest.mark.linux
def test_a_forked_worker_holds_no_checkpoint(place, rules):
    path, held = place(rules), []

    def fork(*_):
        if not (child := os.fork()):
            links = Path("/proc/self/fd").iterdir()
            os._exit(sum(str(path.parent) in str(link.resolve()) for link in links))
        held.append(os.waitpid(child, 0)[1])

    fastmove.save(obj := mixed(), path, progress=fork)
    assert_same(fastmove.load(path, progress=fork), obj)
    assert held == [0] * 4
