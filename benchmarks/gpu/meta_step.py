"""The clip of a whole model on the meta device, which does no arithmetic and raises at any read of a value.

The rule for shortcuts needs values. It gets those of one real layer of each shape, with its default initialization.
"""

import copy
from collections import Counter
from typing import NamedTuple
from unittest import mock

import torch
from torch import Tensor, nn

from benchmarks.fitting import compute_reference_matrices
from benchmarks.gpu.counting import count_calls, create_flop_counter
from benchmarks.gpu.shortcuts import format_shortcuts
from benchmarks.gpu.training import Classification
from benchmarks.gpu.workloads import CAP, STARTING_NORM, Workload
from lightning_spectral import MomentSharpCallback
from lightning_spectral.control.bucket_state import BucketState
from lightning_spectral.control.cap_table import CapTable
from lightning_spectral.control.caps import CapRules
from lightning_spectral.control.clip import Clip
from lightning_spectral.control.gradient_projection.step import OutwardStep
from lightning_spectral.control.polynomial_clip.clipping import MATRIX_TARGET, SYMBOL_TARGET
from lightning_spectral.control.polynomial_clip.state import WINDOW_SIZE, PolynomialState
from lightning_spectral.control.step import BucketStep
from lightning_spectral.functional.linalg.devices import DelayedRead
from lightning_spectral.layers.bucket import Bucket, create_buckets
from lightning_spectral.layers.selection import select_layers


class StepCounts(NamedTuple):
    """The keys of ``count_calls``, and "flops", for a step before the first review and for one after it.

    ``gradient_projection`` is what ``project_gradients`` adds to the latter.
    """

    full_rank: Counter[str]
    steady: Counter[str]
    gradient_projection: Counter[str]
    training_flops: int
    shortcuts: str


def count_clip(workload: Workload) -> StepCounts:
    network, batches = workload.build(torch.device("meta"), is_scaled=False)
    model = Classification(network, batches, workload.learning_rate)
    with create_flop_counter() as training:
        model.training_step(0).backward()
    callback = MomentSharpCallback(**model.get_cap_arguments(cuda_graph=False))
    layers, caps = select_layers(model, callback.include).layers, CapTable(CapRules(CAP), callback.state)
    caps.set_caps(layers)
    clip, full_rank, steady, states, spectra = Clip(caps, callback.options), Counter(), Counter(), [], {}
    outward_step, gradient_projection = OutwardStep(clip, caps), Counter()
    outward_step.gradients = {id(parameter): parameter.grad for parameter in model.parameters()}
    for bucket in create_buckets(layers):
        module, state = bucket.layers[0].module, BucketState(bucket.names)
        with mock.patch.object(PolynomialState, "record_peaks", autospec=True) as record_peaks:
            _count_step(clip, bucket, state, [])
        peaks = [STARTING_NORM / CAP / _get_target(module), 1.0]
        if state.polynomial.peaks is not None and record_peaks.call_args.args[-1] is not None:
            key = str(sorted(module.weight.shape) if isinstance(module, nn.Linear) else module)
            spectra[key] = spectra[key] if key in spectra else _compute_relative_spectra(module)
            # The mean 16th power is ``Correction.near_cap_counts`` over the number of rows.
            peaks[1] = (peaks[0] * spectra[key]).pow(16).mean(1).max().item()
        full_rank.update(_count_step(clip, bucket, state, [1, *peaks]))
        _count_step(clip, bucket, state, [WINDOW_SIZE, *peaks])
        steady.update(_count_step(clip, bucket, state, [WINDOW_SIZE + 1, *peaks]))
        gradient_projection.update(_count_step(outward_step, bucket, state, []))
        states += [(layer.module, state.polynomial) for layer in bucket.layers]
    return StepCounts(full_rank, steady, gradient_projection, training.get_total_flops(), format_shortcuts(states))


@torch.no_grad()
def _count_step(step: BucketStep, bucket: Bucket, state: BucketState, reading: list[float]) -> Counter[str]:
    """``reading`` stands for what the previous step sent to the host: the step count and the peaks."""
    stub = mock.patch.multiple(DelayedRead, __init__=lambda *_: None, get_values=lambda _: reading)
    with stub, create_flop_counter() as flops, count_calls() as counts:
        step.prepare(bucket, state)
        step.run(bucket, state)
        step.finish(bucket, state)
    counts["flops"] = flops.get_total_flops()
    return counts


def _get_target(layer: nn.Module) -> float:
    return MATRIX_TARGET if layer.weight.shape[2:].numel() == 1 else SYMBOL_TARGET


def _compute_relative_spectra(meta_layer: nn.Module) -> Tensor:
    """Singular values ``(frequencies, rank)`` over their maximum. The coarse grid can only make them larger."""
    torch.manual_seed(0)
    layer = copy.deepcopy(meta_layer).to_empty(device="cpu")
    layer.reset_parameters()
    matrices = compute_reference_matrices(layer, use_min_grid=True)
    matrices = matrices if matrices.shape[1] <= matrices.shape[2] else matrices.mH
    eigenvalues = torch.linalg.eigvalsh(matrices @ matrices.mH).clamp(min=0)
    return (eigenvalues / eigenvalues.max()).sqrt()
