"""The audit callback's report of a divergence, its audits after spikes, and its per-layer tags."""

import copy
import itertools
import math

import pytest
import torch
from torch import nn
from torch.nn.utils import parametrizations
from torch.utils.data import DataLoader

from benchmarks.divergence.runs import FAULTS, NETWORKS, OPTIMIZERS, Run, RunModule
from lightning_spectral import KroneckerLinear, MomentSharpCallback, TrueNormAuditCallback
from lightning_spectral.analysis.stability_monitor import AuditRateLimiter
from tests.test_audit_callback import NORM_TAG, compute_gradient_norm, create_scaler_settings, fit_and_collect_logs
from tests.training import (
    BatchEndRecorder,
    Regression,
    compute_jacobian_norm,
    compute_matrix_norm,
    create_loader,
    create_trainer,
)


def fit_and_get_divergence(module, step_count, *callbacks, data=None, **settings):
    callback = TrueNormAuditCallback()
    create_trainer(*callbacks, callback, max_steps=step_count, max_epochs=-1, **settings).fit(module, data)
    return callback.divergence


def get_layer_names(report):
    return [layer.name for layer in report.layers]


class Mutated(Regression):
    """Calls ``mutate(net, step)`` before each batch."""

    def __init__(self, mutate, *arguments, **settings):
        super().__init__(*arguments, **settings)
        self.mutate = mutate

    @torch.no_grad()
    def on_train_batch_start(self, *_):
        self.mutate(self.net, self.global_step)


@pytest.mark.parametrize(("index", "case"), list(enumerate(itertools.product(FAULTS, NETWORKS))), ids=str)
def test_default_settings_name_faulty_layer(index, case, capsys):
    fault, network = case
    module = RunModule(Run(network, list(OPTIMIZERS)[index % 2], index, fault, 2 * index + 1, fault_step=10))
    report = fit_and_get_divergence(module, 60 if fault in FAULTS[:3] else 14)
    assert report.layers[0].name == module.layer_name
    assert 10 <= report.layers[0].step <= report.step
    assert capsys.readouterr().out.count(f"{report}\n") == 1


@pytest.mark.parametrize(
    "run",
    [
        Run("mlp", "sgd", warmup_steps=100),
        Run("mlp", "adam", init_scale=0.05),
        Run("mlp", "adam", outlier_period=20),
        Run("resnet", "adam", lr_factor=10, warmup_steps=30),
        Run("transformer", "adam", lr_factor=5),
    ],
)
def test_healthy_run_is_not_reported(run, capsys):
    module = RunModule(run)
    assert fit_and_get_divergence(module, 150) is None
    assert sum(module.losses[-10:]) < 0.6 * sum(module.losses[:10])
    assert not capsys.readouterr().out


def test_growth_that_fits_large_targets_is_not_reported():
    model = Regression(nn.Linear(12, 6), 0.05, torch.optim.SGD)
    batches = [(x, 1e4 * x[:, :6]) for x, _ in create_loader()]
    assert fit_and_get_divergence(model, 60, data=DataLoader(batches, None)) is None
    assert compute_matrix_norm(model.net.weight) > 1000


@pytest.mark.parametrize("fused", [False, True])
def test_loss_scaler_overflows_cause_no_report_and_no_audit(fused):
    model = Regression(optimizer=lambda parameters, lr: torch.optim.Adam(parameters, lr, fused=fused))
    points = fit_and_collect_logs(model, TrueNormAuditCallback(), max_epochs=6, **create_scaler_settings(2.0**45))
    assert 25 < points["audit/optimizer/gradient_overflows"][48] < 40
    assert set(points["audit/diverged"].values()) == {0}
    assert list(points[NORM_TAG]) == [0, 48]


def test_overflow_that_no_loss_scale_removes_is_reported():
    module = RunModule(Run("mlp", fault="NaN gradient", layer_index=2, fault_step=5))
    report = fit_and_get_divergence(module, 30, **create_scaler_settings(2.0**8))
    assert all(parameter.isfinite().all() for parameter in module.parameters())
    assert (report.step, get_layer_names(report)) == (5, [module.layer_name])


@pytest.mark.parametrize(
    "settings", [{"gradient_clip_val": 1.0}, {"accumulate_grad_batches": 2}, {"log_every_n_steps": 0}]
)
@pytest.mark.parametrize("fault_step", [0, 5])
@pytest.mark.parametrize("fault", ["NaN gradient", "NaN weight"])
def test_origin_of_nan_is_named(fault, fault_step, settings):
    module = RunModule(Run("mlp", fault=fault, layer_index=1, fault_step=fault_step))
    assert get_layer_names(fit_and_get_divergence(module, 8, **settings)) == [module.layer_name]


def test_nan_batch_blames_no_layer():
    batches = list(create_loader())
    batches[5][0].fill_(math.nan)
    report = fit_and_get_divergence(Regression(), 8, data=DataLoader(batches, None))
    assert (report.step, report.layers) == (6, [])
    assert "check that batch" in str(report)


def test_report_orders_layers_by_onset_and_gives_their_norms():
    def mutate(net, step):
        net[1].weight *= 1.2 if step >= 20 else 1
        net[2].parametrizations.weight.original0 *= 1000 if step == 30 else 1

    layers = nn.Linear(12, 8), nn.LayerNorm(8), parametrizations.weight_norm(nn.Linear(8, 6))
    report = fit_and_get_divergence(Mutated(mutate, nn.Sequential(*layers), 0.0), 40, data=create_loader())
    first, second = report.layers
    assert [(x.name, x.step) for x in report.layers] == [("net.1", 23), ("net.2", 30)]
    assert (first.initial_norm, first.norm) == pytest.approx((8**0.5, 8**0.5 * 1.2**11), rel=1e-5)
    assert second.parameter == "parametrizations.weight.original0"


def test_fast_growth_that_deactivates_units_is_reported():
    def mutate(net, step):
        net[0].bias -= 2 if 20 <= step < 25 else 0

    model = Mutated(mutate, nn.Sequential(nn.Linear(12, 8), nn.ReLU(), nn.Linear(8, 6)), 0.0)
    data = DataLoader([(x, y / 5) for x, y in create_loader()], None)
    assert get_layer_names(fit_and_get_divergence(model, 50, data=data)) == ["net.0"]


def test_earlier_healthy_growth_is_not_blamed():
    def mutate(net, step):
        net[0].weight *= 1.05 if step < 30 else 1
        net[2].weight *= 2 if step >= 100 else 1

    assert get_layer_names(fit_and_get_divergence(Mutated(mutate, lr=0.0), 110, data=create_loader())) == ["net.2"]


def test_layer_of_second_raw_optimizer_is_named():
    class TwoOptimizers(Regression):
        def training_step(self, batch):
            for optimizer in self.optimizers(use_pl_optimizer=False):
                self.zero_grad()
                self.manual_backward(super().training_step(batch))
                optimizer.step()

        def configure_optimizers(self):
            return [torch.optim.SGD(self.net[index].parameters(), lr) for index, lr in ((0, 1e-3), (2, 5.0))]

    model, callback = TwoOptimizers(), TrueNormAuditCallback()
    model.automatic_optimization = False
    create_trainer(callback, max_epochs=2).fit(model, create_loader())
    assert callback.divergence.layers[0].name == "net.2"


@pytest.mark.parametrize("fault", [None, "learning rate", "NaN weight"])
def test_report_is_printed_and_attached_when_training_step_raises(fault, capsys):
    class Raising(RunModule):
        def training_step(self, batch):
            if not (loss := super().training_step(batch)) < 20 or self.global_step == 30:
                raise ArithmeticError("invalid loss")
            return loss

    module, callback = Raising(Run("mlp", fault=fault, layer_index=1, fault_step=10)), TrueNormAuditCallback()
    with pytest.raises(ArithmeticError) as error:
        create_trainer(callback).fit(module)
    output, notes = capsys.readouterr().out, getattr(error.value, "__notes__", [])
    if fault is None:
        assert (callback.divergence, output, notes) == (None, "", [])
    else:
        assert callback.divergence.layers[0].name == module.layer_name
        assert notes == [output.rstrip()] == [str(callback.divergence)]


def test_report_appears_when_cap_raises_on_nan():
    module, callback = RunModule(Run("mlp", fault="NaN gradient", layer_index=2, fault_step=4)), TrueNormAuditCallback()
    with pytest.raises(Exception, match="NaN"):
        create_trainer(callback, MomentSharpCallback(2.0), max_steps=10).fit(module)
    assert get_layer_names(callback.divergence) == [module.layer_name]


def test_divergence_triggers_audit_and_can_be_monitored():
    def mutate(net, step):
        net[2].weight *= 1000 if step == 10 else 1

    points = fit_and_collect_logs(Mutated(mutate), TrueNormAuditCallback(), max_epochs=3, log_every_n_steps=4)
    assert points["audit/diverged"] == {0: 0, 4: 0, 8: 0, 12: 1, 16: 1, 20: 1, 24: 1}
    assert points["audit/net.2/spectral_norm"][12] > 500 * points["audit/net.2/spectral_norm"][0]


def test_spikes_trigger_audits_with_backoff():
    class Spiking(Regression):
        def training_step(self, batch):
            return super().training_step(batch) * (50 if self.global_step >= 12 and self.global_step % 4 == 0 else 1)

    points = fit_and_collect_logs(Spiking(lr=0.0), TrueNormAuditCallback(80), max_epochs=9)
    assert list(points[NORM_TAG]) == [0, 13, 21, 37, 69, 72]
    assert set(points["audit/diverged"].values()) == {0}


def test_rate_limit_reaches_period_and_resets_after_quiet_period():
    limiter, steps = AuditRateLimiter(1000), [*range(0, 4000, 50), *range(6000, 6400, 50)]
    assert list(filter(limiter.request_audit, steps)) == [0, 100, 300, 700, 1500, 2500, 3500, 6000, 6100, 6300]


def test_layer_gradient_norms_match_autograd():
    attention = nn.TransformerEncoderLayer(8, 2, 8, dropout=0.0)
    model = Regression(nn.Sequential(nn.Linear(12, 8), attention, KroneckerLinear(8, 6, bias=False)), 0.0)
    weights = {
        "net.0": [model.net[0].weight],
        "net.1.self_attn.in_proj_weight": [attention.self_attn.in_proj_weight],
        "net.2": list(model.net[2].parameters()),
    }
    batch = next(iter(create_loader()))
    points = fit_and_collect_logs(model, TrueNormAuditCallback(), max_steps=1)
    for name, parameters in weights.items():
        expected = compute_gradient_norm(model.training_step(batch), parameters)
        assert points[f"audit/{name}/gradient_norm"] == pytest.approx({1: expected}, rel=1e-5)


@pytest.mark.parametrize("dtype", [torch.float32, torch.complex64])
def test_update_norms_match_difference_of_layers(dtype):
    def get_matrices(model):
        with torch.no_grad():
            return [layer(torch.eye(layer.in_features, dtype=dtype)) for layer in model.net]

    layers = nn.Linear(12, 16, False, dtype=dtype), KroneckerLinear(16, 6, bias=False, dtype=dtype)
    model, recorder = Regression(nn.Sequential(*layers)), BatchEndRecorder(get_matrices)
    initial = get_matrices(model)
    points = fit_and_collect_logs(model, TrueNormAuditCallback(4), recorder, data=create_loader(dtype=dtype))
    matrices = {0: initial, 4: recorder.values[3], 8: recorder.values[7]}
    for index in range(2):
        expected = {step: compute_matrix_norm(matrices[step][index] - matrices[step - 4][index]) for step in (4, 8)}
        assert points[f"audit/net.{index}/update_norm_estimate"] == pytest.approx(expected, rel=1e-3)


def test_update_norm_of_convolution_is_operator_norm_and_unchanged_layer_has_zero():
    def mutate(net, step):
        net[0].weight += change.weight

    change = nn.Conv1d(2, 2, 3, padding=1)
    model = Mutated(mutate, nn.Sequential(copy.deepcopy(change), nn.Conv1d(2, 2, 3, padding=1)), 0.0)
    points = fit_and_collect_logs(model, TrueNormAuditCallback(), data=create_loader((2, 5), (2, 5), batches=1))
    expected = compute_jacobian_norm(change, (2, 200))
    assert points["audit/net.0/update_norm_estimate"] == pytest.approx({1: expected}, rel=1e-3)
    assert points["audit/net.1/update_norm_estimate"] == {1: 0}


def test_stored_state_of_version_1_opens_whole():
    gradients = {0: {"recent": [1.0, 2.0], "spikes": 3, "overflows": 4}}
    state, callback = {"version": 1, "gradients": gradients, "raw_steps": 5}, TrueNormAuditCallback()
    callback.load_state_dict(copy.deepcopy(state))
    assert callback.state_dict() == state
