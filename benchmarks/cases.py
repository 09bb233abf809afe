"""What benchmarks/diagnosis.py plants, the verdict that is right, and the fix."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any

from planted import Delay, Job

Summary = dict[str, Any]

HEALTHY = Job()
RANKS = Job(ranks=3, steps=50)
REAL_WORK = Job(step_ms=0, width=512, depth=4, batch_size=128)
GPU = Job(on_gpu=True, step_ms=45)

PHASE_OF = {
    "loader": "data_time",
    "transfer": "transfer_time",
    "forward": "forward_time",
    "backward": "backward_time",
    "optimizer": "optimizer_time",
    "callback": "other_time",
    "logger": "other_time",
}


@dataclass(frozen=True)
class Case:
    name: str
    job: Job
    kind: str | None = None  # Of the first finding. None if any will do that names no rank.
    rank: int | None = None
    phase: str | None = None
    says: str = ""
    fixed: Job | None = None
    bound: str = ""  # "floor" or "ceiling", if the prediction is only that
    is_live: bool = False  # Judged by what the file held while the job ran
    also: Callable[[Summary], bool] = lambda _: True

    def is_right(self, summary: Summary) -> bool:
        findings = summary["findings"]
        if not findings or any(each["rank"] not in (None, self.rank) for each in findings):
            return False
        first = findings[0]
        return (
            self.kind in (None, first["kind"])
            and self.rank == first["rank"]
            and self.phase in (None, first["phase"])
            and self.says in first["message"]
            and self.also(summary)
        )


def delayed(job: Job, *delays: Delay, **changes: Any) -> Job:
    return replace(job, delays=delays, **changes)


def planted(name: str, delay: Delay, kind: str, base: Job = HEALTHY, **verdict: Any) -> Case:
    """A case whose fix is to take the delay out."""
    return Case(name, delayed(base, delay), kind, fixed=base, **verdict)


def one_process() -> Iterator[Case]:
    loader = delayed(HEALTHY, Delay("loader", 40))
    yield Case("slow loader", loader, "input_bound", fixed=replace(loader, workers=2))
    for workers in (1, 4):
        few = delayed(HEALTHY, Delay("loader", 60 * workers), workers=workers, steps=120)
        enough = replace(few, workers=3 * workers)
        yield Case(f"{workers} slow worker(s)", few, "input_bound", fixed=enough)
    yield planted("slow transfer", Delay("transfer", 20), "transfer_bound", says="GB/s")
    yield planted("slow callback", Delay("callback", 20), "overhead_bound", says="Housekeeping")
    yield planted("slow logger", Delay("logger", 10), "overhead_bound", says="SlowLogger")
    both = delayed(HEALTHY, Delay("loader", 15), Delay("callback", 30))
    only_loader = delayed(HEALTHY, Delay("loader", 15))
    yield Case("slow callback and loader", both, "overhead_bound", fixed=only_loader)
    collects = replace(HEALTHY, collects_every=10)
    yield Case("garbage collections", collects, "stall", says="garbage", fixed=HEALTHY)
    yield planted("a slow shard now and then", Delay("loader", 500, every=25), "stall")


def where_peers_go_wrong() -> Iterator[Case]:
    saves = delayed(HEALTHY, Delay("checkpoint", 300), checkpoint_every=20)
    yield Case("300 ms checkpoints", saves, "stall", says="checkpoint", fixed=HEALTHY)
    restarts = delayed(HEALTHY, Delay("worker start", 500), workers=2, epochs=4, steps=25)
    persists = replace(restarts, persistent_workers=True)
    yield Case("workers restart", restarts, "startup_bound", says="Set persistent_", fixed=persists)
    validates = replace(HEALTHY, steps=20, epochs=3, validation_steps=80)
    yield Case("validation is 57%", validates, "evaluation_bound", says="val_check_interval")
    yield planted("slow first steps", Delay("forward", 500, last_step=2), "startup_bound")
    yield Case(
        "steps under 1 ms",
        replace(HEALTHY, step_ms=0, steps=3000),
        "compute_bound",
        also=lambda summary: summary["stages"]["train"]["iterations"] == 3000,
    )
    yield Case("batch size varies", replace(HEALTHY, varies_batch_size=True), also=_counts_samples)


def _counts_samples(summary: Summary) -> bool:
    train = summary["stages"]["train"]
    samples = train["throughput"]["samples_per_second"] * train["phases"]["iter_time"]["sum"]
    return round(samples) == HEALTHY.steps * HEALTHY.batch_size * 3 // 4


def healthy() -> Iterator[Case]:
    for name, job in {"planted step": HEALTHY, "real step": REAL_WORK}.items():
        yield Case(f"healthy, {name}", job, "compute_bound")
        yield Case(f"healthy, {name}, workers", replace(job, workers=2), "compute_bound")
        for ranks in (2, 3):
            ddp = replace(job, ranks=ranks, batch_norm=ranks == 3)
            yield Case(f"healthy, {name}, {ranks} ranks", ddp)


def healthy_on_a_busy_machine() -> Iterator[Case]:
    """Real work waits for the cores there, and that is the verdict."""
    for case in healthy():
        yield replace(case, kind="contention") if case.kind and not case.job.step_ms else case


def slow_ranks() -> Iterator[Case]:
    for norm in (False, True):
        base = replace(RANKS, batch_norm=norm)
        for index, (place, phase) in enumerate(PHASE_OF.items()):
            rank = 0 if place == "logger" else (index + norm) % 3
            name = f"rank {rank}'s {place}{', BatchNorm' * norm}"
            yield planted(name, Delay(place, 30, rank), "straggler", base, rank=rank, phase=phase)


def other_ranks() -> Iterator[Case]:
    yield planted("slow all-reduce", Delay("all-reduce", 40), "communication_bound", RANKS)
    yield planted("all ranks' loaders", Delay("loader", 30), "input_bound", RANKS)
    turns = Delay("loader", 45, in_turn=True)
    yield planted("turns in the loader", turns, "imbalance", RANKS, phase="data_time")
    uneven, even = Delay("forward", 45, in_turn=True), Delay("forward", 15)
    job, fixed = delayed(RANKS, uneven), delayed(RANKS, even)
    yield Case("turns in forward", job, "imbalance", phase="forward_time", fixed=fixed)

    # These hide the ranks' waits, so a straggler has no prediction to score.
    synced = replace(RANKS, logs_synced=True)
    for place, rank, norm in (("loader", 1, False), ("backward", 1, False), ("loader", 2, True)):
        name = f"rank {rank}'s {place}, sync_dist{', BN' * norm}"
        job = delayed(replace(synced, batch_norm=norm), Delay(place, 30, rank))
        yield Case(name, job, "straggler", rank=rank, phase=PHASE_OF[place])
    job = delayed(synced, Delay("forward", 30, 1))
    yield Case("rank 1's forward, sync_dist", job, says="cannot be told")
    timed = replace(RANKS, has_max_time=True)
    yield planted(
        "rank 0's callback, max_time", Delay("callback", 30, 0), "straggler", timed, rank=0
    )


def endless_epochs() -> Iterator[Case]:
    at_once = delayed(RANKS, Delay("forward", 30, 2), steps=400)
    yield Case("rank 2 slow, named live", at_once, "straggler", 2, "forward_time", is_live=True)
    later = delayed(RANKS, Delay("forward", 30, 2, first_step=1200), steps=1650)
    yield Case("rank 2 turns slow, named live", later, "straggler", 2, "forward_time", is_live=True)


def _doubts_forward(summary: Summary) -> bool:
    return any("no head start in forward_time" in note for note in summary["notes"])


def on_a_gpu() -> Iterator[Case]:
    hidden = delayed(GPU, Delay("loader", 30))
    long_enough = replace(hidden, steps=200)  # For five samples of NVML, at one a second
    yield Case("GPU hides the loader", long_enough, "compute_bound", says="healthy")
    yield Case("GPU hides a callback", delayed(GPU, Delay("callback", 30)), "compute_bound")
    yield Case("sync that costs nothing", replace(GPU, reads_loss_in="callback"), "compute_bound")
    yield planted("loader outlasts the GPU", Delay("loader", 80), "input_bound", GPU)
    syncs = replace(hidden, reads_loss_in="callback")
    yield Case("sync in a callback", syncs, "host_sync", says="Housekeeping", fixed=hidden)
    syncs = delayed(GPU, Delay("loader", 40), steps=170, reads_loss_in="step")
    yield Case("sync in the step", syncs, "input_bound", also=_doubts_forward)
    in_bar = replace(hidden, prog_bar=True)
    yield Case("prog_bar=True", in_bar, "host_sync", says="prog_bar=False", fixed=hidden)
    scaled, unscaled = (replace(hidden, precision=f"{it}-mixed") for it in ("16", "bf16"))
    yield Case("gradient scaler", scaled, "host_sync", says="gradient scaler", fixed=unscaled)
    pinned = replace(GPU, cargo_bytes=400_000_000)
    pageable = replace(pinned, pinned=False)
    yield Case("400 MB, pageable", pageable, "transfer_bound", says="not pinned", fixed=pinned)
    tiny = replace(GPU, step_ms=0, depth=100, steps=600)
    graphed = replace(tiny, is_graphed=True)
    yield Case(
        "many tiny kernels", tiny, "launch_bound", says="floor", fixed=graphed, bound="floor"
    )
    batched = replace(GPU, spare_in="optimizer", spare_tensors=500)
    yield Case(
        "optimizer without foreach",
        replace(batched, foreach=False),
        "launch_bound",
        phase="optimizer_time",
        says="foreach",
        fixed=batched,
        bound="ceiling",
    )
    one_by_one = replace(GPU, spare_in="callback", spare_tensors=6000, foreach=False)
    yield Case("callback without foreach", one_by_one, phase="other_time", says="foreach")


GROUPS = (one_process, where_peers_go_wrong, healthy, slow_ranks, other_ranks, endless_epochs)
