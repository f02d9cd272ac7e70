"""Raising an error, or running a handler, at a chosen point of the Python code in a block."""

import dis
import linecache
import sys

# With the import hook of tests/elsewhere, whose errors a pickler would replace.
_SHIELDED = ("__del__", "remove", "_remove", "_import_without_linux")


class Interrupting:
    """Counts the lines, calls and returns below the block, and calls `action` at number `point`."""

    def __init__(self, point=0, action=None):
        self.points, self._point, self._action = 0, point, action

    def __enter__(self):
        # A finalizer that is interrupted ends the tracing. If the collector ran it just before a
        # trace call, CPython 3.11 still makes that call, so the function has to outlive it.
        self._trace = self._trace
        sys.settrace(self._trace)
        return self

    def __exit__(self, *exception):
        sys.settrace(None)

    def _trace(self, frame, event, argument):
        self.points += 1
        if 0 < self._point <= self.points and not _is_shielded(frame, event):
            self._point = 0
            self._action()
        return self._trace


def raising(error):
    def action():
        raise error

    return action


def _is_shielded(frame, event):
    """No signal arrives on a `try:`, or between a `with` and its exit. Finalizers cannot raise.

    Nor does one arrive as an `except` ends, where an error would leave the old one in `exc_info`.
    """
    if frame.f_code.co_code[frame.f_lasti] == dis.opmap["POP_EXCEPT"]:
        return True
    line = linecache.getline(frame.f_code.co_filename, frame.f_lineno or 0)
    in_with = event == "line" and line.split()[:1] in (["with"], ["try:"])
    if in_with or event == "exception" or frame.f_code.co_filename == __file__:
        return True
    while frame is not None and frame.f_code.co_name not in _SHIELDED:
        frame = frame.f_back
    return frame is not None
