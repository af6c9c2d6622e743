TASK = 'task(name = "t", kind = "test", run = "bash src/check.sh", inputs = ["src"])'


def history(repo, scripts):
    """A commit for each script, and one that edits only the docs after each."""
    commits = []
    for number, script in enumerate(scripts):
        commits.append(repo.define(TASK, {"src/check.sh": f"{script}  # {number}\n"}).commit())
        repo.write({"README.md": str(number)}).commit()
    return commits


def fails(*names):
    said = "".join(f"echo 'test {name} ... FAILED'; " for name in names)
    return f"{said}echo 'test result: FAILED. 0 passed; {len(names)} failed'; false"


def culprit(repo, good, *args):
    return repo.json("culprit", "t", "--good", good, "--bad", "HEAD", *args)


def test_the_breaking_commit_is_found_and_stored_results_are_reused(repo):
    commits = history(repo, ["true"] * 11 + ["false"] * 6)
    found = culprit(repo, commits[0])
    assert (found["culprit"], found["reason"], found["commits"], found["candidates"]) == (commits[11], "found", 33, 16)
    assert found["confidence"] >= 0.99 and 4 <= found["executions"] <= 8
    assert {step["commit"] for step in found["steps"]} <= set(commits)
    again = culprit(repo, commits[0])
    assert (again["culprit"], again["executions"]) == (commits[11], 0)
    assert (repo.git("status", "--short"), repo.json("runs", "list")["runs"]) == ("", [])
    assert f"{commits[11]} broke t" in repo.keyrun("culprit", "t", "--good", commits[0], "--bad", "HEAD").text


def test_there_may_be_no_culprit(repo):
    commits = history(repo, ["false", "false", "false", "true"])
    for good, reason, executions in ((commits[0], "passes_at_bad", 1), (commits[3], "unchanged", 0)):
        found = culprit(repo, good)
        assert (found["culprit"], found["reason"], found["executions"]) == (None, reason, executions)
    found = repo.json("culprit", "t", "--good", commits[0], "--bad", commits[2])
    assert (found["culprit"], found["reason"]) == (None, "fails_at_good")
    assert repo.error("culprit", "t", "--good", "HEAD", "--bad", commits[0])["code"] == "bad_range"
    assert repo.error("culprit", "u", "--good", commits[0], "--bad", "HEAD")["code"] == "unknown_target"


def test_a_flaky_task_is_run_afresh(repo):
    commits = history(repo, ["[ $((RANDOM % 4)) != 0 ]"] * 3)
    statuses = set()
    while statuses != {0, 1}:
        statuses.add(repo.keyrun("run", "--rerun", "--no-diagnose", status=None).status)
    found = culprit(repo, commits[0])
    assert {step["source"] for step in found["steps"]} == {"ran"} and found["executions"] == len(found["steps"])


def test_another_failure_on_the_way_is_not_taken_for_the_one_sought(repo):
    commits = history(
        repo, ["true", *[fails("other")] * 3, "unbuildable", "unbuildable", "true", fails("it"), fails("it")]
    )
    assert culprit(repo, commits[0])["culprit"] == commits[7]

    commits = history(repo, ["true", "true", "unbuildable", fails("it"), fails("it")])
    found = culprit(repo, commits[0])
    assert (found["culprit"], found["reason"], found["suspects"]) == (None, "untestable", commits[2:4])


def test_old_and_quarantined_failures_do_not_hide_the_culprit(repo):
    commits = history(repo, [fails("old")] * 2 + [fails("old", "it")] * 2)
    assert culprit(repo, commits[0])["culprit"] == commits[2]
    assert repo.error("culprit", "t", "--good", commits[0], "--bad", "HEAD", "--test", "it")["code"] == "unknown_test"

    repo.write({".keyrun/quarantine": "cargo://#old"})
    commits = history(repo, ["true", fails("old"), fails("old", "it")])
    assert culprit(repo, commits[0])["culprit"] == commits[2]


def test_the_good_commit_is_tried_before_the_next_is_blamed(repo):
    assert culprit(repo, history(repo, ["false", "false"])[0])["reason"] == "fails_at_good"


def test_a_breakage_that_was_undone_is_not_the_culprit(repo):
    scripts = ["true", "false", "false #1", "false #2", "false #3", "false #4", "true", "false #5"]
    commits = [repo.define(TASK, {"src/check.sh": script}).commit() for script in scripts]
    assert culprit(repo, commits[0])["culprit"] == commits[7]

    commits = history(repo, ["true", *["false"] * 5, "true", "false"])
    repo.run("--rev", commits[6])
    assert culprit(repo, commits[0])["culprit"] == commits[7]


def test_a_test_is_followed_from_shard_to_shard(repo):
    def failing_in(index):
        return f"[ $KEYRUN_SHARD_INDEX != {index} ] || {{ {fails('it')}; }}"

    sharded = TASK.replace("inputs", "shards = 2, inputs")
    commits = [repo.define(sharded, {"src/check.sh": each}).commit() for each in ("", failing_in(0), failing_in(1))]
    assert repo.json("culprit", "t#2", "--good", commits[0], "--bad", "HEAD")["culprit"] == commits[1]


def test_a_break_in_a_dependency_or_a_merged_branch_is_found(repo):
    repo.define(
        """
        task(name = "gen", run = "sort list >sorted", inputs = ["list"], outputs = ["sorted"])
        task(name = "t", run = "! grep -q bad sorted || exit 1", deps = ["gen"])
        """,
        {"list": "a\n"},
    )
    good = repo.commit()
    repo.git("switch", "-qc", "side")
    repo.write({"list": "a\nbad\n"}).commit()
    repo.git("switch", "-q", "main")
    repo.write({"README.md": ""}).commit()
    repo.git("merge", "-q", "--no-edit", "side")
    merge = repo.git("rev-parse", "HEAD")
    repo.write({"list": "a\nbad\nc\n"}).commit()
    assert culprit(repo, good)["culprit"] == merge
