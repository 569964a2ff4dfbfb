"""A small character-level transformer, and the LightningModule that trains it."""

import functools
from typing import Literal, override

import torch
import torch.nn.functional as F
from lightning.pytorch import LightningModule
from lightning.pytorch.utilities.types import OptimizerLRScheduler
from torch import Tensor, nn
from torchmetrics import MeanMetric

from lightning_spectral.nn import checks
from lightning_spectral.operators import Attention, register_attention
from lightning_spectral.recipes.optimization import OPTIMIZERS, compute_lr_factor, get_step_count
from lightning_spectral.recipes.text import VOCABULARY_SIZE

MLP_EXPANSION = 4


class _Block(nn.Module):
    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.heads = heads
        self.attention_norm = nn.LayerNorm(width)
        self.query, self.key, self.value, self.output = (nn.Linear(width, width, bias=False) for _ in range(4))
        self.mlp_norm = nn.LayerNorm(width)
        self.up = nn.Linear(width, MLP_EXPANSION * width, bias=False)
        self.down = nn.Linear(MLP_EXPANSION * width, width, bias=False)

    @override
    def forward(self, x: Tensor) -> Tensor:
        normalized = self.attention_norm(x)
        query, key, value = (
            layer(normalized).unflatten(-1, (self.heads, -1)).transpose(1, 2)
            for layer in (self.query, self.key, self.value)
        )
        attended = F.scaled_dot_product_attention(query, key, value, is_causal=True)
        x = x + self.output(attended.transpose(1, 2).flatten(2))
        return x + self.down(F.gelu(self.up(self.mlp_norm(x))))


register_attention(
    _Block, lambda x: [Attention(x.attention_norm, x.query, x.key, x.query.out_features // x.heads, rotary=False)]
)


class CharTransformer(nn.Module):
    """A causal pre-norm transformer from tokens ``(batch, length)`` to logits ``(batch, length, vocabulary_size)``.

    Each of ``blocks`` has the dense layers ``query``, ``key``, ``value``, ``output``, ``up`` and ``down``. They follow
    ``token_embedding`` and ``position_embedding``, and precede a dense ``head``.

    Args:
        width: Width of the residual stream.
        depth: Number of blocks.
        heads: Attention heads per block. It must divide ``width``.
        context: Maximum number of tokens in a sequence.
        vocabulary_size: Number of distinct tokens.
    """

    def __init__(
        self, width: int = 96, depth: int = 2, heads: int = 4, context: int = 64, vocabulary_size: int = VOCABULARY_SIZE
    ) -> None:
        super().__init__()
        sizes = {"width": width, "depth": depth, "heads": heads, "context": context, "vocabulary_size": vocabulary_size}
        for argument, size in sizes.items():
            checks.require_count(size, argument)
        if width % heads:
            raise ValueError(f"`heads` must divide `width`, got heads={heads} and width={width}.")
        self.context = context
        self.token_embedding = nn.Embedding(vocabulary_size, width)
        self.position_embedding = nn.Embedding(context, width)
        for embedding in (self.token_embedding, self.position_embedding):
            nn.init.normal_(embedding.weight, std=width**-0.5)
        self.blocks = nn.Sequential(*(_Block(width, heads) for _ in range(depth)))
        self.norm = nn.LayerNorm(width)
        self.head = nn.Linear(width, vocabulary_size)

    def split_parameters(self) -> tuple[list[Tensor], list[Tensor]]:
        """The hidden matrices, which are the weights of the blocks' dense layers, and all other parameters."""
        hidden: list[Tensor] = [parameter for parameter in self.blocks.parameters() if parameter.ndim == 2]
        hidden_ids = set(map(id, hidden))
        return hidden, [parameter for parameter in self.parameters() if id(parameter) not in hidden_ids]

    @override
    def forward(self, tokens: Tensor) -> Tensor:
        if (length := tokens.shape[1]) > self.context:
            raise ValueError(
                f"The sequences have {length} tokens, but the network's context is {self.context}. "
                "Give --model.network.context and --data.context the same value."
            )
        x = self.token_embedding(tokens) + self.position_embedding(torch.arange(length, device=tokens.device))
        return self.head(self.norm(self.blocks(x)))


class LanguageModel(LightningModule):
    """Trains a network to predict the next token, and logs ``train/loss`` and ``val/loss`` in nats per token.

    Args:
        network: The transformer. Its layers are named ``network.<layer>``.
        optimizer: "adamw", or "muon" for Muon on the hidden matrices and AdamW on the other parameters.
        lr: Peak learning rate, between a linear warm-up and a cosine decay to 0.
        weight_decay: Decoupled weight decay of the hidden matrices.
        warmup_fraction: The fraction of the steps that the warm-up takes.
    """

    def __init__(
        self,
        network: CharTransformer,
        optimizer: Literal["adamw", "muon"] = "adamw",
        lr: float = 0.01,
        weight_decay: float = 0.0,
        warmup_fraction: float = 0.1,
    ) -> None:
        super().__init__()
        checks.require_one_of(optimizer, "optimizer", list(OPTIMIZERS))
        if not 0 <= warmup_fraction < 1:
            raise ValueError(f"`warmup_fraction` must be at least 0 and below 1, not {warmup_fraction!r}.")
        # A module cannot go into a weights-only checkpoint, but the description that a LightningCLI gives of it can.
        self.save_hyperparameters(ignore=["network"], logger=False)
        if "_instantiator" in self.hparams:
            self.save_hyperparameters(logger=False)
        self.network, self.optimizer_name, self.warmup_fraction = network, optimizer, warmup_fraction
        self.lr = checks.require_positive(lr, "lr")
        self.weight_decay = checks.require_positive(weight_decay, "weight_decay", or_zero=True)
        self.val_loss = MeanMetric(nan_strategy="disable")

    @override
    def forward(self, tokens: Tensor) -> Tensor:
        return self.network(tokens)

    def compute_loss(self, batch: tuple[Tensor, Tensor]) -> Tensor:
        inputs, targets = batch
        return F.cross_entropy(self(inputs).flatten(0, 1), targets.flatten())

    @override
    def training_step(self, batch: tuple[Tensor, Tensor]) -> Tensor:
        loss = self.compute_loss(batch)
        self.log("train/loss", loss, prog_bar=True)
        return loss

    @override
    def validation_step(self, batch: tuple[Tensor, Tensor]) -> None:
        window_count = len(batch[0])
        self.val_loss.update(self.compute_loss(batch).expand(window_count))
        self.log("val/loss", self.val_loss, prog_bar=True, batch_size=window_count)

    @override
    def configure_optimizers(self) -> OptimizerLRScheduler:
        optimizer = OPTIMIZERS[self.optimizer_name](*self.network.split_parameters(), self.lr, self.weight_decay)
        lr_factor = functools.partial(
            compute_lr_factor, step_count=get_step_count(self.trainer), warmup_fraction=self.warmup_fraction
        )
        schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lr_factor)
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": schedule, "interval": "step"}}
