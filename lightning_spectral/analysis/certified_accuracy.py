"""The fraction of inputs whose correct prediction is provably unchanged by every perturbation up to a radius."""

import math
from collections.abc import Sequence
from typing import Any, override

import torch
from torch import Tensor, nn
from torchmetrics import Metric

from lightning_spectral.analysis.lipschitz.classifier import ProvenClassifier

# Resizing and casts can leave pixels a little outside [0, 1]. Standardised data is far outside.
_PIXEL_RANGE = (-0.25, 1.25)


def certified_radius(model: nn.Module, inputs: Tensor) -> tuple[Tensor, Tensor]:
    """Each input's predicted class, and an l2 distance below which no perturbation of that input changes it.

    Distances are in the units of ``inputs``. Both hold for the model in eval mode and in exact arithmetic.

    Returns:
        The classes and the distances, as two tensors with one entry for each input. On a device without float64, the
        distances are rounded down to float32.
    """
    return ProvenClassifier(model, inputs).certify(inputs)


class CertifiedAccuracy(Metric):
    """The fraction of inputs that are provably classified correctly under any l2 perturbation up to ``radius``.

    Call it with ``(model, inputs, target)``. It runs the model and proves the bound itself: again after ``reset()``,
    and whenever the model, a parameter or a buffer has changed.

    Args:
        radius: The perturbation's l2 norm in the data's own units, such as 36/255 for pixels in [0, 1].
        input_std: What the data was divided by before it reaches the model: one number, or one per channel. Use 1 if
            ``radius`` is in the units of ``inputs``. If omitted, ``inputs`` must be pixels in [0, 1].
        kwargs: Passed to ``torchmetrics.Metric``.
    """

    is_differentiable = False
    higher_is_better = True
    full_state_update = False
    plot_lower_bound = 0.0
    plot_upper_bound = 1.0

    certified: Tensor
    total: Tensor

    def __init__(self, radius: float, input_std: float | Sequence[float] | None = None, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        if not 0 <= radius < math.inf:
            raise ValueError(f"radius must be finite and at least 0, got {radius}.")
        std_values = 1.0 if input_std is None else input_std
        stds = torch.as_tensor(std_values, dtype=torch.float64, device="cpu").flatten().tolist()
        if not stds or not all(0 < std < math.inf for std in stds):
            raise ValueError(f"input_std must be positive and finite, got {input_std}.")
        self.radius, self.input_std = radius, None if input_std is None else stds
        self._proof_cache = _ProofCache()
        self._in_forward = False
        self.add_state("certified", torch.tensor(0), dist_reduce_fx="sum")
        self.add_state("total", torch.tensor(0), dist_reduce_fx="sum")

    @override
    def update(self, model: nn.Module, inputs: Tensor, target: Tensor) -> None:
        """Count a batch: ``inputs`` as the model takes them, and ``target``, one class index for each."""
        self._check_batch(model, inputs, target)
        if not len(inputs):
            return
        classifier = self._proof_cache.get_classifier(model, inputs)
        if target.min() < 0 or target.max() >= classifier.class_count:
            raise ValueError(
                f"target runs from {int(target.min())} to {int(target.max())}, "
                f"but the model's classes from 0 to {classifier.class_count - 1}."
            )
        predicted, radii = classifier.certify(inputs)
        min_radius = self.radius / min(self.input_std or [1.0])
        self.certified = self.certified + ((predicted == target) & (radii > min_radius)).sum()
        self.total = self.total + len(target)

    @override
    def compute(self) -> Tensor:
        """The certified fraction of the inputs counted since ``reset()``."""
        return self.certified / self.total

    @override
    def forward(self, *args: Any, **kwargs: Any) -> Any:
        # torchmetrics resets the state for every batch here, which must not clear the proof cache.
        self._in_forward = True
        try:
            return super().forward(*args, **kwargs)
        finally:
            self._in_forward = False

    @override
    def reset(self) -> None:
        super().reset()
        if not self._in_forward:
            self._proof_cache = _ProofCache()

    def _check_batch(self, model: nn.Module, inputs: Tensor, target: Tensor) -> None:
        if not isinstance(model, nn.Module):
            raise TypeError(
                f"CertifiedAccuracy takes (model, inputs, target), not logits: got {type(model).__name__} as the model."
            )
        if not isinstance(inputs, Tensor) or not isinstance(target, Tensor):
            kinds = f"{type(inputs).__name__} and {type(target).__name__}"
            raise TypeError(f"inputs and target must be tensors, got {kinds}.")
        if not inputs.is_floating_point():
            raise TypeError(f"inputs must be floating-point, got {inputs.dtype}.")
        if target.is_floating_point() or target.ndim != 1 or target.shape != inputs.shape[:1]:
            raise ValueError(
                f"target must hold one class index per input, got {target.dtype} of shape {tuple(target.shape)} "
                f"for inputs of shape {tuple(inputs.shape)}."
            )
        low, high = _PIXEL_RANGE
        if self.input_std is None and inputs.numel() and (inputs.min() < low or inputs.max() > high):
            raise ValueError(
                f"inputs run from {inputs.min():.3g} to {inputs.max():.3g}, so they are not pixels in [0, 1] and the "
                "radius has no clear unit. Pass input_std: the std that the data was divided by, or 1 if the radius "
                "is in the units of these inputs."
            )


class _ProofCache:
    """One proof per input shape, kept while the model is the same object with the same tensors."""

    def __init__(self) -> None:
        self._model: nn.Module | None = None
        self._tensors: list[Tensor] = []
        self._classifiers: dict[object, ProvenClassifier] = {}

    @override
    def __reduce__(self) -> tuple[type, tuple[()]]:
        return _ProofCache, ()  # A copied or pickled metric starts without proofs.

    def get_classifier(self, model: nn.Module, inputs: Tensor) -> ProvenClassifier:
        # Values are compared because a tensor's version counter misses writes through .data.
        tensors = [inner for tensor in (*model.parameters(), *model.buffers()) for inner in _unwrap_tensor(tensor)]
        is_same_model = model is self._model and len(tensors) == len(self._tensors)
        if not is_same_model or not all(map(_is_identical, tensors, self._tensors, strict=True)):
            self._model, self._tensors, self._classifiers = model, [x.detach().clone() for x in tensors], {}
        key = (inputs.shape, inputs.stride(), inputs.dtype, inputs.device)
        if key not in self._classifiers:
            self._classifiers[key] = ProvenClassifier(model, inputs)
        return self._classifiers[key]


def _unwrap_tensor(tensor: Any) -> list[Tensor]:
    """The plain tensors within a wrapper subclass such as a quantized weight, which may lack ``torch.equal``."""
    if not hasattr(tensor, "__tensor_flatten__"):
        return [tensor]
    members = [getattr(tensor, name) for name in tensor.__tensor_flatten__()[0]]
    return [inner for member in members if isinstance(member, Tensor) for inner in _unwrap_tensor(member)]


def _is_identical(current: Tensor, cached: Tensor) -> bool:
    return current.device == cached.device and current.dtype == cached.dtype and torch.equal(current, cached)
