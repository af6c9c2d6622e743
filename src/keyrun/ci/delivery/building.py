"""A delivery's first steps: build, build again elsewhere with no cache, compare, and push."""

import time
from collections.abc import Iterator
from contextlib import contextmanager

from keyrun.ci.delivery import attesting, layouts
from keyrun.ci.delivery.course import Course, Stops, Waits
from keyrun.ci.delivery.registry import open_registry
from keyrun.ci.delivery.rows import DELIVERIES
from keyrun.ci.delivery.values import Artifact
from keyrun.ci.provenance import made_by
from keyrun.ci.rows import RUNS, WORKERS, Request
from keyrun.model.environment import Environment
from keyrun.model.errors import UsageError
from keyrun.store.blobs import BadBlob
from keyrun.store.trees import differing_files

_LISTED = 5


def build(course: Course) -> None:
    hub = course.hub
    _run(course, Request())
    delivery = course.delivery
    built = [
        each._replace(outputs=attesting.execution_of(hub, delivery, "build", each.task).outputs)
        for each in delivery.artifacts
    ]
    course.change(artifacts=tuple(each._replace(image=f"{course.settings.registry}/{each.name}") for each in built))
    # The last unasked one counts too, or the next merge would undo a return to an earlier commit.
    condition = "repository = ? AND name = ? AND environment = ? AND number < ? AND is_dry = 0 AND status != 'SKIPPED'"
    own = delivery.repository, delivery.name, delivery.environment, delivery.number
    for which in () if delivery.requested_by else (condition, f"{condition} AND requested_by IS NULL"):
        last = DELIVERIES.first(hub.db, f"{which} ORDER BY number DESC", *own)
        if last and last.is_conclusive and _contents(last.artifacts) == _contents(course.delivery.artifacts):
            raise Stops(f"its artifacts are those of {last.id}", "SKIPPED")


def rebuild(course: Course) -> None:
    hub, delivery = course.hub, course.delivery
    query = "SELECT task, worker FROM run_tasks JOIN executions ON executions.id = execution WHERE run = ?"
    first = RUNS.get(hub.db, delivery.runs["build"])
    if time.time() < first.started_at + (first.duration_s or 0) + 1:  # or both could write the same second
        raise Waits("", "RUNNING", again_in_s=1)
    classes = {task: WORKERS.get(hub.db, worker).class_name for task, worker in hub.db.execute(query, (first.number,))}
    _run(course, Request(rebuilds=classes))
    for artifact in delivery.artifacts:
        one, other = (
            attesting.execution_of(hub, course.delivery, step, artifact.task) for step in ("build", "rebuild")
        )
        builders = " and ".join(made_by(hub, each.id)[1].name for each in (one, other))
        if one.outputs and other.outputs and one.outputs != other.outputs:
            files = differing_files(hub.blobs, one.outputs, other.outputs)
            listed = ", ".join(files[:_LISTED]) + f" and {len(files) - _LISTED} more" * (len(files) > _LISTED)
            raise Stops(
                f'"{artifact.task}" is not reproducible: {builders} wrote {listed} differently', is_conclusive=True
            )
        course.note(f'{builders} built the same bytes for "{artifact.task}"')


def push(course: Course) -> None:
    hub, pushed = course.hub, list[Artifact]()
    if doubt := attesting.doubt_about(hub, course.delivery):
        raise Stops(doubt)
    with open_registry(hub, course.environment) as registry:
        for artifact in course.delivery.artifacts:
            assert artifact.outputs
            execution = attesting.execution_of(hub, course.delivery, "build", artifact.task)
            try:
                platform = Environment.decode(hub.blobs.read(execution.environment)).platform
                layout = layouts.of_outputs(hub.blobs, artifact.outputs, platform, registry.new_folder())
                artifact = artifact._replace(image=f"{course.settings.registry}/{artifact.name}", digest=layout.digest)
            except BadBlob:
                raise Stops(f'the outputs of "{artifact.task}" have expired or been lost') from None
            except UsageError as error:
                raise Stops(f'"{artifact.task}": {error.message}. {error.hint}', is_conclusive=True) from None
            if not course.delivery.is_dry:
                with _turn_at(course, artifact):
                    registry.push(artifact, layout)
                    registry.attest(artifact, attesting.envelope_for(hub, course.delivery, artifact))
            course.note(
                f"{'would push' if course.delivery.is_dry else 'pushed'} {artifact.reference}, with its provenance"
            )
            pushed.append(artifact)
    course.change(artifacts=tuple(pushed))


@contextmanager
def _turn_at(course: Course, artifact: Artifact) -> Iterator[None]:
    """Provenance is added by reading a tag and writing it again, and two environments may share a registry."""
    hub, name = course.hub, f"pushing {artifact.reference}"
    with hub.db.transaction():
        holder = DELIVERIES.find(hub.db, hub.setting(name) or "")
        if holder and holder.id != course.delivery.id and holder.step == "push" and not holder.ended_at:
            raise Waits("", "RUNNING", again_in_s=1)
        hub.set_setting(name, course.delivery.id)
    try:
        yield
    finally:
        hub.db.execute("DELETE FROM settings WHERE name = ?", (name,))


def _run(course: Course, request: Request) -> None:
    run = course.ended_run(list(dict.fromkeys(each.task for each in course.delivery.artifacts)), request)
    if run.status != "PASSED":
        raise Stops(f"its {course.delivery.step} did not pass: {course.why_not_passed(run)}")
    if doubt := attesting.doubt_about(course.hub, course.delivery):
        raise Stops(doubt)


def _contents(artifacts: tuple[Artifact, ...]) -> list[tuple[str, str | None]]:
    return [(each.image, each.outputs) for each in artifacts]
