"""torch.compile compiles a function again and again."""

from collections.abc import Iterator
from dataclasses import replace

from lightning_cudatime.analysis.places import at
from lightning_cudatime.analysis.rule import Rule, is_large, loop_time
from lightning_cudatime.model.phases import STEP
from lightning_cudatime.model.schema import Finding, Summary
from lightning_cudatime.words import duration

# Once for a size that turns out to vary and once for evaluation is how it is meant to work.
_LEAST_RECOMPILES = 3


def _is_a_compile(finding: Finding) -> bool:
    """The warm-up, or stalls that look like compilations, which have no period and no hook."""
    name, period = finding.evidence.get("name"), finding.evidence.get("period")
    is_stall = finding.kind == "stall" and finding.phase in STEP
    return name == "warm-up" or (is_stall and not (name or period))


class Recompilation(Rule):
    def in_run(self, summary: Summary, main_stage: str) -> Iterator[Finding]:
        """Of the rank that has lost most."""
        known = filter(None, (row.setup.compiles for row in summary.ranks))
        compiles = max(known, key=lambda record: record.recompile_seconds, default=None)
        if not (compiles and compiles.function) or compiles.recompiles < _LEAST_RECOMPILES:
            return
        if not (compiles.has_given_up or is_large(summary, compiles.recompile_seconds)):
            return
        seconds, reason = min(compiles.recompile_seconds, loop_time(summary)), compiles.reason
        text = (
            f"torch.compile has compiled {at(compiles.function)} {compiles.recompiles + 1:,} "
            f"times, and all compiles after a function's first took {duration(seconds)}. "
        )
        if reason:
            text += f"The last reason was {reason}. "
        if compiles.has_given_up:
            text += "It has reached its limit of versions, and runs new cases uncompiled. "
        if not reason:
            text += "TORCH_LOGS=recompiles prints the reasons."
        elif "size mismatch" in reason or ".size" in reason:
            text += "Compile with dynamic=True, or pad the inputs to a few fixed sizes."
        else:
            text += "Keep that value fixed, make it a tensor, or move it out of the compiled code."
        evidence = {
            "compiles": compiles.recompiles + 1,
            "reason": reason,
            **vars(compiles.function),
        }
        yield self.run_finding(summary, main_stage, seconds, text, evidence)

    def settle(self, own: Finding, findings: list[Finding]) -> list[Finding]:
        """Each compile is a stall or part of the warm-up too."""
        left, settled = own.cost, []
        for other in sorted(findings, key=lambda other: other.evidence.get("name") == "warm-up"):
            if other.cost and _is_a_compile(other):
                rest, left = max(other.cost - left, 0.0), max(left - other.cost, 0.0)
                if rest < other.cost / 2:
                    continue
                other = replace(other, cost=rest, share=other.share * rest / other.cost)
            settled.append(other)
        return settled
