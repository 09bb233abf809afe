"""Validation takes much of a fit."""

from collections.abc import Iterator

from lightning_cudatime.analysis import advice
from lightning_cudatime.analysis.places import place_in
from lightning_cudatime.analysis.rule import LARGE_SHARE, Rule, share_of_run
from lightning_cudatime.model.schema import METRICS, Finding, Summary
from lightning_cudatime.model.stacks import BETWEEN, USUAL
from lightning_cudatime.words import duration, how_often, listed

_METRICS_PART = 0.3  # From this part of validation on, its metrics are named.


class EvaluationBound(Rule):
    def in_run(self, summary: Summary, main_stage: str) -> Iterator[Finding]:
        if main_stage != "train" or "validation" not in summary.run:
            return
        stage, row = summary.stages.get("validation"), summary.ranks[0]
        # Start-up has findings of its own.
        start_up = stage.loader_start.inside_iterations + stage.warm_up.excess if stage else 0.0
        seconds = max(summary.run["validation"] - start_up, 0.0)
        if (share := share_of_run(summary, seconds)) < LARGE_SHARE:
            return

        costs = (cost for cost in summary.outside_iterations if cost.kind == METRICS)
        metrics = max(costs, key=lambda cost: cost.sum, default=None)
        times = stage.loader_start.times if stage else metrics.calls if metrics else 0
        text = (
            f"Validation ran {how_often(times)} and took {duration(seconds)}, {share:.0%} of the "
            f"run, against {duration(summary.run['train'])} of training."
        )
        if metrics and metrics.sum >= _METRICS_PART * seconds:
            place = place_in(row.profile(None, BETWEEN), hook=metrics.name)
            text += (
                f" {duration(metrics.sum)} of that came after its last batch, in {metrics.name}."
                f"{place.sentence('it', 1)} Make that cheaper, or run it on fewer samples. "
            )
        else:
            place = place_in(row.profile("validation", USUAL))
            text += place.sentence("the host's time in validation", 1) + " "
        if settings := [f"{name}={it!r}" for name, it in summary.validation_schedule.items()]:
            text += f"The Trainer has {listed(settings)}. "
        text += advice.by_framework(
            summary,
            trainer="Validate on less, with limit_val_batches, or less often, with "
            "val_check_interval or check_val_every_n_epoch.",
            transformers="Evaluate on a smaller eval_dataset, or less often, with eval_steps.",
            loop="Validate on fewer batches, or less often.",
        )
        evidence = {"times": times, **summary.validation_schedule, **place.evidence()}
        yield self.run_finding(summary, "validation", seconds, text, evidence)
