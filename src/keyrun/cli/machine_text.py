"""Setting up and auditing own machines, as text for people."""

from collections.abc import Iterator
from typing import TYPE_CHECKING

from keyrun.cli.runner_text import missing, sections, wrapped
from keyrun.cli.text import table
from keyrun.model.units import format_size
from keyrun.model.wording import counted, memory_of

if TYPE_CHECKING:
    from keyrun.insights.audit import Audit
    from keyrun.insights.health import Heartbeat
    from keyrun.machines.hooks import Hooks
    from keyrun.machines.key import SavedKey
    from keyrun.machines.steps import Command, Setup

_ORIGINS = {"keyrun": "keyrun", "unconfirmed": "keyrun?", "other": "not keyrun"}
_PLACES = 5


def command(value: "Command") -> str:
    if value.input:
        return f"$ {value.command} <<'END'\n{value.input.removesuffix(chr(10))}\nEND"
    return f"$ {value.command}" + "  # a secret goes to its input" * value.has_secret_input


def setup(value: "Setup") -> str:
    planned = [*map(command, value.commands), "", "Nothing was changed."] if value.is_dry_run else []
    return "\n" * bool(value.commands and not planned) + sections(planned, *map(_step, value.next_steps))


def key(value: "SavedKey") -> str:
    said = f"The health key {value.id} for {value.server} is {'now' if value.is_new else 'already'} in {value.path}."
    return said + "\nThe services of `runner add` have their own copy: run that again." * value.is_new


def heartbeat(value: "Heartbeat") -> str:
    use = value.use
    rows = [
        ("host", f"{value.host}, {value.platform}, boot {value.boot}, installation {value.installation}"),
        ("memory", memory_of(use.memory_total - use.memory_available, use.memory_total)),
        ("swap", f"{memory_of(use.swap_used, use.swap_total)}; {format_size(use.swapped)} moved since boot"),
        ("load", f"{use.load:g} on {counted(use.cores, 'core')}"),
        ("disk", f"{memory_of(use.disk_free, use.disk_total)} free"),
    ]
    for each in value.runners:
        kills = "" if each.oom_kills is None else counted(each.oom_kills, "kill")
        said = each.name, each.repo, memory_of(each.memory_used, each.memory_cap), kills
        rows.append(("runner", ", ".join(filter(None, said))))
    return "\n".join(table(rows))


def hooks(value: "Hooks") -> str:
    state = "on" if value.scripts else "off"
    lines = [f"The hooks are {'now' if value.is_changed else 'already'} {state} in {value.env_file}."]
    lines += [f"{path} still runs." for path in value.earlier_hooks]
    lines += ["Restart the runner, which reads that file when it starts."] * value.is_changed
    return "\n".join([*lines, *(f"warning: {warning}" for warning in value.warnings)])


def audit(value: "Audit") -> str:
    is_many = len(value.repos) > 1
    repos = [
        (r.repo, "private" if r.is_private else "public", r.fork_approval or "unknown", str(r.workflows))
        for r in value.repos
    ]
    runners = [(r.name, r.owner, r.status, _ORIGINS[r.origin], ", ".join(r.labels)) for r in value.runners]
    return sections(
        table([("repository", "", "fork approval", "workflows"), *repos]),
        table([("runner", "of", "status", "set up by", "labels"), *runners]) if runners else ["No runner is listed."],
        list(_findings(value, is_many)) or ["Nothing was found" + " in what could be read" * bool(value.missing) + "."],
        missing(value.missing, is_many),
    )


def _findings(value: "Audit", is_many: bool) -> Iterator[str]:
    """Alike ones go together: a repository can have hundreds of unpinned actions."""
    alike: dict[tuple[str, str, str], list[str]] = {}
    for each in value.findings:
        place = " ".join(filter(None, [each.repo * is_many, each.path and f"{each.path}:{each.line}"]))
        alike.setdefault((each.severity, each.code, each.message), []).extend(filter(None, [place]))
    for (severity, code, message), places in alike.items():
        yield from wrapped(f"{severity}, {code}: {message}", "- ")
        yield from (f"    {place}" for place in places[:_PLACES])
        yield from [f"    and {len(places) - _PLACES:,} more; --json lists all"] * (len(places) > _PLACES)


def _step(text: str) -> list[str]:
    """What follows its first line is to be pasted, so that stays as it is."""
    said, _, typed = text.partition("\n")
    return [*wrapped(said), *(["", *typed.split("\n")] if typed else [])]
