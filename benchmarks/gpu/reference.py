"""Layers' norms in float64, from code that the package does not use."""

import torch
from torch import nn

from benchmarks.fitting import compute_reference_matrices

# The result is at most rows ** (1 / 2 ** 16) times the largest sampled singular value: 1.0001 for 2,048 rows.
_SQUARING_COUNT = 14


def get_layers(model: nn.Module) -> list[nn.Module]:
    return [module for module in model.modules() if isinstance(module, nn.Linear | nn.Conv2d)]


def compute_reference_norm(layer: nn.Module) -> float:
    """The norm of a matrix, or the largest on 48 x 48 frequencies, by squaring. An SVD at every step is too slow."""
    is_pointwise = isinstance(layer, nn.Conv2d) and layer.kernel_size == (1, 1)
    matrices = layer.weight.detach().flatten(1)[None] if is_pointwise else compute_reference_matrices(layer)
    matrices = matrices if matrices.shape[1] <= matrices.shape[2] else matrices.mH
    wide_dtype = torch.promote_types(matrices.dtype, torch.float64)
    results = []
    for chunk in matrices.split(max(1, 2**26 // matrices[0].numel())):
        powers = chunk.to(wide_dtype, memory_format=torch.contiguous_format)
        log_bounds = torch.zeros(len(chunk), dtype=torch.float64, device=chunk.device)
        for index in range(_SQUARING_COUNT + 1):
            powers = powers @ powers.mH
            norms = torch.linalg.matrix_norm(powers).clamp(min=1e-300)
            log_bounds, powers = log_bounds + norms.log() / 2 ** (index + 1), powers / norms[:, None, None]
            if len(powers) > 1 and index in (2, 4, 6):
                # For a normalized power, the norm of its square is a lower bound on its largest eigenvalue.
                is_candidate = ~(log_bounds < (log_bounds + norms.log() / 2 ** (index + 1)).max())
                powers, log_bounds = powers[is_candidate], log_bounds[is_candidate]
        results.append(log_bounds.max())
    return torch.stack(results).max().exp().item()


def compute_reference_norms(model: nn.Module) -> list[float]:
    return [compute_reference_norm(layer) for layer in get_layers(model)]
