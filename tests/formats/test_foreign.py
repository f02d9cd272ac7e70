"""Files that other programs, versions and systems wrote."""

import collections
import dataclasses
import io
import json
import mmap
import pathlib
import pickle
import sys
import zipfile

import joblib
import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import fastmove
from fastmove import CorruptDataError, DeviceFallbackWarning
from fastmove._compat import _torch
from fastmove.cli import main
from fastmove.pickling.rules.context import Call
from fastmove.unpickling import substitutes

from ..files_of import flipped
from ..support import LEGACY_NEEDS_TRUST, assert_same, python, quiet
from ..test_load import rezip, saved

WEIGHT = torch.arange(6.0)


def legacy(obj, protocol=2):
    return saved(obj, pickle_protocol=protocol, _use_new_zipfile_serialization=False)


def trusting(data, **keywords):
    return fastmove.load(io.BytesIO(data), weights_only=False, **keywords)


def restricted(data, **keywords):
    return fastmove.load(io.BytesIO(data), **keywords)


def unpickler(data, **keywords):
    return fastmove.pickle.Unpickler(io.BytesIO(data), **keywords).load()


TRUSTED = {
    "zip": (saved, trusting),
    "zip-5": (lambda obj: saved(obj, pickle_protocol=5), trusting),
    "save": (lambda obj: saved(obj, fastmove.save), trusting),
    "legacy": (legacy, trusting),
    "legacy-1": (lambda obj: legacy(obj, 1), trusting),
    "pickle": (pickle.dumps, trusting),
    **{f"loads-{n}": (lambda o, n=n: pickle.dumps(o, n), fastmove.pickle.loads) for n in (0, 2, 5)},
    "unpickler": (pickle.dumps, unpickler),
    "portable": (lambda obj: pickle.dumps(fastmove.portable(obj)), fastmove.pickle.loads),
    "record": (fastmove.pickle.dumps, fastmove.pickle.loads),
    "record-unpickler": (fastmove.pickle.dumps, unpickler),
}
RESTRICTED = {"zip-restricted": (saved, restricted)}
if not LEGACY_NEEDS_TRUST:
    RESTRICTED["legacy-restricted"] = legacy, restricted


def over(routes):
    return pytest.mark.parametrize(("dump", "load"), routes.values(), ids=routes)


@pytest.fixture
def run(tmp_path, capsys):
    """Runs a command on a file with these bytes, or with `folder` on the folder that has it."""

    def call(command, data, *rest, name="file.pt", folder=False):
        (tmp_path / name).write_bytes(data)
        code = main(["--json", command, str(tmp_path / ("" if folder else name)), *map(str, rest)])
        report = json.loads(capsys.readouterr().out)
        return code, report.get("files", [report])[0]

    return call


# The legacy format

STATE = {"seed": 1 << 40, "model": {"weight": WEIGHT.view(2, 3), "bias": WEIGHT[4:]}, "on": True}


@pytest.mark.parametrize("protocol", range(1, 6))
@pytest.mark.parametrize("obj", [STATE, {"model": STATE["model"]}], ids=["long", "plain"])
def test_legacy_at_every_protocol(protocol, obj, run, tmp_path):
    data = legacy(obj, protocol)
    theirs = torch.load(io.BytesIO(data), weights_only=False)
    assert_same(trusting(data), theirs)
    assert_same(trusting(data, select="model"), theirs["model"])
    assert torch.equal(trusting(data, dtype=torch.half)["model"]["bias"], WEIGHT[4:].half())
    target = nn.Linear(3, 2)
    fastmove.load_into(target, io.BytesIO(data), select="model", weights_only=False)
    assert torch.equal(target.weight.flatten(), WEIGHT)
    target = {"model": nn.Linear(3, 2)}
    fastmove.load_into(target, io.BytesIO(data), strict=False, weights_only=False)
    assert torch.equal(target["model"].bias, WEIGHT[4:])
    assert [row["shape"] for row in run("inspect", data)[1]["tensors"]] == [[2, 3], [2]]
    (tmp_path / "file.pt").unlink()
    assert run("verify", data, name="last", folder=True)[1]["format"] == "torch legacy"
    assert run("convert", data, tmp_path / "out.pt")[0] == 0
    assert_same(torch.load(tmp_path / "out.pt"), theirs)


@pytest.mark.parametrize("protocol", [0, 1, 4, 5])
def test_a_legacy_protocol_that_needs_trust_is_named(protocol):
    data = legacy({"step": 1}, protocol)
    with pytest.raises((pickle.UnpicklingError, RuntimeError)), quiet():
        torch.load(io.BytesIO(data))
    with pytest.raises(pickle.UnpicklingError, match="pickle_protocol=2"):
        restricted(data)
    assert trusting(data) == {"step": 1}


@pytest.mark.parametrize("data", [legacy(STATE, 0), saved(STATE, pickle_protocol=0)], ids=len)
def test_tensors_at_protocol_0_are_lost_to_torch_too(data, run):
    with pytest.raises(AssertionError):
        torch.load(io.BytesIO(data), weights_only=False)
    for keywords in ({}, {"select": "model"}):
        with pytest.raises(CorruptDataError, match="saved with pickle_protocol=0"):
            trusting(data, **keywords)
    assert "saved with pickle_protocol=0" in run("verify", data)[1]["error"]


def test_a_cut_legacy_file_at_protocol_1():
    data = legacy(STATE, 1)
    for size in range(28, len(data), 7):
        with pytest.raises(CorruptDataError, match="cut short"):
            trusting(data[:size])


# Devices without their plug-in


def tagged(tag, dump, obj, monkeypatch):
    """The file, as if each storage were on that device."""
    with monkeypatch.context() as patch:
        patch.setattr(torch.serialization, "location_tag", lambda storage: tag)
        return dump(obj)


STOCK = {k: v for k, v in TRUSTED.items() if not k.startswith(("save", "portable", "record"))}


@over(STOCK | RESTRICTED)
@pytest.mark.parametrize("tag", ["npu:0", "mlu:1", "musa"])
def test_a_storage_falls_back(dump, load, tag, monkeypatch):
    data = tagged(tag, dump, [WEIGHT, WEIGHT + 1], monkeypatch)
    with pytest.warns(DeviceFallbackWarning, match=f"{tag} does not exist") as caught:
        assert_same(load(data), [WEIGHT, WEIGHT + 1])
    assert len(caught) == 1
    for where in ("cpu", {tag: "cpu"}, lambda storage, _: storage):
        assert_same(load(data, map_location=where)[0], WEIGHT)


def test_fastmoves_own_pickles_fall_back():
    fastmove.pickle.Pickler(file := io.BytesIO(), 2).dump([WEIGHT, torch.device("xla", 1)])
    data = file.getvalue()
    with pytest.warns(DeviceFallbackWarning, match="npu"):
        loaded = pickle.loads(data.replace(b"cpu", b"npu").replace(b"xla", b"mlu"))
    assert_same(loaded, [WEIGHT, torch.device("cpu")])


@over(STOCK | RESTRICTED)
@pytest.mark.parametrize("arguments", [("npu", 0), ("some_chip",), ("mlu:1",)], ids=str)
def test_a_device_value_falls_back(dump, load, arguments):
    data = dump([torch.device("cpu"), Call(torch.device, *arguments), torch.device])
    with pytest.warns(DeviceFallbackWarning, match=arguments[0]):
        assert load(data) == [torch.device("cpu"), torch.device("cpu"), torch.device]
    assert load(data, map_location="meta")[1] == torch.device("meta")


@over(STOCK | RESTRICTED)
def test_a_tensor_without_a_storage_falls_back(dump, load):
    rebuild = torch._utils._rebuild_device_tensor_from_cpu_tensor
    with pytest.warns(DeviceFallbackWarning, match="npu:0"):
        assert_same(load(dump(Call(rebuild, WEIGHT, torch.float32, "npu:0", False))), WEIGHT)


class Wrapper(torch.Tensor):
    @classmethod
    def __torch_dispatch__(cls, *_):
        raise NotImplementedError


@over(STOCK | RESTRICTED)
def test_a_wrapper_subclass_falls_back(dump, load):
    view = torch.float32, (2,), (1,), 0, torch.strided
    rebuild, device = torch._utils._rebuild_wrapper_subclass, Call(torch.device, "npu", 0)
    data = dump(Call(rebuild, Wrapper, *view, device, False))
    with torch.serialization.safe_globals([Wrapper]), pytest.warns(DeviceFallbackWarning):
        loaded = load(data)
    assert type(loaded) is Wrapper and loaded.device == torch.device("cpu")


@over(RESTRICTED)
def test_limits_hold_after_an_unknown_device(dump, load):
    data = dump([Call(torch.device, "npu", 0), Call(bytearray, 1 << 28)])
    with pytest.raises(CorruptDataError, match="out of all proportion"), quiet():
        load(data)


@over({name: each for name, each in (STOCK | RESTRICTED).items() if "pickle" not in name})
def test_a_cpu_device_does_not_slow_the_load(dump, load, monkeypatch):
    monkeypatch.setattr(substitutes, "_FollowingDevices", None)
    obj = [torch.device("cpu"), WEIGHT, WEIGHT + 1]
    assert_same(load(dump(obj)), obj)


def test_registered_tags_and_explicit_devices_are_torchs(monkeypatch):
    data = tagged("vault:0", saved, WEIGHT, monkeypatch)
    with pytest.raises(RuntimeError, match="npu:0"):
        restricted(data, map_location="npu:0")
    with pytest.raises(RuntimeError, match="don't know how to restore"):
        restricted(tagged("no device", saved, WEIGHT, monkeypatch))
    before = list(_torch.packages)
    torch.serialization.register_package(
        99, lambda _: None, lambda storage, tag: storage if tag == "vault:0" else None
    )
    try:
        assert_same(restricted(data), torch.load(io.BytesIO(data)))  # and with no warning
    finally:
        _torch.packages[:] = before


# Standard objects from elsewhere


@pytest.fixture
def made_by(monkeypatch):
    """A call of a global that exists only until `monkeypatch.undo()`."""

    def call(module, name, *arguments):
        def function():
            raise AssertionError

        function.__module__, function.__qualname__ = module, name
        if module not in sys.modules:
            monkeypatch.setitem(sys.modules, module, type(sys)(module))
        monkeypatch.setattr(sys.modules[module], name, function, raising=False)
        return Call(function, *arguments)

    return call


@over(TRUSTED)
@pytest.mark.parametrize("module", ["pathlib", "pathlib._local"])
@pytest.mark.parametrize("padding", [0, 1 << 17])
def test_paths(dump, load, module, padding, made_by, monkeypatch):
    paths = [made_by(module, "WindowsPath", "C:\\runs", "1"), made_by(module, "PosixPath", "/a")]
    data = dump([*paths, bytes(padding)])
    monkeypatch.undo()
    expected = [pathlib.PureWindowsPath("C:/runs/1"), pathlib.PosixPath("/a"), bytes(padding)]
    assert_same(load(data), expected)


@pytest.mark.processes
def test_a_posix_path_on_windows():
    python(
        """
        import importlib, pathlib
        from fastmove.unpickling import foreign
        data = pickle.dumps(pathlib.PosixPath("/runs/1"))
        os.name, name = "nt", os.name
        importlib.reload(foreign)
        os.name = name
        assert type(fastmove.pickle.loads(data)) is pathlib.PurePosixPath
        """
    )


@over(TRUSTED)
def test_numpy_2_names_under_numpy_1(dump, load, made_by, monkeypatch):
    data = dump(made_by("numpy._core.old", "total", [1, 2]))
    monkeypatch.undo()
    monkeypatch.setitem(sys.modules, "numpy.core.old", older := type(sys)("numpy.core.old"))
    monkeypatch.delitem(sys.modules, "numpy._core.numeric", raising=False)
    older.total = sum
    assert load(data) == 3


def test_restrictions_hold_for_renamed_globals(made_by, monkeypatch):
    obj = made_by("pathlib._local", "PosixPath", "/a")
    checkpoint, data = saved(obj), pickle.dumps(obj)
    monkeypatch.undo()
    refused = pytest.raises(pickle.UnpicklingError, match=r"pathlib\._local\.PosixPath")
    with torch.serialization.safe_globals([(pathlib.PosixPath, "pathlib.PosixPath")]), refused:
        restricted(checkpoint)

    class Strict(fastmove.pickle.Unpickler):
        def find_class(self, module, name):
            raise pickle.UnpicklingError("forbidden")

    with pytest.raises(pickle.UnpicklingError, match="forbidden"):
        Strict(io.BytesIO(data)).load()


# DistributedDataParallel


class Parallel(DistributedDataParallel):
    def __setstate__(self, state):
        super().__setstate__(state)
        self.rank = dist.get_rank()


class Groupless(DistributedDataParallel):
    def __setstate__(self, state):
        vars(self).update(state)


@dataclasses.dataclass(frozen=True, slots=True)
class Slotted:
    model: nn.Module


Pair = collections.namedtuple("Pair", "model step")


@pytest.fixture
def group():
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    yield
    if dist.is_initialized():
        dist.destroy_process_group()


def ungrouped(load, data):
    dist.destroy_process_group()
    with pytest.warns(UserWarning, match="no process group") as caught:
        result = load(data)
    assert len(caught) == 1
    return result


@over(TRUSTED)
@pytest.mark.parametrize("cls", [DistributedDataParallel, Parallel])
def test_a_wrapper_opens_as_its_module(dump, load, cls, group):
    data = dump(model := cls(nn.Linear(2, 2)))
    assert type(load(data)) is cls
    loaded = ungrouped(load, data)
    assert type(loaded) is nn.Linear
    assert_same(loaded.weight, model.module.weight)


@over(TRUSTED)
def test_every_reference_to_a_wrapper_is_replaced(dump, load, group):
    model = DistributedDataParallel(inner := nn.Linear(2, 2))
    inner.owner = [model]
    optimizer = torch.optim.SGD(model.parameters())
    holders = nn.Sequential(model), Pair(model, 1), ((model,),), Slotted(model)
    data = dump((inner, model, holders, optimizer, DistributedDataParallel))
    inner, model, holders, optimizer, cls = ungrouped(load, data)
    assert type(inner) is nn.Linear and cls is DistributedDataParallel
    held = model, inner.owner[0], holders[0][0], holders[1].model, holders[2][0][0]
    assert all(each is inner for each in (*held, holders[3].model))
    assert optimizer.param_groups[0]["params"][0] is inner.weight


@over({name: TRUSTED[name] for name in ("zip", "record")})
def test_a_compiled_wrapper(dump, load, group):
    first, second, x = nn.Linear(2, 2), nn.Linear(2, 2), torch.ones(2)
    with quiet():
        outside = torch.compile(DistributedDataParallel(first), backend="eager")
        inside = DistributedDataParallel(torch.compile(second, backend="eager"))
    for model, original in zip(ungrouped(load, dump([outside, inside])), (first, second)):
        assert type(model) is type(outside) and type(model._orig_mod) is nn.Linear
        assert list(model.state_dict()) == ["_orig_mod.weight", "_orig_mod.bias"]
        assert torch.equal(model(x), original(x))


def test_a_wrapper_that_needs_no_group_stays(group):
    data = saved(Groupless(nn.Linear(2, 2)))
    dist.destroy_process_group()
    assert type(trusting(data)) is Groupless


# Healthy files


@pytest.mark.parametrize("protocol", [0, 2])
def test_a_pickle_from_torch_0_3(protocol, run, tmp_path):
    def old(cls, elements, *view):
        return Call(torch._utils._rebuild_tensor, Call(cls, elements), *view)

    tensors = {
        "a": old(torch.FloatStorage, [1.0, 2.0, 3.0], 1, (2,), (1,)),
        "b": old(torch.cuda.LongStorage, [-5], 0, (1,), (1,)),
        "none": old(torch.FloatStorage, [], 0, (), ()),
    }
    data = pickle.dumps(tensors, protocol)
    assert run("verify", data)[0] == run("convert", data, tmp_path / "out.pt")[0] == 0
    values = {key: tensor.tolist() for key, tensor in torch.load(tmp_path / "out.pt").items()}
    assert values == {"a": [2.0, 3.0], "b": [-5], "none": []}


TEXTS = {
    "config.json": (b'{"error": 0.1, "model": {"weight_map": 1}}', "json.load"),
    "list.json": (b"[1, 2]", "json.load"),
    "hparams.yaml": (b"lr: 0.1\n", "yaml.safe_load"),
    "config.yml": (b"cuda: true\nseed: 1\n", "yaml.safe_load"),
    "run.toml": (b"[model]\n", "tomllib"),
    "NOTES": (b"N.B. the second run\n", "text"),
    "log.txt": ("Validation \u2713\n".encode() * 99, "text"),
    "model.xml": (b"<?xml version='1.0'?><net/>", "XML"),
    "merges.txt": (b"", "empty"),
}


@pytest.mark.parametrize("name", TEXTS)
def test_text_is_named(name, run, tmp_path):
    data, what = TEXTS[name]
    message = run("verify", data, name=name)[1]["error"].removeprefix(str(tmp_path))
    assert what in message and "damaged" not in message and "ownload" not in message
    with pytest.raises(CorruptDataError, match=what):
        fastmove.load(tmp_path / name)


def test_text_under_a_checkpoints_name_may_be_a_failed_download(run):
    assert "download it again" in run("verify", b"Entry not found")[1]["error"]


@pytest.mark.parametrize("obj", [None, 7, "x" * 999, [1.5], {"a": ()}], ids=type)
def test_a_pickle_that_is_text_still_opens(obj):
    assert trusting(pickle.dumps(obj, 0)) == obj


@pytest.mark.parametrize("compress", [0, 1, 3, 9, "gzip", "bz2", "lzma", "xz"])
def test_a_joblib_file_is_named(compress, run):
    joblib.dump({"a": np.arange(99.0)}, file := io.BytesIO(), compress)
    message = run("verify", file.getvalue())[1]["error"]
    assert "joblib.load" in message and "damaged" not in message
    for load in (trusting, fastmove.pickle.loads):
        with pytest.raises(CorruptDataError, match=r"joblib\.load"):
            load(file.getvalue())


def test_a_joblib_file_without_arrays_is_a_pickle(run):
    joblib.dump({"w": WEIGHT}, file := io.BytesIO())
    assert run("verify", file.getvalue())[0] == 0
    assert_same(trusting(file.getvalue()), {"w": WEIGHT})


def test_a_file_that_was_edited_through_mmap(tmp_path):
    torch.save(WEIGHT, path := tmp_path / "edited.pt")
    with torch.serialization.set_default_mmap_options(mmap.MAP_SHARED):
        torch.load(path, mmap=True).add_(1)
    with pytest.raises(CorruptDataError, match=r"through mmap.*checksum=False"):
        fastmove.load(path)
    assert_same(fastmove.load(path, checksum=False), WEIGHT + 1)


def test_what_cannot_be_mapped_gets_no_such_hint():
    stored = rezip(saved({"key": WEIGHT}), zipfile.ZIP_STORED)
    for data in (stored.replace(b"key", b"kez"), flipped(fastmove.pickle.dumps(WEIGHT), WEIGHT)):
        with pytest.raises(CorruptDataError, match="checksum") as caught:
            trusting(data)
        assert "mmap" not in str(caught.value)
