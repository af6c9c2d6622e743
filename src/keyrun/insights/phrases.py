"""What GitHub, its runner and common tools say when a job ends badly. The wording drifts, so parts are matched."""

import re
from typing import Literal

Cause = Literal[
    "passed", "failed", "timeout", "wrong_name", "bad_workflow", "passed_again", "fails_at_base", "reports_others",
    "lost_runner", "shutdown", "disk", "out_of_memory", "killed", "download", "runner_failed",
    "no_runner", "billing", "approval", "not_started", "superseded", "sibling_failed", "canceled",
]  # fmt: skip
Rules = tuple[tuple[Cause, str, tuple[str, ...]], ...]
"""Each has a cause, a reason, and the texts of which any shows it. The first that matches counts."""

EXIT = re.compile(r"(?:Process completed|The process '.*' failed) with exit code (-?\d+)")
SIGNALS = {"137": "SIGKILL", "143": "SIGTERM"}
CANCELED = "The operation was canceled."
CANCELED_BY = "was canceled by"
LOW_DISK = "You are running out of disk space"
FULL_DISK = "No space left on device"
RUNNER_CRASHED = "System.IO.IOException"
WRONG_NAME = re.compile(r"(?i)\bnot found\b|\b404\b|unable to (?:resolve action|find version)|manifest unknown")
OUTAGE = re.compile(
    r"(?i)\b(?:50[0234]|429)\b|service unavailable|internal server error|timed out|(?:i/o |client\.)timeout|toomanyreq"
)

NEVER_RAN: Rules = (
    ("no_runner", "no runner took it in 24 hours", ("maximum execution time while awaiting a runner",)),
    ("no_runner", "no runner took it", ("was not acquired by Runner",)),
    (
        "billing",
        "GitHub did not start it, because of the account's billing",
        ("account payments have failed", "budget is preventing further use", "locked due to a billing issue"),
    ),
    ("not_started", "GitHub did not start it", ("The job was not started because",)),
    ("approval", "its environment did not let it run", ("deployment was rejected", "is not allowed to deploy")),
)
CANCELLATIONS: Rules = (
    ("superseded", "a newer run replaced it", ("Canceling since a higher priority waiting request",)),
    ("sibling_failed", "another job of its matrix failed", ("The strategy configuration was canceled because",)),
)
LOSSES: Rules = (
    ("lost_runner", "GitHub lost contact with the runner", ("lost communication with the server",)),
    (
        "shutdown",
        "the runner was shut down",
        ("received a shutdown signal", "Operating system is shutting down", "Received request to deprovision"),
    ),
    (
        "runner_failed",
        "GitHub reports an error of its own",
        ("an internal error when running your job", "runner encountered an error while running your job"),
    ),
)
TIMEOUTS: Rules = (
    ("timeout", "the job ran out of time", ("has exceeded the maximum execution time of",)),
    ("timeout", "a step ran out of time", ("has timed out after",)),
)
DOWNLOADS: Rules = (
    (
        "download",
        "an action could not be downloaded",
        ("Failed to resolve action download info", "Failed to download archive"),
    ),
    ("download", "an image could not be pulled", ("Docker pull failed with exit code",)),
)

ALARMS = {
    "disk": re.compile(
        r"(?i)no space left on device|(?:\bENOSPC:|code ENOSPC\b)(?!.*watchers)|not enough space on the disk"
    ),
    "out_of_memory": re.compile(r"(?i)out of memory: kill|oom[-_]?kill|cannot allocate memory|spawn ENOMEM|\bENOMEM:"),
    "killed": re.compile(
        r"(?i)killed signal terminated|signal: (?:9, sigkill|killed)|with signal 9\b|exit code: 137\b|"
        r"\*\*\* \[.{1,300}\] (?:killed|error 137)"
    ),
    "service": re.compile(
        r"(?i)could not resolve host|temporary failure (?:in name resolution|resolving)|tls handshake timeout|"
        r"\b(?:ECONNRESET|ETIMEDOUT|EAI_AGAIN)\b|50[234] (?:bad gateway|service unavailable|gateway time-?out)|"
        r"429 too many requests|toomanyrequests|failed to connect to \S+ port 443|cannot connect to the docker daemon"
    ),
}
"""What tools print when the machine, or something that it depends on, lets them down."""
ALARMING = [b"space ", b"enospc", b"memory", b"enomem", b"kill", b"signal", b" 137", b"resol", b"handshake", b"econn"]
ALARMING += [b"etimed", b"eai_", b"502 ", b"503 ", b"504 ", b"429 ", b"toomany", b"connect to"]
"""In lower case. Looking for these first is much quicker."""
