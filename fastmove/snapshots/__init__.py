"""Capturing an object as it is now, to restore it, save it or hand it over later."""

from .capturing import Snapshot, save_async, snapshot

__all__ = ["Snapshot", "save_async", "snapshot"]

# Stored pickles name them here.
Snapshot.__module__ = save_async.__module__ = snapshot.__module__ = __name__
