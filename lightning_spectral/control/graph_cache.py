"""When to capture the step of some buckets in a CUDA graph, and when to discard the graph."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from lightning_spectral.control import cuda_graph
from lightning_spectral.control.step import StepResult
from lightning_spectral.layers.bucket import Bucket

_MAX_GRAPH_COUNT = 8
"""Each set of buckets that step together has a graph. Any further sets run eagerly."""


@dataclass
class _Graph:
    """``signature`` is all that a graph would have frozen in the last step."""

    signature: object = None
    replay: Callable[[], list[StepResult]] | None = None


class GraphCache:
    """Captures a step when it repeats the last one's signature. That one ran eagerly, and allocated the state.

    Args:
        warn: Called once if a capture fails. No later step is captured.
    """

    def __init__(self, warn: Callable[[str], None]) -> None:
        self._warn, self._has_failed = warn, False
        self._graphs: dict[tuple[Bucket, ...], _Graph] = {}

    def replay(
        self,
        buckets: tuple[Bucket, ...],
        settings: object,
        create_tasks: Callable[[], Sequence[Callable[[], StepResult]]],
    ) -> list[StepResult] | None:
        """The results of the tasks, or None if the caller has to run them. The next call overwrites their tensors.

        Args:
            buckets: All that step together, captured or not.
            settings: Compares equal for as long as the tasks do the same work.
        """
        if self._has_failed or (graph := self._graphs.get(buckets) or self._add_graph(buckets)) is None:
            return None
        signature = settings, [parameter.data_ptr() for bucket in buckets for parameter in bucket.parameters]
        if signature != graph.signature:
            graph.signature, graph.replay = signature, None
            return None
        if graph.replay is None:
            try:
                graph.replay = cuda_graph.capture_tasks(create_tasks(), buckets[0].device)
            except RuntimeError as error:
                self._has_failed, self._graphs = True, {}
                self._warn(f"runs its step without a CUDA graph, which is slower, because the capture failed: {error}")
                return None
        return graph.replay()

    def clear(self) -> None:
        self._graphs = {}

    def _add_graph(self, buckets: tuple[Bucket, ...]) -> _Graph | None:
        """It replaces the graphs that hold these buckets' layers in other buckets."""
        device = buckets[0].device
        if not cuda_graph.can_capture(device) or any(x.parameters[0].device != device for x in buckets):
            return None
        names = {name for bucket in buckets for name in bucket.names}
        self._graphs = {
            key: graph
            for key, graph in self._graphs.items()
            if all(bucket in buckets or names.isdisjoint(bucket.names) for bucket in key)
        }
        return self._graphs.setdefault(buckets, _Graph()) if len(self._graphs) < _MAX_GRAPH_COUNT else None
