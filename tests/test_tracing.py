"""Traces that a run takes of itself, with the real torch.profiler."""

import cProfile
import gzip
import json
import os
import pickle
import shutil
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from fsspec.implementations.local import LocalFileSystem
from torch.autograd import profiler_legacy
from torch.autograd.profiler import emit_itt
from torch.utils.data import DataLoader

import fsdp_job
import loops
import timelines
from jobs import Loader, Model, Stream, hooks, ms, summarize, timer_warnings
from lightning_cudatime import CudaIterationTimer, LoopTimer, load, region
from lightning_cudatime.analysis.diagnose import diagnose
from lightning_cudatime.analysis.traces.reading import sum_up
from lightning_cudatime.measure import lines, recording, torch_internals, tracer
from lightning_cudatime.model.traces import Order, Tracing
from lightning_cudatime.reports import asking
from lightning_cudatime.running import trace_reader
from lightning_cudatime.storage.request_file import leave_request, take_request
from lightning_cudatime.storage.run_folder import RunFolder
from lightning_cudatime.storage.trace_file import parse
from saved_runs import command, complaint, saved, timers_threads, wait_until
from simulator.virtual_time import gpu, host, sync
from timelines import inspected
from torchrun import torchrun

pytestmark = pytest.mark.usefixtures("real_clock")


class Wide(Model):
    def __init__(self, width=500):
        super().__init__()
        self.wide = torch.nn.Sequential(torch.nn.Linear(4, width), torch.nn.Dropout())
        self.width = width

    def training_step(self, batch, batch_idx):
        hidden = self.wide(torch.rand(self.width, 4))
        with region("square"):
            hidden = hidden @ hidden  # The costliest line
        return hidden.mean()


def costliest_line():
    return 1 + Path(__file__).read_text().splitlines().index(" " * 12 + COSTLIEST)


COSTLIEST = "hidden = hidden @ hidden  # The costliest line"


def traced(profile, model=None, *loaders, dirpath="run", **arguments):
    timer = CudaIterationTimer(dirpath=dirpath, profile=profile, print_summary=False)
    return summarize(model or Model(10), *loaders or [Loader(30)], timer=timer, **arguments)


def steps_of(summary):
    tracing = summary.ranks[0].tracing
    return [step.number for step in tracing.trace.steps] if tracing and tracing.trace else []


def test_range_is_traced_with_our_phases_regions_and_lines():
    summary = traced(range(20, 23), Wide(1200))  # So wide that a busy machine cannot hide it
    assert steps_of(summary) == [20, 21, 22]
    (file,) = Path("run").glob("*.pt.trace.json.gz")
    names = [it["name"] for it in json.loads(gzip.decompress(file.read_bytes()))["traceEvents"]]
    for name in ("data_time", "forward_time", "backward_time", "region/square", "aten::matmul"):
        assert names.count(name) == 3, name
    answer = inspected("run")
    line = answer["lines"][0]["name"]
    assert line == f"`Wide.training_step` (test_tracing.py:{costliest_line()})"
    assert "Linear" in [it["name"] for it in answer["modules"]]
    assert answer["operators"] == summary.to_dict()["ranks"][0]["tracing"]["trace"]["operators"]
    assert load("run") == summary
    assert "The trace of steps 20-22: compute" in command("report", "run").words
    assert command("report", "run", "--html", "page.html").status == 0
    assert "The trace of steps 20-22: compute" in Path("page.html").read_text()


@pytest.mark.parametrize("compiles", [False, True])
def test_weights_are_the_same_and_nothing_is_left_behind(compiles):
    def weights(profile):
        torch.manual_seed(0)
        model, graphs = Wide(), []
        if compiles:
            torch.compiler.reset()
            model.wide.compile(backend=lambda graph, _: graphs.append(graph) or graph.forward)
        summary = traced(profile, model, Loader(8))
        assert steps_of(summary) == list(profile or ())
        return model.wide[0].weight.tolist(), torch.get_rng_state().tolist(), len(graphs)

    prepare = torch.autograd.profiler.profile._prepare_trace
    assert weights(range(3, 6)) == weights(None)
    assert (sys.gettrace(), sys.getprofile(), torch_internals.is_profiling()) == (None, None, False)
    assert torch.autograd.profiler.profile._prepare_trace is prepare


def test_traced_iterations_are_in_no_steady_figure_and_no_stall(cpu):
    lengths = [10] * 60
    lengths[29:34] = [900, 40, 40, 40, 900]
    summary = traced(range(30, 33), Model(lengths), Loader(60))
    assert summary.stages["train"].phases["iter_time"].steady_mean == ms(10)
    (finding,) = summary.findings
    assert (finding.kind, finding.evidence["iter_time"]) == ("compute_bound", ms(10))
    assert "the most is in aten::" in finding.message
    assert summary.notes == []


def test_job_that_stays_slower_is_told(cpu):
    summary = traced(range(30, 33), Model([10] * 30 + [12] * 70), Loader(100))
    assert "slower since it was traced: 12.00 ms an iteration, after 10.00 ms" in summary.notes[-1]


@pytest.mark.parametrize(
    ("profile", "arguments", "steps"),
    [
        (range(2), {}, [0, 1]),
        (range(4, 8), {"max_epochs": 3}, [4, 5, 6, 7]),
        (range(4, 6), {}, [4, 5]),
        (range(1, 2), {"accumulate_grad_batches": 2}, [1, 1]),
    ],
)
def test_steps_at_the_edges(profile, arguments, steps):
    assert steps_of(traced(profile, Model(0), Loader(6), **arguments)) == steps


@pytest.mark.parametrize(
    ("profile", "loaders", "steps", "says"),
    [
        (range(50, 53), [Loader(6)], [], "the run ended before step 50"),
        (range(10, 15), [Loader(6)], [10, 11], "the run ended before all its steps"),
        (range(4, 8), [Loader(6), Loader(1)], [4, 5], "it ends where a validation loop began"),
    ],
)
def test_steps_that_cannot_be_traced_are_told(profile, loaders, steps, says):
    with pytest.warns(RuntimeWarning, match=says):
        summary = traced(profile, Model(0), *loaders, max_epochs=2)
    assert steps_of(summary) == steps
    assert any(says in note for note in summary.notes)


def test_step_before_a_validation_is_traced():
    assert steps_of(traced(range(5, 6), Model(0), Loader(6), Loader(1), max_epochs=2)) == [5]


def test_hot_loop_is_not_followed_line_by_line():
    log = lines.LineLog(__name__)

    def spin():
        for _ in range(100_000):
            pass

    log.start()
    spin()
    log.stop()
    visits = list(log.visits())
    assert len(visits) < 21_000
    assert visits[-2].line.function == "test_hot_loop_is_not_followed_line_by_line"


@pytest.mark.parametrize("rival", ["itt", "legacy", "thread", "thread that is waited for"])
def test_other_kinds_of_profiler_end_the_trace(rival, monkeypatch):
    def use(make):
        with make():
            torch.ones(2).sum()

    def start(trainer):
        if trainer.global_step != 5:
            return
        if rival.startswith("thread"):
            uses.append(pool.submit(use, torch.profiler.profile))
            wait_until(
                lambda: uses[0].done() if "waited" in rival else its_tracer()._is_wanted_elsewhere
            )
        else:
            use(emit_itt if rival == "itt" else profiler_legacy.profile)

    def its_tracer():
        return next(iter(timer._adapters.values())).run.session.tracer

    if "waited" in rival:
        monkeypatch.setattr(tracer, "_MOST_SECONDS_TO_GIVE_WAY", 0.01)
    timer, uses = CudaIterationTimer(profile=range(4, 9), print_summary=False), []
    with ThreadPoolExecutor() as pool, pytest.warns(RuntimeWarning, match="another profiler has"):
        summarize(Model(0), Loader(12), timer=timer, callbacks=[hooks(on_train_batch_start=start)])
    assert [it.result() for it in uses] == [None] * len(uses)
    assert not torch_internals.is_profiling()


def test_trace_that_begins_as_an_endless_loader_runs_out():
    assert steps_of(traced(range(6, 8), Model(0), Stream(6), Loader(1), max_epochs=2)) == [6, 7]


def test_method_traces_the_next_steps_and_a_later_trace_replaces_the_file():
    timer = CudaIterationTimer(dirpath="run", print_summary=False)
    asks = hooks(on_train_batch_start=lambda it: it.global_step in (3, 15) and timer.profile())
    assert steps_of(summarize(Model(0), Loader(30), timer=timer, callbacks=[asks])) == [17, 18, 19]
    assert [step["number"] for step in inspected("run")["steps"]] == [17, 18, 19]
    with pytest.warns(RuntimeWarning, match="no run is under way"):
        timer.profile()


def test_plain_loop_without_a_folder():
    model = torch.nn.Linear(4, 1)
    with LoopTimer(model, profile=range(3, 5), print_summary=False) as timer:
        for batch in timer.wrap(Loader(9)):
            loops.step(timer, model, loops.sgd(model), batch)
            torch.ones(400, 400).matmul(torch.ones(400, 400))
    summary = timer.summary()
    assert steps_of(summary) == [3, 4]
    lines = summary.ranks[0].tracing.trace.lines
    assert any("test_plain_loop_without_a_folder" in it.name for it in lines)
    assert list(Path().iterdir()) == []


@pytest.mark.parametrize(
    ("profile", "loader", "count"), [("auto", 0, 3), ("auto", 200, None), (None, 0, None)]
)
def test_auto_traces_once_if_a_finding_lacks_its_cause(cpu, profile, loader, count):
    summary = traced(profile, Model(100), Loader(150, fetch_ms=loader))
    tracing = summary.ranks[0].tracing
    assert (tracing and (tracing.order.steps, tracing.order.first < 50)) == (
        count and (count, True)
    )
    asks = "`lightning-cudatime profile RUN`" in summary.findings[0].message
    assert asks == (profile is None)


@pytest.mark.parametrize("rival", ["pytorch", "cProfile", "warming up", "starts later"])
def test_another_profiler_keeps_its_results(rival):
    other = cProfile.Profile() if rival == "cProfile" else torch.profiler.profile()
    actions = {
        "cProfile": {1: "enable", 9: "disable"},
        "warming up": {1: "prepare_trace", 8: "start_trace", 9: "stop_trace"},
        "starts later": {5: "start", 9: "stop"},
    }.get(rival, {})
    acts = hooks(
        on_train_batch_start=lambda it: (
            it.global_step in actions and getattr(other, actions[it.global_step])()
        )
    )
    arguments = {"profiler": "pytorch"} if rival == "pytorch" else {}
    with pytest.warns(RuntimeWarning, match="because another profiler"):
        summary = traced(range(4, 8), Model(0), Loader(12), callbacks=[acts], **arguments)
    assert summary.stages["train"].iterations == 12
    assert steps_of(summary) == [4] * (rival == "starts later")
    if rival != "pytorch":
        assert other.getstats() if rival == "cProfile" else other.key_averages()


def test_debugger_keeps_its_hook():
    def debugger(*_):
        return None

    sys.settrace(debugger)
    try:
        summary = traced(range(2, 4), Wide(), Loader(6))
        assert sys.gettrace() is debugger
    finally:
        sys.settrace(None)
    assert "training_step" in summary.ranks[0].tracing.trace.lines[0].name


def test_workers_that_start_during_a_trace_are_not_traced():
    def collate(_):
        return torch.tensor([sys.gettrace() is not None])

    seen = []
    loader = DataLoader(range(3), num_workers=1, collate_fn=collate)

    class Looks(Model):
        def on_train_batch_start(self, batch, batch_idx):
            seen.append(bool(batch))

    assert steps_of(traced(range(2, 5), Looks(0), loader, max_epochs=2)) == [2, 3, 4]
    assert seen == [False] * 6


def test_exception_during_a_trace_stops_the_profiler():
    fails = hooks(on_train_batch_start=lambda it: 1 / (it.global_step - 4))
    with pytest.raises(ZeroDivisionError):
        traced(range(3, 8), Model(0), callbacks=[fails])
    assert (sys.gettrace(), torch_internals.is_profiling()) == (None, False)


@pytest.mark.parametrize(
    ("owner", "name", "says"),
    [
        (torch.profiler.profile, "prepare_trace", "taking a trace failed"),
        (torch.profiler.profile, "start_trace", "taking a trace failed"),
        (recording.Recording, "export", "taking a trace failed"),
        (trace_reader.subprocess, "run", "could not be read"),
    ],
)
def test_failure_is_told_and_training_goes_on(monkeypatch, owner, name, says):
    original, calls = getattr(owner, name), []

    def fails_once(*arguments, **options):
        calls.append(name)
        if len(calls) == 1:
            raise OSError("planted")
        return original(*arguments, **options)

    monkeypatch.setattr(owner, name, fails_once)
    with pytest.warns(RuntimeWarning, match=says) as record:
        summary = traced(range(3, 6), Model(0), Loader(12))
    assert len(timer_warnings(record)) == 1
    assert summary.stages["train"].iterations == 12
    assert any(says.removesuffix(" failed") in note for note in summary.notes)
    assert "planted" in timer_warnings(record)[0]
    assert (sys.gettrace(), torch_internals.is_profiling()) == (None, False)


def test_trace_of_a_gpu_without_device_events_is_told_and_not_used(cpu):
    def pretend(trainer):
        session = next(iter(timer._adapters.values())).run.session
        if trainer.global_step == 12:  # The profiler has started by then.
            session.identity = session.identity._replace(device=torch.device("mps"))

    timer = CudaIterationTimer(profile=range(12, 15), print_summary=False)
    with pytest.warns(RuntimeWarning, match="it has no device events"):
        summary = summarize(
            Model(10), Loader(30), timer=timer, callbacks=[hooks(on_train_batch_start=pretend)]
        )
    assert "the most is in" not in summary.findings[0].message


@pytest.mark.parametrize(
    ("profile", "error"),
    [(True, TypeError), ([1, 2], TypeError), ("yes", ValueError), (range(0), ValueError)]
    + [(it, ValueError) for it in (range(-1, 2), range(0, 9, 2), range(101))],
)
def test_bad_argument(profile, error):
    for make in (CudaIterationTimer, lambda **it: LoopTimer(torch.nn.Linear(1, 1), **it)):
        with pytest.raises(error, match="profile"):
            make(profile=profile)


def test_timer_with_a_range_is_pickled():
    timer = pickle.loads(pickle.dumps(CudaIterationTimer(profile=range(1, 2))))
    assert steps_of(summarize(Model(0), Loader(4), timer=timer)) == [1]


# A card's findings, with a planted trace


def with_traces(summary, *timelines):
    traces = [sum_up(parse(it.text().encode())) for it in timelines]
    order = Order("test", "train", 0, 3, list(range(len(traces))))
    rows = [
        replace(summary.ranks[0], rank=rank, tracing=Tracing(order, trace=it))
        for rank, it in enumerate(traces)
    ]
    return diagnose(replace(summary, ranks=rows, world_size=len(rows)))[0]


def test_host_sync_gains_its_line(cuda):
    callbacks = [hooks("Reads", on_train_batch_end=lambda _: sync())]
    callbacks.append(hooks("Prepares", on_train_batch_start=lambda _: host(20)))
    summary = summarize(Model(30), Loader(40), callbacks=callbacks)
    (before,) = (it for it in summary.findings if it.kind == "host_sync")
    assert "A trace would show each blocking call" in before.message
    (after,) = (
        it for it in with_traces(summary, timelines.with_a_sync()) if it.kind == "host_sync"
    )
    assert after.message.endswith("`.item()` in `training_step` (train.py:40), once a step.")
    assert (after.evidence["line"], after.cost) == (40, before.cost)


def test_launch_bound_gains_its_modules(cuda):
    class Launches(Model):
        def training_step(self, batch, batch_idx):
            for _ in range(10):
                gpu(1)
                host(5)
            return super().training_step(batch, batch_idx)

    summary = summarize(Launches(0), Loader(200))
    (finding,) = with_traces(summary, timelines.with_many_launches())
    assert finding.kind == "launch_bound"
    assert "40 launches a step. The most come from Net/Cell (75%)" in finding.message


@pytest.mark.parametrize(
    ("ranks", "kind", "seconds"),
    [
        ([(19, 20), (19, 20)], "communication_bound", 0.020),
        ([(19, 20), (38, 1)], "straggler", 0.019),
        ([(38, 1), (38, 1)], "compute_bound", 0),
    ],
)
def test_hidden_waits_are_told_apart(cuda, ranks, kind, seconds):
    summary = replace(summarize(Model(40), Loader(101)), sees_all_waits=False)
    (finding,) = with_traces(summary, *(timelines.of_a_rank(n, *it) for n, it in enumerate(ranks)))
    assert (finding.kind, finding.cost) == (kind, pytest.approx(100 * seconds, rel=0.01))
    assert finding.rank == (1 if kind == "straggler" else None)


# From outside


def test_command_asks_a_running_job(real_monitor, monkeypatch):
    monkeypatch.setattr(asking, "_POLL_SECONDS", 0.02)

    def ask():
        wait_until(lambda: list(Path("run").glob("*.jsonl.gz")))
        assert "only rank 0" in complaint_of("profile", "run", "--ranks", "1")
        return run("profile", "run", "--steps", "2", "--json")

    with ThreadPoolExecutor() as pool:
        answer = pool.submit(ask)
        stops = hooks(on_train_batch_end=lambda it: setattr(it, "should_stop", answer.done()))
        summary = traced(None, Wide(), Stream(None), callbacks=[stops])
    result = json.loads(answer.result().stdout)
    assert [step["number"] for step in result["steps"]] == steps_of(summary)
    assert len(result["steps"]) == 2
    assert not any(Path("run/trace-requests").iterdir())


def test_two_commands_at_once_are_both_answered(real_monitor):
    def ask(steps):
        wait_until(lambda: list(Path("run").glob("*.jsonl.gz")))
        return run("profile", "run", "--steps", steps, "--json")

    def stop_once_answered(trainer):
        time.sleep(0.005)
        trainer.should_stop = all(answer.done() for answer in answers)

    with ThreadPoolExecutor() as pool:
        answers = [pool.submit(ask, steps) for steps in "24"]
        traced(None, Wide(), Stream(None), callbacks=[hooks(on_train_batch_end=stop_once_answered)])
    results = [answer.result() for answer in answers]
    assert [it.returncode for it in results] == [0, 0], [it.stderr for it in results]
    assert [len(json.loads(it.stdout)["steps"]) for it in results] == [2, 4]


def test_request_is_left_while_the_job_takes_another(monkeypatch):
    command, job = RunFolder("run"), RunFolder("run")
    first, taken = leave_request(command, "id", 2, None), []
    write = command._files.pipe_file

    def take_and_write(*arguments):
        taken.append(take_request(job, "id", 1))
        write(*arguments)

    monkeypatch.setattr(command._files, "pipe_file", take_and_write)
    second = leave_request(command, "id", 4, None)
    assert [*taken, take_request(job, "id", 1)] == [first, second]


def test_request_is_withdrawn_while_the_job_reads_it(monkeypatch):
    job = RunFolder("run")
    leave_request(job, "id", 2, None)
    read = job._files.cat_file

    def read_and_withdraw(path, **options):
        data = read(path, **options)
        Path(path).unlink()
        return data

    monkeypatch.setattr(job._files, "cat_file", read_and_withdraw)
    assert take_request(job, "id", 1) is None


def test_request_is_seen_where_a_missing_name_is_cached(monkeypatch):
    """As NFS does, until the folder is opened again."""
    missing, info, scandir = set(), LocalFileSystem.info, os.scandir

    def cached_info(files, path, **options):
        if isinstance(path, str) and (path in missing or not Path(path).exists()):
            missing.add(path)
            raise FileNotFoundError(path)
        return info(files, path, **options)

    monkeypatch.setattr(LocalFileSystem, "info", cached_info)
    monkeypatch.setattr(os, "scandir", lambda path: (missing.clear(), scandir(path))[1])
    Path("run").mkdir()
    assert take_request(job := RunFolder("run"), "id", 1) is None
    request = leave_request(RunFolder("run"), "id", 3, None)
    assert take_request(job, "id", 1) == request


def run(*arguments):
    return subprocess.run(
        [sys.executable, "-m", "lightning_cudatime", *arguments], capture_output=True, text=True
    )


def complaint_of(*arguments):
    result = run(*arguments)
    assert result.returncode == 2
    return result.stderr.splitlines()[-1]


def test_command_tells_of_a_job_that_has_ended_or_was_killed(cpu, monkeypatch):
    saved("run")
    assert "the job has ended" in complaint("profile", "run")
    assert "from 1 to 100" in complaint("profile", "run", "--steps", "0")
    copies = hooks(on_train_batch_end=lambda it: it.global_step == 15 and copy_of("live", "killed"))
    saved("live", Model(1000), callbacks=[copies])
    monkeypatch.setattr(asking, "_SECONDS_TO_TAKE_IT", 0)
    result = command("profile", "killed")
    assert result.status == 2
    assert "It may have been killed" in result.err
    assert not any(Path("killed/trace-requests").iterdir())


def copy_of(folder, name):
    wait_until(lambda: list(Path(folder).glob("*.jsonl.gz")) and not timers_threads())
    shutil.copytree(folder, name)


@pytest.mark.parametrize(
    ("change", "says"),
    [
        ({"run": "20200101-fit"}, "meant for another run"),
        ({"made": 0}, "over 10 minutes old"),
        ({"steps": 10**6}, "asks for 1000000 steps"),
        ({"ranks": [5]}, "ranks that the job lacks"),
        ({"steps": "three"}, "it is damaged"),
        (None, "is not JSON"),
    ],
)
def test_old_or_malformed_request_is_ignored_with_one_warning(cpu, change, says):
    def leave(trainer):
        if trainer.global_step == 2:
            request = {"id": "a", "run": timer.summary().id, "made": time.time(), "steps": 3}
            text = json.dumps(request | {"ranks": None} | change) if change else "{"
            RunFolder("run").replace("trace-requests/a.json", text.encode())
        wait_until(lambda: not timers_threads())

    Path("run").mkdir()
    timer = CudaIterationTimer(dirpath="run", print_summary=False)
    with pytest.warns(RuntimeWarning, match=says) as record:
        summary = summarize(
            Model(1000), Loader(12), timer=timer, callbacks=[hooks(on_train_batch_end=leave)]
        )
    assert (len(timer_warnings(record)), steps_of(summary)) == (1, [])


@pytest.mark.slow
def test_sharded_job_on_two_real_ranks():
    def has_both_traces():
        with suppress(OSError, ValueError):
            return [bool(row.tracing) for row in load("run").ranks] == [True, True]

    with ThreadPoolExecutor() as pool:
        job = pool.submit(torchrun, fsdp_job.__file__, "run")
        try:
            wait_until(lambda: job.done() or has_both_traces())
            findings = {it.kind: it for it in load("run").findings}
            Path("slow").touch()
            asked = run("profile", "run", "--json")
        finally:
            Path("stop").touch()
        assert "RuntimeWarning" not in job.result()
    assert "all_gather (8 MB)" in findings["communication_bound"].message
    first, second = (answer := json.loads(asked.stdout))["ranks"]
    assert [it["number"] for it in first["steps"]] == [it["number"] for it in second["steps"]]
    assert answer["arrived_last"] == 1
    assert inspected("run")["findings"][0]["rank"] == 1
    for file in Path("run").glob("*.pt.trace.json.gz"):
        events = json.loads(gzip.decompress(file.read_bytes()))["traceEvents"]
        assert not any(it.get("args", {}).get("Concrete Inputs") for it in events)
