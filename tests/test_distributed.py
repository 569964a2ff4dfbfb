"""DDP, FSDP2, tensor parallelism and FSDP2 with tensor parallelism, compared with a single process."""

import copy
import functools
import math
import weakref
from unittest import mock

import lightning.pytorch as pl
import pytest
import torch
import torch.distributed as dist
from lightning.pytorch.callbacks import ModelCheckpoint, WeightAveraging
from lightning.pytorch.strategies import DDPStrategy, ModelParallelStrategy, SingleDeviceStrategy
from schedulefree import AdamWScheduleFree
from torch import nn
from torch.distributed.checkpoint.format_utils import dcp_to_torch_save
from torch.distributed.fsdp import fully_shard
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.distributed.tensor import DTensor, Partial
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

from lightning_spectral import KroneckerLinear, KyFanCertificateCallback, MomentSharpCallback
from lightning_spectral.control.penalties import KyFanPenalty
from lightning_spectral.layers.bucket import Bucket
from lightning_spectral.operators.dense import Dense
from tests.processes import LOOPBACK, all_gather_values, run_distributed_checks
from tests.test_optimizers import ModeSwitching
from tests.test_penalty_strength import (
    PENALTIES,
    SGD,
    ExplicitPenaltyRegression,
    ManualOptimization,
    SharedAndUnusedLayers,
)
from tests.test_resume import UnfreezingByEpoch
from tests.test_untrained_weights import Distillation
from tests.training import BatchEndRecorder, Regression, compute_matrix_norm, create_loader, create_trainer

CAP = 0.4


def gather_full_tensor(tensor):
    return (tensor.full_tensor() if isinstance(tensor, DTensor) else tensor).detach().clone()


def gather_flat_weights(model):
    return torch.cat([gather_full_tensor(value).flatten() for value in model.state_dict().values()])


def compute_max_norm(state):
    return max(compute_matrix_norm(gather_full_tensor(value)) for value in state.values() if value.ndim == 2)


class Parallel(ExplicitPenaltyRegression):
    """Its layers shard unevenly, and one rank gets no row of the third. The FSDP2 root owns the last."""

    def __init__(self, optimizer=SGD, seed=0, hidden=21):
        torch.manual_seed(seed)
        sizes = [12, hidden, 12, 1, 6]
        super().__init__(nn.Sequential(*map(nn.Linear, sizes, sizes[1:], strict=False)), optimizer)
        self.lr, self.validated, self.is_parallel = 0.002 if optimizer is SGD else 0.02, [], False

    def configure_model(self):
        if self.device_mesh is None or self.is_parallel:
            return
        self.is_parallel = True
        if self.device_mesh["tensor_parallel"].size() > 1:
            plan = {"0": ColwiseParallel(use_local_output=False), "1": RowwiseParallel()}
            parallelize_module(self.net, self.device_mesh["tensor_parallel"], plan)
        if self.device_mesh["data_parallel"].size() > 1:
            for module in (*self.net[:-1], self.net):
                fully_shard(module, mesh=self.device_mesh["data_parallel"])

    def validation_step(self, batch):
        self(batch[0])
        self.validated.append(compute_max_norm(self.net.state_dict()))


def run_fit(layout, model, *callbacks, resume=None, validate=False, strategy=None, **settings):
    """Every rank gets the same batches, so a single process would take the same steps."""
    strategies = {
        "alone": SingleDeviceStrategy,
        "ddp": DDPStrategy,
        "fsdp2": functools.partial(ModelParallelStrategy, 2, 1),
        "tensor": functools.partial(ModelParallelStrategy, 1, 2),
        "2d": functools.partial(ModelParallelStrategy, 2, 2),
    }
    settings = {"max_epochs": 2, "devices": 1 if layout == "alone" else dist.get_world_size()} | settings
    settings["enable_checkpointing"] = any(isinstance(callback, ModelCheckpoint) for callback in callbacks)
    trainer = create_trainer(
        *callbacks, strategy=strategies[layout](**strategy or {}), use_distributed_sampler=False, **settings
    )
    trainer.fit(model, create_loader(batches=4), create_loader(batches=1) if validate else None, ckpt_path=resume)
    return trainer


def assert_replicas_agree(model):
    first, *others = all_gather_values(gather_flat_weights(model))
    assert all(torch.equal(first, other) for other in others)


def assert_penalty_strength(layout, create_model, **settings):
    explicit, unpenalized, actual = create_model(), create_model(), create_model()
    explicit.terms = tuple(PENALTIES)
    single_process_settings = {key: value for key, value in settings.items() if key != "strategy"}
    run_fit("alone", explicit, **single_process_settings)
    run_fit("alone", unpenalized, **single_process_settings)
    run_fit(layout, actual, *(callback() for callback in PENALTIES.values()), **settings)
    assert_replicas_agree(actual)
    assert (gather_flat_weights(actual) - gather_flat_weights(explicit)).norm() <= 1e-4 * (
        gather_flat_weights(unpenalized) - gather_flat_weights(explicit)
    ).norm()


def get_hidden_size(layout):
    # Torch itself cannot shard unevenly on two axes of a mesh.
    return 20 if layout == "2d" else 21


def check_penalty_strength(layout, directory):
    create_model = functools.partial(Parallel, hidden=get_hidden_size(layout))
    assert_penalty_strength(layout, create_model, accumulate_grad_batches=3)


def check_caps_are_enforced(layout, directory):
    for mode, algorithm in (("clip", "subspace"), ("clip", "polynomial"), ("rescale", "auto")):
        model = Parallel(torch.optim.Adam, hidden=get_hidden_size(layout))
        checkpoint_callback = ModelCheckpoint(
            directory / algorithm, every_n_train_steps=3, save_top_k=-1, save_weights_only=mode == "clip"
        )
        strategy_options = {"save_distributed_checkpoint": False} if layout != "ddp" and mode == "clip" else {}
        run_fit(
            layout,
            model,
            MomentSharpCallback(CAP, mode, algorithm=algorithm),
            checkpoint_callback,
            validate=True,
            strategy=strategy_options,
            val_check_interval=3,
        )
        assert_replicas_agree(model)
        assert len(model.validated) == 3
        assert 0.5 * CAP < max(*model.validated, compute_max_norm(model.state_dict())) <= CAP
        paths = list((directory / algorithm).iterdir())
        assert len(paths) == 2
        for path in paths:
            if path.is_dir():
                dcp_to_torch_save(path, path := directory / f"{dist.get_rank()}.pt")
            assert compute_max_norm(torch.load(path)["state_dict"]) <= CAP


def check_weights_match_single_process(layout, directory):
    for options in ({"mode": "rescale", "moments": "exact"}, {"algorithm": "polynomial"}):
        models = [Parallel(hidden=get_hidden_size(layout)) for _ in range(2)]
        for model, current_layout in zip(models, ("alone", layout), strict=True):
            run_fit(current_layout, model, MomentSharpCallback(CAP, **options), validate=True)
        torch.testing.assert_close(*map(gather_flat_weights, models), atol=1e-4, rtol=0)


def check_resume_is_exact(layout, directory, algorithm="subspace"):
    """``"initial"`` caps must come from the checkpoint, not from the resumed model's initial weights."""

    def fit_from_seed(seed, resume=None):
        model = Parallel(torch.optim.Adam, seed, get_hidden_size(layout))
        cap_callback = MomentSharpCallback({"net.0": "initial", "*": CAP}, certify_every=3, algorithm=algorithm)
        checkpoint_callback = ModelCheckpoint(directory / str(seed), "{epoch}", save_top_k=-1)
        run_fit(
            layout,
            model,
            cap_callback,
            KyFanCertificateCallback(ks=(1,)),
            checkpoint_callback,
            resume=resume,
            validate=True,
        )
        return gather_flat_weights(model), cap_callback.caps

    (expected, caps), (actual, resumed_caps) = fit_from_seed(0), fit_from_seed(1, directory / "0" / "epoch=0.ckpt")
    assert caps == resumed_caps
    assert torch.equal(expected, actual)


def check_polynomial_resume_is_exact(layout, directory):
    check_resume_is_exact(layout, directory, "polynomial")


def check_one_layer_is_gathered_at_a_time(layout, directory):
    references, stack, counts = [], Bucket.stack, []

    def record_stack(bucket, assembled=None):
        references.extend(weakref.ref(tensor) for tensors in assembled or () for tensor in tensors)
        counts.append(sum(reference() is not None for reference in references))
        return stack(bucket, assembled)

    with mock.patch.object(Bucket, "stack", record_stack), mock.patch.object(DTensor, "full_tensor", None):
        run_fit(layout, Parallel(), MomentSharpCallback(CAP), KyFanCertificateCallback())
    assert max(counts) == 1


def check_nan_weight_raises_on_every_rank(layout, directory):
    def inject_nan(model):
        weight = model.net[1].weight.data
        if layout == "ddp" or dist.get_rank() == 1:
            (weight if layout == "ddp" else weight.to_local()).fill_(math.nan)

    with pytest.raises(FloatingPointError, match=r"the weight of 'net\.1' holds NaN"):
        run_fit(layout, Parallel(), BatchEndRecorder(inject_nan), MomentSharpCallback(CAP))


def check_weight_averaging_raises(layout, directory):
    with pytest.raises(ValueError, match="WeightAveraging does not support a sharded model"):
        run_fit(layout, Parallel(), WeightAveraging(), MomentSharpCallback(CAP))


def check_penalty_with_partial_gradient(layout, directory):
    class Unreduced(Parallel):
        def backward(self, loss):
            loss.backward()
            if isinstance(weight := self.net[0].weight, DTensor):
                weight.grad = DTensor.from_local(weight.grad.full_tensor() / 2, weight.device_mesh, [Partial()])

    assert_penalty_strength(layout, Unreduced)


def check_manual_penalty_strength(layout, directory):
    class ManualParallel(Parallel):
        def training_step(self, batch, batch_idx):
            self.optimizers().zero_grad(set_to_none=False)
            self.manual_backward(self.compute_task_loss(batch))
            self.manual_backward(super().training_step(batch, batch_idx))
            self.optimizers().step()

    def create_model():
        model = ManualParallel()
        model.automatic_optimization = False
        return model

    assert_penalty_strength(layout, create_model)


def check_penalty_on_unused_layer(layout, directory):
    options = {"find_unused_parameters": True, "gradient_as_bucket_view": True}
    automatic, manual = ExplicitPenaltyRegression(SharedAndUnusedLayers()), ManualOptimization("plain")
    assert_penalty_strength(layout, lambda: copy.deepcopy(automatic), strategy=options, accumulate_grad_batches=2)
    assert_penalty_strength(layout, lambda: copy.deepcopy(manual), strategy=options)


def check_replicas_agree_despite_seeds_and_rounding(layout, directory):
    stack = Bucket.stack

    def stack_with_rank_noise(bucket, assembled=None):
        return tuple(factor * (1 + 1e-6 * dist.get_rank()) for factor in stack(bucket, assembled))

    for mode in ("clip", "rescale", "penalty"):
        torch.manual_seed(dist.get_rank())
        net = nn.Sequential(KroneckerLinear(12, 16), nn.Unflatten(1, (2, 8)), nn.Conv1d(2, 2, 3), nn.Flatten())
        model = Regression(net.extend([nn.Dropout(), nn.Linear(12, 12), nn.Linear(12, 12), nn.Linear(12, 6)]))
        callbacks = MomentSharpCallback(CAP, mode, certify_every=2), KyFanCertificateCallback(), WeightAveraging()
        model.validation_step = lambda batch, model=model: assert_replicas_agree(model)
        check_after_proof = BatchEndRecorder(lambda module: module.global_step % 2 or assert_replicas_agree(module))
        with mock.patch.object(Bucket, "stack", stack_with_rank_noise):
            run_fit(
                layout,
                model,
                *callbacks,
                check_after_proof,
                validate=True,
                val_check_interval=3,
                num_sanity_val_steps=0,
            )
        assert_replicas_agree(model)


def check_penalized_replicas_agree_where_weights_leave_training(layout, directory):
    def perturb_replicas(module):
        for layer in module.net:
            layer.weight.data.mul_(1 + 1e-6 * dist.get_rank())

    def save_and_compare(module):
        if module.global_step == 1:
            module.trainer.save_checkpoint(directory / "step.ckpt")
            assert_replicas_agree(module)

    for create_callback in PENALTIES.values():
        model, hooks = Parallel(), map(BatchEndRecorder, (perturb_replicas, save_and_compare))
        model.validation_step = lambda batch, model=model: assert_replicas_agree(model)
        run_fit(layout, model, create_callback(), *hooks, max_epochs=1, validate=True, val_check_interval=3)
        assert_replicas_agree(model)


def check_failed_proof_on_one_rank_raises_on_every_rank(layout, directory):
    bound, model = Dense.bound, Parallel()

    def fail_on_second_rank(self, factors, cap=None):
        if model.global_step == 2 and dist.get_rank() == 1:
            raise RuntimeError("out of memory")
        return bound(self, factors, cap)

    with mock.patch.object(Dense, "bound", fail_on_second_rank), pytest.raises(RuntimeError, match="out of memory"):
        run_fit(layout, model, MomentSharpCallback(CAP, certify_every=2))


def check_failed_step_on_one_rank_raises_on_every_rank(layout, directory):
    compute_gradients = KyFanPenalty.compute_gradients

    def fail_on_second_rank(*args):
        if model.global_step == 1 and dist.get_rank() == 1:
            raise RuntimeError("out of memory")
        return compute_gradients(*args)

    for log_period, expected_step in ((3, 3), (50, 8)):
        model = Parallel()
        patch = mock.patch.object(KyFanPenalty, "compute_gradients", fail_on_second_rank)
        with patch, pytest.raises(RuntimeError, match="out of memory"):
            run_fit(layout, model, KyFanCertificateCallback(), log_every_n_steps=log_period)
        assert model.global_step == expected_step


def check_proven_weights_are_broadcast(layout, directory):
    model = Parallel()
    perturbation = BatchEndRecorder(
        lambda _: [layer.weight.data.mul_(1 + 1e-6 * dist.get_rank()) for layer in model.net]
    )
    run_fit(layout, model, perturbation, MomentSharpCallback(100.0))
    assert_replicas_agree(model)


def check_measurements_are_partitioned_across_ranks(layout, directory):
    counts, bound = [], Dense.bound

    def count_bound(self, factors, cap=None):
        counts[-1] += len(factors[0])
        return bound(self, factors, cap)

    for current_layout in ("alone", layout):
        counts.append(0)
        net = nn.Sequential(*(nn.Linear(12, 12) for _ in range(8)), nn.Linear(12, 6))
        with mock.patch.object(Dense, "bound", count_bound):
            run_fit(current_layout, Regression(net), MomentSharpCallback(3.0, "penalty", exclude="net.8"))
    assert counts[1] * dist.get_world_size() == counts[0] > 0


def check_zero_redundancy_optimizer(layout, directory):
    model = Parallel(functools.partial(ZeroRedundancyOptimizer, optimizer_class=torch.optim.Adam))
    norms = BatchEndRecorder(lambda module: compute_max_norm(module.state_dict()))
    run_fit(layout, model, MomentSharpCallback(CAP), KyFanCertificateCallback(), norms)
    assert_replicas_agree(model)
    assert max(norms.values) <= 1.02 * CAP


def check_state_dict_on_one_rank_and_save_after_fit(layout, directory):
    cap_callback = MomentSharpCallback(CAP)
    reader = BatchEndRecorder(
        lambda module: module.global_rank or (cap_callback.state_dict(), copy.deepcopy(cap_callback))
    )
    run_fit(layout, Parallel(), cap_callback, reader).save_checkpoint(directory / "after.ckpt")
    layers = torch.load(directory / "after.ckpt")["callbacks"]["MomentSharpCallback[0]"]["layers"]
    assert sorted(layers) == sorted(cap_callback.caps)


def check_failure_on_one_rank_does_not_deadlock(layout, directory):
    class Failing(pl.Callback):
        def on_train_batch_end(self, trainer, *_):
            if trainer.global_step == 3:
                # Rank 1 raises only after rank 0 has left the fit, as if the launcher had terminated it.
                if not trainer.is_global_zero:
                    dist.barrier()
                raise RuntimeError("out of memory")

    model = Parallel(torch.optim.Adam)
    with pytest.raises(RuntimeError, match="out of memory"):
        run_fit(layout, model, Failing(), MomentSharpCallback(CAP, "rescale"))
    if dist.get_rank() == 0:
        dist.barrier()
    assert compute_max_norm(model.state_dict()) <= CAP


def check_frozen_module_added_on_one_rank(layout, directory):
    class AttachingModule(Parallel):
        def on_train_epoch_start(self):
            if self.current_epoch == 1 and self.global_rank == 0:
                self.frozen_layer = nn.Linear(3, 3).requires_grad_(False)

    run_fit(layout, model := AttachingModule(), MomentSharpCallback(CAP))
    assert_replicas_agree(model.net)
    assert compute_max_norm(model.net.state_dict()) <= CAP


def check_layer_state_survives_regrouping(layout, directory):
    def fit_and_get_looseness(layout):
        torch.manual_seed(0)
        model, callback = UnfreezingByEpoch((0, 2)), MomentSharpCallback("initial", "penalty")
        strategy = {"find_unused_parameters": True} if layout == "ddp" else {}
        run_fit(layout, model, callback, max_epochs=3, strategy=strategy)
        return {name: row["looseness"][3] for name, row in callback.state_dict()["layers"].items()}

    torch.testing.assert_close(fit_and_get_looseness(layout), fit_and_get_looseness("alone"), rtol=1e-6, atol=0)


def check_teacher_is_unchanged(layout, directory):
    model = Distillation(64 if layout == "ddp" else 20)
    if layout == "fsdp2":

        def shard():
            for module in (*model.net[::3], *model.teacher[::3], model.net, model.teacher):
                fully_shard(module, mesh=model.device_mesh["data_parallel"])

        model.configure_model, model.validation_step = shard, lambda batch: None
    expected, callback = gather_flat_weights(model.teacher), MomentSharpCallback(CAP)
    strategy = {"find_unused_parameters": True} if layout == "ddp" else None
    run_fit(layout, model, callback, KyFanCertificateCallback(), validate=True, strategy=strategy)
    assert torch.equal(gather_flat_weights(model.teacher), expected)
    assert list(callback.caps) == ["net.0", "net.1", "net.3"]
    assert compute_max_norm(model.net.state_dict()) <= CAP


def check_layer_used_on_one_rank_during_accumulation(layout, directory):
    model = ExplicitPenaltyRegression(SharedAndUnusedLayers())
    model.net.is_first_pass = dist.get_rank() == 1
    callbacks = MomentSharpCallback(CAP), KyFanCertificateCallback()
    run_fit(layout, model, *callbacks, accumulate_grad_batches=2, strategy={"find_unused_parameters": True})
    assert_replicas_agree(model)
    assert compute_max_norm(model.state_dict()) <= CAP


def check_save_hook_overwriting_weights_on_one_rank(layout, directory):
    def overwrite(checkpoint):
        for parameter in model.parameters() if dist.get_rank() == 0 else ():
            (parameter.data.to_local() if isinstance(parameter, DTensor) else parameter.data).fill_(1)

    model = Parallel()
    model.on_save_checkpoint = overwrite
    run_fit(layout, model, MomentSharpCallback(CAP), checkpoint_callback := ModelCheckpoint(directory), max_epochs=1)
    path = checkpoint_callback.best_model_path
    if layout != "ddp":
        dcp_to_torch_save(checkpoint_callback.best_model_path, path := directory / f"whole{dist.get_rank()}.pt")
    assert 0.9 * CAP < compute_max_norm(torch.load(path)["state_dict"]) <= CAP


def check_schedule_free_iterate_is_capped(layout, directory):
    model, callback = Parallel(functools.partial(AdamWScheduleFree, foreach=False)), MomentSharpCallback(2 * CAP)
    schedule = BatchEndRecorder(lambda _: setattr(callback, "max_norm", CAP))
    (optimizer,) = run_fit(layout, model, callback, schedule, ModeSwitching()).optimizers
    assert_replicas_agree(model)
    assert 0.9 * CAP < compute_max_norm({id(state): state["z"] for state in optimizer.state.values()}) <= 1.02 * CAP


def check_uneven_backward_counts_across_ranks(layout, directory):
    class MicroBatches(Distillation):
        automatic_optimization = False

        def training_step(self, batch, batch_idx):
            with self.trainer.model.no_sync():
                for _ in range(self.global_rank):
                    self.manual_backward(super().training_step(batch, batch_idx))
            self.manual_backward(super().training_step(batch, batch_idx))
            self.optimizers().step()
            self.optimizers().zero_grad()

    run_fit(layout, model := MicroBatches(), MomentSharpCallback(CAP), strategy={"find_unused_parameters": True})
    assert compute_max_norm(model.net.state_dict()) <= CAP


COMMON_CHECKS = [
    check_penalty_strength,
    check_caps_are_enforced,
    check_weights_match_single_process,
    check_resume_is_exact,
    check_polynomial_resume_is_exact,
]
TWO_RANK_CHECKS = [
    check_save_hook_overwriting_weights_on_one_rank,
    check_schedule_free_iterate_is_capped,
    *COMMON_CHECKS,
    check_manual_penalty_strength,
    check_nan_weight_raises_on_every_rank,
    check_failed_proof_on_one_rank_raises_on_every_rank,
]
CHECKS = {
    "ddp": [
        *TWO_RANK_CHECKS,
        check_penalty_on_unused_layer,
        check_replicas_agree_despite_seeds_and_rounding,
        check_penalized_replicas_agree_where_weights_leave_training,
        check_proven_weights_are_broadcast,
        check_measurements_are_partitioned_across_ranks,
        check_zero_redundancy_optimizer,
        check_state_dict_on_one_rank_and_save_after_fit,
        check_failure_on_one_rank_does_not_deadlock,
        check_frozen_module_added_on_one_rank,
        check_layer_state_survives_regrouping,
        check_teacher_is_unchanged,
        check_layer_used_on_one_rank_during_accumulation,
        check_uneven_backward_counts_across_ranks,
    ],
    "fsdp2": [
        *TWO_RANK_CHECKS,
        check_one_layer_is_gathered_at_a_time,
        check_teacher_is_unchanged,
        check_failed_step_on_one_rank_raises_on_every_rank,
    ],
    "tensor": [
        *TWO_RANK_CHECKS,
        check_one_layer_is_gathered_at_a_time,
        check_weight_averaging_raises,
        check_penalty_with_partial_gradient,
    ],
    "2d": COMMON_CHECKS,
}


@pytest.fixture(scope="module")
def get_failures(request, tmp_path_factory):
    selected = {item.name for item in request.session.items}

    @functools.cache
    def run_layout_checks(layout):
        selected_checks = [
            check for check in CHECKS[layout] if f"test_distributed_check[{layout}-{check.__name__}]" in selected
        ]
        checks = {check.__name__: functools.partial(check, layout) for check in selected_checks}
        return run_distributed_checks(checks, 4 if layout == "2d" else 2, tmp_path_factory.mktemp(layout))

    return run_layout_checks


@pytest.mark.parametrize(("layout", "name"), [(key, check.__name__) for key in CHECKS for check in CHECKS[key]])
def test_distributed_check(layout, name, get_failures):
    assert not (failure := get_failures(layout)[name]), failure


def test_ddp_spawn(tmp_path, monkeypatch):
    for name, value in LOOPBACK.items():
        monkeypatch.setenv(name, value)
    model, checkpoint_callback = Regression(lr=0.1), ModelCheckpoint(tmp_path, every_n_train_steps=3)
    callbacks = MomentSharpCallback(CAP), KyFanCertificateCallback(), checkpoint_callback
    create_trainer(*callbacks, strategy="ddp_spawn", devices=2, enable_checkpointing=True).fit(model, create_loader())
    assert 0.9 * CAP < compute_max_norm(model.state_dict()) <= CAP
    assert compute_max_norm(torch.load(checkpoint_callback.best_model_path)["state_dict"]) <= CAP


@pytest.mark.parametrize("name", ["FSDPStrategy", "DeepSpeedStrategy"])
def test_unsupported_sharding_strategies_raise(name):
    # The real strategies need a GPU, so a CPU strategy with the same class name replaces them.
    assert hasattr(pl.strategies, name)
    strategy = type("Subclass", (type(name, (SingleDeviceStrategy,), {}),), {})()
    with pytest.raises(ValueError, match=f"does not work with {name}.*ModelParallelStrategy"):
        create_trainer(MomentSharpCallback(CAP), strategy=strategy).fit(Regression(), create_loader())
