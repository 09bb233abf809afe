"""A plain training loop whose every delay is planted."""

import torch

from jobs import slow_backward
from simulator.virtual_time import gpu


def step(timer, model, optimizer, batch, forward_ms=10):
    """The transfer takes 2 ms, backward 20, the optimizer 5, and 1 more is in no block."""
    with timer.phase("transfer"):
        gpu(2)
    with timer.phase("forward"):
        loss = slow_backward(model(batch).square().mean(), lambda: gpu(20))
        gpu(forward_ms)
    with timer.phase("backward"):
        loss.backward()
    with timer.phase("optimizer"):
        optimizer.step()
        optimizer.zero_grad()
        gpu(5)
    gpu(1)


def sgd(model):
    return torch.optim.SGD(model.parameters(), lr=0.01)
