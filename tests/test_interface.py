"""A program written against a release keeps working.

samples/signatures.txt has a line for each form that a public name has had. Lines are only added.
"""

import argparse
import inspect
import operator
import pickle

import pytest

import fastmove
from fastmove.cli import commands

from .support import SAMPLES

pytest.importorskip("lightning")
pytest.importorskip("skorch")
from .samples.make import public

RELEASED = (SAMPLES / "signatures.txt").read_text().splitlines()
# None follows torch's setting, which is True unless the program has changed it.
SAME_DEFAULTS = {("checksum", True, None), ("fsync", False, None)}


def spelled(function):
    signature = inspect.signature(function)
    parameters = [p.replace(annotation=p.empty) for p in signature.parameters.values()]
    bare = signature.replace(parameters=parameters, return_annotation=signature.empty)
    return str(bare).replace(repr(pickle), "pickle")


def present():
    for value in public():
        home = value.__module__
        is_own = home.startswith(("fastmove.pickle", "fastmove.integrations"))
        name = f"{home if is_own else 'fastmove'}.{value.__name__}"
        if not inspect.isclass(value):
            yield name + spelled(value)
            continue
        yield name
        for key, method in vars(value).items():
            if inspect.isfunction(method) and (key in ("__init__", "__enter__") or key[0] != "_"):
                yield f"{name}.{key}{spelled(method)}"
    actions = commands._parser()._actions
    (subcommands,) = (a for a in actions if isinstance(a, argparse._SubParsersAction))
    for command, parser in subcommands.choices.items():
        yield from (f"$ {command} {flag}" for a in parser._actions for flag in a.option_strings)


def test_all_that_is_public_is_listed():
    assert [line for line in present() if line not in RELEASED] == []


@pytest.mark.parametrize("line", RELEASED)
def test_a_released_call_still_works(line):
    name, _, arguments = line.partition("(")
    if not arguments:
        assert line in present()
        return
    old = inspect.signature(eval(f"lambda {arguments[:-1]}: None")).parameters
    new = inspect.signature(
        operator.attrgetter(name.removeprefix("fastmove."))(fastmove)
    ).parameters
    by_position = [key for key, p in old.items() if p.kind <= p.POSITIONAL_OR_KEYWORD]
    assert list(new)[: len(by_position)] == by_position
    for key, was in old.items():
        assert new[key].kind == was.kind
        assert (
            new[key].default == was.default or (key, was.default, new[key].default) in SAME_DEFAULTS
        )
    assert all(p.default is not p.empty for key, p in new.items() if key not in old)
