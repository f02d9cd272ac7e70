import dataclasses

import pytest
import torch
from hypothesis import settings as hypothesis_settings

from fastmove._compat import _system
from fastmove.transfer import engine, settings

hypothesis_settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
hypothesis_settings.load_profile("seeded")

# Without a GPU, test_simulated.py runs these on simulated devices.
collect_ignore = [] if torch.cuda.is_available() else ["gpu"]


def pytest_addoption(parser):
    parser.addoption("--models", action="store_true", help="also run tests that download models")
    parser.addoption("--slow", action="store_true", help="also run the slow tests")


def pytest_collection_modifyitems(items):
    """The longest file starts first, or its worker would finish minutes after the other."""
    items.sort(key=lambda item: item.path.name != "test_simulated.py")


def pytest_runtest_setup(item):
    if item.get_closest_marker("models") and not item.config.getoption("--models"):
        pytest.skip("downloads a model: pass --models")
    if item.get_closest_marker("slow") and not item.config.getoption("--slow"):
        pytest.skip("takes long: pass --slow")
    if item.get_closest_marker("compiled") and engine.NAME != "compiled":
        pytest.skip("needs the extension")
    if item.get_closest_marker("linux") and not _system.unnamed_file_flags():
        pytest.skip("needs fastmove to use a feature of Linux")


@pytest.fixture(autouse=True)
def seed():
    torch.default_generator.manual_seed(0)


@pytest.fixture
def tune(monkeypatch):
    def change(**values):
        monkeypatch.setattr(settings, "current", dataclasses.replace(settings.current, **values))

    return change


@pytest.fixture(params=[256, 4 << 20], ids=["tiny-chunks", "default-chunks"])
def chunks(request, tune):
    """Tiny chunks make small tensors cross chunk borders."""
    tune(chunk_bytes=request.param, threads=3)
