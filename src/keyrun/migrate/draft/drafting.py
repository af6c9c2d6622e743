"""The draft as a whole: its text, the proof that it plans, and where it goes."""

import json
import os
from collections.abc import Sequence
from dataclasses import replace

from keyrun.define.tree import FOLDER_NAME
from keyrun.local.project import Project
from keyrun.local.session import Session
from keyrun.migrate import scripts, sources
from keyrun.migrate.draft import starlark
from keyrun.migrate.draft.jobs import Drafted, Drafter, Occasion
from keyrun.migrate.draft.toolchains import Toolchains
from keyrun.migrate.offering import Offer
from keyrun.migrate.values import Draft, Remark, remark
from keyrun.model.errors import DefinitionError, Location, UsageError
from keyrun.model.files import FOLDER
from keyrun.plan.inputs import blob_id
from keyrun.store.folders import write_atomically
from keyrun.store.loose import write_git_blob
from keyrun.toolchains import lock
from keyrun.workflows.workflow import read_workflows

PATH = f"{FOLDER_NAME}/imported.star"
BEFORE_A_MERGE, AFTER_A_MERGE = "imported", "imported-merged"

_HEADER = [
    "# Drafted from .github/workflows by `keyrun migrate draft`. It is yours to edit: keyrun does not read them again.",
    "# A TODO is something that the workflow does and the tasks below it do not.",
]


def draft(session: Session, branch: str | None = None) -> Draft:
    return _drafted(Project.open(session, None), branch)


def write_draft(session: Session, branch: str | None, *, replaces: bool) -> Draft:
    if session.repository.ignored([PATH]):
        raise UsageError("already_defined", f"git ignores {PATH}", "Take it out of the ignore rules.")
    found = _to_keep(Project.open(session, None), branch, replaces)
    path = os.path.join(session.repository.folder, PATH)
    if os.path.lexists(folder := os.path.dirname(path)) and (os.path.islink(folder) or not os.path.isdir(folder)):
        raise UsageError("already_defined", f"{FOLDER_NAME} is no folder", "Move it away.")
    os.makedirs(folder, exist_ok=True)
    write_atomically(path, found.text.encode())
    return replace(found, written=True)


def offer_draft(session: Session, branch: str | None, slug: str | None, *, replaces: bool) -> Draft:
    offer = Offer(session, slug, branch)
    found = _to_keep(offer.project, offer.target, replaces)
    if scripts.read(offer.project.files().view, PATH) == found.text:
        return found
    rows = "".join(f"\n    {each.path}:{each.line} {' '.join(each.reason.split())}" for each in found.unmatched)
    body = (
        f"{found.converted} of {found.steps} steps are converted. No workflow changes."
        + f"\n\nNot converted:\n{rows}" * bool(rows)
    )
    return replace(
        found,
        pull_request=offer.open("draft", {PATH: found.text.encode()}, "Draft keyrun's tasks from the workflows", body),
    )


def _to_keep(project: Project, branch: str | None, replaces: bool) -> Draft:
    found, view = _drafted(project, branch), project.files().view
    if view.mode(PATH) and scripts.read(view, PATH) != found.text and not replaces:
        hint = "`--dry-run` prints the new draft, and `--force` replaces the file."
        raise UsageError("already_defined", f"{PATH} exists and differs, so it may hold your edits", hint)
    return found


def _drafted(project: Project, branch: str | None) -> Draft:
    workflows, catalogue = read_workflows(sources.in_tree(project)), Toolchains(project)
    repository = sources.about(project.session.repository, branch)
    setbacks: dict[str, list[str]] = {}
    while True:
        drafter = Drafter(workflows, repository, catalogue, setbacks)
        text, starts = _text(drafter.jobs, repository.default_branch)
        error = _why_it_does_not_plan(project, text)
        line = error.at.line or 0 if error and error.at and error.at.path == PATH else 0
        if not (error and (culprit := next((name for start, name in reversed(starts) if start <= line), ""))):
            break
        setbacks.setdefault(culprit, []).append(error.message)
    steps = list(drafter.steps())
    unmatched = sorted(remark(at, outcome.reason) for at, outcome in steps if outcome.state != "converted")
    problems = [*sources.problems_of(workflows), *drafter.problems]
    problems += [remark(error.at or Location(PATH), f"{error.message}. {error.hint}")] if error else []
    notes = [
        *drafter.notes,
        *[Remark(lock.PATH, 1, "run `keyrun lock` to pin the draft's toolchains")] * bool(project.lock),
    ]
    tasks = [call.name for job in drafter.jobs for leg in job.legs for call in leg.calls]
    return Draft(
        PATH,
        len(steps),
        len(steps) - len(unmatched),
        unmatched,
        sorted(set(drafter.dry)),
        sorted(set(notes)),
        problems,
        tasks,
        text,
    )


def _text(jobs: Sequence[Drafted], branch: str) -> tuple[str, list[tuple[int, str]]]:
    """With the line on which each job starts."""
    loads = starlark.loads(call for job in jobs for leg in job.legs for call in leg.calls)
    parts, starts = [*_HEADER, *[""] * bool(loads), *loads], []
    for job in (each for each in jobs if each.legs or (each.to_do and each.checks - {"other"})):
        starts.append((sum(part.count("\n") + 1 for part in parts) + 1, job.name))
        aside = "" if job.checks - {"other"} and job.gating else ". It is in no check."
        parts += ["", *starlark.comment(f"{job.at}{aside}")]
        parts += [
            line for each in job.to_do for line in starlark.comment(f"TODO {each.path}:{each.line}: {each.reason}")
        ]
        parts += starlark.job(job.legs)
    starts.append((sum(part.count("\n") + 1 for part in parts) + 1, ""))
    if members := _members(jobs, "pull_request"):
        required = f"required_on = [{json.dumps(branch, ensure_ascii=False)}]"
        parts += ["", *starlark.check(BEFORE_A_MERGE, members, required, only_affected=True)]
    if members := _members(jobs, "main"):
        parts += ["", *starlark.check(AFTER_A_MERGE, members, "post_merge = True", only_affected=False)]
    return "\n".join([*parts, ""]), starts


def _members(jobs: Sequence[Drafted], occasion: Occasion) -> list[str]:
    chosen = [job for job in jobs if occasion in job.checks]
    listed = ([f"{job.name}:*"] if len(job.gating) == len(job.tasks) > 1 else job.gating for job in chosen)
    return [name for names in listed for name in names]


def _why_it_does_not_plan(project: Project, text: str) -> DefinitionError | None:
    """Beside the repository's other definitions. Its lock cannot have the new toolchains yet."""
    session, selector = project.session, project.files().selector
    write_git_blob(session.new_objects, text, len(project.tree))
    own = {**selector.children(FOLDER_NAME), os.path.basename(PATH): ("100644", blob_id(text, len(project.tree)))}
    folder = FOLDER, session.objects.imagine_tree(own, project.tree)
    tree = session.objects.imagine_tree({**selector.children(""), FOLDER_NAME: folder}, project.tree)
    imagined = Project(session, tree, project.commit or tree)
    imagined.lock = None
    try:
        tasks = imagined.definitions.tasks.values()
        imagined.prepare(tasks, session.resolver())
        imagined.check_inputs(tasks)
    except DefinitionError as error:
        return error
    return None
