"""A parameter that stacks several matrices is one operator for each: registered, or held by tensordict."""

import copy
import functools
import math

import pytest
import torch
from lightning.pytorch.loggers import TensorBoardLogger
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

from lightning_spectral import (
    KyFanCertificateCallback,
    MomentSharpCallback,
    SpectralController,
    TrueNormAuditCallback,
    audit,
    clip_weights,
    register_layer,
    spectral_bound,
)
from lightning_spectral.functional.linalg import devices
from lightning_spectral.layers.bucket import create_buckets
from lightning_spectral.layers.selection import select_layers
from lightning_spectral.operators import Dense, Weight
from tests.test_graph_replay import Device
from tests.training import Regression, compute_jacobian_norm, compute_matrix_norm, create_loader, create_trainer

CAP = 0.5


class Stacked(nn.Module):
    """Three maps from 12 inputs to a gate and an up projection of 2 outputs each."""

    def __init__(self, transposed=False, interleaved=False, has_stack_axis=True):
        super().__init__()
        self.transposed, self.interleaved, self.shape = (
            transposed,
            interleaved,
            (3, 12, 4) if transposed else (3, 4, 12),
        )
        weight = torch.randn(self.shape, generator=torch.Generator().manual_seed(0))
        self.fused = nn.Parameter(weight if has_stack_axis else weight.flatten(0, 1))

    def project(self, x):
        weight = self.fused.view(self.shape)
        fused = x @ (weight if self.transposed else weight.mT)
        return (fused[..., ::2], fused[..., 1::2]) if self.interleaved else fused.chunk(2, -1)

    def forward(self, x):
        gate, up = self.project(x)
        return (gate.tanh() + up).transpose(0, 1).flatten(1)

    def compute_matrices(self):
        gates, ups = self.project(torch.eye(12, dtype=self.fused.dtype))
        return {f"fused.{i}.{part}": x[i] for i in range(3) for part, x in (("gate", gates), ("up", ups))}

    def compute_norms(self):
        return {name: compute_matrix_norm(matrix) for name, matrix in self.compute_matrices().items()}


register_layer(Stacked, lambda x: [Weight("fused", Dense(), ("gate", "up"), x.transposed, 3, x.interleaved)])

with_every_layout = pytest.mark.parametrize(
    "layout", [(x, y, z) for x in (False, True) for y in (False, True) for z in (False, True)], ids=str
)


@with_every_layout
def test_audit_bound_and_clip_see_each_matrix(layout):
    layer = Stacked(*layout)
    norms = layer.compute_norms()
    assert {x.name: x.norm for x in audit(layer)} == pytest.approx(norms)
    assert max(norms.values()) <= spectral_bound(layer) <= 1.01 * max(norms.values())
    clip_weights(layer, {"*": CAP, "fused.1": 2 * CAP, "fused.2.up": None}, scaling="rms")
    clipped = layer.compute_norms()
    assert clipped.pop("fused.2.up") == norms["fused.2.up"]
    for name, norm in clipped.items():
        assert 0.95 < norm / (CAP * math.sqrt(2 / 12) * (2 if name.startswith("fused.1") else 1)) <= 1


@with_every_layout
def test_penalty_gradient_matches_autograd(layout):
    layer, reference = Stacked(*layout), Stacked(*layout)
    module = Regression(layer, 0.01, torch.optim.SGD)
    module.training_step = lambda batch: 0 * layer.fused.sum()
    sum(0.1 * (torch.linalg.svdvals(x).sum() / 2) ** 2 for x in reference.compute_matrices().values()).backward()
    create_trainer(KyFanCertificateCallback((2,), 0.1)).fit(module, create_loader(batches=1))
    torch.testing.assert_close(layer.fused, reference.fused - 0.01 * reference.fused.grad)


@pytest.mark.parametrize("algorithm", ["subspace", "polynomial"])
@pytest.mark.parametrize("precision", ["32", "bf16-true"])
def test_fit_holds_each_matrix(algorithm, precision):
    module = Regression(Stacked(True, True), lr=0.05)
    create_trainer(MomentSharpCallback(CAP, algorithm=algorithm), precision=precision).fit(module, create_loader())
    assert all(0.8 * CAP < norm <= CAP for norm in module.net.compute_norms().values())


@pytest.mark.parametrize("options", [{"max_update": 0.1, "project_gradients": True}, {"mode": "penalty"}])
def test_replayed_graph_equals_eager_step(options, monkeypatch):
    create_callback = functools.partial(MomentSharpCallback, {"*": CAP, "*.2.up": None}, **options)
    device = Device("cpu", monkeypatch)
    device.assert_replay_equals_eager(create_callback, lambda: Regression(Stacked(True, True)), batches=6)
    assert device.replay_count


class Experts(nn.Module):
    def __init__(self, count):
        super().__init__()
        self.fused = nn.Parameter(torch.randn(count, 8, 12))

    def forward(self, x):
        return (x @ self.fused.mT).mean(0)[:, :6]


register_layer(Experts, lambda x: [Weight("fused", Dense(), ("gate", "up"), False, len(x.fused))])


def test_large_stack_is_logged_as_its_maximum(tmp_path):
    model, logger = nn.Sequential(layer := Experts(17)), TensorBoardLogger(tmp_path)
    callbacks = MomentSharpCallback("initial"), TrueNormAuditCallback()
    create_trainer(*callbacks, logger=logger, log_every_n_steps=1).fit(Regression(model), create_loader(batches=2))
    events = EventAccumulator(logger.log_dir).Reload()
    tags = [tag for tag in events.Tags()["scalars"] + events.Tags()["histograms"] if "fused." in tag]
    assert {tag.split("/")[1] for tag in tags} == {"net.0.fused.max.gate", "net.0.fused.max.up"}
    expected = max(map(compute_matrix_norm, layer.fused[:, :4]))
    assert events.Scalars("audit/net.0.fused.max.gate/spectral_norm")[-1].value == pytest.approx(expected)
    assert expected <= events.Scalars("moment_sharp/net.0.fused.max.gate/bound")[-1].value <= 1.05 * expected
    assert len(callbacks[0].bounds) == len(callbacks[1].report) == 34


class KernelCounter(TorchDispatchMode):
    count = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.count += not func.is_view
        return func(*args, **kwargs or {})


@pytest.mark.parametrize("options", [{}, {"project_gradients": True, "max_update": 0.1}], ids=str)
def test_kernel_count_is_independent_of_the_expert_count(options, monkeypatch):
    monkeypatch.setattr(devices, "is_launch_bound", lambda _: True)
    counts = []
    for expert_count in (2, 16):
        layer = Experts(expert_count)
        optimizer = torch.optim.SGD(layer.parameters(), lr=0.05)
        with SpectralController(layer, optimizer, CAP, algorithm="polynomial", **options):
            for _ in range(3):
                layer.fused.grad = torch.randn_like(layer.fused)
                with KernelCounter() as counter:
                    optimizer.step()
        counts.append(counter.count)
    assert counts[0] == counts[1]


def test_router_with_the_shape_of_an_expert_does_not_enlarge_buckets():
    model = nn.ModuleList(layer for _ in range(4) for layer in (nn.Linear(12, 2), Stacked()))
    buckets = create_buckets(select_layers(model).layers, max_entries=model[1].fused.numel())
    assert [len(bucket.names) for bucket in buckets] == [4, 6, 6, 6, 6]


def test_wrong_stack_size_is_refused():
    layer_type = type("Miscounted", (Stacked,), {})
    register_layer(layer_type, lambda _: [Weight("fused", Dense(), stack_size=4)])
    with pytest.raises(ValueError, match=r"a weight of shape \(3, 4, 12\) is not 4 x Dense"):
        spectral_bound(layer_type())


class TensorDictParams(nn.Module):
    """Registers the parameters of ``members`` as the class of that name in tensordict does."""

    def __init__(self, members):
        super().__init__()
        self.batch_size = torch.Size([len(members)])
        self._parameters.update({x: nn.Parameter(y) for x, y in torch.func.stack_module_state(members)[0].items()})


def test_ensemble_takes_its_operators_from_the_template():
    members = [nn.Sequential(nn.Conv1d(2, 3, 2, 2), nn.LayerNorm(2), nn.Linear(2, 5)) for _ in range(2)]
    loss = nn.ModuleDict({"critic_params": TensorDictParams(members)})
    vars(loss)["critic"] = copy.deepcopy(members[0])
    bounds = clip_weights(loss, CAP, include_normalization=True)
    for index, member in enumerate(members):
        member.load_state_dict({name: x[index] for name, x in loss.critic_params._parameters.items()})
        assert member[1].weight.max() <= bounds["critic_params.1"] <= CAP
        for position, shape in ((0, (2, 4)), (2, (2,))):
            norm = compute_jacobian_norm(member[position], shape)
            assert 0.9 * CAP < norm <= bounds[f"critic_params.{position}.weight.{index}"] <= CAP


@pytest.mark.filterwarnings("ignore")
def test_torchrl_critics_and_actor_hold_their_caps():
    modules, objectives = (pytest.importorskip(f"torchrl.{name}") for name in ("modules", "objectives"))
    actor = modules.Actor(nn.Linear(5, 2))
    critic = modules.ValueOperator(modules.MLP(7, 1, num_cells=[8]), in_keys=["observation", "action"])
    loss = objectives.TD3Loss(actor, critic, bounds=(-1, 1))
    updater, optimizer = objectives.SoftUpdate(loss, eps=0.9), torch.optim.Adam(loss.parameters(), lr=0.1)
    outcome = {"observation": torch.randn(16, 5), "reward": torch.full((16, 1), 10.0), "done": torch.zeros(16, 1) > 0}
    batch = {"observation": torch.randn(16, 5), "action": torch.rand(16, 2), "next": outcome}
    with SpectralController(loss, optimizer, CAP) as controller:
        for _ in range(8):
            optimizer.zero_grad()
            losses = loss(pytest.importorskip("tensordict").TensorDict(batch, [16]))
            (losses["loss_actor"] + losses["loss_qvalue"]).backward()
            optimizer.step()
            updater.step()
        assert len(controller.certify_weights()) == 5
    assert 0.8 * CAP < compute_matrix_norm(actor.module.weight) <= CAP
    for index in range(2):
        with loss.qvalue_network_params[index].to_module(critic):
            for layer in critic.module[0], critic.module[2]:
                basis = torch.eye(layer.in_features)
                assert 0.8 * CAP < compute_matrix_norm(layer(basis) - layer(0 * basis)) <= CAP


def create_normalized_module(lr):
    torch.manual_seed(0)
    return Regression(nn.Sequential(Stacked(True, True), nn.BatchNorm1d(6), nn.LayerNorm(6)), lr)


with_every_mode = pytest.mark.parametrize(
    "options", [{}, {"algorithm": "polynomial"}, {"mode": "rescale"}, {"mode": "penalty"}], ids=str
)


@with_every_mode
def test_initial_caps_leave_the_starting_weights_unchanged(options):
    module = create_normalized_module(lr=0)
    module.net[1].momentum = 0
    expected = copy.deepcopy(list(module.parameters()))
    callback = MomentSharpCallback("initial", include_normalization=True, **options)
    create_trainer(callback).fit(module, create_loader(batches=2))
    assert len(callback.caps) == 8
    torch.testing.assert_close(list(module.parameters()), expected, rtol=1e-6, atol=1e-6)


@with_every_mode
def test_resume_is_exact(options, tmp_path):
    def fit(max_epochs, path=None):
        callback = MomentSharpCallback({"*": CAP, "*.0.gate": None}, include_normalization=True, **options)
        module, trainer = create_normalized_module(lr=0.05), create_trainer(callback, max_epochs=max_epochs)
        trainer.fit(module, create_loader(batches=3), ckpt_path=path)
        trainer.save_checkpoint(tmp_path / f"{max_epochs}.ckpt")
        return module.state_dict()

    fit(1)
    torch.testing.assert_close(fit(2, tmp_path / "1.ckpt"), fit(2), rtol=0, atol=0)
