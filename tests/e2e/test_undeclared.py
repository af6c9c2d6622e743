import pytest

from tests.support.microvm import SLOW_IN_A_GUEST

FILES = {"run.sh": "", "README.md": "", "data/a.txt": "1\n", "data/b.txt": "2\n", "conf/[x].ini": "", "other/c.txt": ""}


def failure(repo, *args):
    repo.run(*args, status=1)
    (found,) = repo.json("failures")["failures"]
    return found


@pytest.mark.parametrize(
    ("script", "paths", "patterns"),
    [
        ("cat data/a.txt", ["data/a.txt"], '"data/a.txt"'),
        ("cat data/a.txt && cat other/c.txt", ["data/a.txt", "other/c.txt"], '"data/a.txt", "other/c.txt"'),
        ("cat data/* >/dev/null 2>&1", ["data/a.txt", "data/b.txt"], '"data"'),
        ("test -f other/c.txt", ["other/c.txt"], '"other/c.txt"'),
        ("cat README.md || true; cat conf/?x?.ini", ["conf/[x].ini"], 'literal("conf/[x].ini")'),
    ],
)
@SLOW_IN_A_GUEST
def test_a_forgotten_input_is_named_with_the_line_that_mends_it(repo, script, paths, patterns):
    definition = f'task(name = "t", run = "{script}", inputs = ["run.sh"])\n'
    found = failure(repo.define(definition, FILES))
    assert (found["failure_kind"], found["verdict"], found["undeclared_inputs"]) == ("UNDECLARED_INPUT", "code", paths)
    assert found["fix"]["line_to_add"] == f'override("t", extra_inputs = [{patterns}])'
    assert repo.plan().reasons("t") == [("failed_before", "t")], "no diagnostic run is a result"
    assert repo.define(definition + found["fix"]["line_to_add"]).run().task("t")["verdict"] == "passed"


def test_a_failed_python_import_names_the_module_and_what_that_imports(locked):
    locked.define(
        'task(name = "t", run = "python main.py", inputs = ["main.py"], toolchains = [toolchain("python@3.13")])',
        {"main.py": "import helper", "helper.py": "import lib.deep", "lib/deep.py": "", "lib/unused.py": "", **FILES},
    )
    assert failure(locked)["undeclared_inputs"] == ["helper.py", "lib/deep.py"]
    assert failure(locked.write({"main.py": "import helper\nassert False"}))["undeclared_inputs"] == ["helper.py"]


@pytest.mark.parametrize(
    "script", ["cat data/* || true; exit 1", "cat nowhere.txt", "echo 'data/a.txt not found'; false"]
)
def test_other_failures_are_not_blamed_on_inputs(repo, script):
    found = failure(repo.define(f'task(name = "t", run = "{script}")', FILES))
    assert (found["failure_kind"], found["undeclared_inputs"], found["fix"]) == ("BUILD", [], None)


def test_a_diagnostic_run_that_hangs_is_ended(repo):
    repo.define('task(name = "t", run = "cat data/a.txt; sleep 600", timeout = "1s")', FILES)
    assert failure(repo)["undeclared_inputs"] == ["data/a.txt"]


def test_an_exclusion_is_pointed_out_and_a_diagnosis_is_made_once(repo):
    repo.define('task(name = "t", run = "cat data/a.txt", inputs = [".", "!data/a.*"])', FILES)
    assert failure(repo, "--no-diagnose")["failure_kind"] == "BUILD"
    assert "does not declare" in repo.keyrun("run", status=1).text.split("\ncheck ")[1]
    assert "\ncheck " not in repo.keyrun("run", status=1).text
    assert "narrowed" in failure(repo)["fix"]["hint"]


def test_a_failing_test_does_not_hide_what_the_next_one_lacks(repo):
    script = """
        echo '--- FAIL: TestA (0.00s)'; echo '    a_test.go:3: got 3'
        test -e data/a.txt && cat data/a.txt >/dev/null ||
            { echo '--- FAIL: TestB (0.00s)'; echo '    a_test.go:9: open data/a.txt: no such file'; }
        printf 'FAIL\\tx\\t0.1s\\n'; false
    """
    repo.define('task(name = "t", run = "bash run.sh", inputs = ["run.sh"])', FILES | {"run.sh": script})
    assert failure(repo)["undeclared_inputs"] == ["data/a.txt"]
