import multiprocessing
import os
import signal
import subprocess
import sys
import time

import pytest

from fastmove import Checkpoints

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
