"""From protocol 5 on, a storage goes in chunks that neither memo keeps."""

import io
import itertools
import pickle
import tracemalloc

import cloudpickle
import dill
import joblib
import pytest
import torch

import fastmove
from fastmove.cli import main
from fastmove.mixin import chunks

from ..support import Box, assert_same, shares

PICKLERS = [
    pickle.Pickler,
    pickle._Pickler,
    cloudpickle.Pickler,
    dill.Pickler,
    fastmove.pickle.Pickler,
]
STEP = chunks.CHUNK_BYTES


def tensors():
    sizes = (0, chunks.LEAST_BYTES - 1, chunks.LEAST_BYTES, STEP, STEP + 1, 3 * STEP - 1)
    return [torch.randint(256, (size,), dtype=torch.uint8) for size in sizes]


def peak_of(job):
    """Python's own allocations, which leave out the storages."""
    tracemalloc.start()
    try:
        return job(), tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("cls", PICKLERS)
def test_neither_side_holds_a_second_copy(cls, tmp_path):
    box = Box([*tensors(), torch.randn(3 * STEP), *(torch.randn(30_000) for _ in range(50))])
    with open(tmp_path / "box", "wb") as file:
        assert peak_of(lambda: cls(file, 5).dump(box))[1] < 4 * STEP
    for load in (pickle.load, pickle._load, dill.load):
        with open(tmp_path / "box", "rb") as file:
            loaded, peak = peak_of(lambda: load(file))  # noqa: B023
        assert peak < 4 * STEP
        assert_same(loaded.value, box.value)


def test_joblib_and_fastmoves_loader():
    box, file = Box(tensors()), io.BytesIO()
    joblib.dump(box, file, protocol=5)
    assert_same(joblib.load(io.BytesIO(file.getvalue())).value, box.value)
    data = pickle.dumps(box, 5)
    assert_same(fastmove.pickle.loads(data).value, box.value)
    assert all(t.is_meta for t in fastmove.pickle.loads(data, map_location="meta").value)


class Keeping:
    def __init__(self, keep):
        self.parts, self.keep = [], keep

    def write(self, data):
        self.parts.append(self.keep(data))


@pytest.mark.parametrize("keep", [lambda data: data, memoryview])
@pytest.mark.parametrize("fast", [False, True])
@pytest.mark.parametrize("cls", [pickle.Pickler, pickle._Pickler])
def test_a_file_may_keep_what_it_is_given(cls, fast, keep):
    box, file = Box(tensors()), Keeping(keep)
    pickler = cls(file, 5)
    pickler.fast = fast  # it then has no memo
    pickler.dump(box)
    assert_same(pickle.loads(b"".join(file.parts)).value, box.value)


@pytest.mark.parametrize("cls", PICKLERS)
@pytest.mark.parametrize("same_line", [True, False])
def test_a_pickler_may_give_up_its_memo_between_dumps(cls, same_line):
    """Dumps from one line look like a single dump to the mixin."""
    boxes, file = [Box(tensors()), Box(tensors())], io.BytesIO()
    pickler = cls(file, 5)
    for box in boxes:
        if pickler.fast and not same_line:
            dumped_by(pickler, box)
        else:
            pickler.dump(box)
        pickler.fast = True
    unpickler = pickle.Unpickler(io.BufferedReader(io.BytesIO(file.getvalue())))
    for box in boxes:
        assert_same(unpickler.load().value, box.value)


@pytest.mark.parametrize("cls", [pickle.Pickler, pickle._Pickler])
def test_a_pickler_that_gives_up_its_memo_inside_a_root_writes_nothing_unloadable(cls):
    class GivingUp:
        def __reduce__(self):
            pickler.fast = True
            return int, ()

    pickler = cls(io.BytesIO(), 5)
    with pytest.raises(pickle.PicklingError, match="stopped keeping a memo"):
        pickler.dump(Box([torch.ones(STEP), GivingUp(), torch.ones(STEP)]))


def dumped_by(pickler, obj):
    """From another line than the caller's."""
    pickler.dump(obj)


@pytest.mark.parametrize("cls", PICKLERS)
@pytest.mark.parametrize("keep", [lambda buffer: buffer, bytes, pickle.PickleBuffer.raw])
def test_a_callback_gets_each_storage_as_one_buffer(cls, keep):
    box, file, buffers = Box(tensors()), io.BytesIO(), []
    cls(file, 5, buffer_callback=lambda buffer: buffers.append(keep(buffer))).dump(box)
    sizes = [memoryview(buffer).nbytes for buffer in buffers]
    assert [size for size in sizes if size > 8] == [len(tensor) for tensor in box.value[1:]]
    assert_same(pickle.loads(file.getvalue(), buffers=buffers).value, box.value)


@pytest.mark.parametrize("cls", PICKLERS)
def test_many_roots_share_a_storage_that_is_written_at_most_twice(cls):
    flat, file = torch.randn(8, STEP // 16), io.BytesIO()
    cls(file, 5).dump([Box(row) for row in flat])
    loaded = [box.value for box in pickle.loads(file.getvalue())]
    assert torch.equal(torch.stack(loaded), flat) and all(shares(row, loaded[0]) for row in loaded)
    assert file.tell() < 2.1 * flat.nbytes


@pytest.mark.parametrize("cls", PICKLERS)
@pytest.mark.parametrize("values", [(0, 0, 1, 1, 0), (0, 1, 1, 0, 0)])
def test_a_pickler_that_is_used_again_shares_only_what_is_unchanged(cls, values):
    tensor, file = torch.zeros(STEP // 2), io.BytesIO()
    pickler = cls(file, 5)
    for value in values:
        tensor.data[-1] = value
        pickler.dump(Box(tensor.detach()))
    unpickler = pickle.Unpickler(io.BufferedReader(io.BytesIO(file.getvalue())))
    loaded = [unpickler.load().value for _ in values]
    assert tuple(each[-1] for each in loaded) == values
    if cls in (pickle.Pickler, fastmove.pickle.Pickler):  # the others' dumps have their own anchors
        assert all(shares(a, b) == (a[-1] == b[-1]) for a, b in itertools.pairwise(loaded))


def test_a_storage_that_shrinks_midway_fails_the_dump():
    tensor = torch.zeros(STEP)
    file = Keeping(lambda data: len(bytes(data)) == STEP and tensor.untyped_storage().resize_(8))
    with pytest.raises(RuntimeError, match="resized"):
        pickle.dump(Box(tensor), file, 5)


@pytest.mark.parametrize("damage", ["byte", "larger", "smaller"])
def test_damage_is_found(damage, tmp_path, capsys):
    size = 2 * STEP + 5
    data = bytearray(pickle.dumps(Box(torch.ones(size, dtype=torch.uint8)), 5))
    if damage == "byte":
        data[STEP + STEP // 2] ^= 1
    else:
        data[data.index(b"J" + size.to_bytes(4, "little")) + 1] += 1 if damage == "larger" else -1
    with pytest.raises(fastmove.CorruptDataError, match="storage"):
        pickle.loads(data)
    (tmp_path / "box.pkl").write_bytes(data)
    assert main(["verify", str(tmp_path / "box.pkl")]) == 1
    assert "storage" in "".join(capsys.readouterr())


def test_the_tools_read_chunks(tmp_path, capsys):
    weight, source, target = torch.randn(3, STEP // 5), tmp_path / "in.pkl", tmp_path / "out.pt"
    state = {"weight": weight, "other": torch.randn(STEP // 3), "row": weight[1]}
    source.write_bytes(pickle.dumps({k: fastmove.portable(v) for k, v in state.items()}, 5))
    assert main(["verify", str(source)]) == main(["inspect", str(source)]) == 0
    assert "other" in capsys.readouterr().out
    assert main(["convert", str(source), str(target)]) == 0
    assert_same(converted := torch.load(target), state)
    assert shares(converted["weight"], converted["row"])
    for key, tensor in state.items():
        assert_same(fastmove.load(source, select=key, weights_only=False), tensor)
