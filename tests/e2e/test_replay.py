import random

GO_TEST = 'package p\nimport "testing"\n%sfunc TestIt(t *testing.T) {}\n'
DEFINITIONS = """
    lib = task(name = "lib", run = "cp -r lib out", inputs = ["lib"], outputs = ["out"])
    task(name = "app", kind = "test", run = "true", inputs = ["app"], deps = [lib])
    task(name = "all", kind = "test", run = "ls", inputs = ["."])
    task(name = "deploy", run = "true", level = "open")
"""


def test_replay_counts_hits_and_names_what_cost_the_misses(repo):
    repo.define(DEFINITIONS, {"lib/l": "0", "app/a": "0", "docs/d.md": "0"}).commit()
    for files in ({"docs/d.md": "1"}, {"docs/d.md": "2"}, {"lib/l": "1"}, {"app/a": "1"}, {"app/a": "0"}):
        repo.write(files).commit()
    replay = repo.json("replay")
    assert replay["commits"] == 5
    assert replay.each("hits") == {"all": 1, "app": 3, "lib": 4}  # the last commit goes back to a known tree
    assert replay["tests"] == {"planned": 10, "hits": 4, "share": 0.4}
    costs = [(cost["name"], cost["misses"], cost["tasks"]) for cost in replay["inputs"]]
    assert costs == [("lib/l", 3, 3), ("app/a", 2, 2), ("docs/d.md", 2, 1)]
    best = replay["narrowings"][0]
    assert (best["exclude"], best["hits_gained"]) == ("docs", 2)
    assert repo.json("replay", "--commits", "2")["commits"] == 2
    assert repo.json("runs", "list")["runs"] == []
    assert "40%" in repo.keyrun("replay").text

    repo.define(DEFINITIONS + f"    {best['overrides'][0]}")
    assert repo.json("replay", "--current-definitions").task("all")["hits"] == 3


def test_commits_that_cannot_be_planned_are_listed_and_one_commit_is_refused(repo):
    repo.write({"a": "0"}).commit()
    repo.define('task(name = "t", run = "true", inputs = ["a"])')
    assert repo.error("replay")["code"] == "no_history"
    repo.commit()
    broken = repo.define("task(").commit()
    repo.define('task(name = "t", run = "true", inputs = ["a"])').commit()
    replay = repo.json("replay")
    assert (replay["commits"], replay["all"]["hits"]) == (2, 2)
    assert [entry["commit"] for entry in replay["unplanned"]] == [broken]
    assert "missed most" not in repo.keyrun("replay").text


def test_replay_agrees_with_separate_plans_from_an_empty_store(locked):
    """Replay reuses what it worked out for the commit before, so this also checks that nothing there goes stale."""
    chance, names = random.Random(3), "abcd"
    locked.write({".go-version": "1.26", "go.mod": "module m\ngo 1.26\n", "a/t_test.go": GO_TEST % ""})
    commits = [locked.commit()]
    for number in range(14):
        name, other = chance.sample(names, 2)
        edits = [
            {f"{name}/t_test.go": GO_TEST % f'import _ "m/{other}"\n'},
            {f"{name}/code.go": f'package p\nimport _ "m/{other}"\n'},
            {f"{name}/code.go": f'package p\nvar file = "../{other}/data"\n'},
            {f"{name}/data": str(number)},
        ]
        commits.append(locked.write(chance.choice(edits)).commit())
    seen, hits = set(), {}
    for commit in commits:
        fresh = locked.using(KEYRUN_HOME=locked.path.parent / commit).fingerprints("--rev", commit)
        assert locked.fingerprints("--rev", commit) == fresh
        for task, fingerprint in fresh.items():
            hits[task] = hits.get(task, 0) + (fingerprint in seen)
        seen.update(fresh.values())
    assert locked.json("replay").each("hits") == hits
    assert 0 < sum(hits.values()) < len(hits) * 14
