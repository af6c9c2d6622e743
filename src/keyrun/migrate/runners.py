"""`migrate runners`: sending a repository's Linux jobs to a pool."""

import difflib
import os
import re
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import NamedTuple

from keyrun.admission.lanes import LABEL_SUFFIXES
from keyrun.insights.prices import OTHER_SYSTEMS, image_kind, system_of
from keyrun.local.session import Session
from keyrun.migrate import sources
from keyrun.migrate.edits import Editor
from keyrun.migrate.offering import Offer
from keyrun.migrate.values import JobRemark, MovedRunners
from keyrun.store.folders import write_atomically
from keyrun.workflows.document import Node
from keyrun.workflows.expressions.evaluate import Scope
from keyrun.workflows.expressions.templates import pieces_as_written
from keyrun.workflows.expressions.values import Value, member
from keyrun.workflows.matrix import legs
from keyrun.workflows.runs_on import Runner, possible_runners
from keyrun.workflows.workflow import Job, Step, Workflow, read_workflows

_PINS = re.compile(r"(?i)\bkeyrun\b|\b(?:keep|pin|pinned|stays?|must|needs?|requires?|do not|don't|never)\b")
_SERVED_BY_THE_POOL = re.compile(
    r"(?:~|\$HOME|/home/runner)/(?:\.npm(?:/_cacache)?|\.pnpm-store|\.local/share/pnpm/store|\.cache/(?:pip|uv|go-build)"
    r"|go/pkg/mod)/?(?:\*\*)?"
)
_FROM_A_FORK = "github.event.pull_request.head.repo.full_name != github.repository && github.event.pull_request"


class Wanted(NamedTuple):
    size: str = "8c"
    branch: str | None = None
    keeps_forks: bool = False


class _Stays(Exception):
    pass


def move_runners(session: Session, wanted: Wanted, *, writes: bool) -> MovedRunners:
    branch = sources.about(session.repository, wanted.branch).default_branch
    found, changed = _moved(sources.on_disk(session.repository), wanted._replace(branch=branch))
    for path, data in changed.items() if writes else ():
        mode = os.stat(whole := os.path.join(session.repository.folder, path)).st_mode
        write_atomically(whole, data)
        os.chmod(whole, mode)
    return replace(found, written=writes and bool(changed))


def offer_runners(session: Session, wanted: Wanted, slug: str | None) -> MovedRunners:
    offer = Offer(session, slug, wanted.branch)
    found, changed = _moved(sources.in_tree(offer.project), wanted._replace(branch=offer.target))
    if not changed:
        return found
    body = [f"A pool must offer `keyrun-{wanted.size}` before this is merged. Reverting it is the way back."]
    for heading, listed in (("Moved", found.moved), ("Not moved", found.kept), ("Cache steps removed", found.removed)):
        rows = "\n".join(f"    {each.path}:{each.line} {each.job}: {each.reason}" for each in listed)
        body += [f"{heading}:\n\n{rows}"] * bool(listed)
    return replace(
        found, pull_request=offer.open("runners", changed, "Run Linux jobs on keyrun's pool", "\n\n".join(body))
    )


def _moved(files: Mapping[str, bytes], wanted: Wanted) -> tuple[MovedRunners, dict[str, bytes]]:
    workflows = read_workflows(files)
    labels = [f"keyrun-{wanted.size}{suffix}" for suffix in LABEL_SUFFIXES]
    found, changed = MovedRunners([], [], [], sources.problems_of(workflows), labels, [], ""), {}
    refused = _refused_by_pools(workflows.by_path)
    for path, workflow in workflows.by_path.items():
        editor = Editor(files[path], workflow.node)
        for job in sorted(workflow.jobs, key=lambda each: each.node.at.line or 0):
            _move_job(job, editor, wanted, found, is_refused=path in refused)
        if (data := editor.result()) != files[path]:
            changed[path] = data
    diff = "".join(line for path, data in changed.items() for line in _diff(path, files[path], data))
    return replace(found, files=list(changed), diff=diff), changed


def _refused_by_pools(workflows: Mapping[str, Workflow]) -> list[str]:
    paths = [path for path, each in workflows.items() if "pull_request_target" in each.triggers]
    for path in paths:
        paths += {job.uses.removeprefix("./") for job in workflows[path].jobs} & workflows.keys() - {*paths}
    return paths


def _move_job(job: Job, editor: Editor, wanted: Wanted, found: MovedRunners, *, is_refused: bool) -> None:
    def said(node: Node, reason: str) -> JobRemark:
        return JobRemark(node.at.path, node.at.line or 1, job.id, reason)

    node = job.node["runs-on"]
    if job.uses:
        found.kept.extend([said(job.node["uses"], "it calls a workflow of another repository")] * ("@" in job.uses))
        return
    if any("keyrun-" in each.text() for each in node.strings()):
        return
    try:
        if pin := next(filter(_PINS.search, (node.remark, job.node.comment)), None):
            raise _Stays(f"a comment pins it: {pin}")
        runners = _runners(job)
        label = _label_to_move(runners)
        if is_refused:
            raise _Stays("a trusted pool refuses pull_request_target")
        others = sorted({name for runner in runners for name in runner.labels} - {label})
        (value,) = scalars if len(scalars := list(node.strings())) == 1 else [node]
        if not isinstance(value.content, str) or not editor.replace(
            value, _runs_on(value.text(), label, others, wanted)
        ):
            raise _Stays("its runs-on is shared through an anchor, or is no single value")
    except _Stays as why:
        found.kept.append(said(node, str(why)))
        return
    found.moved.append(said(node, f"from {label}"))
    if others:
        found.kept.append(said(node, f"the part of its matrix on {', '.join(others)}"))
    elif job.node["container"].content is None and not wanted.keeps_forks:
        for step in job.steps:
            if _is_needless(step, job) and editor.remove(step.node):
                found.removed.append(
                    said(step.node, f"the pool serves {', '.join(step.node['with']['path'].text().split())}")
                )


def _scopes(job: Job) -> list[Scope]:
    strategy = job.node["strategy"].value(Scope())
    matrix: Value = member(strategy, "matrix") if isinstance(strategy, dict) else strategy
    return [Scope({"matrix": leg.values}) for leg in legs(matrix)]


def _runners(job: Job) -> set[Runner]:
    each_leg = [possible_runners(job.node["runs-on"].value(scope)) for scope in _scopes(job)]
    if not each_leg or not all(each_leg):
        raise _Stays("its runner is chosen when it runs")
    return {runner for runners in each_leg for runner in runners}


def _label_to_move(runners: set[Runner]) -> str:
    """Only one: a matrix that names two images is there to tell them apart."""
    usual = (
        each.labels[0] for each in runners if not each.group and image_kind(each.labels) in ("linux", "linux_slim")
    )
    if label := max(usual, key=lambda name: ("latest" in name, "slim" not in name, name), default=None):
        return label
    places = {OTHER_SYSTEMS.get(system_of(each.labels)) or ", ".join(each.labels) or each.group for each in runners}
    raise _Stays(f"it runs on {' and '.join(sorted(places))}")


def _runs_on(written: str, label: str, others: list[str], wanted: Wanted) -> str:
    # A bot's tag has not earned -release, and a bot's merge has earned -main.
    lane = (
        "(github.event_name == 'merge_group' || github.event_name == 'push' && github.ref == "
        f"{_quoted(f'refs/heads/{wanted.branch}')}) && '-main'"
        " || (endsWith(github.actor, '[bot]') || github.event.pull_request.user.type == 'Bot') && '-agent'"
        " || (github.event_name == 'release' || startsWith(github.ref, 'refs/tags/')) && '-release' || ''"
    )
    if not others and not wanted.keeps_forks:
        return f"keyrun-{wanted.size}${{{{ {lane} }}}}"
    before = _as_expression(written.strip())
    tests = [f"{before} == {_quoted(label)}"] * bool(others) + [f"!({_FROM_A_FORK})"] * wanted.keeps_forks
    return f"${{{{ {' && '.join(tests)} && format('keyrun-{wanted.size}{{0}}', {lane}) || {before} }}}}"


def _as_expression(written: str) -> str:
    pieces = pieces_as_written(written)
    inner = [" ".join(piece.split()) for piece in pieces[1::2]]
    if not inner:
        return _quoted(written)
    if len(inner) == 1 and not pieces[0] + pieces[2]:
        return inner[0] if re.fullmatch(r"[\w.-]+", inner[0]) else f"({inner[0]})"
    pattern = "".join(f"{{{n // 2}}}" if n % 2 else piece for n, piece in enumerate(pieces))
    return f"format({_quoted(pattern)}, {', '.join(inner)})"


def _quoted(text: str) -> str:
    return "'" + text.replace("'", "''") + "'"


def _is_needless(step: Step, job: Job) -> bool:
    """A cache of anything else, such as node_modules, still saves time, and works unedited."""
    if not step.uses.lower().startswith("actions/cache@") or len(job.steps) == 1:
        return False
    name = step.node["id"].text()
    if name and any(re.search(rf"(?i)steps\W+{re.escape(name)}\b", each.text()) for each in job.node.strings()):
        return False
    paths = [step.node["with"]["path"].value(scope) for scope in _scopes(job)]
    return all(
        isinstance(each, str) and each.strip() and all(map(_SERVED_BY_THE_POOL.fullmatch, each.split()))
        for each in paths
    )


def _diff(path: str, before: bytes, after: bytes) -> Iterator[str]:
    old, new = (re.findall(r"[^\n]*\n|[^\n]+", data.decode()) for data in (before, after))
    for line in difflib.unified_diff(old, new, f"a/{path}", f"b/{path}"):
        yield line if line.endswith("\n") else f"{line}\n\\ No newline at end of file\n"
