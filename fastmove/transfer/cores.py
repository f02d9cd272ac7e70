"""How many cores this process can count on."""

from __future__ import annotations

import contextlib
import math
import os
import re
from collections.abc import Mapping
from pathlib import Path

# How torchrun, Open MPI, MPICH and Slurm tell a process the number of ranks on its machine.
_RANKS = ("LOCAL_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_SIZE", "MPI_LOCALNRANKS")
_RANKS_IN_SLURM = "SLURM_STEP_TASKS_PER_NODE"  # such as "8(x2)"


def own_share(environment: Mapping[str, str], root: Path = Path("/")) -> int:
    """A launcher that binds each rank to cores of its own has shared them out already."""
    usable, machine = len(os.sched_getaffinity(0)), os.cpu_count() or 1
    given = (re.match(r"[1-9]\d*", environment.get(n, "")) for n in (*_RANKS, _RANKS_IN_SLURM))
    ranks = next((int(match[0]) for match in given if match), 1)
    shared = usable if usable * ranks <= machine else usable / ranks
    return max(1, math.ceil(min(shared, _quota(root) / ranks)))


def _quota(root: Path) -> float:
    """The least number of cores that this process's cgroup, or one above it, may keep busy."""
    least, lines = math.inf, []
    with contextlib.suppress(OSError):
        lines = (root / "proc/self/cgroup").read_text().splitlines()
    for _, controllers, name in (line.split(":", 2) for line in lines):
        if controllers and "cpu" not in controllers.split(","):
            continue
        files = ("cpu.cfs_quota_us", "cpu.cfs_period_us") if controllers else ("cpu.max",)
        own = Path(name.lstrip("/"))
        for group in (own, *own.parents):  # in a container, only the top may be visible
            folder = root / "sys/fs/cgroup" / controllers / group
            with contextlib.suppress(OSError, ValueError):  # no limit is "max" or -1
                quota, period = map(int, " ".join((folder / f).read_text() for f in files).split())
                least = min(least, quota / period) if quota > 0 else least
    return least
