"""Every field that is stored. docs/summary.md and docs/run-folder.md explain them.

A released field keeps its name and meaning, and a new one needs a default. That must be no factory,
which a pickled summary would not get. Kinds, clocks, stages and phases are plain strings, so that a
file with new ones from a later release still opens.
"""

from __future__ import annotations

from dataclasses import asdict, dataclass, field
from typing import Any, Final

from lightning_cudatime.imports import import_quietly
from lightning_cudatime.model.hangs import Hang, Standstill
from lightning_cudatime.model.stacks import Line as Line
from lightning_cudatime.model.traces import Tracing

FORMAT: Final = 1
LOOP: Final = "loop"  # A LoopTimer's
TRANSFORMERS: Final = "train"  # Of Hugging Face's Trainer
TRAINING_METHODS: Final = ("fit", LOOP, TRANSFORMERS)
METHODS: Final = (*TRAINING_METHODS, "validate", "test", "predict")

# Why a card runs below its highest clock. The fourth reason, "power_cap", is normal.
THROTTLES: Final = ("heat", "power_brake", "hardware_slowdown")

# Bin 0 of a histogram counts zeros, and bin b the nanoseconds from BIN_GROWTH ** (b - 1) on.
BINS: Final = 1024
BIN_GROWTH: Final = 1.032

OWN_CALLBACK: Final = "CudaIterationTimer"  # Its name among the host costs
METRICS: Final = "metrics"  # The kind of the host cost that follows an evaluation's last batch

NOT_RECORDED: Final = "the release that wrote this run did not read it"


# summary.json, in seconds


@dataclass(frozen=True)
class HostCost:
    """One rank's host time in the calls of one callback, logger or the like."""

    kind: str
    name: str
    during: str  # A phase; outside the iterations, "startup", "validation" or "other"
    rank: int
    calls: int
    sum: float
    max: float


@dataclass(frozen=True)
class Distribution:
    """A phase or a region, over the measured iterations of all ranks."""

    mean: float
    sum: float
    min: float
    max: float
    p50: float
    p95: float
    p99: float
    steady_mean: float  # Without the warm-up and the start of loaders
    steady_noise: float | None  # How far chance may have moved that, with 95% confidence
    host_mean: float  # On the host's clock


@dataclass(frozen=True)
class WarmUp:
    iterations: int  # On all ranks together
    sum: float
    excess: float  # How much longer they took than steady ones, on the rank that lost most


@dataclass(frozen=True)
class LoaderStart:
    """On the rank on which it took longest."""

    rank: int
    outside_iterations: float
    inside_iterations: float
    times: int
    longest: float


@dataclass(frozen=True)
class LoaderSettings:
    """None where the loader has no such attribute."""

    type: str
    batch_size: int | None
    num_workers: int | None
    pin_memory: bool | None
    persistent_workers: bool | None
    prefetch_factor: int | None


@dataclass(frozen=True)
class Input:
    """On the first rank that has the stage."""

    loaders: list[LoaderSettings]
    has_before_transfer_hook: bool
    batch_bytes: int | None  # Of its tensors in the host's memory, if any were found
    pinned: bool | None
    cast_for: str | None = None  # The precision for which the loop casts a batch on the host
    masked: float | None = None  # The share of zeros in the batches' attention masks
    window: int = 1  # How many batches an iteration fetches at once, as to accumulate gradients
    is_iterable: bool = False  # A dataset is an IterableDataset, which each worker reads anew.

    @property
    def workers(self) -> int:
        """Of the loader that has fewest."""
        return min((loader.num_workers or 0 for loader in self.loaders), default=0)

    @property
    def restarts_workers(self) -> bool:
        return any(it.num_workers and not it.persistent_workers for it in self.loaders)


@dataclass(frozen=True)
class Throughput:
    """Over all ranks. None where the amount of work is not known."""

    samples_per_second: float | None
    tokens_per_second: float | None
    flops_per_second: float | None
    mfu: float | None


@dataclass(frozen=True)
class StageSummary:
    iterations: int
    dropped: int
    batch_size: float | None  # The mean number of samples
    phases: dict[str, Distribution]
    regions: dict[str, Distribution]
    host_costs: list[HostCost]
    warm_up: WarmUp
    loader_start: LoaderStart
    input: Input
    throughput: Throughput
    steady_throughput: Throughput
    gpu_busy: float | None = None  # The share of the steady iterations in which kernels ran
    gpu_busy_reason: str | None = NOT_RECORDED  # Why that is None


@dataclass(frozen=True)
class Hook:
    kind: str  # As in HostCost
    name: str
    mean: float  # The host's time an iteration

    @property
    def is_users_code(self) -> bool:
        return self.kind in ("callback", "module")


@dataclass(frozen=True)
class PhaseTimes:
    """A phase without the phases under it. Means are over all iterations, with it or without."""

    frequency: float  # The share of the iterations that have it
    device: float
    host: float
    exposed: float  # How long the host stayed in it after its lead had run out
    lead: float  # At its end
    min: float  # On the device's clock, in the iterations that have it, as are the next two
    max: float
    deviation: float
    hooks: list[Hook]


@dataclass(frozen=True)
class Stall:
    """The iterations that one culprit has made far longer than their neighbours."""

    leg: str  # The phase
    kind: str | None
    name: str | None
    count: int
    excess: float
    steps: list[int]  # Of the longest
    period: int | None = None  # In steps
    opens_epochs: bool = False  # Each is an epoch's first iteration.


@dataclass(frozen=True)
class GpuUse:
    """What NVML read in some iterations. Clocks are in MHz, and leave out an idle card."""

    kernel_time: float | None  # An iteration, with NCCL's kernels and without copies
    noise: float | None  # How far that may be off
    clock: float | None
    clock_limits: dict[str, float]  # The share of the time under each reason for a lower clock
    throttled: float  # The share under any but the power cap
    throttled_clock: float | None  # In that share


@dataclass(frozen=True)
class Window:
    """Consecutive steady iterations of one rank."""

    iterations: int
    legs: dict[str, PhaseTimes]  # The usual iteration, which is the mean of those that are no stall
    stalls: list[Stall]
    has_bursts: bool
    stocked: float | None  # The share of the fetches after which each worker had a batch ready
    core_wait: float | None  # The share of the time in which the loop waited for a free core
    awaits_pinning: float | None = None  # As `stocked`, but the batches were not yet pinned
    gpu: GpuUse | None = None
    core_use: float | None = None  # How many cores the rank and its workers kept busy
    usual_iterations: int | None = None  # How many `legs` is the mean of


@dataclass(frozen=True)
class CoreUse:
    wait: float  # As `core_wait` and `core_use` above
    use: float


@dataclass(frozen=True)
class Drift:
    """How the iteration has slowed, and the phase that has grown most."""

    phase: str
    before: float
    after: float
    iter_time_before: float
    iter_time_after: float
    excess: float  # In all
    is_gradual: bool
    recent_iterations: int | None  # If it shows in no more than those


@dataclass(frozen=True)
class WorkerBatch:
    """What a batch takes one of the loader's workers, on average."""

    batches: int
    wall: float
    cpu: float
    core_wait: float
    regions: dict[str, float]


@dataclass(frozen=True)
class Padding:
    """Of a stage's first batches."""

    batches: int
    tokens: int
    positions: int


@dataclass(frozen=True)
class Site:
    """One function's time in a phase, with that of the libraries which it calls."""

    phase: str | None
    hook: str | None  # The host cost that it is part of
    role: str  # What kind of work it is, from analysis/roles.py
    seconds: float
    line: Line  # The one that has most of the time
    is_users: bool
    caller: Line | None
    callee: str | None  # The library's function that has most of the time, if one has
    callee_seconds: float
    region: str | None
    operations: float  # That autograd has recorded


@dataclass(frozen=True)
class PhaseLoad:
    wall: float
    cpu: float  # Of the sampled thread
    process_cpu: float
    roles: dict[str, float]


@dataclass(frozen=True)
class Profile:
    """What the stacks of one topic show. Amounts are means over its `repeats`."""

    stage: str | None
    topic: str
    repeats: int  # Iterations, batches, stalls or calls
    phases: dict[str, PhaseLoad]  # What lies in no iteration is under "other".
    sites: list[Site]  # The costliest of each phase


@dataclass(frozen=True)
class Growth:
    """Of one kind of memory, in bytes and seconds."""

    memory: str  # "resident", "workers" or "allocated"
    before: int
    after: int
    seconds: float
    rate: float
    room: int  # What is left under the limit
    limit: int
    is_containers: bool  # The limit is a control group's, and not the machine's.
    left_to_copy: int | None = None  # If workers grow by copying what they were forked with


@dataclass(frozen=True)
class Memory:
    """In bytes, at the last reading and at the highest. The last five are torch's, on the card."""

    resident: int
    peak_resident: int
    workers: int | None  # What they own, all together
    peak_workers: int | None
    allocated: int | None
    peak_allocated: int | None
    reserved: int | None
    peak_reserved: int | None
    retries: int | None
    growths: list[Growth]


@dataclass(frozen=True)
class Parameters:
    """Those that are trained."""

    tensors: int
    elements: int
    doubles: int  # The elements that are float64
    embedded: int  # The elements in embedding tables that have dense gradients
    largest_table: str | None


@dataclass(frozen=True)
class Compiles:
    """torch.compile's work in this run. The last three are of the costliest recompiled function."""

    seconds: float
    recompile_seconds: float
    has_given_up: bool  # On some function, at its limit of versions
    function: Line | None
    recompiles: int
    reason: str | None


@dataclass(frozen=True)
class Setup:
    """What was read directly. `threads` is None where none of it was."""

    threads: int | None = None
    switches: list[str] = field(default_factory=list)
    tunes_convolutions: bool = False
    reloads_loaders: bool = False
    optimizers: list[str] = field(default_factory=list)
    parameters: Parameters | None = None
    compiles: Compiles | None = None
    growing: dict[str, int] = field(default_factory=dict)  # The model's lists, with their lengths


UNKNOWN_SETUP: Final = Setup()


@dataclass(frozen=True)
class RankStage:
    """One rank's mean iteration, by phase."""

    iterations: int
    dropped: int
    device_clock: dict[str, float]
    host_clock: dict[str, float]
    steady: Window | None
    recent: Window | None
    gpu_busy: float | None = None
    gpu_busy_reason: str | None = NOT_RECORDED
    drift: Drift | None = None
    workers: WorkerBatch | None = None
    padding: Padding | None = None
    warm_up_cores: CoreUse | None = None


@dataclass(frozen=True)
class Card:
    max_clock: int | None  # In MHz
    link_rate: float | None  # The bytes a second that its PCIe link should copy from pinned memory


@dataclass(frozen=True)
class RankRow:
    rank: int
    host: str
    device: str
    cores: float
    stages: dict[str, RankStage]
    card: Card | None = None
    profiles: list[Profile] | None = None
    memory: Memory | None = None
    setup: Setup = UNKNOWN_SETUP
    startup_cores: CoreUse | None = None
    tracing: Tracing | None = None
    as_of: float | None = None  # The age of the rank's run when these figures were taken

    def profile(self, stage: str | None, topic: str) -> Profile | None:
        return next(
            (it for it in self.profiles or () if (it.stage, it.topic) == (stage, topic)), None
        )


@dataclass(frozen=True)
class StepSettings:
    """What makes a training step wait for the GPU, as far as a Trainer tells. None is unknown."""

    bar_keys: list[str] = field(default_factory=list)  # Logged in each step with prog_bar=True
    scaler_syncs: bool | None = None
    optimizer_is_batched: bool | None = None  # By foreach or fused


UNKNOWN_STEP: Final = StepSettings()


@dataclass(frozen=True)
class Progress:
    """How far a run has come. What is not known is None."""

    step: int
    epoch: int | None = None
    epochs: int | None = None
    iterations_left: int | None = None  # Of the main stage, on one rank
    seconds_left: float | None = None
    may_stop_early: bool = False


@dataclass(frozen=True)
class Finding:
    """One cause of slowness, with its evidence, its cost and what to change."""

    kind: str  # The name of a file in analysis/rules
    stage: str
    rank: int | None
    phase: str | None
    cost: float  # In the whole run. The findings' costs do not overlap.
    share: float
    counted_in: str | None  # The kind of the finding that has this one's time in its cost
    predicted_iter_time: float | None  # After the change that the message advises
    message: str
    evidence: dict[str, Any]

    @property
    def subject(self) -> tuple[object, ...]:
        """The same for one cause whenever it is found. A stall without a name has only a phase."""
        name = self.evidence.get("name")
        return self.kind, self.stage, self.rank, name or (self.kind == "stall" and self.phase)


@dataclass(frozen=True)
class Summary:
    """One call of `fit`, `validate`, `test` or `predict`, or the life of one LoopTimer."""

    format: int
    id: str
    method: str
    status: str  # "running", also if it was killed, "finished" or "interrupted"
    clock: str  # "cuda" or "host"
    world_size: int
    sees_all_waits: bool
    run: dict[str, float]
    outside_iterations: list[HostCost]
    stages: dict[str, StageSummary]
    ranks: list[RankRow]
    validation_schedule: dict[str, int | float | str | None]
    notes: list[str]
    findings: list[Finding]
    backend: str | None = None  # Of torch.distributed, by device type, as in "cuda:nccl"
    step_settings: StepSettings = UNKNOWN_STEP
    version: str | None = None  # Of the package that measured the run
    ended_by: str | None = None  # The exception or the signal, if it was interrupted
    hangs: list[Hang] | None = None  # The last few
    progress: Progress | None = None
    time_remaining: float | None = None  # While it runs, and if its end is known

    def to_dict(self) -> dict[str, Any]:
        """The document that `summary.json` holds."""
        return asdict(self)

    def _repr_html_(self) -> str:
        """For a notebook. The reports build on this module, so they are looked up only now."""
        html: str = import_quietly("lightning_cudatime.reports.table").as_html(self)
        return html


# A rank's file. Whole numbers are nanoseconds from the start of the rank's run.


@dataclass(frozen=True)
class Header:
    format: int
    id: str
    rank: int
    began: int  # Since 1970


@dataclass(frozen=True)
class Statistic:
    """Covers only the iterations that had the phase."""

    count: int
    sum: int
    min: int
    max: int
    bins: dict[int, int] = field(default_factory=dict)


@dataclass(frozen=True)
class Totals:
    """Statistics that add up over loaders and ranks, by the name of a phase, region or gauge."""

    device: dict[str, Statistic] = field(default_factory=dict)  # The measured iterations,
    host: dict[str, Statistic] = field(default_factory=dict)  # and the same on the host's clock
    dropped: dict[str, Statistic] = field(default_factory=dict)  # The others, on the host's clock
    gauges: dict[str, Statistic] = field(default_factory=dict)  # Of an epoch only


@dataclass(frozen=True)
class Unsteady:
    """What the iterations do not spend every time: the warm-up, and starting loaders."""

    warm_up_iterations: int = 0
    warm_up_sum: int = 0
    warm_up_excess: int = 0
    loader_start: int = 0
    sums: dict[str, int] = field(default_factory=dict)  # What the steady figures leave out
    first_loader_start: int = 0


@dataclass(frozen=True)
class Work:
    batches: int
    amounts: dict[str, float]  # "samples", "tokens" and "flops", if known for every batch


@dataclass(frozen=True)
class TimedStall:
    step: int
    start: int
    excess: int
    leg: str  # The phase
    name: str | None


@dataclass(frozen=True)
class StageSnapshot:
    iterations: int
    dropped: int
    device: dict[str, int]  # Each phase's sum, as is the next
    host: dict[str, int]
    unsteady: Unsteady
    noise: dict[str, float]  # Of the steady means
    loader_start: LoaderStart
    host_costs: list[HostCost]
    work: Work
    steady_work: Work
    input: Input
    steady: Window | None
    recent: Window | None
    gpu_busy: float | None = None
    gpu_busy_reason: str | None = NOT_RECORDED
    drift: Drift | None = None
    workers: WorkerBatch | None = None
    padding: Padding | None = None
    warm_up_cores: CoreUse | None = None


@dataclass(frozen=True)
class RankSnapshot:
    """All that one rank knows of its run so far. It is saved, sent to other ranks and analysed."""

    id: str
    method: str
    status: str
    clock: str
    world_size: int
    rank: int
    host: str
    device: str
    cores: tuple[int, int, float | None]  # The first, their number, and a container's quota
    wall: int  # When this was taken
    startup: int | None  # When the first iteration began
    since: int  # When an iteration last began or ended
    phase: str | None  # That the host is in
    peak_flops: int | None
    hider_of_waits: str | None
    missed_regions: int
    validation_schedule: dict[str, int | float | str | None]
    stages: dict[str, StageSnapshot]
    # These three are long, and are left out of what is sent to other ranks.
    totals: dict[str, Totals]
    stalls: dict[str, list[TimedStall]]
    outside: list[HostCost]
    failures: dict[str, str] = field(default_factory=dict)  # Causes, by the part of the timer
    card: Card | None = None
    backend: str | None = None
    step_settings: StepSettings = UNKNOWN_STEP
    version: str | None = None
    ended_by: str | None = None
    profiles: list[Profile] | None = None
    memory: Memory | None = None
    setup: Setup = UNKNOWN_SETUP
    startup_cores: CoreUse | None = None
    tracing: Tracing | None = None
    hangs: list[Hang] | None = None
    standstill: Standstill | None = None  # If it has lasted some seconds
    progress: Progress | None = None


# The record `totals` has a snapshot's fields in two groups. Those not named here are in `report`.
OWN_FIELDS: Final = (
    *("id", "method", "status", "clock", "world_size", "wall", "startup", "outside"),
    *("validation_schedule", "backend", "step_settings", "version", "ended_by"),
)
UNGROUPED_FIELDS: Final = ("stalls", "phase", "since")


@dataclass(frozen=True)
class Blocks:
    """A stage's iterations over time, by column. They replace earlier blocks from `first[0]` on."""

    stage: str
    first: list[int]
    step: list[int]
    start: list[int]
    count: list[int]
    longest: list[int]
    sums: dict[str, list[int | None]]


@dataclass(frozen=True)
class MarkedIteration:
    index: int
    step: int
    start: int  # On the host
    lead: int  # How much later the device started it
    spans: list[int]  # Five numbers each: a column, its start and end on the host and on the device
    calls: list[tuple[int, int, int]]  # A callee, a column and a length


@dataclass(frozen=True)
class Marks:
    stage: str
    columns: list[str]
    payers: list[str]  # The callees' names
    kept: list[int]  # The indexes that still count, of this record and of earlier ones
    iterations: list[MarkedIteration]


@dataclass(frozen=True)
class Tracks:
    """Each gauge's readings since the last such record, as pairs of a time and a value."""

    points: dict[str, list[tuple[int, float]]]


RECORD_KINDS: Final = {
    Header: "header",
    RankSnapshot: "totals",
    Blocks: "blocks",
    Marks: "marks",
    Tracks: "tracks",
}
