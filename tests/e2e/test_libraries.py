import json
import shutil

import pytest

from tests.support.repo import Repo

RULES = 'load("words.star", "WORD")\ndef say(name):\n    return task(name, run = "echo " + WORD)\n'


@pytest.fixture
def library(repo, tmp_path):
    library = Repo.create(tmp_path / "library", repo.env)
    library.write({"lib/rules.star": RULES, "lib/words.star": 'WORD = "one"'}).commit()
    library.git("tag", "-a", "-m", "Release", "v1")
    return library


def use(repo, library, revision, file="lib/rules.star"):
    return repo.define(f'# rules\nload("@{library.path.as_uri()}//{file}:{revision}", "say")\nsay("t")\n')


def test_a_tag_is_pinned_in_the_lock_and_moves_only_on_update(repo, library):
    error = use(repo, library, "v1").error("plan")
    assert (error["code"], error["line"]) == ("lock_outdated", 2)
    first = library.git("rev-parse", "HEAD")
    assert repo.json("lock")["libraries"][0]["commit"] == first
    assert json.loads((repo.path / ".keyrun/lock").read_text())["libraries"][0]["commit"] == first
    repo.run()
    assert repo.log("t") == "one\n"

    library.write({"lib/words.star": 'WORD = "two"'}).commit()
    library.git("tag", "-f", "v1")
    assert repo.json("lock")["changed"] is False
    assert repo.run().ran == set()
    repo.json("lock", "--update")
    assert repo.run().ran == {"t"}
    assert repo.log("t") == "two\n"


def test_a_commit_needs_no_lock_and_no_remote_once_fetched(repo, library):
    first = library.git("rev-parse", "HEAD")
    library.write({"lib/words.star": 'WORD = "two"'}).commit()
    key = use(repo, library, first).key()
    shutil.rmtree(library.path)
    assert repo.using(KEYRUN_HOME=repo.path.parent / "other").key() == key
    assert use(repo, library, "0" * 40).error("plan", status=3)["code"] == "library_unavailable"


def test_mistakes_name_the_load(repo, library):
    commit = library.git("rev-parse", "HEAD")
    assert use(repo, library, commit, "gone.star").error("plan")["code"] == "missing_file"
    assert use(repo, library, commit, "../outside.star").error("plan")["line"] == 2
    assert use(repo, library, "v9").error("lock")["line"] == 2
    for label in ("@ext::sh -c true//a.star:v1", "@--upload-pack=true//a.star:v1", "@acme//rules"):
        error = repo.define(f'load("{label}", "x")').error("lock")
        assert (error["code"], error["line"]) == ("missing_file", 1)
