"""The benchmark suite works at a tiny scale. Nothing here asserts on a time."""

import contextlib
import copy
import errno
import fcntl
import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import fastmove
from bench import children, gpu, machine, measure, report, targets, workloads
from bench.__main__ import main
from bench.contenders import limits, loading, memory, storage
from bench.contenders.base import Contender, Step
from bench.equality import WrongResultError, check
from bench.plans import BUFFER_JOBS, LOAD_JOBS, NOT_ATOMIC, PLANS, STORAGE_JOBS, Selection

from . import cudasim

pytestmark = pytest.mark.compiled

SMOKE = PLANS["smoke"]


@pytest.fixture(scope="module")
def output(tmp_path_factory):
    output, files = tmp_path_factory.mktemp("output"), tmp_path_factory.mktemp("files")
    options = "--smoke", "--gpu", "simulated", "--output", output, "--dir", files
    command = [sys.executable, "-m", "bench", *options]
    subprocess.run(command, cwd=Path(__file__).parents[1], check=True)
    assert not list(files.iterdir())
    return output


def has_simulator():
    try:
        return bool(cudasim.include_flags()) and (torch.version.cuda or "").startswith("13.")
    except ImportError:  # no headers
        return False


@pytest.fixture
def results(output):
    return json.loads((output / "results.json").read_text())


def test_cpu_half(results, tmp_path):
    no_disk = STORAGE_JOBS[:2] if machine.direct_io_obstacle(tmp_path) else ()
    assert results["hardware"]["cores"] and results["versions"]["torch"]
    assert {row["workload"] for row in results["timings"]} == set(SMOKE.cpu)
    for row in results["timings"]:
        assert row["device"] == "cpu"
        assert bool(report.ran(row, "ours")) != (row["job"] in no_disk)
        for entry in row["entries"]:
            assert "not_run" in entry or {"first_s", "median_s", "min_s", "max_s"} <= set(entry)
    row = targets.find_row(results["timings"], "cpu", "gpt2", "load")
    assert {"torch", "torch, mmap", "raw file"} <= {entry["name"] for entry in report.ran(row)}
    for target in targets.judge(results):
        if not target.group.startswith("count") and "safetensors" not in target.group:
            absent = target.group.startswith("GPU") or target.case.startswith(no_disk)
            assert (target.verdict == "not measured") == absent, target


def test_simulated_half_gives_counts_and_no_times(results):
    if results["gpu"].startswith("not run") and not has_simulator():
        pytest.skip(results["gpu"])
    assert results["gpu"] == "simulated"
    assert not any(key.endswith("_s") for r in results["counts"] for e in r["entries"] for key in e)
    assert all(t.measured is not None for t in targets.judge(results) if "count" in t.group)
    steps = results["counts"][-1]["entries"]
    assert [step["copy_calls"] for step in steps[:4]] == [10, 10, 10, 1]
    assert [step["host_waits"] for step in steps[:4]] == [10, 10, 1, 1]
    assert len(steps) == 5


def test_reports_come_from_the_json(output, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "matplotlib.figure", None)
    page = tmp_path / "page.md"
    page.write_text(f"before\n{report.START}\nstale\n{report.END}\nafter\n")
    main(["--report", str(output / "results.json"), "--output", str(tmp_path), "--docs", str(page)])
    assert (tmp_path / "results.md").read_bytes() == (output / "results.md").read_bytes()
    text = page.read_text(encoding="utf-8")
    assert text.startswith("before\n") and text.endswith("after\n")
    assert "GPT-2 small" in text and "stale" not in text


@pytest.mark.parametrize(("seconds", "verdict"), [(1, "met"), (1.01, "missed"), (9, "missed")])
def test_verdict_is_against_the_faster_protocol(results, seconds, verdict):
    results["repeats"] = []
    times = {"fastmove": seconds, "pickle 4": 60, "pickle 5": 6}
    for entry in targets.find_row(results["timings"], "cpu", "gpt2", "dumps")["entries"]:
        entry["median_s"] = times.get(entry["name"], 100)
    target = targets.judge(results)[0]
    assert (target.case, target.measured, target.verdict) == ("dumps gpt2", 6 / seconds, verdict)


def test_headlines_are_the_median_and_range_of_separate_processes(results, tmp_path):
    (repeat,) = results["repeats"]
    results["repeats"] = [repeat, copy.deepcopy(repeat)]
    for rows, seconds in zip((results["timings"], *results["repeats"]), (1, 4, 2)):
        for entry in targets.find_row(rows, "cpu", "gpt2", "dumps")["entries"]:
            entry["median_s"] = seconds if entry["name"] == "fastmove" else 8
    assert targets.judge(results)[0].measured == 4
    (page := tmp_path / "page.md").write_text(report.HEADLINE_START + report.HEADLINE_END)
    report.update_page(page, results)
    assert "| GPT-2 small | **4.0x** (2.0-8.0) |" in page.read_text(encoding="utf-8")


@pytest.mark.parametrize("name", ["mixed", "resnet50", "trainer"])
def test_one_wrong_bit_ends_the_run(name, tmp_path, monkeypatch):
    def damaged(data, loads=fastmove.pickle.loads):
        loaded = loads(data)
        list(workloads.tensors_in(loaded))[-1].view(torch.uint8).view(-1)[-1] ^= 1
        return loaded

    monkeypatch.setattr(fastmove.pickle, "loads", damaged)
    ours = memory.contenders(workloads.build(name, SMOKE.shrink), tmp_path)[:1]
    with pytest.raises(WrongResultError, match="fastmove: result"):
        measure.race(ours, SMOKE, on_gpu=False)


def test_loading_rows_have_peers_and_peaks(results, output):
    for job in LOAD_JOBS:
        row = targets.find_row(results["timings"], "cpu", "gpt2", job)
        assert {e.get("not_run") for e in row["entries"]} <= {None, "not installed"}
        entries = {e["name"]: e for e in report.ran(row) if "fresh_peak_bytes" in e}
        assert {"fastmove", "torch", "torch, mmap"} <= set(entries)
        assert entries["fastmove"]["read_bytes"] >= row["bytes"]
    text = (output / "results.md").read_text(encoding="utf-8")
    assert all(f"\n| {job} | " in text for job in LOAD_JOBS + BUFFER_JOBS)
    assert all(f"\n| {job} | " in report.summary(results) for job in LOAD_JOBS)


@pytest.mark.parametrize(("extra", "verdict"), [(0, "met"), (1, "missed")])
def test_verdicts_on_peaks(results, extra, verdict):
    mib = 1 << 20
    for workload, job, peaks in (
        ("gpt2", "load-select", {"fastmove": 174 + extra}),
        ("gpt2", "load-dtype", {"fastmove": 119 + extra}),
        ("gpt2", "load-into", {"fastmove": 64 + extra, NOT_ATOMIC: 64 + extra}),
        *(
            ("buffers", job, {"tensor": 9, "NumPy array": 73 + extra, "bytes": 73 + extra})
            for job in BUFFER_JOBS
        ),
    ):
        row = targets.find_row(results["timings"], "cpu", workload, job)
        row["bytes"] = 100 * mib
        for entry in row["entries"]:
            entry["fresh_peak_bytes"] = peaks.get(entry["name"], 0) * mib
    assert [t.verdict for t in targets.judge(results) if "peak beyond" in t.group] == [verdict] * 10


def test_storage_rows(results, tmp_path):
    if obstacle := machine.direct_io_obstacle(tmp_path):
        pytest.skip(obstacle)
    rows = [row for row in results["timings"] if row["job"] in STORAGE_JOBS]
    assert len(rows) == 6 and not {*STORAGE_JOBS} & {*PLANS["quick"].jobs}
    for row in rows:
        for entry, seconds in zip(report.ran(row), (1.25, 3.0, 1.0), strict=True):
            entry["median_s"] = seconds
        line = f"| {row['job']} | {row['title']} | 1.25 s | 2.40x | 2.40x (torch) | 1.00 s |"
        assert line in report.full(results) and line in report.summary(results)
    judged = [t for t in targets.judge(results) if t.case.startswith(STORAGE_JOBS)]
    assert [t.verdict for t in judged] == ["met", "missed", *["met"] * 4, "missed", "missed"]


@pytest.mark.parametrize("reason", ["tmpfs", "O_DIRECT is refused", "moto", "s3fs"])
def test_storage_rows_say_why_they_did_not_run(reason, tmp_path, monkeypatch):
    def refuse(*arguments):
        raise OSError(errno.EINVAL, "Invalid argument")

    heat = storage.s3 if reason in storage.S3_MODULES else storage.disk
    monkeypatch.setitem(sys.modules, reason, None)
    monkeypatch.setattr(machine, "file_system", lambda _: reason)
    monkeypatch.setattr(fcntl, "fcntl", refuse)
    monkeypatch.delattr(storage, "serving")
    rows = measure.race(heat(workloads.build("gpt2", SMOKE.shrink), tmp_path), SMOKE, on_gpu=False)
    assert {reason in entry["not_run"] for row in rows.values() for entry in row} == {True}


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
        measure.race([broken, broken], SMOKE, on_gpu=False)
    assert events == ["start", "stop"]


def test_the_stored_results_render():
    stored = json.loads((Path(report.__file__).parent / "results/results.json").read_text())
    assert "GPT-2 small" in report.full(stored) and "GPT-2 small" in report.summary(stored)


def test_a_load_into_that_does_nothing_ends_the_run(tmp_path, monkeypatch):
    def only_the_first(model, name, atomic=True, load_into=fastmove.load_into):
        return atomic and load_into(model, name)

    monkeypatch.setattr(fastmove, "load_into", only_the_first)
    honest, idle, *_ = loading.into(workloads.build("gpt2", SMOKE.shrink), tmp_path)
    measure.race([honest], SMOKE, on_gpu=False)
    with pytest.raises(WrongResultError, match=NOT_ATOMIC):
        measure.race([idle], SMOKE, on_gpu=False)


def test_loading_is_left_to_the_full_plan(tmp_path, capsys):
    chosen = Selection(jobs=LOAD_JOBS)
    assert len(list(gpu.heats(PLANS["full"], chosen))) == 6
    assert not list(gpu.heats(PLANS["quick"], chosen))
    with pytest.raises(SystemExit):
        main(["--job", "load-into", "--output", str(tmp_path)])
    assert "load-into needs --full" in capsys.readouterr().err


def test_a_peer_that_copies_nothing_gets_no_time():
    tensor = torch.rand(3)
    steps = Step("dumps", "cheat", lambda: tensor), (Step("loads", "cheat", lambda t: t),)
    cheat = Contender("peer", *steps, lambda result: check(result, tensor))
    (entry,) = measure.race([cheat], SMOKE, on_gpu=False)["dumps"]
    assert "differs" in entry["not_run"] and "median_s" not in entry


def test_the_gpu_half_asks_the_main_question_first_and_survives_a_failure(tmp_path, monkeypatch):
    def call(function, name, jobs, *arguments, timeout):
        row = {"device": "cuda", "title": name, "job": jobs[0], "entries": []}
        (tmp_path / gpu.SPOOL).write_text(json.dumps(row) + '\n{"cut')
        if name == "gpt2":
            raise subprocess.CalledProcessError(-11, "python")

    monkeypatch.setattr(children, "call", call)
    heats = list(gpu.heats(PLANS["full"], Selection()))
    assert [(name, jobs[0]) for name, jobs in heats[:2]] == [("sweep", "copy"), ("gpt2", "dumps")]
    assert {name for name, _ in heats[-4:]} == {"7b"}
    results, kept = {"timings": [], "unfinished": []}, []

    def keep():
        kept.append(len(results["timings"]))

    gpu.run(PLANS["full"], Selection(), tmp_path, results, keep, 60)
    assert kept == list(range(1, len(heats) + 1))
    assert {heat["workload"] for heat in results["unfinished"]} == {"gpt2"}
