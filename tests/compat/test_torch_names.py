"""fastmove/_compat/_torch.py against the installed torch. Run this first on a new torch."""

import ast
import importlib
import io
import re

import pytest
import torch
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

from fastmove._compat import _torch

from ..support import ROOT, quiet

NAMES = {name: path for paths in _torch.NAMES.values() for name, path in paths.items()}
PYTHONS = {"_fields", "_replace", "_asdict", "_getframe", "_Pickler", "_Unpickler", "_slotnames"}
PYTHONS |= {
    "_at_fork_reinit",
    "_exit",
    "_make",
    "_bit_generator",  # NumPy's
    "_register_atexit",
    "_operator",
    *("_condition", "_is_owned"),  # a future's
    *("_cache", "_feed", "_id", "_resource_sharer", "_writer"),  # multiprocessing's
    "_Pickler__settings",
    "_Unpickler__keywords",
}


@pytest.mark.parametrize("name", NAMES)
def test_torch_has_the_name(name):
    if name in ("has_context", "current_stream") and not torch.version.cuda:
        pytest.skip("only CUDA builds have it")
    assert getattr(_torch, name) is not None, NAMES[name]


def owners():
    module = nn.Linear(1, 1)
    optimizer = torch.optim.SGD(module.parameters())
    scheduler = torch.optim.lr_scheduler.CyclicLR(optimizer, 0.1, 0.2)
    optimizer.step()
    traced, file = torch.fx.symbolic_trace(module), io.BytesIO()
    torch.save(torch.ones(1), file)
    return {
        "module": module,
        "sparse tensor": torch.ones(1).to_sparse(),
        "device module": torch.cuda,
        "view": torch.ones(2)[1:],
        "state dict": module.state_dict(),
        "compiled module": torch.compile(module, backend="eager"),
        "checkpointed module": checkpoint_wrapper(module),
        "fx module": traced,
        "fx graph": traced.graph,
        "lazy buffer": nn.UninitializedBuffer(),
        "typed storage": torch.ones(1).storage(),
        "loaded meta storage": torch.load(io.BytesIO(file.getvalue()), "meta").untyped_storage(),
        "inverted transform": torch.distributions.ExpTransform().inv,
        "optimizer": optimizer,
        "scheduled step": optimizer.step,
        "scheduler": scheduler,
        "sequential scheduler": torch.optim.lr_scheduler.SequentialLR(optimizer, [scheduler], []),
        "scaler": torch.amp.GradScaler("cpu"),
    }


def test_what_is_matched_as_a_string():
    with quiet():
        found = owners()
    for owner, names in _torch.ATTRIBUTES.items():
        assert [name for name in names.split() if not hasattr(found[owner], name)] == []
    context = type(found["compiled module"].dynamo_ctx)
    assert (context.__module__, context.__name__) == (_torch.DYNAMO, _torch.COMPILE_CONTEXT)
    normed = nn.utils.parametrizations.weight_norm(nn.Linear(1, 1))
    (hook,) = normed._load_state_dict_pre_hooks.values()
    assert hook.hook.__qualname__ == _torch.WEIGHT_NORM_HOOK
    assert type(normed).__getstate__.__module__ == _torch.PARAMETRIZE
    assert torch.save.__module__ == _torch.SERIALIZATION
    assert importlib.import_module(_torch.PACKAGE_EXPORTER).PackageExporter
    assert importlib.import_module(_torch.QUEUE).ConnectionWrapper


def test_no_private_name_is_used_without_being_listed():
    sources = (
        path
        for path in (ROOT / "fastmove").rglob("*.py")
        if path.name not in ("_torch.py", "_moved.py")
    )
    used, own = set(), {"_fastmove_transient", "_hooks", "_optimizer_", "_seconds", "_fastmove"}
    for node in (node for path in sources for node in ast.walk(ast.parse(path.read_text()))):
        if isinstance(node, ast.FunctionDef):
            own.add(node.name)
        elif isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
            own.add(node.id)
        elif isinstance(node, ast.Attribute):
            is_own = isinstance(node.ctx, ast.Store) and ast.unparse(node.value) == "self"
            (own if is_own else used).add(node.attr)
            assert not re.match(r"torch\.(\w+\.)*_[a-zA-Z]", ast.unparse(node))
        elif isinstance(node, ast.Constant) and isinstance(node.value, str):
            used.add(node.value)
        elif isinstance(node, ast.ImportFrom) and (node.module or "").startswith("torch"):
            assert not re.search(r"[ .]_", ast.unparse(node))
    listed = {path.rpartition(".")[2] for path in NAMES.values()}
    listed |= set(" ".join(_torch.ATTRIBUTES.values()).split()) | {*_torch.FSDP_ATTRIBUTES.split()}
    listed |= {*_torch.GROUP_ATTRIBUTES.split(), *_torch.LOADER_ATTRIBUTES.split()}
    private = {name for name in used if re.fullmatch(r"_[a-zA-Z]\w*", name)}
    assert private - own - listed - PYTHONS == set()


def test_a_missing_name_is_an_error_that_names_it(monkeypatch):
    monkeypatch.setitem(_torch.NAMES, "flying", {"wings": "_C._wings"})
    with pytest.raises(RuntimeError, match=r"needs torch\._C\._wings for flying.*Upgrade"):
        _torch.wings()
