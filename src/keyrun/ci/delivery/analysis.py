"""Judging a canary, by a task or by a Prometheus query. Without evidence that it is well, it fails."""

import math
import time

import httpx

from keyrun.ci.delivery import editing
from keyrun.ci.delivery.course import Course, Stops
from keyrun.ci.rows import Request
from keyrun.egress.settings.trust import upstream_context
from keyrun.forge import fields
from keyrun.model.units import format_span

_TIMEOUT_S = 20


class _NoData(Exception):
    """Its text says why."""


def analysis(course: Course) -> None:
    settings, made = course.settings, course.delivery.edit_of("canary")
    if not (settings.canary_file and made and made.landed_at):
        if settings.canary_file:
            raise Stops("its environment got a canary only after that step")
        return None
    how = f'the task "{settings.canary_task}"' if settings.canary_task else "its query"
    if course.delivery.is_dry:
        return course.note(f"would judge it by {how}, over {format_span(settings.canary_for_s)}")
    left_s = made.landed_at + settings.canary_for_s - time.time()
    if settings.canary_task:
        if left_s > 0:
            raise course.polls(f"its canary gets {format_span(settings.canary_for_s)} first", "RUNNING")
        if (run := course.ended_run([settings.canary_task], Request(rerun=True))).status != "PASSED":
            is_code = course.hub.db.value(
                "SELECT 1 FROM run_tasks WHERE run = ? AND verdict IN ('code', 'flaky')", run.number
            )
            raise Stops(f"its canary failed: {course.why_not_passed(run)}", is_conclusive=bool(is_code))
        said = f"{how} passed"
    else:
        said = _by_query(course, left_s)
    if not editing.has_landed(course, made):
        raise Stops(f"{made.file} does not have its digests, so something else was judged")
    return course.note(said)


def _by_query(course: Course, left_s: float) -> str:
    limit, span_s = course.settings.canary_max, course.settings.canary_for_s
    if left_s > span_s / 2:  # until it has been synced, the query is about the canary before it
        raise course.polls(f"its canary gets {format_span(span_s / 2)} before it is watched", "RUNNING")
    try:
        value = _highest(course)
    except _NoData as lack:
        if left_s < -span_s:
            raise Stops(f"its canary could not be judged: {lack}") from None
        raise course.polls(f"its canary cannot be judged yet: {lack}", "RUNNING") from None
    if value > limit:
        raise Stops(f"its canary failed: the query gave {value:g}, which is above {limit:g}", is_conclusive=True)
    if left_s > 0:
        raise course.polls(f"its canary is being watched; the query gives {value:g}", "RUNNING")
    return f"its query stayed at or below {limit:g}, and gave {value:g} at the end"


def _highest(course: Course) -> float:
    environment = course.environment
    url = course.hub.vault.open(environment.prometheus or "", "prometheus", environment.id)
    try:
        with httpx.Client(verify=upstream_context(), timeout=_TIMEOUT_S) as client:
            response = client.get(f"{url}/api/v1/query", params={"query": course.settings.canary_query})
        if not response.is_success and "json" not in response.headers.get("content-type", ""):
            raise _NoData(f"Prometheus answered {response.status_code}")
        body = fields.decode(response.content)
        if fields.text(body, "status") != "success":
            raise _NoData(f"Prometheus said: {fields.text(body, 'error')[:300]}")
        result = fields.required(body, "data.result", list)
        is_scalar = fields.text(body, "data.resultType") == "scalar"
        values = [
            float(pair[1])
            for pair in ([result] if is_scalar else [fields.required(each, "value", list) for each in result])
        ]
    except (httpx.HTTPError, httpx.InvalidURL) as error:
        raise _NoData(f"Prometheus cannot be reached: {type(error).__name__}") from None
    except (fields.Malformed, ValueError, TypeError, IndexError):
        raise _NoData("the answer is not that of an instant query") from None
    if not (values := [value for value in values if not math.isnan(value)]):
        raise _NoData("the query gives no data")
    return max(values)
