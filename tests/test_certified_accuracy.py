"""``CertifiedAccuracy`` against the exact distance to a linear classifier's decision boundary."""

import copy
import json
import math
import pickle
import socket

import pytest
import torch
from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.strategies import DDPStrategy
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from lightning_spectral.analysis import CertifiedAccuracy, certified_accuracy, certified_radius

RADIUS = 0.1


def create_problem(count=60):
    torch.manual_seed(0)
    layer, inputs = nn.Linear(5, 4), torch.rand(count, 5)
    layer.bias.data = -layer.weight.detach().sum(1) / 2
    target = layer(inputs).argmax(1)
    target[::7] = 0
    return layer, inputs, target


@torch.no_grad()
def compute_signed_distances(layer, inputs, target):
    weight, bias = layer.weight.double(), layer.bias.double()
    planes = [
        [(weight[y] - weight[j], bias[y] - bias[j]) for j in range(len(bias)) if j != y] for y in range(len(bias))
    ]
    rows = zip(inputs.double(), target, strict=True)
    return torch.stack([min((w @ x + b) / w.norm() for w, b in planes[y]) for x, y in rows])


def compute_expected_fraction(layer, inputs, target, radius=RADIUS):
    return pytest.approx((compute_signed_distances(layer, inputs, target) > radius).double().mean().item())


def test_radius_of_linear_classifier_is_its_distance_to_boundary():
    layer, inputs, _ = create_problem()
    with torch.autocast("cpu"):
        predicted, radii = certified_radius(layer, inputs)
    exact = compute_signed_distances(layer, inputs, predicted)
    assert (radii <= exact).all()
    torch.testing.assert_close(radii, exact, rtol=1e-6, atol=1e-8)


def test_without_dense_head_bound_is_that_of_any_two_outputs():
    inputs = torch.tensor([[3.0, 1.0, 0.0], [1.0, 2.0, 2.0]])
    _, radii = certified_radius(nn.ReLU(), inputs)
    assert radii.tolist() == pytest.approx([2 / math.sqrt(2), 0])


def test_rounding_error_is_not_counted_as_margin():
    layer = nn.Linear(1, 2).bfloat16()
    layer.weight.data, layer.bias.data = torch.tensor([[1.0], [0.0]]).bfloat16(), torch.full((2,), 256.0).bfloat16()
    inputs = torch.tensor([[1.25]]).bfloat16()
    assert layer(inputs).diff().item() == -2
    assert 1.249 < certified_radius(layer, inputs)[1] <= 1.25


def test_unequal_batches_accumulate_with_one_proof_per_shape(monkeypatch):
    proofs, prove = [], certified_accuracy.ProvenClassifier
    monkeypatch.setattr(certified_accuracy, "ProvenClassifier", lambda *args: proofs.append(1) or prove(*args))
    layer, inputs, target = create_problem()
    metric = CertifiedAccuracy(RADIUS)
    for x, y in zip(inputs.split(25), target.split(25), strict=True):
        assert metric(layer, x, y).item() == compute_expected_fraction(layer, x, y)
    metric.update(layer, inputs[:0], target[:0])
    assert 0.1 < metric.compute() < 0.8 and len(proofs) == 2
    for duplicate in (metric, copy.deepcopy(metric), pickle.loads(pickle.dumps(metric))):
        assert duplicate.compute().item() == compute_expected_fraction(layer, inputs, target)


def test_weight_change_and_reset_invalidate_bound():
    layer, inputs, target = create_problem()
    model, metric = nn.Sequential(nn.LeakyReLU(1.0), layer), CertifiedAccuracy(RADIUS)
    before = metric(model, inputs, target)
    layer.weight.data[0] *= 1.5
    assert before != metric(model, inputs, target).item() == compute_expected_fraction(layer, inputs, target)
    model[0].negative_slope = 2.0
    metric.reset()
    assert metric(model, inputs, target).item() == compute_expected_fraction(layer, inputs, target, 2 * RADIUS)


def test_radius_is_in_pixels_wherever_normalisation_is():
    layer, pixels, target = create_problem()
    normalise = nn.BatchNorm1d(5, affine=False, eps=1e-12).eval()
    normalise.running_mean.fill_(0.5), normalise.running_var.fill_(0.25**2)
    after = nn.Linear(5, 4, bias=False)
    after.weight.data = layer.weight.detach() * 0.25
    expected = compute_expected_fraction(layer, pixels, target)
    assert CertifiedAccuracy(RADIUS)(nn.Sequential(normalise, after), pixels, target).item() == expected
    assert CertifiedAccuracy(RADIUS, input_std=[0.3, 0.25])(after, normalise(pixels), target).item() == expected
    with pytest.raises(ValueError, match=r"not pixels in \[0, 1\].*input_std"):
        CertifiedAccuracy(RADIUS).update(after, normalise(pixels), target)


def test_invalid_arguments_are_named_in_error():
    layer, inputs, target = create_problem()
    for arguments, message in [((-1,), "radius"), ((math.nan,), "radius"), ((1, [1, 0]), "input_std")]:
        with pytest.raises(ValueError, match=message):
            CertifiedAccuracy(*arguments)
    metric = CertifiedAccuracy(RADIUS)
    with pytest.raises(TypeError, match="not logits"):
        metric.update(layer(inputs), inputs, target)
    with pytest.raises(ValueError, match="one class index per input"):
        metric.update(layer, inputs, target[:, None])
    with pytest.raises(ValueError, match="classes from 0 to 3"):
        metric.update(layer, inputs, target + 1)
    with pytest.raises(ValueError, match="single logit"):
        metric.update(nn.Linear(5, 1), inputs, target)
    assert metric.total == 0


class Validated(LightningModule):
    """Passes itself as the model, and gives its two ranks 45 and 15 inputs."""

    def __init__(self, report):
        super().__init__()
        self.layer, self.metric, self.report = create_problem()[0], CertifiedAccuracy(RADIUS), report

    def forward(self, x):
        return self.layer(x)

    def val_dataloader(self):
        _, inputs, target = create_problem()
        shard = slice(45) if self.global_rank == 0 else slice(45, None)
        return DataLoader(TensorDataset(inputs[shard], target[shard]), batch_size=45)

    def validation_step(self, batch):
        self.metric.update(self, *batch)
        self.log("certified", self.metric)

    def on_validation_end(self):
        (self.report / f"{self.global_rank}.json").write_text(
            json.dumps(self.trainer.callback_metrics["certified"].item())
        )


def test_two_processes_report_fraction_of_all_inputs(tmp_path, monkeypatch):
    monkeypatch.setenv("MASTER_ADDR", "127.0.0.1")
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", next(name for _, name in socket.if_nameindex() if name.startswith("lo")))
    strategy = DDPStrategy(start_method="spawn", process_group_backend="gloo")
    trainer = Trainer(
        accelerator="cpu",
        devices=2,
        strategy=strategy,
        use_distributed_sampler=False,
        logger=False,
        enable_progress_bar=False,
        default_root_dir=tmp_path,
    )
    trainer.validate(Validated(tmp_path), verbose=False)
    for rank in (0, 1):
        assert json.loads((tmp_path / f"{rank}.json").read_text()) == compute_expected_fraction(*create_problem())


def test_scale_for_each_logit_of_batch_counts_in_margin():
    layer, scales = nn.Linear(2, 2, bias=False), torch.tensor([1.0, 0.5])
    layer.weight.data = torch.tensor([[1.0, 0.0], [1.0, 0.01]])
    rows = layer.weight.detach() * scales[:, None]
    layer.register_forward_hook(lambda module, inputs, logits: logits * scales.expand_as(logits))
    _, radii = certified_radius(layer, torch.tensor([[1.0, 0.0]] * 2))
    expected = 0.5 / (rows[0] - rows[1]).norm()
    assert expected / 5 < radii.min() and radii.max() <= expected


@pytest.mark.parametrize("head", [nn.Identity(), nn.Tanh()])
def test_final_log_softmax_does_not_reduce_radius(head):
    model, inputs = nn.Sequential(nn.Linear(3, 10), head), torch.rand(4, 3)
    plain = certified_radius(model, inputs)
    torch.testing.assert_close(certified_radius(model.append(nn.LogSoftmax(1)), inputs), plain)


def test_radius_after_two_dense_layers_is_distance_to_boundary():
    layer, inputs, _ = create_problem()
    model, merged = nn.Sequential(nn.Linear(5, 5, bias=False), layer).double(), nn.Linear(5, 4).double()
    merged.weight.data, merged.bias = layer.weight.detach() @ model[0].weight.detach(), layer.bias
    predicted, radii = certified_radius(model, inputs.double())
    exact = compute_signed_distances(merged, inputs, predicted)
    assert (radii <= exact).all()
    torch.testing.assert_close(radii, exact, rtol=1e-6, atol=1e-8)


def test_rms_norm_keeps_eps_of_model_dtype_in_float64():
    inputs = torch.tensor([[1e-4, 0.0]])
    model = nn.Sequential(nn.RMSNorm(2), nn.Linear(2, 2))
    model[1].weight.data, model[1].bias.data = torch.eye(2), torch.tensor([0.0, 1.0])
    assert certified_radius(model, inputs)[0] == model(inputs).argmax(1) == 1


def test_data_that_is_not_tensor_is_named():
    with pytest.raises(TypeError, match="got Tensor and list"):
        CertifiedAccuracy(0.1).update(nn.Linear(3, 2), torch.rand(2, 3), [0, 1])
    with pytest.raises(TypeError, match="got ndarray"):
        certified_radius(nn.Linear(3, 2), torch.rand(2, 3).numpy())
