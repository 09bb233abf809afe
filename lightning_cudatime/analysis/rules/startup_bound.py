"""Setting the job up, starting the loaders, or the warm-up takes much of the run."""

from collections.abc import Iterator
from dataclasses import replace

from lightning_cudatime.analysis import advice, roles
from lightning_cudatime.analysis.places import NOWHERE, Place, place_in
from lightning_cudatime.analysis.rule import LEAST_SHARE, Rule, is_large, slow_setup
from lightning_cudatime.analysis.rules import contention
from lightning_cudatime.model.phases import DATA, ITERATION, LOADER_START
from lightning_cudatime.model.schema import Finding, RankRow, StageSummary, Summary
from lightning_cudatime.model.stacks import BETWEEN, STARTUP, USUAL, WARM_UP, WORKERS
from lightning_cudatime.words import duration

# A loader's start recurs if those but the longest have this part of the time.
_RECURRING_PART = 0.3
_COMPILES_PART = 0.3  # Of the warm-up
_ONCE = "A longer run pays that only once."


class StartupBound(Rule):
    def in_run(self, summary: Summary, main_stage: str) -> Iterator[Finding]:
        found = []
        if seconds := slow_setup(summary):
            found.append(self._setup(summary, main_stage, seconds))
        for find in (self._loader_start, self._warm_up):
            parts = [find(summary, name, stage) for name, stage in summary.stages.items()]
            if is_large(summary, sum(part.cost for part in parts)):
                found += (part for part in parts if part.share >= LEAST_SHARE)
        for finding in found:
            yield replace(finding, predicted_iter_time=_steady_time(summary.stages[finding.stage]))

    def _setup(self, summary: Summary, stage: str, seconds: float) -> Finding:
        row = summary.ranks[0]
        sites = place_in(row.profile(None, STARTUP)).sites
        own = [it for it in sites if it.role != roles.IMPORT and it.hook not in summary.stages]
        place = Place(own, seconds)
        text = (
            f"The start-up before the first step took {duration(summary.run['startup'])} of the "
            f"run's {duration(summary.run['wall'])}. Imports and loaders aside, that is "
            f"{duration(seconds)}.{place.sentence('it')} "
        )
        if neighbours := contention.by_neighbours(row, row.startup_cores):
            text += f"{neighbours} {contention.FOR_NEIGHBOURS}"
        elif place and "hparams" in own[0].line.function + (own[0].hook or ""):
            text += (
                "The logger is writing the hyperparameters. Keep large objects such as modules out "
                "of them, with save_hyperparameters(ignore=[...])."
            )
        elif place and own[0].hook == "sanity check":
            text += "That is the sanity check. Lower num_sanity_val_steps."
        else:
            text += f"{_ONCE} To shorten it, cache what is built there."
        evidence = {"name": "start-up", "times": 1, **place.evidence()}
        return self.run_finding(summary, stage, seconds, text, evidence)

    def _loader_start(self, summary: Summary, name: str, stage: StageSummary) -> Finding:
        start = stage.loader_start
        row = next((row for row in summary.ranks if row.rank == start.rank), summary.ranks[0])
        cost = start.outside_iterations + start.inside_iterations
        recurs = start.times > 1 and cost - start.longest >= _RECURRING_PART * cost
        is_rebuilt = row.setup.reloads_loaders and start.outside_iterations > cost / 2
        place = _place_of_start(row, name, stage)
        text = f"Starting the {name} loader took {duration(cost)}"
        if recurs:
            text += f", in {start.times:,} starts"
        text += f".{place.sentence('it', 1)} {advice.describe_loaders(stage.input)} "
        if not recurs and stage.input.workers and not place:
            text += (
                f"{_ONCE} A worker that is not forked imports all anew, and is sent the dataset."
            )
        elif not recurs:
            text += f"{_ONCE} To shorten it, cache what the dataset builds."
        elif is_rebuilt:
            text += advice.FOR_RELOADING
        elif stage.input.restarts_workers:
            setting = advice.of_loader(summary, "persistent_workers")
            text += f"Set {setting}=True, so that its workers outlive each epoch."
            if stage.input.is_iterable:
                text += (
                    " Do so only if the dataset does not choose its samples by an epoch that you "
                    "set on it, which such workers never see."
                )
        else:
            text += (
                "Each epoch waits for its first batch, in __iter__, the dataloader hook or the "
                "fetch itself. Make those quicker, or run fewer, longer epochs."
            )
        evidence = {
            "name": "loader start",
            "times": start.times if recurs else 1,
            **place.evidence(),
        }
        return replace(self.run_finding(summary, name, cost, text, evidence), phase=DATA)

    def _warm_up(self, summary: Summary, name: str, stage: StageSummary) -> Finding:
        cost, steady = stage.warm_up.excess, _steady_time(stage)
        row = next((it for it in summary.ranks if name in it.stages), summary.ranks[0])
        text = (
            f"Warm-up added {duration(cost)} to the first {name} iterations; after it, one takes "
            f"{duration(steady or 0)}."
        )
        cores = row.stages[name].warm_up_cores if name in row.stages else None
        compiles, place = row.setup.compiles, place_in(row.profile(name, WARM_UP))
        if neighbours := contention.by_neighbours(row, cores):
            text += f" {neighbours} {contention.FOR_NEIGHBOURS}"
        elif compiles and compiles.seconds >= _COMPILES_PART * cost:
            text += (
                f" torch.compile has taken {duration(compiles.seconds)}. {_ONCE} To shorten it, "
                "keep the compiler's cache (TORCHINDUCTOR_CACHE_DIR) between runs."
            )
        else:
            text += f"{place.sentence('the time', 1)} {_ONCE}"
            if row.setup.tunes_convolutions:
                no_tuning = advice.by_framework(
                    summary,
                    trainer="Trainer(benchmark=False)",
                    loop="torch.backends.cudnn.benchmark = False",
                )
                text += f" cuDNN is set to tune its convolutions: set {no_tuning} for short runs."
        evidence = {"name": "warm-up", "times": 1, "core_wait": cores and cores.wait}
        return self.run_finding(summary, name, cost, text, evidence)


def _place_of_start(row: RankRow, name: str, stage: StageSummary) -> Place:
    """The loader's start may lie before the loop, between epochs, or in a first fetch."""
    places = [place_in(row.profile(None, topic), hook=name) for topic in (STARTUP, BETWEEN)]
    places += (place_in(row.profile(name, topic), [LOADER_START]) for topic in (USUAL, WARM_UP))
    place = max(places, key=lambda it: it.whole)
    if (place and place.sites[0].is_users) or not stage.input.workers:
        return place
    # The loop only waits for them. Their usual batch may be what takes so long, or their own start.
    batch = row.stages[name].workers if name in row.stages else None
    is_the_batch = batch and batch.wall >= stage.loader_start.longest / 2
    return place_in(row.profile(name, WORKERS)) if is_the_batch else NOWHERE


def _steady_time(stage: StageSummary) -> float | None:
    """Start-up is in the mean iteration, which without it is the steady one."""
    return stage.phases[ITERATION].steady_mean if stage.iterations else None
