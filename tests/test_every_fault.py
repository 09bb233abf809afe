"""Whatever fails: the same weights as with no timer, no hang, and one warning with the cause."""

import gc
import json
import warnings
from functools import partial
from itertools import product
from pathlib import Path
from pprint import pformat

import pytest
import pytorch_lightning as pl
import torch

import fault_job
import faults
import loops
from jobs import Loader, Model, make_trainer, timer_warnings
from lightning_cudatime import CudaIterationTimer, LoopTimer, region
from lightning_cudatime.measure import clocks, regions
from lightning_cudatime.running.reporter import round_times
from torchrun import torchrun

GUARDS = ("failures.py", "listener.py")


def weights_and_warnings(job):
    torch.manual_seed(0)
    with warnings.catch_warnings(record=True) as record:
        warnings.simplefilter("always")
        return job().tolist(), timer_warnings(record)


def fitted(callback, model_type=Model, **arguments):
    model = model_type(60, waits=True)
    make_trainer(callback, num_sanity_val_steps=0, **arguments).fit(model, Loader(3), Loader(1))
    return model.layer.weight


@pytest.mark.parametrize("call", faults.CALLS)
def test_each_driver_error(cuda, call):
    untimed, _ = weights_and_warnings(lambda: fitted(pl.Callback()))
    for code in faults.CODES:
        cuda.driver.sim_reset()
        faults.plant(cuda, call, code)
        timer = CudaIterationTimer(print_summary=False)
        weights, told = weights_and_warnings(lambda timer=timer: fitted(timer, logger=False))
        assert (weights, cuda.count("faults")) == (untimed, 1), code
        assert faults.is_told_once(told, call, code), (code, told)
        train = timer.summary().stages["train"]
        assert train.iterations + train.dropped == 3


class HasRegion(Model):
    def work(self, planted, batch_idx=0):
        with region("work"):
            return super().work(planted, batch_idx)


def under_a_trainer(timer):
    return fitted(timer, HasRegion, log_every_n_steps=1)


def in_a_plain_loop(model, timer):
    with timer:
        loader = timer.wrap(Loader(2))
        loader.fetch_ms = 1
        for batch in loader:
            loops.step(timer, model, loops.sgd(model), batch)
        timer.finish_epoch()
        timer.close()
    return model.weight


def prepared(adapter):
    """A job whose timer has passed its arguments' checks, which are meant to raise."""
    torch.manual_seed(0)
    if adapter == "trainer":
        return partial(under_a_trainer, CudaIterationTimer(dirpath="run"))
    model = torch.nn.Linear(4, 1)
    return partial(in_a_plain_loop, model, LoopTimer(model, log_fn=print, log_every_n_steps=1))


@pytest.fixture
def no_run_is_left(cuda, monkeypatch):
    """A run whose closing fails keeps its events, which the next test's driver has freed."""
    make, recorders, collectors = clocks._core.Recorder, [], list(gc.callbacks)

    def make_and_note(*arguments, **named):
        recorders.append(make(*arguments, **named))
        return recorders[-1]

    monkeypatch.setattr(clocks._core, "Recorder", make_and_note)
    monkeypatch.setattr(clocks, "RING_CAPACITY", 256)
    yield
    for recorder in recorders:
        recorder.close()
    gc.callbacks[:] = collectors
    regions._running.clear()


@pytest.mark.slow
@pytest.mark.parametrize(("adapter", "part"), [*product(["trainer"], range(3)), ("loop", None)])
def test_exception_in_each_function(cuda, no_run_is_left, adapter, part):
    """Only the two guards are left out, which catch what the others raise."""
    expected, _ = weights_and_warnings(prepared(adapter))
    targets = faults.inner_functions_in(prepared(adapter))
    targets = [code for code in targets if Path(code.co_filename).name not in GUARDS]
    targets = targets if part is None else targets[part::3]
    assert len(targets) > 80
    wrong = {}
    for code in targets:
        job = prepared(adapter)
        with faults.raising_once(code) as pending:
            try:
                weights, told = weights_and_warnings(job)
            except ZeroDivisionError:
                weights, told = None, []
        causes = ["ZeroDivisionError: planted" in message for message in told]
        if weights != expected or causes != [True] * (not pending):
            name = f"{Path(code.co_filename).name}:{code.co_firstlineno} {code.co_name}"
            wrong[name] = told if weights else "took the run down"
    assert not wrong, pformat(wrong)


def test_a_planted_exception_is_not_spent_on_garbage():
    gc.collect()
    cycle = [round_times(0, 0, 1)]
    cycle.append(cycle)
    next(cycle[0])
    with faults.raising_once(round_times.__code__) as pending:
        del cycle
        _enough_for_a_collection = [[] for _ in range(100_000)]
    assert pending


@pytest.mark.slow
def test_on_one_rank_and_on_all(driver_library):
    torchrun(fault_job.__file__, driver_library)
    for rank in range(2):
        outcome = json.loads(Path(f"rank{rank}.json").read_text())
        assert outcome["wrong"] == []
        assert outcome["played"] > 2 * len(faults.CALLS) * len(faults.CODES)
