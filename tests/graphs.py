"""Random object graphs with views, ties, cycles and mixed devices."""

import torch
from hypothesis import strategies as st
from torch import nn

from .support import Box, assert_same

KINDS = ("tensor", "view", "parameter", "list", "dict", "box", "module")


@st.composite
def graphs(draw, devices):
    """A list of nodes that refer to each other."""
    nodes, tensors = [], []
    for kind in draw(st.lists(st.sampled_from(KINDS), min_size=1, max_size=12)):
        if kind in ("tensor", "view", "parameter"):
            if kind == "tensor" or not tensors:
                tensors.append(
                    torch.randn(draw(st.integers(0, 300))).to(draw(st.sampled_from(devices)))
                )
            node = draw(st.sampled_from(tensors))
            if kind == "view":
                node = node[draw(st.integers(0, 9)) :: draw(st.integers(1, 3))].view(torch.int32)
            nodes.append(nn.Parameter(node) if kind == "parameter" else node)
        else:
            nodes.append({"list": list, "dict": dict, "box": Box, "module": nn.Module}[kind]())
    links = st.lists(
        st.tuples(st.sampled_from(range(len(nodes))), st.sampled_from(range(len(nodes)))),
        max_size=16,
    )
    for number, (source, target) in enumerate(draw(links)):
        if type(nodes[source]) is list:
            nodes[source].append(nodes[target])
        else:
            _fields(nodes[source])[f"link{number}"] = nodes[target]
    return nodes


def _fields(node):
    return node if type(node) is dict else vars(node)


def structure(nodes):
    """Which node each link and each storage leads to."""
    numbers, storages, result = {id(node): i for i, node in enumerate(nodes)}, {}, []
    for node in nodes:
        links = enumerate(node) if type(node) is list else _fields(node).items()
        links = [(k, numbers.get(id(v))) for k, v in links if type(k) is int or "link" in k]
        storage = torch.is_tensor(node) and storages.setdefault(
            node.untyped_storage(), len(storages)
        )
        result.append((type(node), numbers[id(node)], links, storage))
    return result


def assert_isomorphic(loaded, nodes):
    assert structure(loaded) == structure(nodes)
    assert_same(*([node for node in each if torch.is_tensor(node)] for each in (loaded, nodes)))
