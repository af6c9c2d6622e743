"""Commit statuses, which GitHub, Gitea and Forgejo take in one form."""

from keyrun.forge import texts
from keyrun.forge.protocol import Report, ReportState

# Gitea also has "warning" and "skipped", but may let a merge through on them.
_STATES: dict[ReportState, str] = {
    "queued": "pending",
    "running": "pending",
    "held": "pending",
    "passed": "success",
    "failed": "failure",
    "error": "error",
    "canceled": "error",
}
_MAX_DESCRIPTION = 140  # GitHub's limit, and about all that Gitea shows


def status_of(report: Report) -> dict[str, str]:
    status = {"state": _STATES[report.state], "context": texts.context(report.context)}
    status["description"] = texts.line(report.title, _MAX_DESCRIPTION)
    return status | ({"target_url": report.url} if report.url else {})
