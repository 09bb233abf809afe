"""Real GPU work of known length."""

import functools

import torch
from torch.utils.data import DataLoader

from jobs import Model, slow_backward


@functools.cache
def _cycles_per_ms():
    cycles = 200_000_000
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    torch.cuda._sleep(cycles)  # Brings the card's clock up to speed.
    start.record()
    torch.cuda._sleep(cycles)
    end.record()
    end.synchronize()
    return cycles / start.elapsed_time(end)


def spin(ms):
    """Queues one kernel that runs for `ms` on the current stream."""
    torch.cuda._sleep(int(ms * _cycles_per_ms()))


def batches(count, rows=2, pinned=True):
    """A loader that costs nothing. A row is 16 bytes."""
    batch = torch.ones(rows, 4)
    return DataLoader([batch.pin_memory() if pinned else batch] * count, batch_size=None)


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
