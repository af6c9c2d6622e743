"""The occasions for which jobs are placed, and what an expression can know on each."""

from collections.abc import Mapping
from dataclasses import dataclass

from keyrun.workflows.expressions.values import Partial, Value, either, unknown, unknown_text
from keyrun.workflows.triggers import Trigger

DEPENDABOT = "dependabot[bot]"

_PULL_EVENTS = ("pull_request", "pull_request_target")
_NEW_CODE = frozenset({"opened", "synchronize"})


@dataclass(frozen=True)
class Repository:
    name: str
    """OWNER/NAME."""
    default_branch: str
    is_private: bool
    variables: Mapping[str, str] | None
    """Its own and its organization's. None if they could not be read."""


@dataclass(frozen=True)
class Situation:
    name: str
    repository: Repository
    events: tuple[str, ...] | None
    """None is any."""
    is_dependabot: bool = False
    is_draft: bool = False
    pushed: str = ""
    """The branch, if it is not the default one."""

    def starts(self, event: str, trigger: Trigger) -> bool:
        branch = self.pushed or self.repository.default_branch
        is_usual = (event == "push" or bool(_NEW_CODE & set(trigger.types))) and trigger.takes(branch)
        if self.events is not None:
            return event in self.events and is_usual
        if event == "push":
            return trigger.branches != (branch,) or any(trigger.node[key].content for key in ("tags", "tags-ignore"))
        if event in _PULL_EVENTS:
            return not is_usual or bool(set(trigger.types) - _NEW_CODE - {"reopened"})
        return event != "workflow_call"

    def contexts(self, event: str, trigger: Trigger) -> dict[str, Value]:
        variables = self.repository.variables
        return {
            "github": Partial("github", self._other_github(event) if self.events is None else self._github(event)),
            "vars": Partial("vars") if variables is None else dict(variables),
            "inputs": _any_inputs(trigger) if event == "workflow_dispatch" else {},
        }

    def _other_github(self, event: str) -> dict[str, Value]:
        name, branch = self.repository.name, self.repository.default_branch
        known: dict[str, Value] = {"event_name": event, "repository": name, "repository_owner": name.partition("/")[0]}
        payload: dict[str, Value] = {"repository": self._repository("github.event.repository")}
        if not event.startswith("pull_request"):
            known |= {"head_ref": "", "base_ref": ""}
            payload["pull_request"] = None
        if event == "schedule":
            known |= {"ref": f"refs/heads/{branch}", "ref_name": branch, "ref_type": "branch"}
        elif event == "push":
            known["ref"] = unknown_text("github.ref", prefix="refs/", lacks=(f"refs/heads/{branch}",))
            known["ref_name"] = unknown_text("github.ref_name", lacks=(branch,))
        return known | {"event": Partial("github.event", payload)}

    def _github(self, event: str) -> dict[str, Value]:
        name, branch = self.repository.name, self.pushed or self.repository.default_branch
        owner = name.partition("/")[0]
        actor = self._login("github.actor")
        payload: dict[str, Value] = {
            "repository": self._repository("github.event.repository"),
            "sender": self._user("github.event.sender"),
            # Parts of other events' payloads, which workflows test to tell the events apart.
            **dict.fromkeys(("inputs", "merge_group", "release", "schedule", "workflow_run", "issue", "comment")),
        }
        known: dict[str, Value] = {"event_name": event, "repository": name, "repository_owner": owner}
        known |= {"actor": actor, "triggering_actor": actor, "ref_type": "branch"}
        known |= {"ref": f"refs/heads/{branch}", "ref_name": branch, "head_ref": "", "base_ref": ""}
        known |= {key: unknown_text(f"github.{key}") for key in ("sha", "run_id", "run_number")}
        if event == "push":
            payload |= {"ref": known["ref"], "deleted": False, **dict.fromkeys(("pull_request", "number", "action"))}
        else:
            known |= {"head_ref": self._head("github.head_ref"), "base_ref": branch}
            payload |= {"pull_request": self._pull_request(), "ref": None, "head_commit": None, "commits": None}
            payload |= {"number": unknown_text("github.event.number")}
            payload |= {"action": unknown_text("github.event.action", lacks=("closed", "labeled"))}
        if event == "pull_request":
            known["ref"] = unknown_text("github.ref", prefix="refs/pull/", lacks=("heads/", "tags/"))
            known["ref_name"] = unknown_text("github.ref_name", lacks=(branch,))
        return known | {"event": Partial("github.event", payload)}

    def _pull_request(self) -> Value:
        at = "github.event.pull_request"
        head = {"ref": self._head(f"{at}.head.ref"), "repo": self._repository(f"{at}.head.repo")}
        base: dict[str, Value] = {"ref": self.repository.default_branch, "repo": self._repository(f"{at}.base.repo")}
        known: dict[str, Value] = {"draft": self.is_draft, "merged": False, "state": "open"}
        known |= {"user": self._user(f"{at}.user"), "number": unknown_text(f"{at}.number")}
        return Partial(at, known | {"head": Partial(f"{at}.head", head), "base": Partial(f"{at}.base", base)})

    def _repository(self, at: str) -> Value:
        owner, _, name = self.repository.name.partition("/")
        known: dict[str, Value] = {"full_name": self.repository.name, "name": name}
        known |= {"private": self.repository.is_private, "default_branch": self.repository.default_branch}
        return Partial(at, known | {"fork": False, "owner": Partial(f"{at}.owner", {"login": owner})})

    def _user(self, at: str) -> Value:
        return Partial(at, {"login": self._login(f"{at}.login"), "type": "Bot" if self.is_dependabot else "User"})

    def _login(self, at: str) -> Value:
        return DEPENDABOT if self.is_dependabot else unknown_text(at, lacks=("[bot]", "dependabot"))

    def _head(self, at: str) -> Value:
        return unknown_text(at, prefix="dependabot/") if self.is_dependabot else unknown_text(at, lacks=("dependabot",))


def _any_inputs(trigger: Trigger) -> dict[str, Value]:
    """Whatever a person can give when starting a workflow."""
    inputs: dict[str, Value] = {}
    for name, definition in trigger.node["inputs"].mapping().items():
        kind, cause = definition["type"].text(), f"inputs.{name}"
        choices = (True, False) if kind == "boolean" else definition["options"].texts() if kind == "choice" else ()
        inputs[name] = either(choices, frozenset({cause})) if choices else unknown(cause)
    return inputs


def main(repository: Repository) -> Situation:
    """A person's push to the default branch."""
    return Situation("main", repository, ("push",))


def branch_push(repository: Repository) -> Situation:
    """A person's push to a branch that no workflow names."""
    return Situation("branch", repository, ("push",), pushed="some-work")


def pull_request(repository: Repository, *, is_draft: bool = False) -> Situation:
    """A person opens or updates a pull request for the default branch, from a branch of the same repository."""
    return Situation("pull_request", repository, _PULL_EVENTS, is_draft=is_draft)


def dependabot(repository: Repository) -> Situation:
    return Situation("dependabot", repository, _PULL_EVENTS, is_dependabot=True)


def other(repository: Repository) -> Situation:
    """All the rest, of which little is known: schedules, runs started by hand, tags, other branches and so on."""
    return Situation("other", repository, None)
