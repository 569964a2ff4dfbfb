"""Every matrix and gain that a transformers model applies is measured, and is under its cap after training."""

import importlib
import inspect
import re
from pathlib import Path

import pytest
import torch
import transformers

from lightning_spectral import MomentSharpCallback, SpectralController, audit
from lightning_spectral.integrations.transformers import SpectralTrainerCallback
from lightning_spectral.layers.selection import select_layers
from tests.architectures import CONFIGS, TOKENS, compute_applied_gains, compute_applied_norms, create_model
from tests.training import Regression, create_loader, create_trainer

CAP, GATE_CAP = 0.5, 0.25
SETTINGS = {"subspace": {}, "polynomial": {"algorithm": "polynomial"}, "rescale": {"mode": "rescale"}}


def compute_loss(model):
    outputs = model(TOKENS).last_hidden_state
    return (outputs - 5 * torch.randn(outputs.shape, generator=torch.Generator().manual_seed(0))).square().mean()


def get_max_norm(model):
    """Gates get a lower cap, which shows whether they are told from the up projections."""
    is_fused = any(name.endswith("gate_up_proj") for name, _ in model.named_parameters())
    return {"*": CAP} | ({"*.gate_up_proj.*.gate": GATE_CAP} if is_fused else {})


def assert_caps_held(model, bounds):
    norms = compute_applied_norms(model) | {name: [gain] for name, gain in compute_applied_gains(model).items()}
    for name, values in norms.items():
        cap = GATE_CAP if name.endswith("gate_up_proj.gate") else CAP
        assert 0.6 * cap < max(values) <= cap, name
    applied = sorted(norm for values in norms.values() for norm in values)
    for norm, bound in zip(applied, sorted(bounds.values()), strict=True):
        assert norm <= bound * (1 + 1e-6) <= 1.1 * norm


@pytest.mark.parametrize("name", CONFIGS)
def test_audit_reports_exactly_the_applied_matrices(name):
    model = create_model(name)
    report, norms = audit(model), compute_applied_norms(model)
    for key, expected in norms.items():
        # A parameter's name becomes that of its module, or is followed by the expert's index and the part.
        pattern = re.sub(r"(\.weight)?(\.gate|\.up)?$", r"(\.weight)?(\.\\d+)?\2", key, count=1)
        assert [x.norm for x in report if re.fullmatch(pattern, x.name)] == pytest.approx(expected), key
    assert len(report) == sum(map(len, norms.values()))
    matrices = {key for key, x in model.named_parameters() if x.ndim > 1}
    assert all(report.left_out[key].startswith("embeddings") for key in matrices & report.left_out.keys())


@pytest.mark.parametrize("setting", SETTINGS)
@pytest.mark.parametrize("name", CONFIGS)
def test_controller_holds_every_cap(name, setting):
    model = create_model(name)
    for parameter in model.parameters():
        torch.nn.init.normal_(parameter, std=0.3)
    optimizer = torch.optim.Adam(model.parameters(), lr=0.02)
    options = {"include_normalization": True, **SETTINGS[setting]}
    with SpectralController(model, optimizer, get_max_norm(model), **options) as controller:
        for _ in range(4):
            optimizer.zero_grad()
            compute_loss(model).backward()
            optimizer.step()
        assert_caps_held(model, controller.certify_weights())


def test_lightning_callback_holds_every_cap_with_grouped_experts():
    model = create_model("gpt_oss", experts_implementation="batched_mm")
    module = Regression(model, lr=0.02)
    module.training_step = lambda batch: compute_loss(model)
    options = {"include_normalization": True, "project_gradients": True, "max_update": 0.1}
    create_trainer(callback := MomentSharpCallback(get_max_norm(model), **options)).fit(
        module, create_loader(batches=4)
    )
    model.set_experts_implementation("eager")
    assert_caps_held(model, callback.bounds)


def test_transformers_trainer_holds_every_cap(tmp_path):
    model = create_model("mixtral")
    callback = SpectralTrainerCallback(get_max_norm(model), include_normalization=True)
    arguments = transformers.TrainingArguments(
        tmp_path, max_steps=4, learning_rate=0.02, use_cpu=True, save_strategy="no", disable_tqdm=True
    )
    trainer = transformers.Trainer(model, arguments, train_dataset=[{"input_ids": TOKENS[0]}], callbacks=[callback])
    trainer.compute_loss = lambda model, *_, **__: compute_loss(model)
    trainer.train()
    assert_caps_held(model, callback.bounds)


def list_expert_classes():
    """The name of each class of experts and each router in the installed transformers, with its module's."""
    for path in sorted(Path(transformers.__file__).parent.glob("models/*/modeling_*.py")):
        for name in re.findall(
            r"^class (\w+(?:Experts|ExpertGLU|Router))\((?:nn\.Module|nn\.Linear)\)", path.read_text(), re.M
        ):
            yield f"transformers.models.{path.parent.name}.{path.stem}", name


def create_on_meta_device(module, name):
    """An instance from the first of the module's default configs that has the fields that it needs, if one has."""
    layer_type = getattr(module, name)
    signature = inspect.signature(layer_type.__init__).parameters
    sizes = {key: 4 for key, x in list(signature.items())[1:] if x.default is x.empty and key != "config"}
    for config_type in [x for key, x in vars(module).items() if key.endswith("Config") and inspect.isclass(x)]:
        try:
            with torch.device("meta"):
                return layer_type(**({"config": config_type()} if "config" in signature else {}), **sizes)
        except Exception:  # The class takes another of the configs.
            continue
    return None


@pytest.mark.slow
def test_every_family_of_experts_is_described():
    classes, undescribed, built_count = list(list_expert_classes()), {}, 0
    for module_name, name in classes:
        if (layer := create_on_meta_device(importlib.import_module(module_name), name)) is not None:
            selection, built_count = select_layers(layer), built_count + 1
            undescribed |= {f"{name}.{x.id}": x.unsupported_reason for x in selection.layers if x.unsupported_reason}
            undescribed |= {
                f"{name}.{key}": y for key, (x, y) in selection.left_out.items() if x.ndim > 1 and "norm" not in key
            }
    assert undescribed == {}
    assert built_count > 0.9 * len(classes) > 100
