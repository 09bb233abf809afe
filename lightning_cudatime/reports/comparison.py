"""Two runs' steady iterations side by side."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from math import hypot
from statistics import fmean
from typing import Final, NamedTuple

from rich.table import Column

from lightning_cudatime.analysis.ranks import Rank
from lightning_cudatime.model.phases import IN_ORDER, ITERATION
from lightning_cudatime.model.schema import Distribution, Finding, StageSummary, Summary
from lightning_cudatime.reports import outline
from lightning_cudatime.reports.terminal import Sheet
from lightning_cudatime.words import duration, listed, size

_NAME_WIDTH, _FIGURES_WIDTH = 28, 52
# The driver's float32 and the rounding of sums move a mean by less than this share.
_PRECISION = 1e-6
_LEAST_GAIN = 0.01  # Of an iteration
_WHOLE_GAIN = 0.8  # Of the predicted one

SAME_SETUPS: Final = "The setups agree in GPU, ranks, batch size, workers and clock."


@dataclass(frozen=True)
class Change:
    """Of a steady mean. A phase that one run lacks took no time there."""

    before: float
    after: float
    noise: float | None  # None if a run is too short to tell

    @classmethod
    def of(
        cls, before: Distribution | None, after: Distribution | None, *, factor: float = 1.0
    ) -> Change:
        means = [times.steady_mean if times else 0.0 for times in (before, after)]
        noises = [times.steady_noise if times else 0.0 for times in (before, after)]
        return cls.between(means, noises, factor)

    @classmethod
    def between(
        cls, means: Sequence[float], noises: Sequence[float | None], factor: float
    ) -> Change:
        """AFTER's mean and noise are multiplied by `factor`."""
        before, after = means[0], factor * means[1]
        if noises[0] is None or noises[1] is None:
            return cls(before, after, None)
        noise = hypot(noises[0], factor * noises[1])
        return cls(before, after, max(noise, _PRECISION * max(before, after)))

    @property
    def seconds(self) -> float:
        return self.after - self.before

    @property
    def is_beyond_noise(self) -> bool:
        return self.noise is not None and abs(self.seconds) > self.noise

    def exceeds(self, percent: float) -> bool:
        return self.seconds > self.before * (percent / 100 + _PRECISION)


class Rates(NamedTuple):
    """Of the main stage's steady iterations, over all ranks."""

    unit: str
    before: float
    after: float


class Comparison:
    def __init__(self, before: Summary, after: Summary) -> None:
        self._runs = before, after
        old, new = map(outline.measured_stages, self._runs)
        self.stages = {name: (old[name], new[name]) for name in old if name in new}

    @property
    def main_stage(self) -> str:
        return next(iter(self.stages))

    @property
    def iteration(self) -> Change:
        return Change.of(*(stage.phases[ITERATION] for stage in self.stages[self.main_stage]))

    @property
    def rates(self) -> Rates | None:
        """Of the finest work that both runs know."""
        tokens = (it.steady_throughput.tokens_per_second for it in self.stages[self.main_stage])
        samples = (_sample_rate(run, run.stages[self.main_stage]) for run in self._runs)
        for unit, (before, after) in {"token": tokens, "sample": samples}.items():
            if before and after:
                return Rates(unit, before, after)
        return None

    @property
    def obstacle(self) -> str | None:
        """Why it cannot be told which run does its work faster."""
        if self.iteration.noise is None:
            return "a run has too few steady iterations to tell its noise"
        before, after = (_amount_of_work(run, run.stages[self.main_stage]) for run in self._runs)
        if before != after and not self.rates:
            return "the batches or the ranks differ, and a run needs a batch_size_fn to count them"
        return None

    def is_slower_by(self, percent: float) -> bool:
        same_work = self._of_same_work()
        changes = filter(None, (same_work, self._without_stalls(self._work_factor())))
        is_sure = any(change.is_beyond_noise and change.exceeds(percent) for change in changes)
        return is_sure and same_work.exceeds(percent)

    def _work_factor(self) -> float:
        """The work of BEFORE's iteration, as a multiple of AFTER's."""
        rates, iteration = self.rates, self.iteration
        return rates.before * iteration.before / (rates.after * iteration.after) if rates else 1.0

    def _of_same_work(self) -> Change:
        old, new = (stage.phases[ITERATION] for stage in self.stages[self.main_stage])
        return Change.of(old, new, factor=self._work_factor())

    def _without_stalls(self, factor: float = 1.0) -> Change | None:
        """If a run has any. A few long ones make noise enough to hide all else."""
        rows = ((it for it in run.ranks if self.main_stage in it.stages) for run in self._runs)
        old, new = (
            [Rank(row, steady) for row in run if (steady := row.stages[self.main_stage].steady)]
            for run in rows
        )
        if not (old and new and any(rank.window.stalls for rank in (*old, *new))):
            return None
        means = [fmean(rank.total for rank in run) for run in (old, new)]
        noises = [fmean(rank.noise(IN_ORDER) for rank in run) for run in (old, new)]
        return Change.between(means, noises, factor)

    def print(self, fail_above: float | None) -> None:
        sheet = Sheet()
        for name, stages in self.stages.items():
            _add_changes(sheet, name, *stages)
        if differences := list(self.differences()):
            sheet.add_heading("The setups differ")
            sheet.add_lines(differences, indent=2)
        else:
            sheet.add_paragraph([SAME_SETUPS])
        if outcomes := list(self.outcomes_of_findings()):
            sheet.add_heading("findings")
            sheet.add_lines(outcomes, indent=2)
        sheet.add_paragraph(self.verdict(fail_above))
        sheet.print()

    def outcomes_of_findings(self) -> Iterator[str]:
        before, after = map(_costly_findings, self._runs)
        can_tell = [bool(run.findings) for run in self._runs]  # Even a healthy run has one.
        for subject in before | after:
            old, new = before.get(subject), after.get(subject)
            if not all(can_tell) and not (old and new):
                yield f"{subject}: {'AFTER' if old else 'BEFORE'} is too short for a diagnosis."
            elif not old:
                yield f"{subject} is new, with {_share(after[subject])}."
            elif new:
                yield f"{subject} is still there: {_share(old)} before, {_share(new)} after."
            else:
                yield f"{subject}, {_share(old)} before, has gone.{self._gain(old[0])}"

    def _gain(self, finding: Finding) -> str:
        """A sentence with a space before it, or nothing."""
        change, predicted = self.iteration, finding.predicted_iter_time
        if predicted is None or finding.stage != self.main_stage:
            return ""
        if (promised := change.before - predicted) < _LEAST_GAIN * change.before:
            return ""  # Its cost was outside the steady iterations.
        if change.noise is None or promised < change.noise:
            outcome = "the noise is too large to tell whether the gain came"
        elif -change.seconds >= _WHOLE_GAIN * promised:
            outcome = "the gain came"
        elif change.seconds < 0 and change.is_beyond_noise:
            outcome = f"{-change.seconds / promised:.0%} of the gain came"
        else:
            outcome = "the gain did not come"
        return (
            f" It predicted {duration(predicted)} an iteration, and AFTER takes "
            f"{duration(change.after)}: {outcome}."
        )

    def differences(self) -> Iterator[str]:
        before, after = (_setup(run, run.stages[self.main_stage]) for run in self._runs)
        for name, old in before.items():
            if old != after[name]:
                yield f"{name}: {old} before, {after[name]} after"

    def verdict(self, fail_above: float | None) -> Iterator[str]:
        if self._runs[0].id == self._runs[1].id:
            yield "These are one and the same run."
        for side, run in zip(("BEFORE", "AFTER"), self._runs, strict=True):
            for stage in outline.measured_stages(run).keys() - self.stages.keys():
                yield f"Only {side} has {stage} iterations, so those are not compared."
        yield f"The steady {self.main_stage} iteration {_outcome(self.iteration)}."
        if usual := self._without_stalls():
            yield f"Without the stalls, it {_outcome(usual)}."
        if rates := self.rates:
            unit, old, new = rates
            yield f"{unit.title()}s a second: {old:,.1f} before, {new:,.1f} after."
            if abs(self._work_factor() - 1) >= _LEAST_GAIN:
                outcome = _outcome(self._of_same_work())
                yield f"The iterations differ in size. For the same {unit}s, AFTER {outcome}."
        elif not self.obstacle and not _batch_sizes(self.stages[self.main_stage][0]):
            yield "This takes the batches to be of one size. A batch_size_fn would count them."
        if any(run.clock == "cuda" for run in self._runs):
            before, after = map(_gpu_busy, self.stages[self.main_stage])
            yield f"gpu_busy: {before} before, {after} after."
        peaks_before, peaks_after = map(outline.peak_memory, self._runs)
        for name in peaks_before | peaks_after:
            before, after = (
                size(it[name]) if name in it else "not known" for it in (peaks_before, peaks_after)
            )
            yield f"Peak memory, {name}: {before} before, {after} after."
        if fail_above is not None:
            yield self._gate(fail_above)

    def _gate(self, percent: float) -> str:
        if obstacle := self.obstacle:
            return f"Not judged, as {obstacle}."
        unit = self.rates.unit if self.rates else "iteration"
        limits = f"for each {unit} by more than both {percent:g}% and the noise."
        if self.is_slower_by(percent):
            return f"Failed: slower {limits}"
        return f"Passed: not slower {limits}"


def _amount_of_work(summary: Summary, stage: StageSummary) -> object:
    """What is the same in two runs whose iterations do the same work."""
    return summary.world_size, _batch_sizes(stage) or stage.input.batch_bytes, stage.input.window


def _batch_sizes(stage: StageSummary) -> list[int]:
    return [loader.batch_size for loader in stage.input.loaders if loader.batch_size]


def _sample_rate(summary: Summary, stage: StageSummary) -> float | None:
    """Until 0.2.0 a batch's first dimension was saved as its size, whatever its loader said."""
    count = (stage.batch_size or 0) / stage.input.window
    is_witnessed = any(size / 2 < count <= size for size in _batch_sizes(stage))
    is_sure = is_witnessed or summary.version not in (None, "0.1.0")
    return stage.steady_throughput.samples_per_second if is_sure else None


def _gpu_busy(stage: StageSummary) -> str:
    if stage.gpu_busy is None:
        return f"not known ({stage.gpu_busy_reason})"
    return f"{stage.gpu_busy:.0%}"


def _outcome(change: Change) -> str:
    if change.noise is None:
        return "cannot be judged: a run has too few to tell its noise"
    if not change.is_beyond_noise:
        return f"has not changed beyond the noise of {duration(change.noise)}"
    amount = _percent(abs(change.seconds), change.before, "") or duration(abs(change.seconds))
    return f"is {amount} {'slower' if change.seconds > 0 else 'faster'}"


class Row(NamedTuple):
    depth: int
    name: str
    figures: list[str]  # Before, after, the change as a time and as a percentage, and its noise
    is_sure: bool


def rows(before: StageSummary, after: StageSummary) -> Iterator[Row]:
    olds, news = ({row[:2]: row[2] for row in outline.rows(stage)} for stage in (before, after))
    for depth, name in olds | news:
        old, new = olds.get((depth, name)), news.get((depth, name))
        if old or new:
            change = Change.of(old, new)
            figures = [
                duration(change.before) if old else "-",
                duration(change.after) if new else "-",
                ("-" if change.seconds < 0 else "+") + duration(abs(change.seconds)),
                _percent(change.seconds, change.before, "+"),
                "unknown" if change.noise is None else duration(change.noise),
            ]
            yield Row(depth, name, figures, change.is_beyond_noise)


def _costly_findings(summary: Summary) -> dict[str, list[Finding]]:
    """By kind and stage. A cause that has moved to another rank has not gone."""
    findings = defaultdict(list)
    for finding in summary.findings:
        if finding.kind != "compute_bound":
            findings[f"{finding.kind} ({finding.stage})"].append(finding)
    return dict(findings)


def _share(findings: list[Finding]) -> str:
    share = sum(it.share for it in findings)
    return f"{share:.0%} of the time" if share else "no time of its own"


def _add_changes(sheet: Sheet, name: str, before: StageSummary, after: StageSummary) -> None:
    width = max(min(_NAME_WIDTH, sheet.console.width - _FIGURES_WIDTH), 12)
    widths = {"before": 9, "after": 9, "change": 10, "": 8, "noise": 9}
    columns = (
        Column(title, width=it, justify="right", no_wrap=True) for title, it in widths.items()
    )
    table = sheet.add_table(f"{name}, steady means", width, *columns, Column(width=1))
    for row in rows(before, after):
        label, style = sheet.name(row.depth + 1, row.name, width), "" if row.is_sure else "dim"
        table.add_row(label, *row.figures, "*" * row.is_sure, style=style)
    sheet.add_lines(["* beyond the noise"], indent=2, style="dim")


def _percent(part: float, whole: float, sign: str) -> str:
    """Nothing where the whole is so small that a percentage would say nothing."""
    return f"{part / whole:{sign}.1%}" if abs(part) < 100 * whole else ""


def _setup(summary: Summary, stage: StageSummary) -> dict[str, str]:
    loaders = stage.input.loaders
    sizes = _batch_sizes(stage)
    if not sizes and stage.batch_size:  # The mean would differ with a short last batch.
        sizes = [round(stage.batch_size)]
    # A device is "cpu", or "cuda:0" and its model.
    models = sorted({row.device.partition(" ")[2] for row in summary.ranks} - {""})
    return {
        "GPU": listed(models or ["none"]),
        "ranks": f"{summary.world_size:,}",
        "batch size": listed(sizes or ["unknown"]),
        "workers": listed([loader.num_workers or 0 for loader in loaders] or [0]),
        "clock": outline.clock_name(summary),
    }
