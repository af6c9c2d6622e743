"""What is owed to a repository's system: removing runners, running jobs again, and saying which are held."""

import time
from collections import Counter, defaultdict
from collections.abc import Callable
from functools import cache, partial

from keyrun.admission.budgets import Account, Ledger
from keyrun.admission.lanes import LANES, Lane
from keyrun.admission.prices import billed_vcpus
from keyrun.ci import ledger
from keyrun.ci.hub import Hub
from keyrun.forge.http import Refused
from keyrun.forge.protocol import ForgeError
from keyrun.forge.queues.catalog import system_named
from keyrun.forge.queues.protocol import Mark, Rerun
from keyrun.model.ids import GitId
from keyrun.pools import jobs, runners
from keyrun.pools.claims import in_use
from keyrun.pools.incidents import job_page
from keyrun.pools.rows import IS_LIVE, JOBS, POOLS, RUNNERS, SOURCES, Job
from keyrun.pools.scheduling import cap_hold, hold_of
from keyrun.pools.sources import Connected, connected

_AT_ONCE = 20
"""Of each kind of write. The rest follow after the next poll."""
_POLLS_TO_A_SEARCH = 5


def tidy(hub: Hub, repository: str) -> None:
    """Each poll calls for this, so whatever fails is tried again."""
    parts: tuple[Callable[[Hub, Connected], None], ...] = (_deregister, _reap_orphans, _rerun, _mark)
    for part in parts:
        try:
            if link := connected(hub, repository):
                part(hub, link)
        except ForgeError as error:
            SOURCES.update(hub.db, repository, error=f"{error.message}. {error.hint}")


def _deregister(hub: Hub, link: Connected) -> None:
    states = "'ended', 'retiring'" if system_named(link.source.system).assigns_unseen else "'ended'"
    for runner in RUNNERS.select(
        hub.db, f"repository = ? AND is_registered = 1 AND state IN ({states})", link.repo.name
    ):
        if link.queue.deregister(runner.forge_id or ""):
            runners.change(hub, runner, is_registered=False)


def _reap_orphans(hub: Hub, link: Connected) -> None:
    """Registrations of ours that no record has, as after a crash or a restore."""
    name, now = link.repo.name, time.time()
    if now < (hub.setting(setting := f"pools reaped_at {name}") or 0) + _POLLS_TO_A_SEARCH * hub.config.pools.poll:
        return
    hub.set_setting(setting, now)
    listed, ours = link.queue.registrations(), f"-{runners.site_number(hub)}"
    live = hub.db.column(f"SELECT name FROM pool_runners WHERE {IS_LIVE}")
    for runner, forge_id in listed.items():
        if runner.startswith("keyrun-") and runner.rpartition("-")[0].endswith(ours) and runner not in live:
            link.queue.deregister(forge_id)


def _rerun(hub: Hub, link: Connected) -> None:
    """Only as many as the budgets have room for, beside those that are queued. The rest would only be held again."""
    due = JOBS.select(
        hub.db, "repository = ? AND rerun = 'due' AND conclusion IS NOT NULL ORDER BY number", link.repo.name
    )
    if not due:
        return
    promised, budgets = {lane: Counter[Account]() for lane in LANES}, ledger.budgets(hub.db)

    def promise(job: Job) -> None:
        for lane in LANES[LANES.index(job.lane) :]:  # those above it would go first
            promised[lane].update(dict.fromkeys(job.accounts, job.estimate))

    def book_of(lane: Lane) -> Ledger:
        return Ledger(budgets, lambda account, period: now.spent(account, period) + promised[lane][account])

    for job in JOBS.select(hub.db, "state = 'queued' AND hold = ''") if budgets else ():
        promise(job)
    now, by_run = ledger.open_ledger(hub.db), defaultdict[str, list[Job]](list)
    limits = {pool.name: pool.settings.limits for pool in POOLS.select(hub.db)}
    used = cache(partial(in_use, hub))
    for job in due:
        if job.pool not in limits or not job.size:
            _settle(hub, link, [job], "needless")
            continue
        own, vcpus = limits[job.pool][job.lane], used(job.pool)[job.lane] + billed_vcpus(job.size.size)
        if hold := hold_of(job.accounts, job.estimate, own, book_of(job.lane)) or cap_hold(
            job.label, job.lane, vcpus, own
        ):
            hub.db.execute(
                "UPDATE pool_jobs SET hold = ? WHERE id = ? AND rerun = 'due' AND hold != ?", (hold, job.id, hold)
            )
        else:
            promise(job)
            by_run[job.run].append(job)
    started = 0
    for run, its_jobs in by_run.items():
        try:
            outcome = link.queue.rerun(run, [job.forge_id for job in its_jobs])
        except Refused as refusal:
            _settle(hub, link, its_jobs, "later" if "running" in refusal.message else "impossible", refusal.message)
        else:
            _settle(hub, link, its_jobs, outcome)
            if (started := started + (outcome != "later")) == _AT_ONCE:
                return


def _settle(hub: Hub, link: Connected, due: list[Job], outcome: Rerun, said: str = "") -> None:
    system = system_named(link.source.system).title
    texts = {
        "started": f"{system} was asked to run it again",
        "needless": "it need not be run again: a later attempt or a newer run has taken its place",
        "impossible": f"it must be run again by hand: {said or f'{system} has no call for that'}",
    }
    with hub.db.transaction():
        for job in due:
            jobs.change(hub, job, hold="", rerun="due" if outcome == "later" else outcome)
            if outcome != "later":
                jobs.record(hub, job.id, "wait", texts[outcome])
        if outcome == "started":
            hub.wakes.wake("pool_run", f"{link.repo.name} {due[0].run}")


def _mark(hub: Hub, link: Connected) -> None:
    name, held = link.repo.name, defaultdict[str, list[Job]](list)
    for job in JOBS.select(hub.db, "repository = ? AND hold != '' ORDER BY number", name):
        held[job.cause.commit].append(job)
    rows = hub.db.execute("SELECT commit_id, said, receipt FROM pool_marks WHERE repository = ?", (name,))
    marked, written = {commit: (said, receipt) for commit, said, receipt in rows}, 0
    for commit in [*(marked.keys() - held.keys()), *held]:
        its_jobs, (before, receipt) = held.get(commit, []), marked.get(commit, ("", None))
        title, ids = its_jobs[0].hold if its_jobs else "", [job.forge_id for job in its_jobs]
        if before == (said := " ".join([title, *ids * link.queue.binds]).strip()):
            continue
        url = job_page(hub, name, its_jobs[0].id if its_jobs else "").removesuffix("/")
        try:
            receipt = link.queue.mark(Mark(GitId(commit), ids, title, url), receipt)
        except Refused as refusal:  # one commit that is gone must not hold the others up
            SOURCES.update(hub.db, name, error=f"a hold could not be shown: {refusal.message}. {refusal.hint}")
        with hub.db.transaction():
            hub.db.execute("DELETE FROM pool_marks WHERE repository = ? AND commit_id = ?", (name, commit))
            if said:
                hub.db.execute("INSERT INTO pool_marks VALUES (?, ?, ?, ?)", (name, commit, said, receipt))
        if (written := written + 1) == _AT_ONCE:
            return
