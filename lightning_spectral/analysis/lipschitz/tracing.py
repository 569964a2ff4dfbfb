"""A model in eval mode as a graph of ATen operations without side effects, and its constants, on the work device."""

import contextlib
import textwrap
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from types import MethodType
from typing import Any, override

import torch
from torch import Tensor, fx, nn
from torch.export.graph_signature import InputKind, OutputKind
from torch.export.passes import move_to_device_pass
from torch.utils._pytree import tree_leaves

from lightning_spectral.analysis.lipschitz.rewriting import rewrite_graph
from lightning_spectral.analysis.lipschitz.signals import NoLipschitzBoundError
from lightning_spectral.functional.kronecker.sums import apply_kronecker
from lightning_spectral.functional.linalg.devices import get_work_device
from lightning_spectral.nn import KroneckerLinear

_MAX_CAUSE_LENGTH = 400


class ReshapingInterpreter(fx.Interpreter):
    """Runs a graph on another device or in another dtype, whose kernels may choose another memory layout."""

    @override
    def call_function(self, target: Callable[..., Any] | str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if target is torch.ops.aten.view.default or target is torch.ops.aten._unsafe_view.default:
            return args[0].reshape(args[1])
        return super().call_function(target, args, kwargs)


@dataclass(frozen=True)
class Trace:
    """The outputs depend on ``live_nodes``, which are in order. ``state`` has the placeholders except ``inputs``."""

    module: fx.GraphModule
    inputs: list[fx.Node]
    outputs: list[fx.Node]
    live_nodes: list[fx.Node]
    state: dict[fx.Node, Any]

    def run(self, values: dict[fx.Node, Any], interpreter: type[fx.Interpreter] = ReshapingInterpreter) -> list[Tensor]:
        """The outputs, given the values of the placeholders and of any other nodes that are known already."""
        skipped = dict.fromkeys(set(self.module.graph.nodes) - {*self.live_nodes, self.module.graph.output_node()})
        results = interpreter(self.module).run(initial_env=skipped | values)
        by_node = dict(zip(_get_results(self.module.graph), results, strict=True))
        return [by_node[node] for node in self.outputs]


@torch.library.custom_op("lightning_spectral::kronecker_linear", mutates_args=())
def _kronecker_linear(x: Tensor, A: Tensor, B: Tensor) -> Tensor:
    return apply_kronecker(A, B, x).clone(memory_format=torch.contiguous_format)


@_kronecker_linear.register_fake
def _(x: Tensor, A: Tensor, B: Tensor) -> Tensor:
    return x.new_empty(*x.shape[:-1], A.shape[1] * B.shape[1])


def _kronecker_forward(layer: KroneckerLinear, x: Tensor) -> Tensor:
    y = _kronecker_linear(x, layer.A, layer.B)
    return y if layer.bias is None else y + layer.bias


@contextlib.contextmanager
def _use_kronecker_op(model: nn.Module) -> Iterator[None]:
    """Trace each Kronecker sum as one operation, hooks included: bounding its two products separately is loose."""
    layers = [layer for layer in model.modules() if getattr(layer.forward, "__func__", None) is KroneckerLinear.forward]
    try:
        for layer in layers:
            vars(layer)["forward"] = MethodType(_kronecker_forward, layer)
        yield
    finally:
        for layer in layers:
            vars(layer).pop("forward", None)


@contextlib.contextmanager
def eval_mode(model: nn.Module) -> Iterator[None]:
    modes = [(module, module.training) for _, module in model.named_modules(remove_duplicate=False)]
    try:
        model.eval()
        yield
    finally:
        for module, training in modes:  # Parents first, and through train(), which a module may override.
            if module.training != training:
                module.train(training)


def trace_model(model: nn.Module, examples: Sequence[Tensor]) -> Trace:
    """Export the model. Fake tensors make any branch on a value an error, and in-place operations become pure ones."""
    program = _export_model(model, examples)
    allowed_kinds = (OutputKind.USER_OUTPUT, OutputKind.USER_INPUT_MUTATION)
    _raise_if_written([spec.target for spec in program.graph_signature.output_specs if spec.kind not in allowed_kinds])
    if (device := get_work_device(examples[0].device)) != examples[0].device:
        program = move_to_device_pass(program, device)
    rewrite_graph(program.graph)
    values = {**program.state_dict, **program.constants}
    specs = dict(zip(program.graph.find_nodes(op="placeholder"), program.graph_signature.input_specs, strict=True))
    returned = zip(_get_results(program.graph), program.graph_signature.output_specs, strict=True)
    outputs = [node for node, spec in returned if spec.kind == OutputKind.USER_OUTPUT and isinstance(node, fx.Node)]
    live_nodes = set(outputs)
    for node in reversed(program.graph.nodes):
        if node in live_nodes:
            live_nodes.update(node.all_input_nodes)
    return Trace(
        program.graph_module,
        inputs=[node for node, spec in specs.items() if spec.kind == InputKind.USER_INPUT],
        outputs=outputs,
        live_nodes=[node for node in program.graph.nodes if node in live_nodes],
        state={node: values[spec.target] for node, spec in specs.items() if spec.target is not None},
    )


def _get_results(graph: fx.Graph) -> Any:
    return graph.output_node().args[0]


def _export_model(model: nn.Module, examples: Sequence[Tensor]) -> torch.export.ExportedProgram:
    einsum = torch.ops.aten.einsum.default
    try:
        with _use_kronecker_op(model):
            program = torch.export.export(model, tuple(example.detach().clone() for example in examples), strict=False)
        # Assigning a parametrized tensor calls `set_`, on which the decomposition fails an assertion.
        names = {spec.arg.name: spec.target for spec in program.graph_signature.input_specs if spec.target}
        replaced = [node.args[0] for node in program.graph.nodes if str(node.target).startswith("aten.set_.")]
        _raise_if_written([names[name] for node in replaced if (name := str(node)) in names])
        has_einsum = program.graph.find_nodes(op="call_function", target=einsum)
        return program.run_decompositions({einsum: torch.export.default_decompositions()[einsum]} if has_einsum else {})
    except NoLipschitzBoundError:
        raise
    except Exception as error:
        cause = textwrap.shorten(str(error).strip().partition("\n\n")[0], _MAX_CAUSE_LENGTH)
        raise NoLipschitzBoundError(
            f"torch.export cannot trace {type(model).__name__} ({type(error).__name__}: {cause}). Check that the model "
            "runs on the example input, and that it neither branches on a tensor's values nor uses .numpy() or .data."
        ) from error


def _raise_if_written(names: Sequence[str | None]) -> None:
    if names:
        raise NoLipschitzBoundError(
            f"The model writes to {', '.join(map(str, dict.fromkeys(names)))} in eval mode, so each call may compute "
            "another function. Write to it only when `self.training` is set. If the write belongs to a "
            "parametrization, bound a copy of the model after `torch.nn.utils.parametrize.remove_parametrizations`."
        )


def _run_model(model: nn.Module, inputs: Sequence[Tensor]) -> Any:
    """The model's output. Export does not record an assignment to ``.data``, so one is undone and reported here."""
    tensors = dict((*model.named_parameters(), *model.named_buffers()))
    aliases = {name: x.data for name, x in tensors.items() if type(x.data) is Tensor and x.layout == torch.strided}
    output = model(*inputs)
    replaced = [name for name, alias in aliases.items() if alias.data_ptr() != tensors[name].data_ptr()]
    for name in replaced:
        tensors[name].data = aliases[name]
    _raise_if_written(replaced)
    return output


def check_against_model(traced: Trace, model: nn.Module, examples: Sequence[Tensor]) -> None:
    """Detect a model that runs other code during export. The probe is noise: an example may be all zeros."""
    generator = torch.Generator().manual_seed(0)
    probes = [torch.empty_like(x).copy_(torch.randn(x.shape, generator=generator, device="cpu")) for x in examples]
    # Copies, because the graph may return its input and the model may overwrite it.
    copies = [x.to(get_work_device(x.device), copy=True) for x in probes]
    replayed = traced.run(traced.state | dict(zip(traced.inputs, copies, strict=True)))
    actual = [
        leaf.to(get_work_device(leaf.device))
        for leaf in tree_leaves(_run_model(model, probes))
        if isinstance(leaf, Tensor)
    ]
    if len(actual) != len(replayed) or not all(map(_is_close, actual, replayed, strict=True)):
        raise NoLipschitzBoundError(
            f"The traced graph of {type(model).__name__} does not reproduce its output. Its forward must compute "
            "the same function on every call, also while torch.export runs it."
        )


def _is_close(actual: Tensor, replayed: Tensor) -> bool:
    if not actual.is_floating_point():
        return True  # A constant: the rules reject any other non-float output.
    difference = (actual.double() - replayed).nan_to_num(0.0).norm() if actual.shape == replayed.shape else torch.inf
    return bool(difference <= torch.finfo(actual.dtype).eps ** 0.5 * actual.double().nan_to_num(0.0).norm())
