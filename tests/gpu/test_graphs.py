"""CUDA graphs: saves that run beside a capture, and graphs that outlive a save or a load."""

import contextlib
import threading

import pytest
import torch
from torch import nn

import fastmove
from fastmove.integrations.distributed import SnapshotStager

from .support import (
    WRITERS,
    assert_values,
    assign,
    batch,
    busy,
    check_saves_beside_training,
    cloned,
    descend,
    has_kernels,
    in_a_process,
    kernels,
    mlp,
    noisy,
    on_gpu,
    process_group,
    rehearsed,
    state_of,
    values,
    writer_held,
    writers,
)


def captured(work, meanwhile=lambda: None, device="cuda"):
    """Warms up and captures `work`, and returns what replays it. `meanwhile` runs inside."""
    if device == "cpu" or not has_kernels():
        work(), meanwhile()
        return work
    side, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        for _ in range(3):
            work()
    torch.cuda.current_stream().wait_stream(side)
    with torch.cuda.graph(graph):
        work(), meanwhile()
    return graph.replay


@contextlib.contextmanager
def streams_kept_from_other_threads():
    """A simulated capture is not broken from another thread, so this shows what would do that."""
    threads = set()

    def watched(function):
        def call(*args, **kwargs):
            threads.add(threading.current_thread().name)
            return function(*args, **kwargs)

        return call

    with pytest.MonkeyPatch.context() as patch:
        for name in ("current_stream", "default_stream", "synchronize"):
            patch.setattr(torch.cuda, name, watched(getattr(torch.cuda, name)))
        yield
    assert threads <= {threading.current_thread().name}, threads


@writers("save_async", "safetensors-async", "checkpoints")
@pytest.mark.parametrize("transposed", [False, True])
def test_the_writing_thread_touches_no_stream(write, transposed, tmp_path):
    state = {"gpu": torch.randn(30, 40).cuda(), "pinned": torch.randn(30, 40).pin_memory()}
    state = {name: tensor.T if transposed else tensor for name, tensor in state.items()}
    with streams_kept_from_other_threads():
        assert_values(write(state, tmp_path)(), state)


def test_a_thread_that_saves_staged_tensors_touches_no_stream(tmp_path):
    staging = SnapshotStager().stage(on_gpu(values(1)))
    thread = threading.Thread(target=lambda: torch.save(staging.result(), tmp_path / "f"))
    with fastmove.patch_torch(), streams_kept_from_other_threads():
        thread.start(), thread.join()
    assert_values(torch.load(tmp_path / "f"), values(1))


def test_a_copy_into_a_snapshots_own_memory_is_still_waited_for(tmp_path):
    snapshot, new = fastmove.snapshot(on_gpu(values(1))), on_gpu(values(2))
    snapshot.save(tmp_path / "f.safetensors")
    shared = snapshot.restore("cpu", share=True)
    busy()
    assign(shared, new)
    assert_values(WRITERS["dumps"](shared, tmp_path)(), values(2))


def capture_beside(meanwhile):
    source, target = on_gpu(values(1)), on_gpu(values(0))
    replay = captured(lambda: assign(target, source), meanwhile)
    assign(source, on_gpu(values(7)))
    replay()
    assert_values(target, values(7))


def capture_beside_saves(folder):
    def check(save):
        """All of the background save falls inside a capture in the default mode."""
        with streams_kept_from_other_threads(), writer_held(folder) as release:
            future = save()
            capture_beside(lambda: (release(), future.result()))

    def check_checkpoints(name):
        with fastmove.Checkpoints(folder / name) as checkpoints:
            check(lambda: checkpoints.save({"state": state}, 1))
            assert checkpoints.restore({"state": (target := on_gpu(values(0)))}) == 1
        assert_values(target, values(3))

    state = on_gpu(values(3))
    for path in (folder / "f.pt", folder / "f.safetensors"):
        check(lambda: fastmove.save_async(on_gpu(values(3)), path))  # noqa: B023
        assert_values(fastmove.load(path), values(3))
    check_checkpoints("alone")
    with process_group(folder, "nccl" if has_kernels() else "gloo"):
        check_checkpoints("sharded")
        with fastmove.patch_torch():
            check_checkpoints("patched")

    snapshot, stream, dumped = fastmove.snapshot(on_gpu(values(4))), torch.cuda.Stream(), []

    def dump():
        with torch.cuda.stream(stream):
            dumped.append(fastmove.pickle.dumps(state))

    fastmove.empty_cache()  # so that the thread has to pin memory
    thread = threading.Thread(target=dump)
    capture_beside(lambda: (thread.start(), thread.join(), snapshot.close()))
    assert_values(fastmove.pickle.loads(dumped[0]), values(3))


@pytest.mark.processes
def test_background_saves_and_other_threads_do_not_break_a_capture(tmp_path):
    in_a_process(capture_beside_saves, tmp_path)


@noisy
@rehearsed
def test_a_captured_training_step_goes_on_from_a_restored_checkpoint(device, tmp_path):
    """The graph knows only addresses: of the weights, the moments and the step counts."""
    model, x = mlp(device, 0, dropout=0.2), batch(device, 0)
    optimizer = torch.optim.Adam(model.parameters(), 1e-3, capturable=device == "cuda")

    def step():
        optimizer.zero_grad()
        model(x).square().mean().backward()
        optimizer.step()

    def three_steps():
        for _ in range(3):
            replay()
        return cloned(state_of(model, optimizer))

    replay, state = captured(step, device=device), {"model": model, "optimizer": optimizer}
    with fastmove.Checkpoints(tmp_path / "run", signals=()) as checkpoints:
        busy(), three_steps()
        checkpoints.save(state, 3)
        expected = three_steps()
        busy(), three_steps()
        assert checkpoints.restore(state) == 3
    assert_values(three_steps(), expected)
    random = torch.cuda if device == "cuda" else torch
    seed = random.get_rng_state()
    fastmove.save_async(state_of(model, optimizer), tmp_path / "f")
    expected = three_steps()
    fastmove.load_into(state, tmp_path / "f")
    random.set_rng_state(seed)
    assert_values(three_steps(), expected)


@rehearsed
def test_outputs_in_a_graphs_private_pool_are_saved_between_replays(device, tmp_path):
    x, outputs = torch.zeros(300_000, device=device), {}
    replay = captured(lambda: outputs.update(big=x * 2, small=x[:7] + 1), device=device)
    for n, (name, write) in enumerate(WRITERS.items(), 1):
        x.fill_(n)
        busy(), replay()
        read = write(dict(outputs), tmp_path)
        x.fill_(-1), replay()
        expected = {"big": torch.full((300_000,), 2.0 * n), "small": torch.full((7,), n + 1.0)}
        assert_values(read(), expected, device, name)


@noisy
@kernels
def test_graphed_callables_with_overlap_and_load_into(tmp_path):
    other, x = mlp("cuda", 1), batch("cuda", 0)
    model = torch.cuda.make_graphed_callables(mlp("cuda", 0), (x.clone(),))
    optimizer = torch.optim.AdamW(model.parameters(), 1e-3, fused=True)
    check_saves_beside_training(tmp_path, model, optimizer, lambda: descend(optimizer, model(x)))
    torch.save(other.state_dict(), tmp_path / "other.pt")
    fastmove.load_into(model, tmp_path / "other.pt")
    torch.testing.assert_close(model(x), other(x), atol=1e-3, rtol=1e-3)


@torch.no_grad()
def run_with_reduced_overhead(folder, device):
    def linear(seed):  # no pointwise kernels, so that there is little to compile
        torch.manual_seed(seed)
        layers = nn.Linear(64, 256, bias=False), nn.Linear(256, 8, bias=False)
        return nn.Sequential(*layers).to(device)

    model, other, kept = linear(0), linear(1), []
    how = {"mode": "reduce-overhead"} if device == "cuda" else {"backend": "eager"}
    compiled = torch.compile(model, **how)
    torch.save(other.state_dict(), folder / "other.pt")
    for step in range(6):  # a warm-up, the recording, and replays
        if step == 4:
            fastmove.load_into(compiled, folder / "other.pt")
        torch.compiler.cudagraph_mark_step_begin()
        y = compiled(x := batch(device, step))
        expected = (other if step >= 4 else model)(x)
        kept += [(WRITERS[name]({"y": y}, folder), expected) for name in ("dumps", "save_async")]
        del y
    for read, expected in kept:
        torch.testing.assert_close(read()["y"], expected, atol=1e-3, rtol=1e-3)


@pytest.mark.processes
@rehearsed
def test_reduce_overhead_sees_loaded_weights_and_its_outputs_can_be_saved(device, tmp_path):
    inductor = {"TORCHINDUCTOR_COMPILE_THREADS": "1", "TORCHINDUCTOR_CACHE_DIR": str(tmp_path)}
    in_a_process(run_with_reduced_overhead, tmp_path, device, **inductor)
