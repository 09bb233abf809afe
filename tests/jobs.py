"""Parts of training jobs whose every delay is planted, and ways to read what they logged."""

import gc
import itertools
import json

import pytest
import pytorch_lightning as pl
import torch
from pytorch_lightning.loggers import Logger

from lightning_cudatime import CudaIterationTimer, Summary
from lightning_cudatime.storage import documents
from lightning_cudatime.storage.summary_file import checked
from simulator.virtual_time import gpu, host, sync

gc.freeze()  # Or each full collection, in every job of the tests, would walk all of torch.


def ms(milliseconds):
    """Seconds, to the precision of the driver's float32."""
    return pytest.approx(milliseconds / 1000, rel=1e-6, abs=1e-9)


class Stream:
    """A loader without a length. `batches` is a count, a list, or None for no end."""

    def __init__(self, batches, fetch_ms=0, start_ms=0):
        self.batches = [torch.ones(2, 4)] * batches if isinstance(batches, int) else batches
        self.batch_size = None if isinstance(batches, list) else 2
        self.fetch_ms = fetch_ms
        self.start_ms = start_ms

    def __iter__(self):
        host(self.start_ms)
        return self._fetch()

    def _fetch(self):
        for batch in itertools.repeat(torch.ones(2, 4)) if self.batches is None else self.batches:
            host(self.fetch_ms)
            yield batch


class Loader(Stream):
    def __len__(self):
        return len(self.batches)


class Steps:
    """A step queues `step_ms` of device work: a number, or a list by batch index."""

    def __init__(self, step_ms=10, eval_ms=5, waits=False):
        super().__init__()
        self.layer = torch.nn.Linear(4, 1)
        self.step_ms = step_ms
        self.eval_ms = eval_ms
        self.waits = waits

    def work(self, planted, batch_idx=0):
        gpu(planted[batch_idx] if isinstance(planted, list) else planted)
        if self.waits:  # As `loss.item()` would.
            sync()
        return self.layer(torch.ones(2, 4)).square().mean()

    def training_step(self, batch, batch_idx):
        return self.work(self.step_ms, batch_idx)

    def validation_step(self, batch, batch_idx, dataloader_idx=0):
        return self.work(self.eval_ms, batch_idx)

    test_step = predict_step = validation_step

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.01)


class Model(Steps, pl.LightningModule):
    pass


def slow_backward(tensor, work):
    """The same tensor. Autograd calls `work` on its way back through it."""
    tensor.register_hook(lambda _: work())
    return tensor


class WholeStep(Model):
    """Forward takes 10 ms, backward 20 and the optimizer 5."""

    def work(self, planted, batch_idx=0):
        loss = super().work(planted, batch_idx)
        return slow_backward(loss, lambda: gpu(20)) if loss.requires_grad else loss

    def on_before_optimizer_step(self, optimizer):
        gpu(5)


class MemoryLogger(Logger):
    name = "memory"
    version = 0

    def __init__(self):
        super().__init__()
        self.rows = []

    def log_metrics(self, metrics, step=None):
        self.rows.append((step, dict(metrics)))

    def log_hyperparams(self, params):
        pass

    def series(self, key):
        return [(step, row[key]) for step, row in self.rows if key in row]

    def values(self, key):
        return [value for _, value in self.series(key)]

    def steps(self, key):
        return [step for step, _ in self.series(key)]

    @property
    def last(self):
        """The latest value of each key."""
        return {key: value for _, row in self.rows for key, value in row.items()}


QUIET = {"enable_checkpointing": False, "enable_model_summary": False, "enable_progress_bar": False}


def make_trainer(*callbacks, **arguments):
    """One quiet epoch on the CPU. Without `callbacks`, a default timer is the only one."""
    defaults = {"accelerator": "cpu", "max_epochs": 1, "logger": MemoryLogger(), **QUIET}
    return pl.Trainer(callbacks=list(callbacks) or [CudaIterationTimer()], **defaults | arguments)


def fit(model, *loaders, callbacks=(), **arguments):
    """Returns the logger."""
    trainer = make_trainer(*callbacks, **arguments)
    trainer.fit(model, *loaders)
    return trainer.logger


def summarize(model, *loaders, method="fit", callbacks=(), timer=None, **arguments):
    timer = timer or CudaIterationTimer()
    getattr(make_trainer(timer, *callbacks, **arguments), method)(model, *loaders)
    return readable(timer.summary())


def readable(summary):
    """Whatever the timer can write, the reader must take."""
    document = documents.parse(json.dumps(summary.to_dict()).encode())
    assert checked(documents.convert(document, Summary)) == summary
    return summary


def hooks(name="Hooks", **functions):
    """A callback whose hooks are these functions, each given the trainer."""
    methods = {
        hook: lambda self, trainer, *args, _function=function, **kwargs: _function(trainer)
        for hook, function in functions.items()
    }
    return type(name, (pl.Callback,), methods)()


def timer_warnings(record):
    messages = (str(warning.message) for warning in record)
    return [message for message in messages if message.startswith("lightning-cudatime")]
