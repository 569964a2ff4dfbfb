"""``max_attention_logit`` in a Trainer and in a plain loop."""

import copy
from unittest import mock

import lightning.pytorch as pl
import pytest
import torch
from lightning.pytorch.callbacks import WeightAveraging
from torch import nn

from lightning_spectral import MomentSharpCallback, SpectralController, audit
from lightning_spectral.control import cuda_graph
from tests.attention_cases import (
    CASES,
    LENGTH,
    WIDTH,
    capture_logits,
    compute_encoder_bounds,
    create_encoder,
    maximize_logits,
    randomize_,
)
from tests.capture import capture
from tests.training import BatchEndRecorder, Regression, compute_matrix_norm, create_loader, create_trainer

LIMIT = 2.0
SHAPE = (LENGTH, WIDTH)


def take_steps(model, optimizer, step_count=4, run=lambda model, x: model(x), dtype=torch.float32):
    for x, y in create_loader(SHAPE, SHAPE, step_count):
        optimizer.zero_grad()
        (run(model, x.to(dtype)) - y).square().mean().backward()
        optimizer.step()


def create_controller(model, lr=0.05, limit=LIMIT, **options):
    optimizer = torch.optim.Adam(model.parameters(), lr)
    return SpectralController(model, optimizer, max_attention_logit=limit, **options), optimizer


def get_max_bound(model):
    return compute_encoder_bounds(model.state_dict()).max().item()


def assert_equal_weights(model, expected):
    torch.testing.assert_close(model.state_dict(), expected, rtol=0, atol=0)


class ValidationRecorder(pl.Callback):
    def __init__(self):
        self.bounds = []

    def on_validation_batch_end(self, trainer, pl_module, *_, **__):
        self.bounds.append(get_max_bound(pl_module))


@pytest.mark.parametrize("options", [{}, {"max_norm": 0.8}, {"max_norm": 0.8, "mode": "rescale"}])
def test_steps_validation_checkpoints_and_averages_are_under_the_limit(options, tmp_path):
    model, steps, validations = Regression(create_encoder(), 0.1), BatchEndRecorder(get_max_bound), ValidationRecorder()
    callback, loader = MomentSharpCallback(max_attention_logit=0.5, **options), create_loader(SHAPE, SHAPE, 6)
    checkpoints = pl.callbacks.ModelCheckpoint(tmp_path, every_n_train_steps=3, save_top_k=-1)
    callbacks = callback, WeightAveraging(), checkpoints, steps, validations
    create_trainer(*callbacks, enable_checkpointing=True, limit_val_batches=1).fit(model, loader, loader)

    assert 0.49 < max(steps.values) < 0.505
    assert len(validations.bounds) == 2 and max(validations.bounds) <= 0.5
    assert list(callback.attention_bounds) == ["net.0.self_attn", "net.1.self_attn"]
    assert get_max_bound(model) <= max(callback.attention_bounds.values()) <= 0.5
    assert maximize_logits(model.net).max() <= 0.5
    stored = [torch.load(path, weights_only=True)["state_dict"] for path in tmp_path.glob("*.ckpt")]
    assert len(stored) == 2 and bool(callback.caps) == bool(options)
    for weights in (*stored, model.state_dict()):
        assert compute_encoder_bounds(weights).max() <= 0.5
        parts = weights["net.0.self_attn.in_proj_weight"].chunk(3)
        assert max(map(compute_matrix_norm, parts)) <= options.get("max_norm", 1e9)


def test_average_of_weights_under_the_limit_is_scaled_in_a_checkpoint(tmp_path):
    class GainAlternation(pl.Callback):
        """Moves a factor between the gain and the weight. That keeps the logits, and raises those of the average."""

        def on_train_batch_start(self, trainer, pl_module, batch, batch_idx):
            block, factor = pl_module.net[0], 4.0 if batch_idx % 2 else 0.25
            block.norm1.weight.data *= factor
            block.self_attn.in_proj_weight.data /= factor

    model, path = Regression(create_encoder(), 1e-3), tmp_path / "step.ckpt"
    checkpoints = pl.callbacks.ModelCheckpoint(tmp_path, "step", every_n_train_steps=4)
    callbacks = MomentSharpCallback(max_attention_logit=LIMIT), GainAlternation(), WeightAveraging(), checkpoints
    create_trainer(*callbacks, enable_checkpointing=True).fit(model, create_loader(SHAPE, SHAPE, 4))
    assert 0.99 * LIMIT < compute_encoder_bounds(torch.load(path)["state_dict"])[0].max() <= LIMIT
    assert 0.99 * LIMIT < get_max_bound(model) <= LIMIT


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float64])
def test_proof_includes_the_rounding_to_the_stored_dtype(dtype):
    model = create_encoder().to(dtype)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    with SpectralController(model, optimizer, max_attention_logit=LIMIT) as controller:
        take_steps(model, optimizer, dtype=dtype)
        assert get_max_bound(model) < 1.02 * LIMIT
        model[0].norm1.weight.data *= 1.01
        controller.certify_weights()
        assert 0.97 * LIMIT < get_max_bound(model) <= max(controller.attention_bounds.values()) <= LIMIT
        expected = copy.deepcopy(model.state_dict())
        controller.certify_weights()
        assert_equal_weights(model, expected)


@pytest.mark.parametrize("name", ["gpt2", "llama with YaRN", "phi3", "timm"])
def test_trained_model_keeps_optimized_logits_under_the_limit(name):
    create, run = CASES[name]
    controller, optimizer = create_controller(model := randomize_(create()))
    take_steps(model, optimizer, run=run)
    controller.certify_weights()
    assert 0.6 * LIMIT < maximize_logits(model, run).max() <= LIMIT


@pytest.mark.parametrize("frozen", [None, "k_proj"])
def test_only_offending_heads_change_under_grouped_queries(frozen):
    create, run = CASES["qwen2"]
    model, x = create(), torch.randn(2, *SHAPE)
    attention = model.layers[0].self_attn
    attention.q_proj.weight.data[:4] *= 1e4
    attention.q_proj.weight.data[8:] *= 1e4
    if frozen:
        attention.k_proj.bias.requires_grad_(False)
    before, expected = capture_logits(lambda: run(model, x))[0], copy.deepcopy(model.state_dict())
    create_controller(model)[0].certify_weights()
    changed_heads = {
        key: (value != expected[key]).view(-1, 4 * WIDTH).any(1).tolist()
        for key, value in model.state_dict().items()
        if not torch.equal(value, expected[key])
    }
    assert changed_heads.pop("layers.0.self_attn.q_proj.weight") == [True, False, True, True]
    assert changed_heads == ({} if frozen else {"layers.0.self_attn.k_proj.weight": [False, True]})
    after = capture_logits(lambda: run(model, x))[0]
    assert torch.equal(after[:, 1], before[:, 1]) and after.abs().max() <= LIMIT < before.abs().max()


def test_frozen_query_leaves_the_scaling_to_the_key():
    create, run = CASES["llama"]
    model = randomize_(create())
    query = model.layers[0].self_attn.q_proj.requires_grad_(False)
    expected = query.weight.clone()
    controller, optimizer = create_controller(model)
    take_steps(model, optimizer, run=run)
    controller.certify_weights()
    assert torch.equal(query.weight, expected) and maximize_logits(model, run).max() <= LIMIT


@pytest.mark.parametrize("max_norm", [None, 0.8])
def test_teacher_without_gradients_keeps_its_weights(max_norm):
    model = Regression(create_encoder())
    model.teacher, loader = create_encoder(), create_loader(SHAPE, SHAPE, 3)
    expected, callback = copy.deepcopy(model.teacher.state_dict()), MomentSharpCallback(max_norm, max_attention_logit=1)
    create_trainer(callback, limit_val_batches=1).fit(model, loader, loader)
    assert_equal_weights(model.teacher, expected)
    assert get_max_bound(model.net) <= 1 < get_max_bound(model.teacher)
    assert list(callback.attention_bounds) == ["net.0.self_attn", "net.1.self_attn"]


def test_frozen_block_is_unchanged_until_it_is_unfrozen(capsys):
    model = create_encoder()
    expected = copy.deepcopy(model[0].requires_grad_(False).state_dict())
    controller, optimizer = create_controller(model)
    assert "not trained, so not limited: 0.self_attn" in capsys.readouterr().out
    take_steps(model, optimizer)
    controller.certify_weights()
    assert_equal_weights(model[0], expected)
    model.requires_grad_(True)
    take_steps(model, optimizer, 1)
    assert get_max_bound(model) < 1.01 * LIMIT


def test_trained_gain_with_frozen_projections_is_refused():
    model = create_encoder()
    controller, optimizer = create_controller(model)
    take_steps(model, optimizer, 1)
    model[1].self_attn.requires_grad_(False)
    with pytest.raises(ValueError, match=r"cannot scale '1.self_attn'.*exclude=\['1.self_attn'\]"):
        take_steps(model, optimizer, 1)
    controller.close()
    with pytest.raises(ValueError, match=r"cannot scale '1\.self_attn'"):
        create_controller(model)
    assert list(create_controller(model, exclude="1.self_attn")[0].attention_bounds) == ["0.self_attn"]


def test_toggled_optimizers_for_matrices_and_gains_hold_the_limit():
    class Toggling(Regression):
        def training_step(self, batch):
            for optimizer in self.optimizers():
                with self.toggled_optimizer(optimizer):
                    optimizer.zero_grad()
                    self.manual_backward(super().training_step(batch))
                    optimizer.step()

        def configure_optimizers(self):
            groups = [[x for name, x in self.named_parameters() if ("norm" in name) == flag] for flag in (False, True)]
            return [torch.optim.Adam(group, 0.1) for group in groups]

    model, steps = Toggling(create_encoder()), BatchEndRecorder(get_max_bound)
    model.automatic_optimization = False
    create_trainer(MomentSharpCallback(max_attention_logit=LIMIT), steps).fit(model, create_loader(SHAPE, SHAPE, 4))
    assert 0.98 * LIMIT < max(steps.values) < 1.01 * LIMIT


@pytest.mark.filterwarnings("error:MomentSharpCallback")
def test_update_without_an_optimizer_step_is_limited():
    class OwnUpdate(Regression):
        def training_step(self, batch):
            gradients = torch.autograd.grad(super().training_step(batch), list(self.parameters()))
            for parameter, gradient in zip(self.parameters(), gradients, strict=True):
                parameter.data -= 0.1 * gradient.sign()

    model, steps = OwnUpdate(create_encoder()), BatchEndRecorder(get_max_bound)
    model.automatic_optimization = False
    create_trainer(MomentSharpCallback(max_attention_logit=LIMIT), steps).fit(model, create_loader(SHAPE, SHAPE, 6))
    assert 0.98 * LIMIT < max(steps.values) < 1.01 * LIMIT


def test_resume_with_a_lower_limit_leaves_a_block_that_is_now_frozen():
    controller, optimizer = create_controller(model := create_encoder())
    take_steps(model, optimizer, 2)
    controller.close()
    expected = copy.deepcopy(model[0].requires_grad_(False).state_dict())
    resumed, optimizer = create_controller(model, limit=1.0)
    resumed.load_state_dict(controller.state_dict())
    take_steps(model, optimizer, 1)
    resumed.certify_weights()
    assert_equal_weights(model[0], expected)
    assert get_max_bound(model[1]) <= 1.0


def create_pretrained():
    model = create_encoder(width=32)
    model[1].self_attn.in_proj_weight.data += 0.3 * torch.randn(96, 1) * torch.randn(32)
    return model


def test_pretrained_attention_far_over_the_limit_needs_clip_pretrained():
    model = create_pretrained()
    expected, bound = copy.deepcopy(model.state_dict()), get_max_bound(model)
    with pytest.raises(ValueError, match=f"looks pretrained.*: 1.self_attn {bound:.4g}.*clip_pretrained=True"):
        create_controller(model, max_norm={"*.linear1": 0.1})
    with pytest.raises(ValueError, match="looks pretrained"):
        create_trainer(MomentSharpCallback(max_attention_logit=LIMIT)).fit(Regression(model), create_loader())
    assert_equal_weights(model, expected)
    create_controller(model, limit=1.001 * bound)
    assert_equal_weights(model, expected)
    create_controller(model, clip_pretrained=True)
    assert get_max_bound(model) <= LIMIT


def test_pretrained_weights_that_are_loaded_later_are_refused():
    model, expected = create_encoder(width=32), create_pretrained().state_dict()
    _, optimizer = create_controller(model)
    model.load_state_dict(expected)
    model(torch.randn(2, 3, 32)).square().sum().backward()
    with pytest.raises(ValueError, match="looks pretrained"):
        optimizer.step()
    assert_equal_weights(model, expected)


def test_transformers_trainer_saves_weights_under_the_limit(tmp_path):
    from lightning_spectral.integrations.transformers import SpectralTrainerCallback
    from tests import test_transformers_trainer as helpers

    callback = SpectralTrainerCallback(max_attention_logit=0.3)
    trainer = helpers.create_trainer(tmp_path, callback, num_train_epochs=1, save_strategy="steps", save_steps=4)
    trainer.train()
    saved = type(trainer.model).from_pretrained(tmp_path / "checkpoint-4")
    for model in (saved, trainer.model):
        assert 0.29 < audit(model).attention.bounds["transformer.h.0.attn"] <= 0.3
    assert callback.attention_bounds == audit(trainer.model).attention.bounds


def test_resume_is_exact(tmp_path):
    def fit(ckpt_path=None):
        torch.manual_seed(0)
        model, checkpoints = Regression(create_encoder(), 0.1), pl.callbacks.ModelCheckpoint(tmp_path, save_top_k=-1)
        callback = MomentSharpCallback(1.5, max_attention_logit=LIMIT)
        trainer = create_trainer(callback, checkpoints, enable_checkpointing=True, max_epochs=2)
        trainer.fit(model, create_loader(SHAPE, SHAPE, 3), ckpt_path=ckpt_path)
        return model

    expected = fit().state_dict()
    assert_equal_weights(fit(tmp_path / "epoch=0-step=3.ckpt"), expected)


def test_step_has_no_host_read_and_replays():
    model = create_encoder()
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    SpectralController(model, optimizer, max_attention_logit=LIMIT)
    take_steps(model, optimizer, 3)
    graph = capture(optimizer.step)
    model[0].norm1.weight.data *= 3
    graph.replay()
    assert 0.99 * LIMIT < get_max_bound(model) < 1.01 * LIMIT


def test_cuda_graph_option_gives_the_eager_weights():
    def capture_tasks(tasks, device):
        weights = copy.deepcopy(model.state_dict())
        graph = capture(lambda: [task() for task in tasks])
        model.load_state_dict(weights)
        return graph.replay

    model = create_encoder()
    take_steps(expected := copy.deepcopy(model), create_controller(expected)[1], 5)
    patched = mock.Mock(side_effect=capture_tasks)
    with mock.patch.multiple(cuda_graph, can_capture=lambda _: True, capture_tasks=patched):
        take_steps(model, create_controller(model, cuda_graph=True)[1], 5)
    assert patched.call_count == 1
    assert_equal_weights(model, expected.state_dict())


def test_schedule_free_iterate_is_limited_too():
    from schedulefree import AdamWScheduleFree

    model = create_encoder()
    optimizer = AdamWScheduleFree(model.parameters(), 0.2)
    SpectralController(model, optimizer, max_attention_logit=LIMIT)
    optimizer.train()
    take_steps(model, optimizer)
    iterates = {name: optimizer.state[x]["z"] for name, x in model.named_parameters()}
    assert max(get_max_bound(model), compute_encoder_bounds(iterates).max()) < 1.01 * LIMIT


def test_estimates_and_bounds_are_logged():
    model, logs = create_encoder(), {}
    options = {"log_fn": lambda scalars, _: logs.update(scalars), "log_every_n_steps": 2, "certify_every": 4}
    controller, optimizer = create_controller(model, **options)
    take_steps(model, optimizer)
    assert logs["moment_sharp/0.self_attn/attention_logit_estimate"] > 0.9 * LIMIT
    assert logs["moment_sharp/0.self_attn/attention_logit_bound"] == controller.attention_bounds["0.self_attn"]


def test_non_finite_gain_is_reported_by_name():
    controller, optimizer = create_controller(model := create_encoder())
    take_steps(model, optimizer, 1)
    model[1].norm1.weight.data[0] = torch.nan
    with pytest.raises(FloatingPointError, match=r"1\.self_attn hold NaN"):
        controller.certify_weights()


@pytest.mark.parametrize("reverse", [False, True])
def test_two_callbacks_cannot_share_a_projection(reverse):
    callbacks = [MomentSharpCallback(1.0), MomentSharpCallback(max_attention_logit=LIMIT)]
    with pytest.raises(ValueError, match="would cap the same weights"):
        create_trainer(*callbacks[:: -1 if reverse else 1]).fit(Regression(create_encoder()), create_loader())


def test_options_that_need_max_norm_give_a_warning():
    with pytest.warns(UserWarning, match=r"no `max_norm`.*\['max_update', 'include_normalization'\]"):
        create_controller(create_encoder(), max_update=0.1, include_normalization=True)


def test_invalid_arguments_are_refused():
    for value in (0, -1.0, float("nan"), float("inf"), "50"):
        with pytest.raises((ValueError, TypeError), match="max_attention_logit"):
            MomentSharpCallback(max_attention_logit=value)
    with pytest.raises(ValueError, match="`max_norm` is required"):
        MomentSharpCallback()
    with pytest.raises(ValueError, match="requires mode='clip'"):
        MomentSharpCallback(1.0, "penalty", max_attention_logit=LIMIT)
    with pytest.raises(ValueError, match="finds no attention"):
        create_controller(nn.Linear(2, 2))
