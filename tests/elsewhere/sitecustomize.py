"""Takes away from fastmove what Windows or macOS lack, in every interpreter that has this folder on
its PYTHONPATH. The tests, torch and the standard library keep all of it.

It shows that the package does not need those features. It is no test of either system.
"""

import builtins
import contextlib
import errno
import mmap
import os
import signal
import sys

_LINUX_PATHS = ("/proc", "/sys")
_UNIX_MODULES = ("fcntl", "grp", "pwd", "resource", "termios")
_UNIX_NAMES = """
    O_CLOEXEC O_DIRECT O_DIRECTORY O_NOFOLLOW O_NONBLOCK O_PATH O_TMPFILE chown copy_file_range
    fchmod fchown fdatasync fork fstatvfs geteuid getuid getxattr listxattr memfd_create
    posix_fadvise posix_fallocate pread preadv pwrite pwritev readv register_at_fork
    sched_getaffinity sendfile setxattr statvfs sysconf uname writev
    MAP_PRIVATE MAP_SHARED PROT_READ PROT_WRITE SIGKILL SIGPIPE pthread_sigmask
""".split()  # noqa: SIM905


class Without:
    """A module with fewer names, and some changed. What a test patches in it shows through."""

    def __init__(self, module, **changed):
        vars(self).update(changed, _module=module)

    def __getattr__(self, name):
        if name in _UNIX_NAMES:
            raise AttributeError(f"module {self._module.__name__!r} has no attribute {name!r}")
        return getattr(self._module, name)


def _is_open(path):
    held = set()
    for number in os.listdir("/proc/self/fd") if os.path.exists(path) else ():
        with contextlib.suppress(OSError):
            held.add(os.readlink(f"/proc/self/fd/{number}"))
    return os.path.realpath(path) in held


def _unless_open(name):
    def call(*paths):
        if any(map(_is_open, paths)):
            raise PermissionError(errno.EACCES, "the file is open", paths[-1])
        return getattr(os, name)(*paths)

    return call


def _open(path, flags, mode=0o777):
    if os.path.isdir(path):
        raise PermissionError(errno.EACCES, "a folder has no descriptor", path)
    return os.open(path, flags, mode)


def _outside_linux(name):
    return lambda path: not str(path).startswith(_LINUX_PATHS) and getattr(os.path, name)(path)


def _kill(pid, number):
    raise AssertionError("on Windows every signal interrupts or ends the process")


_STAND_INS = {
    "os": Without(
        os,
        **{name: _unless_open(name) for name in ("remove", "rename", "replace", "unlink")},
        path=Without(os.path, **{name: _outside_linux(name) for name in ("exists", "isdir")}),
        open=_open,
        kill=_kill,
        link=lambda source, target: os.link(source, target),
        supports_effective_ids=set(),
        supports_fd=set(),
    ),
    "mmap": Without(mmap),
    "signal": Without(signal),
}


def _is_ours(names):
    return (names or {}).get("__name__", "").partition(".")[0] == "fastmove"


def _import_without_linux(
    name, globals=None, locals=None, fromlist=(), level=0, *, usual=builtins.__import__
):
    if not level and _is_ours(globals):
        if name in _UNIX_MODULES:
            raise ModuleNotFoundError(f"No module named {name!r}")
        if name in _STAND_INS:
            return _STAND_INS[name]
    return usual(name, globals, locals, fromlist, level)


def _audit(event, arguments):
    if event == "open" and str(arguments[0]).startswith(_LINUX_PATHS):
        frame = sys._getframe(1)
        while frame.f_globals.get("__name__", "").startswith("pathlib"):
            frame = frame.f_back
        if _is_ours(frame.f_globals):
            raise FileNotFoundError(errno.ENOENT, "no such file", arguments[0])


builtins.__import__ = _import_without_linux
sys.addaudithook(_audit)
