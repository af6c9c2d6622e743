"""A fork's files are read in a process with limits, and give what they would give in the server's own."""

from contextlib import closing

import pytest

from keyrun.define.analysing import analyse
from keyrun.define.analysis.view import Memory, View
from keyrun.define.apart import Apart
from keyrun.define.values import Invalid
from keyrun.plan.inputs import Selector
from keyrun.source.objects import Objects
from keyrun.source.repository import Repository
from tests.support.github_site import DEFINITIONS, GOOD, OnGitHub
from tests.support.repo import Repo, clean_env

DISCOVERING = DEFINITIONS + '    discover(only = ["docker"])\n'
IMAGE = {"Dockerfile": "FROM scratch\nCOPY . /\n"}
ENDLESS = {".dockerignore": "*a" * 30 + "*b\n", "a" * 200: ""}


def test_a_fork_that_takes_for_ever_to_read_is_held_and_then_refused(single, hub, tmp_path):
    hosted = OnGitHub(single, hub, tmp_path, DISCOVERING, GOOD | IMAGE)
    commit, _ = hosted.open("slow", ENDLESS, fork=True)
    held = hosted.project.reaches(commit, "HELD")
    assert "reading this fork's files to find its tasks takes more than 2 s" in held["held"]["message"]
    hosted.project.json("runs", "approve", held["run"])
    run = hosted.project.verdict(commit)
    assert (run["status"], run["error"]["code"], run["error"]["exit_status"]) == ("FAILED", "limit", 2)


def test_a_fork_of_a_few_trees_that_hold_a_billion_paths_is_refused(single, hub, tmp_path):
    hosted = OnGitHub(single, hub, tmp_path, DEFINITIONS + '    glob(["**/*.sh"])\n')
    git = hosted.project.git
    entry = f"100644 blob {git('rev-parse', 'HEAD:t.sh')}"
    for _ in range(9):
        entry = "040000 tree " + git("mktree", stdin="".join(f"{entry}\t{n}.sh\n" for n in range(10)).encode())
    tree = git("mktree", stdin=f"{git('ls-tree', 'HEAD')}\n{entry}\tmany\n".encode())
    commit = git("commit-tree", "-p", "HEAD", "-m", "Many", tree)
    git("push", "-q", "origin", f"{commit}:refs/forks/many")
    hosted.announce_pull(hub.open_pull(hosted.slug, "refs/forks/many", fork=True))
    assert "at most 200,000 files and folders" in hosted.project.verdict(commit)["error"]["message"]
    hosted.status(commit, "keyrun/verdict", "failure")


def test_a_fork_gets_the_error_that_a_branch_gets(single, hub, tmp_path):
    hosted = OnGitHub(single, hub, tmp_path, DISCOVERING, GOOD | IMAGE)
    opened = [hosted.open(f"{fork}", {".dockerignore": f"{fork}\n[\n"}, fork=fork) for fork in (False, True)]
    own, forked = (hosted.project.verdict(commit, pull_request=number) for commit, number in opened)
    assert (own["error"]["path"], own["error"]["line"]) == (".dockerignore", 2)
    assert (forked["tier"], forked["error"]) == ("untrusted", own["error"])


def test_each_tree_gets_its_own_answers_from_that_process_also_after_a_refusal(tmp_path):
    repo = Repo.create(tmp_path / "repo", clean_env(tmp_path))
    repository = Repository(str(repo.path))
    with closing(Objects(repository, ())) as objects, closing(Apart(repository.folder, 1)) as apart:

        def paths_after(files):
            root = objects.tree_of(repo.write(files).commit())
            for asked in (("discover", "[[], []]"), ("inspect", '["docker.rules.build", "Dockerfile", null, "", []]')):
                found = apart.analyse(root, *asked, Memory({}))
                assert found == analyse(View(Selector(objects, root), objects, Memory({})), *asked)
            return {path for each in found.sets.values() for path in each.paths}

        assert "b" in paths_after(IMAGE | {"a": "", "b": "", ".dockerignore": "a\n"})
        assert "b" not in paths_after({".dockerignore": "b\n"})
        with pytest.raises(Invalid, match="more than 1 s"):
            paths_after(ENDLESS)
        assert "b" in paths_after({".dockerignore": "a*\n"})


def test_scans_of_files_come_back_from_that_process_and_go_to_the_next(tmp_path):
    repo = Repo.create(tmp_path / "repo", clean_env(tmp_path))
    repo.write({"go.mod": "module example.com/m\ngo 1.26\n", "m_test.go": "package m\n"}).commit()
    root, memory = repo.git("rev-parse", "HEAD^{tree}"), Memory({})

    def discovered():
        with closing(Apart(str(repo.path), 60)) as apart:
            return apart.analyse(root, "discover", "[[], []]", memory)

    first, blob = discovered(), repo.git("rev-parse", "HEAD:m_test.go")
    assert "go_test" in first.answer.text and blob in {scanned for _, scanned in memory.scans_used}
    (repo.path / ".git/objects" / blob[:2] / blob[2:]).unlink()
    assert discovered() == first


def test_a_file_that_fills_that_process_is_refused_and_not_taken_for_one_that_cannot_be_parsed(tmp_path):
    repo = Repo.create(tmp_path / "repo", clean_env(tmp_path))
    repo.write({"setup.py": "a\n" * 2_000_000, "test_a.py": ""}).commit()
    with closing(Apart(str(repo.path), 60)) as apart, pytest.raises(Invalid, match="of memory"):
        apart.analyse(repo.git("rev-parse", "HEAD^{tree}"), "discover", "[[], []]", Memory({}))
