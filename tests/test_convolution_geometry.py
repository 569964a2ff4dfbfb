"""Strided circular padding and tied kernels, against the Jacobian of each layer's forward at many input sizes."""

import itertools
import random

import pytest
import torch
from torch import nn

from lightning_spectral import KyFanCertificateCallback, MomentSharpCallback, audit, lipschitz_bound, spectral_bound
from lightning_spectral.layers.selection import select_layers
from lightning_spectral.operators import Convolution, geometry
from lightning_spectral.operators.circular import CircularConvolution
from tests.test_spectral_bound import accepts_size
from tests.training import BatchEndRecorder, Regression, compute_jacobian_norm, create_loader, create_trainer


def compute_max_norm(layer, sizes):
    """The largest Jacobian norm over the spatial ``sizes`` that ``layer`` accepts."""
    return max(compute_jacobian_norm(layer, (layer.in_channels, *size)) for size in sizes if accepts_size(layer, size))


def make_sizes(max_size, axis_count=1):
    return list(itertools.product(range(1, max_size + 1), repeat=axis_count))


def make_pixel_unshuffle(padding_mode="circular"):
    layer = nn.Conv2d(1, 4, 4, 2, 1, bias=False, padding_mode=padding_mode)
    layer.weight.data = nn.functional.pad(torch.eye(4).view(4, 1, 2, 2), [1] * 4)
    return layer


def get_operator(model):
    (layer,) = select_layers(model).layers
    return layer.operator


def test_pixel_unshuffle_is_proven_near_its_norm():
    layer = make_pixel_unshuffle()
    assert compute_max_norm(layer, make_sizes(7, 2)) == pytest.approx(1)
    (report,) = audit(layer, caps=1.05)
    assert (report.norm, report.status) == (pytest.approx(1), "proven")
    for size in (None, (6, 6), (5, 7)):
        assert 1 <= spectral_bound(layer, size) <= 1.02
    assert lipschitz_bound(layer, torch.zeros(1, 1, 6, 6)) <= 1.02


def test_cap_leaves_pixel_unshuffle_unchanged():
    layer = make_pixel_unshuffle()
    create_trainer(MomentSharpCallback(1.05)).fit(
        Regression(layer, lr=0), create_loader((1, 5, 5), (4, 2, 2), batches=2)
    )
    assert torch.equal(layer.weight, make_pixel_unshuffle().weight)


@pytest.mark.parametrize("dilation", [1, 2, 3])
@pytest.mark.parametrize("stride", [2, 3, 4])
def test_circular_bound_holds_for_every_small_geometry(stride, dilation):
    # Each group is one kernel. A pair of taps that read the same input across the seam gains the most.
    for kernel_size, padding in itertools.product(range(2, 9), range(1, 5)):
        identity = torch.eye(kernel_size)
        pairs = [identity[a] + sign * identity[b] for a in range(kernel_size) for b in range(a) for sign in (1, -1)]
        kernels = torch.stack([*pairs, torch.ones(kernel_size), *torch.randn(8, kernel_size)]).double()
        count = len(kernels)
        layer = nn.Conv1d(count, count, kernel_size, stride, padding, dilation, count, False, "circular").double()
        layer.weight.data = kernels[:, None]
        single = nn.Conv1d(1, 1, kernel_size, stride, padding, dilation, padding_mode="circular")
        bounds = get_operator(single).bound((kernels[:, None, None],))
        for size in range(1, dilation * kernel_size + 3 * stride):
            if accepts_size(layer, (size,)):
                jacobians = layer(torch.eye(size).double()[:, None].expand(-1, count, -1)).transpose(0, 1)
                assert (torch.linalg.matrix_norm(jacobians, 2) <= bounds).all(), (kernel_size, padding, size)


@pytest.mark.parametrize("seed", range(12))
def test_circular_bound_holds_for_random_multichannel_layers(seed):
    choose = random.Random(seed).choice
    torch.manual_seed(seed)
    # Kernel size, stride, padding and dilation: with a seam; and at stride 1, unpadded, or padded past "same".
    with_seam = [(4, 2, 1, 1), (5, 2, 1, 1), (5, 3, 1, 1), (3, 3, 1, 2)]
    axes = [choose(with_seam), choose([*with_seam, (3, 2, 1, 1), (3, 2, 0, 1), (2, 2, 1, 1)])]
    groups, dtype = choose([1, 2]), choose([torch.float32, torch.complex64])
    layer = nn.Conv2d(2, 4, *zip(*axes, strict=True), groups, padding_mode="circular", dtype=dtype)
    assert isinstance(get_operator(layer), CircularConvolution)
    assert compute_max_norm(layer, make_sizes(8, 2)) <= spectral_bound(layer)


@pytest.mark.parametrize(("kernel_size", "max_ratio"), [(3, 1.3), (4, 1.3), (5, 1.35)])
def test_circular_bound_is_near_the_largest_jacobian_norm(kernel_size, max_ratio):
    torch.manual_seed(0)
    layer = nn.Conv2d(8, 16, kernel_size, 2, 1, padding_mode="circular")
    expected = compute_max_norm(layer, [(size, size) for size in range(1, 13)])
    assert expected <= spectral_bound(layer) <= max_ratio * expected


def test_smoothing_kernel_is_not_bounded_at_stride_1():
    layer, binomial = nn.Conv2d(1, 1, 4, 2, 1, padding_mode="circular"), torch.tensor([1.0, 3, 3, 1])
    layer.weight.data[0, 0] = binomial.outer(binomial)
    expected = compute_max_norm(layer, make_sizes(6, 2))
    assert expected <= spectral_bound(layer) <= 1.08 * expected


@pytest.mark.parametrize("padding_mode", ["zeros", "circular", "reflect", "replicate"])
@pytest.mark.parametrize(("stride", "dilation"), [(1, 1), (2, 1), (3, 1), (1, 2), (2, 2), (2, 3), (4, 2)])
def test_audit_norm_is_attained_and_exact_only_if_it_is_the_supremum(padding_mode, stride, dilation):
    torch.manual_seed(0)
    for kernel_size, padding in [(3, 1), (4, 1), (3, 3)]:
        layer = nn.Conv1d(1, 2, kernel_size, stride, padding, dilation, padding_mode=padding_mode)
        expected = compute_max_norm(layer, [*make_sizes(12), (228,)])
        (report,) = audit(layer, caps=1.01 * expected)
        assert report.norm <= 1.01 * expected
        assert report.status != "over"
        assert expected <= report.bound
        assert not report.exact or report.norm == pytest.approx(expected, rel=0.01)
        assert report.exact or padding_mode != "zeros"


@pytest.mark.parametrize(
    ("strides", "padding_mode", "exact"),
    [((2, 3), "zeros", False), ((4, 2), "zeros", True), ((2, 3, 1), "zeros", True), ((2, 2), "circular", False)],
)
def test_tied_kernel_reports_the_largest_norm_of_its_uses(strides, padding_mode, exact):
    model = nn.ModuleList(nn.Conv1d(1, 1, 4, stride, 1, padding_mode=padding_mode) for stride in strides)
    nn.init.ones_(model[0].weight)
    for layer in model:
        layer.weight = model[0].weight
    expected = max(compute_max_norm(layer, [*make_sizes(6), (200,)]) for layer in model)
    (report,) = audit(model, caps=1.01 * expected)
    assert (report.norm, report.exact) == (pytest.approx(expected, rel=0.01), exact)
    assert report.status != "over"
    assert expected <= report.bound


def test_clip_holds_a_circular_layer_at_every_size():
    layer = nn.Conv2d(2, 3, 4, 2, 1, padding_mode="circular")
    bounds, callback = BatchEndRecorder(lambda model: spectral_bound(model.net)), MomentSharpCallback(0.5)
    create_trainer(callback, bounds).fit(Regression(layer), create_loader((2, 5, 5), (3, 2, 2)))
    assert max(bounds.values) <= 1.02 * 0.5
    assert 0.7 * 0.5 <= compute_max_norm(layer, make_sizes(7, 2)) <= callback.bounds["net"] <= 0.5


@pytest.mark.parametrize(
    "make_callback",
    [
        lambda: MomentSharpCallback(0.5, "rescale"),
        lambda: MomentSharpCallback(0.5, "penalty"),
        KyFanCertificateCallback,
    ],
)
def test_other_modes_reduce_norm_of_circular_layer(make_callback):
    norms = []
    for callbacks in ([], [make_callback()]):
        torch.manual_seed(0)
        layer = nn.Conv2d(2, 3, 4, 2, 1, padding_mode="circular")
        create_trainer(*callbacks).fit(Regression(layer), create_loader((2, 5, 5), (3, 2, 2)))
        norms.append(spectral_bound(layer))
    assert norms[1] < norms[0]


def test_repr_of_an_operator_with_unchanged_taps_is_stable():
    layer = nn.Conv2d(1, 1, 3, 2, 1, padding_mode="circular")
    tied = Convolution((2, 2)).find_dominating_operator(Convolution((3, 3)))
    assert repr(get_operator(layer)) == repr(tied) == "Convolution(stride=(1, 1), groups=1, copies=1)"


@pytest.mark.parametrize("mode", ["clip", "rescale"])
def test_resume_from_state_at_stride_1_keeps_the_initial_cap(mode, monkeypatch, tmp_path):
    def fit_model(epoch_count, checkpoint=None):
        callback = MomentSharpCallback("initial", mode)
        fitting, model = create_trainer(callback, max_epochs=epoch_count), Regression(make_pixel_unshuffle())
        fitting.fit(model, create_loader((1, 5, 5), (4, 2, 2), batches=2), ckpt_path=checkpoint)
        fitting.save_checkpoint(tmp_path / "last.ckpt")
        return callback.caps["net"]

    with monkeypatch.context() as patch:
        patch.setattr(geometry, "_MAX_CHANNEL_FACTOR", 1)
        first_cap = fit_model(1)
    assert first_cap >= 2
    assert fit_model(2, tmp_path / "last.ckpt") == first_cap
