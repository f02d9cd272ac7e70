"""fx graph modules that were saved node by node."""

from __future__ import annotations

from typing import Any

from torch import fx


class NodeName(str):
    """Stands for a node among the arguments of a later one."""


def blank(cls: type[fx.GraphModule], name: str) -> fx.GraphModule:
    module = cls.__new__(cls)
    type(module).__name__ = name
    return module


def set_graph(module: fx.GraphModule, rows: list[tuple[Any, ...]], codegen: Any) -> None:
    graph = fx.Graph(tracer_cls=module._tracer_cls, tracer_extras=module._tracer_extras)
    graph.set_codegen(codegen)
    nodes: dict[str, fx.Node] = {}
    for name, op, target, arguments, keywords, annotation, meta in rows:
        arguments, keywords = fx.node.map_aggregate(
            (arguments, keywords), lambda a: nodes[a] if type(a) is NodeName else a
        )
        nodes[name] = graph.create_node(op, target, arguments, keywords, name, annotation)
        nodes[name].meta.update(meta)
    module.graph = graph
