"""What earlier releases and stock torch wrote from a GPU still opens, here too."""

import ast
import pickle
import re

import pytest
import torch

import fastmove

from . import across_torch, samples  # noqa: F401
from .support import LEGACY_NEEDS_TRUST, ROOT, SAMPLES, python, quiet, shares

DEVICE = torch.device("cuda:0" if torch.cuda.is_available() else "cpu")


def check_state(state):
    assert state["weight"].tolist() == torch.arange(12.0).reshape(3, 4).tolist()
    assert shares(state["weight"], state["row"]) and state["row"].tolist() == [4, 5, 6, 7]
    assert (state["weight"].device, state["step"]) == (DEVICE, 7)


@pytest.mark.parametrize("name", ["record-v1.pkl", "mixin-v1.pkl", "checkpoint-v1.pt"])
def test_whole_objects(name):
    with quiet():
        boxes = [fastmove.load(SAMPLES / name, weights_only=False)]
        if name.endswith(".pkl"):
            boxes.append(pickle.loads((SAMPLES / name).read_bytes()))
        for box in boxes:
            check_state(box.value)
            assert (box.value["device"], box.secret, box.tagged.slot) == (DEVICE, None, 5)
            assert box.trainer.scheduler.last_epoch == 2 and len(box.trainer.train(1)) == 1
            assert box.plain(torch.ones(2)).shape == (2,) and box.conv.state_dict()
            assert box.sparse.to_dense().trace() == 2 and box.nested.unbind()[0].sum() == 2
            assert box.wrapper.inner == 1 and torch.nn.parameter.is_lazy(box.lazy)
            with pytest.raises(RuntimeError, match="rebind"):
                box.schedule.step()


@pytest.mark.parametrize("name", ["state-dict-v1.pt", "stock.pt", "stock-legacy.pt"])
def test_state_dicts(name):
    with quiet():
        state = fastmove.load(
            SAMPLES / name, weights_only=not (LEGACY_NEEDS_TRUST and "legacy" in name)
        )
    check_state(state)
    assert state["device"] == DEVICE


@pytest.mark.parametrize("loads", [pickle.loads, fastmove.pickle.loads])
@pytest.mark.parametrize(
    "name",
    [*(f"envelope-v1-protocol-{n}" for n in range(4)), "inline-protocol-2", "compact-protocol-2"],
)
def test_old_protocols(name, loads):
    with quiet():
        check_state(loads((SAMPLES / f"{name}.pkl").read_bytes()))


def test_a_stock_pickle_of_cuda_tensors():
    with quiet():
        state = fastmove.pickle.loads((SAMPLES / "stock.pkl").read_bytes())
    assert state["row"].tolist() == [4, 5, 6, 7]  # stock pickle has not kept the sharing
    assert state["device"] == state["weight"].device == DEVICE


@pytest.mark.parametrize("loads", [pickle.loads, fastmove.pickle.loads])
def test_a_scopes_steps(loads):
    with quiet():
        model, box = loads((SAMPLES / "mixin-steps.pkl").read_bytes())
    check_state(model.state)
    assert shares(box.value, model.state["weight"]) and len(model._forward_hooks) == 1
    assert (model.traced(total := torch.ones(1)), total) == (-3, 3)


@pytest.mark.parametrize("loads", [pickle.loads, fastmove.pickle.loads])
def test_chunks(loads):
    with quiet():
        first, second = loads((SAMPLES / "mixin-chunks.pkl").read_bytes())
    check_state(first.value)
    assert shares(second.value, first.value["weight"])


@pytest.mark.parametrize("loads", [pickle.loads, fastmove.pickle.loads])
def test_rare_names(loads):
    with quiet():
        stored = pickle.loads((SAMPLES / "rare-v1.pkl").read_bytes())
        rare = {key: loads(data) for key, data in stored.items()}
    check_state(rare["by value"])
    assert rare["dill"].param_groups[0]["lr"] == 0.5
    assert isinstance(rare["compiled"]._orig_mod, torch.nn.ReLU)
    assert rare["marked"].note is None and isinstance(rare["marked"].step, rare["guarded"])
    assert isinstance(rare["error"], TypeError) and "obj['lock']" in str(rare["error"])
    assert rare["device class"][0] is torch.device
    assert rare["bare storage"].tolist() == [1, 1] and rare["generator"].initial_seed() == 5


@pytest.mark.parametrize("version", ["2.13", "2.14"])
def test_compiled_modules_from_either_torch(version):
    stored = pickle.loads((SAMPLES / f"compiled-torch-{version}.pkl").read_bytes())
    with quiet():
        failures = {writer: across_torch.failures(rows) for writer, rows in stored.items()}
    assert failures == {"3bc6cdb": [], "71db7cb": [], "0.2.0": []}


def test_public_functions_and_classes():
    pytest.importorskip("lightning")
    pytest.importorskip("skorch")
    from .samples.make import public

    stored = pickle.loads((SAMPLES / "public-v1.pkl").read_bytes())
    assert len(stored) == 23 and set(stored) <= set(public())


def passed_on(path):
    """The names in a source file that are used other than by calling them."""
    nodes = list(ast.walk(ast.parse(path.read_text())))
    calls = [node for node in nodes if isinstance(node, ast.Call)]
    called = {c.args[0] if ast.unparse(c.func) == "map" else c.func for c in calls}
    names = [node for node in nodes if isinstance(node, ast.Name) and node not in called]
    variables = {name.id for name in names if isinstance(name.ctx, ast.Store)}
    attributes = {n.attr for n in nodes if isinstance(n, ast.Attribute) and n not in called}
    return {name.id for name in names} - variables | attributes


def nameable():
    """The classes in `_wire` and `_record`, and their functions that some code passes on."""
    package = ROOT / "fastmove"
    for path in [package / "_record.py", *(package / "_wire").glob("*.py")]:
        module = ".".join(path.relative_to(ROOT).with_suffix("").parts)
        importing = re.compile(rf"_wire.*\b{path.stem}\b|import.* _record")
        users = [p for p in package.rglob("*.py") if importing.search(p.read_text())]
        values = set().union(*map(passed_on, users))
        for node in ast.parse(path.read_text()).body:
            is_passed = isinstance(node, ast.FunctionDef) and node.name in values
            if is_passed or isinstance(node, ast.ClassDef):
                yield f"{module}.{node.name}"


def test_a_sample_covers_whatever_a_pickle_can_name():
    """By what the source could write, and by what the samples' own objects write today."""
    pytest.importorskip("lightning")
    pytest.importorskip("skorch")
    result = python("""
        from unittest import mock
        from tests.samples import make
        from tests.samples.names import names_in
        from tests.support import SAMPLES
        warnings.simplefilter("ignore")
        names = [name for name in make.WRITERS if not name.startswith("stock")]
        print(*set().union(*(names_in(name, (SAMPLES / name).read_bytes()) for name in names)))
        with mock.patch.object(make, "DEVICE", "cpu"):
            print(*set().union(*(names_in(name, make.WRITERS[name]()) for name in names)))
    """)
    covered, written = (set(line.split()) for line in result.stdout.splitlines())
    # Named by accident in the first release, and never since.
    assert {"fastmove.formats.stock._FollowingDevice"} < covered
    assert written - covered == set()
    assert set(nameable()) - covered == set()
