import pytest
import torch
from lightning.pytorch import Trainer
from torch import nn
from torchmetrics.classification import MulticlassAccuracy

from lightning_spectral.nn import KroneckerLinear
from lightning_spectral.recipes import CifarResNet, Classifier, ConvNet, DigitsData, ImageMLP, KroneckerMLP
from tests.processes import run_distributed_checks

DIGITS = {"input_shape": (1, 8, 8), "mean": [0.3], "std": [0.4]}
TRAINER_OPTIONS = {
    "logger": False,
    "enable_progress_bar": False,
    "enable_model_summary": False,
    "enable_checkpointing": False,
}


def get_weight_shapes(network, kind):
    return [tuple(layer.weight.shape) for layer in network.modules() if isinstance(layer, kind)]


def test_default_networks_have_their_stated_shapes():
    assert get_weight_shapes(ImageMLP(), nn.Linear) == [(512, 3072), *[(512, 512)] * 4, (10, 512)]
    assert get_weight_shapes(ConvNet(), nn.Conv2d) == [(32, 3, 3, 3), (32, 32, 3, 3), (48, 32, 3, 3), (48, 48, 3, 3)]
    assert KroneckerMLP().kron.A.shape == (4, 32, 32)
    assert sum(shape[-1] == 3 for shape in get_weight_shapes(CifarResNet(), nn.Conv2d)) == 19
    assert not get_weight_shapes(CifarResNet(batch_norm=False), nn.BatchNorm2d)


@pytest.mark.parametrize("network", [ImageMLP, KroneckerMLP, ConvNet, CifarResNet])
def test_network_normalises_pixels_itself(network):
    normalising, plain = network(mean=[0.1, 0.2, 0.3], std=[0.5]).eval(), network(mean=[0], std=[1]).eval()
    plain.load_state_dict({k: v for k, v in normalising.state_dict().items() if "normalize" not in k}, strict=False)
    pixels = torch.rand(2, 3, 32, 32)
    assert normalising(pixels).shape == (2, 10)
    torch.testing.assert_close(normalising(pixels), plain((pixels - torch.tensor([0.1, 0.2, 0.3]).view(3, 1, 1)) / 0.5))


def test_orthogonal_initialisation():
    network = ImageMLP([96, 32], orthogonal=True, **DIGITS)
    values = torch.cat([torch.linalg.svdvals(layer.weight) for layer in (network.fc1, network.fc2, network.head)])
    torch.testing.assert_close(values, torch.ones_like(values))


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: CifarResNet(depth=18), r"6n \+ 2"),
        (lambda: ImageMLP([8, 0]), "hidden must be positive"),
        (lambda: ImageMLP(std=[0]), "std must be positive"),
        (lambda: ImageMLP(input_shape=(1, 8, 8)), "mean needs one value"),
        (lambda: ConvNet([4] * 8, **DIGITS), "to size 0"),
        (lambda: Classifier(nn.Linear(2, 2), lr=float("nan")), "lr must be positive"),
        (lambda: Trainer(**TRAINER_OPTIONS, max_steps=1).fit(Classifier(ConvNet()), DigitsData()), "input_shape"),
    ],
)
def test_invalid_arguments_raise(build, message):
    with pytest.raises(ValueError, match=message):
        build()


class TopTwo(Classifier):
    def make_metrics(self, stage):
        return super().make_metrics(stage) | {"top2": MulticlassAccuracy(10, top_k=2, average="micro")}


def test_converted_classifier_trains_logs_resumes_and_reloads(tmp_path):
    torch.manual_seed(0)
    model, data = TopTwo(ImageMLP([64, 64], **DIGITS), lr=1e-2, kronecker="*.fc2", summands=2), DigitsData(128)
    assert isinstance(model.network.fc2, KroneckerLinear)
    assert model.network.fc2.to_dense().std().item() == pytest.approx(nn.Linear(64, 64).weight.std().item(), rel=0.25)
    trainer = Trainer(**TRAINER_OPTIONS, max_epochs=2)
    trainer.fit(model, data)
    trainer.save_checkpoint(tmp_path / "model.ckpt")
    (logged,) = trainer.test(model, data, verbose=False)

    loaded = TopTwo.load_from_checkpoint(
        tmp_path / "model.ckpt", weights_only=True, network=ImageMLP([64, 64], **DIGITS)
    )
    pixels, labels = map(torch.cat, zip(*data.test_dataloader(), strict=True))
    is_correct = loaded(pixels).topk(2).indices == labels[:, None]
    assert logged["test/accuracy"] == pytest.approx(is_correct[:, 0].float().mean().item())
    assert logged["test/top2"] == pytest.approx(is_correct.any(1).float().mean().item())
    assert logged["test/accuracy"] > 0.7

    longer = Trainer(**TRAINER_OPTIONS, max_epochs=4)
    longer.fit(loaded, data, ckpt_path=tmp_path / "model.ckpt")
    assert longer.global_step == 40
    assert longer.optimizers[0].param_groups[0]["lr"] < 1e-4


def count_each_validation_image_once(directory):
    model, data = Classifier(ImageMLP([16], **DIGITS), lr=3e-2), DigitsData(batch_size=50, val_size=101)
    trainer = Trainer(**TRAINER_OPTIONS, max_epochs=1, accelerator="cpu", devices=2, strategy="ddp")
    trainer.fit(model, data)
    assert trainer.global_step == 14  # Each rank takes half of the other 1,396 images.
    reference_data = DigitsData(val_size=101)
    reference_data.setup()
    pixels, labels = map(torch.cat, zip(*reference_data.val_dataloader(), strict=True))
    logits, logged = model(pixels), trainer.callback_metrics
    assert logged["val/accuracy"].item() == pytest.approx((logits.argmax(1) == labels).sum().item() / 101)
    assert logged["val/loss"].item() == pytest.approx(nn.functional.cross_entropy(logits, labels).item(), rel=1e-5)


def test_two_processes_count_each_validation_image_once(tmp_path):
    assert run_distributed_checks({"count": count_each_validation_image_once}, 2, tmp_path) == {"count": ""}
