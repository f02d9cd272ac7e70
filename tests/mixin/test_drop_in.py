"""The mixin wherever the class without it works."""

import collections
import copy
import copyreg
import dataclasses
import functools
import gc
import io
import multiprocessing
import pickle
import queue
import struct
import threading
import weakref
import zipfile
import zlib
from _thread import start_new_thread
from unittest import mock

import pytest
import torch
import torch.multiprocessing.queue
from torch import nn
from torch.nn.utils import parametrizations

import fastmove
from fastmove.pickling.walk import walk

from ..support import Box, Net, assert_same, python, shares
from .test_mixin import every_pickler, no_scope_stays_open  # noqa: F401


def is_portable(data):
    return b"_load_from_bytes" not in data and b"fastmove._wire" in data


def observe(*_):
    pass


def test_sharding_and_replicating_reassign_the_class():
    code = """
        warnings.simplefilter("ignore")
        import torch.distributed as dist
        from torch.distributed._composable import replicate
        from torch.distributed.device_mesh import init_device_mesh
        from torch.distributed.fsdp import FSDPModule, fully_shard
        dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
        class A(fastmove.Module, torch.nn.Linear): pass
        class B(fastmove.Relocatable, torch.nn.Linear): pass
        class C(torch.nn.Linear, fastmove.Relocatable): pass
        for cls in (A, B, C):
            sharded = fully_shard(cls(4, 2), mesh=init_device_mesh("cpu", (1,)))
            assert isinstance(sharded, FSDPModule) and isinstance(sharded, cls)
            for model in (sharded, replicate(cls(4, 2))):
                model(torch.ones(4)).sum().backward()
                assert model.weight.grad is not None
    """
    python(code, GLOO_SOCKET_IFNAME="lo")


class Lazy(fastmove.Relocatable, nn.LazyLinear):
    pass


class LazyModule(fastmove.Module, nn.LazyConv1d):
    pass


@pytest.mark.parametrize("make", [lambda: Lazy(3), lambda: LazyModule(3, 1)])
def test_lazy_modules_become_their_class(make):
    module = pickle.loads(pickle.dumps(make()))
    assert 3 in module(torch.ones(2, 5)).shape and type(module) in (nn.Linear, nn.Conv1d)


@dataclasses.dataclass(slots=True)
class Pair(fastmove.Relocatable):
    first: object
    second: object


def test_a_slotted_class_and_its_stored_pickle():
    stored = (  # written when the mixin itself had slots
        b"\x80\x02ctests.mixin.test_drop_in\nPair\n)\x81N}(X\x05\0\0\0firstK\x01X\x06\0\0\0secondK\x02u\x86b."
    )
    assert pickle.loads(stored) == Pair(1, 2)
    tensor = torch.ones(3)
    loaded = pickle.loads(pickle.dumps(Pair(tensor, tensor[1:])))
    assert shares(loaded.first, loaded.second) and not vars(loaded)


def bare(function):
    return lambda *arguments: function(*arguments)


class Descriptor:
    def __init__(self, function):
        self.function = function

    def __get__(self, obj, cls):
        return self if obj is None else functools.partial(self.call, obj)

    def call(self, obj, protocol):
        return self.function(obj, protocol)


class Decorated(Net):
    @torch.no_grad()
    def __reduce_ex__(self, protocol):
        return super().__reduce_ex__(protocol)


class Stacked(Decorated):
    @torch.no_grad()
    @bare
    def __reduce_ex__(self, protocol):
        return super().__reduce_ex__(protocol)


class Described(Net):
    @Descriptor
    def __reduce_ex__(self, protocol):
        return super().__reduce_ex__(protocol)


class Helped(Net):
    def __reduce_ex__(self, protocol):
        return self.helper(protocol)

    def helper(self, protocol):
        return super().__reduce_ex__(protocol)


class Assigned(Net):
    __reduce_ex__ = lambda self, protocol: Net.__reduce_ex__(self, protocol)  # noqa: E731


class Editing(Net):
    def __reduce_ex__(self, protocol):
        function, arguments, state = super().__reduce_ex__(protocol)[:3]
        state = state.copy()
        state["edited"] = True
        return function, arguments, state | {"again": True}


WRAPPED = [Decorated, Stacked, Described, Helped, Assigned, Editing]


@every_pickler
@pytest.mark.parametrize("cls", WRAPPED)
@pytest.mark.parametrize("wrap", [lambda m: [m], lambda m: Box([m])], ids=["outermost", "nested"])
def test_a_wrapped_reduce_ex_is_portable(dumps, loads, cls, wrap):
    model = cls()
    model.register_forward_hook(observe)
    model.row = model.head.weight.detach()[1]
    data = dumps(wrap(model))
    (loaded,) = getattr(loads(data), "value", None) or loads(data)
    assert is_portable(data) and shares(loaded.row, loaded.head.weight)
    assert_same(loaded.state_dict(), model.state_dict())
    assert list(loaded._forward_hooks.values()) == [observe]
    assert cls is not Editing or (loaded.edited and loaded.again)


def by_hand(obj):
    function, arguments, state, _, _ = (*obj.__reduce_ex__(4), None, None)[:5]
    twin = function(*arguments)
    twin.__dict__ = state
    return twin


def by_name(obj):
    reduce = getattr(obj, "__reduce_ex__")  # noqa: B009
    return copy._reconstruct(obj, {}, *reduce(4))


def unrecognised(obj):
    method = obj.__reduce_ex__
    return copy._reconstruct(obj, {}, *method(4))


def through_torch(obj, **keywords):
    torch.save(obj, file := io.BytesIO(), **keywords)
    assert b"fastmove" not in file.getvalue()
    assert sum("/data/" in name for name in zipfile.ZipFile(file).namelist()) == 5
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


@pytest.mark.parametrize("cls", [Net, *WRAPPED])
@pytest.mark.parametrize(
    "copier",
    [
        *(copy.copy, copy.deepcopy, by_hand, by_name, unrecognised, through_torch),
        functools.partial(through_torch, pickle_module=fastmove.pickle),
    ],
)
def test_other_callers_get_what_the_class_alone_gives(cls, copier):
    model = cls()
    model.register_forward_hook(observe)
    twin = copier(model)
    assert type(twin) is cls and len(twin._forward_hooks) == 1
    assert cls is Editing or copier is by_hand or type(twin.__dict__) is dict
    assert_same(twin.state_dict(), model.state_dict())


@every_pickler
def test_the_wording_of_the_caller_does_not_decide_what_is_written(dumps, loads):
    model = Net()
    written = dumps(model) if hasattr(model, "__reduce_ex__") else None
    assert written == (model.__reduce_ex__ and dumps(model)) == dumps(model)
    assert is_portable(written)


def test_a_state_that_was_asked_for_by_hand_is_pickled_with_its_edits():
    twin = Box(None)
    twin.__dict__ = Box(torch.zeros(5000)).__reduce_ex__(5)[2]
    twin.value = torch.ones(5000)
    for protocol in (2, 5):
        assert pickle.loads(pickle.dumps(twin, protocol)).value.all()


def test_a_patched_mixin():
    original = fastmove.Relocatable.__reduce_ex__
    with mock.patch.object(fastmove.Relocatable, "__reduce_ex__", bare(original)):
        assert is_portable(pickle.dumps(Net()))
        through_torch(Net())


class Rebuilding(Net):
    def __reduce_ex__(self, protocol):
        function, arguments, state = super().__reduce_ex__(protocol)[:3]
        return function, arguments, {**state}


def test_a_state_that_is_not_passed_on_costs_portability_and_says_so():
    model = Rebuilding()
    with pytest.warns(UserWarning, match="Rebuilding.__reduce_ex__ did not pass on"):
        data = pickle.dumps(model)
    assert_same(pickle.loads(data).state_dict(), model.state_dict())
    assert is_portable(pickle.dumps(Box(model)))


class Sharing(Box):
    def __getstate__(self):
        return self.value

    def __setstate__(self, state):
        self.value = state


@pytest.mark.parametrize("state", [[1], {"a": 1}, collections.OrderedDict(a=1), torch.ones(1)])
def test_a_state_that_others_hold_too_stays_shared(state):
    loaded, other = pickle.loads(pickle.dumps([Sharing(state), state]))
    assert loaded.value is other


class Inner(Box):
    def __getstate__(self):
        return {"packed": pickle.dumps(self.value), "value": self.value}


@every_pickler
@pytest.mark.parametrize("wrap", [Inner, lambda model: Box(Inner(model))])
def test_an_inner_pickle_is_complete_in_itself(dumps, loads, wrap):
    model = Net()
    loaded = loads(dumps(wrap(model)))
    loaded = loaded if type(loaded) is Inner else loaded.value
    assert is_portable(loaded.packed)
    for each in (loaded.value, pickle.loads(loaded.packed)):
        assert_same(each.state_dict(), model.state_dict())


def test_torchs_own_queue_shares_the_tensors():
    ends = multiprocessing.Pipe()
    sender, receiver = map(torch.multiprocessing.queue.ConnectionWrapper, ends)
    box = Box(torch.zeros(2))
    sender.send(box)
    receiver.recv().value.add_(1)
    sender.send(fastmove.portable(box))
    receiver.recv().value.add_(1)
    assert box.value.tolist() == [1, 1]
    for end in ends:
        end.close()


class Settings:
    def __init__(self):
        self.rate, self.sizes = 0.5, [1, 2]


class FastSettings(Settings, fastmove.Relocatable):
    pass


def test_yaml():
    yaml = pytest.importorskip("yaml")
    text = yaml.dump(FastSettings())
    assert text == yaml.dump(Settings()).replace("Settings", "FastSettings")
    model = Net()
    assert_same(
        yaml.unsafe_load(yaml.dump(model, sort_keys=False)).state_dict(), model.state_dict()
    )


def test_threads_with_no_python_frame():
    boxes, results = [Box(torch.full((9,), float(n))) for n in range(4)], queue.SimpleQueue()
    for box in boxes:
        start_new_thread(list, (map(results.put, map(pickle.dumps, [box] * 50)),))
    dumped = [results.get(timeout=60) for _ in range(200)]
    assert all(map(is_portable, dumped))
    counts = collections.Counter(pickle.loads(data).value.mean().item() for data in dumped)
    assert counts == dict.fromkeys(range(4), 50)


def test_a_checksum_never_stands_in_for_the_bytes():
    def packet(data):  # whatever ends in its own CRC has the same CRC
        return torch.tensor(list(data + struct.pack("<I", zlib.crc32(data))), dtype=torch.uint8)

    for cls in (pickle.Pickler, fastmove.pickle.Pickler):
        tensor, file = packet(b"first"), io.BytesIO()
        pickler = cls(file, 3)
        for data in (b"first", b"later"):
            tensor.copy_(packet(data))
            pickler.dump(Box(tensor.detach()))
            assert torch.equal(pickle.loads(pickle.dumps(Box(tensor))).value, tensor)
        unpickler = pickle.Unpickler(io.BufferedReader(io.BytesIO(file.getvalue())))
        assert [bytes(unpickler.load().value[:5].tolist()) for _ in "12"] == [b"first", b"later"]


def test_picklers_that_take_turns_at_one_line():
    tensor, files = torch.zeros(2000), [io.BytesIO(), io.BytesIO()]
    picklers = [pickle.Pickler(file, 3) for file in files]
    values = [0, 0, 1, 1, 1, 0, 0, 2]
    for turn, value in enumerate(values):
        tensor.fill_(value)
        picklers[turn % 2].dump([Box(tensor.detach()), Box(tensor[1:])])
    for start, file in enumerate(files):
        unpickler = pickle.Unpickler(io.BufferedReader(io.BytesIO(file.getvalue())))
        loaded = [unpickler.load() for _ in range(4)]
        assert [a.value[0] for a, _ in loaded] == values[start::2]
        assert all(shares(a.value, b.value) for a, b in loaded)


def test_the_bytes_do_not_depend_on_other_picklers():
    box, kept, results = Box(torch.ones(3)), [], []
    for _ in range(3):
        kept.append(pickle.Pickler(file := io.BytesIO()))
        kept[-1].dump(box)
        results.append(file.getvalue())
    assert len(set(results)) == 1


def test_a_released_buffer_concerns_only_its_own_pickler():
    box, buffers = Box(torch.randn(500)), []
    connection = pickle.Pickler(io.BytesIO(), 5, buffer_callback=buffers.append)
    connection.dump(box)
    buffers[0].release()
    assert_same(pickle.loads(pickle.dumps(box, 5)).value, box.value)


class Waiting:
    def __init__(self):
        self.inside, self.go = threading.Event(), threading.Event()

    def __getstate__(self):
        self.inside.set()
        self.go.wait(60)
        return {}


class ByProtocol(nn.Linear):
    def __reduce_ex__(self, protocol):
        return int, (protocol,)


def test_other_threads_and_objects_get_what_they_would_without_fastmove():
    hooked, by_protocol, waiting = nn.Linear(2, 2), ByProtocol(2, 2), Waiting()
    for module in (hooked, by_protocol):
        module.register_forward_hook(observe)
    others = [hooked, torch.ones(2), torch.device("cuda"), by_protocol]

    def written():
        return [pickle.dumps(others, protocol) for protocol in (2, 4, 5)]

    with mock.patch.dict(copyreg.dispatch_table, clear=True):
        expected = written()
    thread = threading.Thread(target=pickle.dumps, args=(Box([others, waiting]),))
    thread.start()
    waiting.inside.wait(60)
    beside, listed = written(), list(copyreg.dispatch_table)
    waiting.go.set()
    thread.join()
    assert beside == written() == expected
    assert all(key in copyreg.dispatch_table for key in listed)


def test_a_class_made_on_the_fly_is_not_kept_alive():
    def dump():
        module = parametrizations.orthogonal(nn.Linear(2, 2))
        assert torch.equal(pickle.loads(pickle.dumps(Box(module))).value.weight, module.weight)
        return weakref.ref(module)

    for _ in range(3):
        reference = dump()
        gc.collect()
        assert reference() is None


class Holder:
    def __init__(self, shared):
        self.shared, self.weight = shared, torch.zeros(2)


class FastHolder(Holder, fastmove.Relocatable):
    pass


@pytest.mark.parametrize("dumps", [pickle.dumps, pickle._dumps])
def test_each_object_is_walked_once(monkeypatch, dumps):
    visits = collections.Counter()

    def counting(root, seen):
        before = set(seen)
        found = walk(root, seen)
        visits.update(seen.keys() - before)
        return found

    monkeypatch.setattr("fastmove.mixin.context.walk", counting)
    words = dict.fromkeys("abc", 0)
    world = Holder([words])
    world.shared += [FastHolder([world, words]) for _ in range(50)]
    assert len(pickle.loads(dumps(world)).shared) == 51
    assert [visits[id(obj)] for obj in (world, words, world.shared)] == [1, 1, 1]


def test_large_host_storages(monkeypatch):
    monkeypatch.setattr("fastmove.transfer.buffers.SMALL_BYTES", 3 << 20)
    sizes = (600_000, 600_000, 300_000, 600_001, 1_100_000, 1_100_000)
    tensors = [torch.randn(size) for size in sizes]
    for state in (tensors, tensors[::-1], tensors[::2]):
        box = Sharing(state)
        box.all = tensors
        data = pickle.dumps(Box(box))
        assert_same(pickle.loads(data).value.value, state)
        assert_same(fastmove.pickle.Unpickler(io.BytesIO(data)).load().value.value, state)


class Filtering(Box):
    def __reduce_ex__(self, protocol):
        function, arguments, state = super().__reduce_ex__(protocol)[:3]
        state["seen"] = True
        return function, arguments, type(state)(pair for pair in state.items() if pair[0] != "lock")


class Ordered(Filtering):
    def __getstate__(self):
        return collections.OrderedDict(vars(self))


class Custom(Filtering):
    def __getstate__(self):
        return collections.defaultdict(None, vars(self))

    def __reduce_ex__(self, protocol):
        reduced = Box.__reduce_ex__(self, protocol)
        reduced[2]["seen"] = reduced[2].pop("lock") is not None
        return reduced


@pytest.mark.parametrize("cls", [Filtering, Ordered, Custom])
def test_a_wrapper_may_treat_the_state_as_what_it_is(cls):
    with pytest.warns(UserWarning, match="written as torch would"):
        loaded = pickle.loads(pickle.dumps(cls(torch.ones(2), lock=threading.Lock())))
    assert loaded.seen and loaded.value.sum() == 2


def test_wrapped_roots_nest_as_deeply_as_others():
    class Link(Box):
        def __reduce_ex__(self, protocol):
            return super().__reduce_ex__(protocol)

        def __reduce__(self):
            return Box, (), vars(self)

    chain = functools.reduce(lambda inner, _: Link(inner), range(200), torch.ones(1))
    assert is_portable(pickle.dumps(chain))
