"""The suite's cases under pytest-benchmark: `pytest bench -k "gpt2 and dumps"`."""

from __future__ import annotations

import tempfile
from pathlib import Path
from typing import Any

import pytest

from . import machine, measure, runner
from .plans import LEAST_CALLS, PLANS, Part

pytest.importorskip("pytest_benchmark")

_measured_s = [0.0]


def measured_s() -> float:
    """pytest-benchmark's clock. It advances only by what the suite's stopwatch has measured."""
    return _measured_s[0]


def _cases() -> list[Any]:
    """Lists the steps by building every part for a shrunk workload."""
    devices = ("cpu", "cuda") if machine.has_real_gpu() else ("cpu",)
    with tempfile.TemporaryDirectory() as name:
        return [
            pytest.param(part, index, number, id=f"{'-'.join(part[:2])}-{step.job}-{step.name}")
            for part in PLANS["smoke"].parts
            if part.device in devices and part.heat != "batching"  # its cases depend on the size
            for index, contender in enumerate(runner.build(part, PLANS["smoke"], Path(name))[1])
            for number, step in enumerate(contender.steps)
            if step.job
        ]


@pytest.mark.benchmark(timer=measured_s)
@pytest.mark.parametrize(("part", "index", "number"), _cases())
def test_case(benchmark: Any, pytestconfig: Any, part: Part, index: int, number: int) -> None:
    plan = PLANS["smoke" if pytestconfig.getoption("--smoke", False) else "full"]
    with tempfile.TemporaryDirectory() as name:
        workload, contenders = runner.build(part, plan, Path(name))
        contender, stopwatch = contenders[index], measure.Stopwatch(workload)
        step = contender.steps[number]

        def one_round() -> None:
            if failure := contender.not_run or measure.attempt(contender, stopwatch):
                pytest.skip(failure)
            _measured_s[0] += stopwatch.seconds[step][-1]

        benchmark.group = f"{part.device} {part.workload} {step.job}"
        with measure.arena([contender]):
            benchmark.pedantic(one_round, rounds=LEAST_CALLS, warmup_rounds=1)
