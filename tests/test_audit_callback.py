import copy
import csv
import math
import re
import statistics
from collections import OrderedDict
from pathlib import Path

import pytest
import pytorch_lightning
import torch
from lightning.pytorch.callbacks import EarlyStopping, ModelCheckpoint, WeightAveraging
from lightning.pytorch.loggers import CSVLogger, Logger, TensorBoardLogger
from lightning.pytorch.plugins import MixedPrecision
from lightning.pytorch.tuner import Tuner
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from tensorboard.plugins.custom_scalar.layout_pb2 import Layout
from torch import nn
from torch.nn.utils import parametrizations

from benchmarks.scaling import CallCounter
from lightning_spectral import (
    KroneckerLinear,
    KyFanCertificateCallback,
    MomentSharpCallback,
    TrueNormAuditCallback,
    audit,
)
from lightning_spectral.analysis import training_audit as audit_module
from tests.training import BatchEndRecorder, Regression, compute_matrix_norm, create_loader, create_trainer

NORM_TAG, GRADIENT_TAG = "audit/net.0/spectral_norm", "audit/optimizer/gradient_norm"


class RecordingLogger(Logger):
    name, version = "curves", 0

    def __init__(self):
        super().__init__()
        self.points = {}

    def log_metrics(self, metrics, step=None):
        for tag, value in metrics.items():
            self.points.setdefault(tag, {})[step] = value

    def log_hyperparams(self, *_):
        pass


def fit_and_collect_logs(model, *callbacks, data=None, **settings):
    logger = RecordingLogger()
    create_trainer(*callbacks, **{"logger": logger, "log_every_n_steps": 1, **settings}).fit(
        model, data or create_loader()
    )
    return logger.points


def compute_first_layer_norm(model):
    return compute_matrix_norm(model.net[0].weight)


def compute_gradient_norm(loss, parameters):
    return float(torch.cat([part.flatten() for part in torch.autograd.grad(loss, list(parameters))]).norm())


def test_audits_are_logged_at_optimizer_steps_under_accumulation():
    model, recorder = Regression(), BatchEndRecorder(compute_first_layer_norm)
    start = compute_first_layer_norm(model)
    settings = {"accumulate_grad_batches": 2, "max_epochs": 2, "log_every_n_steps": 5}
    points = fit_and_collect_logs(model, TrueNormAuditCallback(3), recorder, **settings)
    assert points[NORM_TAG] == pytest.approx({0: start} | {step: recorder.values[2 * step - 1] for step in (3, 6, 8)})
    assert list(points[GRADIENT_TAG]) == [3, 5, 6, 8]
    assert points["audit/max_spectral_norm"][8] == max(points[NORM_TAG][8], points["audit/net.2/spectral_norm"][8])


def test_audit_leaves_weights_and_rng_state_unchanged():
    def fit(*callbacks):
        torch.manual_seed(0)
        hidden = [parametrizations.spectral_norm(nn.Linear(12, 16)), nn.BatchNorm1d(16), nn.Dropout()]
        model = Regression(nn.Sequential(*hidden, KroneckerLinear(16, 6)))
        create_trainer(*callbacks).fit(model, create_loader())
        return model.state_dict() | {"stream": torch.get_rng_state()}

    audited = fit(TrueNormAuditCallback(2), TrueNormAuditCallback(8, lipschitz_input_shape=[1, 12]))
    torch.testing.assert_close(audited, fit(), rtol=0, atol=0)


@pytest.mark.parametrize("order", [1, -1])
def test_audit_measures_capped_weights_in_either_callback_order(order):
    callbacks = [TrueNormAuditCallback(1), MomentSharpCallback({"net.0": 0.5}, certify_every=1)][::order]
    points = fit_and_collect_logs(Regression(lr=0.1), *callbacks)
    assert len(points[NORM_TAG]) == 9
    assert all(0.45 < norm <= 0.5 for norm in points[NORM_TAG].values())
    assert set(points["audit/net.0/cap"].values()) == {0.5}
    assert points["audit/max_norm_over_cap"][8] == 2 * points[NORM_TAG][8]
    assert "audit/net.2/cap" not in points


@pytest.mark.parametrize("capped", [False, True])
def test_last_report_matches_final_weights(capped):
    model, callback = Regression(), TrueNormAuditCallback()
    points = fit_and_collect_logs(model, callback, *[MomentSharpCallback(0.9)] * capped, WeightAveraging())
    assert (
        callback.report["net.0"].norm
        == points[NORM_TAG][8]
        == pytest.approx(compute_first_layer_norm(model), rel=1e-12)
    )
    assert callback.report["net.0"].ky_fan == audit(model)["net.0"].ky_fan


@pytest.mark.parametrize("validates", [False, True])
def test_monitored_metrics_are_current_from_first_epoch(tmp_path, validates):
    model, recorder = Regression(), BatchEndRecorder(compute_first_layer_norm)
    early_stopping, checkpoint_callback = (
        EarlyStopping(NORM_TAG, patience=2),
        ModelCheckpoint(tmp_path, monitor=NORM_TAG, save_top_k=-1),
    )
    trainer = create_trainer(
        early_stopping, checkpoint_callback, TrueNormAuditCallback(), recorder, max_epochs=9, enable_checkpointing=True
    )
    trainer.fit(model, create_loader(), create_loader(batches=1) if validates else None)
    assert [float(score) for score in checkpoint_callback.best_k_models.values()] == pytest.approx(
        recorder.values[7::8]
    )
    assert float(early_stopping.best_score) == pytest.approx(recorder.values[7])
    assert trainer.current_epoch == 3


def test_plateau_scheduler_can_monitor_audit_tag():
    class Scheduled(Regression):
        def configure_optimizers(self):
            optimizer = super().configure_optimizers()
            self.plateau = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer)
            return {"optimizer": optimizer, "lr_scheduler": {"scheduler": self.plateau, "monitor": NORM_TAG}}

    model = Scheduled()
    create_trainer(TrueNormAuditCallback()).fit(model, create_loader())
    assert model.plateau.best == pytest.approx(compute_first_layer_norm(model))


def test_unchanged_weights_are_measured_once(monkeypatch):
    measured, measure = [], audit_module.measure_bucket
    monkeypatch.setattr(
        audit_module, "measure_bucket", lambda bucket, *rest: measured.extend(bucket.names) or measure(bucket, *rest)
    )
    model = Regression()
    model.net[0].requires_grad_(False)
    points = fit_and_collect_logs(model, TrueNormAuditCallback(4, include="*"))
    assert sorted(measured) == ["net.0", "net.2", "net.2", "net.2"]
    assert list(points[NORM_TAG]) == [0, 4, 8]


def test_frozen_and_lazy_layers_are_audited_once_trained():
    class UnfreezingByEpoch(Regression):
        def on_train_epoch_start(self):
            self.net[1].requires_grad_(self.current_epoch > 0)

    frozen = [nn.Linear(5, 5).requires_grad_(False), nn.Linear(5, 6).requires_grad_(False)]
    callback = TrueNormAuditCallback(8)
    points = fit_and_collect_logs(UnfreezingByEpoch(nn.Sequential(nn.LazyLinear(5), *frozen)), callback, max_epochs=2)
    assert list(points[NORM_TAG]) == [8, 16]
    assert list(points["audit/net.1/spectral_norm"]) == [16]
    assert callback.report.left_out == {"net.2": "it is not being trained"}


def test_non_finite_weight_is_logged_and_fit_continues(tmp_path):
    class InfiniteWeightRegression(Regression):
        def on_train_batch_start(self, batch, index):
            if index == 3:
                self.net[0].weight.data[0, 0] = math.inf

    logger = RecordingLogger()
    callback = TrueNormAuditCallback(2, lipschitz_input_shape=(1, 12))
    create_trainer(callback, logger=[logger, TensorBoardLogger(tmp_path)], max_steps=5).fit(
        InfiniteWeightRegression(), create_loader()
    )
    for tag in (NORM_TAG, "audit/max_spectral_norm", "audit/lipschitz_bound"):
        assert [step for step, value in logger.points[tag].items() if math.isnan(value)] == [4, 5]
    assert logger.points["audit/non_finite_layers"][2] == 0
    assert logger.points["audit/non_finite_layers"][5] > 0


def test_lipschitz_bound_is_logged():
    model = Regression()
    logged = fit_and_collect_logs(model, TrueNormAuditCallback(lipschitz_input_shape=[1, 12]))["audit/lipschitz_bound"][
        8
    ]
    # ECLipsE-Fast for two layers.
    first, second = (model.net[index].weight.detach().double() for index in (0, 2))
    inverse = torch.linalg.inv(2 * torch.eye(len(first)) - first @ first.T / compute_first_layer_norm(model) ** 2)
    expected = compute_first_layer_norm(model) * compute_matrix_norm(second @ inverse @ second.T) ** 0.5
    assert 1 <= logged / expected <= 1.021


def test_model_without_lipschitz_bound_raises_before_training():
    model = Regression(nn.Sequential(nn.Linear(12, 12), nn.GLU()))
    trainer = create_trainer(TrueNormAuditCallback(lipschitz_input_shape=[1, 12]))
    with pytest.raises(ValueError, match=r"(?i)glu"):
        trainer.fit(model, create_loader())
    assert trainer.global_step == 0


def create_scaler_settings(scale):
    return {"plugins": MixedPrecision("16-mixed", "cpu", torch.amp.GradScaler("cpu", init_scale=scale))}


@pytest.mark.parametrize(
    ("settings", "fused", "tolerance"),
    [
        (dict, False, 1e-5),
        (lambda: {"gradient_clip_val": 0.01}, False, 1e-5),
        (lambda: create_scaler_settings(256.0), False, 1e-2),
        (lambda: create_scaler_settings(256.0), True, 1e-2),
        (lambda: {"precision": "bf16-true"}, False, 3e-2),
        (lambda: {"precision": "64-true"}, True, 1e-5),
    ],
)
def test_gradient_norm_is_accumulated_unscaled_and_unclipped(settings, fused, tolerance):
    model = Regression(lr=0.0, optimizer=lambda parameters, lr: torch.optim.Adam(parameters, lr, fused=fused))
    expected = [
        compute_gradient_norm(model.training_step(batch), model.parameters())
        for batch in create_loader(batches=4, batch_size=16)
    ]
    points = fit_and_collect_logs(model, TrueNormAuditCallback(), accumulate_grad_batches=2, **settings())
    assert points[GRADIENT_TAG] == pytest.approx(dict(enumerate(expected, 1)), rel=tolerance)
    assert points[f"{GRADIENT_TAG}_variance"][4] == pytest.approx(statistics.pvariance(points[GRADIENT_TAG].values()))


@pytest.mark.parametrize("fused", [False, True])
def test_scaler_overflows_are_excluded_from_spikes_and_norms(fused):
    model = Regression(optimizer=lambda parameters, lr: torch.optim.Adam(parameters, lr, fused=fused))
    settings = create_scaler_settings(2.0**19)
    points = fit_and_collect_logs(model, TrueNormAuditCallback(), **settings)
    halvings = 19 - math.log2(settings["plugins"].scaler.get_scale())
    assert points["audit/optimizer/gradient_overflows"][8] == halvings > 0
    assert len(points[GRADIENT_TAG]) == 8 - halvings
    assert points["audit/optimizer/gradient_spikes"][8] == 0


def test_spike_between_logs_is_counted_and_restored_on_resume(tmp_path):
    class Spiking(Regression):
        def training_step(self, batch):
            return (
                None if self.global_step == 3 else super().training_step(batch) * (50 if self.global_step == 12 else 1)
            )

    logger = RecordingLogger()
    first = create_trainer(TrueNormAuditCallback(), logger=logger, log_every_n_steps=8, max_epochs=2)
    first.fit(Spiking(), create_loader())
    first.save_checkpoint(tmp_path / "saved.ckpt")
    second = create_trainer(TrueNormAuditCallback(), logger=logger, log_every_n_steps=8, max_epochs=3)
    second.fit(Spiking(), create_loader(), ckpt_path=tmp_path / "saved.ckpt", weights_only=True)
    assert logger.points["audit/optimizer/gradient_spikes"] == {8: 0, 16: 1, 24: 1}
    assert logger.points[f"{GRADIENT_TAG}_max"][16] > 20 * logger.points[GRADIENT_TAG][16]
    assert logger.points[f"{GRADIENT_TAG}_variance"][24] > 100 * logger.points[f"{GRADIENT_TAG}_variance"][8]


@pytest.mark.parametrize("raw", [False, True])
def test_each_optimizer_has_own_gradient_norm_tag(raw):
    class TwoOptimizerRegression(Regression):
        def __init__(self):
            super().__init__()
            self.automatic_optimization, self.expected_norms = False, ([], [])

        def training_step(self, batch):
            for index, optimizer in enumerate(self.optimizers(use_pl_optimizer=not raw)):
                loss = super().training_step
                self.expected_norms[index].append(compute_gradient_norm(loss(batch), self.net[2 * index].parameters()))
                optimizer.zero_grad()
                self.manual_backward(loss(batch))
                optimizer.step()

        def configure_optimizers(self):
            return [torch.optim.SGD(self.net[index].parameters(), 0.01) for index in (0, 2)]

    model = TwoOptimizerRegression()
    points = fit_and_collect_logs(model, TrueNormAuditCallback(5))
    for index, expected in enumerate(model.expected_norms):
        assert list(points[f"audit/optimizer_{index}/gradient_norm"].values()) == pytest.approx(expected, rel=1e-5)
    assert list(points[NORM_TAG]) == ([0, 5, 8] if raw else [0, 3, 5, 8])


def test_gradient_every_n_steps_subsamples_gradient_norms():
    model = Regression()
    all_norms = fit_and_collect_logs(copy.deepcopy(model), TrueNormAuditCallback())[GRADIENT_TAG]
    assert fit_and_collect_logs(model, TrueNormAuditCallback(gradient_every_n_steps=3))[GRADIENT_TAG] == {
        3: all_norms[3],
        6: all_norms[6],
    }


def test_lbfgs_logs_first_gradient_of_each_step():
    model = Regression(lr=0.1, optimizer=lambda parameters, lr: torch.optim.LBFGS(parameters, lr, max_iter=3))
    expected = compute_gradient_norm(model.training_step(next(iter(create_loader()))), model.parameters())
    points = fit_and_collect_logs(model, TrueNormAuditCallback(), max_steps=1)
    assert points[f"{GRADIENT_TAG}_max"] == points[GRADIENT_TAG] == pytest.approx({1: expected})


def test_gradient_norm_includes_sparse_and_complex_gradients():
    class Mixed(Regression):
        def forward(self, x):
            return self.net[1](self.net[0]((x[:, 0] > 0).long()).cfloat())

    model = Mixed(
        nn.Sequential(nn.Embedding(2, 4, sparse=True), nn.Linear(4, 6, dtype=torch.cfloat)), 0.0, torch.optim.SGD
    )
    dense_copy = copy.deepcopy(model)
    dense_copy.net[0].sparse = False
    expected = compute_gradient_norm(dense_copy.training_step(next(iter(create_loader()))), dense_copy.parameters())
    assert fit_and_collect_logs(model, TrueNormAuditCallback(), max_steps=1)[GRADIENT_TAG] == pytest.approx(
        {1: expected}
    )


def test_no_host_synchronization_between_logs():
    def count_host_reads(*callbacks):
        class Counter(torch.overrides.TorchFunctionMode):
            count = 0

            def __torch_function__(self, func, types, args=(), kwargs=None):
                self.count += func.__name__ in ("item", "tolist", "cpu", "__float__", "__bool__", "numpy")
                return func(*args, **(kwargs or {}))

        with Counter() as counter:
            recorder = BatchEndRecorder(lambda _: counter.count)
            create_trainer(*callbacks, recorder).fit(Regression(optimizer=torch.optim.SGD), create_loader())
        return recorder.values[-1] - recorder.values[0]

    assert count_host_reads(TrueNormAuditCallback()) == count_host_reads()


def test_tensorboard_receives_histograms_figure_and_matching_layout(tmp_path):
    model = Regression(nn.Sequential(OrderedDict({"a+(1": nn.Linear(12, 16), "kron": KroneckerLinear(16, 6)})))
    loggers = [TensorBoardLogger(tmp_path, "board"), CSVLogger(tmp_path, "table")]
    create_trainer(MomentSharpCallback(2.0), TrueNormAuditCallback(4), logger=loggers).fit(model, create_loader())

    events = EventAccumulator(loggers[0].log_dir, {"histograms": 0}).Reload()
    histograms = events.Histograms("audit/net.a+(1/singular_values")
    assert [(event.step, event.histogram_value.num) for event in histograms][:3] == [(0, 12), (4, 12), (8, 12)]
    assert sum(histograms[-1].histogram_value.bucket) == 12
    assert histograms[-1].histogram_value.max == pytest.approx(compute_first_layer_norm(model))
    assert [event.step for event in events.Images("audit/spectra")][:2] == [4, 8]

    (stored,) = events.Tensors("custom_scalars__config__")
    charts = {
        (category.title, chart.title): [
            tag for pattern in chart.multiline.tag for tag in events.Tags()["scalars"] if re.match(pattern, tag)
        ]
        for category in Layout.FromString(stored.tensor_proto.string_val[0]).category
        for chart in category.chart
    }
    assert all(charts.values())
    expected = [f"audit/net.a+(1/{suffix}" for suffix in ("spectral_norm", "bound", "cap")]
    assert expected in charts.values()

    with open(f"{loggers[1].log_dir}/metrics.csv") as table:
        rows = [row for row in csv.DictReader(table) if row["audit/max_spectral_norm"]]
    assert [row["step"] for row in rows][:3] == ["0", "4", "8"]


def test_docs_list_every_tag():
    model = Regression(nn.Sequential(nn.Linear(12, 16), KroneckerLinear(16, 6)))
    caps = [MomentSharpCallback(1.0, max_update=0.1), MomentSharpCallback(0.5, "penalty"), KyFanCertificateCallback()]
    tags = fit_and_collect_logs(model, *caps, TrueNormAuditCallback(lipschitz_input_shape=[1, 12]), max_steps=2)
    tag_patterns = {re.sub(r"(?<!order)_\d+$", "_<k>", re.sub(r"net\.\d", "<layer>", tag)) for tag in tags}
    manual = (Path(__file__).parents[1] / "docs" / "tags.md").read_text()
    assert tag_patterns == set(re.findall(r"^\| `((?:audit|moment_sharp|ky_fan)/\S+)`", manual, re.MULTILINE))


@pytest.mark.parametrize("settings", [{"barebones": True, "logger": None}, {"fast_dev_run": 3}])
def test_audit_works_without_logger(settings):
    model, callback = Regression(), TrueNormAuditCallback(2)
    create_trainer(callback, **settings).fit(model, create_loader(), create_loader(batches=1))
    assert callback.report["net.0"].norm == pytest.approx(compute_first_layer_norm(model))


def test_audit_state_across_validate_tuner_and_second_fit(tmp_path):
    model, callback = Regression(), TrueNormAuditCallback(2)
    trainer = create_trainer(callback, default_root_dir=tmp_path)
    trainer.validate(model, create_loader(batches=1), verbose=False)
    assert callback.report is None
    Tuner(trainer).lr_find(model, create_loader(), num_training=4, update_attr=False)
    for epochs in (1, 2):
        trainer.fit_loop.max_epochs = epochs
        trainer.fit(model, create_loader())
        assert float(trainer.callback_metrics[NORM_TAG]) == pytest.approx(compute_first_layer_norm(model))
        assert len(callback.state_dict()["gradients"][0]["recent"]) == 8 * epochs


def test_two_instances_use_distinct_tag_prefixes():
    auditors = TrueNormAuditCallback(include="net.0"), TrueNormAuditCallback(4, include="net.2")
    points = fit_and_collect_logs(Regression(), *auditors, MomentSharpCallback(1.0))
    assert points["audit/max_spectral_norm"] == points[NORM_TAG]
    assert points["audit_2/max_spectral_norm"] == points["audit_2/net.2/spectral_norm"]


def test_compiled_model_keeps_layer_names():
    model = Regression()
    model.net = torch.compile(model.net, backend="eager")
    assert fit_and_collect_logs(model, TrueNormAuditCallback())[NORM_TAG][8] == pytest.approx(
        compute_matrix_norm(next(model.parameters()))
    )


def test_pytorch_lightning_namespace(tmp_path):
    class LegacyNamespaceModule(pytorch_lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.net = nn.Sequential(nn.Linear(12, 6))

        def training_step(self, batch):
            return (self.net(batch[0]) - batch[1]).square().mean()

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.1)

    model, logger = LegacyNamespaceModule(), pytorch_lightning.loggers.TensorBoardLogger(tmp_path)
    settings = {"max_epochs": 1, "accelerator": "cpu", "enable_progress_bar": False, "enable_checkpointing": False}
    pytorch_lightning.Trainer(callbacks=[TrueNormAuditCallback()], logger=logger, **settings).fit(
        model, create_loader()
    )
    events = EventAccumulator(logger.log_dir).Reload()
    assert events.Scalars(NORM_TAG)[-1].value == pytest.approx(compute_first_layer_norm(model))
    assert events.Images("audit/spectra")


@pytest.mark.parametrize(
    "arguments", [{"every_n_steps": 0}, {"ks": [1.5]}, {"lipschitz_input_shape": 12}, {"lipschitz_input_shape": [0]}]
)
def test_invalid_argument_error_names_argument(arguments):
    with pytest.raises(ValueError, match=next(iter(arguments))):
        TrueNormAuditCallback(**arguments)


def test_gradient_norms_are_read_only_at_log_steps():
    def count_reads(*callbacks):
        with CallCounter() as counter:
            totals = BatchEndRecorder(lambda _: counter.counts["reads"])
            create_trainer(*callbacks, totals, log_every_n_steps=4).fit(Regression(), create_loader())
        return torch.tensor(totals.values).diff()

    added_reads = count_reads(TrueNormAuditCallback()) - count_reads()
    assert [step for step, count in enumerate(added_reads, 2) if count] == [4, 8]
