"""Propagating a bound from a traced graph's inputs to its outputs."""

import math
import operator
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, fx, nn

from lightning_spectral.analysis.lipschitz import elementwise, layers, spatial  # noqa: F401  (RULES)
from lightning_spectral.analysis.lipschitz.rearranging import compute_joint_bound
from lightning_spectral.analysis.lipschitz.rewriting import bind_arguments
from lightning_spectral.analysis.lipschitz.signals import RULES, Call, NoLipschitzBoundError, Signal
from lightning_spectral.analysis.lipschitz.tracing import Trace, check_against_model, eval_mode, trace_model
from lightning_spectral.functional.linalg.devices import get_work_device
from lightning_spectral.layers.bucket import disable_grad_inference_and_autocast

_FLOAT_DTYPES = (torch.float16, torch.bfloat16, torch.float32, torch.float64)
_MAX_LISTED_ERRORS = 10
_ATTENTION = ("scaled_dot_product_attention", "_native_multi_head_attention", "_transformer_encoder_layer_fwd")
_UNBOUNDED = dict.fromkeys(_ATTENTION, "attention has no finite global bound")
_UNBOUNDED["view.dtype"] = "it reads the input's bits as another type"
# The argument of which an operation reads only the shape and dtype.
_TEMPLATES = {
    "type_as": "other",
    **dict.fromkeys(("zeros_like", "ones_like", "full_like", "empty_like", "zero", "fill", "copy"), "self"),
    **dict.fromkeys(("new_zeros", "new_ones", "new_full", "new_empty"), "self"),
}


def lipschitz_bound(model: nn.Module, example_input: Tensor | tuple[Tensor, ...]) -> Tensor:
    """A proven ``L`` with ``|model(x) - model(y)| <= L |x - y|`` in the l2 norm, as a 0-d float64 tensor.

    It holds in eval mode, in exact arithmetic on the current weights, for all ``x`` and ``y`` of the example's shape.
    The model keeps its modes, weights and buffers.

    Args:
        model: Any module that ``torch.export`` can trace.
        example_input: One input, with its batch axis. Only its shape, dtype and device matter. A tuple is passed as
            several arguments, which count as one vector, as several outputs do.

    Raises:
        NoLipschitzBoundError: It names every operation that has no finite bound or no rule, and its layer.
    """
    examples = tuple(example_input) if isinstance(example_input, tuple | list) else (example_input,)
    traced, values = propagate_bounds(model, examples)
    bound = compute_joint_bound([values[node] for node in traced.outputs])
    bound = math.inf if math.isnan(bound) else bound  # A product that overflowed, times zero.
    return torch.tensor(bound, dtype=torch.float64, device=get_work_device(examples[0].device))


def propagate_bounds(model: nn.Module, examples: Sequence[Tensor]) -> tuple[Trace, dict[fx.Node, Any]]:
    """The graph, and a ``Signal`` or a constant for every node that its outputs depend on."""
    _check_arguments(model, examples)
    with disable_grad_inference_and_autocast(examples[0].device), eval_mode(model):
        traced = trace_model(model, examples)
        if not traced.outputs:
            raise ValueError(f"{type(model).__name__} returns no tensor, so there is nothing to bound.")
        values = _evaluate_graph(traced)
        check_against_model(traced, model, examples)
    return traced, values


def _check_arguments(model: nn.Module, examples: Sequence[Tensor]) -> None:
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, got {type(model).__name__}.")
    if not examples:
        raise ValueError("example_input is empty: pass a tensor that the model accepts.")
    for example in examples:
        if not isinstance(example, Tensor) or example.dtype not in _FLOAT_DTYPES:
            given = example.dtype if isinstance(example, Tensor) else type(example).__name__
            raise TypeError(
                f"Every input must be a floating-point tensor, got {given}."
                " To hold an argument fixed (a label, a mask, token ids), wrap the model in a module that supplies it."
            )
        if example.is_meta:
            raise ValueError("A bound needs real weights: move the model and its input off the meta device.")
        if not example.numel():
            raise ValueError(f"The input of shape {tuple(example.shape)} is empty: pass at least one example.")


def _evaluate_graph(traced: Trace) -> dict[fx.Node, Any]:
    values = traced.state | {node: Signal(node.meta["val"].shape, 1.0) for node in traced.inputs}
    unsupported: set[fx.Node] = set()
    errors: dict[str, None] = {}
    for node in traced.live_nodes:
        if node in values:
            continue
        try:
            if unsupported.isdisjoint(node.all_input_nodes):
                values[node] = _evaluate_node(node, values, traced.module)
                continue
        except NoLipschitzBoundError as reason:
            errors[f"{_get_operation_name(node)} in {_format_location(node)}: {reason}"] = None
        # Continue from the next tensor that a rule accepts, to report later errors too.
        if _get_unsupported_reason(node.meta.get("val")):
            unsupported.add(node)
        else:
            values[node] = Signal(node.meta["val"].shape, math.inf)
    if errors:
        lines = list(errors)[:_MAX_LISTED_ERRORS]
        if len(errors) > len(lines):
            lines.append(f"and {len(errors) - len(lines)} more")
        raise NoLipschitzBoundError("No Lipschitz bound can be proven:\n- " + "\n- ".join(lines))
    return values


def _evaluate_node(node: fx.Node, values: dict[fx.Node, Any], module: fx.GraphModule) -> Any:
    if not callable(node.target):
        return operator.attrgetter(node.target)(module)
    if _is_random(node):
        raise NoLipschitzBoundError("it is random even in eval mode (for dropout, pass `training=self.training`)")
    name, arguments = _get_operation_name(node), bind_arguments(node)
    if name in _TEMPLATES:
        template = arguments[_TEMPLATES[name]].meta["val"]
        arguments[_TEMPLATES[name]] = torch.zeros(template.shape, dtype=template.dtype, device=template.device)
    inputs: list[Any] = []
    fx.node.map_arg(tuple(arguments.values()), lambda argument: inputs.append(values[argument]))
    arguments = {key: fx.node.map_arg(value, values.__getitem__) for key, value in arguments.items()}
    if not any(isinstance(value, Signal) for value in inputs):
        keywords = {key: arguments.get(key, node.kwargs[key]) for key in node.kwargs}
        return node.target(*list(arguments.values())[: len(node.args)], **keywords)

    output: Any = node.meta.get("val")
    output = output[0] if isinstance(output, tuple | list) and output else output
    if reason := _get_unsupported_reason(output):
        raise NoLipschitzBoundError(reason)
    overload = str(node.target).removeprefix("aten.")
    rule = RULES.get(overload, RULES.get(name))
    reason = _UNBOUNDED.get(overload, _UNBOUNDED.get(name))
    if reason or rule is None:
        raise NoLipschitzBoundError(reason or "no finite global bound is known for it")
    call = Call(name, node.target, arguments, output.shape, output.device)
    return replace(rule(call), producer=call)


def _is_random(node: fx.Node) -> bool:
    if torch.Tag.nondeterministic_seeded not in getattr(node.target, "tags", ()):
        return False
    arguments = bind_arguments(node)
    return arguments.get("training", arguments.get("train")) is not False and arguments.get("dropout_p") != 0


def _get_unsupported_reason(output: Any) -> str | None:
    if not isinstance(output, Tensor) or output.dtype not in _FLOAT_DTYPES:
        return f"it turns the input into {getattr(output, 'dtype', 'a Python value')}, not real floating-point numbers"
    if not all(isinstance(size, int) for size in output.shape):
        return "the shape of its result depends on a tensor's values"
    return None


def _get_operation_name(node: fx.Node) -> str:
    if hasattr(node.target, "overloadpacket"):
        return str(node.target.overloadpacket).removeprefix("aten.")
    return getattr(node.target, "__name__", str(node.target))


def _format_location(node: fx.Node) -> str:
    path, kind = next(reversed((node.meta.get("nn_module_stack") or {"": ("", "")}).values()))
    name = str(kind).rpartition(".")[2]
    is_ambiguous = hasattr(nn, name) and not str(kind).startswith("torch.nn.")
    return f"{path!r} ({kind if is_ambiguous else name})" if path else "the model's own forward"
