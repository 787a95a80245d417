"""Replace calls of local functions by their bodies, so that each node in them can be judged."""

from collections.abc import Callable, Iterator, Mapping

from onnx import AttributeProto, FunctionProto, GraphProto, ModelProto, NodeProto

from doctor.models.graphs import walk


def _key(domain: str, name: str, proto: FunctionProto | NodeProto) -> tuple[str, str, str]:
    return domain, name, getattr(proto, "overload", "")


def defined(model: ModelProto) -> dict[tuple[str, str, str], FunctionProto]:
    return {_key(function.domain, function.name, function): function for function in model.functions}


def called(node: NodeProto, functions: Mapping[tuple[str, str, str], FunctionProto]) -> FunctionProto | None:
    return functions.get(_key(node.domain, node.op_type, node))


def _bind(node: NodeProto, given: Mapping[str, AttributeProto]) -> None:
    """Put the caller's attributes where the body refers to them."""
    for attribute in list(node.attribute):
        if source := attribute.ref_attr_name:
            name = attribute.name
            if source in given:
                attribute.CopyFrom(given[source])
                attribute.name = name
            else:
                node.attribute.remove(attribute)


def _rename(node: NodeProto, renamed: Callable[[str], str]) -> None:
    node.input[:] = [renamed(name) for name in node.input]
    node.output[:] = [renamed(name) for name in node.output]
    for body in walk.bodies(node).values():
        for value in (*body.input, *body.output, *body.value_info, *body.initializer):
            value.name = renamed(value.name)


def expand(
    call: NodeProto, function: FunctionProto, defaults: Mapping[str, AttributeProto] | None = None
) -> list[NodeProto]:
    """The function's nodes as this call runs them. Each is named ``<call>/<its own name>``."""
    ends = {**dict.fromkeys(function.input, ""), **dict(zip(function.input, call.input, strict=False))}
    ends.update({inner: outer for inner, outer in zip(function.output, call.output, strict=False) if outer})
    attributes = (*getattr(function, "attribute_proto", ()), *call.attribute)
    given = {**(defaults or {}), **{attribute.name: attribute for attribute in attributes}}
    body = [NodeProto.FromString(node.SerializeToString()) for node in function.node]
    for position, node in enumerate(list(walk.nodes(body))):
        _rename(node, lambda name: name and ends.get(name, f"{call.name}/{name}"))
        _bind(node, given)
        node.name = f"{call.name}/{node.name or f'{node.op_type}_{position}'}"
    return body


def expanded_size(model: ModelProto, deepest: int) -> int:
    """How many nodes inlining would give. Raises ``RecursionError`` past that depth of calls."""
    functions = defined(model)
    sizes: dict[tuple[str, str, str], int] = {}

    def size(node: NodeProto, depth: int) -> int:
        key = _key(node.domain, node.op_type, node)
        if key in functions and key not in sizes:
            if depth > deepest:
                raise RecursionError
            sizes[key] = sum(size(inner, depth + 1) for inner in walk.nodes(functions[key].node))
        return sizes.get(key, 1)

    return sum(size(node, 1) for node in walk.nodes(model.graph.node))


def inline(model: ModelProto) -> dict[str, str]:
    """Inline every call. Gives, for each node that came from a function, its name in there."""
    functions = defined(model)
    labels: dict[str, str] = {}

    def flat(node: NodeProto) -> Iterator[NodeProto]:
        function = called(node, functions)
        if function is None:
            for body in walk.bodies(node).values():
                flatten(body)
            yield node
            return
        expanded = expand(node, function)
        pairs = zip(walk.nodes(expanded), walk.nodes(function.node), strict=False)
        labels.update({copy.name: original.name or copy.name for copy, original in pairs})
        for inner in expanded:
            yield from flat(inner)

    def flatten(graph: GraphProto) -> None:
        own = [NodeProto.FromString(node.SerializeToString()) for node in graph.node]
        del graph.node[:]
        graph.node.extend(inner for node in own for inner in flat(node))

    flatten(model.graph)
    for opset in (opset for function in model.functions for opset in function.opset_import):
        if all(opset.domain != known.domain for known in model.opset_import):
            model.opset_import.append(opset)
    del model.functions[:]
    return labels
