"""Small transformers, and the logits that their own forward passes give to ``scaled_dot_product_attention``."""

import copy
import functools
from collections.abc import Callable
from typing import NamedTuple
from unittest import mock

import torch
import torch.nn.functional as F
from torch import nn

WIDTH, HEAD_COUNT, LENGTH = 16, 4, 6


class Case(NamedTuple):
    """``run(model, x)`` passes ``x (batch, LENGTH, WIDTH)`` to the first block."""

    create: Callable[[], nn.Module]
    run: Callable[[nn.Module, torch.Tensor], torch.Tensor] = lambda model, x: model(x)


def create_encoder(depth=2, width=WIDTH, **settings):
    settings = {"dropout": 0.0, "batch_first": True, "norm_first": True} | settings
    return nn.Sequential(*(nn.TransformerEncoderLayer(width, HEAD_COUNT, width, **settings) for _ in range(depth)))


def create_hugging_face_model(model_type, **settings):
    import transformers

    sizes = {"hidden_size": WIDTH, "num_attention_heads": HEAD_COUNT, "num_hidden_layers": 2, "vocab_size": 32}
    if model_type == "gpt2":
        sizes |= {"attn_pdrop": 0.0, "resid_pdrop": 0.0, "embd_pdrop": 0.0}
    else:
        sizes |= {"num_key_value_heads": 2, "intermediate_size": 8, "head_dim": 4}
    tokens = {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
    config = transformers.AutoConfig.for_model(model_type, **sizes | tokens | settings)
    model = transformers.AutoModel.from_config(config)
    model.config._attn_implementation = "sdpa"  # Gemma 2 does not offer it, because it omits the soft cap.
    return model


def create_vit(**settings):
    from timm.models.vision_transformer import VisionTransformer

    return VisionTransformer(8, 4, embed_dim=WIDTH, depth=2, num_heads=HEAD_COUNT, **settings)


def create_hugging_face_case(model_type, **settings):
    create = functools.partial(create_hugging_face_model, model_type, **settings)
    return Case(create, lambda model, x: model(inputs_embeds=x, use_cache=False).last_hidden_state)


YARN = {"rope_type": "yarn", "rope_theta": 1e4, "factor": 4.0, "attention_factor": 1.5}
CASES = {
    "torch": Case(create_encoder),
    "torch without biases": Case(functools.partial(create_encoder, bias=False)),
    "timm": Case(create_vit, lambda model, x: model.blocks(x)),
    "timm with RMSNorm": Case(functools.partial(create_vit, norm_layer="rmsnorm"), lambda model, x: model.blocks(x)),
    "gpt2": create_hugging_face_case("gpt2"),
    "gpt2 unscaled": create_hugging_face_case("gpt2", scale_attn_weights=False, scale_attn_by_inverse_layer_idx=True),
    "llama with YaRN": create_hugging_face_case("llama", attention_bias=True, rope_parameters=YARN),
    "granite": create_hugging_face_case("granite", attention_multiplier=0.9),
    "gemma2": create_hugging_face_case("gemma2", query_pre_attn_scalar=2, attn_logit_softcapping=None),
    "mixtral": create_hugging_face_case("mixtral", num_local_experts=2, experts_implementation="eager"),
    "qwen2_moe": create_hugging_face_case(
        "qwen2_moe", mlp_only_layers=[0, 1], num_experts=4, moe_intermediate_size=8, shared_expert_intermediate_size=8
    ),
    **{name: create_hugging_face_case(name) for name in ("llama", "mistral", "qwen2", "smollm3", "phi3", "gemma")},
}


@torch.no_grad()
def randomize_(model):
    """Gives every gain and bias an effect, and every head another bound."""
    for parameter in model.parameters():
        parameter.add_(0.3 * torch.randn_like(parameter))
    return model


def capture_logits(forward):
    """The logits ``(batch, heads, queries, keys)`` of each attention that ``forward()`` runs, before any mask."""
    logits, attend = [], F.scaled_dot_product_attention

    def record(query, key, *args, scale=None, **kwargs):
        keys = key.repeat_interleave(query.shape[1] // key.shape[1], 1)
        logits.append(query @ keys.mT * (scale or query.shape[-1] ** -0.5))
        return attend(query, key, *args, scale=scale, **kwargs)

    with mock.patch.object(F, "scaled_dot_product_attention", record):
        forward()
    return logits


def maximize_logits(model, run=lambda model, x: model(x), step_count=40):
    """The largest absolute logit that gradient ascent on the input finds: ``(attention layers, heads)``."""
    model = copy.deepcopy(model).float().train().requires_grad_(False)
    # One sample for each layer, head and sign. The scale makes a normalization's epsilon negligible.
    x = torch.randn(4 * HEAD_COUNT, LENGTH, WIDTH, generator=torch.Generator().manual_seed(0), requires_grad=True)
    optimizer, largest = torch.optim.Adam([x], 0.3, (0.8, 0.9)), torch.zeros(2, HEAD_COUNT)
    with torch.enable_grad():
        for _ in range(step_count):
            logits = torch.stack(capture_logits(lambda: run(model, 1000 * x)))
            largest = largest.maximum(logits.detach().abs().amax((1, 3, 4)))
            signed = logits.unflatten(1, (2, 2, -1)).diagonal(0, 0, 1).diagonal(0, 1, 2).flatten(1, 2)
            optimizer.zero_grad()
            (signed[0].amin(0) - signed[1].amax(0)).sum().backward()
            optimizer.step()
    return largest


def compute_encoder_bounds(weights):
    """The documented bound ``(layers, heads)`` for the ``state_dict`` of ``create_encoder``, by float64 SVD."""
    bounds = []
    for prefix in [key.removesuffix("norm1.weight") for key in weights if key.endswith("norm1.weight")]:
        names = "self_attn.in_proj_weight", "self_attn.in_proj_bias", "norm1.weight", "norm1.bias"
        tensors = (weights[prefix + name].detach() for name in names)
        weight, bias, gain, shift = ((x.full_tensor() if hasattr(x, "full_tensor") else x).double() for x in tensors)
        width = len(gain)
        centering = torch.eye(width, dtype=torch.float64) - 1 / width
        query, key, _ = (width**0.5 * weight * gain @ centering).view(3, HEAD_COUNT, -1, width)
        query_center, key_center, _ = (weight @ shift + bias).view(3, HEAD_COUNT, -1, 1)
        terms = (x.mT @ y for x in (query, query_center) for y in (key, key_center))
        bounds.append(sum(torch.linalg.matrix_norm(term, 2) for term in terms) * (width / HEAD_COUNT) ** -0.5)
    return torch.stack(bounds)
