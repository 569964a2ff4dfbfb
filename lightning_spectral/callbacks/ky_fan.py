"""A penalty on the sums of each layer's largest singular values."""

from collections.abc import Sequence
from typing import Literal

from lightning_spectral.callbacks.base import ControlCallback, Patterns
from lightning_spectral.control.options import KyFanOptions, Option
from lightning_spectral.layers.layer_options import Split


class KyFanCertificateCallback(ControlCallback):
    """Adds ``alpha * sum_k weights[k] * (U_k / targets[k]) ** 2`` to the loss, for each layer.

    ``U_k`` stands for the sum of the layer's ``k`` largest singular values. For a ``KroneckerLinear`` it is a
    certificate computed from the factors; for a dense layer, an estimate from its tracked top subspace; for a
    convolution, ``k`` times an estimate of its norm. A ``k`` above a layer's rank counts as its rank.

    Args:
        ks: Which sums to penalise.
        alpha: The penalty's strength.
        targets: The size of each ``U_k`` at which its term is 1. The default is ``k``, a mean singular value of 1.
        weights: Each term's weight. The default is 1.
        certificate: ``"majorization"``, or ``"tightest"`` for the least of the bounds that are cheap at every step.
        include: Shell-style patterns for the modules to act on. The default is every supported layer being trained.
        exclude: Patterns for the modules to leave alone.
        cuda_graph: Whether to replay each step's work as one CUDA graph, where the weights are on a CUDA device.
        split: As for ``MomentSharpCallback``.
        include_normalization: Whether to penalise the gains of normalization layers too.
    """

    ks, certificate = Option[Sequence[int]](), Option[str]()
    targets, weights = Option[dict[int, float]](), Option[dict[int, float]]()

    def __init__(
        self,
        ks: Sequence[int] = (1, 8, 32),
        alpha: float = 1e-3,
        targets: dict[int, float] | None = None,
        weights: dict[int, float] | None = None,
        certificate: Literal["tightest", "majorization"] = "tightest",
        include: Patterns = None,
        exclude: Patterns = None,
        cuda_graph: bool = False,
        split: Split | None = None,
        include_normalization: bool = False,
    ) -> None:
        super().__init__(
            KyFanOptions(
                ks, alpha, targets, weights, certificate, include, exclude, cuda_graph, split, include_normalization
            )
        )
