"""Caps and penalties on peft layers, against the matrix that each layer's own ``forward`` applies."""

import copy
import functools

import peft
import pytest
import torch
import torch.distributed as dist
import transformers
from lightning.pytorch.callbacks import EMAWeightAveraging, ModelCheckpoint
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel
from torch.utils._python_dispatch import TorchDispatchMode

from lightning_spectral import (
    KyFanCertificateCallback,
    MomentSharpCallback,
    SpectralController,
    TrueNormAuditCallback,
    clip_weights,
)
from lightning_spectral.integrations.transformers import SpectralTrainerCallback
from lightning_spectral.operators.adapted.products import AdaptedProducts
from tests.adapter_cases import (
    ADAPTED,
    CASES,
    compute_applied_matrix,
    compute_distance,
    compute_norm,
    create_config,
    create_controller,
    create_model,
    perturb_adapters,
    take_step,
)
from tests.processes import all_gather_values, run_distributed_checks
from tests.test_graph_replay import Device
from tests.training import Regression, compute_jacobian_norm, compute_matrix_norm, create_loader, create_trainer

FAMILIES = ["lora", "dora", "lokr", "conv1d"]


def assert_equal(first, second):
    torch.testing.assert_close(first, second, rtol=0, atol=0)


def get_base(model):
    return model.get_submodule(ADAPTED).base_layer.weight


def create_case_loader(name, batches=8):
    output_shape = create_model(name)(torch.zeros(1, *CASES[name].input_shape)).shape[1:]
    return create_loader(CASES[name].input_shape, output_shape, batches)


def train_under_cap(model, name="lora", max_norm="initial", step_count=8, **options):
    """Checks the cap after every step and after the proof. Returns the layer's change and its norm, over the cap."""
    base, start = get_base(model).clone(), compute_applied_matrix(model, name)
    controller, optimizer = create_controller(model, max_norm, 2e-2, **options)
    with controller:
        for _ in range(step_count):
            take_step(model, optimizer, name)
            assert compute_norm(model, name) <= 1.02 * controller.caps[ADAPTED]
        bound, cap = controller.certify_weights()[ADAPTED], controller.caps[ADAPTED]
    norm = compute_norm(model, name)
    assert norm <= bound <= cap
    assert_equal(get_base(model), base)
    return compute_distance(compute_applied_matrix(model, name), start) / cap, norm / cap


@pytest.mark.parametrize("algorithm", ["subspace", "polynomial"])
@pytest.mark.parametrize("name", CASES)
def test_initial_cap_holds_while_the_adapter_grows(name, algorithm):
    model = create_model(name)
    initial_norm = compute_norm(model, name)
    change, ratio = train_under_cap(model, name, algorithm=algorithm)
    assert change > 0.1
    assert ratio > 0.9
    assert compute_norm(model, name) <= (1.08 if "conv" in name else 1.02) * initial_norm


@pytest.mark.parametrize("name", FAMILIES)
def test_rescale_holds_the_cap(name):
    model = create_model(name)
    assert train_under_cap(model, name, 1.1 * compute_norm(model, name), mode="rescale")[1] > 0.9


@pytest.mark.parametrize("algorithm", ["subspace", "polynomial"])
def test_base_whose_singular_values_are_all_just_under_the_cap(algorithm):
    model = create_model()
    nn.init.orthogonal_(get_base(model))
    assert train_under_cap(model, max_norm=1.002, algorithm=algorithm)[0] > 0.01


def test_training_reaches_a_target_under_the_cap_despite_a_proof_at_each_step():
    model = create_model(lora_alpha=2)
    left, values, right = torch.linalg.svd(get_base(model), full_matrices=False)
    values[0], values[-1] = 0.5 * values[0], 0.95 * values[0]
    target, errors = (left * values @ right).mT, []
    controller, optimizer = create_controller(model, certify_every=1)
    with controller:
        for _ in range(150):
            optimizer.zero_grad()
            loss = (model(torch.eye(96)) - model(torch.zeros(96)) - target).square().sum()
            loss.backward()
            optimizer.step()
            errors.append(loss.item())
    assert errors[-1] < 0.01 * errors[0]


@pytest.mark.parametrize("algorithm", ["subspace", "polynomial"])
@pytest.mark.parametrize("name", ["lora", "dora", "lokr"])
def test_adapter_under_the_cap_trains_as_without_it(name, algorithm):
    capped, plain = create_model(name), create_model(name)
    controller, optimizer = create_controller(capped, 50.0, algorithm=algorithm)
    with controller:
        for model, own in ((capped, optimizer), (plain, torch.optim.Adam(plain.parameters(), 1e-2))):
            torch.manual_seed(1)
            for _ in range(3):
                take_step(model, own, name)
        controller.certify_weights()
    assert_equal(capped.state_dict(), plain.state_dict())


@pytest.mark.parametrize("adapter_dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("name", ["lora", "dora"])
def test_bfloat16_base(name, adapter_dtype):
    model = create_model(name, nn.Linear(96, 80, dtype=torch.bfloat16))
    for parameter in filter(lambda parameter: parameter.requires_grad, model.parameters()):
        parameter.data = parameter.data.to(adapter_dtype)
    assert train_under_cap(model, name)[0] > 0.1


def test_step_does_not_copy_or_decompose_the_base():
    class SizeRecorder(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            result = func(*args, **kwargs or {})
            if isinstance(result, torch.Tensor) and not result.is_meta and not func.is_view:
                sizes.append(result.numel())
            return result

    model, sizes = create_model(base=nn.Linear(256, 256)), []
    controller, optimizer = create_controller(model, lr=0.05, max_update=0.5, project_gradients=True)
    with controller:
        for _ in range(3):
            sizes.clear()
            model(torch.randn(4, 256)).square().mean().neg().backward()
            with SizeRecorder():
                optimizer.step()
    assert 0 < max(sizes) < get_base(model).numel() / 10


def test_convolution_step_measures_only_the_frequencies_near_the_cap(monkeypatch):
    def record_count(products, vectors, adjoint=False):
        counts.append(vectors.shape[1])
        return multiply_base(products, vectors, adjoint)

    model, counts, multiply_base = create_model("conv1d"), [], AdaptedProducts.multiply_base
    monkeypatch.setattr(AdaptedProducts, "multiply_base", record_count)
    # A low-pass base has its norm at frequency 0, and the input's alternating signs train the highest frequency.
    get_base(model).data.copy_(torch.randn(6, 24, 1) * torch.tensor([0.05, 0.1, 0.05]))
    inputs, ratios = torch.randn(16, 24, 1) * torch.tensor([1.0, -1.0]).repeat(12), []
    controller, optimizer = create_controller(model, lr=5e-3, algorithm="subspace")
    with controller:
        for _ in range(40):
            optimizer.zero_grad()
            model(inputs).square().mean().neg().backward()
            optimizer.step()
            ratios.append(compute_norm(model, "conv1d") / controller.caps[ADAPTED])
    assert 0.96 < max(ratios) <= 1.02
    assert counts[-1] < counts[0]


def test_frozen_factor_and_frozen_adapter_keep_their_values():
    model = create_model()
    model.add_adapter("other", create_config("lora", r=3))
    model.base_model.set_adapter(["other", "default"])
    layer = perturb_adapters(model, 0.02).get_submodule(ADAPTED)
    frozen = [module.requires_grad_(False).weight for module in (*layer.lora_A.values(), layer.lora_B.other)]
    before = copy.deepcopy(frozen)
    assert train_under_cap(model)[1] > 0.98
    assert_equal(frozen, before)


@pytest.mark.parametrize("name", FAMILIES)
def test_clip_weights_lowers_only_the_adapter(name):
    model = create_model(name)
    cap, base = 1.2 * compute_norm(model, name), get_base(model).clone()
    assert compute_norm(perturb_adapters(model), name) > 1.2 * cap
    bound = clip_weights(model, cap)[ADAPTED]
    assert 0.9 * cap < compute_norm(model, name) <= bound <= cap
    assert_equal(get_base(model), base)


def test_base_over_its_cap_is_refused_before_any_change():
    model = perturb_adapters(create_model())
    before, cap = copy.deepcopy(model.state_dict()), 0.999 * compute_matrix_norm(get_base(model))
    message = "frozen base weight.*base_model.model.0.*initial"
    with pytest.raises(ValueError, match=message):
        clip_weights(model, cap)
    with pytest.raises(ValueError, match=message):
        create_trainer(MomentSharpCallback(cap)).fit(Regression(model), create_case_loader("lora"))
    controller, _ = create_controller(model, 100.0)
    with controller:
        controller.max_norm = cap
        take_step(model, torch.optim.SGD(model.parameters(), 0))
        with pytest.raises(ValueError, match=message):
            controller.certify_weights()
    assert_equal(model.state_dict(), before)


def test_frozen_dora_magnitudes_are_refused():
    model = create_model("dora")
    model.get_submodule(ADAPTED).lora_magnitude_vector.requires_grad_(False)
    with pytest.raises(ValueError, match="DoRA magnitudes"):
        create_controller(model)


def test_rms_scaling_uses_the_fans_of_the_base():
    controller, _ = create_controller(create_model("fan_in_fan_out"), 2.0, scaling="rms")
    with controller:
        assert controller.caps == {ADAPTED: pytest.approx(2 * (80 / 96) ** 0.5)}


def test_merging_and_disabling_during_a_run():
    model = create_model()
    controller, optimizer = create_controller(model, lr=2e-2)
    with controller:
        for _ in range(4):
            take_step(model, optimizer)
            model.merge_adapter()
            merged = copy.deepcopy(model.state_dict())
            assert compute_norm(model) <= controller.certify_weights()[ADAPTED] <= controller.caps[ADAPTED]
            assert_equal(model.state_dict(), merged)
            model.unmerge_adapter()
        perturb_adapters(model)
        model.merge_adapter()
        with pytest.raises(ValueError, match="unmerge_adapter"):
            controller.certify_weights()
        model.unmerge_adapter()
        with model.disable_adapter():
            controller.certify_weights()
        assert compute_norm(model) <= controller.caps[ADAPTED]


def test_adapters_that_are_switched_inside_training_step_are_all_proven():
    class Alternating(Regression):
        def training_step(self, batch, batch_idx):
            self.net.set_adapter(["default", "other"][batch_idx % 2])
            if batch_idx == 6:
                # Larger than any optimizer step, and switched off before the next proof.
                self.net.get_submodule(ADAPTED).lora_B.other.weight.data.mul_(3)
            return super().training_step(batch)

    model, callback = create_model(), MomentSharpCallback("initial")
    model.add_adapter("other", create_config("lora", r=3))
    create_trainer(callback).fit(Alternating(model, 0.05), create_case_loader("lora", 7))
    for adapter in ("default", "other"):
        model.set_adapter(adapter)
        assert 0.98 < compute_norm(model) / callback.caps[f"net.{ADAPTED}"] <= 1


def create_model_with_two_adapters(name="lora"):
    model = create_model(name)
    model.add_adapter("other", create_config(name))
    return model


@pytest.mark.parametrize("name", ["lora", "dora"])
@pytest.mark.parametrize("size", [0.1, 1.0])
def test_adapter_that_no_optimizer_holds_is_measured_and_never_written(name, size):
    model = create_model_with_two_adapters(name)
    reference = {key: x for key, x in model.named_parameters() if ".other" in key}
    nn.init.normal_(model.get_submodule(ADAPTED).lora_B.other.weight, std=size)
    model.set_adapter("other")
    norm, before = compute_norm(model), copy.deepcopy(reference)
    model.set_adapter("default")
    optimizer = torch.optim.Adam([x for x in model.parameters() if x.requires_grad], 0.03)
    options = {"max_update": 0.5, "project_gradients": True}
    with SpectralController(model, optimizer, (1.002 if size < 1 else 0.9) * norm, **options) as controller:
        take_step(model, optimizer)
        nn.init.normal_(model.get_submodule(ADAPTED).lora_B.default.weight, std=3)
        model.set_adapter("other")
        optimizer.step()
        if size < 1:
            assert norm <= controller.certify_weights()[ADAPTED] <= controller.caps[ADAPTED]
        else:
            with pytest.raises(ValueError, match=r"untrained adapter.*set_adapter"):
                controller.certify_weights()
    assert_equal(reference, before)
    model.set_adapter("default")
    assert compute_norm(model) <= controller.caps[ADAPTED]


def test_inactive_adapter_that_momentum_moves_is_proven():
    model = create_model_with_two_adapters()
    controller, optimizer = create_controller(model, lr=0.03)
    with controller:
        for adapter in ["default"] * 6 + ["other"] * 6:
            model.set_adapter(adapter)
            optimizer.zero_grad(set_to_none=False)
            model(torch.randn(16, 96)).square().mean().neg().backward()
            optimizer.step()
            controller.certify_weights()
    model.set_adapter("default")
    assert 0.98 < compute_norm(model) / controller.caps[ADAPTED] <= 1


def test_earlier_combination_does_not_limit_an_adapter_that_is_trained_alone():
    model = create_model_with_two_adapters()
    model.base_model.set_adapter(["default", "other"])
    controller, optimizer = create_controller(model, 5.0)
    with controller:
        take_step(model, optimizer)
        model.set_adapter("default")
        controller.certify_weights()
        nn.init.normal_(model.get_submodule(ADAPTED).lora_B.other.weight, std=3)
        before = copy.deepcopy(model.state_dict())
        controller.certify_weights()
    assert_equal(model.state_dict(), before)


def test_average_of_an_inactive_adapter_is_proven(tmp_path):
    class Alternating(Regression):
        def training_step(self, batch, batch_idx):
            self.net.set_adapter(["default", "other"][batch_idx % 2])
            return -self.net(batch[0]).square().mean()

    module, callback = Alternating(create_model_with_two_adapters(), 0.1), MomentSharpCallback("initial")
    callbacks = callback, EMAWeightAveraging(decay=0.8), ModelCheckpoint(tmp_path, save_top_k=-1)
    create_trainer(*callbacks, max_epochs=3, enable_checkpointing=True).fit(module, create_case_loader("lora"))
    for state in [copy.deepcopy(module.state_dict()), *(torch.load(x)["state_dict"] for x in tmp_path.iterdir())]:
        module.load_state_dict(state)
        for adapter in ("default", "other"):
            module.net.set_adapter(adapter)
            assert 0.95 < compute_norm(module.net) / callback.caps[f"net.{ADAPTED}"] <= 1


@pytest.mark.parametrize("base_scale", [1.02, None])
def test_checkpoint_is_proven_with_the_base_that_it_holds(base_scale, tmp_path):
    key, cap = f"net.{ADAPTED}.base_layer.weight", 1.2

    class Rewriting(Regression):
        def on_save_checkpoint(self, checkpoint):
            state = checkpoint["state_dict"] = copy.deepcopy(checkpoint["state_dict"])
            state[key].mul_(base_scale) if base_scale else state.pop(key)

    module = Rewriting(create_model(), 0.1)
    callbacks = MomentSharpCallback(cap), ModelCheckpoint(tmp_path, "last")
    create_trainer(*callbacks, enable_checkpointing=True).fit(module, create_case_loader("lora", 3))
    module.load_state_dict(torch.load(tmp_path / "last.ckpt")["state_dict"], strict=False)
    assert 0.97 * cap < compute_norm(module.net) <= cap


@pytest.mark.parametrize("name", [*FAMILIES, "rslora"])
def test_max_update_limits_the_change_of_the_applied_operator(name):
    model = perturb_adapters(create_model(name), 0.05)
    if name == "rslora":
        model.get_submodule(ADAPTED).lora_A.requires_grad_(False)
    controller, optimizer = create_controller(model, 10.0, 0.05, max_update=0.01)
    with controller:
        for _ in range(2):
            before = compute_applied_matrix(model, name)
            take_step(model, optimizer, name)
            assert 0.06 < compute_distance(compute_applied_matrix(model, name), before) < 0.105


@pytest.mark.parametrize("name", ["lora", "dora", "lokr"])
def test_projected_gradient_loses_its_outward_component(name):
    def compute_growth(project_gradients):
        model = perturb_adapters(create_model(name), 0.3).double()
        optimizer, start = torch.optim.SGD(model.parameters(), 1e-7), compute_norm(model)
        with SpectralController(model, optimizer, "initial", project_gradients=project_gradients):
            basis = torch.eye(96, dtype=torch.float64)
            torch.linalg.matrix_norm(model(basis) - model(0 * basis), 2).neg().backward()
            optimizer.step()
        return compute_norm(model) - start

    assert abs(compute_growth(True)) < 0.5 * compute_growth(False)


def compute_penalty_gradients(model, callback, name):
    """The gradients of a fit whose loss is zero, from one step of SGD."""

    class ZeroLoss(Regression):
        def training_step(self, batch):
            return 0 * super().training_step(batch)

    trained = copy.deepcopy(model)
    trainer = create_trainer(callback, log_every_n_steps=1)
    trainer.fit(ZeroLoss(trained, 1.0, torch.optim.SGD), create_case_loader(name, 1))
    return [x - y for x, y in zip(model.parameters(), trained.parameters(), strict=True) if x.requires_grad]


def assert_gradients_match(actual, model, penalty):
    expected = torch.autograd.grad(penalty, [x for x in model.parameters() if x.requires_grad], materialize_grads=True)
    actual, expected = (torch.cat([x.flatten() for x in each]) for each in (actual, expected))
    assert (actual - expected).norm() < 0.01 * expected.norm()


@pytest.mark.parametrize("name", ["lora", "lokr_both"])
def test_penalty_has_the_gradient_of_the_squared_excess(name):
    model = perturb_adapters(create_model(name), 0.3)
    actual = compute_penalty_gradients(model, MomentSharpCallback(1.5, "penalty", alpha=1e-3), name)
    norm = torch.linalg.matrix_norm(model(torch.eye(96)) - model(torch.zeros(96)), 2)
    assert_gradients_match(actual, model, 1e-3 * (norm**2 - 1.5**2) ** 2)


@pytest.mark.parametrize("name", ["lora", "dora", "lokr", "lokr_both"])
def test_ky_fan_penalizes_the_spectrum_of_the_update(name, monkeypatch):
    model, logged = perturb_adapters(create_model(name)), {}
    monkeypatch.setattr(
        "lightning_spectral.control.engine.ControlEngine._log", lambda _, reports: logged.update(reports)
    )
    monkeypatch.setattr("lightning_spectral.callbacks.trainer_loop.TrainerLoop.should_log", lambda *_: True)
    actual = compute_penalty_gradients(model, KyFanCertificateCallback((1, 2), 0.01), name)
    sums = torch.linalg.svdvals(model.get_submodule(ADAPTED).get_delta_weight("default").double()).cumsum(0)
    assert_gradients_match(actual, model, 0.01 * (sums[0] ** 2 + (sums[1] / 2) ** 2))
    certificates = [logged[f"net.{ADAPTED}"][f"certificate_{k}"] for k in (1, 2)]
    assert certificates == pytest.approx(sums[:2].tolist(), rel=1e-6)


@pytest.mark.parametrize("name", FAMILIES)
def test_ky_fan_starts_from_a_zero_update_and_shrinks_it(name):
    def compute_update_norm(alpha):
        model = create_model(name)
        create_trainer(KyFanCertificateCallback(alpha=alpha)).fit(Regression(model), create_case_loader(name))
        return model.get_submodule(ADAPTED).get_delta_weight("default").norm()

    assert 0 < compute_update_norm(10.0) < 0.7 * compute_update_norm(1e-9)


@pytest.mark.parametrize("name", [*FAMILIES, "fan_in_fan_out"])
def test_audit_callback_logs_the_change_of_the_applied_operator(name, monkeypatch):
    model, logged = create_model(name), {}
    monkeypatch.setattr(
        "lightning_spectral.callbacks.trainer_loop.TrainerLoop.log_scalars", lambda _, x, *__, **___: logged.update(x)
    )
    start, callback = compute_applied_matrix(model, name), TrueNormAuditCallback(4)
    create_trainer(callback).fit(Regression(model), create_case_loader(name, 4))
    expected = compute_distance(compute_applied_matrix(model, name), start)
    assert logged[f"audit/net.{ADAPTED}/update_norm_estimate"] == pytest.approx(expected, rel=0.02)
    assert callback.divergence is None


def test_divergence_report_names_the_factors_of_the_adapter():
    class Diverging(Regression):
        def training_step(self, batch):
            return -self.net(batch[0]).square().mean()

    callback = TrueNormAuditCallback(2)
    create_trainer(callback).fit(Diverging(create_model(), 1.0, torch.optim.SGD), create_case_loader("lora", 16))
    assert f"net.{ADAPTED}.lora_A.default" in str(callback.divergence)
    assert "base_layer" not in str(callback.divergence)
    assert {layer.initial_norm for layer in callback.divergence.layers if "lora_B" in layer.name} == {0}


GRAPH_CALLBACKS = {
    "clip": functools.partial(MomentSharpCallback, "initial", max_update=0.1, project_gradients=True),
    "rescale": functools.partial(MomentSharpCallback, "initial", "rescale"),
    "penalty": functools.partial(MomentSharpCallback, "initial", "penalty"),
    "Ky Fan": functools.partial(KyFanCertificateCallback, (1, 2), 0.1),
}


@pytest.mark.filterwarnings("error:.*without a CUDA graph")
@pytest.mark.parametrize("mode", GRAPH_CALLBACKS)
def test_step_is_capturable(mode, monkeypatch):
    def create_module():
        layers = [nn.Linear(12, 64), nn.Linear(64, 64), nn.Linear(64, 64), nn.Unflatten(1, (16, 4))]
        base = nn.Sequential(*layers, nn.Conv1d(16, 3, 3), nn.Flatten())
        peft.inject_adapter_in_model(create_config("lora", target_modules=["1", "4"]), base)
        peft.inject_adapter_in_model(create_config("dora"), base)
        return Regression(peft.inject_adapter_in_model(create_config("lokr", target_modules=["2"]), base))

    device = Device("cpu", monkeypatch)
    device.assert_replay_equals_eager(GRAPH_CALLBACKS[mode], create_module, batches=3)
    assert device.replay_count == 2 * device.capture_count > 0


@pytest.mark.parametrize("algorithm", ["subspace", "polynomial"])
def test_checkpoint_is_proven_and_resumes_exactly(algorithm, tmp_path):
    def fit(**options):
        module, callback = Regression(create_model(), 0.03), MomentSharpCallback("initial", algorithm=algorithm)
        saver = ModelCheckpoint(tmp_path / str(len(options)), "{epoch}", save_top_k=-1)
        trainer = create_trainer(callback, saver, max_epochs=2, enable_checkpointing=True)
        trainer.fit(module, create_case_loader("lora", 4), **options)
        return module, callback.caps

    (module, caps), (resumed, resumed_caps) = fit(), fit(ckpt_path=tmp_path / "0" / "epoch=0.ckpt")
    assert_equal(resumed.state_dict(), module.state_dict())
    assert resumed_caps == caps
    module.load_state_dict(torch.load(tmp_path / "0" / "epoch=0.ckpt")["state_dict"])
    assert 0.98 < compute_norm(module.net) / caps[f"net.{ADAPTED}"] <= 1


def test_transformers_trainer_saves_a_proven_adapter(tmp_path):
    torch.manual_seed(0)
    sizes = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "num_attention_heads": 2}
    base = transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=24, **sizes))
    model = peft.get_peft_model(copy.deepcopy(base), peft.LoraConfig(r=2, target_modules="all-linear"))
    dataset, callback = (
        [{"input_ids": x, "labels": x} for x in torch.randint(24, (24, 8))],
        SpectralTrainerCallback("initial"),
    )
    settings = {"learning_rate": 0.02, "num_train_epochs": 2, "use_cpu": True, "disable_tqdm": True}
    arguments = transformers.TrainingArguments(tmp_path, **settings)
    transformers.Trainer(model, arguments, train_dataset=dataset, callbacks=[callback]).train()
    saved = peft.PeftModel.from_pretrained(base, tmp_path / "checkpoint-6")
    layers = {name: saved.get_submodule(name) for name in callback.caps}
    ratios = [compute_jacobian_norm(x, (x.in_features,)) / callback.caps[name] for name, x in layers.items()]
    assert len(ratios) == 14
    assert 0.98 < max(ratios) <= 1


def check_ddp(directory):
    model = create_model()
    wrapped, base = DistributedDataParallel(model), get_base(model).clone()
    controller, optimizer = create_controller(wrapped, lr=0.03, max_update=0.2)
    torch.manual_seed(dist.get_rank())
    with controller:
        for _ in range(5):
            take_step(wrapped, optimizer)
        controller.certify_weights()
    assert 0.98 < compute_norm(model) / controller.caps[ADAPTED] <= 1
    assert_equal(*all_gather_values(model.state_dict()))
    assert_equal(get_base(model), base)


def check_inactive_adapter(directory):
    model = create_model_with_two_adapters("conv1d")
    controller, optimizer = create_controller(model, lr=0.03, process_group=dist.group.WORLD)
    with controller:
        for adapter in ["default"] * 5 + ["other"] * 2:
            model.set_adapter(adapter)
            take_step(model, optimizer, "conv1d")
        model.get_submodule(ADAPTED).lora_B.default.weight.data.mul_(3)
        controller.certify_weights()
    assert_equal(*all_gather_values(model.state_dict()))
    model.set_adapter("default")
    assert 0.9 < compute_norm(model, "conv1d") / controller.caps[ADAPTED] <= 1


def check_fsdp2_is_refused(directory):
    for path in ("", ADAPTED, f"{ADAPTED}.lora_A.default", f"{ADAPTED}.base_layer"):
        model = create_model()
        fully_shard(model.get_submodule(path))
        with pytest.raises(ValueError, match=r"model\.0.*peft adapter.*is sharded.*DDP"):
            create_controller(model)


def test_several_processes(tmp_path):
    checks = {"ddp": check_ddp, "inactive": check_inactive_adapter, "fsdp2": check_fsdp2_is_refused}
    assert run_distributed_checks(checks, 2, tmp_path) == dict.fromkeys(checks, "")
