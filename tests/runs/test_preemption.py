import ctypes
import multiprocessing
import os
import re
import signal
import subprocess
import sys
import time

import pytest
import torch

from fastmove import Checkpoints

from ..support import ROOT, python

pytestmark = pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")


def test_sigterm_sets_the_flag_and_reaches_the_earlier_handler(tmp_path):
    calls = []
    before = signal.signal(signal.SIGTERM, earlier := lambda *_: calls.append(1))
    try:
        with Checkpoints(tmp_path) as checkpoints:
            assert not checkpoints.preempted
            signal.raise_signal(signal.SIGTERM)
            assert checkpoints.preempted and calls == [1]
        assert signal.getsignal(signal.SIGTERM) is earlier
    finally:
        signal.signal(signal.SIGTERM, before)


@pytest.mark.linux
def test_a_worker_heeds_its_parent_at_once_and_others_after_the_block(tmp_path):
    context = multiprocessing.get_context("fork")
    with Checkpoints(tmp_path):
        ended, signalled = (context.Process(target=time.sleep, args=(30,)) for _ in range(2))
        ended.start(), signalled.start()
        subprocess.run(["sh", "-c", f"kill -TERM {signalled.pid}"], check=True)
        ended.terminate(), ended.join()
        signalled.join(0.3)
        assert (ended.exitcode, signalled.exitcode) == (-signal.SIGTERM, None)
    signalled.join()
    assert signalled.exitcode == -signal.SIGTERM


@pytest.mark.linux
@pytest.mark.parametrize("before_exec", [None, os.getpid])
def test_a_program_that_is_started_in_the_block_can_be_ended(tmp_path, before_exec):
    command = [sys.executable, "-c", "import time; time.sleep(30)"]
    with Checkpoints(tmp_path), subprocess.Popen(command, preexec_fn=before_exec) as program:
        program.terminate()
        assert program.wait() == -signal.SIGTERM


@pytest.mark.linux
def test_a_workers_own_handler_runs_while_it_sleeps(tmp_path):
    def work():
        signal.signal(signal.SIGTERM, lambda *_: os._exit(7))
        ready.set()
        time.sleep(30)

    context = multiprocessing.get_context("fork")
    ready = context.Event()
    with Checkpoints(tmp_path):
        (worker := context.Process(target=work)).start()
        ready.wait(), time.sleep(0.05)
        worker.terminate(), worker.join(10)
    assert worker.exitcode == 7


def signal_from_outside(pid):
    subprocess.run(["sh", "-c", f"kill -TERM {pid}"], check=True)


HABITS = {
    "unblocks": lambda: signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGTERM]),
    "clears the mask natively": lambda: ctypes.CDLL(None).sigsetmask(0),
    "resets the handler": lambda: signal.signal(signal.SIGTERM, signal.SIG_DFL),
    "exits in its handler": lambda: signal.signal(signal.SIGTERM, lambda *_: os._exit(3)),
}


@pytest.mark.linux
@pytest.mark.parametrize("habit", HABITS.values(), ids=HABITS)
def test_a_loaders_worker_survives_whatever_it_does_to_its_signals(tmp_path, habit):
    how = {"collate_fn": lambda _: os.getpid(), "worker_init_fn": lambda _: habit()}
    loader = torch.utils.data.DataLoader(
        range(9), num_workers=1, multiprocessing_context="fork", **how
    )
    with Checkpoints(tmp_path):
        signal_from_outside(worker := next(batches := iter(loader)))
        assert list(batches) == [worker] * 8


def status_of_a_terminated_program(how):
    if how == "system":
        return os.waitstatus_to_exitcode(os.system("kill -TERM $$"))
    if how == "subprocess":
        pid = (program := subprocess.Popen(["sleep", "5"])).pid
        return os.kill(pid, signal.SIGTERM) or program.wait()
    if how == "spawn":
        os.kill(pid := os.posix_spawnp("sleep", ["sleep", "5"], os.environ), signal.SIGTERM)
    elif not (pid := os.fork()):
        signal.raise_signal(signal.SIGTERM), os._exit(0)
    return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])


@pytest.mark.linux
def test_what_a_worker_starts_can_be_terminated(tmp_path):
    ways = ["subprocess", "system", "spawn", "fork"]
    with Checkpoints(tmp_path), multiprocessing.get_context("fork").Pool(1) as pool:
        assert pool.map(status_of_a_terminated_program, ways) == [-signal.SIGTERM] * 4


@pytest.mark.linux
def test_the_parent_can_end_a_worker_that_is_stuck_in_native_code(tmp_path):
    def deadlock():
        lock, mutex = ctypes.CDLL(None).pthread_mutex_lock, ctypes.create_string_buffer(64)
        lock(mutex), ready.set(), lock(mutex)

    context = multiprocessing.get_context("fork")
    ready = context.Event()
    with Checkpoints(tmp_path):
        (worker := context.Process(target=deadlock)).start()
        ready.wait(), time.sleep(0.05)
        os.kill(worker.pid, signal.SIGTERM), worker.join(10), worker.kill()
    assert worker.exitcode == -signal.SIGTERM


@pytest.mark.linux
def test_a_workers_own_handler_gets_a_postponed_signal_after_the_block(tmp_path):
    def work():
        assert signal.signal(signal.SIGTERM, leave := lambda *_: os._exit(7)) == signal.SIG_DFL
        assert signal.getsignal(signal.SIGTERM) is leave
        while True:
            theirs.send(theirs.recv())

    context = multiprocessing.get_context("fork")
    ours, theirs = context.Pipe()
    with Checkpoints(tmp_path):
        (worker := context.Process(target=work)).start()
        theirs.close()
        for _ in range(2):
            assert (ours.send(1), ours.recv()) == (None, 1)
            signal_from_outside(worker.pid)
        assert (ours.send(1), ours.recv()) == (None, 1)
    worker.join(10), worker.kill()
    assert worker.exitcode == 7


JOB = """
import os, signal, sys, time, torch, fastmove

torch.distributed.init_process_group("gloo")
loader = torch.utils.data.DataLoader(range(9999), num_workers=1, multiprocessing_context="fork")
with fastmove.Checkpoints(sys.argv[1], signals=[signal.SIGTERM, signal.SIGUSR1]) as checkpoints:
    for step, _ in enumerate(loader):
        if step == 1:
            os.write(1, b"running\\n")
        time.sleep(0.02)
        if checkpoints.preempted:
            time.sleep(float(sys.argv[2]))
            checkpoints.save({"w": torch.ones(1)}, 1)
            break
"""


@pytest.mark.slow
@pytest.mark.linux
@pytest.mark.processes
@pytest.mark.parametrize(("name", "save_s"), [("SIGUSR1", 0), ("SIGTERM", 32)])
def test_the_manuals_torchrun_command_lets_a_job_save(tmp_path, name, save_s):
    from torch.distributed.run import get_args_parser

    (command,) = re.findall(
        r"^torchrun (.*) train.py", (ROOT / "docs/resuming.md").read_text(), re.M
    )
    options = command.split()
    if "--shutdown-timeout" not in get_args_parser().format_help():
        options, save_s = [option for option in options if "shutdown" not in option], 0
    (tmp_path / "train.py").write_text(JOB)
    options += "--nproc-per-node=2", "--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0"
    options += "--local-addr=127.0.0.1", tmp_path / "train.py", tmp_path / "run", str(save_s)
    words = [sys.executable, "-m", "torch.distributed.run", *options]
    environment = {**os.environ, "GLOO_SOCKET_IFNAME": "lo"}
    with subprocess.Popen(words, stdout=subprocess.PIPE, env=environment) as job:
        try:
            assert [job.stdout.readline() for _ in range(2)] == [b"running\n"] * 2
            job.send_signal(getattr(signal, name))
            job.wait(200)
        finally:
            job.terminate()
    assert Checkpoints(tmp_path / "run").steps() == [1]


@pytest.mark.parametrize("name", ["SIGUSR1", "SIGINT"])
def test_other_signals_can_be_asked_for(tmp_path, name):
    number = getattr(signal, name)
    before = signal.getsignal(number), signal.getsignal(signal.SIGTERM)
    with Checkpoints(tmp_path, signals=[number]) as checkpoints:
        signal.raise_signal(number)
        assert checkpoints.preempted and signal.getsignal(signal.SIGTERM) is before[1]
    assert signal.getsignal(number) is before[0]
    with pytest.raises(ValueError, match="SIGKILL cannot be caught"):
        Checkpoints(tmp_path, signals=[signal.SIGKILL])


def test_a_worker_with_a_run_of_its_own_hears_of_the_signal(tmp_path):
    code = """
        import multiprocessing, signal

        def train():
            with fastmove.Checkpoints(sys.argv[1] + "/inner") as checkpoints:
                signal.raise_signal(signal.SIGTERM)
                sys.exit(0 if checkpoints.preempted else 1)

        with fastmove.Checkpoints(sys.argv[1]):
            worker = multiprocessing.get_context("fork").Process(target=train)
            worker.start(), worker.join()
        assert worker.exitcode == 0
    """
    python(code, tmp_path)
