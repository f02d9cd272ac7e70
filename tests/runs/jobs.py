"""Training runs in forked processes, which spares each of them the import of torch.

Call these from a new interpreter that has not computed anything.
"""

import contextlib
import datetime
import io
import itertools
import os
import pickle
import random
import signal
import tempfile
import traceback
import warnings
from pathlib import Path

import torch
import torch._dynamo  # which an optimizer would import in each child
import torch.distributed as dist

import fastmove
import fastmove.runs.sharded
from fastmove._compat import _system

KILLED = "killed"


def exit_code_of(scenario, folder, options):
    """Plays it in a child, whose output goes to a file beside the folder."""
    if pid := os.fork():
        return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
    try:
        log = os.open(folder.with_suffix(".log"), os.O_WRONLY | os.O_CREAT)
        os.dup2(log, 1), os.dup2(log, 2)
        signal.alarm(500)
        scenario(folder, **options)
    except BaseException:
        traceback.print_exc()
        os._exit(1)
    os._exit(0)


def forked(work, count=None, seconds=120):
    """Each rank's result, or KILLED. With a count they form a process group, on loopback."""
    with tempfile.TemporaryDirectory() as folder:
        children = set()
        for rank in range(count or 1):
            if not (pid := os.fork()):
                _child(work, Path(folder), rank, count, seconds)
            children.add(pid)
        codes = []
        while children:
            pid, status = os.wait()
            children.remove(pid)
            codes.append(os.waitstatus_to_exitcode(status))
            for other in children if codes[-1] else ():  # as a launcher does
                os.kill(other, signal.SIGKILL)
        if (Path(folder) / KILLED).exists():
            assert -signal.SIGKILL in codes
            return KILLED
        assert not any(codes), codes
        return [pickle.loads((Path(folder) / str(r)).read_bytes()) for r in range(count or 1)]


def _child(work, folder, rank, count, seconds):
    global _folder
    _folder = folder
    try:
        signal.alarm(200)
        torch.set_num_threads(1)
        if count:
            os.environ["GLOO_SOCKET_IFNAME"] = "lo"
            store = dist.FileStore(str(folder / "store"), count)
            timeout = datetime.timedelta(seconds=seconds)
            dist.init_process_group(
                "gloo", store=store, rank=rank, world_size=count, timeout=timeout
            )
        (folder / str(rank)).write_bytes(pickle.dumps(work()))
        if count:
            dist.barrier()
    except BaseException:
        traceback.print_exc()
        os._exit(1)
    os._exit(0)


def signal_at(place, nth, number):
    """This process signals itself at the nth call of that kind, on whichever thread makes it."""
    owner, name = {
        "backward": (torch.Tensor, "backward"),
        "write": (fastmove.transfer.media.Sink, "move"),
        "sync": (_system, "sync"),
        "rename": (os, "replace"),
        "remove": (fastmove.files.places.Place, "remove"),
    }[place]
    original, calls = getattr(owner, name), itertools.count(1)

    def counted(*args, **kwargs):
        if next(calls) == nth:
            if number == signal.SIGKILL:
                (_folder / KILLED).touch()
            os.kill(os.getpid(), number)
        return original(*args, **kwargs)

    setattr(owner, name, counted)


def through_kills(train, folder, count=None):
    """Kills `train(folder)` 20 times and preempts it once. Returns what the last run prints."""
    generator = random.Random(0)
    places = ["backward", "write", "sync", "rename", "remove"] * 4
    generator.shuffle(places)
    plans = [
        (p, generator.randint(1, 12 if p == "backward" else 3), signal.SIGKILL) for p in places
    ]
    plans.insert(10, ("backward", 2, signal.SIGTERM))
    for place, nth, number in plans:
        victim = generator.randrange(count or 1) if place in ("backward", "sync") else 0

        def work(plan=(place, nth, number), victim=victim):
            if not count or dist.get_rank() == victim:
                signal_at(*plan)
            return printed(train, folder)

        outcome = forked(work, count)
        assert (outcome == KILLED) == (number == signal.SIGKILL), (place, nth, outcome)
        if outcome != KILLED:
            assert len(set(outcome)) == 1 and "Preempted" in outcome[0], outcome
    return forked(lambda: printed(train, folder), count)


def printed(train, folder):
    warnings.filterwarnings("ignore", ".* was never finished|'set_vital' is deprecated")
    with contextlib.redirect_stdout(io.StringIO()) as output:
        train(folder)
    return output.getvalue()
