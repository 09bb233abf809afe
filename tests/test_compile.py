"""torch.compile sees the same program with and without the timer."""

import pytest
import pytorch_lightning as pl
import torch
from torch._dynamo.exc import Unsupported
from torch._dynamo.testing import CompileCounter
from torch._dynamo.utils import counters

from jobs import Loader, Model, fit
from lightning_cudatime import CudaIterationTimer, region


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

    try:
        _, without = run(pl.Callback())
    except Unsupported:
        pytest.skip("this torch cannot compile the step even without the timer")
    logged, with_timer = run(CudaIterationTimer())
    assert with_timer == without
    assert with_timer[0] >= 1
    assert logged["train/iterations"] == 4


def blocks(graph_break):
    @region("decorated")
    def inner(tensor):
        return tensor.sin()

    def outer(tensor):
        tensor = tensor + 1
        with region("in a with"):
            tensor = inner(tensor)
            if graph_break:
                torch._dynamo.graph_break()
            return tensor * 2

    return outer


@pytest.mark.parametrize("graph_break", [False, True])
def test_regions_in_compiled_code_do_nothing(cpu, graph_break):
    torch.compiler.reset()
    backend = CompileCounter()
    compiled = torch.compile(blocks(graph_break), backend=backend, fullgraph=not graph_break)

    class UsesIt(Model):
        def training_step(self, batch):
            with region("around"):
                return self.layer(compiled(batch)).mean()

    logged = fit(UsesIt(), Loader(3)).last
    assert [key for key in logged if "region" in key and "sum" in key] == [
        "train/region/around_sum"
    ]
    assert (backend.frame_count, backend.op_count) == (1 + graph_break, 3)


def test_more_decorated_functions_than_dynamo_recompiles():
    torch.compiler.reset()
    backend = CompileCounter()
    for index in range(12):
        function = region(f"layer {index}")(eval(f"lambda tensor: tensor + {index}"))
        torch.compile(function, backend=backend, fullgraph=True)(torch.ones(2))
    assert backend.frame_count == 12
