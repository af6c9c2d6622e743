"""The sandbox contract, its limits, and what a task can and cannot reach."""

import os
import re
import signal
import sys
import time
from contextlib import suppress

import pytest

from tests.support.microvm import BOTH, SLOW_IN_A_GUEST
from tests.support.repo import GATE, Repo, Report, at_gate, finish, processes_with, wait_until
from tests.support.servers import serve

PEAK_KIB = """
import resource, subprocess, sys
subprocess.run(sys.argv[1:], stdout=subprocess.DEVNULL, check=True)
print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)
"""


@BOTH
def test_the_contract(repo):
    said = repo.write({"sub/a": ""}).shell(
        """
        pwd; id; hostname=$(</proc/sys/kernel/hostname); echo $hostname; getent hosts localhost $hostname | wc -l
        stat -c '%Y %U %h' a; stat -c %Y . ..; printf é | wc -m; date -d @0; TZ=Asia/Tokyo date -d @0 +%H
        test $$ -gt 1; touch ~/x /tmp/x /var/tmp/y /dev/shm/x; test -s $SSL_CERT_FILE; wc -c </dev/stdin
        echo to-stderr >/dev/stderr; cut -d: -f1 -s /proc/net/dev | tr -d ' ' | grep -x lo
        which awk sed grep find tar gzip diff less sh | wc -l; env | cut -d= -f1 | sort | xargs
        """,
        "inputs = ['sub'], workdir = 'sub'",
    )
    assert said.splitlines() == [
        "/workspace/sub",
        "uid=1000(task) gid=1000(task) groups=1000(task)",
        "task",
        "2",
        "946684800 task 1",
        "946684800",
        "946684800",
        "1",
        "Thu Jan  1 00:00:00 UTC 1970",
        "09",
        "0",
        "to-stderr",
        "lo",
        "9",
        "CI HOME KEYRUN_CPUS LANG LOGNAME PATH PWD SHLVL SSL_CERT_FILE TMPDIR TZ USER _",
    ]


@BOTH
def test_a_task_holds_no_privilege_and_no_way_to_the_store(repo):
    said = repo.shell(
        f"""
        grep -E '^(CapEff|NoNewPrivs)' /proc/self/status | xargs
        for path in /usr/bin /etc /proc/sys/kernel/core_pattern; do test ! -w $path; done
        for path in {repo.home} {repo.path} /workspace/.git /root /home /run; do test ! -e $path; done
        ls /proc/self/fd | xargs; ls -d /proc/[0-9]* | wc -l
        """
    )
    capabilities, descriptors, processes = said.splitlines()
    assert (capabilities, descriptors) == ("CapEff: 0000000000000000 NoNewPrivs: 1", "0 1 2 3")
    assert int(processes) <= 4


@BOTH
def test_nothing_is_inherited_from_the_callers_shell(repo):
    script = "grep -E '^Sig(Ign|Blk)' /proc/self/status; ulimit -S -c -d -f -n -s -t -v"
    plain = repo.shell(script)
    hostile = (
        "trap '' HUP QUIT USR1; ulimit -S -n 200 -f 900000 -v 8000000 -s 4000 -t 500; exec env --block-signal=USR2"
    )
    Repo(repo.path, repo.env, ["bash", "-c", f'{hostile} "$@"', "-", *repo.command]).run("--rerun")
    assert repo.log("probe") == plain
    assert plain.count("0" * 16) == 2


@BOTH
def test_commands_and_variables_are_utf8_in_any_locale(repo):
    ascii_only = repo.using(LC_ALL="POSIX", PYTHONCOERCECLOCALE=0, PYTHONUTF8=0).write({"é/ü": "in"})
    assert ascii_only.shell("echo é $X; cat ü", "env={'X': 'ß'}, inputs=['é'], workdir='é'") == "é ß\nin"


def test_a_task_that_got_our_signal_too_is_canceled_not_judged(repo, unique):
    script = f'trap "exit 0" TERM; {GATE} # {unique}'
    process = repo.define(f"task(name='t', run='{script}')").start("run", "--json")
    at_gate(repo)
    for pid in [process.pid, *processes_with(unique)[2:]]:  # the first two are bubblewrap's
        with suppress(ProcessLookupError):
            os.kill(pid, signal.SIGTERM)
    assert Report(finish(process, 130).json).each("status") == {"t": "CANCELED"}
    assert repo.plan().each("state") == {"t": "run"}


def test_time_that_keyrun_spends_suspended_is_not_the_tasks(repo):
    process = repo.define(f"task(name='t', run='{GATE}; head -c 2000000 /dev/zero', timeout='4s')").start("run")
    release = at_gate(repo)
    process.send_signal(signal.SIGSTOP)
    release()
    time.sleep(4.5)
    process.send_signal(signal.SIGCONT)
    assert "PASSED" in finish(process).text


def test_bubblewrap_is_never_root_on_the_host(repo, unique):
    process = repo.define(f"task(name='t', run='{GATE} # {unique}')").start("run")
    release = at_gate(repo)
    owners = {os.stat(f"/proc/{pid}").st_uid for pid in processes_with(unique) if os.path.exists(f"/proc/{pid}")}
    release()
    finish(process)
    assert owners == {os.geteuid() or 65533}


@BOTH
def test_only_an_open_task_reaches_the_hosts_loopback(repo, tmp_path):
    (tmp_path / "page").write_text("served\n")
    with serve(tmp_path) as port:
        host = "10.0.2.2" if "KEYRUN_ISOLATION" in repo.env else "localhost"
        get = f"exec 3<>/dev/tcp/{host}/{port}; printf 'GET /page HTTP/1.0\\r\\n\\r\\n' >&3; tail -n1 <&3"
        assert repo.shell(get, "level = 'open'") == "served\n"
        assert re.search("Connection refused|Network is unreachable", repo.shell(f"({get}) || true"))


@BOTH
def test_a_string_runs_under_strict_bash_and_a_list_as_it_is(repo):
    repo.define(
        """
        task(name = "pipe", run = "false | true")
        task(name = "unset", run = "echo $NOPE")
        task(name = "list", run = ["echo", "$HOME; *", "--bind"], env = {"--ro-bind": "$(x)"})
        task(name = "absent", run = ["no-such-program"])
        task(name = "plain file", run = ["/etc/hosts"])
        task(name = "own path", run = "echo $PATH", env = {"PATH": "/elsewhere"})
        """
    )
    report = repo.run(status=1)
    assert {name for name, verdict in report.each("verdict").items() if verdict != "code"} == {"list", "own path"}
    assert "executable bit" in report.task("plain file")["message"]
    assert repo.log("list") == "$HOME; * --bind\n"
    assert "not found" in report.task("absent")["message"]


@SLOW_IN_A_GUEST
def test_only_direct_dependencies_outputs_appear_and_they_cover_committed_files(repo):
    repo.define(
        """
        task(name = "far", run = "echo far > far", outputs = ["far"])
        task(name = "near", deps = ["far"], outputs = ["gen", "was-folder", "was-link/file"],
             run = "mkdir gen was-link; echo new | tee gen/a was-folder was-link/file; touch scratch")
        task(name = "t", run = "grep -r . . | sort", deps = ["near"], inputs = ["gen", "was-*"])
        """,
        {"gen/a": "committed", "gen/b": "committed", "was-folder/x": "committed"},
    )
    (repo.path / "was-link").symlink_to(repo.path.parent)
    repo.run()
    assert repo.log("t").split() == ["./gen/a:new", "./gen/b:committed", "./was-folder:new", "./was-link/file:new"]
    assert not (repo.path.parent / "file").exists()


@SLOW_IN_A_GUEST
def test_dependencies_may_share_a_folder_but_not_disagree_on_a_file(repo):
    definitions = """
        [task(name = n, run = "mkdir d; echo %s > d/same; touch d/" + n, outputs = ["d"]) for n in ["a", "b"]]
        task(name = "t", run = "ls d | xargs", deps = ["a", "b"])
    """
    repo.define(definitions % "x").run()
    assert repo.log("t") == "a b same\n"
    assert '"d/same" differently' in repo.define(definitions % '" + n + "').run(status=1).task("t")["message"]


@pytest.mark.parametrize("count", [3, 2100], ids=["copied", "layered"])
@BOTH
def test_inputs_are_writable_and_nothing_lasts_to_the_next_task(repo, count):
    files = {f"src/{n % 7}/{n}": "same\n" for n in range(count)} | {"out/kept": "kept\n", "out/gone": ""}
    script = """cat src/0/0; find src -type f -links 1 | wc -l; echo changed >> src/0/0; gzip src/1/1
        mv src/2 out/moved; rm out/gone; echo more >> out/kept; echo $ROUND >/dev/null"""
    for turn in "12":
        repo.write(files).shell(script, f"inputs = ['src', 'out'], outputs = ['out'], env = {{'ROUND': '{turn}'}}")
        assert repo.log("probe") == f"same\n{count}\n"
    repo.keyrun("outputs", "probe", "--to", "../to")
    out = repo.path.parent / "to/out"
    assert (sorted(os.listdir(out)), (out / "kept").read_text()) == (["kept", "moved"], "kept\nmore\n")
    assert len(os.listdir(out / "moved")) == len(os.listdir(repo.path / "src/2"))
    assert bool(os.listdir(repo.home / "layers")) == (count > 3)


@BOTH
def test_too_much_memory_is_named(repo):
    hog = "head -c 300M /dev/zero | tail | sleep 999"
    repo.define(f"task(name='hog', run='{hog}', memory='64MiB')\ntask(name='fine', run='true', memory='64MiB')")
    report = repo.run(status=1)
    assert report.each("failure_kind") == {"hog": "OUT_OF_MEMORY", "fine": None}
    assert set(repo.json("explain", "fine")["execution"]["limits_enforced"]) == {"time", "memory", "processes"}


def test_too_many_processes_are_refused(repo, unique):
    repo.define(f"task(name='t', run='for n in $(seq 4200); do (exec -a {unique} sleep 999) & done', timeout='3m')")
    task = repo.run(status=1).task("t")
    assert "4096 processes" in task["message"]
    assert processes_with(unique) == []


@BOTH
def test_a_task_may_reserve_more_than_its_memory_and_keep_most_of_it_in_shared_memory(locked):
    script = """python -S -c 'import mmap; mmap.mmap(-1, 1 << 30, mmap.MAP_PRIVATE)'
        test $(( $(stat -f -c '%b * %S' /dev/shm) )) -ge $((300 << 20))"""
    locked.shell(script, "memory = '300MiB', toolchains = [toolchain('python@3.13')]")


@BOTH
def test_a_folder_is_listed_in_the_same_order_each_time(repo):
    repo.write({f"d/{number}": "" for number in range(30)})
    repo.shell("ls -f d > out", "inputs = ['d'], outputs = ['out'], level = 'reproducible'")


@BOTH
def test_threads_count_as_processes(locked):
    script = "import _thread as t, time; t.stack_size(1 << 16); [t.start_new(time.sleep, (999,)) for _ in range(4200)]"
    locked.define(f"task(name='t', run=['python', '-c', '{script}'], toolchains=[toolchain('python@3.13')])")
    assert "4096 processes" in locked.run("--no-diagnose", status=1).task("t")["message"]


@pytest.mark.parametrize("ending", ["exit", "timeout", signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_trap_22_nothing_outlives_its_task(repo, unique, ending):
    # https://github.com/nrwl/nx/issues/33460
    script = f"(set -m; trap '' TERM INT HUP; (exec -a {unique} sleep 999) &) & {GATE}"
    timeout = "3s" if ending == "timeout" else "5m"
    process = repo.define(f'task(name="t", run="{script}", timeout="{timeout}")').start("run")
    if ending != "timeout":
        release = at_gate(repo)
        assert processes_with(unique)
        release() if ending == "exit" else process.send_signal(ending)
    finish(process, {"exit": 0, "timeout": 1, signal.SIGKILL: -9}.get(ending, 130))
    if ending == signal.SIGKILL:
        wait_until(lambda: not processes_with(unique))
    assert processes_with(unique) == []


def test_ctrl_c_keeps_finished_results(repo):
    repo.define(
        f"""
        task(name = "done", run = "true")
        task(name = "busy", run = "echo so far; {GATE}", deps = ["done"])
        task(name = "later", run = "echo", deps = ["busy"])
        """
    )
    process = repo.start("run", "--json", start_new_session=True)
    at_gate(repo)
    os.killpg(process.pid, signal.SIGINT)
    report = Report(finish(process, 130).json)
    assert report["status"] == "CANCELED"
    assert report.each("status") == {"done": "PASSED", "busy": "CANCELED", "later": "CANCELED"}
    assert repo.log("busy").startswith("so far\n")
    assert repo.plan().each("state") == {"done": "hit", "busy": "run", "later": "pending"}
    assert os.listdir(repo.home / "sessions") == []


def test_trap_23_a_huge_log_streams_in_flat_memory(repo):
    # https://github.com/vercel/turborepo/issues/13907
    repo.define("task(name='t', run='head -c 400M /dev/zero; echo; echo the end')")
    measured = Repo(repo.path, repo.env, [sys.executable, "-c", PEAK_KIB, *repo.command])
    for args in (["run"], ["logs", "t"], ["logs", "t", "--json"]):
        assert int(measured.keyrun(*args).text) < 100 * 1024
    assert repo.keyrun("logs", "t", "--lines", "2:").text == "the end\n"
    repo.keyrun("gc", "--max-size", "0")


@BOTH
def test_a_log_past_its_limit_keeps_its_start_and_end(repo):
    log = repo.using(KEYRUN_MAX_LOG_SIZE="200KiB").shell("seq 1000000")
    assert (log[:4], log[-8:], len(log) < 201 * 1024) == ("1\n2\n", "1000000\n", True)
    assert "left out here; KEYRUN_MAX_LOG_SIZE" in log


@BOTH
def test_trap_24_logs_are_bytes(repo):
    # https://github.com/vercel/turborepo/pull/6167
    repo.define(r"""task(name='t', run=r'printf "a\0\xff\xfe\n"')""").run()
    assert repo.keyrun("logs", "t").stdout == b"a\0\xff\xfe\n"
    assert repo.json("logs", "t")["text"] == "a\0\ufffd\ufffd\n"


@SLOW_IN_A_GUEST
def test_a_service_is_a_real_postgresql(locked):
    locked.define(
        """
        database = service(
            run = "initdb -A trust -N -D /tmp/pg >/dev/null && exec postgres -D /tmp/pg -k /tmp 2>/dev/null",
            ready = ["pg_isready", "-h", "localhost"],
            timeout = "3m",
        )
        task(name = "t", services = [database], toolchains = [toolchain("postgresql@18")],
             run = "psql -h localhost -qAt postgres -c 'create table t as select 6 * 7 n' -c 'select n from t'")
        """
    ).run()
    assert locked.log("t") == "42\n"
    assert locked.keyrun("repro", "t", "--", "psql", "-Ath", "localhost", "postgres", "-c", "select 1").text == "1\n"


@pytest.mark.parametrize(
    ("service", "said"),
    [
        ("run = 'sleep 999', ready = 'sleep 999', timeout = '1s'", "not ready after 1s"),
        ("run = 'exit 4', ready = 'false'", "service 1 exited with status 4"),
        ("run = 'sleep 999', ready = 'echo nope; false', timeout = '1s'", "not ready after 1s. Its check said: nope"),
    ],
)
@SLOW_IN_A_GUEST
def test_a_service_that_never_gets_ready_fails_the_task(repo, service, said):
    repo.define(f"task(name='t', run='echo started', services=[service({service})])").run(status=1)
    assert said in repo.log("t")
    assert "started" not in repo.log("t")


@SLOW_IN_A_GUEST
def test_git_true_is_always_the_same_one_commit_repository(locked):
    script = "git log --format='%H %s'; git ls-files; git status --short; git diff-index HEAD"
    locked.write({"src/a": "a\r\n", "src/.gitignore": "a\n", "hidden": ""}).git("add", "-f", "src/a")
    first = locked.shell(script, "inputs = ['src'], git = True")
    assert first.splitlines() == ["9ae9febe7768c7099e550637d0bbdcb8774db2d0 Inputs", "src/.gitignore", "src/a"]
    locked.commit()
    locked.using(TZ="Asia/Tokyo", GIT_AUTHOR_NAME="Other").run("--rerun")
    assert locked.log("probe") == first


def test_with_no_user_namespaces_nothing_runs_and_doctor_says_why(repo, programs, tmp_path):
    cage = [programs["bwrap"], "--unshare-user", "--disable-userns", "--uid", "1000", "--dev-bind", "/", "/"]
    if os.geteuid() == 0:
        cage = ["unshare", "--user", "--map-root-user", "sh", "-c"]
        cage += ['echo 0 > /proc/sys/user/max_user_namespaces && exec unshare --mount "$@"', "cage"]
    repo.define(f"task(name='t', run='touch {tmp_path}/ran')")
    repo.command = [*cage, *repo.command]
    assert repo.error("run", status=3)["code"] == "sandbox_unavailable"
    assert not (tmp_path / "ran").exists()
    (failed,) = (check for check in repo.json("doctor", status=3)["checks"] if check["status"] == "failed")
    assert (failed["name"], "user" in failed["fix"]) == ("sandbox", True)
