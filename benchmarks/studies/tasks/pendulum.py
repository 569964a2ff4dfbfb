"""Off-policy deep Q-learning that swings up a pendulum. All of the Q-network but its head is controlled."""

import copy
import math
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from benchmarks.experiments.baselines import get_weighted_layers
from benchmarks.experiments.runner import Result
from benchmarks.studies.control import compute_true_norms, control_layers
from benchmarks.studies.tasks.datasets import Datasets
from benchmarks.studies.trial import Trial

_GRAVITY, _TORQUE, _MAX_SPEED, _TIME_STEP = 15.0, 6.0, 8.0, 0.1
"""The torque is less than gravity's, so the pendulum has to swing back and forth first."""
_ACTION_COUNT, _EPISODE_LENGTH = 3, 60
_ENVIRONMENT_COUNT, _EVALUATION_EPISODE_COUNT = 8, 200
_WIDTH, _BATCH_SIZE = 64, 64
_DISCOUNT, _EXPLORATION_PROBABILITY, _TARGET_UPDATE_RATE = 0.95, 0.2, 0.05
_DIVERGED_RETURN = 35.0


def sample_states(count: int, generator: torch.Generator) -> Tensor:
    """Rows of an angle from the upright position and an angular speed."""
    return (2 * torch.rand(count, 2, generator=generator) - 1) * torch.tensor([math.pi, 1.0])


def advance_states(states: Tensor, actions: Tensor) -> Tensor:
    """A semi-implicit Euler step. The actions 0, 1 and 2 apply a negative torque, none and a positive one."""
    angles, speeds = states.unbind(-1)
    speeds = (speeds + _TIME_STEP * (_GRAVITY * angles.sin() + _TORQUE * (actions - 1))).clamp(-_MAX_SPEED, _MAX_SPEED)
    return torch.stack([angles + _TIME_STEP * speeds, speeds], -1)


def compute_rewards(states: Tensor) -> Tensor:
    """The height, from 0 at the bottom to 1 at the top."""
    return (1 + states[..., 0].cos()) / 2


def compute_observations(states: Tensor) -> Tensor:
    angles, speeds = states.unbind(-1)
    return torch.stack([angles.cos(), angles.sin(), speeds / 4], -1)


@torch.no_grad()
def compute_mean_return(q_function: Callable[[Tensor], Tensor], seed: int) -> float:
    """The undiscounted return of the greedy policy."""
    states, total = sample_states(_EVALUATION_EPISODE_COUNT, torch.Generator().manual_seed(seed)), 0.0
    for _ in range(_EPISODE_LENGTH):
        states = advance_states(states, q_function(compute_observations(states)).argmax(1))
        total += compute_rewards(states).mean().item()
    return round(total, 2)


def create_q_network() -> nn.Sequential:
    hidden = [module for inputs in (3, _WIDTH, _WIDTH) for module in (nn.Linear(inputs, _WIDTH), nn.ReLU())]
    return nn.Sequential(*hidden, nn.Linear(_WIDTH, _ACTION_COUNT))


def train_agent(_: Datasets | None, trial: Trial) -> Result:
    """Each step adds one transition per environment to the replay buffer, and takes one Adam step at a constant rate.

    The target network is a moving average. A run has diverged if its test return is under 35.
    """
    network, generator = create_q_network(), torch.Generator().manual_seed(trial.seed)
    target_network = copy.deepcopy(network).requires_grad_(False)
    layers = get_weighted_layers(network[:-1])
    observations = torch.empty(trial.steps * _ENVIRONMENT_COUNT, 2, 3)
    actions, rewards = torch.empty(len(observations), dtype=torch.int64), torch.empty(len(observations))

    def create_optimizer(weights: list[Tensor], others: list[Tensor]) -> torch.optim.Optimizer:
        return torch.optim.Adam(weights + others, trial.lr, fused=True)

    @torch.no_grad()
    def collect_transitions(states: Tensor, rows: slice) -> Tensor:
        is_random = torch.rand(len(states), generator=generator) < _EXPLORATION_PROBABILITY
        random_actions = torch.randint(_ACTION_COUNT, is_random.shape, generator=generator)
        actions[rows] = random_actions.where(is_random, network(compute_observations(states)).argmax(1))
        next_states = advance_states(states, actions[rows])
        observations[rows] = compute_observations(torch.stack([states, next_states], 1))
        rewards[rows] = compute_rewards(next_states)
        return next_states

    @torch.no_grad()
    def update_target_network() -> None:
        # Under `spectral_norm`, `weight` is the normalized weight and not a parameter.
        for target, layer in zip(target_network[::2], network[::2], strict=True):
            torch._foreach_lerp_([target.weight, target.bias], [layer.weight, layer.bias], _TARGET_UPDATE_RATE)

    with control_layers(trial, network, layers, create_optimizer) as optimizer:
        for step in range(trial.steps):
            if step % _EPISODE_LENGTH == 0:
                states = sample_states(_ENVIRONMENT_COUNT, generator)
            row_count = (step + 1) * _ENVIRONMENT_COUNT
            states = collect_transitions(states, slice(row_count - _ENVIRONMENT_COUNT, row_count))
            batch = torch.randint(row_count, (_BATCH_SIZE,), generator=generator)
            current, following = observations[batch].unbind(1)
            targets = rewards[batch] + _DISCOUNT * target_network(following).amax(1)
            optimizer.zero_grad()
            F.huber_loss(network(current).gather(1, actions[batch, None])[:, 0], targets).backward()
            optimizer.step()
            update_target_network()
    returns = {name: compute_mean_return(network, seed) for name, seed in (("validation", 1000), ("test", 1001))}
    return returns | {"norms": compute_true_norms(layers), "diverged": returns["test"] < _DIVERGED_RETURN}
