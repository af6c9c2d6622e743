"""Checks that another CI system carries out. It is asked by a signed webhook, and answers through the API."""

import hmac
import secrets
import time
from typing import Literal

from keyrun.auth.audit_log import note
from keyrun.auth.roles import Caller
from keyrun.ci.endings import end_run, run_error, wake_report
from keyrun.ci.hub import Hub
from keyrun.ci.repositories import find_repo
from keyrun.ci.rows import CHANGES, EXTERNAL_CHECKS, IS_UNFINISHED, REPOS, RUNS, ExternalCheckRow, RunRow
from keyrun.ci.signed_posts import post_signed
from keyrun.ci.values import AddedCheck
from keyrun.ci.versions import release_replaced
from keyrun.model.errors import MachineError, UsageError
from keyrun.model.results import UNFINISHED

_ASKED_FOR_S = 3600


def add_check(
    hub: Hub, caller: Caller, repo_name: str, name: str, url: str, own_url: str, *, required: bool, post_merge: bool
) -> AddedCheck:
    repo, secret = find_repo(hub, caller, repo_name), secrets.token_hex(32)
    sealed = hub.vault.seal(secret, "check", repo.name, name)
    with hub.db.transaction():
        hub.db.execute("DELETE FROM external_checks WHERE repository = ? AND name = ?", (repo.name, name))
        EXTERNAL_CHECKS.insert(hub.db, ExternalCheckRow(repo.name, name, url, sealed, required, post_merge))
        hub.set_setting(f"url {repo.name}", own_url)
        note(hub.db, caller, "check.add", name, repo.name)
    return AddedCheck(name, secret)


def remove_check(hub: Hub, caller: Caller, repo_name: str, name: str) -> None:
    repo = find_repo(hub, caller, repo_name)
    with hub.db.transaction():
        if not hub.db.value(
            "DELETE FROM external_checks WHERE repository = ? AND name = ? RETURNING 1", repo.name, name
        ):
            raise UsageError("unknown_check", f'{repo.name} has no external check "{name}"', "See `keyrun repo list`.")
        # Nobody is left to answer these.
        for run in RUNS.select(hub.db, f"repository = ? AND check_name = ? AND {IS_UNFINISHED}", repo.name, name):
            if run.request.kind == "external":
                end_run(hub, run, "FAILED", error=run_error(_removed(name)))
                release_replaced(hub, CHANGES.get(hub.db, run.change))
        note(hub.db, caller, "check.remove", name, repo.name)


def request(hub: Hub, run_id: str) -> None:
    run = RUNS.get(hub.db, run_id)
    change = CHANGES.get(hub.db, run.change)
    if run.status != "QUEUED" or run.is_planned:
        return
    try:
        _deliver(hub, run)
    except MachineError as error:
        if time.time() - run.started_at < _ASKED_FOR_S and error.code != "unknown_check":
            RUNS.update(hub.db, run.id, notes=[error.message])
            raise
        with hub.db.transaction():
            end_run(hub, run, "FAILED", error=run_error(error))
    with hub.db.transaction():
        RUNS.update(hub.db, run.id, is_planned=True, notes=[])
        release_replaced(hub, change)


def take_report(
    hub: Hub, run_id: str, token: str, status: Literal["RUNNING", "PASSED", "FAILED"], title: str, url: str | None
) -> RunRow:
    """Only the token that came with the request will do, so no member or agent can turn the check green."""
    if not hmac.compare_digest(token.encode(errors="replace"), _token(hub, run_id).encode()):
        raise UsageError("unauthorized", "that is not this run's report token", "Use the one from the check request.")
    with hub.db.transaction():
        run = RUNS.get(hub.db, run_id)
        if run.status not in UNFINISHED:
            if run.status != status:
                raise UsageError("conflict", f"run {run.id} is {run.status} already", "Answer the newest request.")
        elif status == "RUNNING":
            RUNS.update(hub.db, run.id, status=status, answer={"title": title, "url": url})
            wake_report(hub, CHANGES.get(hub.db, run.change))
        else:
            end_run(hub, run, status, answer={"title": title, "url": url})
            note(hub.db, run.check_name, "check.report", f"{run.id}: {status}", run.repository)
    return RUNS.get(hub.db, run_id)


def _deliver(hub: Hub, run: RunRow) -> None:
    change, repo = CHANGES.get(hub.db, run.change), REPOS.get(hub.db, run.repository)
    if not (check := EXTERNAL_CHECKS.first(hub.db, "repository = ? AND name = ?", repo.name, run.check_name)):
        raise _removed(run.check_name)
    asked = {"run": run.id, "check": check.name, "repo": repo.name, "url": repo.url, "ref": change.ref}
    asked |= {"commit": str(change.commit_id), "tier": change.tier, "lane": change.lane}
    answer_to = {
        "report_url": f"{hub.url or hub.setting(f'url {repo.name}')}/api/v1/runs/{run.id}/report",
        "report_token": _token(hub, run.id),
    }
    body = asked | answer_to | {"base": change.base, "pull_request": change.pull_request}
    secret = hub.vault.open(check.secret, "check", repo.name, check.name)
    if problem := post_signed(check.url, secret, "check_request", body):
        raise MachineError("check_unreachable", f'"{check.name}" could not be asked: {problem}', "Check its address.")


def _removed(name: str) -> MachineError:
    return MachineError("unknown_check", f'the external check "{name}" has been removed', "Push again.")


def _token(hub: Hub, run_id: str) -> str:
    return f"keyrun_report_{hub.vault.derive('report', run_id)}"
