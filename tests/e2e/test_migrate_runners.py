"""`migrate runners` and `migrate inventory`."""

import codecs
import subprocess

import pytest

from keyrun.workflows.expressions.evaluate import Scope
from keyrun.workflows.workflow import read_workflow

CI = ".github/workflows/ci.yml"
WORKFLOW = """\
name: Café  # stays
on: [push, pull_request]
jobs:
  plain:
    runs-on:   ubuntu-latest  # the usual
    steps:
      - uses: actions/checkout@v5
      # downloads
      - uses: actions/cache@v4
        with:
          key: a
          path: |
            ~/.npm
            ~/go/pkg/mod
      - uses: actions/cache@v4
        with: {path: node_modules, key: b}
      - {uses: actions/cache@v4, id: pip, with: {path: ~/.cache/pip, key: c}}
      - run: make
        if: steps.pip.outputs.cache-hit != 'true'
  mixed:
    strategy:
      matrix: {os: [ubuntu, windows]}
    runs-on: ${{ matrix.os }}-latest
    steps: [run: make]
  flow: {runs-on: [ubuntu-24.04], steps: [run: make]}
  mac:
    runs-on: macos-latest
    steps: [run: make]
  pinned:
    runs-on: ubuntu-latest  # keyrun: keep
    steps: [run: make]
  own:
    runs-on: [self-hosted, linux]
    steps: [run: make]
"""


def runner_of(data, job, matrix=None, event="pull_request", ref="refs/pull/1/merge", actor="alice", head="o/r"):
    pull = {"user": {"type": "User"}, "head": {"repo": {"full_name": head}}} if event == "pull_request" else None
    github = {"event_name": event, "ref": ref, "actor": actor, "repository": "o/r", "event": {"pull_request": pull}}
    return read_workflow(data, CI).node["jobs"][job]["runs-on"].value(Scope({"github": github, "matrix": matrix}))


@pytest.mark.parametrize(("start", "newline"), [(b"", b"\n"), (codecs.BOM_UTF8, b"\r\n")])
def test_only_the_intended_lines_change_actionlint_agrees_and_a_second_run_changes_nothing(
    repo, programs, start, newline
):
    before = start + WORKFLOW.encode().replace(b"\n", newline)
    labels = "self-hosted-runner:\n  labels: [keyrun-8c, keyrun-8c-agent, keyrun-8c-main, keyrun-8c-release]\n"
    repo.write({CI: before, ".github/actionlint.yaml": labels}).commit()
    shown = repo.json("migrate", "runners")
    assert (repo.path / CI).read_bytes() == before and not shown["written"]
    assert [(each["job"], each["line"]) for each in shown["moved"]] == [("plain", 5), ("mixed", 23), ("flow", 25)]
    assert {each["job"]: each["reason"] for each in shown["kept"]} == {
        "mixed": "the part of its matrix on windows-latest",
        "mac": "it runs on macOS",
        "pinned": "a comment pins it: keyrun: keep",
        "own": "it runs on self-hosted, linux",
    }
    repo.git("apply", stdin=shown["diff"].encode())
    applied = (repo.path / CI).read_bytes()
    repo.git("checkout", ".")
    assert repo.json("migrate", "runners", "--write")["written"]
    after = (repo.path / CI).read_bytes()
    assert after == applied

    old, new = before.split(newline), after.split(newline)
    del old[8:14]
    assert [n for n, (a, b) in enumerate(zip(old, new, strict=True)) if a != b] == [4, 16, 18]
    assert new[4].startswith(b"    runs-on:   keyrun-8c${{") and new[4].endswith(b"}}  # the usual")
    linted = subprocess.run([programs["actionlint"], "-shellcheck=", "-pyflakes="], cwd=repo.path, capture_output=True)
    assert (linted.returncode, linted.stdout) == (0, b"")
    again = repo.json("migrate", "runners", "--write")
    assert (again["diff"], again["moved"], (repo.path / CI).read_bytes()) == ("", [], after)

    assert runner_of(after, "plain") == runner_of(after, "plain", event="push", ref="refs/heads/work") == "keyrun-8c"
    assert runner_of(after, "plain", actor="helper[bot]") == "keyrun-8c-agent"
    assert runner_of(after, "plain", event="push", ref="refs/heads/main", actor="helper[bot]") == "keyrun-8c-main"
    assert runner_of(after, "flow", event="release", ref="refs/tags/v1") == ["keyrun-8c-release"]
    assert [runner_of(after, "mixed", {"os": each}) for each in ("ubuntu", "windows")] == [
        "keyrun-8c",
        "windows-latest",
    ]


def test_forks_can_stay_and_what_cannot_be_changed_safely_is_listed(repo):
    job = "  {}:\n    runs-on: {}\n    steps: [run: make]\n".format
    shared = "on: push\njobs:\n" + job("a", "&linux ubuntu-latest") + job("b", "*linux") + job("c", "${{ vars.R }}")
    others = {
        "shared": shared,
        "target": "on: pull_request_target\njobs:\n" + job("d", "ubuntu-latest"),
        "bad": "on: [",
    }
    repo.write({CI: WORKFLOW} | {f".github/workflows/{name}.yml": text for name, text in others.items()})
    found = repo.json("migrate", "runners", "--write", "--keep-forks", "--size", "4c", status=2)
    assert found["files"] == [CI] and [each["path"] for each in found["problems"]] == [".github/workflows/bad.yml"]
    assert {each["job"] for each in found["kept"]} >= set("abcd") and not found["removed"]
    after = (repo.path / CI).read_bytes()
    assert [runner_of(after, "plain", head=each) for each in ("o/r", "fork/r")] == ["keyrun-4c", "ubuntu-latest"]
    assert runner_of(after, "plain", event="push", ref="refs/heads/main") == "keyrun-4c-main"


def test_the_inventory_follows_scripts_makefiles_packages_and_own_actions(repo):
    assert repo.error("migrate", "inventory")["code"] == "no_workflows"
    workflow = """\
on: push
jobs:
  a:
    runs-on: ubuntu-latest
    services:
      db: {image: "postgres:17"}
    steps:
      - uses: ./.github/actions/own
      - run: |
          # git log, in a comment
          echo "git status, in a string ${{ github.sha }}"
          ./ci/build.sh
        env:
          TOKEN: ${{ secrets.NPM_TOKEN }}
      - run: >
          true &&
          curl https://files.example.org/a
"""
    files = {CI: workflow.replace("\n", "\r\n"), "ci/build.sh": "#!/bin/sh\nV=$(git describe --tags)\nmake all\n"}
    files["Makefile"] = "all: deps\n\t@npm run check\ndeps:\n\tpip install a\nunused:\n\tgit push\n"
    files["package.json"] = '{"scripts": {\n"other": "git log",\n"check": "git diff --exit-code && python v.py"}}'
    files["v.py"] = 'import subprocess\nsubprocess.run(["git", "log"])\n'
    files[".github/actions/own/action.yml"] = "runs:\n  using: composite\n  steps:\n    - uses: some/thing@v1\n"
    items = repo.write(files).json("migrate", "inventory")["items"]
    assert {(each["path"].rpartition("/")[2], each["line"], each["kind"]) for each in items} == {
        ("ci.yml", 6, "service"),
        ("ci.yml", 11, "version_stamp"),
        ("ci.yml", 14, "secret"),
        ("ci.yml", 17, "network"),
        ("action.yml", 4, "action"),
        ("build.sh", 2, "git"),
        ("build.sh", 2, "version_stamp"),
        ("Makefile", 4, "network"),
        ("package.json", 3, "git"),
        ("v.py", 2, "git"),
    }
    text = repo.keyrun("migrate", "inventory").text
    assert all(
        each in text
        for each in ('stamp("version")', 'hosts = ["files.example.org"]', "secret set NPM_TOKEN", "git = True")
    )


def test_only_the_task_with_a_stamp_misses_at_a_new_commit(repo):
    repo.define("""
        build = task("build", run = "cp a out", inputs = ["a"], outputs = ["out"])
        stamps = {"V": stamp(), "C": stamp("commit"), "T": stamp("time")}
        task("package", run = "echo $V $C $T", deps = [build], env = stamps)
    """, {"a": "1"})  # fmt: skip
    assert repo.run().ran == {"build", "package"} and repo.log("package").startswith("unknown unknown")
    first = repo.commit()
    repo.git("tag", "v1.0")
    assert repo.run().ran == {"package"} and repo.log("package").split() == [
        "v1.0",
        first,
        repo.git("log", "-1", "--format=%ct"),
    ]
    second = repo.commit()
    assert repo.run().ran == {"package"} and repo.log("package").startswith(f"v1.0-1-g{second[:12]} {second} ")
    assert not repo.run("--rev", first).ran
    assert repo.write({"b": "x"}).run().ran == {"package"} and f"{second}-dirty" in repo.log("package")
    assert "version" in str(repo.define('task("a", run = "true", env = {"V": stamp("versoin")})').error("plan"))
