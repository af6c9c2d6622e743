"""The tries of one execution, each with its own part of the log."""

from collections.abc import Callable

from keyrun.diagnose.scan import Scanner
from keyrun.execute.log import Log
from keyrun.execute.verdicts import Attempt
from keyrun.model.task import Recipe
from keyrun.sandbox.protocol import GuestFailed


class Tries:
    def __init__(
        self, recipe: Recipe, log: Log, attempt: Callable[[str | None], Attempt], on_failing_test: Callable[[str], None]
    ) -> None:
        """`attempt` is given the microVM image that has just failed, if one has."""
        self.attempts: list[Attempt] = []
        self.scanners: list[Scanner] = []
        self._recipe = recipe
        self._log = log
        self._attempt = attempt
        self._on_failing_test = on_failing_test
        self._lost: GuestFailed | None = None

    def make(self, confirm: Callable[[Attempt, Callable[[], Attempt]], Attempt]) -> None:
        """`confirm` is given each attempt, and the means to run the task once more."""
        attempts, most = self.attempts, self._recipe.retries + 1
        while not attempts or (attempts[-1].may_retry and len(attempts) < most):
            if attempts:
                self._log.note(f"trying again ({len(attempts) + 1} of {most})")
            self.scanners.append(self._next_scanner())
            attempts.append(confirm(self._outlasting_a_guest(), self._outlasting_a_guest))
            if attempts[-1].message:
                self._log.note(attempts[-1].message)

    def _outlasting_a_guest(self) -> Attempt:
        """The repeat takes the try's place, since a lost guest does not make the task flaky."""
        attempt = self._attempt(None)
        lost = attempt.lost_guest
        if not lost or self._lost or (lost.has_started and self._recipe.level == "open"):
            return attempt
        self._lost = lost
        self._log.note(f"{lost.message}; trying once more in another")
        self.scanners[-1] = self._next_scanner()
        again = self._attempt(lost.image)
        if again.lost_guest and not (lost.has_started or again.lost_guest.has_started):
            raise again.lost_guest  # no guest starts here, and another machine may do better
        return again

    def _next_scanner(self) -> Scanner:
        scanner = Scanner(self.scanners[-1].last_line + 1 if self.scanners else 1, self._on_failing_test)
        self._log.follower = scanner.feed
        return scanner
