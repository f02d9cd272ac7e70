"""The framework adapters, with state on a device."""

import copy
import pickle

import pytest
import torch

import fastmove
from fastmove.integrations.distributed import SnapshotStager

from .. import cudasim
from ..integrations.test_out_of_band import send
from ..support import Net, assert_same, mixed, python, shares
from . import support
from .support import assert_values, cloned, deterministic, gpt2, mlp, noisy, rehearsed


def test_the_stager_sees_earlier_work_and_no_later_work(busy):
    earlier, later = torch.randn(300_000), torch.zeros(300_000).cuda()
    source, weight = earlier.cuda(), later.clone()
    busy()
    weight.copy_(source)
    future = SnapshotStager().stage({"weight": weight, "view": weight[3:], "cpu": earlier})
    weight.copy_(later)
    staged = future.result()
    assert_same(staged, {"weight": earlier, "view": earlier[3:], "cpu": earlier})
    assert shares(staged["weight"], staged["view"])


@pytest.mark.counts
def test_the_stager_copies_each_storage_once_into_pinned_memory():
    state = mixed("cuda")
    with cudasim.counting() as grown:
        staged = SnapshotStager().stage(state).result()
    assert grown["d2h_bytes"] == sum(state[f"t{i}"].nbytes for i in range(7))
    assert grown["pageable_bytes"] == 0 and grown["host_waits"] <= 1
    assert staged["t6"].is_pinned()


def test_read_only_buffers_load_onto_the_device():
    model = Net().cuda()
    model.register_buffer("table", torch.randn(100_000).cuda())
    model.register_buffer("host", torch.randn(100_000))
    header, buffers = send(model)
    assert buffers
    assert_same(pickle.loads(header, buffers=buffers).state_dict(), model.state_dict())


@pytest.mark.parametrize("background", [False, True])
def test_lightning_saves_from_the_device_and_loads_on_the_cpu(tmp_path, background):
    pytest.importorskip("lightning")
    from fastmove.integrations.lightning import CheckpointIO

    from ..integrations.test_lightning import Model

    model, plugin = Model(), CheckpointIO(background=background)
    expected = copy.deepcopy(model.state_dict())
    plugin.save_checkpoint(model.cuda().state_dict(), tmp_path / "f")
    model.net.head.weight.data.copy_(torch.zeros(8, 4))
    loaded = plugin.load_checkpoint(tmp_path / "f")
    assert_same(loaded, expected)
    assert shares(loaded["net.head.weight"], loaded["net.embed.weight"])
    assert fastmove.pickle.loads(pickle.dumps(model), map_location="cpu").device.type == "cpu"


def net_on(device):
    """Fitted on the CPU and then moved, because simulated devices run no kernels."""
    pytest.importorskip("skorch")
    from ..integrations.test_skorch import X, Y, make

    net = make().fit(X, Y)
    expected = copy.deepcopy(net).partial_fit(X, Y).predict(X)
    net.optimizer_.zero_grad()
    net.module_.to(device)
    for state in net.optimizer_.state.values():
        state.update({name: state[name].to(device) for name in ("exp_avg", "exp_avg_sq")})
    net.device = device
    return net, expected


@pytest.mark.two_devices
@pytest.mark.parametrize(
    ("device", "where", "expected"),
    [
        ("cuda", None, "cuda"),
        (1, None, 1),
        ("cuda", "cuda:1", "cuda:1"),
        ("cuda:1", "cpu", "cpu"),
        ("cpu", "cuda:1", "cuda:1"),
        (torch.device("cuda:0"), {"cuda:0": "cuda:1"}, torch.device("cuda:1")),
    ],
)
def test_a_skorch_net_names_the_device_of_its_tensors(device, where, expected):
    net, _ = net_on(device)
    for dumps in (pickle.dumps, fastmove.pickle.dumps):
        loaded = fastmove.pickle.loads(dumps(net), map_location=where)
        assert_same(loaded.device, expected)
        assert loaded.module_.body[0].weight.device == torch.empty(0, device=expected).device
    assert_same(copy.deepcopy(net).device, device)


@pytest.mark.processes
def test_a_skorch_net_goes_on_fitting_with_no_gpu(tmp_path):
    net, expected = net_on("cuda")
    unfitted = type(net)(net.module, device="cuda")
    saved = [pickle.dumps(net), fastmove.pickle.dumps(net), pickle.dumps(unfitted)]
    (tmp_path / "f").write_bytes(pickle.dumps((saved, expected)))
    code = """
        import pathlib, pytest
        from tests.integrations.test_skorch import X, Y, assert_linked
        saved, expected = pickle.loads(pathlib.Path(sys.argv[1]).read_bytes())
        with pytest.warns(fastmove.DeviceFallbackWarning) as caught:
            nets = list(map(pickle.loads, saved))
        assert len(caught) == 3 and [net.device for net in nets] == ["cpu"] * 3
        for net in nets[:2]:
            assert_linked(net)
            assert (net.partial_fit(X, Y).predict(X) == expected).all()
    """
    python(code, tmp_path / "f", CUDA_VISIBLE_DEVICES="")


@pytest.mark.processes
@pytest.mark.two_devices
def test_a_rank_leaves_other_gpus_without_a_context(tmp_path):
    model = Net().to("cuda:0")
    fastmove.save(model.state_dict(), tmp_path / "rank0.pt")
    (tmp_path / "rank0.pkl").write_bytes(pickle.dumps(fastmove.portable(model)))
    code = """
        import pathlib
        import torch.distributed as dist, torch.distributed.checkpoint as dcp
        from torch.distributed.device_mesh import DeviceMesh
        from torch.distributed.tensor import DTensor, Shard
        from fastmove.integrations.distributed import SnapshotStager

        folder = pathlib.Path(sys.argv[1])
        torch.cuda.set_device(1)
        store = dist.FileStore(str(folder / "store"), 1)
        dist.init_process_group("gloo", store=store, rank=0, world_size=1)
        state = fastmove.load(folder / "rank0.pt", map_location="cuda:1")
        with fastmove.map_location({"cuda:0": "cuda:1"}):
            model = pickle.loads((folder / "rank0.pkl").read_bytes())
        fastmove.save_async(model, folder / "rank1.pt").result()
        assert not torch._C._cuda_hasPrimaryContext(0)

        mesh = DeviceMesh.from_group(dist.group.WORLD, "cuda")
        shard = DTensor.from_local(torch.arange(6.0).cuda(), mesh, [Shard(0)])
        options = {"checkpoint_id": folder / "dcp", "async_stager": SnapshotStager()}
        dcp.async_save({**state, "shard": shard}, **options).upload_completion.result()
        assert not torch._C._cuda_hasPrimaryContext(0)
        loaded = {"shard": torch.empty(6)}
        dcp.load(loaded, checkpoint_id=folder / "dcp")
        assert torch.equal(loaded["shard"], torch.arange(6.0))
        dist.destroy_process_group()
    """
    python(code, tmp_path, GLOO_SOCKET_IFNAME="lo")


@noisy
@rehearsed
def test_the_hugging_face_trainer_resumes_under_patch_torch(device, tmp_path):
    transformers = pytest.importorskip("transformers")
    data = [{"input_ids": row, "labels": row} for row in torch.randint(0, 128, (32, 16))]

    def run(name, resume=None):
        options = {"max_steps": 4, "save_steps": 2, "per_device_train_batch_size": 4}
        options |= {"bf16": device == "cuda", "use_cpu": device == "cpu", "report_to": "none"}
        arguments = transformers.TrainingArguments(str(tmp_path / name), **options)
        trainer = transformers.Trainer(gpt2(device, 0), arguments, train_dataset=data)
        trainer.train(resume_from_checkpoint=resume and str(tmp_path / resume / "checkpoint-2"))
        optimizer = torch.load(tmp_path / name / "checkpoint-4" / "optimizer.pt")
        assert_values(optimizer["state"], trainer.optimizer.state_dict()["state"])
        return {"model": trainer.model.state_dict(), "optimizer": optimizer}

    with deterministic():
        expected = run("stock"), run("stock-resumed", "stock")
        with fastmove.patch_torch():
            assert_values((run("patched"), run("patched-resumed", "patched")), expected)


@noisy
@rehearsed
def test_lightning_with_mixed_precision_saves_in_the_background_and_resumes(device, tmp_path):
    lightning = pytest.importorskip("lightning.pytorch")
    from fastmove.integrations.lightning import CheckpointIO

    class Model(lightning.LightningModule):
        def __init__(self, seed):
            super().__init__()
            self.net, self.seen = mlp(device, seed).cpu(), {}

        def training_step(self, rows, _):
            return self.net(rows).float().square().mean()

        def configure_optimizers(self):
            return torch.optim.AdamW(self.parameters(), 1e-3)

        def on_save_checkpoint(self, checkpoint):
            support.busy(100)
            parts = {key: checkpoint[key] for key in ("state_dict", "optimizer_states")}
            self.seen[checkpoint["global_step"]] = cloned(parts)

    def fit(seed, name, resume=None):
        saver = lightning.callbacks.ModelCheckpoint(tmp_path / name, "{step}", save_top_k=-1)
        options = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
        options |= {"accelerator": device, "devices": 1, "max_epochs": 3, "callbacks": [saver]}
        options |= {"precision": "16-mixed" if device == "cuda" else "bf16-mixed"}
        plugin = CheckpointIO(background=True)
        trainer = lightning.Trainer(plugins=plugin, default_root_dir=tmp_path, **options)
        rows = torch.utils.data.DataLoader(support.batch("cpu", 0), 8)
        trainer.fit(model := Model(seed), rows, ckpt_path=resume)
        return model.seen

    seen = fit(0, "first")
    assert sorted(seen) == [4, 8, 12]
    for step, expected in seen.items():
        saved = torch.load(tmp_path / "first" / f"step={step}.ckpt", weights_only=False)
        assert_values({key: saved[key] for key in expected}, expected)
    assert_values(fit(1, "second", tmp_path / "first" / "step=4.ckpt")[12], seen[12])
