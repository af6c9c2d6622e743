"""Where a job ran: at GitHub, on which own machine, or nowhere."""

import fnmatch
import re
from collections.abc import Callable, Iterable, Sequence
from typing import Literal, NamedTuple

from keyrun.forge.actions_values import Job, Runner
from keyrun.insights.prices import System, guessed_kind, image_kind, system_of
from keyrun.insights.runner_names import host_of, lasting_name
from keyrun.insights.settings import CostSettings
from keyrun.insights.values import HOSTED, NEVER_PICKED_UP

_HOSTED_NAME = re.compile(r"GitHub Actions \d+|Hosted Agent")
_LARGER_SUFFIX = re.compile(r"_[0-9a-f]{12}|-100\d{7}")
"""GitHub names a larger runner's machines after it."""
_SEVERAL, _MANY = 3, 10


class Place(NamedTuple):
    name: str
    side: Literal["github", "own", "none"]
    system: System = "linux"
    kind: str | None = None
    """At GitHub, whose price applies, if that is known."""
    is_fleeting: bool = False
    """Runners that each took one job."""


NOWHERE = Place(NEVER_PICKED_UP, "none")


class Places:
    def __init__(
        self,
        settings: CostSettings,
        listed: Sequence[Runner],
        by_labels: Iterable[tuple[tuple[str, ...], int, int]],
        machine_of: Callable[[str], str | None] = host_of,
    ) -> None:
        """`machine_of` is what is known of a runner apart from the settings, which win."""
        self._machine_of = machine_of
        self._listed = {runner.name: runner for runner in listed}
        self._kinds = {label.lower(): kind for label, kind in settings.labels.items()}
        self._one_job = {labels: runners for labels, runners, jobs in by_labels if runners >= max(_SEVERAL, 0.9 * jobs)}
        self._fleeting = {labels for labels, runners in self._one_job.items() if runners >= _MANY}
        self._machines = [
            (machine.name, re.compile("|".join(map(_pattern, machine.runners or [machine.name])), re.IGNORECASE))
            for machine in settings.machines
        ]
        self._known: dict[object, Place] = {}

    def of(self, job: Job) -> Place:
        if not job.was_picked_up:
            return NOWHERE
        runner = None if self._is_hosted(job) else job.runner
        if (runner, job.labels) not in self._known:
            if len(self._known) > 5000:
                self._known.clear()
            place = self._at_github(job.labels) if runner is None else self._own(runner, job.labels)
            self._known[runner, job.labels] = place
        return self._known[runner, job.labels]

    def of_listed(self, runner: Runner) -> Place:
        """One of a kind that takes one job goes with the rest of them."""
        has = {label.lower() for label in runner.labels}
        asked = next((each for each in sorted(self._fleeting) if each and {e.lower() for e in each} <= has), None)
        return self._own(runner.name, asked if asked and not image_kind(asked) else runner.labels)

    def kind_of(self, labels: Sequence[str]) -> str | None:
        """If they are sure to ask for one of GitHub's runners."""
        return next(filter(None, (self._kinds.get(label.lower()) for label in labels)), None) or image_kind(labels)

    def _is_hosted(self, job: Job) -> bool:
        if job.runner_group == "GitHub Actions" or _HOSTED_NAME.fullmatch(job.runner):
            return True
        if (
            job.runner in self._listed
            or host_of(job.runner)
            or any(label.lower() == "self-hosted" for label in job.labels)
        ):
            return False
        if any(label.lower() in self._kinds for label in job.labels):
            return True
        is_named_so = any(_LARGER_SUFFIX.fullmatch(job.runner.removeprefix(label)) for label in job.labels)
        return is_named_so or (not job.runner_group and image_kind(job.labels) is not None)

    def _at_github(self, labels: tuple[str, ...]) -> Place:
        return Place(HOSTED, "github", system_of(labels), self.kind_of(labels) or guessed_kind(labels))

    def _own(self, runner: str, labels: tuple[str, ...]) -> Place:
        system = system_of(self._listed[runner].labels if runner in self._listed else labels)
        told = self._machine_of(runner)
        names = runner, lasting_name(runner), *filter(None, [told])
        if machine := next((name for name, pattern in self._machines if any(map(pattern.match, names))), None):
            return Place(machine, "own", system)
        # Pods and throwaway virtual machines have a new host name for each job.
        if told and (host_of(runner) or labels not in self._fleeting):
            return Place(_distinct(told), "own", system)
        if labels in self._fleeting or not runner:
            return Place(f"one-job runners ({', '.join(labels)})", "own", system, is_fleeting=True)
        return Place(
            _distinct(runner), "own", system, is_fleeting=labels in self._one_job and runner not in self._listed
        )


def _distinct(name: str) -> str:
    return f"{name} (own)" if name in (HOSTED, NEVER_PICKED_UP) else name


def _pattern(text: str) -> str:
    return fnmatch.translate(text.replace("[", "[[]"))
