"""A resumed run matches the uninterrupted run exactly, and stored state loads after the callbacks change."""

import functools
import os
import pathlib
import signal

import lightning.pytorch as pl
import pytest
import torch
from lightning.pytorch.callbacks import (
    BackboneFinetuning,
    EMAWeightAveraging,
    ModelCheckpoint,
    StochasticWeightAveraging,
)
from torch import nn

from lightning_spectral import KroneckerLinear, KyFanCertificateCallback, MomentSharpCallback
from lightning_spectral.layers import bucket as bucket_module
from lightning_spectral.layers.selection import select_layers
from tests.processes import CONTEXT
from tests.test_penalty_strength import Adversarial
from tests.training import Regression, compute_matrix_norm, create_loader, create_trainer

pytestmark = pytest.mark.filterwarnings("ignore:Checkpoint directory", "ignore:Be aware that when using `ckpt_path`")

EXAMPLE_CHECKPOINTS = [pathlib.Path(__file__).parent / "data" / f"state_format_{version}.ckpt" for version in (1, 2, 3)]


def create_mixed_model():
    """One layer of each kind, and one large enough that its subspace is tracked."""
    convolution = nn.Unflatten(1, (4, 6)), nn.Conv1d(4, 12, 3), nn.Flatten()
    return Regression(
        nn.Sequential(KroneckerLinear(12, 24), *convolution, nn.Linear(48, 40), nn.Tanh(), nn.Linear(40, 6))
    )


def run_fit(directory, callbacks, create_model=create_mixed_model, seed=0, resume=None, batches=5, **settings):
    torch.manual_seed(seed)
    model, checkpoint_callback = create_model(), ModelCheckpoint(directory, "{epoch}", save_top_k=-1)
    trainer = create_trainer(
        *callbacks, checkpoint_callback, **{"max_epochs": 3, "enable_checkpointing": True} | settings
    )
    trainer.fit(model, create_loader(batches=batches), create_loader(batches=1), ckpt_path=resume, weights_only=True)
    return model.state_dict()


def assert_equal(first, second):
    torch.testing.assert_close(first, second, rtol=0, atol=0)


def assert_resumes_exactly(directory, create_callbacks, epoch=0, **settings):
    uninterrupted = run_fit(directory, create_callbacks(), **settings)
    assert_equal(
        uninterrupted,
        run_fit(
            directory / "resumed", create_callbacks(), seed=1, resume=directory / f"epoch={epoch}.ckpt", **settings
        ),
    )


CALLBACKS = {
    "clip": lambda: [MomentSharpCallback(0.6, certify_every=3)],
    "initial": lambda: [MomentSharpCallback("initial")],
    "rescale": lambda: [MomentSharpCallback(0.6, "rescale", certify_every=3)],
    "penalty": lambda: [MomentSharpCallback("initial", "penalty", alpha=1.0)],
    "Ky Fan": lambda: [KyFanCertificateCallback((1, 2), alpha=0.1)],
    "several of each": lambda: [
        MomentSharpCallback(0.6, include="net.4"),
        MomentSharpCallback("initial", "rescale", exclude="net.4"),
        MomentSharpCallback(0.3, "penalty"),
        KyFanCertificateCallback((1,)),
        KyFanCertificateCallback((2, 3), certificate="majorization"),
    ],
    "averaged before": lambda: [EMAWeightAveraging(decay=0.8), MomentSharpCallback(0.6, "rescale")],
    "averaged after": lambda: [MomentSharpCallback("initial"), EMAWeightAveraging(decay=0.8)],
    "SWA": lambda: [MomentSharpCallback(0.6), StochasticWeightAveraging(0.01, swa_epoch_start=2, annealing_epochs=1)],
}


@pytest.mark.parametrize("name", CALLBACKS)
def test_resume_is_exact(name, tmp_path):
    assert_resumes_exactly(tmp_path, CALLBACKS[name])


@pytest.mark.parametrize(
    "settings",
    [
        {"precision": "bf16-true"},
        {"accumulate_grad_batches": 2},
        {"check_val_every_n_epoch": 2},
        {"limit_val_batches": 0},
    ],
    ids=str,
)
def test_resume_is_exact_under_trainer_settings(settings, tmp_path):
    epoch = 1 if "check_val_every_n_epoch" in settings else 0
    assert_resumes_exactly(tmp_path, lambda: CALLBACKS["clip"]() + CALLBACKS["Ky Fan"](), epoch, **settings)


@pytest.mark.parametrize("toggled", [False, True])
def test_resume_is_exact_with_two_optimizers(toggled, tmp_path):
    def create_callbacks():
        return [*CALLBACKS["clip"](), MomentSharpCallback(0.3, "penalty")]

    assert_resumes_exactly(tmp_path, create_callbacks, create_model=functools.partial(Adversarial, toggled))


class Pretrained(Regression):
    def __init__(self):
        super().__init__(nn.Linear(12, 6))
        self.backbone = nn.Sequential(nn.Linear(12, 12), nn.Linear(12, 6), nn.Linear(6, 12))

    def forward(self, x):
        return self.net(self.backbone(x))

    def configure_optimizers(self):
        return self.optimizer(self.net.parameters(), lr=self.lr)


def test_resume_is_exact_before_backbone_is_unfrozen(tmp_path):
    def create_callbacks():
        return [MomentSharpCallback("initial"), KyFanCertificateCallback(), BackboneFinetuning(1)]

    assert_resumes_exactly(tmp_path, create_callbacks, create_model=Pretrained)


class UnfreezingByEpoch(Regression):
    """The first of three layers in one bucket is trained only in ``trainable_epochs``."""

    def __init__(self, trainable_epochs, is_initially_trainable=True):
        super().__init__(nn.Sequential(*(nn.Linear(12, 12) for _ in range(3)), nn.Linear(12, 6)))
        self.trainable_epochs = trainable_epochs
        self.net[0].requires_grad_(is_initially_trainable)

    def on_train_epoch_start(self):
        self.net[0].requires_grad_(self.current_epoch in self.trainable_epochs)


@pytest.mark.parametrize("name", ["initial", "rescale", "penalty"])
@pytest.mark.parametrize(
    ("trainable_epochs", "is_initially_trainable"), [((0,), True), ((1, 2), False), ((0, 2), True)]
)
def test_resume_is_exact_with_layer_frozen_by_epoch(name, trainable_epochs, is_initially_trainable, tmp_path):
    create_model = functools.partial(UnfreezingByEpoch, trainable_epochs, is_initially_trainable)
    assert_resumes_exactly(tmp_path, CALLBACKS[name], epoch=1, create_model=create_model)


@pytest.mark.parametrize("trainable_epochs", [(1, 2), (0, 2)])
def test_layer_keeps_initial_looseness_when_other_layers_unfreeze(trainable_epochs, tmp_path):
    run_fit(
        tmp_path, CALLBACKS["penalty"](), functools.partial(UnfreezingByEpoch, trainable_epochs, 0 in trainable_epochs)
    )
    states = (torch.load(tmp_path / f"epoch={epoch}.ckpt")["callbacks"]["MomentSharpCallback[0]"] for epoch in (0, 2))
    first, last = ({name: row["looseness"][3] for name, row in state["layers"].items()} for state in states)
    assert len(last) == 4
    assert_equal(first, {name: last[name] for name in first})


@pytest.mark.parametrize("name", ["clip", "rescale"])
def test_saving_at_epoch_end_does_not_change_weights(name, tmp_path):
    saved = run_fit(tmp_path, CALLBACKS[name]())
    torch.manual_seed(0)
    create_trainer(*CALLBACKS[name](), max_epochs=3).fit(model := create_mixed_model(), create_loader(batches=5))
    assert_equal(saved, model.state_dict())


class SigkillCallback(pl.Callback):
    def on_train_batch_end(self, trainer, *_):
        if trainer.global_step == 8:
            os.kill(os.getpid(), signal.SIGKILL)


def _run_until_killed(directory, thread_count):
    torch.set_num_threads(thread_count)
    run_fit(directory, [*CALLBACKS["several of each"](), SigkillCallback()])


def test_resume_is_exact_after_sigkill(tmp_path):
    process = CONTEXT.Process(target=_run_until_killed, args=(tmp_path, torch.get_num_threads()))
    process.start()
    process.join(120)
    assert process.exitcode == -signal.SIGKILL
    resumed = run_fit(tmp_path, CALLBACKS["several of each"](), seed=1, resume=tmp_path / "epoch=0.ckpt")
    assert_equal(resumed, run_fit(tmp_path / "left alone", CALLBACKS["several of each"]()))


@pytest.mark.parametrize("entries", [(300, 500), (500, 300)])
def test_averaged_moments_are_restored_when_buckets_change(entries, tmp_path, monkeypatch):
    def fit(max_entries, **settings):
        monkeypatch.setattr(bucket_module, "get_batch_entries", lambda device: max_entries)
        # With ema close to 1, the averaged moments keep their restored values.
        callback = MomentSharpCallback({"net.[0-3]": "initial", "net.4": 9.0}, "penalty", ema=1 - 1e-9)
        run_fit(tmp_path, [callback], create_model, **settings)
        bucket_sizes.append(
            [len(bucket.names) for bucket in bucket_module.create_buckets(select_layers(create_model()).layers)]
        )
        return callback.state_dict()["layers"]

    def create_model():
        return Regression(nn.Sequential(*(nn.Linear(12, 12) for _ in range(4)), nn.Linear(12, 6)))

    bucket_sizes = []
    before = fit(entries[0], max_epochs=1)
    after = fit(entries[1], max_epochs=2, seed=1, resume=tmp_path / "epoch=0.ckpt")
    assert bucket_sizes[0] != bucket_sizes[1]
    assert len(before) == 5
    for name, row in before.items():
        torch.testing.assert_close(after[name]["tensors"]["moments"], row["tensors"]["moments"], rtol=1e-6, atol=0)
        assert after[name]["looseness"] == row["looseness"]


CHANGES = {
    "added": ([], [(0.4,)]),
    "a lower cap": ([(0.8,)], [(0.4,)]),
    "a higher cap": ([(0.1,)], [(0.4,)]),
    "another mode": ([(0.4, "rescale", 2)], [(0.4, "clip")]),
    "another order": ([(0.4, "rescale", 2)], [(0.4, "rescale", 3)]),
    "from a penalty": ([(0.4, "penalty")], [(0.4,)]),
    "one in place of two": ([({"net.4": 0.8},), ({"net.6": 0.8},)], [(0.4,)]),
    "more layers": ([({"net.4": 0.8},)], [(0.4,)]),
}


@pytest.mark.parametrize("name", CHANGES)
def test_resume_with_changed_callbacks_enforces_new_cap(name, tmp_path):
    before, after = ([MomentSharpCallback(*arguments) for arguments in each] for each in CHANGES[name])
    run_fit(tmp_path, before, max_epochs=1, batches=2)
    weights = run_fit(tmp_path, after, resume=tmp_path / "epoch=0.ckpt", max_epochs=2)
    assert 0.2 < max(compute_matrix_norm(weights[f"net.{index}.weight"]) for index in (4, 6)) <= 0.4


def test_checkpoint_loads_without_callbacks(tmp_path):
    run_fit(tmp_path, CALLBACKS["clip"]() + CALLBACKS["Ky Fan"](), max_epochs=1)
    assert compute_matrix_norm(run_fit(tmp_path, [], resume=tmp_path / "epoch=0.ckpt")["net.4.weight"]) > 0.6


def test_layer_added_on_resume_gets_initial_cap(tmp_path):
    def create_extended_model():
        model = Regression()
        model.added, model.strict_loading = nn.Linear(12, 20), False
        model.forward = lambda x: model.net[2](model.net[:2](x) + model.added(x))
        return model

    first, second = MomentSharpCallback("initial"), MomentSharpCallback("initial")
    run_fit(tmp_path, [first, KyFanCertificateCallback()], Regression, max_epochs=1)
    checkpoint = torch.load(path := tmp_path / "epoch=0.ckpt")
    torch.save(checkpoint | {"optimizer_states": []}, path)
    weights = run_fit(tmp_path, [second, KyFanCertificateCallback()], create_extended_model, seed=1, resume=path)
    assert second.caps == first.caps | {"added": second.caps["added"]}
    assert all(0.9 * cap < compute_matrix_norm(weights[f"{name}.weight"]) <= cap for name, cap in second.caps.items())


def test_reordered_callbacks_keep_initial_caps(tmp_path):
    def create_callbacks():
        return [MomentSharpCallback("initial", "rescale", include=name) for name in ("net.4", "net.6")]

    run_fit(tmp_path, before := create_callbacks(), max_epochs=1)
    run_fit(tmp_path, (after := create_callbacks())[::-1], seed=1, resume=tmp_path / "epoch=0.ckpt", max_epochs=2)
    assert [callback.caps for callback in before] == [callback.caps for callback in after]


def test_two_caps_on_one_weight_raise_before_modifying_it():
    model = Regression()
    before = model.net[0].weight.clone()
    with pytest.raises(ValueError, match=r"would cap the same weights: \['net.0'\]"):
        create_trainer(MomentSharpCallback(0.1), MomentSharpCallback(0.2, include="net.0")).fit(model, create_loader())
    assert torch.equal(before, model.net[0].weight)


def run_example_fit(directory, **settings):
    def create_model():
        net = nn.Linear(12, 20), nn.Linear(20, 20), nn.Unflatten(1, (5, 4)), nn.Conv1d(5, 3, 3), nn.Flatten()
        return Regression(nn.Sequential(*net), optimizer=torch.optim.SGD)

    callbacks = [
        MomentSharpCallback("initial", exclude="net.0"),
        MomentSharpCallback(0.5, "rescale", include="net.0"),
        KyFanCertificateCallback((1,), include="net.1"),
    ]
    return callbacks, run_fit(directory, callbacks, create_model, **settings)


def write_example():
    """``python -m tests.test_resume``. A new format gets a new file; the older files must still load."""
    import tempfile

    with tempfile.TemporaryDirectory() as directory:
        run_example_fit(directory, max_epochs=1)
        checkpoint = torch.load(pathlib.Path(directory) / "epoch=0.ckpt")
    checkpoint["callbacks"] = {key: state for key, state in checkpoint["callbacks"].items() if "version" in state}
    torch.save(checkpoint, EXAMPLE_CHECKPOINTS[-1])


@pytest.mark.parametrize("example", EXAMPLE_CHECKPOINTS, ids=lambda path: path.stem)
def test_example_checkpoint_resumes(example, tmp_path):
    stored = torch.load(example, weights_only=True)["callbacks"]
    callbacks, weights = run_example_fit(tmp_path, seed=1, resume=example, max_epochs=2)
    assert callbacks[0].caps == stored["MomentSharpCallback[0]"]["initial_norms"]
    assert compute_matrix_norm(weights["net.1.weight"]) <= callbacks[0].caps["net.1"]
    for callback in callbacks:
        state, layers = stored[callback.state_key], callback.state_dict()["layers"]
        counters = {name: row["rng_counter"] for name, row in state.get("layers", {}).items()}
        counters |= {name: x["draws"] for x in state.get("memories", {}).values() for name in x["names"]}
        assert counters.keys() == layers.keys() != set()
        draw_counts = [layers[name]["rng_counter"] - counter for name, counter in counters.items()]
        # The Ky Fan penalty draws only to start a basis, so it has continued the stored one.
        assert all(count == 0 if callback is callbacks[2] else count >= 5 for count in draw_counts)


@pytest.mark.parametrize("example", EXAMPLE_CHECKPOINTS[:2], ids=lambda path: path.stem)
def test_migration_preserves_every_value(example):
    stored = torch.load(example, weights_only=True)["callbacks"]
    for key, state in stored.items():
        callback = MomentSharpCallback("initial") if key.startswith("MomentSharp") else KyFanCertificateCallback()
        callback.load_state_dict(state)
        migrated = callback.state_dict()
        assert all(migrated[name] == state[name] for name in ("steps", "initial_norms", "proofs") if name in state)
        for bucket_key, entries in state["memories"].items():
            (name,) = entries["names"]
            row = migrated["layers"][name]
            assert (f"{[name]} {row['signature']}", row["rng_counter"]) == (bucket_key, entries["draws"])
            assert_equal(row["tensors"]["moments"], entries.get("moments"))
            assert_equal(row["tensors"]["ky_fan_bases"].get(0), entries.get("basis"))
            if "tops" in entries:
                assert_equal(row["tensors"]["clip"]["max_singular_values"], entries["tops"])
                assert_equal(row["tensors"]["clip"]["snapshot"], entries["snapshot"])


def test_migration_splits_bucket_and_keeps_only_measured_looseness():
    moments, names = torch.rand(3, 1, 2), ["a", "b", "c"]
    entries = {"names": names, "draws": 7, "moments": moments, "1": {"basis": moments + 1}}
    entries |= {"looseness": torch.tensor([1.5, 1.0, 1.0]), "looseness_of": [2, True, False, None]}
    callback = KyFanCertificateCallback()
    callback.load_state_dict({"version": 2, "memories": {f"{names} Dense() ((4, 4),) torch.float32": entries}})
    rows = [callback.state_dict()["layers"][name] for name in names]
    assert [row["looseness"] for row in rows] == [{2: 1.5}, {}, {}]
    assert_equal(torch.cat([row["tensors"]["moments"] for row in rows]), moments)
    assert_equal(torch.cat([row["tensors"]["ky_fan_bases"][1] for row in rows]), moments + 1)


def test_unknown_state_format_raises(tmp_path):
    checkpoint = torch.load(EXAMPLE_CHECKPOINTS[-1], weights_only=True)
    checkpoint["callbacks"]["MomentSharpCallback[1]"]["version"] = 99
    torch.save(checkpoint, path := tmp_path / "future.ckpt")
    with pytest.raises(ValueError, match="has format 99, and this release reads formats 1 to 3"):
        run_example_fit(tmp_path, resume=path)


if __name__ == "__main__":
    write_example()
