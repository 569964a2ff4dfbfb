"""The kinds of linear operator, and which one each type of layer applies."""

from lightning_spectral.operators.attention import Attention, Normalization, register_attention
from lightning_spectral.operators.convolution import Convolution
from lightning_spectral.operators.dense import Dense
from lightning_spectral.operators.diagonal import Diagonal
from lightning_spectral.operators.kernel_bound import convolution_bound
from lightning_spectral.operators.kronecker import KroneckerSum
from lightning_spectral.operators.registry import Weight, register_layer

__all__ = [
    "Attention",
    "Convolution",
    "Dense",
    "Diagonal",
    "KroneckerSum",
    "Normalization",
    "Weight",
    "convolution_bound",
    "register_attention",
    "register_layer",
]
