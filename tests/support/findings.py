"""Reading a log and a report that are given as text."""

import textwrap

from keyrun.diagnose.conclude import conclude
from keyrun.diagnose.junit import read_report
from keyrun.diagnose.scan import Scanner
from keyrun.diagnose.sources import Sources


def findings(log, paths=(), *, report=None, passed=False, newline="\n"):
    data = textwrap.dedent(log).lstrip("\n").replace("\n", newline).encode()
    scanner = Scanner()
    for start in range(0, len(data), 7):
        scanner.feed(data[start : start + 7])
    sources = Sources(paths, "", lambda _: b"module example.com/m\n")
    reports = {} if report is None else {"r.xml": read_report(report, sources)}
    return conclude(scanner, lambda: [data], reports, sources, passed)
