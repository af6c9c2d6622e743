import json
import re
from collections import Counter

import pytest

from tests.support import js
from tests.support.prepare import WHEELS
from tests.support.registries import registries

NAMES = [f"case{number}" for number in range(7)]


def ran_in(repo, task, pattern):
    """How often each test ran, over all shards, of which more than one must have had some."""
    run = repo.run(task)
    found = [re.findall(pattern, repo.log(name)) for name in run.each("task") if name.startswith(f"{task}#")]
    assert sum(map(bool, found)) > 1
    return Counter(name for names in found for name in names)


def test_any_command_is_told_its_shard(repo):
    repo.define("""
        task(name = "t", shards = 3,
             run = "echo $KEYRUN_SHARD_INDEX/$KEYRUN_SHARD_COUNT; [ $KEYRUN_SHARD_INDEX != 1 ]")
        task(name = "after", run = "true", deps = ["t"])
        check("pr", tasks = ["t"])
    """)
    assert repo.run(status=1).each("status") == {"t#1": "PASSED", "t#2": "FAILED", "t#3": "PASSED", "after": "SKIPPED"}
    assert [repo.log(f"t#{number}").split()[0] for number in (1, 2, 3)] == ["0/3", "1/3", "2/3"]
    assert repo.json("failures")["failures"][0]["repro"]["command"] == "keyrun repro t#2"
    assert repo.error("logs", "t")["hint"] == 'Name one, such as "t#2".'
    assert repo.run("t", status=1).ran == repo.run("pr", status=1).ran == {"t#2"}


def test_timings_are_pinned_only_for_all_shards_of_one_split(locked):
    locked.define('task(name = "t", run = "true", shards = 3)').run("t#1")
    assert locked.json("lock")["timings"] == []
    locked.run()
    locked.define('task(name = "t", run = "true", shards = 2)').run("t#1")
    assert locked.json("lock")["timings"] == []
    locked.run("t#2")
    assert [pin["task"] for pin in locked.json("lock")["timings"]] == ["t"]


@pytest.mark.parametrize(
    ("fields", "said"),
    [
        ("shards = 0", "shards"),
        ("shards = 257", "256"),
        ("shards = 'many'", "auto"),
        ("shards = 2, outputs = ['a']", "cannot have outputs"),
        ("shards = 2, sharded_run = False", "cannot divide"),
    ],
)
def test_shards_that_cannot_be_are_refused(repo, fields, said):
    error = repo.define(f"task(name = 't', run = 'true', {fields})").error("plan")
    assert said in error["message"] + error["hint"] and error["line"] == 1


@pytest.mark.usefixtures("compiled_go_library")
def test_go_tests_run_once_and_only_the_lock_moves_them(locked):
    tests = "".join(
        f'func Test{name.title()}(t *testing.T) {{ t.Run("sub", func(*testing.T) {{}}) }}\n' for name in NAMES
    )
    slow = "func TestCase(t *testing.T) { time.Sleep(200 * time.Millisecond) }\nfunc Example() {\n// Output:\n}\n"
    locked.write(
        {"go.mod": "module m\n\ngo 1.26\n", "a_test.go": f'package a\nimport ("testing"; "time")\n{tests}{slow}'}
    )
    locked.define(
        'load("@keyrun//go:v1", "go_test")\ngo_test(name = "t", toolchains = [toolchain("go@1.26")])\n'
        'override("t", shards = 3)'
    )
    once = Counter([*(f"Test{name.title()}" for name in NAMES), "TestCase", "Example"])
    assert ran_in(locked, "t", r"(?m)^--- PASS: (\w+)") == once
    locked.run("--rerun")
    assert locked.run().ran == set(), "new timings alone change no key"

    assert [pin["task"] for pin in locked.json("lock")["timings"]] == ["t"]
    lock = json.loads((locked.path / ".keyrun/lock").read_text())
    assert list(lock["timings"]["t"]["tests"]) == ["TestCase"]
    assert ran_in(locked, "t", r"(?m)^--- PASS: (\w+)") == once
    assert "PASS: TestCase " in locked.log("t#1")
    assert not locked.json("lock")["changed"]

    lock["timings"]["t"]["seconds"] = 200
    locked.write({".keyrun/lock": json.dumps(lock)})
    locked.define((locked.path / ".keyrun/ci.star").read_text().replace("shards = 3", 'shards = "auto"'))
    assert sorted(locked.fingerprints()) == ["t#1", "t#2", "t#3", "t#4"]


def test_rust_tests_run_once(locked):
    unit = "".join(f"#[test] fn {name}() {{}}\n" for name in [*NAMES, "case"])
    locked.define(
        'load("@keyrun//rust:v1", "cargo_test")\n'
        'cargo_test(name = "t", shards = 3, toolchains = [toolchain("rust@1.96")])',
        {
            "Cargo.toml": '[package]\nname = "a"\nversion = "1.0.0"\nedition = "2021"\n'
            '[[test]]\nname = "own"\nharness = false\n',
            "src/lib.rs": f"/// ```\n/// assert!(true);\n/// ```\npub fn documented() {{}}\n{unit}",
            "tests/outside.rs": "#[test] fn outside() {}",
            "tests/own.rs": 'fn main() { println!("test own ... ok") }',
        },
    )
    ran = ran_in(locked, "t", r"(?m)^test (?:src/lib.rs - )?(\w+).* \.\.\. ok")
    assert ran == Counter([*NAMES, "case", "outside", "own", "documented"])

    definition = (locked.path / ".keyrun/ci.star").read_text()
    locked.define(definition.replace("shards = 3", 'shards = 3, flags = ["--lib", "case", "--", "--skip", "0"]'))
    assert ran_in(locked, "t", r"(?m)^test (\w+) \.\.\. ok") == Counter([*NAMES[1:], "case"])
    locked.define(definition.replace("shards = 3", 'shards = 3, flags = ["--", "--format=json"]'))
    assert "cannot divide" in locked.error("plan")["message"]


@pytest.mark.parametrize("runner", ["pytest", "unittest"])
def test_python_tests_run_once_even_with_an_empty_shard(locked, runner):
    case = "class Test{0}(unittest.TestCase):\n    def test_it(self): os.write(2, b'ran {0}\\n')\n"
    args = ["-s"] if runner == "pytest" else ["discover"]
    with registries(locked) as served:
        for wheel in WHEELS.glob("*-none-any.whl"):
            served.pypi.upload(wheel.name, wheel.read_bytes())
        locked.define(
            f'load("@keyrun//python:v1", "python_test")\n'
            f'python_test(name = "t", runner = "{runner}", args = {args}, shards = 8)',
            {"pyproject.toml": "", "test_a.py": "import os, unittest\n" + "".join(map(case.format, NAMES))},
        )
        assert ran_in(locked, "t", r"ran (\w+)") == Counter(NAMES)
        locked.define((locked.path / ".keyrun/ci.star").read_text().replace("]", ", '-k', 'nothing']"))
        assert locked.run("t#1", status=1).task("t#1")["message"] == "exit status 5"


@pytest.mark.slow_clients
def test_vitest_files_run_once(locked):
    manifest = {"name": "a", "scripts": {"test": "vitest run"}, "devDependencies": {"vitest": js.VITEST}}
    test = "import {{test}} from 'vitest'\ntest('it', () => console.log('ran {}'))\n"
    with registries(locked) as served:
        js.republish(served.npm)
        locked.write(
            {"package.json": json.dumps(manifest), **{f"{name}.test.js": test.format(name) for name in NAMES[:2]}}
        )
        locked.define('discover()\noverride("test:.", shards = 3)')
        assert ran_in(locked, "test:.", r"ran (case\d)") == Counter(NAMES[:2])

        locked.write({"case0.test.js": "", "case1.test.js": ""})
        statuses = locked.run("test:.", status=1).each("status")
        assert [statuses[f"test:.#{number}"] for number in (1, 2, 3)] == ["FAILED", "FAILED", "PASSED"]
        assert "No test suite" in locked.json("failures")["failures"][0]["first_error"]["message"]
        for name in NAMES[:2]:
            (locked.path / f"{name}.test.js").unlink()
        assert locked.run("test:.", status=1).each("status")["test:.#1"] == "FAILED"
