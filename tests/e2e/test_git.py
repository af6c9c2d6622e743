"""Every kind of repository either works or gets a clear refusal."""

import hashlib
import os
import shutil
import time
import zlib
from pathlib import Path

import pytest

from tests.support.repo import Repo, finish, wait_until

CAT = "task(name='t', run='cat src/a', inputs=['src'])"


@pytest.fixture
def origin(repo):
    repo.define(CAT, {"src/a": "old", "other/b": "b"}).commit()
    repo.write({"src/a": "one"}).commit()
    repo.git("config", "uploadpack.allowFilter", "true")
    return repo


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def test_the_working_tree_is_taken_as_git_add_sees_it_and_nothing_changes(origin):
    origin.write({"src/staged": "first", ".gitignore": "*.log\n"}).git("add", "-A")
    origin.write({"src/staged": "second", "src/untracked": "u", "src/ignored.log": "i"})
    (origin.path / "src/a").unlink()
    origin.define("task(name='t', run='grep -r . src | sort; rm -r src', inputs=['src'])")
    before = contents(origin.path)
    origin.run()
    assert origin.log("t") == "src/staged:second\nsrc/untracked:u\n"
    assert contents(origin.path) == before


def test_rev_ignores_the_working_tree(origin):
    origin.write({"src/a": "dirty"}).run("--rev", "HEAD~1")
    assert origin.log("t") == "old"
    for rev in ("nowhere", "--output=x", "HEAD:src", "^HEAD"):
        assert origin.error("run", f"--rev={rev}")["code"] == "unknown_revision"


def test_a_branch_with_no_commit_is_told_to_make_one(origin):
    origin.git("checkout", "-q", "--orphan", "new")
    for args in (["replay"], ["plan", "--base", "main"]):
        assert "no commit yet" in origin.error(*args)["hint"]
    assert origin.error("plan", "--base", "nowhere")["code"] == "unknown_revision"


def test_any_folder_of_the_repository_works(origin, tmp_path):
    key = origin.key()
    assert Repo(origin.path / "other", origin.env).key() == key
    outside = Repo(tmp_path, origin.env)
    assert outside.json("-C", "repo/src", "plan").task("t")["key"] == key
    assert outside.using(GIT_CEILING_DIRECTORIES=tmp_path.parent).error("plan")["code"] == "not_a_repository"


def test_a_home_inside_the_working_tree_is_no_input(repo):
    repo = repo.define("task(name='t', run='true', inputs=['.'])").using(KEYRUN_HOME=repo.path / "state")
    repo.run()
    assert repo.run().ran == set()


def test_a_bare_repository_needs_a_rev(origin):
    bare = origin.clone("bare.git", "--bare")
    assert "--rev" in bare.error("run")["hint"]
    assert bare.run("--rev", "main").task("t")["key"] == origin.key()


def test_a_shallow_clone_runs_and_says_when_a_base_is_out_of_reach(origin):
    origin.git("branch", "older", "HEAD~1")
    shallow = origin.clone("shallow", "--depth=1", "--no-single-branch")
    assert shallow.run().ran == {"t"}
    error = shallow.error("plan", "--base", "origin/older")
    assert (error["code"], "--unshallow" in error["hint"]) == ("no_merge_base", True)


@pytest.mark.parametrize("without", ["blob:none", "tree:0"])
def test_a_partial_clone_fetches_only_what_it_needs(origin, without):
    partial = origin.clone("partial", "--bare", f"--filter={without}")
    assert partial.run("--rev", "main").task("t")["key"] == origin.key()
    assert partial.log("t") == "one"
    absent = partial.git("rev-list", "--objects", "--missing=print", "main")
    assert "?" + origin.git("rev-parse", "HEAD:other/b") in absent


def test_a_partial_clone_with_no_remote_is_a_machine_failure(origin):
    partial = origin.clone("partial", "--bare", "--filter=blob:none")
    partial.plan("--rev", "main")
    shutil.rmtree(origin.path)
    task = partial.run("--rev", "main", status=3).task("t")
    assert (task["verdict"], "partial clone" in task["message"]) == ("machine", True)


def test_a_sha256_repository(repo, tmp_path):
    other = Repo.create(tmp_path / "sha256", repo.env, "--object-format=sha256")
    other.define(CAT, {"src/a": "one"}).commit()
    other.run()
    assert other.run("--rev", "HEAD").ran == set()
    assert other.write({"src/a": "two"}).run().reasons("t") == [("input", "src/a")]
    assert other.log("t") == "two"


def test_a_worktree_has_its_own_files_and_history(origin, tmp_path):
    origin.run()
    origin.git("worktree", "add", "-q", tmp_path / "second")
    second = Repo(tmp_path / "second", origin.env)
    assert second.run().ran == set()
    second.write({"src/a": "two"}).run()
    assert (origin.log("t"), second.log("t")) == ("one", "two")


@pytest.mark.parametrize("index", ["--sparse-index", "--no-sparse-index"])
def test_a_sparse_checkout_has_the_keys_of_a_full_one(origin, index):
    key = origin.key()
    origin.git("sparse-checkout", "set", "--cone", index, ".keyrun", "other")
    assert not (origin.path / "src").exists()
    assert origin.run().task("t")["key"] == key


@pytest.mark.parametrize(
    "hide",
    [
        ("update-index", "--assume-unchanged", "src/a"),
        ("update-index", "--skip-worktree", "src/a"),
        ("config", "core.trustctime", "false"),
        ("config", "core.checkStat", "minimal"),
        ("config", "core.fsmonitor", "printf 'token\\0' #"),
    ],
    ids=lambda args: args[1],
)
def test_no_git_setting_hides_an_edit(origin, hide):
    file = origin.path / "src/a"
    os.utime(file, (1e9, 1e9))
    origin.git(*hide)
    for _ in range(2):
        origin.git("status")
    origin.run()
    wait_until(lambda: time.time() > file.stat().st_ctime // 1 + 1.05)  # git reads whole seconds
    file.write_text("two")
    os.utime(file, (1e9, 1e9))
    assert origin.git("status", "--short") == ""
    assert (origin.run().ran, origin.log("t")) == ({"t"}, "two")
    file.unlink()
    assert origin.error("run")["code"] == "missing_input"


def test_a_split_index_is_read_and_left_alone(origin):
    origin.git("update-index", "--split-index")
    before = contents(origin.write({f"src/{n}": "" for n in range(50)}).path)
    origin.run()
    assert contents(origin.path) == before


def test_an_edit_inside_a_nested_repository_is_a_miss(repo):
    inner = Repo.create(repo.path / "third", repo.env)
    inner.write({"f": "1"}).commit()
    repo.define("task(name='t', run='cat third/f', inputs=['third'])").run()
    inner.write({"f": "2"})
    before = contents(repo.path)
    assert (repo.run().ran, repo.log("t"), repo.run().ran) == ({"t"}, "2", set())
    assert contents(repo.path) == before
    inner.write({"f": "3"})
    assert repo.keyrun("repro", "t", "--", "cat", "third/f").text == "2"
    assert list(repo.define("task(name=str(glob('**/f')), run='true')").plan().each("state")) == ["[]"]


def test_replace_refs_are_ignored(origin):
    origin.git("replace", "HEAD:src/a", "HEAD~1:src/a")
    assert origin.git("cat-file", "blob", "HEAD:src/a") == "old"
    origin.run("--rev", "HEAD")
    assert origin.log("t") == "one"


def test_an_object_with_other_bytes_than_its_id_is_refused(origin):
    blob = origin.git("rev-parse", "HEAD:src/a")
    loose = origin.path / ".git/objects" / blob[:2] / blob[2:]
    loose.unlink()
    loose.write_bytes(zlib.compress(b"blob 3\0bad"))
    assert "does not hold the bytes" in origin.run("--rev", "HEAD", status=3).task("t")["message"]
    assert origin.plan("--rev", "HEAD").each("state") == {"t": "run"}


def test_a_tree_that_climbs_out_is_refused(origin, tmp_path):
    def tree(*entries):
        return origin.git("mktree", stdin="".join(f"{entry}\n" for entry in entries).encode())

    escape = tree(f"100644 blob {origin.git('rev-parse', 'HEAD:src/a')}\tescaped")
    source = tree(f"040000 tree {escape}\t..")
    root = tree(f"040000 tree {source}\tsrc", f"040000 tree {origin.git('rev-parse', 'HEAD:.keyrun')}\t.keyrun")
    report = origin.run("--rev", origin.git("commit-tree", "-m", "Bad", root), status=3)
    assert 'the path "src/../escaped"' in report.task("t")["message"]
    assert not list(tmp_path.rglob("escaped"))


@pytest.mark.parametrize("pattern", ["vendor", "vendor/lib/v.txt", "**/*.txt"])
def test_trap_2_submodules(repo, tmp_path, pattern):
    # https://github.com/nrwl/nx/pull/11334
    library = Repo.create(tmp_path / "library", repo.env)
    library.write({"v.txt": "1"}).commit()
    repo.git("submodule", "add", "-q", library.path.as_uri(), "vendor/lib")
    repo.define(f"task(name='t', run='cat vendor/lib/v.txt', inputs=['{pattern}'])").commit()
    repo.run()
    assert repo.log("t") == "1"

    inner = Repo(repo.path / "vendor/lib", repo.env).write({"v.txt": "2"})
    assert (repo.run().reasons("t"), repo.log("t")) == ([("input", "vendor/lib")], "2")
    inner.write({"v.txt": "3"}).commit()
    assert (repo.run().reasons("t"), repo.log("t")) == ([("input", "vendor/lib")], "3")

    unfetched = repo.clone("unfetched").using(KEYRUN_HOME=tmp_path / "other-home")
    assert unfetched.key() == repo.key("--rev", "HEAD")
    assert "git submodule update --init" in unfetched.run(status=3).task("t")["message"]


def test_trap_3_lfs_gives_the_real_bytes_or_a_refusal(repo, programs):
    # https://github.com/dagger/dagger/issues/13154
    repo.env["PATH"] = f"{Path(programs['git-lfs']).parent}:{repo.env['PATH']}"
    repo.git("lfs", "install", "--local")
    repo.git("lfs", "track", "*.bin")
    data = os.urandom(3000)
    repo.define("task(name='t', run='cat big.bin', inputs=['big.bin'])", {"big.bin": data}).commit()
    assert repo.git("cat-file", "blob", "HEAD:big.bin").startswith("version ")
    repo.run("--rev", "HEAD")
    assert repo.keyrun("logs", "t").stdout == data
    repo.write({"big.bin": b"edited"}).run()
    assert repo.log("t") == "edited"
    assert list(repo.define("task(name=read_file('big.bin'), run='true')").plan().each("state")) == ["edited"]

    (stored,) = (repo.path / ".git/lfs").rglob(hashlib.sha256(data).hexdigest())
    stored.write_bytes(b"damaged")
    for clone in (repo, repo.clone("pointers-only")):
        assert "git lfs fetch" in clone.run("--rev", "HEAD", "--rerun", status=3).task("t")["message"]


def test_a_stalled_fetch_does_not_hold_up_a_cancel(origin, tmp_path):
    partial = origin.clone("partial", "--bare", "--filter=blob:none")
    partial.plan("--rev", "main")
    stalled = tmp_path / "stalled"
    partial.git("config", "remote.origin.uploadpack", f"touch {stalled}; while [ -e {stalled} ]; do sleep .1; done #")
    process = partial.start("run", "--rev", "main")
    wait_until(stalled.exists)
    process.terminate()
    try:
        finish(process, 130)
    finally:
        partial.git("config", "--unset", "remote.origin.uploadpack")
        stalled.unlink()
