"""A private name that a release removes turns off only what needs it, with one warning."""

import ast
import multiprocessing
import re
import warnings

import pytest
import torch
from torch.utils.data import DataLoader

from faults import AMONG_RANKS, PACKAGE, remove_name
from jobs import Loader, Model, fit, ms, summarize, timer_warnings
from lightning_cudatime import CudaIterationTimer
from lightning_cudatime.integrations.lightning import actions
from lightning_cudatime.measure import torch_internals
from lightning_cudatime.private_names import NEEDED_FOR

NOT_IN_THIS_JOB = {
    "_current_graph_task_id",
    "_get_sequence_nr",
    "_enable_record_function",
    "_prepare_trace",
}
NOT_IN_THIS_JOB |= {"_val_check_time_interval", "_run_epoch", "_save_checkpoint"}
NOT_IN_THIS_JOB |= {"_evaluate", "_finalize_training"}
OF_WORKERS = [name for name, use in NEEDED_FOR.items() if use.startswith("the check on")]


def test_each_private_name_has_its_consequence():
    nodes = [
        node for file in PACKAGE.rglob("*.py") for node in ast.walk(ast.parse(file.read_text()))
    ]
    attributes = [node for node in nodes if isinstance(node, ast.Attribute)]
    ours = {it.attr for it in attributes if isinstance(it.ctx, ast.Store)}
    ours |= {node.name for node in nodes if isinstance(node, ast.FunctionDef)}
    ours |= {it.id for it in nodes if isinstance(it, ast.Name) and isinstance(it.ctx, ast.Store)}
    names = {it.attr for it in attributes}
    patches = (it for it in nodes if isinstance(it, ast.List | ast.Call))
    arguments = (part for it in patches for part in getattr(it, "args", getattr(it, "elts", [])))
    names |= {it.value for it in arguments if isinstance(it, ast.Constant)}
    ours -= {"_worker_loop", "_prepare_trace"}  # Those that are replaced
    private = {
        name
        for name in names - ours
        if re.fullmatch(r"_[A-Za-z]\w*|skip_code|update_metrics", str(name))
    }
    # torch's whole core, a name with a public twin, and Python's own documented ones
    private -= {"_distributed_c10d"}  # It has the Flight Recorder, which is optional.
    private -= {"_C", "_cuda_getCurrentRawStream", "_fields", "_replace"}
    assert private == NEEDED_FOR.keys()


class UsesAll(Model):
    flops_per_batch = 1

    def __init__(self):
        super().__init__()
        self.automatic_optimization = False

    def training_step(self, batch, batch_idx):
        self.manual_backward(super().training_step(batch, batch_idx))
        self.optimizers().step()


@pytest.mark.parametrize("name", sorted(NEEDED_FOR.keys() - {*AMONG_RANKS} - NOT_IN_THIS_JOB))
def test_timing_goes_on(cpu, monkeypatch, name):
    remove_name(monkeypatch, name)
    monkeypatch.setattr(multiprocessing, "parent_process", lambda: name == "_run_stage")
    callbacks = [CudaIterationTimer()]
    loader = DataLoader(torch.ones(8, 4), num_workers=int(name in OF_WORKERS))
    model = Model() if name == "_should_accumulate" else UsesAll()
    with warnings.catch_warnings(record=True) as record:
        warnings.simplefilter("always")
        logger = fit(
            model,
            *(loader, [Loader(1), Loader(2)]),
            callbacks=callbacks,
            max_epochs=2,
            log_every_n_steps=4,
        )
    (message,) = timer_warnings(record)
    assert f"has no {name}_gone. Timing goes on without {NEEDED_FOR[name]}" in message
    assert logger.values("train/iter_time_sum") == [ms(80)] * 2
    assert logger.series("train/iter_time_step") == [(step, ms(10)) for step in (3, 7, 11, 15)]
    assert callbacks[0].summary().stages["validation"].phases["iter_time"].sum == ms(30)


def test_operations_are_not_counted(monkeypatch):
    remove_name(monkeypatch, "_get_sequence_nr")
    with pytest.warns(RuntimeWarning, match="without counting a function's operations"):
        assert torch_internals.operations_recorded() == 0


def test_trace_is_taken_without_giving_way(cpu, monkeypatch):
    remove_name(monkeypatch, "_prepare_trace")
    with pytest.warns(RuntimeWarning, match="without ending a trace before"):
        summary = summarize(Model(0), Loader(8), timer=CudaIterationTimer(profile=range(2, 4)))
    assert summary.ranks[0].tracing.trace.operators


def test_workers_go_on_recording(monkeypatch):
    remove_name(monkeypatch, "_enable_record_function")
    with pytest.warns(RuntimeWarning, match="without keeping a trace out"):
        torch_internals.stop_recording_operators()


def test_regions_on_other_threads_are_left_out(monkeypatch):
    remove_name(monkeypatch, "_current_graph_task_id")
    with pytest.warns(RuntimeWarning, match="without regions inside") as record:
        assert (torch_internals.is_in_backward(), torch_internals.is_in_backward()) == (
            False,
            False,
        )
    assert len(record) == 1


@pytest.mark.parametrize(
    ("action", "says"),
    [
        ("fetch", "of the fetch under"),
        ("transfer", "of the transfer under"),
        ("step", "of the step under"),
        ("training loop", "was not told of"),
    ],
)
def test_profiler_action_with_a_new_name(cpu, monkeypatch, action, says):
    monkeypatch.setitem(actions.ACTIONS, action, "another name")
    with pytest.warns(RuntimeWarning, match=says) as record:
        logged = fit(Model(10), Loader(3, fetch_ms=1), max_epochs=2).last
    assert len(timer_warnings(record)) == 1
    if action == "training loop":
        assert logged["train/dropped"] == 3
    else:
        assert logged["train/iter_time_sum"] == ms(33)
