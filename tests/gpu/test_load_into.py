import gc
import io

import pytest
import safetensors.torch
import torch
from torch import nn

import fastmove

from ..cudasim import counting
from ..support import assert_same
from ..test_load import saved
from . import support
from .support import assert_values, deterministic, noisy, rehearsed
from .test_ordering import stream  # noqa: F401


def holder(tensors):
    module = nn.Module()
    for number, tensor in enumerate(tensors):
        module.register_buffer(f"t{number}", tensor)
    return module


def on_host(module):
    return [tensor.cpu() for tensor in module.buffers()]


FILES = {
    "zip": lambda rows: saved(holder(row.clone() for row in rows).state_dict()),
    "views": lambda rows: saved(holder(rows).state_dict()),
    "safetensors": lambda rows: safetensors.torch.save(holder(map(torch.clone, rows)).state_dict()),
}


@pytest.mark.counts
@pytest.mark.parametrize("write", FILES.values(), ids=FILES)
def test_ten_thousand_tensors_need_no_device_memory(write, tune, tmp_path):
    tune(threads=16)
    rows = torch.randn(10_000, 256)
    (tmp_path / "f").write_bytes(write(rows))
    target = holder(torch.empty(256, device="cuda") for _ in rows)
    gc.collect()
    torch.cuda.reset_peak_memory_stats()
    with counting() as counts:
        fastmove.load_into(target, tmp_path / "f")
    assert torch.cuda.max_memory_allocated() == torch.cuda.memory_allocated()
    assert 0 < counts["host_waits"] <= 50 and counts["pageable_bytes"] == 0
    assert torch.stack(on_host(target)).equal(rows)


@pytest.mark.counts
@pytest.mark.parametrize("dtype", [None, torch.bfloat16])
def test_safetensors_reach_a_device_in_batches(dtype):
    rows = torch.randn(1000, 256)
    with counting() as counts:
        state = fastmove.load(io.BytesIO(FILES["safetensors"](rows)), "cuda", dtype=dtype)
    assert counts["host_waits"] <= 10 and counts["pageable_bytes"] == 0
    assert state["t7"].is_cuda and state["t7"].cpu().equal(rows[7].to(dtype))


@pytest.mark.parametrize(
    "source", [torch.randn(30, 40), torch.randn(40, 30).T.half(), torch.randn(30, 40).double()]
)
def test_a_load_comes_after_queued_work(source, stream, busy):  # noqa: F811
    target, ones = holder([torch.zeros(30, 40).cuda()]), torch.ones(30, 40).pin_memory()
    earlier, data = torch.zeros(30, 40).pin_memory(), saved({"t0": source})
    busy()
    target.t0.copy_(ones, non_blocking=True)
    earlier.copy_(target.t0, non_blocking=True)
    fastmove.load_into(target, io.BytesIO(data))
    with torch.cuda.stream(torch.cuda.Stream()):
        assert target.t0.cpu().equal(source.float())
    torch.cuda.synchronize()
    assert earlier.equal(ones) and target.t0.cpu().equal(source.float())


def test_a_snapshot_goes_back_into_the_same_device_memory(stream, busy):  # noqa: F811
    values = torch.randn(5, 1000)
    target = holder(row.cuda() for row in values)
    with fastmove.snapshot(target.state_dict()) as snapshot:
        busy()
        target.t3.copy_(torch.zeros(1000).pin_memory(), non_blocking=True)
        gc.collect()
        torch.cuda.reset_peak_memory_stats()
        snapshot.restore_into(target)
    assert torch.cuda.max_memory_allocated() == torch.cuda.memory_allocated()
    assert torch.stack(on_host(target)).equal(values)


def test_a_pinned_target_waits_for_a_copy_into_it(stream, busy):  # noqa: F811
    pinned, ones = torch.zeros(1000).pin_memory(), torch.ones(1000).cuda()
    busy()
    pinned.copy_(ones, non_blocking=True)
    fastmove.load_into(pinned, io.BytesIO(saved(torch.full((1000,), 2.0))))
    torch.cuda.synchronize()
    assert pinned.sum() == 2000


def test_a_pinned_target_waits_for_a_copy_out_of_it(stream, busy):  # noqa: F811
    pinned, uploaded = torch.ones(1000).pin_memory(), torch.zeros(1000).cuda()
    busy()
    uploaded.copy_(pinned, non_blocking=True)
    fastmove.load_into(pinned, io.BytesIO(saved(torch.full((1000,), 2.0))))
    assert (uploaded.cpu().sum(), pinned.sum()) == (1000, 2000)


@noisy
@rehearsed
@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last], ids=str)
@torch.no_grad()
def test_a_load_waits_for_kernels_that_read_the_old_weights(device, layout, tmp_path):
    def convolutions():
        return nn.Sequential(nn.Conv2d(8, 64, 3), nn.ReLU(), nn.Conv2d(64, 64, 3)).to(device)

    new, x = convolutions().bfloat16().float(), torch.randn(4, 8, 16, 16, device=device)
    for name in ("f.pt", "f.safetensors"):
        fastmove.save(new.state_dict(), tmp_path / name)
    torch.save({k: v.bfloat16() for k, v in new.state_dict().items()}, tmp_path / "half.pt")
    checkpoints = fastmove.Checkpoints(tmp_path / "run", signals=())
    checkpoints.save({"model": new}, 1).result()
    loads = {
        "zip": lambda model: fastmove.load_into(model, tmp_path / "f.pt"),
        "not atomic": lambda model: fastmove.load_into(model, tmp_path / "f.pt", atomic=False),
        "safetensors": lambda model: fastmove.load_into(model, tmp_path / "f.safetensors"),
        "bfloat16": lambda model: fastmove.load_into(model, tmp_path / "half.pt"),
        "snapshot": fastmove.snapshot(new.state_dict()).restore_into,
        "checkpoints": lambda model: checkpoints.restore({"model": model}),
    }
    torch.cuda.synchronize()
    with deterministic(), torch.cuda.stream(torch.cuda.Stream()):
        for name, load in loads.items():
            model = convolutions().to(memory_format=layout)
            expected = model(x).cpu()
            support.busy(100)
            pending = model(x)
            load(model)
            assert_values([pending, model.state_dict()], [expected, new.state_dict()], path=name)


def test_a_new_optimizers_state_goes_straight_to_its_device():
    layer = nn.Linear(500, 500)
    optimizer = torch.optim.Adam(layer.parameters())
    layer(torch.ones(500)).sum().backward()
    optimizer.step()
    target = torch.optim.Adam(nn.Linear(500, 500).cuda().parameters())
    gc.collect()
    torch.cuda.reset_peak_memory_stats()
    fastmove.load_into(target, io.BytesIO(saved(optimizer.state_dict())))
    assert torch.cuda.max_memory_allocated() == torch.cuda.memory_allocated()
    for ours, theirs in zip(target.state.values(), optimizer.state.values(), strict=True):
        assert ours["exp_avg"].is_cuda and ours["step"].is_cpu
        assert_same({key: value.cpu() for key, value in ours.items()}, theirs)


@pytest.mark.parametrize("saved_on", ["cpu", "cuda"])
def test_a_meta_model_is_allocated_once_on_its_device(saved_on):
    def make():
        model = nn.Sequential(nn.Embedding(500, 300), nn.Linear(300, 500))
        model[1].weight = model[0].weight
        return model

    source = make().to(saved_on)
    data = saved(source.state_dict(), fastmove.save)
    with torch.device("meta"):
        target, on_the_host = make().half(), make()
    gc.collect()
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    fastmove.load_into(target, io.BytesIO(data), map_location={"cpu": "cuda"})
    assert torch.cuda.max_memory_allocated() - before < 1.1 * target[0].weight.nbytes
    assert target[1].weight is target[0].weight and target[1].weight.is_cuda
    assert target[1].weight.cpu().equal(source[0].weight.cpu().half())
    fastmove.load_into(on_the_host, io.BytesIO(data), map_location="cpu")
    assert_same(on_the_host.state_dict(), source.cpu().state_dict())


@noisy
@rehearsed
def test_a_meta_llama_goes_from_a_safetensors_folder_straight_to_its_device(device, tmp_path):
    accelerate, transformers = map(pytest.importorskip, ("accelerate", "transformers"))
    width = 1024 if device == "cuda" else 64
    sizes = {"hidden_size": width, "intermediate_size": 2 * width, "vocab_size": 8 * width}
    sizes |= {"num_hidden_layers": 4, "num_attention_heads": 8}
    config = transformers.LlamaConfig(tie_word_embeddings=True, **sizes)
    build = transformers.AutoModelForCausalLM.from_config
    with torch.device(device):
        source = build(config, dtype=torch.bfloat16).eval()
    weights = sum(parameter.nbytes for parameter in source.parameters())
    source.save_pretrained(tmp_path, max_shard_size=weights // 3)
    with accelerate.init_empty_weights():
        model = build(transformers.AutoConfig.from_pretrained(tmp_path), dtype=torch.bfloat16)
    model.eval().tie_weights()
    torch.cuda.init()
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    fastmove.load_into(model, tmp_path, map_location=device)
    assert torch.cuda.max_memory_allocated() - before < 1.15 * weights
    assert_values(model.state_dict(), source.state_dict(), device)
    assert model.lm_head.weight is model.model.embed_tokens.weight
    tokens = torch.randint(0, 100, (2, 16), device=device)
    with torch.no_grad():  # the rotary table was computed on another device, so not bit for bit
        logits = model.to(device)(tokens).logits, source(tokens).logits
    torch.testing.assert_close(*logits, atol=0.1, rtol=0.05)
