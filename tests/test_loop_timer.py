"""The timer in loops of the user's own, on one rank."""

import copy
import gc
import pickle
import re
import subprocess
import sys
import threading
import weakref
from contextlib import suppress
from functools import partial
from itertools import cycle, islice

import pytest
import torch
from lightning_fabric.utilities import throughput
from torch._dynamo.testing import CompileCounter
from torch.utils.data import DataLoader

import loops
from jobs import Loader, MemoryLogger, Stream, WholeStep, fit, ms, readable, timer_warnings
from lightning_cudatime import CudaIterationTimer, LoopTimer, load, region
from lightning_cudatime.reports.page.style import parts_of
from lightning_cudatime.timer import _device_of
from saved_runs import command
from simulator.virtual_time import gpu, host, sync


@pytest.fixture
def model():
    return torch.nn.Linear(4, 1)


@pytest.fixture
def timer(either_clock, model):
    with LoopTimer(model, dirpath="run") as timer:
        yield timer


@pytest.fixture
def step(timer, model):
    return partial(loops.step, timer, model, loops.sgd(model))


def test_same_figures_as_under_a_trainer(cpu, model):
    class Transfers(WholeStep):
        def transfer_batch_to_device(self, batch, device, dataloader_idx):
            gpu(2)
            return batch

        def on_train_batch_end(self, *_):
            gpu(1)

    reductions = ("mean", "sum", "max", "p50")
    callback = CudaIterationTimer(on_step=False, reduce_fx=reductions)
    logged = fit(Transfers([10, 30, 10]), Loader(3, fetch_ms=3), callbacks=[callback]).last
    with LoopTimer(model, reduce_fx=reductions) as timer:
        for batch, forward_ms in zip(timer.wrap(Loader(3, fetch_ms=3)), [10, 30, 10], strict=True):
            loops.step(timer, model, loops.sgd(model), batch, forward_ms)
        assert timer.finish_epoch() | {"epoch": 0, "train/time_remaining": 0} == logged
    assert logged["train/iter_time_sum"] == ms(143)


def test_gpu_hides_the_loader_and_is_not_waited_for(cuda, model):
    cuda.driver.sim_set_queue_depth(10**6)
    with LoopTimer(model) as timer:
        for batch in timer.wrap(Loader(100, fetch_ms=6)):
            loops.step(timer, model, loops.sgd(model), batch)
        assert (cuda.now(), cuda.count("waits")) == (100 * 6_000_000, 0)
        times = timer.finish_epoch()
    assert (times["train/data_time_sum"], times["train/compute_time"]) == (ms(6), ms(35))
    assert (timer.summary().clock, cuda.count("live events")) == ("cuda", 0)


def test_epochs_stages_and_the_run_folder(timer, step, capsys):
    training, validation = timer.wrap(Loader(12, start_ms=100)), timer.wrap(Stream(2), "validation")
    for _ in range(2):
        for batch in training:
            with region("all"):
                step(batch)
        for _ in validation:
            with timer.phase("forward"):
                gpu(4)
        sync()
        host(500)
        times = timer.finish_epoch()
        assert (times["train/iterations"], times["validation/iterations"]) == (12, 2)
        assert times["train/iter_time"] == times["train/region/all"] == ms(38)
        assert times["validation/compute_time"] == ms(4)
        assert "validation/forward_time" not in times
    assert timer.finish_epoch() == {}
    timer.close()

    run = load("run")
    assert run == readable(timer.summary())
    assert (run.method, run.run["startup"], run.run["other"]) == ("loop", ms(100), ms(1100))
    assert run.stages["train"].loader_start.outside_iterations == ms(200)
    assert run.stages["train"].throughput.samples_per_second == pytest.approx(2 / 0.038)
    assert run.series["step"][:24] == list(range(24))
    assert capsys.readouterr().out.count("train, 24 iterations") == 1
    assert command("report", "run", "--html", "page.html").status == 0
    assert command("trace", "run", "-o", "trace.json").status == 0


def test_loop_without_blocks_is_all_step(timer):
    for _ in timer.wrap(Loader(3, fetch_ms=2)):
        gpu(10)
        sync()
    times = timer.finish_epoch()
    assert (times["train/data_time"], times["train/compute_time"]) == (ms(2), ms(10))


@pytest.mark.parametrize("comes_first", [False, True])
def test_validation_in_mid_epoch_is_in_no_training_iteration(timer, step, comes_first):
    def validate(index):
        for _ in timer.wrap(Loader(2 * (index == 2)), "validation"):
            gpu(500)

    for index, batch in enumerate(timer.wrap(Loader(4))):
        if comes_first:
            validate(index)
        step(batch)
        if not comes_first:
            validate(index)
    times = timer.finish_epoch()
    assert (times["train/iterations"], times["train/iter_time"]) == (4, ms(38))
    assert times["validation/iter_time_sum"] == ms(1000)


@pytest.mark.parametrize("comes_first", [False, True])
def test_break_ends_the_last_iteration(timer, step, comes_first):
    for index, batch in enumerate(timer.wrap(Stream(None))):
        if comes_first and index == 3:
            break
        step(batch)
        if not comes_first and index == 2:
            break
    gpu(900)
    times = timer.finish_epoch()
    assert (times["train/iterations"], times["train/iter_time"]) == (3, ms(38))


def test_endless_stream_that_is_read_by_hand(timer, step):
    batches = iter(timer.wrap(Stream(None)))
    for _ in range(2):
        for _ in range(5):
            step(next(batches))
        times = timer.finish_epoch()
        assert (times["train/iterations"], times["train/iter_time"]) == (5, ms(38))
        gpu(900)


def test_blocks_nest_and_do_nothing_outside_an_iteration(timer):
    with timer.phase("transfer"):
        for _ in timer.wrap(Loader(2)):
            with timer.phase("forward"):
                gpu(1)
                with timer.phase("augment"):
                    gpu(2)
                gpu(4)
    times = timer.finish_epoch()
    assert (times["train/forward_time"], times["train/augment_time"]) == (ms(5), ms(2))
    assert "train/transfer_time" not in times


@pytest.mark.parametrize(("error", "prints"), [(MemoryError, False), (KeyboardInterrupt, True)])
def test_exception_leaves_the_finished_iterations(cpu, model, capsys, error, prints):
    with suppress(error), LoopTimer(model, dirpath="run") as timer:
        for index, _ in enumerate(timer.wrap(Loader(9))):
            with timer.phase("forward"):
                gpu(10)
                if index == 3:
                    raise error
    assert (load("run").status, load("run").stages["train"].iterations) == ("interrupted", 3)
    assert ("train, 3 iterations" in capsys.readouterr().out) == prints


def test_loader_goes_on_after_an_exception(timer):
    batches = iter(timer.wrap(map(lambda number: 6 // number, [1, 0, 2, 3])))  # noqa: C417
    assert next(batches) == 6
    with pytest.raises(ZeroDivisionError):
        next(batches)
    assert (list(batches), timer.finish_epoch()["train/iterations"]) == ([3, 2], 3)


def test_zipped_loaders_share_their_iterations(cpu, model):
    with LoopTimer(model) as timer:
        for batch, _ in zip(timer.wrap(Loader(5, 50)), timer.wrap(Loader(4, 1)), strict=False):
            loops.step(timer, model, loops.sgd(model), batch)
        times = timer.finish_epoch()
    assert (times["train/iterations"], times["train/data_time"]) == (4, ms(51))


def test_look_at_one_batch_is_no_iteration(timer, step):
    next(iter(loader := timer.wrap(Loader(4))))
    for batch in loader:
        step(batch)
    assert timer.finish_epoch()["train/iter_time"] == ms(38)


@pytest.mark.parametrize("block", ["transfer", "optimizer"])
def test_passes_without_a_block_are_still_the_step(timer, block):
    for _ in timer.wrap(Loader(30)):
        gpu(30)
        with timer.phase(block):
            gpu(1)
    times = timer.finish_epoch()
    assert times["train/compute_time"] == ms(30 + (block == "optimizer"))
    means = {name: it.mean for name, it in timer.summary().stages["train"].phases.items()}
    assert sum(parts_of(means).values()) == ms(31)  # As the page draws it
    assert "overhead_bound" not in [finding.kind for finding in timer.summary().findings]


@pytest.mark.parametrize(
    "batches",
    [lambda it: islice(cycle(it), 9), lambda it: (next(iter(it)) for _ in range(3))],
    ids=["cycle", "next(iter())"],
)
def test_steps_outside_the_iterations_are_told_of(timer, step, batches):
    with pytest.warns(RuntimeWarning, match="outside the iterations of a wrapped") as record:
        list(map(step, batches(timer.wrap(Loader(3)))))
    assert len(timer_warnings(record)) == 1


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda it: pickle.loads(pickle.dumps(it))])
def test_copies_only_pass_batches_on(timer, duplicate):
    other, loader = duplicate((timer, timer.wrap([1, 2])))
    with other.phase("backward"):
        assert list(other.wrap(loader)) == [1, 2]
    assert other.finish_epoch() == timer.finish_epoch() == {}


def test_loaders_exception_reaches_the_loop(timer):
    with pytest.raises(ZeroDivisionError):
        list(timer.wrap(1 / number for number in (1, 1, 0)))
    assert timer.finish_epoch()["train/iterations"] == 2


def test_timer_that_is_never_closed_is_saved_at_exit():
    script = "import sys, torch, lightning_cudatime as lc\n"
    script += "timer = lc.LoopTimer(torch.nn.Linear(1, 1), dirpath='run')\n"
    script += "list(timer.wrap(range(7)))\n"
    script += "assert not [name for name in sys.modules if name.startswith('pytorch_lightning')]"
    subprocess.run([sys.executable, "-c", script], check=True)
    assert (load("run").status, load("run").stages["train"].iterations) == ("finished", 7)


def test_wrapped_loader_is_like_the_loader(timer):
    loader = DataLoader(range(20), batch_size=4, shuffle=True)

    def batches(of):
        torch.manual_seed(0)
        iterator = iter(of)
        return torch.rand(1).tolist(), [batch.tolist() for batch in iterator]

    wrapped = timer.wrap(loader)
    assert (len(wrapped), wrapped.sampler, batches(wrapped)) == (5, loader.sampler, batches(loader))
    wrapped.collate_fn = torch.tensor
    assert (loader.collate_fn, len(iter(wrapped))) == (torch.tensor, 5)
    assert list(timer.wrap(iter("ab"))) == ["a", "b"]
    timer.close()
    assert batches(wrapped) == batches(loader)


def test_loader_that_another_thread_reads_is_not_timed(timer):
    read = []
    reader = threading.Thread(target=lambda: read.extend(timer.wrap(range(3))))
    with pytest.warns(RuntimeWarning, match="another thread") as record:
        reader.start(), reader.join()
    assert (read, timer.finish_epoch(), len(timer_warnings(record))) == ([0, 1, 2], {}, 1)


def test_blocks_break_no_graph(timer, model):
    def forward(batch):
        with timer.phase("forward"):
            return model(batch).sin()

    torch.compiler.reset()
    compiled = torch.compile(forward, backend=(backend := CompileCounter()), fullgraph=True)
    for batch in timer.wrap(Loader(3)):
        compiled(batch)
    assert (backend.frame_count, timer.finish_epoch()["train/iterations"]) == (1, 3)


@pytest.mark.parametrize(
    ("fetch_ms", "extra_ms", "validations", "kind", "says"),
    [
        (40, 0, 0, "input_bound", "num_workers="),
        (0, 40, 0, "overhead_bound", "The code outside the phase blocks takes"),
        (0, 0, 40, "evaluation_bound", "Validate on fewer batches"),
        (0, 0, 0, "compute_bound", "Nothing large was found"),
    ],
)
def test_findings_speak_of_no_trainer(cpu, model, fetch_ms, extra_ms, validations, kind, says):
    with LoopTimer(model) as timer:
        for batch in timer.wrap(Loader(40, fetch_ms)):
            loops.step(timer, model, loops.sgd(model), batch, forward_ms=60)
            host(extra_ms)
        for _ in timer.wrap(Loader(validations), "validation"):
            gpu(100)
    first = timer.summary().findings[0]
    assert (first.kind, says in first.message) == (kind, True)
    assert "Trainer" not in first.message
    assert "Lightning" not in first.message


@pytest.mark.parametrize(
    ("mistake", "error", "says"),
    [
        (lambda timer: LoopTimer("cuda"), TypeError, "model must be a torch.nn.Module, not 'cuda'"),
        (lambda timer: LoopTimer(torch.nn.ReLU()), ValueError, "pass device="),
        (lambda timer: LoopTimer(torch.nn.ReLU(), device="gpu"), ValueError, "'gpu' names no"),
        (lambda timer: LoopTimer(torch.nn.Linear(1, 1), reduce_fx="avg"), ValueError, "not 'avg'"),
        (lambda timer: timer.wrap(3), TypeError, "iterable, not 3"),
        (lambda timer: timer.wrap([], "val"), ValueError, "'validation'.*'val' is none"),
        (lambda timer: timer.phase("loss"), ValueError, "'forward'.*'loss' is none"),
    ],
)
def test_bad_arguments(cpu, model, mistake, error, says):
    with LoopTimer(model) as timer, pytest.raises(error, match=says):
        mistake(timer)


def test_timer_before_the_process_group(cpu, model, monkeypatch):
    monkeypatch.setenv("WORLD_SIZE", "2")
    with pytest.warns(RuntimeWarning, match="no process group yet"):
        LoopTimer(model).close()


@pytest.mark.parametrize(
    ("backend", "config", "has_started_cuda", "device"),
    [
        ("nccl", "cuda:nccl", False, "cuda:3"),
        ("cpu:gloo,cuda:nccl", "cpu:gloo,cuda:nccl", True, "cuda:3"),
        ("undefined", "cuda:nccl", True, "cuda:3"),
        ("undefined", "cpu:gloo,cuda:nccl", False, "cpu"),
        ("gloo", "cpu:gloo,cuda:gloo", True, "cpu"),
    ],
)
def test_weights_that_are_offloaded_under_nccl_are_timed_on_the_gpu(
    monkeypatch, backend, config, has_started_cuda, device
):
    monkeypatch.setattr(torch.distributed, "is_initialized", lambda: True)
    monkeypatch.setattr(torch.distributed, "get_backend", lambda _: backend)
    monkeypatch.setattr(torch.distributed, "get_backend_config", lambda _: config)
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: has_started_cuda)
    monkeypatch.setattr(torch.cuda, "current_device", lambda: 3)
    assert _device_of(torch.nn.Linear(1, 1), None, None) == torch.device(device)


def test_rows_are_means_since_the_row_before(either_clock, model):
    logger = MemoryLogger()
    with LoopTimer(model, log_fn=logger.log_metrics, log_every_n_steps=2) as timer:
        for _ in range(2):
            for batch, forward_ms in zip(timer.wrap(Loader(3)), [10, 30, 70], strict=True):
                loops.step(timer, model, loops.sgd(model), batch, forward_ms)
            timer.finish_epoch()
    expected = [(1, ms(20)), (2, ms(70)), (3, ms(10)), (5, ms(50))]
    assert logger.series("train/forward_time_step") == expected


def test_log_fn_that_fails_costs_only_the_rows(cpu, model):
    timer = LoopTimer(model, log_fn=lambda row, step: 1 / 0, log_every_n_steps=1)
    with pytest.warns(RuntimeWarning, match="log_fn failed") as record, timer:
        list(timer.wrap(Loader(4, fetch_ms=60)))
    assert (len(timer_warnings(record)), timer.summary().stages["train"].iterations) == (1, 4)


@pytest.mark.parametrize(("peak", "mfu"), [(1e6, 0.1), (torch.bfloat16, 0.05), (None, None)])
def test_mfu(cpu, model, monkeypatch, peak, mfu):
    monkeypatch.setattr(
        throughput, "get_available_flops", lambda _, dtype: {torch.bfloat16: 2e6}[dtype]
    )
    model.flops_per_batch = 3800
    with LoopTimer(model, peak_flops=peak) as timer:
        for batch in timer.wrap(Loader(3)):
            loops.step(timer, model, loops.sgd(model), batch)
    assert timer.summary().stages["train"].throughput.mfu == pytest.approx(mfu)


@pytest.mark.parametrize(
    ("argument", "value", "error"),
    [
        ("log_fn", "wandb", TypeError),
        ("log_every_n_steps", 0.5, TypeError),
        ("log_every_n_steps", 0, ValueError),
        ("peak_flops", "bf16", TypeError),
        ("peak_flops", float("nan"), ValueError),
        ("process_group", [0, 1], TypeError),
    ],
)
def test_bad_option_is_named_and_quoted(model, argument, value, error):
    with pytest.raises(error, match=f"{argument} must .* not {re.escape(repr(value))}"):
        LoopTimer(model, **{argument: value})


def test_kept_timer_and_loader_let_the_model_go(cpu):
    model = torch.nn.Linear(4, 1)
    with LoopTimer(model, dirpath="run") as timer:
        for batch in (loader := timer.wrap(Loader(2))):
            loops.step(timer, model, loops.sgd(model), batch)
    left = weakref.ref(model)
    del model
    gc.collect()
    assert (left(), len(list(loader)), timer.summary().status) == (None, 2, "finished")
