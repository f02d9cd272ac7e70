import argparse
import collections
import contextlib
import functools
import io
import pickle
import random
import re
import sys
import types

import numpy as np
import pytest
import safetensors.torch
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import fastmove

from ..files_of import RESTRICTED, WRITERS, Counting, every_format, flipped, loaded
from ..fuzz import properties
from ..graphs import assert_isomorphic, graphs
from ..support import Net, assert_same, quiet, shares
from ..test_load import saved, with_graph

BUILT = []


class Noisy:
    def __reduce__(self):
        return note, ()


def note():
    BUILT.append(1)


@contextlib.contextmanager
def vanishing():
    """A module whose classes exist only inside the block."""
    module = sys.modules["gone"] = types.ModuleType("gone")
    module.Config = type("Config", (), {"__module__": "gone"})
    module.Bag = type("Bag", (dict,), {"__module__": "gone"})
    try:
        yield module
    finally:
        del sys.modules["gone"]


def paths(value, path=(), depth=4):
    yield path, value
    if depth and type(value) in (dict, collections.OrderedDict, list, tuple):
        for key in list(value) if isinstance(value, dict) else range(len(value)):
            if isinstance(key, (str, int, tuple, float, bytes, torch.dtype)) or key is None:
                yield from paths(value[key], (*path, key), depth - 1)


@every_format
def test_every_path_gives_what_indexing_gives(kind):
    base, state = torch.arange(12.0), Net().state_dict()
    keys = {7: base[2:], (1, "a"): [base], None: 1.5, b"raw": (), torch.float16: "é", 2.5: 2**70}
    obj = {"ema": state, "rows": [base[:4], (base[4:], None)], "model": state, "keys": keys}
    data = WRITERS[kind](obj)
    for path, expected in [*paths(obj), (("rows", -1, 0, 2), base[6]), ((), obj)]:
        result = fastmove.load(io.BytesIO(data), weights_only=kind in RESTRICTED, select=path)
        assert_same(result, expected)
    model = loaded(kind, obj, select="model")
    assert model._metadata == state._metadata and shares(
        model["head.weight"], model["embed.weight"]
    )


@pytest.mark.parametrize("kind", ["fastmove", "record", "envelope", "inline"])
@settings(max_examples=60)
@given(nodes=graphs(["cpu"]), data=st.data())
def test_any_part_of_a_random_graph(kind, nodes, data):
    index = data.draw(st.integers(0, len(nodes) - 1))
    file = io.BytesIO(WRITERS[kind](nodes))
    assert_isomorphic([fastmove.load(file, weights_only=False, select=index)], [nodes[index]])


@every_format
def test_nothing_outside_is_imported_or_called(kind):
    omegaconf = pytest.importorskip("omegaconf")
    state, BUILT[:] = Net().state_dict(), []
    with vanishing() as gone:
        config = gone.Config()
        config.held = state["embed.weight"]  # so that the pickle has it inside the config
        others = np.float64(1), omegaconf.OmegaConf.create({"a": [1]}), config, Noisy()
        data = WRITERS[kind](gone.Bag(before=others, model=state, after=Noisy()))
    result = fastmove.load(io.BytesIO(data), weights_only=kind in RESTRICTED, select="model")
    assert_same(result, state)
    assert BUILT == []


def test_a_part_that_leads_back_to_the_whole():
    obj = {"part": [], "other": torch.ones(2)}
    obj["part"].append(obj)
    part = loaded("torch", obj, select="part")
    assert part[0]["part"] is part and part[0]["other"].sum() == 2
    with pytest.raises(pickle.UnpicklingError, match=r"test_select\.note"):
        obj["noisy"] = Noisy()
        loaded("torch", obj, select="part")


def test_a_value_that_is_changed_through_the_memo():
    graph = b"\x80\x02](]q\x00K\x01ah\x00K\x02ae."
    assert (
        fastmove.load(io.BytesIO(with_graph(graph)), select=0) == [1, 2] == pickle.loads(graph)[0]
    )


@pytest.mark.parametrize("kind", ["torch", "fastmove", "legacy", "record"])
def test_only_the_part_is_read_and_checked(kind):
    obj = {name: {str(i): torch.randn(50_000) for i in range(10)} for name in "abc"}
    data = flipped(WRITERS[kind](obj), obj["c"]["3"])
    file = Counting(data)
    assert_same(fastmove.load(file, weights_only=False, select="b"), obj["b"])
    assert kind == "record" or file.total <= len(data) / 3 + len(data) / 100 + (70 << 10)
    if kind != "legacy":
        with pytest.raises(fastmove.CorruptDataError, match="checksum"):
            fastmove.load(io.BytesIO(data), weights_only=False, select="c")


@pytest.mark.compiled
def test_a_state_dict_beside_anything_takes_the_fast_path(monkeypatch):
    data = saved({"ema": Net().state_dict(), "noisy": Noisy(), "model": Net().state_dict()})
    monkeypatch.setattr("fastmove.formats.keyed.KeyedReader._build", None)
    assert len(fastmove.load(io.BytesIO(data), select="model")) == 6


@every_format
@pytest.mark.parametrize(
    ("select", "text"),
    [
        ("modle", "has the keys 'model', 'steps', 'a\\\\x1b'"),
        (("model", "bias"), r"\['model'\], which has the keys 'weight'"),
        ("model.weight", "as a tuple"),
        ("model.", "without its last dot"),
        (("steps", 2), "indices 0 to 1"),
        (("steps", "0"), "indices 0 to 1"),
        (("steps", 0, "x"), "is a int"),
    ],
)
def test_a_missing_key_lists_what_is_there(kind, select, text):
    with pytest.raises(KeyError) as caught:
        loaded(
            kind, {"model": {"weight": torch.ones(1)}, "steps": [1, 2], "a\x1b": 0}, select=select
        )
    assert re.search(text, caught.value.args[0])


@every_format
@pytest.mark.parametrize("key", [torch.device("cpu"), (0, torch.device("cpu"))])
def test_a_device_as_a_key(kind, key):
    assert loaded(kind, {"by": {key: torch.ones(2)}}, select=("by", key)).tolist() == [1, 1]


def test_keys_that_are_objects():
    assert loaded("protocol-5", {np.int64(1): "a", np.str_("b"): "c"}, select=1) == "a"
    assert loaded("protocol-5", {np.int64(1): "a", np.str_("b"): "c"}, select="b") == "c"


def test_objects_are_indexed_by_their_own_method():
    net = torch.nn.Sequential(torch.nn.Linear(1, 2))
    assert loaded("record", {"net": net}, select=("net", 0)).out_features == 2
    with pytest.raises(TypeError, match="tuple of keys"):
        loaded("torch", {}, select=["a"])


def test_safetensors_and_mmap(tmp_path):
    state = {"a": torch.randn(100_000), "b": torch.randn(3, 2)}
    file = Counting(safetensors.torch.save(state))
    assert_same(fastmove.load(file, select="b"), state["b"])
    assert file.total < 1000
    with pytest.raises(KeyError, match="'a', 'b'"):
        fastmove.load(io.BytesIO(file.getvalue()), select="c")
    torch.save(state, tmp_path / "f")
    assert_same(fastmove.load(tmp_path / "f", select=("b", 1), mmap=True), state["b"][1])


PARTS = [
    *(np.float32(1), argparse.Namespace(), collections.defaultdict(list, a=[]), range(3)),
    *(frozenset(), torch.nn.Linear(1, 1), {1}, b"x", bytearray(2), 1j, 2**3000, torch.Size([1])),
    *(collections.Counter("ab"), torch.eye(2).to_sparse(), [[Noisy()]], torch.Generator()),
]


@pytest.mark.parametrize("part", PARTS, ids=lambda part: type(part).__name__)
def test_a_part_gets_what_torch_would_allow_it(part):
    theirs = properties.outcome(torch.load, saved(part))
    data = saved({"first": [part, Noisy()], "part": part})
    ours = properties.outcome(lambda *a, **k: fastmove.load(*a, select="part", **k), data)
    assert (type(ours[0]), type(ours[1])) == (type(theirs[0]), type(theirs[1]))


def test_mutated_graphs_never_run_more_than_torch_would(monkeypatch):
    """Where torch takes the whole, the part is the same. Nothing forbidden ever runs."""
    source, BUILT[:], compared = random.Random(0), [], 0
    clean = {"a": properties.objects()[0], "b": properties.objects()[2]}
    clean["c"] = [clean["a"], properties.objects()[1]]
    for obj in (clean, {"noisy": Noisy(), **clean}):
        records = properties.unzipped(saved(obj))
        for _ in range(1500):
            graph, key = properties.mutated(records["data.pkl"], source), source.choice("abc")
            data = properties.zipped({**records, "data.pkl": graph})
            load = functools.partial(fastmove.load, select=key)
            ours, error = properties.outcome(load, data)
            whole, their_error = properties.outcome(torch.load, data)
            if not (error or their_error):
                assert properties.described(ours, {}) == properties.described(whole[key], {}), graph
                compared += 1
    assert BUILT == [] and compared > 50


def test_deep_nesting_that_is_fetched_at_every_level():
    depth = 9_999
    puts = (b"]r" + n.to_bytes(4, "little") for n in range(depth))
    gets = (b"j" + n.to_bytes(4, "little") for n in range(depth))
    graph = b"\x80\x02" + b"".join(puts) + b"a" * (depth - 1) + b"(" + b"".join(gets) + b"t\x86."
    levels = fastmove.load(io.BytesIO(with_graph(graph)), select=1)
    assert len(levels) == depth and levels[0][0] is levels[1]


def refusal(data, **keywords):
    with pytest.raises(pickle.UnpicklingError) as caught:
        fastmove.load(data if hasattr(data, "read") else io.BytesIO(data), **keywords)
    return str(caught.value)


@pytest.mark.parametrize("kind", RESTRICTED)
def test_a_refusal_names_every_global_before_any_data_is_read(kind):
    obj = [torch.randn(1_000_000), Noisy(), argparse.Namespace(), np.float64(1), range(2)]
    file = Counting(WRITERS[kind](obj))
    text = refusal(file)
    for name in ("test_select.note", "argparse.Namespace", "numpy.dtype", "builtins.range"):
        assert name in text
    assert "select=" in text and file.total < 200_000


def test_a_protocol_that_torch_refuses_reads_no_data():
    file = Counting(saved(torch.randn(1_000_000), pickle_protocol=4))
    with quiet():
        assert "pickle_protocol=2" in refusal(file)
    assert file.total < 200_000


@pytest.mark.parametrize("numpy_1", [False, True])
def test_a_refusals_advice_works(numpy_1):
    obj = [np.float64(1.5), np.arange(2, dtype=np.int16), argparse.Namespace(lr=1), np.str_("a")]
    graph = properties.unzipped(saved(obj))["data.pkl"]
    data = with_graph(graph.replace(b"numpy._core", b"numpy.core") if numpy_1 else graph)
    (advice,) = (line for line in refusal(data).splitlines() if "add_safe_globals" in line)
    before = torch.serialization.get_safe_globals()
    try:
        exec(advice.strip(), {})
        assert repr(fastmove.load(io.BytesIO(data))) == repr(obj)
    finally:
        torch.serialization.clear_safe_globals()
        torch.serialization.add_safe_globals(before)


@pytest.mark.parametrize("name", [b"a\x1b[2J\nb", b"os\nsystem", b"a\nb]);print(1"])
def test_a_refusal_gives_no_advice_that_a_file_could_bend(name):
    text = refusal(with_graph(b"\x80\x02c" + name + b"\n."))
    assert "add_safe_globals" not in text and "\x1b" not in text


class Scaled(dict):
    def __setstate__(self, state):
        self["w"] = self["w"] * state["scale"]


@pytest.mark.parametrize("save", [torch.save, fastmove.pickle.dump, pickle.dump])
def test_a_trusted_load_lets_a_dicts_own_code_run(save):
    value = Scaled(w=torch.ones(1))
    value.scale = 5
    save({"scaled": value, "counts": collections.defaultdict(int, a=1)}, file := io.BytesIO())
    for path, expected in ((("scaled", "w"), 5), (("counts", "b"), 0)):
        file.seek(0)
        assert fastmove.load(file, weights_only=False, select=path) == expected


@pytest.mark.parametrize("protocol", [0, 2, 5])
def test_one_pickle_is_taken_from_a_stream(protocol):
    stream = io.BytesIO(b"".join(pickle.dumps({"a": n}, protocol) for n in (1, 2)))
    assert [fastmove.load(stream, weights_only=False, select="a") for _ in range(2)] == [1, 2]


@pytest.mark.parametrize("module", [pickle, fastmove.pickle])
def test_a_part_gets_its_own_out_of_band_buffer(module):
    buffers = []
    data = module.dumps({"a": np.zeros(3), "b": np.ones(3)}, 5, buffer_callback=buffers.append)
    part = fastmove.load(io.BytesIO(data), weights_only=False, buffers=buffers, select="b")
    assert part.tolist() == [1, 1, 1]


@pytest.mark.compiled
@pytest.mark.parametrize("wrap", [list, tuple, lambda items: dict.fromkeys(items)])
def test_a_simple_graph_is_not_cut(monkeypatch, wrap):
    base = torch.arange(6.0)
    items = [torch.nn.Parameter(base), base[2:], torch.device("cpu"), torch.Size([2])]
    torch.save({"other": torch.ones(99), "part": {"items": wrap(items)}}, file := io.BytesIO())
    monkeypatch.setattr("fastmove.formats.keyed.cut_to_selection", None)
    found = list(fastmove.load(io.BytesIO(file.getvalue()), select="part")["items"])
    assert_same(found, items)
    assert shares(found[0], found[1])
    assert fastmove.load(io.BytesIO(file.getvalue()), select=("other", 3)) == 1


class Positional(dict):
    """Like the outputs of transformers' models."""

    def __getitem__(self, key):
        return list(self.values())[key] if type(key) is int else super().__getitem__(key)


class PartlyByArguments(dict):
    def __reduce__(self):
        return type(self), ({"a": self["a"]},), None, None, iter([("b", self["b"])])


@every_format
@pytest.mark.parametrize("cls, key", [(Positional, 0), (PartlyByArguments, "a")])
def test_a_key_that_only_the_class_knows(kind, cls, key):
    data = io.BytesIO(WRITERS[kind]({"out": cls(a=5, b=6)}))
    assert fastmove.load(data, select=("out", key), weights_only=False) == 5


def test_a_tensor_is_found_anywhere_in_a_long_list_of_plain_rows():
    noted = collections.OrderedDict(step=1)
    noted.note = torch.ones(2)
    plain = [{"step": step} for step in range(32)]
    rows = [*plain, noted, *plain, {torch.ones(3): 0}, *plain, [(torch.ones(4),)], *plain]
    part = loaded("torch", {"rows": rows}, select="rows")
    assert [len(t) for t in (part[32].note, *part[65], part[98][0][0])] == [2, 3, 4]
