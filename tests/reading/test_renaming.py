"""The rule of `rename=`, on plain containers."""

import collections

import pytest
from torch import nn

from fastmove.reading.renaming import Renaming

NESTED = {"model": {"fc.w": 1, "fc2.w": 2}, "optimizer": {"state": {0: {"m": 3}}}, "l": [{"a": 4}]}


def renamed(root, rule):
    return Renaming(rule).apply(root)


@pytest.mark.parametrize(
    ("rule", "expected"),
    [
        ({"a.": "x."}, {"x.b": 1, "x.c.d": 2, "e": 3}),
        ({"a.": None, "a.c.": "c."}, {"c.d": 2, "e": 3}),
        ({"": "m.", "e": "e"}, {"m.a.b": 1, "m.a.c.d": 2, "e": 3}),
        ({"a.b": "e", "e": "a.b"}, {"e": 1, "a.c.d": 2, "a.b": 3}),
        ({"": None}, {}),
        (lambda name: name.upper() if "c" not in name else None, {"A.B": 1, "E": 3}),
    ],
)
def test_a_flat_dict(rule, expected):
    assert list(renamed({"a.b": 1, "a.c.d": 2, "e": 3}, rule).items()) == list(expected.items())


def test_nested_dicts_go_by_their_dotted_paths():
    renaming = Renaming({"model.fc.": "model.head.", "optimizer.": None, "l.0.a": "l.0.b"})
    assert renaming.apply(NESTED) == {"model": {"head.w": 1, "fc2.w": 2}, "l": [{"b": 4}]}
    assert renaming.moves["model.fc.w"] == "model.head.w" and "fc.w" in NESTED["model"]
    whole = renamed(NESTED, {"model": "net", "optimizer": "o"})
    assert whole["net"] is NESTED["model"] and whole["o"]["state"][0] == {"m": 3}
    assert renamed(NESTED, {"": None, "model.fc2.": "model.fc."}) == {"model": {"fc.w": 2}}
    assert renamed(NESTED, lambda name: name if "fc2" in name else None) == {"model": {"fc2.w": 2}}


@pytest.mark.parametrize(
    ("rule", "error", "message"),
    [
        ({"model.fc2.": "model.fc."}, ValueError, r"one name 'model\.fc\.w'"),
        ({"model": "optimizer"}, ValueError, "one name 'optimizer'"),
        ({"fc.": "head."}, ValueError, r"'fc\.', with which no name begins.*model\.fc\.w"),
        ({"model.": ""}, ValueError, "out of its dict"),
        ({"model.fc.w": "optimizer.w"}, ValueError, "out of its dict"),
        ({"l.0": "l.1"}, ValueError, "items of the list l"),
        (["model"], TypeError, "Pass a dict"),
        ({"model": 1}, TypeError, "Pass a dict"),
        (len, TypeError, "Return a name"),
    ],
)
def test_what_is_refused(rule, error, message):
    with pytest.raises(error, match=message):
        renamed(NESTED, rule)


def test_a_modules_version_follows_it():
    state = renamed(nn.Sequential(nn.BatchNorm1d(1)).state_dict(), {"0.": "norm."})
    assert type(state) is collections.OrderedDict and state._metadata["norm"] == {"version": 2}


def test_cycles_end_and_shared_parts_are_bounded():
    cycle = {"a": 1}
    cycle["self"] = cycle
    assert renamed(cycle, {"a": "b"})["b"] == 1
    doubling = {"x": 1}
    for _ in range(80):
        doubling = {"l": doubling, "r": doubling}
    with pytest.raises(ValueError, match="too many paths"):
        renamed(doubling, str)


def test_a_small_dict_may_be_shared_by_many_entries():
    config = {"lr": 1}
    assert renamed({"a": [config] * 1000}, {"a": "b"}) == {"b": [config] * 1000}
