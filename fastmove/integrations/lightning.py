"""A checkpoint plugin for Lightning's Trainer and Fabric."""

from __future__ import annotations

import contextlib
import importlib.util
import os
import posixpath
import sys
import traceback
from concurrent import futures
from concurrent.futures import Future
from typing import Any

from fsspec.core import url_to_fs
from fsspec.implementations.local import LocalFileSystem

from .. import load, save, save_async

__all__ = ["CheckpointIO"]

# `lightning` and `pytorch_lightning` are two copies of the code, and each wants its own base class.
_BASES: list[Any] = [
    importlib.import_module(f"{package}.plugins").TorchCheckpointIO
    for package in ("lightning.fabric", "lightning_fabric")
    if importlib.util.find_spec(package.partition(".")[0])
]
if not _BASES:
    raise ModuleNotFoundError("Install lightning or pytorch-lightning first.", name="lightning")
_TRAINERS = ("lightning.pytorch.trainer.trainer", "pytorch_lightning.trainer.trainer")


class CheckpointIO(*_BASES):  # type: ignore[misc]
    """Writes Lightning's usual files with `fastmove.save`, or `save_async` if `background`.

    Lightning removes old checkpoints after a save, so a power cut must not take the new one too.
    It is therefore synced, unless `fsync` is False. `storage_options` are for a URL's back end.
    """

    def __init__(
        self,
        *,
        background: bool = False,
        fsync: bool | None = None,
        storage_options: dict[str, Any] | None = None,
    ) -> None:
        self._background = background
        self._fsync, self._options = fsync, storage_options
        self._pending: list[Future[None]] = []  # saves and removals, in the order that they end
        self._process = os.getpid()

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_pending": []}

    def save_checkpoint(
        self, checkpoint: dict[str, Any], path: Any, storage_options: Any = None
    ) -> None:
        options = storage_options or self._options
        filesystem, name, target = _resolved(path, options)
        if storage_options is not None and isinstance(filesystem, LocalFileSystem):
            raise TypeError(f"storage_options are for URLs, and {name} is a local path")
        is_link = isinstance(filesystem, LocalFileSystem) and os.path.islink(name)
        in_background = self._background and not is_link and not _trainer_is_idle()
        self._collect(block=not in_background)
        if not filesystem.async_impl:  # an object store has no folders
            filesystem.makedirs(posixpath.dirname(name), exist_ok=True)
        fsync = self._fsync is not False
        how: dict[str, Any] = {"fsync": fsync, "storage_options": options}
        if in_background:
            self._pending.append(save_async(checkpoint, target, **how))
        elif is_link:
            _replace_link(checkpoint, name, fsync)
        else:
            save(checkpoint, target, **how)

    def load_checkpoint(
        self, path: Any, map_location: Any = "cpu", weights_only: bool | None = None
    ) -> dict[str, Any]:
        self.wait()
        target, options = _resolved(path, self._options)[2], self._options
        return load(target, map_location, weights_only=weights_only, storage_options=options)

    def remove_checkpoint(self, path: Any) -> None:
        """Removes the file once the pending saves, which supersede it, have succeeded."""
        filesystem, name, _ = _resolved(path, self._options)
        self._collect(block=False)

        def remove() -> None:
            if filesystem.exists(name):
                filesystem.rm(name, recursive=True)

        if not self._pending:
            remove()
            return
        earlier = list(self._pending)
        removal: Future[None] = Future()

        def finish(_: object) -> None:
            try:
                # Through the base class, so that a failure still counts as unreported.
                if not any(Future.exception(future) for future in earlier):
                    remove()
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
        """Forgets the saves and removals that have ended, and raises the first that failed."""
        if self._process != os.getpid():  # the parent's saves never end in a forked child
            self._process, self._pending = os.getpid(), []
        if block:
            for future in self._pending:
                while not future.done():  # in turns, since a signal handler can take a wake-up
                    with contextlib.suppress(futures.TimeoutError):
                        Future.exception(future, 0.05)
        while self._pending and self._pending[0].done():
            self._pending.pop(0).result()


def _resolved(path: Any, options: dict[str, Any] | None) -> tuple[Any, str, str]:
    """The file system that Lightning would use, the name in it, and the absolute path or URL."""
    filesystem, name = url_to_fs(str(path), **(options or {}))
    return filesystem, name, name if isinstance(filesystem, LocalFileSystem) else str(path)


def _replace_link(checkpoint: dict[str, Any], link: str, fsync: bool) -> None:
    """`save` follows a link, but the one that `save_last="link"` leaves leads to the best
    checkpoint. So the link itself is replaced, as Lightning's own plugin does."""
    folder, name = os.path.split(link)
    save(checkpoint, finished := os.path.join(folder, f".{name}.new"), fsync=fsync)
    os.replace(finished, link)


def _trainer_is_idle() -> bool:
    """Whether the caller is `Trainer.save_checkpoint`, outside `fit` and its kin.

    No teardown follows such a save, and a `load_from_checkpoint` on the next line would read the
    file's previous contents. Plugins are not given their trainer, so it is found on the stack.
    """
    for frame, _ in traceback.walk_stack(sys._getframe()):
        if (
            frame.f_code.co_name == "save_checkpoint"
            and frame.f_globals.get("__name__") in _TRAINERS
        ):
            return bool(frame.f_locals["self"].state.status != "running")
    return False
