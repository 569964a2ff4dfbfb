"""The random numbers of a capturable step, stochastic rounding, and the simulated capture that checks them."""

import pytest
import torch
from scipy import stats

from lightning_spectral.control.bucket_state import BucketState
from lightning_spectral.control.rounding import round_stochastically_
from lightning_spectral.functional.linalg.counter_rng import CounterRng
from tests.capture import CaptureError, capture, describe_state

CPU = torch.device("cpu")
HALF_DTYPES = [torch.bfloat16, torch.float16]

UNCAPTURABLE = {
    "item": lambda x: x.sum().item(),
    "bool": lambda x: bool(x.any()),
    "tolist": lambda x: x.tolist(),
    "to the host": lambda x: x.to("cpu"),
    "mask": lambda x: x[x > 0],
    "list index": lambda x: x[[0, 1]],
    "new_tensor": lambda x: x.new_tensor([1.0]),
    "generator": torch.rand_like,
    "eigvalsh": torch.linalg.eigvalsh,
    "svdvals": torch.linalg.svdvals,
    "qr": torch.linalg.qr,
    "cholesky": torch.linalg.cholesky,
    "inv": torch.linalg.inv,
}


@pytest.mark.parametrize("name", UNCAPTURABLE)
def test_capture_rejects_uncapturable_operation(name):
    matrix = torch.eye(3)
    with pytest.raises(CaptureError):
        capture(lambda: UNCAPTURABLE[name](matrix))


def test_replay_reads_new_tensor_values_and_keeps_python_values():
    matrix, scales = torch.eye(3), [2.0]
    graph = capture(lambda: (matrix @ matrix[0]).mul_(scales[0]))
    matrix.fill_(1)
    scales[0] = 5.0
    assert graph.replay().tolist() == [6.0] * 3


@pytest.mark.parametrize("start", [0, 2**30])
def test_signs_are_uncorrelated_over_entries_and_draws(start):
    rng = CounterRng("layer", start, CPU)
    signs = torch.stack([rng.draw_signs([512], torch.float64) for _ in range(512)])
    assert signs.abs().eq(1).all()
    assert signs.mean().abs() < 4 / 512
    # The Marchenko-Pastur edge, and normal correlations between draws.
    assert torch.linalg.matrix_norm(signs, 2) < 1.05 * 2 * 512**0.5
    for rows in (signs, signs.T):
        correlations = (rows @ rows.T / 512**0.5)[~torch.eye(512, dtype=torch.bool)]
        assert correlations.std() == pytest.approx(1, abs=0.03)
    assert (signs @ signs.T / 512**0.5).fill_diagonal_(0).abs().max() < 5.5


def test_high_bits_of_consecutive_draws_are_jointly_uniform():
    rng = CounterRng("layer", 0, CPU)
    digits = torch.stack([(rng.draw_integers([200]) >> 29) + 4 for _ in range(600)]).view(200, 3, 200)
    cells = 64 * digits[:, 0] + 8 * digits[:, 1] + digits[:, 2]
    assert stats.chisquare(cells.flatten().bincount(minlength=512).numpy()).pvalue > 1e-3


def test_draws_depend_only_on_name_and_stored_counter():
    state, global_state = BucketState(["a"], [{}]), torch.get_rng_state()
    first = state.get_rng(CPU).draw_integers([8])
    state.create_generator()
    resumed = BucketState(["a"], rng_counter=state.split("")["a"].rng_counter)
    assert resumed.rng_counter == 2
    assert torch.equal(state.get_rng(CPU).draw_integers([8]), resumed.get_rng(CPU).draw_integers([8]))
    assert state.create_generator().initial_seed() == resumed.create_generator().initial_seed()
    assert not torch.equal(first, BucketState(["b"]).get_rng(CPU).draw_integers([8]))
    assert torch.equal(global_state, torch.get_rng_state())


@pytest.mark.parametrize("dtype", HALF_DTYPES)
def test_rounding_is_unbiased_and_picks_a_neighbor(dtype):
    values, state = torch.randn(2, 10, 30) * torch.logspace(-8, 3, 30), BucketState(["a"])
    samples = values.expand(2000, -1, -1, -1).clone()
    for sample in samples:
        round_stochastically_((sample,), dtype, state)
    nearest = values.to(dtype)
    other = nearest.nextafter(torch.full_like(nearest, torch.inf).copysign(values - nearest).to(dtype))
    assert ((samples == nearest) | (samples == other)).all()
    errors = (samples.double().mean(0) - values) / (other.double() - nearest).abs()
    assert errors.square().mean().sqrt() < 0.5 / 2000**0.5
    assert errors.abs().max() < 0.08


@pytest.mark.parametrize("dtype", HALF_DTYPES)
def test_rounding_keeps_every_representable_value(dtype):
    stored = torch.arange(-(2**15), 2**15).to(torch.int16).view(dtype).view(1, 256, 256)
    round_stochastically_((values := stored.float(),), dtype, BucketState(["a"]))
    assert torch.equal(values.isnan(), stored.isnan())
    assert torch.equal(values.to(dtype).view(torch.int16)[~stored.isnan()], stored.view(torch.int16)[~stored.isnan()])
    cuda_nan = torch.full((1, 4, 4), 2**31 - 1, dtype=torch.int32).view(torch.float32)
    round_stochastically_((cuda_nan,), dtype, BucketState(["a"]))
    assert cuda_nan.isnan().all()


@pytest.mark.parametrize("dtype", HALF_DTYPES)
def test_replayed_rounding_equals_eager(dtype):
    values = torch.randn(2, 5, 4, 3)
    (actual, state), (expected, eager_state) = ((values.clone(), BucketState(["a"])) for _ in range(2))
    round_stochastically_((actual,), dtype, state)
    before = describe_state(state)
    graph = capture(lambda: round_stochastically_((actual,), dtype, state))
    assert describe_state(state) == before
    actual.copy_(values)
    graph.replay()
    for _ in range(3):
        round_stochastically_((expected.copy_(values),), dtype, eager_state)
    assert torch.equal(actual, expected)
