"""Runs that are killed, and runs and broadcasts on several ranks."""

import json
import os
import subprocess
import sys

import pytest

from .. import s3
from ..support import ROOT

pytestmark = pytest.mark.processes

# Importing takes longer than most scenarios, so one interpreter does that and forks for each.
SERVER = """
import json, pathlib, sys
from tests.snapshots import scenarios as broadcasts
from tests.runs import jobs, scenarios
known = vars(broadcasts) | vars(scenarios)
for line in sys.stdin:
    name, folder, options = json.loads(line)
    print(jobs.exit_code_of(known[name], pathlib.Path(folder), options), flush=True)
"""


@pytest.fixture(scope="module")
def server():
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    env = {**os.environ, "AWS_EC2_METADATA_DISABLED": "true"}
    with subprocess.Popen([sys.executable, "-c", SERVER], cwd=ROOT, env=env, **pipes) as process:
        yield process


@pytest.fixture
def play(server, tmp_path):
    def play(name, **options):
        print(json.dumps([name, str(tmp_path), options]), file=server.stdin, flush=True)
        assert server.stdout.readline() == "0\n", tmp_path.with_suffix(".log").read_text()

    return play


@pytest.mark.parametrize(
    "scenario",
    [
        pytest.param("the_example_survives_kills", marks=pytest.mark.slow),
        pytest.param("fsdp_survives_kills", marks=pytest.mark.slow),
        "ranks_resume_inside_an_accumulation",
        "another_number_of_ranks_resumes",
        "one_process_reads_what_a_mesh_wrote",
        "ranks_agree",
        "each_rank_gets_its_own_state_beside_ddp",
        "four_ddp_ranks_resume_exactly_if_the_buckets_stay",
        "sharded_moments_follow_their_parameters",
        "sharded_layers_follow_a_rename",
        "a_save_on_one_rank_alone_is_an_error",
        pytest.param("finished_runs_leave_nothing_open", marks=pytest.mark.slow),
        "one_rank_alone_asks_about_the_steps",
        "a_parameter_that_diverges_on_one_rank_counts_for_all",
        "a_failure_on_one_rank_leaves_the_folder_as_it_was",
        pytest.param("a_signal_to_the_whole_job_ends_in_a_checkpoint", marks=pytest.mark.linux),
        pytest.param("a_run_is_live_until_it_is_killed", marks=pytest.mark.linux),
    ],
)
def test_scenario(scenario, play):
    if "kills" in scenario:
        pytest.importorskip("torchdata")
    play(scenario)


@pytest.mark.slow
@pytest.mark.parametrize(("rank", "nth"), [(1, 1), (0, 1), (0, 3)], ids=["shard", "mark", "first"])
def test_a_stalled_write_costs_only_its_own_save(play, rank, nth):
    play("a_stalled_write_costs_only_its_own_save", rank=rank, nth=nth)


@pytest.mark.slow
def test_ranks_use_a_url(play):
    pytest.importorskip("moto")
    pytest.importorskip("s3fs")
    with s3.serving() as options:
        play("ranks_use_a_url", **options)


@pytest.mark.parametrize("count", [2, 4])
def test_a_broadcast_arrives_whole(play, count):
    play("an_object_arrives_whole", count=count)


def test_a_broadcast_in_a_subgroup(play):
    play("a_subgroup_uses_global_ranks_and_each_rank_its_own_map_location")


def test_a_broadcast_that_fails(play):
    play("an_error_reaches_every_rank_and_leaves_the_group_usable")
