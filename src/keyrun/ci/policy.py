"""What a repository's policy says about a branch."""

from fnmatch import fnmatchcase

from keyrun.admission.lanes import AgentRules, Lane
from keyrun.ci.rows import Repo

VERIFIED = "@verified"
_OWN_BRANCHES = (f"*{VERIFIED}", "keyrun/*")


def is_protected(repo: Repo, branch: str) -> bool:
    patterns = repo.policy.protected
    is_listed = branch == repo.default_branch if patterns is None else _matches(branch, patterns)
    return (is_listed or _matches(branch, repo.policy.release)) and not _matches(branch, _OWN_BRANCHES)


def starts_no_run(repo: Repo, branch: str) -> bool:
    return _matches(branch, _OWN_BRANCHES + repo.policy.ignored)


def lane_after_merge(repo: Repo, branch: str) -> Lane:
    return "release" if _matches(branch, repo.policy.release) else "main"


def agent_rules(repo: Repo) -> AgentRules:
    return AgentRules(repo.policy.agent_accounts, repo.policy.agent_branches)


def _matches(branch: str, patterns: tuple[str, ...]) -> bool:
    return any(fnmatchcase(branch, pattern) for pattern in patterns)
