"""The results in a job's JUnit files, which come as a tar archive that the job may have made itself."""

import tarfile
from collections import Counter
from collections.abc import Iterable
from tempfile import TemporaryFile

from keyrun.diagnose import junit
from keyrun.diagnose.sources import Sources
from keyrun.pools.messages import MAX_FAILURES, MAX_NOTES, FailedTest, Tests

MAX_SIZE = junit.MAX_SIZE
_MAX_FILES = 5000


def read_tests(archive: Iterable[bytes], scratch: str) -> Tests:
    counts, failures, notes, left = Counter[str](), list[FailedTest](), list[str](), MAX_SIZE
    with TemporaryFile(dir=scratch) as spool:
        spool.writelines(archive)
        spool.seek(0)
        try:
            with tarfile.open(fileobj=spool, mode="r:") as files:
                for number, member in enumerate(files):
                    if number == _MAX_FILES or (left := left - member.size) < 0:
                        notes.insert(0, "there are more reports than are read")
                        break
                    if member.isfile() and (stream := files.extractfile(member)):
                        report = junit.read_report(stream.read(), Sources((), "", lambda _: b""))
                        counts.update(test.status for test in report.tests)
                        failed = (test for test in report.tests if test.status == "failed")
                        failures += [
                            FailedTest(_short(t.test_id), _short(t.problem.message if t.problem else ""))
                            for t in failed
                        ]
                        notes += [_short(f"{member.name.removeprefix('_work/')}: {report.note}")] * bool(report.note)
        except tarfile.TarError:
            notes.insert(0, "the reports did not arrive whole")
    totals = counts["passed"], counts["failed"], counts["flaky"], counts["skipped"]
    return Tests(*totals, failures[:MAX_FAILURES], notes[:MAX_NOTES])


def _short(text: str) -> str:
    return text[:500].encode(errors="replace").decode()
