"""What `keyrun migrate` prints."""

from collections.abc import Sequence
from itertools import groupby

from keyrun.cli.text import table
from keyrun.migrate.shadow.values import Difference, Shadow, Side, Switch
from keyrun.migrate.values import Draft, Inventory, JobRemark, MovedRunners, Offered, Remark
from keyrun.model.units import format_duration
from keyrun.model.wording import counted, money

_KINDS = {
    "git": "Calls of git",
    "version_stamp": "Version stamps",
    "secret": "Secrets",
    "service": "Containers",
    "network": "Uses of the network",
    "action": "Actions",
}


def runners(value: MovedRunners) -> str:
    lines = [value.diff.removesuffix("\n"), ""] * bool(value.diff)
    lines += [
        *_listed("Not moved", value.kept),
        *_listed("Cache steps removed", value.removed),
        *_listed("Cannot be read", value.problems),
    ]
    if not value.files:
        return "\n".join([*lines, "There is nothing to change."])
    did = "Moved" if value.written else "This moves"
    lines.append(f"{did} {counted(len(value.moved), 'job')} to {value.labels[0]}, which a pool must offer first.")
    lines.append(f"If you use actionlint, declare the labels: {', '.join(value.labels)}.")
    return "\n".join(
        [
            *lines,
            *(
                _offered(value.pull_request)
                or ["--write applies it, and --pull-request opens one."] * (not value.written)
            ),
        ]
    )


def inventory(value: Inventory) -> str:
    lines = []
    for kind, heading in _KINDS.items():
        items = sorted((each for each in value.items if each.kind == kind), key=lambda each: each.replacement)
        lines += [f"{heading} ({len(items)})"] * bool(items)
        for replacement, alike in groupby(items, lambda each: each.replacement):
            lines += [*(f"  {each.path}:{each.line}  {each.what}" for each in alike), f"    -> {replacement}"]
        lines += [""] * bool(items)
    read = f"{counted(len(value.items), 'item')}, in the workflows and {counted(len(value.scripts), 'other file')}."
    return "\n".join([*lines, *_listed("Cannot be read", value.problems), read])


def draft(value: Draft) -> str:
    lines = [
        *_listed("Not converted", value.unmatched),
        *_listed("Drafted dry", value.dry),
        *_listed("Notes", value.notes),
    ]
    lines += [
        *_listed("Problems", value.problems),
        f"{value.converted} of {counted(value.steps, 'step')} converted, into {counted(len(value.tasks), 'task')}.",
    ]
    return "\n".join(
        [*lines, *_offered(value.pull_request), *[f"Wrote {value.path}. Next: `keyrun plan`."] * value.written]
    )


def shadow(value: Shadow) -> str:
    lines = [
        f"{value.repo}: {value.commits} of {counted(value.commits_needed, 'commit')} compared, "
        f"over {value.days:g} of {counted(value.days_needed, 'day')}."
    ]
    lines += [f"{counted(value.not_compared, 'other commit')} had a verdict from only one of the two."] * bool(
        value.not_compared
    )
    if value.commits:
        both = (("Actions", value.actions), ("keyrun", value.keyrun))
        rows = [
            (name, format_duration(each.p50_s or 0), format_duration(each.p95_s or 0), money(each.usd))
            for name, each in both
        ]
        lines += ["", *table([("", "median", "p95", "estimated cost"), *rows])]
    lines += ["", "Differences"] * bool(value.differences) + [
        line for each in value.differences for line in _difference(each)
    ]
    lines += ["", *(f"Missing: {gap.message}" for gap in value.missing)]
    if value.switch:
        lines += ["Ready to switch.", *_switch(value.switch)]
    else:
        lines.append(f"Not ready. It waits for {', and '.join(value.waiting_for)}.")
        lines += ["Explain one with `keyrun migrate shadow --explain COMMIT --note TEXT`."] * bool(value.unexplained)
    return "\n".join(
        lines + ["The shadow is stopped, so keyrun's checks show their real state."] * (not value.is_running)
    )


def _difference(value: Difference) -> list[str]:
    def said(side: Side) -> str:
        return side.verdict + f" ({', '.join(side.failed)})" * bool(side.failed)

    place = f"#{value.pull_request}" if value.pull_request else value.occasion
    why = f"{value.explanation}{f' ({value.author})' if value.author else ''}" if value.explanation else "UNEXPLAINED"
    return [
        f"  {value.commit[:12]} {place}  Actions: {said(value.actions)}; "
        f"keyrun: {said(value.keyrun)}  {value.keyrun.run}",
        f"    {why}",
    ]


def _switch(value: Switch) -> list[str]:
    lines = [f"  {number}. {step}" for number, step in enumerate(value.steps, 1)]
    for heading, names in (
        ("Require", value.require),
        ("Stop requiring", value.stop_requiring),
        ("Leave as they are", value.keep_requiring),
    ):
        lines += [f"{heading}:", *(f"  {name}" for name in names)] * bool(names)
    return [*lines, "The way back:", *(f"  {number}. {step}" for number, step in enumerate(value.way_back, 1))]


def _listed(heading: str, remarks: Sequence[Remark | JobRemark]) -> list[str]:
    rows = (
        f"  {each.path}:{each.line}  {f'{each.job}: ' if isinstance(each, JobRemark) else ''}{each.reason}"
        for each in remarks
    )
    return [heading, *rows, ""] * bool(remarks)


def _offered(pull: Offered | None) -> list[str]:
    return [f"Pull request #{pull.number}: {pull.url}"] if pull else []
