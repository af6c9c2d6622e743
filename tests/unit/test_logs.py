"""Each log is written here, in the form that its tool prints."""

import json
import textwrap
import tracemalloc

import pytest

from keyrun.diagnose import sameness
from keyrun.diagnose.conclude import conclude
from keyrun.diagnose.findings import decode, encode
from keyrun.diagnose.scan import Scanner
from keyrun.diagnose.sources import Sources
from keyrun.diagnose.stable import count_tokens, stable
from tests.support.findings import findings

PATHS = ["go.mod", "api/a_test.go", "api/a.go", "b/a_test.go", "t/test_a.py", "src/lib.rs", "src/a.test.ts", "src/a.ts"]
PATHS += ["src/a.c", "src/test/java/org/x/ATest.java", "run.sh"]
JAVA = "src/test/java/org/x/ATest.java"

PYTEST = """
    t/test_a.py .F                                   [100%]
    ==================== FAILURES ====================
    _______________ TestA.test_x[a - 1] _______________
    >       assert rows() == 4
    E       assert 3 == 4

    t/test_a.py:9: AssertionError
    -------------- Captured stdout call --------------
    src/a.c:1:1: error: only printed
    ============ short test summary info ============
    FAILED t/test_a.py::TestA::test_x[a - 1] - assert 3 == 4
    ========== 1 failed, 1 passed in 0.12s ==========
"""
GO = """
    === RUN   TestFine
        a_test.go:5: error: only logged
    --- PASS: TestFine (0.00s)
    === RUN   TestList
    === RUN   TestList/rows
        a_test.go:40: starting
        a_test.go:41: got 3, want 4
    --- FAIL: TestList (0.01s)
        --- FAIL: TestList/rows (0.00s)
    FAIL
    FAIL\texample.com/m/api\t0.02s
"""
GO_CRASH = "--- FAIL: TestList (0.00s)\n    a_test.go:41: got 3\npanic: {}\nFAIL\texample.com/m/api\t0.02s\n"
GO_JSON = "\n".join(
    json.dumps({"Action": "output", "Package": "example.com/m/api", "Output": f"{line[4:]}\n"})
    for line in GO.split("\n")[1:]
)
CARGO = """
         Running unittests src/lib.rs (target/debug/deps/app-0123456789abcdef)
    test a::rows ... FAILED

    failures:

    ---- a::rows stdout ----
    thread 'a::rows' (71) panicked at src/lib.rs:7:9:
    assertion failed: rows() == 4

    failures:
        a::rows

    test result: FAILED. 0 passed; 1 failed; 0 ignored; finished in 0.00s
    error: test failed, to rerun pass `--lib`
    error: 1 target failed:
"""
JEST = """
    FAIL src/a.test.ts (5.1 s)
      ● list › has rows

        expect(received).toBe(expected)

          at check (node_modules/lib/index.js:1:1)
          at Object.<anonymous> (src/a.test.ts:12:5)

    Test Suites: 1 failed, 1 total
    Tests:       1 failed, 2 passed, 3 total
"""
VITEST = """
    ⎯⎯⎯⎯ Failed Tests 1 ⎯⎯⎯⎯

    \x1b[41m FAIL \x1b[49m src/a.test.ts > list > has rows
    AssertionError: expected 3 to be 4
     ❯ src/a.test.ts:12:5
    ⎯⎯⎯⎯[1/1]⎯
     Test Files  1 failed (1)
          Tests  1 failed | 2 passed (3)
"""
MAVEN = """
    [ERROR] Tests run: 2, Failures: 1, Errors: 0, Skipped: 0, Time elapsed: 0.1 s <<< FAILURE! -- in org.x.ATest
    [ERROR] org.x.ATest.rows -- Time elapsed: 0.01 s <<< FAILURE!
    java.lang.AssertionError: 3 rows
    \tat org.junit.Assert.fail(Assert.java:89)
    \tat org.x.ATest.rows(ATest.java:21)

    [INFO] Results:
    [ERROR] Tests run: 2, Failures: 1, Errors: 0, Skipped: 0
"""
GRADLE = "ATest > rows() FAILED\n    java.lang.AssertionError at ATest.java:21\n\n2 tests completed, 1 failed\n"


@pytest.mark.parametrize(
    ("log", "first", "test"),
    [
        (PYTEST, ("t/test_a.py", 9, "assert 3 == 4"), "pytest://t/test_a.py#TestA::test_x[a - 1]"),
        (GO, ("api/a_test.go", 41, "got 3, want 4"), "go://api#TestList/rows"),
        (GO_JSON, ("api/a_test.go", 41, "got 3, want 4"), "go://api#TestList/rows"),
        (CARGO, ("src/lib.rs", 7, "assertion failed: rows() == 4"), "cargo://app#a::rows"),
        (JEST, ("src/a.test.ts", 12, "expect(received).toBe(expected)"), "jest://src/a.test.ts#list > has rows"),
        (VITEST, ("src/a.test.ts", 12, "AssertionError: expected 3 to be 4"), "vitest://src/a.test.ts#list > has rows"),
        (MAVEN, (JAVA, 21, "java.lang.AssertionError: 3 rows"), "junit://org.x.ATest#rows"),
        (GRADLE, (JAVA, 21, "java.lang.AssertionError at ATest.java:21"), "junit://org.x.ATest#rows"),
    ],
    ids=["pytest", "go", "go -json", "cargo", "jest", "vitest", "maven", "gradle"],
)
def test_a_runners_failure_gives_its_test_and_place(log, first, test):
    found = findings(log, PATHS)
    assert (found.first_error, list(found.failing)) == (first, [test])
    assert len(found.signs) == (log is GRADLE)  # for stopping early
    assert first[2] in found.excerpt.text
    assert found.only_tests_failed == (log is not GRADLE)
    assert findings(log, PATHS, newline="\r\n") == found


@pytest.mark.parametrize(
    ("log", "first"),
    [
        (
            "# example.com/m/api\napi/a.go:3:2: undefined: rows\nFAIL\texample.com/m/api [build failed]",
            ("api/a.go", 3, "undefined: rows"),
        ),
        (
            "warning: unused\n --> src/lib.rs:1:1\n\nerror: expected `;`\n --> src/lib.rs:3:2\n",
            ("src/lib.rs", 3, "error: expected `;`"),
        ),
        ("src/a.ts(3,2): error TS2304: No name.", ("src/a.ts", 3, "TS2304: No name.")),
        (
            "/workspace/src/a.ts\n  1:1  warning  Odd  a\n  3:2  error  Unused    no-unused",
            ("src/a.ts", 3, "Unused  no-unused"),
        ),
        (
            "cc -Werror a.c\nsrc/a.c:1:1: warning: odd\nsrc/a.c:3:2: error: no rows\nmake: *** [a] Error 1",
            ("src/a.c", 3, "error: no rows"),
        ),
        (
            "/usr/include/x.h:8:2: error: no rows\nROWS(n);\n^\n"
            "src/a.c:3:2: note: in instantiation of function 'f<A>' requested here\n1 error generated.",
            ("src/a.c", 3, "error: no rows"),
        ),
        (
            "/usr/include/x.h:8:2: error: no rows\nsrc/a.c:3:2: note: in expansion of macro 'ROWS'",
            ("src/a.c", 3, "error: no rows"),
        ),
        (f"/workspace/{JAVA}:3: error: cannot find symbol\n1 error", (JAVA, 3, "error: cannot find symbol")),
        (f"[ERROR] COMPILATION ERROR :\n[ERROR] /workspace/{JAVA}:[3,2] ';' expected", (JAVA, 3, "';' expected")),
        (
            'Traceback (most recent call last):\n  File "t/test_a.py", line 3, in f\n'
            '  File "/lib/x.py", line 9\nKeyError: 1',
            ("t/test_a.py", 3, "KeyError: 1"),
        ),
        (
            "0 errors so far\nrun.sh: line 3: frob: command not found\n" + "copied\n" * 500,
            ("run.sh", 3, "frob: command not found"),
        ),
        ("error: reset, retrying\nnpm warn old: errors\nfatal: no rows", (None, None, "fatal: no rows")),
        ("would reformat t/test_a.py\n" + "copied\n" * 500, (None, None, "would reformat t/test_a.py")),
        ("one\ntwo\n", (None, None, "two")),
    ],
    ids=[
        *("go", "rustc", "tsc", "eslint", "gcc", "clang", "macro", "javac", "maven"),
        *("python", "shell", "retried", "black", "nothing"),
    ],
)
def test_the_first_error_is_placed_in_the_repository(log, first):
    assert findings(log, PATHS).first_error == first


@pytest.mark.parametrize(
    "log",
    [
        PYTEST.replace("    ========== 1 failed", "    !!!! stopping after 1 failures !!!!\n    ========== 1 failed"),
        PYTEST.replace("1 failed, 1 passed", "2 failed"),
        PYTEST.rpartition("    =========")[0],
        GO.replace("    FAIL\n", "    panic: boom\n"),
        GO + "    FAIL\texample.com/m/b [build failed]\n",
        CARGO.replace("    error: 1 target failed:\n", ""),
        JEST.replace("    Test Suites", "    FAIL src/b.test.ts\n      ● Test suite failed to run\n    Test Suites"),
        JEST.replace("1 failed, 1 total", "1 failed, 1 skipped, 1 of 3 total"),
        JEST.replace("    Test Suites", '    Jest: "global" coverage threshold for lines not met\n    Test Suites'),
        JEST + "    src/a.ts:3:1: E501 Line too long\n",
        VITEST.replace("2 passed (3)", "2 passed (9)"),
        VITEST + "    ERROR: Coverage for lines (50%) does not meet global threshold (90%)\n",
        GO.replace("    FAIL\n", "    no database\n"),
        GO.replace("    FAIL\n", "    panic: boom\n") + CARGO,
        CARGO.replace("    error: 1 target", "    error: test failed, to rerun pass `--test it`\n    error: 2 targets"),
        PYTEST.replace(
            "    t/test_a.py .F", "    INTERNALERROR> Traceback (most recent call last):\n    t/test_a.py .F"
        ),
        PYTEST.replace("    ============ short", "    FAIL Required test coverage of 90% not reached\n    === short"),
        PYTEST + "    ===== test session starts =====\n    t/test_b.py .\n",
        MAVEN + "    [ERROR] The forked VM terminated without properly saying goodbye.\n",
        MAVEN + "    [ERROR] Failed to execute goal org.x:checkstyle-plugin:3:check on project b\n",
    ],
)
def test_a_runner_that_did_not_get_through_is_noticed(log):
    assert not findings(log, PATHS).only_tests_failed


@pytest.mark.parametrize(
    ("before", "now", "is_old"),
    [
        ("src/a.c:3:2: error: no rows", "src/a.c:9:2: error: no rows", True),
        ("src/a.c:3:2: error: no rows", "src/a.c:3:2: error: no rows\nsrc/a.c:9:2: error: no rows", False),
        ("a ok\nERROR: b is broken", "a ok\nc ok\nERROR: b is broken", True),
        ("ERROR: b is broken", "ERROR: b is broken\nmismatch in c", False),
        ("< 1\nFAILED", "< 1\n< 2\nFAILED", False),
        (GO, GO.replace(":41:", ":50:"), True),
        (GO, GO.replace("got 3", "got 2"), False),
        (GO, GO + "    lint: ERROR: bad name\n", False),
        (GO, "api/a.go:3:2: undefined: rows", False),
        (GO_CRASH.format("boom"), GO_CRASH.format("boom"), True),
        (GO_CRASH.format("boom"), GO_CRASH.format("test timed out"), False),
        (PYTEST, PYTEST.replace("1 failed, 1 passed", "2 failed"), False),
        (GRADLE, GRADLE + "FAILURE: Build completed with 2 failures.\nExecution failed for task ':lint'.\n", False),
    ],
)
def test_a_failure_is_old_only_if_nothing_in_it_is_new(before, now, is_old):
    assert sameness.is_nothing_new(findings(now, PATHS), findings(before, PATHS)) == is_old


@pytest.mark.parametrize(
    ("line", "kept"),
    [
        ("2026-01-02T03:04:05.678Z at 0x7f3a5c001230 took 12ms", "<time> at <address> took <duration>"),
        ("Fri Dec 25 19:16:51 UTC 2026 /tmp/tmp.AbC123/x", "<time> /tmp/<name>/x"),
        ("worker 'gw3' got <object obje...7fe05eba55a0>", "worker 'gw<n>' got <object obje...<address>>"),
        ("goroutine 18: dial 127.0.0.1:41873 (1m2.5s)", "goroutine <n>: dial 127.0.0.1:<port> (<duration>)"),
        ("a.go:10:12: want 30s and 0xff, got 1.5", "a.go:10:12: want 30s and 0xff, got 1.5"),
    ],
)
def test_what_varies_is_taken_out_and_the_rest_is_kept(line, kept):
    assert stable(line) == kept


@pytest.mark.parametrize("noise", ["é漢" * 3000, "a1,b2;" * 900, "plain words " * 5])
def test_an_excerpt_is_bounded_and_holds_the_error(noise):
    shown = findings(f"{noise}\n" * 9 + f"error: no rows {noise}\n" + f"{noise}\n" * 9).excerpt
    assert count_tokens(shown.text) <= 1000 and len(shown.text) <= 4000
    assert shown.text.split("\n")[10 - shown.first].startswith("error: no rows")


@pytest.mark.parametrize("block", [b"all is well here\n" * 4000, b"x" * 68_000])
def test_memory_does_not_grow_with_the_log(block):
    def log():
        for part in range(1000):
            yield b"\nfatal: no rows\n" if part == 500 else block

    scanner = Scanner()
    for number, chunk in enumerate(log()):
        if number == 100:
            tracemalloc.start()
        scanner.feed(chunk)
    found = conclude(scanner, log, {}, Sources((), "", bytes), passed=False)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert found.first_error.message == "fatal: no rows" and peak < 2 << 20


PRINTED = "    src/a.c:1:1: error: only printed\n"
INNER_SESSION = """\
    =============== test session starts ===============
    ___________________ test_inner ___________________
    ============ short test summary info ============
    FAILED inner.py::test_inner - assert 0
    =============== 1 failed in 0.01s ================
"""
NO_CAPTURE = """
         Running unittests src/lib.rs (target/debug/deps/app-0123456789abcdef)
    running 2 tests
    test should_panic ...
    thread 'should_panic' panicked at src/lib.rs:2:9:
    as it should
    ok
    test a::rows ... connecting
    thread 'a::rows' panicked at src/lib.rs:7:9:
    assertion failed: rows() == 4
    FAILED

    failures:
""" + CARGO.rpartition("    failures:\n")[2]


@pytest.mark.parametrize(
    ("plain", "log"),
    [
        (PYTEST, PYTEST.replace(PRINTED, "    === done ===\n    FAILED b.py::test_b\n    2 passed in 0.1s\n")),
        (PYTEST, PYTEST.replace(PRINTED, INNER_SESSION)),
        (PYTEST, PYTEST.replace("FAILED t/", "SKIPPED t/").replace(" .F ", "::TestA::test_x[a - 1] FAILED ")),
        (GO, GO.replace("    --- FAIL: TestList/", "no newline--- FAIL: TestList/")),
        (GO, GO + "    --- FAIL: TestQuoted (0.00s)\n    PASS\n    ok  \texample.com/m/b\t0.1s\n"),
        (CARGO, NO_CAPTURE),
        (CARGO, CARGO.replace("    failures:\n\n", "    successes:\n    ---- fine stdout ----\n    failures:\n\n")),
    ],
    ids=["printed", "inner session", "-v -rs", "no newline", "quoted", "--nocapture", "--show-output"],
)
def test_what_tests_print_neither_hides_nor_adds_a_failure(plain, log):
    found, expected = findings(log, PATHS), findings(plain, PATHS)
    assert (found.first_error, list(found.failing)) == (expected.first_error, list(expected.failing))
    assert found.only_tests_failed


def test_npms_own_error_is_stated_and_not_where_its_log_is():
    log = "npm error code ERESOLVE\nnpm error ERESOLVE could not resolve\nnpm error A complete log is in: /x.log\n"
    assert findings(log, PATHS).first_error.message == "npm error ERESOLVE could not resolve"


def test_a_failed_subtest_fails_its_pytest_test():
    log = PYTEST.replace("test_x[a - 1] _", "test_x (i=0) _").replace("FAILED ", "SUBFAILED(i=0) ")
    [test] = findings(log.replace("[a - 1]", ""), PATHS).failing.values()
    assert (test.test_id, test.problem.line) == ("pytest://t/test_a.py#TestA::test_x", 9)


def test_go_failures_are_kept_when_the_package_never_ends():
    found = findings(GO_JSON.rsplit("\n", 3)[0], PATHS)
    assert (list(found.failing), found.only_tests_failed) == (["go://api#TestList/rows"], False)


@pytest.mark.parametrize(
    ("begins", "prefix"), [("{} test$ vitest", "{} test: "), ("{}:test: cache miss, x", "{}:test: ")]
)
def test_the_mixed_lines_of_a_workspaces_scripts_are_read_apart(begins, prefix):
    lines = [begins.format("web"), begins.format("api")]
    for pair in zip(*(textwrap.dedent(log).split("\n") for log in (VITEST, JEST)), strict=False):
        lines += [prefix.format(name) + line for name, line in zip(("web", "api"), pair, strict=True)]
    found = findings("\n".join(lines), PATHS)
    assert {name: test.problem.line for name, test in found.failing.items()} == {
        "jest://src/a.test.ts#list > has rows": 12,
        "vitest://src/a.test.ts#list > has rows": 12,
    }
    assert not found.only_tests_failed


def test_a_failure_in_the_log_is_not_taken_for_another_in_the_report():
    report = '<testsuite><testcase classname="c" name="{}"><failure/></testcase></testsuite>'
    assert len(findings(JEST, PATHS, report=report.format("list has rows").encode()).failing) == 1
    assert len(findings(JEST, PATHS, report=report.format("uploads").encode()).failing) == 2


@pytest.mark.parametrize(
    "line",
    [
        '{"Action":"output","Package":"\\ud800","Output":"panic: \\ud800"}',
        '{"Action":' + "[" * 3000,
        f"--- PASS: TestA ({'9' * 400}.0s)",
    ],
    ids=["surrogate", "deep", "endless"],
)
def test_no_line_keeps_findings_from_being_stored(line):
    assert not decode(encode([findings(line)]))[0].passed
