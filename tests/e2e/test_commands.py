"""What the commands print, in a pipe and on a terminal."""

import os
import re
import select
import subprocess
import termios

import pytest

from tests.support.microvm import BOTH, SLOW_IN_A_GUEST
from tests.support.repo import GATE, at_gate, finish, wait_until

COMMANDS = ["run", "plan", "explain", "logs", "outputs", "repro", "runs list", "runs show", "lock", "doctor", "gc"]


@pytest.mark.parametrize("command", COMMANDS)
def test_every_command_has_help_and_answers_wrong_usage_in_json(repo, command):
    assert "--json" in repo.keyrun(*command.split(), "--help").text
    error = repo.error(*command.split(), "--no-such-flag")
    assert (error["code"], error["hint"]) == ("usage", f"See `keyrun {command} --help`.")
    assert {"code", "message", "hint", "path", "line"} <= set(error)


def test_a_pipe_gets_plain_lines_and_a_failure_as_soon_as_it_fails(repo):
    repo.define(
        rf"""
        task(name = "bad one", run = r"printf '\e[31mwent\e]0;title\a wrong\n'; exit 7", memory = "1GiB")
        task(name = "slow", run = "{GATE}", memory = "1GiB")
        """
    )
    process = repo.start("run", "-j2", bufsize=0)
    early = b"".join(iter(process.stdout.readline, b"  | went wrong\n"))
    at_gate(repo)()
    assert re.sub(r"[\d.]+m?s\b|r-\w+", "_", (early + finish(process, 1).stdout).decode()).splitlines() == [
        "start    bad one  new: it has not run here before",
        "start    slow  new: it has not run here before",
        "failed   bad one  _, exit status 7",
        "passed   slow  _",
        "failed:  bad one  exit status 7",
        "Next: `keyrun failures` for the errors, `keyrun repro 'bad one'` for a shell.",
        "FAILED  2 tasks: 2 ran, 1 failed  (_)",
    ]


class Screen:
    """keyrun on a real pseudo-terminal."""

    def __init__(self, repo, *args):
        self.fd, theirs = os.openpty()
        termios.tcsetwinsize(self.fd, (40, 120))
        streams = dict.fromkeys(("stdin", "stdout", "stderr"), theirs)
        self.process = repo.using(TERM="xterm").start(*args, start_new_session=True, **streams)
        self.theirs = theirs
        self.seen = ""

    def expect(self, text):
        def shown():
            while select.select([self.fd], [], [], 0)[0]:
                self.seen += os.read(self.fd, 65536).decode(errors="replace")
            return text in self.seen

        wait_until(shown)

    def type(self, text):
        os.write(self.fd, text.encode())

    def close(self):
        status = self.process.wait(60)
        os.close(self.theirs)
        os.close(self.fd)
        return status


def test_a_terminal_gets_live_progress_and_download_bars(repo, channel, unique):
    channel.publish(unique, "1.0")
    repo.define(
        f"""
        task(name = "bad", run = "echo oops; false", toolchains = [toolchain("{unique}")], memory = "1GiB")
        task(name = "[bold]slow", run = "{GATE}", memory = "1GiB")
        """
    )
    screen = Screen(repo, "run", "-j2")
    for text in (f"installing {unique}", "━", "| oops", "1 of 2 tasks", "[bold]slow"):
        screen.expect(text)
    at_gate(repo)()
    screen.expect("FAILED  2 tasks")
    assert screen.close() == 1


@BOTH
def test_repro_opens_a_shell_on_a_terminal_of_its_own(repo):
    repo.define("task(name='t', run='cat in; false', inputs=['in'])", {"in": "from the run"}).run(status=1)
    screen = Screen(repo, "repro", "t")
    screen.expect("repro:/workspace$ ")
    screen.type("sh -c 'echo $((6 * 7)); exec sleep 999'\r")  # once it has spoken, it gets the interrupt
    screen.expect("42\r\n")
    screen.type("\x03")
    screen.expect("^C")
    screen.type("cat in; exit 5\r")
    screen.expect("from the run")
    assert "cat in; false" in screen.seen
    assert "no job control" not in screen.seen
    assert screen.close() == 5


@SLOW_IN_A_GUEST
def test_repro_has_the_files_that_the_task_had_after_the_working_tree_moved_on(repo):
    repo.define(
        """
        task(name = "gen", run = "echo made > gen", outputs = ["gen"])
        task(name = "t", run = "false", inputs = ["src"], deps = ["gen"], workdir = "src", env = {"A": "1"})
        """,
        {"src/deep/in": "uncommitted\n", "hidden": ""},
    ).run(status=1)
    repo.write({"src/deep/in": "newer\n"})
    done = repo.keyrun(
        "repro", "t", "--", "sh", "-c", "cat deep/in ../gen -; echo $A; ls ..; exit 9", stdin=b"typed\n", status=9
    )
    assert done.text.split() == ["uncommitted", "made", "typed", "1", "gen", "src"]
    done = repo.keyrun("repro", "t", "--json", "--", "echo", "aside")
    assert (done.json["exit_code"], done.stderr) == (0, "aside\n")
    assert len(repo.json("runs", "list")["runs"]) == 1


def test_repro_of_a_task_that_never_ran_uses_the_working_tree(repo):
    repo.define("task(name='t', run='false', inputs=['in'])\ntask(name='u', run='true', deps=['t'])", {"in": "now"})
    assert repo.keyrun("repro", "t", "--", "cat", "in").text == "now"
    assert 'needs the outputs of "t"' in repo.error("repro", "u")["message"]


def test_explain_runs_and_logs_find_earlier_runs(repo):
    assert repo.error("explain", "t")["code"] == "no_runs"
    repo.define("task(name='test', run='cat in', inputs=['in'])\ntask(name='other', run='true')", {"in": "1\n2\n3\n4"})
    first = repo.run()["run"]
    second = repo.write({"in": "edited"}).run("test")["run"]
    assert "input in changed" in repo.keyrun("explain", "test").text
    assert repo.json("explain", "test", "--run", first)["reasons"][0]["kind"] == "new"
    assert repo.json("explain", "other")["run"] == first
    assert [run["run"] for run in repo.json("runs", "list")["runs"]] == [second, first]
    assert second in repo.keyrun("runs", "list").text
    assert repo.json("runs", "show", first).each("source") == {"test": "ran", "other": "ran"}
    assert "1 task: 1 ran" in repo.keyrun("runs", "show").text
    for lines, text in {"2:3": "2\n3\n", ":1": "1\n", "3:": "3\n4", "9:": ""}.items():
        assert repo.keyrun("logs", "test", "--run", first, "--lines", lines).text == text
    assert repo.error("logs", "test", "--lines", "3:2")["code"] == "usage"
    assert repo.error("logs", "tset")["hint"] == 'Did you mean "test"?'
    assert repo.error("runs", "show", "r-0")["code"] == "unknown_run"


def test_plan_shows_misses_and_explain_adds_hits(repo):
    repo.define("task(name='a', run='true', inputs=['in'])\ntask(name='b', run='true')", {"in": ""}).run()
    assert repo.write({"in": "2"}).keyrun("plan").text == "run  a  input in changed\n2 tasks: 1 hit, 1 to run\n"
    assert re.search(r"hit +b +key \w{12}", repo.keyrun("plan", "--explain").text)


def test_a_reader_that_goes_away_does_not_stop_the_run(repo):
    read, write = os.pipe()
    os.close(read)
    repo.define("task(name='t', run='seq 100000')")
    for args in (["run"], ["logs", "t"]):
        finish(repo.start(*args, stdout=write))
    os.close(write)
    assert repo.run().ran == set()


def test_output_that_cannot_be_written_is_the_machines_failure(repo):
    repo.shell("echo said")
    with open("/dev/full", "w") as full:
        for args in (["run"], ["plan"], ["logs", "probe"], ["plan", "--json"], ["logs", "nope", "--json"]):
            stderr = finish(repo.start(*args, stdout=full), 3).stderr
            assert "--json" in args or "cannot write to <stdout>" in stderr


@pytest.mark.parametrize(("code", "status", "kind"), [(75, 3, "MACHINE"), (74, 1, "BUILD")])
def test_a_command_can_blame_the_machine(repo, code, status, kind):
    repo.define(f'task(name = "t", run = "exit {code}", machine_exit_codes = [75])')
    assert repo.run(status=status).task("t")["failure_kind"] == kind


def test_doctor_runs_a_task(repo):
    report = repo.json("doctor")
    assert report["ok"] is True
    assert {check["name"]: check["status"] for check in report["checks"]}["task"] == "ok"


def test_an_all_hit_run_imports_nothing_heavy(repo):
    repo.define("task(name='t', run='true')").run()
    process = repo.using(PYTHONPROFILEIMPORTTIME=1).start("run", stdout=subprocess.DEVNULL)
    imported = set(re.findall(r"\| +(\w+)", finish(process).stderr))
    assert "click" in imported
    assert not imported & {"rich", "rattler", "starlark", "cryptography", "ctypes", "asyncio"}
