"""The benchmark suite works at a tiny scale. Nothing here asserts on a time."""

import contextlib
import json
import math
import operator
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
from bench.contenders import loading, memory
from bench.contenders.base import Contender, Step
from bench.equality import WrongResultError, check
from bench.plans import PLANS

from . import cudasim

pytestmark = pytest.mark.compiled

SMOKE = PLANS["smoke"]
ONE = workloads.build("one")


def bench(output, *options, env=None):
    command = [sys.executable, "-m", "bench", "--smoke", "--output", output, *options]
    root = Path(__file__).parents[1]
    return subprocess.check_output(command, cwd=root, env=env, text=True)


def stored(output):
    return json.loads((output / "results.json").read_text())


def race(contenders):
    return measure.race(contenders, ONE, SMOKE)


def timed(job, name, seconds, calls=5, **rest):
    return {"job": job, "name": name, "median_s": seconds, "calls": calls, **rest}


def made_up(part, *entries, **about):
    part = dict(zip(("device", "workload", "heat"), part.split()))
    about = {"title": part["workload"], "bytes": 10**9, "file_system": "tmpfs"} | about
    return {"parts": {"": part | about | {"entries": list(entries)}}}


def outcomes(results, device, title):
    (target,) = (t for t in targets.TARGETS if (t.device, t.title) == (device, title))
    return targets.judge(results, target)


def open_targets(results, device):
    """A case that names no contender stays open for ever, so a typo would hide it."""
    ours = [target for target in targets.TARGETS if target.device == device]
    assert ours
    return {t.title for t in ours if any(o.value is None for o in targets.judge(results, t))}


@pytest.fixture
def simulator():
    try:
        cudasim.include_flags()
    except ImportError:
        pytest.skip("no CUDA headers")
    if not (torch.version.cuda or "").startswith("13."):
        pytest.skip("needs a CUDA 13 build of torch")
    return cudasim.environment()


@pytest.mark.slow
def test_a_cpu_run_measures_every_case(tmp_path):
    parts = {}
    for part in (part for part in SMOKE.parts if part.device == "cpu"):
        (folder := tmp_path / str(part)).mkdir()
        parts[str(part)] = runner.run_here(part, SMOKE, folder) | machine.circumstances(None)
    assert open_targets({"parts": parts}, "cpu") == set()


@pytest.mark.slow
def test_a_gpu_run_measures_every_case(simulator, tmp_path):
    bench(tmp_path, "--device", "cuda", "--dir", tmp_path, env=simulator)
    results = stored(tmp_path)
    for part in results["parts"].values():
        part["file_system"] = "ext4" if part["heat"] == "disk" else "tmpfs"
    assert not open_targets(results, "cuda")
    assert "simulated, so its times mean nothing" in report.setting(results)


@pytest.mark.slow
def test_a_free_link_gives_host_time_and_leaves_the_gpu_open(simulator, tmp_path):
    console = bench(tmp_path, "--device", "free-link")
    results = stored(tmp_path)
    assert not open_targets(results, "free-link")
    gpu = [target for target in targets.TARGETS if target.device == "cuda"]
    assert {o.verdict for target in gpu for o in targets.judge(results, target)} == {"open"}
    timings = (tmp_path / "results.md").read_text().partition("## All timings")[2].splitlines()[4:]
    assert timings and all(report.HOST_TIME in line for line in timings)
    assert report.HOST_TIME in console.lower() and "faster than stock" not in console


def test_only_timed_calls_have_a_free_link_and_only_the_others_are_checked(monkeypatch):
    link, seen, checked = [], set(), []

    @contextlib.contextmanager
    def free_link():
        link.append(None)
        yield
        link.pop()

    def step(job, name):
        return Step(job, name, lambda *_: seen.add((name, bool(link))) or bool(link))

    monkeypatch.setattr(cudasim, "free_link", free_link)
    reader = Contender("ours", step(None, "write"), (step("load", "read"),), checked.append)
    (entry,) = measure.race([reader], ONE, SMOKE, is_link_free=True)
    assert seen == {("write", False), ("read", False), ("read", True)}
    assert checked == [False] and entry["calls"] == 5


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


@pytest.mark.slow
def test_simulated_devices_give_counts_and_no_times(simulator, tmp_path):
    bench(tmp_path, "--device", "simulated")
    results = stored(tmp_path)
    assert not any(k.endswith("_s") for p in results["parts"].values() for k in p["entries"][0])
    assert not open_targets(results, "simulated")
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


def test_there_are_at_most_40_targets_and_the_gpus_come_first():
    on_gpu = [target.device == "cuda" for target in targets.TARGETS]
    assert len(on_gpu) <= 40 and on_gpu[0] and on_gpu == sorted(on_gpu, reverse=True)


def test_the_manual_has_the_figures_of_the_published_results(tmp_path):
    for page in PAGES:
        copy = Path(shutil.copy(page, tmp_path))
        report.update_page(copy, stored(PUBLISHED), stored(PUBLISHED / "gpu"))
        assert copy.read_bytes() == page.read_bytes(), "Run ./dev bench --publish."


def test_the_page_has_at_most_1000_words():
    assert len(PAGES[1].read_text(encoding="utf-8").split()) <= 1000


def first_cell(results, device):
    return report.headline(results, device).splitlines()[-1].split(" | ")[1]


@pytest.mark.parametrize(("path", "cell"), [("loop", "8.0x"), ("batch", "-")])
def test_small_tensors_are_published_on_the_default_copy_path_only(path, cell):
    entries = timed("dumps", "fastmove", 1, copy_path=path), timed("dumps", "pickle 5", 8)
    assert first_cell(made_up("cuda small bytes", *entries), "cuda") == cell


@pytest.mark.parametrize(
    ("ours", "stock", "cell", "verdict"),
    [
        ((0.1, 5), (0.8, 5), "8.0x", "met"),
        ((0.1, 4), (0.8, 5), "100/800 ms", "open"),
        ((0.1, 5), (1.0, 4), "100/1,000 ms", "open"),
        ((0.1, 5), (1.2, 3), "12.0x", "met"),
        ((0.1, 5), (1.2, 2), "100/1,200 ms", "open"),
    ],
)
def test_a_ratio_needs_five_calls_or_three_long_ones(ours, stock, cell, verdict):
    entries = timed("dumps", "fastmove", *ours), timed("dumps", "pickle 5", *stock)
    results = made_up("cpu gpt2 bytes", *entries)
    assert first_cell(results, "cpu") == cell
    assert outcomes(results, "cpu", "`dumps` and `loads`, large tensors")[0].verdict == verdict


@pytest.mark.parametrize(("seconds", "calls"), [(0.5, 5), (2, 3)])
def test_a_contender_with_no_time_left_makes_the_calls_of_a_ratio(seconds, calls, monkeypatch):
    clock = [0]
    monkeypatch.setattr(measure, "default_timer", lambda: clock[0])
    wait = Step("save", "slow", lambda: operator.setitem(clock, 0, clock[0] + seconds))
    assert race([Contender("peer", wait, (), print)])[0]["calls"] == calls


@pytest.mark.slow
def test_publishing_rewrites_every_block_and_no_result(tmp_path):
    folder = shutil.copytree(PUBLISHED, tmp_path / "results")
    pages = tuple(tmp_path / page.name for page in PAGES)
    for original, page in zip(PAGES, pages):
        text = original.read_text(encoding="utf-8")
        page.write_text(report.BLOCK.sub(r"\1stale\3", text), encoding="utf-8")
    (folder / "results.md").write_text("stale")
    publish(folder, pages)
    assert [page.read_bytes() for page in pages] == [page.read_bytes() for page in PAGES]
    for name in ("results.json", "results.md", "gpu/results.json", "gpu/results.md"):
        assert (folder / name).read_bytes() == (PUBLISHED / name).read_bytes(), name


@pytest.mark.parametrize(("seconds", "verdict"), [(1, "met"), (1.01, "missed")])
def test_verdict_is_against_the_faster_protocol(seconds, verdict):
    times = {"fastmove": seconds, "pickle 4": 60, "pickle 5": 6}
    results = made_up("cpu gpt2 bytes", *(timed("dumps", *pair) for pair in times.items()))
    assert outcomes(results, "cpu", "`dumps` and `loads`, large tensors")[0].verdict == verdict


@pytest.mark.parametrize(
    ("seconds", "job", "verdict"),
    [
        ({"dumps-4": 1.2, "dumps-5": 1.14, "dump-5": 1}, "dumps-5", "met"),
        ({"dumps-4": 1.2, "dumps-5": 1.14}, "dump-5", "open"),
        ({"dumps-4": 1.3, "dumps-5": 1.25}, "dumps-5", "missed"),
    ],
)
def test_a_target_is_judged_by_its_worst_case(seconds, job, verdict):
    entries = [timed(job, "Module", value) for job, value in seconds.items()]
    entries += [timed(job, targets.PICKLER, 1) for job in seconds]
    results = made_up("free-link gpt2 host-module", *entries)
    worst = targets.worst(outcomes(results, "free-link", "`Module`, GPT-2"))
    assert (worst.case.job, worst.verdict) == (job, verdict)


@pytest.mark.parametrize(("system", "verdict"), [("ext4", "met"), ("overlay", "open")])
def test_a_rate_counts_only_on_its_file_system(system, verdict):
    results = made_up("cuda 2gb disk", timed("save-disk", "fastmove", 0.09), file_system=system)
    assert outcomes(results, "cuda", "`save`")[0].verdict == verdict


@pytest.mark.parametrize(("extra", "verdict"), [(0, "met"), (1, "missed")])
def test_a_peak_is_judged_beyond_the_result(extra, verdict):
    peaks = {"dump-5": 64e6 + extra, "load-5": 64e6 + extra + 10**9}
    entries = (timed(job, "Module", 1, peak_bytes=peak) for job, peak in peaks.items())
    found = outcomes(made_up("cpu gpt2 module", *entries), "cpu", "`Module`'s memory with a file")
    assert [outcome.verdict for outcome in found] == [verdict, verdict]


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
