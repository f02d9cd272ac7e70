import gc
import pickle
import weakref

import pytest
import torch
import torch.distributed.checkpoint as dcp

import fastmove
from fastmove.integrations.distributed import SnapshotStager
from fastmove.snapshots import overlap

from ..support import Net, assert_same, mixed, python, shares
from ..training import SCHEDULERS, Trainer
from . import ranks

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is disabled:UserWarning")


def test_staged_state_is_a_copy_with_the_same_sharing():
    state = {**mixed(), "list": [1], "model": Net().state_dict(), "dtype": torch.int8}
    expected = fastmove.pickle.loads(fastmove.pickle.dumps(state))
    future = SnapshotStager().stage(state)
    state["t3"].zero_()
    state["list"].append(2)
    staged = future.result()
    assert_same(staged, expected)
    assert shares(staged["view"], staged["t3"]) and staged["tie"] is staged["t2"]
    assert SnapshotStager().stage({}).result() == {}


def test_staged_tensors_are_the_snapshot_and_keep_it_alive(monkeypatch):
    made, make = [], overlap.HostCopy

    def noting(*arguments):
        result = make(*arguments)
        made.append((weakref.ref(result), result.pieces().addresses))
        return result

    monkeypatch.setattr(overlap, "HostCopy", noting)
    stager = SnapshotStager()
    kept = stager.stage({"a": torch.ones(100_000)}).result()["a"][5:]
    stager.close()
    for _ in range(3):
        gc.collect(1)
        fastmove.empty_cache()
        stager.stage({"a": torch.zeros(100_000)}).result()
    snapshot, addresses = made[0]
    assert kept.eq(1).all() and [kept.untyped_storage().data_ptr()] == addresses
    del kept
    assert snapshot() is None


def test_overlapping_saves_each_write_their_own_moment(tmp_path):
    stager, weight = SnapshotStager(), torch.zeros(100_000)
    writers, saves = [ranks.HeldWriter(tmp_path / str(n)) for n in range(3)], []
    for step, writer in enumerate(writers):
        state = {"weight": weight, "step": step}
        saves.append(dcp.async_save(state, storage_writer=writer, async_stager=stager))
        weight += 1
    for step in (2, 0, 1):
        writers[step].gate.set()
        saves[step].upload_completion.result()
        loaded = {"weight": torch.empty(100_000), "step": None}
        dcp.load(loaded, checkpoint_id=tmp_path / str(step))
        assert loaded["weight"].eq(step).all() and loaded["step"] == step


class Unloadable:
    def __reduce__(self):
        return int, ("not a number",)


def test_failures_are_raised(tmp_path):
    options = {"checkpoint_id": tmp_path, "async_stager": SnapshotStager()}
    with pytest.raises(pickle.PicklingError, match="cannot pickle"):
        dcp.async_save({"a": lambda: None}, **options)
    with pytest.raises(ValueError, match="not a number"):
        dcp.async_save({"a": Unloadable()}, **options).upload_completion.result()


def trained():
    trainer = Trainer(SCHEDULERS["OneCycleLR"])
    trainer.train(2)
    return trainer


@pytest.fixture(scope="module")
def one_thread():
    """As in the ranks: the number of threads changes how sums round."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(threads)


@pytest.fixture(scope="module")
def two_ranks(tmp_path_factory, one_thread):
    """One run serves several tests, because starting the ranks takes most of the time."""
    folder, trainer = tmp_path_factory.mktemp("ranks"), trained()
    handed = trainer.model, trainer.optimizer, trainer.scheduler, trainer.scaler
    arguments = folder, fastmove.portable(trainer), fastmove.portable(handed)
    torch.multiprocessing.spawn(ranks.main, arguments, nprocs=2)
    assert not any(parameter.is_shared() for parameter in trainer.model.parameters())
    results = [fastmove.load(folder / f"rank{rank}.pt") for rank in range(2)]
    return folder, results, trainer.train(6)


@pytest.mark.processes
def test_ddp_workers_go_on_from_what_spawn_handed_them(two_ranks):
    _, results, history = two_ranks
    assert results[0]["spawn"] == results[1]["spawn"] == history[:3]


@pytest.mark.processes
def test_portable_through_broadcast_object_list(two_ranks):
    _, results, history = two_ranks
    assert results[0]["broadcast"] == results[1]["broadcast"] == history[3:]


@pytest.mark.processes
def test_a_module_trains_under_fsdp2_and_resumes(two_ranks):
    for result in two_ranks[1]:
        plain, *ours = result["module"]
        assert ours == [plain] * 3 and len(set(plain)) == 6


@pytest.mark.processes
def test_stock_dcp_loads_what_two_ranks_saved_while_training(two_ranks):
    folder, results, _ = two_ranks
    expected = results[0]["sharded"]
    loaded = {"model": {name: torch.zeros_like(tensor) for name, tensor in expected.items()}}
    dcp.load(loaded, checkpoint_id=folder / "sharded")
    assert_same(loaded["model"], expected)
    assert all(b"fastmove" not in file.read_bytes() for file in (folder / "sharded").glob("*cp"))


@pytest.mark.processes
@pytest.mark.slow
def test_portable_through_a_joblib_pool():
    """In a script, so that the pool ends with it and the class exists only in `__main__`."""
    pytest.importorskip("joblib")
    code = """
        import joblib
        from tests.training import Trainer

        class Local(Trainer):
            pass

        def work(pair):
            optimizer, trainer = pair
            assert optimizer is trainer.optimizer and os.getpid() != parent
            return fastmove.portable((trainer.train(2), trainer))

        parent = os.getpid()
        trainer = Local(lambda o: torch.optim.lr_scheduler.LambdaLR(o, lambda n: 0.9**n))
        task = joblib.delayed(work)(fastmove.portable((trainer.optimizer, trainer)))
        results = joblib.Parallel(2)([task, task])
        expected = trainer.train(4)
        assert all(history + back.train(2) == expected for history, back in results)
    """
    python(code, OMP_NUM_THREADS="1", MKL_NUM_THREADS="1")
