"""The suite's cases under pytest-benchmark: `pytest bench -k "gpt2 and dumps"`."""

from __future__ import annotations

import functools
import tempfile
import warnings
from pathlib import Path
from typing import Any

import pytest
import torch

from . import machine, workloads
from .contenders import HEATS
from .contenders.base import Contender, Step
from .plans import COMMON, PLANS, WITH_TENSORS

pytest.importorskip("pytest_benchmark")

ROUNDS = 5
_build = functools.lru_cache(maxsize=1)(workloads.build)


def _cases() -> list[Any]:
    """Lists the steps by building every heat for a shrunk workload."""
    cases = []
    devices = {"cpu": COMMON, "cuda:0": WITH_TENSORS if machine.has_real_gpu() else ()}
    for device, name in ((key, name) for key, names in devices.items() for name in names):
        workload = workloads.build(name, PLANS["smoke"].shrink, device)
        for heat in HEATS.values():
            for index, contender in enumerate(heat(workload, Path(tempfile.gettempdir()))):
                for number, step in enumerate(contender.steps):
                    if step.job:
                        title = f"{device[:4]}-{name}-{step.job}-{step.name}"
                        cases.append(pytest.param(device, name, heat, index, number, id=title))
    return cases


def _run(benchmark: Any, contender: Contender, step: Step, wait: bool) -> None:
    held: dict[str, Any] = {}

    def setup() -> None:
        if step is not contender.write:
            held["written"] = contender.write.call()
            contender.settle(held["written"])

    def timed() -> None:
        if step is contender.write:
            held["written"] = step.call()
        else:
            held["result"] = step.call(held["written"])
        if wait:
            torch.cuda.synchronize()

    def teardown() -> None:
        if step is contender.write:
            contender.settle(held["written"])
            held["result"] = contender.reads[0].call(held["written"])
        contender.check(held.pop("result"))
        contender.discard(held.pop("written"))

    benchmark.pedantic(timed, setup=setup, teardown=teardown, rounds=ROUNDS, warmup_rounds=1)
    if held:  # --benchmark-disable skips the teardown
        teardown()


@pytest.mark.parametrize(("device", "name", "heat", "index", "number"), _cases())
def test_case(
    benchmark: Any,
    pytestconfig: pytest.Config,
    tmp_path: Path,
    device: str,
    name: str,
    heat: Any,
    index: int,
    number: int,
) -> None:
    plan = PLANS["smoke" if pytestconfig.getoption("--smoke", False) else "quick"]
    workload = _build(name, plan.shrink, device)
    contender = heat(workload, tmp_path)[index]
    if contender.not_run:
        pytest.skip(contender.not_run)
    step = contender.steps[number]
    benchmark.group = f"{device} {name} {step.job}"
    with contender.around(), warnings.catch_warnings():
        if contender.role == "peer":
            warnings.simplefilter("ignore")
        _run(benchmark, contender, step, workload.on_gpu and step.job != "stall")
