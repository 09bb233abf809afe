"""The share of the time in which the loop has waited for a free core."""

import time
from pathlib import Path
from threading import get_native_id

import pytest

from jobs import Loader, Model, hooks, summarize
from lightning_cudatime.measure import cores
from lightning_cudatime.measure.clocks import RECENT_NANOSECONDS
from simulator.virtual_time import host


@pytest.fixture
def has_waited(cpu, monkeypatch):
    """Linux's fields are the time on a core, the time without one, and the number of turns."""
    monkeypatch.setattr(cores, "monotonic_ns", cpu.now)
    file = cores._THREADS / str(get_native_id()) / "schedstat"
    file.parent.mkdir(parents=True)
    return lambda ms: file.write_text(f"987654321 {round(ms * 1e6)} 55\n")


def core_wait_of(summary):
    return summary.ranks[0].stages["train"].steady.core_wait


def test_wait_reaches_the_summary(has_waited):
    has_waited(500)
    waits = hooks(on_train_batch_end=lambda trainer: has_waited(500 + 3 * trainer.global_step))
    assert core_wait_of(summarize(Model(10), Loader(20), callbacks=[waits])) == pytest.approx(0.3)


def test_recent_share_forgets_an_early_wait(has_waited):
    has_waited(0)
    wait, span = cores.CoreWait(), 2e-6 * RECENT_NANOSECONDS
    host(span)
    has_waited(span / 2)
    assert wait.shares() == (0.5, 0.5)
    host(span)
    assert wait.shares() == (0.25, 0)


def test_real_wait_stays_out_of_virtual_time(either_clock):
    assert core_wait_of(summarize(Model(10), Loader(20))) is None


@pytest.mark.skipif(not Path("/proc/self/schedstat").exists(), reason="needs Linux's statistics")
def test_linux_tells_the_wait():
    wait = cores.CoreWait()
    time.sleep(0.01)
    assert None not in wait.shares()
