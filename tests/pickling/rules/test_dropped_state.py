"""State that torch's own pickling methods drop without a word."""

import io
import operator
import threading

import pytest
import torch
from torch import distributions, fx, nn
from torch.fx.experimental.proxy_tensor import make_fx

import fastmove

from ...support import assert_same, every_route, quiet


@every_route
def test_inverted_transforms(trip):
    affine = distributions.AffineTransform(torch.ones(1), torch.full((1,), 2.0))
    chain = distributions.ComposeTransform([distributions.ExpTransform(), affine]).inv
    normal = distributions.Normal(torch.zeros(1), 1.0)
    moved = distributions.TransformedDistribution(normal, [affine.inv])
    inverse, base, loaded_chain, loaded = trip([affine.inv, affine, chain, moved])
    five = torch.full((1,), 5.0)
    assert inverse(five) == 2 and inverse.inv is base and loaded_chain(five) == chain(five)
    assert loaded.log_prob(five) == moved.log_prob(five)


def graph_module(body, root=None):
    graph = fx.Graph()
    graph.output(body(graph, graph.placeholder("x")))
    return fx.GraphModule(root or nn.Module(), graph, "Traced")


@every_route
@pytest.mark.parametrize(
    ("function", "arguments"),
    [
        *((f, (3,)) for f in (operator.imul, operator.iadd, operator.ior, operator.ipow)),
        (operator.setitem, (slice(0, 1), 9)),
        (torch.ops.aten.add_.Tensor, (1,)),
    ],
)
def test_operators_stay_in_place(trip, function, arguments):
    module = graph_module(lambda graph, x: graph.call_function(function, (x, *arguments)))
    actual, expected = torch.tensor([4, 5]), torch.tensor([4, 5])
    trip(module)(actual), module(expected)
    assert actual.tolist() == expected.tolist() != [4, 5]


def double(module, inputs, output):
    return output * 2


@every_route
def test_what_depends_on_no_input_still_runs_at_each_call(trip):
    def body(graph, x):
        count = graph.call_method("add_", (graph.get_attr("count"), 1))
        noise = graph.call_function(torch.randn, (1, 2, 2), {"dtype": torch.float32})
        pooled = graph.call_function(nn.functional.max_pool2d, (noise, 2))
        return {"count": graph.call_method("clone", (count,)), "noise": [pooled]}

    root = nn.Module()
    root.register_buffer("count", torch.zeros(()))
    module = graph_module(body, root)
    module.note = "kept"
    loaded = trip(module)
    first, second = loaded(None), loaded(None)
    assert (first["count"], second["count"], module.count) == (1, 2, 0)
    assert first["noise"][0] != second["noise"][0]
    assert (loaded.code, loaded.note, type(loaded).__name__) == (module.code, "kept", "Traced")


@every_route
@pytest.mark.parametrize("trace", [fx.symbolic_trace, lambda m: make_fx(m)(torch.ones(2))])
def test_traced_modules_keep_their_hooks(trip, trace):
    module = trace(nn.Sequential(nn.Linear(2, 2), nn.ReLU(inplace=True)))
    module.register_forward_hook(double)
    with quiet():
        loaded = trip(module)
    assert_same(loaded(torch.ones(2)).detach(), module(torch.ones(2)).detach())


def test_a_graph_that_survives_tracing_needs_no_fastmove():
    fastmove.save(
        fx.symbolic_trace(nn.Sequential(nn.Linear(2, 2), nn.Tanh())), file := io.BytesIO()
    )
    assert b"fastmove" not in file.getvalue()


def test_a_graph_that_cannot_be_saved_as_it_is_says_so():
    module = graph_module(lambda graph, x: graph.call_function(operator.imul, (x, 2)))
    module.graph._codegen.lock = threading.Lock()
    with pytest.warns(UserWarning, match="loses in-place operators"):
        assert fastmove.pickle.loads(fastmove.pickle.dumps(module))(3) == 6
