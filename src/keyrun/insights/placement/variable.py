"""Which variable a change is made in, and how labels are written in it."""

import json
import posixpath
import re
from collections.abc import Iterator

from keyrun.insights.definitions import Definitions
from keyrun.insights.placement.jobs import mentions
from keyrun.insights.placement.values import Wanted
from keyrun.model.errors import UsageError, did_you_mean
from keyrun.workflows import runs_on
from keyrun.workflows.expressions.templates import references

EVERY_WORKFLOW, ONE_WORKFLOW = "LINUX_RUNNER", "RUNNER_"
MAX_LABELS = 10

_LABEL = re.compile(r"[A-Za-z0-9_][A-Za-z0-9_.:/=+@-]{0,99}")


def checked(wanted: Wanted) -> Wanted:
    """With lists such as "a,b" taken apart, and each label once."""
    labels = {label.lower(): label for given in wanted.to for label in given.replace(",", " ").split()}
    if bool(labels) == wanted.remove:
        message = "say either where the jobs go, or that the variable is removed"
        raise UsageError("usage", message, "Give --to LABEL or --remove.")
    if wrong := next((label for label in labels.values() if not _LABEL.fullmatch(label)), None):
        hint = "A label has up to 100 letters, digits and _.:/=+@-. keyrun writes the JSON, if a workflow needs it."
        raise UsageError("usage", f"{wrong[:100]} is not a runner's label", hint)
    if len(labels) > MAX_LABELS:
        raise UsageError("usage", f"there are more than {MAX_LABELS} labels", "A job needs a runner that has them all.")
    return wanted._replace(to=tuple(labels.values()))


def name_for(definitions: Definitions, workflow: str | None) -> str:
    """A workflow's is named after its file, unless only the one that is named after its `name` is read."""
    if workflow is None:
        return EVERY_WORKFLOW
    every = definitions.workflows.by_path.values()
    found = [each for each in every if workflow in (each.path, posixpath.basename(each.path), _stem(each.path))]
    if not (found := found or [each for each in every if each.name.lower() == workflow.lower()]):
        if broken := [e for e in definitions.workflows.problems if e.at and _stem(e.at.path) == _stem(workflow)]:
            raise broken[0]
        files = [posixpath.basename(each.path) for each in every]
        hint = did_you_mean(workflow, files, f"There are: {', '.join(files[:20]) or 'none'}.")
        raise UsageError("unknown_workflow", f'the default branch has no workflow "{workflow[:200]}"', hint)
    names = [
        ONE_WORKFLOW + re.sub(r"[^A-Za-z0-9]+", "_", text).upper() for text in (_stem(found[0].path), found[0].name)
    ]
    return next((name for name in names if any(mentions(each.node, name) for each in every)), names[0])


def spellings(definitions: Definitions, variable: str, labels: tuple[str, ...]) -> list[str]:
    """The values that could stand for the labels, the likelier first."""
    as_json = json.dumps(labels)
    if len(labels) > 1:
        return [as_json]
    return [as_json, labels[0]] if variable in set(_parsed_as_json(definitions)) else [labels[0], as_json]


def asked_by(value: str) -> tuple[runs_on.Runner, ...]:
    """What a job would ask for whose `runs-on` is just this value."""
    try:
        return runs_on.possible_runners(json.loads(value, parse_int=float) if value.lstrip()[:1] in '["{' else value)
    except (ValueError, RecursionError):
        return ()


def _parsed_as_json(definitions: Definitions) -> Iterator[str]:
    nodes = (job.node[key] for _, job in definitions.jobs() for key in ("runs-on", "strategy", "with"))
    pieces = (piece for node in nodes for each in node.strings() for piece in each.template())
    for tree in (tree for piece in pieces if not isinstance(piece, str) for tree in piece.walk()):
        if (tree.kind, tree.name) == ("call", "fromjson"):
            yield from (key.upper() for context, key in references(tree.operands) if context == "vars")


def _stem(path: str) -> str:
    return posixpath.basename(path).removesuffix(".yml").removesuffix(".yaml")
