"""Advice on what workflows spend their time on."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field

from keyrun.forge.actions_values import Run
from keyrun.insights.definitions import is_job
from keyrun.insights.runner_names import host_of
from keyrun.insights.values import Advice, Numbers
from keyrun.insights.window import Placed, Window
from keyrun.model.units import format_span
from keyrun.model.wording import counted
from keyrun.workflows import situations
from keyrun.workflows.workflow import Job, Step, Workflow

ENOUGH_RUNS = 3
SLOW_STEP_S = 300
SLOW_INSTALL_S = 20
WASTED_MINUTES = 5
MOST_OF_A_KIND = 5

_INSTALLS = re.compile(
    r"\b(?:(?:npm|pnpm|bun) (?:ci|i|install)|yarn(?: install| --\S+|\s*$)|"
    r"(?:pip3?|poetry|pipenv|pdm|bundle|composer) install|"
    r"uv sync|go mod download|cargo (?:fetch|build|test|check|clippy)|dotnet restore|mvnw?|gradlew?)(?![\w-])",
    re.MULTILINE,
)
_CACHES_UNASKED = re.compile(
    r"(?i)cache|^[.$]/|^gradle/|/setup-(?:uv|rust-toolchain)@|^actions/setup-go@(?!v[123]\b)|/composer-install@"
)


@dataclass
class _Times:
    """Of a job's passes."""

    passes: int = 0
    seconds: int = 0
    on_fresh_machines: int = 0
    steps: Counter[str] = field(default_factory=Counter)


@dataclass
class _Waste:
    runs: int = 0
    jobs: int = 0
    seconds: float = 0


class WorkflowAdviser:
    def __init__(self, window: Window) -> None:
        self._window = window
        self._times: defaultdict[tuple[str, str], _Times] = defaultdict(_Times)
        self._drafts: defaultdict[str, _Waste] = defaultdict(_Waste)
        self._superseded: defaultdict[str, _Waste] = defaultdict(_Waste)
        self._latest: dict[object, tuple[str, list[tuple[float, float]]]] = {}

    def add(self, run: Run, jobs: list[Placed]) -> None:
        for job, _, place in jobs:
            if job.has_passed:
                times = self._times[run.workflow, job.name]
                times.passes, times.seconds = times.passes + 1, times.seconds + job.run_s
                times.on_fresh_machines += place.side == "github" or place.is_fleeting or bool(host_of(job.runner))
                for step in job.steps:
                    times.steps[step.name] += step.seconds
        if run.is_draft:
            waste = self._drafts[run.workflow]
            waste.runs, waste.jobs = waste.runs + 1, waste.jobs + len(jobs)
            waste.seconds += sum(each.job.run_s for each in jobs)
        is_own_branch = run.fork or run.branch != self._window.facts.about.default_branch
        if run.event in ("push", "pull_request", "pull_request_target") and is_own_branch:
            self._note_successor(run, jobs)

    def advice(self) -> Iterator[Advice]:
        for kind in (self._slow_steps, self._uncached, self._on_drafts, self._on_superseded):
            yield from (each for _, each in sorted(kind(), key=lambda each: -each[0])[:MOST_OF_A_KIND])

    def _note_successor(self, run: Run, jobs: list[Placed]) -> None:
        line = run.workflow, run.event, run.fork, run.branch
        commit, spans = self._latest.get(line, (run.commit_id, []))
        late_s = sum(max(0, end - max(start, run.created_at)) for start, end in spans)
        if late_s and commit != run.commit_id:
            self._superseded[run.workflow].runs += 1
            self._superseded[run.workflow].seconds += late_s
        counted_jobs = (
            job for job, _, _ in jobs if job.attempt == 1 and job.was_picked_up and run.conclusion != "cancelled"
        )
        self._latest[line] = run.commit_id, [(job.started_at, job.ended_at) for job in counted_jobs]

    def _slow_steps(self) -> Iterator[tuple[float, Advice]]:
        for (path, job), times in self._times.items():
            step, seconds = next(iter(times.steps.most_common(1)), ("", 0))
            if times.passes >= ENOUGH_RUNS and (mean_s := round(seconds / times.passes)) >= SLOW_STEP_S:
                share = min(1, seconds / (times.seconds or 1))
                message = (
                    f'The step "{step}" of "{job}" takes {format_span(mean_s)} on average over '
                    f"{counted(times.passes, 'pass', 'passes')}, {share:.0%} of the job. "
                    "Split it up, or cache its work."
                )
                numbers: Numbers = {"job": job, "step": step, "passes": times.passes, "mean_s": mean_s}
                yield (
                    seconds,
                    Advice("slow_step", message, numbers | {"share": round(share, 2)}, self._window.name, path),
                )

    def _uncached(self) -> Iterator[tuple[float, Advice]]:
        for workflow, job in self._window.definitions.jobs():
            installs = [step for step in job.steps if _INSTALLS.search(step.run)]
            if not installs or any(map(_caches, job.steps)):
                continue
            matches = is_job(workflow, job)
            # A machine that lasts keeps its downloads.
            ran = [each for key, each in self._times.items() if each.on_fresh_machines and matches(*key)]
            passes, names = sum(each.passes for each in ran), set(map(_step_name, installs))
            seconds = sum(each.steps[name] for each in ran for name in names)
            if passes >= ENOUGH_RUNS and (mean_s := round(seconds / passes)) >= SLOW_INSTALL_S:
                message = (
                    f'"{job.id}" fetches its dependencies with no cache. The steps that do so take '
                    f"{format_span(mean_s)} on average, {seconds / 60:,.0f} minutes in {passes:,} passes. "
                    "Set `cache` on its setup action, or add actions/cache."
                )
                numbers: Numbers = {
                    "job": job.id,
                    "passes": passes,
                    "mean_s": mean_s,
                    "minutes": round(seconds / 60, 1),
                }
                yield (
                    seconds,
                    Advice("uncached_dependencies", message, numbers, self._window.name, *installs[0].node.at),
                )

    def _on_drafts(self) -> Iterator[tuple[float, Advice]]:
        definitions = self._window.definitions
        for path, waste in self._drafts.items():
            if not (workflow := definitions.workflows.by_path.get(path)) or waste.seconds < WASTED_MINUTES * 60:
                continue
            draft, ready = (
                [(each.name, each.runs) for each in definitions.placements(workflow, occasion)]
                for occasion in (situations.pull_request(definitions.repository, is_draft=x) for x in (True, False))
            )
            if draft == ready and not any(
                "pull_request.draft" in str(each.content) for each in workflow.node.strings()
            ):
                message = (
                    f"Drafts run all of this workflow: {counted(waste.runs, 'run')} took {waste.seconds / 60:,.0f} "
                    "minutes. Give its long jobs `if: ${{ !github.event.pull_request.draft }}`, and add the type "
                    "ready_for_review."
                )
                numbers: Numbers = {"runs": waste.runs, "jobs": waste.jobs, "minutes": round(waste.seconds / 60, 1)}
                at = workflow.node["on"].at
                yield waste.seconds, Advice("drafts_run_everything", message, numbers, self._window.name, *at)

    def _on_superseded(self) -> Iterator[tuple[float, Advice]]:
        for path, waste in self._superseded.items():
            workflow = self._window.definitions.workflows.by_path.get(path)
            if waste.seconds >= WASTED_MINUTES * 60 and not (workflow and _cancels(workflow)):
                message = (
                    f"{counted(waste.runs, 'run')} went on for {waste.seconds / 60:,.0f} minutes after a newer push. "
                    "Add `concurrency: {group: '${{ github.workflow }}-${{ github.ref }}', cancel-in-progress: true}`."
                )
                numbers: Numbers = {"runs": waste.runs, "minutes": round(waste.seconds / 60, 1)}
                yield waste.seconds, Advice("superseded_runs", message, numbers, self._window.name, path)


def _step_name(step: Step) -> str:
    """As GitHub shows it."""
    return " ".join((step.name or f"Run {step.run.strip().splitlines()[0]}").split())


def _caches(step: Step) -> bool:
    given = step.node["with"].content
    asked = (node.content for name, node in given.items() if "cache" in name.lower()) if isinstance(given, dict) else ()
    return any(each not in (None, False, "", "false") for each in asked) or bool(_CACHES_UNASKED.search(step.uses))


def _cancels(workflow: Workflow) -> bool:
    def has_it(holder: Workflow | Job) -> bool:
        node = holder.node["concurrency"]
        return isinstance(node.content, dict) and node["cancel-in-progress"].content not in (None, False, "false")

    return has_it(workflow) or all(map(has_it, workflow.jobs))
