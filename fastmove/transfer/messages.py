"""Sending a descriptor through multiprocessing, and taking it back if nobody can read the message.

multiprocessing keeps a duplicate in the sender until a receiver asks for it, which may be never.
So each message is noted with its channel, which is dead once no process has the end that reads.
Holding our own end would keep the reader from seeing the channel close, so neither end is held.

A reducer is not told the channel, and finds it on the stack. Where that fails, or the kernel does
not answer, the descriptor stays.
"""

from __future__ import annotations

import contextlib
import errno
import io
import os
import pickle
import select
import socket
import stat
import struct
import sys
import weakref
from collections.abc import Callable
from multiprocessing import reduction, resource_sharer
from types import FrameType
from typing import Any

from .._compat import _system

# multiprocessing's functions that pickle a message and send it, and the connection in their locals.
_SENDERS: dict[tuple[str, str], Callable[[Any], Any]] = {
    ("multiprocessing.connection", "send"): lambda names: names["self"],
    ("multiprocessing.queues", "put"): lambda names: names["self"]._writer,
    ("multiprocessing.queues", "_feed"): lambda names: names["send_bytes"].__self__,
}
# From Linux's sock_diag.h and unix_diag.h.
_NETLINK_SOCK_DIAG, _SOCK_DIAG_BY_FAMILY, _UDIAG_SHOW_PEER, _UNIX_DIAG_PEER = 4, 20, 4, 2
_REQUEST = struct.Struct("=IHH8xB3xiIIq")
_REPLY = struct.Struct("=4xH10xi14xHI")  # its type, an error, and the first attribute's type, value


def _peer_of(inode: int) -> int:
    """The inode of a Unix socket's other end, or 0. Raises FileNotFoundError if it is closed."""
    query = socket.AF_UNIX, -1, inode, _UDIAG_SHOW_PEER, -1  # in any state, and with any cookie
    with socket.socket(socket.AF_NETLINK, socket.SOCK_RAW, _NETLINK_SOCK_DIAG) as kernel:
        kernel.send(_REQUEST.pack(_REQUEST.size, _SOCK_DIAG_BY_FAMILY, 1, *query))
        reply = kernel.recv(1024, socket.MSG_DONTWAIT).ljust(_REPLY.size, b"\0")
    kind, error, attribute, peer = _REPLY.unpack_from(reply)
    if kind != _SOCK_DIAG_BY_FAMILY:
        raise OSError(-error, os.strerror(-error))
    return peer if attribute == _UNIX_DIAG_PEER else 0


def _has_hung_up(descriptor: int) -> bool:
    (poll := select.poll()).register(descriptor, 0)
    return bool(poll.poll(0))


class _Channel:
    """A pipe or a Unix socket, given by the end that writes. Raises OSError for anything else."""

    def __init__(self, descriptor: int) -> None:
        status, self._pipe, self._peer = os.fstat(descriptor), "", 0
        if stat.S_ISFIFO(status.st_mode):
            handle = os.open(f"{_system.OWN_DESCRIPTORS}/{descriptor}", os.O_PATH)  # neither end
            weakref.finalize(self, os.close, handle)
            self._pipe = f"{_system.OWN_DESCRIPTORS}/{handle}"
        elif peer := _peer_of(status.st_ino):
            _peer_of(peer)  # which must be visible now, if its absence is to mean anything
            self._peer = peer
        elif not _has_hung_up(descriptor):
            raise OSError(errno.ENOTCONN, "the connection has not been accepted yet")

    def is_dead(self) -> bool:
        try:
            if self._pipe:
                with open(os.open(self._pipe, os.O_WRONLY | os.O_NONBLOCK), "wb", 0) as end:
                    return _has_hung_up(end.fileno())
            if self._peer:
                _peer_of(self._peer)
        except OSError as error:
            return error.errno == errno.ENOENT and not self._pipe
        return not self._peer


_channels: weakref.WeakValueDictionary[tuple[int, int], _Channel] = weakref.WeakValueDictionary()
_unread: dict[int, _Channel] = {}  # by the key under which multiprocessing keeps the duplicate


def _pickling_frame() -> FrameType | None:
    """That of multiprocessing's `dumps`, if this thread is inside it."""
    frame: FrameType | None = sys._getframe()
    while frame and frame.f_globals is not vars(reduction):
        frame = frame.f_back
    return frame


def _local(frame: FrameType, find: Callable[[Any], Any]) -> Any:
    names = frame.f_locals
    try:
        return find(names)
    finally:
        if type(names) is dict:  # up to Python 3.12 a copy, which would keep the message alive
            names.clear()


def _channel_of(sender: FrameType) -> _Channel | None:
    """Where the message that this frame is sending will go."""
    if not (find := _SENDERS.get((sender.f_globals.get("__name__", ""), sender.f_code.co_name))):
        return None
    try:
        status = os.fstat(descriptor := _local(sender, find).fileno())
        key = status.st_dev, status.st_ino
        return _channels.get(key) or _channels.setdefault(key, _Channel(descriptor))
    except (OSError, LookupError, AttributeError):
        return None


def attach(descriptor: int) -> Any:
    """For multiprocessing's pickler: what the receiver's `detach()` gets a duplicate from."""
    release_unreadable()
    handle: Any = reduction.DupFd(descriptor)  # which Windows does not have
    if hasattr(handle, "_id") and (frame := _pickling_frame()):
        if channel := frame.f_back and _channel_of(frame.f_back):
            _unread[handle._id[1]] = channel
        if output := _local(frame, lambda names: names.get("buf")):
            # The pickler's memo has the handle, which so goes when the pickler has finished.
            weakref.finalize(handle, _release_if_unfinished, handle._id[1], output).atexit = False
    return handle


def _release_if_unfinished(key: int, output: io.BytesIO) -> None:
    """A message whose pickling has failed further on is never sent."""
    if bytes(output.getbuffer()[-1:]) != pickle.STOP:
        _release(key)


def _release(key: int) -> None:
    with contextlib.suppress(KeyError):  # it has been read
        _, close = _duplicates().pop(key)
        close()


def _duplicates() -> dict[int, Any]:
    return resource_sharer._resource_sharer._cache  # type: ignore[attr-defined]


def release_unreadable() -> None:
    unread = _unread.copy()
    dead = {channel for channel in set(unread.values()) if channel.is_dead()}
    for key, channel in unread.items():
        if channel in dead:
            _release(key)
        if key not in _duplicates():
            _unread.pop(key, None)


_system.at_fork(after_in_child=_unread.clear)
