"""Go through a graph and the graphs nested in it."""

import heapq
from collections.abc import Iterable, Iterator

from onnx import AttributeProto, GraphProto, NodeProto

CONTROL_FLOW = ("If", "Loop", "Scan")


def domain_of(node: NodeProto) -> str:
    return "" if node.domain == "ai.onnx" else node.domain


def bodies(node: NodeProto) -> dict[str, GraphProto]:
    """The node's subgraphs, by attribute."""
    return {attribute.name: attribute.g for attribute in node.attribute if attribute.type == AttributeProto.GRAPH}


def nodes(top: Iterable[NodeProto]) -> Iterator[NodeProto]:
    for node in top:
        yield node
        for body in bodies(node).values():
            yield from nodes(body.node)


def graphs(graph: GraphProto) -> Iterator[GraphProto]:
    yield graph
    for node in nodes(graph.node):
        yield from bodies(node).values()


def given_names(graph: GraphProto) -> set[str]:
    """The values that a graph has before its first node runs."""
    sparse = (tensor.values.name for tensor in graph.sparse_initializer)
    return {*(value.name for value in graph.input), *(tensor.name for tensor in graph.initializer), *sparse}


def captured(node: NodeProto) -> list[str]:
    """The values of the graphs around it that the node's subgraphs use."""
    names: list[str] = []
    for body in bodies(node).values():
        own = given_names(body).union(*(inner.output for inner in body.node))
        used = [*(name for inner in body.node for name in reads(inner)), *(value.name for value in body.output)]
        names.extend(name for name in used if name not in own)
    return list(dict.fromkeys(names))


def reads(node: NodeProto) -> list[str]:
    return [*filter(None, node.input), *captured(node)]


def sort(graph: GraphProto) -> None:
    """Put each node after those that it reads, as runtimes do. Nodes in a cycle go last."""
    producers = {name: position for position, node in enumerate(graph.node) for name in node.output if name}
    needs = [{producers[name] for name in reads(node) if name in producers} for node in graph.node]
    if all(earlier < position for position, needed in enumerate(needs) for earlier in needed):
        return
    readers: list[list[int]] = [[] for _ in needs]
    for position, needed in enumerate(needs):
        for earlier in needed:
            readers[earlier].append(position)
    ready, order = [position for position, needed in enumerate(needs) if not needed], []
    while ready:
        order.append(heapq.heappop(ready))
        for reader in readers[order[-1]]:
            needs[reader].discard(order[-1])
            if not needs[reader]:
                heapq.heappush(ready, reader)
    order += [position for position, needed in enumerate(needs) if needed]
    ordered = [NodeProto.FromString(graph.node[position].SerializeToString()) for position in order]
    del graph.node[:]
    graph.node.extend(ordered)
