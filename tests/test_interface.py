"""The public interface changes only on purpose.

samples/signatures.txt has a line for each public name and option. A change that removes or alters
one may break programs, and needs an upgrade step in CHANGELOG.md.
"""

import argparse
import inspect
import pickle

import pytest

from fastmove.cli import commands

from .support import SAMPLES

pytest.importorskip("lightning")
pytest.importorskip("skorch")
from .samples.make import public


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


def test_the_interface_is_as_listed():
    assert sorted(present()) == sorted((SAMPLES / "signatures.txt").read_text().splitlines())
