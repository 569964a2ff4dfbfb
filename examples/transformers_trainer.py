"""A small GPT-2 with capped blocks, in ``transformers.Trainer``: ``python examples/transformers_trainer.py``.

It learns to count modulo the vocabulary size, and downloads nothing. To fine-tune a pretrained model, pass
``"initial"`` as the cap.
"""

import tempfile

import torch
from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainingArguments

from lightning_spectral.integrations.transformers import SpectralTrainerCallback

MAX_NORM = 0.5
VOCABULARY_SIZE, SEQUENCE_LENGTH = 32, 16


def train(output_directory: str, step_count: int = 200) -> Trainer:
    torch.manual_seed(0)
    sequences = (torch.randint(VOCABULARY_SIZE, (320, 1)) + torch.arange(SEQUENCE_LENGTH)) % VOCABULARY_SIZE
    dataset = [{"input_ids": tokens, "labels": tokens} for tokens in sequences]
    config = GPT2Config(vocab_size=VOCABULARY_SIZE, n_embd=32, n_layer=2, n_head=2, bos_token_id=0, eos_token_id=0)
    arguments = TrainingArguments(
        output_directory,
        max_steps=step_count,
        learning_rate=1e-2,
        eval_strategy="epoch",
        save_strategy="epoch",
        load_best_model_at_end=True,
    )
    callback = SpectralTrainerCallback(MAX_NORM, include="transformer.h")
    trainer = Trainer(
        GPT2LMHeadModel(config), arguments, train_dataset=dataset[32:], eval_dataset=dataset[:32], callbacks=[callback]
    )
    trainer.train()
    for name, bound in callback.bounds.items():
        print(f"{name}: norm at most {bound:.4f}")
    return trainer


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as directory:
        train(directory)
