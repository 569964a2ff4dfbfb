"""The parts of a packed weight are blocks of outputs, whichever axis stores them."""

import copy

import pytest
import torch
import torch.nn.functional as F
from lightning.pytorch.callbacks import ModelCheckpoint, WeightAveraging
from torch import nn
from transformers.pytorch_utils import Conv1D

from lightning_spectral import KyFanCertificateCallback, MomentSharpCallback, audit, register_layer, spectral_bound
from lightning_spectral.operators import Convolution, Dense, Weight
from tests.training import Regression, compute_matrix_norm, create_loader, create_trainer

PARTS = ("q", "k", "v")
CAP = 0.5


def register_packed(base, operator=None, attribute="weight", **options):
    """A subclass of ``base`` whose weight holds ``PARTS``."""
    subclass = type("Packed", (base,), {})
    register_layer(subclass, lambda layer: [Weight(attribute, operator or Dense(), PARTS, **options)])
    return subclass


class InputsFirst(nn.Module):
    def __init__(self, apply=torch.matmul, shape=(6, 6)):
        super().__init__()
        self.qkv, self.apply_weight = nn.Parameter(torch.randn(shape)), apply

    def forward(self, x):
        return self.apply_weight(x, self.qkv)


def create_convolution(base, in_channels, out_channels, groups):
    # Windows do not overlap, so a short input already has the norm of every size.
    layer = register_packed(base, Convolution((2,), groups))(in_channels, out_channels, 2, 2, groups=groups)
    return layer, (in_channels, 4)


LAYERS = {
    "Conv1D": lambda: (register_packed(Conv1D)(12, 6), (6,)),
    "Conv1D, inputs not a multiple of 3": lambda: (register_packed(Conv1D)(60, 20), (20,)),
    "Linear": lambda: (register_packed(nn.Linear)(6, 6), (6,)),
    "own layer": lambda: (register_packed(InputsFirst, None, "qkv", transposed=True)(), (6,)),
    **{
        f"{base.__name__}, {groups} groups": lambda arguments=(base, *channels, groups): create_convolution(*arguments)
        for base in (nn.Conv1d, nn.ConvTranspose1d)
        for *channels, groups in ((6, 6, 1), (6, 9, 3), (12, 18, 6))
    },
}


def create_layer(name):
    layer, shape = LAYERS[name]()
    for parameter in layer.parameters():
        nn.init.normal_(parameter)
    return layer, shape


def compute_part_matrices(layer, shape, part_count=3):
    """The Jacobian of each block of output channels."""
    basis = torch.eye(torch.Size(shape).numel()).view(-1, *shape)
    return [block.flatten(1) for block in (layer(basis) - layer(0 * basis[:1])).chunk(part_count, 1)]


def compute_part_norms(layer, shape, part_count=3):
    return list(map(compute_matrix_norm, compute_part_matrices(layer, shape, part_count)))


def fit_layer(model, shape, *callbacks, **settings):
    create_trainer(*callbacks, **settings).fit(model, create_loader(shape, model(torch.zeros(1, *shape)).shape[1:]))


@pytest.mark.parametrize("name", LAYERS)
def test_audit_and_spectral_bound_measure_blocks_of_outputs(name):
    layer, shape = create_layer(name)
    expected = compute_part_norms(layer, shape)
    assert [row.norm for row in audit(layer)] == pytest.approx(expected, rel=1e-5)
    for input_size in (None, 4):
        assert (1 - 1e-6) * max(expected) <= spectral_bound(layer, input_size) <= 1.02 * max(expected)


@pytest.mark.parametrize("mode", ["clip", "rescale"])
@pytest.mark.parametrize("name", LAYERS)
def test_each_part_is_held_under_its_own_cap(name, mode):
    (layer, shape), caps = create_layer(name), {"net.q": 0.25, "net.k": 1.0, "net.v": 0.5}
    callback = MomentSharpCallback(caps, mode)
    for parameter in layer.parameters():
        nn.init.uniform_(parameter, -0.2, 0.2)
    fit_layer(Regression(layer, lr=0.1), shape, callback)
    for (part, cap), norm in zip(caps.items(), compute_part_norms(layer, shape), strict=True):
        assert 0.5 * cap < norm <= callback.bounds[part] * (1 + 1e-6)
        assert callback.bounds[part] <= cap


@pytest.mark.parametrize("base", [nn.Conv1d, nn.ConvTranspose1d])
def test_several_parts_in_each_group(base):
    subclass = type("Packed", (base,), {})
    register_layer(subclass, lambda layer: [Weight("weight", Convolution((2,), 2), tuple("abcd"))])
    layer, callback = subclass(6, 8, 2, 2, groups=2), MomentSharpCallback({"net.b": 0.1, "*": 0.3})
    assert [row.norm for row in audit(layer)] == pytest.approx(compute_part_norms(layer, (6, 4), 4), rel=1e-5)
    fit_layer(Regression(layer, lr=0.1), (6, 4), callback)
    assert compute_part_norms(layer, (6, 4), 4) == pytest.approx([0.29, 0.097, 0.29, 0.29], rel=0.03)


def test_groups_may_be_given_per_part_for_a_torch_convolution():
    layer = register_packed(nn.Conv1d, Convolution((2,), 2))(6, 6, 2, 2, groups=6)
    assert [row.norm for row in audit(layer)] == pytest.approx(compute_part_norms(layer, (6, 4)), rel=1e-5)


def test_parts_misaligned_with_groups_are_rejected():
    with pytest.raises(ValueError, match="3 parts cut across its 2 groups"):
        spectral_bound(create_convolution(nn.Conv1d, 4, 12, 2)[0])


def test_embedding_parts_are_blocks_of_features():
    layer = register_packed(nn.Embedding)(9, 6)
    expected = list(map(compute_matrix_norm, layer(torch.arange(9)).chunk(3, 1)))
    assert [row.norm for row in audit(layer, include="*")] == pytest.approx(expected)


def test_weight_tied_in_two_orientations_is_not_merged():
    model = nn.Sequential(register_packed(nn.Linear)(6, 6), register_packed(Conv1D)(6, 6))
    model[1].weight = model[0].weight
    expected = [norm for layer in model for norm in compute_part_norms(layer, (6,))]
    assert [row.norm for row in audit(model)] == pytest.approx(expected, rel=1e-5)


@pytest.mark.parametrize("name", ["Conv1D", "own layer"])
def test_ky_fan_penalty_matches_a_loss_term(name):
    class WithLossTerm(Regression):
        def training_step(self, batch):
            norms = [torch.linalg.matrix_norm(part, 2) for part in compute_part_matrices(self.net, shape)]
            return super().training_step(batch) + 0.5 * torch.stack(norms).square().sum()

    layer, shape = create_layer(name)
    expected, actual = (cls(copy.deepcopy(layer), optimizer=torch.optim.SGD) for cls in (WithLossTerm, Regression))
    fit_layer(expected, shape)
    fit_layer(actual, shape, KyFanCertificateCallback((1,), alpha=0.5))
    torch.testing.assert_close(actual.state_dict(), expected.state_dict(), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("moments", ["hutchinson", "exact"])
def test_moment_penalty_matches_the_same_operator_stored_as_a_linear_layer(moments):
    (layer, shape), linear = create_layer("Conv1D"), register_packed(nn.Linear)(6, 12)
    linear.load_state_dict({"weight": layer.weight.T, "bias": layer.bias})
    plain = copy.deepcopy(layer)
    fit_layer(Regression(plain, optimizer=torch.optim.SGD), shape)
    for penalized in (layer, linear):
        callback = MomentSharpCallback({"net.k": CAP, "*": 100.0}, "penalty", moments=moments, alpha=0.1)
        fit_layer(Regression(penalized, optimizer=torch.optim.SGD), shape, callback)
    torch.testing.assert_close(layer.weight.T, linear.weight)
    unchanged = map(torch.equal, layer.weight.chunk(3, 1), plain.weight.chunk(3, 1), strict=True)
    assert list(unchanged) == [True, False, True]


def test_averaged_weights_in_a_checkpoint_are_capped_by_part(tmp_path):
    layer = register_packed(Conv1D)(12, 6)
    # An extrapolating average exceeds the cap.
    averaging = WeightAveraging(avg_fn=lambda average, current, count: 3 * current)
    saver = ModelCheckpoint(tmp_path, every_n_train_steps=5)
    fit_layer(Regression(layer, lr=0.1), (6,), averaging, MomentSharpCallback(CAP), saver, enable_checkpointing=True)
    weight = torch.load(saver.best_model_path)["state_dict"]["net.weight"]
    assert all(0.9 * CAP < compute_matrix_norm(block) <= CAP for block in weight.chunk(3, 1))


class NeedsMask(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight, self.bias = nn.Parameter(torch.randn(6, 18)), nn.Parameter(torch.zeros(18))

    def forward(self, x, mask):
        return (x @ self.weight + self.bias) * mask


@pytest.mark.parametrize(
    "create",
    [
        lambda: register_packed(InputsFirst, None, "qkv")(),
        lambda: register_packed(InputsFirst, None, "qkv")(lambda x, w: F.linear(x, w.T), (6, 18)),
        lambda: register_packed(InputsFirst, None, "qkv")(lambda x, w: torch.einsum("bti,io->bto", x, w)),
        lambda: register_packed(InputsFirst, None, "qkv")(lambda x, w: sum(x @ part for part in w.chunk(3, 1))),
        lambda: register_packed(InputsFirst, Convolution((1,)), "qkv")(F.conv_transpose1d, (6, 6, 3)),
        lambda: register_packed(NeedsMask)(),
    ],
)
def test_undeclared_transposed_weight_is_rejected(create):
    with pytest.raises(ValueError, match=r"stored as \(in, out\).*transposed=True"):
        audit(create())


def test_orientation_check_accepts_outputs_first_and_calls_no_hook():
    layer, calls = register_packed(InputsFirst, None, "qkv")(lambda x, w: layer.activation(x) @ w.T), []
    layer.activation = nn.Identity()
    layer.activation.register_forward_hook(lambda *_: calls.append(1))
    norms = [row.norm for row in audit(layer)]
    assert not calls
    assert norms == pytest.approx(compute_part_norms(layer, (6,)), rel=1e-5)
    assert calls


def test_transposed_must_be_a_bool():
    with pytest.raises(TypeError, match="transposed must be"):
        Weight("weight", Dense(), PARTS, "yes")
