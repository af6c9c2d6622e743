"""Each log is written here, in the form that its tool prints."""

import json
import tracemalloc

import pytest

from keyrun.diagnose import sameness
from keyrun.diagnose.conclude import conclude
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
    assert (found.first_error, list(found.failing), found.signs) == (first, [test], ())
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
        ("one\ntwo\n", (None, None, "two")),
    ],
    ids=["go", "rustc", "tsc", "eslint", "gcc", "javac", "maven", "python", "shell", "nothing"],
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
    ],
)
def test_a_failure_is_old_only_if_nothing_in_it_is_new(before, now, is_old):
    assert sameness.is_nothing_new(findings(now, PATHS), findings(before, PATHS)) == is_old


@pytest.mark.parametrize(
    ("line", "kept"),
    [
        ("2026-01-02T03:04:05.678Z at 0x7f3a5c001230 took 12ms", "<time> at <address> took <duration>"),
        ("Fri Dec 25 19:16:51 UTC 2026 /tmp/tmp.AbC123/x", "<time> /tmp/<name>/x"),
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
