"""The default number of threads."""

import os

import pytest

from fastmove.transfer import cores

V2 = {"proc/self/cgroup": "0::/pod/box\n", "sys/fs/cgroup/pod/box/cpu.max": "max 100000\n"}
V1 = {
    "proc/self/cgroup": "5:memory:/a\n4:cpu,cpuacct:/docker/hidden\n",
    "sys/fs/cgroup/cpu,cpuacct/cpu.cfs_period_us": "100000\n",
}


@pytest.mark.parametrize(
    ("usable", "files", "environment", "expected"),
    [
        (64, {}, {}, 64),
        (64, V2, {"LOCAL_WORLD_SIZE": "8"}, 8),
        (8, V2, {"SLURM_STEP_TASKS_PER_NODE": "8(x2)"}, 8),
        (64, {**V2, "sys/fs/cgroup/pod/cpu.max": "250000 100000\n"}, {}, 3),
        (64, {**V2, "sys/fs/cgroup/cpu.max": "1600000 100000\n"}, {"MPI_LOCALNRANKS": "4"}, 4),
        (64, {**V1, "sys/fs/cgroup/cpu,cpuacct/cpu.cfs_quota_us": "50000\n"}, {}, 1),
        (64, {**V1, "sys/fs/cgroup/cpu,cpuacct/cpu.cfs_quota_us": "-1\n"}, {}, 64),
        (64, {}, {"LOCAL_WORLD_SIZE": "0"}, 64),
    ],
)
def test_quota_and_ranks(tmp_path, monkeypatch, usable, files, environment, expected):
    monkeypatch.setattr(os, "cpu_count", lambda: 64)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(usable))
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert cores.own_share(environment, tmp_path) == expected
