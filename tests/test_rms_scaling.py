"""``scaling="rms"``: the reference is the RMS-to-RMS norm of the Jacobian of each layer's own ``forward``."""

import math

import pytest
import torch
import torch.nn.functional as F
from lightning.pytorch import Trainer
from lightning.pytorch.callbacks import LambdaCallback
from lightning.pytorch.demos.boring_classes import BoringModel
from torch import nn

from lightning_spectral import MomentSharpCallback, SpectralController, clip_weights
from lightning_spectral.nn import KroneckerLinear
from lightning_spectral.operators import Convolution, Dense, Weight, register_layer

MAX_NORM = 0.5


def compute_rms_norm(function, input_shape):
    jacobian = torch.func.jacrev(function)(torch.zeros(input_shape, dtype=torch.float64))
    matrix = jacobian.detach().reshape(-1, math.prod(input_shape))
    return float(torch.linalg.matrix_norm(matrix, 2)) * math.sqrt(matrix.shape[1] / matrix.shape[0])


def clip_large_weights(model, max_norm=MAX_NORM, **options):
    for parameter in model.double().parameters():
        nn.init.normal_(parameter, std=3.0)
    return clip_weights(model, max_norm, scaling="rms", **options)


def get_caps(model, max_norm=1.0, **options):
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    with SpectralController(model, optimizer, max_norm, scaling="rms", **options) as controller:
        return controller.caps


def assert_at_cap(norm):
    assert 0.9 * MAX_NORM < norm <= MAX_NORM


def create_conv1d(out_features, in_features):
    return pytest.importorskip("transformers.pytorch_utils").Conv1D(out_features, in_features)


def create_input_first_layer(transposed):
    class InputFirst(nn.Module):
        def __init__(self):
            super().__init__()
            self.matrix = nn.Parameter(torch.randn(4, 16))

        def forward(self, x):
            return x @ self.matrix

    register_layer(InputFirst, lambda layer: [Weight("matrix", Dense(), transposed=transposed)])
    return InputFirst()


def create_upsampling_layer():
    class Upsampling(nn.Module):
        def __init__(self):
            super().__init__()
            self.kernel = nn.Parameter(torch.randn(4, 6, 2))

        def forward(self, x):
            return F.conv_transpose1d(x, self.kernel, stride=2, groups=2)

    register_layer(Upsampling, lambda layer: [Weight("kernel", Convolution((2,), 2), transposed=True)])
    return Upsampling()


LAYERS = {
    "widening": (lambda: nn.Linear(4, 16), (4,)),
    "narrowing": (lambda: nn.Linear(16, 4), (16,)),
    "Conv1D": (lambda: create_conv1d(16, 4), (4,)),
    "kronecker": (lambda: KroneckerLinear(16, 64, summands=2), (16,)),
    "convolution": (lambda: nn.Conv1d(2, 8, 3, padding=1), (2, 32)),
    "grouped": (lambda: nn.Conv1d(4, 8, 3, padding=1, groups=4), (4, 32)),
    "strided": (lambda: nn.Conv2d(2, 4, (3, 2), stride=(3, 2)), (2, 6, 4)),
    "strided, dilated": (lambda: nn.Conv1d(2, 8, 3, stride=2, dilation=2, padding=2), (2, 64)),
    "transposed": (lambda: nn.ConvTranspose1d(8, 2, 4, stride=2, padding=1), (8, 32)),
    "transposed, grouped": (lambda: nn.ConvTranspose2d(4, 12, 2, stride=2, groups=2), (4, 2, 2)),
    "registered": (lambda: create_input_first_layer(transposed=True), (4,)),
    "registered convolution": (create_upsampling_layer, (4, 8)),
}


@pytest.mark.parametrize("kind", LAYERS)
def test_cap_is_rms_norm_of_forward(kind):
    create_layer, input_shape = LAYERS[kind]
    layer = create_layer()
    clip_large_weights(layer)
    assert_at_cap(compute_rms_norm(layer, input_shape))


@pytest.mark.parametrize("base", [nn.Conv1d, nn.ConvTranspose1d])
@pytest.mark.parametrize(("group_count", "part_count"), [(1, 3), (2, 4), (4, 2)])
def test_each_part_is_scaled_by_the_channels_that_it_reads(base, group_count, part_count):
    packed_class, parts = type("Packed", (base,), {}), tuple("abcd"[:part_count])
    register_layer(packed_class, lambda layer: [Weight("weight", Convolution((2,), group_count), parts)])
    layer = packed_class(8, 24, 2, stride=2, groups=group_count)
    clip_large_weights(layer)
    slice_count = min(group_count, part_count)
    for index in range(part_count):
        before = index * slice_count // part_count * (8 // slice_count)
        padding = (0, 0, before, 8 - 8 // slice_count - before)

        def apply_part(x, index=index, padding=padding):
            return layer(F.pad(x, padding)).chunk(part_count)[index]

        assert_at_cap(compute_rms_norm(apply_part, (8 // slice_count, 4)))


def test_recurrent_cell_is_scaled_like_its_forward():
    cell = nn.RNNCell(4, 16, bias=False)
    clip_large_weights(cell)
    assert_at_cap(compute_rms_norm(cell, (4,)))  # The slope of tanh at 0 is 1.


def test_gates_and_projections_have_their_own_fans():
    caps = get_caps(nn.LSTM(4, 16, proj_size=1))
    gates = ("input", "forget", "cell", "output")
    expected = {f"weight_{kind}_l0.{gate}": cap for kind, cap in (("ih", 2), ("hh", 4)) for gate in gates}
    assert caps == expected | {"weight_hr_l0": 0.25}
    assert set(get_caps(nn.MultiheadAttention(16, 2)).values()) == {1}
    caps = get_caps(nn.MultiheadAttention(16, 2, kdim=4, vdim=64))
    assert caps == {"q_proj": 1, "k_proj": 2, "v_proj": 0.5, "out_proj": 1}


@pytest.mark.parametrize("token_count", [5, 16, 100])
def test_cap_bounds_rms_of_each_embedding_vector(token_count):
    embedding = nn.Embedding(token_count, 16)
    embedding.weight.data[0] *= 1000
    clip_weights(embedding, MAX_NORM, include="*", scaling="rms")
    assert_at_cap(embedding(torch.arange(token_count)).square().mean(1).sqrt().max().item())


@pytest.mark.parametrize("names", [("embedding", "head"), ("head", "embedding")])
@pytest.mark.parametrize(
    ("max_norm", "expected"), [(1.0, 2), ({"embedding": 1, "head": 3}, 4), ({"*": 0.1, "embedding": 2}, 8)]
)
def test_tied_weight_gets_least_scaled_cap(names, max_norm, expected):
    layers = {"embedding": nn.Embedding(64, 16), "head": nn.Linear(16, 64)}
    layers["head"].weight = layers["embedding"].weight
    model = nn.ModuleDict({name: layers[name] for name in names})
    assert get_caps(model, max_norm, include="*") == {names[0]: expected}


def test_tied_convolutions_are_bounded_in_both_directions():
    model = nn.Sequential(nn.Conv1d(2, 16, 2, stride=2), nn.ConvTranspose1d(16, 2, 2, stride=2))
    model[1].weight = model[0].weight
    clip_large_weights(model)
    assert compute_rms_norm(model[0], (2, 8)) <= MAX_NORM
    assert_at_cap(compute_rms_norm(model[1], (16, 4)))


def test_undeclared_orientation_raises_before_any_change():
    model = nn.Sequential(nn.Linear(4, 4), create_input_first_layer(transposed=None))
    expected = {key: value.clone() for key, value in model.state_dict().items()}
    with pytest.raises(ValueError, match=r"'1'.*scaling='rms'.*transposed=True"):
        clip_weights(model, 0.01, scaling="rms")
    torch.testing.assert_close(model.state_dict(), expected, rtol=0, atol=0)


def test_initial_caps_are_not_scaled():
    model = nn.Sequential(nn.Linear(4, 16), nn.Linear(16, 64))
    caps = get_caps(model, {"0": "initial", "1": 3})
    assert caps == {"0": pytest.approx(torch.linalg.matrix_norm(model[0].weight, 2).item(), rel=0.05), "1": 6}


def test_lazy_layer_is_scaled_once_it_has_a_shape():
    model = nn.Sequential(nn.LazyLinear(16))
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    with SpectralController(model, optimizer, 1.0, scaling="rms") as controller:
        model(torch.ones(4)).sum().backward()
        optimizer.step()
        assert controller.caps == {"0": 2}


def test_pretrained_guard_compares_with_scaled_cap():
    model = nn.Sequential(nn.Linear(32, 128))
    model[0].weight.data = 3 * torch.outer(F.normalize(torch.randn(128), dim=0), F.normalize(torch.randn(32), dim=0))
    assert get_caps(model, 2.0) == {"0": 4}
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    with pytest.raises(ValueError, match=r"pretrained.*1\.5"), SpectralController(model, optimizer, 1.0, scaling="rms"):
        model(torch.ones(32)).sum().backward()
        optimizer.step()


def test_assigned_cap_is_scaled_once_across_resume(tmp_path):
    options = {"limit_train_batches": 2, "limit_val_batches": 0, "logger": False, "enable_checkpointing": False}
    callback = MomentSharpCallback(4.0, scaling="rms")
    schedule = LambdaCallback(on_train_batch_end=lambda *_: setattr(callback, "max_norm", 2.0))
    trainer = Trainer(callbacks=[callback, schedule], max_epochs=1, devices=1, **options)
    trainer.fit(BoringModel())
    trainer.save_checkpoint(tmp_path / "last.ckpt")
    resumed, model = MomentSharpCallback(4.0, scaling="rms"), BoringModel()
    Trainer(callbacks=[resumed], max_epochs=2, devices=1, **options).fit(model, ckpt_path=tmp_path / "last.ckpt")
    assert callback.caps == resumed.caps == {"layer": 0.5}
    assert resumed.max_norm == 2
    assert torch.linalg.matrix_norm(model.layer.weight.double(), 2) <= resumed.bounds["layer"] <= 0.5


def test_assigned_scaling_changes_caps():
    callback = MomentSharpCallback(4.0)
    schedule = LambdaCallback(on_train_batch_end=lambda *_: setattr(callback, "scaling", "rms"))
    Trainer(callbacks=[callback, schedule], fast_dev_run=2, devices=1).fit(BoringModel())
    assert callback.caps == {"layer": 1}


def test_unknown_scaling_is_rejected():
    with pytest.raises(ValueError, match="`scaling` must be one of 'none', 'rms'"):
        MomentSharpCallback(1.0, scaling="RMS")
    with pytest.raises(ValueError, match="`scaling` must be one of 'none', 'rms'"):
        clip_weights(nn.Linear(2, 2), 1.0, scaling=None)
