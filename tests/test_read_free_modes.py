"""The steps of ``rescale``, ``penalty`` and the Ky Fan penalty can be captured in a CUDA graph, and stay accurate."""

import copy
import math

import pytest
import torch
from torch import nn
from torch.testing import assert_close

from lightning_spectral import KroneckerLinear, KyFanCertificateCallback, MomentSharpCallback
from lightning_spectral.control.bucket_state import BucketState, LayerState
from lightning_spectral.control.penalties import KyFanPenalty, MomentPenalty
from lightning_spectral.control.rescale import MomentRescale
from lightning_spectral.functional import ky_fan_certificate, moment_bound
from lightning_spectral.functional.linalg import devices
from lightning_spectral.functional.linalg.low_rank import LowRankProduct
from lightning_spectral.functional.linalg.tracker import SubspaceTracker
from lightning_spectral.layers.bucket import create_buckets
from lightning_spectral.layers.selection import select_layers
from tests.capture import capture, describe_state
from tests.kronecker_cases import compute_exact_ky_fan

LAYERS = {
    "small": lambda: nn.Linear(7, 12),
    "tracked": lambda: nn.Linear(60, 40),
    "complex": lambda: nn.Linear(30, 40, dtype=torch.complex64),
    "convolution": lambda: nn.Conv2d(20, 24, 3),
    "grouped": lambda: nn.Conv2d(4, 6, 3, stride=2, groups=2),
    "long kernel": lambda: nn.Conv1d(2, 2, 130),
    "circular": lambda: nn.Conv1d(3, 4, 5, stride=2, padding=1, padding_mode="circular"),
    "kronecker": lambda: KroneckerLinear(24, 30, 3),
}

MODES = {
    f"{mode}, {moments}, order {order}, {cap}": MomentSharpCallback(cap, mode, order, moments).options
    for mode in ("rescale", "penalty")
    for moments in ("hutchinson", "exact")
    for order, cap in ((1, 0.2), (2, 0.2), (3, 0.2), (3, "initial"))
} | {
    f"Ky Fan, {certificate}": KyFanCertificateCallback((1, 3), certificate=certificate).options
    for certificate in ("tightest", "majorization")
}
DEFAULT_MODES = [name for name in MODES if "order 3, 0.2" in name or "Ky Fan" in name]
RESCALE, PENALTY = (f"{mode}, hutchinson, order 3, 0.2" for mode in ("rescale", "penalty"))


@pytest.fixture(autouse=True)
def use_accelerator_route(monkeypatch):
    monkeypatch.setattr(devices, "is_launch_bound", lambda device: True)


class Step:
    """One mode on one bucket of two layers. It is its own cap table."""

    def __init__(self, options, create_layer, dtype=None):
        model = nn.Sequential(create_layer(), create_layer())
        (self.bucket,) = create_buckets(select_layers(model.to(dtype) if dtype else model).layers)
        self.options, self.factors = options, self.bucket.stack()
        self.state = BucketState.stack(self.bucket, [LayerState(), LayerState()])
        self.is_initial = getattr(options, "max_norm", None) == "initial"
        self.caps = self.bucket.operator.bound(self.factors) if self.is_initial else torch.full((2,), 0.2).double()

    def get_tensor(self, bucket):
        return self.caps

    def get_initial_mask(self, bucket):
        return [self.is_initial] * 2

    @torch.no_grad()
    def run(self):
        """The scalars by tag, and the new weights or the gradients."""
        if getattr(self.options, "mode", None) == "rescale":
            norms, _ = MomentRescale(self, self.options).project_(self.bucket, self.factors, self.state)
            return {"estimate": norms}, self.factors
        penalty = MomentPenalty(self, self.options) if hasattr(self.options, "mode") else KyFanPenalty(self.options)
        scalars, gradients = penalty.compute_gradients(self.bucket, self.factors, self.state)
        return scalars, (gradients.materialize(),) if isinstance(gradients, LowRankProduct) else gradients

    def perturb_weights(self, seed, size=0.02):
        generator = torch.Generator().manual_seed(seed)
        for factor in self.factors:
            noise = torch.randn(factor.shape, dtype=factor.dtype, generator=generator)
            factor.add_(noise * (size * factor.std())).mul_(1 + size)


@pytest.mark.parametrize("layer", LAYERS)
@pytest.mark.parametrize("mode", MODES)
def test_replay_equals_eager(mode, layer):
    eager = Step(MODES[mode], LAYERS[layer])
    replayed = copy.deepcopy(eager)
    for step in (replayed, eager, eager):
        step.run()
    before = describe_state(replayed.state)
    graph = capture(replayed.run)
    assert describe_state(replayed.state) == before
    for seed in range(2):
        for step in (eager, replayed):
            step.perturb_weights(seed)
            step.caps.mul_(0.9)
        assert_close(graph.replay(), eager.run(), rtol=0, atol=0)
    assert all(tensor.any() for tensor in graph.result[1])


@pytest.mark.parametrize("layer", LAYERS)
@pytest.mark.parametrize("mode", [name for name in DEFAULT_MODES if "Ky Fan" not in name])
def test_step_copies_nothing_from_the_host(mode, layer):
    step = Step(MODES[mode], LAYERS[layer])
    step.factors, step.caps = tuple(factor.to("meta") for factor in step.factors), step.caps.to("meta")
    step.run()
    capture(step.run)


@pytest.mark.parametrize("layer", ["small", "tracked", "kronecker"])
@pytest.mark.parametrize("mode", DEFAULT_MODES)
def test_stored_state_resumes_exactly_after_inference_mode(mode, layer):
    step = Step(MODES[mode], LAYERS[layer])
    step.run()
    resumed = copy.deepcopy(step)
    with torch.inference_mode():
        resumed.state = BucketState.stack(step.bucket, list(step.state.split(step.bucket.signature).values()))
    assert_close(resumed.run(), step.run(), rtol=0, atol=0)


@pytest.mark.parametrize("is_launch_bound", [False, True])
@pytest.mark.parametrize(("value", "finite_step_count"), [(math.nan, 0), (math.nan, 1), (math.inf, 1)])
@pytest.mark.parametrize("layer", ["small", "tracked", "convolution", "grouped", "kronecker"])
@pytest.mark.parametrize("mode", [*DEFAULT_MODES, "rescale, hutchinson, order 3, initial"])
def test_non_finite_layer_is_flagged_and_isolated(mode, layer, value, finite_step_count, is_launch_bound, monkeypatch):
    monkeypatch.setattr(devices, "is_launch_bound", lambda device: is_launch_bound)
    step = Step(MODES[mode], LAYERS[layer])
    finite = copy.deepcopy(step)
    for _ in range(finite_step_count):
        step.run(), finite.run()
    step.factors[0].view(-1)[1] = value
    before = [factor[0].clone() for factor in step.factors]
    (scalars, tensors), (expected_scalars, expected_tensors) = step.run(), finite.run()
    assert not any(values[0].isfinite() for values in scalars.values())
    assert_close([factor[0] for factor in step.factors], before, rtol=0, atol=0, equal_nan=True)
    assert "rescale" in mode or not any(gradient[0].any() for gradient in tensors)
    assert_close(
        [x[1] for x in (*scalars.values(), *tensors)], [x[1] for x in (*expected_scalars.values(), *expected_tensors)]
    )
    step.factors[0].view(-1)[1] = 0
    assert all(values.isfinite().all() for values in step.run()[0].values())


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32, torch.float64])
@pytest.mark.parametrize("layer", ["small", "kronecker"])
def test_layer_under_its_threshold_is_unchanged(layer, dtype):
    rescale, penalty = (Step(MODES[mode], LAYERS[layer], dtype) for mode in (RESCALE, PENALTY))
    rescale.caps[0] = penalty.caps[0] = 100
    before = [factor.clone() for factor in rescale.factors]
    rescale.run()
    for old, new, gradient in zip(before, capture(rescale.run).result[1], penalty.run()[1], strict=True):
        assert torch.equal(new, new.to(dtype))
        assert [torch.equal(*pair) for pair in zip(old, new, strict=True)] == [True, False]
        assert [bool(rows.any()) for rows in gradient] == [False, True]


@pytest.mark.parametrize("is_launch_bound", [False, True])
@pytest.mark.parametrize("layer", ["small", "convolution", "kronecker"])
def test_inactive_penalty_has_zero_gradients(layer, is_launch_bound, monkeypatch):
    monkeypatch.setattr(devices, "is_launch_bound", lambda device: is_launch_bound)
    step = Step(MODES[PENALTY], LAYERS[layer])
    step.caps.fill_(100)
    assert_close(step.run()[1], tuple(map(torch.zeros_like, step.factors)), rtol=0, atol=0)


@pytest.mark.parametrize(
    ("mode", "max_count"),
    [(RESCALE, 102), (PENALTY, 147), ("Ky Fan, tightest", 63)],
    ids=["rescale", "penalty", "Ky Fan"],
)
@pytest.mark.parametrize("layer", ["tracked", "convolution"])
def test_operation_count_of_a_bucket(layer, mode, max_count):
    step = Step(MODES[mode], LAYERS[layer])
    step.run()
    assert len(capture(step.run).calls) <= max_count


@pytest.mark.parametrize("order", [1, 2, 3])
@pytest.mark.parametrize("layer", ["small", "complex", "grouped", "circular", "kronecker"])
def test_exact_penalty_gradient_matches_finite_difference(layer, order):
    step = Step(MODES[f"penalty, exact, order {order}, 0.2"], LAYERS[layer])
    weights = [factor.to(torch.promote_types(factor.dtype, torch.float64)) for factor in step.factors]
    directions = list(map(torch.randn_like, weights))

    def run_at(offset):
        step.factors = tuple(x + offset * direction for x, direction in zip(weights, directions, strict=True))
        return step.run()

    expected = (run_at(1e-7)[0]["penalty"] - run_at(-1e-7)[0]["penalty"]).sum() / 2e-7
    actual = sum((x.conj() * direction).real.sum() for x, direction in zip(run_at(0)[1], directions, strict=True))
    assert_close(actual, expected, rtol=1e-5, atol=0)


def test_initial_cap_keeps_moment_bound_at_its_first_value():
    step = Step(MODES["rescale, hutchinson, order 3, initial"], LAYERS["tracked"])

    def compute_bound():
        squares = torch.linalg.svdvals(step.factors[0].double()).square()
        return moment_bound(torch.stack([squares.pow(k).sum(1) for k in (1, 2, 3)], 1), 40)

    expected = compute_bound()
    for seed in range(5):
        step.run()
        assert_close(compute_bound(), expected, rtol=1e-5, atol=0)
        step.perturb_weights(seed)


@pytest.mark.parametrize("dtype", [torch.float32, torch.complex64])
@pytest.mark.parametrize(("size", "tolerance"), [(48, 0.002), (160, 0.015)])
@pytest.mark.parametrize("start", [nn.init.xavier_normal_, nn.init.orthogonal_, nn.init.zeros_])
def test_tracked_values_follow_svd_while_the_penalty_flattens_them(start, size, tolerance, dtype):
    # One power step a call lags a flat spectrum by 1.1%, with or without decompositions.
    step = Step(KyFanCertificateCallback((1, 8, 32)).options, lambda: nn.Linear(200, size, dtype=dtype))
    (weights,) = step.factors
    for matrix in weights:
        matrix.copy_(start(torch.empty(matrix.shape)))
    for index in range(120):
        scalars, (gradient,) = step.run()
        if index >= 60:
            expected = torch.linalg.svdvals(weights.to(torch.complex128)).cumsum(1)[:, [0, 7, 31]]
            ratios = torch.stack([scalars[f"estimate_{k}"] for k in (1, 8, 32)], 1) / expected
            assert 1 - tolerance <= ratios.min() <= ratios.max() <= 1.001
        weights.sub_(gradient).add_(torch.randn_like(weights), alpha=2e-4 * (start is not nn.init.zeros_ or index < 9))


def test_tracked_convolution_norm_follows_symbol():
    step = Step(MODES["Ky Fan, tightest"], LAYERS["convolution"])
    for seed in range(30):
        step.perturb_weights(seed)
        symbols = torch.fft.fft2(step.factors[0].double(), (4, 4)).permute(0, 3, 4, 1, 2)
        expected = torch.linalg.svdvals(symbols).flatten(1).amax(1)
        assert_close(step.run()[0]["estimate_3"], 3 * expected, rtol=2e-3, atol=0)


@pytest.mark.parametrize("scale", [1e-15, 1e15])
@pytest.mark.parametrize("size", [10, 40])
def test_tracker_converges_after_weights_are_replaced(size, scale):
    tracker = SubspaceTracker({}, torch.Generator)
    tracker.project(torch.randn(1, size, 50), 3, 0)
    matrices = scale * torch.randn(1, size, 50)
    for _ in range(100):
        basis, image = tracker.project(matrices, 3, 0)
        assert torch.linalg.matrix_norm(basis, 2) <= 1 + 1e-5
    expected = torch.linalg.svdvals(matrices.double())[:, :3]
    assert_close(image.double().norm(dim=2).topk(3).values, expected, rtol=1e-4, atol=0)


@pytest.mark.parametrize("certificate", ["tightest", "majorization"])
def test_kronecker_estimates_match_the_logged_certificates(certificate, monkeypatch):
    step = Step(MODES[f"Ky Fan, {certificate}"], LAYERS["kronecker"])
    for seed in range(5):
        step.perturb_weights(seed)
        scalars, gradients = step.run()
    logged = KyFanPenalty(step.options).compute_logged_scalars(step.bucket, step.factors, scalars)
    assert list(scalars) == ["estimate_1", "estimate_3", "penalty"]
    assert list(logged) == ["certificate_1", "certificate_3", "penalty"]
    certificates = torch.stack([logged["certificate_1"], logged["certificate_3"]], 1)
    assert (compute_exact_ky_fan(*step.factors, (1, 3)) <= certificates).all()
    assert (certificates <= ky_fan_certificate(*step.factors, (1, 3), "majorization") * (1 + 1e-9)).all()
    assert_close(list(scalars.values()), list(logged.values()), rtol=1e-5, atol=0)
    monkeypatch.setattr(devices, "is_launch_bound", lambda device: False)
    for actual, expected in zip(gradients, step.run()[1], strict=True):
        assert (actual - expected).norm() < 1e-4 * expected.norm()
