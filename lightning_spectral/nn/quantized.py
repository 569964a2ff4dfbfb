"""Reading torchao's quantized weights, which are tensor subclasses that report a floating-point dtype."""

from typing import Any

from torch import Tensor


def is_quantized(weight: Any) -> bool:
    """Whether a layer applies ``weight`` in a quantized form. Mixed-precision wrappers of a plain tensor do not."""
    weight = getattr(weight, "_local_tensor", weight)
    if not any(base.__module__.startswith("torchao.") for base in type(weight).__mro__):
        return False
    inner = [(x.shape, x.dtype) for x in vars(weight).values() if isinstance(x, Tensor)]
    # BitNet wraps a plain tensor too, but applies its ternary rounding.
    return (weight.shape, weight.dtype) not in inner or type(weight).__name__.startswith("BitNet")


def get_dequantization_error(weight: Any) -> str | None:
    """Why ``dequantize(weight)`` would not be the matrix that the layer applies."""
    if hasattr(weight, "_local_tensor"):
        return "it is sharded"
    # Such as act_quant_kwargs, act_pre_scale and activation_quantization.
    if any(name.startswith("act") and value is not None for name, value in vars(weight).items()):
        return "the layer also quantizes or rescales its input, so it is not a product with that weight"
    if type(weight).dequantize is Tensor.dequantize:
        return f"{type(weight).__name__} has no dequantize()"
    return None


def dequantize(weight: Any) -> tuple[Tensor]:
    # NF4Tensor's `dequantize` is a static helper.
    return (getattr(weight, "get_original_weight", weight.dequantize)().detach(),)
