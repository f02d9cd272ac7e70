import functools
import http.server
import json
import pickle
import re
import threading
import traceback
import tracemalloc

import fsspec
import pytest
import safetensors.torch
import torch
from torch import nn

import fastmove
from fastmove.cli import main
from fastmove.files import backends

from .. import s3
from ..files_of import WRITERS
from ..support import Net, assert_same, mixed, python

s3fs = pytest.importorskip("s3fs")
pytest.importorskip("moto")


@pytest.fixture(scope="module")
def options():
    with s3.serving() as options:
        yield options


@pytest.fixture
def fs(options):
    return fsspec.filesystem("s3", **options, use_listings_cache=False)


@pytest.fixture
def url(tmp_path):
    return f"s3://bucket/{tmp_path.name}/f.pt"


@pytest.fixture
def fetched(monkeypatch):
    ranges, fetch = [], s3fs.S3FileSystem._cat_file

    async def recording(self, path, version_id=None, start=None, end=None):
        ranges.append((start, end))
        return await fetch(self, path, version_id, start, end)

    monkeypatch.setattr(s3fs.S3FileSystem, "_cat_file", recording)
    fsspec.get_filesystem_class("s3").clear_instance_cache()
    yield ranges
    fsspec.get_filesystem_class("s3").clear_instance_cache()


def test_every_entry_point(options, url, fs):
    how, net = {"storage_options": options}, Net()
    for number, save in enumerate(
        (
            lambda obj: fastmove.save(obj, url, fsync=True, **how),
            lambda obj: fastmove.save(obj, url, _use_new_zipfile_serialization=False, **how),
            lambda obj: fastmove.save_async(obj, url, **how),  # which a load waits for
            lambda obj: fastmove.snapshot(obj).save(url, **how),
        )
    ):
        save(obj := {"model": Net().state_dict(), "number": number})
        fastmove.load_into(net, url, select="model", weights_only=False, **how)
        assert_same(net.state_dict(), obj["model"])
        with fs.open(url) as file:
            assert_same(torch.load(file, weights_only=False), obj)
    with pytest.raises(ValueError, match="file path"):
        fastmove.load(url, mmap=True, **how)


@pytest.mark.parametrize("write", [*WRITERS.values(), pickle.dumps, safetensors.torch.save])
@pytest.mark.parametrize("most", [1 << 20, 64 << 20], ids=["large", "small"])
@pytest.mark.slow
def test_each_byte_is_fetched_once(options, url, fs, fetched, write, most, monkeypatch):
    monkeypatch.setattr("fastmove.files.ranges._MOST_BYTES", most)
    obj = {f"t{i:02}": torch.randn(10 if i % 2 else 300_000) for i in range(20)}
    fs.pipe(url, data := write(obj))
    assert_same(fastmove.load(url, weights_only=False, storage_options=options), obj)
    slack = 1.5 if write is WRITERS["legacy"] else 1.01  # a count lies before each storage
    assert sum(end - start for start, end in fetched) <= slack * len(data) and len(fetched) < 40


def test_select_fetches_its_part_in_a_few_requests_at_a_time(options, url, fetched, monkeypatch):
    monkeypatch.setattr("fastmove.files.ranges._LEAST_BYTES", 2 << 20)
    obj = {name: [torch.randn(20_000) for _ in range(100)] for name in "abc"}
    fastmove.save(obj, url, storage_options=options)
    fs, together = fsspec.filesystem("s3", **options), threading.Barrier(2, timeout=60)
    fetch, large = fs.cat_file, []

    def meeting(path, start, end):
        if end - start > 1 << 20 and large.append(start) is None and len(large) <= 2:
            together.wait()
        return fetch(path, start=start, end=end)

    monkeypatch.setattr(fs, "cat_file", meeting)
    assert_same(fastmove.load(url, select="b", storage_options=options), obj["b"])
    assert (
        sum(end - start for start, end in fetched) < 8.4e6 and len(fetched) < 10 and len(large) > 2
    )


def failing(done, total):
    if done == total:
        raise KeyboardInterrupt


def test_a_failed_upload_leaves_the_old_object(options, url, fs):
    large = torch.zeros(14 << 20)  # more than one part
    for target in (url, url.replace("s3:", "memory:")):
        how = {"storage_options": options if target == url else None}
        fastmove.save("old", target, **how)
        with pytest.raises(KeyboardInterrupt):
            fastmove.save(large, target, progress=failing, **how)
        assert fastmove.load(target, **how) == "old"
    assert len(fsspec.filesystem("memory").ls(url[4:].rpartition("/")[0])) == 1
    for obj, error in ((large, KeyboardInterrupt), (threading.Lock(), TypeError)):
        with (
            pytest.raises((error, pickle.PicklingError)),
            fsspec.open(url, "wb", **options) as file,
        ):
            fastmove.save(obj, file, progress=failing)
    with (
        pytest.raises((TypeError, pickle.PicklingError)),
        fsspec.open(url, "wb", **options) as file,
    ):
        fastmove.pickle.dump(threading.Lock(), file)
    assert fastmove.load(url, storage_options=options) == "old"
    assert fs.list_multipart_uploads("bucket") == []


@pytest.mark.processes
@pytest.mark.slow
def test_a_killed_upload_and_one_that_is_pending_at_exit(options, url):
    named = options | {"endpoint_url": options["endpoint_url"].replace("127.0.0.1", "localhost")}
    start = f"how = dict(storage_options={named})\n"
    slowly = "lambda *_: __import__('time').sleep(1)"
    python(start + f"fastmove.save_async(7, sys.argv[1], progress={slowly}, **how)", url)
    kill = "lambda done, total: done == total and os.kill(os.getpid(), 9)"
    code = f"fastmove.save(torch.zeros(14 << 20), sys.argv[1], progress={kill}, **how)"
    assert python(start + code, url, check=False).returncode == -9
    assert fastmove.load(url, storage_options=options) == 7


def test_an_upload_takes_bounded_memory(options, url):
    tensor, how = torch.zeros(16 << 20), options | {"default_block_size": 5 << 20}
    fastmove.save(1, url, storage_options=how)
    tracemalloc.start()
    try:
        fastmove.save(tensor, url, storage_options=how)
        assert tracemalloc.get_traced_memory()[1] < tensor.nbytes / 2
    finally:
        tracemalloc.stop()


def test_parts_are_equal_and_few_enough(options, url, monkeypatch):
    sizes, call = [], s3fs.S3File._call_s3

    def recording(self, method, *arguments, **keywords):
        sizes.extend([len(keywords["Body"])] if method == "upload_part" else [])
        return call(self, method, *arguments, **keywords)

    monkeypatch.setattr(s3fs.S3File, "_call_s3", recording)
    monkeypatch.setitem(backends._STORES, "s3", backends._STORES["s3"]._replace(most_parts=4))
    obj = [torch.randn(n) for n in (7, 3_000_001, 1000, 3_500_000)]  # five of the usual parts
    fastmove.save(obj, url, storage_options=options | {"default_block_size": 5 << 20})
    assert len(sizes) == 4 and len(set(sizes[:-1])) == 1 and sizes[-1] <= sizes[0]
    assert_same(fastmove.load(url, storage_options=options), obj)


@pytest.mark.parametrize("write", [WRITERS["torch"], safetensors.torch.save])
@pytest.mark.parametrize("size", [1_000_000, 5])
def test_an_object_that_is_replaced_during_a_load(options, url, fs, write, size):
    def replace(done, total):
        if not done:
            fs.pipe(url, write({"w": torch.ones(size)}))

    fs.pipe(url, write({"w": torch.zeros(1_000_000)}))
    with pytest.raises(fastmove.CorruptDataError, match="was replaced"):
        fastmove.load(url, progress=replace, storage_options=options)


def test_shards_and_the_command_line(options, url, fs, capsys, monkeypatch):
    monkeypatch.setitem(fsspec.config.conf, "s3", options)
    folder, state = url.rpartition("/")[0], dict(nn.Linear(2, 3).state_dict())
    for key, tensor in state.items():
        fs.pipe(f"{folder}/{key}.safetensors", safetensors.torch.save({key: tensor}))
    index = {"weight_map": {key: f"{key}.safetensors" for key in state}}
    fs.pipe(f"{folder}/model.safetensors.index.json", json.dumps(index).encode())
    fs.pipe(f"{folder}/two.pkl", fastmove.pickle.dumps(mixed()) * 2 + pickle.dumps(state))
    assert_same(fastmove.load(folder), state)
    for output in (url, f"{folder}/whole.safetensors"):
        assert main(["convert", folder, output]) == main(["inspect", output]) == 0
        assert_same(dict(sorted(fastmove.load(output).items())), dict(sorted(state.items())))
    capsys.readouterr()
    assert main(["verify", folder]) == 0 and capsys.readouterr().out.count("ok  ") == 5


def test_the_lightning_plugin(options, url, fs):
    pytest.importorskip("lightning")
    from fastmove.integrations.lightning import CheckpointIO

    plugin = CheckpointIO(background=True, storage_options=options)
    plugin.save_checkpoint({"w": torch.ones(2)}, url)
    assert_same(plugin.load_checkpoint(url), {"w": torch.ones(2)})
    plugin.remove_checkpoint(url)
    assert not fs.exists(url)


@pytest.mark.parametrize("call", [fastmove.load, lambda url, **how: fastmove.save(1, url, **how)])
def test_no_message_shows_a_credential(options, call, capsys, monkeypatch):
    async def refusing(self, method, *arguments, **keywords):
        raise PermissionError(f"{self.secret} may not reach http://me:{s3.SECRET}@host/a?sig=Zq8x")

    monkeypatch.setattr(s3fs.S3FileSystem, "_call_s3", refusing)
    monkeypatch.setattr(s3fs.S3FileSystem, "call_s3", fsspec.asyn.sync_wrapper(refusing))
    how = options | {"skip_instance_cache": True}
    signed = f"{options['endpoint_url']}/bucket/none".replace("//", "//me:Zq8x@") + "?sig=Zq8x"
    for url, own in (("s3://bucket/f", how), (f"nowhere://me:{s3.SECRET}@b/f", {}), (signed, {})):
        with pytest.raises((OSError, ImportError)) as caught:
            call(url, storage_options=own)
        text = "".join(traceback.format_exception(caught.value)[1:])
        assert "s3cr3t" not in text and "Zq8x" not in text
        assert caught.value.__context__ is None
    assert main(["--json", "inspect", signed]) == main(["verify", signed]) == 2
    assert "Zq8x" not in "".join(capsys.readouterr())


def test_a_missing_back_end_or_object_is_named(options, url):
    with pytest.raises(ImportError, match="ocifs"):
        fastmove.load("oci://bucket/f")
    with pytest.raises(FileNotFoundError, match=url):
        fastmove.load(url, storage_options=options)


def test_local_names_that_look_like_urls(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "s3:" / "bucket").mkdir(parents=True)
    for name in ("s3://bucket/f", "run::1?a=b", "c:f", f"file://{tmp_path}/g"):
        fastmove.save(name, name)
        assert fastmove.load(name) == torch.load(name.removeprefix("file://")) == name


@pytest.mark.parametrize(
    "rest",
    [
        "h/f?d=UTF-8''a b&sig=Zq8x",
        "h/f?Zq8x",
        "me@x.org:Zq8x@h/f",
        "me:Zq 8x/Zq8x@h:80/f",
        "Zq8x@h/f",
    ],
)
def test_credentials_in_odd_places(rest):
    with pytest.raises(ImportError) as caught:
        fastmove.load(f"nowhere://{rest}")
    assert "Zq" not in str(caught.value) and re.search("h(:80)?/f", str(caught.value))


@pytest.mark.parametrize("folder", ["why?", "a*", "lr[1]"])
def test_names_are_not_patterns(tmp_path, folder):
    url = f"memory://{tmp_path.name}/{folder}"
    fastmove.save(folder, f"{url}/f")
    assert fastmove.load(f"{url}/f") == folder
    with pytest.raises(IsADirectoryError):
        fastmove.save(1, url)


@pytest.mark.parametrize("cache", ["simplecache", "filecache"])
def test_a_save_through_a_cache_is_seen_through_it(options, url, cache, tmp_path):
    how = {"s3": options, cache: {"cache_storage": str(tmp_path)}}
    for size in (5, 5, 9000):
        fastmove.save(tensor := torch.randn(size), f"{cache}::{url}", storage_options=how)
        assert_same(fastmove.load(f"{cache}::{url}", storage_options=how), tensor)
        assert_same(fastmove.load(url, storage_options=options), tensor)


def test_a_web_server_that_ignores_ranges(tmp_path):
    class Handler(http.server.SimpleHTTPRequestHandler):
        def log_message(self, *arguments):
            commands.append(self.command)

    commands = []
    torch.save(tensor := torch.randn(6_000_000), tmp_path / "f")
    handler = functools.partial(Handler, directory=tmp_path)
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever).start()
        try:
            assert_same(fastmove.load(f"http://127.0.0.1:{server.server_port}/f"), tensor)
        finally:
            server.shutdown()
    assert commands.count("GET") == 1


def test_a_back_end_with_only_the_basics():
    class File(fsspec.spec.AbstractBufferedFile):
        def _fetch_range(self, start, end):
            fetched.append(len(data := store[self.path][start:end]))
            return data

        def _upload_chunk(self, final=False):
            self.parts = getattr(self, "parts", b"") + self.buffer.getvalue()
            store.update({self.path: self.parts} if final else {})

    class Basic(fsspec.AbstractFileSystem):
        protocol = "basic"

        def info(self, path):
            return {"name": path, "type": "file", "size": len(store[path])}

        def _open(self, path, mode="rb", **keywords):
            return File(self, path, mode, **keywords)

    store, fetched, obj = {}, [], [torch.randn(n) for n in (250_000, 2_000_000)]
    fsspec.register_implementation("basic", Basic, clobber=True)
    fastmove.save(obj, "basic://f")
    with pytest.raises(KeyboardInterrupt):
        fastmove.save(obj[1], "basic://f", progress=failing)
    assert_same(fastmove.load("basic://f", select=0), obj[0])
    assert sum(fetched) < 1.1e6
