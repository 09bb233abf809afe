"""Starting the loaders, or the warm-up, takes much of the run."""

from collections.abc import Iterator

from lightning_cudatime.analysis import advice
from lightning_cudatime.analysis.rule import LEAST_SHARE, Rule, is_large
from lightning_cudatime.model.phases import DATA, ITERATION
from lightning_cudatime.model.schema import Finding, StageSummary, Summary
from lightning_cudatime.words import duration

# A loader's start recurs if those but the longest have this part of the time.
_RECURRING_PART = 0.3


class StartupBound(Rule):
    def in_run(self, summary: Summary, main_stage: str) -> Iterator[Finding]:
        for find in (self._loader_start, self._warm_up):
            parts = [find(summary, name, stage) for name, stage in summary.stages.items()]
            if is_large(summary, sum(part.cost for part in parts)):
                yield from (part for part in parts if part.share >= LEAST_SHARE)

    def _loader_start(self, summary: Summary, name: str, stage: StageSummary) -> Finding:
        start = stage.loader_start
        cost = start.outside_iterations + start.inside_iterations
        recurs = start.times > 1 and cost - start.longest >= _RECURRING_PART * cost
        text = f"Starting the {name} loader took {duration(cost)}"
        if recurs:
            text += f", in {start.times:,} starts"
        text += f". {advice.describe_loaders(stage.input)} "
        if not recurs:
            text += (
                "A longer run pays that only once. To shorten it, cache what the dataset builds."
            )
        elif any(it.num_workers and not it.persistent_workers for it in stage.input.loaders):
            text += "Set persistent_workers=True, so that its workers outlive each epoch."
        else:
            text += (
                "Each epoch waits for its first batch, in __iter__, the dataloader hook or the "
                "fetch itself. Make those quicker, or run fewer, longer epochs."
            )
        evidence = {"name": "loader start", "times": start.times if recurs else 1}
        steady = _steady_time(stage)
        return self.run_finding(summary, name, cost, text, evidence, phase=DATA, predicted=steady)

    def _warm_up(self, summary: Summary, name: str, stage: StageSummary) -> Finding:
        cost, steady = stage.warm_up.excess, _steady_time(stage)
        no_tuning = advice.by_framework(
            summary,
            trainer="Trainer(benchmark=False)",
            loop="torch.backends.cudnn.benchmark = False",
        )
        text = (
            f"Warm-up added {duration(cost)} to the first {name} iterations; after it, one takes "
            f"{duration(steady or 0)}. A longer run pays that only once. If it is torch.compile, "
            "keep its cache (TORCHINDUCTOR_CACHE_DIR) between runs; if cuDNN's tuning, set "
            f"{no_tuning} for short ones."
        )
        evidence = {"name": "warm-up", "times": 1}
        return self.run_finding(summary, name, cost, text, evidence, predicted=steady)


def _steady_time(stage: StageSummary) -> float | None:
    """Start-up is in the mean iteration, which without it is the steady one."""
    return stage.phases[ITERATION].steady_mean if stage.iterations else None
