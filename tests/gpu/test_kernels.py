"""What needs kernels, which simulated devices do not run. Most also runs on the CPU, so that the
tests themselves are known to work."""

import copy

import pytest
import torch
from torch import nn

import fastmove

from ..support import assert_same, every_route, python
from .support import (
    LOOPBACK,
    WRITERS,
    assert_values,
    busy,
    check_saves_beside_training,
    descend,
    kernels,
    noisy,
    rehearsed,
    writers,
)

every_device = pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=kernels)])


def start(device, fused=False):
    model = nn.Sequential(nn.Linear(64, 512), nn.BatchNorm1d(512), nn.Linear(512, 1)).to(device)
    optimizer = torch.optim.Adam(model.parameters(), 0.01, fused=fused)
    return model, optimizer, torch.amp.GradScaler(device)


def train(model, optimizer, scaler, steps):
    device = next(model.parameters()).device
    for step in steps:
        batch = torch.randn(32, 64, generator=torch.Generator().manual_seed(step)).to(device)
        optimizer.zero_grad()
        scaler.scale(model(batch).square().mean()).backward()
        scaler.step(optimizer)
        scaler.update()
    return copy.deepcopy(model.state_dict())


@every_device
@every_route
def test_training_goes_on_alike(trip, device):
    parts = start(device)
    train(*parts, range(2))
    assert_same(train(*trip(parts), range(2, 4)), train(*parts, range(2, 4)))


@every_device
@pytest.mark.parametrize("fused", [False, True])
def test_training_beside_a_snapshot(device, fused, tmp_path):
    parts = start(device, fused)
    expected = train(*parts, range(2))
    snapshot = fastmove.snapshot(parts, overlap=parts[1])
    future = fastmove.save_async(parts[0].state_dict(), tmp_path / "f", overlap=parts[1])
    later = train(*parts, range(2, 4))
    future.result()
    assert_same(fastmove.load(tmp_path / "f"), expected)
    assert_same(train(*snapshot.restore(), range(2, 4)), later)


@every_device
@every_route
@pytest.mark.parametrize("cls", [nn.LSTM, nn.GRU])
def test_an_rnn_keeps_its_flat_weights(trip, device, cls):
    """cuDNN warns, which is an error here, if the weights are no longer one block."""
    rnn, batch = cls(8, 16, 2, bidirectional=True).to(device), torch.randn(5, 3, 8).to(device)
    assert torch.equal(trip(rnn)(batch)[0], rnn(batch)[0])


@pytest.mark.filterwarnings("ignore", "error:RNN module weights are not part")
@rehearsed
@pytest.mark.parametrize(
    ("cls", "options"), [(nn.LSTM, {"proj_size": 8}), (nn.LSTM, {"bias": False}), (nn.GRU, {})]
)
def test_an_rnn_that_is_loaded_into_has_flat_weights(device, cls, options, tmp_path):
    def build(where):
        with torch.device("meta" if where == "meta" else "cpu"):
            return cls(16, 32, 2, bidirectional=True, **options).to(where)

    source, x = build(device), torch.randn(5, 3, 16, device=device)
    # cuDNN keeps room for biases, which compacting would take out.
    twin = fastmove.pickle.loads(fastmove.pickle.dumps(source, compact=source.bias))
    assert_values(twin(x)[0], source(x)[0])
    with fastmove.Checkpoints(tmp_path / "run", signals=()) as checkpoints:
        checkpoints.save({"rnn": source}, 1)
        for where in (device, "meta"):
            checkpoints.restore({"rnn": (target := build(where))})
            assert_values(target(x)[0], source(x)[0])
            for path in (tmp_path / "f.pt", tmp_path / "f.safetensors"):
                fastmove.save_async(source.state_dict(), path).result()
                fastmove.load_into(target := build(where), path, map_location=device)
                assert_values(target(x)[0], source(x)[0])
    optimizer = torch.optim.Adam(target.parameters(), 1e-2)
    step = lambda: descend(optimizer, target(x)[0])  # noqa: E731
    check_saves_beside_training(tmp_path, target, optimizer, step)


@pytest.mark.processes
@every_device
def test_a_group_of_one_rank(device, tmp_path):
    code = """
        warnings.simplefilter("ignore")
        import torch.distributed as dist
        from tests.gpu.test_kernels import assert_same, start, train
        device, path = sys.argv[1:]
        backend = "nccl" if device == "cuda" else "gloo"
        dist.init_process_group(backend, store=dist.HashStore(), rank=0, world_size=1)
        model, optimizer, scaler = start(device)
        parallel = torch.nn.parallel.DistributedDataParallel(model)
        expected = train(parallel, optimizer, scaler, range(2))
        future = fastmove.save_async(parallel.state_dict(), path, overlap=optimizer)
        train(parallel, optimizer, scaler, range(2, 4))
        future.result()
        assert_same(fastmove.load(path), expected)
        dist.broadcast_object_list([fastmove.portable(model)])
        dist.destroy_process_group()
    """
    python(code, device, tmp_path / "f", timeout=100, **LOOPBACK)


@noisy
@rehearsed
def test_dtypes_views_and_layouts_made_by_kernels(device, tmp_path):
    x = torch.randn(8, 16, 6, 6, device=device)
    z = torch.complex(x, x.flip(0))
    names = "float8_e4m3fn", "float8_e5m2", "bfloat16", "float16", "float64", "int8", "bool"
    state = {f"as_{name}": x.to(getattr(torch, name)) for name in names}
    state |= {"z": z, "conj": z.conj(), "neg": z.conj().imag, "real": z.real, "empty": x[:0]}
    state |= {"last": x.contiguous(memory_format=torch.channels_last), "scalar": x.sum()}
    state |= {"expanded": x[0, 0, 0].expand(5, 6), "stepped": x[1::2, :, ::3], "turned": x.mT}
    # torch, and so the patch, refuses one storage under two dtypes.
    for name in WRITERS.keys() - {"safetensors", "safetensors-async", "patch_torch"}:
        loaded = WRITERS[name](state, tmp_path)()
        assert_values(loaded, state, device, name)
        for key in state:
            facts = [(t.stride(), t.is_conj(), t.is_neg()) for t in (loaded[key], state[key])]
            assert facts[0] == facts[1], (name, key)
        loaded["z"].mul_(2)
        assert_values(loaded["neg"], state["neg"] * 2, device, name)
    assert_values(fastmove.snapshot(state, compact=True).restore(), state, device)


@rehearsed
def test_a_load_rounds_as_the_device_does(device, tmp_path):
    state = {"w": torch.randn(1_000_003, device=device) * 100, "x": torch.randn(6, 7).to(device).T}
    fastmove.save(state, tmp_path / "f")
    for dtype in (torch.bfloat16, torch.float16, torch.float8_e5m2, torch.float64):
        expected = {name: tensor.to(dtype) for name, tensor in state.items()}
        assert_values(fastmove.load(tmp_path / "f", dtype=dtype), expected, device, str(dtype))


@noisy
@rehearsed
@writers("dumps", "module-4", "portable", "save", "save_async", "snapshot")
def test_sparse_and_nested_tensors_still_compute(device, write, tmp_path):
    dense = torch.randint(0, 3, (64, 64), device=device).float()
    rows = [torch.randn(count, 8, device=device) for count in (3, 1, 5)]
    sparse = {"coo": dense.to_sparse(), "csr": dense.to_sparse_csr(), "csc": dense.to_sparse_csc()}
    sparse["bsr"] = dense.to_sparse_bsr((4, 4))
    nested = {"strided": torch.nested.nested_tensor(rows)}
    nested["jagged"] = torch.nested.nested_tensor(rows, layout=torch.jagged)
    busy()
    loaded = write(sparse | nested, tmp_path)()
    for name, tensor in sparse.items():
        assert loaded[name].layout == tensor.layout
        assert_values(loaded[name].to_dense(), dense, device, name)
    assert_values(loaded["csr"] @ dense, dense @ dense)
    for name in nested:
        assert_values((loaded[name] * 2).unbind(), [row * 2 for row in rows], device, name)


@noisy
@rehearsed
def test_a_generator_goes_on_with_its_stream(device, tmp_path):
    def draw(generator):
        return torch.randn(100_000, generator=generator, device=device)

    generator = torch.Generator(device).manual_seed(5)
    for name in ("dumps", "portable", "save", "save_async", "snapshot"):
        draw(generator)
        read = WRITERS[name]({"generator": generator}, tmp_path)
        expected = draw(generator)
        assert_values(draw(read()["generator"]), expected, device, name)
    with fastmove.Checkpoints(tmp_path / "run", signals=()) as checkpoints:
        checkpoints.save({"generator": generator}, 1)
        expected = draw(generator), draw(None)
        checkpoints.restore({"generator": (other := torch.Generator(device))})
    assert_values((draw(other), draw(None)), expected)


@pytest.mark.slow
@rehearsed
@pytest.mark.parametrize("in_a_file", [False, True])
def test_one_tensor_above_4_gib(device, in_a_file, tmp_path):
    count, step = ((1 << 30) + 4_000_003, 1 << 26) if device == "cuda" else (1_000_003, 1 << 18)
    big, starts = torch.empty(count, dtype=torch.int32, device=device), range(0, count, step)

    def part(start):
        return torch.arange(start, min(start + step, count), dtype=torch.int32, device=device)

    for start in starts:
        big[start : start + step] = part(start)
    if in_a_file:
        future = fastmove.save_async({"big": big}, path := tmp_path / "f")
        big.zero_()
        future.result()
        tail = torch.load(path, "cpu", mmap=True)["big"][-5:].tolist()
        fastmove.load_into({"big": big}, path, atomic=False)
        path.unlink()
    else:
        data = fastmove.pickle.dumps([big, big[-5:]])
        big.zero_()
        del big  # a small GPU has no room for two
        big, tail = fastmove.pickle.loads(data)
        tail = tail.tolist()
    assert tail == list(range(count - 5, count))
    assert [at for at in starts if not torch.equal(big[at : at + step], part(at))] == []
    del big
    torch.cuda.empty_cache(), fastmove.empty_cache()
