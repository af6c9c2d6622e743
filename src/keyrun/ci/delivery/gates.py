"""What must hold before anything is proposed to an environment or merged there. It is checked each time."""

from datetime import UTC, datetime

from keyrun.ci.delivery import attesting, freezes
from keyrun.ci.delivery.course import Course, Stops, Waits
from keyrun.ci.delivery.registry import open_registry
from keyrun.ci.verified.moving import state_of
from keyrun.model.wording import counted


def gates(course: Course) -> None:
    if course.delivery.is_dry:
        for why in [*filter(None, [_lacking_approvals(course), _closure(course)])] or ["no gate would hold it"]:
            course.note(why)
        return
    require_open(course)
    names = ", ".join(each.name for each in course.delivery.approvals)
    course.note("its provenance holds, and there is no freeze" + f"; approved by {names}" * bool(names))


def require_open(course: Course) -> None:
    hub, delivery = course.hub, course.delivery
    if doubt := attesting.doubt_about(hub, delivery):
        raise Stops(doubt)
    if lacking := _lacking_approvals(course):
        course.tell("delivery_waits", "waits for approval", lacking)
        raise Waits(lacking)
    if closure := _closure(course):
        raise course.polls(closure)
    with open_registry(hub, course.environment) as registry:
        for artifact in delivery.artifacts:
            if lack := attesting.lack_in_registry(hub, registry, delivery, artifact):
                raise Stops(lack)


def _lacking_approvals(course: Course) -> str | None:
    given, needed = len(course.delivery.approvals), course.settings.approvals
    return (
        f"it needs {counted(needed, 'approval')} by admins who have signed in, and has {given}"
        if given < needed
        else None
    )


def _closure(course: Course) -> str | None:
    if freeze := freezes.covering(course.settings.freezes, datetime.now(UTC)):
        return f"{course.environment.name} is frozen: {freeze}"
    stopped = state_of(course.hub, course.delivery.repository, course.verified.branch).stopped
    return stopped and f"the verified branch has stopped: {stopped}"
