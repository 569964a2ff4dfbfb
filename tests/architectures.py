"""Tiny transformers models, and an oracle that reads the matrices that their ``forward`` applies."""

from collections import defaultdict
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from transformers import AutoConfig, AutoModel

from tests.training import compute_matrix_norm

EXPERT_COUNT = 3
TOKENS = torch.arange(24).view(2, 12)

_SIZES = {"vocab_size": 24, "hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "pad_token_id": 0}
_SIZES |= {"num_key_value_heads": 2, "intermediate_size": 12, "head_dim": 8, "bos_token_id": 1, "eos_token_id": 2}
# Every token goes to every expert, so one forward pass applies each matrix.
_ROUTED = {"num_local_experts": EXPERT_COUNT, "num_experts_per_tok": EXPERT_COUNT}
CONFIGS = {
    "gpt2": {},
    "gemma": {},
    "mixtral": _ROUTED,
    "granitemoe": _ROUTED,
    # Square matrices have no shape that shows their orientation.
    "gpt_oss": _ROUTED | {"intermediate_size": 16},
    "llama4_text": _ROUTED | {"intermediate_size_mlp": 12},
    "aria_text": {"moe_num_experts": EXPERT_COUNT, "moe_topk": EXPERT_COUNT},
    "phimoe": _ROUTED | {"num_experts_per_tok": 2},
    "deepseek_v3": {
        "n_routed_experts": EXPERT_COUNT,
        "num_experts_per_tok": EXPERT_COUNT,
        "moe_intermediate_size": 8,
        "first_k_dense_replace": 0,
        "n_group": 1,
        "topk_group": 1,
        "q_lora_rank": 8,
        "kv_lora_rank": 8,
        "qk_rope_head_dim": 8,
        "qk_nope_head_dim": 4,
        "v_head_dim": 4,
    },
    "jetmoe": _ROUTED | {"kv_channels": 4},
    "dbrx": {
        "ffn_config": {"ffn_hidden_size": 12, "moe_num_experts": EXPERT_COUNT, "moe_top_k": EXPERT_COUNT},
        "attn_config": {"kv_n_heads": 2, "clip_qkv": 8.0, "rope_theta": 1e4},
    },
}

_PRODUCTS = (F.linear, torch.matmul, Tensor.matmul, Tensor.__matmul__, torch.bmm, torch.addmm)


def create_model(name, **settings):
    sizes = {key: x for key, x in _SIZES.items() if key != "head_dim" or name not in ("jetmoe", "dbrx")}
    if name == "dbrx":
        sizes = {"vocab_size": 24, "d_model": 16, "n_layers": 1, "n_heads": 2}
    config = AutoConfig.for_model(name, **sizes | CONFIGS[name], initializer_range=0.2)
    return AutoModel.from_config(config, **{"experts_implementation": "eager"} | settings)


class _Product(NamedTuple):
    """``matrices`` are ``(count, in, out)``: the product's response to each unit vector."""

    parameter_name: str
    inputs: Tensor
    outputs: Tensor
    matrices: Tensor


class _ProductRecorder(TorchFunctionMode):
    """Records each product whose second operand is a view of a parameter."""

    def __init__(self, model):
        super().__init__()
        self.names = {x.untyped_storage().data_ptr(): name for name, x in model.named_parameters()}
        self.products = []

    def __torch_function__(self, func, types, args=(), kwargs=None):
        outputs = func(*args, **kwargs or {})
        if func in _PRODUCTS:
            inputs, weight = args[1:] if func is torch.addmm else args[:2]
            if name := self.names.get(weight.untyped_storage().data_ptr()):
                basis = torch.eye(inputs.shape[-1], dtype=weight.dtype)
                matrices = F.linear(basis, weight) if func is F.linear else basis @ weight
                self.products.append(_Product(name, inputs, outputs, matrices.view(-1, *matrices.shape[-2:])))
        return outputs


def compute_applied_norms(model):
    """The norms of the matrices in one forward pass, by parameter name, with ``.gate`` or ``.up`` for fused ones."""
    was_training = model.training
    with torch.enable_grad(), _ProductRecorder(model) as recorder:
        model.eval()(TOKENS)
    model.train(was_training)
    norms = defaultdict(list)
    for product, following in zip(recorder.products, [*recorder.products[1:], None], strict=True):
        name, masks = product.parameter_name, {"": slice(None)}
        if name.endswith("gate_up_proj"):
            is_gate = _find_nonlinear_columns(product.outputs, following.inputs)
            assert 2 * is_gate.sum() == len(is_gate)
            masks = {".gate": is_gate, ".up": ~is_gate}
        for suffix, mask in masks.items():
            norms[name + suffix] += [compute_matrix_norm(matrix[:, mask]) for matrix in product.matrices]
    return dict(norms)


def compute_applied_gains(model):
    """The largest gain of each normalization layer, by name, from an input that it maps to +1 and -1."""
    gains = {}
    for name, module in model.named_modules():
        if type(module).__name__.endswith("Norm") and isinstance(getattr(module, "weight", None), nn.Parameter):
            inputs = torch.tensor([1024.0, -1024.0]).repeat(len(module.weight) // 2)
            gains[name] = (module(inputs) - module(0 * inputs)).abs().max().item()
    return gains


def _find_nonlinear_columns(fused, activations):
    """The gate's outputs pass through the activation function, so only they have a second derivative."""
    (gradient,) = torch.autograd.grad(activations.sum(), fused, create_graph=True)
    columns = range(fused.shape[-1])
    curvatures = [torch.autograd.grad(gradient[..., i].sum(), fused, retain_graph=True)[0][..., i] for i in columns]
    return torch.stack([curvature.any() for curvature in curvatures])
