"""Everything that is measured, in heats: lists of contenders that are timed side by side."""

from . import (
    batching,
    buffers,
    drop_in,
    files,
    growth,
    hugging_face,
    loading,
    memory,
    processes,
    snapshots,
    steps,
    storage,
    tuning,
)

# Each takes a workload and a folder for files. plans.py says which workloads each one gets.
HEATS = {
    "bytes": memory.contenders,
    "files": files.contenders,
    "module": drop_in.contenders,
    "snapshot": snapshots.contenders,
    "select": loading.select,
    "dtype": loading.dtype,
    "into": loading.into,
    "read-side": loading.read_side,
    "kept": loading.kept,
    "disk": storage.disk,
    "readers": storage.readers,
    "overwrite": storage.overwrite,
    "s3": storage.s3,
    "hand-over": processes.hand_over,
    "broadcast": processes.broadcast,
    "growth": growth.contenders,
    "buffers": buffers.contenders,
    "pretrained": hugging_face.pretrained,
    "libraries": hugging_face.checkpoints,
    "batching": batching.contenders,
    "tuning": tuning.contenders,
    "copy-paths": tuning.copy_paths,
    "step": steps.contenders,
}
