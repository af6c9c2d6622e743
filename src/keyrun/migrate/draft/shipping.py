"""Telling the steps that publish or deploy, which a draft must not carry out."""

import re
from typing import Literal

from keyrun.define.analysis.view import View
from keyrun.migrate import actions, habits, scripts, shell
from keyrun.workflows.document import Node
from keyrun.workflows.expressions.evaluate import Scope
from keyrun.workflows.expressions.templates import sketch

_NAMED_SO = re.compile(r"(?i)^(?!.*test).*(?:deploy|publish|release)")
_LEADS_UP_TO_IT = {"cd", "echo", "git", "mkdir", "printf", "set"}


def ships(step: Node, job: Node, scope: Scope, view: View) -> Literal["no", "wholly", "partly"]:
    if uses := step["uses"].text():
        return "wholly" if actions.publishes(actions.name_of(uses), step) else "no"
    own = shell.commands(script := sketch(step["run"].template(), scope))
    if any(map(habits.publishes, own)):
        is_all = all(habits.publishes(each) or each.program in _LEADS_UP_TO_IT for each in own)
        return "wholly" if is_all else "partly"
    is_meant = job["environment"].content is not None or _NAMED_SO.match(step["name"].text())
    if is_meant and (
        _secrets(step) or any(habits.publishes(each) for each, _ in scripts.Walk(view).below(script, "."))
    ):
        return "wholly" if len(own) == 1 else "partly"
    return "no"


def _secrets(step: Node) -> set[str]:
    """GitHub's own token is often given only to lift a rate limit."""
    return {name.upper() for context, name in step.references() if context == "secrets"} - {"GITHUB_TOKEN"}
