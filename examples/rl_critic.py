"""A capped critic with a Polyak target, in a plain PyTorch loop: ``python examples/rl_critic.py``.

The critic learns, by TD(0), the value of a fixed policy that steers a point in the plane towards the origin.
"""

import copy

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from lightning_spectral import SpectralController, clip_weights

MAX_NORM = 2.0
DISCOUNT, POLYAK_RATE, CONTRACTION = 0.9, 0.05, 0.8


def sample_transitions(count: int) -> tuple[Tensor, Tensor, Tensor]:
    """States, rewards and next states."""
    states = torch.randn(count, 2)
    return states, -states.norm(dim=1, keepdim=True), CONTRACTION * states


def compute_value_error(critic: nn.Module) -> float:
    """The relative error against the exact value, which is a geometric series of rewards."""
    states, rewards, _ = sample_transitions(1000)
    exact_values = rewards / (1 - DISCOUNT * CONTRACTION)
    return ((critic(states) - exact_values).norm() / exact_values.norm()).item()


def train(step_count: int = 1000) -> tuple[nn.Sequential, nn.Sequential]:
    """Returns the critic and its target network."""
    torch.manual_seed(0)
    critic = nn.Sequential(nn.Linear(2, 64), nn.ReLU(), nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 1))
    # The target starts as a copy of weights that are under the cap.
    clip_weights(critic, MAX_NORM)
    target = copy.deepcopy(critic).requires_grad_(False)
    optimizer = torch.optim.Adam(critic.parameters(), lr=3e-3)

    with SpectralController(critic, optimizer, MAX_NORM) as controller:
        for _ in range(step_count):
            states, rewards, next_states = sample_transitions(256)
            optimizer.zero_grad()
            F.mse_loss(critic(states), rewards + DISCOUNT * target(next_states)).backward()
            optimizer.step()
            for average, parameter in zip(target.parameters(), critic.parameters(), strict=True):
                average.lerp_(parameter.detach(), POLYAK_RATE)
        print("critic bounds:", controller.certify_weights())

    # The target averages weights from between proofs, so it needs a proof of its own.
    print("target bounds:", clip_weights(target, MAX_NORM))
    return critic, target


if __name__ == "__main__":
    print(f"relative error of the value: {compute_value_error(train()[0]):.1%}")
