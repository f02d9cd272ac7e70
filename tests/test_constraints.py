"""constraints.txt gives one exact version of everything that the project asks for."""

import ast
import re

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from .support import ROOT

tomllib = pytest.importorskip("tomllib")  # Python 3.11


def requirements():
    config = tomllib.loads((ROOT / "pyproject.toml").read_text())
    project = config["project"]
    (for_build,) = re.findall(r"setup_requires=.* else (\[.*\])", (ROOT / "setup.py").read_text())
    groups = (
        project["dependencies"],
        config["build-system"]["requires"],
        ast.literal_eval(for_build),
    )
    groups += *project["optional-dependencies"].values(), *config["dependency-groups"].values()
    return [Requirement(text) for group in groups for text in group]


@pytest.mark.parametrize("python", ["3.10", "3.11", "3.12", "3.13", "3.14"])
def test_every_requirement_has_a_pin_that_satisfies_it(python):
    system = {"sys_platform": "linux", "platform_system": "Linux", "platform_machine": "x86_64"}
    system |= {"python_version": python, "python_full_version": f"{python}.0"}
    lines = (ROOT / "constraints.txt").read_text().splitlines()
    versions = {}
    for pin in (Requirement(line) for line in lines if not line.startswith("#")):
        (exact,) = pin.specifier
        assert exact.operator == "==", pin
        if not pin.marker or pin.marker.evaluate(system):
            versions[canonicalize_name(pin.name)] = exact.version
    for wanted in requirements():
        version = versions.get(canonicalize_name(wanted.name))
        assert version and version in wanted.specifier, f"{wanted} has {version}. Run ./dev pin."
