"""A job's verdict, from what GitHub says of it."""

import pytest

from tests.support.github_actions import DAY, EXIT_1, EXPIRED, Job, ago, failed, stamp
from tests.support.insights import codes, pytest_log

CANCELED = "The operation was canceled."
EXIT_137 = "Process completed with exit code 137."
LOW_DISK = "You are running out of disk space. The runner will stop working when the machine runs out of disk space."
FULL_DISK = "System.IO.IOException: No space left on device : '/home/runner/runners/_diag/Worker.log'"
SHUTDOWN = "The runner has received a shutdown signal. This can happen when the runner service is stopped."
NOT_STARTED = "The job was not started because "
HANGING = (("Set up job", 1), ("Run tests", 600, None))
IN_SET_UP = (("Set up job", 60, "failure"),)


def canceled(*said, **fields):
    return Job("test", "cancelled", said, **fields)


def unstarted(*said, conclusion="failure", **fields):
    return Job("test", conclusion, said, runner=None, **fields)


def lost(*said):
    return Job("test", "failure", said, steps=HANGING)


# The verdict, its cause, and whether it is certain.
ROWS = {
    "own runner lost": (lost("The self-hosted runner lost communication with the server."), "machine lost_runner"),
    "named runner lost": (
        lost("The self-hosted runner: box lost communication with the server."),
        "machine lost_runner",
    ),
    "hosted runner lost": (lost("The hosted runner lost communication with the server."), "machine lost_runner"),
    "shutdown": (failed(said=[SHUTDOWN, "Process completed with exit code 143."]), "machine shutdown"),
    "system shutdown": (canceled("Operating system is shutting down for computer 'box'", CANCELED), "machine shutdown"),
    "disk full": (lost(FULL_DISK), "machine disk"),
    "disk low and full": (failed(log="cp: No space left on device", said=[LOW_DISK, EXIT_1]), "machine disk"),
    "disk low": (failed(log="make: *** [all] Error 1", said=[LOW_DISK, EXIT_1]), "machine disk ?"),
    "disk full in the log": (failed(log="tar: write error: No space left on device"), "machine disk ?"),
    "137": (failed(said=[EXIT_137]), "machine killed ?"),
    "143": (failed(said=["Process completed with exit code 143."]), "machine killed ?"),
    "137 and the kernel": (failed(log="Out of memory: Killed process 7", said=[EXIT_137]), "machine out_of_memory"),
    "compiler killed": (failed(log="g++: fatal error: Killed signal terminated program cc1plus"), "machine killed ?"),
    "no runner in 24 hours": (
        unstarted(
            "The job has exceeded the maximum execution time while awaiting a runner for 24h0m0s",
            conclusion="cancelled",
        ),
        "never_ran no_runner",
    ),
    "job timeout": (canceled("The job has exceeded the maximum execution time of 45m0s", CANCELED), "code timeout ?"),
    "old job timeout": (
        canceled("The job on x has exceeded the maximum execution time of 360 minutes."),
        "code timeout ?",
    ),
    "step timeout": (failed(said=["The action 'Run tests' has timed out after 5 minutes."]), "code timeout ?"),
    "hosted not acquired": (
        unstarted("The job was not acquired by Runner of type hosted even after multiple attempts"),
        "never_ran no_runner",
    ),
    "own not acquired": (
        unstarted("The job was not acquired by Runner of type self-hosted", conclusion="cancelled"),
        "never_ran no_runner",
    ),
    "payments": (unstarted(NOT_STARTED + "recent account payments have failed or your limit"), "never_ran billing"),
    "budget": (unstarted(NOT_STARTED + "an Actions budget is preventing further use."), "never_ran billing"),
    "locked": (unstarted(NOT_STARTED + "your account is locked due to a billing issue."), "never_ran billing"),
    "superseded": (
        canceled("Canceling since a higher priority waiting request for ci exists", CANCELED),
        "canceled superseded",
    ),
    "sibling": (
        canceled('The strategy configuration was canceled because "a" failed', CANCELED),
        "canceled sibling_failed",
    ),
    "action service": (
        failed(said=["Failed to resolve action download info. Error: Service Unavailable"], steps=IN_SET_UP),
        "machine download",
    ),
    "archive": (
        failed(said=["Failed to download archive 'x' after 3 attempts."], steps=IN_SET_UP),
        "machine download ?",
    ),
    "pull": (failed(said=["Docker pull failed with exit code 1"], steps=IN_SET_UP), "machine download ?"),
    "pull of a wrong name": (
        failed(log="Error response from daemon: manifest unknown", said=["Docker pull failed with exit code 1"]),
        "code wrong_name",
    ),
    "only canceled": (canceled(CANCELED, log=""), "canceled canceled"),
    "failed and only canceled": (failed(said=[CANCELED]), "canceled canceled ?"),
}
BEYOND_THE_TABLE = {
    "a test": (failed(log=pytest_log()), "code failed"),
    "a pass that prints alarms": (Job(said=(SHUTDOWN, LOW_DISK)), "passed passed"),
    "a test that prints the runner's words": (failed(log=pytest_log(), said=[SHUTDOWN, EXIT_1]), "code failed ?"),
    "a step that prints billing's words": (
        failed(said=[NOT_STARTED + "recent account payments have failed", EXIT_1]),
        "code failed",
    ),
    "a test about full disks": (failed(log=pytest_log(said="assert 'No space left on device' == ''")), "code failed ?"),
    "an alarm long before the error": (
        failed(log="warning: No space left on device, so no cache\n" + "cc -c\n" * 200 + "src/app.c:3:1: error: bad"),
        "code failed",
    ),
    "too many watchers": (failed(log="Error: ENOSPC: System limit for number of file watchers reached"), "code failed"),
    "a heap's own limit": (failed(log="FATAL ERROR: JavaScript heap out of memory"), "code failed"),
    "tests failed before the kill": (failed(log=pytest_log(), said=[EXIT_137]), "code failed ?"),
    "killed for its timeout": (
        canceled("The job has exceeded the maximum execution time of 1m0s", EXIT_137),
        "code timeout ?",
    ),
    "canceled with a signal": (canceled("Process completed with exit code 143.", log=""), "canceled canceled"),
    "the network": (failed(log="curl: (6) Could not resolve host: example.invalid"), "code failed ?"),
    "no step failed": (lost(), "machine runner_failed ?"),
    "nothing at all": (Job("test", "failure"), "code failed ?"),
    "a day in the queue": (unstarted(conclusion="cancelled", wait=DAY), "never_ran no_runner ?"),
    "a minute in the queue": (unstarted(conclusion="cancelled", wait=60), "canceled canceled"),
    "an environment's rule": (unstarted('Branch "x" is not allowed to deploy'), "never_ran approval"),
    "a rejection after a day": (unstarted("The deployment was rejected.", wait=DAY), "never_ran approval"),
    "days of waiting for approval": (unstarted(conclusion="cancelled", wait=2 * DAY), "canceled canceled"),
    "a bad runs-on": (unstarted("Error when evaluating 'runs-on'"), "never_ran not_started ?"),
    "a posted test report": (unstarted("assert 3 == 4", labels=()), "code failed ?"),
    "GitHub's error": (
        lost("GitHub Actions has encountered an internal error when running your job."),
        "machine runner_failed",
    ),
    "unknown words and no failed step": (lost("Something new went wrong"), "machine runner_failed ?"),
    "set-up": (failed(said=["Access denied"], steps=IN_SET_UP), "machine download ?"),
    "an action's name": (failed(said=["Unable to resolve action a/b"], steps=IN_SET_UP), "code wrong_name"),
    "a service's flags": (
        failed(log="create --health-timeout 5s\nError: manifest unknown", said=["Docker pull failed with exit code 1"]),
        "code wrong_name",
    ),
    "docker's disk": (failed(log="ERROR: write /var/lib/docker/x: no space left on device"), "machine disk ?"),
    "an action's 137": (failed(said=["The process '/usr/bin/npm' failed with exit code 137"]), "machine killed ?"),
    "make's child": (failed(log="make: *** [Makefile:3: all] Killed"), "machine killed ?"),
    "an error's name in the code": (failed(log="src/app.c:9:1: error: 'ENOMEM' undeclared"), "code failed"),
    "no daemon": (failed(log="Cannot connect to the Docker daemon at unix:///x"), "code failed ?"),
    "tests under an action": (failed(log=pytest_log(), said=["No space left on device"]), "code failed ?"),
    "an action failed before the loss": (failed(said=["Final attempt failed", SHUTDOWN]), "machine shutdown ?"),
    "a shutdown only in the log": (canceled(CANCELED, log=f"##[error]{SHUTDOWN}"), "machine shutdown"),
    "canceled with no log": (canceled(CANCELED), "canceled canceled ?"),
    "failed before it was canceled": (
        canceled(EXIT_1, CANCELED, log=pytest_log(), steps=(("Test", 60, "failure"), ("Upload", 0, "cancelled"))),
        "code failed",
    ),
}


def outcome(job):
    return f"{job['verdict']} {job['cause']}" + " ?" * (not job["is_certain"])


@pytest.mark.parametrize("name", [*ROWS, *BEYOND_THE_TABLE])
def test_each_kind_of_evidence_gives_its_verdict(user, repo, name):
    job, expected = (ROWS | BEYOND_THE_TABLE)[name]
    (judged,) = user.verdict(run=repo.run(job, at=ago(2 * DAY)))["jobs"]
    assert outcome(judged) == expected, judged
    assert (";" in judged["reason"]) == expected.endswith("?"), "a weak verdict says why it is"
    assert name not in ROWS or job.said[0] in judged["evidence"] or job.log in judged["evidence"][0]


def test_without_annotations_the_log_gives_the_same_verdicts(user, repo):
    repo.forbidden.add("checks")
    logged = {name: row for name, row in (ROWS | BEYOND_THE_TABLE).items() if row[0].log is not None}
    logged = {name: row for name, row in logged.items() if row[1] != "canceled canceled"}
    jobs = [Job(**vars(job) | {"name": name}) for name, (job, _) in logged.items()]
    repo.run(*jobs, Job("lost", "failure", steps=HANGING), Job("stopped", "cancelled"))
    found = user.status()
    expected = {name: row[1] for name, row in logged.items()}
    expected |= {"lost": "machine runner_failed ?", "stopped": "canceled canceled ?"}
    assert {job["name"]: outcome(job) for job in found["jobs"]} == expected
    assert codes(found["missing"]) == ["annotations_not_read", "logs_missing"]
    assert len(user.calls("/annotations")) <= 4, "one refusal for each thread"
    repo.forbidden.clear()
    assert codes(user.status()["missing"]) == ["logs_missing"]


def test_a_code_failure_has_its_first_error_and_an_excerpt_that_the_log_s_lines_match(user, repo):
    run = repo.run(failed(log=pytest_log()))
    (job,) = user.verdict(run=run)["jobs"]
    assert job["first_error"] == {"path": "tests/test_app.py", "line": 7, "message": "assert 3 == 4"}
    assert (job["failing_tests"], job["failed_step"]) == (["pytest://tests/test_app.py#test_sum"], "Run tests")
    first, last = map(int, job["excerpt"]["log_range"].split(":"))
    lines = [line.partition(" ")[2] for line in run.jobs[0].whole_log().decode().split("\n")[first - 1 : last]]
    assert job["excerpt"]["text"].split("\n")[:5] == lines[:5] and "E       assert 3 == 4" in lines
    assert "/home/runner" not in job["excerpt"]["text"] and "no part of" not in job["excerpt"]["text"]


@pytest.mark.parametrize(
    ("printed", "has_tree"),
    [
        ("##[error]/home/runner/work/app/app/src/app.c", True),
        ("/opt/actions-runner/_work/app/app/src/app.c", True),
        ("D:\\a\\app\\app\\src\\app.c", True),
        ("app.c", True),
        ("/__w/app/app/src/app.c", False),
    ],
)
def test_an_error_s_path_is_the_repository_s_wherever_it_was_checked_out(user, repo, printed, has_tree):
    repo.forbidden |= set() if has_tree else {"contents"}
    (job,) = user.verdict(run=repo.run(failed(log=f"{printed}:3:1: error: expected ';'")))["jobs"]
    assert job["first_error"] == {"path": "src/app.c", "line": 3, "message": "error: expected ';'"}


def test_the_step_that_failed_is_read_and_not_one_that_was_allowed_to(user, repo):
    start = ago(DAY)
    lines = [
        (5, "##[group]Run lint"),
        (5, "##[endgroup]"),
        (9, "src/app.c:1:1: error: tolerated"),
        (9, f"##[error]{EXIT_1}"),
    ]
    lines += [(9, "##[group]Run make"), (9, "##[endgroup]"), (20, "\0\udcff" + "x" * 100_000)]
    lines += [(30, "src/app.c:2:1: error: real"), (30, "##[error]Process completed with exit code 2.")]
    lines += [(30, "##[group]Run upload"), (30, "##[endgroup]"), (40, "##[error]src/app.c:3:1: error: later")]
    log = "".join(f"{stamp(start + at)[:-1]}.5Z {line}\r\n" for at, line in lines).encode(errors="surrogateescape")
    job = failed(log=log, steps=(("Lint", 4), ("Build", 21, "failure"), ("Upload", 10)))
    assert user.verdict(run=repo.run(job, at=start))["jobs"][0]["first_error"]["message"] == "error: real"


@pytest.mark.parametrize(
    ("log", "gap"), [(EXPIRED, "logs_expired"), (None, "logs_missing"), (b"x" * 2000, "logs_too_large")], ids=range(3)
)
def test_a_log_that_cannot_be_had_is_said_to_be_missing_and_not_asked_for_again(user, repo, monkeypatch, log, gap):
    monkeypatch.setattr("keyrun.insights.examining.MAX_LOG", 1000)
    run = repo.run(failed(log=log))
    found = user.verdict(run=run)
    assert (outcome(found["jobs"][0]), codes(found["missing"])) == ("code failed ?", [gap])
    assert codes(user.status()["missing"]) == [gap] and not user.calls("/logs")


def test_evidence_that_comes_late_is_fetched_when_it_is_there(user, repo):
    run = repo.run(Job("test", "failure", steps=HANGING, seconds=1), at=ago(10))
    assert not user.verdict(run=run)["is_certain"]
    run.jobs[0].said = ("The hosted runner lost communication with the server.",)
    assert outcome(user.verdict(run=run)["jobs"][0]) == "machine lost_runner"
