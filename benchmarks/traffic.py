"""The collectives that a callback adds to a fit on two gloo processes, and the first rank's bytes in them."""

import contextlib
import os
import socket
import tempfile
from collections import Counter
from collections.abc import Callable, Iterator
from functools import partial
from unittest import mock

import lightning.pytorch as pl
import torch
import torch.distributed as dist
from lightning.pytorch.strategies import DDPStrategy, ModelParallelStrategy
from torch import Tensor, nn
from torch.distributed import distributed_c10d
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from torch.utils.data import DataLoader

from benchmarks.fitting import create_quiet_trainer
from lightning_spectral import KyFanCertificateCallback, MomentSharpCallback

STEP_COUNT = 100
_WORLD_SIZE = 2
_CAP = 1.0
_CALLBACKS: dict[str, Callable[[], pl.Callback]] = {
    "`clip`, polynomial": partial(MomentSharpCallback, _CAP, algorithm="polynomial"),
    "`clip`, subspace": partial(MomentSharpCallback, _CAP, algorithm="subspace"),
    "`penalty`": partial(MomentSharpCallback, _CAP, "penalty"),
    "Ky Fan penalty": KyFanCertificateCallback,
}
_IGNORED_OPERATIONS = {"recv_", "wait_tensor", "_wrap_tensor_autograd"}


class TrafficCounter(TorchDispatchMode):
    """``counts`` holds this rank's calls by operation, their input ``"bytes"``, and its ``"pickles"``."""

    def __init__(self) -> None:
        super().__init__()
        self.counts: Counter[str] = Counter()

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        if DTensor in types:
            return NotImplemented
        if "c10d" in function.namespace and (name := function.overloadpacket.__name__) not in _IGNORED_OPERATIONS:
            # An operation with a separate output takes that first.
            groups = ([x for x in tree_leaves(argument) if isinstance(x, Tensor)] for argument in args[1::-1])
            self.counts.update({name: 1, "bytes": sum(tensor.nbytes for tensor in next(filter(None, groups), []))})
        return function(*args, **(kwargs or {}))


@contextlib.contextmanager
def count_traffic() -> Iterator[Counter[str]]:
    """Yield the ``counts`` of a ``TrafficCounter``."""
    counter, pickle = TrafficCounter(), distributed_c10d._object_to_tensor

    def count_pickle(*args):
        counter.counts["pickles"] += 1
        return pickle(*args)

    with counter, mock.patch.object(distributed_c10d, "_object_to_tensor", count_pickle):
        yield counter.counts


class Network(pl.LightningModule):
    """A transformer block's square, tall and wide matrices. Its loss grows every norm, so that every cap binds."""

    has_unused_layer = False

    def __init__(self, width: int) -> None:
        super().__init__()
        torch.manual_seed(0)
        sizes = [*[width] * 5, 4 * width, width]
        self.net = nn.Sequential(*map(nn.Linear, sizes, sizes[1:], strict=False))

    def configure_model(self) -> None:
        if self.device_mesh is not None:
            fully_shard(self.net, mesh=self.device_mesh["data_parallel"])

    def training_step(self, batch: Tensor) -> Tensor:
        return -self.net(batch).square().mean().log()

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.Adam(self.parameters(), 1e-4)


class StepRecorder(pl.Callback):
    """Records what each batch adds to ``counts``. It has to be the last callback."""

    def __init__(self, counts: Counter[str]) -> None:
        self.counts, self.steps = counts, []

    def on_train_start(self, *_) -> None:
        self.counts.clear()

    def on_train_batch_end(self, *_) -> None:
        self.steps.append(self.counts.copy())
        self.counts.clear()


def record_steps(model: Network, batches, layout: str, callbacks, **settings) -> list[Counter[str]]:
    """The traffic of each batch of a fit, with that of the strategy itself."""
    strategy = (
        DDPStrategy(find_unused_parameters=model.has_unused_layer)
        if layout == "DDP"
        else ModelParallelStrategy(_WORLD_SIZE, 1)
    )
    settings |= {"strategy": strategy, "devices": _WORLD_SIZE, "use_distributed_sampler": False, "max_epochs": 1}
    with count_traffic() as counts:
        recorder = StepRecorder(counts)
        create_quiet_trainer(torch.device("cpu"), [*callbacks, recorder], **settings).fit(model, batches)
    return recorder.steps


def subtract_steps(steps: list[Counter[str]], baseline: list[Counter[str]]) -> list[Counter[str]]:
    return [step - plain for step, plain in zip(steps, baseline, strict=True)]


def print_table(rank: int, directory: str, width: int = 256) -> None:
    loopback = next(name for _, name in socket.if_nameindex() if name.startswith("lo"))
    os.environ.update(LOCAL_RANK=str(rank), MASTER_ADDR="127.0.0.1", GLOO_SOCKET_IFNAME=loopback)
    torch.set_num_threads(1)
    dist.init_process_group("gloo", f"file://{directory}/store", world_size=_WORLD_SIZE, rank=rank)
    gradient_bytes = sum(parameter.nbytes for parameter in Network(width).parameters())
    batches = DataLoader(torch.randn(STEP_COUNT, 8, width), None)
    rows = ["| layout | callback | calls in an ordinary step | pickles in it | mean bytes / gradient's |"]
    rows.append("| --- " * 5 + "|")
    for layout in ("DDP", "FSDP2"):
        baseline = record_steps(Network(width), batches, layout, [])
        for name, create_callback in _CALLBACKS.items():
            steps = subtract_steps(record_steps(Network(width), batches, layout, [create_callback()]), baseline)
            ordinary, ratio = steps[10], sum(step["bytes"] for step in steps) / STEP_COUNT / gradient_bytes
            calls = [
                f"{count} `{key.strip('_')}`" for key, count in ordinary.items() if key not in ("bytes", "pickles")
            ]
            rows.append(f"| {layout} | {name} | {', '.join(calls) or 0} | {ordinary['pickles']} | {ratio:.2g} |")
    if rank == 0:
        print("\n".join(rows))
    dist.destroy_process_group()


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as store_directory:
        torch.multiprocessing.spawn(print_table, (store_directory,), _WORLD_SIZE)
