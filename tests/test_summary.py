"""The summary as an object, as a file and as a table."""

import contextlib
import io
import json
import re
import subprocess
import sys
from pathlib import Path

import fsspec
import numpy as np
import pytest
import torch
from pytorch_lightning.callbacks import RichProgressBar
from pytorch_lightning.loggers import CSVLogger, TensorBoardLogger
from pytorch_lightning.tuner import Tuner
from torch.utils.data import DataLoader

from jobs import (
    Loader,
    MemoryLogger,
    Model,
    WholeStep,
    hooks,
    make_trainer,
    ms,
    summarize,
    timer_warnings,
)
from lightning_cudatime import CudaIterationTimer, Summary, region
from lightning_cudatime.running import saver
from lightning_cudatime.words import duration
from simulator.virtual_time import gpu, host


def read(path):
    return json.loads(Path(path).read_text())


def test_object_and_file_are_one_document(either_clock):
    summary = summarize(Model(), Loader(3), Loader(2), timer=CudaIterationTimer(dirpath="a/[b]"))
    document = read("a/[b]/summary.json")
    assert isinstance(summary, Summary)
    assert document == summary.to_dict()
    clock = "cuda" if hasattr(either_clock, "driver") else "host"
    assert (document["format"], document["clock"], document["world_size"]) == (1, clock, 1)
    assert list(document["run"]) == ["wall", "startup", "train", "validation", "other"]
    assert document["stages"]["train"]["iterations"] == 3
    files = {path.name for path in Path("a/[b]").iterdir()}
    assert files == {"summary.json", f"{summary.id}.rank-0.jsonl.gz"}


def test_percentiles_are_within_two_percent(either_clock):
    steps = np.random.default_rng(0).lognormal(3, 1, 500).round(3)
    timer = CudaIterationTimer(reduce_fx=("p50", "p95", "p99"))
    trainer = make_trainer(timer, max_epochs=2)
    trainer.fit(Model(steps.tolist()), Loader(500))
    whole_run = timer.summary().stages["train"].phases["iter_time"]
    for percent in (50, 95, 99):
        logged = trainer.logger.last[f"train/compute_time_p{percent}"]
        assert logged * 1000 == pytest.approx(np.percentile(steps, percent), rel=0.02)
        exact = np.percentile([*steps, *steps], percent)
        assert getattr(whole_run, f"p{percent}") * 1000 == pytest.approx(exact, rel=0.02)


def test_file_is_written_at_each_epochs_end(cpu, monkeypatch):
    monkeypatch.setattr(saver, "_MOST_SECONDS_IN_THE_RUN", 60)  # The machine may be busy.
    seen = []
    watch = hooks(
        on_validation_end=lambda t: t.sanity_checking or seen.append(read("summary.json")),
        on_train_epoch_end=lambda _: seen.append(read("summary.json")),
    )
    timer = CudaIterationTimer(on_epoch=False, dirpath=".")
    summarize(Model(), Loader(2), Loader(3), timer=timer, callbacks=[watch], max_epochs=2)
    counts = [[stage["iterations"] for stage in each["stages"].values()] for each in seen]
    assert counts == [[2, 3], [2, 3], [4, 6], [4, 6]]


def test_tiny_epochs_are_summed_up_about_once_a_second(cpu, monkeypatch):
    monkeypatch.setattr(saver, "_MOST_SECONDS_IN_THE_RUN", 60)
    seen = set()
    watch = hooks(on_train_epoch_end=lambda _: seen.add(read("summary.json")["run"]["wall"]))
    timer = CudaIterationTimer(dirpath=".")
    summarize(Model(50), Loader(1), timer=timer, callbacks=[watch], max_epochs=100)
    assert 5 < len(seen) < 15  # In five seconds
    assert read("summary.json")["stages"]["train"]["iterations"] == 100


def test_each_stage_has_its_own_loaders_settings(cpu):
    training, validation = (DataLoader(torch.ones(16, 4), batch_size=size) for size in (2, 8))
    stages = summarize(Model(), training, validation, val_check_interval=4).stages
    assert [it.input.loaders[0].batch_size for it in stages.values()] == [2, 8]


def test_first_logger_that_has_a_directory_gets_the_run(cpu):
    summary = summarize(Model(), Loader(2), logger=[MemoryLogger(), CSVLogger("logs")])
    assert Path("logs/lightning_logs/version_0/cudatime", summary.id, "summary.json").exists()


def test_asking_in_mid_epoch_changes_no_figure(either_clock):
    timer, seen = CudaIterationTimer(), []
    asks = hooks(on_train_batch_end=lambda _: seen.append(timer.summary()))
    trainer = make_trainer(timer, asks)
    trainer.fit(Model(10, waits=True), Loader(4))
    train = seen[-1].stages["train"]
    assert (train.iterations, train.dropped) == (3, 0)
    assert train.throughput.samples_per_second == pytest.approx(200)
    assert trainer.logger.last["train/iter_time_sum"] == ms(40)


def test_summary_is_the_last_runs_and_no_earlier_file_is_lost(cpu):
    timer = CudaIterationTimer(dirpath=Path("run"))
    with pytest.raises(RuntimeError, match="has not run"):
        timer.summary()
    trainer = make_trainer(timer, max_epochs=2)
    trainer.fit(Model(), Loader(2))
    trainer.validate(Model(), Loader(2))
    trainer.test(Model(), Loader(2))
    host(1000)
    assert timer.summary().to_dict() == read("run/summary.json")
    stages = {path.name: [*read(path)["stages"]] for path in Path("run").glob("*.json")}
    assert stages == {
        "summary-1.json": ["train"],
        "summary-2.json": ["validation"],
        "summary.json": ["test"],
    }


@pytest.mark.parametrize("logger_type", [CSVLogger, TensorBoardLogger])
def test_each_run_gets_a_folder_in_the_loggers_directory(cpu, capsys, logger_type):
    trainer = make_trainer(logger=logger_type("logs"))
    for _ in range(2):
        trainer.test(Model(), Loader(2))
    files = list(Path("logs/lightning_logs/version_0/cudatime").glob("*-test-*/summary.json"))
    printed = capsys.readouterr().out
    assert [str(file) in printed for file in files] == [True, True]


@pytest.mark.parametrize("arguments", [{"logger": False}, {"fast_dev_run": True}])
def test_without_a_logger_nothing_is_written(cpu, arguments):
    assert summarize(Model(), Loader(1), **arguments).stages["train"].iterations == 1
    assert list(Path().iterdir()) == []


def test_loggers_directory_may_be_a_url(cpu):
    class Remote(MemoryLogger):
        save_dir = "memory://bucket/logs"

    summary = summarize(Model(), Loader(1), logger=Remote())
    (content,) = (
        fsspec.filesystem("memory").cat("bucket/logs/memory/version_0/cudatime/*/*.json").values()
    )
    assert json.loads(content) == summary.to_dict()
    assert list(Path().iterdir()) == []


@pytest.mark.parametrize(
    ("dirpath", "cause"), [("file/run", "NotADirectoryError.*file"), ("nosuch://run", "nosuch")]
)
def test_folder_that_cannot_be_written(cpu, capsys, dirpath, cause):
    Path("file").write_text("mine")
    timer = CudaIterationTimer(dirpath=dirpath)
    with pytest.warns(RuntimeWarning, match=f"saving the run failed.*{cause}") as record:
        summary = summarize(Model(10), Loader(2), timer=timer, max_epochs=3)
    assert len(timer_warnings(record)) == 1
    assert summary.run["train"] == ms(60)
    printed = capsys.readouterr().out
    assert ("iter_time" in printed, "summary.json" in printed) == (True, False)


@pytest.mark.parametrize(("error", "prints"), [(KeyError, False), (SystemExit, True)])
def test_run_that_ends_early_keeps_its_figures(cuda, capsys, error, prints):
    class Stops(Model):
        def training_step(self, batch, batch_idx):
            if batch_idx == 3:
                raise error
            return self.work(10)

    with pytest.raises(error):
        summarize(Stops(waits=True), Loader(9), timer=CudaIterationTimer(dirpath="run"))
    assert read("run/summary.json")["stages"]["train"]["iterations"] == 3
    assert ("iter_time" in capsys.readouterr().out) == prints
    assert cuda.timer_sleeps == 0


TABLE = """
lightning-cudatime: 1 rank, GPU clock

train, 40 iterations                        mean       p95 share
  iter_time                             52.50 ms  40.00 ms  100% ██████████████
    data_time                            0.00 ms   0.00 ms    0%
    transfer_time                        0.00 ms   0.00 ms    0%
    compute_time                        47.50 ms  35.02 ms   90% ████████████▋
      forward_time                      22.50 ms  10.00 ms   43% ██████
      backward_time                     20.00 ms  20.00 ms   38% █████▎
      optimizer_time                     5.00 ms   5.00 ms   10% █▎
    other_time                           5.00 ms   5.00 ms   10% █▎
      Ema                                5.00 ms            host
  region/attention                       4.00 ms   4.00 ms    8% █
  Warm-up added 500.00 ms.
  Starting loaders took 800.00 ms, 0.00 ms of it in data_time.
  Steady: iter_time 40.00 ms, 50.0 samples/s.
  gpu_busy is not known: too few readings fell within steady iterations.

validation, 10 iterations                   mean       p95 share
  iter_time                              5.00 ms   5.00 ms  100% ██████████████
    data_time                            0.00 ms   0.00 ms    0%
    transfer_time                        0.00 ms   0.00 ms    0%
    compute_time                         5.00 ms   5.00 ms  100% ██████████████
    other_time                           0.00 ms   0.00 ms    0%
  Steady: iter_time 5.00 ms, 400.0 samples/s.
  gpu_busy is not known: too few readings fell within steady iterations.

whole run                                  total           share
  wall                                    2.95 s            100% ██████████████
    startup                            800.00 ms             27% ███▊
      train loader start               800.00 ms            host
    train                                 2.10 s             71% █████████▉
    validation                          50.00 ms              2% ▏
    other                                0.00 ms              0%
  Peak memory: 315 MB resident.

findings
  startup_bound (train): 800.00 ms, 27% of the run
    Starting the train loader took 800.00 ms. The loader is
    Loader(batch_size=2). A longer run pays that only once. To shorten it, cache
    what the dataset builds.
  startup_bound (train): 500.00 ms, 17% of the run
    Warm-up added 500.00 ms to the first train iterations; after it, one takes
    40.00 ms. A longer run pays that only once.
  overhead_bound (train): 195.00 ms, 7% of the run
    Ema takes 5.00 ms an iteration, in other_time. The GPU waits for it. Do that
    work less often, or hand it to a background thread. With that cost gone,
    expect 35.00 ms an iteration in place of 40.00 ms.
"""


class Named(WholeStep):
    name = "attention"

    def training_step(self, batch, batch_idx):
        with region(self.name):
            gpu(4)
        return super().training_step(batch, batch_idx)


def test_table(cuda, capsys):
    slow = hooks("Ema", on_train_batch_end=lambda _: (gpu(5), host(5)))
    summarize(Named([506] + [6] * 39), Loader(40, start_ms=400), Loader(10), callbacks=[slow])
    assert capsys.readouterr().out == TABLE


def test_table_keeps_to_the_longest_regions(cpu, capsys):
    class HasMany(Model):
        def test_step(self, batch):
            for index in range(9):
                region(f"layer {index}")(gpu)(index)

    summarize(HasMany(), Loader(1), method="test")
    printed = capsys.readouterr().out.split("lightning-cudatime")[-1]
    assert re.findall(r"region/layer (\d)", printed) == list("876543")
    assert "3 shorter regions are not shown." in printed


def test_table_comes_after_the_progress_bar(cpu, capsys):
    summarize(Model(), Loader(2), callbacks=[RichProgressBar()], enable_progress_bar=True)
    before, after = capsys.readouterr().out.split("lightning-cudatime")
    assert ("Epoch" in before, "Epoch" in after) == (True, False)


@pytest.mark.parametrize("columns", [60, 80, 200])
def test_every_figure_is_readable_at_any_width(cpu, capsys, monkeypatch, columns):
    class ModuleWithAVeryLongName(Model):
        def on_train_batch_start(self, *_):
            host(100)

        def on_train_batch_end(self, *_):
            host(200)

        def on_after_backward(self):
            host(300)

    monkeypatch.setenv("COLUMNS", str(columns))
    summarize(ModuleWithAVeryLongName(400), Loader(1))
    printed = capsys.readouterr().out
    assert max(map(len, printed.splitlines())) <= min(columns, 80)
    assert "train, 1 iteration " in printed
    assert re.search(r"forward_time +400.00 ms +400.00 ms +40%", printed)
    for hook, planted in (("batch_start", 100), ("batch_end", 200), ("backward", 300)):
        assert re.search(rf"Module\S+{hook} +{planted}.00 ms +host", printed)


def test_tuner_prints_no_table(cpu, capsys):
    model = Model()
    model.lr = 0.01
    Tuner(make_trainer()).lr_find(model, Loader(20), num_training=20, update_attr=False)
    assert "whole run" not in capsys.readouterr().out


def test_one_argument_turns_the_table_off(cpu, capsys):
    summarize(Model(), Loader(1), timer=CudaIterationTimer(print_summary=False))
    assert capsys.readouterr().out == ""


@pytest.mark.parametrize("encoding", ["utf-8", "ascii", "cp1252"])
def test_table_in_a_log_file_keeps_names_as_text(cpu, encoding):
    model = Named()
    model.name = "[bold]:x:\x1b[2J\n注"
    log = io.TextIOWrapper(io.BytesIO(), encoding)
    long_name = hooks("Long" * 30, on_train_batch_end=lambda _: host(9))
    with contextlib.redirect_stdout(log):
        summary = summarize(model, Loader(2), callbacks=[long_name])
    text = log.buffer.getvalue().decode(encoding)
    assert r"region/[bold]:x:\x1b[2J\n" in text
    assert "\x1b" not in text
    assert ("█" if encoding == "utf-8" else "#") * 14 in text
    assert max(map(len, text.splitlines())) <= 80
    assert list(summary.stages["train"].regions) == [model.name]


@pytest.mark.parametrize(
    ("seconds", "shown"),
    [(0, "0.00 ms"), (0.05734, "57.34 ms"), (61, "61.00 s"), (900, "15.0 min"), (9e5, "250.0 h")],
)
def test_durations(seconds, shown):
    assert duration(seconds) == shown


def test_summary_and_table_import_without_torch():
    script = "import sys, lightning_cudatime.reports.table; assert 'torch' not in sys.modules"
    assert subprocess.run([sys.executable, "-c", script]).returncode == 0
