"""What each mode runs, and how often."""

from __future__ import annotations

from dataclasses import dataclass
from itertools import product

DROP_IN_JOBS = ("plain-dumps", "plain-dump", "plain-loads")
STEP_JOBS = ("step", "step-host")
TUNING_JOBS = ("tune-dumps", "tune-loads")
QUICK_JOBS = ("dumps", "loads", "save", "load", "snapshot", "restore", "stall", "copy", "memory")
QUICK_JOBS += DROP_IN_JOBS + STEP_JOBS + TUNING_JOBS
SELECT, DTYPE, INTO = LOAD_JOBS = ("load-select", "load-dtype", "load-into")
BUFFER_JOBS = ("buffer-stall", "buffer-save", "buffer-dump")
COLD, FSYNC, FROM_S3 = STORAGE_JOBS = ("load-cold", "save-fsync", "load-s3")
JOBS = QUICK_JOBS + LOAD_JOBS + BUFFER_JOBS + STORAGE_JOBS

MAIN = ("gpt2", "mixed", "small")
WITH_TENSORS = (*MAIN, "resnet50", "trainer", "one")
DROP_IN = (*MAIN, "roots")
HEADLINE = (*WITH_TENSORS, "extras")
HEADLINE_JOBS = ("dumps", "loads", "save", "load", "plain-dumps", "plain-loads")
COMMON = (*HEADLINE, "plain", "plain-bytes", "roots", "buffers")
LOADING = ("gpt2", "small")
ON_DISK = ("gpt2", "5gb")
ON_S3 = ("gpt2", "mixed")
GROWTH = ("5gb", "100k")
TENTH = ", a tenth"  # ends the name of a contender that gets a tenth of a growth workload
NOT_ATOMIC = "fastmove, atomic off"
BUFFER_KINDS = ("tensor", "NumPy array", "bytes")
SIMULATED = ("mixed", "small", "module-1k", "1gib")
VERY_SLOW_S = 10


@dataclass(frozen=True)
class Plan:
    mode: str
    cpu: tuple[str, ...]
    gpu: tuple[str, ...]
    rounds: int
    least_rounds: int
    budget_s: float
    sweep_counts: tuple[int, ...]
    sweep_bytes: tuple[int, ...]
    simulated: tuple[str, ...] = SIMULATED
    jobs: tuple[str, ...] = JOBS
    footprint: bool = False
    processes: int = 1  # in which the headline rows are measured
    shrink: int = 1
    omit: tuple[tuple[str, str], ...] = ()  # workloads and contenders that take too long

    def is_enough(self, warm_calls: int, spent_s: float, role: str) -> bool:
        """Whether a contender that has used `spent_s` on a workload stops before `rounds`."""
        if spent_s > VERY_SLOW_S and warm_calls >= 2:
            return True
        # A peer is in one ratio. fastmove and the limits are in many, so they get longer.
        budget_s = self.budget_s * (1 if role == "peer" else 3)
        return spent_s > budget_s and warm_calls >= self.least_rounds


PLANS = {
    "quick": Plan(
        "quick",
        cpu=(*MAIN, "one"),
        gpu=(*MAIN, "one"),
        rounds=5,
        least_rounds=1,
        budget_s=0.5,
        sweep_counts=(1, 10, 100, 1000),
        sweep_bytes=(4 << 10, 64 << 10, 1 << 20),
        simulated=("small", "module-1k"),
        jobs=QUICK_JOBS,
        omit=tuple(product(("gpt2", "small"), ("tensorizer", "pickle 4", "torch, CRC off"))),
    ),
    "full": Plan(
        "full",
        cpu=COMMON + GROWTH,
        gpu=(*WITH_TENSORS, "7b"),
        rounds=9,
        least_rounds=3,
        budget_s=1.0,
        sweep_counts=(1, 10, 100, 1000, 10_000),
        sweep_bytes=(256, 4 << 10, 64 << 10, 1 << 20, 16 << 20),
        footprint=True,
        processes=3,
    ),
    "smoke": Plan(
        "smoke",
        cpu=COMMON + GROWTH,
        gpu=(*WITH_TENSORS, "7b"),
        rounds=1,
        least_rounds=1,
        budget_s=0,
        sweep_counts=(1, 10),
        sweep_bytes=(4 << 10,),
        footprint=True,
        processes=2,
        shrink=1000,
    ),
}


@dataclass(frozen=True)
class Selection:
    """Filters from the command line. An empty one passes everything."""

    workloads: tuple[str, ...] = ()
    jobs: tuple[str, ...] = ()
    contenders: tuple[str, ...] = ()

    def has_workload(self, name: str) -> bool:
        return not self.workloads or name in self.workloads

    def has_job(self, job: str | None) -> bool:
        return job is not None and (not self.jobs or job in self.jobs)

    def has_heat(self, jobs: tuple[str, ...], plan: Plan) -> bool:
        return any(job in plan.jobs and self.has_job(job) for job in jobs)

    def has_contender(self, name: str) -> bool:
        return not self.contenders or any(part in name for part in self.contenders)
