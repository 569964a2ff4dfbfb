"""Weights that a layer computes: audited as applied, never modified, and rejected by name for a cap."""

import copy
import functools

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils import parametrizations, parametrize, prune

from lightning_spectral import MomentSharpCallback, TrueNormAuditCallback, audit, spectral_bound
from tests.training import Regression, compute_jacobian_norm, compute_matrix_norm, create_loader, create_trainer

pytestmark = pytest.mark.filterwarnings("ignore:`torch.nn.utils.weight_norm`")

SHAPE = (3, 4)


class Standardised(nn.Conv1d):
    def forward(self, x):
        return F.conv1d(x, (self.weight - self.weight.mean()) / self.weight.std(), self.bias)


class MaskedInPlace(nn.Conv1d):
    def forward(self, x):
        self.weight.data[0] *= 0
        return super().forward(x)


class Renormed(nn.Linear):
    def forward(self, x):
        self.weight.data = torch.renorm(self.weight.data, 2, 0, 5)
        return super().forward(x)


class Equalised(nn.Linear):
    def forward(self, x):
        return x @ (self.weight * 1.0001).T


class MergedAdapter(nn.Linear):
    def __init__(self, inputs, outputs):
        super().__init__(inputs, outputs)
        self.down, self.up = nn.Parameter(torch.randn(2, inputs)), nn.Parameter(torch.zeros(outputs, 2))

    def forward(self, x):
        return F.linear(x, self.weight + self.up @ self.down)


def prune_weight(layer):
    return prune.l1_unstructured(layer, "weight", 0.5)


POINTWISE = functools.partial(nn.Conv1d, 3, 5, 1)
COMPUTED = {
    "weight_norm": lambda: nn.utils.weight_norm(POINTWISE()),
    "spectral_norm": lambda: nn.utils.spectral_norm(nn.Linear(4, 5)),
    "pruning": lambda: prune_weight(POINTWISE()),
    "parametrization WeightNorm": lambda: parametrizations.weight_norm(nn.Linear(4, 5)),
    "parametrization SpectralNorm": lambda: parametrizations.spectral_norm(POINTWISE()),
    "parametrization Orthogonal": lambda: parametrizations.orthogonal(nn.Linear(4, 5)),
    "parametrization Dropout": lambda: parametrize.register_parametrization(POINTWISE(), "weight", nn.Dropout()),
    "computed by pruning": lambda: prune_weight(Standardised(3, 5, 1)),
    "Standardised.forward transforms": lambda: Standardised(3, 5, 1),
    "MaskedInPlace.forward transforms": lambda: MaskedInPlace(3, 5, 1),
    "Renormed.forward transforms": lambda: Renormed(4, 5),
    "Equalised.forward transforms": lambda: Equalised(4, 5),
    "MergedAdapter.forward transforms": lambda: MergedAdapter(4, 5),
}


def compute_applied_norm(layer):
    basis = torch.eye(12).view(12, *SHAPE)
    with torch.no_grad():
        return compute_matrix_norm((layer.eval()(basis) - layer(0 * basis)).flatten(1))


def fit(layer, *callbacks):
    model = Regression(nn.Sequential(layer, nn.Flatten(), nn.Linear(15 if isinstance(layer, nn.Linear) else 20, 6)))
    create_trainer(*callbacks).fit(model, create_loader(SHAPE, batches=3))
    return model


@pytest.mark.parametrize("kind", COMPUTED)
def test_computed_weight_is_measured_as_next_applied_without_side_effects(kind):
    layer = COMPUTED[kind]()
    for parameter in layer.parameters():  # Any weight computed before this update is now stale.
        parameter.data += 3 * torch.randn_like(parameter)
    state, attributes, rng_state = copy.deepcopy(layer.state_dict()), dict(vars(layer)), torch.get_rng_state()
    with torch.autocast("cpu"):
        bound = spectral_bound(layer)
    with torch.inference_mode():
        (row,) = audit(layer).layers
    torch.testing.assert_close(layer.state_dict(), state, rtol=0, atol=0)
    assert vars(layer).keys() == attributes.keys()
    assert all(vars(layer)[name] is value for name, value in attributes.items())
    assert torch.equal(torch.get_rng_state(), rng_state)
    exact_norm = compute_applied_norm(layer)
    assert row.norm == pytest.approx(exact_norm, rel=1e-5)
    assert (1 - 1e-6) * exact_norm <= bound <= 1.02 * exact_norm


@pytest.mark.parametrize("kind", COMPUTED)
def test_computed_weight_is_rejected_and_suggested_exclude_works(kind):
    for mode in ("clip", "rescale", "penalty"):
        with pytest.raises(ValueError, match=rf"'net.0' cannot be controlled: .*{kind}.*exclude=\['net.0'\]"):
            fit(COMPUTED[kind](), MomentSharpCallback(0.1, mode))
    model = fit(COMPUTED[kind](), MomentSharpCallback(0.1, exclude=["net.0"]))
    assert compute_matrix_norm(model.net[2].weight) <= 0.1


@pytest.mark.parametrize("kind", ["spectral_norm", "parametrization SpectralNorm", "parametrization Dropout"])
def test_auditing_a_computed_weight_does_not_change_the_fit(kind):
    def fit_weights(*callbacks):
        torch.manual_seed(0)
        return fit(COMPUTED[kind](), *callbacks).state_dict()

    torch.testing.assert_close(fit_weights(TrueNormAuditCallback(every_n_steps=1)), fit_weights(), rtol=0, atol=0)


def test_bound_does_not_fill_parametrization_cache():
    layer = parametrizations.weight_norm(nn.Linear(4, 5))
    with parametrize.cached():
        spectral_bound(layer)
        assert layer.weight.requires_grad


def test_only_the_computed_weight_of_a_recurrent_layer_is_computed():
    layer = nn.utils.weight_norm(nn.GRU(3, 4, bidirectional=True), "weight_hh_l0")
    layer.weight_hh_l0_g.data *= 3
    norms = {row.name: row.norm for row in audit(layer).layers}
    layer(torch.zeros(1, 3))
    for name in ("weight_hh_l0", "weight_hh_l0_reverse"):
        assert norms[f"{name}.new"] == pytest.approx(compute_matrix_norm(getattr(layer, name)[8:]))


def test_computed_bias_is_supported(capsys):
    layer = parametrize.register_parametrization(nn.Linear(4, 5), "bias", nn.Tanh())
    fit(layer, MomentSharpCallback(0.1))
    assert compute_applied_norm(layer) <= 0.1
    assert "bias" not in capsys.readouterr().out


def create_subclass(base, forward):
    return type("Own", (base,), {"forward": forward})


def create_adapted_layer():
    layer = create_subclass(nn.Linear, lambda self, x: F.linear(x, self.weight) + F.linear(x, self.extra))(4, 5)
    layer.extra = nn.Parameter(torch.zeros(5, 4))
    return layer


def create_patched_layer():
    layer = nn.Linear(4, 5)
    layer.forward = lambda x: 2 * F.linear(x, layer.weight)
    return layer


def create_hooked_layer():
    layer = nn.Linear(4, 5)
    layer.raw = layer._parameters.pop("weight")
    layer.register_forward_pre_hook(lambda module, _: setattr(module, "weight", 2 * module.raw))
    layer(torch.zeros(4))
    return layer


def make_convolution_factory(forward):
    return lambda: create_subclass(nn.Conv1d, forward)(3, 5, 1, 2)


UNKNOWN = {
    "scales its output": lambda: create_subclass(nn.Linear, lambda self, x: 1.001 * F.linear(x, self.weight))(4, 5),
    "scales its input": lambda: create_subclass(nn.Linear, lambda self, x: F.linear(2 * x, self.weight))(
        4, 5
    ).bfloat16(),
    "adds its input": lambda: create_subclass(nn.Linear, lambda self, x: x + x @ self.weight.T)(4, 4),
    "samples its weight": lambda: create_subclass(nn.Linear, lambda self, x: F.linear(x, F.dropout(self.weight)))(4, 5),
    "needs two inputs": lambda: create_subclass(nn.Linear, lambda self, x, y: F.linear(x + y, self.weight))(4, 5),
    "has an adapter at zero": create_adapted_layer,
    "is patched": create_patched_layer,
    "is set by a hook": create_hooked_layer,
    "ignores its stride": make_convolution_factory(lambda self, x: F.conv1d(x, self.weight)),
    "mirrors odd sizes": make_convolution_factory(
        lambda self, x: F.conv1d(F.pad(x, (0, x.shape[-1] % 2), "reflect"), self.weight, None, 2)
    ),
    "upsamples": make_convolution_factory(lambda self, x: F.conv1d(x, self.weight, None, 2).repeat_interleave(2, -1)),
    "has a relu": make_convolution_factory(lambda self, x: F.conv1d(x, self.weight, None, 2).relu()),
}


@pytest.mark.parametrize("kind", UNKNOWN)
def test_forward_that_is_not_one_product_has_no_bound(kind):
    layer = UNKNOWN[kind]()
    for parameter in layer.parameters():
        nn.init.zeros_(parameter)
    with pytest.raises(ValueError, match="not known"):
        spectral_bound(layer)
    assert "not known" in audit(nn.Sequential(layer, nn.Linear(2, 2))).left_out["0"]
    with pytest.raises(ValueError, match=r"exclude=\['net.0'\]"):
        fit(layer, MomentSharpCallback(1.0))


def test_trace_leaves_stateful_layer_unchanged():
    class StatefulConv(nn.Conv1d):
        def forward(self, x):
            self.sizes.append(x.shape)
            self.pad = nn.ZeroPad1d(x.shape[-1] % 2)
            return super().forward(self.pad(x))

    layer = StatefulConv(3, 5, 2)
    layer.sizes = []
    bound = spectral_bound(layer)
    assert (layer.sizes, hasattr(layer, "pad")) == ([], False)
    assert bound >= compute_jacobian_norm(layer, (3, 9))


def test_input_size_is_ignored_if_subclass_may_resize():
    layer = create_subclass(nn.Conv1d, lambda self, x: F.conv1d(x.reshape(1, 1, -1), self.weight))(1, 1, 2)
    layer.weight.data = torch.tensor([[[1.0, -1.0]]])
    assert spectral_bound(layer, 2) >= compute_matrix_norm(
        F.conv1d(torch.eye(40).unsqueeze(1), layer.weight).flatten(1)
    )
