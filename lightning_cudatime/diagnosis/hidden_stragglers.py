"""Where NCCL's waits are hidden in the step, the cards' readings still tell who is waited for."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from lightning_cudatime import thresholds as limits
from lightning_cudatime.diagnosis import legs
from lightning_cudatime.diagnosis.gpu_time import gpu_time
from lightning_cudatime.diagnosis.ranks import Rank, Straggler
from lightning_cudatime.diagnosis.throttling import Throttle
from lightning_cudatime.summary import Summary


def with_readings(
    found: Sequence[Straggler],
    ranks: Sequence[Rank],
    summary: Summary,
    throttles: Mapping[Rank, Throttle],
) -> list[Straggler]:
    """Those that the marks have found, or else those whose GPUs idle. The slowest comes first."""
    stragglers = [_in_every_pass(it, throttles.get(it.rank)) for it in found]
    return sorted(stragglers or _idlers(ranks, summary), key=lambda it: -it.excess)


def _in_every_pass(found: Straggler, throttle: Throttle | None) -> Straggler:
    """A throttled card is slow in forward too, although only its backward can be compared."""
    if not (throttle and throttle.has_peers and found.leg in legs.STEP):
        return found
    lost = throttle.loss * found.rank.time_in([found.leg])
    scale = found.rank.time_in(legs.STEP) / found.rank.time_in([found.leg])
    return found._replace(excess=found.excess + min(lost, found.excess) * (scale - 1))


def _idlers(ranks: Sequence[Rank], summary: Summary) -> list[Straggler]:
    """A GPU that waits for a peer is busy in NCCL, and one that waits for its own host is idle."""
    times = {rank: gpu for rank in ranks if (gpu := gpu_time(rank, summary))}
    if len(times) < summary.world_size:
        return []
    ascending = sorted(times.values(), key=lambda gpu: gpu.idle_in_step)
    usual, found = ascending[int((len(ranks) - 1) * limits.USUAL_QUANTILE)], []
    for rank, gpu in times.items():
        excess = gpu.idle_in_step - usual.idle_in_step
        least = max(limits.WAIT_SHARE * rank.total, limits.LEAST_WAIT) + gpu.noise + usual.noise
        if excess > least and gpu.starved:
            leg = max(gpu.starved, key=gpu.starved.__getitem__)
            found.append(Straggler(rank, excess, leg, idles=True))
    return found
