"""Writing digests into the environment's repository, and waiting until they have landed there."""

import time
from collections.abc import Callable
from typing import Any

from keyrun.ci.delivery import attesting, gates, references
from keyrun.ci.delivery.course import Course, Stops
from keyrun.ci.delivery.environments import target_of
from keyrun.ci.delivery.rows import DELIVERIES
from keyrun.ci.delivery.values import Edit
from keyrun.ci.markdown import code
from keyrun.ci.proposals import Proposal, Proposer
from keyrun.forge.http import Refused
from keyrun.model.ids import GitId

_TITLES = {"canary": "Canary", "rollout": "Roll out", "rollback": "Roll back the canary of"}


def canary(course: Course) -> None:
    if course.settings.canary_file:
        _Editing(
            course, course.settings.canary_file, lambda data: references.pinned(data, course.delivery.artifacts)
        ).land()


def rollout(course: Course) -> None:
    if course.settings.is_production and not course.delivery.edit_of("canary"):
        raise Stops("its environment became production after the step of the canary")
    _Editing(course, course.settings.file, lambda data: references.pinned(data, course.delivery.artifacts)).land()


def rollback(course: Course) -> None:
    if made := course.delivery.edit_of("canary"):
        _Editing(
            course, made.file, lambda data: references.restored(data, course.delivery.artifacts, made.before)
        ).land()


def has_landed(course: Course, made: Edit) -> bool:
    """Whether its file has the delivery's digests now."""
    git = Proposer(course.hub, course.environment.place)
    data = git.read(git.head_of(made.target, git.mirror.fetch_branches()), made.file) or b""
    said = [references.said_in(data, each) for each in course.delivery.artifacts]
    return all(said) and references.pinned(data, course.delivery.artifacts) == data


def withdraw(course: Course) -> None:
    """Takes back what it has proposed, unless that has been merged meanwhile."""
    made, git = course.delivery.edit_of(course.delivery.step), Proposer(course.hub, course.environment.place)
    if not (made and made.commit) or made.landed_at:
        return
    if git.pulls and (pull := git.pulls.from_branch(made.branch, made.target)):
        if pull.state == "open":
            git.pulls.close(pull.number)
            pull = pull._replace(state="closed")
        _keep(course, made._replace(pull=pull, landed_at=time.time() if pull.state == "merged" else None))
    elif at := git.mirror.fetch_branches().get(made.branch):
        git.mirror.push(None, made.branch, at)
    if not git.pulls and made.target in git.mirror.fetch_branches() and has_landed(course, made):
        _keep(course, made._replace(landed_at=time.time()))


def _keep(course: Course, made: Edit) -> Edit:
    course.change(edits=(*(each for each in course.delivery.edits if each.step != made.step), made))
    return made


class _Editing:
    def __init__(self, course: Course, file: str, edit: Callable[[bytes], bytes]) -> None:
        self._course, self._edit, self._step = course, edit, course.delivery.step
        self._git = Proposer(course.hub, course.environment.place)
        branch = f"keyrun/{self._step}-{course.delivery.id}"
        self._made = course.delivery.edit_of(self._step) or Edit(
            self._step, file, branch, target_of(course.environment), None, "", ()
        )

    def land(self) -> None:
        if not (self._made.is_proposed or self._made.landed_at):
            self._propose()
        if self._made.is_proposed and not self._made.landed_at:
            self._follow()

    def _propose(self) -> None:
        course, made = self._course, self._made
        # With a commit on record, its push or its pull request may have arrived already.
        if not made.commit:
            head = self._git.head_of(made.target, self._git.mirror.fetch_branches())
            old, new = self._texts(head)
            if old == new or course.delivery.is_dry:
                course.note(
                    f"{made.file} has these digests already"
                    if old == new
                    else f"would propose this change to {made.file}"
                )
                return self._keep(diff=references.difference(made.file, old, new), landed_at=time.time())
        self._require_open()
        self._take_turn()
        pull = self._git.propose(self._proposal(), self._commit)
        self._keep(is_proposed=True, pull=pull)
        return course.note(f"proposed as {pull.url}" if pull else f"pushed as the branch {made.branch}")

    def _follow(self) -> None:
        course, made, pulls = self._course, self._made, self._git.pulls
        if not (pulls and made.pull):
            branches = self._git.mirror.fetch_branches()
            old, new = self._texts(self._git.head_of(made.target, branches))
            if old != new and made.branch not in branches:
                raise Stops(f"the branch {made.branch} was deleted", "CANCELED", is_conclusive=True)
            if old != new:
                raise self._waits_for(f"the branch {made.branch}")
            return self._keep(landed_at=time.time())
        pull = pulls.get(made.pull.number) or made.pull._replace(state="closed")
        if pull.state == "open" and course.settings.merges and made.commit:
            self._require_open()
            try:
                pulls.merge(pull.number, made.commit)
            except Refused as refusal:
                raise course.polls(f"{pull.url} cannot be merged: {refusal.message}", is_trouble=True) from None
            pull = pull._replace(state="merged")
        if pull.state == "open":
            raise self._waits_for(pull.url)
        self._keep(pull=pull, landed_at=time.time() if pull.state == "merged" else None)
        if pull.state == "closed":
            raise Stops(f"{pull.url} was closed", "CANCELED", is_conclusive=True)
        return None

    def _require_open(self) -> None:
        if self._step != "rollback":
            gates.require_open(self._course)

    def _take_turn(self) -> None:
        """Two changes to neighbouring lines would conflict, with nobody there to mend that. A rollback cannot wait."""
        course, own = self._course, self._course.delivery
        takes_turns = course.settings.merges and self._step != "rollback" and not own.edit_of(self._step)
        condition = "repository = ? AND environment = ? AND ended_at IS NULL AND is_dry = 0"
        with course.hub.db.transaction():
            for other in DELIVERIES.select(course.hub.db, condition, own.repository, own.environment):
                theirs = other.edit_of(other.step)
                if takes_turns and theirs and theirs.file == self._made.file and not theirs.landed_at:
                    raise course.polls(f"it waits for {other.id}, which changes the same file", "RUNNING")
            self._keep()

    def _waits_for(self, what: str) -> Exception:
        if self._step != "rollback" and (doubt := attesting.doubt_about(self._course.hub, self._course.delivery)):
            return Stops(doubt)
        return self._course.polls(f"it waits for {what} to be merged")

    def _commit(self, head: GitId) -> GitId:
        course, file = self._course, self._made.file
        old, new = self._texts(head)
        commit = self._git.commit(
            self._git.with_file(head, file, new), head, f"{self._proposal().title}\n", course.delivery.created_at
        )
        before = tuple(references.said_in(old, each) for each in course.delivery.artifacts)
        self._keep(commit=commit, diff=references.difference(file, old, new), before=before)
        return commit

    def _texts(self, head: GitId) -> tuple[bytes, bytes]:
        file = self._made.file
        if (old := self._git.read(head, file)) is None:
            raise Stops(f"{self._course.environment.place.url} has no file {file}")
        if b"\0" in old:
            raise Stops(f"{file} is not UTF-8 text")
        for artifact in self._course.delivery.artifacts if self._step != "rollback" else ():
            if not references.found_in(old, artifact):
                ways = f"{artifact.image} with a tag or a digest, or a digest and then `# keyrun: {artifact.name}`"
                raise Stops(f"{file} does not refer to {artifact.name}. Write {ways}")
        return old, self._edit(old)

    def _proposal(self) -> Proposal:
        course, delivery = self._course, self._course.delivery
        title = (
            f"{_TITLES[self._step]} {delivery.name} in {delivery.environment}, at {str(course.verified.commit_id)[:12]}"
        )
        page = attesting.page_of(course.hub, delivery)
        lines = [
            f"[{delivery.id}]({page}), of {course.verified.commit_id} in {delivery.repository}.",
            "",
        ]
        if self._step == "rollback":
            lines.append(f"This brings the previous digests back, because {code(course.cause)}.")
        else:
            lines += [f"- {code(each.reference)}" for each in delivery.artifacts]
        return Proposal(self._made.branch, self._made.target, title, "\n".join(lines))

    def _keep(self, **changes: Any) -> None:
        self._made = _keep(self._course, self._made._replace(**changes))
