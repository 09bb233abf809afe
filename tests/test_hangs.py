"""Hangs: when one is declared, who is blamed, and what becomes of the finding."""

import _thread
import json
import queue
import re
import subprocess
import sys
import threading
from dataclasses import replace
from pathlib import Path

import pytest
import torch

import loops
from jobs import Loader, Model, hooks, make_trainer, summarize
from lightning_cudatime import CudaIterationTimer, LoopTimer, load
from lightning_cudatime.analysis.hangs import judge
from lightning_cudatime.analysis.rules.hang import finding
from lightning_cudatime.distributed.roll_call import RollCall
from lightning_cudatime.measure import flight_recorder, torch_internals
from lightning_cudatime.measure.frames import frames_of_loop
from lightning_cudatime.model.hangs import Collective, Position, Standstill
from lightning_cudatime.model.stacks import Line
from lightning_cudatime.running import monitor, reporter
from saved_runs import command, wait_until
from simulator.virtual_time import host

BENCHMARK = Path(__file__).parents[1] / "benchmarks" / "hangs.py"


def alarms(capsys):
    return re.findall(
        r"lightning-cudatime: the job (hangs|has moved again)", capsys.readouterr().err
    )


def pauses(seconds, hook="on_train_batch_end"):
    """By the step."""
    return hooks(**{hook: lambda it: host(1000 * seconds.get(it.global_step, 0))})


@pytest.mark.parametrize(
    ("seconds", "hang_after", "hangs"),
    [
        ({9: 110}, "auto", False),
        ({9: 130}, "auto", True),
        ({5: 20, 9: 180}, "auto", False),  # Ten times the longest pause
        ({5: 20, 9: 220}, "auto", True),
        ({1: 400}, "auto", False),  # The first step
        ({1: 500}, "auto", True),
        ({9: 8}, 10, False),
        ({5: 8, 9: 13}, 10, True),
        ({9: 500}, None, False),
    ],
)
def test_patience(cpu, capsys, seconds, hang_after, hangs):
    timer = CudaIterationTimer(hang_after=hang_after, print_summary=False)
    summarize(Model(1000), Loader(16), timer=timer, callbacks=[pauses(seconds)])
    assert alarms(capsys) == ["hangs", "has moved again"] * hangs


def test_gpu_that_is_still_working_is_told(cuda, capsys):
    timer = CudaIterationTimer(hang_after=5, print_summary=False)
    summarize(Model([10] * 5 + [20_000], waits=False), Loader(6), timer=timer)
    assert "Its GPU is still working" in " ".join(capsys.readouterr().err.split())


def test_checkpoint_has_more_patience(cpu, capsys):
    class Saves(Model):
        def on_save_checkpoint(self, checkpoint):
            host(300_000)

    saves = hooks(on_train_batch_end=lambda it: it.global_step == 9 and it.save_checkpoint("a"))
    summarize(Saves(10), Loader(12), callbacks=[saves])
    assert alarms(capsys) == []


def test_long_sanity_check_and_validation_are_no_hang(cpu, capsys):
    timer = CudaIterationTimer(hang_after=10)
    summarize(Model(10, eval_ms=5000), Loader(3), Loader(9), timer=timer, num_sanity_val_steps=9)
    assert alarms(capsys) == []


class Blocks:
    """Holds the loop in real code, while a real monitor looks on."""

    def __init__(self, error=None):
        self.error, self.seen = error, {}

    def read_shard(self):
        wait_until(lambda: list(Path("run").glob("*.hang.json")))
        wait_until(lambda: "hang" in [it.kind for it in load("run").findings])
        self.seen = {"summary": load("run"), "report": command("report", "run").words}
        if self.error:
            raise self.error

    def fit(self, step):
        blocks = hooks(on_train_batch_start=lambda it: it.global_step == step and self.read_shard())
        timer = CudaIterationTimer(dirpath="run", hang_after=0.3, print_summary=False)
        make_trainer(timer, blocks).fit(Model(0), Loader(30))


@pytest.fixture
def quickly(monkeypatch, real_clock):
    monkeypatch.setattr(monitor, "TICK_SECONDS", 0.02)
    monkeypatch.setattr("lightning_cudatime.analysis.hangs._GRACE", 1.0)


def test_hang_is_in_the_report_and_then_becomes_a_stall_with_its_stack(quickly):
    (job := Blocks()).fit(step=20)
    hang = job.seen["summary"].findings[0]
    assert (hang.kind, hang.rank, hang.phase, hang.evidence["step"]) == (
        "hang",
        None,
        "other_time",
        20,
    )
    assert "It stopped at step 20 in `wait_until` (saved_runs.py:" in job.seen["report"]
    assert job.seen["summary"].time_remaining is None
    (file,) = Path("run").glob("*.hang.json")
    stack = json.loads(file.read_text())["threads"]["MainThread"]
    assert any(line.endswith("in Blocks.read_shard") for line in stack)

    final = load("run")
    (stall,) = (it for it in final.findings if "and then went on" in it.message)
    assert (stall.kind, "hang" in [it.kind for it in final.findings]) == ("stall", False)
    assert stall.evidence["function"] == "wait_until"
    assert sum(it.cost for it in final.findings) <= final.run["wall"]


@pytest.mark.parametrize("step", [0, 20])
@pytest.mark.parametrize("error", [KeyboardInterrupt, RuntimeError])
def test_hang_stays_however_the_job_is_ended(quickly, step, error):
    with pytest.raises((error, SystemExit)):
        Blocks(error).fit(step)
    run = load("run")
    assert (run.status, run.findings[0].kind, run.findings[0].evidence["step"]) == (
        "interrupted",
        "hang",
        step,
    )
    assert command("report", "run", "--html", "page.html").status == 0
    assert "The job has made no progress" in Path("page.html").read_text()


def test_ctrl_c_before_hang_after_leaves_a_note_with_the_line(cpu):
    def stand(trainer):
        if trainer.global_step == 9:
            host(40_000)
            raise KeyboardInterrupt

    with pytest.raises(SystemExit):
        make_trainer(CudaIterationTimer(dirpath="run"), hooks(on_train_batch_end=stand)).fit(
            Model(10), Loader(12)
        )
    assert re.search(
        r"may have hung.* rank 0 in after_step_time, in `.*` \(.*py:\d+\)", load("run").notes[0]
    )


def test_plain_loop(cpu, capsys):
    model = torch.nn.Linear(4, 1)
    with LoopTimer(model, hang_after=5) as timer:
        for step, batch in enumerate(timer.wrap(Loader(20))):
            loops.step(timer, model, loops.sgd(model), batch, 9000 if step == 7 else 1000)
    assert alarms(capsys) == ["hangs", "has moved again"]
    assert timer.summary().hangs[0].groups[0].position.step == 7


@pytest.mark.parametrize("value", [0, -1, float("nan"), float("inf"), True, "5", [1]])
def test_bad_argument(value):
    for make in (CudaIterationTimer, lambda **it: LoopTimer(torch.nn.Linear(1, 1), **it)):
        with pytest.raises((TypeError, ValueError), match="hang_after"):
            make(hang_after=value)


# Among ranks


def stands(function=None, waits_in=None, *, is_overdue=True, step=40, phase="data_time"):
    line = Line(function or "run", "data.py", 31)
    position = Position("train", step, phase, line, bool(function), waits_in=waits_in)
    return Standstill(position, 130.0, is_overdue)


IN_DDP = stands(waits_in="all_reduce", phase="gradient_sync_time")
IN_BROADCAST = stands(waits_in="broadcast", phase="step_sync_time", step=41)


def verdict(answers):
    heard = {rank: answer for rank, answer in enumerate(answers) if answer}
    silent = dict.fromkeys(set(range(len(answers))) - heard.keys())
    hang = judge(1, heard, silent, len(answers))
    return hang and finding(hang, 1000.0)


def test_message_names_the_odd_one_out():
    hang = verdict([IN_DDP, stands("read_shard"), *[IN_DDP] * 6])
    assert hang.rank == 1
    assert (
        "Rank 1 stopped at step 40 in `read_shard` (data.py:31). "
        "The other 7 wait for it in all_reduce."
    ) in hang.message


@pytest.mark.parametrize(
    ("answers", "rank"),
    [
        ([stands("f")] * 3, None),
        ([IN_DDP] * 3, None),
        ([stands("f"), stands("g")], None),
        ([IN_DDP, None, IN_DDP], 1),
        ([stands("f"), stands("f"), IN_DDP], 0),
        ([IN_DDP, stands("f", "barrier")], 1),
        ([IN_BROADCAST, stands("f", "barrier"), stands("f", "barrier"), IN_DDP, IN_DDP], 1),
        ([stands("f", "barrier"), stands("f", "barrier"), IN_DDP], 2),
        ([IN_DDP, IN_BROADCAST], 1),
        ([stands(is_overdue=False), stands("f")], 1),
    ],
)
def test_culprit(answers, rank):
    assert verdict(answers).rank == rank


def test_ranks_that_wait_for_one_within_its_patience_are_no_hang():
    assert verdict([stands("save", is_overdue=False), IN_DDP, IN_DDP]) is None


def test_message_is_short_for_4096_ranks():
    answers = [stands(f"f{rank % 50}") if rank % 7 == 3 else IN_DDP for rank in range(4096)]
    answers[100:4000:9] = [None] * len(answers[100:4000:9])
    hang = verdict(answers)
    assert len(hang.message) < 8 * 80
    assert "fallen silent" in hang.message
    assert "wait for them in all_reduce" in hang.message


def test_another_rank_calls_the_roll_if_the_caller_falls_silent():
    store, rolls = torch.distributed.HashStore(), [RollCall("run", it, 3, 1.0) for it in range(3)]
    rolls[0].tick(store, IN_DDP, 0, has_moved=False)
    told = [
        rolls[rank].tick(store, IN_DDP, now, has_moved=False)
        for now in range(30)
        for rank in (1, 2)
    ]
    (hang,) = (hang for hang, is_news in told if is_news)
    assert (hang.groups[0].state, hang.groups[0].ranks) == ("silent", [(0, 0)])
    assert told[-1] == told[-2] == (hang, False)
    assert rolls[1].tick(store, IN_DDP, 30, has_moved=True)[0].is_over


def test_silent_rank_has_its_last_place_and_the_command_for_its_line():
    store, rolls = torch.distributed.HashStore(), [RollCall("run", it, 2, 1.0) for it in range(2)]
    last = Position("train", 40, "forward_time", host="node-7", process=4242)
    rolls[1].tick(store, Standstill(last, 0.0, is_overdue=False), 0, has_moved=False)
    hang, _ = [rolls[0].tick(store, IN_DDP, now, has_moved=False) for now in range(9)][-1]
    message = finding(hang, 1000.0).message
    assert "Rank 1 has fallen silent, last heard at step 40 in forward_time" in message
    assert "On node-7, `py-spy dump --pid 4242` shows it" in message


def behind(name, sizes):
    """Under NCCL, where each host has run on to the same line."""
    collective = Collective(name, "0 default_pg", 81, sizes, is_done=False)
    return Standstill(replace(stands("log", name).position, collective=collective), 130.0, True)


@pytest.mark.parametrize("odd", [behind("broadcast", [[900]]), behind("all_reduce", [[1]])])
def test_ranks_are_grouped_by_their_oldest_unfinished_collective(odd):
    usual = behind("all_reduce", [[900]])
    hang = verdict([usual, odd, usual, usual])
    assert (hang.rank, "Every rank must make the same collectives" in hang.message) == (1, True)
    assert "look at the network" not in verdict([usual, odd]).message
    assert "look at the network" in verdict([usual] * 4).message


@pytest.mark.parametrize(("last_state", "waits_in"), [("completed", None), ("scheduled", "send")])
def test_batched_sends_are_done_with_their_batch(monkeypatch, last_state, waits_in):
    names = ["send", "recv", "coalesced"] * 2
    states = ["scheduled", "scheduled", "completed", "scheduled", "scheduled", last_state]
    entries = [
        {"profiling_name": f"nccl:{name}", "state": state, "is_p2p": True, "time_created_ns": n}
        for n, (name, state) in enumerate(zip(names, states, strict=True))
    ]
    monkeypatch.setattr(
        torch_internals, "flight_records", lambda: [json.dumps({"entries": entries})]
    )
    unfinished = (it.name for it in flight_recorder.last_collectives() if not it.is_done)
    assert next(unfinished, None) == waits_in


class HeldDriver:
    """A recorder whose driver does not answer. It notes each call that would block with the GIL."""

    def __init__(self, recorder):
        self.recorder, self.released, self.blocked = recorder, threading.Event(), []

    def flight_records(self):
        self.blocked += [] if self.released.is_set() else ["the Flight Recorder"]
        return []

    def __getattr__(self, name):
        if name in ("read_finished_marks", "poll") and not self.released.is_set():
            self.blocked.append(name)
        return self.released.wait if name == "wait_for_driver" else getattr(self.recorder, name)


def test_driver_that_does_not_answer_is_not_called_with_the_gil(cuda, monkeypatch, capsys):
    monkeypatch.setattr(reporter, "_MOST_SECONDS_TO_WAIT", 0.01)
    with LoopTimer(Model(), dirpath="run", hang_after=5, print_summary=False) as timer:
        for step in timer.wrap(range(9)):
            if step == 5:
                session, watch = timer._adapter.run.session, timer._adapter.run._hang_watch
                held = session.recorder = watch._standstills._recorder = HeldDriver(
                    session.recorder
                )
                monkeypatch.setattr(torch_internals, "flight_records", held.flight_records)
                (reader := threading.Thread(target=watch._standstills.read_collectives)).start()
                cuda.waits_for_blocking_calls = False
                host(20_000)
                wait_until(lambda: any(Path("run").glob("*.hang.json")))
                held.released.set()
                reader.join()
    assert (held.blocked, len(timer.summary().hangs)) == ([], 1)


def test_autograds_own_thread_counts_too():
    """On a GPU, backward's hooks run on a native thread while the loop's waits in the engine."""

    def hook_that_hangs():
        has_begun.set()
        is_over.get()

    def backward():
        weight = torch.ones((), requires_grad=True)
        weight.register_hook(answers.get)  # It is native, so the loop's stack ends in autograd.
        weight.backward()

    has_begun, answers, is_over = threading.Event(), queue.SimpleQueue(), queue.SimpleQueue()
    (loop := threading.Thread(target=backward)).start()
    _thread.start_new_thread(hook_that_hangs, ())
    has_begun.wait()
    try:
        wait_until(lambda: frames_of_loop(loop.ident)[-1].function == "hook_that_hangs", 20)
        assert "backward" in [frame.function for frame in frames_of_loop(loop.ident)]
    finally:
        answers.put(None)
        is_over.put(None)
        loop.join()


@pytest.mark.slow
def test_each_kind_of_hang_on_three_real_ranks():
    arguments = [sys.executable, BENCHMARK, "--hang-after=2", "--at-once=8", "--exact"]
    job = subprocess.run(arguments, capture_output=True, text=True)
    assert "16 of 16 right" in job.stdout, job.stdout + job.stderr
