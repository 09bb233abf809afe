"""A failure gives one warning with its cause, and training ends as it would without the timer."""

import json
import os
import warnings

import pytest
import pytorch_lightning as pl
import torch
from pytorch_lightning.callbacks import EarlyStopping
from pytorch_lightning.profilers import PassThroughProfiler

import simulator.driver
from jobs import Loader, MemoryLogger, Model, fit, hooks, make_trainer, ms, timer_warnings
from lightning_cudatime import CudaIterationTimer, _core, analysis, load
from lightning_cudatime.failures import THE_REST, Failures
from lightning_cudatime.integrations.lightning import events
from lightning_cudatime.measure import clocks, session, snapshot, torch_internals
from lightning_cudatime.reports import table
from lightning_cudatime.running import reporter
from simulator.virtual_time import host


def trained(*callbacks, **arguments):
    torch.manual_seed(0)
    trainer = make_trainer(*callbacks, max_epochs=2, log_every_n_steps=1, **arguments)
    trainer.fit(Model(10, waits=True), Loader(4, fetch_ms=1), Loader(2))
    return trainer


def survives(cause, *callbacks, timer=None, **arguments):
    with pytest.warns(RuntimeWarning) as record:
        trainer = trained(timer or CudaIterationTimer(), *callbacks, **arguments)
    (message,) = timer_warnings(record)
    assert cause in message
    untimed = trained(pl.Callback())
    assert torch.equal(trainer.lightning_module.layer.weight, untimed.lightning_module.layer.weight)
    return trainer


def assert_no_time_was_shown(trainer):
    logged = trainer.logger.last
    assert (logged["train/iterations"], logged["train/dropped"]) == (0, 4)
    assert not [key for key in [*logged, *trainer.progress_bar_metrics] if "_time" in key]


def test_missing_driver(cuda):
    cuda.library = "libno-such-driver.so"
    assert_no_time_was_shown(survives("could not be loaded: libno-such-driver.so"))


def test_old_driver(cuda, tmp_path):
    cuda.library = simulator.driver.build(tmp_path, cuda_version=10020)
    assert_no_time_was_shown(survives("too old: it lacks cuDevicePrimaryCtxRelease_v2"))


@pytest.mark.parametrize(
    ("call", "code", "after", "name"),
    [
        ("cuInit", 34, 0, "CUDA_ERROR_STUB_LIBRARY"),
        ("cuInit", 803, 0, "CUDA_ERROR_SYSTEM_DRIVER_MISMATCH"),
        ("cuDeviceGet", 100, 0, "CUDA_ERROR_NO_DEVICE"),
        ("cuEventCreate", 2, 100, "CUDA_ERROR_OUT_OF_MEMORY"),
        ("cuStreamCreate", 12345, 0, "an unknown error"),
    ],
)
def test_driver_fails_at_the_start(cuda, call, code, after, name):
    cuda.fail(call, code, after)
    assert_no_time_was_shown(survives(f"{call} returned {name} ({code})"))
    assert (cuda.count("live events"), cuda.count("retained contexts")) == (0, 0)


@pytest.mark.parametrize(("code", "cause"), [(709, "IS_DESTROYED"), (700, "an earlier kernel")])
def test_driver_that_fails_in_mid_epoch_leaves_what_was_measured(cuda, code, cause):
    def breaks(trainer):
        host(50)  # So that the timer looks at the device after each batch
        if trainer.global_step == 2:
            cuda.fail("cuEventRecord", code)

    trainer = survives(cause, hooks(on_train_batch_start=breaks))
    logger = trainer.logger
    assert (logger.values("train/iterations"), logger.values("train/dropped")) == ([1, 0], [3, 4])
    assert logger.values("train/iter_time_epoch") == [ms(61)]
    assert not trainer.progress_bar_metrics


def test_torch_that_cannot_name_the_stream(cuda, monkeypatch):
    monkeypatch.setattr(torch_internals, "current_stream_getter", lambda _: lambda: 1 / 0)
    assert_no_time_was_shown(survives("the current stream is not known: ZeroDivisionError"))


@pytest.mark.parametrize("key", ["train/iter_time", "validation/iter_time_epoch"])
def test_monitor_outlives_the_driver(cuda, key):
    cuda.fail("cuInit", 100)
    stopper = EarlyStopping(key, strict=True, check_on_train_epoch_end=False)
    survives("CUDA_ERROR_NO_DEVICE", stopper)
    assert stopper.best_score.item() == ms(11 if key == "train/iter_time" else 5)


@pytest.mark.parametrize("key", ["train/iter_time_step", "train/iterations", "validation/dropped"])
def test_logger_that_raises_on_our_rows_still_gets_the_users_and_affects_no_other(cpu, key):
    class Picky(MemoryLogger):
        def log_metrics(self, metrics, step=None):
            if key in metrics:
                raise OSError("quota exceeded")
            super().log_metrics(metrics, step)

    picky, healthy = Picky(), MemoryLogger()
    logs = hooks(on_train_epoch_end=lambda trainer: trainer.lightning_module.log("own", 1.0))
    survives("Picky failed on rank 0", logs, logger=[picky, healthy])
    assert picky.series("own") == healthy.series("own") == [(3, 1), (7, 1)]
    assert healthy.steps("train/iter_time_step") == list(range(8))
    assert healthy.values("train/iterations") == [4, 4]


def test_logger_with_its_own_arguments_is_called_as_before(cpu):
    class Own(MemoryLogger):
        def log_metrics(self, metrics=None, step=None, *, log=None):
            return log or super().log_metrics(metrics, step)

    answers = []
    calls = hooks(on_train_end=lambda trainer: answers.append(trainer.logger.log_metrics(log="x")))
    trained(CudaIterationTimer(), calls, logger=Own())
    assert answers == ["x"]


def test_logger_that_raises_affects_no_other_of_its_class(cpu):
    class Picky(MemoryLogger):
        def log_metrics(self, metrics, step=None):
            if self is broken and "train/iter_time_step" in metrics:
                raise OSError("quota exceeded")
            super().log_metrics(metrics, step)

    broken, healthy = Picky(), Picky()
    survives("Picky failed on rank 0", logger=[broken, healthy])
    assert healthy.steps("train/iter_time_step") == list(range(8))


def test_folder_that_is_never_tried_again_says_so(cpu):
    with pytest.warns(RuntimeWarning, match="saving the run failed on rank 0 and is off"):
        trained(CudaIterationTimer(dirpath="nosuch://run"))


def test_one_failure_in_the_rest_hides_no_other():
    failures, works = Failures(0), [lambda: 1 / 0, lambda: [].pop()]
    with pytest.warns(RuntimeWarning) as record:
        assert [failures.run(THE_REST, work) for work in works * 2] == [None] * 4
    assert [("ZeroDivision" in it, "IndexError" in it) for it in timer_warnings(record)] == [
        (True, False),
        (False, True),
    ]


def test_logger_whose_save_raises_after_a_row_that_is_only_ours(cpu):
    class Full(MemoryLogger):
        def save(self):
            if self.rows and "train/iterations" in self.rows[-1][1]:
                self.rows.clear()
                raise OSError("quota exceeded")

    assert survives("writing to Full failed", logger=Full()).state.finished


def test_logger_that_raises_on_the_users_own_row_ends_the_run_as_it_would(cpu):
    class Broken(MemoryLogger):
        def log_metrics(self, metrics, step=None):
            if "own" in metrics:
                raise OSError("quota exceeded")

    logs = hooks(on_train_epoch_end=lambda trainer: trainer.lightning_module.log("own", 1.0))
    with pytest.raises(OSError, match="quota"), pytest.warns(RuntimeWarning, match="quota"):
        trained(CudaIterationTimer(), logs, logger=Broken())


@pytest.mark.parametrize(
    ("owner", "name"),
    [(clocks, "open_timebase"), (events, "CallPatch"), (session.Workers, "expect")],
)
@pytest.mark.parametrize("monitor", ["train/data_time", "validation/compute_time_epoch"])
def test_bug_in_the_timer(cpu, monkeypatch, owner, name, monitor):
    monkeypatch.setattr(owner, name, lambda *_: 1 / 0)
    stopper = EarlyStopping(monitor, strict=True, check_on_train_epoch_end=False)
    trainer = survives("ZeroDivisionError: division by zero", stopper)
    assert_no_time_was_shown(trainer)
    assert trainer.logger.values("validation/dropped") == [2, 2]
    assert "start" not in vars(trainer.profiler)


@pytest.mark.parametrize(
    ("owner", "name"),
    [
        (reporter, "take_snapshot"),
        (analysis, "diagnose"),
        (snapshot, "find_unsteady"),
        (table, "duration"),
        (json, "dumps"),
    ],
)
def test_bug_in_the_summary_leaves_the_logged_figures(cpu, monkeypatch, owner, name):
    monkeypatch.setattr(owner, name, lambda *_, **__: 1 / 0)
    trainer = survives("ZeroDivisionError", timer=CudaIterationTimer(dirpath="run"))
    assert trainer.logger.values("train/iter_time_sum") == [ms(44)] * 2


def test_summary_after_the_driver_has_failed(cuda, capsys):
    cuda.fail("cuInit", 100)
    summary = survives("CUDA_ERROR_NO_DEVICE").callbacks[0].summary()
    train = summary.stages["train"]
    assert (train.iterations, train.dropped, train.phases) == (0, 8, {})
    assert train.throughput.samples_per_second is None
    assert summary.run["train"] == ms(88)
    assert "12 iterations could not be measured" in capsys.readouterr().out
    assert summary.notes[0].startswith("On rank 0, timing the GPU has failed: cuInit returned")


def test_note_has_the_type_of_the_error_and_not_its_message(cpu):
    def fails(_):
        raise ValueError(os.fsdecode(b"[red]\x1b[2J\xe9") + "x" * 10**6)

    survives("length_fn", timer=CudaIterationTimer(dirpath="run", length_fn=fails))
    assert load("run").notes[0] == "On rank 0, length_fn has failed: ValueError in `fails`"


def test_bug_in_mid_epoch_keeps_what_was_measured(either_clock):
    def lose_the_profiler(trainer):
        if trainer.global_step == 3:
            trainer.profiler = PassThroughProfiler()

    logger = survives("profiler", hooks(on_train_batch_start=lose_the_profiler)).logger
    assert logger.values("train/iterations") == [3, 0]
    assert logger.values("train/dropped") == [1, 4]
    assert logger.values("train/iter_time_epoch") == [ms(11)]


@pytest.mark.parametrize("method", ["fit", "test"])
def test_profiler_replaced_under_the_timer_is_reported(cpu, method):
    swaps = hooks(setup=lambda trainer: setattr(trainer, "profiler", PassThroughProfiler()))
    trainer = make_trainer(CudaIterationTimer(), swaps)
    with pytest.warns(RuntimeWarning, match="the profiler found at setup was not told"):
        getattr(trainer, method)(Model(), Loader(3))
    assert trainer.logger.last["train/dropped" if method == "fit" else "test/dropped"] == 3


def test_warnings_as_errors_do_not_end_the_run(cuda, caplog):
    cuda.fail("cuInit", 100)
    with warnings.catch_warnings():
        warnings.simplefilter("error", RuntimeWarning)
        assert fit(Model(), Loader(2)).last["train/dropped"] == 2
    assert "CUDA_ERROR_NO_DEVICE" in caplog.text


@pytest.mark.parametrize(("device", "hip"), [("mps", None), ("cuda:0", "6.2")])
def test_other_accelerators_use_the_host_clock_and_say_so(cpu, monkeypatch, device, hip):
    monkeypatch.setattr(torch.version, "hip", hip)
    trainer = make_trainer()
    trainer.strategy._root_device = torch.device(device)
    with pytest.warns(RuntimeWarning, match=f"{device} is not an NVIDIA GPU.*host clock"):
        trainer.callbacks[0].setup(trainer, Model(), "fit")
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda _: "Radeon")
    trainer.callbacks[0].teardown(trainer, Model(), "fit")
    assert trainer.callbacks[0].summary().clock == "host"


def test_default_library_is_the_real_driver():
    recorder = _core.Recorder(_core.CudaClock(10_000, lambda: 0), 32, [0])
    with pytest.raises(_core.ClockError, match=r"libcuda\.so\.1|cuInit|cuDeviceGet"):
        recorder.poll()
