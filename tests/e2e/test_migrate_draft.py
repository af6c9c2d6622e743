"""`migrate draft`: its drafts are planned and run for real."""

import re
import textwrap

import anyio
import pytest

from keyrun.local.session import in_session
from keyrun.model.observer import Observer
from keyrun.toolchains import lock
from tests.support.mcp import called, on_stdio
from tests.support.prepare import LOCK

CI, DRAFT = ".github/workflows/ci.yml", ".keyrun/imported.star"


def drafted(repo, jobs, files=None, on="[push, pull_request]"):
    text = f"on: {on}\njobs:\n" + textwrap.indent(textwrap.dedent(jobs).lstrip("\n"), "  ")
    found = repo.write({CI: text, **(files or {})}).json("migrate", "draft", "--force")
    assert found["steps"] == found["converted"] + len(found["unmatched"]) and not found["problems"]
    return found


@pytest.fixture
def resolved(repo, channel, monkeypatch):
    """The store knows the tests' real toolchains, and the channel has no others."""
    monkeypatch.setenv("KEYRUN_HOME", str(repo.home))

    def keep(session):
        for (platform, request), packages in lock.parse(LOCK.read_bytes()).pins.items():
            session.store.results.keep_resolution(platform, request, packages)

    in_session(str(repo.path), Observer(), keep)
    return repo


def test_needs_matrices_artifacts_and_the_runners_files_keep_their_meaning(repo):
    repo.commit()
    found = drafted(
        repo,
        """
        build:
          runs-on: ${{ matrix.os }}
          strategy:
            matrix: {os: [ubuntu-latest, windows-latest], word: [one, "two; $(touch pwned)"]}
          steps:
            - uses: actions/checkout@v5
            - uses: actions/cache@v4
              with: {path: a, key: b}
            - run: echo "GREETING=hello $UNSET" >> $GITHUB_ENV
            - id: who
              run: echo "name=$(cat name)" >> "$GITHUB_OUTPUT"
              working-directory: sub
            - run: mkdir out && cd out && echo "$GREETING${{ steps.who.outputs.name }}" '${{ matrix.word }}' > said
            - run: false | true
            - run: exit 3
              continue-on-error: true
            - uses: actions/upload-artifact@v4
              with: {name: "said-${{ matrix.word == 'one' }}", path: out/}
        test:
          needs: build
          runs-on: ubuntu-latest
          steps:
            - uses: actions/download-artifact@v4
              with: {pattern: said-*, path: got}
            - uses: ./.github/actions/show
              with: {folder: got}
            - run: echo ${{ github.sha }} "$ONLY_HERE"
              env: {ONLY_HERE: it's}
            - run: test -z "$ONLY_HERE" && test ! -e pwned
        """,
        {
            "sub/name": "Ann",
            ".github/actions/show/action.yml": "inputs: {folder: {}}\nruns:\n  using: composite\n  steps:\n"
            "    - {shell: bash, run: 'cat ${{ inputs.folder }}/*/said'}\n",
        },
    )
    assert (found["steps"], found["unmatched"]) == (12, []) and "Windows" in found["notes"][0]["reason"]
    assert "${{" not in found["text"] and len(re.findall(r"(?m)^for ", found["text"])) == 1
    commit = repo.commit()
    assert len(repo.run("imported").ran) == 3
    assert repo.log("ci:test") == f"hello Ann two; $(touch pwned)\nhello Ann one\n{commit} it's\n"


def test_what_fails_on_github_fails_its_task_or_is_listed(repo):
    failing = [
        "run: false && true, run: touch later",
        "run: '! true', run: touch later",
        "{shell: bash, run: false | true}, run: touch later",
        "run: bash t.sh -v",
        "run: ls missing",
        """run: "${{ 'exit 0' }}", run: bash t.sh""",
        """run: 'MODE=b; test "${{ env.MODE }}" = b'""",
        "run: touch a, {uses: actions/upload-artifact@v4, with: {path: '*.whl', if-no-files-found: error}}",
    ]
    listed = [
        "run: bash t.sh && npm publish",
        "{name: Test a release, run: bash t.sh, env: {T: '${{ secrets.GITHUB_TOKEN }}'}}",
        "run: 'true || exit 0; echo A=1 >> $GITHUB_ENV'",
        "run: 'echo A=1 >> $GITHUB_ENV; echo B=$A >> $GITHUB_ENV'",
        """run: "bash -c \\"echo ${{ 'a; b' }}\\"" """,
        "run: 'if true; then echo F=1 >> $GITHUB_ENV; fi', run: 'test -z ${{ env.F }}'",
    ]
    job = "j{}: {{runs-on: ubuntu-latest, env: {{MODE: a, NPM: npm}}, steps: [{}]}}\n".format
    jobs = "".join(job(n, steps) for n, steps in enumerate([*failing, *listed, "run: '${{ env.NPM }} publish'"]))
    found = drafted(repo, jobs, {"t.sh": "exit 1"})
    assert [each["line"] - 3 for each in found["unmatched"]] == [8, 9, 10, 11, 12, 13, 13]
    assert repo.run("imported", status=1).each("status") == {f"ci:j{n}": "FAILED" for n in range(len(failing))}
    assert found["text"].count("# TODO ") == 7 and "dry:ci:j14" in found["tasks"]


def test_a_push_to_any_branch_gates_pull_requests_but_for_the_jobs_that_may_fail(repo):
    jobs = """
        a:
          runs-on: ubuntu-latest
          strategy: {matrix: {new: [true, false]}}
          continue-on-error: ${{ matrix.new }}
          steps: [run: touch a]
    """
    drafted(repo, jobs, on="push")
    assert list(repo.plan("imported").each("state")) == ["ci:a:false"]


def test_each_other_step_is_listed_with_its_line_and_publishing_is_dry(repo):
    found = drafted(
        repo,
        """
        test:
          runs-on: ubuntu-latest
          steps:
            - run: touch made
            - uses: some/thing@v1
            - run: echo ${{ github.event.pull_request.title }}
            - run: docker run alpine
            - run: ./t.sh
              env: {KEY: "${{ secrets.KEY }}"}
            - {shell: pwsh, run: dir}
            - {if: failure(), run: ls}
            - run: ${{ 'a && b' }}
        release:
          needs: test
          runs-on: ubuntu-latest
          steps:
            - run: npm publish > published
            - run: ./smoke.sh
        mac: {runs-on: macos-latest, steps: [run: make]}
        theirs: {uses: o/r/.github/workflows/w.yml@v1}
        """,
    )
    wanted = {7: "some/thing", 8: "github.event", 9: "container", 10: "secrets.KEY", 12: "pwsh", 13: "failure()"}
    wanted |= {14: "shell code", 20: "follows a step that publishes", 21: "macOS", 22: "not in this repository"}
    assert [each["line"] for each in found["unmatched"]] == list(wanted)
    assert all(wanted[each["line"]] in each["reason"] and each["path"] == CI for each in found["unmatched"])
    assert f"# TODO {CI}:7: some/thing" in found["text"] and [each["line"] for each in found["dry"]] == [19]
    assert repo.run("imported").ran == {"ci:test"} and repo.run().ran == {"dry:ci:release"}
    assert repo.log("dry:ci:release").endswith("would do this:\nnpm publish > published\n")

    async def asked():
        async with on_stdio(repo) as client:
            return await called(client, "ci_draft")

    assert anyio.run(asked)["unmatched"] == found["unmatched"]
    repo.keyrun("migrate", "draft")
    repo.write({DRAFT: (mine := found["text"] + "# mine\n")})
    assert repo.error("migrate", "draft")["code"] == "already_defined"
    assert (
        found["text"] in repo.keyrun("migrate", "draft", "--dry-run").text and (repo.path / DRAFT).read_text() == mine
    )


def test_a_reusable_workflow_is_followed_and_other_events_are_in_no_check(repo):
    called_file = (
        "on:\n  workflow_call:\n    inputs: {n: {type: string}}\njobs:\n  inner:\n    runs-on: ubuntu-latest\n"
    )
    called_file += "    steps: [run: 'test ${{ inputs.n }} = 7']\n"
    jobs = """
        outer: {uses: ./.github/workflows/called.yml, with: {n: "7"}}
        nightly: {if: github.event_name == 'schedule', runs-on: ubuntu-latest, steps: [run: touch a]}
        merged: {if: github.ref == 'refs/heads/main', needs: outer, runs-on: ubuntu-latest, steps: [run: touch b]}
    """
    found = drafted(
        repo,
        jobs,
        {".github/workflows/called.yml": called_file},
        on="{push: {branches: [main]}, pull_request: , schedule: [cron: 0 0 * * *]}",
    )
    assert not found["unmatched"] and repo.run("imported").ran == {"ci:outer:inner"}
    assert repo.run("imported-merged").ran == {"ci:merged"} and repo.run().ran == {"ci:nightly"}


def test_go_steps_become_rules_with_narrow_inputs_and_a_missing_version_is_left_out(resolved, compiled_go_library):
    jobs = """
        narrow:
          runs-on: ubuntu-latest
          strategy: {matrix: {go: [1.26.x, 1.3.x]}}
          steps:
            - {uses: actions/setup-go@v6, with: {go-version: "${{ matrix.go }}"}}
            - run: go mod download
            - run: go test -v -run A ./a
        whole:
          runs-on: ubuntu-latest
          steps:
            - {uses: actions/setup-go@v6, with: {go-version-file: .go-version}}
            - run: cat README && go list ./...
    """
    test = 'package a\nimport "testing"\nfunc TestA(t *testing.T) {}\nfunc TestB(t *testing.T) { t.Fail() }\n'
    found = drafted(
        resolved, jobs, {"go.mod": "module m\ngo 1.26\n", "a/a_test.go": test, "README": "x", ".go-version": "1.26"}
    )
    assert not found["unmatched"] and "cannot provide go@1.3" in found["notes"][0]["reason"]
    assert resolved.run().ran == {"ci:narrow:1.26.x", "ci:whole"}
    assert resolved.write({"README": "y"}).run().ran == {"ci:whole"}


def test_installs_become_declared_tasks_and_the_rest_stays_sealed(resolved):
    job = "{}:\n  runs-on: ubuntu-latest\n  steps:\n    - {{uses: actions/setup-{}, with: {}}}\n"
    job = (job + "    - run: {}\n    - run: {}\n").format
    node, python = ("node@v5", "{node-version: lts/*}"), ("python@v6", "{python-version: '3.13'}")
    jobs = job("scripts", *node, "npm install", "npm test") + job("any", *node, "npm i", "node t.js | cat")
    jobs += job("py", *python, "pip install -r requirements.txt", "pytest -q") + job(
        "own", *python, "./install.sh", "pytest"
    )
    files = {
        "package.json": '{"scripts": {"test": "node t.js"}}',
        "t.js": "",
        "requirements.txt": "pytest\n",
        "test_a.py": "",
    }
    text = drafted(resolved, jobs, files | {"install.sh": "pip install pytest\n"})["text"]
    assert re.findall(r"(?m)^(?:environment = )?(\w+)\(", text.partition("ci.yml")[2]) == [
        *("js_test", "js_run", "python_environment", "python_test", "task", "check", "check")
    ]
    assert (
        text.count('level = "declared"') == 1
        and {"install-all:.", "install:ci:py"} <= resolved.plan().each("state").keys()
    )


def test_a_database_container_becomes_a_service(resolved):
    drafted(
        resolved,
        """
        db:
          runs-on: ubuntu-latest
          services:
            postgres: {image: "postgres:18-alpine", env: {POSTGRES_USER: ann, POSTGRES_DB: shop}, ports: ["6543:5432"]}
          steps:
            - run: psql -h localhost -p ${{ job.services.postgres.ports[5432] }} -U ann -Atc 'select 6 * 7' shop
        """,
    )
    assert resolved.run().ran == {"ci:db"} and "42" in resolved.log("ci:db").split()
