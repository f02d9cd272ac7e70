"""`select` by prefix and `rename`, in `load` and `load_into`, over all formats."""

import argparse
import collections
import io
import json
import pickle
import struct

import pytest
import torch
from torch import nn

import fastmove

from ..files_of import RESTRICTED, WRITERS, flipped, loaded
from ..formats.distributed import save_sharded
from ..support import assert_same, shares
from ..test_load import rezip, saved


def layers(*names):
    return nn.ModuleDict({n: nn.Sequential(nn.Linear(8, 8), nn.BatchNorm1d(8)) for n in names})


def write_shards(state, folder, suffix="safetensors"):
    """One for each first name."""
    files = {key: f"{key.partition('.')[0]}.{suffix}" for key in state}
    for file in set(files.values()):
        fastmove.save({key: state[key] for key in state if files[key] == file}, folder / file)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": files}))
    return folder


@pytest.fixture(params=[*WRITERS, "safetensors", "shards", "zip shards", "distributed"])
def stored(request, tmp_path):
    """Writes a flat dict, and gives the arguments that open it."""

    def store(state):
        path = tmp_path / "a.safetensors"
        if request.param in WRITERS:
            path.write_bytes(WRITERS[request.param](state))
        elif request.param == "safetensors":
            fastmove.save(state, path)
        elif request.param == "distributed":
            path = save_sharded(dict(state), tmp_path)
        else:
            path = write_shards(state, tmp_path, "bin" if "zip" in request.param else "safetensors")
        return {
            "f": path,
            "weights_only": request.param in RESTRICTED or request.param not in WRITERS,
        }

    return store


def assert_entries(found, expected):
    torch.testing.assert_close(dict(found), dict(expected), rtol=0, atol=0)


def test_a_prefix_gives_a_submodules_state(stored):
    model = layers("a", "ab")
    file = stored(model.state_dict())
    assert_entries(fastmove.load(**file, select="a"), model.a.state_dict())
    for select in ("ab.1", ("ab", "1")):
        assert_entries(fastmove.load(**file, select=select), model.ab[1].state_dict())
    assert fastmove.load(**file, select=("ab", "0", "weight", 1)).equal(model.ab[0].weight[1])
    assert fastmove.load_into(target := layers("x").x, **file, select="ab") == ([], [])
    assert_entries(target.state_dict(), model.ab.state_dict())
    with pytest.raises(KeyError, match=r"'2' is not in .*'0\.weight'"):
        fastmove.load(**file, select=("a", "2"))


def test_a_whole_key_wins(stored):
    file = stored({"a.w": torch.zeros(2), "a": torch.ones(2)})
    assert fastmove.load(**file, select="a").equal(torch.ones(2))


@pytest.mark.parametrize("rename", [None, lambda name: name.replace("state.", "s.")])
def test_dtype_spares_an_optimizers_state(stored, rename):
    moment = torch.rand(2)
    file = stored({"opt.state.0.exp_avg": moment, "opt.w": torch.rand(2)})
    how = {"dtype": torch.float16, "rename": rename}
    found = fastmove.load(**file, **how, select="opt")
    assert found.pop("w").dtype == torch.float16 and found.popitem()[1].equal(moment)
    for select in ("opt.state", ("opt", "state", "0")):
        assert fastmove.load(**file, **how, select=select).popitem()[1].equal(moment)


@pytest.mark.parametrize("dtype", [None, torch.bfloat16])
def test_rename(stored, dtype):
    model, seen = layers("a", "b", "c"), []
    file, rule = stored(model.state_dict()), {"a.": "b.", "b.": "a.", "c.": None}
    found = fastmove.load(**file, rename=rule, dtype=dtype, progress=lambda *now: seen.append(now))
    expected = nn.ModuleDict({"b": model.a, "a": model.b})
    fastmove.load_into(target := layers("a", "b"), **file, rename=rule)
    assert_entries(target.state_dict(), expected.state_dict())
    assert_entries(found, expected.to(dtype).state_dict())
    assert seen and seen == sorted(seen)


def test_a_refusal_changes_nothing(stored):
    file, target = stored(layers("a", "b").state_dict()), layers("b")
    before = target.b[0].weight.clone()
    for rule, message in (({"a.": "b."}, "one name"), ({"a.": None, "z.": ""}, "no name begins")):
        with pytest.raises(ValueError, match=message):
            fastmove.load_into(target, **file, rename=rule)
        with pytest.raises(ValueError, match=message):
            fastmove.load(**file, rename=rule)
    assert target.b[0].weight.equal(before)


@pytest.mark.parametrize("other", [1, argparse.Namespace()], ids=["simple", "not simple"])
def test_what_is_left_out_is_not_read(other):
    model = layers("a", "b")
    (state := model.state_dict()).update({"other": other, "a.count": 3})
    data = flipped(WRITERS["torch"](state), model.b[0].weight)
    part = fastmove.load(io.BytesIO(data), select="a")  # which need not trust the other
    assert part.pop("count") == 3
    assert_same(part, model.a.state_dict())
    assert part._metadata == model.a.state_dict()._metadata
    found = fastmove.load(io.BytesIO(data), weights_only=False, rename={"b.": None})
    assert found["a.0.weight"].equal(model.a[0].weight) and "b.0.weight" not in found
    with pytest.raises(fastmove.CorruptDataError):
        fastmove.load(io.BytesIO(data), weights_only=False, rename={"a.": None})


def test_only_the_shards_of_the_part_are_opened(tmp_path):
    model = layers("a", "b")
    (write_shards(model.state_dict(), tmp_path) / "b.safetensors").unlink()
    assert_entries(fastmove.load(tmp_path, select="a"), model.a.state_dict())


@pytest.mark.parametrize("dtype", [None, torch.float16])
@pytest.mark.parametrize("kind", WRITERS)
def test_a_renamed_load_is_the_same_load(kind, dtype):
    base = torch.arange(6.0)
    obj = {"a": base, "view": (base[2:],), "p": nn.Parameter(torch.tensor(2.0)), "same": base}
    obj["opt"] = {"state": {0: {"m": torch.rand(2)}}, "param_groups": [{"lr": 1}]}
    expected = loaded(kind, obj, dtype=dtype)
    found = loaded(kind, obj, dtype=dtype, rename={"a": "b", "opt.param_groups": None})
    del expected["opt"]["param_groups"]
    assert_same(found, {"b": expected.pop("a"), **expected})
    assert found["b"] is found["same"] and shares(found["b"], found["view"][0])


def test_rename_with_mmap_map_location_and_an_overflow(tmp_path):
    torch.save({"a": torch.full((64,), 1e9), "b": torch.ones(2)}, path := tmp_path / "a.pt")
    how = {"f": path, "rename": {"a": "c", "b": None}}
    assert fastmove.load(**how, map_location="meta")["c"].is_meta
    mapped = fastmove.load(**how, mmap=True)["c"]
    assert mapped.eq(1e9).all() and not mapped.untyped_storage().resizable()
    assert fastmove.load(**how, map_location=lambda storage, _: storage)["c"].eq(1e9).all()
    with pytest.warns(UserWarning, match="too large"):
        assert fastmove.load(**how, dtype=torch.float16)["c"].isinf().all()


@pytest.mark.filterwarnings("ignore:TypedStorage")
def test_a_bare_storage_is_read_too():
    found = loaded("torch", {"a": torch.ones(3).storage()}, rename={"a": "b"}, dtype=torch.float16)
    assert found["b"].tolist() == [1, 1, 1]


def test_the_error_for_a_file_from_python_2_names_the_encoding():
    data = pickle.PROTO + b"\x02" + pickle.SHORT_BINSTRING + b"\x01\xe9" + pickle.STOP
    with pytest.raises(UnicodeDecodeError, match='encoding="latin1"'):
        fastmove.load(io.BytesIO(data), weights_only=False)
    assert fastmove.load(io.BytesIO(data), weights_only=False, encoding="latin1") == "é"


def test_a_target_that_is_too_deep_says_so():
    target = {"w": torch.ones(1)}
    for _ in range(600):
        target = {"in": target}
    file = io.BytesIO(b"\x80\x02" + b"}U\x02in" * 600 + b"}" + b"s" * 600 + b".")
    with pytest.raises(RecursionError, match="nested too deeply"):
        fastmove.load_into(target, file, weights_only=False)


def test_an_optimizers_state_never_reaches_other_parameters(tmp_path):
    def trained(*names):
        optimizer = torch.optim.Adam((model := layers(*names)).parameters())
        sum(layer(torch.randn(4, 8)).square().sum() for layer in model.values()).backward()
        optimizer.step()
        return {"model": model, "optimizer": optimizer}

    saved = {key: value.state_dict() for key, value in trained("a", "b").items()}
    fastmove.save(saved, path := tmp_path / "a.pt")
    rename = {"model.a.": "model.c."}
    fastmove.load_into(target := trained("c", "b"), path, rename=rename)
    assert_same(target["optimizer"].state_dict()["state"], saved["optimizer"]["state"])
    with pytest.raises(RuntimeError, match=r"goes by position.*Checkpoints\.restore"):
        fastmove.load_into(trained("b", "c"), path, rename=rename)


@pytest.mark.parametrize("weights_only", [True, False])
def test_a_file_that_torch_reads_is_renamed_and_converted(weights_only):
    swapped = {"byteorder": b"big", "data/0": struct.pack(">2f", 1, 2)}
    file = io.BytesIO(rezip(saved({"a": torch.zeros(2)}), edit=swapped.get))
    state = fastmove.load(file, weights_only=weights_only, rename={"a": "b"}, dtype=torch.half)
    assert_same(state, {"b": torch.tensor([1, 2], dtype=torch.half)})


def test_a_tensor_among_the_attributes_of_ordered_dicts_is_read():
    outer = collections.OrderedDict()
    outer.inner = collections.OrderedDict()
    outer.inner.note = torch.ones(2)
    found = loaded("torch", {"a": outer, "b": torch.ones(1)}, rename={"b": "c"})
    assert found["a"].inner.note.tolist() == [1, 1]
