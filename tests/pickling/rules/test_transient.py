"""Marks go by name."""

import dataclasses
import pickle
import threading

import pytest
import torch

import fastmove

from ...support import Box, every_route


@dataclasses.dataclass(slots=True)
class Slotted:
    kept: object
    marked: object


@dataclasses.dataclass(slots=True, frozen=True)
class HostCopy:
    kept: object
    marked: object


class Plain:
    unset = ()

    def __init__(self, kept, marked):
        self.kept, self.marked = kept, marked


class Versioned(Plain):
    def __getstate__(self):
        return [1, {"state": vars(self)}]

    def __setstate__(self, state):
        vars(self).update(state[1]["state"])


class OwnReduce(Plain):
    def __reduce_ex__(self, protocol):
        return super().__reduce_ex__(protocol)


class Descent(torch.optim.SGD):
    def __init__(self, kept, marked):
        super().__init__([torch.nn.Parameter(torch.ones(1))])
        self.kept, self.marked = kept, marked

    def __getstate__(self):
        return {"all": dict(vars(self))}

    def __setstate__(self, state):
        vars(self).update(state["all"])


class Positional(Plain):
    def __getstate__(self):
        return self.kept, self.marked

    def __setstate__(self, state):
        self.kept, self.marked = state


class Constructed(Plain):
    def __reduce__(self):
        return Constructed, (self.kept, self.marked)


class Renamed(Plain):
    def __getstate__(self):
        return {"kept": self.kept, "other": self.marked.clone()}


class Hidden(Plain):
    marked = property(
        lambda self: self._marked, lambda self, value: setattr(self, "_marked", value)
    )


class Dropping(Plain):
    def __getstate__(self):
        return {"kept": self.kept, "version": 2}


for cls in (Slotted, HostCopy, Plain, Descent):
    fastmove.transient(cls, "marked", "unset")


@every_route
@pytest.mark.parametrize("cls", [Slotted, HostCopy, Plain, Versioned, OwnReduce, Descent])
@pytest.mark.parametrize("value", [torch.ones(1), (), "text", 7, {"marked": 1}], ids=repr)
def test_an_unmarked_attribute_may_hold_the_same_object(trip, cls, value):
    loaded = trip(cls(value, value))
    assert loaded.kept == value and loaded.marked is None


@every_route
@pytest.mark.parametrize("cls", [Positional, Constructed, Renamed, Hidden])
def test_a_mark_that_cannot_be_found_by_name_is_reported(trip, cls):
    value = torch.ones(1)
    with pytest.warns(UserWarning, match=rf"{cls.__name__}\.marked is marked transient"):
        assert trip(cls(value, value)).kept == 1


@every_route
def test_what_the_class_leaves_out_itself_needs_no_warning(trip):
    assert vars(trip(Dropping(1, threading.Lock()))) == {"kept": 1, "version": 2}


def test_a_mark_made_between_two_dumps_of_one_pickler(tmp_path):
    with open(tmp_path / "f", "wb") as file:
        pickler = pickle.Pickler(file)
        for lock in (None, threading.Lock()):
            late = Unmarked()
            late.lock = lock
            if lock:
                fastmove.transient(late, "lock")
            pickler.dump(Box(late))
    with open(tmp_path / "f", "rb") as file:
        unpickler = pickle.Unpickler(file)
        assert [unpickler.load().value.lock for _ in "12"] == [None, None]


class Unmarked:
    pass


@every_route
@pytest.mark.parametrize("cls", [Plain, Versioned])
def test_an_object_that_holds_itself_or_reuses_a_key(trip, cls):
    obj = cls(1, threading.Lock())
    obj.root, obj.state = obj, "idle"
    loaded = trip(obj)
    assert loaded.root is loaded and (loaded.state, loaded.marked) == ("idle", None)


class Adding(Plain):
    def __getstate__(self):
        return {**vars(self), "added": self.kept[0]}


@every_route
def test_the_rest_of_the_state_keeps_its_identity(trip):
    loaded = trip(Adding([[1]], 2))
    assert loaded.added is loaded.kept[0]
