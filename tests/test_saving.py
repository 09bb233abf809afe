"""What reaches the run folder, and when, whatever the disk and the job do."""

import errno
import gc
import json
import os
import shlex
import subprocess
import sys
import threading
import weakref
from pathlib import Path

import pandas as pd
import pytest
from fsspec.core import url_to_fs
from fsspec.implementations.local import LocalFileSystem
from pytorch_lightning.tuner import Tuner

import lightning_cudatime
from jobs import Loader, MemoryLogger, Model, hooks, make_trainer, ms, summarize, timer_warnings
from lightning_cudatime import CudaIterationTimer, LoopTimer, Summary, load, region
from lightning_cudatime.running import monitor, reporter, saver
from lightning_cudatime.storage.run_folder import RunFolder
from saved_runs import command, rank_file, records_in, saved, timers_threads, wait_until
from simulator.virtual_time import gpu, sync
from torchrun import job_environment


def iterations_on_disk(folder):
    try:
        train = load(folder).stages.get("train")
    except (OSError, ValueError):  # Not there yet
        return 0
    return train.iterations if train else 0


def test_load_gives_the_summary_and_the_series(either_clock):
    class HasRegion(Model):
        def training_step(self, batch, batch_idx):
            if batch_idx == 1:
                region("odd")(gpu)(4)
            return super().training_step(batch, batch_idx)

    summary = saved("run", HasRegion([10, 16, 30], waits=True), Loader(3, fetch_ms=2), Loader(2))
    run = load(Path("run"))
    assert isinstance(run, Summary)
    assert (run == summary, summary == run, run.to_dict()) == (True, True, summary.to_dict())
    assert (run.status, run != saved("other")) == ("finished", True)

    frame = pd.DataFrame(run.series)
    assert list(frame.stage) == ["train"] * 3 + ["validation"] * 2
    train = frame[frame.stage == "train"]
    assert list(train.step) == list(train.iteration) == [0, 1, 2]
    assert list(train.iter_time) == list(train.iter_time_max) == [ms(12), ms(22), ms(32)]
    assert list(train.data_time) == [ms(2)] * 3
    assert list(train["region/odd"]) == [0, ms(4), 0]
    assert list(train.start - summary.run["startup"]) == [ms(0), ms(12), ms(34)]


def test_ranks_file_alone_gives_the_same_summary(either_clock):
    checkpoint = hooks("Saves", on_train_batch_end=lambda t: gpu(900 * (t.global_step == 20)))
    model = Model([500] + [10] * 29)
    summary = saved("run", model, Loader(30, 3), [Loader(9)] * 2, callbacks=[checkpoint])
    Path("run/summary.json").unlink()
    rebuilt = load("run")
    assert rebuilt.findings
    assert (rebuilt.run, rebuilt.stages) == (summary.run, summary.stages)
    assert [it.message for it in rebuilt.findings] == [it.message for it in summary.findings]


HANGS = """
import time, torch
from jobs import Model, make_trainer
from lightning_cudatime import CudaIterationTimer

class Hangs(Model):
    def training_step(self, batch, batch_idx):
        time.sleep(600 if batch_idx == 25 else 0.002)
        return self.layer(batch).sum()

make_trainer(CudaIterationTimer(dirpath="run")).fit(Hangs(), iter(torch.ones(99, 2, 4)))
"""


@pytest.mark.parametrize("comes_first", [True, False])
def test_job_that_hangs_and_is_killed_has_every_finished_iteration(cpu, comes_first):
    earlier = None if comes_first else saved("run")
    with subprocess.Popen([sys.executable, "-c", HANGS], env=job_environment()) as job:
        try:
            wait_until(lambda: iterations_on_disk("run") == 25 or job.poll() is not None)
        finally:
            job.kill()
    killed = load("run")
    assert (killed.status, sum(killed.series["iterations"])) == ("running", 25)
    assert killed.findings
    printed = command("report", "run").words
    assert "train, 25 iterations" in printed
    assert "still going, or was killed" in printed

    restarted = saved("run")
    assert load("run") == restarted
    assert load(f"run/{killed.id}.rank-0.jsonl.gz").stages == killed.stages
    assert comes_first or load("run/summary-1.json") == earlier


def test_iterations_that_the_gpu_finishes_while_the_host_hangs_are_saved(cuda, real_monitor):
    def hang(trainer):
        if trainer.global_step == 9:
            sync()
            # A query in the wrong mode would now spoil the user's graph.
            cuda.driver.sim_set_capturing(side := cuda.new_stream(), True)
            wait_until(lambda: iterations_on_disk("run") == 9)
            cuda.driver.sim_set_capturing(side, False)

    summary = saved("run", Model(100), Loader(12), callbacks=[hooks(on_train_batch_start=hang)])
    assert cuda.count("invalidated captures") == 0
    assert summary.stages["train"].phases["iter_time"].sum == ms(1200)


def test_saving_at_any_moment_changes_no_figure(either_clock, monkeypatch, request):
    def job(dirpath):
        model = Model([300] + [10] * 39, waits=True)
        return saved(dirpath, model, Loader(40, 2), Loader(5), max_epochs=3)

    undisturbed = job(None)
    request.getfixturevalue("real_monitor")
    monkeypatch.setattr(monitor, "TICK_SECONDS", 0)
    disturbed = job("run")
    for name, stage in undisturbed.stages.items():
        assert disturbed.stages[name].phases == stage.phases
    assert load("run").series["iterations"] == [1] * 135


def test_file_is_appended_to(cpu, real_monitor):
    versions = []

    def look(trainer):
        wait_until(lambda: iterations_on_disk("run") == trainer.global_step)
        versions.extend(file.read_bytes() for file in Path("run").glob("*.gz"))

    saved("run", Model(), Loader(3), callbacks=[hooks(on_train_batch_start=look)])
    file = rank_file("run")
    assert len(versions) >= 2
    assert all(file.read_bytes().startswith(version) for version in versions)
    assert {it["kind"] for it in records_in(file)} == {
        "header",
        "totals",
        "blocks",
        "marks",
        "tracks",
    }


def test_runs_in_one_dirpath_lose_nothing(cpu):
    timer = CudaIterationTimer(dirpath="run")
    trainer = make_trainer(timer)
    trainer.fit(Model(), Loader(4))
    fitted = timer.summary()
    trainer.test(Model(), Loader(2))
    assert (load("run"), load("run/summary-1.json")) == (timer.summary(), fitted)
    assert load("run/summary-1.json").series["stage"] == ["train"] * 4
    assert load("run").series["stage"] == ["test"] * 2
    printed = command("report", "run").out
    assert f"{fitted.id}, the latest fit of 2 runs" in printed
    assert load(printed.split("Another: ")[1].strip()) == timer.summary()


def test_command_that_is_printed_for_a_fit_still_gives_the_fit(cpu, capsys):
    trainer = make_trainer(CudaIterationTimer(dirpath="my run"))
    trainer.fit(Model(), Loader(4))
    printed = capsys.readouterr().out.partition("All figures: lightning-cudatime ")[2]
    trainer.predict(Model(), Loader(2))
    assert json.loads(command(*shlex.split(printed)).out)["method"] == "fit"


def test_jobs_that_share_a_folder_tear_no_file(monkeypatch):
    pipe_file, others = LocalFileSystem.pipe_file, [RunFolder("run")]

    def overtaken(files, path, data):
        pipe_file(files, path, data)
        while others:
            others.pop().replace("summary.json", b"the other's")

    monkeypatch.setattr(LocalFileSystem, "pipe_file", overtaken)
    RunFolder("run").replace("summary.json", b"whole")
    assert [file.read_bytes() for file in Path("run").iterdir()] == [b"whole"]


def refuse(*_):
    raise OSError(errno.ENOSYS, "Function not implemented")


def test_mounted_bucket_that_cannot_rename_or_append(cpu, monkeypatch):
    monkeypatch.setattr(Path, "replace", refuse)
    monkeypatch.setattr(RunFolder, "append", refuse)
    summary = saved("run", Model(1000))
    assert (load("run"), sum(load("run").series["iterations"])) == (summary, 20)
    assert not any(Path("run").glob("*.tmp"))


def test_mounted_bucket_that_cannot_overwrite_either_asks_for_its_url(cpu, monkeypatch):
    def write_once(files, path, data, pipe_file=LocalFileSystem.pipe_file):
        refuse() if Path(path).exists() else pipe_file(files, path, data)

    monkeypatch.setattr(Path, "replace", refuse)
    monkeypatch.setattr(LocalFileSystem, "pipe_file", write_once)
    with pytest.warns(RuntimeWarning, match="neither rename nor overwrite.*the bucket's URL"):
        saved("run", Model(1000))


def test_url(cpu, real_monitor, monkeypatch):
    monkeypatch.setattr(saver, "seconds_between_uploads", lambda _: 0)  # Its clock stands still.

    class Remote(MemoryLogger):
        save_dir = "memory://saving/logs[1]"

    def look(trainer):
        wait_until(lambda: iterations_on_disk(Remote.save_dir) == trainer.global_step)

    callbacks = [hooks(on_train_batch_start=look)]
    summary = summarize(Model(), Loader(3), logger=Remote(), callbacks=callbacks)
    run = load(Remote.save_dir)
    assert (run, run.series["step"]) == (summary, [0, 1, 2])
    assert "memory://" in command("report", Remote.save_dir).out
    assert list(Path().iterdir()) == []


@pytest.fixture
def hung_disk(cpu, monkeypatch):
    cpu.waits_for_blocking_calls = False
    released, pipe_file = threading.Event(), LocalFileSystem.pipe_file

    def hangs(*arguments):
        assert released.wait(120)
        pipe_file(*arguments)

    monkeypatch.setattr(LocalFileSystem, "pipe_file", hangs)
    yield released
    released.set()


def test_disk_that_hangs_holds_up_no_step_and_one_epoch(cpu, hung_disk, monkeypatch):
    waited_at, wait = [], monitor.BlockingCall.wait
    trainer = make_trainer(
        timer := CudaIterationTimer(dirpath="run"),
        hooks(on_train_end=lambda _: hung_disk.set()),
        max_epochs=4,
    )

    def noted(call, seconds):
        if not (has_returned := wait(call, seconds)):
            waited_at.append(trainer.global_step)
        return has_returned

    monkeypatch.setattr(monitor.BlockingCall, "wait", noted)
    trainer.fit(Model(1000), Loader(30))
    assert waited_at == [30]
    assert load("run") == timer.summary()
    assert sum(load("run").series["iterations"]) == 120


def test_disk_that_never_answers_lets_the_job_end(cpu, hung_disk, monkeypatch):
    monkeypatch.setattr(saver, "_MOST_SECONDS_AT_THE_END", 0.05)
    with pytest.warns(RuntimeWarning, match="waited 0.05 s.*not saved") as record:
        summary = saved("run")
    assert len(timer_warnings(record)) == 1
    hung_disk.set()
    wait_until(Path("run/summary.json").exists)
    assert load("run") == summary


def test_disk_that_fills_and_is_cleared(cpu, real_monitor, monkeypatch):
    is_full, failures = False, []

    def fills(write, leave_part):
        def written(self, name, data):
            if not is_full:
                return write(self, name, data)
            leave_part(self, name, data[:9])
            failures.append(name)
            raise OSError(errno.ENOSPC, "No space left on device")

        return written

    for owner, name in ((RunFolder, "append"), (LocalFileSystem, "pipe_file")):
        monkeypatch.setattr(owner, name, fills(getattr(owner, name), getattr(owner, name)))

    def step(trainer):
        nonlocal is_full
        if trainer.global_step == 5:
            wait_until(lambda: iterations_on_disk("run") == 5)
            is_full = True
        if trainer.global_step == 10:
            wait_until(lambda: len(failures) > 3 and not list(Path("run").glob("*.tmp")))
            assert iterations_on_disk("run") >= 5
            is_full = False

    with pytest.warns(RuntimeWarning, match="tried again.*No space left") as record:
        summary = saved("run", callbacks=[hooks(on_train_batch_start=step)])
    assert len(timer_warnings(record)) == 1
    assert (load("run"), load("run").series["step"]) == (summary, list(range(20)))


def test_save_during_a_checkpoint_stays_out_of_its_transaction():
    folder = RunFolder("run")
    with url_to_fs("last.ckpt")[0].transaction:  # As Lightning saves one
        folder.replace("file", b"figures")
        assert Path("run/file").read_bytes() == b"figures"


def test_figures_that_were_overtaken_are_not_written(cpu):
    with LoopTimer(Model(), dirpath="run") as timer:
        its_reporter = timer._adapter.run.reporter
        list(timer.wrap(Loader(3)))
        overtaken = its_reporter.snapshot()
    its_reporter._saver.save(overtaken, its_reporter.summary(overtaken))
    wait_until(lambda: not timers_threads())
    assert (load("run"), load("run").status) == (timer.summary(), "finished")


def test_exception_is_told_and_no_thread_is_left(cpu, real_monitor):
    with pytest.raises(IndexError):
        saved("run", Model([10] * 3), Loader(4))
    assert (load("run").status, load("run").series["step"]) == ("interrupted", [0, 1, 2])
    assert (
        "An exception or a signal ended the run after 30.00 ms: IndexError."
        in command("report", "run").words
    )
    wait_until(lambda: not timers_threads())


def test_run_that_is_dropped_without_a_hook_frees_its_model(cpu, real_monitor):
    model = Model([10] * 3)
    model.lr = 0.01
    trainer = make_trainer(CudaIterationTimer(dirpath="run"))
    with pytest.raises(IndexError):
        Tuner(trainer).lr_find(model, Loader(20), num_training=20)
    left = weakref.ref(model)
    del model, trainer
    wait_until(lambda: gc.collect() >= 0 and left() is None)
    wait_until(lambda: not timers_threads())


def test_summary_that_fails_leaves_the_ranks_file(cpu, monkeypatch):
    for name in ("analyze", "summarize"):
        monkeypatch.setattr(reporter, name, lambda *_: 1 / 0)
    with pytest.warns(RuntimeWarning, match="the summary failed"):
        make_trainer(CudaIterationTimer(dirpath="run"), max_epochs=3).fit(Model(), Loader(5))
    assert (load("run").status, load("run").stages["train"].iterations) == ("finished", 15)


def test_earlier_summary_outlives_a_full_disk(cpu, monkeypatch):
    saved("run")
    earlier = Path("run/summary.json").read_bytes()
    monkeypatch.setattr(LocalFileSystem, "pipe_file", lambda *_: Path("run").write_text(""))
    with pytest.warns(RuntimeWarning, match="saving the run failed"):
        saved("run", method="test")
    assert Path("run/summary.json").read_bytes() == earlier


def test_users_own_summary_is_kept_with_a_warning(cpu):
    Path("summary.json").write_text('{"accuracy": 0.93}')
    with pytest.warns(RuntimeWarning) as record:
        [saved(".") for _ in range(2)]
    (message,) = timer_warnings(record)
    assert "is now called summary-1.json" in message
    assert Path("summary-1.json").read_text() == '{"accuracy": 0.93}'


def test_report_says_where_a_job_hangs(cpu, real_monitor):
    class Hangs(Model):
        def on_after_backward(self):
            if self.global_step == 12:
                gpu(60_000)
                wait_until(lambda: iterations_on_disk("run") and load("run").run["wall"] > 60)
                notes.extend(load("run").notes)

    notes = []
    assert saved("run", Hangs()).notes == load("run").notes == []
    assert (
        "no iteration had ended for 60.01 s, with the host of rank 0 in optimizer_time" in notes[0]
    )


def test_odd_values_from_the_user_can_be_read_back(cpu):
    class Odd(Loader):
        pin_memory, batch_size = 1, True

    class HasRegion(Model):
        def training_step(self, batch, batch_idx):
            with region(os.fsdecode(b"caf\xe9")):
                return super().training_step(batch, batch_idx)

    fraction = pd.Series([1.0]).mean()
    summary = saved("run", HasRegion(), Odd(2), Loader(2), limit_val_batches=fraction)
    Path("run/summary.json").unlink()
    assert load("run").stages == summary.stages
    assert list(summary.stages["train"].regions) == [r"caf\udce9"]


def test_public_names():
    assert lightning_cudatime.__all__ == [
        "CudaIterationTimer",
        "Finding",
        "LoopTimer",
        "Summary",
        "load",
        "region",
    ]
