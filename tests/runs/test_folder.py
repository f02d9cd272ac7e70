"""What a run's folder looks like after damage or a kill, and to a reader beside the run."""

import itertools
import os
import pickle
import random
import signal
import sys
import threading

import pytest
import torch

import fastmove
from fastmove import Checkpoints
from fastmove.files.places import Place
from fastmove.runs import folder as folders
from fastmove.runs import restoring

from ..support import python
from .test_checkpoints import saving, tiny

STARTS = [b"\xff" * 512, bytes(512), b"notes\n", pickle.dumps(None), pickle.dumps({"a": 1}, 2)]


@pytest.mark.parametrize("is_sharded", [False, True])
def test_damage_to_the_first_bytes_is_never_a_reason_to_start_again(tmp_path, join, is_sharded):
    if is_sharded:
        join()
    path = saving(tmp_path, 500).path(500)
    path = path / "fastmove.pt" if is_sharded else path
    whole = path.read_bytes()
    places = range(0, 300, 3 + 20 * is_sharded)
    flips = (whole[:at] + bytes([whole[at] ^ bit]) for at in places for bit in (1, 0x80))
    for start in (*STARTS, *flips):
        path.write_bytes(start + whole[len(start) :])
        try:
            assert Checkpoints(tmp_path).restore(state := tiny()) == 500 and state["w"][0] == 500
            assert start not in STARTS  # a flip may hit padding, or a field that nobody reads
        except fastmove.CorruptDataError as error:
            assert "step-00000500" in str(error)


def test_nor_is_damage_to_both_ends(tmp_path):
    rest = (path := saving(tmp_path, 5).path(5)).read_bytes()[64:-100]
    for first, then in itertools.product(range(256), (b".", b"\2", b"\2N.")):
        path.write_bytes(bytes([first]) + then + random.Random(first).randbytes(60) + rest)
        with pytest.raises(fastmove.CorruptDataError, match="move these away"):
            Checkpoints(tmp_path).restore(tiny())


def test_best_names_a_step_that_it_cannot_judge(tmp_path):
    with Checkpoints(tmp_path) as checkpoints:
        checkpoints.save(tiny(), 1, loss=1)
        checkpoints.save(tiny(), 2, loss=2)
        checkpoints.path(1).write_bytes(bytes(99))
    with pytest.warns(UserWarning, match="cannot take step 1 into account"):
        assert Checkpoints(tmp_path).best() == 2


def test_a_file_that_cannot_be_read_is_damaged_and_stays(tmp_path):
    (path := tmp_path / "step-00000005.pt").write_text("notes\n")
    with pytest.raises(fastmove.CorruptDataError, match="move these away"):
        Checkpoints(tmp_path).restore(tiny())
    assert saving(tmp_path, 5, 6, keep=1).steps() == [6] and path.read_text() == "notes\n"


def test_a_sharded_checkpoint_that_has_lost_its_mark_is_damaged(tmp_path, join):
    join()
    (saving(tmp_path, 5).path(5) / "fastmove.pt").unlink()
    with pytest.raises(fastmove.CorruptDataError, match=r"fastmove\.pt is missing"):
        Checkpoints(tmp_path).restore(tiny())


@pytest.mark.parametrize("is_sharded", [False, True])
@pytest.mark.parametrize(
    ("owner", "name"), [(Place, "is_link"), (folders, "read_header"), (restoring, "restore")]
)
def test_a_reader_finds_the_step_that_has_replaced_the_one_it_listed(
    tmp_path, join, monkeypatch, is_sharded, owner, name
):
    def rotating(*arguments):
        monkeypatch.undo()
        trainer.save(tiny(2), 2).result()
        return original(*arguments)

    if is_sharded:
        join()
    with Checkpoints(tmp_path, keep=1) as trainer:
        trainer.save(tiny(1), 1).result()
        original = getattr(owner, name)
        monkeypatch.setattr(owner, name, rotating)
        assert Checkpoints(tmp_path).restore(state := tiny()) == 2 and state["w"][0] == 2


def test_a_reader_beside_a_busy_run(tmp_path):
    def train():
        with Checkpoints(tmp_path, keep=1, signals=()) as trainer:
            trainer.restore(tiny())
            for step in range(2, 60):
                trainer.save(tiny(step), step)

    saving(tmp_path, 1)
    (thread := threading.Thread(target=train)).start()
    while thread.is_alive():
        assert Checkpoints(tmp_path).restore(state := tiny()) == state["w"][0]
        assert Checkpoints(tmp_path).steps()
    assert Checkpoints(tmp_path).steps() == [59]


@pytest.mark.processes
@pytest.mark.skipif(sys.platform != "linux", reason="a killed writer is told by /proc")
def test_a_later_run_clears_what_killed_saves_have_left(tmp_path):
    code = """
        import torch.distributed as dist
        from fastmove.runs import sharded
        os.replace = lambda *_: os.kill(os.getpid(), 9)
        if os.fork():
            os.wait()
            dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
        fastmove.Checkpoints(sys.argv[1]).save({}, 7).result()
    """
    assert python(code, tmp_path, check=False).returncode == -signal.SIGKILL
    assert len(list(tmp_path.rglob("*.tmp"))) == 2
    saving(tmp_path, 1)
    assert os.listdir(tmp_path) == ["step-00000001.pt"]
    assert torch.load(tmp_path / "step-00000001.pt")["w"][0] == 1
