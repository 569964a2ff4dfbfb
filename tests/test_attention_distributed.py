"""``max_attention_logit`` under DDP and FSDP2. Three ranks give shards that cut through heads."""

import functools

import torch
import torch.distributed as dist
from lightning.pytorch.strategies import ModelParallelStrategy
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

from lightning_spectral import MomentSharpCallback, SpectralController, TrueNormAuditCallback
from tests.attention_cases import compute_encoder_bounds, create_encoder
from tests.processes import all_gather_values, run_distributed_checks
from tests.test_attention_training import LIMIT, SHAPE, get_max_bound, take_steps
from tests.test_distributed import gather_flat_weights
from tests.training import Regression, create_loader, create_trainer

WORLD_SIZE = 3


def train(layout, max_norm):
    torch.manual_seed(0)
    model = network = create_encoder()
    for module in (*network, network) if layout == "fsdp2" else ():
        fully_shard(module)
    if layout == "ddp":
        model = DistributedDataParallel(network)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    with SpectralController(
        model, optimizer, max_norm, algorithm="polynomial", max_attention_logit=LIMIT
    ) as controller:
        take_steps(model, optimizer)
        assert get_max_bound(network) < 1.01 * LIMIT
        if layout == "ddp":
            network[0].norm1.weight.data *= 1 + dist.get_rank()
        controller.certify_weights()
    return network


def weights_equal_those_of_one_process(layout, output_directory):
    for max_norm in (None, 0.9):
        network = train(layout, max_norm)
        weights, expected = gather_flat_weights(network), gather_flat_weights(train("alone", max_norm))
        torch.testing.assert_close(weights, expected, rtol=0, atol=1e-3)
        assert all(torch.equal(weights, other) for other in all_gather_values(weights))
        assert 0.9 * LIMIT < get_max_bound(network) <= LIMIT


class ShardedRegression(Regression):
    def configure_model(self):
        for block in self.net:
            fully_shard(block, mesh=self.device_mesh["data_parallel"])


def checkpoint_of_a_fit_is_under_the_limit(layout, output_directory):
    class SavingCallback(MomentSharpCallback):
        def on_train_batch_end(self, trainer, pl_module, *args):
            super().on_train_batch_end(trainer, pl_module, *args)
            with torch.no_grad():
                pl_module.net[1].norm1.weight.mul_(1.5)
            trainer.save_checkpoint(output_directory / "step.ckpt", weights_only=True)

    model = (Regression if layout == "ddp" else ShardedRegression)(create_encoder(), 0.05)
    strategy = "ddp" if layout == "ddp" else ModelParallelStrategy(WORLD_SIZE, 1, save_distributed_checkpoint=False)
    callback, auditor = SavingCallback(max_attention_logit=LIMIT), TrueNormAuditCallback()
    trainer = create_trainer(callback, auditor, strategy=strategy, use_distributed_sampler=False, devices=WORLD_SIZE)
    trainer.fit(model, create_loader(SHAPE, SHAPE, 2))
    assert (
        0.99 * LIMIT < compute_encoder_bounds(torch.load(output_directory / "step.ckpt")["state_dict"]).max() <= LIMIT
    )
    assert auditor.report.attention.bounds == callback.attention_bounds


CHECKS = {
    f"{layout}-{check.__name__}": functools.partial(check, layout)
    for check in (weights_equal_those_of_one_process, checkpoint_of_a_fit_is_under_the_limit)
    for layout in ("ddp", "fsdp2")
}


def test_on_three_processes(tmp_path):
    failures = run_distributed_checks(CHECKS, WORLD_SIZE, tmp_path)
    assert not any(failures.values()), "\n".join(f"{name}: {text}" for name, text in failures.items() if text)
