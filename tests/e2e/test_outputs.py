import os

import pytest

from tests.support.microvm import BOTH, SLOW_IN_A_GUEST


def build(repo, script, outputs="['out']", status=0):
    return repo.define(f"task(name='t', run='{script}', outputs={outputs})").run(status=status).task("t")


@BOTH
def test_trap_19_each_output_keeps_its_own_mode(repo, tmp_path):
    # https://github.com/vercel/turborepo/issues/156
    build(repo, "mkdir -p out/empty; echo x | tee out/plain > out/tool; chmod 700 out/tool; chmod 0 out/plain out")
    assert repo.run().ran == set()
    repo.keyrun("outputs", "t", "--to", tmp_path / "to", umask=0o077)
    modes = {path.name: path.stat().st_mode & 0o777 for path in (tmp_path / "to/out").iterdir()}
    assert modes == {"plain": 0o644, "tool": 0o755, "empty": 0o755}


@BOTH
def test_a_stored_output_keeps_nothing_of_the_file_but_its_bytes(repo, tmp_path):
    build(repo, "mkdir out; echo one > out/a; ln out/a out/b; echo two > out/c; chmod 6777 out/c; chmod 500 out")
    stored = [path.stat() for path in (repo.home / "blobs").glob("*/*")]
    assert {(info.st_mode & 0o7133, info.st_uid, info.st_nlink) for info in stored} == {(0, os.geteuid(), 1)}
    repo.keyrun("outputs", "t", "--to", tmp_path / "to")
    assert [(tmp_path / "to/out" / name).read_text() for name in "abc"] == ["one\n", "one\n", "two\n"]
    assert list(repo.home.glob("**/task-*")) == []


def test_trap_20_an_output_folder_is_replaced_not_merged(repo, tmp_path):
    # https://github.com/vercel/turborepo/issues/4566
    build(repo, "mkdir build; echo new > build/db", "['build']")
    repo.write({"build/db": "old", "build/db-wal": "left over", "unrelated": ""})
    report = repo.json("outputs", "t", "--to", ".")
    assert (report["outputs"], report["removed"]) == (["build"], ["build/db-wal"])
    assert {path.name: path.read_text() for path in (repo.path / "build").iterdir()} == {"db": "new\n"}
    assert sorted(os.listdir(repo.path)) == [".git", ".keyrun", "build", "unrelated"]


@BOTH
def test_trap_21_links_stay_links(repo, tmp_path):
    # https://github.com/nrwl/nx/pull/22548
    links = {"near": "file", "broken": "../nowhere", "absolute": "/etc/passwd", "folder": "."}
    make = "; ".join(f"ln -s {target} out/{name}" for name, target in links.items())
    repo.define(
        f"""
        task(name='t', run='mkdir out; touch out/file; {make}', outputs=['out'])
        task(name='next', run='readlink out/broken', deps=['t'])
        """
    ).run()
    repo.keyrun("outputs", "t", "--to", tmp_path / "to")
    assert {name: os.readlink(tmp_path / "to/out" / name) for name in links} == links
    assert repo.log("next") == "../nowhere\n"


def test_outputs_are_never_written_through_a_link_that_leads_away(repo, tmp_path):
    build(repo, "mkdir out; echo new > out/file", "['out/file']")
    (tmp_path / "precious").mkdir()
    (repo.path / "out").symlink_to(tmp_path / "precious")
    assert repo.error("outputs", "t", "--to", ".")["code"] == "bad_destination"
    assert os.listdir(tmp_path / "precious") == []


@pytest.mark.parametrize(
    ("script", "outputs", "kind", "said"),
    [
        ("true", "['out']", "MISSING_OUTPUT", 'did not write "out"'),
        ("ln -s /etc out", "['out/passwd']", "MISSING_OUTPUT", 'did not write "out/passwd"'),
        ("mkdir out; mkfifo out/pipe", "['out']", "BUILD", '"out/pipe" is a pipe'),
        ("truncate -s 1T out", "['out']", "BUILD", "exceed 8 GiB"),
        ("mkdir -p out/$(printf d/%.0s {1..1500})", "['out']", "BUILD", "more than 2048 bytes"),
    ],
)
@SLOW_IN_A_GUEST
def test_outputs_that_cannot_be_stored_fail_the_task(repo, script, outputs, kind, said):
    task = build(repo, script, outputs, status=1)
    assert (task["failure_kind"], said in task["message"]) == (kind, True)
    assert repo.error("outputs", "t", "--to", ".")["code"] == "no_outputs"
    assert os.listdir(repo.home / "sessions") == []
