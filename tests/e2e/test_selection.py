"""Targets, checks, bases, and the order and number of tasks that run."""

import os

import pytest

from tests.support.repo import GATE, Report, at_gate, finish

GRAPH = """
    check("pr", tasks = affected(tests()) + ["lint"])
    check("merged", tasks = affected(tests()), post_merge = True)
    lib = task(name = "build:lib", run = "cp lib out", inputs = ["lib"], outputs = ["out"])
    task(name = "test:lib", kind = "test", run = "grep good out", deps = [lib])
    task(name = "test:web", kind = "test", run = "cat web", inputs = ["web"])
    task(name = "lint", kind = "lint", run = "true")
"""


@pytest.fixture
def branch(repo):
    repo.define(GRAPH, {"lib": "good", "web": "1", "docs": "1"}).commit()
    repo.git("switch", "-qc", "topic")
    return repo


def names(report):
    return {task["task"] for task in report["tasks"]}


def test_targets_are_tasks_checks_or_patterns_and_bring_their_dependencies(branch):
    assert names(branch.plan("test:lib")) == {"build:lib", "test:lib"}
    assert names(branch.plan("*:web", "lint")) == {"test:web", "lint"}
    assert names(branch.plan("pr")) == {"build:lib", "test:lib", "test:web", "lint"}


def test_affected_compares_with_the_merge_base(branch):
    branch.git("switch", "-q", "main")
    branch.write({"web": "changed on main only"}).commit()
    branch.git("switch", "-q", "topic")
    assert names(branch.plan("pr", "--base", "main")) == {"lint"}
    assert names(branch.write({"lib": "good!"}).plan("pr", "--base", "main")) == {"build:lib", "test:lib", "lint"}


def test_after_a_merge_a_docs_commit_cannot_hide_a_red_one(branch):
    branch.write({"lib": "bad"}).commit()
    branch.write({"docs": "2"}).commit()
    assert branch.run("pr", "--base", "HEAD~1")["status"] == "PASSED"
    assert branch.run("merged", "--base", "HEAD~1", status=1).task("test:lib")["status"] == "FAILED"


def test_affected_keeps_open_tasks_and_what_is_built_on_them(repo):
    repo.define(
        """
        task(name = "fetch", run = "true", level = "open")
        task(name = "use", run = "true", deps = ["fetch"])
        task(name = "other", run = "false")
        check("pr", tasks = affected(tasks()))
        """
    ).commit()
    assert names(repo.plan("pr", "--base", "HEAD")) == {"fetch", "use"}


def test_a_base_lists_tasks_added_removed_and_redefined(branch):
    changed = GRAPH.replace('"cat web"', '"cat web web"').replace('"lint"', '"style"', 2)
    changes = branch.define("\n\n" + changed, {"lib": "an input is no definition"}).plan("--base", "main")["changes"]
    assert changes == {
        "merge_base": branch.git("rev-parse", "main"),
        "added": ["style"],
        "removed": ["lint"],
        "redefined": ["test:web"],
    }
    assert "  redefined: test:web" in branch.keyrun("plan", "--base", "main").text


def test_in_a_fresh_clone_a_miss_is_explained_against_the_base(branch):
    branch.run()
    clone = branch.clone("fresh")
    clone.write({"lib": "good too"}).commit()
    for report in (clone.plan("--base", "HEAD~1"), clone.run("--base", "HEAD~1")):
        assert report.reasons("build:lib") == [("input", "lib")]
        assert report.reasons("test:lib") == [("upstream", "build:lib")]


def test_a_broken_base_affects_everything(repo):
    repo.define("broken(").commit()
    done = repo.define(GRAPH, {"lib": "", "web": ""}).keyrun("plan", "pr", "--base", "HEAD", "--json")
    assert done.json["counts"]["tasks"] == 4
    assert "the definitions at the base are broken" in done.stderr


def test_rerun_ignores_stored_results_for_the_targets_only(branch):
    branch.run()
    assert branch.run("--rerun", "test:lib").each("source") == {"build:lib": "hit", "test:lib": "ran"}


def test_a_failure_skips_its_dependents_and_nothing_else(repo):
    repo.define(
        """
        task(name = "bad", run = "false")
        task(name = "child", run = "true", deps = ["bad"])
        task(name = "grandchild", run = "true", deps = ["child"])
        task(name = "good", run = "true")
        """
    )
    report = repo.run(status=1)
    assert report.each("status") == {"bad": "FAILED", "child": "SKIPPED", "grandchild": "SKIPPED", "good": "PASSED"}
    assert report["counts"] == {"tasks": 4, "hit": 0, "joined": 0, "ran": 2, "failed": 1, "skipped": 2, "canceled": 0}


def test_fail_fast_cancels_the_rest(repo):
    repo.define("task(name='bad', run='false', memory='1GiB')\ntask(name='slow', run='sleep 999', memory='1GiB')")
    report = repo.run("--fail-fast", "--jobs", 2, status=1)
    assert (report["status"], report.each("status")) == ("FAILED", {"bad": "FAILED", "slow": "CANCELED"})


def events(text):
    return [tuple(line.split()[:2]) for line in text.splitlines() if line.startswith(("start", "passed"))]


def test_what_failed_starts_first_and_then_the_critical_path(repo):
    definitions = """
        task(name = "a-short", run = "echo a; cat x", inputs = ["x"])
        task(name = "b-fails", run = "grep good x", inputs = ["x"])
        task(name = "c-long", run = "cp x out", inputs = ["x"], outputs = ["out"])
        task(name = "d-after", run = "cat out", deps = ["c-long"])
    """
    first = repo.define(definitions, {"x": "bad"}).keyrun("run", "-j1", status=1)
    second = repo.write({"x": "good"}).keyrun("run", "-j1")
    assert (events(first.text)[0], events(second.text)[0]) == (("start", "c-long"), ("start", "b-fails"))


def test_a_task_that_has_changed_itself_starts_before_those_that_only_follow_a_dependency(repo):
    definitions = """
        task(name = "lib", run = "cp x lib", inputs = ["x"], outputs = ["lib"])
        task(name = "app", run = "sleep 0.2; cp lib app", deps = ["lib"], outputs = ["app"])
        task(name = "app-test", run = "cat app", deps = ["app"])
        task(name = "lib-test", run = "cmp x lib", inputs = ["x"], deps = ["lib"])
    """
    first = repo.define(definitions, {"x": "1"}).keyrun("run", "-j1")
    second = repo.write({"x": "2"}).keyrun("run", "-j1")
    assert (events(first.text)[2], events(second.text)[2]) == (("start", "app"), ("start", "lib-test"))


@pytest.mark.parametrize("size", ["cpus = 2, memory = '64MiB'", "memory = '{most}'", "cpus = 64, memory = '9TiB'"])
def test_tasks_that_do_not_fit_together_take_turns(repo, size):
    size = size.format(most=os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES") * 2 // 3)
    repo.define(f"[task(name = n, run = 'echo ' + n, {size}) for n in ['a', 'b']]")
    expected = [("start", "a"), ("passed", "a"), ("start", "b"), ("passed", "b")]
    assert events(repo.keyrun("run", "-j3").text) == expected


def test_tasks_that_fit_run_together(repo):
    repo.define(f"[task(name = n, run = '{GATE} #' + n, memory = '64MiB') for n in ['a', 'b', 'c']]")
    process = repo.start("run", "-j3", "--json")
    at_gate(repo, 3)()
    assert Report(finish(process).json).ran == {"a", "b", "c"}
