"""What an admin should know before approving a change."""

from collections.abc import Iterator, Sequence

from keyrun.insights.placement.jobs import mentions
from keyrun.insights.placement.proposal import Proposal
from keyrun.insights.placement.runners import folded
from keyrun.insights.placement.values import Caution, CostChange, Move, Target, Waits
from keyrun.insights.placement.variable import EVERY_WORKFLOW
from keyrun.insights.prices import system_of
from keyrun.model.errors import Location, did_you_mean
from keyrun.model.units import format_span
from keyrun.model.wording import counted, money

_LONG_QUEUE_S = 300
_NAMED = 3


def cautions(proposal: Proposal, waits: Waits, cost: CostChange) -> list[Caution]:
    finders = _exposure, _runners, _systems, _containers, _renamed, _readers, _shadowed
    found = [each for find in finders for each in find(proposal)]
    if (p95 := waits.queue_s.p95) and p95 > _LONG_QUEUE_S:
        message = f"With {counted(waits.runners, 'runner')}, p95 of the wait would have been {format_span(p95)}."
        found.append(Caution("long_queue", message))
    if cost.list_usd_after > cost.list_usd_before:
        message = f"On GitHub these jobs would have cost {money(cost.list_usd_after)} before included minutes."
        found.append(Caution("paid_minutes", message))
    return found


def named(jobs: Sequence[Move]) -> str:
    names = list(dict.fromkeys(f'"{job.name}"' for job in jobs))
    return ", ".join(names[:_NAMED]) + (f" and {len(names) - _NAMED:,} more" if len(names) > _NAMED else "")


def _to_own(proposal: Proposal) -> list[Move]:
    moving = proposal.having("moves", "may_move")
    return [job for job in moving if any(each.side != "github" for each in proposal.targets_of(job))]


def _exposure(proposal: Proposal) -> Iterator[Caution]:
    facts, forks = proposal.ground.facts, proposal.ground.history.fork_jobs
    if all(each.side == "github" for each in proposal.targets):
        return
    if not facts.about.is_private:
        is_gated = facts.fork_approval == "all_external_contributors"
        step = "Read each before you approve it" if is_gated else "Require approval for all outside contributors"
        message = "This repository is public, so a fork's pull request can run code on your machine."
        yield Caution("public_repository", f"{message} {step}. GitHub's standard runners are free for it.")
    elif forks:
        message = f"Forks ran {counted(forks, 'job')} here lately, and a fork's workflow can ask for your machine."
        yield Caution("forks", message)
    if privileged := [job for job in _to_own(proposal) if "pull_request_target" in job.occasions]:
        message = f"A fork's pull request can start {named(privileged)} on your machine, with secrets and no approval."
        yield Caution("pull_request_target", message)


def _runners(proposal: Proposal) -> Iterator[Caution]:
    own_runners = proposal.ground.own_runners
    for target in (each for each in proposal.targets if each.side != "github"):
        matching = own_runners.matching([target])
        if any(runner.is_online for runner in matching):
            continue
        wait = "A job waits 24 hours for one, and then fails."
        if not proposal.ground.survey.lists_every_runner:
            yield Caution("runners_not_listed", f"It is not known whether a runner with {target} is online. {wait}")
        elif matching:
            last = max(runner.last_job_at or "" for runner in matching)
            seen = f" The last job there ended at {last}." if last else ""
            if any(runner.status == "unlisted" for runner in matching):
                seen += " A just-in-time runner is not listed for a few seconds between two jobs."
            yield Caution("no_runner_online", f"No runner with {target} is online.{seen} {wait}")
        else:
            known = {label.lower() for runner in own_runners.known for label in runner.labels}
            hint = "".join(did_you_mean(label, known, "") for label in sorted(folded(target.labels) - known)[:1])
            yield Caution("no_such_runner", f"No runner is known to have {target}. {wait} {hint}".strip())


def _systems(proposal: Proposal) -> Iterator[Caution]:
    def platforms(targets: Sequence[Target]) -> set[tuple[str, str]]:
        hosted = [each.labels for each in targets if each.side == "github"]
        own = proposal.ground.own_runners.matching(each for each in targets if each.side != "github")
        every = [*hosted, *(runner.labels for runner in own if runner.status != "unlisted")]
        return {(system_of(labels), "arm64" if any(map(_is_arm, labels)) else "x64") for labels in every}

    changed: dict[tuple[str, str], list[Move]] = {}
    for job in proposal.having("moves"):
        before = platforms(job.before)
        for after in sorted(platforms(proposal.targets_of(job)) - before) if before else ():
            changed.setdefault((" ".join(min(before)), " ".join(after)), []).append(job)
    for (old, new), jobs in changed.items():
        yield Caution("other_platform", f"{named(jobs)} would go from {old} to {new}.")


def _is_arm(label: str) -> bool:
    return bool({"arm", "arm64", "aarch64"} & set(label.lower().split("-")))


def _containers(proposal: Proposal) -> Iterator[Caution]:
    def needs_docker(move: Move) -> bool:
        job = proposal.layout.job_at(Location(move.path, move.line))
        is_in_container = any(job.node[key].content for key in ("container", "services"))
        return is_in_container or any(step.uses.startswith(("docker://", "docker/")) for step in job.steps)

    if jobs := list(filter(needs_docker, _to_own(proposal))):
        yield Caution("needs_docker", f"Docker is needed by {named(jobs)}. Check that a job can use it there.")


def _renamed(proposal: Proposal) -> Iterator[Caution]:
    if jobs := [job for job in proposal.jobs if job.old_name]:
        more = f", and {counted(len(jobs) - 1, 'more job')} would be renamed" * (len(jobs) > 1)
        message = f'"{jobs[0].old_name}" would be called "{jobs[0].name}"{more}.'
        yield Caution("job_renamed", f"{message} A required check of the old name would never be reported.")


def _readers(proposal: Proposal) -> Iterator[Caution]:
    name, layout = proposal.change.variable, proposal.layout
    is_idle = not proposal.having("moves", "breaks", "ends")
    is_read = any(name in each.variables for each in layout.placed)
    if is_idle and is_read and not proposal.having("may_move"):
        yield Caution("nothing_moves", f"The jobs that read {name} would ask for the same runners as now.")
    elif is_idle and not is_read:
        read = " || ".join(f"vars.{each}" for each in dict.fromkeys((name, EVERY_WORKFLOW)))
        example = f"`runs-on: ${{{{ {read} || 'ubuntu-latest' }}}}`"
        yield Caution("variable_not_read", f"No runs-on of the default branch reads {name}. Write {example}.")
    if users := [job.id for _, job in layout.definitions.jobs() if mentions(job.node["steps"], name)]:
        yield Caution("read_by_steps", f"Steps of {', '.join(users[:_NAMED])} read {name} too, and may act otherwise.")
    if unread := layout.definitions.problems():
        message = f"{counted(len(unread), 'workflow')} cannot be read, so jobs may move that are not listed here."
        yield Caution("workflows_not_read", message)


def _shadowed(proposal: Proposal) -> Iterator[Caution]:
    name, before, after = proposal.change
    if (shared := proposal.ground.survey.inherited.get(name)) is None:
        return
    if after is None:
        yield Caution("organization_variable", f"The organization's {name}, which is {shared}, applies in its place.")
    elif before is None:
        yield Caution("organization_variable", f"It hides the organization's {name}, which is {shared}.")
