"""`keyrun secret`. No operation gives a value back."""

import re

from keyrun.auth.audit_log import note
from keyrun.auth.roles import Caller
from keyrun.auth.secrets import Binding
from keyrun.ci import policy
from keyrun.ci.hub import Hub
from keyrun.ci.repositories import find_repo
from keyrun.ci.values import SecretInfo, SecretList
from keyrun.model.errors import UsageError
from keyrun.model.task import SECRET_NAME, SECRET_NAME_HINT
from keyrun.model.times import timestamp


def set_secret(
    hub: Hub, caller: Caller, repo_name: str, name: str, value: str, task: str, branch: str | None, lane: str | None
) -> SecretList:
    repo = find_repo(hub, caller, repo_name)
    if not re.fullmatch(SECRET_NAME, name):
        raise UsageError("bad_secret", f'"{name}" cannot name a secret', SECRET_NAME_HINT)
    branch = branch or repo.default_branch or ""
    if not policy.is_protected(repo, branch) and set(branch).isdisjoint("*?["):
        hint = "Name one with --branch, or protect it with `keyrun repo set --protected`."
        raise UsageError("usage", f'secrets go only to protected branches, and "{branch}" is none', hint)
    binding = Binding(repo.name, name, task, branch, lane or policy.lane_after_merge(repo, branch))
    with hub.db.transaction():
        hub.secrets.set(binding, value)
        note(hub.db, caller, "secret.set", _described(binding), repo.name)
    return list_secrets(hub, caller, repo.name)


def list_secrets(hub: Hub, caller: Caller, repo_name: str) -> SecretList:
    found = hub.secrets.bindings(find_repo(hub, caller, repo_name).name)
    return SecretList([SecretInfo(*binding, timestamp(updated_at)) for binding, updated_at in found])


def delete_secret(
    hub: Hub, caller: Caller, repo_name: str, name: str, task: str | None, branch: str | None
) -> SecretList:
    repo = find_repo(hub, caller, repo_name)
    with hub.db.transaction():
        bound = [each for each, _ in hub.secrets.bindings(repo.name) if each.name == name]
        bound = [each for each in bound if task in (None, each.task) and branch in (None, each.branch)]
        if not bound:
            raise UsageError("unknown_secret", f'{repo.name} has no such secret "{name}"', "See `keyrun secret list`.")
        for binding in bound:
            hub.secrets.delete(binding)
            note(hub.db, caller, "secret.delete", _described(binding), repo.name)
    return list_secrets(hub, caller, repo.name)


def _described(binding: Binding) -> str:
    return f"{binding.name} for {binding.task} on {binding.branch} in the {binding.lane} lane"
