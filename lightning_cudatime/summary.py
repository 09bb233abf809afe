"""What a run has measured, as plain data. Times are in seconds. docs/summary.md has each field."""

from __future__ import annotations

from dataclasses import asdict, dataclass, field
from typing import Any, Final, Literal, NamedTuple

FORMAT: Final = 1

# "interrupted" is by an exception. The files of a run that was killed go on saying "running".
Status = Literal["running", "finished", "interrupted"]

# The Trainer's method, or "loop" for a LoopTimer's run.
Method = Literal["fit", "validate", "test", "predict", "loop"]

PayerKind = Literal[
    "callback",
    "progress_bar",
    "checkpoint",
    "module",
    "logger",
    "garbage_collection",
    "loader_start",
    "sanity_check",
    "wait",
]

USERS_CODE: Final[tuple[PayerKind, ...]] = ("callback", "module")

FindingKind = Literal[
    "input_bound",
    "transfer_bound",
    "overhead_bound",
    "stall",
    "startup_bound",
    "evaluation_bound",
    "host_sync",
    "launch_bound",
    "straggler",
    "imbalance",
    "communication_bound",
    "throttled",
    "compute_bound",
]

# Why a card runs below its highest clock. The power cap alone is normal.
ClockLimit = Literal["heat", "power_brake", "hardware_slowdown", "power_cap"]
THROTTLES: Final[tuple[ClockLimit, ...]] = ("heat", "power_brake", "hardware_slowdown")

NOT_RECORDED: Final = "the release that wrote this run did not read it"


class Payer(NamedTuple):
    """Something that the host spends time on."""

    kind: PayerKind
    name: str


@dataclass(frozen=True)
class HostCost:
    """One rank's host time in one payer's calls, without other payers' calls inside them."""

    kind: PayerKind
    name: str
    during: str  # A phase; outside the iterations, "startup" or "other"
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

    @property
    def workers(self) -> int:
        """Of the loader that has fewest."""
        return min((loader.num_workers or 0 for loader in self.loaders), default=0)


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
    kind: PayerKind
    name: str
    mean: float  # The host's time an iteration


@dataclass(frozen=True)
class Leg:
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

    leg: str
    kind: PayerKind | None
    name: str | None
    count: int
    excess: float
    steps: list[int]  # Of the longest


@dataclass(frozen=True)
class GpuUse:
    """What NVML read in some iterations. Clocks are in MHz, and leave out an idle card."""

    kernel_time: float | None  # An iteration, with NCCL's kernels and without copies
    noise: float | None  # How far that may be off
    clock: float | None
    clock_limits: dict[str, float]  # The share of the time under each ClockLimit
    throttled: float  # The share under any but the power cap
    throttled_clock: float | None  # In that share


@dataclass(frozen=True)
class Window:
    """A stretch of one rank's steady iterations."""

    iterations: int
    legs: dict[str, Leg]  # The usual iteration, which is the mean of those that are no stall
    stalls: list[Stall]
    has_bursts: bool
    stocked: float | None  # The share of the fetches after which each worker had a batch ready
    core_wait: float | None  # The share of the time in which the loop waited for a free core
    awaits_pinning: float | None = None  # As `stocked`, but the batches were not yet pinned
    gpu: GpuUse | None = None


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


@dataclass(frozen=True)
class StepSettings:
    """What makes a training step wait for the GPU, as far as a Trainer tells. None is unknown."""

    bar_keys: list[str] = field(default_factory=list)  # Logged in each step with prog_bar=True
    scaler_syncs: bool | None = None
    optimizer_is_batched: bool | None = None  # By foreach or fused


@dataclass(frozen=True)
class Finding:
    kind: FindingKind
    stage: str
    rank: int | None
    phase: str | None
    cost: float  # In the whole run. The findings' costs do not overlap.
    share: float
    counted_in: FindingKind | None  # The finding that has this one's time in its cost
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
    method: Method
    status: Status
    clock: Literal["cuda", "host"]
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
    step_settings: StepSettings = field(default_factory=StepSettings)

    def to_dict(self) -> dict[str, Any]:
        """The document that `summary.json` holds."""
        return asdict(self)
