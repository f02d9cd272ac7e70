from hypothesis import given, settings

from ..graphs import assert_isomorphic, graphs
from ..support import every_route


@every_route
@settings(max_examples=80)
@given(nodes=graphs(["cpu"]))
def test_random_graphs_round_trip(trip, nodes):
    assert_isomorphic(trip(nodes), nodes)
