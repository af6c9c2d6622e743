import json
import re
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from keyrun.workflows.expressions.evaluate import Scope, evaluate
from keyrun.workflows.expressions.syntax import parse
from keyrun.workflows.expressions.templates import CONTEXTS, condition, fill, gate, references, template
from keyrun.workflows.expressions.values import ExpressionError, Partial, Unknown, truth, unknown_text

CORPUS = Path(__file__).resolve().parents[3] / "shared/corpora/actions-expressions"
# The corpus gives GitHub's wording. This is keyrun's for the same faults.
FAULTS = {
    "Unrecognized named-value": "no context named",
    "Unrecognized function": "no function named",
    "Unexpected symbol": "is not expected there",
    "Unexpected end": "ends too soon",
    "parameters supplied": "number of arguments",
    "case predicate": "neither true nor false",
    "format string is invalid": "brace with no partner",
    "references more arguments": "has no argument for",
    "max expression depth": "nested more than 50",
    "memory size": "characters of text",
}


def value(source, **contexts):
    return evaluate(parse(source, CONTEXTS), Scope(contexts))


def differs(case):
    contexts = {name.lower(): each for name, each in case.get("contexts", {}).items()}
    try:
        result = evaluate(parse(case["expr"], contexts), Scope(contexts))
    except ExpressionError as error:
        expected = case.get("err", {"value": "", "kind": ""})
        position = re.search(r"at position (\d+) within", expected["value"])
        return not (
            any(theirs in expected["value"] and ours in str(error) for theirs, ours in FAULTS.items())
            and (expected["kind"] == "evaluation") == (error.position is None)
            and (not position or error.position + 1 == int(position[1]))
        )
    expected = case.get("result", {}).get("value")
    return "err" in case or result != expected or not isinstance(result, type(expected))


def test_every_public_case_gives_its_result_or_its_fault():
    if not CORPUS.exists():
        pytest.skip("the public expressions are not beside this checkout")
    files = [json.loads(path.read_bytes(), parse_int=float) for path in CORPUS.glob("*.json")]
    cases = [case for groups in files for group in groups.values() for case in group]
    assert len(cases) == 1020
    assert [case["expr"] for case in cases if differs(case)] == []


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        ("false && needs.a.outputs.x", False),
        ("'a' || needs.a.outputs.x", "a"),
        ("!(needs.a.outputs.x && false)", True),
        ("needs.a.outputs.x == 'y' && 'same' || 'same'", "same"),
        ("(needs.a.outputs.x && 'a' || 'b') == 'c'", False),
        ("contains(fromJSON('[]'), needs.a.outputs.x)", False),
        ("case(false, needs.a.outputs.x, 'b')", "b"),
        ("github.known", "yes"),
        ("github.part != null", True),
        ("github.ref == 'refs/heads/main'", False),
        ("startsWith(github.ref, 'REFS/')", True),
        ("startsWith(github.ref, 'refs/tags/')", False),
        ("endsWith(github.actor, '[bot]')", False),
        ('contains(fromJSON(\'["a[bot]", "b[bot]"]\'), github.actor)', False),
    ],
)
def test_an_unknown_that_cannot_change_the_result_leaves_it_known(source, expected):
    known = {"known": "yes", "part": Partial("github.part"), "ref": unknown_text("ref", prefix="refs/pull/")}
    assert (
        value(source, github=Partial("github", known | {"actor": unknown_text("actor", lacks=("[bot]",))})) == expected
    )


@pytest.mark.parametrize(
    ("source", "options"),
    [
        ("vars.BIG && 'large' || 'small'", ("large", "small")),
        ("format('{0}-latest', case(vars.BIG == 'y', 'macos', 'ubuntu'))", ("macos-latest", "ubuntu-latest")),
        ('fromJSON(vars.BIG && \'["a", "b"]\' || \'"c"\')', (["a", "b"], "c")),
        ("fromJSON('[\"no\", \"yes\"]')[vars.BIG == 'y']", ("yes", "no")),
        ("vars.BIG == 'y'", (True, False)),
    ],
)
def test_a_choice_by_an_unknown_lists_its_outcomes_and_its_cause(source, options):
    result = value(source)
    assert (result.options, result.others, result.causes) == (options, frozenset(), {"vars.BIG"})


LEAVES = ["null", "true", "false", "0", "1", "''", "'a'", "'ab'", "'[1]'", "vars.x", "vars.y", "vars.shaped", "vars"]
FORMS = ["({} && {})", "({} || {})", "({} == {})", "({} != {})", "({} < {})", "!{}", "contains({}, {})", "({})[{}]"]
FORMS += ["startsWith({}, {})", "endsWith({}, {})", "format('{{0}}{{1}}', {}, {})", "case(!{}, {}, {})", "fromJSON({})"]
SOURCES = st.recursive(
    st.sampled_from(LEAVES),
    lambda inner: st.builds(str.format, st.sampled_from(FORMS), inner, inner, inner),
    max_leaves=12,
)
REAL = st.sampled_from([None, True, False, 0.0, 1.0, "", "a", "[1]", ["a"]])


@settings(max_examples=400, deadline=None, derandomize=True, database=None)
@given(SOURCES, REAL, REAL, st.sampled_from(["a", "ac", "A1"]))
def test_what_is_said_with_unknowns_holds_for_their_real_values(source, x, y, shaped):
    real_vars = {"x": x, "y": y, "shaped": shaped}
    try:
        real = value(source, vars=real_vars)
    except ExpressionError:
        return
    partial = Partial("vars", {"shaped": unknown_text("shaped", prefix="a", lacks=("b",))})
    said = value(source, vars=partial)
    options, others = (said.options, said.others) if isinstance(said, Unknown) else ((said,), ())
    assert truth(real) in others or any(real is real_vars if each is partial else each == real for each in options)


def test_text_beside_an_expression_makes_it_text():
    scope = Scope({"matrix": {"n": 3.0, "on": False}})
    assert fill(template("${{ matrix.n }}"), scope) == 3.0
    assert fill(template("v${{ matrix.n }}-${{ '}}' }}"), scope) == "v3-}}"
    assert fill(template(""), scope) == ""
    passing = Scope(scope.contexts, {"success": True})
    assert [truth(gate(condition(each), passing)) for each in ("matrix.on", "${{ matrix.on }}", "")] == [
        False,
        False,
        True,
    ]
    # The trap of `if: |`, whose line break makes any result true.
    assert truth(gate(condition("${{ matrix.on }}\n"), passing)) is True


def test_a_condition_needs_success_unless_it_asks_for_a_status():
    failed = Scope(status={"success": False, "failure": True, "cancelled": False})
    sources = ("true", "always()", "!cancelled()", "failure() && true")
    assert [truth(gate(condition(each), failed)) for each in sources] == [False, True, True, True]


def test_references_name_each_context_and_property():
    found = references(template("${{ vars.A || vars['B'] }} ${{ toJSON(matrix) }} ${{ vars[inputs.name] }}"))
    assert found == {("vars", "A"), ("vars", "B"), ("matrix", "*"), ("vars", "*"), ("inputs", "name")}


@pytest.mark.parametrize(
    ("source", "problem"),
    [
        ("${{ github.ref", "never closed"),
        ("${{ 'open }}", "never closed"),
        ('${{ github.ref == "main" }}', '"main" is not expected'),
        ("${{ " + "(" * 5000 + "1" + ")" * 5000 + " }}", "nested more than 50"),
        ("${{ " + "1 || " * 5000 + "1 }}", "longer than 21,000"),
        ("${{ toJSON(fromJSON('" + "[" * 900 + "]" * 900 + "')) }}", "nested more than 100"),
    ],
    ids=range(6),
)
def test_a_wrong_or_oversized_expression_is_refused(source, problem):
    with pytest.raises(ExpressionError, match=problem):
        fill(template(source), Scope())
