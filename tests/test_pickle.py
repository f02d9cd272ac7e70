"""fastmove.pickle as a stand-in for the standard module."""

import copyreg
import gzip
import io
import os
import pickle
import pickletools
import resource
import socket
import threading
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import cloudpickle
import dill
import numpy
import pytest
import torch

import fastmove
from fastmove import pickle as fast
from fastmove.transfer import settings

from .support import Box, Net, assert_same, mixed, python, shares


def test_it_has_the_standard_names():
    same = set(pickle.__all__) - {"dump", "dumps", "load", "loads", "Pickler", "Unpickler"}
    assert set(fast.__all__) == set(pickle.__all__)
    assert all(getattr(fast, name) is getattr(pickle, name) for name in same)


@pytest.mark.parametrize("protocol", [None, -1, 0, 1, 2, 3, 4, 5])
@pytest.mark.parametrize("checksum", [True, False])
def test_protocols_and_both_loaders(protocol, checksum):
    obj = {"t": torch.randn(500), "array": b"x" * 100_000, "text": "é"}
    data = fast.dumps(obj, protocol, checksum=checksum)
    pickletools.dis(data, io.StringIO())
    for loads in (pickle.loads, pickle._loads, fast.loads):
        assert_same(loads(data), obj)
    assert_same(fast.loads(bytearray(data) + b"trailing"), obj)


@pytest.mark.parametrize(
    ("call", "error", "text"),
    [
        (lambda: fast.dumps(1, 6), ValueError, "<= 5"),
        (lambda: fast.dumps(1, 4, buffer_callback=print), ValueError, ">= 5"),
        (lambda: fast.dumps(1, pickle_module=os), TypeError, "cloudpickle or dill"),
        (lambda: fast.dump(1, "path"), TypeError, "'write'"),
        (lambda: fast.load("path"), TypeError, "'read'"),
        (lambda: fast.loads("text"), TypeError, "bytes-like"),
        (lambda: fast.loads(b""), EOFError, "Ran out"),
        (lambda: fast.loads(fast.dumps(1), map_location=0), TypeError, "map_location"),
        (lambda: settings.from_environment({"FASTMOVE_THREADS": "0"}), ValueError, "1 to 256"),
        (lambda: settings.from_environment({"FASTMOVE_COPY": "x"}), ValueError, "batch, loop"),
    ],
)
def test_bad_arguments(call, error, text):
    with pytest.raises(error, match=text):
        call()


def test_bytes_are_repeatable_and_each_storage_is_written_once(tune):
    obj = mixed()
    data = fast.dumps(obj)
    assert len(data) < 4 * sum(obj[f"t{i}"].numel() for i in range(7)) + 2000
    tune(chunk_bytes=1000, threads=5)
    assert fast.dumps(fast.loads(data)) == data


OPENERS = {
    "buffered": lambda path, mode: open(path, mode + "b"),  # noqa: SIM115
    "unbuffered": lambda path, mode: open(path, mode + "b", buffering=0),  # noqa: SIM115
    "append": lambda path, mode: open(path, mode.replace("w", "a") + "b"),  # noqa: SIM115
    "update": lambda path, mode: open(path, mode + "+b"),  # noqa: SIM115
    "gzip": lambda path, mode: gzip.open(path, mode + "b", compresslevel=0),  # noqa: SIM115
}


def write_records(file, objects):
    for obj in objects:
        fast.dump(obj, file)
        pickle.dump(None, file, 0)
        pickle.dump([1], file, 2)
        pickle.dump("plain", file)


def check_records(file, objects, load=fast.load):
    for obj in objects:
        assert_same(load(file), obj)
        assert [load(file) for _ in range(3)] == [None, [1], "plain"]


@pytest.mark.parametrize("opener", OPENERS.values(), ids=OPENERS)
@pytest.mark.parametrize("load", [fast.load, pickle.load])
def test_several_records_in_a_file(tmp_path, opener, load, chunks):
    objects = [mixed(), 5, torch.ones(3), mixed()]
    with opener(tmp_path / "f", "w") as file:
        write_records(file, objects)
    with opener(tmp_path / "f", "r") as file:
        check_records(file, objects, load)
        with pytest.raises(EOFError):
            load(file)


@pytest.mark.parametrize("buffering", [0, -1])
@pytest.mark.parametrize("kind", ["pipe", "socket"])
def test_pipes_and_sockets_are_not_read_past_the_record(kind, buffering):
    ends = os.pipe() if kind == "pipe" else [end.detach() for end in socket.socketpair()]
    objects = [mixed(), 5]
    with open(ends[0], "rb", buffering) as reader, open(ends[1], "wb", buffering) as writer:
        sender = threading.Thread(target=lambda: (write_records(writer, objects), writer.flush()))
        sender.start()
        check_records(reader, objects)  # would block here: the writer stays open
        sender.join()


def test_a_writer_may_keep_what_it_is_given(chunks):
    class Keeper(list):
        write = list.append

    obj, parts = mixed(), Keeper()
    fast.dump(obj, parts)
    assert b"".join(parts) == fast.dumps(obj)


@pytest.mark.parametrize("loads", [fast.loads, pickle.loads])
def test_out_of_band_buffers_alias_live_tensors(loads):
    obj, buffers = {"array": numpy.arange(9), "t": torch.zeros(5000), "none": torch.empty(0)}, []
    data = fast.dumps(obj, 5, buffer_callback=buffers.append)
    assert len(data) < 1000
    assert [buffer.raw().nbytes for buffer in buffers] == [72, 20000]
    frozen = [bytes(buffer) for buffer in buffers]
    obj["t"] += 1
    live, old = loads(data, buffers=buffers), loads(data, buffers=iter(frozen))
    assert (live["t"].sum(), old["t"].sum(), old["array"].sum()) == (5000, 0, 36)
    assert live["t"].data_ptr() != obj["t"].data_ptr()
    with pytest.raises(pickle.UnpicklingError, match="out-of-band"):
        loads(data, buffers=frozen[:1])
    for wrong in (frozen[1][:-1], b"\1" + frozen[1][1:]):
        with pytest.raises(fastmove.CorruptDataError, match="storage 0"):
            loads(data, buffers=[frozen[0], wrong])


def test_a_callback_may_keep_buffers_in_band():
    obj, buffers = mixed(), []
    data = fast.dumps(obj, 5, buffer_callback=lambda b: b.raw().nbytes < 9999 or buffers.append(b))
    assert len(buffers) == 2
    assert_same(fast.loads(data, buffers=buffers), obj)


@pytest.mark.slow
def test_over_four_gibibytes(tmp_path):
    tensor = torch.empty((1 << 32) + 99, dtype=torch.uint8)  # untouched pages cost nothing
    tensor[-99:] = 7
    with open(tmp_path / "f", "w+b") as file:
        fast.dump([tensor, torch.ones(2)], file)
        os.unlink(tmp_path / "f")
        file.seek(0)
        loaded, after = fast.load(file)
    assert (loaded.numel(), loaded[-99:].sum(), after.sum()) == (tensor.numel(), 693, 2)


@pytest.mark.parametrize("module", [cloudpickle, dill])
@pytest.mark.parametrize("protocol", [2, 4])
def test_pickle_module_saves_functions_by_value(module, protocol):
    weight = torch.arange(3.0)
    data = fast.dumps((lambda x: x * weight, weight), protocol, pickle_module=module)
    function, loaded = fast.loads(data)
    loaded += 1
    assert function(2).tolist() == [2, 4, 6]


def test_a_users_reducer_wins(monkeypatch):
    monkeypatch.setitem(copyreg.dispatch_table, torch.Tensor, lambda t: (list, (t.tolist(),)))
    assert fast.loads(fast.dumps(torch.ones(1))) == [1]
    assert pickle.loads(pickle.dumps(Box(torch.ones(1)))).value == [1]


def test_pickler_and_unpickler_keep_their_memo_and_hooks():
    class Writer(fast.Pickler):
        def persistent_id(self, obj):
            return "lock" if obj is lock else None

        def reducer_override(self, obj):
            return (str, ("range",)) if type(obj) is range else NotImplemented

    class Reader(fast.Unpickler):
        def persistent_load(self, pid):
            return pid

    lock, file, tensor = threading.Lock(), io.BytesIO(), torch.ones(3, dtype=torch.uint16)
    writer = Writer(file)
    writer.dump([tensor, lock, range(2)])
    writer.dump(tensor[1:])
    reader = Reader(io.BytesIO(file.getvalue()))
    first, second = reader.load(), reader.load()
    assert first[1:] == ["lock", "range"]
    assert shares(first[0], second)


@pytest.mark.parametrize("protocol", [2, 4])
def test_find_class_governs_the_inside_of_a_record(protocol):
    class Restricted(fast.Unpickler):
        def find_class(self, module, name):
            raise pickle.UnpicklingError(f"{name} is forbidden")

    assert Restricted(io.BytesIO(fast.dumps([1, "a"], protocol))).load() == [1, "a"]
    with pytest.raises(pickle.UnpicklingError, match="range is forbidden"):
        Restricted(io.BytesIO(fast.dumps(range(3), protocol, fix_imports=False))).load()


def test_stock_pickles_open_even_those_that_stock_cannot_read():
    obj = [torch.arange(4, dtype=torch.int16).view(torch.uint16), Net().state_dict(), torch.device]
    data = pickle.dumps([*obj, torch.device("cuda:99")])
    with pytest.warns(fastmove.DeviceFallbackWarning, match="cuda:99"):
        *loaded, device = fast.loads(data)
    assert_same(loaded, obj)
    assert device == torch.empty(0, device="cuda" if torch.cuda.is_available() else "cpu").device


def test_map_location_means_what_it_means_to_torch():
    data, calls = fast.dumps([torch.ones(3), torch.empty(2, device="meta")]), []
    assert fast.loads(data, map_location="meta")[0].is_meta
    assert fast.loads(data, map_location={"cpu": "meta"})[0].is_meta
    assert fast.loads(data, map_location=torch.device("cpu"))[1].is_meta
    loaded = fast.loads(data, map_location=lambda s, where: calls.append((s.nbytes(), where)))
    assert (calls, loaded[0].sum()) == ([(12, "cpu")], 3)
    with pytest.raises(RuntimeError, match="CUDA"):
        fast.loads(data, map_location="cuda:99")
    with fastmove.map_location("meta"):
        assert pickle.loads(data)[0].is_meta
        assert pickle.loads(pickle.dumps(Box(torch.ones(1)))).value.is_meta


def test_the_map_location_of_a_failed_torch_load_does_not_linger():
    torch.save(Box(), file := io.BytesIO())
    with pytest.raises(pickle.UnpicklingError):
        torch.load(io.BytesIO(file.getvalue()), "meta", weights_only=True)
    assert pickle.loads(pickle.dumps(Box(torch.ones(1)))).value.is_cpu


def test_threads():
    def work(_):
        obj = mixed()
        assert_same(fast.loads(fast.dumps(obj)), obj)
        assert_same(pickle.loads(pickle.dumps(Box(obj))).value, obj)
        assert b"fastmove" not in pickle.dumps(obj["t0"])

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(work, range(24)))


def test_import_is_inert():
    code = """
        import copyreg, os, torch
        state = lambda: (dict(copyreg.dispatch_table), os.listdir("/proc/self/task"))
        before = state()
        import fastmove
        assert state() == before and not torch.cuda.is_initialized()
    """
    python(code, prelude=False)


def test_ctrl_c_fork_and_exit():
    python("""
        import signal, threading
        signal.signal(signal.SIGINT, signal.default_int_handler)
        big = torch.empty(1 << 30, dtype=torch.uint8)
        class Slow:
            def write(self, data):
                os.kill(os.getpid(), signal.SIGINT) if len(data) > 9999 else None
        try:
            fastmove.pickle.dump(big, Slow())
            raise SystemExit("not interrupted")
        except KeyboardInterrupt:
            pass
        medium = torch.empty(1 << 24)  # a daemon thread inside an operator would abort the exit
        def forever():
            while True:
                fastmove.pickle.dumps(medium)
        threading.Thread(target=forever, daemon=True).start()
        warnings.simplefilter("ignore")
        if os.fork() == 0:
            data = fastmove.pickle.dumps(torch.empty(1 << 22))
            os._exit(fastmove.pickle.loads(data).numel() != 1 << 22)
        assert os.wait()[1] == 0
    """)


@pytest.mark.parametrize("write", ["pickle.dumps", "fast.dumps", "in_module", "to_zip", "snapshot"])
def test_describing_tensors_keeps_the_gil_as_stock_pickle_does(write):
    """Or else a busy thread would slow every tensor, and a daemon thread could abort the exit."""
    python(f"""
        import io, threading, time
        from fastmove import pickle as fast, snapshot
        in_module = lambda obj: pickle.dumps(Holder(obj))
        to_zip = lambda obj: fastmove.save(obj, io.BytesIO())
        class Holder(fastmove.Module):
            def __init__(self, value):
                super().__init__()
                self.value = value
        turns, seen = [], []
        class Mark:
            def __reduce__(self):
                seen.append(len(turns))
                return int, ()
        def take_turns():
            while True:
                turns.append(time.sleep(1e-5))
        kinds = torch.ones(1), torch.ones(1, dtype=torch.complex64).conj()
        tensors = [kind.detach() for kind in kinds for _ in range(3000)]
        {write}(kinds)  # imports
        sys.setswitchinterval(100)  # the other thread runs only if this one lets go
        threading.Thread(target=take_turns, daemon=True).start()
        {write}([kinds, Mark(), tensors, Mark()])
        assert seen and seen[::2] == seen[1::2], seen
    """)


@pytest.mark.parametrize("progress", ["None", "seen.append"])  # neither runs a signal's handler
def test_ctrl_c_stops_the_engine_between_chunks(progress):
    python(f"""
        import signal
        from fastmove.transfer import engine
        source, target, last = torch.ones(1 << 20), bytearray(4 << 20), bytearray(4 << 20)
        pieces = engine.outgoing([source.untyped_storage()] * 100_000)  # 400 GB
        pieces.offsets = [engine.core.address_of(b) for b in [target] * 99_999 + [last]]
        signal.signal(signal.SIGALRM, signal.default_int_handler)
        signal.setitimer(signal.ITIMER_REAL, 1)
        seen = []
        try:
            engine.move(pieces, writing=True, checksum=True, progress={progress})
        except KeyboardInterrupt:
            assert any(target) and not any(last)
            assert bool(seen) == ({progress} is not None)
        else:
            raise SystemExit("not interrupted")
    """)


def test_small_records_that_look_alike_stay_distinct():
    base = torch.arange(8.0)
    tensors = (
        *(base, base + 1, base.int(), base.view(2, 4), base.view(4, 2).T, base[:4], base[4:]),
        *(base[:4].clone(), base.to("meta"), torch.nn.Parameter(base)),
    )
    objects = [*([t] for t in tensors), [base, base[:]], [base, base.clone()], ["text", base]]
    for obj in objects * 2:
        for protocol, checksum in ((4, True), (5, True), (4, False)):
            data = fast.dumps(obj, protocol, checksum=checksum)
            assert data[1] == protocol
            loaded = fast.loads(data)
            assert_same(loaded, obj)
            if isinstance(obj[0], torch.Tensor) and len(obj) == 2:
                assert shares(*loaded) == shares(*obj)


def test_a_failed_dump_holds_no_hidden_disk_space(tmp_path):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (1 << 20, limits[1]))
    try:
        with open(tmp_path / "f", "wb") as file, pytest.raises(OSError, match="too large"):
            fast.dump(torch.zeros(8 << 20), file)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert (tmp_path / "f").stat().st_blocks * 512 <= 2 << 20


def test_a_checkpoint_is_pointed_to_its_loader():
    file = io.BytesIO()
    fastmove.save(torch.ones(2), file)
    with pytest.raises(pickle.UnpicklingError, match=r"is a zip.*fastmove\.load"):
        fast.loads(file.getvalue())


@pytest.mark.parametrize("module", [cloudpickle, SimpleNamespace(Pickler=cloudpickle.Pickler)])
def test_a_checkpoint_loads_with_the_module_that_saved_it(module):
    file = io.BytesIO()
    fastmove.save([lambda: 7, torch.ones(2)], file, module)
    assert fastmove.load(io.BytesIO(file.getvalue()), pickle_module=module)[0]() == 7
