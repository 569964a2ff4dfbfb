"""Finding the frozen bases that are over their caps, before any weight is changed."""

import math
from collections.abc import Sequence

from lightning_spectral.control.cap_table import CapTable
from lightning_spectral.control.runner import BucketRunner
from lightning_spectral.control.state import ControlState
from lightning_spectral.distributed.executor import BucketResult
from lightning_spectral.layers.bucket import Bucket
from lightning_spectral.layers.layer import Layer
from lightning_spectral.nn.patterns import format_list
from lightning_spectral.operators.adapted.operator import Adapted
from lightning_spectral.operators.base import Factors


class BaseCheck:
    """It remembers a bound on each base, so a schedule of caps measures again only when it passes below that.

    No proof depends on these bounds. Every rank must make the same calls.
    """

    def __init__(self, runner: BucketRunner, caps: CapTable, state: ControlState) -> None:
        self._runner, self._caps, self._state = runner, caps, state
        self._bounds: dict[str, float] = {}

    def find_errors(self, layers: Sequence[Layer]) -> list[str]:
        """Why the adapters of ``layers`` could not bring them under their caps."""
        operators = {layer.id: layer.operator for layer in layers if isinstance(layer.operator, Adapted)}
        names = [repr(name) for name, x in operators.items() if x.has_magnitudes and 0 in x.frozen]
        error = f"the DoRA magnitudes of {format_list(names)} are not trained, and they set the norm. Train them too."
        return [error] if names else self._find_bases_over_caps(layers)

    def _find_bases_over_caps(self, layers: Sequence[Layer]) -> list[str]:
        # An "initial" cap is above the base by construction.
        caps = {name: cap for name, cap in self._state.caps.items() if name not in self._caps.initial_names}
        adapted = [layer for layer in layers if isinstance(layer.operator, Adapted) and layer.id in caps]
        due = [layer for layer in adapted if self._bounds.get(layer.id, math.inf) > caps[layer.id]]
        if not due:
            return []

        def measure_bucket(bucket: Bucket, factors: Factors) -> BucketResult:
            operator = bucket.operator
            assert isinstance(operator, Adapted)
            bounds, limits = operator.bound_frozen_part(factors), self._caps.get_tensor(bucket)
            if (bounds > limits).any():
                bounds = bounds.minimum(operator.bound_frozen_part(factors, limits))
            return BucketResult(dict(zip(bucket.names, bounds.tolist(), strict=True)))

        self._bounds |= (bounds := self._runner.run(due, measure_bucket))
        over = [f"{name!r} {bound:.7g} > {caps[name]:.7g}" for name, bound in bounds.items() if bound > caps[name]]
        error = (
            f"the frozen base weight of these adapted layers is not under the cap (bound > cap): {format_list(over)}. "
            'Only adapters are written. Pass max_norm="initial" or a larger cap, or call clip_weights before '
            "adding the adapters."
        )
        return [error] if over else []
