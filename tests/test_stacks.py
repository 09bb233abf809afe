"""Real stacks, in real time. The bounds on their shares are wide, as the machine may be busy."""

import cProfile
import inspect
import json
import random
import signal
import sys
import time
from pathlib import Path
from sys import getprofile

import pytest
import torch
from torch.utils.data import DataLoader, Dataset, _utils

from jobs import Model, hooks, make_trainer, readable, summarize, timer_warnings
from lightning_cudatime import CudaIterationTimer, LoopTimer, region
from lightning_cudatime.analysis import rule
from lightning_cudatime.measure import bursts, reviews, worker_probe
from lightning_cudatime.running import monitor


@pytest.fixture(autouse=True)
def _early_burst(monkeypatch):
    monkeypatch.setattr(bursts, "_LEAST_SECONDS", 0)
    monkeypatch.setattr(reviews, "_LEAST_GAP_SECONDS", 0.03)


def line_of(function, text):
    lines, first = inspect.getsourcelines(function)
    return first + next(number for number, line in enumerate(lines) if text in line)


def compute(seconds):
    """It holds the GIL, for less than Python's switch interval at a time."""
    end = time.thread_time() + seconds
    while time.thread_time() < end:
        sum(range(300))


def wait(seconds):
    time.sleep(seconds)


class Rows(Dataset):
    def __init__(self, count, computes=0.0, waits=0.0):
        self.count, self.computes, self.waits = count, computes, waits
        self.worker = None

    def __len__(self):
        return self.count

    def __getitem__(self, index):
        for _ in range(4):
            with region("decode"):
                compute(self.computes / 4)
            wait(self.waits / 4)
        return torch.tensor([index, random.random(), torch.rand(()), self.worker or 0])

    @staticmethod
    def start_worker(number):
        torch.utils.data.get_worker_info().dataset.worker = number + 1


class Learns(Model):
    def __init__(self):
        super().__init__()
        self.seen, self.hooks = [], set()

    def training_step(self, batch, batch_idx):
        self.seen.append(batch.tolist())
        self.hooks.add(getprofile())
        return self.layer(batch).square().mean() / 1000


def finding_of(summary, kind):
    return next(it for it in summary.findings if it.kind == kind)


def test_code_that_holds_the_gil_and_waiting_both_count():
    summary = summarize(Learns(), DataLoader(Rows(50, computes=0.006, waits=0.006)))
    profile = summary.ranks[0].profile("train", "usual")
    load, sites = profile.phases["data_time"], {it.line.function: it for it in profile.sites}
    # A thread that reads the stacks would give the first none of the time.
    assert sites["compute"].seconds >= 0.003
    assert sites["wait"].seconds >= 0.005
    assert (load.cpu >= 0.003, load.wall - load.cpu >= 0.004) == (True, True)
    assert (sites["compute"].region, sites["wait"].region) == ("decode", None)
    assert getprofile() is None


@pytest.mark.parametrize(
    ("work", "function", "says"),
    [("computes", compute, "CPU work"), ("waits", wait, "it waits, as for storage")],
)
def test_finding_names_the_line_and_the_kind_of_work(work, function, says):
    timer = CudaIterationTimer(dirpath="run")
    summary = summarize(Learns(), DataLoader(Rows(35, **{work: 0.02})), timer=timer)
    finding, name = finding_of(summary, "input_bound"), function.__name__
    called_at = line_of(Rows.__getitem__, f"{name}(")
    assert f"% of loading is in `{name}` (test_stacks.py:" in finding.message
    assert f"called from `Rows.__getitem__` (test_stacks.py:{called_at})" in finding.message
    assert says in finding.message
    assert (finding.evidence["file"], finding.evidence["function_share"] > 0.6) == (__file__, True)

    (file,) = Path("run").glob("*.rank-0.speedscope.json")
    document = json.loads(file.read_text())
    frames = document["shared"]["frames"]
    profile = next(it for it in document["profiles"] if it["name"] == "train usual")
    weights = zip(profile["samples"], profile["weights"], strict=True)
    own = sum(weight for stack, weight in weights if name in (frames[it]["name"] for it in stack))
    assert own > profile["endValue"] / 2


@pytest.mark.parametrize("method", ["fork", pytest.param("spawn", marks=pytest.mark.slow)])
def test_workers_are_sampled_and_keep_their_seeds_order_and_init_fn(method):
    def trained(*callbacks, seconds):
        torch.manual_seed(0)
        rows, model = Rows(40, computes=seconds), Learns()
        arguments = {"worker_init_fn": rows.start_worker, "multiprocessing_context": method}
        loader = DataLoader(rows, shuffle=True, num_workers=1, **arguments)
        make_trainer(*callbacks).fit(model, loader)
        return model.seen, model.layer.weight.tolist()

    timer = CudaIterationTimer()
    with LoopTimer(torch.nn.Linear(1, 1)):  # An outer run, which has put its own probe there
        seen, weights = trained(timer, seconds=0.03)
    assert (seen, weights) == trained(hooks(), seconds=0)
    assert {row[0][3] for row in seen} == {1}

    summary = readable(timer.summary())
    message = finding_of(summary, "input_bound").message
    assert "% of loading is in `compute` (test_stacks.py:" in message
    assert "in the region 'decode'" in message
    row = summary.ranks[0]
    batch = row.stages["train"].workers
    assert (batch.cpu >= 0.03, 0.03 <= batch.regions["decode"] <= batch.wall) == (True, True)
    assert row.memory.peak_workers > 10**6
    assert _utils.worker._worker_loop.__module__ == _utils.worker.__name__


def test_persistent_workers_report_to_the_next_run_too():
    loader = DataLoader(Rows(30, waits=0.02), num_workers=1, persistent_workers=True)
    model = torch.nn.Linear(4, 1)
    for _ in range(2):
        with LoopTimer(model, print_summary=False) as timer:
            for batch in timer.wrap(loader):
                model(batch)
        assert timer.summary().ranks[0].stages["train"].workers.wall >= 0.02


def test_probe_that_fails_in_every_worker_and_epoch_gives_one_warning(monkeypatch):
    monkeypatch.setattr(worker_probe, "_clocks", lambda: 1 / 0)
    with pytest.warns(RuntimeWarning, match="workers failed.*ZeroDivisionError") as record:
        summarize(Learns(), DataLoader(Rows(6), num_workers=2), max_epochs=3)
    assert len(timer_warnings(record)) == 1


def test_profiler_of_the_users_is_left_alone():
    def profile(*_):
        pass

    model = Learns()
    sys.setprofile(profile)
    try:
        summary = summarize(model, DataLoader(Rows(25, waits=0.01)))
        assert (model.hooks, getprofile()) == ({profile}, profile)
    finally:
        sys.setprofile(None)
    assert summary.ranks[0].profile("train", "usual") is None
    assert "A profiler is on" in finding_of(summary, "slow_setting").message


def test_cprofile_is_noticed():
    with cProfile.Profile():
        summary = summarize(Learns(), DataLoader(Rows(25, waits=0.01)))
    assert "A profiler is on" in finding_of(summary, "slow_setting").message


def test_profiler_debugger_and_handler_that_come_during_a_burst_keep_working():
    heard = set()

    def profile(*_):
        heard.add("profiler")

    def start(_):
        if getprofile() and not heard:
            sys.settrace(lambda *_: heard.add("debugger"))
            signal.raise_signal(signal.SIGUSR1)
            sys.setprofile(profile)

    earlier = signal.signal(signal.SIGUSR1, lambda *_: heard.add("handler"))
    try:
        callbacks = [hooks(on_train_batch_start=start)]
        summarize(Learns(), DataLoader(Rows(30, waits=0.01)), callbacks=callbacks)
        assert (heard, getprofile()) == ({"profiler", "debugger", "handler"}, profile)
    finally:
        sys.setprofile(None)
        sys.settrace(None)
        signal.signal(signal.SIGUSR1, earlier)


def test_profiler_that_puts_back_what_it_found():
    def profile_briefly(_):
        in_bursts.append(getprofile() is not None)
        earlier = sys.getprofile()
        sys.setprofile(lambda *_: None)
        sys.setprofile(earlier)

    in_bursts, callbacks = [], [hooks(on_train_batch_start=profile_briefly)]
    summarize(Learns(), DataLoader(Rows(30, waits=0.01)), callbacks=callbacks)
    assert (any(in_bursts), sys.getprofile) == (True, getprofile)


def test_exception_in_a_burst_leaves_no_hook():
    fails = hooks(on_train_batch_start=lambda _: getprofile() and 1 / 0)
    with pytest.raises(ZeroDivisionError):
        summarize(Learns(), DataLoader(Rows(200, waits=0.01)), callbacks=[fails])
    assert getprofile() is None


def test_burst_compiles_nothing():
    graphs = []

    def step(batch):
        batch = batch.sin()
        wait(0.01)  # A graph break
        return batch.cos()

    step = torch.compile(step, backend=lambda graph, _: graphs.append(graph) or graph)
    with LoopTimer(torch.nn.Linear(1, 1), print_summary=False) as timer:
        for number, batch in enumerate(timer.wrap([torch.ones(2)] * 50)):
            step(batch)
            if number == 0:
                compiled = len(torch._dynamo.utils.get_compilation_metrics()), len(graphs)
    assert timer.summary().ranks[0].profile("train", "usual")
    assert (len(torch._dynamo.utils.get_compilation_metrics()), len(graphs)) == compiled


def test_periodic_work_is_named():
    def take_histograms():
        wait(0.06)

    class Watched(Learns):
        def training_step(self, batch, batch_idx):
            if batch_idx % 10 == 9:
                take_histograms()
            return super().training_step(batch, batch_idx)

    finding = finding_of(summarize(Watched(), DataLoader(Rows(160, waits=0.003))), "stall")
    assert "That comes every 10 steps" in finding.message
    assert "called from `take_histograms`" in finding.message


def test_work_at_each_epochs_first_step_is_named():
    def draw_samples():
        wait(0.2)

    class Draws(Learns):
        def training_step(self, batch, batch_idx):
            if batch_idx == 0:
                draw_samples()
            return super().training_step(batch, batch_idx)

        def validation_step(self, batch, batch_idx):
            pass

    loaders = DataLoader(Rows(30, waits=0.003)), DataLoader(Rows(2))
    finding = finding_of(summarize(Draws(), *loaders, max_epochs=10), "stall")
    assert "called from `draw_samples`" in finding.message


def test_slow_start_up_is_named(monkeypatch):
    def build_vocabulary(_):
        compute(0.9)

    monkeypatch.setattr(rule, "_LEAST_SETUP", 0.5)
    slow = hooks(on_fit_start=build_vocabulary)
    finding = summarize(Learns(), DataLoader(Rows(12)), callbacks=[slow]).findings[0]
    assert (finding.kind, finding.evidence["name"]) == ("startup_bound", "start-up")
    assert "`compute` (test_stacks.py:" in finding.message
    assert "called from `build_vocabulary`" in finding.message


def test_hook_between_short_epochs_is_named(monkeypatch):
    def log_samples(_):
        wait(0.12)

    monkeypatch.setattr(monitor, "TICK_SECONDS", 0.1)
    gallery = hooks("Gallery", on_train_epoch_end=log_samples)
    summary = summarize(Learns(), DataLoader(Rows(10)), callbacks=[gallery], max_epochs=8)
    assert "called from `log_samples`" in finding_of(summary, "stall").message


def test_recompiles_are_counted_with_torchs_reason(monkeypatch):
    def encode(tokens):
        return tokens.mean(1)

    class Compiled(Learns):
        def training_step(self, batch, batch_idx):
            return super().training_step(compiled(batch), batch_idx)

    monkeypatch.setattr(rule, "LEAST_TOTAL", 0)
    compiled = torch.compile(encode, backend="eager", dynamic=False)
    batches = [torch.ones(2, 2 + step % 6, 4) for step in range(30)]
    summary = summarize(Compiled(), DataLoader(batches, batch_size=None))
    finding = finding_of(summary, "recompilation")
    line = encode.__code__.co_firstlineno
    assert f"compiled `encode` (test_stacks.py:{line}) 6 times" in finding.message
    assert "a size mismatch in `tokens`. Compile with dynamic=True" in finding.message
    assert sum(it.cost for it in summary.findings) <= summary.run["wall"]
