"""Imports run one way through the layers."""

import ast
import collections
import graphlib
import importlib.util

import pytest

import fastmove

from .support import ROOT, python

ADAPTERS = [f"integrations.{name}" for name in ("lightning", "skorch", "distributed")]
TOOLS = ["runs", "cli", *ADAPTERS]  # which `import fastmove` does not load
LAYERS = [
    "errors _compat",
    "transfer",
    "tensors",
    "_wire",
    "pickling",
    "mixin",
    "reading",
    "unpickling",
    "formats",
    "_record files",
    "into",
    "module pickle checkpoint loading snapshots distributed",
    "_compat._moved integrations",
    "runs",  # which __init__ imports on first use
    "__init__",
    " ".join(["cli", "__main__", *ADAPTERS]),
]
RANKS = {name: rank for rank, names in enumerate(LAYERS) for name in names.split()}
PACKAGE = ROOT / "fastmove"
SOURCES = sorted(PACKAGE.rglob("*.py"))


def imported(path):
    package = ".".join(path.relative_to(ROOT).parts[:-1])
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            base = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
            yield from (f"{base}.{alias.name}" for alias in node.names)


def rank(parts):
    """Of a name within the package. One that is no layer's is a public name."""
    return RANKS.get(".".join(parts[:2]), RANKS.get(parts[0], RANKS["__init__"]))


def test_a_module_imports_only_from_its_layer_or_below():
    def goes_up(own, name):
        package, *parts = name.split(".")
        if package != "fastmove" or not parts:
            return False
        if parts[0] == "_core" or parts[:2] == ["transfer", "extension"]:
            return own[0] != "transfer"
        return rank(parts) > rank(own)

    homes = {path: path.relative_to(PACKAGE).with_suffix("").parts for path in SOURCES}
    assert {home[0] for home in homes.values()} == {name.partition(".")[0] for name in RANKS}
    pairs = [(path, name) for path in SOURCES for name in imported(path)]
    assert [(str(path), name) for path, name in pairs if goes_up(homes[path], name)] == []


def test_no_two_classes_share_a_name():
    nodes = (node for path in SOURCES for node in ast.walk(ast.parse(path.read_text())))
    names = collections.Counter(n.name.lstrip("_") for n in nodes if isinstance(n, ast.ClassDef))
    assert [name for name, count in names.items() if count > 1] == []


def test_the_adapters_use_only_public_names():
    adapters = [PACKAGE / f"{name.replace('.', '/')}.py" for name in ADAPTERS]
    ours = {name for path in adapters for name in imported(path) if name.startswith("fastmove.")}
    assert ours and ours <= {f"fastmove.{name}" for name in fastmove.__all__}


def test_no_imports_go_round_in_a_circle():
    names = {path: ".".join(path.relative_to(ROOT).with_suffix("").parts) for path in SOURCES}
    modules = {name.removesuffix(".__init__"): path for path, name in names.items()}
    graph = {
        module: {name if name in modules else name.rpartition(".")[0] for name in imported(path)}
        for module, path in modules.items()
    }
    graphlib.TopologicalSorter(graph).prepare()  # its error names the circle


@pytest.mark.processes
def test_importing_loads_no_tool_and_only_the_named_guards_are_ever_installed(tmp_path):
    code = """
        import copyreg, os, pickle, signal, sys, torch
        homes = [torch, torch.storage, torch.serialization, torch._utils, torch._C, os, signal]
        homes += [torch.Tensor, torch.UntypedStorage, torch.nn.Module]
        homes += [torch._weights_only_unpickler]
        def state():
            names = {f"{home.__name__}.{k}": v for home in homes for k, v in vars(home).items()}
            return names | {repr(key): value for key, value in copyreg.dispatch_table.items()}
        def replaced():
            now = state()
            changed = [name for name, value in before.items() if now.get(name, now) is not value]
            reducers = [name for name in now.keys() - before.keys() if name.startswith("<class")]
            before.update(now)
            return changed + sorted(name.rpartition(".")[2][:-2] for name in reducers)
        before = state()
        import fastmove
        assert (found := replaced()) == [], found
        assert not {f"fastmove.{tool}" for tool in sys.argv[2:]} & sys.modules.keys()

        model, path = torch.nn.Linear(2, 2), sys.argv[1] + "/a.pt"
        fastmove.save(model.state_dict(), path)
        assert (found := replaced()) == ["torch.storage._share_memory_map"], found
        fastmove.load_into(model, path), fastmove.load(path), fastmove.snapshot(model).restore()
        fastmove.pickle.loads(fastmove.pickle.dumps(model))
        assert (found := replaced()) == [], found
        pickle.loads(pickle.dumps(fastmove.portable(model)))  # enters reducers that pass calls on
        kinds = "Generator Parameter Probe Tensor TypedStorage UntypedStorage _WrappedHook device"
        assert (found := replaced()) == kinds.split(), found
        with fastmove.Checkpoints(sys.argv[1]):
            assert (found := replaced()) == ["signal.pause"] * hasattr(signal, "pause"), found
    """
    python(code, tmp_path, *TOOLS, prelude=False)
