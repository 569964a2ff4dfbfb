"""Finding a model's attention layers, and those whose logits have no bound."""

import collections
import re
from collections.abc import Sequence
from dataclasses import dataclass, field

from torch import nn

from lightning_spectral.layers.attention.layer import AttentionLayer, create_attention_layer
from lightning_spectral.layers.selection import is_within
from lightning_spectral.nn.patterns import format_class_name, strip_wrapper_names
from lightning_spectral.operators.attention import (
    QK_NORM_REASON,
    UnsupportedAttentionError,
    describe_attention,
    has_qk_norm,
    unwrap_module,
)

_ATTENTION_CLASS = re.compile("attention|attn|mhs?a$", re.IGNORECASE)
_QUERY_MODULE = re.compile(r"(to_|w_?|linear_)?(q|query|qkv)(_proj|_lin|_linear|_key_value)?|c_attn", re.IGNORECASE)
_CROSS_ATTENTION = re.compile("cross|multihead_attn|encoder_attn", re.IGNORECASE)
_PREFIX_MODULES = ("peft.tuners.prefix_tuning.", "peft.tuners.cartridge.")


@dataclass
class AttentionSelection:
    """The attention layers that have a bound, and each other one by name, with its module and the reason."""

    layers: list[AttentionLayer] = field(default_factory=list)
    unsupported: dict[str, tuple[nn.Module, str]] = field(default_factory=dict)


def select_attention(model: nn.Module, include: Sequence[str] = (), exclude: Sequence[str] = ()) -> AttentionSelection:
    """The attention layers of which the patterns select the query or the key projection.

    An attention that no rule describes is recognized by the name of its class or of its query projection.
    """
    modules = {strip_wrapper_names(name): module for name, module in model.named_modules()}
    paths = {module: path for path, module in modules.items()}

    def is_selected(module: nn.Module) -> bool:
        path = paths.get(unwrap_module(module), "")
        return not is_within(path, exclude) and (not include or is_within(path, include))

    selection, described, block_errors = AttentionSelection(), set[nn.Module](), dict[nn.Module, str]()
    holders: dict[str, nn.Module] = {}
    for block in modules.values():
        try:
            attentions = describe_attention(block)
        except UnsupportedAttentionError as error:
            block_errors[block] = str(error)
            continue
        if attentions is not None and not attentions:
            described.add(block)
        for attention in attentions or ():
            query, key = map(unwrap_module, (attention.query, attention.key))
            if not paths.keys() >= {query, key}:
                raise ValueError(f"The rule for {format_class_name(type(block))} names a module outside the model.")
            described.update((query, key))
            path = paths[query] if isinstance(query, nn.MultiheadAttention) else paths[query].rpartition(".")[0]
            if (name := path or type(model).__name__) in holders:
                name = paths[query]
            holders[name] = modules[path]
            if any(flags := (is_selected(query), is_selected(key))):
                try:
                    selection.layers.append(create_attention_layer(name, attention, flags))
                except UnsupportedAttentionError as error:
                    selection.unsupported[name] = modules[path], str(error)

    for module, reason in _find_undescribed(list(modules.values()), described, block_errors).items():
        if any(is_selected(x) for x in module.modules() if x._parameters):
            reason = _get_unsupported_reason(module, paths[module], reason)
            selection.unsupported[paths[module] or type(model).__name__] = module, reason
    use_counts = collections.Counter(x for y in selection.layers for x in {id(y.query.weight), id(y.key.weight)})
    has_prefix = any(type(module).__module__.startswith(_PREFIX_MODULES) for module in paths)
    for layer in list(selection.layers):
        if has_prefix:
            reason = "peft's prefix tuning gives it keys that no projection computes"
        elif use_counts[id(layer.query.weight)] + use_counts[id(layer.key.weight)] > 2:
            reason = "it shares a projection with another attention"
        else:
            continue
        selection.layers.remove(layer)
        selection.unsupported[layer.name] = holders[layer.name], reason
    return selection


def _find_undescribed(
    modules: Sequence[nn.Module], described: set[nn.Module], block_errors: dict[nn.Module, str]
) -> dict[nn.Module, str | None]:
    """The innermost ``modules`` that look like attention and are not ``described``, each with its block's error."""
    found: dict[nn.Module, str | None] = {}
    for module in reversed(modules):
        queries = (child for name, child in module.named_children() if _QUERY_MODULE.fullmatch(name))
        has_unknown_query = module not in described and any(unwrap_module(x) not in described for x in queries)
        if has_unknown_query or (
            _ATTENTION_CLASS.search(type(module).__name__)
            and any(True for _ in module.parameters())
            and not any(x in described or x in found for x in module.modules())
        ):
            found[module] = None
        if error := block_errors.get(module):
            for inner in [x for x in module.modules() if x in found] or [module]:
                found[inner] = found.get(inner) or error
    return dict(reversed(found.items()))


def _get_unsupported_reason(module: nn.Module, path: str, block_error: str | None) -> str:
    if _CROSS_ATTENTION.search(path.rpartition(".")[2]):
        return "it is cross-attention, and no normalization in its block limits the input of its keys"
    if has_qk_norm(module):
        return QK_NORM_REASON
    kind = format_class_name(type(module))
    return block_error or f"{kind} is not part of a known pre-norm block (`register_attention` describes one)"
