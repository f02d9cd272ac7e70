"""Imports run one way through the layers."""

import ast
import importlib.util

import pytest

import fastmove

from .support import ROOT

LAYERS = [
    "errors _system _torch",
    "transfer",
    "tensors",
    "_wire",
    "rules",
    "pickling",
    "formats",
    "_record files into",
    "module pickle checkpoint loading snapshots overlap survey conversion",
    "_moved patching runs",
    "__init__",
    "integrations cli __main__",
]
RANKS = {name: rank for rank, names in enumerate(LAYERS) for name in names.split()}
SOURCES = sorted((ROOT / "fastmove").rglob("*.py"))


def imported(path):
    package = ".".join(path.relative_to(ROOT).parts[:-1])
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            base = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
            yield from (f"{base}.{alias.name}" for alias in node.names)


@pytest.mark.parametrize("path", SOURCES, ids=lambda path: str(path.relative_to(ROOT)))
def test_a_module_imports_only_from_its_layer_or_below(path):
    own = path.relative_to(ROOT / "fastmove").parts[0].removesuffix(".py")
    for name in imported(path):
        parts = name.split(".")
        if parts[0] != "fastmove" or len(parts) == 1:
            continue
        if parts[1] == "_core" or parts[1:3] == ["transfer", "extension"]:
            assert own == "transfer", name
        else:
            assert RANKS.get(parts[1], RANKS["__init__"]) <= RANKS[own], name


@pytest.mark.parametrize("path", sorted((ROOT / "fastmove/integrations").glob("*.py")))
def test_an_adapter_uses_only_public_names(path):
    ours = {name for name in imported(path) if name.startswith("fastmove.")}
    assert ours <= {f"fastmove.{name}" for name in fastmove.__all__}
