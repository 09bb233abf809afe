"""Memory keeps growing, and will reach its limit. measure/memory.py tells that from noise."""

from collections.abc import Iterator
from dataclasses import replace

from lightning_cudatime.analysis import advice
from lightning_cudatime.analysis.rule import Rule
from lightning_cudatime.model.schema import Finding, Growth, RankRow, Summary
from lightning_cudatime.words import duration, size

# The run's end is not known. The limit must be nearer than this, or than so many times its age.
_HORIZON_SECONDS, _HORIZON_PER_AGE = 12 * 3600, 10

_WHOSE = {
    "resident": "The process's memory",
    "workers": "The memory that the loader's workers own",
    "allocated": "The GPU memory in tensors",
}
_FOR_THE_STEP = (
    "Look for what each step keeps, such as outputs in a list or a sum of losses, and store "
    "less, or only after .detach()."
)
_FOR_WORKERS = "Look for what the dataset keeps of each sample, as in a cache, and bound it."
_FOR_COPYING = (
    "A forked worker copies each page that it writes to, and reading a Python object writes its "
    "reference count. Keep the dataset's records in NumPy arrays, tensors or Arrow tables, and not "
    "in lists or dicts."
)


class MemoryGrowth(Rule):
    def in_run(self, summary: Summary, main_stage: str) -> Iterator[Finding]:
        growths = [(row, it) for row in summary.ranks if row.memory for it in row.memory.growths]
        horizon = max(_HORIZON_SECONDS, _HORIZON_PER_AGE * summary.run["wall"])
        rates: dict[object, float] = {}  # Ranks on one host use up the same memory.
        for row, it in growths:
            rates[_pool(row, it)] = rates.get(_pool(row, it), 0.0) + it.rate

        for memory in _WHOSE:
            own = [(row, it) for row, it in growths if it.memory == memory]
            left = {row.rank: it.room / rates[_pool(row, it)] for row, it in own}
            if not own or min(left.values()) > horizon:
                continue
            row, growth = min(own, key=lambda it: (left[it[0].rank], -it[1].rate))
            text = _explain(summary, row, growth, left[row.rank])
            evidence = {
                "name": memory,
                "bytes_per_second": growth.rate,
                "time_left": left[row.rank],
                "limit": growth.limit,
                "ranks": len(own),
            }
            finding = self.run_finding(summary, main_stage, 0.0, text, evidence)
            yield replace(finding, rank=row.rank if len(own) == 1 < summary.world_size else None)


def _pool(row: RankRow, growth: Growth) -> object:
    return row.rank if growth.memory == "allocated" else row.host


def _explain(summary: Summary, row: RankRow, growth: Growth, seconds_left: float) -> str:
    where = f" on rank {row.rank}" if summary.world_size > 1 else ""
    owner = "container's" if growth.is_containers else "machine's"
    owner = "card's" if growth.memory == "allocated" else owner
    text = (
        f"{_WHOSE[growth.memory]}{where} has grown from {size(growth.before)} to "
        f"{size(growth.after)} in {duration(growth.seconds)}, at {size(growth.rate)} a second. "
    )
    outlook = (
        f"If that goes on, it reaches the {owner} limit of {size(growth.limit)} in "
        f"{duration(seconds_left)}. "
    )
    if growth.left_to_copy is not None:
        text += f"They are copying the dataset, and have up to {size(growth.left_to_copy)} to go. "
        return text + (outlook if growth.left_to_copy > growth.room else "") + _FOR_COPYING
    text += outlook
    if growth.memory == "workers":
        return text + _FOR_WORKERS
    return text + _FOR_THE_STEP + advice.growing_lists(row)
