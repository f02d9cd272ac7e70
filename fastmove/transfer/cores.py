"""How many cores and how much memory this process can count on."""

from __future__ import annotations

import contextlib
import math
import os
import re
from collections.abc import Iterator, Mapping
from pathlib import Path

from .._compat import _system

# How torchrun, Open MPI, MPICH and Slurm tell a process the number of ranks on its machine.
_RANKS = ("LOCAL_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_SIZE", "MPI_LOCALNRANKS")
_RANKS_IN_SLURM = "SLURM_STEP_TASKS_PER_NODE"  # such as "8(x2)"


def own_share(environment: Mapping[str, str], root: Path = Path("/")) -> int:
    """This rank's share of the machine's cores. If a launcher has bound each rank to cores of
    its own, it has shared them out already."""
    usable, machine = _system.usable_cores(), os.cpu_count() or 1
    given = (re.match(r"[1-9]\d*", environment.get(n, "")) for n in (*_RANKS, _RANKS_IN_SLURM))
    ranks = next((int(match[0]) for match in given if match), 1)
    shared = usable if usable * ranks <= machine else usable / ranks
    return max(1, math.ceil(min(shared, _quota(root) / ranks)))


def memory_bytes(root: Path = Path("/")) -> float:
    """The machine's memory, or the limit of a cgroup, which counts its page cache too."""
    limits = _limits(root, "memory", ["memory.limit_in_bytes"], ["memory.max"])
    return min([_system.memory_bytes(), *(n for (n,) in limits)])


def _quota(root: Path) -> float:
    limits = _limits(root, "cpu", ["cpu.cfs_quota_us", "cpu.cfs_period_us"], ["cpu.max"])
    return min((quota / period for quota, period in limits if quota > 0), default=math.inf)


def _limits(root: Path, kind: str, old: list[str], new: list[str]) -> Iterator[list[int]]:
    """The numbers in the files of this process's cgroup and those above it, in either version."""
    lines = []
    with contextlib.suppress(OSError):
        lines = (root / "proc/self/cgroup").read_text().splitlines()
    for _, controllers, name in (line.split(":", 2) for line in lines):
        if controllers and kind not in controllers.split(","):
            continue
        own = Path(name.lstrip("/"))
        for group in (own, *own.parents):  # in a container, only the top may be visible
            folder = root / "sys/fs/cgroup" / controllers / group
            with contextlib.suppress(OSError, ValueError):  # no limit is "max" or -1
                texts = ((folder / file).read_text() for file in (old if controllers else new))
                yield list(map(int, " ".join(texts).split()))
