"""Shared by the GPU tests, and importable in the processes that they start."""

import contextlib
import functools
import pickle
import threading
import uuid

import pytest
import torch
from torch import nn

import fastmove

from .. import cudasim
from ..support import python

MIB = 1 << 20
LOOPBACK = {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo"}

kernels = pytest.mark.kernels
# For features of which torch or another library warns by itself.
noisy = pytest.mark.filterwarnings("ignore")


def has_kernels():
    return torch.cuda.is_available() and not cudasim.is_active()


# Where there are no kernels, a test that needs them runs on the CPU, so that it is known to work.
# It is marked like those that start processes, which run under one simulated driver only.
rehearsed = pytest.mark.parametrize(
    "device",
    [pytest.param("cuda", marks=kernels)]
    + [pytest.param("cpu", marks=[pytest.mark.slow, pytest.mark.processes])] * (not has_kernels()),
)


def busy(milliseconds=40):
    """Makes the current stream lag behind the host. Simulated streams do so by themselves."""
    if has_kernels():
        torch.cuda._sleep(milliseconds * 2_000_000)


def values(seed, sizes=None):
    """A flat state dict on the CPU. On a real GPU some of it spans several chunks."""
    if sizes is None:
        sizes = (1, 3, 17, 255, 1000, 4097, 65_537)
        sizes += (300_001, 3_000_001) if has_kernels() else ()
    return {
        f"t{i}": (torch.arange(size, dtype=torch.int32) % 9973 + (seed * 10_007 + i)).float()
        for i, size in enumerate(sizes)
    }


def on_gpu(state):
    moved = {name: tensor.cuda() for name, tensor in state.items()}
    torch.cuda.current_stream().synchronize()
    return moved


def assign(state, source):
    """In stream order. The host does not wait."""
    for name, tensor in state.items():
        tensor.copy_(source[name], non_blocking=True)


def cloned(value):
    """In stream order too. A DTensor gives its own shard."""
    if isinstance(value, torch.Tensor):
        return (value.to_local() if hasattr(value, "to_local") else value).detach().clone()
    if isinstance(value, dict):
        return {key: cloned(each) for key, each in value.items()}
    return type(value)(map(cloned, value)) if isinstance(value, (list, tuple)) else value


def _bits(tensor):
    flat = tensor.detach().cpu().resolve_conj().resolve_neg().reshape(-1)
    return torch.empty(flat.shape, dtype=flat.dtype).copy_(flat).view(torch.uint8)


def assert_values(actual, expected, device=None, path="state"):
    """Bit for bit, whatever the strides. `device` is the type that `actual` has to be on."""
    if isinstance(expected, torch.Tensor):
        facts = [(tensor.dtype, tensor.shape) for tensor in (actual, expected)]
        assert facts[0] == facts[1], f"{path}: {facts}"
        assert device in (None, actual.device.type), f"{path} is on {actual.device.type}"
        assert torch.equal(_bits(actual), _bits(expected)), f"{path} has other values"
    elif isinstance(expected, dict):
        assert set(actual) == set(expected), f"{path}: {set(actual) ^ set(expected)}"
        for key in expected:
            assert_values(actual[key], expected[key], device, f"{path}.{key}")
    elif isinstance(expected, (list, tuple)):
        for index, pair in enumerate(zip(actual, expected, strict=True)):
            assert_values(*pair, device, f"{path}[{index}]")
    else:
        assert actual == expected, f"{path}: {actual!r} is not {expected!r}"


class Holder(fastmove.Module):
    def __init__(self, state):
        super().__init__()
        for name, tensor in state.items():
            self.register_buffer(name, tensor)


def _by_module(state, folder, protocol):
    data = pickle.dumps(Holder(state), protocol)
    return lambda: dict(pickle.loads(data).named_buffers(remove_duplicate=False))


def _by_file(state, folder, save, suffix):
    device = next(iter(state.values())).device if suffix == "safetensors" else None
    future = save(state, path := folder / f"{uuid.uuid4()}.{suffix}")

    def read():
        if future:
            future.result()
        return fastmove.load(path, device, weights_only=False)

    return read


def _by_patch(state, folder):
    with fastmove.patch_torch():
        torch.save(state, path := folder / f"{uuid.uuid4()}.pt")

    def read():
        with fastmove.patch_torch():
            return torch.load(path, weights_only=False)

    return read


def _by_checkpoints(state, folder):
    checkpoints = fastmove.Checkpoints(folder / str(uuid.uuid4()), signals=())
    future = checkpoints.save({"state": state}, 1)

    def read():
        future.result()
        return fastmove.load(checkpoints.path(1), select="state", weights_only=False)

    return read


# Each writes a dict of tensors, in a folder if it needs one, and returns what reads it back. So
# unlike a round trip, it lets a test act between the two.
WRITERS = {
    "dumps": lambda s, _: functools.partial(fastmove.pickle.loads, fastmove.pickle.dumps(s)),
    "module-4": functools.partial(_by_module, protocol=4),
    "module-5": functools.partial(_by_module, protocol=5),
    "portable": lambda s, _: functools.partial(pickle.loads, pickle.dumps(fastmove.portable(s), 5)),
    "save": functools.partial(_by_file, save=fastmove.save, suffix="pt"),
    "save_async": functools.partial(_by_file, save=fastmove.save_async, suffix="pt"),
    "safetensors": functools.partial(_by_file, save=fastmove.save, suffix="safetensors"),
    "safetensors-async": functools.partial(
        _by_file, save=fastmove.save_async, suffix="safetensors"
    ),
    "patch_torch": _by_patch,
    "snapshot": lambda state, _: fastmove.snapshot(state).restore,
    "shared": lambda state, _: fastmove.snapshot(state, shared=True).restore,
    "checkpoints": _by_checkpoints,
}
MAIN_WRITERS = ("dumps", "module-5", "save", "save_async", "snapshot")


def writers(*names):
    """Runs a test with each of these as `write`, or with all."""
    names = names or tuple(WRITERS)
    return pytest.mark.parametrize("write", [WRITERS[name] for name in names], ids=names)


@contextlib.contextmanager
def writer_held(folder):
    """Keeps the next background save in the queue until the yielded function is called."""
    reached, gate = threading.Event(), threading.Event()
    wait = lambda *_: (reached.set(), gate.wait())  # noqa: E731
    fastmove.save_async({"x": torch.zeros(1000)}, folder / "slow.pt", progress=wait)
    try:
        assert reached.wait(60)
        yield gate.set
    finally:
        gate.set()


def in_a_process(function, folder, *arguments, **environment):
    """Calls it in a new interpreter: for what needs its own settings, or could ruin a process."""
    code = f"""
        import pathlib
        warnings.simplefilter("ignore")
        torch.set_num_threads(2)
        from {function.__module__} import {function.__name__} as function
        function(pathlib.Path(sys.argv[1]), *{arguments!r})
    """
    python(code, folder, timeout=150, **LOOPBACK, **environment)


@contextlib.contextmanager
def process_group(folder, backend, rank=0, size=1, **options):
    dist = torch.distributed
    store = dist.FileStore(str(folder / "store"), size)
    dist.init_process_group(backend, store=store, rank=rank, world_size=size, **options)
    yield dist
    dist.destroy_process_group()


@contextlib.contextmanager
def deterministic():
    torch.use_deterministic_algorithms(True, warn_only=True)
    try:
        yield
    finally:
        torch.use_deterministic_algorithms(False)


def mlp(device, seed, dropout=0.0):
    torch.manual_seed(seed)
    width = 1024 if device == "cuda" else 32
    layers = nn.Linear(64, width), nn.GELU(), nn.Dropout(dropout), nn.Linear(width, width)
    return nn.Sequential(*layers, nn.GELU(), nn.Linear(width, 8)).to(device)


def gpt2(device, seed, width=64):
    transformers = pytest.importorskip("transformers")
    torch.manual_seed(seed)
    sizes = {"vocab_size": 2 * width, "n_positions": 64, "n_embd": width, "n_layer": 2, "n_head": 4}
    config = transformers.GPT2Config(**sizes, bos_token_id=0, eos_token_id=0)
    config._attn_implementation, config.use_cache = "eager", False
    with torch.device(device):
        return transformers.GPT2LMHeadModel(config).train()


def batch(device, seed):
    return torch.randn(32, 64, generator=torch.Generator().manual_seed(seed)).to(device)


def descend(optimizer, loss):
    loss.square().mean().backward()
    optimizer.step()
    optimizer.zero_grad()


def state_of(model, optimizer):
    return {"model": model.state_dict(), "optimizer": optimizer.state_dict()}


def check_saves_beside_training(folder, model, optimizer, step):
    """A save with `overlap` holds the step of its call, while training goes on."""
    for _ in range(3):
        step()
    assert optimizer.state, "every step was skipped"
    for number in range(2):
        busy(150)
        expected = cloned(state := state_of(model, optimizer))
        future = fastmove.save_async(state, path := folder / f"{number}.pt", overlap=optimizer)
        step(), step()
        future.result()
        assert_values(torch.load(path), expected)
    name, weight = list(model.named_parameters())[-1]
    assert not torch.equal(weight, expected["model"][name]), "training did not go on"
