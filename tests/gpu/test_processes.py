"""Loading where there are fewer devices, leaving devices alone, and exits and interrupts."""

import pickle
import signal

import pytest
import torch

import fastmove

from ..mixin.test_mixin import PICKLERS
from ..support import Net, python
from ..training import SCHEDULERS, Trainer
from .support import (
    MIB,
    WRITERS,
    Holder,
    assert_values,
    assign,
    busy,
    cloned,
    in_a_process,
    on_gpu,
    values,
)

pytestmark = pytest.mark.processes


def trainer_on(device):
    """Trained on the CPU and then moved, because simulated devices run no kernels."""
    trainer = Trainer(SCHEDULERS["OneCycleLR"])
    trainer.train(4)
    expected = pickle.loads(pickle.dumps(trainer)).train(4)
    trainer.optimizer.zero_grad()
    trainer.model.to(device)
    for state in trainer.optimizer.state.values():
        state.update({name: tensor.to(device) for name, tensor in state.items()})
    scaler = trainer.scaler
    scaler._scale, scaler._growth_tracker = (
        scaler._scale.to(device),
        scaler._growth_tracker.to(device),
    )
    scaler._device, trainer.device = "cuda", torch.device(device)
    return trainer, expected


def test_a_trainer_loads_and_trains_with_no_gpu(tmp_path):
    trainer, expected = trainer_on("cuda:0")
    saved = {name: dumps(trainer) for name, (dumps, _) in PICKLERS.items()}
    record = fastmove.pickle.dumps(trainer)
    trainer.optimizer.param_groups[0]["capturable"] = True
    trainer.extras = torch.Generator("cuda").manual_seed(3), torch.amp.GradScaler("cuda", 8.0)
    trainer.lazy = torch.nn.UninitializedParameter(device="cuda")
    (tmp_path / "f").write_bytes(pickle.dumps((saved, record, pickle.dumps(trainer), expected)))
    code = """
        import pathlib, pytest
        from tests.mixin.test_mixin import PICKLERS
        saved, record, odd, expected = pickle.loads(pathlib.Path(sys.argv[1]).read_bytes())
        cases = [(PICKLERS[name][1], data) for name, data in saved.items()]
        for loads, data in [*cases, (pickle.loads, record), (fastmove.pickle.loads, record)]:
            with pytest.warns(fastmove.DeviceFallbackWarning) as caught:
                trainer = loads(data)
            assert len(caught) == 1 and trainer.scaler._device == "cpu"
            assert trainer.train(4) == expected
        with pytest.warns(UserWarning) as caught:
            trainer = pickle.loads(odd)
        text = " ".join(str(warning.message) for warning in caught)
        assert len(caught) == 3 and "capturable=False" in text and "cannot continue" in text
        assert trainer.train(4) == expected and trainer.lazy.device.type == "cpu"
        assert trainer.extras[0].initial_seed() == 3
        assert trainer.extras[1].scale(torch.ones(1)) == 8
    """
    python(code, tmp_path / "f", CUDA_VISIBLE_DEVICES="")


@pytest.mark.two_devices
def test_fewer_gpus(tmp_path):
    model = Net().to("cuda:1")
    model.device = torch.device("cuda:1")
    stock = pickle.dumps([model.state_dict(), model.device])
    (tmp_path / "f").write_bytes(
        pickle.dumps((pickle.dumps(model), fastmove.pickle.dumps(model), stock))
    )
    code = """
        import pathlib, pytest
        mixin, record, stock = pickle.loads(pathlib.Path(sys.argv[1]).read_bytes())
        with pytest.warns(fastmove.DeviceFallbackWarning, match="cuda:1 does not exist") as caught:
            models = [pickle.loads(mixin), pickle.loads(record)]
            state, device = fastmove.pickle.loads(stock)
        assert len(caught) == 3
        places = {str(x) for m in models for x in (m.device, m.head.weight.device, device)}
        assert places == {"cuda:0"}
        assert torch.equal(state["head.weight"].cpu(), models[0].head.weight.cpu())
    """
    python(code, tmp_path / "f", CUDA_VISIBLE_DEVICES="0")


@pytest.mark.two_devices
def test_other_devices_get_no_context_and_fork_and_exit_are_safe(tmp_path):
    (tmp_path / "f").write_bytes(fastmove.pickle.dumps(Net().to("cuda:0")))
    code = """
        import pathlib, threading
        from tests.support import ROUTES, Box
        data = pathlib.Path(sys.argv[1]).read_bytes()
        fastmove.pickle.dumps(fastmove.pickle.loads(data, map_location="cpu"))
        assert not torch.cuda.is_initialized()
        torch.cuda.set_device(1)
        obj = [fastmove.pickle.loads(data, map_location="cuda:1"), torch.ones(9).pin_memory()]
        for trip in ROUTES.values():
            trip([obj, Box(torch.device("cuda")), Box(torch.device("cuda:0"))])
        assert not torch._C._cuda_hasPrimaryContext(0)

        warnings.simplefilter("ignore")
        if os.fork() == 0:
            fine = all(trip(torch.arange(9)).tolist()[-1] == 8 for trip in ROUTES.values())
            fastmove.empty_cache()
            try:
                fastmove.pickle.dumps(obj)
            except RuntimeError as error:
                os._exit(not (fine and "spawn" in str(error)))
            os._exit(1)
        assert os.wait()[1] == 0
        big = torch.ones(1 << 22).cuda()
        def forever():
            while True:
                fastmove.pickle.dumps(big)
        threading.Thread(target=forever, daemon=True).start()
        ROUTES["record"](big)
    """
    python(code, tmp_path / "f")


def test_checkpoints_keep_the_random_state_of_a_gpu_in_use_and_start_no_other(tmp_path):
    saving = """
        with fastmove.Checkpoints(sys.argv[1]) as checkpoints:
            checkpoints.save({"w": torch.ones(3)}, 1).result()
            assert not torch.cuda.is_initialized()
            weight = torch.nn.Parameter(torch.ones(3).cuda())
            weight.grad = torch.full((3,), 2.0).cuda()
            torch.cuda.manual_seed(7)
            checkpoints.save({"w": weight}, 2)
        assert not any(map(torch._C._cuda_hasPrimaryContext, range(1, torch.cuda.device_count())))
    """
    resuming = """
        torch.manual_seed(0)  # which torch keeps for the GPU's first use
        state = {"w": torch.nn.Parameter(torch.zeros(3))}
        assert fastmove.Checkpoints(sys.argv[1]).restore(state) == 2
        assert torch.cuda.initial_seed() == 7 and state["w"].grad.tolist() == [2, 2, 2]
    """
    python(saving, tmp_path)
    python(resuming, tmp_path)


def exit_early(folder):
    global left_open
    state, new, later = (on_gpu(values(seed)) for seed in range(3))
    busy(800)
    assign(state, new)
    fastmove.save_async(state, folder / "f.pt")
    fastmove.Checkpoints(folder / "run").save({"state": state}, 1)
    busy(500)
    fastmove.save_async(state, folder / "f.safetensors")
    left_open = fastmove.snapshot(state), fastmove.snapshot(state, shared=True)
    assign(state, later)


def test_exit_finishes_pending_saves_with_work_in_flight(tmp_path):
    in_a_process(exit_early, tmp_path)
    assert_values(torch.load(tmp_path / "f.pt"), values(1), "cuda")
    assert_values(torch.load(tmp_path / "run" / "step-00000001.pt")["state"], values(1))
    assert_values(fastmove.load(tmp_path / "f.safetensors"), values(1))


def interrupt_transfers(folder):
    expected = values(1, [2 * MIB] * 8 + [1000] * 8)
    state, other = on_gpu(expected), on_gpu({name: -t for name, t in expected.items()})
    record, plain = fastmove.pickle.dumps(state), pickle.dumps(Holder(state), 5)
    fastmove.save(state, folder / "f")
    calls = (
        lambda: fastmove.pickle.dumps(state),
        lambda: fastmove.pickle.loads(record),
        lambda: pickle.dumps(Holder(state), 5),
        lambda: pickle.loads(plain),
        lambda: fastmove.save(state, folder / "f", fsync=False),
        lambda: fastmove.load(folder / "f"),
    )
    signal.signal(signal.SIGALRM, signal.default_int_handler)
    for call in calls:
        for seconds in (0.001, 0.004, 0.015):
            with pytest.raises(KeyboardInterrupt):
                signal.setitimer(signal.ITIMER_REAL, seconds, 1)  # again, if a finalizer took it
                while True:
                    call()
            signal.setitimer(signal.ITIMER_REAL, 0)
            canaries = cloned(other)  # in the freed blocks, where a stray upload would land
            assert_values(WRITERS["dumps"](on_gpu(values(2)), folder)(), values(2))
            assert_values(canaries, other)
            del canaries
    assert_values([torch.load(folder / "f"), pickle.loads(record), state], [expected] * 3)


def test_interrupts_in_large_transfers_leave_everything_usable(tmp_path):
    in_a_process(interrupt_transfers, tmp_path)
