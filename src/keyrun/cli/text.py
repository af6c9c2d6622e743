"""Each operation's value, as text for people."""

from __future__ import annotations

import shlex
from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from keyrun.model.results import TaskRun
from keyrun.model.units import format_duration, format_size
from keyrun.model.wording import command, counted, first_reason, reason

if TYPE_CHECKING:
    from keyrun.ci.values import ServerRunDetail
    from keyrun.local.doctor import Diagnosis
    from keyrun.local.explain import Explanation
    from keyrun.local.history import RunDetail, Runs
    from keyrun.local.init import Initialized
    from keyrun.local.lock import Locked
    from keyrun.local.outputs import Outputs
    from keyrun.local.plan import Plan as Plan
    from keyrun.local.replay import Replay, Share, TaskShare
    from keyrun.local.run import Run as Run
    from keyrun.store.eviction import Eviction

LISTED = 20
_EXCUSES = {"pre_existing": "; it fails alike at the base", "flaky": "; it has also passed with the same key"}


def run(value: Run | ServerRunDetail) -> str:
    failed = [task for task in value.tasks if task.status == "FAILED"]
    lines = table(("failed:", task.task, f"{task.message}{_EXCUSES.get(task.verdict, '')}") for task in failed[:LISTED])
    flaky = [task for task in value.tasks if task.verdict == "flaky" and task.status == "PASSED"]
    lines += table(
        ("flaky:", t.task, t.message or "it passed, but has also failed with the same key") for t in flaky[:LISTED]
    )
    if tested := next((task for task in failed if task.execution), None):
        name = shlex.quote(tested.task)
        lines.append(f"Next: `keyrun failures` for the errors, `keyrun repro {name}` for a shell.")
    lines += [f"note: {note}" for note in value.notes] if value.counts["ran"] else []  # they have scrolled away
    return "\n".join([*lines, f"{value.status}  {counts_of(value.counts)}  ({value.run})"])


def plan(value: Plan, explain: bool) -> str:
    rows: list[tuple[str, ...]] = []
    for task in value.tasks:
        if explain:
            rows.append((task.state, task.task, f"key {task.key[:12]}" if task.key else "key not known yet"))
            rows += [("", "", reason(why)) for why in task.reasons]
        elif task.state != "hit":
            rows.append((task.state, task.task, first_reason(task.reasons)))
    lines = table(rows)
    if changes := value.changes:
        groups = {"added": changes.added, "removed": changes.removed, "redefined": changes.redefined}
        listed = [f"  {label}: {', '.join(names)}" for label, names in groups.items() if names]
        lines += [f"Definitions since {changes.merge_base[:12]}:{'' if listed else ' unchanged'}", *listed]
    return "\n".join([*lines, counts_of(value.counts)])


def explanation(value: Explanation) -> str:
    source = {"hit": "a hit", "joined": "joined another execution", "ran": "ran", None: "not executed"}[value.source]
    lines = [f"{value.task}: {value.status}{', flaky' if value.flaky else ''} ({source}, in {value.run})"]
    rows = [("message", value.message)] if value.message else []
    rows += labelled("why", map(reason, value.reasons))
    if value.source == "hit":
        rows.append(("why", "a pass with the same key was stored"))
    if value.key:
        rows.append(("key", value.key))
    if value.manifest:
        own = value.manifest["task"]
        rows += labelled("command", command(own["command"]).strip().splitlines())
        rows += labelled("inputs", [path or "." for path in own["inputs"]])
        rows += labelled("outputs", own["outputs"])
        rows += labelled("env", [f"{name}={text}" for name, text in own["env"]])
        rows += labelled("toolchains", own["tools"])
        rows += labelled("deps", [f"outputs {digest[:12]}" for digest in value.manifest["deps"]])
        rows.append(("sandbox", f"{own['level']}, {own['platform']}, root {own['root'][:17]}"))
    if execution := value.execution:
        spent = f"{format_duration(execution.duration_s)}, {format_duration(execution.cpu_s)} of processor time"
        peak = f", {format_size(execution.peak_memory)} at most" if execution.peak_memory else ""
        rows.append(("executed", f"{execution.started_at}, for {spent}{peak}"))
        rows += labelled(
            "isolation", [execution.isolation + f", image {(execution.vm_image or '')[:12]}" * bool(execution.vm_image)]
        )
        rows += labelled("limits", [f"{name} by {means}" for name, means in execution.limits_enforced.items()])
        fetches = sorted(execution.fetches or (), key=lambda fetch: (not fetch["error"], fetch["pinned"]))
        rows += labelled("fetched", map(_fetch, fetches))
        if execution.expires_at:
            at_once = execution.expires_at == execution.started_at
            rows.append(("reused", "never, as a fetch failed" if at_once else f"until {execution.expires_at}"))
    return "\n".join(lines + table(("", *row) for row in rows))


def _fetch(fetch: Mapping[str, Any]) -> str:
    if fetch["error"]:
        return f"{fetch['url']} failed: {fetch['error']}"
    got = f"sha256:{fetch['sha256'][:12]}, {format_size(fetch['size'])}" if fetch["status"] < 300 else fetch["status"]
    return f"{fetch['url']} ({got}, {'pinned' if fetch['pinned'] else 'not pinned'})"


def outputs(value: Outputs) -> str:
    if not value.outputs:
        return f"{value.task} declares no outputs."
    amount = f"{counted(value.files, 'file')}, {format_size(value.size)}"
    wrote = f"Wrote {', '.join(value.outputs)} under {value.to} ({amount})."
    return "\n".join([*table(labelled("removed", value.removed)), wrote])


def runs(value: Runs) -> str:
    rows = [
        (r.run, r.status, r.started_at, took(r.duration_s), (r.commit or "working tree")[:12], counts_of(r.counts))
        for r in value.runs
    ]
    return "\n".join(table(rows)) or "No runs yet."


def run_detail(value: RunDetail) -> str:
    spent = f", took {took(value.duration_s)}" if value.duration_s else ""
    heading = f"{value.run} of {value.commit or 'the working tree'}, started {value.started_at}{spent}"
    rows = [(t.status, t.source or "", t.task, took(t.duration_s), outcome(t)) for t in value.tasks]
    return "\n".join([heading, *table(rows), f"{value.status}  {counts_of(value.counts)}"])


def outcome(task: TaskRun) -> str:
    return task.message or ("flaky" if task.flaky else first_reason(task.reasons))


def locked(value: Locked) -> str:
    rows = [
        ("pinned" if p.changed else "kept", p.request, p.platform, counted(p.packages, "package")) for p in value.pins
    ]
    rows += [("pinned" if p.changed else "kept", p.git, p.rev, p.commit[:12]) for p in value.libraries]
    rows += [("pinned" if p.changed else "kept", p.task, "timings", took(p.seconds)) for p in value.timings]
    rows += [("pinned", "GPU", value.gpu, "")] if value.gpu else []
    return "\n".join(
        [*table(rows), f"Wrote {value.path}. Commit it." if value.changed else f"{value.path} is up to date."]
    )


def initialized(value: Initialized) -> str:
    if not value.written:
        return value.text.rstrip("\n")
    wrote = f"Wrote {value.path}, with {counted(len(value.tasks), 'task')}."
    return "\n".join([*(f"note: {note}" for note in value.notes), wrote, "Next: `keyrun lock` pins the toolchains."])


def replay(value: Replay) -> str:
    def hits(share: Share | TaskShare) -> tuple[str, str]:
        return f"{share.share or 0:.0%}".rjust(4), f"{share.hits} of {share.planned}"

    lines = [f"Hits over {counted(value.commits, 'commit')}:"]
    lines += table([("", *hits(value.all), "all tasks"), ("", *hits(value.tests), "test tasks")])
    missed = (task for task in value.tasks if task.hits < task.planned)
    if worst := sorted(missed, key=lambda task: task.hits - task.planned)[:LISTED]:
        lines += ["", "Hits of the tasks that missed most:", *table(("", *hits(task), task.task) for task in worst)]
    rows = [
        (
            "",
            str(cost.misses),
            str(cost.sole_misses),
            cost.name if cost.kind == "input" else f"{cost.kind} {cost.name}",
            cost.advice,
        )
        for cost in value.inputs
    ]
    lines += ["", "What cost the most misses:", *table([("", "misses", "alone", "cause", ""), *rows])] if rows else []
    if value.narrowings:
        lines += ["", "If these tasks never read these files, add to .keyrun/ci.star (a new one needs discover() too):"]
    for narrowing in value.narrowings:
        more = f", with {len(narrowing.overrides) - 1} more in --json" if len(narrowing.overrides) > 1 else ""
        lines.append(f"  {narrowing.overrides[0]}  # {counted(narrowing.hits_gained, 'more hit')}{more}")
    if value.unplanned:
        commit, why = value.unplanned[-1]
        lines += ["", f"Left out: {counted(len(value.unplanned), 'commit')} with errors, such as {commit[:12]}: {why}"]
    return "\n".join(lines)


def diagnosis(value: Diagnosis) -> str:
    rows: list[tuple[str, ...]] = []
    for finding in value.checks:
        rows.append((finding.status, finding.name, finding.detail))
        rows += [("", "", f"fix: {finding.fix}")] if finding.fix else []
    return "\n".join([*table(rows), "Tasks can run here." if value.ok else "Tasks cannot run here."])


def eviction(value: Eviction) -> str:
    before, after, bound = map(format_size, (value.size_before, value.size_after, value.max_size))
    evicted = counted(value.executions_evicted, "execution")
    return f"The store went from {before} to {after}, with a bound of {bound}. Evicted {evicted}."


def took(seconds: float | None) -> str:
    return "" if seconds is None else format_duration(seconds)


def counts_of(counts: Mapping[str, int]) -> str:
    parts = [f"{n} {name.replace('_', ' ')}" for name, n in counts.items() if n and name != "tasks"]
    return counted(counts["tasks"], "task") + (f": {', '.join(parts)}" if parts else "")


def labelled(label: str, values: Iterable[str]) -> list[tuple[str, str]]:
    listed = list(values)
    if len(listed) > LISTED:
        listed[LISTED:] = [f"and {len(listed) - LISTED} more (see --json)"]
    return [("" if position else label, value) for position, value in enumerate(listed)]


def table(rows: Iterable[Sequence[str]]) -> list[str]:
    listed = list(rows)
    widths = [min(48, max(map(len, column))) for column in zip(*listed, strict=True)]
    return ["  ".join(map(str.ljust, row, widths)).rstrip() for row in listed]
