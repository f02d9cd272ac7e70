"""Saving to a name that ends in .safetensors, against that format's own library."""

import os
import zipfile

import pytest
import safetensors.torch
import torch
from torch import nn

import fastmove
from fastmove.formats.safetensors import DTYPES
from fastmove.transfer import boxes

from .cli.test_convert import assert_equal, views
from .pickling.rules.test_tensors import Wrapper
from .support import python, quiet

SAVES = {
    "save": fastmove.save,
    "async": lambda obj, path, **how: fastmove.save_async(obj, path, **how).result(),
    "snapshot": lambda obj, path, **how: fastmove.snapshot(obj).save(path, **how),
    "compact": lambda obj, path, **how: fastmove.snapshot(obj, compact=True).save(path, **how),
}
every_save = pytest.mark.parametrize("save", SAVES.values(), ids=SAVES)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.safetensors"


def stored(path):
    return safetensors.torch.load(path.read_bytes())


@every_save
def test_ties_and_views_get_their_own_values(save, path, monkeypatch):
    monkeypatch.setattr(boxes, "STEP_BYTES", 64)
    state = views() | {"weight": nn.Parameter(torch.randn(3)), "mask": torch.ones(3).bool()}
    state["filters"] = torch.randn(4, 3, 5, 5).to(memory_format=torch.channels_last)
    before, calls = {name: tensor.clone() for name, tensor in state.items()}, []
    save(state, path, progress=lambda *call: calls.append(call))
    assert_equal(stored(path), before)
    assert_equal(fastmove.load(path), before)
    assert_equal(state, before)
    assert calls == sorted(calls) and calls[-1] == (path.stat().st_size,) * 2


def test_every_dtype(path):
    data = torch.randint(0, 2, (4, 32), dtype=torch.uint8)
    fastmove.save({code: data.view(dtype)[::2] for code, dtype in DTYPES.items()}, path)
    result = safetensors.torch.load_file(path)
    assert {code: tensor.dtype for code, tensor in result.items()} == DTYPES
    assert all(tensor.view(torch.uint8).equal(data[::2]) for tensor in result.values())


REFUSED = {
    "of type Linear": lambda: nn.Linear(1, 1),
    "'model' is of type dict": lambda: {"model": {"w": torch.ones(1)}},
    "'step' is of type int": lambda: {"step": 1},
    "key 0": lambda: {0: torch.ones(1)},
    "__metadata__": lambda: {"__metadata__": torch.ones(1)},
    "sparse": lambda: {"w": torch.eye(2).to_sparse()},
    "nested": lambda: {"w": torch.nested.nested_tensor([torch.ones(2)])},
    "meta": lambda: {"w": torch.ones(1, device="meta")},
    "qint8": lambda: {"w": torch.quantize_per_tensor(torch.ones(2), 0.1, 0, torch.qint8)},
    "complex128": lambda: {"w": torch.ones(1, dtype=torch.complex128)},
    "Wrapper": lambda: {"w": Wrapper(torch.ones(1))},
    "Uninitialized": lambda: {"w": nn.UninitializedParameter()},
}


@every_save
@pytest.mark.parametrize("words", REFUSED)
def test_anything_else_is_refused_with_the_cure(save, words, path):
    path.write_bytes(b"old")
    with quiet(), pytest.raises(ValueError, match=rf"{words}.*ends in \.pt"):
        save(REFUSED[words](), path)
    assert path.read_bytes() == b"old" and os.listdir(path.parent) == [path.name]


def test_save_async_takes_the_values_at_its_call(path):
    class Local(torch.Tensor):
        """It cannot be pickled, and need not be."""

    state = {"w": torch.ones(3).as_subclass(Local)}
    future = fastmove.save_async(state, path)
    state["w"].zero_()
    future.result()
    assert stored(path)["w"].tolist() == [1, 1, 1]


def test_an_empty_dict_and_a_url(path):
    fastmove.save({}, path)
    assert stored(path) == {}
    fastmove.save(state := views(), url := f"memory://{path}")
    assert_equal(fastmove.load(url), state)
    assert fastmove.load(url)["turned"].is_contiguous()


def test_the_legacy_format_is_refused(path):
    with pytest.raises(ValueError, match="legacy"):
        fastmove.save({}, path, _use_new_zipfile_serialization=False)


def test_a_patched_torch_writes_what_torch_would(path):
    with fastmove.patch_torch():
        torch.save({"w": torch.ones(1), "step": 1}, path)
    assert zipfile.is_zipfile(path)


@pytest.mark.slow
def test_what_is_recommended_for_a_dtensor_saves_all_its_rows(tmp_path):
    code = """
        import pytest, torch.distributed as dist
        from torch.distributed.checkpoint.state_dict import StateDictOptions, get_model_state_dict
        from torch.distributed.fsdp import fully_shard
        warnings.simplefilter("ignore")
        folder = sys.argv[1]

        def work(rank):
            dist.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=2)
            torch.manual_seed(0)
            model = torch.nn.Linear(3, 4)
            whole = {name: tensor.clone() for name, tensor in model.state_dict().items()}
            fully_shard(model, mesh=dist.device_mesh.init_device_mesh("cpu", (2,)))
            state, path = model.state_dict(), f"{folder}/{rank}.safetensors"
            for obj in state, model, {"step": 1, "model": state}:
                for save in fastmove.save, fastmove.save_async:
                    with pytest.raises(ValueError, match="full_tensor.*full_state_dict") as caught:
                        save(obj, path)
                    assert ".pt" not in str(caught.value)
            for gathered in (
                {name: tensor.full_tensor() for name, tensor in state.items()},
                get_model_state_dict(model, options=StateDictOptions(full_state_dict=True)),
            ):
                fastmove.save(gathered, path)
                torch.testing.assert_close(fastmove.load(path), whole, rtol=0, atol=0)
            dist.barrier()

        torch.multiprocessing.start_processes(work, nprocs=2, start_method="fork")
    """
    python(code, tmp_path, timeout=120, GLOO_SOCKET_IFNAME="lo")
    assert fastmove.load(tmp_path / "0.safetensors")["weight"].shape == (4, 3)


def test_names_may_be_the_headers_own_words_or_need_escapes(path):
    names = "data_offsets", "dtype", "shape", 'a"\\\n', "größe"
    state = {name: torch.full((2,), i) for i, name in enumerate(names)}
    fastmove.save(state, path)
    torch.testing.assert_close(fastmove.load(path), state)


@pytest.mark.parametrize("shape", [b"[1.0]", b"[true]", b"[2]"])
def test_a_wrong_shape_does_not_pass_for_an_earlier_one(path, shape):
    entry = b'"%s":{"dtype":"U8","shape":%s,"data_offsets":[%d,%d]}'
    header = b"{%s,%s}" % (entry % (b"a", b"[1]", 0, 1), entry % (b"b", shape, 1, 2))
    with open(path, "wb") as file:
        file.write(len(header).to_bytes(8, "little") + header + b"12")
    with pytest.raises(fastmove.CorruptDataError, match="shape"):
        fastmove.load(path)
