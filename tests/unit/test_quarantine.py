import pytest

from keyrun.diagnose.findings import Findings
from keyrun.diagnose.quarantine import Quarantine, _goes_on_after_its_tests, why_it_still_blocks
from keyrun.model.contract import SHELL
from keyrun.model.task import Recipe


@pytest.mark.parametrize(
    ("script", "blocks"),
    [
        ("pytest && mypy", True),
        ("pytest || exit 1; mypy", True),
        ("pytest -k install && mypy", True),
        ("pytest || status=$?; ./lint; exit $status", True),
        ("tox && ./lint", True),
        ("python test_a.py && python test_b.py", True),
        ("./unit-tests.sh && pytest", True),
        ("cd api && export A=1 && tox", False),
        ("pip install pytest && cp ci/pytest.ini . && make && pytest\n# pytest is last\n", False),
        ("pytest -k 'a; b' | tee log;", False),
    ],
)
def test_tests_must_be_the_last_command(script, blocks):
    assert _goes_on_after_its_tests([*SHELL, script]) == _goes_on_after_its_tests(["sh", "-ec", script]) == blocks


@pytest.mark.parametrize(
    ("command", "blocks"),
    [("go test -failfast", True), ("python -m unittest -f", True), ("mvn -B verify", True), ("mvn -B test", False)],
)
def test_a_runner_that_is_told_to_stop_says_nothing_of_the_rest(command, blocks):
    recipe = Recipe(tuple(command.split()), (), "", "sealed", 1, 1, 1, 0, (), (), (), False)
    assert bool(why_it_still_blocks(Findings(False, only_tests_failed=True), recipe)) == blocks


def test_only_go_has_subtests():
    quarantine = Quarantine("go://a#TestA\njest://a.test.js#GET /users", "")
    assert "go://a#TestA/one" in quarantine and "jest://a.test.js#GET /users/1" not in quarantine
