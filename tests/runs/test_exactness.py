"""Whatever `save` accepts, `restore` brings back exactly, or `save` says so at once."""

import collections
import copy
import random

import numpy as np
import pytest
import torch
import torch.distributed as dist
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from torch import nn

import fastmove
from fastmove import Checkpoints

from .conftest import resumed

DTYPES = [torch.float32, torch.float64, torch.bfloat16, torch.int64, torch.uint8, torch.bool]
DTYPES_OF_ARRAYS = [torch.float32, torch.int64, torch.uint8, torch.bool]  # a float keeps its own
GENERATORS = [
    np.random.default_rng,
    np.random.RandomState,
    np.random.Philox,
    lambda seed: np.random.Generator(np.random.MT19937(seed)),
    random.Random,
    lambda seed: torch.Generator().manual_seed(seed),
]
NUMPY_VALUES = [
    lambda n: np.float32(n / 7),
    lambda n: np.cos(n),
    lambda n: np.uint64(2**63 + n),
    lambda n: np.bool_(n % 2),
    lambda n: np.longdouble(n) / 3,
    lambda n: np.str_(n),
    lambda n: np.datetime64(n, "D"),
    lambda n: np.array([f"label {n}", ""]),
    lambda n: np.arange(n % 5, dtype=">i2"),
    lambda n: np.arange(6.0)[::-2] + n * np.ones((2, 1)),
    lambda n: np.broadcast_to(np.array(n), (2, 2)),
    lambda n: np.array([(n, 0.5)], [("a", "i4"), ("b", "f8")]),
    lambda n: {np.int64(n): np.float16(1), "set": {np.int32(n)}},
]

SHAPES = st.sampled_from([(), (3,), (2, 3), (0,)])
LEAVES = st.one_of(
    st.tuples(st.just("tensor"), SHAPES),
    st.tuples(st.just("tensor"), st.just((3,))),
    st.tuples(st.just("array"), SHAPES),
    st.tuples(st.just("generator"), st.integers(0, len(GENERATORS) - 1)),
    st.tuples(st.just("numpy"), st.integers(0, len(NUMPY_VALUES) - 1)),
    st.tuples(st.sampled_from(["plain", "cycle", "module", "history"]), st.none()),
)
SPECS = st.recursive(
    LEAVES,
    lambda inner: st.tuples(
        st.sampled_from(["dict", "list", "tuple"]), st.lists(inner, max_size=4)
    ),
    max_leaves=10,
)


class Builder:
    """Two builders give states of one outline that differ in values, sharing, dtypes and order."""

    def __init__(self, seed):
        self.random, self.made = random.Random(seed), collections.defaultdict(list)
        self.torch = torch.Generator().manual_seed(seed)

    def build(self, spec):
        kind, detail = spec
        earlier = self.made[repr(spec)]
        may_repeat = "module" not in repr(spec) and earlier and self.random.random() < 0.4
        earlier.append(self.random.choice(earlier) if may_repeat else getattr(self, kind)(detail))
        return earlier[-1]

    def dict(self, specs):
        items = [(f"k{number}", self.build(spec)) for number, spec in enumerate(specs)]
        return dict(self.random.sample(items, len(items)))

    def list(self, specs):
        return [self.build(spec) for spec in specs]

    def tuple(self, specs):
        return tuple(self.list(specs))

    def tensor(self, shape):
        earlier = self.made[repr(("tensor", shape))] + self.made["weights"] * (shape == (3,))
        if earlier and self.random.random() < 0.4:
            return self.random.choice(earlier).detach()
        if shape == (3,) and self.random.random() < 0.3:  # views that overlap in part
            self.made["base"] = self.made["base"] or [torch.randn(6, generator=self.torch)]
            start = self.random.randrange(4)
            return self.made["base"][0][start : start + 3].detach()
        values = torch.rand(shape, generator=self.torch) * 99
        return values.to(self.random.choice(DTYPES if not shape else DTYPES_OF_ARRAYS))

    def array(self, shape):
        values = (torch.rand(shape, generator=self.torch) * 99).numpy()
        return values.astype(self.random.choice(["f4", "f8", "i8"]))

    def generator(self, number):
        return GENERATORS[number](self.random.randrange(99))

    def numpy(self, number):
        return NUMPY_VALUES[number](self.random.randrange(99))

    def plain(self, _):
        return self.random.choice([None, 2**70, -0.0, "text", b"bytes", [1, (2, 3)], {"a": {4}}])

    def cycle(self, _):
        tree = {"value": self.random.random(), "children": []}
        tree["children"].append({"parent": tree})
        return tree

    def history(self, _):
        return [
            self.tensor(self.random.choice([(), (3,)])) for _ in range(self.random.randrange(4))
        ]

    def module(self, _):
        layers = [(name, nn.Linear(2, 3)) for name in self.random.sample("abc", 3)]
        model = nn.ModuleDict(layers)
        model.register_buffer("best", self.tensor(()).clone())
        optimizer = torch.optim.Adam(model.parameters(), np.float64(self.random.random()))
        for _ in range(self.random.randrange(3)):
            optimizer.zero_grad()
            sum(layer(torch.randn(2)).square().sum() for _, layer in layers).backward()
            optimizer.step()
        self.made["weights"].append(model["a"].bias)
        return {"model": model, "optimizer": optimizer}


def draw(generator):
    if isinstance(generator, torch.Generator):
        return generator.get_state().tolist()
    twin = copy.deepcopy(generator)
    return twin.random_raw() if isinstance(twin, np.random.BitGenerator) else twin.random()


def described(value, within=()):
    """All that has to come back, as plain data."""
    if id(value) in within:
        return "cycle", len(within) - within.index(id(value))
    below = (*within, id(value))
    if isinstance(value, nn.Module):
        return described([value.state_dict(), {n: p.grad for n, p in value.named_parameters()}])
    if isinstance(value, dict) and "optimizer" in value:
        named, optimizer = value["model"].named_parameters(), value["optimizer"]
        states = {name: optimizer.state.get(parameter) for name, parameter in named}
        return described([value["model"], states, optimizer.param_groups[0]["lr"]])
    if isinstance(value, dict):
        return {key: described(item, below) for key, item in value.items()}
    if isinstance(value, (list, tuple)):
        return type(value), [described(item, below) for item in value]
    if isinstance(value, (torch.Tensor, np.ndarray)):
        return type(value), value.dtype, value.shape, value.tolist()
    if "random" in type(value).__module__ or isinstance(value, torch.Generator):
        return type(value), draw(value)
    return (type(value), value) if isinstance(value, set) else (type(value), repr(value))


@pytest.mark.parametrize("is_sharded", [False, True])
@settings(max_examples=80, suppress_health_check=list(HealthCheck))
@given(specs=st.lists(SPECS, min_size=1, max_size=4), seed=st.integers(0, 999))
def test_a_generated_state_comes_back(tmp_path_factory, join, is_sharded, specs, seed):
    if is_sharded and not dist.is_initialized():
        join()
    saved, fresh = (Builder(2 * seed + side).dict(specs) for side in (0, 1))
    resumed(folder := tmp_path_factory.mktemp("run"), saved, fresh)
    assert described(fresh) == described(saved)
    assert is_sharded or torch.load(folder / "step-00000001.pt").keys() > saved.keys()


def filled(value):
    model = nn.Linear(2, 2, bias=False)
    nn.init.constant_(model.weight, value)
    return model


@pytest.mark.parametrize("best", [1.0, 2.0])
@pytest.mark.parametrize(
    "alias", [lambda m: m.state_dict(), lambda m: dict(m.named_parameters())], ids=["view", "same"]
)
def test_what_was_saved_apart_comes_apart(run, alias, best):
    model = filled(0)
    fresh = {"best": alias(model), "model": model}
    run({"model": filled(2), "best": filled(best).state_dict()}, fresh)
    assert model.weight[0, 0] == 2
    nn.init.zeros_(model.weight)
    assert fresh["best"]["weight"][0, 0] == best


def test_what_was_saved_shared_stays_shared(run):
    def start(value):
        flat, model = torch.full((6,), value), filled(0)
        model.weight.data = flat[1:5].view(2, 2)
        return {"flat": flat, "model": model}

    fresh = run(start(3.0), start(0.0))
    fresh["flat"] += 1
    assert fresh["model"].weight.eq(4).all()


def test_lists_arrays_and_generators_are_filled_in_place(run):
    def start(n):
        arrays = [np.full(3, n), np.array([str(n)])]
        return [torch.full((2,), n)], *arrays, np.random.default_rng(n), np.random.RandomState(n)

    saved, own = start(7), start(0)
    saved[3].spawn(2), saved[4].randn()
    tensor = own[0][0]
    fresh = run(dict(enumerate(saved)), dict(enumerate(own)))
    assert all(a is b for a, b in zip(fresh.values(), own)) and own[0][0] is tensor
    assert described(own) == described(saved) and own[4].randn() == saved[4].randn()
    assert own[3].spawn(1)[0].random() == saved[3].spawn(1)[0].random()


def test_a_tensor_keeps_its_identity_and_takes_the_saved_dtype(run):
    best = torch.tensor(0)
    run({"best": torch.tensor(0.75)}, {"best": best})
    assert best == 0.75


@pytest.mark.parametrize("shape", [(), (2,)])
def test_another_reference_to_a_tensor_changes_nothing(run, shape):
    alone, shared = (torch.zeros(shape, dtype=torch.float64) for _ in range(2))
    other = shared.detach()
    run(dict.fromkeys("ab", torch.ones(shape)), {"a": alone, "b": shared})
    assert alone.dtype == shared.dtype == (torch.float64 if shape else torch.float32)
    assert shared.eq(1).all() and (not shape or other.eq(1).all())


@pytest.mark.parametrize("dtype", [torch.float64, torch.int64])
@pytest.mark.parametrize("index", [1, slice(1, 2)])
def test_a_view_is_filled_in_place(run, dtype, index):
    flat = torch.zeros(3, dtype=dtype)
    run({"view": torch.ones(3, dtype=torch.int8)[index]}, {"view": flat[index]})
    assert flat.tolist() == [0, 1, 0]


def test_a_state_dict_of_one_number_fills_its_module(run):
    module = with_buffer(torch.tensor(0.0, dtype=torch.float64))
    run({"model": with_buffer(torch.tensor(2.0)).state_dict()}, {"model": module.state_dict()})
    assert module.best == 2


@pytest.mark.parametrize(
    "holder",
    [lambda t: t, lambda t: [t], nn.Parameter, lambda t: nn.ParameterList([t]), lambda t: t[0]],
)
def test_an_overflow_is_refused_and_nothing_changes(run, holder):
    own, saved = torch.zeros(1, dtype=torch.half), {"x": holder(torch.tensor([7e4]))}
    with pytest.raises(RuntimeError, match=r"(?s)'x.*too large.*wider range.*changed nothing"):
        run(saved, {"x": holder(own)})
    assert own == 0


def test_without_strict_an_overflow_is_named(run):
    with pytest.warns(UserWarning) as caught:
        run({"x": torch.tensor([300])}, {"x": torch.zeros(2, dtype=torch.int8)[:1]}, strict=False)
    assert any("'x' are too large" in str(each.message) for each in caught)


def test_a_long_history_comes_back_with_the_odd_rows_in_it(run):
    rows = [{"step": n, "losses": [(0.5, n)]} for n in range(600)]
    rows[130]["losses"].append(np.float32(2))
    rows[260][np.int64(3)] = None
    rows[390]["weight"], rows[391]["rows"] = torch.ones(2), rows
    own = run({"rows": rows}, {"rows": []})["rows"]
    assert own[391].pop("rows") is own and rows[391].pop("rows") is rows
    assert described(own) == described(rows)


@pytest.mark.parametrize("part", [lambda m: m, lambda m: m.state_dict()])
def test_a_model_in_another_precision_stays_in_it(run, part):
    saved, model = nn.BatchNorm1d(2), nn.BatchNorm1d(2).bfloat16()
    saved.running_mean += 1 / 3
    with pytest.warns(UserWarning, match="rounded.*running_mean"):
        run({"model": part(saved)}, {"model": part(model)})
    assert model.running_mean.equal(saved.running_mean.bfloat16())


def test_a_plain_value_leads_back_to_the_live_container(run):
    def start(value):
        node = {"weight": torch.tensor(value), "children": []}
        node["children"] += [{"parent": node}] * value
        return {"node": node}

    node = run(start(2), start(0))["node"]
    assert node["weight"] == 2 and node["children"][1]["parent"] is node


def test_shared_parts_are_gone_through_once(run):
    def start(leaf):
        for _ in range(80):
            leaf = {"left": leaf, "right": leaf}
        return leaf

    fresh = run(
        {"tensors": start(torch.ones(1)), "plain": start(np.float32(1))},
        {"tensors": start(own := torch.zeros(1)), "plain": start(0)},
    )
    assert own == 1 and fresh["plain"]["left"] is fresh["plain"]["right"]


def test_a_defaultdict_of_tensors_stays_one(run):
    saved = collections.defaultdict(lambda: 0, a=torch.ones(1))
    sums = run({"sums": saved}, {"sums": collections.defaultdict(lambda: 0)})["sums"]
    assert (sums["a"], sums["b"]) == (1, 0)


def looped():
    (pair := ([],))[0].append(pair)
    return pair


@pytest.mark.parametrize(
    "value", [collections.deque([1]), np.array([None]), 1 << 4000, looped()], ids=type
)
def test_a_value_that_needs_trust_is_announced_by_the_save_that_first_has_it(tmp_path, value):
    with Checkpoints(tmp_path) as checkpoints:
        checkpoints.save({"value": 0}, 1)
        with pytest.warns(UserWarning, match="weights_only=False"):
            checkpoints.save({"value": value}, 2)
        checkpoints.save({"value": value}, 3)
        checkpoints.restore(state := {"value": 0}, weights_only=False)
    assert repr(state["value"]) == repr(value)


def test_load_into_opens_a_checkpoints_file(tmp_path):
    with Checkpoints(tmp_path) as checkpoints:
        checkpoints.save({"model": filled(1), "counts": np.arange(3), "lr": np.float32(2)}, 1)
    state = {"model": filled(0), "counts": (counts := np.zeros(3, int)), "lr": 0}
    assert not any(fastmove.load_into(state, checkpoints.path(1)))
    assert state["model"].weight[0, 0] == 1 and counts[2] == 2 and type(state["lr"]) is np.float32
    fastmove.load_into(model := filled(0), checkpoints.path(1), select="model")
    assert model.weight[0, 0] == 1


def trained(names, kind=torch.optim.Adam, steps=1, grouped=False):
    model = nn.ModuleDict({name: filled(1) for name in names})
    groups = [{"params": [model[n].weight], "lr": ord(n) / 1000} for n in names]
    optimizer = kind(groups if grouped else model.parameters())
    for _ in range(steps):
        sum(ord(name) * model[name].weight.sum() for name in names).backward()
        optimizer.step(), optimizer.zero_grad()
    return {"model": model, "optimizer": optimizer}


def moments(state):
    own = state["optimizer"].state
    return {n[0]: own[p]["exp_avg"][0, 0] for n, p in state["model"].named_parameters() if p in own}


@pytest.mark.parametrize("steps", [0, 2])
@pytest.mark.parametrize("grouped", [False, True])
def test_moments_follow_their_parameters(run, grouped, steps):
    fresh = trained("cab", grouped=grouped, steps=steps)
    rates = [group["lr"] for group in fresh["optimizer"].param_groups]
    run(saved := trained("abc", grouped=grouped), fresh)
    assert moments(fresh) == moments(saved)
    assert [group["lr"] for group in fresh["optimizer"].param_groups] == rates


def test_rates_that_are_tensors_follow_their_groups(run):
    saved, fresh = trained("ab", grouped=True), trained("ba", grouped=True)
    for group, rate in zip(saved["optimizer"].param_groups, (0.25, 0.5)):
        group["lr"] = torch.tensor(rate)
    run(saved, fresh)
    assert [group["lr"] for group in fresh["optimizer"].param_groups] == [0.5, 0.25]


def test_groups_in_another_order_are_refused_beside_a_scheduler(run):
    saved, fresh = trained("ab", grouped=True), trained("ba", grouped=True)
    for state in (saved, fresh):
        state["scheduler"] = torch.optim.lr_scheduler.LambdaLR(state["optimizer"], lambda _: 1)
    with pytest.raises(RuntimeError, match="another order"):
        run(saved, fresh)


def test_an_optimizer_of_other_parameters_is_refused(run):
    saved, fresh = trained("ab"), trained("ab")
    for state, name in ((saved, "a"), (fresh, "b")):
        state["optimizer"] = torch.optim.Adam(state["model"][name].parameters())
    with pytest.raises(RuntimeError, match=r"(?s)model\.b\.weight.*model\.a\.weight.*strict=False"):
        run(saved, fresh)


@pytest.mark.parametrize("kind", [torch.optim.SGD, torch.optim.AdamW])
def test_another_kind_of_optimizer_is_refused_and_nothing_changes(run, kind):
    fresh = trained("a", kind, steps=0)
    with pytest.raises(RuntimeError, match=rf"(?s)is {kind.__name__}.*of Adam.*changed nothing"):
        run(trained("a"), fresh)
    assert fresh["model"]["a"].weight[0, 0] == 1


def test_a_restore_that_fails_late_says_so(run):
    class Fussy:
        def state_dict(self):
            return {}

        def load_state_dict(self, _):
            raise KeyError("no")

    with pytest.raises(KeyError, match="overwritten part of the state"):
        run({"w": torch.ones(1), "it": Fussy()}, {"w": torch.zeros(1), "it": Fussy()})


def test_without_strict_one_warning_lists_what_is_passed_over(run):
    saved, fresh = {**trained("ab"), "old": 1}, {**trained("ca", steps=0), "new": 2}
    saved["model"]["b"].weight.grad = torch.ones(2, 2)
    with pytest.warns(UserWarning) as caught:
        run(saved, fresh, strict=False)
    (text,) = (str(warning.message) for warning in caught)
    assert all(name in text for name in ("'old'", "'new'", "model.b.weight", "model.c.weight"))
    assert moments(fresh) == {"a": moments(saved)["a"]} and fresh["new"] == 2


def test_a_changed_requires_grad_is_named(run):
    with pytest.warns(UserWarning, match=r"requires_grad.*model\.weight"):
        fresh = run({"model": filled(1)}, {"model": filled(0).requires_grad_(False)})
    assert not fresh["model"].weight.requires_grad


def test_the_trainable_parameters_alone_resume_a_run(run):
    def start(value):
        model = nn.Sequential(filled(5).requires_grad_(False), filled(value))
        trainable = {name: p for name, p in model.named_parameters() if p.requires_grad}
        return model, {"adapter": trainable, "optimizer": torch.optim.Adam(trainable.values())}

    model, fresh = start(0)
    run(start(2)[1], fresh)
    assert [layer.weight[0, 0] for layer in model] == [5, 2]


def test_a_layer_that_a_hook_renames_keeps_its_moments(run):
    def rename(module, weights, prefix, *_):
        weights[f"{prefix}c.weight"] = weights.pop(f"{prefix}b.weight")

    saved, fresh = trained("ab"), trained("ca", steps=0)
    saved["model"]["b"].weight.grad = torch.full((2, 2), 7.0)
    fresh["model"].register_load_state_dict_pre_hook(rename)
    run(saved, fresh)
    assert fresh["model"]["c"].weight.grad.eq(7).all() and fresh["model"]["a"].weight.grad is None
    assert moments(fresh) == {"a": moments(saved)["a"], "c": moments(saved)["b"]}


def with_buffer(tensor):
    (module := nn.Module()).register_buffer("best", tensor)
    return module


@pytest.mark.parametrize("holder", [lambda t: [t] * (t.dtype == torch.float32), with_buffer])
def test_an_alias_of_a_tensor_that_gives_up_its_memory_is_not_rounded(run, holder):
    def start(value):
        return {"alias": value.detach(), "holder": holder(value)}

    saved, fresh = start(torch.tensor(1 / 3, dtype=torch.float64)), start(torch.tensor(0.0))
    assert described(run(saved, fresh)) == described(saved)


@pytest.mark.parametrize("best", [0.25, None, torch.tensor(0.25)])
@pytest.mark.parametrize("is_read_only", [False, True])
def test_a_tensor_that_cannot_take_the_saved_value_is_replaced(run, best, is_read_only):
    with torch.inference_mode(is_read_only):
        fresh = {"best": torch.tensor(9.0)}
    assert described(run({"best": best}, fresh)) == described({"best": best})


def test_a_parameter_that_the_start_lacks_arrives_with_its_gradient(run):
    (learned := nn.Parameter(torch.ones(2))).grad = torch.full((2,), 3.0)
    fresh = run({"model": filled(1), "new": [learned]}, {"model": filled(0), "new": []})
    assert type(fresh["new"][0]) is nn.Parameter and fresh["new"][0].grad.tolist() == [3, 3]


def test_a_conjugate_view_leaves_its_base_as_it_was(run):
    base = torch.tensor([1 + 2j])
    fresh = run({"base": base, "view": base.conj()}, {"base": None, "view": None})
    assert (fresh["base"].item(), fresh["view"].item()) == (1 + 2j, 1 - 2j)


def test_two_parameters_of_one_name_are_refused_by_the_save(tmp_path):
    with pytest.raises(ValueError, match=r"called a\.b\.weight"):
        Checkpoints(tmp_path).save({"a.b": filled(1), "a": {"b": filled(2)}}, 1)
