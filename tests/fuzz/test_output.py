"""What a task or a job prints and writes: logs and JUnit reports."""

import io
import json
import re
import tempfile

from keyrun.console.colours import coloured
from keyrun.diagnose import findings, sameness
from keyrun.diagnose.conclude import conclude
from keyrun.diagnose.junit import read_report
from keyrun.diagnose.scan import Scanner
from keyrun.diagnose.sources import Sources
from keyrun.execute.masking import Masker
from keyrun.forge.actions_values import Step
from keyrun.insights.job_logs import read_log
from keyrun.local.log_windows import Line
from keyrun.model.plain import plain
from keyrun.model.text import printable
from keyrun.pools.host.junit_reports import read_tests
from tests.fuzz.mutation import as_bytes, fuzzed, written_in
from tests.support.servers import tar

LOGS = written_in("unit/test_logs.py", r"\S.*\n.*\S")
REPORTS = written_in("unit/test_junit.py", "<testcase")
JOB_LOG = "".join(
    f"2026-01-02T03:04:05.1234567Z {line}\n"
    for line in (
        "##[group]Run make test",
        "##[endgroup]",
        "/home/runner/work/app/app/a.c:3:1: error: no space left on device",
        "##[error]Process completed with exit code 2.",
    )
)
COLOURED = "\x1b[1;31mred\x1b[m <b>\r\x1b[38;5;200m\x1b[48;2;1;2;3mover\x1b]8;;file:a\x07\x1b[2K\n"


def sources():
    return Sources(["go.mod", "a/a_test.go", "tests/test_a.py", "src/lib.rs"], "", lambda _: b"module example.com/m\n")


def found_in(log, piece, reports=()):
    scanner = Scanner()
    for start in range(0, len(log), piece):
        scanner.feed(log[start : start + piece])
    return conclude(scanner, lambda: [log], dict(reports), sources(), passed=False)


@fuzzed(LOGS, inputs=200)
def test_a_log_gives_the_same_findings_however_it_arrives(data):
    found = found_in(data, len(data) + 1)
    assert found == found_in(data, 61)
    assert findings.decode(findings.encode([found])) == [found]
    sameness.details(found, io.BytesIO(data))


@fuzzed(REPORTS, inputs=150)
def test_a_report_gives_findings_that_can_be_stored(data):
    found = found_in(b"", 1, {"junit.xml": read_report(data, sources())})
    assert findings.decode(findings.encode([found])) == [found]
    json.dumps(plain(found), allow_nan=False)


@fuzzed([tar({"a.xml": as_bytes(REPORTS[0])})[:2048].decode(errors="surrogateescape")], inputs=30)
def test_a_jobs_archive_of_reports(data):
    json.dumps(plain(read_tests([data], tempfile.gettempdir())), ensure_ascii=False).encode()


@fuzzed([JOB_LOG])
def test_a_log_of_github_actions(data):
    read_log(io.BytesIO(data), [Step("test", "failure", 1767323045, 1)], "app", sources())


@fuzzed([COLOURED])
def test_no_control_code_or_markup_of_a_log_gets_through(text):
    assert not re.search(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]", printable(text))
    for _, markup in coloured(Line(1, line, False) for line in text.split("\n")):
        assert "<" not in re.sub(r'<span class="[a-z0-7 ]+">|</span>', "", markup)


@fuzzed(['correct "horse"\nbattery & staple/é'])
def test_a_secret_is_masked_however_it_arrives(text):
    if len(secret := text[:200]) >= 8 and len(set(secret.strip())) > 4:
        log, masker = f"is {secret}!".encode(), Masker([secret])
        masked = b"".join(masker.feed(log[at : at + 3]) for at in range(0, len(log), 3)) + masker.flush()
        assert secret.encode() not in masked
        assert masked == Masker([secret]).mask(log)
