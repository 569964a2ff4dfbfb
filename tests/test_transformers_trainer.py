"""``SpectralTrainerCallback`` in a real ``transformers.Trainer``, against float64 SVDs of its weights."""

import contextlib
import copy
import functools
import gc
import os
import pickle
import subprocess
import sys
import weakref

import pytest
import torch
import torch.distributed as dist
from accelerate.state import AcceleratorState
from safetensors.torch import load_file
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torch import nn
from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainerCallback, TrainingArguments

from lightning_spectral import clip_weights
from lightning_spectral.control import step_runner
from lightning_spectral.integrations.transformers import SpectralTrainerCallback
from tests.processes import all_gather_values, run_distributed_checks
from tests.training import compute_matrix_norm

CAP = 0.25
LAYER_NAMES = [f"transformer.h.0.{name}" for name in ("attn.c_attn", "attn.c_proj", "mlp.c_fc", "mlp.c_proj")]
TOKENS = torch.randint(24, (24, 8), generator=torch.Generator().manual_seed(1))
DATASET = [{"input_ids": row, "labels": row} for row in TOKENS]


class EventCallback(TrainerCallback):
    """Calls ``action(state, control)`` at ``event``."""

    def __init__(self, event, action):
        setattr(self, event, lambda args, state, control, **_: action(state, control) and None)


def create_model():
    torch.manual_seed(0)
    sizes = {"vocab_size": 24, "n_positions": 8, "n_embd": 16, "n_layer": 1, "n_head": 2}
    return GPT2LMHeadModel(GPT2Config(**sizes, bos_token_id=0, eos_token_id=0, initializer_range=0.05))


def create_callback(max_norm=CAP, *args, **options):
    return SpectralTrainerCallback(max_norm, *args, include="transformer.h", **options)


def create_trainer(output_directory, *callbacks, trainer_class=Trainer, **settings):
    """Two epochs of six steps by default."""
    defaults = {"num_train_epochs": 2, "per_device_train_batch_size": 4, "per_device_eval_batch_size": 24}
    defaults |= {"learning_rate": 0.05, "lr_scheduler_type": "constant", "save_strategy": "no"}
    arguments = TrainingArguments(output_directory, use_cpu=True, disable_tqdm=True, **defaults | settings)
    return trainer_class(
        create_model(), arguments, train_dataset=DATASET, eval_dataset=DATASET, callbacks=list(callbacks)
    )


def compute_max_norm(weights):
    return max(compute_matrix_norm(weights[f"{name}.weight"]) for name in LAYER_NAMES)


def compute_saved_norms(output_directory):
    return [compute_max_norm(load_file(path)) for path in sorted(output_directory.glob("*/model.safetensors"))]


def record_evaluated_norms(model):
    norms = []

    def record(module, _):
        if not module.training:
            norms.append(compute_max_norm(module.state_dict()))

    model.register_forward_pre_hook(record)
    return norms


def flatten_weights(trainer):
    return nn.utils.parameters_to_vector(trainer.model.parameters()).detach()


def assert_no_hooks(trainer):
    optimizer, handler = trainer.optimizer.optimizer, trainer.callback_handler
    assert not (optimizer._optimizer_step_pre_hooks or optimizer._optimizer_step_post_hooks)
    assert not nn.modules.module._global_forward_pre_hooks
    assert not any(parameter._backward_hooks for parameter in trainer.model.parameters())
    for owner in (trainer, handler, *(x for x in handler.callbacks if not isinstance(x, EventCallback))):
        assert not [name for name, value in vars(owner).items() if callable(value) and name in dir(type(owner))]


def inflate_weights(model):
    """A change that only a proof undoes, since it is outside the optimizer's step."""
    model.get_submodule(LAYER_NAMES[0]).weight.data *= 1.5


@pytest.fixture(autouse=True)
def reset_accelerate():
    """accelerate keeps the precision in a singleton, and ``TrainingArguments`` writes environment variables."""
    environment = dict(os.environ)
    yield
    AcceleratorState._reset_state(reset_partial_state=True)
    os.environ.clear()
    os.environ.update(environment)


@pytest.mark.parametrize("mode", ["clip", "rescale"])
@pytest.mark.parametrize(
    ("settings", "evaluation_count", "checkpoint_count"),
    [
        ({"eval_strategy": "steps", "eval_steps": 4, "save_strategy": "steps", "save_steps": 5}, 3, 3),
        ({"eval_strategy": "epoch", "save_strategy": "epoch", "eval_on_start": True, "bf16": True}, 3, 2),
        ({"eval_strategy": "steps", "eval_steps": 4, "optim": "schedule_free_adamw"}, 3, 0),
    ],
)
def test_evaluated_saved_and_final_weights_are_proven(mode, settings, evaluation_count, checkpoint_count, tmp_path):
    trainer = create_trainer(tmp_path, callback := create_callback(CAP, mode), **settings)
    evaluated = record_evaluated_norms(trainer.model)
    trainer.add_callback(EventCallback("on_step_end", lambda *_: inflate_weights(trainer.model)))
    trainer.train()
    saved = compute_saved_norms(tmp_path)
    assert (len(evaluated), len(saved)) == (evaluation_count, checkpoint_count)
    assert 0.8 * CAP < max(evaluated + saved) <= CAP
    assert callback.caps == dict.fromkeys(LAYER_NAMES, CAP)
    for name in LAYER_NAMES:
        assert compute_matrix_norm(trainer.model.get_submodule(name).weight) <= callback.bounds[name] <= CAP
    assert_no_hooks(trainer)


@pytest.mark.parametrize("is_first", [False, True])
@pytest.mark.parametrize("request_kind", ["flags", "methods"])
def test_requests_of_another_callback_see_proven_weights(is_first, request_kind, tmp_path):
    def request(state, control):
        if state.global_step == 3:
            inflate_weights(trainer.model)
            if request_kind == "flags":
                control.should_evaluate = control.should_save = True
            else:
                trainer.predict(DATASET)
                inflate_weights(trainer.model)
                trainer.save_model(tmp_path / "export")

    callbacks = [EventCallback("on_step_end", request), create_callback()]
    trainer = create_trainer(tmp_path, *(callbacks if is_first else reversed(callbacks)), max_steps=4)
    evaluated = record_evaluated_norms(trainer.model)
    trainer.train()
    assert [norm <= CAP for norm in evaluated + compute_saved_norms(tmp_path)] == [True, True]


def test_a_checkpoint_on_preemption_is_proven(tmp_path, monkeypatch):
    def request(state, control):
        inflate_weights(trainer.model)
        trainer.callback_handler.callbacks[1].jit_manager.is_checkpoint_requested = state.global_step == 2

    trainer = create_trainer(tmp_path, enable_jit_checkpoint=True)
    trainer.add_callback(create_callback())
    trainer.add_callback(EventCallback("on_optimizer_step", request))
    trainer.train()
    assert [norm <= CAP for norm in compute_saved_norms(tmp_path)] == [True]
    assert (tmp_path / "checkpoint-3/spectral_controller.pt").exists()


def test_the_best_model_is_proven_under_the_final_cap_for_every_callback(tmp_path):
    callback, norms = create_callback(), []
    schedule = EventCallback("on_epoch_begin", lambda state, _: setattr(callback, "max_norm", CAP / (1 + state.epoch)))
    reader = EventCallback("on_train_end", lambda *_: norms.append(compute_max_norm(trainer.model.state_dict())))
    writer = EventCallback("on_train_end", lambda *_: inflate_weights(trainer.model))
    settings = {"eval_strategy": "epoch", "save_strategy": "epoch", "metric_for_best_model": "epoch_index"}
    trainer = create_trainer(
        tmp_path, reader, callback, schedule, writer, load_best_model_at_end=True, greater_is_better=False, **settings
    )
    trainer.compute_metrics = lambda _: {"epoch_index": trainer.state.epoch}
    trainer.train()
    assert compute_max_norm(load_file(f"{trainer.state.best_model_checkpoint}/model.safetensors")) > CAP / 2
    assert max(*norms, compute_max_norm(trainer.model.state_dict())) <= CAP / 2 == callback.max_norm


def test_the_default_selection_caps_tied_embeddings(tmp_path):
    create_trainer(tmp_path, SpectralTrainerCallback(CAP), save_strategy="epoch", num_train_epochs=1).train()
    weights = load_file(tmp_path / "checkpoint-6/model.safetensors")
    assert 0.9 * CAP < compute_matrix_norm(weights["transformer.wte.weight"]) <= CAP


@pytest.mark.parametrize(("mode", "tag"), [("clip", "estimate"), ("penalty", "penalty")])
def test_scalars_reach_the_history_and_tensorboard_but_not_the_console(mode, tag, tmp_path, capsys):
    metrics = {}
    trainer = create_trainer(
        tmp_path, create_callback(CAP, mode), logging_steps=4, eval_strategy="epoch", report_to="tensorboard"
    )
    trainer.add_callback(recorder := TrainerCallback())
    recorder.on_evaluate = lambda *_, **kwargs: metrics.update(kwargs["metrics"])
    trainer.train()
    events = EventAccumulator(str(next(tmp_path.glob("runs/*")))).Reload()
    for suffix, steps in {tag: [4, 8, 12], "bound": [6, 12]}.items() if mode == "clip" else [(tag, [4, 8, 12])]:
        key = f"moment_sharp/{LAYER_NAMES[0]}/{suffix}"
        history = {entry["step"]: entry[key] for entry in trainer.state.log_history if key in entry}
        assert list(history) == steps
        assert {event.step: event.value for event in events.Scalars(f"train/{key}")} == pytest.approx(history)
    output = capsys.readouterr().out
    assert "eval_loss" in output and "eval_loss" in metrics
    assert "moment_sharp/" not in output + str(metrics)


@pytest.mark.parametrize("mode", ["clip", "penalty"])
@pytest.mark.parametrize("accumulation", [1, 4])
def test_logging_by_epoch_reads_only_each_epochs_last_step(mode, accumulation, tmp_path, monkeypatch):
    steps, create_report = set(), step_runner.create_report
    monkeypatch.setattr(
        step_runner, "create_report", lambda *args: steps.add(trainer.state.global_step + 1) or create_report(*args)
    )
    trainer = create_trainer(
        tmp_path, create_callback(CAP, mode), logging_strategy="epoch", gradient_accumulation_steps=accumulation
    )
    trainer.train()
    key = f"moment_sharp/{LAYER_NAMES[0]}/estimate"
    assert [entry["step"] for entry in trainer.state.log_history if key in entry] == sorted(steps)
    assert len(steps) == trainer.state.num_train_epochs


@pytest.mark.parametrize(("mode", "max_norm"), [("clip", "initial"), ("rescale", "initial"), ("penalty", CAP)])
@pytest.mark.parametrize("step", [4, 6])
def test_a_resume_is_exact(mode, max_norm, step, tmp_path, monkeypatch):
    def train(name, checkpoint=None):
        callback = create_callback(max_norm, mode, certify_every=5)
        trainer = create_trainer(tmp_path / name, callback, save_strategy="steps", save_steps=2)
        trainer.train(checkpoint)
        return flatten_weights(trainer), callback.caps

    expected_weights, expected_caps = train("first")
    load, arguments = torch.load, []
    monkeypatch.setattr(torch, "load", lambda *args, **kwargs: arguments.append(kwargs) or load(*args, **kwargs))
    weights, caps = train("second", str(tmp_path / f"first/checkpoint-{step}"))
    assert caps == expected_caps
    assert torch.equal(weights, expected_weights)
    assert all(kwargs["weights_only"] for kwargs in arguments)


def test_a_resume_keeps_an_assigned_cap_and_accepts_a_checkpoint_without_state(tmp_path):
    settings, callback = {"save_strategy": "steps", "save_steps": 2}, create_callback(2.0)
    create_trainer(tmp_path, max_steps=2, **settings).train()
    schedule = EventCallback("on_step_end", lambda *_: setattr(callback, "max_norm", CAP))
    create_trainer(tmp_path, callback, schedule, max_steps=4, **settings).train(resume_from_checkpoint=True)
    create_trainer(tmp_path, resumed := create_callback(2.0), max_steps=6, **settings).train(True)
    assert resumed.max_norm == CAP
    assert [norm <= CAP for norm in compute_saved_norms(tmp_path)] == [False, True, True]


class PenalizedTrainer(Trainer):
    """Adds the penalty of ``order=1``, whose ``U`` is the squared Frobenius norm, to the loss."""

    def compute_loss(self, model, *args, **kwargs):
        squared_norms = [self.model.get_submodule(name).weight.square().sum() for name in LAYER_NAMES]
        penalty = sum(0.1 * (squared_norm - CAP**2).relu().square() for squared_norm in squared_norms)
        return super().compute_loss(model, *args, **kwargs) + penalty / self.current_gradient_accumulation_steps


def assert_penalty_equals_loss_term(output_directory, scales_loss=False, **settings):
    def train(*callbacks, trainer_class=Trainer):
        trainer = create_trainer(output_directory, *callbacks, trainer_class=trainer_class, optim="sgd", **settings)
        if scales_loss:
            # accelerate creates a scaler only on an accelerator. The first steps overflow at this scale.
            trainer.accelerator.scaler = torch.amp.GradScaler("cpu", 2.0**20, growth_interval=3)
            trainer.accelerator.native_amp = True
        trainer.train()
        assert not scales_loss or trainer.accelerator.scaler.get_scale() < 2.0**20
        return flatten_weights(trainer)

    expected = train(trainer_class=PenalizedTrainer)
    actual = train(create_callback(CAP, "penalty", order=1, moments="exact", alpha=0.1))
    tolerance = 1e-2 if settings.keys() & {"bf16", "fp16"} else 1e-4
    assert (actual - expected).norm() <= tolerance * (train() - expected).norm()


@pytest.mark.parametrize(
    "settings",
    [
        {"max_grad_norm": 0},
        {"max_grad_norm": 0.5},
        {"gradient_accumulation_steps": 4},
        {"bf16": True},
        {"fp16": True, "scales_loss": True},
    ],
    ids=str,
)
def test_the_penalty_has_the_strength_of_a_loss_term(settings, tmp_path):
    assert_penalty_equals_loss_term(tmp_path, **settings)


@pytest.mark.parametrize(
    "event", ["on_train_begin", "on_evaluate", "on_epoch_begin", "on_step_begin", "on_step_end", "on_train_end"]
)
def test_a_failed_run_leaves_no_hooks_and_can_be_repeated(event, tmp_path):
    def interrupt(*_):
        raise KeyboardInterrupt

    callback, failing = create_callback(), EventCallback(event, interrupt)
    trainer = create_trainer(tmp_path, callback, failing, eval_on_start=True, max_steps=2)
    with pytest.raises(KeyboardInterrupt):
        trainer.train()
    assert_no_hooks(trainer)
    if callback.caps:
        assert max(clip_weights(trainer.model, callback.caps, include=list(callback.caps)).values()) <= CAP
    trainer.remove_callback(failing)
    for _ in range(2):
        trainer.train()
        assert 0.9 * CAP < compute_max_norm(trainer.model.state_dict()) <= CAP
        assert_no_hooks(trainer)


def test_a_finished_callback_holds_no_reference_to_the_model(tmp_path):
    (trainer := create_trainer(tmp_path, callback := create_callback(), max_steps=1)).train()
    model = weakref.ref(trainer.model)
    del trainer
    gc.collect()
    assert model() is None
    assert pickle.loads(pickle.dumps(callback)).bounds == callback.bounds != {}


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda trainer: setattr(trainer, "is_deepspeed_enabled", True), "does not support DeepSpeed"),
        (lambda trainer: setattr(trainer, "is_fsdp_enabled", True), "does not support FSDP1"),
        (lambda trainer: trainer.add_callback(create_callback()), "does not support several instances"),
        (lambda trainer: trainer.model.transformer.h.pop(0), "matches no supported layer"),
    ],
)
def test_an_unsupported_setting_raises_before_any_change(change, message, tmp_path):
    # DeepSpeed and FSDP1 need a GPU, so the test sets the Trainer's flags once it has prepared the model.
    trainer = create_trainer(tmp_path, EventCallback("on_train_begin", lambda *_: change(trainer)), create_callback())
    block = trainer.model.transformer.h[0]
    expected = copy.deepcopy(block.state_dict())
    with pytest.raises(ValueError, match=message):
        trainer.train()
    torch.testing.assert_close(block.state_dict(), expected, rtol=0, atol=0)
    assert_no_hooks(trainer)


def test_a_call_outside_a_trainer_raises():
    with pytest.raises(RuntimeError, match="use SpectralController"):
        create_callback().on_train_begin(None, None, None)


def test_the_package_imports_without_transformers():
    # torchmetrics itself imports transformers if that is installed.
    script = (
        "import sys, torchmetrics; sys.modules.update(transformers=None, accelerate=None); import lightning_spectral"
    )
    subprocess.run([sys.executable, "-c", script], check=True)


def check_replicas_are_proven_and_resume_exactly(output_directory):
    def train(name, mode, checkpoint=None):
        settings = {"eval_strategy": "steps", "eval_steps": 3, "save_strategy": "steps", "save_steps": 2}
        trainer = create_trainer(
            output_directory / name, create_callback(CAP, mode), ddp_backend="gloo", logging_steps=1, **settings
        )
        evaluated = record_evaluated_norms(trainer.model)
        trainer.train(checkpoint)
        assert isinstance(trainer.model_wrapped, nn.parallel.DistributedDataParallel)
        assert torch.equal(*all_gather_values(flatten_weights(trainer)))
        assert 0.5 * CAP < max(evaluated + compute_saved_norms(output_directory / name)) <= CAP
        tags = {f"moment_sharp/{name}/estimate" for name in LAYER_NAMES}
        assert dist.get_rank() > 0 or tags <= trainer.state.log_history[0].keys()
        return flatten_weights(trainer)

    for mode in ("clip", "rescale"):
        expected = train(mode, mode)
        assert torch.equal(train(f"{mode}-resumed", mode, str(output_directory / mode / "checkpoint-2")), expected)


def check_penalty_strength(output_directory):
    assert_penalty_equals_loss_term(output_directory, ddp_backend="gloo", gradient_accumulation_steps=2)


def run_with_launcher_environment(check, output_directory):
    os.environ.update(RANK=str(dist.get_rank()), WORLD_SIZE="2", LOCAL_WORLD_SIZE="2", OMP_NUM_THREADS="1")
    with contextlib.redirect_stdout(None):
        check(output_directory)


def test_on_two_processes(tmp_path):
    checks = (check_replicas_are_proven_and_resume_exactly, check_penalty_strength)
    failures = run_distributed_checks(
        {x.__name__: functools.partial(run_with_launcher_environment, x) for x in checks}, 2, tmp_path
    )
    assert not any(failures.values()), "\n".join(f"{name}: {text}" for name, text in failures.items() if text)


def test_max_update_limits_the_step_and_is_logged(tmp_path):
    trainer = create_trainer(tmp_path, create_callback(2.0, max_update=0.01), max_steps=1, logging_steps=1)
    start = copy.deepcopy(trainer.model.state_dict())
    trainer.train()
    changes = {name: weight - start[name] for name, weight in trainer.model.state_dict().items()}
    assert compute_max_norm(changes) == pytest.approx(0.02, rel=0.015)
    assert trainer.state.log_history[0][f"moment_sharp/{LAYER_NAMES[1]}/limited_fraction"] == 1
