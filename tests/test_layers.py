"""Imports run one way through the layers."""

import ast
import graphlib
import importlib.util

import pytest

import fastmove

from .support import ROOT, python

TOOLS = ["runs", "listing", "conversion", "integrations", "cli", "__main__"]
LAYERS = [
    "errors _system _torch",
    "transfer",
    "tensors",
    "_wire",
    "rules",
    "pickling",
    "mixin",
    "unpickling",
    "formats",
    "_record files",
    "into",
    "module pickle checkpoint loading snapshots overlap handover broadcasting",
    "_moved patching",
    "runs",  # which __init__ imports on first use
    "__init__",
    *TOOLS[1:],
]
RANKS = {name: rank for rank, names in enumerate(LAYERS) for name in names.split()}
SOURCES = sorted((ROOT / "fastmove").rglob("*.py"))


def imported(path):
    package = ".".join(path.relative_to(ROOT).parts[:-1])
    tree = ast.parse(path.read_text())
    tree.body = [n for n in tree.body if not ast.unparse(n).startswith("if TYPE_CHECKING:")]
    for node in ast.walk(tree):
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


def test_no_imports_go_round_in_a_circle_within_a_folder():
    names = {path: ".".join(path.relative_to(ROOT).with_suffix("").parts) for path in SOURCES}
    modules = {name.removesuffix(".__init__"): path for path, name in names.items()}
    graph = {
        module: {name if name in modules else name.rpartition(".")[0] for name in imported(path)}
        for module, path in modules.items()
    }
    graphlib.TopologicalSorter(graph).prepare()  # its error names the circle


@pytest.mark.processes
def test_importing_loads_no_tool_and_replaces_nothing_of_torchs():
    code = """
        import copyreg, sys, torch
        homes = [torch, torch.storage, torch.serialization, torch._utils, torch.Tensor]
        state = lambda: [*(dict(vars(home)) for home in homes), dict(copyreg.dispatch_table)]
        before = state()
        import fastmove
        for old, new in zip(before, state()):
            assert [name for name in old if old[name] is not new[name]] == []
        assert not {f"fastmove.{tool}" for tool in sys.argv[1:]} & sys.modules.keys()
    """
    python(code, *TOOLS, prelude=False)
