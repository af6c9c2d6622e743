"""One sync of a repository. It can stop anywhere, and the next goes on from there."""

import base64
import time
from collections.abc import Callable, Iterator
from typing import NamedTuple, TypeVar

from keyrun.db.protocol import Records, batches
from keyrun.forge import actions as github
from keyrun.forge.actions import MAX_LISTED, PAGE, Actions, RunsPage
from keyrun.forge.actions_values import About
from keyrun.forge.http import Refused
from keyrun.forge.protocol import ForgeError
from keyrun.insights.fetching import Fetcher, Manners
from keyrun.insights.records import Facts, Ledger, WorkflowFile, forget_old
from keyrun.insights.values import Gap
from keyrun.model.times import DAY_S, timestamp
from keyrun.workflows.workflow import FOLDER, is_workflow

T = TypeVar("T")

_FRESH_FOR_S = 600

_BLOCK_S = 8 * DAY_S
_RERUNS_SOUGHT_S = 7 * DAY_S
"""A re-run keeps its place in the list, so the list is read from this long before the window."""
_MAX_WORKFLOWS = 500


class _Page(NamedTuple):
    """Of the runs that were created in a span of time. Its query stays the same for days, and so can its ETag."""

    start: int
    end: int
    number: int = 1

    @property
    def query(self) -> str:
        return f"created={timestamp(self.start)}..{timestamp(self.end - 1)}&per_page={PAGE}&page={self.number}"


def is_due(db: Records, source: str, since: float) -> bool:
    ledger = Ledger(db, source)
    listed_since, listed_at, problem = ledger.state()[1]
    if problem or listed_since is None or listed_at is None or listed_since > since:
        return True
    return not 0 <= time.time() - listed_at < _FRESH_FOR_S or ledger.has_work_left(since)


def sync(db: Records, actions: Actions, since: float, manners: Manners) -> ForgeError | None:
    """Returns why it stopped short. It raises that instead if there is nothing to show, or no right to see it."""
    ledger, began, stopped = Ledger(db, actions.source), time.time(), None
    fetcher = Fetcher(ledger, actions, manners)
    known, before = ledger.state()
    progress = before._replace(problem=None)
    try:
        about = fetcher.patiently(actions.about)
        with db.transaction():
            ledger.keep_facts(known := (known or Facts(about))._replace(about=about))
        _list_runs(fetcher, since - _RERUNS_SOUGHT_S, began)
        if not fetcher.faults:
            joins = before.listed_since is not None and (before.listed_at or 0) >= since
            progress = progress._replace(
                listed_since=min(since, before.listed_since or 0) if joins else since, listed_at=began
            )
        _keep_facts(fetcher, about, known)
        unread = ledger.unread_runs(since)
        if len(unread) > PAGE:
            manners.observer.preparing(f"reading the jobs of {len(unread):,} runs of {about.name}")
        fetcher.jobs(run for some in batches(unread) for run in reversed(ledger.runs(some)))
        fetcher.evidence(about.name, ledger.runs_lacking_evidence(since))
        forget_old(db, began)
    except ForgeError as error:
        stopped = error
    stopped = stopped or next(iter(fetcher.faults), None)
    problem = Gap(stopped.code, f"the last sync stopped short: {stopped.message}. {stopped.hint}") if stopped else None
    with db.transaction():
        ledger.keep_progress(progress._replace(problem=problem))
    if stopped and (stopped.code == "forge_refused" or known is None):
        raise stopped
    return stopped


def _list_runs(fetcher: Fetcher, since: float, now: float) -> None:
    ledger, pages = fetcher.ledger, list(_spans(since, now))
    known, following = ledger.pages(), list[_Page]()

    def fetch(page: _Page) -> tuple[RunsPage, str] | None:
        return fetcher.actions.runs_if_changed(page.query, known.get(page.query, ("",))[0])

    def keep(page: _Page, found: tuple[RunsPage, str] | None) -> None:
        etag, total = (found[1], found[0].total) if found else known[page.query]
        ledger.keep_runs(found[0].runs if found else ())
        ledger.keep_page(page.query, etag, total, now)
        start, end, number = page
        if number == 1 and total >= MAX_LISTED and end - start > 1:
            following.extend([_Page((start + end) // 2, end), _Page(start, (start + end) // 2)])
        elif number * PAGE < min(total, MAX_LISTED):
            # One after another: a run that arrives meanwhile then pushes the others to where they are still found.
            following.append(page._replace(number=number + 1))

    while pages:
        fetcher.each(pages, fetch, keep)
        pages, following = following, []


def _spans(since: float, now: float) -> Iterator[_Page]:
    """The newest first. Today stands alone, as it changes all the time, and reaches on in case this clock is slow."""
    end = int(now // DAY_S * DAY_S)
    yield _Page(end, end + 2 * DAY_S)
    while end > since:
        start = (end - 1) // _BLOCK_S * _BLOCK_S
        yield _Page(start, end)
        end = start


def _keep_facts(fetcher: Fetcher, about: About, known: Facts) -> None:
    actions, gaps = fetcher.actions, list[Gap]()

    def allowed(call: Callable[[], T], code: str | None = None, loss: str = "", needs: str = "") -> T | None:
        try:
            return fetcher.patiently(call)
        except ForgeError as error:
            is_forbidden = isinstance(error, Refused) and error.status != 401
            if not is_forbidden and error.code != "forge_unavailable":
                raise
            why = f"that takes the permission {needs}" if is_forbidden else error.message
            gaps.extend([Gap(code, f"{loss}; {why}")] if code else [])
            return None

    loss = "runners cannot be listed, so only those seen in jobs are shown"
    runners = allowed(actions.runners, "runners_not_listed", loss, github.ADMINISTRATION)
    if about.is_of_organization and runners is not None:
        loss = "the organization's runners cannot be listed, so of those only the ones seen in jobs are shown"
        runners += (
            allowed(actions.organization_runners, "organization_runners_not_listed", loss, github.ORGANIZATION_RUNNERS)
            or ()
        )
    loss = "no workflow file can be read, so there is no advice on them"
    files = allowed(lambda: workflow_files(actions, known), "workflows_not_read", loss, github.CONTENTS)
    text = b"\n".join(base64.b64decode(file.base64) for file in files or ()).upper()
    variables: dict[str, str] | None = {}
    if b"VARS" in text:
        loss = "variables cannot be read, so it is not known which are unset"
        every = allowed(
            lambda: actions.variables(is_of_organization=about.is_of_organization),
            "variables_not_read",
            loss,
            github.VARIABLES,
        )
        variables = None if every is None else {name: value for name, value in every.items() if name.encode() in text}
    approval = None if about.is_private else allowed(actions.fork_approval)
    loss = "pull requests cannot be listed, so drafts are not known"
    pulls = allowed(actions.open_pulls, "pull_requests_not_listed", loss, github.PULLS)
    with fetcher.ledger.db.transaction():
        listed = None if runners is None else tuple(runners)
        fetcher.ledger.keep_facts(Facts(about, listed, files, variables, approval, tuple(gaps)))
        fetcher.ledger.note_pulls(pulls or ())


def workflow_files(actions: Actions, known: Facts) -> tuple[WorkflowFile, ...]:
    kept = {file[:2]: file for file in known.files or ()}
    listed = [each for each in sorted(actions.folder(FOLDER).items()) if is_workflow(each[0])][:_MAX_WORKFLOWS]
    return tuple(
        kept.get(each) or WorkflowFile(*each, base64.b64encode(actions.file(each[0])).decode()) for each in listed
    )
