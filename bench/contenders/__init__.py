"""Everything that is measured, in heats: lists of contenders that are timed side by side."""

from ..plans import DROP_IN_JOBS, STEP_JOBS, TUNING_JOBS
from . import drop_in, files, memory, snapshots, steps, tuning

# The jobs that a heat has rows for, and the function that builds it.
HEATS = {
    ("dumps", "loads"): memory.contenders,
    DROP_IN_JOBS: drop_in.contenders,
    ("save", "load", "stall"): files.contenders,
    ("snapshot", "restore", "stall"): snapshots.contenders,
    STEP_JOBS: steps.contenders,
    TUNING_JOBS: tuning.contenders,
}
