"""What pickle and torch promise their callers."""

import collections
import io
import pickle
import pkgutil
import types
import zipfile

import cloudpickle
import pytest
import torch
from torch import nn
from torch.utils.serialization import config

import fastmove
from fastmove.pickling.rules.context import Call

from .support import SAMPLES, Box, Net, assert_same, every_route, python, quiet


def seen_by(module, obj, protocol, **keywords):
    class Watching(module.Pickler):
        def persistent_id(self, value):
            seen.append(value)

        def reducer_override(self, value):
            overridden.append(value)
            return NotImplemented

    seen, overridden, file = [], [], io.BytesIO()
    Watching(file, protocol, **keywords).dump(obj)
    return seen, overridden, file.getvalue()


@pytest.mark.parametrize("protocol", [0, 2, 4, 5])
def test_hooks_see_only_the_users_objects(protocol):
    plain = {"a": [1, range(2)]}
    assert seen_by(fastmove.pickle, plain, protocol) == seen_by(pickle, plain, protocol)
    tensors = [torch.ones(100_000), nn.Parameter(torch.ones(2))]
    for module in (None, cloudpickle):
        seen, overridden, data = seen_by(fastmove.pickle, tensors, protocol, pickle_module=module)
        assert [*map(id, seen)] == [*map(id, [tensors, *tensors])]
        assert [*map(id, overridden)] == [*map(id, tensors)]
        assert_same(pickle.loads(data), tensors)


def test_hooks_see_nothing_that_a_rule_adds():
    model = Net()
    model.register_forward_hook(print)
    model.head.weight.note, model.device = "note", torch.device("cuda")
    optimizer = torch.optim.SGD(model.parameters())
    seen, overridden, _ = seen_by(fastmove.pickle, torch.optim.lr_scheduler.StepLR(optimizer, 1), 4)
    more = seen_by(fastmove.pickle, model, 4)
    for value in seen + overridden + more[0] + more[1]:
        name = value if type(value) is str else getattr(value, "__module__", type(value).__module__)
        assert "fastmove" not in str(name)
    assert "float32" not in [value for value in more[0] if type(value) is str]
    assert any(value is model.head.weight.note for value in more[0])


class Reading:
    def __setstate__(self, state):
        self.own, self.given = torch.device("cuda:7"), state["given"]


def called(function, *arguments):
    return function(*arguments)


@pytest.mark.parametrize("unpickler", [pickle.Unpickler, pickle._Unpickler])
def test_a_device_that_a_reduce_function_builds_is_its_own(unpickler):
    module = types.SimpleNamespace(__name__="own", Unpickler=unpickler, load=pickle.load)
    torch.save([torch.device("cuda:7"), Call(called, torch.device, "cuda:7")], file := io.BytesIO())
    with quiet():
        stored, built = fastmove.load(io.BytesIO(file.getvalue()), None, module, weights_only=False)
    assert stored != built == torch.device("cuda:7")


def test_no_stand_in_escapes_and_only_pickled_devices_follow():
    reading = Reading()
    reading.given = torch.device("cuda:7")
    obj = [torch.device, (torch.device,), collections.defaultdict(torch.device), reading]
    data, file = pickle.dumps(obj), io.BytesIO()
    torch.save(obj, file)
    with quiet():
        results = (
            fastmove.pickle.loads(data),
            fastmove.pickle.load(io.BytesIO(data)),
            fastmove.pickle.Unpickler(io.BytesIO(data)).load(),
            fastmove.load(io.BytesIO(file.getvalue()), weights_only=False),
        )
    for cls, (inside,), factory, loaded in results:
        assert cls is inside is factory.default_factory is torch.device
        assert loaded.own == reading.given != loaded.given
    assert pickle.loads(b"cfastmove.formats.stock\n_FollowingDevice\n.") is torch.device


@pytest.mark.parametrize("name", ["stock.pt", "stock-legacy.pt", "record-v1.pkl", "stock.pkl"])
@pytest.mark.parametrize("weights_only", [True, False])
def test_an_unknown_keyword_is_refused_whatever_the_file(name, weights_only):
    with pytest.raises(TypeError, match="map_locaton"):
        fastmove.load(SAMPLES / name, weights_only=weights_only, map_locaton="cpu")


def test_assigning_over_torchs_functions():
    code = """
        torch.save, torch.load = fastmove.save, fastmove.load
        assert pickle.loads(pickle.dumps(torch.ones(2))).sum() == 2
        with torch.serialization.skip_data():
            torch.save(torch.ones(2), file := io.BytesIO())
            assert torch.load(io.BytesIO(file.getvalue())).shape == (2,)
    """
    python(code)


SAVES = {
    "save": fastmove.save,
    "snapshot": lambda obj, path, **k: fastmove.snapshot(obj).save(path, **k),
    "async": lambda obj, path, **k: fastmove.save_async(obj, path, **k).result(),
}


@pytest.mark.parametrize("save", SAVES.values(), ids=SAVES)
def test_torchs_settings_are_honoured(tmp_path, save):
    path, obj = tmp_path / "f", [torch.ones(3), torch.ones(5)]

    def crcs():
        with zipfile.ZipFile(path) as archive:
            return {bool(info.CRC) for info in archive.infolist()}

    with config.patch({"save.compute_crc32": False, "save.storage_alignment": 4096}):
        save(obj, path, checksum=True)
        assert crcs() == {True}
        save(obj, path)
    assert crcs() == {False}
    assert {t.data_ptr() % 4096 for t in torch.load(path, mmap=True)} == {0}
    with (
        config.patch({"save.storage_alignment": 1 << 21}),
        pytest.raises(ValueError, match="align"),
    ):
        save(obj, path)
    assert_same(fastmove.load(path), obj)


class WithUnit(torch.Tensor):
    @classmethod
    def __torch_function__(cls, function, types, args=(), kwargs=None):
        result = super().__torch_function__(function, types, args, kwargs)
        unit = args[0].unit if isinstance(args[0], WithUnit) else None
        if isinstance(result, WithUnit):
            result.unit = unit
        return result


class Strict(torch.Tensor):
    @classmethod
    def __torch_function__(cls, function, types, args=(), kwargs=None):
        if function.__name__ == "__set__":
            raise NotImplementedError
        return super().__torch_function__(function, types, args, kwargs)


class ReadOnly(torch.Tensor):
    unit = property(lambda self: vars(self)["unit"])


class Defaulted(torch.Tensor):
    unit = None


class Slotted(torch.Tensor):
    __slots__ = ("unit",)


class OwnState(torch.Tensor):
    def __getstate__(self):
        return [self.unit]

    def __setstate__(self, state):
        (self.unit,) = state


class HalfOwnState(torch.Tensor):
    def __getstate__(self):
        return [self.unit]


def with_unit(cls, unit, requires_grad=False):
    tensor = torch.Tensor._make_subclass(cls, torch.ones(2), requires_grad)
    if cls is Slotted:
        tensor.unit = unit
    else:
        vars(tensor)["unit"] = unit
    return tensor


@every_route
@pytest.mark.parametrize("cls", [WithUnit, Strict, ReadOnly, Slotted, OwnState, nn.Parameter])
@pytest.mark.parametrize("requires_grad", [True, False])
def test_what_is_saved_can_be_loaded(trip, cls, requires_grad):
    cycle = []
    cycle.append(with_unit(cls, cycle, requires_grad))
    loaded, in_cycle = trip([with_unit(cls, "m", requires_grad), cycle[0]])
    assert (type(loaded), loaded.unit, loaded.requires_grad) == (cls, "m", requires_grad)
    assert loaded.is_leaf and in_cycle.unit[0] is in_cycle


def test_what_could_not_be_loaded_is_not_saved(tmp_path):
    with pytest.raises(pickle.PicklingError, match="Give the class a __setstate__"):
        fastmove.save(with_unit(HalfOwnState, "m"), tmp_path / "f")
    with pytest.raises(ValueError, match="protocol 0"):
        fastmove.save(torch.ones(1), tmp_path / "f", pickle_protocol=0)
    assert not list(tmp_path.iterdir())
    for protocol in (1, 3, 4, 5, -1):
        fastmove.save(torch.ones(1), tmp_path / "f", pickle_protocol=protocol)
        assert fastmove.load(tmp_path / "f", weights_only=False) == 1


def used_scaler():
    scaler = torch.amp.GradScaler("cpu", 4.0)
    scaler.scale(torch.ones(1))
    return scaler


RESTRICTED = {
    "slots": (lambda: with_unit(Slotted, "m"), lambda t: t.unit),
    "default": (lambda: with_unit(Defaulted, "m"), lambda t: t.unit),
    "own state": (lambda: with_unit(OwnState, "m"), lambda t: t.unit),
    "torch function": (lambda: with_unit(WithUnit, "m", True), lambda t: t.unit),
    "module attribute": (lambda: with_unit(nn.Parameter, nn.Tanh()), lambda t: type(t.unit)),
    "generator": (lambda: torch.Generator().manual_seed(3), lambda g: g.get_state().tolist()),
    "scaler": (used_scaler, lambda scaler: scaler.state_dict()),
    "module": (Net, lambda net: net.head.weight.tolist()),
    "box": (lambda: Box(torch.device("cpu")), lambda box: box.value),
}


@pytest.mark.parametrize(("make", "facts"), RESTRICTED.values(), ids=RESTRICTED)
def test_what_torch_saves_for_weights_only_stays_so(make, facts):
    obj, theirs, ours = make(), io.BytesIO(), io.BytesIO()
    torch.save(obj, theirs)
    fastmove.save(obj, ours)
    names = torch.serialization.get_unsafe_globals_in_checkpoint(io.BytesIO(theirs.getvalue()))
    allowed = [(pkgutil.resolve_name(name), name) for name in names]
    with torch.serialization.safe_globals(allowed):
        for load, file in ((torch.load, theirs), (torch.load, ours), (fastmove.load, ours)):
            assert facts(load(io.BytesIO(file.getvalue()), weights_only=True)) == facts(obj)
