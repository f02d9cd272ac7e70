import copy
import pickle
import threading

import pytest
import torch
from torch.utils.data import DataLoader

import fastmove
from fastmove._compat import _system
from fastmove.snapshots import Snapshot

from ..support import Net, assert_same, python, shares

L = pytest.importorskip("lightning")
from lightning.pytorch.callbacks import ModelCheckpoint  # noqa: E402

from fastmove.integrations.lightning import CheckpointIO  # noqa: E402

pytestmark = pytest.mark.filterwarnings(
    "ignore::lightning.fabric.utilities.warnings.PossibleUserWarning",
    "ignore::lightning_fabric.utilities.warnings.PossibleUserWarning",
    "ignore:.*LeafSpec.*:FutureWarning",
    "ignore:Checkpoint directory .* exists:UserWarning",
)
both_modes = pytest.mark.parametrize("background", [False, True], ids=["blocking", "background"])


class Model(fastmove.Relocatable, L.LightningModule):
    def __init__(self, rate=0.05):
        super().__init__()
        self.save_hyperparameters()
        self.net = Net()

    def training_step(self, tokens):
        return torch.nn.functional.cross_entropy(self.net(tokens), tokens.flip(0))

    def train_dataloader(self):
        return DataLoader(torch.arange(8), batch_size=4)

    def configure_optimizers(self):
        optimizer = torch.optim.Adam(self.parameters(), self.hparams.rate)
        return [optimizer], [torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5)]


def fit(folder, epochs, plugin=None, keep=1, **keywords):
    torch.manual_seed(0)
    trainer = L.Trainer(
        accelerator="cpu",
        max_epochs=epochs,
        plugins=plugin,
        callbacks=ModelCheckpoint(folder, "{epoch}", save_top_k=keep, save_last=True),
        logger=False,
        enable_progress_bar=False,
        enable_model_summary=False,
    )
    trainer.fit(Model(0.1), **keywords)
    return trainer


def names(folder):
    return sorted(path.name for path in folder.iterdir())


@pytest.fixture
def gate(monkeypatch):
    """Background saves write nothing until this is set."""
    event, write = threading.Event(), Snapshot._write

    def held(*arguments):
        assert event.wait(30)
        write(*arguments)

    monkeypatch.setattr(Snapshot, "_write", held)
    yield event
    event.set()


@both_modes
@pytest.mark.parametrize("weights_only", [None, False])
def test_fit_resumes_exactly(tmp_path, background, weights_only):
    expected = fit(tmp_path / "stock", 4).lightning_module.state_dict()
    plugin, folder = CheckpointIO(background=background), tmp_path / "new" / "folder"
    fit(folder, 2, plugin)
    assert names(folder) == ["epoch=1.ckpt", "last.ckpt"]
    resumed = fit(folder, 4, plugin, ckpt_path=folder / "last.ckpt", weights_only=weights_only)
    assert_same(resumed.lightning_module.state_dict(), expected)


@both_modes
def test_stock_lightning_opens_each_file_with_its_ties(tmp_path, background):
    fit(tmp_path / "stock", 3, keep=-1)
    fit(tmp_path / "ours", 3, CheckpointIO(background=background), keep=-1)
    for name in names(tmp_path / "stock"):
        expected = CheckpointIO().load_checkpoint(tmp_path / "stock" / name)["state_dict"]
        model = Model.load_from_checkpoint(tmp_path / "ours" / name, weights_only=True)
        assert model.hparams.rate == 0.1
        assert_same(model.state_dict(), expected)
        state = torch.load(tmp_path / "ours" / name)["state_dict"]
        assert shares(state["net.head.weight"], state["net.embed.weight"])


@both_modes
@pytest.mark.parametrize("fsync", [None, False])
def test_a_new_file_is_synced_before_an_old_one_goes(tmp_path, monkeypatch, background, fsync):
    (old := tmp_path / "old.ckpt").touch()
    was_old_there = []
    monkeypatch.setattr(_system, "sync", lambda _: was_old_there.append(old.exists()))
    plugin = CheckpointIO(background=background, fsync=fsync)
    plugin.save_checkpoint({"weight": torch.ones(2)}, tmp_path / "new.ckpt")
    plugin.remove_checkpoint(old)
    plugin.wait()
    assert names(tmp_path) == ["new.ckpt"]
    assert set(was_old_there) == ({True} if fsync is None else set())


def test_a_save_after_fit_is_on_disk_when_it_returns(tmp_path, gate):
    gate.set()
    trainer = fit(tmp_path, 1, CheckpointIO(background=True))
    gate.clear()
    trainer.lightning_module.net.head.weight.data.fill_(7)
    trainer.save_checkpoint(tmp_path / "last.ckpt")
    assert Model.load_from_checkpoint(tmp_path / "last.ckpt").net.head.weight.eq(7).all()


def test_saves_during_fit_are_in_the_background(tmp_path, gate):
    class Watching(CheckpointIO):
        def teardown(self):
            assert names(tmp_path) == []
            gate.set()
            super().teardown()

    fit(tmp_path, 1, Watching(background=True))
    assert names(tmp_path) == ["epoch=0.ckpt", "last.ckpt"]


def test_the_old_file_stays_until_the_new_one_is_written(tmp_path, gate):
    plugin, weight = CheckpointIO(background=True), torch.zeros(9)
    (tmp_path / "old").touch()
    plugin.save_checkpoint({"weight": weight}, tmp_path / "new")
    weight += 1
    plugin.remove_checkpoint(tmp_path / "old")
    assert names(tmp_path) == ["old"]
    pickle.loads(pickle.dumps(plugin)).wait()
    gate.set()
    assert not plugin.load_checkpoint(tmp_path / "new")["weight"].any()
    assert names(tmp_path) == ["new"]


def test_saves_and_removals_of_one_path_keep_their_order(tmp_path, gate):
    plugin = CheckpointIO(background=True)
    plugin.save_checkpoint({"step": 1}, tmp_path / "a")
    plugin.remove_checkpoint(tmp_path / "a")
    plugin.save_checkpoint({"step": 2}, tmp_path / "a")
    gate.set()
    assert plugin.load_checkpoint(tmp_path / "a") == {"step": 2}


def test_a_failed_save_is_raised_and_keeps_the_old_file(tmp_path, gate):
    plugin = CheckpointIO(background=True)
    (tmp_path / "old").touch()
    plugin.save_checkpoint({}, tmp_path / "gone" / "new")
    plugin.remove_checkpoint(tmp_path / "old")
    (tmp_path / "gone").rmdir()
    gate.set()
    with pytest.raises(FileNotFoundError):
        plugin.teardown()
    plugin.wait()
    assert names(tmp_path) == ["old"]


@both_modes
def test_urls_and_bad_arguments(tmp_path, background):
    plugin = CheckpointIO(background=background)
    for url in (f"memory://{tmp_path.name}/a.ckpt", f"file://{tmp_path}/a.ckpt"):
        plugin.save_checkpoint({"step": 1}, url)
        assert plugin.load_checkpoint(url) == {"step": 1}
        plugin.remove_checkpoint(url)
        with pytest.raises(FileNotFoundError):
            plugin.load_checkpoint(url)
    with pytest.raises(TypeError, match="storage_options"):
        plugin.save_checkpoint({}, tmp_path / "a", storage_options={})


def test_fabric(tmp_path):
    fabric = L.Fabric(accelerator="cpu", plugins=CheckpointIO(background=True))
    saved, loaded = Net(), Net()
    fabric.save(tmp_path / "a", {"model": saved})
    fabric.load(tmp_path / "a", {"model": loaded})
    assert_same(loaded.state_dict(), saved.state_dict())


@pytest.mark.parametrize("dumps", [pickle.dumps, fastmove.pickle.dumps])
def test_relocatable_mixes_into_a_module(tmp_path, dumps):
    trainer = fit(tmp_path, 1)
    model = trainer.lightning_module
    loaded, optimizer = pickle.loads(dumps((model, trainer.optimizers[0])))
    assert_same(loaded.state_dict(), model.state_dict())
    assert loaded.net.head.weight is loaded.net.embed.weight
    assert optimizer.param_groups[0]["params"][0] is loaded.net.embed.weight
    assert loaded.hparams.rate == 0.1 and loaded._trainer is None and model.trainer is trainer
    assert_same(copy.deepcopy(model).state_dict(), model.state_dict())


@pytest.mark.processes
@pytest.mark.slow
def test_the_pytorch_lightning_package_by_itself(tmp_path):
    pytest.importorskip("pytorch_lightning")
    code = """
        warnings.simplefilter("ignore")
        sys.modules["lightning"] = None
        import pytorch_lightning as L
        from pytorch_lightning.demos.boring_classes import BoringModel
        from fastmove.integrations.lightning import CheckpointIO

        def fit(epochs, **keywords):
            quiet = {"logger": False, "enable_progress_bar": False, "accelerator": "cpu"}
            plugin = CheckpointIO(background=True)
            trainer = L.Trainer(plugins=plugin, max_epochs=epochs, limit_train_batches=2, **quiet)
            trainer.fit(BoringModel(), **keywords)
            return trainer

        os.chdir(sys.argv[1])
        fit(1).save_checkpoint("a.ckpt")
        assert b"archive/data.pkl" in open("a.ckpt", "rb").read()
        assert fit(2, ckpt_path="a.ckpt").global_step == 4
    """
    python(code, tmp_path)


def test_pytorch_lightnings_trainer_takes_it_beside_lightning():
    trainer = pytest.importorskip("pytorch_lightning").Trainer
    plugin = CheckpointIO()
    assert trainer(plugins=plugin, accelerator="cpu", logger=False).strategy.checkpoint_io is plugin


@pytest.mark.parametrize("background", [False, True])
def test_a_link_is_replaced_and_what_it_led_to_stays(tmp_path, background):
    best, last = tmp_path / "best.ckpt", tmp_path / "last.ckpt"
    torch.save({"step": 2}, best)
    last.symlink_to(best.name)  # as save_last="link" leaves it
    plugin = CheckpointIO(background=background)
    with pytest.raises(TypeError, match="pickle"):
        plugin.save_checkpoint({"step": threading.Lock()}, last)
    assert last.is_symlink()
    plugin.save_checkpoint({"step": 8}, last)
    plugin.wait()
    assert [torch.load(path)["step"] for path in (best, last)] == [2, 8]
    assert sorted(tmp_path.iterdir()) == [best, last]
