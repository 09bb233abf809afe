"""Plants hangs in jobs of three real ranks, and says how soon and how well each is named.

Each rank has a run folder of its own. Once a hang has been printed, the job is killed, and the
finding must be in the folder of a rank that has only waited. It exits with 1 if any is wrong or
late.
"""

import argparse
import ctypes
import multiprocessing
import os
import signal
import socket
import sys
import tempfile
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from math import inf
from pathlib import Path
from typing import Any, NamedTuple

import psutil
import pytorch_lightning as pl
import torch
import torch._dynamo  # Once, and not in each rank
from torch.utils.data import DataLoader, Dataset

import planted
from lightning_cudatime import CudaIterationTimer, Finding, load
from lightning_cudatime.analysis import hangs as analysis
from lightning_cudatime.distributed import roll_call

RANKS, BATCHES, STEP = 3, 8, 5
MOST_DELAY = 10.0


class Case(NamedTuple):
    rank: int | None  # The culprit
    says: str | None  # None where there is no hang
    at_fault: int = 1


CASES = {
    "a loader that blocks": Case(1, "`read_shard` (hangs.py:"),
    "a worker that blocks": Case(1, "`read_shard` (hangs.py:"),
    "a deadlock in a callback": Case(1, "`deadlock` (hangs.py:"),
    "a deadlock on rank 0": Case(0, "`deadlock` (hangs.py:", at_fault=0),
    "a deadlock on all ranks": Case(None, "All 3 ranks stopped at step 5 in `deadlock`"),
    "sync_dist on one rank": Case(1, "`Job.training_step` (hangs.py:"),
    "a barrier on one rank": Case(1, "in barrier, called from `Job.on_train_batch_end`"),
    "fewer batches": Case(1, "fewer batches"),
    "a checkpoint on rank 0 only": Case(0, "`Job.on_train_batch_end` (hangs.py:", at_fault=0),
    "a skipped backward": Case(1, "skipped backward"),
    "in the first step": Case(1, "at step 0 in `deadlock`"),
    "in validation": Case(1, "in validation at step 7 in `deadlock`"),
    "between epochs": Case(1, "between loops at step 8 in `deadlock`"),
    "a stopped process": Case(1, "Rank 1 has fallen silent"),
    "a stopped rank 0, with its store": Case(0, "Rank 0 has fallen silent", at_fault=0),
    "native code with the GIL": Case(1, "silent, last heard at step 5 in other_time"),
    "a slow first step": Case(None, None),
    "a long validation": Case(None, None),
    "a long checkpoint": Case(None, None, at_fault=0),
}


def note_the_time() -> None:
    Path("stuck").touch()


def deadlock() -> None:
    note_the_time()
    with (lock := threading.Lock()), lock:
        pass


def read_shard() -> None:
    note_the_time()
    os.read(os.pipe()[0], 1)


def hold_the_gil() -> None:
    note_the_time()
    ctypes.PyDLL(None).sleep(1000)


def wait_until_heard(rank: int) -> None:
    """Until the rank has left this place in the store, which takes up to a tick."""
    (heard := Path(f"heard-{rank}")).unlink(missing_ok=True)
    for _ in range(2):  # The first may be of a look that came before.
        while not heard.exists():
            time.sleep(0.05)
        heard.unlink()


def listen_to_the_roll_call(case: Case, *, is_exact: bool) -> None:
    """If `is_exact`, no verdict rests on how fast the ranks start, or the sound ones answer."""
    answer, patience = roll_call.RollCall._answer, analysis.patience

    def answer_and_note(roll: roll_call.RollCall, *arguments: Any) -> None:
        answer(roll, *arguments)
        Path(f"heard-{roll._rank}").touch()

    roll_call.RollCall._answer = answer_and_note
    if is_exact:
        analysis.patience = lambda *given: patience(*given) if Path("stuck").exists() else inf
        roll_call._SECONDS_TO_SPARE = 8 if "silent" in case.says else 1000


class Shards(Dataset[torch.Tensor]):
    def __init__(self, length: int, blocks: bool) -> None:
        self.length, self.blocks = length, blocks

    def __len__(self) -> int:
        return self.length

    def __getitem__(self, index: int) -> torch.Tensor:
        if self.blocks and index == STEP:
            read_shard()
        return torch.ones(4)


class Slow:
    """It takes so long to save."""

    def __init__(self, seconds: float) -> None:
        self.seconds = seconds

    def __reduce__(self) -> tuple[Any, ...]:
        time.sleep(self.seconds)
        return int, ()


class Job(pl.LightningModule):
    def __init__(self, case: str, hang_after: float) -> None:
        super().__init__()
        self.case, self.hang_after, self.layer = case, hang_after, torch.nn.Linear(4, 1)
        self.automatic_optimization = case != "a skipped backward"

    def has(self, *cases: str) -> bool:
        return self.case in cases and self.global_rank == CASES[self.case].at_fault

    def train_dataloader(self) -> DataLoader[torch.Tensor]:
        shards = Shards(
            STEP if self.has("fewer batches") else BATCHES,
            self.has("a loader that blocks", "a worker that blocks"),
        )
        return DataLoader(shards, num_workers=int(self.has("a worker that blocks")))

    def val_dataloader(self) -> DataLoader[torch.Tensor] | list[None]:
        return DataLoader(Shards(6, blocks=False)) if "validation" in self.case else []

    def training_step(self, batch: torch.Tensor, batch_idx: int) -> torch.Tensor | None:
        loss = self.layer(batch).sum()
        if self.global_step == 0 and self.has("in the first step"):
            deadlock()
        if self.global_step == 0 and self.has("a slow first step"):
            time.sleep(self.hang_after + 2)
        if batch_idx == STEP and self.has("sync_dist on one rank"):
            note_the_time()
            self.log("loss", loss, sync_dist=True)
        if self.automatic_optimization:
            return loss
        if batch_idx == STEP and self.has("a skipped backward"):
            return note_the_time()
        self.manual_backward(loss)
        self.optimizers().step()
        return None

    def on_train_batch_end(self, outputs: Any, batch: Any, batch_idx: int) -> None:
        if self.trainer.is_last_batch and self.has("fewer batches"):
            note_the_time()
        if batch_idx != STEP:
            return
        if self.has("a deadlock in a callback", "a deadlock on rank 0") or "all ranks" in self.case:
            deadlock()
        if self.has("a barrier on one rank"):
            note_the_time()
            torch.distributed.barrier()
        if self.has("a checkpoint on rank 0 only"):
            note_the_time()
            self.trainer.save_checkpoint("last.ckpt")
        if self.has("a stopped process", "a stopped rank 0, with its store"):
            wait_until_heard(self.global_rank)
            note_the_time()
            os.kill(os.getpid(), signal.SIGSTOP)
        if self.has("native code with the GIL"):
            wait_until_heard(self.global_rank)
            hold_the_gil()
        if self.case == "a long checkpoint" and self.current_epoch == 0:
            self.trainer.save_checkpoint("last.ckpt")

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        checkpoint["slow"] = Slow((self.hang_after + 2) * self.has("a long checkpoint"))

    def validation_step(self, batch: torch.Tensor, batch_idx: int) -> None:
        if batch_idx == 3 and self.has("in validation"):
            deadlock()
        if self.has("a long validation") and self.current_epoch == 0:
            time.sleep(self.hang_after / 2)

    def on_train_epoch_end(self) -> None:
        if self.has("between epochs"):
            deadlock()

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.SGD(self.parameters(), lr=0.01)


def train(case: str, rank: int, port: int, folder: Path, hang_after: float, is_exact: bool) -> None:
    os.chdir(folder)
    listen_to_the_roll_call(CASES[case], is_exact=is_exact)
    os.dup2(os.open(f"stderr-{rank}", os.O_WRONLY | os.O_CREAT), 2)
    sys.stderr = os.fdopen(2, "w")
    place = {"RANK": rank, "LOCAL_RANK": rank, "GROUP_RANK": 0, "TORCHELASTIC_RUN_ID": "hangs"}
    place |= {"WORLD_SIZE": RANKS, "LOCAL_WORLD_SIZE": RANKS, "MASTER_PORT": port}
    os.environ.update({name: str(it) for name, it in place.items()}, MASTER_ADDR="127.0.0.1")
    timer = CudaIterationTimer(dirpath=f"run-{rank}", hang_after=hang_after, print_summary=False)
    quiet = ("enable_checkpointing", "enable_model_summary", "enable_progress_bar", "logger")
    pl.Trainer(
        accelerator="cpu",
        strategy="ddp",
        devices=RANKS,
        max_epochs=2,
        callbacks=[timer],
        use_distributed_sampler=False,
        num_sanity_val_steps=0,
        **dict.fromkeys(quiet, False),
    ).fit(Job(case, hang_after))


class Outcome(NamedTuple):
    printed: str  # By all ranks
    delay: float | None  # From the end of hang_after to the printing
    finding: Finding | None  # In the report, once the job has been killed
    has_finished: bool

    def is_right(self, case: Case) -> bool:
        if not case.says:
            return self.has_finished and not self.finding and "the job hangs" not in self.printed
        finding, is_printed = self.finding, self.printed.count("the job hangs") == 1
        is_named = bool(finding and finding.rank == case.rank and case.says in finding.message)
        return is_named and is_printed and case.says in self.printed


class Run:
    def __init__(self, case: str, folder: Path, hang_after: float, is_exact: bool) -> None:
        self.case, self.folder, self.hang_after = case, folder, hang_after
        folder.mkdir()
        self._port = socket.socket()  # It stays bound, or a job beside this one could be given it.
        self._port.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        self._port.bind(("127.0.0.1", 0))
        port = self._port.getsockname()[1]
        start: Callable[..., Any] = multiprocessing.get_context("fork").Process
        self.ranks = [
            start(target=train, args=(case, it, port, folder, hang_after, is_exact))
            for it in range(RANKS)
        ]
        for rank in self.ranks:
            rank.start()

    def outcome(self, deadline: float) -> Outcome:
        while time.monotonic() < deadline and self._is_alive() and not self._finding():
            time.sleep(0.2)
        while time.monotonic() < deadline and self._is_alive() and not self._alarms():
            time.sleep(0.2)
        has_finished = all(rank.exitcode == 0 for rank in self.ranks)
        alarms, stuck = self._alarms(), self.folder / "stuck"
        delay = (
            alarms[0].stat().st_mtime - stuck.stat().st_mtime - self.hang_after
            if alarms and stuck.exists()
            else None
        )
        self._kill()
        printed = " ".join(it.read_text() for it in sorted(self.folder.glob("stderr-*")))
        return Outcome(" ".join(printed.split()), delay, self._finding(), has_finished)

    def _is_alive(self) -> bool:
        return any(rank.is_alive() for rank in self.ranks)

    def _alarms(self) -> list[Path]:
        return [it for it in self.folder.glob("stderr-*") if "the job hangs" in it.read_text()]

    def _finding(self) -> Finding | None:
        with suppress(OSError, ValueError):
            findings = load(self.folder / f"run-{0 if CASES[self.case].at_fault else 1}").findings
            return next((it for it in findings if it.kind == "hang"), None)
        return None

    def _kill(self) -> None:
        for rank in self.ranks:
            with suppress(psutil.Error):
                family = (
                    psutil.Process(rank.pid).children(recursive=True) if rank.is_alive() else []
                )
                rank.kill()
                for process in family:
                    process.kill()
            rank.join()
        self._port.close()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", default="", metavar="TEXT", help="in a case's name")
    parser.add_argument("--hang-after", type=float, default=5.0, metavar="SECONDS")
    parser.add_argument("--at-once", type=int, default=1, metavar="N", help="jobs side by side")
    parser.add_argument("--exact", action="store_true", help="only the hangs' verdicts, for a test")
    parser.add_argument("--explain", action="store_true", help="print each finding's message")
    arguments, are_right, delays = parser.parse_args(), [], [0.0]
    planted.quieten()
    torch.set_num_threads(1)
    names = [name for name in CASES if arguments.only in name]
    if arguments.exact:  # Whether a slow job raises no alarm is a matter of time.
        names = [name for name in names if CASES[name].says]
    with tempfile.TemporaryDirectory() as scratch:
        for first in range(0, len(names), arguments.at_once):
            batch = names[first : first + arguments.at_once]
            runs = [
                Run(name, Path(scratch, name), arguments.hang_after, arguments.exact)
                for name in batch
            ]
            deadline = time.monotonic() + 4 * arguments.hang_after + 150
            for run in runs:
                outcome = run.outcome(deadline)
                are_right.append(is_right := outcome.is_right(CASES[run.case]))
                delay = "" if outcome.delay is None else f"{outcome.delay:+6.1f} s"
                delays.append(outcome.delay or 0.0)
                print(f"{run.case:<36}{'right' if is_right else 'WRONG'} {delay}", flush=True)
                if outcome.finding and (arguments.explain or not is_right):
                    print(f"    {outcome.finding.message}")
                if not is_right:
                    print(f"    Printed: {outcome.printed[-900:]}")
    print(f"{sum(are_right)} of {len(are_right)} right")
    print(f"The latest came {max(delays):.1f} s after hang_after")
    sys.exit(not all(are_right) or (max(delays) > MOST_DELAY and not arguments.exact))


if __name__ == "__main__":
    main()
