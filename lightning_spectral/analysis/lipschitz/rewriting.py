"""Rewriting a traced graph to an equal one whose operations have tighter rules."""

from typing import Any

import torch
from torch import fx

aten = torch.ops.aten


def bind_arguments(node: fx.Node) -> dict[str, Any]:
    """A node's arguments in the order of its operation's signature, with the defaults filled in."""
    if not hasattr(node.target, "_schema"):
        return {str(index): value for index, value in enumerate(node.args)}
    arguments = {each.name: node.kwargs.get(each.name, each.default_value) for each in node.target._schema.arguments}
    return arguments | dict(zip(arguments, node.args, strict=False))


def rewrite_graph(graph: fx.Graph) -> None:
    """Merge repeated subexpressions, and fuse the patterns whose parts have no bound. ``graph`` has no side effects."""
    first_nodes: dict[tuple[Any, str], fx.Node] = {}
    for node in graph.nodes:
        if node.op != "call_function":
            continue
        if replacement := _match_choice(node) or _match_rms_norm(node):
            node.target, node.args, node.kwargs = (*replacement, {})
        first = first_nodes.setdefault((node.target, repr((node.args, node.kwargs))), node)
        if first is not node:
            node.replace_all_uses_with(first)


def _get_arguments(node: Any, *targets: Any) -> dict[str, Any]:
    """The arguments of ``node`` if it calls one of ``targets``, and otherwise none."""
    return bind_arguments(node) if isinstance(node, fx.Node) and node.target in targets else {}


def _match_choice(node: fx.Node) -> tuple[Any, tuple[Any, ...]] | None:
    """``where(a > b, a, b)`` is a maximum, and likewise for the other comparisons and orders."""
    if node.target is not aten.where.self:
        return None
    condition, chosen, other = bind_arguments(node).values()
    greater = list(_get_arguments(condition, aten.gt.Tensor, aten.ge.Tensor).values())
    greater += reversed(_get_arguments(condition, aten.lt.Tensor, aten.le.Tensor).values())
    if greater not in ([chosen, other], [other, chosen]):
        return None
    return aten.maximum.default if greater[0] is chosen else aten.minimum.default, (chosen, other)


def _match_rms_norm(node: fx.Node) -> tuple[Any, tuple[Any, ...]] | None:
    """``x * rsqrt(mean(x ** 2) + eps)`` over the last axis, and ``rms_norm`` with its default ``eps`` made explicit."""
    if arguments := _get_arguments(node, aten.rms_norm.default):
        if arguments["eps"] is None:  # It depends on the dtype, and certificates run the graph in float64.
            arguments["eps"] = torch.finfo(torch.promote_types(node.meta["val"].dtype, torch.float32)).eps
        return node.target, tuple(arguments.values())
    product, quotient = (list(_get_arguments(node, target).values()) for target in (aten.mul.Tensor, aten.div.Tensor))
    for operands, root in ((product, aten.rsqrt), (product[::-1], aten.rsqrt), (quotient, aten.sqrt)):
        if not operands:
            continue
        source, factor = operands
        total = _get_arguments(_get_arguments(factor, root.default).get("self"), aten.add.Tensor)
        mean = _get_arguments(total.get("self"), aten.mean.dim)
        if not (mean and mean["keepdim"] and total["alpha"] == 1 and isinstance(total["other"], int | float)):
            continue
        square = list(_get_arguments(mean["self"], aten.pow.Tensor_Scalar, aten.square.default).values())
        if (
            square in ([source], [source, 2])
            or list(_get_arguments(mean["self"], aten.mul.Tensor).values()) == [source] * 2
        ):
            shape = source.meta["val"].shape
            if shape and mean["dim"] in ([-1], [len(shape) - 1]) and mean["dtype"] is None:
                return aten.rms_norm.default, (source, [shape[-1]], None, total["other"])
    return None
