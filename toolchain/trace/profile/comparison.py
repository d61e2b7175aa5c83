"""Compares two profiles on a machine whose speed drifts.

Between two profiles, a shared machine may change its speed by far more than the spread within either. The launches
that run the same code in both builds are the control: their times give the drift, and are no change themselves.
"""

import math
from collections import defaultdict, deque
from collections.abc import Collection, Iterable
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from toolchain.errors import ToolchainError
from toolchain.trace import units
from toolchain.trace.profile.document import IN_TURNS, Profile, ProfiledLaunch
from toolchain.trace.profile.saved import LaunchTimes

_NEGLIGIBLE_SHARE = 0.001  # of a model's time
_LEAST_CONTROL = 0.1  # the share of the time that unchanged launches must take, to tell the drift
_OTHER_DATA = 2.5  # how much slower the same code must be, beyond the drift, for its data to be the cause


class Loss(NamedTuple):
    microseconds: float  # at the speed that the machine had in the old profile
    noise: float  # what the spread of the runs could account for


@dataclass(frozen=True)
class ComparedTimes:
    old: LaunchTimes
    new: LaunchTimes
    threshold: float  # the fraction by which a time must move to count as changed
    same_data: bool = True  # whether the builds have the same weights and examples, as far as is known

    @cached_property
    def profiles(self) -> tuple[Profile, Profile] | None:
        """Both profiles, if both have a spread. Otherwise their times are taken as they are."""
        old, new = self.old.profile, self.new.profile
        return (old, new) if old and new and min(old.profiled_runs, new.profiled_runs) > 1 else None

    @cached_property
    def in_turns(self) -> bool:
        return self.profiles is not None and all(one.timing_method.endswith(IN_TURNS) for one in self.profiles)

    @cached_property
    def unchanged(self) -> dict[str, str]:
        """The old key of each new launch that runs the same code as often, and at a speed that the drift explains."""
        pairs = self._same_code
        if self.profiles is None:
            return {}
        new = self.profiles[1]
        if self._is_same_work:
            return pairs
        typical = self._typical_ratio(pairs.items())

        def is_slower(new_key: str, old_key: str) -> bool:
            before, after = self._old[old_key], self._new[new_key]
            is_noticeable = after.time_us > 10 * _NEGLIGIBLE_SHARE * new.total_us
            least = min(
                after.time_us / typical - _OTHER_DATA * before.time_us, _least(after) - _OTHER_DATA * _least(before)
            )
            return is_noticeable and least > 0

        return {new_key: old_key for new_key, old_key in pairs.items() if not is_slower(new_key, old_key)}

    @cached_property
    def drift(self) -> float | None:
        """The machine's slowness in the new profile over that in the old, or None if nothing shows it."""
        if self.in_turns or (self.profiles and self.profiles[1].device == "cuda"):
            return 1.0
        before = sum(self.old.times[key] for key in self.unchanged.values())
        after = sum(self.new.times[key] for key in self.unchanged)
        return after / before if after and before > _LEAST_CONTROL * self.old_total else None

    @cached_property
    def hint_of_drift(self) -> float:
        """The drift in the fastest runs of the unchanged launches, if those are too short to be the control. Else 1."""
        before = sum(_least(self._old[key]) for key in self.unchanged.values())
        after = sum(_least(self._new[key]) for key in self.unchanged)
        return after / before if self.drift is None and before and after else 1.0

    @cached_property
    def only_the_machine_differs(self) -> bool:
        if self.profiles is None:
            return False
        waits = [sum(finding.kind == "host_wait" for finding in one.findings or ()) for one in self.profiles]
        is_same = self._is_same_work if self.in_turns else len(self.unchanged) == len(self._old) == len(self._new)
        return is_same and waits[0] == waits[1]

    @cached_property
    def old_total(self) -> float:
        return sum(self.old.times.values())

    @cached_property
    def new_total(self) -> float:
        return sum(self.new.times.values())

    def loss(self, old_keys: Collection[str], new_keys: Collection[str]) -> Loss:
        """Returns the time that some launches take beyond those that they replace.

        With no control, it compares each launch's fastest run, which a busy machine changes least.
        """
        before = sum(self.old.times[key] for key in old_keys)
        after = sum(self.new.times[key] for key in new_keys)
        if self.profiles is None:
            return Loss(after - before, 0.0)
        olds = [self._old[key] for key in old_keys if key in self._old]  # a profile lists one function's launches
        news = [self._new[key] for key in new_keys if key in self._new]
        if self.drift is None:
            scale = self.old_total / (sum(map(_least, self._old.values())) or 1.0)
            return Loss((sum(map(_least, news)) - sum(map(_least, olds))) * scale, 0.0)
        variance = sum(one.spread_us**2 for one in olds) / self.profiles[0].profiled_runs
        variance += sum((one.spread_us / self.drift) ** 2 for one in news) / self.profiles[1].profiled_runs
        return Loss(after / self.drift - before, 2 * math.sqrt(variance))  # twice the error of the medians

    def launch_differs(self, old_key: str, new_key: str) -> bool:
        if new_key in self.unchanged:
            return False
        lost, noise = self.loss([old_key], [new_key])
        return abs(lost) > noise and self.differ(self.old.times[old_key], self.old.times[old_key] + lost)

    def differ(self, old: float, new: float) -> bool:
        negligible = _NEGLIGIBLE_SHARE * min(self.old_total, self.new_total)
        return abs(new - old) > max(self.threshold * old, negligible)

    def slowdown(self) -> Loss:
        """Returns what the whole model has lost, of `old.latency_us`."""
        if self.only_the_machine_differs:
            return Loss(0.0, 0.0)
        if self.profiles is None or self.in_turns:
            return Loss(self.new.latency_us - self.old.latency_us, 0.0)
        lost, noise = self.loss(self._old.keys() - self.unchanged.values(), self._new.keys() - self.unchanged.keys())
        if self.profiles[1].device == "cuda":  # the gaps between launches count too
            return Loss(self.new.latency_us - self.old.latency_us, noise)
        scale = self.old.latency_us / (self.old_total or 1.0)
        return Loss(lost * scale, noise * scale)

    def check_comparable(self) -> None:
        """Raises unless the profiles were taken on one kind of machine, with equal threads and sizes."""
        if not (self.old.profile and self.new.profile):
            return
        old, new = _conditions(self.old.profile), _conditions(self.new.profile)
        for name in old:
            if name in new and old[name] != new[name]:
                raise ToolchainError(
                    f"the profiles are from different {name}: {old[name]}, and {new[name]}. Their times cannot be "
                    "compared. Profile both builds in the same way on one machine, or use --measure."
                )

    @cached_property
    def _old(self) -> dict[str, ProfiledLaunch]:
        return {launch.key: launch for launch in self.profiles[0].launches} if self.profiles else {}

    @cached_property
    def _new(self) -> dict[str, ProfiledLaunch]:
        return {launch.key: launch for launch in self.profiles[1].launches} if self.profiles else {}

    @cached_property
    def _is_same_work(self) -> bool:
        """Whether both profiles ran the same code on the same data."""
        if self.profiles is None or self.profiles[0].inputs_file != self.profiles[1].inputs_file:
            return False
        return self.same_data and len(self._same_code) == len(self._old) == len(self._new)

    @cached_property
    def _same_code(self) -> dict[str, str]:
        """Pairs the launches that have the same code. Those of the same module and source text go first."""
        if self.profiles is None:
            return {}
        is_one_build = self.profiles[0].build_id == self.profiles[1].build_id is not None
        has_codes = all(launch.code for profile in self.profiles for launch in profile.launches)
        if not (has_codes or is_one_build):  # a profile of the first release has no codes
            return {}

        def code(launch: ProfiledLaunch) -> object:
            return (launch.code if has_codes else (launch.key, launch.flops, launch.bytes)), launch.calls

        pairs: dict[str, str] = {}
        for feature in (lambda one: (code(one), one.modules[:1], one.line and one.line.text), code):
            waiting, taken = defaultdict(deque), set(pairs.values())  # type: ignore[var-annotated]
            for key, launch in self._old.items():
                if key not in taken:
                    waiting[feature(launch)].append(key)
            for key, launch in self._new.items():
                if key not in pairs and waiting[feature(launch)]:
                    pairs[key] = waiting[feature(launch)].popleft()
        return pairs

    def _typical_ratio(self, pairs: Iterable[tuple[str, str]]) -> float:
        """Returns the lower quartile of the new times over the old, weighted by the old."""
        timed = [(self.new.times[new], self.old.times[old]) for new, old in pairs if self.old.times[old]]
        remaining = sum(before for _, before in timed) / 4
        for after, before in sorted(timed, key=lambda pair: pair[0] / pair[1]):
            remaining -= before
            if remaining <= 0 and after and len(timed) > 1:
                return after / before
        return 1.0


def _least(launch: ProfiledLaunch) -> float:
    return launch.time_us * min(1.0 if launch.fastest is None else launch.fastest, 1.0)


def _conditions(profile: Profile) -> dict[str, str]:
    """Returns what a profile's times depend on besides the build, by the plural that an error message uses."""
    found = {"devices": profile.device}
    if profile.function:
        found["functions"] = profile.function
    if profile.machine:
        found["machines"] = profile.machine
    if profile.ceilings:
        found["machines, with other processors"] = profile.ceilings.processor
    if profile.threads:
        found["numbers of threads"] = units.counted(profile.threads, "thread")
    return found | {f"values of the size {name}": str(value) for name, value in profile.sizes.items()}
