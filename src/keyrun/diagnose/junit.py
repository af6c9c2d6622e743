"""JUnit XML, also as runners really write it: with control characters, bare ampersands, or cut short."""

import math
import re
from typing import NamedTuple
from xml.etree import ElementTree

from keyrun.diagnose import stable
from keyrun.diagnose.findings import Problem, TestResult, TestStatus
from keyrun.diagnose.identity import test_id
from keyrun.diagnose.loose_xml import read_loosely
from keyrun.diagnose.sightings import MAX_TESTS
from keyrun.diagnose.sources import Place, Sources
from keyrun.diagnose.tools.jvm import frame_place
from keyrun.model.units import MIB, format_size

MAX_SIZE = 64 * MIB

_SUITES = ("testsuite", "testsuites")
_FAILED = ("failure", "error")
_RETRIED = ("flakyFailure", "flakyError", "rerunFailure", "rerunError", "rerun")
_PLACE = re.compile(r'File "([^"]+)", line (\d+)|(?<![\w./@+-])([\w./@+-]+\.[A-Za-z]\w*):(\d+)')
_MAX_TEXT = 20_000
_MAX_NAME = 500
_MAX_DEPTH = 20


class Report(NamedTuple):
    tests: list[TestResult]
    note: str | None
    """Why it may hold less than the runner knew."""


class _Case:
    def __init__(self, attributes: dict[str, str], suites: list[str]) -> None:
        self.attributes = attributes
        self.suites = suites
        self.outcomes: set[str] = set()
        self.message = self.text = ""


class _Target:
    """Takes the parser's events, so that no tree is built."""

    def __init__(self, sources: Sources) -> None:
        self.tests: list[TestResult] = []
        self.root: str | None = None
        self.failures_claimed = 0
        self.is_cut = False
        self._sources = sources
        self._suites: list[str] = []
        self._case: _Case | None = None
        self._is_in_failure = False

    def start(self, tag: str, attributes: dict[str, str]) -> None:
        tag = tag.rpartition("}")[2]
        self.root = self.root or tag
        if tag in _SUITES:
            self._suites.append(attributes.get("name", ""))
            self.failures_claimed += any(_number(attributes.get(name)) for name in ("failures", "errors"))
        elif tag == "testcase":
            self.close()
            self._case = _Case(dict(attributes), self._suites[-_MAX_DEPTH:])
        elif tag in _FAILED + _RETRIED:
            self._case = self._case or _Case({"classname": "".join(self._suites[-1:])}, self._suites[-_MAX_DEPTH:])
            self._is_in_failure = not self._case.outcomes & {*_FAILED, *(_RETRIED if tag in _RETRIED else ())}
            if self._is_in_failure:
                self._case.message, self._case.text = attributes.get("message", ""), ""
            self._case.outcomes.add(tag)
        elif self._case and tag == "skipped":
            self._case.outcomes.add(tag)

    def data(self, text: str) -> None:
        if self._case and self._is_in_failure:
            self._case.text += text[: _MAX_TEXT - len(self._case.text)]

    def end(self, tag: str) -> None:
        tag = tag.rpartition("}")[2]
        self._is_in_failure &= tag not in _FAILED + _RETRIED
        if tag in ("testcase", *_SUITES):
            self.close()
        if tag in _SUITES:
            del self._suites[-1:]

    def close(self) -> None:
        if self._case:
            result = _result(self._case, self._sources)
            if len(self.tests) < (2 if result.status == "failed" else 1) * MAX_TESTS:
                self.tests.append(result)
            else:
                self.is_cut = True
        self._case = None


def read_report(data: bytes, sources: Sources) -> Report:
    """`data` is at most MAX_SIZE and a little more."""
    target, fault = _Target(sources), None
    try:
        parser = ElementTree.XMLParser(target=target)
        parser.feed(data)
        parser.close()
    except (ElementTree.ParseError, LookupError, ValueError) as error:
        target, fault = _Target(sources), error
        text = data.decode("utf-16" if data.startswith((b"\xff\xfe", b"\xfe\xff")) else "utf-8", "replace")
        read_loosely(text, (*_SUITES, "testcase", "skipped", *_FAILED, *_RETRIED), target)
        target.close()
    note = None
    if not data.strip():
        note = "it is empty"
    elif len(data) > MAX_SIZE:
        note = f"only its first {format_size(MAX_SIZE)} were read"
    elif target.root is None:
        note = "it is not XML"
    elif not target.tests and target.root not in _SUITES:
        note = f"it is not JUnit XML: its root is <{target.root[:50]}>"
    elif fault:
        note = f"it is not well-formed, and may have lost tests: {fault}"
    elif target.is_cut:
        note = f"it has more than {MAX_TESTS:,} tests"
    elif target.failures_claimed and not any(test.status in ("failed", "flaky") for test in target.tests):
        note = "it counts failures, and lists none"
    return Report(target.tests, note)


def _result(case: _Case, sources: Sources) -> TestResult:
    status: TestStatus = "passed"
    said = case.attributes.get("status", "").lower()
    if case.outcomes.intersection(_FAILED) or said in ("failed", "fail", "failure", "error"):
        status = "failed"
    elif case.outcomes.intersection(_RETRIED):
        status = "flaky"
    elif case.outcomes or said in ("disabled", "notrun", "skipped"):
        status = "skipped"
    scheme, scope, name = _identity(case, sources)
    problem = _problem(case, scope if scheme == "go" else None, sources) if status in ("failed", "flaky") else None
    return TestResult(test_id(scheme, scope, name), status, _number(case.attributes.get("time")), problem)


def _identity(case: _Case, sources: Sources) -> tuple[str, str, str]:
    owner, name = (case.attributes.get(field, "")[:_MAX_NAME] for field in ("classname", "name"))
    if "pytest" in case.suites and (module := sources.python_file(owner or name)):
        return "pytest", module[0], "::".join([*module[1], name] if owner else module[1])
    if "vitest tests" in case.suites:
        return "vitest", sources.find(owner) or owner, name
    if name.startswith(("Test", "Example", "Fuzz")) and (folder := sources.go_folder(owner)):
        return "go", folder, name
    return "junit", owner or "".join(case.suites[-1:])[:_MAX_NAME], name.removesuffix("()")


def _problem(case: _Case, near: str | None, sources: Sources) -> Problem:
    places: list[Place] = []
    for line in f"{case.text}\n{case.message[:_MAX_TEXT]}".split("\n"):
        if frame := frame_place(line[:1000]):
            places.append((frame[0], int(frame[1][:9])))
        elif found := _PLACE.search(line[:300]):
            places.append((found[1] or found[3], int((found[2] or found[4])[:9])))
    if places and places[0][0].endswith(".py"):  # Python's innermost frame comes last
        places.reverse()
    if file := case.attributes.get("file"):
        places.append((file, int(_number(case.attributes.get("line")) or 0) or None))
    message = case.message.strip() or case.text.strip() or "it failed, and the report does not say why"
    return Problem(*sources.locate(places, near), stable.message(message))


def _number(text: str | None) -> float | None:
    try:
        number = float((text or "").replace(",", "" if "." in (text or "") else "."))
    except ValueError:
        return None
    return number if math.isfinite(number) and 0 <= number < 1e9 else None
