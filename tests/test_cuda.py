"""The promises on a GPU, with its scaler, fused optimizers and TF32. All skip where there is none."""

import functools

import pytest
import torch
import torch.distributed as dist
from lightning.pytorch.callbacks import EMAWeightAveraging, ModelCheckpoint
from torch import nn

from lightning_spectral import MomentSharpCallback, SpectralController
from tests.test_checkpoints import (
    CAP,
    NormRecordingRegression,
    compute_max_norm,
    create_capped_callback,
    load_checkpoint_norms,
)
from tests.test_controller import compute_max_norm as compute_max_layer_norm
from tests.test_controller import take_steps
from tests.test_penalty_strength import (
    PENALTIES,
    SGD,
    ExplicitPenaltyRegression,
    ManualOptimization,
    assert_same_strength,
)
from tests.test_resume import CALLBACKS, assert_resumes_exactly, create_mixed_model
from tests.training import (
    BatchEndRecorder,
    Regression,
    compute_jacobian_norm,
    compute_matrix_norm,
    create_loader,
    create_trainer,
)

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")

GPU = {"accelerator": "cuda", "devices": 1}


@pytest.fixture
def tf32():
    before = torch.get_float32_matmul_precision()
    torch.set_float32_matmul_precision("high")
    yield
    torch.set_float32_matmul_precision(before)


@pytest.mark.parametrize("precision", ["32-true", "16-mixed", "bf16-mixed"])
@pytest.mark.parametrize("fused", [False, True])
def test_penalty_strength(precision, fused):
    optimizer, settings = functools.partial(SGD, fused=fused), GPU | {"precision": precision}
    tolerance = 1e-4 if precision == "32-true" else 5e-3
    assert_same_strength(ManualOptimization("plain", optimizer), settings.copy, tuple(PENALTIES), tolerance)
    settings["accumulate_grad_batches"] = 3
    assert_same_strength(ExplicitPenaltyRegression(optimizer=optimizer), settings.copy, tuple(PENALTIES), tolerance)


@pytest.mark.parametrize("mode", ["clip", "rescale"])
@pytest.mark.parametrize("precision", ["32-true", "16-mixed", "bf16-true"])
def test_every_kind_of_layer_is_proven_under_tf32(mode, precision, tf32):
    model, callback = create_mixed_model(), MomentSharpCallback(CAP, mode, certify_every=3)
    create_trainer(callback, precision=precision, max_epochs=2, **GPU).fit(
        model, create_loader(), create_loader(batches=1)
    )
    for index, shape in {0: (12,), 2: (4, 6), 4: (48,), 6: (40,)}.items():
        assert compute_jacobian_norm(model.net[index].cpu(), shape) <= callback.bounds[f"net.{index}"] <= CAP


def test_a_large_layer_is_proven_under_tf32(tf32):
    model = Regression(nn.Sequential(nn.Linear(12, 1024), nn.Linear(1024, 1024), nn.Linear(1024, 6)))
    create_trainer(callback := MomentSharpCallback(1.0), **GPU).fit(model, create_loader())
    assert 0.95 < compute_matrix_norm(model.net[1].weight) <= callback.bounds["net.1"] <= 1.0


@pytest.mark.parametrize("device", ["cpu", None])
def test_an_average_on_either_device(device, tmp_path):
    model, saver = NormRecordingRegression(), ModelCheckpoint(tmp_path, every_n_train_steps=3, save_top_k=-1)
    callbacks = create_capped_callback(), EMAWeightAveraging(device, decay=0.8), saver
    create_trainer(*callbacks, enable_checkpointing=True, **GPU).fit(model, create_loader(), create_loader(batches=1))
    assert max(*load_checkpoint_norms(tmp_path), *model.validated, compute_max_norm(model.state_dict())) <= CAP


@pytest.mark.parametrize("name", ["clip", "rescale", "Ky Fan"])
def test_resume_is_exact(name, tmp_path):
    with torch.backends.cudnn.flags(enabled=True, deterministic=True):
        assert_resumes_exactly(tmp_path, CALLBACKS[name], **GPU)


@pytest.fixture
def nccl_group(tmp_path, monkeypatch):
    monkeypatch.setenv("NCCL_SOCKET_IFNAME", "lo")
    dist.init_process_group("nccl", f"file://{tmp_path}/store", world_size=1, rank=0)
    yield
    dist.destroy_process_group()


@pytest.mark.parametrize("name", ["clip", "rescale", "Ky Fan", "several of each"])
def test_ddp_on_nccl_at_world_size_one_matches_single_device(name, nccl_group, tmp_path):
    models = {}
    for strategy in ("auto", "ddp"):
        torch.manual_seed(0)
        models[strategy], saver = create_mixed_model(), ModelCheckpoint(tmp_path / strategy)
        settings = GPU | {"strategy": strategy, "use_distributed_sampler": False, "enable_checkpointing": True}
        with torch.backends.cudnn.flags(enabled=True, deterministic=True):
            create_trainer(*CALLBACKS[name](), saver, **settings).fit(
                models[strategy], create_loader(), create_loader(batches=1)
            )
    torch.testing.assert_close(models["ddp"].state_dict(), models["auto"].state_dict())


def test_the_random_stream_of_the_device_is_untouched():
    before = torch.cuda.get_rng_state()
    create_trainer(*CALLBACKS["several of each"](), precision="bf16-true", **GPU).fit(
        create_mixed_model(), create_loader()
    )
    assert torch.equal(before, torch.cuda.get_rng_state())


class GraphReplay(Regression):
    """Takes three eager steps, then captures a whole step and replays it."""

    automatic_optimization, graph = False, None

    def take_step(self, batch):
        optimizer = self.optimizers(use_pl_optimizer=False)
        optimizer.zero_grad()
        super().training_step(batch).backward()
        optimizer.step()

    def training_step(self, batch, batch_idx):
        if batch_idx < 3:
            self.stream = getattr(self, "stream", None) or torch.cuda.Stream()
            self.stream.wait_stream(torch.cuda.current_stream())
            with torch.cuda.stream(self.stream):
                self.take_step(batch)
            torch.cuda.current_stream().wait_stream(self.stream)
            return
        if self.graph is None:
            self.graph, self.static_batch = torch.cuda.CUDAGraph(), batch
            with torch.cuda.graph(self.graph, stream=self.stream):
                self.take_step(batch)
        self.graph.replay()


def test_replayed_cuda_graph_is_capped_after_every_step():
    model = GraphReplay(lr=0.1, optimizer=functools.partial(torch.optim.Adam, capturable=True))
    norms = BatchEndRecorder(compute_max_layer_norm)
    create_trainer(MomentSharpCallback(CAP), norms, **GPU).fit(model, create_loader(batches=12))
    assert 0.97 * CAP < min(norms.values[3:]) <= max(norms.values) <= 1.02 * CAP


@pytest.mark.parametrize("mode", ["clip", "rescale"])
def test_controller_under_ddp_on_nccl_with_scaler(mode, nccl_group):
    model, scaler = create_mixed_model().cuda(), torch.amp.GradScaler(init_scale=256)
    wrapped, optimizer = nn.parallel.DistributedDataParallel(model), torch.optim.Adam(model.parameters(), fused=True)
    with SpectralController(wrapped, optimizer, CAP, mode) as controller:
        for x, y in create_loader():
            optimizer.zero_grad()
            with torch.autocast("cuda"):
                loss = (wrapped(x.cuda()) - y.cuda()).square().mean()
            scaler.scale(loss).backward()
            scaler.step(optimizer)
            scaler.update()
        bounds = controller.certify_weights()
    for index, shape in {0: (12,), 2: (4, 6), 4: (48,), 6: (40,)}.items():
        assert compute_jacobian_norm(model.net[index].cpu(), shape) <= bounds[f"net.{index}"] <= CAP


def test_controller_follows_model_moved_to_device_after_creation():
    model = Regression(lr=0.1)
    controller = SpectralController(model, optimizer := model.configure_optimizers(), CAP)
    take_steps(model.cuda(), optimizer, [(x.cuda(), y.cuda()) for x, y in create_loader()])
    assert 0.97 * CAP < compute_max_layer_norm(model) <= 1.02 * CAP
    assert max(controller.certify_weights().values()) <= CAP
