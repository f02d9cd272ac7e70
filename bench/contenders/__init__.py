"""Everything that is measured, in heats: lists of contenders that are timed side by side."""

from . import (
    any_checkpoint,
    batching,
    drop_in,
    files,
    host,
    loading,
    memory,
    processes,
    snapshots,
    steps,
)

# Each takes a workload and a folder for files. plans.py says which workloads each one gets.
HEATS = {
    "bytes": memory.contenders,
    "files": files.contenders,
    "disk": files.disk,
    "first": files.first,
    "module": drop_in.contenders,
    "snapshot": snapshots.contenders,
    "run-stall": snapshots.run_stall,
    "step": steps.contenders,
    "select": loading.select,
    "dtype": loading.dtype,
    "into": loading.into,
    "dcp": any_checkpoint.folder,
    "diff": any_checkpoint.diff,
    "hand-over": processes.hand_over,
    "broadcast": processes.broadcast,
    "batching": batching.contenders,
    "copy-paths": batching.copy_paths,
    "host-module": host.module,
    "host-load": host.load,
    "host-safetensors": host.safetensors,
    "host-snapshot": host.snapshot,
    "host-restore": host.restore,
}
