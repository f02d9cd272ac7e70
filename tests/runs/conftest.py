import errno
import os

import fsspec
import pytest
import torch.distributed as dist

from fastmove import Checkpoints


@pytest.fixture(params=["local", "url", "no rename"])
def folder(request, tmp_path, monkeypatch):
    def refuse(*_):
        raise OSError(errno.ENOSYS, "no rename")

    if request.param == "no rename":
        monkeypatch.setattr(os, "replace", refuse)
    yield f"memory://{tmp_path.name}/run" if request.param == "url" else tmp_path / "new" / "run"
    fsspec.filesystem("memory").store.clear()


@pytest.fixture
def join():
    """Starts a process group of one rank."""
    yield lambda: dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    if dist.is_initialized():
        dist.destroy_process_group()


def resumed(folder, saved, fresh, **how):
    with Checkpoints(folder) as checkpoints:
        checkpoints.save(saved, 1)
    assert Checkpoints(folder).restore(fresh, **how) == 1
    return fresh


@pytest.fixture(params=["file", "sharded"])
def run(request, tmp_path, join):
    if request.param == "sharded":
        join()
    return lambda saved, fresh, **how: resumed(tmp_path, saved, fresh, **how)
