"""The optimizers and the learning rate schedule of the recipes."""

import inspect
import math
from collections.abc import Callable, Sequence
from typing import Any, override

import torch
from lightning.pytorch import Trainer
from torch import Tensor
from torch.optim import AdamW, Optimizer

ADAM_BETAS = (0.9, 0.95)

# The defaults of `torch.optim.Muon`.
_MUON_MOMENTUM, _NEWTON_SCHULZ_STEPS, _NEWTON_SCHULZ_COEFFICIENTS = 0.95, 5, (3.4445, -4.775, 2.0315)
_ADAMW_UPDATE_RMS = 0.2


def orthogonalize_update(update: Tensor) -> Tensor:
    """Muon's Newton-Schulz iteration: in bfloat16, except on a CPU, where that is often many times slower."""
    if len(update) > update.shape[1]:
        return orthogonalize_update(update.T).T
    linear, cubic, quintic = _NEWTON_SCHULZ_COEFFICIENTS
    update = update.to(torch.float32 if update.is_cpu else torch.bfloat16)
    update = update / update.norm().clamp(min=1e-7)
    for _ in range(_NEWTON_SCHULZ_STEPS):
        gram = update @ update.T
        update = torch.addmm(update, torch.addmm(gram, gram, gram, beta=cubic, alpha=quintic), update, beta=linear)
    return update


class MuonWithAdamW(Optimizer):
    """Muon on ``hidden_matrices``, and AdamW without weight decay on ``other_parameters``.

    Being one optimizer, it works under Lightning's automatic optimization, with accumulation and gradient clipping.
    Muon's update is scaled to the RMS of AdamW's, so both take the same ``lr``.
    """

    def __init__(
        self, hidden_matrices: Sequence[Tensor], other_parameters: Sequence[Tensor], lr: float, weight_decay: float
    ) -> None:
        self._adamw = AdamW(other_parameters, lr, ADAM_BETAS, weight_decay=0.0)
        muon_group = {"params": hidden_matrices, "weight_decay": weight_decay}
        super().__init__([muon_group, *self._adamw.param_groups], {"lr": lr})

    @override
    @torch.no_grad()
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        with torch.enable_grad():
            loss = None if closure is None else closure()
        muon_group, *self._adamw.param_groups = self.param_groups
        self._adamw.state = self.state  # `load_state_dict` replaces the groups and the state.
        # Unwrapped, so that global step hooks run once per step, and not again for the inner optimizer.
        inspect.unwrap(AdamW.step)(self._adamw)
        for matrix in muon_group["params"]:
            if matrix.grad is not None:
                self._update_matrix(matrix, matrix.grad, muon_group["lr"], muon_group["weight_decay"])
        return loss

    def _update_matrix(self, matrix: Tensor, gradient: Tensor, lr: float, weight_decay: float) -> None:
        if not (state := self.state[matrix]):
            state["momentum_buffer"] = torch.zeros_like(gradient)
        momentum = state["momentum_buffer"].lerp_(gradient, 1 - _MUON_MOMENTUM)
        update = orthogonalize_update(gradient.lerp(momentum, _MUON_MOMENTUM))
        matrix.mul_(1 - lr * weight_decay).sub_(update, alpha=lr * _ADAMW_UPDATE_RMS * math.sqrt(max(matrix.shape)))


def create_adamw(
    hidden_matrices: Sequence[Tensor], other_parameters: Sequence[Tensor], lr: float, weight_decay: float
) -> Optimizer:
    """AdamW with weight decay on ``hidden_matrices`` only."""
    groups: list[dict[str, Any]] = [{"params": hidden_matrices}, {"params": other_parameters, "weight_decay": 0.0}]
    return AdamW(groups, lr, ADAM_BETAS, weight_decay=weight_decay)


OPTIMIZERS: dict[str, Callable[[Sequence[Tensor], Sequence[Tensor], float, float], Optimizer]] = {
    "adamw": create_adamw,
    "muon": MuonWithAdamW,
}


def get_step_count(trainer: Trainer) -> int:
    """The number of optimizer steps in the fit, which is the length of a schedule."""
    step_count = trainer.estimated_stepping_batches
    if not 0 < step_count < math.inf:
        raise ValueError("The schedule needs a length: set --trainer.max_epochs or --trainer.max_steps to 1 or more.")
    return int(step_count)


def compute_lr_factor(step: int, step_count: int, warmup_fraction: float = 0.1) -> float:
    """A linear warm-up to 1, and then a cosine decay that reaches 0 at ``step_count``."""
    warmup_steps = int(warmup_fraction * step_count)
    if step < warmup_steps:
        return (step + 1) / warmup_steps
    return (1 + math.cos(math.pi * min(1, (step - warmup_steps) / (step_count - warmup_steps)))) / 2
