"""Reading the dense layers that can become Kronecker sums: ``nn.Linear`` and Hugging Face's ``Conv1D``."""

from itertools import chain

from torch import Tensor, nn
from torch.nn.utils.parametrize import is_parametrized

from lightning_spectral.nn.patterns import format_class_name, format_list
from lightning_spectral.nn.quantized import is_quantized


def get_dense_class(module: nn.Module) -> type[nn.Module] | None:
    """The dense layer's class that ``module`` is an instance of, if any."""
    for base in type(module).__mro__:
        # By name, so that transformers need not be installed.
        if base is nn.Linear or (base.__name__ == "Conv1D" and base.__module__.startswith("transformers.")):
            return base
    return None


def get_dense_weight(module: nn.Module) -> Tensor:
    """The weight as ``(out_features, in_features)``. ``Conv1D`` stores its transpose."""
    weight = module.get_parameter("weight")
    return weight if isinstance(module, nn.Linear) else weight.T


def get_unsupported_reason(module: nn.Module) -> str | None:
    """Why ``module`` cannot be converted, as a predicate for a sentence about it, or None if it can."""
    base = get_dense_class(module)
    if base is None:
        return f"is a {format_class_name(type(module))}, not an nn.Linear or a Hugging Face Conv1D"
    if is_parametrized(module) or not isinstance(module.weight, nn.Parameter):
        return "computes its weight (a parametrization or pruning), which would be lost: remove that first"
    if nn.parameter.is_lazy(module.weight):
        return "has no size yet: run one forward pass first"
    if is_quantized(module.weight):
        return "has a quantized weight: convert it before quantizing"
    if getattr(module.forward, "__func__", None) is not base.forward:
        return f"({format_class_name(type(module))}) has its own forward, which would be lost"
    if module._forward_hooks or module._forward_pre_hooks or module._backward_hooks or module._backward_pre_hooks:
        return "has hooks, which would be lost: add them after converting"
    members = chain(module.named_parameters(), module.named_buffers(), module.named_children())
    if extras := [name for name, _ in members if name not in ("weight", "bias")]:
        return f"also holds {format_list(extras)}, which would be lost"
    if module.weight.numel() == 0 or not (module.weight.is_floating_point() or module.weight.is_complex()):
        return f"has a weight of shape {tuple(module.weight.shape)} and {module.weight.dtype}, which cannot be factored"
    if not module.weight.is_meta and not module.weight.isfinite().all():
        return "has a weight that holds NaN or infinity"
    return None
