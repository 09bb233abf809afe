"""Real GPU work of known length. Without a card it is simulated, to rehearse the tests."""

import os
import time

import pytest
import torch
from torch.utils.data import DataLoader

import planted
from jobs import Model, slow_backward
from simulator import tensors, virtual_time

HAS_CARD = torch.cuda.is_available()
DEVICE = "cuda" if HAS_CARD else "cpu"
ON_DEVICE = {"accelerator": DEVICE, "devices": 1}

ON_A_CARD_OR_REHEARSED = [
    pytest.mark.skipif(
        not (HAS_CARD or os.environ.get("CUDATIME_REHEARSAL")), reason="needs an NVIDIA GPU"
    ),
    pytest.mark.xdist_group("gpu"),  # Two tests at once would share the card.
]
needs_a_card = pytest.mark.skipif(not HAS_CARD, reason="cannot be rehearsed without a card")

spin = planted.spin if HAS_CARD else virtual_time.gpu
pause = (lambda ms: time.sleep(ms / 1000)) if HAS_CARD else virtual_time.host
synchronize = torch.cuda.synchronize if HAS_CARD else virtual_time.sync


def batches(count, rows=2, pinned=True):
    """A loader that costs nothing. A row is 16 bytes."""
    batch = torch.ones(rows, 4)
    if pinned:
        batch = batch.pin_memory() if HAS_CARD else batch.as_subclass(tensors.Pinned)
    return DataLoader([batch] * count, batch_size=None)


class Spins(Model):
    def training_step(self, batch, batch_idx):
        spin(self.step_ms)
        return self.layer(batch[:2]).square().mean()

    def validation_step(self, batch, batch_idx):
        spin(self.eval_ms)


class SpinsInEachPart(Spins):
    def training_step(self, batch, batch_idx):
        return slow_backward(super().training_step(batch, batch_idx), lambda: spin(20))

    def on_before_optimizer_step(self, optimizer):
        spin(6)
