"""GitHub's check runs, which only an App can make."""

import re
from collections.abc import Iterable
from typing import Any, NamedTuple

from keyrun.forge import fields, texts
from keyrun.forge.api import Api
from keyrun.forge.protocol import Annotation, Report, ReportState
from keyrun.model.ids import GitId

# Never "neutral" or "skipped": branch protection takes them for a pass.
_STATES: dict[ReportState, dict[str, str]] = {
    "queued": {"status": "queued"},
    "held": {"status": "queued"},
    "running": {"status": "in_progress"},
    "passed": {"status": "completed", "conclusion": "success"},
    "failed": {"status": "completed", "conclusion": "failure"},
    "error": {"status": "completed", "conclusion": "failure"},
    "canceled": {"status": "completed", "conclusion": "cancelled"},
}
_NEEDS = "Checks (write)"
_PER_CALL = 50
_MAX_TITLE = 255
_MAX_TEXT_BYTES = 65_535
MAX_ANNOTATIONS = 500  # ours, so that one check cannot use up the allowance of writes


class _Run(NamedTuple):
    app_id: int | None
    commit: GitId
    name: str
    is_completed: bool
    has_annotations: bool


class CheckRuns:
    def __init__(self, api: Api, slug: str, app_id: int) -> None:
        self._api = api
        self._path = f"/repos/{slug}/check-runs"
        self._app_id = app_id

    def post(self, commit: GitId, report: Report, earlier: str | None) -> str:
        name, notes = texts.context(report.context), _fitted(report.annotations)
        run = self._open_run(earlier, commit, name)
        if run and run.has_annotations and notes:
            # GitHub appends annotations, and cannot remove any.
            shown = self._api.pages(f"{self._path}/{earlier}/annotations?per_page=100", _read_note, needs=_NEEDS)
            notes = [note for note in notes if note not in shown][: max(MAX_ANNOTATIONS - len(shown), 0)]
        # The verdict goes first, so that it stands even if a later call fails.
        body: dict[str, Any] = {**_STATES[report.state], "output": _output(report, notes[:_PER_CALL])}
        if report.url:
            body["details_url"] = report.url
        if run and earlier:
            number = earlier
            self._api.write("PATCH", f"{self._path}/{number}", body, needs=_NEEDS)
        else:
            body |= {"name": name, "head_sha": commit}
            number = str(self._api.create(self._path, body, lambda made: fields.number(made, "id"), needs=_NEEDS))
        for start in range(_PER_CALL, len(notes), _PER_CALL):
            more = {"output": _output(report, notes[start : start + _PER_CALL])}
            self._api.write("PATCH", f"{self._path}/{number}", more, needs=_NEEDS)
        return number

    def _open_run(self, number: str | None, commit: GitId, name: str) -> _Run | None:
        """GitHub is asked, because a call whose answer was lost may have completed the run."""
        if not number or not re.fullmatch("[0-9]+", number):
            return None
        run = self._api.find(f"{self._path}/{number}", _read_run, needs=_NEEDS)
        is_ours = run and (run.app_id, run.commit, run.name) == (self._app_id, commit, name)
        return run if run and is_ours and not run.is_completed else None


def _fitted(annotations: Iterable[Annotation]) -> list[Annotation]:
    """GitHub refuses the whole call for one bad annotation."""
    notes: dict[Annotation, None] = {}
    for path, line, title, message in annotations:
        if len(notes) == MAX_ANNOTATIONS:
            break
        if path and texts.block(path, 4096) == path:
            title = texts.line(title, _MAX_TITLE) or "Failure"
            message = texts.block(message, _MAX_TEXT_BYTES) or title
            notes[Annotation(path, line if 0 < line < 1 << 31 else 1, title, message)] = None
    return list(notes)


def _output(report: Report, notes: list[Annotation]) -> dict[str, Any]:
    title = texts.line(report.title, _MAX_TITLE) or report.state
    output = {"title": title, "summary": texts.block(report.summary, _MAX_TEXT_BYTES)}
    annotations = [
        {"path": path, "start_line": line, "end_line": line, "annotation_level": "failure"}
        | {"title": heading, "message": message}
        for path, line, heading, message in notes
    ]
    return {**output, "annotations": annotations} if annotations else output


def _read_run(body: object) -> _Run:
    return _Run(
        fields.optional(body, "app.id", int),
        fields.commit(body, "head_sha"),
        fields.required(body, "name", str),
        is_completed=fields.required(body, "status", str) == "completed",
        has_annotations=fields.required(body, "output.annotations_count", int) > 0,
    )


def _read_note(body: object) -> Annotation:
    title, message = (fields.optional(body, key, str) or "" for key in ("title", "message"))
    return Annotation(fields.required(body, "path", str), fields.required(body, "start_line", int), title, message)
