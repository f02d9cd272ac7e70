"""Every wait for a background save ends. Each case has a process, which a hang costs its life."""

import textwrap
import threading

import pytest

import fastmove

from ..support import python

PRELUDE = """
import faulthandler, multiprocessing, signal, threading, time
from tests.interrupting import Interrupting
faulthandler.dump_traceback_later(100, exit=True)
os.chdir(sys.argv[1])
def slowly(path, seconds):
    return fastmove.save_async(1, path, progress=lambda done, _: time.sleep(seconds * bool(done)))
"""


def run(code, folder, **options):
    return python(PRELUDE + textwrap.dedent(code), folder, **options)


@pytest.mark.processes
def test_every_waiter_wakes(tmp_path):
    code = """
        # A handler that outlasts the wait which it has interrupted, and takes its wake-up.
        signal.signal(signal.SIGALRM, lambda *_: fastmove.save(2, "a"))
        slowly("a", 0.2)
        signal.setitimer(signal.ITIMER_REAL, 0.03)
        fastmove.save(3, "a")

        for _ in range(10):
            slowly("a", 0.045)
            threads = [threading.Thread(target=fastmove.load, args=("a",)) for _ in range(4)]
            [thread.start() for thread in threads], [thread.join() for thread in threads]

        # A handler at each point of a future's methods, some of which hold the future's lock.
        waits = lambda: fastmove.save(2, "b"), lambda: second.result(), lambda: first.result()
        for inner in waits:
            for point in range(1, 60, 2):
                first, second = slowly("a", 0.005), slowly("b", 0)
                with Interrupting(point, inner):
                    first.result()
                second.result()
    """
    run(code, tmp_path)


@pytest.mark.processes
@pytest.mark.parametrize("in_a_worker", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_an_interrupt_at_exit_names_the_saves_that_it_has_cost(tmp_path, in_a_worker):
    code = f"""
        def work():
            def interrupt():
                time.sleep(0.5)
                os.kill(os.getpid(), signal.SIGINT)
                time.sleep(0.5)
                os.kill(os.getpid(), signal.SIGKILL)
            signal.signal(signal.SIGINT, signal.default_int_handler)
            slowly("done.pt", 0).result(), slowly("first.pt", 50), slowly("second.pt", 0)
            threading.Thread(target=interrupt, daemon=True).start()
        faulthandler.cancel_dump_traceback_later()
        worker = multiprocessing.get_context("fork").Process(target=work)
        worker.start() if {in_a_worker} else work()
    """
    errors = run(code, tmp_path, check=False).stderr
    lost = [line for line in errors.splitlines() if "save is lost" in line]
    assert len(lost) == 2 and "first.pt" in lost[0] and "second.pt" in lost[1], errors


def test_a_callback_may_wait_for_a_later_save_and_a_write_is_told_that_it_cannot(tmp_path):
    queued, later, seen = threading.Event(), [], []

    def wait_for_the_later(*_):
        queued.wait()
        try:
            seen.append(later[0].result())
        except RuntimeError as error:
            seen.append(str(error))

    first = fastmove.save_async(1, tmp_path / "a", progress=wait_for_the_later)
    first.add_done_callback(wait_for_the_later)
    later.append(fastmove.save_async(2, tmp_path / "b"))
    queued.set()
    fastmove.save_async(3, tmp_path / "c").result(60)
    assert "add_done_callback" in seen[0] and seen[-1] is None
