"""A snapshot on its way to another process."""

import contextlib
import copy
import errno
import gc
import multiprocessing
import os
import pickle
import signal
import threading
from concurrent.futures import ProcessPoolExecutor
from multiprocessing.reduction import ForkingPickler

import cloudpickle
import dill
import joblib
import numpy as np
import pytest
import torch

import fastmove
from fastmove._compat import _system

from ..support import SAMPLES, Net, assert_same, mixed, python, shares

pytestmark = pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
needs_segments = pytest.mark.compiled
fork = multiprocessing.get_context("fork")


def shared(obj, **options):
    return fastmove.snapshot(obj, shared=True, **options)


def sent(snapshot):
    return pickle.loads(ForkingPickler.dumps(snapshot))


def segments():
    """This process's descriptors of segments, as the inode of each."""
    gc.collect()
    links = (f"/proc/self/fd/{number}" for number in os.listdir("/proc/self/fd"))
    return [os.stat(link).st_ino for link in links if "memfd:fastmove" in os.path.realpath(link)]


@pytest.fixture(autouse=True)
def empty_pool():
    fastmove.empty_cache()


TRIPS = {
    "multiprocessing": sent,
    "twice": lambda snapshot: sent(sent(snapshot)),
    "pickle": lambda snapshot: pickle.loads(pickle.dumps(snapshot)),
    "protocol 2": lambda snapshot: pickle.loads(pickle.dumps(sent(snapshot), 2)),
    "ours": lambda snapshot: fastmove.pickle.loads(fastmove.pickle.dumps(snapshot)),
    "dill": lambda snapshot: dill.loads(dill.dumps(snapshot)),
    "joblib": lambda snapshot: joblib.Parallel(1)([joblib.delayed(copy.copy)(snapshot)])[0],
}


@pytest.mark.parametrize("is_shared", [False, True])
@pytest.mark.parametrize("trip", TRIPS.values(), ids=TRIPS)
def test_it_arrives_as_a_snapshot_of_the_moment_of_the_call(trip, is_shared, tmp_path):
    state = {**mixed(), "large": bytes(300_000)}
    expected, array = copy.deepcopy(state), np.arange(100_000)
    with fastmove.snapshot([state, array], shared=is_shared) as snapshot:
        state["t3"].zero_(), array.fill(0)
        arrived = trip(snapshot)
    found, array = arrived.restore()
    assert_same(found, expected)
    assert shares(found["view"], found["t3"]) and array[7] == 7 and not state["t3"].is_shared()
    arrived.save(tmp_path / "f")
    assert_same(torch.load(tmp_path / "f", weights_only=False)[0], expected)


@pytest.mark.parametrize("obj", [None, {}, torch.empty(0), torch.empty(3, device="meta")], ids=repr)
@pytest.mark.parametrize("trip", [sent, copy.deepcopy])
def test_one_without_data(trip, obj):
    assert_same(trip(shared(obj)).restore(), obj)


def test_its_options_go_with_it():
    snapshot = shared(
        [lambda: 7, torch.ones(100, 100)[:, 1]], pickle_module=cloudpickle, compact=True
    )
    function, column = sent(snapshot).restore()
    assert function() == 7 and column.untyped_storage().nbytes() == 400


@pytest.mark.parametrize("version", [1, 2])
def test_the_stored_sample(version):
    state = pickle.loads((SAMPLES / f"snapshot-v{version}.pkl").read_bytes()).restore()
    assert state["weight"].tolist() == [0, 1, 2, 3] and shares(state["view"], state["weight"])


def test_damage_on_the_way_is_noticed():
    data = pickle.dumps(fastmove.snapshot(torch.full((9,), 65, dtype=torch.uint8)))
    with pytest.raises(fastmove.CorruptDataError, match="checksum"):
        pickle.loads(data.replace(b"A" * 9, b"A" * 8 + b"B"))


def test_every_flipped_bit_of_its_state_is_noticed():
    snapshot = fastmove.snapshot({"w": torch.arange(6.0).reshape(2, 3), "step": 5})
    data, state = pickle.dumps(snapshot, 4), snapshot.__getstate__()
    fields = [*map(str.encode, state), state["manifest"], state["data"]]
    places = [data.index(field) + i for field in fields for i in range(len(field))]
    places += [data.index(b"version") + 9, data.index(b"crc") + 6]  # the numbers
    for position in places:
        for bit in range(7):  # the eighth makes a key invalid text, which the unpickler refuses
            changed = bytearray(data)
            changed[position] ^= 1 << bit
            with pytest.raises(fastmove.CorruptDataError):
                pickle.loads(changed)


@pytest.mark.parametrize("protocol", range(6))
def test_a_cut_one_is_no_clean_end_of_a_file(protocol):
    data = pickle.dumps(fastmove.snapshot(torch.ones(2)), protocol)
    for size in range(1, len(data)):
        with pytest.raises(fastmove.CorruptDataError):
            fastmove.pickle.loads(data[:size])


@pytest.mark.parametrize("is_shared", [False, True])
def test_one_that_is_closed_before_a_queue_pickles_it_arrives_closed(is_shared):
    (snapshot := fastmove.snapshot(1, shared=is_shared)).close()
    with pytest.raises(ValueError, match="closed, and was so when it was pickled"):
        sent(snapshot).restore()


@needs_segments
def test_it_takes_one_descriptor_and_a_short_message():
    message = ForkingPickler.dumps(shared([torch.ones(99) for _ in range(2000)]))
    arrived = pickle.loads(message)
    fastmove.empty_cache()
    pickle.loads(ForkingPickler.dumps(multiprocessing.Pipe()[0]))  # the sender's thread has let go
    assert len(message) < 500 and len(segments()) == 1
    arrived.close()
    assert segments() == []


@needs_segments
def test_no_receiver_changes_what_another_sees():
    snapshot = shared(torch.ones(9999))
    (own := sent(snapshot).restore(share=True)).zero_()
    assert snapshot.restore().all() and sent(snapshot).restore().all() and not own.any()


@needs_segments
@pytest.mark.parametrize("holder", ["sender", "message", "receiver", "tensor"])
def test_no_later_snapshot_changes_one_that_is_still_held(holder):
    hold, read = {
        "sender": (lambda s: s, lambda s: s.restore()),
        "message": (ForkingPickler.dumps, lambda m: pickle.loads(m).restore()),
        "receiver": (sent, lambda s: s.restore()),
        "tensor": (lambda s: sent(s).restore(share=True), lambda t: t),
    }[holder]
    held = hold(shared(torch.ones(9999)))
    for _ in range(6):
        shared(torch.zeros(9999))
    assert read(held).all()


@needs_segments
def test_where_locks_do_not_work_no_segment_is_reused(monkeypatch):
    def refuse(_, operation):
        if operation != _system.fcntl.LOCK_UN:
            raise OSError(errno.ENOLCK, "No locks available")

    monkeypatch.setattr(_system.fcntl, "flock", refuse)
    held = shared(torch.ones(9))
    shared(torch.zeros(9))
    assert held.restore().all()


@needs_segments
def test_a_python_without_memfd_create_has_segments(monkeypatch):
    monkeypatch.delattr(os, "memfd_create", raising=False)
    assert sent(shared(torch.ones(9))).restore().all() and segments()


class Doubling(dict):
    def __reduce__(self):
        return Doubling, (), dict(self)

    def __setstate__(self, state):
        self.update({name: tensor.mul_(2) for name, tensor in state.items()})


@needs_segments
def test_saving_as_safetensors_may_run_code_that_writes_to_a_tensor(tmp_path):
    snapshot = shared(Doubling(weight=torch.ones(2)))
    snapshot.save(tmp_path / "f.safetensors")
    assert_same(fastmove.load(tmp_path / "f.safetensors")["weight"], snapshot.restore()["weight"])


@needs_segments
@pytest.mark.slow
def test_many_hand_overs_reuse_a_few_segments():
    model, target, used = Net(), Net(), set()
    for step in range(300):
        model.embed.weight.data.fill_(step)
        sent(shared(model.state_dict())).restore_into(target)
        assert target.head.weight[0, 0] == step
        used.update(segments() if step % 50 == 0 else ())
    assert len(used) <= 4 and len(segments()) <= 5


@needs_segments
def test_a_receiver_holds_its_segment_until_it_is_killed():
    def hold(pipe):
        snapshot = pipe.recv()
        while pipe.recv():
            pipe.send(snapshot.restore().sum().item())

    ours, theirs = fork.Pipe()
    (receiver := fork.Process(target=hold, args=(theirs,), daemon=True)).start()
    theirs.close()  # or a child that fails would leave this waiting
    ours.send(shared(torch.ones(9)))
    for _ in range(2):
        ours.send(True)
        assert ours.recv() == 9
        shared(torch.zeros(9))
    receiver.kill(), receiver.join()
    before = set(segments())
    both = shared(torch.zeros(9)), shared(torch.zeros(9))
    assert set(segments()) == before and len(before) == len(both)


@needs_segments
def test_a_sender_that_has_gone_is_named():
    def send(pipe):
        pipe.send(shared(torch.ones(9)))
        pipe.recv()
        pipe.send(shared(torch.ones(9)))
        os.kill(os.getpid(), signal.SIGKILL)

    ours, theirs = fork.Pipe()
    (sender := fork.Process(target=send, args=(theirs,))).start()
    theirs.close()  # or a child that fails would leave this waiting
    early = ours.recv()
    ours.send(None), sender.join()
    assert early.restore().all()
    with pytest.raises(RuntimeError, match="sender had ended"):
        ours.recv().restore()


def send_and_drop(kind):
    if kind.endswith("Queue"):
        (queue := getattr(fork, kind)()).put(shared(torch.ones(9)))
        queue.close()
        if kind == "Queue":
            queue.join_thread()
        return
    theirs, ours = fork.Pipe(duplex="socket" in kind)
    with theirs, ours:
        if "broken" in kind:
            theirs.close()
        with pytest.raises(BrokenPipeError) if theirs.closed else contextlib.nullcontext():
            ours.send(shared(torch.ones(9)))


@needs_segments
@pytest.mark.parametrize(
    "kind", ["socket", "pipe", "broken socket", "broken pipe", "Queue", "SimpleQueue"]
)
def test_messages_that_nobody_can_read_keep_no_segment(kind):
    before = set(segments())
    for _ in range(7):
        send_and_drop(kind)
    assert len(set(segments()) - before) <= 2
    fastmove.empty_cache()
    assert set(segments()) <= before


@needs_segments
@pytest.mark.parametrize("between", [b"", bytes(1 << 20)], ids=["short", "long"])
def test_nor_does_one_that_fails_to_pickle_further_on(between):
    before = set(segments())
    theirs, ours = fork.Pipe()
    with theirs, ours:
        ours.send(shared(torch.ones(9)))
        for _ in range(5):
            with pytest.raises(TypeError, match="lock"):
                ours.send([shared(torch.ones(9)), between, threading.Lock()])
        assert theirs.recv().restore().sum() == 9
        gc.collect(), fastmove.empty_cache()
        assert set(segments()) <= before


@needs_segments
@pytest.mark.parametrize("duplex", [True, False])
def test_a_message_lasts_as_long_as_any_process_could_read_it(duplex):
    def read_one():
        ours.close(), go.wait()
        answers.put(theirs.recv().restore().sum().item())
        signal.pause()

    before = set(segments())
    (theirs, ours), go, answers = fork.Pipe(duplex), fork.Event(), fork.SimpleQueue()
    (reader := fork.Process(target=read_one, daemon=True)).start()
    with theirs, ours:
        ours.send(shared(torch.ones(9))), ours.send(shared(torch.ones(9)))
    shared(torch.zeros(9)), fastmove.empty_cache(), go.set()
    assert answers.get() == 9 and set(segments()) - before
    reader.kill(), reader.join(), fastmove.empty_cache()
    assert set(segments()) <= before


@needs_segments
@pytest.mark.parametrize("duplex", [True, False])
def test_a_message_that_is_never_unpickled_does_not_hold_its_channel_open(duplex):
    theirs, ours = fork.Pipe(duplex)
    with theirs:
        ours.send(shared(torch.ones(9))), ours.close(), theirs.recv_bytes()
        assert theirs.poll()
        with pytest.raises(EOFError):
            theirs.recv()


def doubled(snapshot):
    return shared(snapshot.restore() * 2)


def answer(snapshot, pipe):
    pipe.send(snapshot.restore().tolist())


def through_every_channel(method):
    context, snapshot = multiprocessing.get_context(method), shared(torch.ones(2))
    with context.Pool(1) as pool:
        assert [each.restore().tolist() for each in pool.map(doubled, [snapshot] * 3)] == [
            [2, 2]
        ] * 3
    with ProcessPoolExecutor(1, context) as executor:
        assert executor.submit(doubled, snapshot).result().restore().tolist() == [2, 2]
    ours, theirs = context.Pipe()
    (child := context.Process(target=answer, args=(shared(torch.ones(2)), theirs))).start()
    shared(torch.zeros(2)), shared(torch.zeros(2))
    assert ours.recv() == [1, 1]
    child.join()


def test_under_fork():
    through_every_channel("fork")


@pytest.mark.processes
@pytest.mark.parametrize("method", ["forkserver", "spawn"])
@pytest.mark.slow
def test_under_another_start_method(method):
    code = """
        import multiprocessing, sys
        multiprocessing.set_forkserver_preload(["tests.snapshots.test_handover"])
        from tests.snapshots.test_handover import through_every_channel
        through_every_channel(sys.argv[1])
    """
    python(code, method, prelude=False)
