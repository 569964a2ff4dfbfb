import logging
import os

import pytest
import torch

# The tensors are tiny, and threads would only compete with the other test processes.
os.environ["OMP_NUM_THREADS"] = "1"
torch.set_num_threads(1)

for namespace in ("lightning.pytorch", "lightning.fabric", "pytorch_lightning", "lightning_fabric"):
    logging.getLogger(f"{namespace}.utilities.rank_zero").setLevel(logging.WARNING)


@pytest.fixture(autouse=True)
def seed_global_rng():
    torch.manual_seed(0)
