"""Undeclared changes cannot give a stale hit: after each, the stored output equals a fresh run's."""

import os

import pytest

READS = "cat {} > out 2>/dev/null || echo absent > out"


def stored_and_fresh(repo):
    repo.run()
    fresh = repo.using(KEYRUN_HOME=repo.home.with_name("fresh"))
    fresh.run()
    return repo.output("t", "out"), fresh.output("t", "out")


def install_tool(folder, says):
    (folder / "bin").mkdir(parents=True, exist_ok=True)
    (folder / "bin/tool").write_text(f"#!/bin/sh\necho {says}\n")
    (folder / "bin/tool").chmod(0o755)


def test_a_committed_file_outside_the_inputs(repo):
    script = READS.format("shared.txt")
    repo.define(f"task(name='t', run='{script}', inputs=['pkg'], outputs=['out'])", {"pkg/a": "", "shared.txt": "1"})
    repo.commit()
    repo.run()
    repo.write({"shared.txt": "2"}).commit()
    assert stored_and_fresh(repo) == ("absent\n", "absent\n")


@pytest.mark.parametrize("way", ["by its path", "through a link"])
def test_a_file_outside_the_repository(repo, tmp_path, way):
    outside = tmp_path / "outside.txt"
    outside.write_text("1")
    (repo.path / "link").symlink_to(outside)
    script = READS.format(outside if way == "by its path" else "link")
    repo.define(f"task(name='t', run='{script}', inputs=['link'], outputs=['out'])").run()
    outside.write_text("2")
    assert stored_and_fresh(repo) == ("absent\n", "absent\n")


def test_an_environment_variable(repo):
    repo.define("task(name='t', run='echo ${MODE-absent} > out', outputs=['out'])").using(MODE=1).run()
    assert stored_and_fresh(repo.using(MODE=2)) == ("absent\n", "absent\n")


def test_a_tool_on_the_callers_path(repo, tmp_path):
    repo = repo.using(PATH=f"{tmp_path}/tools/bin:{repo.env['PATH']}")
    install_tool(tmp_path / "tools", "1")
    repo.define("task(name='t', run='tool > out || echo absent > out', outputs=['out'])").run()
    install_tool(tmp_path / "tools", "2")
    assert stored_and_fresh(repo) == ("absent\n", "absent\n")


def test_a_declared_host_tool_replaced_in_place_with_its_old_size_and_time(repo, tmp_path):
    tools = tmp_path / "tools"
    install_tool(tools, "1")
    before = (tools / "bin/tool").stat()
    script = "tool > out; git --version; ! touch /usr/x"
    repo.define(f"task(name='t', run='{script}', outputs=['out'], toolchains=[host(paths=['{tools}'])])").run()
    assert repo.run().ran == set()
    install_tool(tools, "2")
    os.utime(tools / "bin/tool", ns=(before.st_atime_ns, before.st_mtime_ns))
    assert repo.run().reasons("t") == [("toolchain", "host")]
    assert repo.output("t", "out") == "2\n"
