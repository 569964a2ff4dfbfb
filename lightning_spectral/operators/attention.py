"""Which attention each type of block applies: its normalization, its query and key projections, and its scale."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn
lazy from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from lightning_spectral.nn import checks
from lightning_spectral.nn.patterns import format_class_name

_FORWARD_METHODS = ("forward", "_sa_block", "_norm", "_upcast_and_reordered_attn")
_LLAMA_FAMILY = {
    "llama": "Llama",
    "mistral": "Mistral",
    "mixtral": "Mixtral",
    "qwen2": "Qwen2",
    "qwen2_moe": "Qwen2Moe",
    "granite": "Granite",
    "smollm3": "SmolLM3",
    "phi3": "Phi3",
    "gemma": "Gemma",
    "gemma2": "Gemma2",
}


class UnsupportedAttentionError(ValueError):
    """The message is the reason why an attention's logits have no bound."""


@dataclass(frozen=True, eq=False)
class Normalization:
    """A normalization of your own, for ``Attention``: ``(weight + weight_offset) * z + bias``.

    Args:
        weight: The gain of each feature, if there is one. The root mean square of ``z`` must be at most 1.
        bias: The bias of each feature, if there is one.
        centered: Whether ``z`` has mean zero, as in a LayerNorm. False is valid for both kinds.
        weight_offset: A constant that is added to ``weight``, such as Gemma's 1.
    """

    weight: Tensor | None = None
    bias: Tensor | None = None
    centered: bool = False
    weight_offset: float = 0.0


@dataclass(frozen=True, eq=False)
class Attention:
    """One self-attention of a block, for ``register_attention``. Its logits are ``scale * query . key``.

    Args:
        norm: The LayerNorm or RMSNorm whose output both projections read, or a ``Normalization``.
        query: The ``nn.Linear`` or Hugging Face ``Conv1D`` whose outputs hold the queries, one head after another.
        key: Likewise for the keys. If it has fewer heads, consecutive query heads share each of them.
        head_size: The number of features in one head.
        scale: The factor on the logits. The default is ``head_size ** -0.5``.
        rotary: Whether queries and keys may be rotated, as by rotary embeddings. False gives a tighter bound.
        query_rows: The outputs of a fused ``query`` that are the queries, as a slice without a step.
        key_rows: Likewise for ``key``.
    """

    norm: nn.Module | Normalization
    query: nn.Module
    key: nn.Module
    head_size: int
    scale: float | None = None
    rotary: bool = True
    query_rows: slice | None = None
    key_rows: slice | None = None

    def __post_init__(self) -> None:
        checks.require_count(self.head_size, "head_size")
        if self.scale is not None:
            checks.require_positive(self.scale, "scale")
        if not isinstance(self.norm, nn.Module | Normalization):
            raise TypeError(f"An Attention's norm must be a module or a Normalization, not {self.norm!r}.")
        for name, module, rows in (("query", self.query, self.query_rows), ("key", self.key, self.key_rows)):
            if not isinstance(module, nn.Module):
                raise TypeError(f"An Attention's {name} must be a module, not a {type(module).__name__}.")
            if rows is not None and not (isinstance(rows, slice) and rows.step in (None, 1)):
                raise TypeError(f"An Attention's {name}_rows must be a slice without a step, not {rows!r}.")


AttentionRule = Callable[[Any], Sequence[Attention]]


def register_attention(block_type: type[nn.Module], rule: AttentionRule | None = None) -> None:
    """Register a type of transformer block with ``max_attention_logit`` and ``audit``. The rule is not verified.

    Args:
        block_type: The class that holds the normalization and the projections, at any depth. The rule also applies to
            its subclasses, unless they replace ``forward``.
        rule: A function from a block to its list of ``Attention``, which is empty if it computes no attention logits.
            Omit it to state that a subclass of a known block computes its logits as its base class does.
    """
    if not (isinstance(block_type, type) and issubclass(block_type, nn.Module)):
        raise TypeError(f"block_type must be a subclass of torch.nn.Module, not {block_type!r}.")
    if rule is None:
        if (base := _find_base(block_type, _RULES)) is None:
            raise ValueError(f"{format_class_name(block_type)} has no known base class, so it needs a rule.")
        rule = _get_entry(_RULES, base)
    elif not callable(rule):
        raise TypeError(f"rule must be a function from a block to a list of Attention, not {rule!r}.")
    _RULES[block_type] = rule


def describe_attention(block: nn.Module) -> Sequence[Attention] | None:
    """The result of the block's rule, or None if it has no rule. Raises ``UnsupportedAttentionError``."""
    if (base := _find_base(type(block), _RULES)) is None:
        return None
    require_forward(block, base, f" (if its logits are the same, call register_attention({type(block).__name__}))")
    attentions = _get_entry(_RULES, base)(block)
    if not isinstance(attentions, list | tuple) or not all(isinstance(x, Attention) for x in attentions):
        raise TypeError(f"The rule for {format_class_name(base)} must return a list of Attention, not {attentions!r}.")
    return attentions


def describe_normalization(norm: Any) -> Normalization:
    """Raises ``UnsupportedAttentionError`` for a module that is not known to be a LayerNorm or an RMSNorm."""
    if isinstance(norm, Normalization):
        return norm
    norm = unwrap_module(norm)
    if (base := _find_base(type(norm), _NORMS)) is None:
        raise UnsupportedAttentionError(
            f"its input comes from a {format_class_name(type(norm))}, which is not a known LayerNorm or RMSNorm "
            "(a rule for `register_attention` can describe it as a `Normalization`)"
        )
    require_forward(norm, base)
    if len(shape := getattr(norm, "normalized_shape", ())) > 1:
        raise UnsupportedAttentionError(f"its normalization has normalized_shape={shape}, which is not one token")
    return Normalization(norm.weight, getattr(norm, "bias", None), **_get_entry(_NORMS, base))


def require_forward(module: nn.Module, base: type, advice: str = "") -> None:
    """Raise ``UnsupportedAttentionError`` if ``module`` runs other code than ``base``."""
    for name in _FORWARD_METHODS:
        if hasattr(base, name) and (name in vars(module) or getattr(type(module), name) is not getattr(base, name)):
            kind = format_class_name(type(module))
            raise UnsupportedAttentionError(f"a {kind} replaces {base.__name__}.{name}{advice}")


def unwrap_module(module: nn.Module) -> Any:
    """``module`` without the wrappers of ``torch.compile`` and activation checkpointing."""
    inner = module._modules.get("_orig_mod", module._modules.get("_checkpoint_wrapped_module"))
    return module if inner is None else unwrap_module(inner)


def _get_entry(table: dict[Any, Any], base: type) -> Any:
    """A key is a class, or its qualified name, so that its package need not be installed."""
    return table.get(base, table.get(f"{base.__module__}.{base.__name__}"))


def _find_base(module_type: type, table: dict[Any, Any]) -> type | None:
    return next((base for base in module_type.__mro__ if _get_entry(table, base) is not None), None)


def _get_attention_module(module: nn.Module, *known: type | str) -> Any:
    module = unwrap_module(module)
    if (base := _find_base(type(module), dict.fromkeys(known, True))) is None:
        kind = format_class_name(type(module))
        raise UnsupportedAttentionError(f"{kind} is not the attention that its block is known to have")
    require_forward(module, base)
    return module


def _describe_fused(norm: nn.Module, fused: nn.Module, head_size: int, head_count: int, scale: float) -> Attention:
    width = head_size * head_count
    return Attention(norm, fused, fused, head_size, scale, False, slice(width), slice(width, 2 * width))


def _describe_torch_block(block: Any) -> list[Attention]:
    attention = _get_attention_module(block.self_attn, nn.MultiheadAttention)
    if not block.norm_first:
        raise UnsupportedAttentionError("its block is post-norm (norm_first=False), so nothing normalizes its input")
    if attention.bias_k is not None:
        raise UnsupportedAttentionError("add_bias_kv=True gives it a key that no projection computes")
    return [_describe_fused(block.norm1, attention, attention.head_dim, attention.num_heads, attention.head_dim**-0.5)]


def _describe_gpt2_block(block: Any) -> list[Attention]:
    attention = _get_attention_module(block.attn, "transformers.models.gpt2.modeling_gpt2.GPT2Attention")
    return [_describe_fused(block.ln_1, attention.c_attn, attention.head_dim, attention.num_heads, attention.scaling)]


def _describe_timm_block(block: Any) -> list[Attention]:
    attention = _get_attention_module(block.attn, "timm.layers.attention.Attention")
    if has_qk_norm(attention):
        raise UnsupportedAttentionError(QK_NORM_REASON)
    # The fused kernel ignores `scale`.
    scale = attention.head_dim**-0.5 if attention.fused_attn else attention.scale
    return [_describe_fused(block.norm1, attention.qkv, attention.head_dim, attention.num_heads, scale)]


def _describe_llama_block(block: Any) -> list[Attention]:
    attention = _get_attention_module(block.self_attn, *_list_llama_classes("Attention"))
    config, head_size = attention.config, attention.head_dim
    # YaRN and LongRoPE multiply the rotated features of both the query and the key.
    rope_type = config.rope_parameters["rope_type"]
    rope_factor = 1.0 if rope_type == "default" else max(1.0, ROPE_INIT_FUNCTIONS[rope_type](config)[1])
    norm, scale = block.input_layernorm, attention.scaling * rope_factor**2
    if (fused := getattr(attention, "qkv_proj", None)) is None:
        return [Attention(norm, attention.q_proj, attention.k_proj, head_size, scale)]
    width, key_width = config.num_attention_heads * head_size, config.num_key_value_heads * head_size
    return [Attention(norm, fused, fused, head_size, scale, True, slice(width), slice(width, width + key_width))]


def _list_llama_classes(suffix: str) -> list[str]:
    return [f"transformers.models.{name}.modeling_{name}.{prefix}{suffix}" for name, prefix in _LLAMA_FAMILY.items()]


QK_NORM_REASON = "it normalizes its queries and keys (QK-norm), which undoes any scaling of their projections"


def has_qk_norm(module: nn.Module) -> bool:
    norms = (child for name, child in module.named_children() if name in ("q_norm", "k_norm"))
    return not all(isinstance(norm, nn.Identity) for norm in norms)


_NORMS: dict[type | str, dict[str, Any]] = {
    **{name: {"centered": True} for name in (nn.LayerNorm, "timm.layers.norm.LayerNorm")},
    **{name: {} for name in (nn.RMSNorm, "timm.layers.norm.RmsNorm")},
    **{name: {"weight_offset": float(".Gemma" in name)} for name in _list_llama_classes("RMSNorm")},
}

_RULES: dict[type | str, AttentionRule] = {
    **dict.fromkeys((nn.TransformerEncoderLayer, nn.TransformerDecoderLayer), _describe_torch_block),
    **dict.fromkeys(_list_llama_classes("DecoderLayer"), _describe_llama_block),
    "transformers.models.gpt2.modeling_gpt2.GPT2Block": _describe_gpt2_block,
    "timm.models.vision_transformer.Block": _describe_timm_block,
}
