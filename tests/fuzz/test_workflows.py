"""GitHub Actions' expressions, documents and shell, and what `migrate` makes of them."""

from contextlib import suppress
from types import SimpleNamespace

import starlark
import yaml

from keyrun.migrate import inventory, runners, shell
from keyrun.migrate.draft import drafting, jobs, toolchains
from keyrun.model.errors import DefinitionError
from keyrun.workflows import situations
from keyrun.workflows.document import read_document
from keyrun.workflows.expressions import templates
from keyrun.workflows.expressions.evaluate import Scope
from keyrun.workflows.expressions.values import ExpressionError, Partial
from keyrun.workflows.placement import place
from keyrun.workflows.triggers import matches
from keyrun.workflows.workflow import is_workflow, read_workflows
from tests.fuzz.mutation import files_in, fuzzed, sample, written_in
from tests.fuzz.trees import tree_in, tree_of

REPOSITORY = situations.Repository("acme/shop", "main", True, {"RUNNER": "own"})
WHOLE = sample("workflows.txt")
ALONE = [f"-- .github/workflows/ci.yml --\n{each}" for each in written_in("unit/test_workflows.py", r"(?m)^\s*jobs:")]
EXPRESSIONS = [
    "${{ fromJSON('{\"a\": [1, 2.5e3, null]}').a[1] >= 0xff || !contains(matrix.*.b, 'it''s') }} and ${{ env['A'] }}",
    "format('{0}{{}}{1}', join(matrix.list, ', '), toJSON(matrix)) != case(true, -1.5, startsWith(vars.X, 'a'))",
    "always() && (needs.a.outputs[github.ref] < '1e2' || endsWith(hashFiles('a', 'b'), NaN))",
]
SCRIPTS = [
    'set -e\nexport A="a b" B=$(date); cd "${DIR:-.}" && sudo env C=1 make -j4 2>&1 | tee log\n'
    'echo "A=1" >> "$GITHUB_ENV"\n',
    "if [[ -f a ]]; then for x in *.txt; do bash -c 'cat \"$x\"'; done; fi\n"
    "cat <<-EOF >> $GITHUB_PATH\n\t$HOME `id`\n\tEOF\n",
]
# Left as they were, these took minutes.
FOUND = ["a: " + "9" * 200_000 + "x", "a: !" + "&" * 60 + " b"]


class AnyToolchain(toolchains.Toolchains):
    def problem_with(self, specs):
        return None


@fuzzed(EXPRESSIONS, inputs=150)
def test_an_expression(text):
    scope = Scope({"matrix": {"list": [1.0, "a", None], "a": {"b": True}}, "env": {"A": "1"}, "vars": Partial("vars")})
    for read, work_out in ((templates.template, templates.fill), (templates.condition, templates.gate)):
        with suppress(ExpressionError):
            templates.references(pieces := read(text))
            templates.sketch(pieces, scope)
            work_out(pieces, scope)


@fuzzed([files_in(WHOLE)[".github/workflows/ci.yml"], "a: &a {b: [1, '2', ~]}\r\nc: *a\r\nd: >-\r\n  é\r\n"], *FOUND)
def test_a_document_has_the_shape_that_pyyaml_finds(data):
    def shape(value):
        value = getattr(value, "content", value)
        if isinstance(value, dict):
            return list(map(shape, value.values()))
        return tuple(map(shape, value)) if isinstance(value, list) else None

    with suppress(DefinitionError, yaml.composer.ComposerError):  # PyYAML refuses an anchor that is given again
        ours = read_document(data, "ci.yml")
        assert shape(ours) == shape(yaml.load(data.decode("utf-8-sig"), yaml.CBaseLoader))


@fuzzed([WHOLE] * len(ALONE) + ALONE, WHOLE.replace("options: [a, b]", "options: [[a]]"))
def test_workflows_are_placed_or_listed_as_problems(data):
    workflows = read_workflows({path: each for path, each in tree_in(data).items() if is_workflow(path)})
    for workflow in workflows.by_path.values():
        for situation in (situations.main, situations.pull_request, situations.other):
            place(workflow, workflows, situation(REPOSITORY))


@fuzzed([WHOLE], inputs=20)
def test_moving_runners_leaves_workflows_that_can_be_read(data):
    files = {path: each for path, each in tree_in(data).items() if is_workflow(path)}
    changed = runners._moved(files, runners.Wanted(branch="main"))[1]
    assert read_workflows(changed).problems == ()


@fuzzed([WHOLE], WHOLE.replace("./.github/actions", "./" + "a/" * 2000), inputs=30)
def test_a_draft_can_be_parsed_and_an_inventory_be_made(data):
    files = tree_in(data)
    project = SimpleNamespace(session=None, lock=None, files=lambda: tree_of(files))
    workflows = read_workflows({path: each for path, each in files.items() if is_workflow(path)})
    drafter = jobs.Drafter(workflows, REPOSITORY, AnyToolchain(project), {})
    starlark.parse("imported.star", drafting._text(drafter.jobs, "main")[0], starlark.Dialect.extended())
    survey = inventory._Survey(project)
    with suppress(DefinitionError):
        for workflow in workflows.by_path.values():
            survey.document(workflow.node)
            for job in workflow.jobs:
                survey.job(job.node, ".")
        list(survey.in_called_files())


@fuzzed(SCRIPTS)
def test_shell(text):
    for read in (shell.commands, shell.plain_commands, shell.stands_alone, shell.has_pipe, shell.variables):
        read(text)
    shell.split_appends(text)
    shell.quoting_at(text, len(text) // 2)


@fuzzed(["release/[0-9a-f]+-old?/**", "v*.\\*"])
def test_a_branch_filter(text):
    assert matches(text, "release/1-ol/a") in (True, False)
