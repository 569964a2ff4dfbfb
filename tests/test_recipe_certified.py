"""The certified recipe at a small size: its components, and its certificates against the benchmark's search."""

import pytest
import torch
from lightning.pytorch import Trainer

from benchmarks.certified import find_adversarial_examples
from lightning_spectral.analysis import certified_radius, lipschitz_bound
from lightning_spectral.callbacks import MomentSharpCallback
from lightning_spectral.recipes import CertifiedClassifier, DigitsData, MarginLoss, PatchConvNet, RadiusLoss
from lightning_spectral.recipes.certified_layers import BatchCentring, MaxMin, ResidualConv
from tests.test_certified_accuracy import compute_signed_distances, create_problem
from tests.test_lipschitz_rules import compute_linear_norm


def test_search_changes_only_predictions_within_radius():
    layer, inputs, target = create_problem()
    distances = compute_signed_distances(layer, inputs, target)
    wrong = find_adversarial_examples(layer, inputs, target, radius=0.1, steps=10, restarts=8)
    assert not wrong[distances > 0.1].any() and wrong[distances < 0.09].all()


@pytest.mark.parametrize("has_blocks", [False, True])
def test_search_cannot_change_certified_predictions(tmp_path, has_blocks):
    torch.manual_seed(0)
    options = {"activation": "maxmin", "centring": True, "blocks": (2, 0)} if has_blocks else {}
    network = PatchConvNet((2, 2), (8, 32), hidden=32, input_shape=(1, 8, 8), mean=[0.3], **options)
    model = CertifiedClassifier(network, RadiusLoss() if has_blocks else None, radius=0.2, lr=0.03)
    data = DigitsData(batch_size=150, val_size=150)
    trainer = Trainer(
        accelerator="cpu",
        max_epochs=4,
        check_val_every_n_epoch=4,
        precision="bf16-mixed",
        logger=False,
        enable_progress_bar=False,
        callbacks=[MomentSharpCallback(max_norm=1.0)],
        default_root_dir=tmp_path,
    )
    trainer.fit(model, data)
    network.eval()
    ((images, labels),) = data.val_dataloader()
    predicted, radii = certified_radius(network, images)
    certified = (predicted == labels) & (radii > 0.2)
    assert (
        0.5 < trainer.callback_metrics["val/certified_accuracy"].item() == pytest.approx(certified.sum().item() / 150)
    )
    assert has_blocks or lipschitz_bound(network, images[:1]) <= 1.01**4
    wrong = find_adversarial_examples(network, images, labels, radius=0.2, steps=10, restarts=2)
    assert not (wrong & certified).any() and (wrong & (predicted == labels)).any()


def test_margin_is_subtracted_from_target_logit():
    loss = MarginLoss(margin=2.0, temperature=0.5)(torch.tensor([[0.0, 2.0], [3.0, 1.0]]), torch.tensor([1, 0]))
    assert loss.item() == pytest.approx(torch.tensor(2.0).log().item())


def test_radius_loss_raises_other_logits_up_to_target():
    loss = RadiusLoss(radius=0.5, temperature=2.0)
    loss.estimate_margin_constants = lambda: 2 - 2 * torch.eye(4)
    logits, labels = torch.tensor([[3.0, 0.0, 2.5, 4.0]]), torch.tensor([0])
    expected = torch.nn.functional.cross_entropy(torch.tensor([[3.0, 1.0, 3.0, 4.0]]) / 2, labels)
    torch.testing.assert_close(loss(logits, labels), expected)


def test_max_min_sorts_pairs_and_centring_tracks_mean():
    x = torch.randn(50, 4, 3, generator=torch.Generator().manual_seed(0)) + 2
    torch.testing.assert_close(MaxMin()(x), x.unflatten(1, (2, 2)).sort(1, descending=True).values.flatten(1, 2))
    centring = BatchCentring(4)
    outputs = [centring(x) for _ in range(150)]
    torch.testing.assert_close(outputs[0], x - x.mean((0, 2), keepdim=True))
    torch.testing.assert_close(centring.eval()(x[:1]), outputs[0][:1])
    model = torch.nn.Sequential(centring, MaxMin(), MaxMin())
    assert lipschitz_bound(model, x) == pytest.approx(1)


def test_block_norm_estimate_converges_to_jacobian_norm():
    torch.manual_seed(0)
    block = ResidualConv(2, (4, 4), scale=0.7).double()
    estimates = [block.estimate_norm().item() for _ in range(200)]
    expected = compute_linear_norm(block, (1, 2, 4, 4))
    assert estimates[-1] == pytest.approx(expected, rel=1e-3)
    assert expected <= lipschitz_bound(block, block.singular_vector) <= 1.15 * expected


@pytest.mark.parametrize(("has_instructions", "expected"), [(True, torch.bfloat16), (False, torch.float32)])
def test_autocast_needs_bfloat16_instructions(monkeypatch, has_instructions, expected):
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: {"avx2": True, "avx512_bf16": has_instructions})
    model, dtypes = CertifiedClassifier(torch.nn.Linear(3, 10), autocast=True), []
    model.network.register_forward_hook(lambda module, inputs, output: dtypes.append(output.dtype))
    assert model(torch.zeros(1, 3)).dtype == model.eval()(torch.zeros(1, 3)).dtype == torch.float32
    assert dtypes == [expected, torch.float32]


def test_invalid_arguments_are_named_in_error():
    with pytest.raises(ValueError, match="blocks needs a count"):
        PatchConvNet(blocks=(1,))
    with pytest.raises(ValueError, match="even channels"):
        PatchConvNet(hidden=7, activation="maxmin")
    with pytest.raises(TypeError, match="estimate_margin_constants"):
        CertifiedClassifier(torch.nn.Linear(3, 10), RadiusLoss())
    with pytest.raises(ValueError, match="one per layer"):
        PatchConvNet(kernels=(4, 2))
    with pytest.raises(ValueError, match="divides 32"):
        PatchConvNet(kernels=(3,), channels=(8,))
    with pytest.raises(ValueError, match="temperature"):
        MarginLoss(temperature=0)
    with pytest.raises(ValueError, match="radius"):
        CertifiedClassifier(PatchConvNet(), radius=-1)
