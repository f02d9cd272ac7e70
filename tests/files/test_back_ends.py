"""Back ends other than S3: real clients on loopback, and mocks that do what their sources do."""

import contextlib
import errno
import functools
import http.server
import os
import re
import tempfile
import threading
import time
import zipfile

import fsspec
import pytest
import torch
from fsspec.asyn import get_loop, sync
from fsspec.spec import AbstractBufferedFile

import fastmove
from fastmove.files.remote import Remote

from ..support import assert_same


def interrupt(done, total):
    if done == total:
        raise KeyboardInterrupt


@contextlib.contextmanager
def sftp(root):
    sshfs, asyncssh = pytest.importorskip("sshfs"), pytest.importorskip("asyncssh")

    class Server(asyncssh.SSHServer):
        def begin_auth(self, username):
            return False

    async def listen():
        keys = [asyncssh.generate_private_key("ssh-ed25519")]
        files = functools.partial(asyncssh.SFTPServer, chroot=os.fsencode(root))
        return await asyncssh.create_server(
            Server, "127.0.0.1", 0, server_host_keys=keys, sftp_factory=files
        )

    server = sync(get_loop(), listen)
    anonymous = {"client_keys": None, "agent_path": None, "config": None}
    try:
        yield f"sftp://me@127.0.0.1:{server.get_port()}", anonymous
    finally:
        sshfs.SSHFileSystem.clear_instance_cache()
        get_loop().call_soon_threadsafe(server.close)


@contextlib.contextmanager
def arrow(root):
    local = pytest.importorskip("pyarrow.fs").LocalFileSystem()
    from fsspec.implementations.arrow import ArrowFSWrapper

    class Wrapped(ArrowFSWrapper):  # as the one for hdfs:// is made
        def __init__(self):
            super().__init__(local)

    fsspec.register_implementation("arrow", Wrapped, clobber=True)
    yield f"arrow://{root}", {}


@contextlib.contextmanager
def prefixed(root):
    yield "dir://", {"path": str(root), "fs": fsspec.filesystem("file")}


@pytest.fixture(params=[sftp, arrow, prefixed])
def served(request, tmp_path):
    """The URL of `tmp_path`, and its options."""
    with request.param(tmp_path) as found:
        yield found


def test_a_real_client_replaces_or_leaves_the_old_file(served, tmp_path):
    url, how = f"{served[0]}/new/lr[1]/f.pt", {"storage_options": served[1]}
    for _ in range(2):
        fastmove.save(obj := {"a": torch.randn(100_000), "b": torch.randn(9)}, url, **how)
    with pytest.raises(KeyboardInterrupt):
        fastmove.save(torch.zeros(100_000), url, progress=interrupt, **how)
    assert_same(fastmove.load(url, **how), obj)
    assert_same(fastmove.load(url, select="b", **how), obj["b"])
    assert_same(torch.load(tmp_path / "new/lr[1]/f.pt"), obj)
    assert os.listdir(tmp_path / "new/lr[1]") == ["f.pt"]


def test_removing_a_folder_takes_no_file(served, tmp_path):
    folder = Remote(f"{served[0]}/step", served[1])
    folder.make_folder()
    (tmp_path / "step/notes").touch()
    folder.remove_folder()
    assert list(folder.versions()) == os.listdir(tmp_path / "step") == ["notes"]
    Remote(f"{served[0]}/step/notes", served[1]).remove()
    folder.remove_folder()
    can_remove = type(folder._fs).rmdir is not fsspec.AbstractFileSystem.rmdir
    assert (tmp_path / "step").exists() == (served[0].startswith("arrow") or not can_remove)


def test_a_member_of_a_new_zip(tmp_path):
    url, options = f"zip://f.pt::{tmp_path}/a.zip", {"zip": {"mode": "w"}}
    fastmove.save([1], url, storage_options=options)
    assert zipfile.Path(tmp_path / "a.zip").joinpath("f.pt").exists()
    assert fastmove.load(url) == [1]


class File(AbstractBufferedFile):
    """Empties its object when it is opened, and writes in place."""

    def __init__(self, fs, path, mode, **keywords):
        super().__init__(fs, path, mode, **keywords)
        if mode == "wb":
            self.begin()

    def begin(self):
        self.fs.put_bytes(self.path, b"")

    def _fetch_range(self, start, end):
        return self.fs.objects[self.path][0][start:end]

    def _upload_chunk(self, final=False):
        if self.path in self.fs.full:
            raise OSError(errno.ENOSPC, "no room")
        self.fs.put_bytes(self.path, self.fs.objects[self.path][0] + self.buffer.getvalue())


class ZonalFile(File):
    def commit(self):
        raise ValueError("I/O operation on closed file.")


class AzureBlobFile(File):
    """Replaces its object when it is closed, whatever `autocommit` says."""

    def begin(self):
        self.staged = b""

    def _upload_chunk(self, final=False):
        self.staged += self.buffer.getvalue()
        if final:
            self.fs.put_bytes(self.path, self.staged)


class HfFileSystemFile(AzureBlobFile):
    def begin(self):
        if not self.autocommit:
            raise NotImplementedError("Transactional commits are only supported for buckets.")
        super().begin()


class Plain(fsspec.AbstractFileSystem):
    """Cannot rename. As in adlfs, `info` comes from the parent's listing, which is cached."""

    protocol, cachable, file_class, full = "mock", False, File, ()

    @classmethod
    def _strip_protocol(cls, path):
        return path.rpartition("://")[2]

    def put_bytes(self, path, data):
        self.written.append(path)
        self.objects[path] = data, len(self.written)

    def ls(self, path, detail=True):
        if path not in self.dircache:
            self.dircache[path] = [
                {"name": name, "type": "file", "size": len(data), "etag": etag}
                for name, (data, etag) in self.objects.items()
                if self._parent(name) == path
            ]
        return self.dircache[path]

    def invalidate_cache(self, path=None):
        self.dircache.pop(path, None)

    def cat_file(self, path, start=None, end=None):
        return self.objects[path][0][start:end]

    def rm_file(self, path):
        del self.objects[path]

    def _open(self, path, mode="rb", **keywords):
        return self.file_class(self, path, mode, **keywords)


class Renaming(Plain):
    def mv(self, source, target):
        self.objects[target] = self.objects.pop(source)


class WebHDFS(Renaming):
    def mv(self, source, target):
        if target not in self.objects:
            super().mv(source, target)


class SMB(Renaming):
    def mv(self, source, target):
        if target in self.objects:
            raise FileExistsError(target)
        super().mv(source, target)


class LostReply(Renaming):
    def mv(self, source, target):
        super().mv(source, target)
        raise ConnectionResetError


class Refusing(Plain):
    def mv(self, source, target):
        raise PermissionError(source)


class FTP(Renaming):
    """Some servers list no name that starts with a dot, and `info` comes from the listing."""

    def ls(self, path, detail=True):
        return [facts for facts in super().ls(path) if "/." not in facts["name"]]


class Zonal(Renaming):
    protocol, file_class = "gs", ZonalFile


class Azure(Plain):
    protocol, file_class = "abfs", AzureBlobFile


class Hub(Plain):
    protocol, file_class = "hf", HfFileSystemFile


URL = "mock://box/f"


@pytest.fixture
def mount(tmp_path, monkeypatch):
    """Puts a back end behind URL, with "old" there, and returns its class."""
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))

    def mount(base, **attributes):
        cls = type("Mock", (base,), {"objects": {}, "written": [], **attributes})
        fsspec.register_implementation("mock", cls, clobber=True)
        fastmove.save("old", URL)
        return cls

    return mount


KINDS = [Plain, Renaming, WebHDFS, SMB, LostReply, Refusing, FTP, Zonal, Azure, Hub]


@pytest.mark.parametrize("kind", KINDS)
def test_a_save_that_returns_has_replaced_the_object(mount, kind, tmp_path):
    fs = mount(kind)
    with pytest.raises(KeyboardInterrupt):
        fastmove.save(torch.zeros(2 << 20), URL, progress=interrupt)
    assert fastmove.load(URL) == "old"
    fastmove.save("new", URL)  # of the same size
    assert fastmove.load(URL) == "new"
    assert list(fs.objects) == ["box/f"] and not os.listdir(tmp_path)
    assert ("box/f" in fs.written) == (kind in (Plain, Refusing, Azure, Hub))
    assert kind not in (Azure, Hub) or len(fs.written) == 2  # one commit for each


@pytest.mark.parametrize("kind", KINDS)
def test_an_overtaken_save_does_not_win(mount, kind):
    fs = mount(kind)
    fastmove.save(torch.ones(9), URL, progress=lambda *_: fastmove.save("later", URL))
    assert fastmove.load(URL) == "later" and list(fs.objects) == ["box/f"]


@pytest.mark.parametrize("kind", [Plain, Refusing])
def test_a_failed_overwriting_says_so_and_keeps_the_new_file(mount, kind):
    mount(kind).full = ["box/f"]
    with pytest.raises(OSError, match=r"no room.*old contents may be lost") as caught:
        fastmove.save("new", URL)
    kept = re.search(r"new file is (\S+)", caught.value.strerror)[1]
    assert fastmove.load(kept if kind is Plain else f"mock://{kept}") == "new"


def test_a_copy_that_does_nothing_is_noticed_though_the_sizes_are_equal(mount):
    def cp_file(self, source, target):
        if target not in self.objects:
            self.put_bytes(target, self.objects[source][0])

    fs = mount(Plain, cp_file=cp_file)
    fastmove.save("new", URL)
    assert fastmove.load(URL) == "new" and list(fs.objects) == ["box/f"]


def test_an_interrupt_between_two_renames_brings_the_old_file_back(mount):
    def mv(self, source, target):
        if self.objects.keys() - {source} and target == "box/f" and "box/f" not in self.objects:
            del type(self).mv
            raise KeyboardInterrupt
        WebHDFS.mv(self, source, target)

    fs = mount(WebHDFS, mv=mv)
    with pytest.raises(KeyboardInterrupt):
        fastmove.save("new", URL)
    assert fastmove.load(URL) == "old" and list(fs.objects) == ["box/f"]


def test_a_cached_listing_does_not_hide_a_replacement(mount):
    fs = mount(Azure)
    fastmove.save(torch.ones(9), URL)
    with pytest.raises(fastmove.CorruptDataError, match="was replaced"):
        fastmove.load(URL, progress=lambda *_: fs().put_bytes("box/f", fs.objects["box/f"][0]))


@pytest.fixture
def web(tmp_path, monkeypatch):
    """A URL, the statuses that the next GETs are to have (None is success), and the pauses."""

    class Handler(http.server.SimpleHTTPRequestHandler):
        def send_head(self):
            if not statuses or not statuses[0]:
                del statuses[: self.command == "GET"]
                return super().send_head()
            self.send_response(statuses.pop(0) if self.command == "GET" else statuses[0])
            self.send_header("Retry-After", "7")
            self.end_headers()
            return None

        def log_message(self, *arguments):
            pass

    pytest.importorskip("aiohttp")
    statuses, pauses = [], []
    monkeypatch.setattr(time, "sleep", pauses.append)
    torch.save([1], tmp_path / "f")
    handler = functools.partial(Handler, directory=tmp_path)
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield f"http://127.0.0.1:{server.server_port}/f", statuses, pauses
        server.shutdown()


def test_a_busy_server_is_asked_again(web, monkeypatch):
    url, statuses, pauses = web
    statuses += [503, 429]
    facts = Remote.is_folder
    # Twice for its size, and then once more for its bytes.
    monkeypatch.setattr(Remote, "is_folder", lambda self: facts(self) or statuses.append(503))
    assert fastmove.load(url) == [1]
    assert len(pauses) == 3 and min(pauses) >= 7


@pytest.mark.parametrize(
    ("status", "kind"),
    [(401, PermissionError), (404, FileNotFoundError), (429, OSError), (503, OSError)],
)
def test_an_error_keeps_its_status(web, status, kind):
    url, statuses, pauses = web
    statuses += [status] * 9
    with pytest.raises(OSError, match=f"HTTP status {status}") as caught:
        fastmove.load(f"{url}?sig=Zq8x")
    assert type(caught.value) is kind and "Zq8x" not in str(caught.value)
    assert bool(pauses) == (kind is OSError)
