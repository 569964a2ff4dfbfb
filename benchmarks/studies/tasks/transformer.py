"""Next-character prediction. The blocks' dense layers are controlled; the embeddings and the head are not."""

import math

import torch

from benchmarks.experiments.baselines import get_weighted_layers
from benchmarks.experiments.runner import Result
from benchmarks.studies.tasks.datasets import CONTEXT, Datasets
from benchmarks.studies.tasks.supervised import compute_loss, evaluate_network, fit_network
from benchmarks.studies.trial import Trial
from lightning_spectral.recipes import CharTransformer

_WIDTH, _BATCH_SIZE = 64, 16


def train_transformer(datasets: Datasets, trial: Trial, is_constrained: bool = False) -> Result:
    """A run has diverged if its loss is not finite, or ends above that of the characters' frequencies.

    Args:
        is_constrained: Control the head too and freeze the LayerNorms, so that no gain can offset a cap.
    """
    splits = datasets.text
    vocabulary_size = 1 + max(int(tokens.max()) for split in splits.values() for tokens in split)
    network = CharTransformer(_WIDTH, context=CONTEXT, vocabulary_size=vocabulary_size)
    layers = get_weighted_layers(network)
    if is_constrained:
        for module in network.modules():
            if isinstance(module, torch.nn.LayerNorm):
                module.requires_grad_(False)
    else:
        del layers["head"]
    if not fit_network(trial, network, layers, splits["train"], _BATCH_SIZE):
        return {"validation": math.inf, "test": math.inf, "norms": [math.inf], "diverged": True}
    result = evaluate_network(network, layers, splits, compute_loss)
    targets = splits["test"][1].flatten()
    unigram_loss = torch.special.entr(targets.bincount() / len(targets)).sum().item()
    return result | {"diverged": not result["test"] < unigram_loss}
