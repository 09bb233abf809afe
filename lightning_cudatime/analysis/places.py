"""Says where in the code some time has gone, from a rank's profiles."""

from __future__ import annotations

from collections.abc import Collection, Iterable
from dataclasses import replace
from pathlib import PureWindowsPath
from typing import Any, NamedTuple

from lightning_cudatime.analysis.roles import MODEL
from lightning_cudatime.analysis.sites import OUTSIDE
from lightning_cudatime.model.schema import Line, Profile, Site
from lightning_cudatime.words import listed

# A function is named if it has this share of the time in question, and the second if it has that.
_LEAST_SHARE, _LEAST_FURTHER_SHARE = 0.1, 0.2
# Sampling raises the share of Python's own work by up to this factor, and hardly slows a layer.
_MOST_DISTORTION = 2.0


class Place(NamedTuple):
    """Sites, the costliest first, and the seconds that their shares are of."""

    sites: list[Site]
    whole: float

    def __bool__(self) -> bool:
        return bool(self.sites) and self.sites[0].seconds >= _LEAST_SHARE * self.whole > 0

    @property
    def share(self) -> float:
        """Of the first site, as the sentence gives it."""
        return self._share(self.sites[0])

    def sentence(self, what: str, most: int = 2) -> str:
        """With a space before it, or empty if nothing stands out."""
        if not self:
            return ""
        first, *others = self.sites
        parts = [f"{self._share(first):.0%} of {what} is in {describe(first)}"]
        parts += (
            f"{self._share(it):.0%} in {describe(it, briefly=True)}"
            for it in others
            if it.seconds >= _LEAST_FURTHER_SHARE * self.whole
        )
        return f" {'; '.join(parts[:most])}."

    def evidence(self) -> dict[str, Any]:
        if not self:
            return {}
        site = self.sites[0]
        return vars(site.line) | {"callee": site.callee, "function_share": self.share}

    def _share(self, site: Site) -> float:
        seconds = site.callee_seconds if _leads_with_callee(site) else site.seconds
        return min(seconds / self.whole, 1.0)


NOWHERE = Place([], 0.0)


def place_in(
    profile: Profile | None, phases: Collection[str] | None = None, hook: str | None = None
) -> Place:
    """By default in all phases. With a `hook`, only inside that."""
    if not profile:
        return NOWHERE
    names = profile.phases if phases is None else phases
    sites = [it for it in profile.sites if (it.phase or OUTSIDE) in names]
    if hook:
        sites = [it for it in sites if it.hook == hook]
        return Place(_merged(sites), sum(it.seconds for it in sites))
    whole = sum(load.wall for name, load in profile.phases.items() if name in names)
    return Place(_merged(sites), whole)


def _merged(sites: Iterable[Site]) -> list[Site]:
    """A line may run in several phases."""
    by_line: dict[object, Site] = {}
    for it in sites:
        if known := by_line.get(key := (it.line, it.callee, it.role == MODEL)):
            in_callee = known.callee_seconds + it.callee_seconds
            it = replace(known, seconds=known.seconds + it.seconds, callee_seconds=in_callee)
        by_line[key] = it
    return sorted(by_line.values(), key=lambda it: -it.seconds)


def beyond(place: Place, usual: Place) -> Place:
    """What has come on top of the usual."""
    known = {_identity(it): it.seconds for it in usual.sites}
    sites = []
    for it in place.sites:
        if (seconds := it.seconds - known.get(_identity(it), 0.0)) > 0:
            callee_seconds = it.callee_seconds * seconds / it.seconds
            sites.append(replace(it, seconds=seconds, callee_seconds=callee_seconds))
    whole = max(place.whole - usual.whole, sum(it.seconds for it in sites))
    return Place(sorted(sites, key=lambda it: -it.seconds), whole)


def undistorted(sampled: float, profile: Profile, phase: str, seconds: float) -> float:
    """What some of Python's work takes of a phase's own `seconds` when nothing is sampled.

    That is those seconds, less what the rest of the phase took in the burst.
    """
    in_hooks = sum(it.seconds for it in profile.sites if it.phase == phase and it.hook)
    if not sampled or (whole := profile.phases[phase].wall - in_hooks) <= 0:
        return 0.0
    by_share = seconds * sampled / whole
    return min(max(seconds - (whole - sampled), by_share / _MOST_DISTORTION), by_share)


def describe(site: Site, *, briefly: bool = False) -> str:
    """As in "`ColorJitter.forward`, called from `Photos.__getitem__` (data.py:41)"."""
    text = at(site.line)
    if _leads_with_callee(site):
        text = f"`{site.callee}`, called from {text}"
    elif site.caller and not briefly:
        text += f", called from {at(site.caller)}"
        text += f", and mostly in `{site.callee}`" * bool(site.callee)
    return text + (f", in the region {site.region!r}" if site.region and not briefly else "")


def at(line: Line) -> str:
    return f"`{line.function}` ({PureWindowsPath(line.file).name}:{line.line})"  # Splits at / too.


def workers_regions(seconds: dict[str, float], whole: float) -> str:
    """The two longest that have a good part of that time, with a space before them."""
    longest = sorted(seconds.items(), key=lambda it: -it[1])[:2]
    parts = [
        f"{min(it / whole, 1):.0%} in the region {name!r}"
        for name, it in longest
        if it >= _LEAST_FURTHER_SHARE * whole > 0
    ]
    return f" A worker spends {listed(parts)}." if parts else ""


def _leads_with_callee(site: Site) -> bool:
    """A function that the user's own code calls is a thing to name by itself."""
    return bool(site.callee) and not site.caller


def _identity(site: Site) -> tuple[object, ...]:
    return site.phase, site.hook, site.line.function, site.line.file, site.role == MODEL
