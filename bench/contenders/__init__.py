"""Everything that is measured, in heats: lists of contenders that are timed side by side."""

from . import files, memory, snapshots

# The jobs that a heat has rows for, and the function that builds it.
HEATS = {
    ("dumps", "loads"): memory.contenders,
    ("save", "load", "stall"): files.contenders,
    ("snapshot", "restore", "stall"): snapshots.contenders,
}
