"""Runs each case in its own process, so that a failure or a timeout loses only that case, and prints Markdown."""

import gc
import itertools
import multiprocessing
import os
import time
import traceback
from collections.abc import Callable, Iterator, Sequence
from multiprocessing.connection import Connection
from typing import NamedTuple

import torch

Row = dict[str, object]
Case = Callable[[torch.device], Iterator[Row]]

_CONTEXT = multiprocessing.get_context("forkserver")
_CONTEXT.set_forkserver_preload(["benchmarks.gpu.training", "lightning_spectral", "torch._dynamo"])


class Section(NamedTuple):
    """``process_count`` cases run at once. It is 1 in a section that takes timings."""

    cases: Sequence[Case]
    process_count: int = 1


def print_section(section: Section, device: torch.device, timeout: float) -> bool:
    """Print the rows as they arrive, with a new header whenever the columns change. Returns whether no case failed."""
    # Without this, an import that asks whether CUDA is available initializes it in the fork server.
    os.environ["PYTORCH_NVML_BASED_CUDA_CHECK"] = "1"
    columns, has_succeeded = None, True
    for cases in itertools.batched(section.cases, section.process_count):  # noqa: B911
        deadline = time.monotonic() + timeout
        for process, connection in [_start_case(case, device) for case in cases]:
            for row in _receive_rows(process, connection, deadline):
                if list(row) != columns:
                    columns = list(row)
                    print(f"\n| {' | '.join(columns)} |\n{'| --- ' * len(columns)}|")
                print(f"| {' | '.join(map(str, row.values()))} |", flush=True)
                has_succeeded &= "error" not in row
    return has_succeeded


def create_error_row() -> Row:
    """The traceback of the exception that is being handled."""
    return {"error": traceback.format_exc(limit=-6)}


def _start_case(case: Case, device: torch.device) -> tuple[multiprocessing.Process, Connection]:
    receiver, sender = _CONTEXT.Pipe(duplex=False)
    process = _CONTEXT.Process(target=_send_rows, args=(case, device, sender))
    process.start()
    sender.close()
    return process, receiver


def _send_rows(case: Case, device: torch.device, connection: Connection) -> None:
    # A full collection of the imported modules would take as long as many timed steps.
    gc.freeze()
    try:
        for row in case(device):
            connection.send(row)
    except Exception:
        connection.send(create_error_row())
    connection.send(None)


def _receive_rows(process: multiprocessing.Process, connection: Connection, deadline: float) -> Iterator[Row]:
    try:
        while connection.poll(max(0, deadline - time.monotonic())):
            if (row := connection.recv()) is None:
                return
            yield row
        yield {"error": "The case exceeded --timeout."}
    except EOFError:
        yield {"error": "The case's process exited without a result."}
    finally:
        process.kill()
        process.join()
