"""Every public entry on a simulated device without float64, against the same call on the CPU."""

import copy
import functools

import pytest
import torch
import torch._lazy.ts_backend
from lightning.pytorch.callbacks import EarlyStopping, ModelCheckpoint
from lightning.pytorch.strategies import SingleDeviceStrategy
from torch import nn

from lightning_spectral import (
    CertifiedAccuracy,
    KroneckerLinear,
    KyFanCertificateCallback,
    MomentSharpCallback,
    TrueNormAuditCallback,
    audit,
    kroneckerize,
    lipschitz_bound,
    spectral_bound,
)
from lightning_spectral.analysis import certified_radius
from lightning_spectral.functional.linalg.devices import get_work_device
from lightning_spectral.layers.shards import is_same_view, write_weights
from lightning_spectral.operators import convolution_bound
from lightning_spectral.recipes import CertifiedClassifier, PatchConvNet
from tests.processes import run_distributed_checks
from tests.simulated_device import NAME, SimulatedAccelerator, register_device
from tests.training import Regression, compute_jacobian_norm, create_loader, create_trainer

CAP = 0.4


class Subclass(nn.Linear):
    def forward(self, x):
        return x @ self.weight.T + self.bias


def create_network():
    torch.manual_seed(0)
    convolution = nn.Unflatten(1, (2, 6)), nn.Conv1d(2, 4, 3), nn.BatchNorm1d(4), nn.Flatten()
    return nn.Sequential(*convolution, KroneckerLinear(16, 16, 2), nn.Tanh(), Subclass(16, 16), nn.Linear(16, 6))


def create_device_trainer(device, *callbacks, **settings):
    if device == NAME:
        settings |= {"accelerator": SimulatedAccelerator(), "strategy": SingleDeviceStrategy(f"{NAME}:0")}
    return create_trainer(*callbacks, **settings)


def check_simulation_rejects_what_mps_rejects(directory):
    tensor = torch.ones(3, device=NAME)
    for create in (tensor.double, lambda: tensor.sum(dtype=torch.float64), lambda: torch.ones(1).double().to(NAME)):
        with pytest.raises(TypeError, match="float64"):
            create()
    with pytest.raises(RuntimeError, match="same device"):
        tensor + torch.ones(3)


def check_bounds(directory):
    on_cpu, on_device = create_network(), create_network().to(NAME)
    assert audit(on_device, caps=1.0).records() == audit(on_cpu, caps=1.0).records()
    for index in (1, 4, 6, 7):
        assert spectral_bound(on_device[index]) == spectral_bound(on_cpu[index])
    assert spectral_bound(on_device[1], 6) == spectral_bound(on_cpu[1], 6) >= compute_jacobian_norm(on_cpu[1], (2, 6))
    assert convolution_bound(on_device[1].weight, (1,), (1,), 1) == spectral_bound(on_cpu[1])


def check_certificates(directory):
    on_cpu, on_device, inputs = create_network(), create_network().to(NAME), torch.rand(16, 12)
    assert lipschitz_bound(on_device, inputs.to(NAME)) == lipschitz_bound(on_cpu, inputs)
    classes, expected = certified_radius(on_cpu, inputs)
    device_classes, radii = certified_radius(on_device, inputs.to(NAME))
    assert device_classes.device.type == radii.device.type == NAME
    assert torch.equal(device_classes.cpu(), classes)
    assert ((1 - 1e-6) * expected <= radii.cpu()).all() and (radii.cpu() <= expected).all()
    metric = CertifiedAccuracy(expected.quantile(0.5).item(), input_std=1).to(NAME)
    assert metric(on_device, inputs.to(NAME), device_classes).item() == 0.5
    assert {parameter.device.type for parameter in on_device.parameters()} == {NAME}


def check_kronecker_conversion(directory):
    on_cpu = nn.Sequential(nn.Linear(256, 256))
    on_device, inputs = copy.deepcopy(on_cpu).to(NAME), torch.randn(3, 256)
    assert kroneckerize(on_device, "0") == kroneckerize(on_cpu, "0")
    torch.testing.assert_close(on_device(inputs.to(NAME)).cpu(), on_cpu(inputs))
    torch.testing.assert_close(on_device[0].to_dense().cpu(), on_cpu[0].to_dense())
    assert KroneckerLinear(16, 16, 2, device=NAME).weight.device.type == NAME


def check_fit_and_resume(create_callback, directory):
    results = {}
    for device in ("cpu", NAME):
        for epoch_count, path in ((1, None), (2, directory / device / "last.ckpt")):
            model = Regression(create_network(), optimizer=torch.optim.SGD)
            auditor = TrueNormAuditCallback(4, lipschitz_input_shape=(1, 12))
            monitors = ModelCheckpoint(directory / device, monitor="audit/max_bound", save_last=True)
            callbacks = create_callback(), auditor, monitors, EarlyStopping("audit/max_bound")
            fitted = create_device_trainer(device, *callbacks, max_epochs=epoch_count, enable_checkpointing=True)
            fitted.fit(model, create_loader(batches=4), create_loader(batches=1), ckpt_path=path)
        results[device] = model.cpu().state_dict(), dict(fitted.callback_metrics)
    torch.testing.assert_close(results[NAME], results["cpu"], rtol=1e-3, atol=1e-5)
    if getattr(callbacks[0], "mode", "penalty") != "penalty":
        assert 0.3 * CAP < compute_jacobian_norm(model.net[7], (16,)) <= CAP


def check_recipe(directory):
    images = torch.utils.data.TensorDataset(torch.rand(8, 3, 4, 4), torch.arange(8))
    batches = torch.utils.data.DataLoader(images, 4)
    model = CertifiedClassifier(PatchConvNet((2,), (4,), 8, input_shape=(3, 4, 4)))
    fitted = create_device_trainer(NAME, MomentSharpCallback(1.0), gradient_clip_val=1.0)
    fitted.fit(model, batches, batches)
    assert 0 <= fitted.callback_metrics["val/certified_accuracy"] <= 1
    assert 0.9 < compute_jacobian_norm(model.cpu().network.fc, (16,)) <= 1


def check_write_on_lazy_tensors(directory):
    """torch's lazy tensor backend is the one that XLA is built on."""
    torch._lazy.ts_backend.init()
    parameter, value = nn.Parameter(torch.ones(2, 2).to("lazy")), torch.zeros(2, 2).to("lazy")
    assert parameter.data_ptr() == value.data_ptr()
    write_weights([parameter], [value])
    assert not parameter.cpu().any()


CALLBACKS = {mode: functools.partial(MomentSharpCallback, CAP, mode) for mode in ("clip", "rescale", "penalty")}
CALLBACKS["ky_fan"] = KyFanCertificateCallback
CHECKS = {
    check.__name__: check
    for check in (
        check_simulation_rejects_what_mps_rejects,
        check_bounds,
        check_certificates,
        check_kronecker_conversion,
        check_recipe,
        check_write_on_lazy_tensors,
    )
} | {f"check_fit_{name}": functools.partial(check_fit_and_resume, create) for name, create in CALLBACKS.items()}


def run_with_device(check, directory):
    register_device()
    check(directory)


@pytest.fixture(scope="module")
def failures(tmp_path_factory):
    checks = {name: functools.partial(run_with_device, check) for name, check in CHECKS.items()}
    return run_distributed_checks(checks, 1, tmp_path_factory.mktemp("simulated"))


@pytest.mark.parametrize("name", CHECKS)
def test_on_simulated_device(name, failures):
    assert not failures[name], failures[name]


@pytest.mark.parametrize(("device", "expected"), [("cpu", "cpu"), ("cuda:1", "cuda:1"), ("xla:0", "cpu")])
def test_work_device(device, expected):
    assert get_work_device(torch.device(device)) == torch.device(expected)


def test_is_same_view_compares_layout_as_well_as_address():
    matrix = nn.Parameter(torch.randn(3, 3, dtype=torch.complex64))
    kernel = torch.randn(4, 3, 1, 1).as_strided((4, 3, 1, 1), (3, 1, 3, 3))
    assert is_same_view(matrix, matrix.detach()[None][0])
    assert is_same_view(kernel, kernel.flatten().view(kernel.shape))
    for other in (matrix.T, matrix.conj(), matrix[:2], matrix.clone(), matrix.to("meta")):
        assert not is_same_view(matrix, other)
    assert not is_same_view(matrix.to("meta"), matrix.to("meta"))
