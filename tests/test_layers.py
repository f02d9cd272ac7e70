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
PACKAGE = ROOT / "fastmove"
SOURCES = sorted(PACKAGE.rglob("*.py"))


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


def test_a_module_imports_only_from_its_layer_or_below():
    def goes_up(own, name):
        parts = name.split(".")
        if parts[0] != "fastmove" or len(parts) == 1:
            return False
        if parts[1] == "_core" or parts[1:3] == ["transfer", "extension"]:
            return own != "transfer"
        return RANKS.get(parts[1], RANKS["__init__"]) > RANKS[own]

    rooms = {path: path.relative_to(PACKAGE).parts[0].removesuffix(".py") for path in SOURCES}
    pairs = [(path, name) for path in SOURCES for name in imported(path)]
    assert [(str(path), name) for path, name in pairs if goes_up(rooms[path], name)] == []


def test_the_adapters_use_only_public_names():
    adapters = [
        PACKAGE / "integrations" / f"{name}.py" for name in ("lightning", "skorch", "distributed")
    ]
    ours = {name for path in adapters for name in imported(path) if name.startswith("fastmove.")}
    assert ours and ours <= {f"fastmove.{name}" for name in fastmove.__all__}


def test_no_imports_go_round_in_a_circle_within_a_folder():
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
