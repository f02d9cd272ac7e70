"""Runs that are killed, and runs on several ranks."""

import json

import pytest

from .. import s3
from ..support import python

pytestmark = pytest.mark.processes

CODE = """
    import json, pathlib, sys
    from tests.runs import scenarios
    getattr(scenarios, sys.argv[1])(pathlib.Path(sys.argv[2]), **json.loads(sys.argv[3]))
"""


@pytest.mark.parametrize(
    "scenario",
    [
        "the_example_survives_kills",
        "fsdp_survives_kills",
        "ranks_resume_inside_an_accumulation",
        "another_number_of_ranks_resumes",
        "ranks_agree",
    ],
)
def test_scenario(scenario, tmp_path):
    if "kills" in scenario:
        pytest.importorskip("torchdata")
    python(CODE, scenario, tmp_path, "{}", prelude=False)


def test_ranks_use_a_url(tmp_path):
    pytest.importorskip("moto")
    pytest.importorskip("s3fs")
    with s3.serving() as options:
        python(CODE, "ranks_use_a_url", tmp_path, json.dumps(options), prelude=False)
