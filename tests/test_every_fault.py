"""Whatever fails: the same weights as with no timer, no hang, and one warning with the cause."""

import gc
import json
import warnings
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
from lightning_cudatime.engine import live
from lightning_cudatime.marks import clocks, regions
from torchrun import torchrun

# They are the way into the fuses, or the fuses themselves. A bad argument is meant to raise.
OUTSIDE_THE_FUSES = ("callback.py", "timer.py", "options.py", "failures.py", "taps.py")
OUTSIDE_THE_FUSES += ("starting.py", "timed_loader.py")
PASS_CALLS_ON = {
    "regions.py": {"region", "__init__", "__enter__", "__exit__"},
    "loop_run.py": {
        "_is_timing_here",
        "start_pass",
        "fetch",
        "stop_pass",
        "enter_block",
        "leave_block",
    },
    "trainer_run.py": {"attach", "start_evaluation", "finish_batch"},
    "outlet.py": {"_pass_on"},
    "saving.py": {"_serve"},
    "trainer_taps.py": {"watch_for"},
}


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


def under_a_trainer():
    return fitted(CudaIterationTimer(dirpath="run"), HasRegion, log_every_n_steps=1)


def in_a_plain_loop():
    model = torch.nn.Linear(4, 1)
    with LoopTimer(model) as timer:
        for batch in timer.wrap(Loader(2)):
            loops.step(timer, model, loops.sgd(model), batch)
        timer.finish_epoch()
    return model.weight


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


@pytest.mark.parametrize(
    ("job", "folders"),
    [
        (under_a_trainer, ["probes", "marks"]),
        (under_a_trainer, ["adapters", "engine"]),
        (under_a_trainer, ["statistics", "summarizing", "diagnosis", "storage", "reports"]),
        (in_a_plain_loop, ["adapters"]),
    ],
)
def test_exception_in_each_function(cuda, no_run_is_left, job, folders):
    expected, _ = weights_and_warnings(job)
    targets = {
        (file.name, code.co_name, code.co_firstlineno): code
        for code in faults.functions_in(job)
        if (file := Path(code.co_filename)).parent.name in folders
        and file.name not in OUTSIDE_THE_FUSES
        and code.co_name not in PASS_CALLS_ON.get(file.name, ())
    }
    if "reports" in folders:  # Each of these files runs as a whole behind one fuse.
        targets = {name[0]: code for name, code in targets.items()}
    assert len(targets) > 15
    wrong = {}
    for name, code in targets.items():
        with faults.raising_once(code) as pending:
            try:
                weights, told = weights_and_warnings(job)
            except ZeroDivisionError:
                weights, told = None, []
        causes = ["ZeroDivisionError: planted" in message for message in told]
        if weights != expected or causes != [True] * (not pending):
            wrong[name] = told if weights else "took the run down"
    assert not wrong, pformat(wrong)


def test_a_planted_exception_is_not_spent_on_garbage():
    gc.collect()
    cycle = [live._times(20, early_by=0)]
    cycle.append(cycle)
    next(cycle[0])
    with faults.raising_once(live._times.__code__) as pending:
        del cycle
        _enough_for_a_collection = [[] for _ in range(100_000)]
    assert pending


def test_on_one_rank_and_on_all(driver_library):
    torchrun(fault_job.__file__, driver_library)
    for rank in range(2):
        outcome = json.loads(Path(f"rank{rank}.json").read_text())
        assert outcome["wrong"] == []
        assert outcome["played"] > 2 * len(faults.CALLS) * len(faults.CODES)
