"""The benchmark suite works at a tiny scale. Nothing here asserts on a time."""

import contextlib
import errno
import fcntl
import json
import math
import os
import shutil
import subprocess
import sys
import time
from pathlib import Path

import pytest
import torch

import fastmove
from bench import machine, measure, report, runner, targets, workloads
from bench.__main__ import PAGES, PUBLISHED, publish
from bench.contenders import limits, loading, memory, storage
from bench.contenders.base import Contender, Step
from bench.equality import WrongResultError, check
from bench.plans import PLANS, Part

from . import cudasim

pytestmark = pytest.mark.compiled

SMOKE = PLANS["smoke"]
ONE = workloads.build("one")


def bench(output, *options):
    command = [sys.executable, "-m", "bench", "--smoke", "--output", output, *options]
    root = Path(__file__).parents[1]
    return subprocess.run(command, cwd=root, check=True, stdout=subprocess.PIPE, text=True).stdout


def stored(output):
    return json.loads((output / "results.json").read_text())


def race(contenders):
    return [entry for found in measure.race(contenders, ONE, SMOKE) for entry in found]


@pytest.fixture(scope="module")
def every_cpu_part(tmp_path_factory):
    """In this process, which is quicker than one for each."""
    parts = {}
    for part in (part for part in SMOKE.parts if part.device == "cpu"):
        about, found, _ = runner._race(part, SMOKE, tmp_path_factory.mktemp("files"))
        entries = [entry for some in found for entry in some]
        parts[str(part)] = part._asdict() | about | machine.circumstances(None)
        parts[str(part)]["entries"] = entries
    setting = {"mode": "full", **machine.hardware(), "versions": machine.versions()}
    return json.dumps({"setting": setting, "parts": parts})


@pytest.fixture
def results(every_cpu_part):
    return json.loads(every_cpu_part)


def verdicts(results, what, case):
    return [t.verdict for t in targets.judge(results) if what in t.what and t.case == case]


@pytest.mark.slow
def test_every_cpu_target_finds_its_contenders(results):
    """A target that names no contender of the run is passed over, so a typo would hide it."""
    speeds = [goal for goal in targets.SPEEDS["cpu"] if "pretrained-cold" not in goal[0]]
    expected = sum(len(jobs) * len(names) for jobs, names, *_ in speeds)
    expected += sum(len(jobs) for jobs, *_ in targets.AMOUNTS["cpu"])
    assert len(list(targets.judge(results))) == expected


@pytest.mark.slow
def test_only_what_was_meant_to_run_counts_as_not_measured(results):
    results["parts"] = {"": (part := results["parts"]["cpu one files"])}
    assert len(list(targets.judge(results))) == 2 and "not measured" not in report.tally(results)
    for entry in (entry for entry in part["entries"] if entry["name"] == "torch"):
        entry["not_run"] = entry.pop("median_s")
    assert report.tally(results) == "0 met, 0 missed, 2 not measured."


@pytest.mark.slow
def test_a_run_in_parts_ends_with_the_headline(tmp_path):
    (files := tmp_path / "files").mkdir()
    options = "--device", "cpu", "--workload", "gpt2", "--dir", files, "--heat", "files"
    bench(tmp_path, *options)
    first = stored(tmp_path)["parts"]["cpu gpt2 files"]
    lines = bench(tmp_path, *options, "bytes", "--resume").splitlines()
    parts = stored(tmp_path)["parts"]
    assert parts["cpu gpt2 files"] == first and len(parts) == 2 and not list(files.iterdir())
    assert lines[-1].startswith("| GPT-2 small |") and lines[-1].count("x |") == 4
    firsts = {entry["name"] for entry in first["entries"] if "first_s" in entry}
    assert {"fastmove", "torch"} <= firsts


@pytest.mark.slow
def test_simulated_devices_give_counts_and_no_times(tmp_path):
    try:
        cudasim.include_flags()
    except ImportError:
        pytest.skip("no CUDA headers")
    if not (torch.version.cuda or "").startswith("13."):
        pytest.skip("needs a CUDA 13 build of torch")
    bench(tmp_path, "--device", "simulated")
    results = stored(tmp_path)
    assert not any(k.endswith("_s") for p in results["parts"].values() for k in p["entries"][0])
    measured = [t for t in targets.judge(results) if t.measured is not None]
    assert len(measured) == sum(len(jobs) for jobs, *_ in targets.AMOUNTS["simulated"])
    *loops, single, batch = results["parts"]["simulated sweep batching"]["entries"][-5:]
    assert [step["copy_calls"] for step in loops] == [10, 10, 10]
    assert [step["host_waits"] for step in loops] == [10, 10, 1]
    assert batch["copy_calls"] <= 1 < single["copy_calls"]


@pytest.mark.slow
def test_a_part_that_crashes_or_hangs_is_reported():
    with pytest.raises(runner.UnfinishedError, match="exit code 3"):
        runner.in_new_process(math.inf, os._exit, 3)
    with pytest.raises(runner.UnfinishedError, match="out of time"):
        runner.in_new_process(0, time.sleep, 60)


def test_a_gpu_run_reaches_load_into_and_the_7b_model_before_the_long_heats():
    parts = PLANS["gpu"].parts
    early = parts[: [part.heat for part in parts].index("module")]
    assert early[0] == Part("cuda", "gpt2", "bytes")
    assert {Part("cuda", "gpt2", "into"), Part("cuda", "7b", "bytes")} <= set(early)
    assert PLANS["full"].parts[: len(parts)] == parts


def test_the_manual_has_the_figures_of_the_published_results(tmp_path):
    for page in PAGES:
        copy = Path(shutil.copy(page, tmp_path))
        report.update_page(copy, stored(PUBLISHED), stored(PUBLISHED / "gpu"))
        assert copy.read_bytes() == page.read_bytes(), "Run ./dev bench --publish."


def test_small_tensors_are_published_on_the_default_copy_path_only():
    def part(heat, *timed):
        fields = "job", "name", "median_s", "copy_path"
        about = {"device": "cuda", "workload": "small", "heat": heat, "title": "small", "bytes": 1}
        return about | {"entries": [dict(zip(fields, entry)) for entry in timed]}

    def first_cell(path):
        timed = ("dumps", "fastmove", 1, path), ("dumps", "pickle 5", 8, "-")
        table = report.GPU_BLOCKS["headline"]({"parts": {"": part("bytes", *timed)}})
        return table.splitlines()[-1].split(" | ")[1]

    assert (first_cell("loop"), first_cell("batch")) == ("8.0x", "-")


@pytest.mark.slow
def test_publishing_leaves_no_stale_row(results, tmp_path):
    results["parts"]["cpu gone bytes"] = {**results["parts"]["cpu one bytes"], "title": "stale"}
    (tmp_path / "results.json").write_text(json.dumps(results))
    shutil.copytree(PUBLISHED / "gpu", tmp_path / "gpu")
    pages = tuple(tmp_path / page.name for page in PAGES)
    for original, page in zip(PAGES, pages):
        text = original.read_text(encoding="utf-8")
        page.write_text(report.BLOCK.sub(r"\1stale\3", text), encoding="utf-8")
    publish(tmp_path, pages)
    for page in (*pages, tmp_path / "results.md"):
        text = page.read_text(encoding="utf-8")
        assert "| GPT-2 small |" in text and "stale" not in text


@pytest.mark.parametrize(("seconds", "verdict"), [(1, "met"), (1.01, "missed")])
@pytest.mark.slow
def test_verdict_is_against_the_faster_protocol(results, seconds, verdict):
    times = {"fastmove": seconds, "pickle 4": 60, "pickle 5": 6}
    for entry in results["parts"]["cpu gpt2 bytes"]["entries"]:
        entry["median_s"] = times.get(entry["name"], 100)
    assert verdicts(results, "against stock", "cpu gpt2 dumps") == [verdict]


@pytest.mark.parametrize(("extra", "verdict"), [(0, "met"), (1, "missed")])
@pytest.mark.slow
def test_a_peak_is_judged_beyond_the_result(results, extra, verdict):
    part = results["parts"]["cpu gpt2 module"]
    for entry in part["entries"]:
        entry["peak_bytes"] = 64e6 + extra + part["bytes"] * (entry["job"] == "load-5")
    for job in ("dump-5", "load-5"):
        assert verdicts(results, "peak", f"cpu gpt2 {job}") == [verdict]


@pytest.mark.slow
def test_only_a_first_call_finds_the_heap_trimmed(monkeypatch, tmp_path):
    trims = []
    monkeypatch.setattr(machine, "_trim_heap", lambda: trims.append(None))
    workload = workloads.build("mixed", SMOKE.shrink)
    ours, stopwatch = memory.contenders(workload, tmp_path)[0], measure.Stopwatch(workload)
    for _ in range(3):
        measure.cycle(ours, stopwatch)
    assert len(trims) == len(ours.steps) and stopwatch.describe(ours.write)["calls"] == 2


@pytest.mark.parametrize("name", ["mixed", "resnet50", "trainer"])
def test_one_wrong_bit_ends_the_run(name, tmp_path, monkeypatch):
    def damaged(data, loads=fastmove.pickle.loads):
        loaded = loads(data)
        list(workloads.tensors_in(loaded))[-1].view(torch.uint8).view(-1)[-1] ^= 1
        return loaded

    monkeypatch.setattr(fastmove.pickle, "loads", damaged)
    ours = memory.contenders(workloads.build(name, SMOKE.shrink), tmp_path)[:1]
    with pytest.raises(WrongResultError, match="fastmove: result"):
        race(ours)


def test_a_series_notices_a_wrong_or_missing_tensor():
    series = workloads.Series(3, 16)
    series.check(state := dict(series.items()))
    for wrong in (state | {"t2": state["t1"]}, dict(list(state.items())[:2])):
        with pytest.raises(WrongResultError):
            series.check(wrong)


@pytest.mark.parametrize("reason", ["tmpfs", "O_DIRECT is refused", "moto", "s3fs"])
def test_storage_rows_say_why_they_did_not_run(reason, tmp_path, monkeypatch):
    def refuse(*arguments):
        raise OSError(errno.EINVAL, "Invalid argument")

    heat = storage.s3 if reason in storage.S3_MODULES else storage.disk
    monkeypatch.setitem(sys.modules, reason, None)
    monkeypatch.setattr(machine, "file_system", lambda _: reason)
    monkeypatch.setattr(fcntl, "fcntl", refuse)
    monkeypatch.delattr(storage, "serving")
    entries = race(heat(workloads.build("gpt2", SMOKE.shrink), tmp_path))
    assert {reason in entry["not_run"] for entry in entries} == {True}


def test_the_raw_limit_notices_a_short_file(tmp_path):
    if obstacle := machine.direct_io_obstacle(tmp_path):
        pytest.skip(obstacle)
    raw, path = limits.DirectFile(5 * limits.SLICE_BYTES + 1), tmp_path / "raw"
    raw.write(path)
    raw.check(raw.read(path))
    os.truncate(path, limits.SLICE_BYTES)
    with pytest.raises(WrongResultError):
        raw.check(raw.read(path))


def test_a_heat_shares_its_server_and_stops_it_after_a_failure():
    events = []

    @contextlib.contextmanager
    def server():
        events.append("start")
        try:
            yield
        finally:
            events.append("stop")

    broken = Contender("ours", Step("save", "broken", lambda: 1 / 0), (), print, around=server)
    with pytest.raises(ZeroDivisionError):
        race([broken, broken])
    assert events == ["start", "stop"]


def test_a_load_into_that_does_nothing_ends_the_run(tmp_path, monkeypatch):
    def only_the_first(model, name, atomic=True, load_into=fastmove.load_into):
        return atomic and load_into(model, name)

    monkeypatch.setattr(fastmove, "load_into", only_the_first)
    honest, idle, *_ = loading.into(workloads.build("gpt2", SMOKE.shrink), tmp_path)
    race([honest])
    with pytest.raises(WrongResultError, match=targets.NOT_ATOMIC):
        race([idle])


def test_a_peer_that_copies_nothing_gets_no_time():
    tensor = torch.rand(3)
    steps = Step("dumps", "cheat", lambda: tensor), (Step("loads", "cheat", lambda t: t),)
    cheat = Contender("peer", *steps, lambda result: check(result, tensor))
    entry, _ = race([cheat])
    assert "differs" in entry["not_run"] and "median_s" not in entry


def test_several_processes_give_the_median_of_their_medians():
    timed = [{"median_s": s, "min_s": s - 1, "max_s": s + 1, "calls": 3} for s in (9, 2, 4)]
    assert measure.pooled(timed) == {"median_s": 4, "min_s": 1, "max_s": 10, "calls": 9}
    assert measure.pooled([*timed, {"not_run": "why"}]) == {"not_run": "why"}
