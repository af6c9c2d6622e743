from collections import Counter
from pathlib import Path

import pytest

from keyrun.diagnose.junit import read_report
from keyrun.diagnose.sources import Sources
from tests.support.findings import findings

CORPUS = Path(__file__).resolve().parents[3] / "shared/corpora/junit"
NOWHERE = Sources((), "", bytes)


def suite(*cases, attributes=""):
    return f'<?xml version="1.0" encoding="UTF-8"?><testsuite {attributes}>{"".join(cases)}</testsuite>'.encode()


def case(name, inside="", owner="a.T"):
    return f'<testcase classname="{owner}" name="{name}">{inside}</testcase>'


def statuses(report, passed=False):
    return {test.test_id.partition("#")[2]: test.status for test in findings("", report=report, passed=passed).tests}


def test_every_public_report_is_read_or_named_as_broken():
    if not CORPUS.exists():
        pytest.skip("the public JUnit files are not beside this checkout")
    notes = {}
    for path in CORPUS.rglob("*.xml"):
        data = path.read_bytes()
        tests, note = read_report(data, NOWHERE)
        assert len(tests) == data.count(b"<testcase"), path
        assert any(test.status == "failed" for test in tests) == (b"<failure" in data or b"<error" in data), path
        notes |= {path.name: note.split(":")[0]} if note else {}
    assert notes == {
        "corrupt-xml.xml": "it is not well-formed, and may have lost tests",
        "no-cases-but-tests.xml": "it counts failures, and lists none",
        "non-junit.xml": "it is not JUnit XML",
    }


def test_trap_33_reruns_of_one_test_are_one_failure():
    # https://github.com/apache/maven-surefire/issues/2138
    reruns = '<failure message="first"/>' + '<rerunFailure message="again"/>' * 5
    found = findings("", report=suite(case("t", reruns), attributes='tests="6" failures="6"'))
    assert [(test.status, test.problem.message) for test in found.tests] == [("failed", "first")]


def test_trap_34_a_pass_on_retry_is_flaky():
    # https://github.com/mikepenz/action-junit-report/issues/1394
    report = suite(case("t", '<flakyFailure message="once"/>'), case("u"))
    assert statuses(report, passed=True) == {"t": "flaky", "u": "passed"}


def test_trap_35_parameters_are_part_of_a_tests_identity():
    # https://github.com/reporterplus/pytest-html-plus/issues/34
    report = suite(case("test_x[1]", "<failure/>"), case("test_x[2]"))
    assert statuses(report) == {"test_x[1]": "failed", "test_x[2]": "passed"}


@pytest.mark.parametrize("name", ["initializationError", "classMethod", "executionError"])
def test_trap_36_a_class_that_was_set_up_on_retry_is_a_flake(name):
    # https://github.com/gradle/test-retry-gradle-plugin/issues/65
    report = suite(case(name, "<failure/>"), case("t"))
    assert statuses(report, passed=True) == {name: "flaky", "t": "passed"}
    assert statuses(report) == {name: "failed", "t": "passed"}


def test_two_tests_of_one_name_do_not_hide_a_failure():
    report = suite(case("t", "<failure/>"), case("t"))
    assert (statuses(report), statuses(report, passed=True)) == ({"t": "failed"}, {"t": "flaky"})


BAD = '<failure message="got 3">at x</failure>'


@pytest.mark.parametrize(
    "report",
    [
        suite(case("a", "<system-out>\x1b[31mred\x00\x08</system-out>"), case("b", BAD), case("c")),
        suite(case("a", "<system-out>&#27;[31m &#x0; &#xD800;</system-out>"), case("b", BAD), case("c")),
        pytest.param(suite(case("a", f"&#{'9' * 5000};"), case("b", BAD), case("c")), id="endless number"),
        suite(case("a", "<system-out>a && b &nbsp; 1 < 2</system-out>"), case("b", BAD), case("c")),
        suite(case("a", "<system-out>got <nil> for <b</system-out>"), case("b", BAD), case("c")),
        suite(case("a", "<system-out><![CDATA[ a ]]> b ]]></system-out>"), case("b", BAD), case("c")),
        suite(case("a", "<system-out>caf?</system-out>"), case("b", BAD), case("c")).replace(b"caf?", b"caf\xe9"),
        b"\xef\xbb\xbf" + suite(case("a"), case("b", BAD), case("c")).replace(b"><", b">\r\n<"),
        b"\n  " + suite(case("a"), case("b", BAD), case("c")),
        b"> app@1 test\n> mocha\n\n" + suite(case("a"), case("b", BAD), case("c")) + b"\nnpm error code 1\n",
        suite(case("a"), case("b", BAD), case("c")).decode().replace("UTF-8", "UTF-16").encode("utf-16"),
        suite(case("a")) + b"\n" + suite(case("b", BAD), case("c")),
        suite(case("a"), case("c"), case("b", BAD))[: -len("</failure></testcase></testsuite>")],
        suite(case("a"), case("b", BAD), case("c"), attributes='xmlns="urn:x"'),
    ],
)
def test_reports_as_runners_really_write_them_lose_no_test(report):
    assert statuses(report) == {"a": "passed", "b": "failed", "c": "passed"}
    assert findings("", report=report).first_error.message == "got 3"


@pytest.mark.parametrize(("report", "cause"), [(b"", "it is empty"), (b'{"tests": 1}', "it is not XML")])
def test_a_report_that_cannot_be_read_leaves_the_logs_failure(report, cause):
    found = findings("--- FAIL: TestA (0.00s)\n    a_test.go:4: no\nFAIL\tm\t0.1s\n", report=report)
    assert (list(found.failing), found.notes) == (["go://m#TestA"], (f'the report "r.xml" is not whole: {cause}',))


def test_entities_neither_read_files_nor_multiply(tmp_path):
    (tmp_path / "secret").write_text("hidden")
    laughs = "".join(f'<!ENTITY e{n + 1} "{f"&e{n};" * 10}">' for n in range(12))
    head = f'<!DOCTYPE t [<!ENTITY s SYSTEM "{(tmp_path / "secret").as_uri()}"><!ENTITY e0 "ha">{laughs}]>'
    report = (
        f"{head}<testsuite>{case('a', '<failure>&s;</failure>')}{case('b', '<failure>&e12;</failure>')}</testsuite>"
    )
    tests = read_report(report.encode(), NOWHERE).tests
    assert Counter(test.status for test in tests) == {"failed": 2}
    assert "hidden" not in repr(tests)
