"""The run folder has names of code and types of exceptions, and nothing of the job's data."""

import gzip
import threading
from pathlib import Path

import pytest
import torch

from lightning_cudatime import LoopTimer, load
from lightning_cudatime.measure import compiles
from simulator.virtual_time import host


def test_no_value_reaches_a_file(cpu):
    def log(row, step):
        raise ConnectionError("401 for the token SECRET")

    model, is_over = torch.nn.Linear(4, 1), threading.Event()
    step = torch.compile(lambda x, title: model(x) * len(title), backend="eager")
    batches = [(torch.ones(2, 4), f"SECRET {number % 5}") for number in range(20)]
    threading.Thread(target=is_over.wait, name="uploads SECRET").start()

    def train():
        options = {"log_fn": log, "log_every_n_steps": 5, "hang_after": 5}
        with LoopTimer(model, dirpath="run", **options) as timer:
            for number, (x, title) in enumerate(timer.wrap(batches)):
                step(x, title)
                host(9000 if number == 15 else 100)
            raise KeyError("SECRET")

    with pytest.warns(RuntimeWarning, match="the token SECRET"), pytest.raises(KeyError):
        train()
    is_over.set()
    run = load("run")
    assert "On rank 0, log_fn has failed: ConnectionError in `log`" in run.notes
    assert (run.ended_by, run.ranks[0].setup.compiles.reason) == ("KeyError", "a change in `title`")
    assert any(Path("run").glob("*.hang.json"))
    for file in Path("run").iterdir():
        data = gzip.decompress(file.read_bytes()) if file.suffix == ".gz" else file.read_bytes()
        assert b"SECRET" not in data, file


@pytest.mark.parametrize(
    ("reason", "kept"),
    [
        ("0/5: name == 'SECRET 5'  # step(name)", "a change in `name`"),
        (
            "0/1: tensor 'x' size mismatch at index 1. expected 6, actual 7",
            "a size mismatch in `x`",
        ),
        ("0/1: tensor 'L['batch']['SECRET']' dtype mismatch.", "a dtype mismatch in `batch`"),
        ("0/2: len(rows) == 3", "a change in `rows`"),
        ("0/2: self.scale == 0.25", "a change in `self.scale`"),
        ("0/2: KeyError on cache['SECRET']", "a change in `cache`"),
        ("0/2: ___dict_contains('SECRET', cache)", None),
        ("0/2: 'SECRET' in names", None),
        ("GLOBAL_STATE changed: grad_mode", None),
    ],
)
def test_reason_for_a_recompilation_keeps_only_the_variable(reason, kept):
    assert compiles._without_values(reason) == kept
