"""Independent tasks as one CUDA graph, with a branch for each of a few streams."""

import contextlib
import contextvars
import functools
from collections.abc import Callable, Sequence

import torch

STREAM_COUNT = 4

_IS_RECORDING = contextvars.ContextVar("is_recording", default=False)
_WORKSPACE_GRAPHS: dict[torch.device, torch.cuda.CUDAGraph] = {}
"""Never replayed. Each keeps the memory pool of its device's cuBLAS workspaces alive."""


def can_capture(device: torch.device) -> bool:
    return device.type == "cuda"


def is_capturing_user_graph() -> bool:
    """Whether the current stream is recording a graph that ``capture_tasks`` did not start."""
    return torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing() and not _IS_RECORDING.get()


def capture_tasks[Result](tasks: Sequence[Callable[[], Result]], device: torch.device) -> Callable[[], list[Result]]:
    """Record ``tasks``, which have run before, without running them.

    Returns:
        A function that runs them on the current stream. Each call overwrites the tensors in their results.

    Raises:
        RuntimeError: If the capture fails. The device remains usable.
    """
    # A capture can neither use cached memory nor release it.
    torch.cuda.empty_cache()
    _allocate_workspaces(device)
    graph, results = _record(tasks, device, torch.cuda.graph_pool_handle())

    def replay() -> list[Result]:
        graph.replay()
        return results

    return replay


def _allocate_workspaces(device: torch.device) -> None:
    """Give each stream, in the forward and the backward thread, a cuBLAS workspace that outlives every graph.

    Otherwise it would lie in the pool of the first graph to need it, and ``torch.compile`` could free it while later
    graphs still write to it.
    """

    def multiply() -> None:
        with torch.inference_mode(False), torch.enable_grad(), torch.autocast("cuda", enabled=False):
            matrix = torch.ones(16, 16, device=device, requires_grad=True)
            torch.autograd.grad(torch.addmm(matrix[0], matrix, matrix).sum(), matrix)

    multiply()
    previous = _WORKSPACE_GRAPHS.get(device)
    pool = previous.pool() if previous else torch.cuda.graph_pool_handle()
    _WORKSPACE_GRAPHS[device] = _record([multiply] * STREAM_COUNT, device, pool)[0]


def _record[Result](
    tasks: Sequence[Callable[[], Result]], device: torch.device, pool: torch.cuda._POOL_HANDLE
) -> tuple[torch.cuda.CUDAGraph, list[Result]]:
    origin, *branches = _get_streams(device, STREAM_COUNT)
    with torch.cuda.stream(origin):
        graph, token = torch.cuda.CUDAGraph(), _IS_RECORDING.set(True)
        try:
            # Other threads, such as a DataLoader's and NCCL's watchdog, may call CUDA in the meantime.
            graph.capture_begin(pool, capture_error_mode="thread_local")
            try:
                return graph, _run_on_streams(tasks, origin, branches[: len(tasks)])
            finally:
                graph.capture_end()
        except RuntimeError:
            _reset_capture_state(origin.device, pool)
            raise
        finally:
            _IS_RECORDING.reset(token)


@functools.cache
def _get_streams(device: torch.device, branch_count: int) -> list[torch.cuda.Stream]:
    """All graphs use the same streams, because cuBLAS keeps a workspace for each."""
    return [torch.cuda.Stream(device) for _ in range(1 + branch_count)]


def _run_on_streams[Result](
    tasks: Sequence[Callable[[], Result]], origin: torch.cuda.Stream, branches: Sequence[torch.cuda.Stream]
) -> list[Result]:
    """No task runs on ``origin``, whose cuBLAS workspace torch may free with any graph that was captured there."""
    for stream in branches:
        stream.wait_stream(origin)
    try:
        results = []
        for index, task in enumerate(tasks):
            with torch.cuda.stream(branches[index % len(branches)]):
                results.append(task())
        return results
    finally:
        for stream in branches:
            origin.wait_stream(stream)


def _reset_capture_state(device: torch.device, pool: torch.cuda._POOL_HANDLE) -> None:
    """A failed ``capture_end`` leaves the allocator and the default generator in capture mode."""
    with contextlib.suppress(RuntimeError):
        torch._C._cuda_endAllocateToPool(device.index, pool)
    graph = torch.cuda.CUDAGraph()
    graph.capture_begin(capture_error_mode="thread_local")
    torch.zeros(1, device=device)
    graph.capture_end()
