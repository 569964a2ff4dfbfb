"""Runs several checks in one gloo process group on the loopback interface."""

import datetime
import logging
import multiprocessing
import os
import socket
import traceback
import warnings

import torch
import torch.distributed as dist

# Imports take longer than the checks, so the fork server preloads them for all processes.
CONTEXT = multiprocessing.get_context("forkserver")
CONTEXT.set_forkserver_preload(["lightning_spectral", "torch._dynamo", "torch.distributed.fsdp", "pytest"])

LOOPBACK = {
    "MASTER_ADDR": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": next(name for _, name in socket.if_nameindex() if name.startswith("lo")),
}


def run_distributed_checks(checks, world_size, directory):
    """Run each ``check(directory)`` on ``world_size`` ranks. Returns tracebacks by check name, empty on success."""
    workers = [
        CONTEXT.Process(target=_run_rank, args=(checks, rank, world_size, directory)) for rank in range(world_size)
    ]
    for worker in workers:
        worker.start()
    for worker in workers:
        worker.join(300)
        worker.kill()
    report_paths = {name: [directory / f"{name}.{rank}" for rank in range(world_size)] for name in checks}
    return {
        name: "".join(path.read_text() if path.exists() else "no report\n" for path in report_paths[name])
        for name in checks
    }


def all_gather_values(value):
    values = [None] * dist.get_world_size()
    dist.all_gather_object(values, value)
    return values


def _run_rank(checks, rank, world_size, directory):
    os.environ.update(LOOPBACK, LOCAL_RANK=str(rank))
    torch.set_num_threads(1)
    logging.disable(logging.INFO)
    warnings.simplefilter("ignore")
    timeout = datetime.timedelta(seconds=60)
    dist.init_process_group("gloo", f"file://{directory}/store", timeout, world_size, rank)
    for name, check in checks.items():
        torch.manual_seed(0)
        (directory / name).mkdir(exist_ok=True)
        try:
            check(directory / name)
            (directory / f"{name}.{rank}").write_text("")
        except BaseException:
            (directory / f"{name}.{rank}").write_text(f"rank {rank}: {traceback.format_exc()}")
        dist.barrier()
