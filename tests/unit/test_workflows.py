import textwrap

import pytest

from keyrun.model.errors import DefinitionError
from keyrun.workflows import situations
from keyrun.workflows.document import read_document
from keyrun.workflows.expressions.evaluate import Scope
from keyrun.workflows.matrix import legs
from keyrun.workflows.placement import place
from keyrun.workflows.runs_on import Runner, possible_runners
from keyrun.workflows.triggers import matches
from keyrun.workflows.workflow import read_workflow, read_workflows

CI = ".github/workflows/ci.yml"
CLEAN = """\
on: {push: {}, pull_request: {}}
jobs:
  lint:
    runs-on: ubuntu-latest  # needs no GPU
    steps: [{run: make lint}]
  test:
    needs: [lint]
    runs-on: ubuntu-latest
    steps: [{run: make lint}]
"""


def document(source):
    return read_document(textwrap.dedent(source).encode(), CI)


def placed(source, situation=situations.main, variables=(), **others):
    """The jobs of ci.yml by name. Each further keyword is another workflow."""
    files = {f".github/workflows/{name}.yml": each for name, each in {"ci": source, **others}.items()}
    workflows = read_workflows({path: textwrap.dedent(each).encode() for path, each in files.items()})
    assert workflows.problems == ()
    repository = situations.Repository("acme/shop", "main", True, None if variables is None else dict(variables))
    return {each.name: each for each in place(workflows.by_path[CI], workflows, situation(repository))}


def labels(placements):
    return {name: ["+".join(runner.labels) for runner in each.runners] for name, each in placements.items()}


@pytest.mark.parametrize(
    "source",
    [
        CLEAN,
        "\ufeff" + CLEAN,
        CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("\n", "  \n").rstrip(),
        CLEAN.replace("{push: {}, pull_request: {}}", "push"),
        CLEAN.replace("on: {push: {}, pull_request: {}}", '"on": [pull_request, push]'),
        CLEAN.replace("[lint]", "Lint") + "---\n",
        CLEAN.replace("ubuntu-latest ", "&os ubuntu-latest ").replace("ubuntu-latest\n", "*os\n"),
        CLEAN.replace("steps: [", "steps: &again ["),
        CLEAN.replace("  lint:", "  lint: &job").replace("runs-on: ubuntu-latest\n", "<<: *job\n"),
        CLEAN.replace("runs-on: ubuntu-latest ", "runs-on:\t[ubuntu-latest]\t"),
        CLEAN.replace("\n", "\r"),
    ],
    ids=range(12),
)
def test_odd_but_valid_yaml_reads_the_same(source):
    jobs = placed(source)
    assert labels(jobs) == {"lint": ["ubuntu-latest"], "test": ["ubuntu-latest"]}
    assert (jobs["lint"].at, jobs["lint"].comment, jobs["test"].runs) == ((CI, 4), "needs no GPU", True)


def test_scalars_have_the_types_of_yaml_1_2():
    node = document("[on, no, True, ~, 3.10, '3.10', 0x1f, 1_000, 12:30, 2026-01-01, !!str 1, Infinity]")
    expected = ["on", "no", True, None, 3.1, "3.10", 31.0, "1_000", "12:30", "2026-01-01", "1", "Infinity"]
    assert [(type(each), each) for each in node.value(Scope())] == [(type(each), each) for each in expected]


@pytest.mark.parametrize("ending", ["\n", "\r\n"])
def test_a_span_cuts_out_exactly_its_value(ending):
    source = 'name: é😊\na: "x" # c\nb: [1, 2]\nc:\n  - 1\n  - 2\n# next\nd: x\n'.replace("\n", ending)
    node = read_document(b"\xef\xbb\xbf" + source.encode(), CI)
    assert [source[slice(*node[key].span)] for key in "abcd"] == ['"x"', "[1, 2]", f"- 1{ending}  - 2", "x"]


@pytest.mark.parametrize(
    ("source", "comment"),
    [
        ("x: 1\nruns-on: a # why", "why"),
        ("x: 1\nruns-on: # why\n  - a", "why"),
        ("x: 1\nruns-on:\n  - a # why", "why"),
        ("x: 1\nruns-on: >- # why\n  a\n", "why"),
        ("x: 1 # not this\n# far\n\n# two\n# lines\nruns-on: a", "two lines"),
        ("# why\nruns-on: a", "why"),
        ("x: |\n  echo\n# why\nruns-on: a", "why"),
        ("x: 1 # not this\nruns-on: 'a # nor this'\n# nor this\ny: 2", ""),
        ("x: |\n  # a script's\nruns-on: a", ""),
        ("runs-on: >\n  a\n# the next key's\ny: 2", ""),
    ],
)
def test_a_value_has_the_comment_beside_or_above_it(source, comment):
    assert document(source)["runs-on"].comment == comment


@pytest.mark.parametrize(
    ("data", "line", "problem"),
    [
        (CLEAN.replace("    needs", "\tneeds"), 7, "tab|cannot start any token"),
        (CLEAN.replace("[lint]", "[lint"), 8, "from line 7"),
        (CLEAN.replace("[lint]", "[lnit]"), 7, "test needs lnit"),
        (CLEAN.replace("[lint]", "[test]"), 7, "test → test"),
        (CLEAN.replace("[lint]", "*lint"), 7, "has no anchor"),
        (CLEAN.replace("needs: [lint]", "runs-on: x"), 8, "runs-on is given twice"),
        (CLEAN.replace("needs: [lint]", "if: github.ref = 'x'"), 7, "= is not expected"),
        (CLEAN.replace("needs: [lint]", "name: ${{ var.X }}"), 7, "no context named var"),
        (CLEAN.replace("needs: [lint]", "strategy: [a]"), 7, "names with values"),
        (CLEAN.replace("    runs-on: ubuntu-latest\n", ""), 6, "neither"),
        (CLEAN.replace("{push: {},", "{push: {branches: a, branches-ignore: b},"), 1, "both branches and"),
        (CLEAN.replace("no GPU", "é").encode("latin-1"), 4, "not UTF-8"),
        (CLEAN.encode("utf-16"), 1, "not UTF-8"),
        (CLEAN.replace("no GPU", "\x1b"), 4, "control characters"),
        (CLEAN + "---\nx: 1\n", 11, "second YAML document"),
        ("# all commented out\n", 1, 'no "on"'),
        ("[" * 60 + "]" * 60, 1, "nested more than 50"),
        ("a0: &a0 x\n" + "".join(f"a{n + 1}: &a{n + 1} [{f'*a{n}, ' * 10}]\n" for n in range(30)), 7, "aliases"),
        (CLEAN + "#" * 2**20, None, "larger than 1 MiB"),
    ],
    ids=range(19),
)
def test_a_broken_workflow_gives_its_line_and_the_others_still_load(data, line, problem):
    files = {CI: data if isinstance(data, bytes) else data.encode(), ".github/workflows/good.yaml": CLEAN.encode()}
    workflows = read_workflows(files | {".github/workflows/old/ci.yml": b"[", ".github/workflows/README.md": b"["})
    assert list(workflows.by_path) == [".github/workflows/good.yaml"]
    with pytest.raises(DefinitionError, match=problem) as raised:
        raise workflows.problems[0]
    assert (len(workflows.problems), raised.value.code, raised.value.at) == (1, "bad_workflow", (CI, line))


@pytest.mark.parametrize(
    ("pattern", "taken", "refused"),
    [
        ("feature/*", "feature/a", "feature/a/b"),
        ("feature/**", "feature/a/b", "features"),
        ("*", "main", "a/b"),
        ("v[12].[0-9]+.[0-9]+", "v1.10.1", "v1..1"),
        ("mains?", "main", "mainx"),
        ("a\\*", "a*", "ab"),
        ("*a" * 40, "a" * 60, "a" * 60 + "b"),
    ],
)
def test_branch_patterns(pattern, taken, refused):
    assert (matches(pattern, taken), matches(pattern, refused)) == (True, False)


@pytest.mark.parametrize(
    ("on", "main", "pull_request"),
    [
        ("{push: {tags: ['v*']}, pull_request: {branches: ['ma*']}}", "not started", True),
        ("{push: {tags: ['v*'], branches: main}, pull_request: {types: [closed]}}", True, "not started"),
        ("{push: {branches: ['**', '!main']}, pull_request_target: }", "not started", True),
        ("{push: {branches-ignore: ['wip/**']}, pull_request: {branches-ignore: [main]}}", True, "not started"),
        ("{push: {paths: ['src/**']}, schedule: [{cron: '0 0 * * *'}]}", None, "not started"),
    ],
)
def test_filters_decide_whether_a_workflow_starts(on, main, pull_request):
    found = [
        placed(f"on: {on}\njobs: {{a: {{runs-on: x}}}}", each) for each in (situations.main, situations.pull_request)
    ]
    assert [jobs["a"].runs if jobs else "not started" for jobs in found] == [main, pull_request]


def test_a_matrix_is_crossed_then_narrowed_then_added_to():
    matrix = document("""
        os: [linux, mac]
        tool: [{name: gcc, v: 14}, {name: clang, v: 20}]
        exclude: [{os: MAC, tool: {name: gcc}}]
        include: [{fast: false}, {os: mac, fast: true}, {os: bsd}, {os: bsd, fast: true}]
    """).value(Scope())
    assert [(leg.label(), leg.values.get("fast"), bool(leg.doubts)) for leg in legs(matrix)] == [
        ("linux, gcc, 14", False, False),
        ("linux, clang, 20", False, False),
        ("mac, clang, 20", True, False),
        ("bsd", None, False),
        ("bsd, true", True, False),
    ]
    (oversized,) = legs({name: [float(each) for each in range(20)] for name in "ab"})
    assert oversized.doubts == {"a matrix of more than 256 jobs"}


LANES = """
    on: [push, pull_request]
    jobs:
      test:
        runs-on: >-
          ${{ github.actor == 'dependabot[bot]' && 'ubuntu-latest'
          || github.ref == 'refs/heads/main' && 'big' || vars.Linux_Runner || 'small' }}
      deploy:
        if: github.event_name == 'push' && github.repository_owner == 'acme'
        runs-on: {group: production, labels: [self-hosted, linux]}
      announce: {needs: deploy, runs-on: a}
      summary: {needs: deploy, if: always(), runs-on: a}
      after: {needs: summary, runs-on: a}
      ready: {if: "!github.event.pull_request.draft", runs-on: a}
      labelled: {if: "contains(github.event.pull_request.labels.*.name, 'e2e')", runs-on: a}
"""


def test_a_job_is_placed_for_main_a_pull_request_and_dependabot():
    found = [placed(LANES, each) for each in (situations.main, situations.pull_request, situations.dependabot)]
    assert [labels(jobs)["test"] for jobs in found] == [["big"], ["small"], ["ubuntu-latest"]]
    assert found[0]["deploy"].runners == (Runner(("self-hosted", "linux"), "production"),)
    assert {name: (found[0][name].runs, found[1][name].runs) for name in found[0]} == {
        "test": (True, True),
        "deploy": (True, False),
        "announce": (True, False),
        "summary": (True, True),
        "after": (True, False),
        "ready": (True, True),
        "labelled": (False, None),
    }
    assert found[1]["labelled"].runs_depend_on == ("github.event.pull_request.labels",)
    assert placed(LANES, lambda repository: situations.pull_request(repository, is_draft=True))["ready"].runs is False


def test_a_runner_variable_is_set_unset_or_unreadable():
    jobs = [placed(LANES, situations.pull_request, each)["test"] for each in ({"LINUX_RUNNER": "own"}, {}, None)]
    assert [(job.runners, job.runners_depend_on, job.variables) for job in jobs] == [
        ((Runner(("own",)),), (), ("LINUX_RUNNER",)),
        ((Runner(("small",)),), (), ("LINUX_RUNNER",)),
        ((), ("vars.Linux_Runner",), ("LINUX_RUNNER",)),
    ]


def test_what_only_a_run_knows_is_named_and_never_guessed():
    jobs = placed("""
        on: push
        jobs:
          plan: {runs-on: a}
          whole:
            needs: plan
            strategy: {matrix: "${{ fromJSON(needs.plan.outputs.matrix) }}"}
            runs-on: ${{ matrix.os }}
          axis:
            needs: plan
            strategy: {matrix: {os: [linux], shard: "${{ fromJSON(needs.plan.outputs.shards) }}"}}
            runs-on: [self-hosted, "${{ matrix.os }}"]
          choice:
            needs: plan
            name: on ${{ needs.plan.outputs.size }}
            runs-on: ubuntu-${{ needs.plan.outputs.size == 'big' && '16c' || 'latest' }}
          fails:
            runs-on: ${{ fromJSON(vars.LABELS) }}
    """)
    assert labels(jobs) == {
        "plan": ["a"],
        "whole (?)": [],
        "axis (linux, ?)": ["self-hosted+linux"],
        "on ?": ["ubuntu-16c", "ubuntu-latest"],
        "fails": [],
    }
    assert (jobs["whole (?)"].runs, jobs["whole (?)"].runners_depend_on) == (None, ("needs.plan.outputs.matrix",))
    assert f"fails at {CI}:18" in jobs["fails"].runners_depend_on[0]


def test_a_reusable_workflow_gets_its_callers_inputs():
    caller = """
        on: push
        jobs:
          build:
            strategy: {matrix: {runner: ["${{ vars.OWN }}", macos-15], other: ["${{ vars.OTHER }}"]}}
            uses: ./.github/workflows/shared.yml
            with: {Runner: "${{ matrix.runner }}", slow: true}
          plain: {uses: acme/shop/.github/workflows/shared.yml@main}
          far: {uses: other/repo/.github/workflows/x.yml@v1}
          loop: {uses: ./.github/workflows/loop.yml}
    """
    shared = """
        on: {workflow_call: {inputs: {runner: {type: string, default: ubuntu-latest}, slow: {type: boolean}}}}
        jobs:
          compile: {if: inputs.slow, runs-on: "${{ inputs.runner }}"}
    """
    loop = "on: workflow_call\njobs: {again: {uses: ./.github/workflows/loop.yml}}"
    jobs = placed(caller, variables={"OWN": "box"}, shared=shared, loop=loop)
    assert labels(jobs) == {
        "build (box) / compile": ["box"],
        "build (macos-15) / compile": ["macos-15"],
        "plain / compile": ["ubuntu-latest"],
        "far": [],
        "loop / again": [],
    }
    first = jobs["build (box) / compile"]
    assert (first.jobs, first.at, first.variables) == (
        ("build", "compile"),
        (".github/workflows/shared.yml", 4),
        ("OWN",),
    )
    assert (first.runs, jobs["plain / compile"].runs) == (True, False)
    assert "another repository" in jobs["far"].runners_depend_on[0]
    assert "calls itself" in jobs["loop / again"].runners_depend_on[0]


def test_steps_keep_their_order_and_lines():
    source = "on: push\njobs:\n  a:\n    runs-on: x\n    steps:\n    - uses: actions/checkout@v6\n    - run: make\n"
    (job,) = read_workflow(source.encode(), CI).jobs
    assert [(step.uses, step.run, step.node.at.line) for step in job.steps] == [
        ("actions/checkout@v6", "", 6),
        ("", "make", 7),
    ]


def test_rarer_forms_keep_their_comments_and_their_runners():
    source = """
on: {push: {}, workflow_dispatch: {inputs: {x: {default: "${{"}}}}
jobs:
  a:
    runs-on:
      - self-hosted # has the licence
      - linux
  b:
    strategy:
      matrix:
        ${{ insert }}: {os: [big]}
    runs-on:
      group: x # is near the database
      labels: ${{ matrix.os }}
"""
    jobs = placed(source)
    assert [(each.comment, each.runners[0].labels) for each in jobs.values()] == [
        ("has the licence", ("self-hosted", "linux")),
        ("is near the database", ("big",)),
    ]


@pytest.mark.parametrize(
    ("on", "events"),
    [
        ("{push: {branches: [main]}, pull_request: {}, workflow_call: {}}", []),
        ("{push: {branches: [main], tags: ['v*']}, schedule: [{cron: '0 1 * * *'}]}", ["push", "schedule"]),
        ("[push, merge_group, release]", ["push", "merge_group", "release"]),
        ("{pull_request: {types: [opened, labeled]}}", ["pull_request"]),
        ("{pull_request: {branches: [stable]}}", ["pull_request"]),
    ],
)
def test_the_other_situation_has_each_start_that_the_usual_ones_lack(on, events):
    workflows = read_workflows({CI: f"on: {on}\njobs: {{a: {{runs-on: x}}}}".encode()})
    other = situations.other(situations.Repository("acme/shop", "main", True, {}))
    assert [each.event for each in place(workflows.by_path[CI], workflows, other)] == events


def test_a_tag_s_job_and_each_choice_of_a_run_by_hand_are_placed():
    source = """
        on: push
        jobs:
          release: {if: "startsWith(github.ref, 'refs/tags/')", runs-on: x}
          deploy: {if: "github.ref == 'refs/heads/main'", runs-on: x}
    """
    runs = [[each.runs for each in placed(source, s).values()] for s in (situations.main, situations.other)]
    assert runs == [[False, True], [None, False]]
    source = """
        on: {workflow_dispatch: {inputs: {big: {type: boolean}, os: {type: choice, options: [a, b]}, free: {}}}}
        jobs:
          flag: {runs-on: "${{ inputs.big && 'large' || vars.OWN }}"}
          choice: {runs-on: "${{ inputs.os }}"}
          text: {runs-on: "${{ inputs.free || vars.OWN }}"}
    """
    jobs = placed(source, situations.other, {"OWN": "box"})
    assert labels(jobs) == {"flag": ["large", "box"], "choice": ["a", "b"], "text": []}


def test_a_runs_on_that_github_would_refuse_has_a_fault_and_one_that_is_only_unknown_has_none():
    source = """
        on: push
        jobs:
          empty: {runs-on: "${{ vars.UNSET }}"}
          not-json: {runs-on: "${{ fromJSON(vars.OWN) }}"}
          maybe: {runs-on: "${{ github.event.forced && 'x' || fromJSON(vars.OWN) }}"}
          unknown: {runs-on: "${{ github.event.label }}"}
    """
    faults = {name: bool(each.fault) for name, each in placed(source, variables={"OWN": "box"}).items()}
    assert faults == {"empty": True, "not-json": True, "maybe": True, "unknown": False}


def test_a_list_with_an_empty_label_asks_for_no_runner():
    assert possible_runners(["self-hosted", ""]) == (Runner(()),)
    assert possible_runners({"group": "own"}) == (Runner((), "own"),)
