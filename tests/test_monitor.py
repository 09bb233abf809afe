"""The monitor's real thread: what it does while the loop, the disk or the driver is stuck."""

import threading
from pathlib import Path

import pytest
import torch.distributed as dist
from fsspec.implementations.local import LocalFileSystem

from jobs import Loader, Model, Stream, hooks, summarize, timer_warnings
from lightning_cudatime import CudaIterationTimer, load
from lightning_cudatime.distributed.exchange import Exchange
from lightning_cudatime.failures import Domain, Failures
from lightning_cudatime.measure import torch_internals
from lightning_cudatime.running import monitor, reporter, saver
from lightning_cudatime.storage.saved_run import open_run
from saved_runs import FORMAT_1, saved, timers_threads, wait_until


@pytest.fixture
def readers(cuda, monkeypatch):
    """The thread of each reading of NVML so far."""
    threads, read = [], cuda.nvml.nvmlDeviceGetClockInfo

    def noted(*arguments):
        threads.append(threading.current_thread().name)
        return read(*arguments)

    monkeypatch.setattr(cuda.nvml, "nvmlDeviceGetClockInfo", noted)
    return threads


def stuck_at(step, until):
    return hooks(on_train_batch_start=lambda t: t.global_step != step or wait_until(until))


def grows(items):
    """A condition that holds once there are three more than when it was first asked."""
    counts = []
    return lambda: counts.append(len(items)) or counts[-1] >= counts[0] + 3


def test_card_is_read_off_the_training_thread_and_no_thread_is_left(readers, real_monitor):
    summarize(Model(), Loader(3), callbacks=[stuck_at(1, until=grows(readers))])
    assert set(readers) == {monitor.BLOCKING_THREAD_NAME}
    wait_until(lambda: not timers_threads())


def test_stuck_nvml_stops_no_saving(cuda, real_monitor, monkeypatch):
    released = threading.Event()

    def is_saved():
        cuda.sync()
        return Path("run").exists() and any(Path("run").glob("*.gz")) and load("run").stages

    monkeypatch.setattr(cuda.nvml, "nvmlInitWithFlags", lambda _: int(not released.wait(120)))
    monkeypatch.setattr(reporter, "_MOST_SECONDS_TO_WAIT", 0.01)
    summary = saved("run", Model(), Loader(3), callbacks=[stuck_at(2, until=is_saved)])
    released.set()
    assert summary.stages["train"].gpu_busy is None
    wait_until(lambda: not timers_threads())


def test_monitors_save_does_not_take_the_place_of_an_epochs_summary(cpu, monkeypatch):
    analyze, seen = reporter.analyze, []
    monkeypatch.setattr(reporter, "analyze", lambda *it: (cpu.host(4000), analyze(*it))[1])
    monkeypatch.setattr(saver, "_MOST_SECONDS_IN_THE_RUN", 60)
    look = hooks(on_train_end=lambda _: seen.append(Path("run/summary.json").exists()))
    saved("run", callbacks=[look])
    assert seen == [True]


def test_live_summary_comes_while_the_loop_is_stuck(cpu, real_monitor):
    def is_written():
        cpu.host(1000)
        return Path("run/summary.json").exists()

    seen = []
    look = hooks(on_train_batch_start=lambda t: t.global_step != 20 or seen.append(load("run")))
    saved("run", Model(10), Loader(21, 40), callbacks=[stuck_at(20, is_written), look])
    assert (seen[0].status, seen[0].findings[0].kind) == ("running", "input_bound")


def test_stuck_disk_stops_neither_the_readings_nor_the_findings(
    cuda, readers, real_monitor, monkeypatch, capsys
):
    released, pipe_file, printed = threading.Event(), LocalFileSystem.pipe_file, []

    def hangs(*arguments):
        assert released.wait(120)
        pipe_file(*arguments)

    def has_told():
        cuda.host(1000)
        printed.append(capsys.readouterr().out)
        return "input_bound" in "".join(printed)

    monkeypatch.setattr(LocalFileSystem, "pipe_file", hangs)
    callbacks = [stuck_at(30, has_told), stuck_at(30, grows(readers))]
    callbacks.append(hooks(on_train_end=lambda _: released.set()))
    timer = CudaIterationTimer(dirpath="run")
    summarize(Model(100), Stream(None, 400), timer=timer, callbacks=callbacks, max_steps=31)
    assert load("run").stages["train"].iterations == 31


def test_stuck_driver_stops_no_reading_of_the_card(cuda, readers, real_monitor, monkeypatch):
    holds, read = [], cuda.nvml.nvmlDeviceGetClockInfo

    def between_the_monitors_queries(*arguments):
        cuda.driver.sim_hold_queries(bool(holds))
        return read(*arguments)

    def hang(trainer):
        holds.append(True)
        wait_until(lambda: cuda.count("held queries") > 0, seconds=8)
        wait_until(grows(readers), seconds=8)
        assert cuda.count("held queries") == 1
        holds.clear()
        wait_until(lambda: cuda.count("held queries") == 0)

    monkeypatch.setattr(cuda.nvml, "nvmlDeviceGetClockInfo", between_the_monitors_queries)
    monkeypatch.setattr(reporter, "_MOST_SECONDS_TO_WAIT", 0.01)
    summary = saved("run", Model(100), Loader(1), callbacks=[hooks(on_train_batch_start=hang)])
    assert summary.stages["train"].iterations == 1


def test_task_that_fails_stops_no_other(real_monitor):
    ticks, thread = [], monitor.Monitor(Failures(0))
    thread.every(1, Domain("dividing"), lambda: 1 / 0)
    thread.every(2, Domain("counting"), lambda: ticks.append(None))
    with pytest.warns(RuntimeWarning, match="dividing failed") as record:  # noqa: PT031
        thread.start()
        wait_until(grows(ticks))
    thread.stop()
    assert len(timer_warnings(record)) == 1


def test_run_is_saved_even_if_no_thread_can_start(cpu, real_monitor, monkeypatch):
    def refuse(_):
        raise RuntimeError("can't start new thread")

    monkeypatch.setattr(threading.Thread, "start", refuse)
    with pytest.warns(RuntimeWarning, match="can't start new thread") as record:
        summary = saved("run")
    assert len(timer_warnings(record)) == 1
    assert load("run") == summary


def test_runs_that_share_a_store_get_only_their_own_snapshots(monkeypatch):
    store = dist.HashStore()
    monkeypatch.setattr(torch_internals, "own_store_connection", lambda: store)
    snapshot = open_run(str(FORMAT_1 / "finished")).ranks[1].snapshot
    Exchange("fit", 2).send(snapshot)
    fit, test = Exchange("fit", 2), Exchange("test", 2)
    fit.receive()
    test.receive()
    assert ([it.stages for it in fit.latest], test.latest) == ([snapshot.stages], [])
