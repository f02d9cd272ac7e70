"""Everything that is measured, in heats: lists of contenders that are timed side by side."""

from ..plans import (
    BUFFER_JOBS,
    COLD,
    DROP_IN_JOBS,
    DTYPE,
    FROM_S3,
    FSYNC,
    INTO,
    SELECT,
    STEP_JOBS,
    TUNING_JOBS,
)
from . import buffers, drop_in, files, loading, memory, snapshots, steps, storage, tuning

# The jobs that a heat has rows for, and the function that builds it.
HEATS = {
    ("dumps", "loads"): memory.contenders,
    DROP_IN_JOBS: drop_in.contenders,
    ("save", "load", "stall"): files.contenders,
    ("snapshot", "restore", "stall"): snapshots.contenders,
    STEP_JOBS: steps.contenders,
    TUNING_JOBS: tuning.contenders,
    (SELECT,): loading.select,
    (DTYPE,): loading.dtype,
    (INTO,): loading.into,
    BUFFER_JOBS: buffers.contenders,
    (FSYNC, COLD): storage.disk,
    (FROM_S3,): storage.s3,
}
# This heat has no target for growth, so it gets no tenth of a workload.
WHOLE_ONLY = storage.disk
# These workloads exist for one heat each.
SOLE_HEAT = {"roots": drop_in.contenders, "buffers": buffers.contenders}
