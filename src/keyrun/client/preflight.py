"""`run --remote` and `plan --remote`: sending a server the work that it does not have."""

import json
import time
from collections.abc import Sequence
from typing import Any

from keyrun.ci.values import ServerRunDetail
from keyrun.local.plan import Plan
from keyrun.local.project import Project
from keyrun.local.session import Session
from keyrun.model.errors import UsageError
from keyrun.model.ids import GitId, canonical_json, digest_of
from keyrun.model.plain import revive
from keyrun.remote.client import Client
from keyrun.source.repository import alternates
from keyrun.source.snapshot import IDENTITY

_COMMITS_OFFERED = 2000


def start(
    session: Session,
    client: Client,
    repo: str,
    targets: Sequence[str],
    rev: str | None,
    base: str | None,
    **options: bool,
) -> ServerRunDetail:
    run = revive(
        ServerRunDetail, _send(session, client, "/preflights", repo, rev, base, {"targets": list(targets), **options})
    )
    session.store.remember(_memo(session), json.dumps([run.run, time.time()]).encode())
    return run


def plan(
    session: Session, client: Client, repo: str, targets: Sequence[str], rev: str | None, base: str | None
) -> Plan:
    return revive(Plan, _send(session, client, "/preflights/plan", repo, rev, base, {"targets": list(targets)}))


def run_on_server(session: Session, run_id: str | None) -> tuple[bool, str | None]:
    """Whether a question that names no place is about the server, and about which run: the latest run decides."""
    history = session.store.history
    if run_id:
        return history.run(run_id.encode(errors="backslashreplace").decode()) is None, run_id
    try:
        local, remote = history.runs(session.checkout, 1), session.store.recall(_memo(session))
    except UsageError:  # this is no repository
        return True, None
    remote_id, started_at = json.loads(remote) if remote else (None, 0)
    return not local or started_at > local[0].started_at, remote_id


def _memo(session: Session) -> str:
    return digest_of(canonical_json(["remote run", session.checkout]))


def _send(
    session: Session, client: Client, path: str, repo: str, rev: str | None, base: str | None, query: dict[str, Any]
) -> Any:
    """History stays here. The server gets two made-up commits: the base's tree, and the work's on top."""
    repository, project = session.repository, Project.open(session, rev)
    head = project.commit or repository.find_commit("HEAD")
    objects = {"GIT_OBJECT_DIRECTORY": session.new_objects}
    env = IDENTITY | objects | {"GIT_ALTERNATE_OBJECT_DIRECTORIES": alternates([f"{repository.common_dir}/objects"])}

    def commit(tree: GitId, message: bytes, *parents: str) -> str:
        return repository.git("commit-tree", "--no-gpg-sign", *parents, tree, env=env, stdin=message).decode().strip()

    at_base = base and commit(session.objects.tree_of(repository.merge_base(base, head)), b"Base")
    trailers = "--format=%(trailers:key=Keyrun-Session,key=Keyrun-Campaign)"
    message = b"Preflight\n\n" + (repository.git("log", "-1", trailers, head, "--") if head else b"")
    tested = commit(project.tree, message, *(["-p", at_base] if at_base else []))
    history = repository.git("rev-list", f"-{_COMMITS_OFFERED}", head, "--").decode().split() if head else []
    shared = client.call("POST", "/preflights/history", query={"repo": repo}, json={"commits": history})["commit"]
    wanted = f"{tested}\n" + (f"^{session.objects.tree_of(shared)}\n" if shared else "")
    pack = repository.git("pack-objects", "--stdout", "--revs", "-q", env=env, stdin=wanted.encode())
    return client.call(
        "POST", path, query=query | {"repo": repo, "head": tested, "base": at_base, "rev": project.commit}, content=pack
    )
