"""CPython's own tests of pickle, run against fastmove.pickle."""

import unittest

import pytest

from fastmove import pickle as fast

tester = pytest.importorskip("test.pickletester", reason="this Python ships without its tests")
cpython = pytest.importorskip("test.test_pickle")

pytestmark = pytest.mark.filterwarnings("ignore")


class Classes:
    pickler = pickler_class = fast.Pickler
    unpickler = unpickler_class = fast.Unpickler


class TestModule(tester.AbstractPickleModuleTests, unittest.TestCase):
    dump, dumps = staticmethod(fast.dump), staticmethod(fast.dumps)
    load, loads = staticmethod(fast.load), staticmethod(fast.loads)
    Pickler, Unpickler = fast.Pickler, fast.Unpickler


class TestFunctions(cpython.InMemoryPickleTests):
    def dumps(self, arg, protocol=None, **keywords):
        return fast.dumps(arg, protocol, **keywords)

    def loads(self, buf, **keywords):
        return fast.loads(buf, **keywords)


# These look for opcodes, and a record has its graph inside one bytes. TestPickler runs them all.
for name in """
    appends_on_non_lists bytearray complex_newobj complex_newobj_ex dict_chunking
    framing_large_objects framing_many_objects in_band_buffers list_chunking long1 long4
    oob_buffers optional_frames set_chunking setitems_on_non_dicts short_tuples simple_newobj
    singletons
""".split():  # noqa: SIM905
    setattr(TestFunctions, f"test_{name}", None)


class TestPickler(Classes, cpython.CPicklerTests):
    pass


class TestUnpickler(Classes, cpython.CUnpicklerTests):
    pass


class TestPersistentIds(Classes, cpython.CPersPicklerTests):
    pass


class TestIdentityPersistentIds(Classes, cpython.CIdPersPicklerTests):
    pass


class TestObjects(Classes, cpython.CPicklerUnpicklerObjectTests):
    pass


class TestDispatchTable(Classes, cpython.CDispatchTableTests):
    pass


class TestChainedDispatchTable(Classes, cpython.CChainDispatchTableTests):
    pass


class TestReducerOverride(tester.AbstractHookTests, unittest.TestCase):
    class pickler_class(fast.Pickler, tester.AbstractCustomPicklerClass):
        pass
