"""A private name that a release removes turns off only what needs it, with one warning."""

import ast
import multiprocessing
import re
import warnings
from pathlib import Path

import pytest
import torch
from pytorch_lightning.callbacks import RichProgressBar
from torch.utils.data import DataLoader

from faults import AMONG_RANKS, PROBES, remove_name
from jobs import Loader, Model, fit, ms, timer_warnings
from lightning_cudatime import CudaIterationTimer
from lightning_cudatime.probes import actions, of_torch, removed
from lightning_cudatime.probes.actions import Activity

ON_OTHER_THREADS = {"_current_graph_task_id"}
OF_WORKERS = [name for name, use in removed.NEEDED_FOR.items() if use.startswith("the check on")]


def test_each_private_name_has_its_consequence():
    trees = [ast.parse(Path(module.__file__).read_text()) for module in PROBES]
    nodes = [node for tree in trees for node in ast.walk(tree)]
    names = {node.attr for node in nodes if isinstance(node, ast.Attribute)}
    names |= {node.value for node in nodes if isinstance(node, ast.Constant)}
    private = {name for name in names if re.fullmatch(r"_[A-Za-z]\w*|skip_code", str(name))}
    # The first is torch's whole core, and the second has a public twin.
    assert private - {"_C", "_cuda_getCurrentRawStream"} == removed.NEEDED_FOR.keys()


class UsesAll(Model):
    flops_per_batch = 1

    def __init__(self):
        super().__init__()
        self.automatic_optimization = False

    def training_step(self, batch, batch_idx):
        self.manual_backward(super().training_step(batch, batch_idx))
        self.optimizers().step()


@pytest.mark.parametrize(
    "name", sorted(removed.NEEDED_FOR.keys() - {*AMONG_RANKS} - ON_OTHER_THREADS)
)
def test_timing_goes_on(cpu, monkeypatch, name):
    remove_name(monkeypatch, name)
    monkeypatch.setattr(multiprocessing, "parent_process", lambda: name == "_run_stage")
    callbacks = [CudaIterationTimer(), *[RichProgressBar()] * (name == "_stop_progress")]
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
            enable_progress_bar=len(callbacks) > 1,
        )
    (message,) = timer_warnings(record)
    assert f"has no {name}_gone. Timing goes on without {removed.NEEDED_FOR[name]}" in message
    assert logger.values("train/iter_time_sum") == [ms(80)] * 2
    assert logger.series("train/iter_time_step") == [(step, ms(10)) for step in (3, 7, 11, 15)]
    assert callbacks[0].summary().stages["validation"].phases["iter_time"].sum == ms(30)


def test_regions_on_other_threads_are_left_out(monkeypatch):
    remove_name(monkeypatch, "_current_graph_task_id")
    with pytest.warns(RuntimeWarning, match="without regions inside") as record:
        assert (of_torch.is_in_backward(), of_torch.is_in_backward()) == (False, False)
    assert len(record) == 1


@pytest.mark.parametrize(
    ("activity", "says"),
    [
        (Activity.FETCH, "of the fetch under"),
        (Activity.TRANSFER, "of the transfer under"),
        (Activity.STEP, "of the step under"),
        (Activity.TRAINING_LOOP, "was not told of"),
    ],
)
def test_profiler_action_with_a_new_name(cpu, monkeypatch, activity, says):
    monkeypatch.setitem(actions._ACTIONS, activity, "another name")
    with pytest.warns(RuntimeWarning, match=says) as record:
        logged = fit(Model(10), Loader(3, fetch_ms=1), max_epochs=2).last
    assert len(timer_warnings(record)) == 1
    if activity == Activity.TRAINING_LOOP:
        assert logged["train/dropped"] == 3
    else:
        assert logged["train/iter_time_sum"] == ms(33)
