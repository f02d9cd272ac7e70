"""A checkpoint plugin for Lightning's Trainer and Fabric."""

from __future__ import annotations

import os
import sys
from concurrent.futures import Future
from types import FrameType
from typing import Any

from fsspec.core import url_to_fs  # type: ignore[import-untyped]
from fsspec.implementations.local import LocalFileSystem  # type: ignore[import-untyped]
from lightning.fabric.plugins import TorchCheckpointIO
from lightning.pytorch import Trainer
from lightning.pytorch.trainer.states import TrainerStatus

from .. import load, save, save_async

__all__ = ["CheckpointIO"]


class CheckpointIO(TorchCheckpointIO):
    """Writes Lightning's usual files with `fastmove.save`, or `save_async` if `background`.

    Paths that are not on a local file system are left to Lightning's own plugin.
    """

    def __init__(self, *, background: bool = False, fsync: bool = False) -> None:
        self._background = background
        self._fsync = fsync
        self._pending: list[Future[None]] = []  # saves and removals, in the order that they end
        self._process = os.getpid()

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_pending": []}

    def save_checkpoint(
        self, checkpoint: dict[str, Any], path: Any, storage_options: Any = None
    ) -> None:
        local = _local(path)
        in_background = self._background and local is not None and not _trainer_is_idle()
        self._collect(block=not in_background)
        if local is None or storage_options is not None:
            super().save_checkpoint(checkpoint, path, storage_options)
            return
        os.makedirs(os.path.dirname(local), exist_ok=True)
        if in_background:
            self._pending.append(save_async(checkpoint, local, fsync=self._fsync))
        else:
            save(checkpoint, local, fsync=self._fsync)

    def load_checkpoint(
        self, path: Any, map_location: Any = "cpu", weights_only: bool | None = None
    ) -> dict[str, Any]:
        self.wait()
        local = _local(path)
        if local is None:
            return super().load_checkpoint(path, map_location, weights_only)  # type: ignore[arg-type]
        return load(local, map_location, weights_only=weights_only)

    def remove_checkpoint(self, path: Any) -> None:
        """Removes the file once the pending saves, which supersede it, have succeeded."""
        local = _local(path)
        self._collect(block=local is None)
        remove = super().remove_checkpoint
        if not self._pending:
            remove(path)
            return
        earlier = list(self._pending)
        removal: Future[None] = Future()

        def finish(_: object) -> None:
            try:
                # Through the base class, so that a failure still counts as unreported.
                if not any(Future.exception(future) for future in earlier):
                    remove(local)  # type: ignore[arg-type]
                removal.set_result(None)
            except BaseException as error:
                removal.set_exception(error)

        self._pending.append(removal)
        earlier[-1].add_done_callback(finish)  # the saving thread runs it before any later save

    def wait(self) -> None:
        """Blocks until the background saves are on disk, and raises the first that failed."""
        self._collect(block=True)

    def teardown(self) -> None:
        self.wait()

    def _collect(self, block: bool) -> None:
        if self._process != os.getpid():  # the parent's saves never end in a forked child
            self._process, self._pending = os.getpid(), []
        if block:
            for future in self._pending:
                Future.exception(future)
        while self._pending and self._pending[0].done():
            self._pending.pop(0).result()


def _local(path: Any) -> str | None:
    """The absolute path that Lightning would use, if it is on a local file system."""
    filesystem, name = url_to_fs(str(path))
    return name if isinstance(filesystem, LocalFileSystem) else None


def _trainer_is_idle() -> bool:
    """Whether the caller is `Trainer.save_checkpoint`, outside `fit` and its kin.

    No teardown follows such a save, and a `load_from_checkpoint` on the next line would read the
    file's previous contents. Plugins are not given their trainer, so it is found on the stack.
    """
    frame: FrameType | None = sys._getframe()
    while frame is not None and frame.f_code is not Trainer.save_checkpoint.__code__:
        frame = frame.f_back
    return frame is not None and frame.f_locals["self"].state.status != TrainerStatus.RUNNING
