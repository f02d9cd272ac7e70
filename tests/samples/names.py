"""Which of fastmove's names a pickle holds, seen by loading it. Run it in a process of its own."""

import io
import pickle
import sys
import warnings

import fastmove

_found = set()
sys.addaudithook(lambda event, what: event == "pickle.find_class" and _found.add(".".join(what)))


def names_in(name, data):
    _found.clear()
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        if name.endswith(".pt"):
            fastmove.load(io.BytesIO(data), weights_only=False)
        elif name.startswith("rare"):
            [pickle.loads(each) for each in pickle.loads(data).values()]
        else:
            pickle.loads(data)
    return {found for found in _found if found.startswith("fastmove.")}
