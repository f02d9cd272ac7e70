"""Each entry point once, and what Windows does in its own way. `.ci/check-wine` runs these under
Wine, where a file that is open can be neither replaced nor removed. They hold on any system."""

import contextlib
import copy
import io
import json
import multiprocessing
import ntpath
import os
import pathlib
import pickle
import signal
import types
from concurrent.futures import ProcessPoolExecutor

import fsspec
import pytest
import torch
from torch import nn

import fastmove
from fastmove import Checkpoints
from fastmove._compat import _system
from fastmove.cli import main
from fastmove.files import names

from ..support import SAMPLES, Box, Net, assert_same, every_route, mixed, quiet, shares

# Text mode would change a line end, and stop at Ctrl-Z.
BYTES = torch.tensor(list(b"\r\n\n\x1a\0\xff"), dtype=torch.uint8)


@pytest.fixture
def state():
    return {**mixed(), "bytes": BYTES.clone()}


@pytest.fixture
def folder(tmp_path):
    (folder := tmp_path / "läufe 模型").mkdir()
    return folder


@pytest.fixture(scope="module")
def other_process():
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        yield lambda *call: pool.submit(*call).result(120)


def fastmove_command(*arguments):
    with contextlib.redirect_stdout(io.StringIO()) as output:
        code = main(["--json", *map(str, arguments)])
    return code, json.loads(output.getvalue())


@every_route
def test_round_trips(trip, state):
    assert_same(found := trip(state), state)
    assert shares(found["view"], found["t3"])


@pytest.mark.parametrize("protocol", [4, 5])
@pytest.mark.parametrize("module", [pickle, fastmove.pickle], ids=["stock", "ours"])
def test_the_mixin_through_a_file(module, protocol, state, folder):
    with open(folder / "f", "wb") as file:
        module.dump(Box(state, net=(net := Net())), file, protocol)
        module.dump("next", file, protocol)
    with open(folder / "f", "rb") as file:
        box, following = module.load(file), module.load(file)
    assert_same(box.value, state)
    assert_same(box.net.state_dict(), net.state_dict())
    assert box.net.head.weight is box.net.embed.weight and following == "next"


@pytest.mark.parametrize("fsync", [None, True])
def test_save_replaces_a_file_that_torch_then_reads(fsync, state, folder):
    fastmove.save("old", folder / "f.pt", fsync=fsync)
    fastmove.save(state, folder / "f.pt", fsync=fsync)
    assert_same(torch.load(folder / "f.pt"), state)
    assert os.listdir(folder) == ["f.pt"]


@pytest.mark.parametrize("mmap", [False, True])
def test_load_reads_what_torch_wrote(mmap, state, folder):
    torch.save(state, folder / "f.pt")
    assert_same(found := fastmove.load(folder / "f.pt", mmap=mmap), state)
    found["t3"].zero_()
    assert_same(fastmove.load(folder / "f.pt", select="t3"), state["t3"])


@pytest.mark.parametrize("name", ["f.pt", "f.safetensors"])
def test_load_into(name, folder):
    saved, target = nn.Linear(300, 300), nn.Linear(300, 300)
    fastmove.save(saved.state_dict(), folder / name)
    fastmove.load_into(target, folder / name)
    assert_same(target.state_dict(), saved.state_dict())
    os.unlink(folder / name)  # so it has been closed


def test_safetensors_has_the_bytes_of_its_format(folder):
    """Read by hand, since the format's own library needs more than Wine has."""
    fastmove.save({"w": BYTES}, path := folder / "f.safetensors")
    data = path.read_bytes()
    end = 8 + int.from_bytes(data[:8], "little")
    assert json.loads(data[8:end])["w"] == {"dtype": "U8", "shape": [6], "data_offsets": [0, 6]}
    assert list(data[end:]) == BYTES.tolist() == fastmove.load(path)["w"].tolist()


def test_a_failed_save_leaves_the_old_file_and_no_other(state, folder):
    def fail(done, total):
        raise KeyboardInterrupt

    fastmove.save("old", folder / "f.pt")
    with pytest.raises(KeyboardInterrupt):
        fastmove.save(state, folder / "f.pt", progress=fail)
    assert fastmove.load(folder / "f.pt") == "old" and os.listdir(folder) == ["f.pt"]


def test_saving_over_a_file_that_is_open(state, folder):
    fastmove.save("old", folder / "f.pt")
    with open(folder / "f.pt", "rb"), quiet():
        fastmove.save(state, folder / "f.pt")
    assert_same(fastmove.load(folder / "f.pt"), state)
    assert os.listdir(folder) == ["f.pt"]


def test_a_load_notices_that_its_file_was_overwritten(folder, monkeypatch):
    def refuse(*_):
        raise PermissionError(13, "the file is open")

    def save_meanwhile(done, total):
        with quiet():
            fastmove.save({"w": torch.ones(9)}, path)

    fastmove.save({"w": torch.zeros(9)}, path := folder / "f.safetensors")
    os.utime(path, (1e9, 1e9))
    if not _system.IS_WINDOWS:
        monkeypatch.setattr(_system, "IS_WINDOWS", True)
        monkeypatch.setattr(os, "replace", refuse)
    with pytest.raises(fastmove.CorruptDataError, match="replaced while it was being read"):
        fastmove.load(path, progress=save_meanwhile)
    assert fastmove.load(path)["w"].all()


def test_save_async(state, folder):
    expected = copy.deepcopy(state)
    futures = [fastmove.save_async(each, folder / "f.pt") for each in ("old", state)]
    state["t3"].zero_()
    assert_same(fastmove.load(folder / "f.pt"), expected)
    assert [future.result() for future in futures] == [None, None]


def restored_as_bytes(snapshot):
    return fastmove.pickle.dumps(snapshot.restore())


@pytest.mark.processes
@pytest.mark.parametrize("shared", [False, True])
def test_a_snapshot_reaches_another_process(shared, state, other_process, folder):
    expected = copy.deepcopy(state)
    with fastmove.snapshot(state, shared=shared) as snapshot:
        state["t3"].zero_()
        assert_same(fastmove.pickle.loads(other_process(restored_as_bytes, snapshot)), expected)
        snapshot.save(folder / "f.pt")
    assert_same(torch.load(folder / "f.pt"), expected)


def training():
    model = nn.Linear(4, 4)
    return {"model": model, "optimizer": torch.optim.Adam(model.parameters())}


def advance(run):
    run["model"](torch.randn(3, 4)).sum().backward()
    run["optimizer"].step()
    run["optimizer"].zero_grad()
    return run["model"].weight.tolist()


def test_a_run_rotates_is_preempted_and_resumes_exactly(folder):
    run = training()
    with Checkpoints(folder, keep=2, keep_best=1) as checkpoints:
        for step in (1, 2, 3, 4, 4):
            advance(run)
            checkpoints.save(run, step, loss=step)
        assert not checkpoints.preempted
        signal.raise_signal(signal.SIGTERM)
        assert checkpoints.preempted
    assert sorted(os.listdir(folder)) == [f"step-0000000{step}.pt" for step in (1, 3, 4)]
    expected, resumed = advance(run), training()
    assert Checkpoints(folder).restore(resumed) == 4 and advance(resumed) == expected


def run_once(folder, step):
    with Checkpoints(folder, keep=1) as checkpoints:
        checkpoints.save({"w": torch.ones(1)}, step)
    return checkpoints.steps()


@pytest.mark.processes
@pytest.mark.skipif(not (_system.IS_WINDOWS or _system.fcntl), reason="needs a lock")
def test_a_run_in_another_process_removes_our_checkpoints_only_once_we_end(folder, other_process):
    with Checkpoints(folder) as checkpoints:
        checkpoints.save({"w": torch.ones(1)}, 1).result()
        assert other_process(run_once, folder, 2) == [1, 2]
    assert other_process(run_once, folder, 3) == [3]


def test_a_strangers_file_with_the_name_of_a_sharded_checkpoint(folder):
    (folder / "step-00000001").write_text("notes")
    assert run_once(folder, 2) == [2] and (folder / "step-00000001").read_text() == "notes"


@pytest.mark.filterwarnings("ignore:.*saved by 2 ranks")
@pytest.mark.parametrize("step", [1, 2], ids=["file", "sharded"])
def test_the_stored_run(step):
    state = {"model": (model := nn.Linear(2, 2, bias=False)), "epoch": 0}
    assert Checkpoints(SAMPLES / "run-v1").restore(state, step) == state["epoch"] == step
    assert model.weight.eq(step).all()


def test_the_stored_snapshot():
    state = pickle.loads((SAMPLES / "snapshot-v1.pkl").read_bytes()).restore()
    assert state["weight"].tolist() == [0, 1, 2, 3]


def test_patch_torch(state, folder):
    with fastmove.patch_torch():
        torch.save("old", folder / "f.pt")
        torch.save(state, folder / "f.pt")
        assert_same(torch.load(folder / "f.pt"), state)
        (folder / "g.pt").write_bytes((folder / "f.pt").read_bytes()[:-99])
        with pytest.raises(fastmove.CorruptDataError):
            torch.load(folder / "g.pt")
    assert_same(torch.load(folder / "f.pt"), state)


def test_inspect_and_verify(state, folder):
    fastmove.save(state, folder / "f.pt")
    assert fastmove_command("inspect", folder / "f.pt")[1]["format"] == "torch zip"
    assert fastmove_command("verify", folder)[0] == 0
    (folder / "g.pt").write_bytes((folder / "f.pt").read_bytes().replace(b"\r\n\n\x1a", b"abcd"))
    code, report = fastmove_command("verify", folder)
    assert code == 1 and [file["ok"] for file in report["files"]] == [True, False]


@pytest.mark.parametrize("name", ["f.pt", "f.safetensors"])
def test_convert_in_place_renames_a_finished_file(name, folder):
    fastmove.save({"w": torch.ones(3)}, path := folder / name)
    old = os.stat(path)
    assert fastmove_command("convert", path, path, "--dtype", "float64")[0] == 0
    assert_same(fastmove.load(path)["w"], torch.ones(3).double())
    assert not os.path.samestat(os.stat(path), old) and os.listdir(folder) == [name]


def test_an_index_reaches_its_shards_and_nothing_outside_its_folder(folder):
    def load_naming(shard):
        index = json.dumps({"weight_map": {"w": shard}})
        (folder / "pytorch_model.bin.index.json").write_text(index)
        return fastmove.load(folder)

    for path in (folder / "x.bin", outside := folder.parent / "x.bin"):
        torch.save({"w": BYTES}, path)
    assert_same(load_naming("x.bin"), {"w": BYTES})
    for shard in ("../x.bin", "..\\x.bin", str(outside), str(outside)[len(outside.drive) :]):
        with pytest.raises(fastmove.CorruptDataError, match="not a file in its folder"):
            load_naming(shard)


def test_a_file_url(state, folder):
    url = "file:///" + (folder / "f.pt").as_posix().lstrip("/")
    fastmove.save(state, url)
    assert_same(fastmove.load(url), state)
    assert fastmove_command("verify", url)[0] == 0 and os.listdir(folder) == ["f.pt"]
    assert run_once(url.removesuffix("f.pt"), 1) == [1] and len(os.listdir(folder)) == 2


@pytest.mark.parametrize(
    ("url", "path"),
    [
        ("file:///C:/runs/f.pt", "C:/runs/f.pt"),
        ("file://C:/runs/f.pt", "C:/runs/f.pt"),
        ("local:///c:\\runs\\f.pt", "c:\\runs\\f.pt"),
        ("file:///runs/f.pt", "/runs/f.pt"),
        ("file:////server/share/f.pt", "//server/share/f.pt"),
    ],
)
def test_what_a_file_url_means_on_windows(url, path, monkeypatch):
    windows = types.SimpleNamespace(path=ntpath, PathLike=os.PathLike, fsdecode=os.fsdecode)
    monkeypatch.setattr(names, "os", windows)
    assert names.path_of(url) == path


def test_a_url_of_another_back_end(state, tmp_path):
    url = f"memory://{tmp_path.name}"
    for each in ("old", state):
        fastmove.save(each, f"{url}/f.pt")
    assert_same(fastmove.load(f"{url}/f.pt"), state)
    assert [run_once(url, step) for step in (1, 2)] == [[1], [2]]
    fsspec.filesystem("memory").store.clear()


@pytest.mark.skipif(os.name != "nt", reason="needs Windows")
def test_a_path_that_was_pickled_on_linux():
    data = b"cpathlib\nPosixPath\n(V/runs/1\ntR."
    assert fastmove.pickle.loads(data) == pathlib.PurePosixPath("/runs/1")
