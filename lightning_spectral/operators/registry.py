"""Which weights each type of layer holds, and which operator each of them is."""

from typing import Any, NamedTuple

from torch import nn

from lightning_spectral.nn import KroneckerLinear
from lightning_spectral.nn.dense_layers import get_dense_class
from lightning_spectral.nn.patterns import format_class_name
from lightning_spectral.operators.adapters import is_adapter
from lightning_spectral.operators.dense import Dense
from lightning_spectral.operators.experts import find_expert_rule
from lightning_spectral.operators.geometry import create_operator, get_axes
from lightning_spectral.operators.kronecker import KroneckerSum
from lightning_spectral.operators.weight import Rule, Weight

CONVOLUTIONS = (nn.Conv1d, nn.Conv2d, nn.Conv3d, nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d)
EMBEDDINGS = (nn.Embedding, nn.EmbeddingBag)

# In the order in which PyTorch packs them into one weight.
PROJECTIONS = ("q_proj", "k_proj", "v_proj")
GRU_GATES = ("reset", "update", "new")
LSTM_GATES = ("input", "forget", "cell", "output")


class Registration(NamedTuple):
    layer_type: type
    rule: Rule


def register_layer(layer_type: type[nn.Module], rule: Rule | None = None) -> None:
    """Register a type of layer with every callback, ``audit`` and ``spectral_bound``.

    Args:
        layer_type: The class. The rule also applies to its subclasses, unless they replace ``forward``.
        rule: A function from a layer to its list of ``Weight``. Omit it to state that a subclass of a known
            layer uses its weights as its base class does.
    """
    if not (isinstance(layer_type, type) and issubclass(layer_type, nn.Module)):
        raise TypeError(f"layer_type must be a subclass of torch.nn.Module, not {layer_type!r}.")
    if rule is None:
        if is_adapter(layer_type):
            raise ValueError(
                f"{format_class_name(layer_type)} is a peft adapter layer, which applies more than its base weight. "
                "Merge the adapter first, with merge_and_unload()."
            )
        inherited = find_rule(layer_type)
        if inherited is None:
            raise ValueError(
                f"{format_class_name(layer_type)} has no known base class, so it needs a rule, such as "
                "`lambda layer: [Weight('weight', Dense())]`."
            )
        rule = inherited.rule
    elif not callable(rule):
        raise TypeError(f"rule must be a function, such as `lambda layer: [Weight('weight', Dense())]`, not {rule!r}.")
    _RULES[layer_type] = rule


def find_rule(layer_type: type) -> Registration | None:
    """The nearest class that has a rule, and that rule."""
    for base in layer_type.__mro__:
        if rule := _RULES.get(base) or _RULES.get(f"{base.__module__}.{base.__name__}") or find_expert_rule(base):
            return Registration(base, rule)
    return None


def stores_inputs_first(layer: nn.Module) -> bool | None:
    """Whether the first axis of ``layer.weight`` indexes the inputs. None for a class whose layout is not known."""
    if isinstance(layer, CONVOLUTIONS):
        return layer.transposed
    if isinstance(layer, EMBEDDINGS):
        return True
    if base := get_dense_class(layer):
        return base is not nn.Linear
    return None


def _describe_convolution(layer: Any) -> list[Weight]:
    operator = create_operator(get_axes(layer), layer.groups, layer.padding_mode)
    return [Weight("weight", operator, transposed=layer.transposed)]


def _describe_matrix(layer: nn.Module) -> list[Weight]:
    return [Weight("weight", Dense(), transposed=stores_inputs_first(layer))]


def _describe_attention(layer: nn.MultiheadAttention) -> list[Weight]:
    if layer.kdim == layer.vdim == layer.embed_dim:
        return [Weight("in_proj_weight", Dense(), PROJECTIONS, transposed=False)]
    return [Weight(f"{part}_weight", Dense(), (part,), transposed=False) for part in PROJECTIONS]


def _create_recurrent_rule(*gates: str) -> Rule:
    def rule(layer: Any) -> list[Weight]:
        suffixes = [""]
        if isinstance(layer, nn.RNNBase):
            directions = ("", "_reverse") if layer.bidirectional else ("",)
            suffixes = [f"_l{depth}{direction}" for depth in range(layer.num_layers) for direction in directions]
        weights = []
        for suffix in suffixes:
            for name in (f"weight_ih{suffix}", f"weight_hh{suffix}"):
                parts = tuple(f"{name}.{gate}" for gate in gates) or (name,)
                weights.append(Weight(name, Dense(), parts, transposed=False))
            if getattr(layer, "proj_size", 0):
                weights.append(Weight(f"weight_hr{suffix}", Dense(), (f"weight_hr{suffix}",), transposed=False))
        return weights

    return rule


_RULES: dict[type | str, Rule] = {
    **dict.fromkeys((nn.Linear, *EMBEDDINGS, "transformers.pytorch_utils.Conv1D"), _describe_matrix),
    **dict.fromkeys(CONVOLUTIONS, _describe_convolution),
    **dict.fromkeys((nn.RNN, nn.RNNCell), _create_recurrent_rule()),
    **dict.fromkeys((nn.GRU, nn.GRUCell), _create_recurrent_rule(*GRU_GATES)),
    **dict.fromkeys((nn.LSTM, nn.LSTMCell), _create_recurrent_rule(*LSTM_GATES)),
    nn.MultiheadAttention: _describe_attention,
    KroneckerLinear: lambda layer: [Weight(("A", "B"), KroneckerSum())],
}
