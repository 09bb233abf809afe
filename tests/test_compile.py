"""torch.compile sees the same program with and without the timer."""

import pytest
import pytorch_lightning as pl
import torch
from torch._dynamo.testing import CompileCounter
from torch._dynamo.utils import counters

from jobs import Loader, Model, fit
from lightning_cudatime import CudaIterationTimer


class Plain(Model):
    def training_step(self, batch):
        return self.layer(batch).square().mean()


class Manual(Plain):
    """Its compiled step calls back into Lightning, and so into the profiler."""

    def __init__(self):
        super().__init__()
        self.automatic_optimization = False

    def training_step(self, batch):
        self.manual_backward(super().training_step(batch))
        self.optimizers().step()


class Profiles(Plain):
    def training_step(self, batch):
        profiler = self.trainer.profiler
        profiler.start("outer")
        with profiler.profile("inner"):
            loss = super().training_step(batch)
        profiler.stop("outer")
        return loss


@pytest.mark.parametrize(
    ("model_type", "fullgraph"), [(Plain, True), (Manual, False), (Profiles, True)]
)
def test_no_further_graph_break_or_recompilation(cpu, model_type, fullgraph):
    def run(callback):
        torch.compiler.reset()
        counters.clear()
        backend = CompileCounter()
        model = torch.compile(model_type(), backend=backend, fullgraph=fullgraph)
        logger = fit(model, Loader(4), callbacks=[callback])
        return logger.last, (backend.frame_count, sum(counters["graph_break"].values()))

    logged, with_timer = run(CudaIterationTimer())
    assert with_timer == run(pl.Callback())[1]
    assert with_timer[0] >= 1
    assert logged["train/iterations"] == 4
