"""The clip between proofs, against singular values in float64."""

from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch import nn

from lightning_spectral import KroneckerLinear, MomentSharpCallback
from lightning_spectral.control.bucket_state import BucketState
from lightning_spectral.control.subspace_clip.clipping import clip
from lightning_spectral.control.subspace_clip.state import ClipState
from lightning_spectral.control.subspace_clip.update_norms import estimate_update_norms, take_snapshot
from lightning_spectral.operators import Convolution, Dense, KroneckerSum
from lightning_spectral.operators.base import Excess
from tests.training import BatchEndRecorder, Regression, compute_matrix_norm, create_loader, create_trainer


def create_matrix(values, columns):
    left = torch.linalg.qr(torch.randn(len(values), len(values))).Q
    return left * values @ torch.linalg.qr(torch.randn(columns, len(values))).Q.T


def compute_symbol_norm(convolution):
    spectrum = torch.fft.rfft2(convolution.weight.detach().double(), s=(32, 32))
    return torch.linalg.matrix_norm(spectrum.permute(2, 3, 0, 1), 2).max().item()


def clip_to_one(weight, state):
    return clip(Dense(), (weight[None],), torch.ones(1, dtype=torch.float64), state, torch.Generator())


def fit_and_measure(net, data, measure, cap, **settings):
    monitor = BatchEndRecorder(lambda module: measure(module.net))
    create_trainer(MomentSharpCallback(cap), monitor).fit(Regression(net, **settings), data)
    return max(monitor.values) / cap, measure(net) / cap


def test_only_values_over_cap_change():
    values = torch.linspace(3, 0.1, 40)
    weight = create_matrix(values, 70)
    clip_to_one(weight, ClipState())
    torch.testing.assert_close(torch.linalg.svdvals(weight), values.clamp_max(0.98), atol=1e-3, rtol=0)


@pytest.mark.parametrize("scale", [1.02, 1.3, 1e20])
@pytest.mark.parametrize("decay", [0.0, 0.02, 0.06, 0.15, 1.0])
def test_first_clip_of_large_matrix_finds_all_excess(scale, decay):
    weight = create_matrix(scale * torch.arange(1.0, 257) ** -decay, 300)
    clip_to_one(weight, ClipState())
    assert 0.975 < compute_matrix_norm(weight) <= 1.01


def test_layer_far_under_cap_is_unchanged():
    weight, state = create_matrix(torch.linspace(0.5, 0.1, 40), 70), ClipState()
    for _ in range(20):
        weight += 1e-3 * torch.randn_like(weight)
        before = weight.clone()
        assert not clip_to_one(weight, state)
        assert torch.equal(weight, before)


@pytest.mark.parametrize("start", [0.7, 0.9, 0.98])
@pytest.mark.parametrize("step", [0.02, 0.1, 0.6])
def test_direction_growing_from_flat_spectrum_is_clipped(start, step):
    weight, state = torch.randn(160, 200), ClipState()
    weight *= start / compute_matrix_norm(weight)
    for _ in range(2):
        direction = torch.outer(torch.randn(160), torch.randn(200))
        for _ in range(round(1.2 / step)):
            weight += step / direction.norm() * direction
            clip_to_one(weight, state)
            assert compute_matrix_norm(weight) <= 1.02
    assert compute_matrix_norm(weight) > 0.97


@pytest.mark.parametrize(
    ("halved", "cap", "lr", "batch_size"),
    [
        (np.s_[:0], 1.1, 1.3e-3, 1),
        (np.s_[:0], 1.2, 4e-3, 2),
        (np.s_[96:], 1.1, 1.3e-3, 1),
        (np.s_[:, :192], 1.1, 1.7e-3, 1),
        (np.s_[:, 38:], 1.19, 3.6e-3, 1),
        (np.s_[:, 58:], 1.15, 3e-3, 1),
    ],
)
def test_value_growing_from_orthogonal_initialization_is_clipped(halved, cap, lr, batch_size):
    net = nn.Sequential(nn.Linear(384, 384), nn.Tanh(), nn.Linear(384, 384))
    for layer in net[::2]:
        nn.init.orthogonal_(layer.weight).data[halved] /= 2
    data = create_loader((384,), (384,), 40, batch_size)
    max_ratio, _ = fit_and_measure(
        net, data, lambda net: max(compute_matrix_norm(each.weight) for each in net[::2]), cap, lr=lr
    )
    assert 0.975 < max_ratio <= 1.02


def test_tracking_uses_small_decompositions_and_state(monkeypatch):
    weight, state = create_matrix(1 / torch.arange(1.0, 201).sqrt(), 300), ClipState()
    clip_to_one(weight, state)
    sizes, eigh = [], torch.linalg.eigh
    monkeypatch.setattr(torch.linalg, "eigh", lambda gram: sizes.append(gram.shape[-1]) or eigh(gram))
    for _ in range(10):
        weight *= 1.02
        clip_to_one(weight, state)
    assert 0 < max(sizes) <= 16
    assert sum(tensor.numel() for tensor in [state.subspace.bases, *state.snapshot[0]]) < weight.numel() / 4


@pytest.mark.parametrize("initialize", [nn.init.orthogonal_, nn.init.kaiming_normal_, nn.init.zeros_])
@pytest.mark.parametrize("lr", [2e-3, 5e-2])
def test_dense_layers_stay_within_two_percent_between_proofs(initialize, lr):
    net = nn.Sequential(nn.Linear(96, 128), nn.Tanh(), nn.Linear(128, 80))
    initialize(net[2].weight)
    max_ratio, final_ratio = fit_and_measure(
        net,
        create_loader((96,), (80,), 40),
        lambda net: max(compute_matrix_norm(net[i].weight) for i in (0, 2)),
        1.0,
        lr=lr,
    )
    assert 0.97 < max_ratio <= 1.02
    assert final_ratio <= 1


@pytest.mark.parametrize(("kernel", "lr"), [(3, 3e-3), (3, 5e-2), (5, 1e-2)])
def test_convolutions_stay_within_two_percent_between_proofs(kernel, lr):
    net = nn.Conv2d(10, 12, kernel, padding="same")
    max_ratio, final_ratio = fit_and_measure(
        net, create_loader((10, 6, 6), (12, 6, 6), 25), compute_symbol_norm, 1.0, lr=lr
    )
    assert 0.95 < max_ratio <= 1.02
    assert final_ratio <= 1


@pytest.mark.parametrize("lr", [3e-3, 3e-2])
def test_kronecker_layers_stay_within_two_percent_between_proofs(lr):
    net = KroneckerLinear(144, 100)
    max_ratio, final_ratio = fit_and_measure(
        net, create_loader((144,), (100,), 40), lambda net: compute_matrix_norm(net.to_dense()), 0.8, lr=lr
    )
    assert 0.95 < max_ratio <= 1.02
    assert final_ratio <= 1


def test_change_to_one_entry_is_detected():
    weight, state = create_matrix(torch.linspace(0.9, 0.1, 150), 150), ClipState()
    for _ in range(200):
        weight[3, 8] += 0.01
        clip_to_one(weight, state)
        assert compute_matrix_norm(weight) <= 1.02
    assert compute_matrix_norm(weight) > 0.97


@pytest.mark.parametrize("channels", [2, 12])
@pytest.mark.parametrize("step", [0.003, 0.03])
@pytest.mark.parametrize("frequency", [(5, 7), (3, 3), (6, 10)])
def test_peak_between_sampled_frequencies_stays_within_two_percent(channels, step, frequency):
    layer, state = nn.Conv2d(channels, channels, 3).requires_grad_(False), ClipState()
    angles = torch.pi / 16 * (frequency[0] * torch.arange(3)[:, None] + frequency[1] * torch.arange(3))
    mixing = torch.outer(*torch.randn(2, channels, dtype=torch.cfloat))
    update = (mixing[..., None, None] * torch.exp(1j * angles)).real
    norms = []
    for index in range(round(0.6 / step)):
        layer.weight += step / update.norm() * update
        clip(Convolution((1, 1)), (layer.weight[None],), torch.ones(1).double(), state, torch.Generator())
        norms += [compute_symbol_norm(layer)] if index % round(0.03 / step) == 0 else []
    assert 0.97 < max(norms) <= 1.02


@pytest.mark.parametrize("shape", [(64, 65), (129, 128), (23, 256)])
@pytest.mark.parametrize("edge", [(slice(None), -1), (-1, slice(None))])
def test_change_to_last_row_or_column_is_detected(shape, edge):
    weight, state = torch.randn(shape), ClipState()
    weight *= 0.8 / compute_matrix_norm(weight)
    update = nn.functional.normalize(torch.randn_like(weight[edge]), dim=0)
    for _ in range(60):
        weight[edge] += 0.03 * update
        clip_to_one(weight, state)
        assert compute_matrix_norm(weight) <= 1.02
    assert compute_matrix_norm(weight) > 0.97


@pytest.mark.parametrize("seed", [0, 1])
def test_second_direction_is_clipped_while_first_is_at_cap(seed):
    torch.manual_seed(seed)
    weight, state = torch.randn(256, 256), ClipState()
    weight *= 0.9 / compute_matrix_norm(weight)
    for _ in range(2):
        direction = torch.outer(torch.randn(256), torch.randn(256))
        for _ in range(11):
            weight += 0.1 / direction.norm() * direction
            clip_to_one(weight, state)
            assert compute_matrix_norm(weight) <= 1.02


def create_wave_kernel(channels, frequency, groups=1):
    """A kernel of rank one in each group, whose symbol peaks at about 1 at this frequency, in units of pi / 16."""
    angles = torch.pi / 16 * (frequency[0] * torch.arange(3)[:, None] + frequency[1] * torch.arange(3))
    sides = nn.functional.normalize(torch.randn(2, groups, channels // groups, dtype=torch.cfloat), dim=-1)
    mixing = (sides[0, :, :, None] * sides[1, :, None, :]).flatten(0, 1)
    return (mixing[..., None, None] * torch.exp(1j * angles)).real / 4.5


def compute_grouped_norm(kernels, groups):
    spectrum = torch.fft.rfft2(kernels.double().unflatten(1, (groups, -1)), s=(32, 32))
    return torch.linalg.matrix_norm(spectrum.movedim((2, 3), (-2, -1)), 2).max().item()


@pytest.mark.parametrize(("channels", "groups"), [(16, 1), (16, 2), (6, 6)])
@pytest.mark.parametrize("step", [0.012, 0.05])
def test_slowly_growing_frequency_is_clipped_beside_fast_one(channels, groups, step):
    kernels, state = torch.randn(2, channels, channels // groups, 3, 3), ClipState()
    kernels *= 1.1 / compute_grouped_norm(kernels, groups)
    large_update, small_update = (
        0.1 * create_wave_kernel(channels, (1, 0), groups),
        step * create_wave_kernel(channels, (11, 13), groups),
    )
    norms = []
    for index in range(round(0.9 / step)):
        kernels[1] += large_update + small_update * (index > 3)
        clip(Convolution((1, 1), groups), (kernels,), torch.ones(2).double(), state, torch.Generator())
        norms += [compute_grouped_norm(kernels[1:], groups)] if index % round(0.05 / step) == 0 else []
    assert 0.96 < max(norms) <= 1.02


@pytest.mark.parametrize("channels", [12, 64, 128])
@pytest.mark.parametrize("mixing", ["average", "identity"])
@pytest.mark.parametrize("seed", range(3))
def test_edge_filter_is_clipped_while_blur_of_all_channels_grows(channels, mixing, seed):
    torch.manual_seed(seed)
    blur = torch.eye(channels) if mixing == "identity" else torch.ones(channels, channels) / channels
    edge = create_matrix(torch.eye(channels)[0], channels)
    update = 0.01 * (blur[..., None] * torch.tensor([1, 2, 1]) + edge[..., None] * torch.tensor([1, -2, 1]))
    kernel, state, norms = 0.01 * torch.randn(channels, channels, 3), ClipState(), []
    for _ in range(32):
        kernel += update
        clip(Convolution((1,)), (kernel[None],), torch.ones(1).double(), state, torch.Generator())
        norms.append(torch.linalg.matrix_norm(torch.fft.rfft(kernel.double(), 4).movedim(2, 0), 2).max().item())
    assert 0.96 < max(norms) <= 1.02


def test_only_layers_and_frequencies_near_cap_are_decomposed(monkeypatch):
    kernels, state, update = torch.randn(4, 16, 16, 3, 3), ClipState(), 0.03 * create_wave_kernel(16, (0, 0))
    kernels *= 0.4 / compute_grouped_norm(kernels, 1)
    counts, eigh, others = [], torch.linalg.eigh, kernels[[0, 1, 3]]
    monkeypatch.setattr(torch.linalg, "eigh", lambda gram: counts.append(gram.shape[:-2].numel()) or eigh(gram))
    for _ in range(40):
        kernels[2] += update
        clip(Convolution((1, 1)), (kernels,), torch.ones(4).double(), state, torch.Generator())
    assert 0.96 < compute_grouped_norm(kernels, 1) <= 1.02
    assert torch.equal(kernels[[0, 1, 3]], others)
    assert sum(counts[1:]) < 40 * counts[0] / 20


def test_tracking_starts_while_unselected_layer_is_just_under_cap():
    flat, inactive = create_matrix(torch.full((40,), 0.99), 400), create_matrix(0.9 / torch.arange(1.0, 41), 400)
    weights, state = torch.stack([flat, inactive]), ClipState()
    for index in range(30):
        if index == 1:
            weights[0] = create_matrix(torch.linspace(0.5, 0.1, 40), 400)
        weights[1] *= 1.015 if index > 1 else 1
        clip(Dense(), (weights,), torch.ones(2).double(), state, torch.Generator())
        assert compute_matrix_norm(weights[1]) <= 1.02
    assert compute_matrix_norm(weights[1]) > 0.97


@pytest.mark.parametrize("seed", range(4))
def test_kronecker_factors_of_very_unequal_size_stay_within_two_percent(seed):
    torch.manual_seed(seed)
    layer, state = KroneckerLinear(64, 64).requires_grad_(False), ClipState()
    for size in (0, 3, 50, *[0.2] * 6):
        direction = torch.outer(torch.randn(4), torch.randn(64)).view_as(layer.A)
        layer.A += size / direction.norm() * direction
        layer.B += 0.02 * torch.randn_like(layer.B).sign()
        clip(KroneckerSum(), (layer.A[None], layer.B[None]), torch.ones(1).double(), state, torch.Generator())
        assert compute_matrix_norm(layer.to_dense()) <= 1.02
    assert compute_matrix_norm(layer.to_dense()) > 0.9


@pytest.mark.parametrize("seed", range(8))
def test_first_clip_after_large_step_ends_within_two_percent(seed):
    torch.manual_seed(seed)
    weights = torch.stack([create_matrix(torch.linspace(0.98, 0.05, 128), 128) for _ in range(3)])
    weights += 0.015 * (torch.randn(3, 128, 8) @ torch.randn(3, 8, 128)).sign()
    clip(Dense(), (weights,), torch.ones(3).double(), ClipState(), torch.Generator())
    assert 0.97 < max(map(compute_matrix_norm, weights)) <= 1.02


def test_static_values_at_threshold_cause_no_full_decomposition(monkeypatch):
    kernels, state, caps = torch.randn(1, 64, 64, 3, 3), ClipState(), torch.ones(1).double()
    kernels *= 1.4 / compute_grouped_norm(kernels, 1)
    update, sizes, eigh = 0.05 * create_wave_kernel(64, (3, 3)), [], torch.linalg.eigh
    for index in range(24):
        if index == 4:
            monkeypatch.setattr(torch.linalg, "eigh", lambda gram: sizes.append(gram.shape[-1]) or eigh(gram))
        kernels += update
        clip(Convolution((1, 1)), (kernels,), caps, state, torch.Generator())
        assert index % 4 or compute_grouped_norm(kernels, 1) <= 1.02
    assert 0.96 < compute_grouped_norm(kernels, 1) <= 1.02
    assert 0 < max(sizes) <= 32


def test_many_growing_values_among_static_ones_stay_within_two_percent():
    weight, state = create_matrix(torch.linspace(1.6, 0.1, 192).clamp_max(0.98), 256), ClipState()
    left, _, right = torch.linalg.svd(weight, full_matrices=False)
    for _ in range(60):
        weight += left[:, :30] * (0.008 * torch.rand(30)) @ right[:30] + 2e-4 * torch.randn_like(weight)
        clip_to_one(weight, state)
        assert compute_matrix_norm(weight) <= 1.02


@pytest.mark.parametrize("shape", [(128, 128), (131, 131), (65, 260), (10, 1009)])
@pytest.mark.parametrize("axes", [(), (0,), (1,), (0, 1)])
def test_update_norm_estimate_of_rank_one_update(shape, axes):
    """The update is constant along the other axes."""
    sides = [torch.randn(size) if axis in axes else torch.ones(size) for axis, size in enumerate(shape)]
    weights = (torch.randn(1, *shape),)
    previous = take_snapshot(weights, 1)
    weights[0].add_(update := torch.outer(*sides))
    estimates = estimate_update_norms(Dense(), weights, take_snapshot(weights, 1), previous, np.ones((1, 1)))
    assert 0.98 < estimates.item() / compute_matrix_norm(update) < 1.4


@pytest.mark.parametrize(
    ("shape", "stride", "groups"), [((6, 5, 3, 3), 1, 1), ((8, 4, 4, 5), 2, 2), ((2, 1, 3, 3), 1, 1)]
)
@pytest.mark.parametrize("dtype", [torch.float32, torch.complex64])
def test_change_norms_are_frobenius_norms_of_symbols(shape, stride, groups, dtype):
    operator, change = Convolution((stride, stride), groups), (torch.randn(2, *shape, dtype=dtype),)
    expected = operator.compute_matrices(change, slice(None)).flatten(2).norm(dim=2)
    torch.testing.assert_close(operator.compute_change_norms(change), expected, rtol=1e-3, atol=1e-3)


@pytest.mark.parametrize("shape", [(40, 20, 3, 3), (20, 40, 3, 3), (6, 4, 3, 3)])
def test_subtraction_follows_gradient_of_excess(shape):
    operator, kernel, indices = Convolution((1, 1)), torch.randn(2, *shape), torch.tensor([[3, 50, 77]])
    left, right = (torch.randn(2, 3, 1, 2, size, dtype=torch.cfloat) for size in shape[:2])
    symbols = operator.compute_matrices((leaf := kernel.clone().requires_grad_(),), indices)
    (expected,) = torch.autograd.grad(symbols, leaf, left.mH @ right)
    operator.subtract_excess_((kernel,), [Excess(indices, left, right)])
    similarities = torch.cosine_similarity((leaf.detach() - kernel).flatten(1), expected.flatten(1))
    assert similarities.min() > 0.9999


def test_state_of_separately_clipped_groups_survives_storage():
    operator, kernels, caps = Convolution((1, 1), 2), 0.1 * torch.randn(2, 48, 24, 3, 3), torch.ones(2).double()
    bucket = SimpleNamespace(names=["a", "b"], signature="", device=torch.device("cpu"))
    state = BucketState(bucket.names, [{}, {}])
    for _ in range(3):
        kernels += 0.003 * torch.randn_like(kernels)
        clip(operator, (kernels,), caps, state.clip, torch.Generator())
    restored = BucketState.stack(bucket, list(state.split("").values()))
    kernels += 0.003 * torch.randn_like(kernels)
    results = [kernels, kernels.clone()]
    for each, own_state in zip(results, (state, restored), strict=True):
        clip(operator, (each,), caps, own_state.clip, torch.Generator())
    assert torch.equal(*results)


def test_alternating_update_rank_does_not_restart_tracking():
    kernels, state, ranks = 0.01 * torch.randn(1, 16, 16, 3, 3), ClipState(), []
    for index in range(12):
        kernels[0, [0, 1], [0, 1]] += torch.tensor([0.15, 0.15 * (index % 2)])[:, None, None]
        clip(Convolution((1, 1)), (kernels,), torch.ones(1).double(), state, torch.Generator())
        ranks.append(state.subspace.rank)
        assert compute_grouped_norm(kernels, 1) <= 1.02
    assert len(set(ranks)) == 1
