import copy
import io
import pickle
from multiprocessing.reduction import ForkingPickler

import numpy as np
import pytest
import torch
from torch import nn

import fastmove

from ..support import LEGACY_NEEDS_TRUST, ROUTES, assert_same

skorch = pytest.importorskip("skorch")
import cloudpickle  # noqa: E402
import joblib  # noqa: E402
from sklearn.base import clone  # noqa: E402
from sklearn.model_selection import GridSearchCV  # noqa: E402

from fastmove.integrations.skorch import RelocatableNet  # noqa: E402

X = np.random.default_rng(0).normal(size=(32, 4)).astype("float32")
Y = X.sum(1, keepdims=True)


class Layers(nn.Module):
    def __init__(self, width=8):
        super().__init__()
        self.body = nn.Sequential(nn.Linear(4, width), nn.Tanh(), nn.Linear(width, 1))

    def forward(self, batch):
        return self.body(batch)


class Regressor(RelocatableNet, skorch.NeuralNetRegressor):
    pass


class Forgetful(skorch.NeuralNetRegressor):
    def __getstate__(self):
        return {**super().__getstate__(), "cache_": None}

    def __setstate__(self, state):
        super().__setstate__({**state, "loaded_": True})


class Mixed(RelocatableNet, Forgetful):
    pass


def make(cls=Regressor, **keywords):
    schedule = skorch.callbacks.LRScheduler("StepLR", step_size=1, gamma=0.5)
    fixed = {"optimizer": torch.optim.Adam, "max_epochs": 2, "train_split": None, "verbose": 0}
    return cls(Layers, callbacks=[("schedule", schedule)], **fixed, **keywords)


def through(dump, load):
    def trip(net):
        file = io.BytesIO()
        dump(net, file)
        return load(io.BytesIO(file.getvalue()))

    return trip


TRIPS = {
    **ROUTES,
    "pickle": through(pickle.dump, pickle.load),
    "cloudpickle": through(cloudpickle.dump, pickle.load),
    "joblib": through(joblib.dump, joblib.load),
    "torch": through(torch.save, lambda file: torch.load(file, weights_only=False)),
    "multiprocessing": lambda net: pickle.loads(ForkingPickler.dumps(net)),
    "multiprocessing-portable": lambda net: pickle.loads(
        ForkingPickler.dumps(fastmove.portable(net))
    ),
    "deepcopy": copy.deepcopy,
    "copy": copy.copy,
}
every_trip = pytest.mark.parametrize("trip", TRIPS.values(), ids=TRIPS)


def assert_linked(net):
    assert dict(net.callbacks_)["schedule"].lr_scheduler_.optimizer is net.optimizer_
    stepped = net.optimizer_.param_groups[0]["params"]
    assert list(map(id, stepped)) == list(map(id, net.module_.parameters()))


@every_trip
def test_a_loaded_net_is_linked_and_fits_on_alone(trip):
    net = make().fit(X, Y)
    before = copy.deepcopy(net.module_.state_dict())
    loaded = trip(net)
    assert_linked(loaded)
    assert vars(loaded).keys() == vars(net).keys() and loaded.device == "cpu"
    loaded.partial_fit(X, Y)
    assert_same(net.module_.state_dict(), before)
    assert_same(loaded.module_.state_dict(), net.partial_fit(X, Y).module_.state_dict())


@every_trip
@pytest.mark.parametrize("device", ["cpu", torch.device("cpu"), None], ids=repr)
def test_an_unfitted_net_keeps_its_device(trip, device):
    assert_same(trip(make(device=device)).device, device)


def test_each_tensor_is_written_once():
    net = make(module__width=20_000).fit(X, Y)
    stock = make(skorch.NeuralNetRegressor, module__width=20_000).fit(X, Y)
    needed = 3 * sum(parameter.nbytes for parameter in net.module_.parameters())
    assert len(pickle.dumps(stock)) > 2 * needed
    assert len(pickle.dumps(net)) < 1.05 * needed
    assert len(fastmove.pickle.dumps(net)) < 1.05 * needed


def test_sklearn_sees_an_ordinary_estimator():
    net = make(module__width=3).fit(X, Y)
    stock = make(skorch.NeuralNetRegressor, module__width=3).fit(X, Y)
    loaded = pickle.loads(pickle.dumps(net))
    assert loaded.get_params().keys() == net.get_params().keys() == stock.get_params().keys()
    fresh = clone(loaded)
    assert type(fresh) is Regressor and not fresh.initialized_ and fresh.module__width == 3
    search = GridSearchCV(fresh, {"lr": [0.0, 0.1]}, cv=2, error_score="raise").fit(X, Y)
    assert_linked(pickle.loads(pickle.dumps(search)).best_estimator_)


def test_the_device_follows_map_location():
    with fastmove.map_location("meta"):
        assert pickle.loads(pickle.dumps(make().initialize())).device == "meta"


def test_deepcopy_takes_lambdas_and_kept_outputs():
    net = make(predict_nonlinearity=lambda y: y).fit(X, Y)
    net.module_.last = net.module_(torch.from_numpy(X))
    assert torch.equal(copy.deepcopy(net).module_.last, net.module_.last)


def test_other_bases_keep_their_state_methods():
    net = make(Mixed).fit(X, Y)
    net.cache_ = lambda: None
    loaded = pickle.loads(pickle.dumps(net))
    assert loaded.cache_ is None and loaded.loaded_
    assert_linked(loaded)


@pytest.mark.skipif(LEGACY_NEEDS_TRUST, reason="skorch cannot load its own state on this torch")
def test_a_state_from_before_the_mixin_loads():
    stock = make(skorch.NeuralNetRegressor).fit(X, Y)
    net = object.__new__(Regressor)
    net.__setstate__(stock.__getstate__())
    assert np.array_equal(net.predict(X), stock.predict(X))


def test_the_mixin_must_come_first():
    with pytest.raises(TypeError, match="must come before"):
        type("Late", (skorch.NeuralNetRegressor, RelocatableNet), {})
