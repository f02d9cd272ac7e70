"""Following the advice in an error of `load_into`."""

import re

import pytest

import fastmove


def advised(target, file, **how):
    """The arguments that the error suggests."""
    with pytest.raises(RuntimeError) as caught:
        fastmove.load_into(target, file, **how)
    found = re.search(r"To load what fits, pass (.*)", str(caught.value))
    assert found, caught.value
    return eval(f"dict({found[1]})")
