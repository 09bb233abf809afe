"""A trace of a job on a real card. Without one, only the taking of it is rehearsed."""

from pathlib import Path

import pytest
import torch
from torch.utils.data import DataLoader

from jobs import Model, summarize
from lightning_cudatime import CudaIterationTimer
from spinning import DEVICE, HAS_CARD, ON_A_CARD_OR_REHEARSED, ON_DEVICE, needs_a_card, pause, spin

pytestmark = ON_A_CARD_OR_REHEARSED


class Reads(Model):
    """The GPU works for 30 ms, and then waits for 15 ms of the host's work."""

    def training_step(self, batch, batch_idx):
        loss = self.layer(batch).square().mean()
        if HAS_CARD:
            spin(30)
            loss.item()  # The sync
            pause(15)
        return loss


def traced(profile):
    torch.manual_seed(0)
    model, timer = Reads(), CudaIterationTimer(dirpath="run", profile=profile)
    loader = DataLoader([torch.ones(2, 4, device=DEVICE)] * 45, batch_size=None)
    return summarize(model, loader, timer=timer, **ON_DEVICE), model.layer.weight.tolist()


def test_trace_has_its_steps_and_leaves_the_weights_alone():
    (summary, weights), (_, untraced) = traced(range(20, 23)), traced(None)
    trace = summary.ranks[0].tracing.trace
    assert [step.number for step in trace.steps] == [20, 21, 22]
    assert (bool(trace.card), weights) == (HAS_CARD, untraced)
    assert list(Path("run").glob("*.pt.trace.json.gz"))


@needs_a_card
def test_sync_is_named_by_its_line_and_the_job_is_as_quick_afterwards():
    summary, _ = traced(range(20, 23))
    trace = summary.ranks[0].tracing.trace
    call, lines = trace.blocking_calls[0], Path(__file__).read_text().splitlines()
    assert (call.call, call.phase) == (".item()", "forward_time")
    assert lines[call.line.line - 1].endswith("# The sync")
    assert trace.usual.compute == pytest.approx(0.030, rel=0.05)
    assert 0.015 <= call.idle <= trace.usual.idle
    assert not [note for note in summary.notes if "slower since" in note]
