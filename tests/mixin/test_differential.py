"""The same generated classes and operations, with and without the mixin."""

import collections
import copy
import io
import itertools
import pickle
import pickletools
import random
import re
import sys
import warnings

import pytest
import torch
from torch import nn

import fastmove

from ..support import python
from .test_mixin import PICKLERS, no_scope_stays_open  # noqa: F401

BASES = (object, nn.Module, nn.Identity, dict, list, collections.OrderedDict, Exception)
NOT_PORTABLE = ".*gets a state from super"
_numbers = itertools.count()


def fields(obj):
    slots = {"slot": obj.slot} if hasattr(obj, "slot") else {}
    return {**getattr(obj, "__dict__", {}), **slots}


def restore(obj, pairs):
    for name, value in pairs:
        object.__setattr__(obj, name, value)


def rebuild(cls, early):
    obj = cls()
    object.__setattr__(obj, "early", early)
    return obj


def observe(*_):
    pass


def forwarding(cls):
    cls.__reduce_ex__ = lambda self, protocol: super(cls, self).__reduce_ex__(protocol)


def decorated(cls):
    forwarding(cls)
    cls.__reduce_ex__ = torch.no_grad()(cls.__reduce_ex__)


def stating(pack, unpack):
    def add(cls):
        cls.__getstate__ = lambda self: pack(fields(self))
        cls.__setstate__ = lambda self, state: restore(self, unpack(state))

    return add


def reducing(cls):
    cls.__reduce__ = lambda self: (rebuild, (cls, torch.arange(3.0)), [*fields(self).items()])
    cls.__setstate__ = restore


TRAITS = (
    stating(dict, dict.items),
    stating(lambda f: [*f.items()], iter),
    stating(lambda f: (1, f, torch.ones(2)), lambda state: state[1].items()),
    stating(lambda f: collections.UserDict(f), lambda state: state.data.items()),
    stating(lambda f: (pickle.dumps(torch.ones(1)), f), lambda state: state[1].items()),
    forwarding,
    decorated,
    reducing,
)


def make_class(draw, mixed):
    base, first, slotted = draw.choice(BASES), draw.random() < 0.7, draw.random() < 0.3
    bases = (
        (fastmove.Relocatable, base) if first or base is object else (base, fastmove.Relocatable)
    )
    slots = ("slot",) if mixed or base.__dictoffset__ else ("slot", "__dict__")
    name = f"Generated{next(_numbers)}"
    cls = type(name, bases if mixed else (base,), {"__slots__": slots} if slotted else {})
    globals()[name] = cls
    # An exception never asks its __getstate__.
    for trait in draw.sample(TRAITS[-3:] if base is Exception else TRAITS, draw.randrange(3)):
        trait(cls)
    return cls


def build(seed, mixed):
    """Objects of a few classes that refer to each other, and to tensors that they share."""
    draw, generator = random.Random(seed), torch.Generator().manual_seed(seed)
    classes = [make_class(draw, mixed) for _ in range(3)]
    objects = [draw.choice(classes)() for _ in range(draw.randint(1, 5))]
    tensors = [torch.randn(draw.choice((0, 3, 400)), generator=generator) for _ in range(3)]
    values = [*objects, *tensors, tensors[0][1:], nn.Parameter(tensors[1]), "text", [1], None]
    for number in range(draw.randrange(12)):
        owner, value, way = draw.choice(objects), draw.choice(values), draw.randrange(4)
        if way == 0 and hasattr(type(owner), "slot"):
            object.__setattr__(owner, "slot", value)
        elif way == 1 and isinstance(owner, dict):
            owner[number] = value
        elif way == 1 and isinstance(owner, list):
            owner.append(value)
        elif way == 1 and isinstance(owner, nn.Module):
            owner.register_forward_hook(observe)
        else:
            setattr(owner, f"a{number}", value)
    return objects + draw.sample(values, 2), tensors


def describe(value, seen):
    """Values and identities, without the names of the generated classes or the ids of hooks."""
    if isinstance(value, (str, int, type(None))) or value is observe:
        return value
    if id(value) in seen:
        return "again", seen[id(value)][0]
    seen[id(value)] = len(seen), value
    if isinstance(value, torch.Tensor):
        return type(value), value.requires_grad, value.tolist()
    kind = type(value) if type(value).__module__ != __name__ else None
    assert "fastmove" not in type(value).__module__
    parts = list(
        value.values()
        if isinstance(value, dict)
        else value
        if isinstance(value, (list, tuple, set))
        else ()
    )
    named = sorted(fields(value).items()) if kind is None else []
    return kind, [describe(p, seen) for p in parts], [(k, describe(v, seen)) for k, v in named]


def through_torch(obj):
    torch.save(obj, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


OPERATIONS = {
    **{name: lambda obj, p=pair: p[1](p[0](obj)) for name, pair in PICKLERS.items()},
    "copy": lambda obj: [copy.copy(item) for item in obj[:-2]],
    "deepcopy": copy.deepcopy,
    "torch.save": through_torch,
    "fastmove.pickle": lambda obj: fastmove.pickle.loads(fastmove.pickle.dumps(obj)),
}


SEEDS = 150
# The seeds whose classes do not work without the mixin either, such as two that clash.
BROKEN = dict.fromkeys(OPERATIONS, 5) | {"pickle-0": 26}
BROKEN_ON_PYTHON_3_10 = 10  # more


@pytest.mark.parametrize("name", OPERATIONS)
def test_generated_classes_behave_alike(name):
    operation, broken = OPERATIONS[name], 0
    for seed in range(SEEDS):
        (plain, plain_tensors), (mixed, tensors) = build(seed, False), build(seed, True)
        try:
            describe(operation(plain), {})
        except Exception:
            broken += 1  # the mixin may do better
            continue
        for _ in range(2):
            with warnings.catch_warnings():
                warnings.filterwarnings("ignore", NOT_PORTABLE)  # the next test counts these
                assert describe(operation(mixed), {}) == describe(operation(plain), {}), seed
            for tensor in plain_tensors + tensors:
                tensor.data.add_(1)
    assert broken <= BROKEN[name] + BROKEN_ON_PYTHON_3_10 * (sys.version_info < (3, 11))


@pytest.mark.parametrize("name", ["pickle-2", "pickle-5", "python-pickle", "cloudpickle", "dill"])
def test_portability_is_lost_only_with_a_warning_and_where_the_manual_says(name):
    """That is where a `__reduce_ex__` of the user's own gets a state that is no dict."""
    stock, warned = {"torch.storage _load_from_bytes", "_load_from_bytes"}, 0
    for seed in range(SEEDS):
        objects = build(seed, True)[0][:-2]
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            try:
                data = PICKLERS[name][0](objects)
            except Exception:
                with pytest.raises(Exception):  # noqa: B017
                    PICKLERS[name][0](build(seed, False)[0][:-2])
                continue
        names = {argument for _, argument, _ in pickletools.genops(data) if type(argument) is str}
        assert all(re.match(NOT_PORTABLE, str(warning.message)) for warning in caught), seed
        assert caught or stock.isdisjoint(names), seed
        assert not caught or any("__reduce_ex__" in vars(type(obj)) for obj in objects), seed
        warned += bool(caught)
    assert 0 < warned <= 10


@pytest.mark.slow
def test_every_module_of_torchs_own_database():
    """In a process of its own, because importing the database changes torch's settings."""
    code = """
        warnings.simplefilter("ignore")
        import copy
        from torch.testing._internal.common_modules import module_db
        from torch.utils._pytree import tree_leaves
        from tests.support import via_checkpoint, via_pickler_class

        def output(module, sample):
            given = copy.deepcopy((sample.args, sample.kwargs))
            torch.manual_seed(0)
            return tree_leaves((module(*given[0], **given[1]), module.state_dict()))

        plain_pickle = lambda module: pickle.loads(pickle.dumps(module))
        trips = plain_pickle, copy.deepcopy, via_checkpoint, via_pickler_class
        checked = set()
        for info in module_db:
            samples = info.module_inputs_func(
                info, device="cpu", dtype=torch.float32, requires_grad=False, training=True
            )
            samples = [sample for sample in samples if sample.forward_input]
            for sample, base in zip(samples[::-1], (fastmove.Module, fastmove.Relocatable)):
                cls = globals()["Mixed"] = type("Mixed", (base, info.module_cls), {})
                made = sample.constructor_input
                torch.manual_seed(0)
                plain = info.module_cls(*made.args, **made.kwargs).float()
                torch.manual_seed(0)
                mixed = cls(*made.args, **made.kwargs).float()
                lazy = isinstance(plain, torch.nn.modules.lazy.LazyModuleMixin)
                copies = [trip(mixed) for trip in trips if not (lazy and trip is copy.deepcopy)]
                expected = output(plain, sample.forward_input)
                for module in (mixed, *copies):
                    actual = output(module, sample.forward_input)
                    torch.testing.assert_close(actual, expected, rtol=0, atol=0, equal_nan=True)
                checked.add(info.name)
        assert checked == {info.name for info in module_db} and len(checked) > 100
    """
    python(code)
